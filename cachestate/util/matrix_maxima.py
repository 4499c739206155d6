"""The largest absolute values along both axes of a matrix, in one sweep and with no copy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachestate.util.arrays import FloatArray
from cachestate.util.jit import in_place

UNSIGNED = 2**63 - 1  # all of a float's bits but its sign


class Largest(NamedTuple):
    in_row: FloatArray  # [row]
    in_column: FloatArray  # [column]


def largest(matrix: FloatArray) -> Largest:
    """It is 0 where there are no entries, and NaN where one is NaN."""
    both = np.zeros(len(matrix) + matrix.shape[1])
    _largest(np.ascontiguousarray(matrix, np.float64).view(np.int64), both.view(np.int64))
    return Largest(both[: len(matrix)], both[len(matrix) :])


@in_place
def _largest(bits: NDArray[np.int64], both: NDArray[np.int64]) -> None:
    """Without their signs, floats are in the order of their bits, with NaN last. That comparison is vectorised."""
    in_column = both[len(bits) :]
    for row in range(len(bits)):
        top = 0
        for column in range(len(in_column)):
            size = bits[row, column] & UNSIGNED
            before = in_column[column]
            top = size if size > top else top
            in_column[column] = size if size > before else before
        both[row] = top
