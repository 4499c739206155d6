"""The array types that packages hand to one another."""

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int32]
FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
Columns = NDArray[np.intp]  # places along an axis, in the type that numpy indexes with


def ints(values: object) -> IntArray:
    """The one integer layout that the compiled loops take."""
    return np.ascontiguousarray(values, np.int32)
