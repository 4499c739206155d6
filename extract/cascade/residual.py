"""Many residual vectors as sums of a few from one sparse table, so that they need never be written out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachestate.automata.layered.rows import Numbering
from cachestate.util.arrays import Columns, FloatArray, IntArray
from cachestate.util.jit import in_place, inner

MIXTURES = 6  # two vectors a hundred tolerances apart pass for one with a chance of 1e-12

Offsets = NDArray[np.int64]


@dataclass(frozen=True)
class Gauge:
    columns: Columns  # the coordinates that are held
    gain: FloatArray  # [column]
    mixtures: FloatArray  # [d_model, mixture] each coordinate's share, before its gain


@dataclass(frozen=True)
class Vectors:
    """Vectors of which only some coordinates are held."""

    columns: Columns  # in rising order
    values: FloatArray  # [vector, column]


class Table(NamedTuple):
    """The numbers of some vectors that are not 0, vector by vector and in the order of their columns."""

    start: Offsets  # [vector + 1] where each vector's numbers begin
    column: IntArray  # [number]
    value: FloatArray  # [number]

    @staticmethod
    def with_room(vectors: int, numbers: int) -> Table:
        return Table(np.zeros(vectors + 1, np.int64), np.empty(numbers, np.int32), np.empty(numbers))


@dataclass(frozen=True)
class Residual:
    """Each *row* is the constant plus one vector of the table for each *term*."""

    table: Table
    entry: IntArray  # [term, row] its vector. The first term's vectors come first in the table.
    constant: FloatArray  # [d_model]

    @staticmethod
    def zeros(rows: int, width: int) -> Residual:
        return Residual(Table.with_room(0, 0), np.empty((0, rows), np.int32), np.zeros(width))

    def __len__(self) -> int:
        return self.entry.shape[1]

    @property
    def nbytes(self) -> int:
        return self.table.column.nbytes + self.table.value.nbytes

    def plus(self, columns: Columns, values: FloatArray, entry: IntArray) -> Residual:
        """With one more term, in which each row has the vector `entry` [row] of `values` [vector, column]."""
        old = self.table
        vectors, numbers = len(old.start) - 1, len(old.value)
        table = Table.with_room(vectors + len(values), numbers + int(np.count_nonzero(values != 0)))
        if vectors:
            table.start[: vectors + 1] = old.start
            table.column[:numbers] = old.column
            table.value[:numbers] = old.value
        _append(columns, np.ascontiguousarray(values), vectors, *table)
        return Residual(table, np.concatenate([self.entry, entry[None] + vectors], dtype=np.int32), self.constant)

    def shifted(self, vector: FloatArray) -> Residual:
        return Residual(self.table, self.entry, self.constant + vector)

    def select(self, rows: IntArray) -> Residual:
        return Residual(self.table, self.entry.take(rows, axis=1), self.constant)

    def size(self) -> FloatArray:
        """[d_model] no row is larger, by the triangle inequality."""
        total = np.abs(self.constant)
        for entry in self.entry if len(self) else ():
            own = slice(self.table.start[entry.min()], self.table.start[entry.max() + 1])
            top = np.zeros(len(total))
            np.maximum.at(top, self.table.column[own], np.abs(self.table.value[own]))
            total += top
        return total

    def gauged(self, gauge: Gauge, scale: float) -> tuple[Residual, FloatArray]:
        """The rows in the gauge's columns alone, and [row, mixture] under `scale` times the gauge, up to a constant."""
        vectors = len(self.table.start) - 1
        table = Table.with_room(vectors, len(self.table.value))
        place = np.zeros(len(self.constant), np.int32)
        mixed = np.zeros((vectors + len(self), MIXTURES))
        _gauged(*self.table, self.entry, gauge.columns, gauge.gain, gauge.mixtures, scale, place, *table, mixed)
        return Residual(table, self.entry, self.constant.take(gauge.columns)), mixed[vectors:]

    def merged(self, classes: Numbering) -> tuple[FloatArray, FloatArray]:
        """The first row of each class [class, column], and [column] the furthest that a row is from that of its own."""
        width = len(self.constant)
        kept = np.empty((len(classes.first), width))
        _write_out(*self.table, self.entry, self.constant, classes.first, kept)
        moved = np.zeros(width)
        if len(classes.first) < len(self):
            _furthest(*self.table, self.entry, *classes, np.zeros(width), np.empty(width * len(self.entry), int), moved)
        return kept, moved


