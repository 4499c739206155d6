"""Run as a program, this has numba compile the loops that a cascade needs last, by giving them the smallest job."""

from cachestate.automata.levelled.levels import Levels
from cachestate.automata.levelled.product import multiply
from cachestate.automata.levelled.threads import smallest_threads
from cachestate.base.arrays import ints

MEMORY = 1e6  # bytes; far more than one word of one symbol takes


def rehearse() -> None:
    levels = Levels.chain(1, 1)
    multiply(levels, smallest_threads(levels), ints([0]), MEMORY)


if __name__ == "__main__":
    rehearse()
