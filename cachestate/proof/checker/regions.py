"""Check a proof by branch and bound, for a model of any depth, by replaying its trees of splits.

A *certificate* is a saved proof. For each word length it claims a *margin*, by which the logits favour the automaton's
label over any other. Its *cases* (sets of words with one length, last token and label) must cover every *live* word,
one that has not entered the rejecting sink. The words are the paths of a *trellis*, a layered DAG whose vertices have
*stages* (automaton states, with progress through the fixed tokens after a word) and whose edges have *letters*
(symbols, or a mark for a fixed token).

The certificate's `hints` are the prover's choices, which need not be trusted. They come in *rounds*. A round has its
own *tables*, which bound each block's keys and values at every trellis edge, and a `resolution`, which says how fine
the tables are. Its trees split the words of each edge (`pieces`) and of each case (`cases`) into subsets, or *regions*.
The leaves of any tree cover its root, so it is enough to refill the tables and bound the margin at each leaf of a case.

A `Claim` holds the certificate and what it is checked against: the `backend` (the model, and its `task`, which writes a
word as tokens), the model's context length (`positions`), and the `conditions` (the automaton's transitions, `moves`,
and each state's label as inequalities on the logits).
"""

from collections.abc import Sequence

import numpy as np

from cachestate.proof.batches import batch_size, run_batches
from cachestate.proof.cases import Case, can_bound, cases_of, final_states, root_regions
from cachestate.proof.checker.claim import Claim
from cachestate.proof.count_classes import countable_positions
from cachestate.proof.fields import Rejected
from cachestate.proof.frontier import Frontier, PropagatedBatch
from cachestate.proof.hints import Hints, Round
from cachestate.proof.margins import FRANK_WOLFE_STEPS, margins_of
from cachestate.proof.regions import ArrivalSplit, AxisSplit, Forest, LetterSplit, Tree
from cachestate.proof.tables import MAX_CELL_DEPTH, MAX_WINDOW, Tables
from cachestate.proof.trellis import TooLarge, Trellis
from cachestate.util.arrays import FloatArray

# Bounding a margin may use a Frank-Wolfe search, to show that a region is empty. The search gets this many times the
# steps that it had when the proof was made, since rounding on another computer may change its course.
STEPS_FACTOR = 10


def check_regions(claim: Claim) -> None:
    """Raise `Rejected` unless the hints lead to bounds that prove the claimed margins."""
    hints = claim.certificate.hints
    if not can_bound(claim.backend):
        raise Rejected("its method is not for this kind of model or task")
    _check_frames(claim, hints)
    try:
        _check_cover(claim, [case for round_ in hints.rounds for case, _ in round_.cases])
        for round_ in hints.rounds:
            if round_.cases:
                _check_cases(claim, _tables(claim, hints, round_), round_)
    except TooLarge as error:
        raise Rejected("its trellis of words has more edges than the checker allows") from error


