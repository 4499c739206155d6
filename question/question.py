"""A model read as a function from words to labels: which tokens are symbols, what surrounds a word, what a label is."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.compare import opened
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import ACCEPT, DEAD, REJECT, Word
from cachestate.automata.paths import live_states
from cachestate.base.arrays import BoolArray
from cachestate.question.readout import Distribution, Readout, Support
from cachestate.transformer.base_model import Limit


@dataclass(frozen=True, kw_only=True)
class Question:
    alphabet: tuple[str, ...]
    symbols: tuple[int, ...]  # [symbol] its token
    prompt: tuple[int, ...]  # tokens before every word
    suffix: tuple[int, ...]  # tokens after every word
    outputs: tuple[str, ...]  # the outputs that labels are made from
    output_ids: tuple[int, ...]  # [output] its column of the unembedding
    length: int  # the range: words of up to this many symbols
    has_empty: bool  # whether the empty word has a label
    readout: Readout
    accept: str | None = None  # the output that turns a set of outputs into yes or no
    read_at: str = "last"  # "last", "first" or "mean": among all tokens, the prompt's and the suffix's too
    pad_token: int | None = None  # "last" passes over this token
    limited_by: Limit = "model"  # who set `length`

    @property
    def reads_last(self) -> bool:
        return self.read_at == "last" and self.pad_token is None

    def tokens_in(self, length: int) -> int:
        """In the row of a word of that length."""
        return len(self.prompt) + length + len(self.suffix)

    def spelt(self, symbols: Iterable[int]) -> Word:
        return tuple(self.alphabet[symbol] for symbol in symbols)

    def parting(self, one: Automaton, other: Automaton) -> Word | None:
        """A shortest word that is asked about, and that the two label differently."""
        word = one.counterexample(other if self.has_empty else opened(other))
        return None if word is None or len(word) > self.length else word

    def agreed_length(self, one: Automaton, other: Automaton) -> int:
        word = self.parting(one, other)
        return self.length if word is None else len(word) - 1

    @property
    def sink(self) -> str | None:
        """The label of a word in which a symbol comes that the label before it forbids; None if nothing forbids."""
        return DEAD if isinstance(self.readout, Distribution | Support) and self.readout.prunes else None

    @property
    def emissions(self) -> dict[str, list[float]]:
        """For each label that stands for probabilities of the next symbol."""
        if not isinstance(self.readout, Distribution) or self.readout.emissions is None:
            return {}
        return dict(zip(self.readout.known_labels, self.readout.emissions.tolist()))

    def allows(self, labels: Sequence[str]) -> BoolArray:
        """[label, symbol] whether the symbol may come next."""
        if self.sink is None:
            return np.ones((len(labels), len(self.alphabet)), bool)
        if emissions := self.emissions:
            rows = [[chance > 0 for chance in emissions.get(label, [0] * len(self.alphabet))] for label in labels]
        else:
            rows = [[symbol in members for symbol in self.alphabet] for members in map(Support.members, labels)]
        return np.array(rows, bool).reshape(len(labels), len(self.alphabet))

    def support_of(self, dfa: Automaton) -> Automaton:
        """The sets of outputs behind a DFA: symbols that can still lead to acceptance, and `accept` where it has."""
        live, labels = live_states(dfa, REJECT), []
        for state, row in enumerate(dfa.delta):
            members = {self.accept} if dfa.labels[state] == ACCEPT else set()
            members |= {symbol for symbol, target in zip(self.alphabet, row) if live[target]}
            labels.append(Support.spelt([name for name in self.outputs if name in members]) if live[state] else DEAD)
        return replace(dfa, labels=labels)

    def restricted_to(self, automaton: Automaton) -> "Question":
        """The same question, in which an output that the automaton never names is not scored."""
        if self.accept is not None or not isinstance(self.readout, Support) or not self.readout.prunes:
            return self
        named = set(self.alphabet).union(*(Support.members(label) for label in set(automaton.labels) if label))
        unscored = frozenset(self.outputs) - named
        return replace(self, readout=replace(self.readout, unscored=unscored)) if unscored else self

    def shown(self, label: str) -> str:
        """A label of the readout as the user's automaton carries it. Only `accept` makes a difference."""
        if self.accept is None:
            return label
        return ACCEPT if self.accept in Support.members(label) else REJECT

    @property
    def shown_sink(self) -> str | None:
        return self.sink and self.shown(self.sink)

    def shown_automaton(self, automaton: Automaton) -> Automaton:
        if self.accept is None:
            return automaton
        labels = [None if label is None else self.shown(label) for label in automaton.labels]
        return replace(automaton, labels=labels).minimal()
