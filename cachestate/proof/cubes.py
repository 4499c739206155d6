"""Find the entries of a key-value table that no word of a region can use, by a bit-parallel reachability pass.

A proof bounds a transformer's activations on many words at once. The words are the paths of the *trellis*, an automaton
unrolled into a layered DAG, whose edges have *letters* (symbols, or a mark for a fixed token). A *region* is a set of
those paths. After the first block, an *entry* bounds the keys and values of some of the words that take one edge. Those
words were singled out by their earlier letters, so they lie in a union of *cubes*. A cube is the set of all words that
have, at each position, a letter from some set.

A region needs an entry only if one of its paths lies in one of the entry's cubes. Comparing letters position by
position does not decide that. For example, the words whose first `000` ends at position 16 may have a `0` at any of the
first three positions, but not at all three. The loosest entries are often those of such unusual words.

The pass follows 64 cubes at once, one in each bit of an integer. It costs one step for each edge and 64 cubes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray
from cachestate.util.jit import in_place

BITS = 64  # the cubes in one *group*, which share an integer
MAX_CUBES = 16  # per entry; more are merged, which limits the cost of the pass and the memory


@dataclass(frozen=True)
class Cubes:
    """The cubes of a table's entries, in groups of `BITS`."""

    permits: np.ndarray  # [group, position, letter] a bit for each cube, which is set if it has that letter there
    entry: np.ndarray  # [group, cube] the entry that it belongs to
    edge: np.ndarray  # [group, cube] the edge that its words take, in the first block's trellis
    start: np.ndarray  # [group] no cube of the group restricts a letter, or has its edge, before this position
    entries: int  # the number of entries

    @staticmethod
    def of(trellis: Trellis, edge: np.ndarray, entry: np.ndarray, allowed: np.ndarray) -> Cubes:
        """Return cubes that enclose the given ones. They do not depend on the order in which those are given.

        Args:
            trellis: The first block's trellis.
            edge: [entry] The edge that the entry's words take.
            entry: [cube] The entry that the cube belongs to. Every entry must have a cube.
            allowed: [cube, position, letter] Its letters, with eight positions packed into each byte.
        """
        # In this order, neighbours in an entry share their first letters, so little is lost by merging them.
        order = np.lexsort([*allowed.reshape(len(entry), np.prod(allowed.shape[1:])).T[::-1], entry])
        entry, counts = entry[order], np.bincount(entry)
        share = (np.arange(len(entry)) - np.searchsorted(entry, entry)) * MAX_CUBES // counts[entry]
        firsts = np.unique(entry * MAX_CUBES + share, return_index=True)[1]
        merged = np.bitwise_or.reduceat(allowed[order], firsts)
        # The last cube is repeated to fill its group.
        grouped = np.arange(len(firsts) + -len(firsts) % BITS).clip(max=len(firsts) - 1).reshape(-1, BITS)
        letters, entry = np.unpackbits(merged[grouped], 2, trellis.positions), entry[firsts][grouped]
        is_free = letters.all((1, 3)) & (
            np.arange(trellis.positions) < trellis.edges.position[edge[entry]].min(1)[:, None]
        )
        permits = np.ascontiguousarray(np.packbits(np.moveaxis(letters, 1, 3), 3, "little")).view("<u8")[..., 0]
        return Cubes(np.ascontiguousarray(permits), entry, edge[entry], is_free.argmin(1), len(edge))

    @staticmethod
    def joined(parts: Sequence[Cubes]) -> Cubes:
        """Concatenate the entries of several parts."""
        offsets = np.cumsum([0, *(part.entries for part in parts)]).tolist()
        columns = zip(
            *((part.permits, part.entry + first, part.edge, part.start) for part, first in zip(parts, offsets))
        )
        permits, entry, edge, start = map(np.concatenate, columns)
        return Cubes(permits, entry, edge, start, offsets[-1])

    def reached(self, trellis: Trellis, usable: BoolArray) -> BoolArray:
        """Return which entries [row, entry] have a cube that contains one of a row's paths.

        `usable` [row, edge] marks the edges of the first block's `trellis` that lie on those paths.
        """
        edges, reached = trellis.edges, np.zeros((len(usable), self.entries), bool)
        links = edges.position, edges.source, edges.target, edges.letter
        first_edge, alive = np.searchsorted(edges.position, self.start), np.empty(len(trellis.stage), np.uint64)
        _reached(*links, trellis.first, self.permits, self.entry, self.edge, first_edge, usable, alive, reached)
        return reached


@in_place  # compiled with numba
def _reached(
    position: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    letter: np.ndarray,
    first_vertex: np.ndarray,
    permits: np.ndarray,
    cube_entry: np.ndarray,
    cube_edge: np.ndarray,
    first_edge: np.ndarray,
    usable: BoolArray,
    alive: np.ndarray,
    reached: BoolArray,
) -> None:
    """Fill `reached`. In `alive` [vertex], a cube's bit is set if a usable path with its letters leads there."""
    for group in range(len(permits)):
        start, end = position[first_edge[group]], 0
        for cube in range(BITS):
            if cube_edge[group, cube] < usable.shape[1]:
                end = max(end, cube_edge[group, cube] + 1)
        if not end:
            continue
        for row in range(len(usable)):
            for vertex in range(first_vertex[start], first_vertex[position[end - 1] + 2]):
                alive[vertex] = ~np.uint64(0) if vertex < first_vertex[start + 1] else np.uint64(0)
            for edge in range(first_edge[group], end):
                if usable[row, edge]:
                    alive[target[edge]] |= alive[source[edge]] & permits[group, position[edge], letter[edge]]
            for cube in range(BITS):
                edge = cube_edge[group, cube]
                if edge < end and usable[row, edge] and alive[source[edge]] >> np.uint64(cube) & np.uint64(1):
                    reached[row, cube_entry[group, cube]] = True
