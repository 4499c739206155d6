"""Levelled transducers: each move reads a symbol and writes a letter. Minimising one takes linear time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cachestate.automata.layered.rows import cleared, intern, number_rows, slots_for
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.jit import in_place


@dataclass(frozen=True)
class LayeredDag:
    """Nodes are numbered level by level, in the order of the first words that reach them.

    The last level is one node, which has no row in `target` or `letter`.
    """

    first: IntArray  # [level + 1] level t holds the nodes from first[t] to first[t + 1]
    target: IntArray  # [node, symbol] node at the next level
    letter: IntArray  # [node, symbol] what that move writes

    @staticmethod
    def chain(length: int, symbols: int) -> LayeredDag:
        """One node a level; the move on symbol a at level t writes the letter t * symbols + a."""
        letter = np.arange(length * symbols, dtype=np.int32).reshape(length, symbols)
        return LayeredDag(np.arange(length + 2, dtype=np.int32), letter // max(symbols, 1) + 1, letter)

    @property
    def length(self) -> int:
        return len(self.first) - 2

    @property
    def sizes(self) -> list[int]:
        return (self.first[1:] - self.first[:-1]).tolist()

    def rewritten(self, letter_of: IntArray) -> LayeredDag:
        return LayeredDag(self.first, self.target, ints(letter_of.take(self.letter)))

    def truncated(self, length: int) -> LayeredDag:
        if length >= self.length:
            return self
        end = self.first[length]
        first = ints(np.append(self.first[: length + 1], end + 1))
        return LayeredDag(first, np.minimum(self.target[:end], end), self.letter[:end])

    def minimal(self) -> LayeredDag:
        """Merge the nodes of each level that write the same letters on every continuation."""
        same = merge_backwards(self.first, self.target, self.letter, np.zeros(len(self.target), np.int32))
        kept = (same == np.arange(len(same))).nonzero()[0]
        number = np.empty(len(same), np.int32)  # [node] among those that are kept
        number[kept] = np.arange(len(kept))
        target = number.take(same.take(self.target.take(kept[:-1], axis=0)))
        return LayeredDag(ints(kept.searchsorted(self.first)), target, self.letter.take(kept[:-1], axis=0))

    def in_word_order(self) -> LayeredDag:
        """For a transducer that was built with its nodes in another order."""
        order = [np.zeros(1, np.int32)]
        for _ in range(self.length):
            reached = self.target[order[-1]].ravel()
            order.append(reached[number_rows(reached[:, None]).first])
        old = np.concatenate(order)
        return LayeredDag(self.first, ints(np.argsort(old))[self.target[old[:-1]]], self.letter[old[:-1]])

    def first_word(self, marked: BoolArray) -> list[int] | None:
        """The first word whose last move writes a marked letter."""
        moves = marked[self.letter].ravel().nonzero()[0]
        return self.word_to(int(moves[0])) if len(moves) else None

    def word_to(self, move: int) -> list[int]:
        """The first word that ends with the move numbered node * symbols + symbol."""
        symbols = self.target.shape[1]
        entry = np.unique(self.target, return_index=True)[1]
        backwards = [move % symbols]
        while node := move // symbols:
            move = int(entry[node - 1])
            backwards.append(move % symbols)
        return backwards[::-1]


def merge_backwards(first: IntArray, target: IntArray, letter: IntArray, colour: IntArray) -> IntArray:
    """For each node, the first of its level and colour that behaves alike. A negative target is no move."""
    widest = int((first[1:] - first[:-1]).max())
    same = np.arange(first[-1], dtype=np.int32)
    rows = np.empty((widest, 2 * target.shape[1] + 1), np.int32)
    _merge_backwards(first, target, letter, colour, slots_for(widest), rows, same)
    return same


@in_place
def _merge_backwards(
    first: IntArray, target: IntArray, letter: IntArray, colour: IntArray,
    slots: IntArray, rows: IntArray, same: IntArray,
) -> None:  # fmt: skip
    symbols = target.shape[1]
    for back in range(len(first) - 2):
        level = len(first) - 3 - back
        start = first[level]
        size = first[level + 1] - start
        mask = cleared(slots, size)
        for row in range(size):
            rows[row, 2 * symbols] = colour[start + row]
            for symbol in range(symbols):
                after = target[start + row, symbol]
                rows[row, 2 * symbol] = same[after] if after >= 0 else -1
                rows[row, 2 * symbol + 1] = letter[start + row, symbol]
            same[start + row] = start + intern(slots, mask, rows, row)
