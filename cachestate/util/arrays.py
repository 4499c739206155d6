"""Type aliases for the numpy arrays that the packages pass to one another."""

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int32]
FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
Columns = NDArray[np.intp]  # indices along an axis, in numpy's native index type


def ints(values: object) -> IntArray:
    """Return the values as a contiguous int32 array, the one integer layout that the numba loops take."""
    return np.ascontiguousarray(values, np.int32)
