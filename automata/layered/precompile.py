"""Run as a program, this has numba compile the loops that a cascade needs last, by giving them the smallest job."""

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.product import multiply
from cachestate.automata.layered.query_states import smallest_threads
from cachestate.util.arrays import ints

MEMORY = 1e6  # bytes; far more than one word of one symbol takes


def rehearse() -> None:
    levels = LayeredDag.chain(1, 1)
    multiply(levels, smallest_threads(levels), ints([0]), MEMORY)


if __name__ == "__main__":
    rehearse()
