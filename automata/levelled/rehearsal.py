"""Run as a program, this has numba compile the loops that a cascade needs last, by giving them the smallest job."""

import numpy as np

from cachestate.automata.levelled.levels import Levels
from cachestate.automata.levelled.product import multiply
from cachestate.automata.levelled.threads import Fold, Head, Threads, follow
from cachestate.base.arrays import ints

MEMORY = 1e6  # bytes; far more than one word of one symbol takes


def rehearse() -> None:
    levels, first, zero = Levels.chain(1, 1), ints([0]), np.zeros((1, 1))
    head = Head(first, first, first, zero, zero, zero, Fold.SUM, compared=1, tolerance=1.0)
    threads = follow(levels, head, MEMORY, max_summaries=16)
    assert isinstance(threads, Threads)
    multiply(levels, threads, first, MEMORY)


if __name__ == "__main__":
    rehearse()
