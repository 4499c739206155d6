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
ALL_CUBES = np.uint64(2**BITS - 1)
# An entry with more cubes has them merged, to limit time and memory. A trained model then took under 1% more regions.
MAX_CUBES = 16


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
            allowed: [cube, position, letter] Its letters, with eight positions packed into each byte. Only those before
                its edge count.
        """
        entry, allowed = _merged(entry, allowed)
        groups = -(-len(entry) // BITS)
        members = np.arange(groups * BITS).clip(max=len(entry) - 1).reshape(groups, BITS)  # the last cube repeats
        permits = np.empty((groups, trellis.positions, trellis.letters), np.uint64)
        bit = np.uint64(1) << np.arange(BITS, dtype=np.uint64)
        for group, cubes in enumerate(members):
            permits[group] = np.einsum("c,cpl->pl", bit, np.unpackbits(allowed[cubes], 1, trellis.positions))
        cube_edge = edge[entry[members]]
        is_earlier = np.arange(trellis.positions) < trellis.edges.position[cube_edge].min(1, keepdims=True)
        is_free = (permits == ALL_CUBES).all(2) & is_earlier  # [group, position]
        return Cubes(permits, entry[members], cube_edge, is_free.argmin(1), len(edge))

    @staticmethod
    def joined(parts: Sequence[Cubes]) -> Cubes:
        """Concatenate the entries of several parts."""
        offsets = np.cumsum([0, *(part.entries for part in parts)]).tolist()
        shifted = [(part.permits, part.entry + first, part.edge, part.start) for part, first in zip(parts, offsets)]
        permits, entry, edge, start = map(np.concatenate, zip(*shifted))
        return Cubes(permits, entry, edge, start, offsets[-1])

    def reached(self, trellis: Trellis, usable: BoolArray) -> BoolArray:
        """Return for each entry [row, entry] whether one of a row's paths takes its edge and lies in one of its cubes.

        `usable` [row, edge] marks the edges of the first block's `trellis` that lie on those paths.
        """
        edges, reached = trellis.edges, np.zeros((len(usable), self.entries), bool)
        links = edges.position, edges.source, edges.target, edges.letter
        first_edge, alive = np.searchsorted(edges.position, self.start), np.empty(len(trellis.stage), np.uint64)
        _reached(*links, trellis.first, self.permits, self.entry, self.edge, first_edge, usable, alive, reached)
        return reached


def _merged(entry: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Enclose each entry's cubes in at most `MAX_CUBES`. The arguments and results are as `Cubes.of` takes them."""
    # In lexicographic order, an entry's neighbouring cubes share their first letters, so merging them loses little.
    # Sorting also gives a checker the same cubes as the prover, although it finds them in another order.
    order = np.lexsort([*allowed.reshape(len(entry), np.prod(allowed.shape[1:])).T[::-1], entry])
    entry = entry[order]
    rank = np.arange(len(entry)) - np.searchsorted(entry, entry)  # among the cubes of its entry
    part = rank * MAX_CUBES // np.bincount(entry)[entry]
    firsts = np.unique(entry * MAX_CUBES + part, return_index=True)[1]
    return entry[firsts], np.bitwise_or.reduceat(allowed[order], firsts)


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
    """Fill `reached`. In `alive` [vertex], a cube's bit is set if a usable path with its letters leads there.

    A group's pass runs from its `first_edge`, the first at its start position, to the last edge of its cubes.
    Every usable edge can be reached from the trellis's start, so all cubes are alive where the pass begins.
    """
    for group in range(len(permits)):
        start, end = position[first_edge[group]], 0
        for cube in range(BITS):
            if cube_edge[group, cube] < usable.shape[1]:
                end = max(end, cube_edge[group, cube] + 1)
        if not end:
            continue
        for row in range(len(usable)):
            for vertex in range(first_vertex[start], first_vertex[position[end - 1] + 2]):
                alive[vertex] = ALL_CUBES if vertex < first_vertex[start + 1] else np.uint64(0)
            for edge in range(first_edge[group], end):
                if usable[row, edge]:
                    alive[target[edge]] |= alive[source[edge]] & permits[group, position[edge], letter[edge]]
            for cube in range(BITS):
                edge = cube_edge[group, cube]
                if edge < end and usable[row, edge] and alive[source[edge]] >> np.uint64(cube) & np.uint64(1):
                    reached[row, cube_entry[group, cube]] = True
