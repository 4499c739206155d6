"""Numbering rows: equal integer rows exactly, and float rows up to a tolerance.

A hash only picks where to look; rows are always compared in full.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachestate.base.arrays import FloatArray, IntArray, ints
from cachestate.base.loops import compiled, inner

# A line's weight for each column, from 1/2 to 1. They are unrelated, so that rows of whole numbers seldom share a cell.
SLANTS = 0.5 + (np.arange(1024) * 0.6180339887498949 % 1.0) ** 2 / 2


class Numbering(NamedTuple):
    number: IntArray  # [row] its class; classes are numbered in order of appearance
    first: IntArray  # [class] its first row


@compiled
def empty_slots(capacity: int) -> IntArray:
    size = 4
    while size < 2 * capacity:
        size *= 2
    return np.full(size, -1, np.int32)


@inner
def _mix(code: int, value: int) -> int:
    code = (code + value) * -7046029254386353131
    return code ^ (code >> 29)


@inner
def intern(slots: IntArray, rows: IntArray, row: int) -> int:
    """The row in the table `slots` that equals `rows[row]`; `row` itself, now entered, if there is none."""
    code = 0
    for column in range(rows.shape[1]):
        code = _mix(code, rows[row, column])
    while True:
        slot = code & (len(slots) - 1)
        found = slots[slot]
        if found < 0:
            slots[slot] = row
            return row
        same = True
        for column in range(rows.shape[1]):
            same &= rows[found, column] == rows[row, column]
        if same:
            return found
        code += 1


@inner
def _cell(rows: FloatArray, row: int, axis: int, width: int, tolerance: float) -> tuple[int, int]:
    """The row's cell along one of three lines, and the neighbouring cell if a close row could lie there."""
    along = 0.0
    for column in range(axis, width, 3):
        along += rows[row, column] * SLANTS[column & (len(SLANTS) - 1)]
    along = min(max(along / (8 * ((width + 2) // 3) * tolerance) + 0.5, -4e18), 4e18)
    cell = int(np.floor(along))
    return cell, cell + (along - cell >= 0.875) - (along - cell <= 0.125)


@inner
def intern_near(slots: IntArray, rows: FloatArray, row: int, width: int, tolerance: float, widest: FloatArray) -> int:
    """As `intern`, for a row within `tolerance` on the first `width` columns. `widest[0]` grows to the distance.

    Rows are filed by cell, and every cell in reach is searched, so no cell border parts two close rows.
    """
    x, y, z = (
        _cell(rows, row, 0, width, tolerance),
        _cell(rows, row, 1, width, tolerance),
        _cell(rows, row, 2, width, tolerance),
    )
    reach, free = (x[0] != x[1]) + 2 * (y[0] != y[1]) + 4 * (z[0] != z[1]), 0
    for corner in range(reach, -1, -1):
        if corner & ~reach:
            continue
        code = _mix(_mix(_mix(1, x[corner & 1]), y[corner >> 1 & 1]), z[corner >> 2])
        while slots[code & (len(slots) - 1)] >= 0:
            found = slots[code & (len(slots) - 1)]
            distance = 0.0
            for column in range(width):
                distance = max(distance, abs(rows[found, column] - rows[row, column]))
                if distance > tolerance:
                    break
            if distance <= tolerance:
                widest[0] = max(widest[0], distance)
                return found
            code += 1
        free = code & (len(slots) - 1)
    slots[free] = row
    return row


@inner
def _number(found: int, row: int, number: IntArray, first: IntArray, classes: int) -> int:
    """Puts `row` in the class of the row `found`, which is a new class if that is itself. Gives the classes so far."""
    if found != row:
        number[row] = number[found]
        return classes
    number[row], first[classes] = classes, row
    return classes + 1


@compiled
def _equal_rows(rows: IntArray) -> tuple[IntArray, IntArray]:
    slots = empty_slots(len(rows))
    number, first = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    classes = np.int64(0)
    for row in range(len(rows)):
        classes = _number(intern(slots, rows, row), row, number, first, classes)
    return number, first[:classes]


@compiled
def _near_rows(rows: FloatArray, tolerance: float, widest: FloatArray) -> tuple[IntArray, IntArray]:
    slots = empty_slots(len(rows))
    number, first = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    classes = np.int64(0)
    for row in range(len(rows)):
        classes = _number(intern_near(slots, rows, row, rows.shape[1], tolerance, widest), row, number, first, classes)
    return number, first[:classes]


def number_rows(rows: NDArray) -> Numbering:
    return Numbering(*_equal_rows(ints(rows)))


def cluster_rows(rows: FloatArray, tolerance: float) -> tuple[Numbering, float]:
    """Classes whose rows lie within `tolerance` of their first in every column, and the widest such distance."""
    widest = np.zeros(1)
    rows = np.ascontiguousarray(rows, np.float64) if rows.shape[1] else np.zeros((len(rows), 1))
    return Numbering(*_near_rows(rows, tolerance, widest)), float(widest[0])
