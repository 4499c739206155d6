"""Words drawn along the paths of an automaton, as arrays of symbol numbers."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Moore, symbol_numbers
from cachestate.automata.viterbi import Moves
from cachestate.automata.words import choose
from cachestate.util.arrays import BoolArray, FloatArray, IntArray, ints

NO_LABEL, UNKNOWN_LABEL = -1, -2
WORK_PER_POSITION, WORK_PER_CHOICE = 1e6, 200  # of drawing words; measured, in the unit of `base/budget.py`


@dataclass(frozen=True)
class Labelled:
    """Words, with a label for every prefix."""

    words: IntArray  # [word, position]
    labels: IntArray  # [word, position + 1] places in `names`; NO_LABEL for an empty word that has none
    names: tuple[str, ...]

    def renamed(self, rename: Callable[[str], str]) -> "Labelled":
        """Only the labels that occur are renamed, and kept."""
        met = np.unique(self.labels[self.labels != NO_LABEL])
        names: dict[str, int] = {}
        number = np.full(len(self.names) + 1, NO_LABEL, np.int32)  # NO_LABEL picks the last entry
        number[met] = [names.setdefault(rename(self.names[label]), len(names)) for label in met]
        return Labelled(self.words, number[self.labels], tuple(names))

    def differing(self, automaton: Automaton) -> BoolArray:
        """Return where [word, position + 1] the automaton gives another label. Missing labels never differ."""
        return self.differing_from(automaton.labels, states_along(automaton, self.words))

    def differing_from(self, labels: Sequence[str | None], indices: np.ndarray) -> BoolArray:
        """Return the same for expected labels that are given as `indices` [word, position + 1] into `labels`."""
        expected = label_numbers(labels, self.names)[indices]
        return (expected != self.labels) & (expected != NO_LABEL) & (self.labels != NO_LABEL)


def label_numbers(labels: Sequence[str | None], names: Sequence[str]) -> IntArray:
    """Return the index in `names` of each label: `NO_LABEL` for None, and `UNKNOWN_LABEL` if it is not there."""
    numbers: dict[str | None, int] = {None: NO_LABEL} | {name: number for number, name in enumerate(names)}
    return np.array([numbers.get(label, UNKNOWN_LABEL) for label in labels], np.int32)


def label_groups(labels: Sequence[str | None]) -> tuple[list[str], IntArray]:
    """Return the distinct labels, and the index of each given label among them. None is put in the first group."""
    distinct = list(dict.fromkeys(label or "" for label in labels))
    return distinct, label_numbers(labels, distinct).clip(0)


def live_states(automaton: Moore, sink: str | None) -> BoolArray:
    """[state] False for a state that no move leaves, and that is labelled `sink` or not at all."""
    rows = enumerate(zip(automaton.delta, automaton.labels))
    return np.array([label not in (sink, None) or set(row) != {state} for state, (row, label) in rows])


def scored_states(automaton: Moore, sink: str | None) -> BoolArray:
    """[state] whether the words that end there count in a rate of agreement: they are live, and have a label."""
    return live_states(automaton, sink) & np.array([label is not None for label in automaton.labels])


def live_moves(automaton: Moore, sink: str | None) -> Moves:
    return Moves(ints(automaton.delta), automaton.start, live_states(automaton, sink))


def states_along(automaton: Automaton, words: IntArray) -> IntArray:
    """[word, length + 1] the state after every prefix."""
    return Moves(ints(automaton.delta), automaton.start, np.ones(automaton.states, bool)).states_along(words)


class Paths:
    """Draws evenly from the words of one length that stay out of the sink. Uniform words would die at once."""

    def __init__(self, automaton: Automaton, length: int, sink: str | None, worth: FloatArray | None = None) -> None:
        """With `worth` [state], a word is drawn in proportion to that of the state in which it ends."""
        self.start, self.length = automaton.start, length
        self.delta, self.live = np.array(automaton.delta, np.int32), live_states(automaton, sink)
        last = self.live.astype(float) if worth is None else self.live * (worth / (worth.max() or 1) + 1e-300)
        self.onward = [last]  # [symbols left][state] live continuations, up to a factor
        for _ in range(length):
            counts = self.onward[-1][self.delta].sum(1) + 1e-100 * self.live  # a finite language still gives words
            self.onward.append(counts / (counts.max() or 1))

    def work(self, count: int) -> float:
        return self.length * (WORK_PER_POSITION + WORK_PER_CHOICE * count * self.delta.shape[1])

    def draw(self, count: int, rng: np.random.Generator) -> IntArray:
        words = np.zeros((count, self.length), np.int32)
        return self._continued(words, np.zeros(count, int), np.full(count, self.start), rng)

    def live_shares(self) -> FloatArray:
        """[length + 1, state] the share of each length's live words that end there."""
        return self._spread(lambda position: self.live[self.delta])

    def drawn_shares(self) -> FloatArray:
        """[length + 1, state] the share of the drawn words that pass there."""

        def probabilities(position: int) -> FloatArray:
            odds = self.onward[self.length - position - 1][self.delta]
            return odds / odds.sum(1, keepdims=True).clip(np.finfo(float).tiny)

        return self._spread(probabilities)

    def _spread(self, factors: Callable[[int], NDArray]) -> FloatArray:
        """Forwards from the start, where each move [state, symbol] at a position multiplies by its factor."""
        shares = np.zeros((self.length + 1, len(self.delta)))
        shares[0, self.start] = 1
        for position in range(self.length):
            moved = np.bincount(
                self.delta.ravel(), (shares[position, :, None] * factors(position)).ravel(), len(self.delta)
            )
            shares[position + 1] = moved / (moved.sum() or 1)
        return shares

    def through_moves(self, count: int, rng: np.random.Generator) -> IntArray:
        """Words that are spread evenly over the moves out of live states, each at a random place."""
        states, symbols = self.delta.shape
        if not self.length or not self.live[self.start]:
            return np.zeros((0, self.length), np.int32)
        inward = np.zeros((self.length, states))  # [position, state] live paths to it, up to a factor
        inward[0, self.start] = 1
        for position in range(1, self.length):
            counts = np.bincount(self.delta.ravel(), np.repeat(inward[position - 1], symbols), states) * self.live
            inward[position] = np.where(counts > 0, np.maximum(counts / (counts.max() or 1), 1e-9), 0)
        moves = np.resize(rng.permutation(np.repeat(inward.any(0), symbols).nonzero()[0]), count)
        place = choose(np.sign(inward[:, moves // symbols].T), rng)
        words, state = np.zeros((count, self.length), np.int32), moves // symbols
        words[np.arange(count), place] = moves % symbols
        order = np.argsort(self.delta.ravel(), kind="stable")  # the moves, by target
        bounds = np.searchsorted(self.delta.ravel()[order], np.arange(states + 1))
        for position in reversed(range(self.length - 1)):
            rows = (place > position).nonzero()[0]
            running = np.concatenate([[0], inward[position, order // symbols].cumsum()])
            low, high = running[bounds[state[rows]]], running[bounds[state[rows] + 1]]
            chosen = np.searchsorted(running, low + (high - low) * rng.uniform(0.001, 0.999, len(rows))) - 1
            state[rows], words[rows, position] = np.divmod(order[chosen], symbols)
        return self._continued(words, place + 1, self.delta.ravel()[moves], rng)

    def _continued(self, words: IntArray, given: NDArray, state: NDArray, rng: np.random.Generator) -> IntArray:
        for position in range(self.length):
            rows = (given <= position).nonzero()[0]
            moves = self.delta.take(state.take(rows), axis=0)  # [row, symbol]
            symbol = choose(self.onward[self.length - position - 1].take(moves), rng)
            words[rows, position] = symbol
            state[rows] = moves[np.arange(len(rows)), symbol]
        return words


def tour(automaton: Automaton, length: int, most: int, seed: int) -> IntArray:
    """Few words of full length that between them take every move in range, or as many moves as `most` words can."""
    rng, symbols = random.Random(seed), range(len(automaton.alphabet))
    untaken = [set(symbols) for _ in automaton.delta]
    words: list[list[int]] = []
    for goal, access in reversed(automaton.access_words().items()):
        while untaken[goal] and len(access) < length and len(words) < most:
            word, state = symbol_numbers(automaton.alphabet, access), automaton.start
            drawn = rng.choices(symbols, k=length)
            for position in range(length):
                if position >= len(access):
                    word.append(min(untaken[state]) if untaken[state] else drawn[position])
                untaken[state].discard(word[position])
                state = automaton.delta[state][word[position]]
            words.append(word)
    return np.array(words, np.int32).reshape(len(words), length)
