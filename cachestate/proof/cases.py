"""The proof obligations of a proof by bounds, and the models that such a proof supports.

Such a proof shows, by abstract interpretation with branch and bound, that a model's logits give an automaton's labels.
`Conditions` states each label as inequalities on the logits. The *task* says which *outputs* (entries of the logit
vector) count. Its `encoding`, also called `tokens`, writes a word as a fixed prompt, one token for each symbol and a
fixed suffix. The *backend* runs the model.

A *case* is a set of live words (words that have not entered the rejecting sink) with one length, one last token and the
same conditions. Before that token, each word is in one of the case's *stages*: an automaton state, combined with the
number of suffix tokens read, as state + states * tokens read. The `Trellis` is the layered DAG of those stages, with
one layer for each position. Each of its edges reads a *letter*: a symbol's index, or the alphabet's size for any token
of the prompt or the suffix. Branch and bound splits a case into subsets, called *regions*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.regions import Regions
from cachestate.proof.tables import Tables
from cachestate.proof.trellis import Trellis
from cachestate.tasks.conditions import Conditions, has_conditions
from cachestate.tasks.readout import Argmax
from cachestate.tasks.task import Task

MAX_OUTPUTS = 1000  # each region needs a matrix of inequalities, whose size is the square of this


@dataclass(frozen=True)
class Case:
    """A set of words that is the root of one branch-and-bound tree."""

    length: int
    letter: int  # of the last token
    stages: tuple[int, ...]  # the trellis stages from which the last token is read


def can_bound(backend: Backend) -> TypeGuard[ReferenceBackend]:
    """Return whether a proof by bounds supports this model and task.

    A causal model may have any number of blocks, and is read at its last token. A bidirectional model must have one
    block, and may also be read at the prompt's first token. Every block must have attention heads, a last token that is
    read must not be padding, the labels must be expressible as conditions, and there may be at most `MAX_OUTPUTS`
    outputs.
    """
    if not isinstance(backend, ReferenceBackend) or not has_conditions(backend.task):
        return False
    task, network = backend.task, backend.network
    is_bidirectional = network.config.attention_dir != "causal"
    if task.tokens.read_at == "first":
        readout_fits = is_bidirectional and bool(task.tokens.prompt)
    else:
        last_tokens = task.tokens.suffix[-1:] or task.tokens.symbols
        readout_fits = task.tokens.read_at == "last" and task.tokens.pad_token not in last_tokens
    depth_fits = len(network.blocks) == 1 if is_bidirectional else len(network.blocks) >= 1
    has_heads = all(block.heads and block.d_head and len(block.out.weight) for block in network.blocks)
    return readout_fits and depth_fits and has_heads and len(task.outputs) <= MAX_OUTPUTS


def cases_of(task: Task, conditions: Conditions, trellis: Trellis, length: int) -> list[Case]:
    """Return the fewest cases that cover the live words of that length, except for words that have no conditions."""
    position = task.encoding.token_count(length) - 1
    states = len(conditions.signs)  # `signs` [state, output] is 1 if the logit must be high, -1 if low, and 0 if free
    # Edges are sorted by position, and `before` counts the earlier ones. These are the edges that read the last token.
    edges = trellis.edges[trellis.edges.before(position) : trellis.edges.before(position + 1)]
    suffix_read, state = np.divmod(trellis.stage[edges.target], states)
    groups: dict[tuple[int, bytes], list[int]] = {}
    for edge in np.flatnonzero(suffix_read == len(task.tokens.suffix)).tolist():
        signs = conditions.signs[state[edge]]
        # With `Argmax`, the label is the top output, which demands nothing unless some other logit must be lower.
        if (signs < 0).any() if isinstance(task.readout, Argmax) else signs.any():
            key = int(edges.letter[edge]), signs.tobytes()
            groups.setdefault(key, []).append(int(trellis.stage[edges.source[edge]]))
    return [Case(length, letter, tuple(stages)) for (letter, _), stages in groups.items()]


def final_states(task: Task, conditions: Conditions, cases: Sequence[Case]) -> np.ndarray:
    """Return for each case one automaton state in which its words end. All such states have the same conditions."""
    before = np.array([case.stages[0] for case in cases], np.int64) % len(conditions.signs)
    # A suffix token leaves the state unchanged, and a symbol moves it by the transition table `delta`.
    return before if task.tokens.suffix else conditions.moves.delta[before, [case.letter for case in cases]]


def root_regions(tables: Tables, cases: Sequence[Case], root: np.ndarray, node: np.ndarray) -> Regions:
    """Return the unsplit region of each case whose index is in `root`.

    `node` has each one's node number in the search trees of branch and bound. `tables` holds the bounds on each block's
    keys and values, and supplies the task and the trellis.
    """
    task, trellis, chosen = tables.backend.task, tables.base_trellis, [cases[number] for number in root]
    stages = np.zeros((len(chosen), trellis.stages), bool)
    for row, case in zip(stages, chosen):
        row[list(case.stages)] = True
    position = np.array([task.encoding.token_count(case.length) - 1 for case in chosen])
    letter = np.array([case.letter for case in chosen])
    token = np.array([*task.tokens.symbols, *task.tokens.suffix[-1:]])[letter]
    allowed = np.ones((len(chosen), trellis.positions, trellis.letters), bool)
    # No letter is excluded yet. `tables.heads` has an entry for each block, and `like` is a template for new tensors.
    return Regions.roots(root, node, position, token, letter, stages, allowed, len(tables.heads), tables.like)