def _check_frames(claim: Claim, hints: Hints) -> None:
    """Check that each block after the first has a frame (axes for its keys and values) of the right shape."""
    later = claim.backend.network.blocks[1:]
    if len(hints.frames) != len(later):
        raise Rejected("it has not one frame for each block after the first")
    for block, frame in zip(later, hints.frames):
        keys, values = (block.heads, block.d_head), (block.heads, len(block.out.weight) // block.heads)
        if (frame.origin.shape, frame.keys.shape[::2], frame.values.shape[::2]) != (keys, keys, values):
            raise Rejected("a frame does not fit the heads")


def _check_cover(claim: Claim, given: Sequence[Case]) -> None:
    """Check that each given case lies within one required case, and that together they cover all required cases."""
    task = claim.backend.task
    trellis = Trellis.of(task, claim.conditions.moves, claim.length)
    needed = (cases_of(task, claim.conditions, trellis, length) for length in range(1, claim.length + 1))
    # A case's words read their last `letter` from one of its `stages`. Each such triple belongs to one required case.
    owner = {(case.length, case.letter, stage): case for cases in needed for case in cases for stage in case.stages}
    missing = dict(owner)
    for case in given:
        owners = {id(owner.get((case.length, case.letter, stage))) for stage in case.stages}
        if len(owners) != 1 or id(None) in owners:
            raise Rejected(f"a case of length {case.length} is not of live words with one label")
        for stage in case.stages:
            missing.pop((case.length, case.letter, stage), None)
    for length, letter, stage in missing:
        raise Rejected(f"it has no case for words of length {length} that end with letter {letter} from stage {stage}")


def _tables(claim: Claim, hints: Hints, round_: Round) -> Tables:
    """Validate a round's resolution, and fill its key-value tables by following its splits."""
    # The tables cover words of up to `length` symbols. An edge records the last `window` letters, and has up to
    # 2 ** `cell_depth` entries in a table. `by_head` encloses each head's output in a box of its own. At the first
    # `counted` positions, the second block's table is computed by listing how often each token can have occurred.
    resolution, longest = round_.resolution, max(case.length for case, _ in round_.cases)
    fits = (
        longest <= resolution.length and claim.backend.task.encoding.token_count(resolution.length) <= claim.positions
    )
    if not (fits and 1 <= resolution.window <= MAX_WINDOW and resolution.cell_depth <= MAX_CELL_DEPTH):
        raise Rejected("a round's length, window or cell depth is out of range")
    if resolution.by_head and hints.frames:  # only a model of several blocks has frames
        raise Rejected("a round has a box for each head, which is for models of one block")
    if resolution.counted > countable_positions(claim.backend.network, len(claim.backend.task.alphabet)):
        raise Rejected(
            "a round is based on counts of tokens, but this model depends on their order, or the counts are too many"
        )
    tables = Tables(claim.backend, claim.conditions.moves, resolution, hints.frames)
    # The first block's table needs no splits. A later block's trees may split the boxes of the `blocks` before it.
    for blocks, (roots, trees) in enumerate(zip(tables.roots, round_.pieces), 1):
        _add_trees(tables, tables.forest, roots, trees, blocks)
    tables.extend(claim.backend.task.encoding.token_count(longest) - 1, claim.budget)
    return tables


def _add_trees(tables: Tables, forest: Forest, roots: np.ndarray, trees: Sequence[Tree], blocks: int) -> None:
    """Validate the trees' splits, and add each tree to the forest below its root.

    The regions of these trees have a box around the attention output of each of the first `blocks` blocks.
    """
    trellis = tables.base_trellis
    for split in {split for tree in trees for split in tree if split is not None}:
        if isinstance(split, AxisSplit):  # it bisects a box
            is_in_range = split.block < blocks and split.axis < len(tables.like)  # `like` has a box's dimension
        elif isinstance(split, LetterSplit):
            is_in_range = split.position < trellis.positions and max(split.letters, default=0) < trellis.letters
        elif isinstance(split, ArrivalSplit):
            is_in_range = split.position < trellis.positions and split.stage < trellis.stages
        elif blocks < len(tables.heads):
            raise Rejected("a table is split by the entries of the last table, which is not yet complete")
        else:
            is_in_range = split.position < trellis.positions
        if not is_in_range:
            raise Rejected("a split names a block, an axis, a position, a letter or a stage that is not there")
    for root, tree in zip(roots.tolist(), trees):
        forest.add_tree(root, tree)


def _check_cases(claim: Claim, tables: Tables, round_: Round) -> None:
    """Follow each case's tree, and require the claimed margin at every leaf."""
    cases, trees = zip(*round_.cases)
    forest, frontier = Forest(), Frontier()  # the trees of splits, and the regions that are still to be bounded
    roots = forest.add_roots(len(cases))
    _add_trees(tables, forest, roots, trees, len(tables.heads))  # `heads` has one entry for each block
    states, lengths = final_states(claim.backend.task, claim.conditions, cases), np.array([c.length for c in cases])
    claimed = np.take(claim.certificate.margins, lengths)

    def at_leaves(batch: PropagatedBatch) -> tuple[np.ndarray, FloatArray]:
        """Return the word length and a lower bound on the margin, for each leaf in a batch of regions."""
        leaves = batch[np.flatnonzero(~forest.is_split(batch.regions.node))]
        if not len(case := leaves.regions.root):  # [leaf] the index of its case
            return case, np.zeros(0)
        margins = margins_of(
            tables.bounds, claim.conditions, leaves, states[case], claimed[case], STEPS_FACTOR * FRANK_WOLFE_STEPS
        )
        return lengths[case], margins.least

    # `tables.bounds` propagates regions through the model, which gives `at_leaves` the bounds on their activations.
    step = batch_size(tables.bounds, len(tables.heads))
    for chunk in np.split(roots, range(step, len(roots), step)):
        frontier.push(root_regions(tables, cases, chunk, chunk.copy()))
        while frontier:
            for batch, (leaf_lengths, least) in run_batches(
                tables.bounds, at_leaves, frontier, len(tables.heads), claim.budget
            ):
                for length in np.unique(leaf_lengths).tolist():
                    claim.require(length, float(least[leaf_lengths == length].min()))
                frontier.push_children(batch, forest)
