"""The few terms that best predict what a head writes, chosen one at a time. Then each may be replaced once.

A prefix is predicted by the mean of the other prefixes in its class, so a term gains nothing by splitting finely.
Three positions serve for choosing. The test is at all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from cachestate.automata.layered.rows import number_rows
from cachestate.interpret.head_formulas.candidates import Terms, merged
from cachestate.interpret.head_formulas.intervention import Head, Intervention
from cachestate.interpret.head_formulas.terms import Count, Term
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.budget import Budget
from cachestate.util.executors import ThreadExecutor
from cachestate.util.jit import in_place

AXES = 4  # of what a head writes; the heads that were tried have over 95% of their variance in so many
MAX_TERMS = 6
LEAST_GAIN = 0.002  # of the variance, for a term to be added, or for two counts to be kept apart
PART_COST = 0.01  # of its gain is taken off for each part of a term, so that a long one must earn its length
FINALISTS = 64  # of the candidates are scored on all places. They are picked on a sample...
ROUGH_RUN, ROUGH_STEP = 256, 8  # ...of every eighth run of places of one class
VALUES = 256  # a term's values are taken modulo this
WORK_PER_VALUE, WORK_PER_SCORED, WORK_PER_SPLIT = 40, 100, 800  # for each place and term


@dataclass(frozen=True)
class Fit:
    written: FloatArray  # [place, axis]
    classes: IntArray
    errors: FloatArray  # [place] squared
    finer: dict[Terms, Fit] = field(default_factory=dict)  # those that have been made from it

    @property
    def error(self) -> float:
        return float(self.errors.sum())

    def by(self, values: np.ndarray) -> Fit:
        """With its classes split by these values [place]."""
        classes, first = number_rows(np.column_stack([self.classes, values]))
        sums, sizes, errors = np.zeros((len(first), AXES)), np.zeros(len(first), np.int32), self.errors.copy()
        _left_out(classes, self.written, sums, sizes, errors)
        return Fit(self.written, classes, errors)

    def gains_by(self, values: np.ndarray, terms: IntArray, is_rough: bool) -> FloatArray:
        """[term] the fall in `error` from each of those rows of `values` [term, place]; if rough, on a sample."""
        order = np.argsort(self.classes, kind="stable")
        order = order[np.bincount(self.classes)[self.classes[order]] > 1]
        groups = self.classes[order]
        if is_rough:  # classes are cut into runs, and some runs are taken whole
            groups = ((np.arange(len(order)) - np.searchsorted(groups, groups)) % ROUGH_RUN == 0).cumsum()
            order, groups = order[groups % ROUGH_STEP == 1], groups[groups % ROUGH_STEP == 1]
        ends = ints(np.append(np.diff(groups).nonzero()[0] + 1, len(order)))
        written = self.written[order]
        moments = np.column_stack([np.ones(len(order)), self.errors[order], np.square(written).sum(1), written])

        def errors_of(part: IntArray) -> FloatArray:
            errors, sums, met = (
                np.zeros(len(part)),
                np.zeros((VALUES, moments.shape[1])),
                np.zeros(VALUES + 1, np.uint8),
            )
            _split_errors(values.take(part, 0).take(order, 1), ends, moments, sums, met, errors)
            return errors

        executor = ThreadExecutor()
        errors = np.concatenate([*executor.answers(errors_of, np.array_split(terms, executor.workers), Budget())])
        return self.errors[order].sum() - errors


@dataclass(frozen=True)
class Candidates:
    terms: Sequence[Term]
    values: np.ndarray  # [term, place]
    worth: FloatArray  # [term] what is left of a gain of 1


class Search:
    def __init__(self, trial: Intervention) -> None:
        self.trial = trial
        length, words = trial.labels.shape
        gap = length // 3 | 1  # odd, so that the positions are of both parities
        self.places = trial.pool[np.isin(trial.pool // words, length - 1 - gap * np.arange(3))]
        self._values: dict[Term, np.ndarray] = {}

    def best(self, head: Head, offered: Sequence[Term], most: int) -> Terms:
        """The most telling first. Of candidates that do equally well, the first is taken."""
        plain, candidates, terms = self._plain(head), self._candidates(offered), tuple[Term, ...]()
        while len(terms) < most:
            if self._gain(plain, terms, more := self._grown(plain, terms, candidates)) <= LEAST_GAIN:
                break
            terms = self._merged(plain, more)
        for term in terms:
            if self.trial.budget.is_spent():
                break
            rest = tuple(other for other in terms if other != term)
            if self._gain(plain, rest, terms) <= LEAST_GAIN:
                terms = rest
            elif self._gain(plain, terms, other := self._grown(plain, rest, candidates)) > LEAST_GAIN:
                terms = other
        ordered = tuple[Term, ...]()
        for _ in terms:
            ordered = self._grown(plain, ordered, self._candidates([term for term in terms if term not in ordered]))
        return ordered

    def _candidates(self, terms: Sequence[Term]) -> Candidates:
        sizes = np.array([term.size for term in terms])
        return Candidates(terms, np.stack([self._of(term) for term in terms]), (1 - PART_COST) ** sizes)

    def _grown(self, plain: Fit, terms: Terms, candidates: Candidates) -> Terms:
        self.trial.budget.check_time()
        fit, chosen = self._fit(plain, terms), ints(np.arange(len(candidates.terms)))
        if len(chosen) > 2 * FINALISTS:
            self.trial.budget.spend(WORK_PER_SCORED * len(chosen) * len(self.places) / ROUGH_STEP)
            rough = fit.gains_by(candidates.values, chosen, is_rough=True) * candidates.worth
            chosen = ints(np.sort(np.argsort(-rough, kind="stable")[:FINALISTS]))
        self.trial.budget.spend(WORK_PER_SCORED * len(chosen) * len(self.places))
        worth = fit.gains_by(candidates.values, chosen, is_rough=False) * candidates.worth[chosen]
        return (*terms, candidates.terms[chosen[worth.astype(np.float32).argmax()]])

    def _merged(self, plain: Fit, terms: Terms) -> Terms:
        options = [*merged(terms, lambda term: isinstance(term, Count))]
        return next((fewer for fewer in options if self._gain(plain, fewer, terms) <= LEAST_GAIN), terms)

    def _gain(self, plain: Fit, old: Terms, new: Terms) -> float:
        """As a share of the variance."""
        return (self._fit(plain, old).error - self._fit(plain, new).error) / (plain.error or 1)

    def _fit(self, plain: Fit, terms: Terms) -> Fit:
        if not terms:
            return plain
        if terms not in plain.finer:
            self.trial.budget.spend(WORK_PER_SPLIT * len(self.places))
            plain.finer[terms] = self._fit(plain, terms[:-1]).by(self._of(terms[-1]))
        return plain.finer[terms]

    def _plain(self, head: Head) -> Fit:
        """By position and last symbol."""
        classes = ints(self.trial.classes(())[self.places])
        written, members = self.trial.written_at(head, self.places).cpu().double(), torch.from_numpy(classes).long()
        sums = written.new_zeros(classes.max() + 1, written.shape[1]).index_add(0, members, written)
        written = torch.nn.functional.pad(written - (sums / members.bincount()[:, None])[members], (0, AXES))
        axes = torch.linalg.eigh(written.T @ written)[1][:, -AXES:]
        return Fit((written @ axes).numpy(), classes, np.zeros(len(classes))).by(classes)

    def _of(self, term: Term) -> np.ndarray:
        """[place] its values."""
        if term not in self._values:
            self.trial.budget.check_time()
            self.trial.budget.spend(WORK_PER_VALUE * self.trial.labels.size)
            self._values[term] = self.trial.along.once(term).ravel()[self.places].astype(np.uint8)
        return self._values[term]


@in_place
def _left_out(classes: IntArray, written: FloatArray, sums: FloatArray, sizes: IntArray, errors: FloatArray) -> None:
    """A place that is alone in its class keeps the error that it had."""
    for place in range(len(classes)):
        sizes[classes[place]] += 1
        for axis in range(AXES):
            sums[classes[place], axis] += written[place, axis]
    for place in range(len(classes)):
        others = sizes[classes[place]] - 1
        if others:
            error = 0.0
            for axis in range(AXES):
                own = written[place, axis]
                error += (own - (sums[classes[place], axis] - own) / others) ** 2
            errors[place] = error


@in_place
def _split_errors(
    values: np.ndarray, ends: IntArray, moments: FloatArray, sums: FloatArray, met: np.ndarray, found: FloatArray
) -> None:
    """Classes are runs of places, up to `ends`. `moments` [place] are 1, the old error, the square, and the vector.

    `sums` [value] is all 0, and `met` is room for the values in a class.
    Left out in turn, n members err by (n / (n - 1))^2 times their squared distances from their mean.
    """
    for term in range(len(values)):
        start, total = 0, 0.0
        for end in ends:
            count = 0
            for place in range(start, end):
                value = values[term, place]
                met[count] = value
                count += sums[value, 0] == 0
                for column in range(AXES + 3):
                    sums[value, column] += moments[place, column]
            for place in range(count):
                value = met[place]
                size, square = sums[value, 0], 0.0
                for column in range(3, AXES + 3):
                    square += sums[value, column] ** 2
                total += (sums[value, 2] * size - square) * size / (size - 1) ** 2 if size > 1 else sums[value, 1]
                for column in range(AXES + 3):
                    sums[value, column] = 0
            start = end
        found[term] = total
