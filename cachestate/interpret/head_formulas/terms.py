"""The language of summaries.

A *term* has a whole number at each position of a word. That follows from the values of its parts there, and from its
own and theirs one position earlier, so any set of terms is also a machine. A *mark* is a term that is 0 or 1.
`web/terms.js` takes the same steps.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import sympy

from cachestate.automata.layered.dag import LayeredDag
from cachestate.util.arrays import IntArray

NOTHING = -1  # the symbol before the word began, and the last occurrence of what has not occurred
NOW = sympy.Symbol("t")
Values = Mapping["Term", IntArray]  # [word] at one position


class Term(ABC):
    start: ClassVar[int] = 0  # its value on the empty word
    is_number: ClassVar[bool] = True  # False for one whose values only name things

    @property
    def parts(self) -> list[Term]:
        return [part for part in vars(self).values() if isinstance(part, Term)]

    @abstractmethod
    def step(self, before: Values, now: Values) -> np.ndarray: ...

    @abstractmethod
    def formula(self) -> sympy.Basic: ...

    @abstractmethod
    def text(self) -> str: ...

    def phrase(self) -> str:
        """Its text in brackets, unless it is plain where that ends."""
        is_short = all(isinstance(part, Symbol | Earlier | Node | Position) or _is_plain(part) for part in self.parts)
        return self.text() if is_short and not isinstance(self, Since | Last) else f"({self.text()})"

    @property
    def names(self) -> Sequence[str] | None:
        """Of its values, unless they are plain numbers."""
        return None

    def shown(self, value: int) -> str:
        if value == NOTHING == self.start:
            return "none"
        return str(value) if self.names is None else self.names[value]

    @property
    def size(self) -> int:
        return 1 + sum(part.size for part in self.parts)


@dataclass(frozen=True)
class Symbol(Term):
    alphabet: tuple[str, ...]
    start, is_number = NOTHING, False

    def step(self, before: Values, now: Values) -> np.ndarray:
        return now[self]  # which the caller has put there

    def formula(self) -> sympy.Basic:
        return sympy.Function("symbol")(NOW)

    def text(self) -> str:
        return "the symbol"

    @property
    def names(self) -> Sequence[str]:
        return self.alphabet


@dataclass(frozen=True)
class Position(Term):
    def step(self, before: Values, now: Values) -> np.ndarray:
        return before[self] + 1

    def formula(self) -> sympy.Basic:
        return NOW

    def text(self) -> str:
        return "the position"


@dataclass(frozen=True)
class Earlier(Term):
    """Another term, one position back."""

    of: Term
    is_number = False

    @property
    def start(self) -> int:  # type: ignore[override]
        return self.of.start

    def step(self, before: Values, now: Values) -> np.ndarray:
        return before[self.of]

    def _unwound(self) -> tuple[Term, int]:
        term, steps = self.of._unwound() if isinstance(self.of, Earlier) else (self.of, 0)
        return term, steps + 1

    def formula(self) -> sympy.Basic:
        term, steps = self._unwound()
        if isinstance(term, Symbol):
            return sympy.Function("symbol")(NOW - steps)
        return sympy.Function("at")(term.formula(), NOW - steps)

    def text(self) -> str:
        term, steps = self._unwound()
        what = term.text() if isinstance(term, Symbol) else f"({term.text()})"
        return f"{what} {steps} position{'s' * (steps > 1)} back"

    @property
    def names(self) -> Sequence[str] | None:
        return self.of.names


@dataclass(frozen=True)
class Is(Term):
    of: Term
    values: tuple[int, ...]

    def step(self, before: Values, now: Values) -> np.ndarray:
        return np.logical_or.reduce([now[self.of] == value for value in self.values])

    def formula(self) -> sympy.Basic:
        names = [sympy.Symbol(self.of.shown(value)) if not self.of.is_number else value for value in self.values]
        if isinstance(self.of, Symbol):
            return sympy.Or(*names)
        return sympy.Or(*(sympy.Eq(self.of.formula(), name, evaluate=False) for name in names))

    def text(self) -> str:
        listed = " or ".join(map(self.of.shown, self.values))
        return listed if isinstance(self.of, Symbol) else f"positions where {self.of.phrase()} is {listed}"


@dataclass(frozen=True)
class Both(Term):
    one: Is
    other: Is

    def step(self, before: Values, now: Values) -> np.ndarray:
        return now[self.one] & now[self.other]

    def formula(self) -> sympy.Basic:
        return sympy.And(self.one.formula(), self.other.formula())

    def text(self) -> str:
        return self.one.text() + self.other.text().removeprefix("positions")


@dataclass(frozen=True)
class Count(Term):
    mark: Term

    def step(self, before: Values, now: Values) -> np.ndarray:
        return before[self] + now[self.mark]

    def formula(self) -> sympy.Basic:
        return sympy.Function("count")(*_listed(self.mark))

    def text(self) -> str:
        return f"the count of {self.mark.text()}"


@dataclass(frozen=True)
class Since(Term):
    """A count since the last reset before this position. With no mark, every position counts."""

    mark: Term | None
    reset: Term

    def step(self, before: Values, now: Values) -> np.ndarray:
        return np.where(before[self.reset], 0, before[self]) + (1 if self.mark is None else now[self.mark])

    def formula(self) -> sympy.Basic:
        if self.mark is None:
            return sympy.Function("distance")(*_listed(self.reset))
        return sympy.Function("count_since")(self.mark.formula(), self.reset.formula())

    def text(self) -> str:
        what = "the distance back to" if self.mark is None else f"the count of {self.mark.text()} since"
        return f"{what} {_the_last(self.reset)} before this position (or the start, if there is none)"


@dataclass(frozen=True)
class Last(Term):
    """Another term, at the last marked position."""

    of: Term
    mark: Term
    is_number = False

    @property
    def start(self) -> int:  # type: ignore[override]
        return self.of.start

    def step(self, before: Values, now: Values) -> np.ndarray:
        return np.where(now[self.mark], now[self.of], before[self])

    def formula(self) -> sympy.Basic:
        last = sympy.Function("last")(*_listed(self.mark))
        return last if isinstance(self.of, Symbol) else sympy.Function("at")(self.of.formula(), last)

    def text(self) -> str:
        if isinstance(self.of, Symbol) and _is_plain(self.mark):
            return f"whichever of {self.mark.text()} came last"
        otherwise = "" if self.start == NOTHING else f" ({self.of.shown(self.start)}, if there is none)"
        return f"{self.of.phrase()} at {_the_last(self.mark)}{otherwise}"

    @property
    def names(self) -> Sequence[str] | None:
        return self.of.names


@dataclass(frozen=True)
class At(Term):
    """The symbol at one position, once that has been read."""

    of: Symbol
    clock: Position
    place: int
    start, is_number = NOTHING, False

    def step(self, before: Values, now: Values) -> np.ndarray:
        return np.where(now[self.clock] == self.place, now[self.of], before[self])

    def formula(self) -> sympy.Basic:
        return sympy.Function("symbol")(self.place)

    def text(self) -> str:
        return f"the symbol at position {self.place}"

    @property
    def names(self) -> Sequence[str]:
        return self.of.names


@dataclass(frozen=True)
class Sum(Term):
    one: Term
    other: Term
    sign: int  # of the other

    def step(self, before: Values, now: Values) -> np.ndarray:
        return now[self.one] + self.sign * now[self.other]

    def formula(self) -> sympy.Basic:
        return self.one.formula() + self.sign * self.other.formula()

    def text(self) -> str:
        one = self.one.text() if isinstance(self.one, Sum) else self.one.phrase()
        return f"{one} {'plus' if self.sign > 0 else 'less'} {self.other.phrase()}"


@dataclass(frozen=True)
class Modulo(Term):
    of: Term
    modulus: int

    def step(self, before: Values, now: Values) -> np.ndarray:
        return now[self.of] % self.modulus

    def formula(self) -> sympy.Basic:
        return sympy.Mod(self.of.formula(), self.modulus, evaluate=False)

    def text(self) -> str:
        is_short = self.of.phrase() == self.of.text()
        return f"{self.of.text()}{',' * (not is_short)} modulo {self.modulus}"


@dataclass(frozen=True, eq=False)
class Node(Term):
    """Where a levelled machine is."""

    symbol: Symbol
    levels: LayeredDag
    is_number = False

    def step(self, before: Values, now: Values) -> np.ndarray:
        return self.levels.target[before[self], now[self.symbol]]

    def formula(self) -> sympy.Basic:
        return sympy.Symbol("node")

    def text(self) -> str:
        return "the node"


@dataclass(frozen=True, eq=False)
class Tabled(Term):
    """What a levelled machine writes. The cascade gives a head's summary so."""

    node: Node
    head: tuple[int, int]
    labels: tuple[str, ...] | None = None
    start, is_number = NOTHING, False

    def step(self, before: Values, now: Values) -> np.ndarray:
        return self.node.levels.letter[before[self.node], now[self.node.symbol]]

    def formula(self) -> sympy.Basic:
        return sympy.Function("head")(*self.head)

    def text(self) -> str:
        return f"head {self.head[0]}.{self.head[1]}'s value"

    @property
    def names(self) -> Sequence[str] | None:
        return self.labels


def back(term: Term, steps: int) -> Term:
    return Earlier(back(term, steps - 1)) if steps else term


def _is_plain(mark: Term) -> bool:
    return isinstance(mark, Is) and isinstance(mark.of, Symbol)


def _listed(mark: Term) -> Sequence[sympy.Basic]:
    """A set of symbols is written as a list."""
    formula = mark.formula()
    return sorted(formula.free_symbols, key=str) if _is_plain(mark) else [formula]


def _the_last(mark: Term) -> str:
    """A condition is bracketed, so that what follows is not read as part of it."""
    text = mark.text().replace("positions", "position", 1)
    return f"the last {text}" if _is_plain(mark) else f"the last ({text})"
