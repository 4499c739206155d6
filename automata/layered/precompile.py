"""A program that fills numba's disk cache, by running two compiled loops on the smallest input.

The loops belong to the *cascade*, the algorithm that extracts an automaton by merging equal key-value caches. One
tracks, for each possible query of an attention head, what it would read from the cache so far: its *per-query state*.
The other forms the product of those states, whose elements are the classes of caches that no query tells apart. The
cascade reaches these two loops last. So on a first run it starts this module in a second process, which compiles them
while the cascade compiles its earlier loops.
"""

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.product import cache_class_product
from cachestate.automata.layered.query_states import smallest_query_states
from cachestate.util.arrays import ints

MEMORY = 1e6  # bytes; far more than one word of one symbol takes


def compile_loops() -> None:
    """Compile the loops of the per-query states and of their product."""
    dag = LayeredDag.chain(1, 1)  # a DAG whose paths are the head's input words: here one word of one symbol
    states = smallest_query_states(dag)  # runs the first loop, on a trivial head
    cache_class_product(dag, states, ints([0]), MEMORY)  # the head's only output is numbered 0


if __name__ == "__main__":
    compile_loops()
