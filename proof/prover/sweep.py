"""One round of a proof: with one set of tables, the open cases are split until each is proved or past its effort."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cachestate.base.arrays import BoolArray, FloatArray
from cachestate.base.budget import Budget, Late
from cachestate.proof.cases import Case, final_states, whole_regions
from cachestate.proof.hints import Round
from cachestate.proof.margins import margins_of, true_margins
from cachestate.proof.prover import splitting
from cachestate.proof.prover.extremes import extreme_words, has_wrong_centre
from cachestate.proof.prover.filling import Refiner
from cachestate.proof.regions import Forest, Regions, Split, Stack
from cachestate.proof.tables import Tables
from cachestate.question.conditions import Conditions
from cachestate.question.readout import NEAR_TIE

LENGTHS_AHEAD = 6  # are begun together: easy ones then share batches, and little is lost on those past a hard one
PROBED = 2  # regions of a batch whose extreme words are run
MAX_DEPTH = 200  # a region that deep holds a near tie, or its bounds do not narrow


@dataclass(frozen=True)
class Met:
    """A word with too small a margin."""

    word: tuple[int, ...]
    margin: float


@dataclass(frozen=True)
class _Bounded:
    regions: Regions
    least: FloatArray
    open_rows: np.ndarray
    splits: Sequence[Split | None]  # [open row]; None where no split can help
    is_loose: BoolArray  # [open row] it is unbounded, or holds a point that breaks the conditions
    met: list[Met]
    work: float


class Sweep:
    """Its cases are in the order of their lengths. It can be left at any step, and taken up again."""

    def __init__(
        self, tables: Tables, refiner: Refiner, conditions: Conditions, cases: list[Case], effort: int
    ) -> None:
        self.tables, self.refiner, self.conditions, self.cases, self.effort = tables, refiner, conditions, cases, effort
        self.lengths = np.array([case.length for case in cases])
        self.states = final_states(tables.runner.question, conditions, cases)
        self.forest, self.stack = Forest(), Stack()
        self.roots = self.forest.plant(len(cases))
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

    def begin_more(self, budget: Budget) -> bool:
        """Whether any wanted case was left."""
        if not len(left := self.begun + np.flatnonzero(self.is_wanted[self.begun :])):
            return False
        tables, left = self.tables, left[self.lengths[left] < self.lengths[left[0]] + LENGTHS_AHEAD]
        tables.extend(tables.runner.question.tokens_in(int(self.lengths[left[-1]])) - 1, budget, self.refiner)
        left = left[: tables.bounds.batch_size(len(tables.heads))]
        self.stack.push(whole_regions(tables, self.cases, left, self.roots[left]))
        self.begun = int(left[-1]) + 1
        return True

    def step(self, budget: Budget) -> list[Met]:
        """One batch from the stack. Nothing has changed if the budget's time ends."""
        bounds = self.tables.bounds
        regions = self.stack.pop(bounds.batch_size(len(bounds.heads)))
        regions = regions[np.flatnonzero((self.is_wanted & ~self.has_failed)[regions.root])]
        try:
            answers = bounds.answers(self.bounded, regions[np.arange(len(regions))], budget)
        except Late:
            self.stack.push(regions)
            raise
        for answer in reversed(answers):
            self.take(answer)
            budget.spend(answer.work)
        return [met for answer in answers for met in answer.met]

    def bounded(self, regions: Regions) -> _Bounded:
        bounds, conditions, state = self.tables.bounds, self.conditions, self.states[regions.root]
        passage = bounds.passage(regions)
        margins = margins_of(bounds, conditions, passage, state, np.full(len(regions), NEAR_TIE))
        rows, work = np.flatnonzero(~(margins.least > NEAR_TIE)), bounds.work(passage)
        if not len(rows):
            return _Bounded(regions, margins.least, rows, [], np.zeros(0, bool), [], work)

        failing = passage[rows]
        is_wrong = has_wrong_centre(bounds, conditions, failing, state[rows])
        met = []
        for place in np.lexsort((margins.least[rows], ~is_wrong, failing.words > 1))[:PROBED].tolist():
            words = extreme_words(bounds, conditions, failing[np.array([place])], margins.slopes[rows[place]])
            found = true_margins(bounds, conditions, words, state[rows[place]].repeat(len(words))) if len(words) else []
            met += [Met(tuple(word), margin) for word, margin in zip(words.tolist(), found) if not margin > NEAR_TIE]
        splits = splitting.choose(bounds, failing, margins.output[rows], is_wrong)
        return _Bounded(regions, margins.least, rows, splits, is_wrong | np.isinf(margins.least[rows]), met, work)

    def take(self, answer: _Bounded) -> None:
        regions, rows = answer.regions, answer.open_rows
        np.add.at(self.spent, regions.root, 1)
        np.add.at(self.waiting, regions.root, -1)
        np.add.at(self.waiting, regions.root[rows], 2)
        np.minimum.at(self.least, regions.root, np.where(answer.least > NEAR_TIE, answer.least, np.inf))
        self.is_loose[regions.root[rows]] = False
        self.is_loose[regions.root[rows[answer.is_loose]]] = True

        is_stuck = np.array([split is None for split in answer.splits], bool) | (regions.depth[rows] >= MAX_DEPTH)
        self.has_failed[regions.root[rows[is_stuck]]] = self.is_loose[regions.root[rows[is_stuck]]] = True
        self.has_failed |= self.spent + self.waiting > self.effort
        going_on = [(row, split) for row, split in zip(rows.tolist(), answer.splits) if split is not None]
        for row, split in going_on:
            self.forest.split(int(regions.node[row]), split)
        self.stack.push(regions[np.array([row for row, _ in going_on], np.int64)].parts(self.forest))

    def hints(self) -> Round:
        tables, proved = self.tables, np.flatnonzero(self.is_proved).tolist()
        longest = max((self.cases[case].length for case in proved), default=0)
        edges = tables.trellis.edges.before(tables.runner.question.tokens_in(longest) - 1)
        pieces = tuple(tuple(map(tables.forest.tree, roots[:edges].tolist())) for roots in tables.roots)
        return Round(tables.grain, pieces, tuple((self.cases[case], self.forest.tree(case)) for case in proved))
