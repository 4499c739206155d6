"""The immutable Moore machine: its table, and what can be worked out from the table alone.

Comparisons, formats and converters build on this class, and `machine.Automaton` builds on those.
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

ACCEPT, REJECT, DEAD = "accept", "reject", "dead"
SINK_NAME = "sink"  # of the state that is added for missing moves
MAX_STATES = 100_000  # stops a step function, or a subset construction, that never closes
MAX_MOVES = 10_000_000  # the table is dense: states times symbols
ROUNDED = 0.0101  # probabilities that were written with two decimals, as 0.33 three times, miss 1 by less


def label_of(value: object) -> str:
    """The label that a Python value stands for."""
    return (ACCEPT if value else REJECT) if isinstance(value, bool) else str(value)


def spell(word: Sequence[str]) -> str:
    """A word as messages print it."""
    if not word:
        return "the empty word"
    if all(len(symbol) == 1 and symbol.isprintable() and symbol != " " for symbol in word):
        return "".join(word)
    return " ".join(symbol if symbol.isprintable() and symbol.split() == [symbol] else repr(symbol) for symbol in word)


def symbol_numbers(alphabet: Sequence[str], word: Iterable[object]) -> list[int]:
    numbers = {symbol: number for number, symbol in enumerate(alphabet)}
    try:
        return [numbers[str(symbol)] for symbol in word]
    except KeyError as error:
        raise Error(f"the symbol {error} is not in the alphabet {list(alphabet[:20])}") from error


def check_alphabet(alphabet: Sequence[str]) -> None:
    if not alphabet or "" in alphabet:
        raise Error("the alphabet needs at least one symbol, and no symbol may be empty")
    if len(set(alphabet)) < len(alphabet):
        twice = next(symbol for symbol in alphabet if alphabet.count(symbol) > 1)
        raise Error(f'the alphabet holds "{twice}" twice')
    _check_unicode(alphabet)


def check_size(states: int, symbols: int) -> None:
    if states > MAX_STATES or states * symbols > MAX_MOVES:
        limit = f"{MAX_STATES:,} states and {MAX_MOVES:,} moves"
        raise LimitError(f"{states:,} states on {symbols:,} symbols is past the limit of {limit}")


def _check_unicode(texts: Iterable[str]) -> None:
    if re.search("[\ud800-\udfff]", "".join(texts)):
        raise Error("a symbol, label or name is not valid Unicode")


def explore(
    symbols: Sequence[Any], start: State, step: Callable[[State, Any], State], max_states: int = MAX_STATES
) -> tuple[list[State], list[list[int]]]:
    """All states that `step` reaches, breadth first, and the table of moves between their numbers."""
    limit = min(max_states, MAX_MOVES // max(len(symbols), 1))
    found = [start]
    numbers = {start: 0}
    delta = []
    for state in found:
        row = []
        for symbol in symbols:
            target = step(state, symbol)
            if target not in numbers:
                if len(found) >= limit:
                    raise LimitError(f"the automaton has more than {limit:,} states, which is the limit")
                numbers[target] = len(found)
                found.append(target)
            row.append(numbers[target])
        delta.append(row)
    return found, delta


@dataclass(frozen=True)
class Moore:
    """The fields are described at `Automaton`."""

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
        for what, given in (("labels", self.labels), ("names", self.names)):
            if given is not None and len(given) != self.states:
                raise Error(f"there are {len(given)} {what} for {self.states} states")
        if self.emissions and self.is_partial:
            raise Error("a machine with emissions needs a label on every state that a move enters")
        for label, row in (self.emissions or {}).items():
            numbers = all(isinstance(p, int | float) for p in row)
            if numbers and min(row, default=0) < 0:
                raise Error(f'the emissions of "{label}" hold a negative probability, {min(row):g}')
            if len(row) != len(self.alphabet) or not numbers or not abs(sum(row) - 1) <= ROUNDED:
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
        """The machine on all states that `step(state, symbol)` reaches, numbered breadth first."""
        symbols = list(alphabet)
        found, delta = explore(symbols, start, step, max_states)
        return cls(symbols, delta, [None if (value := label(state)) is None else label_of(value) for state in found])

    @property
    def states(self) -> int:
        """The number of states."""
        return len(self.delta)

    @property
    def is_dfa(self) -> bool:
        return set(self.labels) <= {ACCEPT, REJECT}

    @property
    def is_partial(self) -> bool:
        """Whether some move enters a state without a label, so that a non-empty word may have none."""
        return None in self.labels and any(self.labels[target] is None for row in self.delta for target in row)

    def state_of(self, word: Iterable[object]) -> int:
        state = self.start
        for symbol in symbol_numbers(self.alphabet, word):
            state = self.delta[state][symbol]
        return state

    def label(self, word: Iterable[object]) -> str | None:
        return self.labels[self.state_of(word)]

    def access_words(self) -> dict[int, Word]:
        """The first word, by length and then by the alphabet's order, that reaches each reachable state."""
        words: dict[int, Word] = {self.start: ()}
        found = [self.start]
        for state in found:
            for symbol, target in zip(self.alphabet, self.delta[state]):
                if target not in words:
                    words[target] = (*words[state], symbol)
                    found.append(target)
        return words

    def canonical(self) -> Self:
        """The reachable states, numbered breadth first."""
        found = reachable(self)
        numbers = {state: number for number, state in enumerate(found)}
        return type(self)(
            self.alphabet,
            [[numbers[target] for target in self.delta[state]] for state in found],
            [self.labels[state] for state in found],
            names=self.names and [self.names[state] for state in found],
            emissions=self.emissions,
        )

    def minimal(self) -> Self:
        """The canonical machine with the fewest states that labels every word alike."""
        first = equivalent_states(self.delta, self.labels)
        delta = [[first[target] for target in row] for row in self.delta]
        return type(self)(self.alphabet, delta, self.labels, first[self.start], emissions=self.emissions).canonical()


def require_labels(machine: Moore, holder: str) -> None:
    """Refuse a partial machine, for a format or a library that has no way to leave a state without a label."""
    if machine.is_partial:
        raise Error(f"{holder} cannot hold a state without a label; .json and .dot can")


def reachable(machine: Moore) -> dict[int, int]:
    """The states that some word reaches, breadth first, each with the length of the shortest such word."""
    depth = {machine.start: 0}
    found = [machine.start]
    for state in found:
        for target in machine.delta[state]:
            if target not in depth:
                depth[target] = depth[state] + 1
                found.append(target)
    return depth
