"""Cache classes: the threads of all queries that can still come, taken together.

Threads are minimised first, against the letters that their reads finally write. So a count that is read
only modulo k, or a summary that is overwhelmed before its query comes, is gone before anything is multiplied.
"""

import numpy as np

from cachestate.automata.layered.dag import LayeredDag, merge_backwards
from cachestate.automata.layered.query_states import QueryStates
from cachestate.automata.layered.rows import cleared, intern_three, lesser, slots_for
from cachestate.util.arrays import IntArray, ints
from cachestate.util.jit import in_place

_NO_LETTER = ints([-1])  # what the read numbered -1 writes


def multiply(levels: LayeredDag, threads: QueryStates, written: IntArray, memory: float) -> LayeredDag:
    """The transducer whose nodes are the cache classes and whose moves write `written[read]`.

    It is shorter than `levels` if the classes do not fit in `memory` bytes.
    """
    letter = np.concatenate([written, _NO_LETTER], dtype=np.int32).take(threads.read)
    query = ints(threads.rows[:, 1])
    same = merge_backwards(threads.first, threads.target, letter, query)
    most = max(int(min(memory / (96 + 32 * letter.shape[1]), 2**30)), 2)
    room = min(2 * len(letter) + 4096, most)
    held = np.empty(len(threads.start) + 1, np.int32)
    while True:
        first = np.zeros(levels.length + 2, np.int32)
        target, letters = np.empty((2, room, letter.shape[1]), np.int32)
        classes, cells, new_cells = np.empty((3, room, 3), np.int32)
        reached = _multiply(
            levels.first, levels.target, threads.starts, query, threads.target, letter, same,
            classes, cells, new_cells, slots_for(room), slots_for(room), held, first, target, letters,
        )  # fmt: skip
        if reached == levels.length or room >= most:
            end = first[reached]
            first[reached + 1] = end + 1
            return LayeredDag(first[: reached + 2], np.minimum(target[:end], end), letters[:end])
        room = min(4 * room, most)


@in_place
def _multiply(
    first: IntArray, target: IntArray, starts: IntArray, query: IntArray,
    after: IntArray, letter: IntArray, same: IntArray,
    classes: IntArray, cells: IntArray, new_cells: IntArray, class_slots: IntArray, cell_slots: IntArray,
    held: IntArray, bounds: IntArray, moves: IntArray, letters: IntArray,
) -> int:  # fmt: skip
    """Fills the last three with the fields of `LayeredDag`, and gives the level reached.

    A class is a node and a list of threads. Lists are shared cells (rest, thread), the highest query first.
    """
    symbols, room = target.shape[1], len(classes)
    unused = np.int64(0)  # the third column of both
    classes[0, 0] = 0
    classes[0, 1] = -1
    n_classes = np.int64(1)
    longest = 1
    bounds[1] = 1

    for level in range(len(first) - 2):
        size = (bounds[level + 1] - bounds[level]) * symbols
        most_begun = 0
        for node in range(first[level], first[level + 1]):
            begun = starts[node, 1] - starts[node, 0]
            most_begun = begun if begun > most_begun else most_begun
        limit = lesser(size * (longest + most_begun) + len(held) + 1, room)
        class_mask = cleared(class_slots, lesser(size, room))
        cell_mask = cleared(cell_slots, limit)
        n_cells = np.int64(0)
        longest = 1
        for old in range(bounds[level], bounds[level + 1]):
            node = classes[old, 0]
            cell = np.int64(classes[old, 1])
            fresh = starts[node, 1] - 1
            count = 0
            while cell >= 0 or fresh >= starts[node, 0]:
                if cell >= 0 and (fresh < starts[node, 0] or query[cells[cell, 1]] > query[fresh]):
                    held[count] = cells[cell, 1]
                    cell = cells[cell, 0]
                else:
                    held[count] = fresh
                    fresh -= 1
                count += 1
            longest = count if count > longest else longest
            for symbol in range(symbols):
                if n_classes + 1 >= room or n_cells + count >= limit:
                    return level
                cell = np.int64(-1)
                for back in range(count):
                    thread = held[count - 1 - back]
                    if letter[thread, symbol] >= 0:
                        letters[old, symbol] = letter[thread, symbol]
                    if after[thread, symbol] >= 0:
                        kept = np.int64(same[after[thread, symbol]])
                        cell = intern_three(cell_slots, cell_mask, new_cells, n_cells, cell, kept, unused)
                        n_cells += cell == n_cells
                there = np.int64(target[node, symbol])
                found = intern_three(class_slots, class_mask, classes, n_classes, there, cell, unused)
                moves[old, symbol] = found
                n_classes += found == n_classes
        bounds[level + 2] = n_classes
        cells, new_cells = new_cells, cells
    return len(first) - 2
