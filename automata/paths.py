"""Sampling words along the paths of an automaton, and comparing their labels with the automaton's.

Words are arrays of symbol indices. A *sink* is an absorbing state whose label is the `sink` argument or None. Every
other state is *live*, and so is a word that never enters a sink. A *move* is a transition.
"""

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

NO_LABEL, UNKNOWN_LABEL = -1, -2  # label indices for None, and for a label that is not among the known names
# The measured costs of sampling, in *work* (the compute budget's unit, about one multiplication): for each position of
# a batch, and for each symbol that a word could take there.
WORK_PER_POSITION, WORK_PER_CHOICE = 1e6, 200


@dataclass(frozen=True)
class LabelledWords:
    """A batch of words, with a label for every prefix, such as a model's outputs."""

    words: IntArray  # [word, position]
    labels: IntArray  # [word, position + 1] indices into `names`; NO_LABEL for an empty word that has none
    names: tuple[str, ...]

    def renamed(self, rename: Callable[[str], str]) -> "LabelledWords":
        """Return a copy with `rename` applied to each label. Labels that do not occur are dropped from `names`."""
        present = np.unique(self.labels[self.labels != NO_LABEL])
        names: dict[str, int] = {}
        number = np.full(len(self.names) + 1, NO_LABEL, np.int32)  # NO_LABEL picks the last entry
        number[present] = [names.setdefault(rename(self.names[label]), len(names)) for label in present]
        return LabelledWords(self.words, number[self.labels], tuple(names))

    def differing(self, automaton: Automaton) -> BoolArray:
        """Return a mask [word, position + 1] of where the stored label and the automaton's both exist and differ."""
        return self.differing_from(automaton.labels, states_along(automaton, self.words))

    def differing_from(self, labels: Sequence[str | None], indices: np.ndarray) -> BoolArray:
        """Do as `differing`, for expected labels that are given as `indices` [word, position + 1] into `labels`."""
        expected = label_numbers(labels, self.names)[indices]
        return (expected != self.labels) & (expected != NO_LABEL) & (self.labels != NO_LABEL)


def label_numbers(labels: Sequence[str | None], names: Sequence[str]) -> IntArray:
    """Return the index in `names` of each label: `NO_LABEL` for None, and `UNKNOWN_LABEL` if it is not there."""
    numbers: dict[str | None, int] = {None: NO_LABEL} | {name: number for number, name in enumerate(names)}
    return np.array([numbers.get(label, UNKNOWN_LABEL) for label in labels], np.int32)


def label_groups(labels: Sequence[str | None]) -> tuple[list[str], IntArray]:
    """Return the distinct labels, and the index of each given label among them.

    None is listed as "", but gets the index 0.
    """
    distinct = list(dict.fromkeys(label or "" for label in labels))
    return distinct, label_numbers(labels, distinct).clip(0)


def live_states(automaton: Moore, sink: str | None) -> BoolArray:
    """Return whether each state [state] is live: not both absorbing and labelled `sink` or None."""
    rows = enumerate(zip(automaton.delta, automaton.labels))
    return np.array([label not in (sink, None) or set(row) != {state} for state, (row, label) in rows])


def coreachable_states(automaton: Moore, sink: str) -> BoolArray:
    """Return which states have a path to a live state that is not labelled `sink`.

    This is `live_states` for an automaton that need not be minimal, whose sink may be spread over several states.
    """
    sources: list[list[int]] = [[] for _ in automaton.delta]
    for state, row in enumerate(automaton.delta):
        for target in set(row):
            sources[target].append(state)
    found = live_states(automaton, sink) & np.array([label != sink for label in automaton.labels])
    waiting = np.flatnonzero(found).tolist()
    for state in waiting:
        waiting += (new := [source for source in sources[state] if not found[source]])
        found[new] = True
    return found


def scored_states(automaton: Moore, sink: str | None) -> BoolArray:
    """Return whether each state [state] is live and labelled. A model's accuracy counts only words that end there."""
    return live_states(automaton, sink) & np.array([label is not None for label in automaton.labels])


def live_moves(automaton: Moore, sink: str | None) -> Moves:
    """Return the automaton's transition table as arrays, with its live states marked."""
    return Moves(ints(automaton.delta), automaton.start, live_states(automaton, sink))


def states_along(automaton: Automaton, words: IntArray) -> IntArray:
    """Return the state [word, length + 1] after every prefix of the words."""
    return Moves(ints(automaton.delta), automaton.start, np.ones(automaton.states, bool)).states_along(words)


