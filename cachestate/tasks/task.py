"""The `Task`: everything that turns a model into a function from words to labels.

An *output* is a token or class for which the model gives a logit. The *readout* is the rule that turns logits into a
label. The label is the top output, or the set of outputs that are high enough (`Support`), or the name of the nearest
of some known next-symbol distributions (`Distribution`). The *scope* is the range of word lengths that are examined.

When labels say which symbols may come next (the readout `prunes`), a word that goes on with any other symbol enters the
*sink*: a rejecting state, labelled `DEAD`, that it never leaves. When `Task.accept` is set, each label has two forms.
The readout gives a set of outputs, and the user sees only "accept" or "reject". A set is written as a string by
`format_set`, and read by `parse_set`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.compare import without_empty_word
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import ACCEPT, DEAD, REJECT, Word
from cachestate.automata.paths import coreachable_states
from cachestate.automata.set_labels import format_set, parse_set
from cachestate.models.tokens import WHITESPACE_MARKS
from cachestate.tasks.encoding import Encoding, SymbolEncoding
from cachestate.tasks.readout import Distribution, Readout, Support
from cachestate.tasks.scope import Scope
from cachestate.util.arrays import BoolArray


@dataclass(frozen=True, kw_only=True)
class Task:
    """An alphabet, an encoding of its words in tokens, a readout from logits to labels, and a scope."""

    alphabet: tuple[str, ...]
    encoding: Encoding
    scope: Scope
    readout: Readout
    outputs: tuple[str, ...]  # the names of the outputs that labels are made from
    output_ids: tuple[int, ...]  # [output] its index among all of the model's outputs
    has_empty_word: bool = True  # whether the model gives the empty word a label
    accept: str | None = None  # the output whose presence in a set of outputs means "accept"
    marks_spaces: bool = False  # whether token names write a space as a mark, as in the tokenizer's "Ġcat"

    @property
    def max_length(self) -> int:
        """The length up to which the model is verified one length at a time. `scope.limit` may be greater."""
        return self.scope.max_length

    @property
    def tokens(self) -> SymbolEncoding:
        """The encoding, asserted to have one token for each symbol, as code that analyses the weights requires."""
        assert isinstance(self.encoding, SymbolEncoding)
        return self.encoding

    def as_typed(self, name: str) -> str:
        """Return a token name or a label with marks such as "Ġ" turned back into whitespace, as a user types it."""
        return name.translate(WHITESPACE_MARKS) if self.marks_spaces else name

    def decode(self, symbols: Iterable[int]) -> Word:
        """Return the word with these symbol indices, as a tuple of symbol names."""
        return tuple(self.alphabet[symbol] for symbol in symbols)

    def distinguishing_word(self, one: Automaton, other: Automaton) -> Word | None:
        """Return a shortest word that the two automata label differently, or None if the task's scope has none.

        The empty word counts only if the model gives it a label.
        """
        word = one.counterexample(other if self.has_empty_word else without_empty_word(other))
        return None if word is None or len(word) > self.scope.limit else word

    def agreed_length(self, one: Automaton, other: Automaton) -> int:
        """Return the length, at most `max_length`, up to which the two automata label every word alike."""
        word = self.distinguishing_word(one, other)
        return self.max_length if word is None else min(len(word) - 1, self.max_length)

    @property
    def sink(self) -> str | None:
        """The sink's label, or None if labels forbid no symbols and so there is no sink."""
        return DEAD if isinstance(self.readout, Distribution | Support) and self.readout.prunes else None

    @property
    def emissions(self) -> dict[str, list[float]]:
        """Each label's next-symbol probabilities [symbol]; empty unless labels stand for such distributions."""
        if not isinstance(self.readout, Distribution) or self.readout.emissions is None:
            return {}
        return dict(zip(self.readout.known_labels, self.readout.emissions.tolist()))

    def allows(self, labels: Sequence[str]) -> BoolArray:
        """Return [label, symbol] whether the symbol may follow a word with that label."""
        if self.sink is None:
            return np.ones((len(labels), len(self.alphabet)), bool)
        if emissions := self.emissions:
            rows = [
                [probability > 0 for probability in emissions.get(label, [0] * len(self.alphabet))] for label in labels
            ]
        else:
            rows = [[symbol in members for symbol in self.alphabet] for members in map(parse_set, labels)]
        return np.array(rows, bool).reshape(len(labels), len(self.alphabet))

    def support_of(self, dfa: Automaton) -> Automaton:
        """Relabel a DFA with the sets of outputs that a model of its language should give.

        A state's set has the symbols that can still lead to acceptance, and the output `self.accept` if the state
        accepts. A state from which no word is accepted gets the sink's label.
        """
        live, labels = coreachable_states(dfa, REJECT), []  # [state] whether it can reach a label other than REJECT
        for state, row in enumerate(dfa.delta):
            members = {self.accept} if dfa.labels[state] == ACCEPT else set()
            members |= {symbol for symbol, target in zip(self.alphabet, row) if live[target]}
            labels.append(format_set([name for name in self.outputs if name in members]) if live[state] else DEAD)
        return replace(dfa, labels=labels)

    def restricted_to(self, labels: Iterable[str | None]) -> "Task":
        """Return a task whose readout ignores each output that is in none of `labels`, the expected sets of outputs.

        The readout lists those as `unscored`. The alphabet's symbols are never ignored. The task is returned unchanged
        if `accept` is set, or if its labels are not sets of next symbols.
        """
        if self.accept is not None or not isinstance(self.readout, Support) or not self.readout.prunes:
            return self
        named = set(self.alphabet).union(*(parse_set(label) for label in set(labels) if label))
        unscored = frozenset(self.outputs) - named
        return replace(self, readout=replace(self.readout, unscored=unscored)) if unscored else self

    def user_label(self, label: str) -> str:
        """Return a readout's label as the user sees it: "accept" or "reject" if `accept` is set, and else unchanged."""
        if self.accept is None:
            return label
        return ACCEPT if self.accept in parse_set(label) else REJECT

    @property
    def user_sink(self) -> str | None:
        """The sink's label as the user sees it, or None if there is no sink."""
        return self.sink and self.user_label(self.sink)

    def with_user_labels(self, automaton: Automaton) -> Automaton:
        """Return the automaton with the labels that the user sees, minimised if that changes them."""
        if self.accept is None:
            return automaton
        labels = [None if label is None else self.user_label(label) for label in automaton.labels]
        return replace(automaton, labels=labels).minimal()
