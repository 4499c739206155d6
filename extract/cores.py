"""numpy and torch each keep a pool of spinning threads, and the two pools slow each other many times over.

So numpy gets one thread while we work, and products that are worth more go to torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from cachestate.automata.levelled.rows import FloatArray, compiled

PARALLEL_ABOVE = 4_000_000  # multiplications
SPARSE_BELOW = 0.05  # of entries; a compiled model's vectors are nearly one-hot


@cache
def _numpy_pools() -> ThreadpoolController:
    return ThreadpoolController().select(prefix="libscipy_openblas")


@contextmanager
def evaluating() -> Iterator[None]:
    with torch.no_grad(), _numpy_pools().limit(limits=1):
        yield


def product(left: FloatArray, right: FloatArray) -> FloatArray:
    if left.size * right.shape[-1] < PARALLEL_ABOVE:
        return left @ right
    sample = left[:: len(left) // 16 + 1]
    if np.count_nonzero(sample) < SPARSE_BELOW * sample.size:
        return _skipping_zeros(np.ascontiguousarray(left), np.ascontiguousarray(right))
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()


@compiled
def _skipping_zeros(left: FloatArray, right: FloatArray) -> FloatArray:
    result = np.zeros((len(left), right.shape[1]))
    for row in range(len(left)):
        for middle in range(left.shape[1]):
            factor = left[row, middle]
            if factor != 0:
                for column in range(right.shape[1]):
                    result[row, column] += factor * right[middle, column]
    return result
