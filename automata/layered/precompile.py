"""A program that fills numba's disk cache, by running two compiled loops on the smallest input.

The loops belong to the *cascade*, the algorithm that extracts an automaton by merging equal key-value caches. One
tracks what each query of an attention head would read (its per-query states), and one combines those into classes of
caches. The cascade needs them last, so on a first run it starts this module in a second process, which compiles them
while the cascade compiles its earlier loops.
"""

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.product import cache_class_product
from cachestate.automata.layered.query_states import smallest_query_states
from cachestate.util.arrays import ints

MEMORY = 1e6  # bytes; far more than one word of one symbol takes


def compile_loops() -> None:
    """Compile the loops of the per-query states and of their product."""
    dag = LayeredDag.chain(1, 1)  # the head's input: the only word of length 1 over one symbol
    cache_class_product(dag, smallest_query_states(dag), ints([0]), MEMORY)


if __name__ == "__main__":
    compile_loops()
