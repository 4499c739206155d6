"""A compact representation of many residual vectors, as sums of a few vectors from one sparse table.

The residual vectors, called *rows*, are never all stored densely. The caller *merges* rows that are equal up to a
tolerance: it clusters their projections into *classes*, and replaces each row by the first of its class. A `Numbering`
is such a clustering: each row's class (`number`), and each class's `first` row. This module computes the projections,
and how far the merges move each coordinate. `Columns` is an array of coordinate indices.

The loops at the end are compiled by numba (`in_place`, `inner`), and write their results into arrays that the caller
provides.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachestate.automata.layered.rows import Numbering
from cachestate.util.arrays import Columns, FloatArray, IntArray
from cachestate.util.jit import in_place, inner

SKETCH_SIZE = 6  # rows 100 tolerances apart then project to within one tolerance with a probability of 1e-12

Offsets = NDArray[np.int64]


@dataclass(frozen=True)
class Sketch:
    """A weighted random projection to `SKETCH_SIZE` dimensions, by which vectors are compared for merging."""

    columns: Columns  # the coordinates that are projected
    gain: FloatArray  # [column] the factor by which each of them is multiplied first
    directions: FloatArray  # [d_model, direction] the random projection, before the gains are applied


@dataclass(frozen=True)
class Vectors:
    """Dense vectors restricted to some coordinates."""

    columns: Columns  # in increasing order
    values: FloatArray  # [vector, column]


class Table(NamedTuple):
    """Sparse vectors in compressed sparse row (CSR) format, with each vector's columns in increasing order."""

    start: Offsets  # [vector + 1] where each vector's non-zeros begin
    column: IntArray  # [non-zero] its coordinate
    value: FloatArray  # [non-zero]

    @staticmethod
    def allocate(vectors: int, nonzeros: int) -> Table:
        """Allocate a table for this many vectors and non-zeros."""
        return Table(np.zeros(vectors + 1, np.int64), np.empty(nonzeros, np.int32), np.empty(nonzeros))


@dataclass(frozen=True)
class Residual:
    """A set of rows. Each is `constant` plus a table vector for each *term*, such as a head's or an MLP's output."""

    table: Table
    entry: IntArray  # [term, row] the index of a vector in the table, where each term's vectors are consecutive
    constant: FloatArray  # [d_model]

    @staticmethod
    def zeros(rows: int, width: int) -> Residual:
        """Return this many rows of zeros."""
        return Residual(Table.allocate(0, 0), np.empty((0, rows), np.int32), np.zeros(width))

    def __len__(self) -> int:
        return self.entry.shape[1]

    @property
    def nbytes(self) -> int:
        """The memory taken by the table's non-zeros."""
        return self.table.column.nbytes + self.table.value.nbytes

    def plus(self, columns: Columns, values: FloatArray, entry: IntArray) -> Residual:
        """Return the rows with one more term, which adds `values[entry[row]]` to the coordinates `columns`."""
        old = self.table
        vectors, nonzeros = len(old.start) - 1, len(old.value)
        table = Table.allocate(vectors + len(values), nonzeros + int(np.count_nonzero(values != 0)))
        if vectors:
            table.start[: vectors + 1] = old.start
            table.column[:nonzeros] = old.column
            table.value[:nonzeros] = old.value
        _append(columns, np.ascontiguousarray(values), vectors, *table)
        return Residual(table, np.concatenate([self.entry, entry[None] + vectors], dtype=np.int32), self.constant)

    def shifted(self, vector: FloatArray) -> Residual:
        """Return the rows with `vector` [d_model] added to each."""
        return Residual(self.table, self.entry, self.constant + vector)

    def select(self, rows: IntArray) -> Residual:
        """Return the rows at these indices, which may repeat."""
        return Residual(self.table, self.entry.take(rows, axis=1), self.constant)

    def size(self) -> FloatArray:
        """Return an upper bound [d_model] on the absolute value of every row, by the triangle inequality."""
        total = np.abs(self.constant)
        for entry in self.entry if len(self) else ():
            span = slice(self.table.start[entry.min()], self.table.start[entry.max() + 1])
            top = np.zeros(len(total))
            np.maximum.at(top, self.table.column[span], np.abs(self.table.value[span]))
            total += top
        return total

    def sketched(self, sketch: Sketch, scale: float) -> tuple[Residual, FloatArray]:
        """Return the rows restricted to the sketch's columns, and their projections [row, direction] times `scale`.

        The projections leave out `constant`, which does not affect distances.
        """
        vectors = len(self.table.start) - 1
        table = Table.allocate(vectors, len(self.table.value))
        slot = np.zeros(len(self.constant), np.int32)
        sketches = np.zeros((vectors + len(self), SKETCH_SIZE))
        _sketched(
            *self.table, self.entry, sketch.columns, sketch.gain, sketch.directions, scale, slot, *table, sketches
        )
        return Residual(table, self.entry, self.constant.take(sketch.columns)), sketches[vectors:]

    def merged(self, classes: Numbering) -> tuple[FloatArray, FloatArray]:
        """Return each class's first row [class, column], and the most [column] that any row differs from its first."""
        width = len(self.constant)
        kept = np.empty((len(classes.first), width))
        _to_dense(*self.table, self.entry, self.constant, classes.first, kept)
        moved = np.zeros(width)
        if len(classes.first) < len(self):
            _max_distance(
                *self.table, self.entry, *classes, np.zeros(width), np.empty(width * len(self.entry), int), moved
            )
        return kept, moved


