"""Layered DAGs: acyclic transducers that store a function of every word up to a length.

Layer t holds the nodes that words of t symbols reach. Each transition, or *move*, reads a symbol, goes to the next
layer and writes a *letter*: an integer whose meaning is up to the caller, such as a label or the index of a residual
vector. Minimisation merges equal nodes from the last layer back, in linear time.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cachestate.automata.layered.rows import cleared, intern, number_rows, slots_for
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.jit import in_place  # compiles with numba


@dataclass(frozen=True)
class LayeredDag:
    """A deterministic transducer with one layer of nodes for each position.

    Nodes are numbered layer by layer, and within a layer by the lexicographically least word that reaches each.
    The last layer is a single node, which has no row in `target` or `letter`.
    """

    first: IntArray  # [number of layers + 1] layer t holds the nodes in range(first[t], first[t + 1])
    target: IntArray  # [node, symbol] a node of the next layer
    letter: IntArray  # [node, symbol] what that move writes

    @staticmethod
    def chain(length: int, symbols: int) -> LayeredDag:
        """Return the DAG with one node in each layer, where symbol a at layer t writes the letter t * symbols + a."""
        letter = np.arange(length * symbols, dtype=np.int32).reshape(length, symbols)
        return LayeredDag(np.arange(length + 2, dtype=np.int32), letter // max(symbols, 1) + 1, letter)

    @property
    def length(self) -> int:
        """The length of the longest words."""
        return len(self.first) - 2

    @property
    def sizes(self) -> list[int]:
        """The number of nodes in each layer."""
        return (self.first[1:] - self.first[:-1]).tolist()

    def rewritten(self, letter_of: IntArray) -> LayeredDag:
        """Return the same DAG with each letter replaced by `letter_of[letter]`. It is not minimised."""
        return LayeredDag(self.first, self.target, ints(letter_of.take(self.letter)))

    def truncated(self, length: int) -> LayeredDag:
        """Return the DAG of the words of at most `length` symbols. It is not minimised."""
        if length >= self.length:
            return self
        end = self.first[length]
        first = ints(np.append(self.first[: length + 1], end + 1))
        return LayeredDag(first, np.minimum(self.target[:end], end), self.letter[:end])

    def minimal(self) -> LayeredDag:
        """Merge the nodes of each layer that write the same letters on every continuation."""
        representative = merge_backwards(self.first, self.target, self.letter, np.zeros(len(self.target), np.int32))
        kept = (representative == np.arange(len(representative))).nonzero()[0]
        number = np.empty(len(representative), np.int32)  # [node] its index among the kept nodes
        number[kept] = np.arange(len(kept))
        target = number.take(representative.take(self.target.take(kept[:-1], axis=0)))
        return LayeredDag(ints(kept.searchsorted(self.first)), target, self.letter.take(kept[:-1], axis=0))

    def in_word_order(self) -> LayeredDag:
        """Renumber the nodes by the least word that reaches each, for a DAG that was built in another order."""
        order = [np.zeros(1, np.int32)]
        for _ in range(self.length):
            reached = self.target[order[-1]].ravel()
            order.append(reached[number_rows(reached[:, None]).first])  # the distinct nodes, in order of appearance
        old = np.concatenate(order)
        return LayeredDag(self.first, ints(np.argsort(old))[self.target[old[:-1]]], self.letter[old[:-1]])

    def first_word(self, marked: BoolArray) -> list[int] | None:
        """Return the shortlex-least word whose last move writes a letter in the mask `marked` [letter], or None."""
        moves = marked[self.letter].ravel().nonzero()[0]
        return self.word_to(int(moves[0])) if len(moves) else None

    def word_to(self, move: int) -> list[int]:
        """Return the least word that ends with `move`. Moves are numbered node * alphabet size + symbol."""
        symbols = self.target.shape[1]
        first_move_into = np.unique(self.target, return_index=True)[1]  # [node - 1], since no move enters node 0
        backwards = [move % symbols]
        while node := move // symbols:
            move = int(first_move_into[node - 1])
            backwards.append(move % symbols)
        return backwards[::-1]


def merge_backwards(first: IntArray, target: IntArray, letter: IntArray, colour: IntArray) -> IntArray:
    """Return each node's representative: the lowest-numbered node that is equivalent to it.

    Nodes are equivalent if they have the same layer and `colour` [node], and write the same letters on every
    continuation. A colour is any integer by which the caller keeps nodes apart. `first`, `target` and `letter` are as
    in `LayeredDag`, except that a negative target means that there is no move.
    """
    max_width = int((first[1:] - first[:-1]).max())
    representative = np.arange(first[-1], dtype=np.int32)
    rows = np.empty((max_width, 2 * target.shape[1] + 1), np.int32)
    _merge_backwards(first, target, letter, colour, slots_for(max_width), rows, representative)
    return representative


@in_place
def _merge_backwards(
    first: IntArray, target: IntArray, letter: IntArray, colour: IntArray,
    slots: IntArray, rows: IntArray, representative: IntArray,
) -> None:  # fmt: skip
    """Fill `representative` from the last layer back, by hashing each node's colour, letters and merged targets.

    `slots` and `rows` are scratch space for the hash table and its keys. `cleared` empties the table and returns the
    bit mask for its hashes. `intern` inserts a row, and returns the index of the earliest row that equals it.
    """
    symbols = target.shape[1]
    for back in range(len(first) - 2):
        layer = len(first) - 3 - back
        start = first[layer]
        size = first[layer + 1] - start
        mask = cleared(slots, size)
        for row in range(size):
            rows[row, 2 * symbols] = colour[start + row]
            for symbol in range(symbols):
                successor = target[start + row, symbol]
                rows[row, 2 * symbol] = representative[successor] if successor >= 0 else -1
                rows[row, 2 * symbol + 1] = letter[start + row, symbol]
            representative[start + row] = start + intern(slots, mask, rows, row)
