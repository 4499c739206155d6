"""The best path through an automaton unrolled in time, by Viterbi's method: length * states * symbols steps."""

from dataclasses import dataclass

import numpy as np

from cachestate.util.arrays import BoolArray, FloatArray, IntArray, ints
from cachestate.util.jit import compiled, in_place

WORK_PER_MOVE, WORK_PER_SCORE = 30, 400  # measured, in the unit of `base/budget.py`


@dataclass(frozen=True)
class Moves:
    """An automaton's moves as arrays. A *live* word is one whose path stays in live states."""

    delta: IntArray  # [state, symbol]
    start: int
    live: BoolArray  # [state]

    def step(self, states: np.ndarray, symbols: np.ndarray) -> IntArray:
        """Return the state after one symbol for each of a batch of states."""
        return self.delta[states, symbols]

    def out_of(self, state: int) -> list[tuple[int, int]]:
        """The symbols that keep a word live, and where they lead."""
        return [(symbol, target) for symbol, target in enumerate(self.delta[state].tolist()) if self.live[target]]

    def last_moves(self, length: int) -> list[list[tuple[int, int]]]:
        """For each length from 1 on, the pairs (state, symbol) with which a live word of that length can end."""
        states = [self.start] if self.live[self.start] else []
        found = []
        for _ in range(length):
            found.append([(state, symbol) for state in states for symbol, _ in self.out_of(state)])
            states = sorted({int(self.delta[move]) for move in found[-1]})
        return found

    def states_along(self, words: IntArray) -> IntArray:
        """[word, length + 1] the state after every prefix."""
        states = np.empty((len(words), words.shape[1] + 1), np.int32)
        _states_along(self.delta, self.start, ints(words), states)
        return states

    def work(self, rows: int, length: int) -> float:
        """Of `best_words`, with making its scores."""
        return rows * length * (WORK_PER_MOVE * self.delta.size + WORK_PER_SCORE * self.delta.shape[1])

    def best_words(self, scores: FloatArray, ends: IntArray) -> tuple[IntArray, FloatArray]:
        """For each row, the live word to state `ends[row]` with the highest sum of `scores` [row, position, symbol].

        Gives the words [row, position] and their sums [row]. A sum of minus infinity means that there is no word.
        """
        return _best_words(self.delta, self.live, self.start, np.ascontiguousarray(scores, np.float64), ints(ends))


@in_place
def _states_along(delta: IntArray, start: int, words: IntArray, states: IntArray) -> None:
    for row in range(len(words)):
        states[row, 0] = start
        for position in range(words.shape[1]):
            states[row, position + 1] = delta[states[row, position], words[row, position]]


@compiled
def _best_words(
    delta: IntArray, live: BoolArray, start: int, scores: FloatArray, ends: IntArray
) -> tuple[IntArray, FloatArray]:
    rows, length, symbols = scores.shape
    words = np.zeros((rows, length), np.int32)
    sums = np.empty(rows)
    best = np.empty((length + 1, len(delta)))  # [position, state] the highest sum of a path to there
    entry = np.zeros((length + 1, len(delta)), np.int32)  # [position, state] that path's last move
    for row in range(rows):
        best.fill(-np.inf)
        best[0, start] = 0
        for position in range(length):
            for state in range(len(delta)):
                if not live[state] or best[position, state] == -np.inf:
                    continue
                for symbol in range(symbols):
                    target = delta[state, symbol]
                    total = best[position, state] + scores[row, position, symbol]
                    if total > best[position + 1, target]:
                        best[position + 1, target] = total
                        entry[position + 1, target] = state * symbols + symbol
        state = ends[row]
        sums[row] = best[length, state]
        for position in range(length, 0, -1):
            state, words[row, position - 1] = divmod(entry[position, state], symbols)
    return words, sums
