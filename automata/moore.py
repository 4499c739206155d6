"""The immutable Moore machine: a complete transition table with a label on each state.

A *label* is a state's output, and a *move* is a transition. This module holds what needs only the table: validation,
running a word, reachability and minimisation. The public subclass `machine.Automaton` adds comparisons and files.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from cachestate.automata.partition import equivalent_states
from cachestate.util.errors import Error, LimitError

Word = tuple[str, ...]
State = TypeVar("State", bound=Hashable)

ACCEPT, REJECT = "accept", "reject"  # a DFA's two labels
DEAD = "dead"  # in a machine that is not a DFA, the label of the sink to which forbidden words lead
SINK_NAME = "sink"  # the name of the state that is added as the target of missing transitions
MAX_STATES = 100_000  # stops the exploration of a step function or a subset construction that would not end
MAX_MOVES = 10_000_000  # limits states times symbols, since the table is dense
SUM_TOLERANCE = 0.0101  # how far probabilities may sum from 1; allows for two decimals, as in 0.33 three times


def label_of(value: object) -> str:
    """Convert a Python value to a label: `accept` or `reject` for a bool, and its string otherwise."""
    return (ACCEPT if value else REJECT) if isinstance(value, bool) else str(value)


def format_word(word: Sequence[str]) -> str:
    """Format a word for a message. Symbols are separated by spaces unless each is one visible character."""
    if not word:
        return "the empty word"
    if all(len(symbol) == 1 and symbol.isprintable() and symbol != " " for symbol in word):
        return "".join(word)
    return " ".join(symbol if symbol.isprintable() and symbol.split() == [symbol] else repr(symbol) for symbol in word)


def symbol_numbers(alphabet: Sequence[str], word: Iterable[object]) -> list[int]:
    """Return the index in `alphabet` of each symbol of a word. Symbols are compared as strings."""
    numbers = {symbol: number for number, symbol in enumerate(alphabet)}
    try:
        return [numbers[str(symbol)] for symbol in word]
    except KeyError as error:
        raise Error(f"the symbol {error} is not in the alphabet {list(alphabet[:20])}") from error


def check_alphabet(alphabet: Sequence[str]) -> None:
    """Raise unless the alphabet has at least one symbol, and its symbols are distinct, non-empty and valid Unicode."""
    if not alphabet or "" in alphabet:
        raise Error("the alphabet needs at least one symbol, and no symbol may be empty")
    if len(set(alphabet)) < len(alphabet):
        duplicate = next(symbol for symbol in alphabet if alphabet.count(symbol) > 1)
        raise Error(f'the alphabet holds "{duplicate}" twice')
    _check_unicode(alphabet)


def check_size(states: int, symbols: int) -> None:
    """Raise `LimitError` if a transition table of this size would be too large."""
    if states > MAX_STATES or states * symbols > MAX_MOVES:
        limit = f"{MAX_STATES:,} states and {MAX_MOVES:,} moves"
        raise LimitError(f"{states:,} states on {symbols:,} symbols is past the limit of {limit}")


def _check_unicode(texts: Iterable[str]) -> None:
    """Raise on a surrogate code point, which cannot be written as UTF-8."""
    if re.search("[\ud800-\udfff]", "".join(texts)):
        raise Error("a symbol, label or name is not valid Unicode")


def explore(
    symbols: Sequence[Any], start: State, step: Callable[[State, Any], State], max_states: int = MAX_STATES
) -> tuple[list[State], list[list[int]]]:
    """Enumerate the states that `step` reaches from `start`, by breadth-first search.

    Returns:
        The states in order of discovery, and the transition table [state][symbol] over their indices.

    Raises:
        LimitError: If there are more than `max_states` states, or more than `MAX_MOVES` transitions.
    """
    limit = min(max_states, MAX_MOVES // max(len(symbols), 1))
    states = [start]
    numbers = {start: 0}
    delta = []
    for state in states:
        row = []
        for symbol in symbols:
            target = step(state, symbol)
            if target not in numbers:
                if len(states) >= limit:
                    raise LimitError(f"the automaton has more than {limit:,} states, which is the limit")
                numbers[target] = len(states)
                states.append(target)
            row.append(numbers[target])
        delta.append(row)
    return states, delta


@dataclass(frozen=True)
class Moore:
    """A complete deterministic Moore machine, validated when it is made.

    `delta[state][i]` is the state after `alphabet[i]`, and `labels` holds each state's output, or None. Of the optional
    fields, `names` names the states, `emissions` maps a label to the probability that each symbol comes next, and
    `missing` is the absorbing state that was added for the transitions that a file left undefined.
    """

    alphabet: Sequence[str]
    delta: Sequence[Sequence[int]]
    labels: Sequence[str | None]
    start: int = 0
    names: Sequence[str] | None = field(default=None, compare=False, kw_only=True)
    emissions: Mapping[str, Sequence[float]] | None = field(default=None, compare=False, kw_only=True)
    missing: int | None = field(default=None, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        freeze = object.__setattr__
        freeze(self, "alphabet", tuple(map(str, self.alphabet)))
        freeze(self, "delta", tuple(map(tuple, self.delta)))
        freeze(self, "labels", tuple(None if label is None else label_of(label) for label in self.labels))
        if self.names is not None:
            freeze(self, "names", tuple(map(str, self.names)))
        if self.emissions is not None:
            freeze(self, "emissions", {label: tuple(row) for label, row in self.emissions.items()})
        self._check_table()
        self._check_labels()

    def _check_table(self) -> None:
        check_alphabet(self.alphabet)
        if type(self.start) is not int or not 0 <= self.start < self.states:
            raise Error(f"the start state {self.start!r} is not one of the {self.states} states")
        states = self.states
        for state, row in enumerate(self.delta):
            if len(row) != len(self.alphabet):
                raise Error(f"state {state} has {len(row)} moves for {len(self.alphabet)} symbols")
            for symbol, target in zip(self.alphabet, row):
                if type(target) is not int or not 0 <= target < states:
                    raise Error(f'state {state} moves on "{symbol}" to {target!r}, which is no state')

    def _check_labels(self) -> None:
        _check_unicode([*filter(None, self.labels), *(self.names or ())])
        for what, values in (("labels", self.labels), ("names", self.names)):
            if values is not None and len(values) != self.states:
                raise Error(f"there are {len(values)} {what} for {self.states} states")
        if self.emissions and self.is_partial:
            raise Error("a machine with emissions needs a label on every state that a move enters")
        for label, row in (self.emissions or {}).items():
            is_numeric = all(isinstance(p, int | float) for p in row)
            if is_numeric and min(row, default=0) < 0:
                raise Error(f'the emissions of "{label}" hold a negative probability, {min(row):g}')
            if len(row) != len(self.alphabet) or not is_numeric or not abs(sum(row) - 1) <= SUM_TOLERANCE:
                raise Error(f'the emissions of "{label}" must be {len(self.alphabet)} probabilities that sum to 1')

    @classmethod
    def from_function(
        cls,
        *,
        alphabet: Iterable[Any],
        start: State,
        step: Callable[[State, Any], State],
        label: Callable[[State], object],
        max_states: int = MAX_STATES,
    ) -> Self:
        """Build the machine on all states that a step function reaches, numbered breadth first.

        Args:
            alphabet: The symbols. `step` receives them as they are given, and the machine stores their strings.
            start: The start state. States may be any hashable values.
            step: Maps a state and a symbol to the next state.
            label: Maps a state to its label. True and False become `accept` and `reject`, None means no label, and any
                other value becomes its string.
            max_states: The most states to explore.

        Returns:
            The machine, which is not minimised.

        Raises:
            LimitError: If more than `max_states` states are reachable.
        """
        symbols = list(alphabet)
        states, delta = explore(symbols, start, step, max_states)
        return cls(symbols, delta, [None if (value := label(state)) is None else label_of(value) for state in states])

    @property
    def states(self) -> int:
        """The number of states."""
        return len(self.delta)

    @property
    def is_dfa(self) -> bool:
        """Whether every label is `accept` or `reject`."""
        return set(self.labels) <= {ACCEPT, REJECT}

    @property
    def is_partial(self) -> bool:
        """Whether some transition enters a state without a label, so that a non-empty word may have none."""
        return None in self.labels and any(self.labels[target] is None for row in self.delta for target in row)

    def state_of(self, word: Iterable[object]) -> int:
        """Run a word from the start state.

        Args:
            word: A sequence of symbols, which are compared as strings. A string is read one character at a time.

        Returns:
            The index of the state in which the word ends.

        Raises:
            Error: If a symbol is not in the alphabet.
        """
        state = self.start
        for symbol in symbol_numbers(self.alphabet, word):
            state = self.delta[state][symbol]
        return state

    def label(self, word: Iterable[object]) -> str | None:
        """Return the label of a word.

        Args:
            word: A sequence of symbols, as for `state_of`.

        Returns:
            The label of the state in which the word ends, or None if that state has none.
        """
        return self.labels[self.state_of(word)]

    def access_words(self) -> dict[int, Word]:
        """Return for each reachable state the first word that reaches it, by length and then by alphabet order."""
        words: dict[int, Word] = {self.start: ()}
        queue = [self.start]
        for state in queue:
            for symbol, target in zip(self.alphabet, self.delta[state]):
                if target not in words:
                    words[target] = (*words[state], symbol)
                    queue.append(target)
        return words

    def canonical(self) -> Self:
        """Return the same machine with only its reachable states, numbered breadth first."""
        order = reachable(self)
        numbers = {state: number for number, state in enumerate(order)}
        return type(self)(
            self.alphabet,
            [[numbers[target] for target in self.delta[state]] for state in order],
            [self.labels[state] for state in order],
            names=self.names and [self.names[state] for state in order],
            emissions=self.emissions,
        )

    def minimal(self) -> Self:
        """Return the machine with the fewest states that gives every word the same label, numbered breadth first."""
        representative = equivalent_states(self.delta, self.labels)
        delta = [[representative[target] for target in row] for row in self.delta]
        return type(self)(
            self.alphabet, delta, self.labels, representative[self.start], emissions=self.emissions
        ).canonical()


def require_labels(machine: Moore, destination: str) -> None:
    """Raise if a transition enters an unlabelled state, which the format or library `destination` cannot hold."""
    if machine.is_partial:
        raise Error(f"{destination} cannot hold a state without a label; .json and .dot can")


def reachable(machine: Moore) -> dict[int, int]:
    """Return the reachable states in breadth-first order, each with the length of the shortest word that reaches it."""
    depth = {machine.start: 0}
    queue = [machine.start]
    for state in queue:
        for target in machine.delta[state]:
            if target not in depth:
                depth[target] = depth[state] + 1
                queue.append(target)
    return depth