class PathSampler:
    """Samples uniformly from the live words of one length.

    Uniformly random symbols would soon enter the sink. So each symbol is drawn in proportion to the number of live
    continuations after it, which a backward pass counts.
    """

    def __init__(
        self, automaton: Automaton, length: int, sink: str | None, end_weights: FloatArray | None = None
    ) -> None:
        """Count the continuations.

        With `end_weights` [state], sampling is not uniform but in proportion to the weight of a word's last state.
        """
        self.start, self.length = automaton.start, length
        self.delta, self.live = np.array(automaton.delta, np.int32), live_states(automaton, sink)
        # The tiny term here keeps every live state possible, even with a weight of 0.
        last = (
            self.live.astype(float)
            if end_weights is None
            else self.live * (end_weights / (end_weights.max() or 1) + 1e-300)
        )
        self.continuations = [last]  # [symbols left][state] the number of live continuations, up to a factor
        for _ in range(length):
            # The tiny term keeps sampling possible if no live word is this long, as in a finite language.
            counts = self.continuations[-1][self.delta].sum(1) + 1e-100 * self.live
            self.continuations.append(counts / (counts.max() or 1))

    def work(self, count: int) -> float:
        """Estimate the work of drawing `count` words."""
        return self.length * (WORK_PER_POSITION + WORK_PER_CHOICE * count * self.delta.shape[1])

    def draw(self, count: int, rng: np.random.Generator) -> IntArray:
        """Draw `count` words [word, position]."""
        return self.draw_from(np.full(count, self.start), rng)

    def draw_from(self, states: NDArray, rng: np.random.Generator) -> IntArray:
        """Draw one word [word, position] from each of the `states` [word], instead of from the start state."""
        words = np.zeros((len(states), self.length), np.int32)
        return self._complete(words, np.zeros(len(states), int), states.copy(), rng)

    def live_shares(self) -> FloatArray:
        """Return the fraction [length + 1, state] of each length's live words that end in each state."""
        return self._forward(lambda position: self.live[self.delta])

    def drawn_shares(self) -> FloatArray:
        """Return the probability [length + 1, state] that a drawn word is in each state at each position."""

        def probabilities(position: int) -> FloatArray:
            odds = self.continuations[self.length - position - 1][self.delta]
            return odds / odds.sum(1, keepdims=True).clip(np.finfo(float).tiny)

        return self._forward(probabilities)

    def _forward(self, factors: Callable[[int], NDArray]) -> FloatArray:
        """Run a forward pass from the start state, and return the normalised weights [length + 1, state].

        `factors(position)` gives the weight [state, symbol] of each transition at that position.
        """
        shares = np.zeros((self.length + 1, len(self.delta)))
        shares[0, self.start] = 1
        for position in range(self.length):
            moved = np.bincount(
                self.delta.ravel(), (shares[position, :, None] * factors(position)).ravel(), len(self.delta)
            )
            shares[position + 1] = moved / (moved.sum() or 1)
        return shares

    def through_moves(self, count: int, rng: np.random.Generator) -> IntArray:
        """Draw words [word, position] that are spread evenly over the transitions out of live states.

        Each word is assigned one transition, at a random position where it can be taken. The prefix is sampled
        backwards from there, and the suffix forwards. No words are returned if the length is 0 or the start is not
        live.
        """
        states, symbols = self.delta.shape
        if not self.length or not self.live[self.start]:
            return np.zeros((0, self.length), np.int32)
        prefix_counts = np.zeros((self.length, states))  # [position, state] live paths to it, up to a factor
        prefix_counts[0, self.start] = 1
        for position in range(1, self.length):
            counts = (
                np.bincount(self.delta.ravel(), np.repeat(prefix_counts[position - 1], symbols), states) * self.live
            )
            # The floor keeps a rarely reached state from being lost to rounding in the cumulative sums below.
            prefix_counts[position] = np.where(counts > 0, np.maximum(counts / (counts.max() or 1), 1e-9), 0)
        # A move is numbered state * symbols + symbol. `choose` draws a column of each row in proportion to its entries.
        moves = np.resize(rng.permutation(np.repeat(prefix_counts.any(0), symbols).nonzero()[0]), count)
        move_position = choose(np.sign(prefix_counts[:, moves // symbols].T), rng)
        words, state = np.zeros((count, self.length), np.int32), moves // symbols
        words[np.arange(count), move_position] = moves % symbols
        order = np.argsort(self.delta.ravel(), kind="stable")  # the transitions, sorted by target
        bounds = np.searchsorted(self.delta.ravel()[order], np.arange(states + 1))
        for position in reversed(range(self.length - 1)):
            rows = (move_position > position).nonzero()[0]
            cumulative = np.concatenate([[0], prefix_counts[position, order // symbols].cumsum()])
            low, high = cumulative[bounds[state[rows]]], cumulative[bounds[state[rows] + 1]]
            # Draw a transition into the current state, away from the ends of its range, where rounding could miss it.
            chosen = np.searchsorted(cumulative, low + (high - low) * rng.uniform(0.001, 0.999, len(rows))) - 1
            state[rows], words[rows, position] = np.divmod(order[chosen], symbols)
        return self._complete(words, move_position + 1, self.delta.ravel()[moves], rng)

    def _complete(self, words: IntArray, prefix_lengths: NDArray, state: NDArray, rng: np.random.Generator) -> IntArray:
        """Fill in each word after its first `prefix_lengths` [word] symbols, which lead to `state` [word]."""
        for position in range(self.length):
            rows = (prefix_lengths <= position).nonzero()[0]
            moves = self.delta.take(state.take(rows), axis=0)  # [row, symbol]
            symbol = choose(self.continuations[self.length - position - 1].take(moves), rng)
            words[rows, position] = symbol
            state[rows] = moves[np.arange(len(rows)), symbol]
        return words


def transition_tour(automaton: Automaton, length: int, max_words: int, seed: int) -> IntArray:
    """Return a greedy transition tour: a few words [word, position] that together take every transition.

    However, every word has `length` symbols, so transitions that only longer words reach are left out. The tour also
    stops at `max_words` words.
    """
    rng, symbols = random.Random(seed), range(len(automaton.alphabet))
    untaken = [set(symbols) for _ in automaton.delta]
    words: list[list[int]] = []
    for goal, access in reversed(automaton.access_words().items()):  # each state, with a shortest word to it
        while untaken[goal] and len(access) < length and len(words) < max_words:
            word, state = symbol_numbers(automaton.alphabet, access), automaton.start
            drawn = rng.choices(symbols, k=length)
            for position in range(length):
                if position >= len(access):
                    word.append(min(untaken[state]) if untaken[state] else drawn[position])
                untaken[state].discard(word[position])
                state = automaton.delta[state][word[position]]
            words.append(word)
    return np.array(words, np.int32).reshape(len(words), length)
