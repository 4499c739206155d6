"""numpy and torch each keep a pool of spinning threads, and the two pools slow each other many times over.

So numpy gets one thread while we work, and products that are worth more go to torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

from cachestate.automata.levelled.rows import FloatArray

PARALLEL_ABOVE = 4_000_000  # multiplications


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
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()
