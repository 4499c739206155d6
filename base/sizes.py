"""The largest absolute values along both axes of a matrix, in one sweep and with no copy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachestate.base.arrays import FloatArray
from cachestate.base.loops import in_place

UNSIGNED = 2**63 - 1  # all of a float's bits but its sign


class Largest(NamedTuple):
    in_row: FloatArray  # [row]
    in_column: FloatArray  # [column]


def largest(matrix: FloatArray) -> Largest:
    """It is 0 where there are no entries, and NaN where one is NaN."""
    found = Largest(np.zeros(matrix.shape[0]), np.zeros(matrix.shape[1]))
    _largest(np.ascontiguousarray(matrix, np.float64), *found)
    return found


@in_place
def _largest(matrix: FloatArray, in_row: FloatArray, in_column: FloatArray) -> None:
    """Without their signs, floats are in the order of their bits, with NaN last. That comparison is vectorised."""
    bits: NDArray[np.int64] = matrix.view(np.int64)
    row_bits = in_row.view(np.int64)
    column_bits = in_column.view(np.int64)
    for row in range(bits.shape[0]):
        top = 0
        for column in range(bits.shape[1]):
            size = bits[row, column] & UNSIGNED
            before = column_bits[column]
            top = size if size > top else top
            column_bits[column] = size if size > before else before
        row_bits[row] = top
