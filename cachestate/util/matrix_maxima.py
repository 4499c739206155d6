"""The largest absolute value in each row and each column of a matrix, in one pass and without a temporary copy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachestate.util.arrays import FloatArray
from cachestate.util.jit import in_place

MAGNITUDE_BITS = 2**63 - 1  # all of a float's bits but its sign


class Largest(NamedTuple):
    """The largest absolute value in each row and in each column."""

    in_row: FloatArray  # [row]
    in_column: FloatArray  # [column]


def largest(matrix: FloatArray) -> Largest:
    """Return the row and column maxima of |matrix|. An empty row or column gives 0, and one with a NaN gives NaN."""
    maxima = np.zeros(len(matrix) + matrix.shape[1])
    _largest(np.ascontiguousarray(matrix, np.float64).view(np.int64), maxima.view(np.int64))
    return Largest(maxima[: len(matrix)], maxima[len(matrix) :])


@in_place  # compiled by numba
def _largest(bits: NDArray[np.int64], maxima: NDArray[np.int64]) -> None:
    """Fill `maxima` with the row maxima and then the column maxima, treating floats as their bit patterns.

    Without the sign bit, floats are ordered like their bit patterns, with NaN last. The integer comparison vectorises.
    """
    in_column = maxima[len(bits) :]
    for row in range(len(bits)):
        top = 0
        for column in range(len(in_column)):
            size = bits[row, column] & MAGNITUDE_BITS
            before = in_column[column]
            top = size if size > top else top
            in_column[column] = size if size > before else before
        maxima[row] = top
