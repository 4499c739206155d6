"""Greedy forward selection of the few terms that best predict what a head writes to the residual stream.

A *term* is a feature of a prefix, such as a count or an earlier symbol. Prefixes that agree in position, last symbol
and the chosen terms form a *class*. The head's write after a prefix is predicted by the mean over the other prefixes in
its class. Because that error is leave-one-out, a term gains nothing merely by making the classes small.

Terms are added one at a time, and then each may be dropped or replaced once. A term's *gain* is the fall in the squared
error when it is added. An `Intervention` holds sampled words, with the model's answers (`labels` [position, word]) and
each head's writes on them. Its *pool* is the prefixes that are not held out for testing, as flat indices into `labels`.
The search uses those that end at one of three positions, and the axis `index` in a shape runs over these
prefixes. *Work* is the budget's unit, about one multiplication.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from cachestate.automata.layered.rows import number_rows  # each row's class of equal rows; each class's first row
from cachestate.interpret.head_formulas.candidates import Terms, merge_two
from cachestate.interpret.head_formulas.intervention import Head, Intervention
from cachestate.interpret.head_formulas.terms import Count, Term
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.budget import Budget
from cachestate.util.executors import ThreadExecutor
from cachestate.util.jit import in_place  # compiles with numba

AXES = 4  # principal components of the write; they held over 95% of the variance in the heads that were tried
MAX_TERMS = 6
# The gain that a term must exceed to be kept, as a share of the error with no terms. Two counts are replaced by their
# sum or difference unless keeping them apart gains more than this.
MIN_GAIN = 0.002
PART_COST = 0.01  # a term's gain is discounted by this share per node of its expression, to favour short terms
FINALISTS = 64  # candidates that are scored on all prefixes, after a first round on a sample
SAMPLE_RUN, SAMPLE_STEP = 256, 8  # for that sample, classes are cut into runs of up to 256, and every eighth is kept
VALUES = 256  # a term's values are stored modulo this, in one byte
# The work per prefix and term, for computing the term's value, scoring it, and splitting the classes by it.
WORK_PER_VALUE, WORK_PER_SCORED, WORK_PER_SPLIT = 40, 100, 800


@dataclass(frozen=True)
class Fit:
    """A partition of the prefixes into classes, and the errors of predicting the head's writes from it."""

    writes: FloatArray  # [index, axis] on their `AXES` principal components
    classes: IntArray  # [index]
    errors: FloatArray  # [index] the squared leave-one-out error
    refinements: dict[Terms, Fit] = field(default_factory=dict)  # a cache of the fits that add terms to this one

    @property
    def error(self) -> float:
        """The total squared error."""
        return float(self.errors.sum())

    def split_by(self, values: np.ndarray) -> Fit:
        """Return the fit whose classes are further split by `values` [index]."""
        classes, first = number_rows(np.column_stack([self.classes, values]))
        sums, sizes, errors = np.zeros((len(first), AXES)), np.zeros(len(first), np.int32), self.errors.copy()
        _leave_one_out_errors(classes, self.writes, sums, sizes, errors)
        return Fit(self.writes, classes, errors)

    def gains_by(self, values: np.ndarray, terms: IntArray, on_sample: bool) -> FloatArray:
        """Return how much `error` would fall from a split by each candidate term.

        `values` is [term, index], and `terms` selects its rows. With `on_sample`, only a sample of prefixes is scored.
        """
        order = np.argsort(self.classes, kind="stable")
        order = order[np.bincount(self.classes)[self.classes[order]] > 1]  # a class of one cannot be split
        groups = self.classes[order]
        if on_sample:  # cut the classes into runs, and keep some of the runs whole
            groups = ((np.arange(len(order)) - np.searchsorted(groups, groups)) % SAMPLE_RUN == 0).cumsum()
            order, groups = order[groups % SAMPLE_STEP == 1], groups[groups % SAMPLE_STEP == 1]
        ends = ints(np.append(np.diff(groups).nonzero()[0] + 1, len(order)))
        writes = self.writes[order]
        moments = np.column_stack([np.ones(len(order)), self.errors[order], np.square(writes).sum(1), writes])

        def errors_of(part: IntArray) -> FloatArray:
            errors, sums, seen = (
                np.zeros(len(part)),
                np.zeros((VALUES, moments.shape[1])),
                np.zeros(VALUES + 1, np.uint8),
            )
            _split_errors(values.take(part, 0).take(order, 1), ends, moments, sums, seen, errors)
            return errors

        executor = ThreadExecutor()  # its `answers` is a parallel map, here with an unlimited budget
        errors = np.concatenate([*executor.answers(errors_of, np.array_split(terms, executor.workers), Budget())])
        return self.errors[order].sum() - errors


