"""A model's *label* (its discrete output) for every word up to a length, and the exact comparison with an automaton.

The labels are stored in a minimal layered DAG, an acyclic transducer with one layer of nodes for each position. A
transition goes to the node `dag.target[node, symbol]`, and writes the *letter* `dag.letter[node, symbol]`: here, the
index of the label of the word read so far. `dag.rewritten(new)` replaces each letter i by `new[i]`. Comparisons walk a
product construction layer by layer, so they never list the words.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.compare import reordered
from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.rows import number_rows  # each row's class of equal rows; each class's first row
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import DEAD, Word
from cachestate.automata.paths import (
    NO_LABEL,
    UNKNOWN_LABEL,
    LabelledWords,
    label_groups,
    label_numbers,
    live_states,
    scored_states,
)
from cachestate.util.arrays import BoolArray, IntArray, ints


@dataclass(frozen=True)
class Comparison:
    """The result of comparing a behaviour with an automaton on every word.

    A *share* is a rate of agreement. It counts only *live* words: those that have not entered the automaton's rejecting
    sink.
    """

    counterexample: Word | None  # a shortest one
    # [length] the fraction of live, labelled words that agree, or None if there are none. An empty word without a
    # label counts as agreeing.
    shares: list[float | None]
    differing: frozenset[int]  # the lengths at which any word differs, even if the share rounds to 1.0
    # If asked for, the shares by length and by the automaton's label, from the first length with a difference on.
    by_label: dict[int, dict[str, float]]

    @property
    def exact_length(self) -> int:
        """The length up to which every word agrees, or -1 if even the empty word differs."""
        return (len(self.shares) if self.counterexample is None else len(self.counterexample)) - 1


@dataclass(frozen=True)
class Behaviour:
    """The label of every word up to a length, as a layered DAG."""

    alphabet: tuple[str, ...]
    names: tuple[str, ...]  # the name of each label, in the order of the model's logits
    dag: LayeredDag  # minimal; its letters are indices into `names`
    empty: int | None  # the index of the empty word's label, if it has one

    @property
    def length(self) -> int:
        """The length of the longest words."""
        return self.dag.length

    def decode(self, symbols: Sequence[int]) -> Word:
        """Decode symbol indices into a word."""
        return tuple(self.alphabet[symbol] for symbol in symbols)

    def truncated(self, length: int) -> Behaviour:
        """Return the behaviour on words of at most `length` symbols."""
        return self if length >= self.length else replace(self, dag=self.dag.truncated(length).minimal())

    def renamed(self, rename: Callable[[str], str]) -> Behaviour:
        """Return the behaviour with `rename` applied to each label. Labels that get the same name are merged."""
        names: dict[str, int] = {}
        number = ints([names.setdefault(rename(name), len(names)) for name in self.names])
        empty = None if self.empty is None else int(number[self.empty])
        return Behaviour(self.alphabet, tuple(names), self.dag.rewritten(number).minimal(), empty)

    def trimmed(self) -> Behaviour:
        """Drop the labels that never occur. If the empty word has no label, label 0 is kept to stand in for one."""
        used = np.bincount(np.append(self.dag.letter, self.empty or 0), minlength=len(self.names)) > 0
        number = ints(used.cumsum() - 1)
        names = tuple(self.names[label] for label in used.nonzero()[0])
        empty = None if self.empty is None else int(number[self.empty])
        return Behaviour(self.alphabet, names, self.dag.rewritten(number), empty)

    def labels_alike(self, other: Behaviour) -> bool:
        """Return whether two behaviours of the same length give every word the same label."""
        their_index = {name: number for number, name in enumerate(other.names)}
        # Each of our labels as an index into `other.names`. `UNKNOWN_LABEL` equals no index.
        as_theirs = ints([their_index.get(name, UNKNOWN_LABEL) for name in self.names])
        if self.empty is not None and as_theirs[self.empty] != other.empty:
            return False
        pairs = np.zeros((1, 2), np.int32)  # [pair, 2] a node of each DAG
        for _ in range(self.length):
            ours, theirs = pairs.T
            if (as_theirs[self.dag.letter[ours]] != other.dag.letter[theirs]).any():
                return False
            pairs = np.column_stack([self.dag.target[ours].ravel(), other.dag.target[theirs].ravel()])
            pairs = pairs[number_rows(pairs).first]
        return True

    def pruned(self, allows: BoolArray) -> Behaviour:
        """Redirect forbidden transitions to a sink, whose label is `DEAD`.

        `allows` [label, symbol] says which symbols may follow a word with that label.
        """
        dead, symbols = len(self.names), len(self.alphabet)
        allows = np.vstack([allows, np.zeros(symbols, bool), np.ones(symbols, bool)])  # rows for `dead` and no label
        node, label = np.zeros(1, np.int32), np.array([-1 if self.empty is None else self.empty])
        # A new node is a pair of an old node and the label that led to it. The lists are for `dag_from_layers`.
        first, targets, letters = [0, 1], [], []
        for _ in range(self.length):
            letter = np.where(allows[label], self.dag.letter[node], dead)
            target = self.dag.target[node]
            target = np.where(letter == dead, target.min(), target)  # any one node will do after a forbidden symbol
            number, kept = number_rows(np.column_stack([target.ravel(), letter.ravel()]))
            targets.append(first[-1] + number.reshape(target.shape))
            letters.append(letter)
            first.append(first[-1] + len(kept))
            node, label = target.ravel()[kept], letter.ravel()[kept]
        return Behaviour(
            self.alphabet, (*self.names, DEAD), dag_from_layers(first, targets, letters, symbols), self.empty
        )

    def label_prefixes(self, words: IntArray) -> LabelledWords:
        """Look up the label of every prefix of the words [word, position]."""
        # `labels` [word, length + 1] holds indices into `names`, or NO_LABEL for an empty word that has none.
        labels = np.full((len(words), words.shape[1] + 1), NO_LABEL if self.empty is None else self.empty, np.int32)
        node = np.zeros(len(words), np.int32)
        for position, symbols in enumerate(words.T, 1):
            labels[:, position] = self.dag.letter[node, symbols]
            node = self.dag.target[node, symbols]
        return LabelledWords(words, labels, self.names)

    def compare(self, automaton: Automaton, sink: str | None = None, by_label: bool = False) -> Comparison:
        """Compare with an automaton on every word, by walking their product one layer at a time.

        Args:
            automaton: The expected labels. Words that it leaves unlabelled never differ.
            sink: The label of its rejecting sink. Rates count only the labelled words that stay out of that sink.
            by_label: Whether to compute the agreement rate within each of its labels too.
        """
        automaton = reordered(automaton, self.alphabet)  # puts its symbols in our order
        # `delta` is the transition table. `expected` [state] has each label's index in `names`, or NO_LABEL for none.
        delta, expected = ints(automaton.delta), label_numbers(automaton.labels, self.names)
        # A state is `live` if it is not an absorbing state labelled `sink` or None, and `scored` if also labelled.
        live, scored, symbols = live_states(automaton, sink), scored_states(automaton, sink), len(self.alphabet)
        agrees = self.empty is None or automaton.labels[automaton.start] in (None, self.names[self.empty])
        shares: list[float | None] = [float(agrees)]
        word: Word | None = None if agrees else ()
        differing = set() if agrees else {0}
        label_shares = {} if agrees or not by_label else {0: {str(automaton.labels[automaton.start]): 0.0}}
        node, state, weight = np.zeros(1, np.int32), ints([automaton.start]), np.ones(1)
        # A node of the product is a pair `node[i]`, `state[i]`, and `weight[i]` is its fraction of the live words.
        entries: list[IntArray] = []  # [layer][pair] the first transition into that pair, to trace a word back
        for length in range(1, self.length + 1):
            state, weight = delta[state].ravel(), np.repeat(weight, symbols)
            wrong = (self.dag.letter[node].ravel() != expected[state]) & (expected[state] != NO_LABEL)
            if wrong.any():
                differing.add(length)
            if word is None and differing:
                move, backwards = int(wrong.argmax()), []
                for entry in reversed([ints([0]), *entries]):
                    backwards.append(move % symbols)
                    move = int(entry[move // symbols])
                word = self.decode(backwards[::-1])
            weight = weight * live[state]
            total, counted = weight.sum(), weight * scored[state]
            shares.append(float(counted[~wrong].sum() / counted.sum()) if counted.any() else None)
            if by_label and differing:
                label_shares[length] = _shares_by_label(automaton, state, counted, wrong)
            node = self.dag.target[node].ravel()
            number, kept = number_rows(np.column_stack([node, state]))
            entries.append(kept)
            node, state, weight = node[kept], state[kept], np.bincount(number, weight) / (total or 1)
        return Comparison(word, shares, frozenset(differing), label_shares)


def _shares_by_label(automaton: Automaton, state: IntArray, weight: np.ndarray, wrong: BoolArray) -> dict[str, float]:
    """Return the agreement rate for each label. Each entry of the arrays is a group of words that end in one state."""
    labels, label_of = label_groups(automaton.labels)  # the distinct labels, and each state's index among them
    label = label_of[state]
    totals, agreeing = np.bincount(label, weight), np.bincount(label, weight * ~wrong)
    return {labels[index]: float(agreeing[index] / totals[index]) for index in np.flatnonzero(totals)}


def dag_from_layers(
    first: Sequence[int], targets: Sequence[IntArray], letters: Sequence[IntArray], symbols: int
) -> LayeredDag:
    """Build a minimal DAG from one table [node, symbol] of targets and one of letters for each layer.

    `first` gives the index of each layer's first node. The last layer may have several nodes, which are merged.
    """
    end, no_rows = first[len(targets)], np.zeros((0, symbols), np.int32)
    target = ints(np.minimum(np.concatenate([no_rows, *targets]), end))
    return LayeredDag(
        ints([*first[: len(targets) + 1], end + 1]), target, ints(np.concatenate([no_rows, *letters]))
    ).minimal()
