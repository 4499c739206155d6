"""Cache classes: the threads of all queries that can still come, taken together.

Threads are minimised first, against the letters that their reads finally write. So a count that is read
only modulo k, or a summary that is overwhelmed before its query comes, is gone before anything is multiplied.
"""

import numpy as np

from cachestate.automata.levelled.levels import Levels, merge_backwards
from cachestate.automata.levelled.rows import empty_slots, intern
from cachestate.automata.levelled.threads import Threads
from cachestate.base.arrays import IntArray, ints
from cachestate.base.loops import compiled


def multiply(levels: Levels, threads: Threads, written: IntArray, memory: float) -> Levels:
    """The transducer whose nodes are the cache classes and whose moves write `written[read]`.

    It is shorter than `levels` if the classes do not fit in `memory` bytes.
    """
    letter = ints(np.append(written, -1))[threads.read]
    query = ints(threads.rows[:, 1])
    same = merge_backwards(threads.first, threads.target, letter, query)
    most = int(min(memory / (96 + 32 * letter.shape[1]), 2**30))
    room = min(2 * len(letter) + 4096, most)
    while True:
        first, target, letters = _multiply(
            levels.first, levels.target, threads.starts, query, threads.target, letter, same, room
        )
        if len(first) == len(levels.first) or room >= most:
            end = first[-2]
            first[-1] = end + 1
            return Levels(first, np.minimum(target[:end], end), letters[:end])
        room = min(4 * room, most)


@compiled
def _multiply(
    first: IntArray, target: IntArray, starts: IntArray, query: IntArray,
    after: IntArray, letter: IntArray, same: IntArray, room: int,
) -> tuple[IntArray, IntArray, IntArray]:  # fmt: skip
    """A class is a node and a list of threads. Lists are shared cells (rest, thread), the highest query first."""
    symbols, length = target.shape[1], len(first) - 2
    classes, bounds = np.empty((room, 2), np.int32), np.zeros(length + 2, np.int32)
    moves, letters = np.empty((room, symbols), np.int32), np.empty((room, symbols), np.int32)
    cells, new_cells = np.empty((room, 2), np.int32), np.empty((room, 2), np.int32)
    held = np.empty((query.max() if len(query) else 0) + 1, np.int32)
    classes[0, 0], classes[0, 1] = 0, -1
    n_classes, longest = np.int64(1), 1
    bounds[1] = 1

    for level in range(length):
        size = (bounds[level + 1] - bounds[level]) * symbols
        for node in range(first[level], first[level + 1]):
            longest = max(longest, starts[node, 1] - starts[node, 0])
        limit = min(2 * size * longest + len(held) + 1, room)
        class_slots, cell_slots = empty_slots(min(size, room)), empty_slots(limit)
        n_cells, longest = np.int64(0), 1
        for old in range(bounds[level], bounds[level + 1]):
            node, cell = classes[old, 0], classes[old, 1]
            fresh, count = starts[node, 1] - 1, 0
            while cell >= 0 or fresh >= starts[node, 0]:
                if cell >= 0 and (fresh < starts[node, 0] or query[cells[cell, 1]] > query[fresh]):
                    held[count], cell = cells[cell, 1], cells[cell, 0]
                else:
                    held[count], fresh = fresh, fresh - 1
                count += 1
            longest = max(longest, count)
            for symbol in range(symbols):
                if n_classes + 1 >= room or n_cells + count >= limit:
                    return bounds[: level + 2].copy(), moves, letters
                cell = -1
                for place in range(count - 1, -1, -1):
                    thread = held[place]
                    if letter[thread, symbol] >= 0:
                        letters[old, symbol] = letter[thread, symbol]
                    if after[thread, symbol] >= 0:
                        new_cells[n_cells, 0], new_cells[n_cells, 1] = cell, same[after[thread, symbol]]
                        cell = intern(cell_slots, new_cells, n_cells)
                        n_cells += cell == n_cells
                classes[n_classes, 0], classes[n_classes, 1] = target[node, symbol], cell
                moves[old, symbol] = intern(class_slots, classes, n_classes)
                n_classes += moves[old, symbol] == n_classes
        bounds[level + 2] = n_classes
        cells, new_cells = new_cells, cells
    return bounds, moves, letters
