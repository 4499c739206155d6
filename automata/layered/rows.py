"""Numbering rows: equal integer rows exactly, and float rows up to a tolerance.

A hash only picks where to look; rows are always compared in full. A table is the first `mask + 1` of some *slots*,
each of which holds the number of a row, or -1.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.jit import in_place, inner

LINE = 1024  # columns, after which a line's weights repeat
# A line's weight for each column, from 1/2 to 1. They are unrelated, so that rows of whole numbers seldom share a cell.
SLANTS = 0.5 + (np.arange(LINE) * 0.6180339887498949 % 1.0) ** 2 / 2
SCATTER = -7046029254386353131  # 2^64 over the golden ratio: a product's high bits depend on all of the other factor
LAST_CELL = 4e18  # cells are numbered in 64 bits
HINTS = 2**14  # at most, so that they stay in the processor's cache


class Numbering(NamedTuple):
    number: IntArray  # [row] its class; classes are numbered in order of appearance
    first: IntArray  # [class] its first row


def slots_for(capacity: int) -> IntArray:
    """Room for a table of that many rows. It must be `cleared` before use."""
    return np.empty(2 << int(capacity).bit_length(), np.int32)


@inner
def lesser(one: int, other: int) -> int:
    """Python's `min` would be compiled anew for each pair of integer types."""
    return one if one < other else other


@inner
def cleared(slots: IntArray, capacity: int) -> int:
    """The mask of an empty table for that many rows, which will leave it at least half empty."""
    size = 2
    while size < 2 * capacity:
        size *= 2
    for slot in range(size):
        slots[slot] = -1
    return size - 1


@inner
def intern(slots: IntArray, mask: int, rows: IntArray, row: int) -> int:
    """The row in the table that equals `rows[row]`; `row` itself, now entered, if there is none."""
    code = 0
    for column in range(rows.shape[1]):
        code = (code + rows[row, column]) * SCATTER
        code ^= code >> 29
    while True:
        found = slots[code & mask]
        if found < 0:
            slots[code & mask] = row
            return row
        column = 0
        while column < rows.shape[1] and rows[found, column] == rows[row, column]:
            column += 1
        if column == rows.shape[1]:
            return found
        code += 1


@inner
def intern_three(slots: IntArray, mask: int, rows: IntArray, row: int, a: int, b: int, c: int) -> int:
    """As `intern`, for the row (a, b, c), which is written to `rows[row]` if it is new. It is several times faster."""
    code = (a << 42) + (b << 21) + c
    code = (code ^ code >> 31) * SCATTER >> 32
    while True:
        found = slots[code & mask]
        if found < 0:
            slots[code & mask] = row
            rows[row, 0] = a
            rows[row, 1] = b
            rows[row, 2] = c
            return row
        if rows[found, 0] == a and rows[found, 1] == b and rows[found, 2] == c:
            return found
        code += 1


@inner
def _cells(along: float) -> tuple[int, int]:
    """A row's own cell, and the next one if a close row, at most an eighth of a cell away, could lie there."""
    along = along + 0.5 if abs(along) < LAST_CELL else LAST_CELL
    own = math.floor(along)
    return own, own + (along - own >= 0.875) - (along - own <= 0.125)


@inner
def _distance(rows: FloatArray, one: int, other: int, width: int) -> float:
    distance = 0.0
    for column in range(width):
        gap = abs(rows[one, column] - rows[other, column])
        distance = gap if gap > distance else distance
    return distance


@inner
def intern_near(slots: IntArray, mask: int, rows: FloatArray, row: int, width: int, tolerance: float) -> tuple:
    """As `intern`, for a row within `tolerance` on the first `width` columns; and the distance to that row.

    Rows are filed by their cells along three lines. Every cell in reach is searched, so no border parts two close rows.
    """
    x = y = z = 0.0
    for column in range(width):  # the lines take the columns in turn
        x, y, z = y, z, x + rows[row, column] * SLANTS[column % LINE]
    size = 8 * ((width + 2) // 3) * tolerance
    x_cell, x_next = _cells(x / size)
    y_cell, y_next = _cells(y / size)
    z_cell, z_next = _cells(z / size)
    reach = (x_cell != x_next) + 2 * (y_cell != y_next) + 4 * (z_cell != z_next)
    corner = reach
    while True:
        code = (x_next if corner & 1 else x_cell) * SCATTER
        code = (code + (y_next if corner & 2 else y_cell)) * SCATTER
        code = (code + (z_next if corner & 4 else z_cell)) * SCATTER >> 32
        while slots[code & mask] >= 0:
            found = np.int64(slots[code & mask])
            distance = _distance(rows, found, row, width)
            if distance <= tolerance:
                return found, distance
            code += 1
        if not corner:  # its own cell comes last
            slots[code & mask] = row
            return row, 0.0
        corner = (corner - 1) & reach


@in_place
def _equal_rows(rows: IntArray, slots: IntArray, number: IntArray, first: IntArray) -> int:
    """Fills a `Numbering`, and gives the number of classes."""
    mask = cleared(slots, len(rows))
    classes = 0
    for row in range(len(rows)):
        found = intern(slots, mask, rows, row)
        if found == row:
            number[row] = classes
            first[classes] = row
            classes += 1
        else:
            number[row] = number[found]
    return classes


@in_place
def _near_rows(
    rows: FloatArray, tolerance: float, slots: IntArray, hints: IntArray, number: IntArray, first: IntArray
) -> tuple[int, float]:
    """As `_equal_rows`, with the widest distance too. That is NaN if a row is not finite.

    Most rows repeat an earlier one. `hints` holds what the last row with the same hash was merged
    with, and where that is close to this row too, no cell is searched.
    """
    mask = cleared(slots, len(rows))
    width = rows.shape[1]
    classes = 0
    widest = 0.0
    for row in range(len(rows)):
        along = zero = 0.0
        for column in range(width):
            along += rows[row, column] * SLANTS[column % LINE]
            zero += rows[row, column] * 0
        if zero != 0:
            return classes, zero
        along /= tolerance
        hint = (int(along) * SCATTER >> 32) & (len(hints) - 1) if abs(along) < LAST_CELL else 0
        found = np.int64(hints[hint])
        distance = _distance(rows, found, row, width)
        if distance > tolerance or not row:
            found, distance = intern_near(slots, mask, rows, row, width, tolerance)
            hints[hint] = found
        widest = distance if distance > widest else widest
        if found == row:
            number[row] = classes
            first[classes] = row
            classes += 1
        else:
            number[row] = number[found]
    return classes, widest


def number_rows(rows: NDArray) -> Numbering:
    number, first = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    classes = _equal_rows(ints(rows), slots_for(len(rows)), number, first)
    return Numbering(number, first[:classes])


def cluster_rows(rows: FloatArray, tolerance: float) -> tuple[Numbering, float]:
    """Classes whose rows lie within `tolerance` of their first in every column, and the widest such distance.

    If a row is not finite, the distance is NaN and the classes mean nothing.
    """
    rows = np.ascontiguousarray(rows, np.float64) if rows.shape[1] else np.zeros((len(rows), 1))
    number, first = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    slots = slots_for(len(rows))
    hints = np.zeros(min(len(slots), HINTS), np.int32)
    classes, widest = _near_rows(rows, float(tolerance), slots, hints, number, first)
    return Numbering(number, first[:classes]), widest
