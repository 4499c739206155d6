"""New words from old ones, a batch at a time. Most mutations choose where each position's symbol comes from."""

from dataclasses import dataclass

import numpy as np

from cachestate.automata.paths import choose
from cachestate.automata.viterbi import Moves
from cachestate.base.arrays import IntArray, ints

RUN_END = 0.3  # the chance that a run ends at each symbol, so that most are short and a few are long
CHANGES = 1.5  # symbols that a point mutation changes, on average
LOOP_ODDS = 30  # a piece that leaves the automaton where it was is cut or repeated so many times as often as another
LEANINGS = 0, 1, 3  # how far a fresh word favours some symbols over others, since flaws sit at extremes


@dataclass(frozen=True)
class Mutator:
    """Words are rows [word, position], each of which counts only up to its own length [word]."""

    moves: Moves
    rng: np.random.Generator

    @property
    def symbols(self) -> int:
        return self.moves.delta.shape[1]

    def fresh(self, count: int, length: int) -> IntArray:
        leaning = self.rng.standard_normal((count, self.symbols)) * self.rng.choice(LEANINGS, (count, 1))
        running, rows = np.exp(leaning).cumsum(1), np.arange(count)[:, None]
        marks = (rows + running / running[:, -1:]).ravel()  # row r shares out the stretch from r to r + 1
        drawn = np.searchsorted(marks, rows + self.rng.random((count, length)), "right") - rows * self.symbols
        return ints(drawn.clip(max=self.symbols - 1))

    def resized(self, words: IntArray, lengths: np.ndarray, wanted: np.ndarray) -> IntArray:
        """With one piece cut out or repeated, so that each word's end comes to lie at `wanted`."""
        places, surplus = np.arange(words.shape[1]), (lengths - wanted)[:, None]
        size = np.clip(np.abs(surplus), 1, lengths[:, None])  # a longer insertion repeats the piece several times
        states = self.moves.states_along(words)
        is_loop = states[:, :-1] == np.take_along_axis(states, np.minimum(places + size, len(places)), 1)
        start = choose((places + size <= lengths[:, None]) * np.where(is_loop, LOOP_ODDS, 1.0), self.rng)[:, None]
        source = np.where(places < start, places, places + surplus)
        source = np.where((places >= start) & (places < start - surplus), start + (places - start) % size, source)
        return np.take_along_axis(words, source.clip(0, len(places) - 1), 1)

    def changed(self, words: IntArray, lengths: np.ndarray, chance: np.ndarray) -> IntArray:
        """Each word, with that `chance`, by one of the changes below. None alters its length."""
        changes = self._points, self._run, self._moved, self._copied, self._spliced
        kind = np.where(self.rng.random(len(words)) < chance, self.rng.integers(len(changes), size=len(words)), -1)
        words = words.copy()
        for number, change in enumerate(changes):
            if (rows := kind == number).any():
                words[rows] = change(words[rows], lengths[rows, None])
        return words

    def live(self, words: IntArray) -> IntArray:
        """Left to right, a symbol that would lead into the sink gives way to one that does not, if there is one."""
        if self.moves.live.all():
            return words
        allowed = self.moves.live[self.moves.delta]  # [state, symbol]
        words, state = words.copy(), np.full(len(words), self.moves.start)
        for column in words.T:
            if (rows := np.flatnonzero(~allowed[state, column])).size:
                column[rows] = choose(allowed[state[rows]], self.rng)
            state = self.moves.delta[state, column]
        return words

    def _span(self, words: IntArray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[word, position] how far each position lies past the start of a short random piece, and which are in it."""
        past = np.arange(words.shape[1]) - self.rng.integers(lengths)
        return past, (past >= 0) & (past < self.rng.geometric(RUN_END, lengths.shape))

    def _other_symbols(self, words: IntArray, lengths: np.ndarray, count: int) -> IntArray:
        """[word, count] half of them any, and half the word's own: with many symbols, few are of use."""
        shape = len(words), count
        own = np.take_along_axis(words, self.rng.integers(lengths, size=shape), 1)
        return ints(np.where(self.rng.random(shape) < 0.5, own, self.rng.integers(self.symbols, size=shape)))

    def _points(self, words: IntArray, lengths: np.ndarray) -> np.ndarray:
        chosen = (self.rng.random(words.shape) < CHANGES / lengths) | (self._span(words, lengths)[0] == 0)
        return np.where(chosen, self._other_symbols(words, lengths, words.shape[1]), words)

    def _run(self, words: IntArray, lengths: np.ndarray) -> np.ndarray:
        return np.where(self._span(words, lengths)[1], self._other_symbols(words, lengths, 1), words)

    def _moved(self, words: IntArray, lengths: np.ndarray) -> np.ndarray:
        """A stretch is rotated by a few places, which keeps the count of each symbol."""
        places = np.arange(words.shape[1])
        first, last = np.sort(self.rng.integers(lengths, size=(2, *lengths.shape)), axis=0)
        turn = self.rng.geometric(2 * RUN_END, lengths.shape) * self.rng.choice([-1, 1], lengths.shape)
        rotated = first + (places - first + turn) % (last - first + 1)
        return np.take_along_axis(words, np.where((places >= first) & (places <= last), rotated, places), 1)

    def _copied(self, words: IntArray, lengths: np.ndarray) -> np.ndarray:
        past, inside = self._span(words, lengths)
        source = np.where(inside, (past + self.rng.integers(lengths)) % lengths, np.arange(words.shape[1]))
        return np.take_along_axis(words, source, 1)

    def _spliced(self, words: IntArray, lengths: np.ndarray) -> np.ndarray:
        return np.where(self._span(words, lengths)[0] < 0, words[self.rng.permutation(len(words))], words)
