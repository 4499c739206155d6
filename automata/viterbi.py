"""An automaton's transition table as arrays, and the Viterbi algorithm on it.

Given a score for each position and symbol, the algorithm finds the word with the highest total among those that lead to
a given state. It takes length * states * symbols steps.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from cachestate.automata.words import random_walks
from cachestate.util.arrays import BoolArray, FloatArray, IntArray, ints
from cachestate.util.jit import compiled, in_place  # decorators that compile with numba

# The measured costs of trying one transition, and of computing one symbol's score at one position. They are in units of
# *work*, each about one multiplication.
WORK_PER_MOVE, WORK_PER_SCORE = 30, 400
MAX_WEIGHTED_STATES = 16  # the random weights in `lingering_walks` repeat after this many states, to save time


@dataclass(frozen=True)
class Moves:
    """An automaton's transitions, or *moves*, as arrays.

    `live` marks the states that a word may visit, usually all but a rejecting sink. A live word visits only those.
    """

    delta: IntArray  # [state, symbol]
    start: int
    live: BoolArray  # [state]

    def step(self, states: np.ndarray, symbols: np.ndarray) -> IntArray:
        """Return the state after one symbol for each of a batch of states."""
        return self.delta[states, symbols]

    def out_of(self, state: int) -> list[tuple[int, int]]:
        """Return the pairs (symbol, target) of the transitions from `state` to a live state."""
        return [(symbol, target) for symbol, target in enumerate(self.delta[state].tolist()) if self.live[target]]

    def components(self) -> IntArray:
        """Return the number [state] of each state's strongly connected component."""
        states, symbols = self.delta.shape
        edges = np.ones(self.delta.size), (np.arange(states).repeat(symbols), self.delta.ravel())
        return connected_components(csr_array(edges, (states, states)), connection="strong")[1]

    def states_along(self, words: IntArray) -> IntArray:
        """Return the state [word, length + 1] after every prefix of the words."""
        states = np.empty((len(words), words.shape[1] + 1), np.int32)
        _states_along(self.delta, self.start, ints(words), states)
        return states

    def made_live(self, words: IntArray, rng: np.random.Generator) -> IntArray:
        """Return the words with each symbol that would enter the sink replaced, if possible, by a random other one."""
        words = np.array(words, np.int32, order="C")
        _make_live(self.delta, self.live, self.start, rng.integers(self.delta.shape[1], size=words.shape), words)
        return words

    def lingering_walks(self, count: int, length: int, rng: np.random.Generator) -> IntArray:
        """Draw words [word, position] that stay long in some states, and pass quickly through others.

        Each word has its own weight for each move, log-uniform from 1 to `length`, and one more such factor for loops.
        """
        every, kinds = np.arange(count), min(len(self.delta), MAX_WEIGHTED_STATES)
        by_move, for_loops = (length ** rng.random((count, *shape)) for shape in [(kinds, self.delta.shape[1]), (1,)])

        def weights(states: np.ndarray, _: int) -> FloatArray:
            return by_move[every, states % kinds] * np.where(self.delta[states] == states[:, None], for_loops, 1)

        return random_walks(np.full(count, self.start), self.step, weights, length, rng)

    def work(self, rows: int, length: int) -> float:
        """Estimate the work of finding `rows` words of that length with `best_words`, including their scores."""
        return rows * length * (WORK_PER_MOVE * self.delta.size + WORK_PER_SCORE * self.delta.shape[1])

    def best_words(self, scores: FloatArray, ends: IntArray) -> tuple[IntArray, FloatArray]:
        """Find the highest-scoring live word that ends in a given state, for each row of a batch of such problems.

        Args:
            scores: The score [row, position, symbol] of each symbol at each position. A word's score is their sum.
            ends: The live state [row] in which the word must end.

        Returns:
            The words [row, position] and their scores [row]. A score of minus infinity means there is no such word.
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
    """Run the Viterbi recursion and its backtrace for each row, as `Moves.best_words` describes."""
    rows, length, symbols = scores.shape
    words = np.zeros((rows, length), np.int32)
    sums = np.empty(rows)
    best = np.empty((length + 1, len(delta)))  # [position, state] the highest score of a path that ends there
    backpointer = np.zeros((length + 1, len(delta)), np.int32)  # that path's last move, as state * symbols + symbol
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
                        backpointer[position + 1, target] = state * symbols + symbol
        state = ends[row]
        sums[row] = best[length, state]
        for position in range(length, 0, -1):
            state, words[row, position - 1] = divmod(backpointer[position, state], symbols)
    return words, sums


@in_place
def _make_live(delta: IntArray, live: BoolArray, start: int, firsts: np.ndarray, words: IntArray) -> None:
    """Where a symbol leaves the live states, try the others in turn, beginning with the one in `firsts`."""
    for row in range(len(words)):
        state = start
        for position in range(words.shape[1]):
            for attempt in range(delta.shape[1]):
                if live[delta[state, words[row, position]]]:
                    break
                words[row, position] = (firsts[row, position] + attempt) % delta.shape[1]
            state = delta[state, words[row, position]]
