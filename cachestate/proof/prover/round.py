"""One round of a proof: with one set of tables, the open cases are split until each is proved or past its effort."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cachestate.proof.batches import answers, batch_size, margin_work
from cachestate.proof.cases import Case, final_states, whole_regions
from cachestate.proof.frontier import Frontier, Passage
from cachestate.proof.hints import Round
from cachestate.proof.margins import has_few_words, margins_of, true_margins, words_of
from cachestate.proof.prover import splitting
from cachestate.proof.prover.extremes import extreme_words, holds_wrong_point
from cachestate.proof.prover.refinement import Refiner
from cachestate.proof.regions import Forest, Regions, Split
from cachestate.proof.tables import Tables
from cachestate.tasks.conditions import Conditions
from cachestate.util.arrays import BoolArray, FloatArray, IntArray
from cachestate.util.budget import Budget

LENGTHS_AHEAD = 6  # are begun together: easy ones then share batches, and little is lost on those past a hard one
EFFORT_AHEAD = 256  # regions for a case, after which it waits for all shorter ones
PATIENT_EFFORT = 4096  # from here on, a case may cost as much as finer tables would, unless a shorter one has failed
FINER_PIECES = 4  # times as many, at least, in the next round's tables
PROBED = 2  # regions of a batch that hold a wrong point have their extreme words run
ANY_LENGTH = np.iinfo(int).max
MAX_DEPTH = 200  # a region that deep holds a near tie, or its bounds do not narrow


@dataclass(frozen=True)
class Met:
    """A word with too small a margin."""

    word: tuple[int, ...]
    margin: float


@dataclass(frozen=True)
class _Bounded:
    least: FloatArray
    open_rows: np.ndarray
    splits: Sequence[Split | None]  # [open row]; None where no split can help
    is_loose: BoolArray  # [open row] it is unbounded, or holds a point that breaks the conditions
    met: list[Met]
    work: float  # of the words that were run


class Sweep:
    """Its cases are in the order of their lengths. It can be left at any step, and taken up again."""

    def __init__(
        self, tables: Tables, refiner: Refiner, conditions: Conditions, cases: list[Case], effort: int
    ) -> None:
        self.tables, self.refiner, self.conditions, self.cases, self.effort = tables, refiner, conditions, cases, effort
        self.lengths = np.array([case.length for case in cases])
        self.states = final_states(tables.backend.task, conditions, cases)
        self.forest, self.frontier = Forest(), Frontier()
        self.roots = self.forest.plant(len(cases))
        self.put_off: dict[int, list[Regions]] = {}  # by case
        self.begun = 0  # cases
        self.waiting = np.ones(len(cases), np.int64)  # [case] regions that are not yet bounded
        self.spent = np.zeros(len(cases), np.int64)  # [case] regions
        self.least = np.full(len(cases), np.inf)  # [case] margin of those that are proved
        self.has_failed = np.zeros(len(cases), bool)
        self.is_loose = np.zeros(len(cases), bool)  # [case] whether some of its latest regions were
        self.is_wanted = np.ones(len(cases), bool)

    @property
    def is_proved(self) -> BoolArray:
        return (self.waiting == 0) & ~self.has_failed

    def is_running_low(self) -> bool:
        """Whether too few regions wait to fill the batches."""
        return len(self.frontier) < batch_size(self.tables.bounds, len(self.tables.heads))

    @property
    def shortest(self) -> int:
        """The least length of a case that is still worked on."""
        return self.lengths[self.is_wanted & ~self.has_failed & (self.waiting > 0)].min(initial=ANY_LENGTH)

    def begin_more(self, budget: Budget) -> None:
        """Behind the regions that wait: the cases that were put off and whose turn has come, or else new ones."""
        shortest = self.shortest
        if due := [case for case in self.put_off if self.lengths[case] <= shortest]:
            self.frontier.regions[:0] = [regions for case in due for regions in self.put_off.pop(case)]
            return
        tables, is_near = self.tables, self.is_wanted & (self.lengths - LENGTHS_AHEAD < shortest)
        if not len(left := self.begun + np.flatnonzero(is_near[self.begun :])):
            return
        tables.extend(tables.backend.task.encoding.token_count(int(self.lengths[left[-1]])) - 1, budget, self.refiner)
        left = left[: batch_size(tables.bounds, len(tables.heads))]
        self.frontier.regions.insert(0, whole_regions(tables, self.cases, left, self.roots[left]))
        self.begun = int(left[-1]) + 1

    def step(self, budget: Budget) -> list[Met]:
        """The next batches. Nothing has changed if the budget's time ends."""
        bounds, is_wanted = self.tables.bounds, self.is_wanted & ~self.has_failed
        found = answers(bounds, self.bounded, self.frontier, len(bounds.heads), budget, is_wanted)
        for passage, answer in found:
            self.take(passage, answer)
            budget.spend(answer.work + margin_work(bounds, len(passage)))
        return [met for _, answer in found for met in answer.met]

    def bounded(self, passage: Passage) -> _Bounded:
        bounds, conditions, state = self.tables.bounds, self.conditions, self.states[passage.regions.root]
        targets = conditions.targets(self.lengths[passage.regions.root])
        margins = margins_of(bounds, conditions, passage, state, targets)
        if not len(rows := np.flatnonzero(~(margins.least > targets))):
            return _Bounded(margins.least, rows, [], np.zeros(0, bool), [], margins.work)

        failing = passage[rows]
        is_wrong = holds_wrong_point(bounds, conditions, failing, state[rows], margins.slopes[rows])
        is_run, met, work = has_few_words(failing), [], margins.work
        order = np.lexsort((margins.least[rows], ~is_run))
        for place in order[(is_wrong | is_run)[order]][:PROBED].tolist():
            one, slopes = failing[place : place + 1], margins.slopes[rows[place]]
            words = words_of(bounds, one)[1] if is_run[place] else extreme_words(bounds, conditions, one, slopes)
            met += self.worst_of(words, state[rows[place]])
            work += bounds.backend.words_work(*words.shape)
        halving = splitting.HEAD_HALVING if self.tables.grain.by_head else splitting.CASE_HALVING
        splits = splitting.choose(bounds, failing, margins.output[rows], is_wrong, halving)
        return _Bounded(margins.least, rows, splits, is_wrong | np.isinf(margins.least[rows]), met, work)

    def worst_of(self, words: IntArray, state: int) -> list[Met]:
        """If its margin is too small."""
        if not len(words):
            return []
        margins = true_margins(self.tables.bounds, self.conditions, words, np.full(len(words), state))
        return (
            []
            if margins.min() > self.conditions.targets(words.shape[1])
            else [Met(tuple(words[margins.argmin()].tolist()), float(margins.min()))]
        )

    def take(self, passage: Passage, answer: _Bounded) -> None:
        regions, rows = passage.regions, answer.open_rows
        np.add.at(self.spent, regions.root, 1)
        np.add.at(self.waiting, regions.root, -1)
        np.add.at(self.waiting, regions.root[rows], 2)
        is_proved = answer.least > self.conditions.targets(self.lengths[regions.root])
        np.minimum.at(self.least, regions.root, np.where(is_proved, answer.least, np.inf))
        self.is_loose[regions.root[rows]] = False
        self.is_loose[regions.root[rows[answer.is_loose]]] = True

        is_stuck = np.array([split is None for split in answer.splits], bool) | (regions.depth[rows] >= MAX_DEPTH)
        self.has_failed[regions.root[rows[is_stuck]]] = self.is_loose[regions.root[rows[is_stuck]]] = True
        pieces = len(self.tables.forest.splits) if self.effort >= PATIENT_EFFORT else 0
        is_before_failures = self.lengths < self.lengths[self.has_failed].min(initial=ANY_LENGTH)
        allowed = np.maximum(self.effort, FINER_PIECES * pieces * is_before_failures)
        self.has_failed |= self.spent + self.waiting > allowed
        for node, split in zip(regions.node[rows].tolist(), answer.splits):
            if split is not None:
                self.forest.split(node, split)
        is_ahead = ((self.lengths > self.shortest) & (self.spent > EFFORT_AHEAD))[regions.root]
        self.frontier.push_parts(passage[np.flatnonzero(~is_ahead)], self.forest)
        is_ahead &= self.forest.is_split(regions.node) & ~passage.is_empty
        for case in np.unique(regions.root[is_ahead]).tolist():
            parts = regions[np.flatnonzero(is_ahead & (regions.root == case))].parts(self.forest)
            self.put_off.setdefault(case, []).append(parts)

    def hints(self) -> Round:
        tables, proved = self.tables, np.flatnonzero(self.is_proved).tolist()
        longest = max((self.cases[case].length for case in proved), default=0)
        edges = tables.trellis.edges.before(tables.backend.task.encoding.token_count(longest) - 1)
        pieces = tuple(tuple(map(tables.forest.tree, roots[:edges].tolist())) for roots in tables.roots)
        return Round(tables.grain, pieces, tuple((self.cases[case], self.forest.tree(case)) for case in proved))
