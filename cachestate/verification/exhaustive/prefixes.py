"""The live words of one length, by number, made on the device that runs them."""

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.viterbi import Moves

# Spelling takes as many calls for a few words as for many, so those of later batches are spelt along.
BATCHES_AHEAD = 32
MOST_AHEAD = 2**21  # symbols, which take 16 MB


class LivePrefixes:
    """They are numbered by the state in which they end, then by their last move, and so on backwards."""

    def __init__(self, moves: Moves, length: int, device: torch.device) -> None:
        states, self.symbols = moves.delta.shape
        by_end = count_by_end_state(moves, length).astype(np.int64)
        self.length, self.counts = length, by_end[length]  # [state]
        order = np.argsort(moves.delta.ravel(), kind="stable")  # the moves, by target
        through = by_end[:-1, order // self.symbols] * moves.live[moves.delta.ravel()[order]]
        before = np.pad(through.cumsum(1), [(0, 0), (1, 0)])  # [position, move] the words that earlier moves end
        offsets = np.pad(by_end.cumsum(1), [(0, 0), (1, 0)])  # [position, state] the words that end in earlier states
        self.firsts = offsets[length]
        tables = (torch.from_numpy(part).to(device).contiguous() for part in (order, before, offsets))
        self.order, self.before, self.offsets = tables
        self._latest = 0, self.order.new_empty(0, length)  # the first one's number, and the words

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def spelt(self, first: int, end: int) -> Tensor:
        """[word, position] those with the numbers from `first` to `end`."""
        start, words = self._latest
        if not start <= first <= end <= start + len(words):
            ahead = min(BATCHES_AHEAD * (end - first), MOST_AHEAD // (1 + self.length), len(self) - end)
            start, words = self._latest = first, self._unranked(first, end + ahead)
        return words[first - start : end - start]

    def _unranked(self, first: int, end: int) -> Tensor:
        number = torch.arange(first, end, device=self.order.device)
        words = number.new_empty(self.length, len(number))
        for position in reversed(range(self.length)):
            place = torch.searchsorted(self.before[position], number, right=True) - 1
            move = self.order[place]
            words[position] = move % self.symbols
            number = number - self.before[position, place] + self.offsets[position, move // self.symbols]
        return words.T
