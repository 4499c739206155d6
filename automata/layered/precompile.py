"""A program that fills numba's disk cache, by running two of the cascade's loops on the smallest input.

The cascade (exact extraction that merges equal key-value caches) needs these loops last. On a first run it starts this
module in a second process, so that they are compiled while it compiles the others.
"""

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.product import cache_class_product
from cachestate.automata.layered.query_states import smallest_query_states
from cachestate.util.arrays import ints

MEMORY = 1e6  # bytes; far more than one word of one symbol takes


def compile_loops() -> None:
    """Compile the loops of the per-query states and of their product."""
    dag = LayeredDag.chain(1, 1)
    cache_class_product(dag, smallest_query_states(dag), ints([0]), MEMORY)


if __name__ == "__main__":
    compile_loops()