def max_distance(values: FloatArray, classes: Numbering) -> FloatArray:
    """Return the largest distance [column] from a row of `values` to the first row of its class."""
    if len(classes.first) == len(values):
        return np.zeros(values.shape[1])
    return np.abs(values - values.take(classes.first.take(classes.number), axis=0)).max(0)


@inner
def greater(one: float, other: float) -> float:
    """Return the maximum of two floats, or NaN if either is NaN."""
    return one if one > other or one != one else other


@in_place
def _append(
    columns: Columns, values: FloatArray, before: int, start: Offsets, column: IntArray, value: FloatArray
) -> None:
    """Write the dense `values` [vector, column] into a table, after its first `before` vectors."""
    end = start[before]
    for vector in range(len(values)):
        for index in range(len(columns)):
            if values[vector, index] != 0:
                column[end] = columns[index]
                value[end] = values[vector, index]
                end += 1
        start[before + vector + 1] = end


@in_place
def _sketched(
    start: Offsets, column: IntArray, value: FloatArray, entry: IntArray,
    columns: Columns, gain: FloatArray, directions: FloatArray, scale: float, slot: IntArray,
    new_start: Offsets, new_column: IntArray, new_value: FloatArray, sketches: FloatArray,
) -> None:  # fmt: skip
    """Fill a new table with the non-zeros in `columns`, and `sketches` with the projection of each vector and each row.

    `slot` [d_model] must be 0. It is scratch space for 1 + each coordinate's index in `columns`.
    """
    for index in range(len(columns)):
        slot[columns[index]] = index + 1
    vectors = len(start) - 1
    end = 0
    for vector in range(vectors):
        for nonzero in range(start[vector], start[vector + 1]):
            coordinate = column[nonzero]
            if slot[coordinate]:
                new_column[end] = slot[coordinate] - 1
                new_value[end] = value[nonzero]
                weight = value[nonzero] * gain[new_column[end]] * scale
                for direction in range(SKETCH_SIZE):
                    sketches[vector, direction] += weight * directions[coordinate, direction]
                end += 1
        new_start[vector + 1] = end
    for row in range(entry.shape[1]):
        for term in range(len(entry)):
            vector = entry[term, row]
            for direction in range(SKETCH_SIZE if new_start[vector + 1] > new_start[vector] else 0):
                sketches[vectors + row, direction] += sketches[vector, direction]


@in_place
def _to_dense(
    start: Offsets, column: IntArray, value: FloatArray, entry: IntArray, constant: FloatArray,
    rows: IntArray, total: FloatArray,
) -> None:  # fmt: skip
    """Write the given rows densely into `total` [row, column]."""
    for row in range(len(rows)):
        for coordinate in range(len(constant)):
            total[row, coordinate] = constant[coordinate]
        for term in range(len(entry)):
            vector = entry[term, rows[row]]
            for nonzero in range(start[vector], start[vector + 1]):
                total[row, column[nonzero]] += value[nonzero]


@in_place
def _max_distance(
    start: Offsets, column: IntArray, value: FloatArray, entry: IntArray, class_of: IntArray, first: IntArray,
    gaps: FloatArray, touched: Columns, worst: FloatArray,
) -> None:  # fmt: skip
    """Raise `worst` [column] to the largest distance from a row to the first row of its class.

    The two rows are subtracted term by term, so that a large value that they share cannot round away a small
    difference. The differences are summed with their signs, because they may cancel, as when an MLP erases a
    coordinate. `gaps` (all 0) and `touched` are scratch space.
    """
    sentinel = len(gaps)  # a sentinel column, for a vector that has no non-zeros left
    for row in range(len(class_of)):
        count = 0
        for term in range(len(entry)):
            one = entry[term, row]
            other = entry[term, first[class_of[row]]]
            ours = start[one]
            theirs = start[other]
            while one != other and (ours < start[one + 1] or theirs < start[other + 1]):
                our_column = column[ours] if ours < start[one + 1] else sentinel
                their_column = column[theirs] if theirs < start[other + 1] else sentinel
                gap = 0.0
                if our_column <= their_column:
                    gap += value[ours]
                    ours += 1
                if their_column <= our_column:
                    gap -= value[theirs]
                    theirs += 1
                if gap != 0:  # rare; a NaN also passes, so that it reaches `worst`
                    touched[count] = our_column if our_column < their_column else their_column
                    gaps[touched[count]] += gap
                    count += 1
        for index in range(count):
            coordinate = touched[index]
            worst[coordinate] = greater(worst[coordinate], abs(gaps[coordinate]))
            gaps[coordinate] = 0