def furthest(values: FloatArray, classes: Numbering) -> FloatArray:
    """[column] the furthest that any row of `values` is from the first of its class."""
    if len(classes.first) == len(values):
        return np.zeros(values.shape[1])
    return np.abs(values - values.take(classes.first.take(classes.number), axis=0)).max(0)


@inner
def greater(one: float, other: float) -> float:
    """NaN if either is."""
    return one if one > other or one != one else other


@in_place
def _append(
    columns: Columns, values: FloatArray, before: int, start: Offsets, column: IntArray, value: FloatArray
) -> None:
    """Writes `values` to a table, after its first `before` vectors."""
    end = start[before]
    for vector in range(len(values)):
        for place in range(len(columns)):
            if values[vector, place] != 0:
                column[end] = columns[place]
                value[end] = values[vector, place]
                end += 1
        start[before + vector + 1] = end


@in_place
def _gauged(
    start: Offsets, column: IntArray, value: FloatArray, entry: IntArray,
    columns: Columns, gain: FloatArray, mixtures: FloatArray, scale: float, place: IntArray,
    new_start: Offsets, new_column: IntArray, new_value: FloatArray, mixed: FloatArray,
) -> None:  # fmt: skip
    """Fills the new table, and `mixed` with the mixtures of each of its vectors and then of each row."""
    for own in range(len(columns)):
        place[columns[own]] = own + 1
    vectors = len(start) - 1
    end = 0
    for vector in range(vectors):
        for number in range(start[vector], start[vector + 1]):
            coordinate = column[number]
            if place[coordinate]:
                new_column[end] = place[coordinate] - 1
                new_value[end] = value[number]
                weight = value[number] * gain[new_column[end]] * scale
                for mixture in range(MIXTURES):
                    mixed[vector, mixture] += weight * mixtures[coordinate, mixture]
                end += 1
        new_start[vector + 1] = end
    for row in range(entry.shape[1]):
        for term in range(len(entry)):
            vector = entry[term, row]
            for mixture in range(MIXTURES if new_start[vector + 1] > new_start[vector] else 0):
                mixed[vectors + row, mixture] += mixed[vector, mixture]


@in_place
def _write_out(
    start: Offsets, column: IntArray, value: FloatArray, entry: IntArray, constant: FloatArray,
    rows: IntArray, total: FloatArray,
) -> None:  # fmt: skip
    for row in range(len(rows)):
        for place in range(len(constant)):
            total[row, place] = constant[place]
        for term in range(len(entry)):
            vector = entry[term, rows[row]]
            for number in range(start[vector], start[vector + 1]):
                total[row, column[number]] += value[number]


@in_place
def _furthest(
    start: Offsets, column: IntArray, value: FloatArray, entry: IntArray, own_class: IntArray, first: IntArray,
    gaps: FloatArray, touched: Columns, worst: FloatArray,
) -> None:  # fmt: skip
    """Each term's two vectors are subtracted first, so that a large number that they share swallows no small gap.

    The terms' gaps are summed with their signs: they may cancel, as when a variable is erased.
    """
    past = len(gaps)  # the column of a vector that has no numbers left
    for row in range(len(own_class)):
        count = 0
        for term in range(len(entry)):
            one = entry[term, row]
            other = entry[term, first[own_class[row]]]
            ours = start[one]
            theirs = start[other]
            while one != other and (ours < start[one + 1] or theirs < start[other + 1]):
                our_column = column[ours] if ours < start[one + 1] else past
                their_column = column[theirs] if theirs < start[other + 1] else past
                gap = 0.0
                if our_column <= their_column:
                    gap += value[ours]
                    ours += 1
                if their_column <= our_column:
                    gap -= value[theirs]
                    theirs += 1
                if gap != 0:  # which is rare, and true of a NaN
                    touched[count] = our_column if our_column < their_column else their_column
                    gaps[touched[count]] += gap
                    count += 1
        for number in range(count):
            place = touched[number]
            worst[place] = greater(worst[place], abs(gaps[place]))
            gaps[place] = 0
