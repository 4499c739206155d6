"""Deduplication of array rows with hash tables in numba: integer rows exactly, and float rows up to a tolerance.

The tables use open addressing with linear probing. A table is the first `mask + 1` entries of an array of *slots*, each
of which holds the index of a row, or -1. A hash only picks where to look; rows are always compared in full. To *intern*
a row is to find its match in the table, or to insert it if there is none.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.jit import in_place, inner  # compile with numba; only compiled code calls an `inner` function

WEIGHT_PERIOD = 1024  # the number of columns after which the projection weights repeat
# A float row is hashed by the grid cells of its *projections*: sums of its columns, with these weights from 1/2 to 1.
# The weights have no simple ratios, so that rows of whole numbers seldom share a cell.
PROJECTION_WEIGHTS = 0.5 + (np.arange(WEIGHT_PERIOD) * 0.6180339887498949 % 1.0) ** 2 / 2
HASH_MULTIPLIER = -7046029254386353131  # 2^64 over the golden ratio, which mixes every bit into the high bits
MAX_CELL = 4e18  # a cell's index must fit in 64 bits
MAX_HINTS = 2**14  # so that the array of recent matches in `_near_rows` stays in the processor's cache


class Numbering(NamedTuple):
    """A partition of rows into classes."""

    number: IntArray  # [row] its class; classes are numbered in order of appearance
    first: IntArray  # [class] its first row


def slots_for(capacity: int) -> IntArray:
    """Allocate the slots of a table for `capacity` rows. Pass them to `cleared` before use."""
    return np.empty(2 << int(capacity).bit_length(), np.int32)


@inner
def lesser(one: int, other: int) -> int:
    """Return the smaller integer. Python's `min` would be compiled again for each pair of integer types."""
    return one if one < other else other


@inner
def cleared(slots: IntArray, capacity: int) -> int:
    """Empty a table with at least twice as many slots as `capacity`, and return its mask."""
    size = 2
    while size < 2 * capacity:
        size *= 2
    for slot in range(size):
        slots[slot] = -1
    return size - 1


@inner
def intern(slots: IntArray, mask: int, rows: IntArray, row: int) -> int:
    """Return the index of the table's row that equals `rows[row]`. If there is none, insert `row` and return it."""
    code = 0
    for column in range(rows.shape[1]):
        code = (code + rows[row, column]) * HASH_MULTIPLIER
        code ^= code >> 29
    while True:
        match = slots[code & mask]
        if match < 0:
            slots[code & mask] = row
            return row
        column = 0
        while column < rows.shape[1] and rows[match, column] == rows[row, column]:
            column += 1
        if column == rows.shape[1]:
            return match
        code += 1


@inner
def intern_three(slots: IntArray, mask: int, rows: IntArray, row: int, a: int, b: int, c: int) -> int:
    """Intern the row (a, b, c), and write it to `rows[row]` if it is new. Several times faster than `intern`."""
    code = (a << 42) + (b << 21) + c
    code = (code ^ code >> 31) * HASH_MULTIPLIER >> 32
    while True:
        match = slots[code & mask]
        if match < 0:
            slots[code & mask] = row
            rows[row, 0] = a
            rows[row, 1] = b
            rows[row, 2] = c
            return row
        if rows[match, 0] == a and rows[match, 1] == b and rows[match, 2] == c:
            return match
        code += 1


@inner
def _cells(projection: float) -> tuple[int, int]:
    """Return a projection's grid cell, and a second cell to search.

    The projection is in units of a cell's width. The second cell is the neighbour whose boundary is within 1/8 of the
    projection, or the first cell again if there is none.
    """
    projection = projection + 0.5 if abs(projection) < MAX_CELL else MAX_CELL
    cell = math.floor(projection)
    return cell, cell + (projection - cell >= 0.875) - (projection - cell <= 0.125)


@inner
def _distance(rows: FloatArray, one: int, other: int, width: int) -> float:
    """Return the largest absolute difference between two rows in their first `width` columns."""
    distance = 0.0
    for column in range(width):
        gap = abs(rows[one, column] - rows[other, column])
        distance = gap if gap > distance else distance
    return distance


