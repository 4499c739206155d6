"""The label of every word in range, and its exact comparison with an automaton."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.compare import reordered
from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.rows import number_rows
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import DEAD, Word
from cachestate.automata.paths import (
    NO_LABEL,
    UNKNOWN_LABEL,
    Labelled,
    label_groups,
    label_numbers,
    live_states,
    scored_states,
)
from cachestate.util.arrays import BoolArray, IntArray, ints


@dataclass(frozen=True)
class Comparison:
    counterexample: Word | None  # a shortest one
    shares: list[float | None]  # [length] of the automaton's live words that agree; None where it has none
    differing: frozenset[int]  # the lengths at which any word differs; one word in 2 ** 60 leaves a share of 1.0
    by_label: dict[int, dict[str, float]]  # the shares within each label, if asked for, from the first difference on

    @property
    def exact_length(self) -> int:
        """-1 if even the empty word differs."""
        return (len(self.shares) if self.counterexample is None else len(self.counterexample)) - 1


@dataclass(frozen=True)
class Behaviour:
    alphabet: tuple[str, ...]
    names: tuple[str, ...]  # [label], in output order
    levels: LayeredDag  # minimal; its letters are labels
    empty: int | None  # the label of the empty word, if it has one

    @property
    def length(self) -> int:
        return self.levels.length

    def spelt(self, symbols: Sequence[int]) -> Word:
        return tuple(self.alphabet[symbol] for symbol in symbols)

    def truncated(self, length: int) -> Behaviour:
        return self if length >= self.length else replace(self, levels=self.levels.truncated(length).minimal())

    def renamed(self, rename: Callable[[str], str]) -> Behaviour:
        names: dict[str, int] = {}
        number = ints([names.setdefault(rename(name), len(names)) for name in self.names])
        empty = None if self.empty is None else int(number[self.empty])
        return Behaviour(self.alphabet, tuple(names), self.levels.rewritten(number).minimal(), empty)

    def trimmed(self) -> Behaviour:
        """With only the labels that occur; and the first, which an empty word without a label may need."""
        used = np.bincount(np.append(self.levels.letter, self.empty or 0), minlength=len(self.names)) > 0
        number = ints(used.cumsum() - 1)
        names = tuple(self.names[label] for label in used.nonzero()[0])
        empty = None if self.empty is None else int(number[self.empty])
        return Behaviour(self.alphabet, names, self.levels.rewritten(number), empty)

    def labels_alike(self, other: Behaviour) -> bool:
        """Whether two behaviours of one length give every word the same label."""
        place = {name: number for number, name in enumerate(other.names)}
        as_theirs = ints([place.get(name, UNKNOWN_LABEL) for name in self.names])
        if self.empty is not None and as_theirs[self.empty] != other.empty:
            return False
        pairs = np.zeros((1, 2), np.int32)  # a node of each
        for _ in range(self.length):
            ours, theirs = pairs.T
            if (as_theirs[self.levels.letter[ours]] != other.levels.letter[theirs]).any():
                return False
            pairs = np.column_stack([self.levels.target[ours].ravel(), other.levels.target[theirs].ravel()])
            pairs = pairs[number_rows(pairs).first]
        return True

    def pruned(self, allows: BoolArray) -> Behaviour:
        """Moves that the label before them does not allow ([label, symbol]) lead to a sink labelled `dead`."""
        dead, symbols = len(self.names), len(self.alphabet)
        allows = np.vstack([allows, np.zeros(symbols, bool), np.ones(symbols, bool)])  # then dead, then no label
        node, label = np.zeros(1, np.int32), np.array([-1 if self.empty is None else self.empty])
        first, targets, letters = [0, 1], [], []
        for _ in range(self.length):
            letter = np.where(allows[label], self.levels.letter[node], dead)
            target = self.levels.target[node]
            target = np.where(letter == dead, target.min(), target)
            number, kept = number_rows(np.column_stack([target.ravel(), letter.ravel()]))
            targets.append(first[-1] + number.reshape(target.shape))
            letters.append(letter)
            first.append(first[-1] + len(kept))
            node, label = target.ravel()[kept], letter.ravel()[kept]
        return Behaviour(self.alphabet, (*self.names, DEAD), stacked(first, targets, letters, symbols), self.empty)

    def label_prefixes(self, words: IntArray) -> Labelled:
        labels = np.full((len(words), words.shape[1] + 1), NO_LABEL if self.empty is None else self.empty, np.int32)
        node = np.zeros(len(words), np.int32)
        for position, symbols in enumerate(words.T, 1):
            labels[:, position] = self.levels.letter[node, symbols]
            node = self.levels.target[node, symbols]
        return Labelled(words, labels, self.names)

    def compare(self, automaton: Automaton, sink: str | None = None, by_label: bool = False) -> Comparison:
        """Walk the product, level by level. The shares are of the words that end in `scored_states`."""
        automaton = reordered(automaton, self.alphabet)
        delta, expected = ints(automaton.delta), label_numbers(automaton.labels, self.names)
        live, scored, symbols = live_states(automaton, sink), scored_states(automaton, sink), len(self.alphabet)
        agrees = self.empty is None or automaton.labels[automaton.start] in (None, self.names[self.empty])
        shares: list[float | None] = [float(agrees)]
        word: Word | None = None if agrees else ()
        differing = set() if agrees else {0}
        apart = {} if agrees or not by_label else {0: {str(automaton.labels[automaton.start]): 0.0}}
        node, state, weight = np.zeros(1, np.int32), ints([automaton.start]), np.ones(1)
        entries: list[IntArray] = []  # [level][pair] the first move into that pair
        for length in range(1, self.length + 1):
            state, weight = delta[state].ravel(), np.repeat(weight, symbols)
            wrong = (self.levels.letter[node].ravel() != expected[state]) & (expected[state] != NO_LABEL)
            if wrong.any():
                differing.add(length)
            if word is None and differing:
                move, backwards = int(wrong.argmax()), []
                for entry in reversed([ints([0]), *entries]):
                    backwards.append(move % symbols)
                    move = int(entry[move // symbols])
                word = self.spelt(backwards[::-1])
            weight = weight * live[state]
            total, counted = weight.sum(), weight * scored[state]
            shares.append(float(counted[~wrong].sum() / counted.sum()) if counted.any() else None)
            if by_label and differing:
                apart[length] = _shares_by_label(automaton, state, counted, wrong)
            node = self.levels.target[node].ravel()
            number, kept = number_rows(np.column_stack([node, state]))
            entries.append(kept)
            node, state, weight = node[kept], state[kept], np.bincount(number, weight) / (total or 1)
        return Comparison(word, shares, frozenset(differing), apart)


def _shares_by_label(automaton: Automaton, state: IntArray, weight: np.ndarray, wrong: BoolArray) -> dict[str, float]:
    """For pairs [pair] of the product, each with its state and its weight in words."""
    labels, label_of = label_groups(automaton.labels)
    label = label_of[state]
    totals, agreeing = np.bincount(label, weight), np.bincount(label, weight * ~wrong)
    return {labels[own]: float(agreeing[own] / totals[own]) for own in np.flatnonzero(totals)}


def stacked(first: Sequence[int], targets: Sequence[IntArray], letters: Sequence[IntArray], symbols: int) -> LayeredDag:
    """The minimal transducer from tables given level by level; the last level may still have several nodes."""
    end, none = first[len(targets)], np.zeros((0, symbols), np.int32)
    target = ints(np.minimum(np.concatenate([none, *targets]), end))
    return LayeredDag(
        ints([*first[: len(targets) + 1], end + 1]), target, ints(np.concatenate([none, *letters]))
    ).minimal()
