"""One round of branch and bound, with one set of key-value tables, to prove that a model gives an automaton's labels.

A *case* is a set of words of one length with the same `Conditions`, the inequalities that the automaton's label demands
of the logits. The *margin* is how far the logits are from violating them. A case is split into *regions*: subsets of
its words, with a box around each block's attention output. A region is *proved* once a lower bound on its margin
exceeds a small *target*, and is *open* until then. A case *fails* if it needs more regions than the `effort` in the
round's settings (`Level`), or if an open region can be split no further.

Regions wait on a stack, the `Frontier`. The `Forest` has a tree of splits for each case, in which a region is a `node`.
A region's `root` is the index of its case. A `PropagatedBatch` is some regions with bounds on their activations.

The `Tables` bound each block's keys and values on all words, and their `resolution` sets how finely. They are filled on
demand, by splitting sets of words into *pieces* as the `Refiner` chooses. `tables.bounds` propagates regions through
the model, and `tables.heads` has an entry for each block. *Work* is a cost, in units of about one multiplication.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cachestate.proof.batches import batch_size, margin_work, run_batches
from cachestate.proof.cases import Case, final_states, root_regions
from cachestate.proof.frontier import Frontier, PropagatedBatch
from cachestate.proof.hints import Round
from cachestate.proof.margins import has_few_words, margins_of, true_margins, words_of
from cachestate.proof.prover import splitting
from cachestate.proof.prover.counterexamples import extreme_words, has_violating_point
from cachestate.proof.prover.levels import Level
from cachestate.proof.prover.refinement import Refiner
from cachestate.proof.regions import Forest, Regions, Split
from cachestate.proof.tables import Tables
from cachestate.tasks.conditions import Conditions
from cachestate.util.arrays import BoolArray, FloatArray, IntArray
from cachestate.util.budget import Budget

EFFORT_AHEAD = 256  # regions after which a case waits for all shorter ones to be settled
# In a round with at least this `effort`, a case may instead use as many regions as the next round's tables would have
# pieces, if that is more. That holds only while no case of its length or a shorter one has failed.
PATIENT_EFFORT = 4096
FINER_PIECES = 4  # the next round's tables have at least this many times as many pieces
PROBED = 2  # the most open regions per batch whose likeliest counterexamples are run
ANY_LENGTH = np.iinfo(int).max
MAX_WEAK_WORDS = 64  # words with the weakest bounds are kept, so that the model can be fine-tuned on them
MAX_DEPTH = 200  # a region this deep has a margin too near the target, or its bounds do not converge


@dataclass(frozen=True)
class CloseCall:
    """A word at which a bound is weak, with its true margin. It is a counterexample if that is negative."""

    word: tuple[int, ...]
    margin: float


@dataclass(frozen=True)
class _BatchResult:
    """The margin bounds of a batch, and the splits chosen for the regions that are still open."""

    least: FloatArray  # [region] its margin bound
    open_rows: np.ndarray  # the regions whose bound does not exceed the target
    splits: Sequence[Split | None]  # [open row]; None where no split can help
    is_loose: BoolArray  # [open row] whether it has no finite bound, or a point in its boxes violates the conditions
    close_calls: list[CloseCall]
    work: float  # of the words that were run
    probed: Sequence[CloseCall] = ()  # for some open regions, the word that was run with the least margin


class RoundSearch:
    """The state of one round's search, which can be suspended after any step. The cases are sorted by length."""

    def __init__(
        self, tables: Tables, refiner: Refiner, conditions: Conditions, cases: list[Case], level: Level
    ) -> None:
        self.tables, self.refiner, self.conditions, self.cases, self.level = tables, refiner, conditions, cases, level
        self.lengths = np.array([case.length for case in cases])
        # [case] the number of positions before its last token, for which it needs the tables
        self.positions = np.array([tables.backend.task.encoding.token_count(case.length) - 1 for case in cases])
        self.states = final_states(tables.backend.task, conditions, cases)  # [case] an automaton state that it ends in
        self.forest, self.frontier = Forest(), Frontier()
        self.roots = self.forest.add_roots(len(cases))
        self.deferred: dict[int, list[Regions]] = {}  # by case, the regions that wait for shorter cases
        self.weak_words: deque[tuple[int, ...]] = deque(maxlen=MAX_WEAK_WORDS)  # the latest that were probed
        self.begun = 0  # the number of cases started
        self.waiting = np.ones(len(cases), np.int64)  # [case] the number of regions that are not yet bounded
        self.spent = np.zeros(len(cases), np.int64)  # [case] the number of regions bounded
        self.least = np.full(len(cases), np.inf)  # [case] the least margin bound of its proved regions
        self.has_failed = np.zeros(len(cases), bool)
        # [case] whether some of its latest regions were loose (see `_BatchResult`), or could be split no further
        self.is_loose = np.zeros(len(cases), bool)
        self.is_wanted = np.ones(len(cases), bool)  # [case] the caller sets it to False to drop a case's regions

    @property
    def is_proved(self) -> BoolArray:
        """Whether each case has all its regions proved."""
        return (self.waiting == 0) & ~self.has_failed

    def is_running_low(self) -> bool:
        """Return whether the frontier has too few regions to fill a batch."""
        return len(self.frontier) < batch_size(self.tables.bounds, len(self.tables.heads))

    @property
    def shortest(self) -> int:
        """The least length of a case that is still being worked on."""
        return self.lengths[self.is_wanted & ~self.has_failed & (self.waiting > 0)].min(initial=ANY_LENGTH)

    def begin_more(self, budget: Budget) -> None:
        """Add regions to the bottom of the frontier: deferred ones whose turn has come, or else new cases."""
        shortest = self.shortest
        if due := [case for case in self.deferred if self.lengths[case] <= shortest]:
            self.frontier.regions[:0] = [regions for case in due for regions in self.deferred.pop(case)]
            return
        if len(left := self.next_cases(budget)[: batch_size(self.tables.bounds, len(self.tables.heads))]):
            self.frontier.regions.insert(0, root_regions(self.tables, self.cases, left, self.roots[left]))
            self.begun = int(left[-1]) + 1

    def next_cases(self, budget: Budget) -> np.ndarray:
        """Return the new cases within `lengths_ahead` of the shortest unsettled one, and fill the tables for them.

        The tables grow only once the frontier is empty. They then grow by many positions at once, which share batches,
        and not at all if the cases before have failed and ended the round.
        """
        is_near = self.is_wanted & (self.lengths - self.level.lengths_ahead < self.shortest)
        left = self.begun + np.flatnonzero(is_near[self.begun :])
        if len(left) and not self.frontier:
            self.tables.extend(int(self.positions[left[-1]]), budget, self.refiner)
        return left[self.positions[left] <= self.tables.filled_positions]

    def step(self, budget: Budget) -> list[CloseCall]:
        """Bound and split the next batches, and return the words found to have too small a margin.

        If the budget's time ends, `OutOfTime` is raised and the state is unchanged.
        """
        bounds, is_wanted = self.tables.bounds, self.is_wanted & ~self.has_failed
        results = run_batches(bounds, self.bound_batch, self.frontier, len(bounds.heads), budget, is_wanted)
        for batch, result in results:
            self.record(batch, result)
            self.weak_words += (call.word for call in result.probed)
            budget.spend(result.work + margin_work(bounds, len(batch)))
        return [close_call for _, result in results for close_call in result.close_calls]

    def bound_batch(self, batch: PropagatedBatch) -> _BatchResult:
        """Bound a batch's margins, probe its worst regions for counterexamples, and choose splits for the open ones.

        It changes no state, so batches can run concurrently.
        """
        bounds, conditions, state = self.tables.bounds, self.conditions, self.states[batch.regions.root]
        targets = conditions.targets(self.lengths[batch.regions.root])
        margins = margins_of(bounds, conditions, batch, state, targets)
        if not len(rows := np.flatnonzero(~(margins.least > targets))):
            return _BatchResult(margins.least, rows, [], np.zeros(0, bool), [], margins.work)

        # `slopes` is the gradient of a region's margin bound, which shows where in its boxes the margin is lowest. Of a
        # probed region with few words, all are run; of any other, only those that go furthest down that gradient.
        still_open, open_margins = batch[rows], margins[rows]
        is_wrong = has_violating_point(bounds, conditions, still_open, state[rows], open_margins)
        is_few, probed, work = has_few_words(bounds, still_open), [], margins.work
        order = np.lexsort((margins.least[rows], ~is_few))
        for index in order[(is_wrong | is_few)[order]][:PROBED].tolist():
            region, slopes = still_open[index : index + 1], margins.slopes[rows[index]]
            words = words_of(bounds, region)[1] if is_few[index] else extreme_words(bounds, conditions, region, slopes)
            probed += self.worst_of(words, state[rows[index]])
            work += bounds.backend.words_work(*words.shape)
        # Most splits bisect a box or divide the words by a symbol. `factor` weights the first kind, and `needs_letters`
        # favours the second. `error` is what a bound loses by relaxing nonlinearities.
        if self.tables.resolution.by_head:  # each head has its own box, and bisection also rules out words
            factor, needs_letters, gradient = splitting.HEAD_BISECTION, is_wrong, None
        else:  # bisection removes error, and so cannot prove a region whose bound would be negative even without any
            factor, gradient = splitting.CASE_BISECTION, open_margins.slopes
            needs_letters = open_margins.least + open_margins.error < 0
        splits = splitting.choose(bounds, still_open, open_margins.output, factor, needs_letters, gradient)
        close_calls = [call for call in probed if not call.margin > conditions.targets(len(call.word))]
        is_loose = is_wrong | np.isinf(margins.least[rows])
        return _BatchResult(margins.least, rows, splits, is_loose, close_calls, work, probed)

    def worst_of(self, words: IntArray, state: int) -> list[CloseCall]:
        """Run the words, and return a list of the one with the least margin, or an empty list if there are none."""
        if not len(words):
            return []
        margins = true_margins(self.tables.bounds, self.conditions, words, np.full(len(words), state))
        return [CloseCall(tuple(words[margins.argmin()].tolist()), float(margins.min()))]

    def record(self, batch: PropagatedBatch, result: _BatchResult) -> None:
        """Record a batch's results, mark the cases that have failed, and queue or defer the open regions' children."""
        regions, rows = batch.regions, result.open_rows
        np.add.at(self.spent, regions.root, 1)
        np.add.at(self.waiting, regions.root, -1)
        np.add.at(self.waiting, regions.root[rows], 2)
        is_proved = result.least > self.conditions.targets(self.lengths[regions.root])
        np.minimum.at(self.least, regions.root, np.where(is_proved, result.least, np.inf))
        self.is_loose[regions.root[rows]] = False
        self.is_loose[regions.root[rows[result.is_loose]]] = True

        is_stuck = np.array([split is None for split in result.splits], bool) | (regions.depth[rows] >= MAX_DEPTH)
        self.has_failed[regions.root[rows[is_stuck]]] = self.is_loose[regions.root[rows[is_stuck]]] = True
        pieces = len(self.tables.forest.splits) if self.level.effort >= PATIENT_EFFORT else 0
        is_before_failures = self.lengths < self.lengths[self.has_failed].min(initial=ANY_LENGTH)
        allowed = np.maximum(self.level.effort, FINER_PIECES * pieces * is_before_failures)
        self.has_failed |= self.spent + self.waiting > allowed
        for node, split in zip(regions.node[rows].tolist(), result.splits):
            if split is not None:
                self.forest.split(node, split)
        is_ahead = ((self.lengths > self.shortest) & (self.spent > EFFORT_AHEAD))[regions.root]
        self.frontier.push_children(batch[np.flatnonzero(~is_ahead)], self.forest)
        is_ahead &= self.forest.is_split(regions.node) & ~batch.is_empty
        for case in np.unique(regions.root[is_ahead]).tolist():
            children = regions[np.flatnonzero(is_ahead & (regions.root == case))].children(self.forest)
            self.deferred.setdefault(case, []).append(children)

    def hints(self) -> Round:
        """Return the splits of the tables and of the proved cases, which are saved so that the proof can be rerun."""
        tables, proved = self.tables, np.flatnonzero(self.is_proved).tolist()
        longest = max((self.cases[case].length for case in proved), default=0)
        # The words are the paths of a layered DAG, the trellis. Each block after the first has a tree of pieces for
        # each edge. Only the edges before the last token of the longest proved words are needed.
        edges = tables.trellis.edges.before(tables.backend.task.encoding.token_count(longest) - 1)
        pieces = tuple(tuple(map(tables.forest.tree, roots[:edges].tolist())) for roots in tables.roots)
        return Round(tables.resolution, pieces, tuple((self.cases[case], self.forest.tree(case)) for case in proved))