@inner
def intern_near(slots: IntArray, mask: int, rows: FloatArray, row: int, width: int, tolerance: float) -> tuple:
    """Intern a float row, which matches any row within `tolerance` in each of the first `width` columns.

    Rows are hashed by the grid cells of three projections. A cell is eight times as wide as the most by which the
    projections of matching rows can differ. Near a boundary the next cell is searched too, so no match is lost there.

    Returns:
        The index of the matching row and the distance to it, or `row` and 0 if it was inserted.
    """
    x = y = z = 0.0
    for column in range(width):  # the three projections take the columns in turn
        x, y, z = y, z, x + rows[row, column] * PROJECTION_WEIGHTS[column % WEIGHT_PERIOD]
    size = 8 * ((width + 2) // 3) * tolerance
    x_cell, x_next = _cells(x / size)
    y_cell, y_next = _cells(y / size)
    z_cell, z_next = _cells(z / size)
    # `reach` has a bit for each projection with a second cell. `corner` runs through all subsets of those bits.
    reach = (x_cell != x_next) + 2 * (y_cell != y_next) + 4 * (z_cell != z_next)
    corner = reach
    while True:
        code = (x_next if corner & 1 else x_cell) * HASH_MULTIPLIER
        code = (code + (y_next if corner & 2 else y_cell)) * HASH_MULTIPLIER
        code = (code + (z_next if corner & 4 else z_cell)) * HASH_MULTIPLIER >> 32
        while slots[code & mask] >= 0:
            match = np.int64(slots[code & mask])
            distance = _distance(rows, match, row, width)
            if distance <= tolerance:
                return match, distance
            code += 1
        if not corner:  # the row's own cell is searched last, so it is inserted there
            slots[code & mask] = row
            return row, 0.0
        corner = (corner - 1) & reach


@in_place
def _equal_rows(rows: IntArray, slots: IntArray, number: IntArray, first: IntArray) -> int:
    """Fill `number` and `first` with the fields of a `Numbering` of equal rows, and return the number of classes."""
    mask = cleared(slots, len(rows))
    classes = 0
    for row in range(len(rows)):
        match = intern(slots, mask, rows, row)
        if match == row:
            number[row] = classes
            first[classes] = row
            classes += 1
        else:
            number[row] = number[match]
    return classes


@in_place
def _near_rows(
    rows: FloatArray, tolerance: float, slots: IntArray, hints: IntArray, number: IntArray, first: IntArray
) -> tuple[int, float]:
    """Do as `_equal_rows` up to a tolerance, and also return the largest distance from a row to its match.

    The distance is NaN if a row is not finite. Most rows repeat an earlier one, so `hints` holds the match of the last
    row with each hash. If that match is within the tolerance of the current row too, no cell is searched.
    """
    mask = cleared(slots, len(rows))
    width = rows.shape[1]
    classes = 0
    max_distance = 0.0
    for row in range(len(rows)):
        projection = zero = 0.0
        for column in range(width):
            projection += rows[row, column] * PROJECTION_WEIGHTS[column % WEIGHT_PERIOD]
            zero += rows[row, column] * 0  # becomes NaN on a value that is not finite
        if zero != 0:
            return classes, zero
        projection /= tolerance
        hint = (int(projection) * HASH_MULTIPLIER >> 32) & (len(hints) - 1) if abs(projection) < MAX_CELL else 0
        match = np.int64(hints[hint])
        distance = _distance(rows, match, row, width)
        if distance > tolerance or not row:
            match, distance = intern_near(slots, mask, rows, row, width, tolerance)
            hints[hint] = match
        max_distance = distance if distance > max_distance else max_distance
        if match == row:
            number[row] = classes
            first[classes] = row
            classes += 1
        else:
            number[row] = number[match]
    return classes, max_distance


def number_rows(rows: NDArray) -> Numbering:
    """Group the equal rows of an integer array [row, column]."""
    number, first = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    classes = _equal_rows(ints(rows), slots_for(len(rows)), number, first)
    return Numbering(number, first[:classes])


def cluster_rows(rows: FloatArray, tolerance: float) -> tuple[Numbering, float]:
    """Group float rows greedily, so that each is within `tolerance` of its class's first row in every column.

    Returns:
        The classes, and the largest such distance. If a row is not finite, that is NaN and the classes mean nothing.
    """
    rows = np.ascontiguousarray(rows, np.float64) if rows.shape[1] else np.zeros((len(rows), 1))
    number, first = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    slots = slots_for(len(rows))
    hints = np.zeros(min(len(slots), MAX_HINTS), np.int32)
    classes, max_distance = _near_rows(rows, float(tolerance), slots, hints, number, first)
    return Numbering(number, first[:classes]), max_distance