@dataclass(frozen=True)
class Candidates:
    """The terms to choose from, with their values."""

    terms: Sequence[Term]
    values: np.ndarray  # [term, index]
    discount: FloatArray  # [term] the factor on its gain, which penalises size


class Search:
    """Chooses terms for the heads of one model, on the intervention's pool of training prefixes."""

    def __init__(self, intervention: Intervention) -> None:
        self.intervention = intervention
        length, words = intervention.labels.shape
        gap = length // 3 | 1  # odd, so that the three positions include both parities
        self.indices = intervention.pool[np.isin(intervention.pool // words, length - 1 - gap * np.arange(3))]
        self._values: dict[Term, np.ndarray] = {}

    def best(self, head: Head, offered: Sequence[Term], max_terms: int) -> Terms:
        """Return up to `max_terms` of the `offered` terms, the most informative first. Ties go to the first offered."""
        base, candidates, terms = self._base_fit(head), self._candidates(offered), tuple[Term, ...]()
        while len(terms) < max_terms:
            if self._gain(base, terms, more := self._add_best(base, terms, candidates)) <= MIN_GAIN:
                break
            terms = self._merged(base, more)
        for term in terms:
            if self.intervention.budget.is_spent():
                break
            rest = tuple(other for other in terms if other != term)
            if self._gain(base, rest, terms) <= MIN_GAIN:
                terms = rest
            elif self._gain(base, terms, other := self._add_best(base, rest, candidates)) > MIN_GAIN:
                terms = other
        ordered = tuple[Term, ...]()  # the chosen terms, sorted by another greedy selection among them
        for _ in terms:
            ordered = self._add_best(base, ordered, self._candidates([term for term in terms if term not in ordered]))
        return ordered

    def _candidates(self, terms: Sequence[Term]) -> Candidates:
        sizes = np.array([term.size for term in terms])
        return Candidates(terms, np.stack([self._values_of(term) for term in terms]), (1 - PART_COST) ** sizes)

    def _add_best(self, base: Fit, terms: Terms, candidates: Candidates) -> Terms:
        """Return `terms` followed by the candidate with the highest discounted gain."""
        self.intervention.budget.check_time()
        fit, chosen = self._fit(base, terms), ints(np.arange(len(candidates.terms)))
        if len(chosen) > 2 * FINALISTS:
            self.intervention.budget.spend(WORK_PER_SCORED * len(chosen) * len(self.indices) / SAMPLE_STEP)
            estimates = fit.gains_by(candidates.values, chosen, on_sample=True) * candidates.discount
            chosen = ints(np.sort(np.argsort(-estimates, kind="stable")[:FINALISTS]))
        self.intervention.budget.spend(WORK_PER_SCORED * len(chosen) * len(self.indices))
        gains = fit.gains_by(candidates.values, chosen, on_sample=False) * candidates.discount[chosen]
        return (*terms, candidates.terms[chosen[gains.astype(np.float32).argmax()]])

    def _merged(self, base: Fit, terms: Terms) -> Terms:
        """Replace two counts with their sum or difference, if that predicts as well."""
        options = [*merge_two(terms, lambda term: isinstance(term, Count))]
        return next((fewer for fewer in options if self._gain(base, fewer, terms) <= MIN_GAIN), terms)

    def _gain(self, base: Fit, old: Terms, new: Terms) -> float:
        """Return how much better the `new` terms predict than the `old`, as a share of the base fit's error."""
        return (self._fit(base, old).error - self._fit(base, new).error) / (base.error or 1)

    def _fit(self, base: Fit, terms: Terms) -> Fit:
        """Return the base fit with its classes split by `terms`."""
        if not terms:
            return base
        if terms not in base.refinements:
            self.intervention.budget.spend(WORK_PER_SPLIT * len(self.indices))
            base.refinements[terms] = self._fit(base, terms[:-1]).split_by(self._values_of(terms[-1]))
        return base.refinements[terms]

    def _base_fit(self, head: Head) -> Fit:
        """Return the *base* fit, whose classes are by position and last symbol alone.

        Its `writes` are the head's writes minus their class means, projected on their principal components.
        """
        classes = ints(self.intervention.classes(())[self.indices])
        writes = self.intervention.written_at(head, self.indices).cpu().double()
        members = torch.from_numpy(classes).long()
        sums = writes.new_zeros(classes.max() + 1, writes.shape[1]).index_add(0, members, writes)
        writes = torch.nn.functional.pad(writes - (sums / members.bincount()[:, None])[members], (0, AXES))
        axes = torch.linalg.eigh(writes.T @ writes)[1][:, -AXES:]
        # Splitting the classes by themselves only computes their errors.
        return Fit((writes @ axes).numpy(), classes, np.zeros(len(classes))).split_by(classes)

    def _values_of(self, term: Term) -> np.ndarray:
        """Return a term's values [index]."""
        if term not in self._values:
            self.intervention.budget.check_time()
            self.intervention.budget.spend(WORK_PER_VALUE * self.intervention.labels.size)
            self._values[term] = self.intervention.evaluator.compute(term).ravel()[self.indices].astype(np.uint8)
        return self._values[term]


@in_place
def _leave_one_out_errors(
    classes: IntArray, writes: FloatArray, sums: FloatArray, sizes: IntArray, errors: FloatArray
) -> None:
    """Write into `errors` each prefix's squared distance from the mean of the others in its class.

    A prefix that is alone in its class keeps its previous error. `sums` and `sizes` are zeroed scratch space.
    """
    for index in range(len(classes)):
        sizes[classes[index]] += 1
        for axis in range(AXES):
            sums[classes[index], axis] += writes[index, axis]
    for index in range(len(classes)):
        others = sizes[classes[index]] - 1
        if others:
            error = 0.0
            for axis in range(AXES):
                coordinate = writes[index, axis]
                error += (coordinate - (sums[classes[index], axis] - coordinate) / others) ** 2
            errors[index] = error


@in_place
def _split_errors(
    values: np.ndarray, ends: IntArray, moments: FloatArray, sums: FloatArray, seen: np.ndarray, totals: FloatArray
) -> None:
    """Write into `totals` [term] the leave-one-out error after splitting the classes by each row of `values`.

    The classes are consecutive runs of prefixes, which stop at `ends`. A prefix's row of `moments` holds 1, its
    previous error, the squared norm of its write, and the write. `sums` [value, moment] is zeroed scratch space, and
    `seen` is scratch space for the distinct values in a class.

    The leave-one-out error of n > 1 members is (n / (n - 1))^2 times the sum of their squared distances from their
    mean.
    """
    for term in range(len(values)):
        start, total = 0, 0.0
        for end in ends:
            count = 0
            for index in range(start, end):
                value = values[term, index]
                seen[count] = value
                count += sums[value, 0] == 0
                for column in range(AXES + 3):
                    sums[value, column] += moments[index, column]
            for index in range(count):
                value = seen[index]
                size, square = sums[value, 0], 0.0
                for column in range(3, AXES + 3):
                    square += sums[value, column] ** 2
                total += (sums[value, 2] * size - square) * size / (size - 1) ** 2 if size > 1 else sums[value, 1]
                for column in range(AXES + 3):
                    sums[value, column] = 0
            start = end
        totals[term] = total
