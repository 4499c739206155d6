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

    def places(self, columns: IntArray) -> IntArray:
        """Where these columns, which must all be held, are in `values`."""
        return ints(self.columns.searchsorted(columns))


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
        for term in self.terms:
            if (own := mixtures[term.table.columns]).any():
                total += (term.table.values @ own).take(term.entry, axis=0)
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
            total[shared] = self._distance_of_sums(other, columns[shared])
        return total

    def _distance_of_sums(self, other: IntArray, columns: IntArray) -> FloatArray:
        overlaps = self._overlaps(columns)
        starts = np.cumsum([0] + [len(term.table.values) for term, _, _ in overlaps])
        stacked = np.zeros((starts[-1], len(columns)))
        for start, (term, theirs, ours) in zip(starts, overlaps):
            every = np.arange(len(term.table.values), dtype=np.int32)
            _add_rows(stacked[start : start + len(every)], ours, term.table.values, theirs, every)
        entries = np.column_stack([start + term.entry for start, (term, _, _) in zip(starts, overlaps)])
        return _furthest_sums(stacked, ints(entries), other)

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


def furthest(values: FloatArray, other: IntArray, columns: IntArray | None = None) -> FloatArray:
    """[column] the furthest that any row of `values` is from the row that `other` [row] names for it."""
    columns = np.arange(values.shape[1], dtype=np.int32) if columns is None else columns
    return _furthest(np.ascontiguousarray(values), columns, np.arange(len(values), dtype=np.int32), other)


@compiled
def _add_rows(total: FloatArray, ours: IntArray, table: FloatArray, theirs: IntArray, entry: IntArray) -> None:
    for row in range(len(total)):
        for column in range(len(ours)):
            total[row, ours[column]] += table[entry[row], theirs[column]]


@compiled
def _furthest(table: FloatArray, columns: IntArray, entry: IntArray, other: IntArray) -> FloatArray:
    """np.maximum keeps a NaN."""
    worst = np.zeros(len(columns))
    compared_with = np.arange(len(table))  # rows far outnumber entries, and mostly repeat the last pair
    for row in range(len(entry)):
        one, two = entry[row], entry[other[row]]
        if two != one and two != compared_with[one]:
            compared_with[one] = two
            for place in range(len(columns)):
                gap = table[one, columns[place]] - table[two, columns[place]]
                if gap != 0:  # which is rare, and true of a NaN
                    worst[place] = np.maximum(worst[place], abs(gap))
    return worst


@compiled
def _furthest_sums(table: FloatArray, entries: IntArray, other: IntArray) -> FloatArray:
    """As `_furthest`, for rows that are sums of the table's entries [row, term]."""
    worst = np.zeros(table.shape[1])
    gaps = np.zeros(table.shape[1])
    for row in range(len(entries)):
        if other[row] == row:
            continue
        for term in range(entries.shape[1]):
            one, two = entries[row, term], entries[other[row], term]
            for place in range(len(gaps)):
                gaps[place] += table[one, place] - table[two, place]
        for place in range(len(gaps)):
            worst[place] = np.maximum(worst[place], abs(gaps[place]))
            gaps[place] = 0
    return worst
