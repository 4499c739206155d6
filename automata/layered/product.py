"""The product construction that combines one attention head's per-query states into cache classes.

The head's input is a layered DAG: an acyclic transducer with one layer of nodes for each position, whose transitions
write *letters*, integers that each stand for a vector. Its nodes are numbered layer by layer, `first` holds each
layer's first node, and `target` [node, symbol] the transitions. A *per-query state* (`QueryStates`, with the same two
fields) is a node, one query vector, and a summary of what that query would get from the key-value cache so far. A
*read* is a transition at which the head attends with that query. A *cache class* is a node together with the state of
every query that can still occur, so no continuation's attention can tell apart the prefixes in one class.

The per-query states are minimised first, against the letters that their reads finally write. So a count that is read
only modulo k, or a value that later ones outweigh before its query occurs, is reduced before the product is taken.
"""

import numpy as np

from cachestate.automata.layered.dag import LayeredDag, merge_backwards
from cachestate.automata.layered.query_states import QueryStates
from cachestate.automata.layered.rows import cleared, intern_three, lesser, slots_for
from cachestate.util.arrays import IntArray, ints
from cachestate.util.jit import in_place  # compiles with numba

_NO_LETTER = ints([-1])  # appended to the letters, so that the read index -1 (no read) writes -1


def cache_class_product(dag: LayeredDag, states: QueryStates, written: IntArray, memory: float) -> LayeredDag:
    """Build the layered DAG whose nodes are the cache classes and whose transitions write the head's output.

    Args:
        dag: The head's input.
        states: The head's per-query states on `dag`.
        written: [read] The letter to write for each distinct read, which is a row of `states.reads`.
        memory: The bytes that the classes may take.

    Returns:
        The DAG, which is shorter than `dag` if the classes do not fit in `memory`.
    """
    # [state, symbol] the letter that this transition writes, or -1 if it is not a read of the state's query
    letter = np.concatenate([written, _NO_LETTER], dtype=np.int32).take(states.read)
    query = ints(states.rows[:, 1])  # [state] its query; a row is a node, a query and a summary
    # [state] the first state of the same layer and query that writes the same letters on every continuation
    representative = merge_backwards(states.first, states.target, letter, query)
    # The most classes. The divisor estimates the bytes for one, in the arrays and hash tables below.
    max_capacity = max(int(min(memory / (96 + 32 * letter.shape[1]), 2**30)), 2)
    capacity = min(2 * len(letter) + 4096, max_capacity)
    active = np.empty(len(states.start) + 1, np.int32)  # `start` has one entry for each query
    while True:  # if the arrays fill up, start again with larger ones
        first = np.zeros(dag.length + 2, np.int32)
        target, letters = np.empty((2, capacity, letter.shape[1]), np.int32)
        classes, cells, new_cells = np.empty((3, capacity, 3), np.int32)
        reached = _multiply(
            dag.first, dag.target, states.starts, query, states.target, letter, representative,
            classes, cells, new_cells, slots_for(capacity), slots_for(capacity), active, first, target, letters,
        )  # fmt: skip
        if reached == dag.length or capacity >= max_capacity:
            end = first[reached]  # the last layer has no transitions, so its classes are merged into this one node
            first[reached + 1] = end + 1
            return LayeredDag(first[: reached + 2], np.minimum(target[:end], end), letters[:end])
        capacity = min(4 * capacity, max_capacity)


@in_place
def _multiply(
    first: IntArray, target: IntArray, starts: IntArray, query: IntArray,
    state_target: IntArray, letter: IntArray, representative: IntArray,
    classes: IntArray, cells: IntArray, new_cells: IntArray, class_slots: IntArray, cell_slots: IntArray,
    active: IntArray, bounds: IntArray, moves: IntArray, letters: IntArray,
) -> int:  # fmt: skip
    """Build the product one layer at a time, and return the layer reached.

    `first` and `target` are the input DAG's, and `state_target` is the per-query states' (negative once the query
    cannot occur again). The product's `first`, `target` and letters go into `bounds`, `moves` and `letters`.

    A row of `classes` is a node and a linked list of per-query states, the highest query first. Lists are made of
    hash-consed cells (rest, state), so equal lists have equal indices. `cells` holds the current layer's lists, and
    `new_cells` the next layer's. `active` is scratch space for one class's states, with those that start at its node.
    `starts` [node, 2] is the range of the states whose query is first tracked there. The `*_slots` are hash tables:
    `cleared` empties one and returns its bit mask, and `intern_three` returns the index of a row of three integers,
    which it adds if it is new. `lesser` is the minimum of two integers.
    """
    symbols, capacity = target.shape[1], len(classes)
    unused = np.int64(0)  # the third column of a class and of a cell, since `intern_three` takes three
    classes[0, 0] = 0
    classes[0, 1] = -1
    n_classes = np.int64(1)
    max_active = 1
    bounds[1] = 1

    for layer in range(len(first) - 2):
        size = (bounds[layer + 1] - bounds[layer]) * symbols
        max_started = 0
        for node in range(first[layer], first[layer + 1]):
            started = starts[node, 1] - starts[node, 0]
            max_started = started if started > max_started else max_started
        limit = lesser(size * (max_active + max_started) + len(active) + 1, capacity)
        class_mask = cleared(class_slots, lesser(size, capacity))
        cell_mask = cleared(cell_slots, limit)
        n_cells = np.int64(0)
        max_active = 1
        for source in range(bounds[layer], bounds[layer + 1]):
            node = classes[source, 0]
            cell = np.int64(classes[source, 1])
            new_state = starts[node, 1] - 1
            count = 0  # merge the class's list with the states that start at its node, by descending query
            while cell >= 0 or new_state >= starts[node, 0]:
                if cell >= 0 and (new_state < starts[node, 0] or query[cells[cell, 1]] > query[new_state]):
                    active[count] = cells[cell, 1]
                    cell = cells[cell, 0]
                else:
                    active[count] = new_state
                    new_state -= 1
                count += 1
            max_active = count if count > max_active else max_active
            for symbol in range(symbols):
                if n_classes + 1 >= capacity or n_cells + count >= limit:
                    return layer
                cell = np.int64(-1)
                for back in range(count):
                    state = active[count - 1 - back]
                    if letter[state, symbol] >= 0:
                        letters[source, symbol] = letter[state, symbol]
                    if state_target[state, symbol] >= 0:
                        kept = np.int64(representative[state_target[state, symbol]])
                        cell = intern_three(cell_slots, cell_mask, new_cells, n_cells, cell, kept, unused)
                        n_cells += cell == n_cells
                next_node = np.int64(target[node, symbol])
                next_class = intern_three(class_slots, class_mask, classes, n_classes, next_node, cell, unused)
                moves[source, symbol] = next_class
                n_classes += next_class == n_classes
        bounds[layer + 2] = n_classes
        cells, new_cells = new_cells, cells
    return len(first) - 2
