"""Keep the thread pools of numpy, torch and cachestate from competing for the cores.

numpy and torch each keep a pool of busy-waiting threads, and the two pools slow each other many times over. So numpy
gets one thread within `evaluating`, and matrix products that are large enough to need more go to torch.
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
SPARSE_BELOW = 0.05  # the fraction of nonzero entries; a transformer compiled from a program has nearly one-hot vectors
SAMPLED_ROWS = 16  # enough to tell one-hot rows from dense ones


@cache
def _numpy_pools() -> ThreadpoolController:
    """Return the thread pools of the OpenBLAS that numpy's wheels bundle."""
    return ThreadpoolController().select(prefix="libscipy_openblas")


@contextmanager
def evaluating() -> Iterator[None]:
    """Within this context, numpy has one thread and no floating-point warnings, and torch's gradients are off.

    Overflow can be silent because the code that runs here checks its own results for values that are not finite.
    """
    pools = [(pool, pool.num_threads) for pool in _numpy_pools().lib_controllers]
    try:
        for pool, _ in pools:
            pool.set_num_threads(1)
        with torch.no_grad(), np.errstate(all="ignore"):
            yield
    finally:
        for pool, threads in pools:
            pool.set_num_threads(threads)


class _CoreOverride(threading.local):
    """The result of `cores` for the current thread, when that should differ from torch's number of threads."""

    threads: int | None = None


_OVERRIDE = _CoreOverride()


def cores() -> int:
    """Return how many threads cachestate's own loops may use: by default, as many as torch was given."""
    return _OVERRIDE.threads or torch.get_num_threads()


def keep_to_one_core() -> None:
    """Make `cores` return 1 for the rest of the calling thread's life."""
    _OVERRIDE.threads = 1


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """Limit torch to one thread within this context, without changing the result of `cores`.

    Otherwise torch's idle threads would busy-wait after each of its calls, and compete with cachestate's.
    """
    before, override = torch.get_num_threads(), _OVERRIDE.threads
    _OVERRIDE.threads = cores()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _OVERRIDE.threads = override


def product(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return `left @ right`: by numpy if it is small, by a loop if `left` is sparse, and otherwise by torch."""
    if left.size * right.shape[-1] < PARALLEL_ABOVE:
        return left @ right
    sample = left[:: len(left) // SAMPLED_ROWS + 1]
    if np.count_nonzero(sample) < SPARSE_BELOW * sample.size:
        result = np.zeros((len(left), right.shape[1]))
        _skipping_zeros(np.ascontiguousarray(left), np.ascontiguousarray(right), result)
        return result
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()


@in_place  # compiled by numba
def _skipping_zeros(left: FloatArray, right: FloatArray, result: FloatArray) -> None:
    """Add `left @ right` to `result`, skipping the zeros of `left`."""
    for row in range(len(left)):
        for middle in range(left.shape[1]):
            factor = left[row, middle]
            if factor != 0:
                for column in range(right.shape[1]):
                    result[row, column] += factor * right[middle, column]
