"""Enumerates an automaton's live words of one length by unranking, on the device that will run them.

A word is *live* if it has not entered the rejecting sink. A *move* is a transition, numbered as state * symbols +
symbol. Unranking computes a word from its index, by a binary search in cumulative path counts at each position, so any
range of words can be made without storing the others. An exhaustive test uses them as the prefixes of longer words.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.viterbi import Moves

# Unranking takes as many torch calls for a few words as for many, so the words of later requests are made in advance.
BATCHES_AHEAD = 32  # the most further requests of the same size that are prepared
MAX_SYMBOLS_AHEAD = 2**21  # the most symbols that are made in advance; they take 16 MB


class LivePrefixes:
    """The live words of one length, ordered by their end state, then by their last move, and so on backwards.

    `moves` holds the automaton's transition table `delta` [state, symbol], and the mask `live` [state].
    """

    def __init__(self, moves: Moves, length: int, device: torch.device) -> None:
        states, self.symbols = moves.delta.shape
        by_end = count_by_end_state(moves, length).astype(np.int64)  # [length, state] the number of live words
        self.length, self.counts = length, by_end[length]  # [state] the number of words that end there
        order = np.argsort(moves.delta.ravel(), kind="stable")  # the moves, sorted by target state
        # [position, move] the number of live words of position + 1 symbols that end with it; moves are in `order`
        through = by_end[:-1, order // self.symbols] * moves.live[moves.delta.ravel()[order]]
        before = np.pad(through.cumsum(1), [(0, 0), (1, 0)])  # [position, move] how many end with an earlier move
        offsets = np.pad(by_end.cumsum(1), [(0, 0), (1, 0)])  # [length, state] how many end in an earlier state
        self.firsts = offsets[length]  # [state + 1] the index of the first word that ends in each state
        tables = (torch.from_numpy(part).to(device).contiguous() for part in (order, before, offsets))
        self.order, self.before, self.offsets = tables
        self._latest = 0, self.order.new_empty(0, length)  # the index of the first cached word, and those words

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def words(self, first: int, end: int) -> Tensor:
        """Return the words [word, position] with indices from `first` up to `end`."""
        start, words = self._latest
        if not start <= first <= end <= start + len(words):
            ahead = min(BATCHES_AHEAD * (end - first), MAX_SYMBOLS_AHEAD // (1 + self.length), len(self) - end)
            start, words = self._latest = first, self._unranked(first, end + ahead)
        return words[first - start : end - start]

    def _unranked(self, first: int, end: int) -> Tensor:
        """Compute the words with indices from `first` up to `end`, from the last symbol to the first."""
        rank = torch.arange(first, end, device=self.order.device)
        words = rank.new_empty(self.length, len(rank))
        for position in reversed(range(self.length)):
            index = torch.searchsorted(self.before[position], rank, right=True) - 1
            move = self.order[index]
            words[position] = move % self.symbols
            # The rank of the word without this symbol, among the live words of its length.
            rank = rank - self.before[position, index] + self.offsets[position, move // self.symbols]
        return words.T
