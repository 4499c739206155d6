"""numpy and torch each keep a pool of spinning threads, and the two pools slow each other many times over.

So numpy gets one thread while we work, and products that are worth more go to torch.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from cachestate.util.arrays import FloatArray
from cachestate.util.jit import in_place

PARALLEL_ABOVE = 4_000_000  # multiplications; below it, waking torch's threads costs more than they save
SPARSE_BELOW = 0.05  # of entries; a compiled model's vectors are nearly one-hot
SAMPLED_ROWS = 16  # enough to tell one-hot rows from dense ones


@cache
def _numpy_pools() -> ThreadpoolController:
    return ThreadpoolController().select(prefix="libscipy_openblas")


@contextmanager
def evaluating() -> Iterator[None]:
    """Overflow is silent in here: each stage looks for values that are not finite, and says what they mean."""
    pools = [(pool, pool.num_threads) for pool in _numpy_pools().lib_controllers]
    try:
        for pool, _ in pools:
            pool.set_num_threads(1)
        with torch.no_grad(), np.errstate(all="ignore"):
            yield
    finally:
        for pool, threads in pools:
            pool.set_num_threads(threads)


class _Lent(threading.local):
    threads: int | None = None


_LENT = _Lent()


def cores() -> int:
    """How many threads our own loops may use: as many as torch was given."""
    return _LENT.threads or torch.get_num_threads()


def keep_to_one_core() -> None:
    """For the rest of this thread's life."""
    _LENT.threads = 1


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """While our own threads work, or torch's would spin beside them after each of its calls."""
    before, lent = torch.get_num_threads(), _LENT.threads
    _LENT.threads = cores()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _LENT.threads = lent


def product(left: FloatArray, right: FloatArray) -> FloatArray:
    """`left @ right` for two matrices, by whichever way is fastest."""
    if left.size * right.shape[-1] < PARALLEL_ABOVE:
        return left @ right
    sample = left[:: len(left) // SAMPLED_ROWS + 1]
    if np.count_nonzero(sample) < SPARSE_BELOW * sample.size:
        result = np.zeros((len(left), right.shape[1]))
        _skipping_zeros(np.ascontiguousarray(left), np.ascontiguousarray(right), result)
        return result
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()


@in_place
def _skipping_zeros(left: FloatArray, right: FloatArray, result: FloatArray) -> None:
    for row in range(len(left)):
        for middle in range(left.shape[1]):
            factor = left[row, middle]
            if factor != 0:
                for column in range(right.shape[1]):
                    result[row, column] += factor * right[middle, column]
