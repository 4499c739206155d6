"""Many residual vectors as sums of rows from a few small tables, so that they need never be written out."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cachestate.base.arrays import FloatArray, IntArray, ints
from cachestate.base.loops import compiled
from cachestate.extractor.cascade.circuit import Gauge


@dataclass(frozen=True)
class Vectors:
    """Vectors of which only some coordinates are held."""

    columns: IntArray  # in rising order
    values: FloatArray  # [vector, column]

    def at(self, columns: IntArray) -> FloatArray:
        """[vector, column] for columns that are all held."""
        if len(columns) == len(self.columns):
            return self.values
        return self.values.take(self.columns.searchsorted(columns), axis=1)


@dataclass(frozen=True)
class Term:
    table: Vectors  # 0 in the coordinates that it does not hold
    entry: IntArray  # [row] its vector in the table


@dataclass(frozen=True)
class Residual:
    """Each *row* is the constant plus one vector from each term."""

    terms: tuple[Term, ...]
    constant: FloatArray  # [d_model]

    def __len__(self) -> int:
        return len(self.terms[0].entry)

    @property
    def nbytes(self) -> int:
        return sum(term.table.values.nbytes for term in self.terms)

    def plus(self, columns: IntArray, values: FloatArray, entry: IntArray) -> Residual:
        return replace(self, terms=(*self.terms, Term(Vectors(columns, values), entry)))

    def shifted(self, vector: FloatArray) -> Residual:
        return replace(self, constant=self.constant + vector)

    def select(self, rows: IntArray) -> Residual:
        return replace(self, terms=tuple(Term(term.table, term.entry[rows]) for term in self.terms))

    def size(self) -> FloatArray:
        """[d_model] no row is larger, by the triangle inequality."""
        total = np.abs(self.constant)
        for term in self.terms:
            total[term.table.columns] += np.abs(term.table.values).max(0, initial=0)
        return total

    def gauged(self, gauge: Gauge) -> FloatArray:
        """[row, mixture], up to a constant."""
        mixtures = np.zeros((len(self.constant), gauge.mixtures.shape[1]))
        mixtures[gauge.columns] = gauge.mixtures
        total = np.zeros((len(self), mixtures.shape[1]))
        every = ints(range(mixtures.shape[1]))
        for term in self.terms:
            if (own := mixtures[term.table.columns]).any():
                _add_rows(total, every, term.table.values @ own, every, term.entry)
        return total

    def vectors(self, columns: IntArray) -> Vectors:
        total = np.empty((len(self), len(columns)))
        total[:] = self.constant[columns]
        for term, theirs, ours in self._overlaps(columns):
            _add_rows(total, ours, term.table.values, theirs, term.entry)
        return Vectors(columns, total)

    def distance(self, other: IntArray, columns: IntArray) -> FloatArray:
        """[column] the furthest that any row is from the row that `other` [row] names for it."""
        total = np.zeros(len(columns))
        moving_terms = np.zeros(len(columns), int)
        for term, theirs, ours in self._overlaps(columns):
            moved = _furthest(term.table.values, theirs, term.entry, other)
            total[ours] += moved
            moving_terms[ours] += moved != 0
        if (shared := moving_terms > 1).any():  # there the terms may cancel, as when a variable is erased
            total[shared] = furthest(self.vectors(columns[shared]).values, other)
        return total

    def _overlaps(self, columns: IntArray) -> list[tuple[Term, IntArray, IntArray]]:
        """The terms that hold some of the columns, with the places of those in the term and among the columns."""
        place = np.full(len(self.constant), -1, np.int32)
        place[columns] = np.arange(len(columns))
        found = []
        for term in self.terms:
            ours = place[term.table.columns]
            if len(theirs := (ours >= 0).nonzero()[0]):
                found.append((term, ints(theirs), ours[theirs]))
        return found


def furthest(values: FloatArray, other: IntArray) -> FloatArray:
    """[column] the furthest that any row of `values` is from the row that `other` [row] names for it."""
    columns, rows = (np.arange(size, dtype=np.int32) for size in values.shape[::-1])
    return _furthest(np.ascontiguousarray(values), columns, rows, other)


@compiled
def _add_rows(total: FloatArray, ours: IntArray, table: FloatArray, theirs: IntArray, entry: IntArray) -> None:
    for row in range(len(total)):
        for column in range(len(ours)):
            total[row, ours[column]] += table[entry[row], theirs[column]]


@compiled
def _furthest(table: FloatArray, columns: IntArray, entry: IntArray, other: IntArray) -> FloatArray:
    """A difference that is NaN makes the result NaN."""
    worst = np.zeros(len(columns))
    compared_with = np.arange(len(table))  # rows far outnumber entries, and mostly repeat the last pair
    for row in range(len(entry)):
        one, two = entry[row], entry[other[row]]
        if two != one and two != compared_with[one]:
            compared_with[one] = two
            for place in range(len(columns)):
                gap = abs(table[one, columns[place]] - table[two, columns[place]])
                if gap > worst[place] or gap != gap:
                    worst[place] = gap
    return worst
