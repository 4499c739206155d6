"""The language of formulas for what an attention head reads, such as `Mod(count(a), 2)` or `symbol(t - 1)`.

What a head *reads* is its attention output, before the output projection.

A *term* is an expression that has an integer value at each position of a word. That value follows from the values of
its *parts* (its subterms) at that position, and from its own and their values one position earlier. So a set of terms
with all their parts is a deterministic machine, whose state is their values. A *mark* is a term whose value is 0 or 1,
and the positions where it is 1 are *marked*.

`web/terms.js` evaluates the same terms in the browser, and depends on the names of these classes and their fields.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import sympy

from cachestate.automata.layered.dag import LayeredDag
from cachestate.util.arrays import IntArray

# The value of a term that has none yet, such as the previous symbol at position 1.
NOTHING = -1
NOW = sympy.Symbol("t")  # the current position, which is 1 at the first symbol
Values = Mapping["Term", IntArray]  # each term's value at one position, for each word of a batch


class Term(ABC):
    """An expression with an integer value at each position of a word."""

    start: ClassVar[int] = 0  # the value on the empty word
    is_number: ClassVar[bool] = True  # False if the values are categories, on which arithmetic has no meaning

    @property
    def parts(self) -> list[Term]:
        """The direct subterms."""
        return [part for part in vars(self).values() if isinstance(part, Term)]

    @abstractmethod
    def step(self, before: Values, now: Values) -> np.ndarray:
        """Return the values [word] at a position, from the values one position `before` and the parts' values `now`."""

    @abstractmethod
    def formula(self) -> sympy.Basic:
        """Return the term as a sympy expression."""

    @abstractmethod
    def text(self) -> str:
        """Return the term in English."""

    def phrase(self) -> str:
        """Return the text for use inside another text, in parentheses unless it is clear where it ends."""
        is_short = all(
            isinstance(part, Symbol | Earlier | Node | Position | Named) or _is_symbol_set(part) for part in self.parts
        )
        return self.text() if is_short and not isinstance(self, Since | Last) else f"({self.text()})"

    @property
    def names(self) -> Sequence[str] | None:
        """The name of each value, or None if the values are shown as numbers."""
        return None

    def format_value(self, value: int) -> str:
        """Format one of the term's values."""
        if value == NOTHING == self.start:
            return "none"
        return str(value) if self.names is None else self.names[value]

    def quoted_value(self, value: int) -> str:
        """Format a value for a sentence. A symbol is put in quotes, so that it is not taken for a number."""
        text = self.format_value(value)
        return f'"{text}"' if self.names is not None and value != NOTHING else text

    def with_names(self, names: Mapping[Term, str]) -> Term:
        """Return the same term, but with a text that calls each subterm that is in `names` by that short name."""
        parts = {field: part for field, part in vars(self).items() if isinstance(part, Term)}
        named = {f: Named(part, names[part]) if part in names else part.with_names(names) for f, part in parts.items()}
        return self if named == parts else replace(self, **named)  # type: ignore[type-var]

    @property
    def size(self) -> int:
        """The number of nodes in the expression tree."""
        return 1 + sum(part.size for part in self.parts)


@dataclass(frozen=True)
class Symbol(Term):
    """The current symbol, as an index into `alphabet`."""

    alphabet: tuple[str, ...]
    start, is_number = NOTHING, False

    def step(self, before: Values, now: Values) -> np.ndarray:
        return now[self]  # the caller supplies the input symbol

    def formula(self) -> sympy.Basic:
        return sympy.Function("symbol")(NOW)

    def text(self) -> str:
        return "the symbol"

    @property
    def names(self) -> Sequence[str]:
        return self.alphabet


@dataclass(frozen=True)
class Position(Term):
    """The current position, which is the number of symbols read."""

    def step(self, before: Values, now: Values) -> np.ndarray:
        return before[self] + 1

    def formula(self) -> sympy.Basic:
        return NOW

    def text(self) -> str:
        return "the position"


@dataclass(frozen=True)
class Earlier(Term):
    """The value of the term `of`, one position back."""

    of: Term
    is_number = False

    @property
    def start(self) -> int:  # type: ignore[override]
        return self.of.start

    def step(self, before: Values, now: Values) -> np.ndarray:
        return before[self.of]

    def _unwound(self) -> tuple[Term, int]:
        """Return the term inside a chain of `Earlier`, and the length of the chain."""
        term, steps = self.of._unwound() if isinstance(self.of, Earlier) else (self.of, 0)
        return term, steps + 1

    def formula(self) -> sympy.Basic:
        term, steps = self._unwound()
        if isinstance(term, Symbol):
            return sympy.Function("symbol")(NOW - steps)
        return sympy.Function("at")(term.formula(), NOW - steps)

    def text(self) -> str:
        term, steps = self._unwound()
        what = term.text() if isinstance(term, Symbol | Named) else f"({term.text()})"
        return f"{what} from {steps} position{'s' * (steps > 1)} back"

    @property
    def names(self) -> Sequence[str] | None:
        return self.of.names


@dataclass(frozen=True)
class Is(Term):
    """A mark for the positions at which the term `of` has one of `values`."""

    of: Term
    values: tuple[int, ...]

    def step(self, before: Values, now: Values) -> np.ndarray:
        return np.logical_or.reduce([now[self.of] == value for value in self.values])

    def formula(self) -> sympy.Basic:
        names = [sympy.Symbol(self.of.format_value(value)) if not self.of.is_number else value for value in self.values]
        if isinstance(self.of, Symbol):
            return sympy.Or(*names)
        return sympy.Or(*(sympy.Eq(self.of.formula(), name, evaluate=False) for name in names))

    def text(self) -> str:
        listed = " or ".join(map(self.of.quoted_value, self.values))
        return listed if isinstance(self.of, Symbol) else f"positions where {self.of.phrase()} is {listed}"


@dataclass(frozen=True)
class Both(Term):
    """The conjunction of two marks."""

    one: Is
    other: Is

    def step(self, before: Values, now: Values) -> np.ndarray:
        return now[self.one] & now[self.other]

    def formula(self) -> sympy.Basic:
        return sympy.And(self.one.formula(), self.other.formula())

    def text(self) -> str:
        # For example, `"a"` and `positions where x is 1` give `"a" where x is 1`.
        return self.one.text() + self.other.text().removeprefix("positions")


@dataclass(frozen=True)
class Count(Term):
    """The number of marked positions so far."""

    mark: Term

    def step(self, before: Values, now: Values) -> np.ndarray:
        return before[self] + now[self.mark]

    def formula(self) -> sympy.Basic:
        return sympy.Function("count")(*_arguments(self.mark))

    def text(self) -> str:
        return f"the count of {self.mark.text()}"


@dataclass(frozen=True)
class Since(Term):
    """The number of marked positions since the last `reset` strictly before this position, or since the start.

    If `mark` is None every position counts, which gives the distance back to the reset.
    """

    mark: Term | None
    reset: Term

    def step(self, before: Values, now: Values) -> np.ndarray:
        return np.where(before[self.reset], 0, before[self]) + (1 if self.mark is None else now[self.mark])

    def formula(self) -> sympy.Basic:
        if self.mark is None:
            return sympy.Function("distance")(*_arguments(self.reset))
        return sympy.Function("count_since")(self.mark.formula(), self.reset.formula())

    def text(self) -> str:
        what = "the distance back to" if self.mark is None else f"the count of {self.mark.text()} since"
        return f"{what} {_the_last(self.reset)} before this position (or the start, if there is none)"


@dataclass(frozen=True)
class Last(Term):
    """The value of the term `of` at the last marked position, which may be the current one."""

    of: Term
    mark: Term
    is_number = False

    @property
    def start(self) -> int:  # type: ignore[override]
        return self.of.start

    def step(self, before: Values, now: Values) -> np.ndarray:
        return np.where(now[self.mark], now[self.of], before[self])

    def formula(self) -> sympy.Basic:
        last = sympy.Function("last")(*_arguments(self.mark))
        return last if isinstance(self.of, Symbol) else sympy.Function("at")(self.of.formula(), last)

    def text(self) -> str:
        if isinstance(self.of, Symbol) and _is_symbol_set(self.mark):
            return f"whichever of {self.mark.text()} came last"
        otherwise = "" if self.start == NOTHING else f" ({self.of.format_value(self.start)}, if there is none)"
        return f"{self.of.phrase()} at {_the_last(self.mark)}{otherwise}"

    @property
    def names(self) -> Sequence[str] | None:
        return self.of.names


@dataclass(frozen=True)
class At(Term):
    """The symbol at the fixed position `place`, or `NOTHING` until that has been read."""

    of: Symbol
    clock: Position  # a subterm, so that `step` is given the current position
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
    """The sum or the difference of two terms."""

    one: Term
    other: Term
    sign: int  # 1 to add `other`, -1 to subtract it

    def step(self, before: Values, now: Values) -> np.ndarray:
        return now[self.one] + self.sign * now[self.other]

    def formula(self) -> sympy.Basic:
        return self.one.formula() + self.sign * self.other.formula()

    def text(self) -> str:
        one = self.one.text() if isinstance(self.one, Sum) else self.one.phrase()
        return f"{one} {'plus' if self.sign > 0 else 'minus'} {self.other.phrase()}"


@dataclass(frozen=True)
class Modulo(Term):
    """The term `of` modulo a constant."""

    of: Term
    modulus: int

    def step(self, before: Values, now: Values) -> np.ndarray:
        return now[self.of] % self.modulus

    def formula(self) -> sympy.Basic:
        return sympy.Mod(self.of.formula(), self.modulus, evaluate=False)

    def text(self) -> str:
        is_short = self.of.phrase() == self.of.text()
        joint = ", all" if isinstance(self.of, Sum) else "" if is_short else ","
        return f"{self.of.text()}{joint} modulo {self.modulus}"


@dataclass(frozen=True, eq=False)
class Node(Term):
    """The node that the word so far reaches in a `LayeredDag`, a transducer with a layer of nodes for each position.

    It serves as the state of a `Tabled` term.
    """

    symbol: Symbol
    levels: LayeredDag  # the DAG, whose `target` [node, symbol] is the next node
    is_number = False

    def step(self, before: Values, now: Values) -> np.ndarray:
        return self.levels.target[before[self], now[self.symbol]]

    def formula(self) -> sympy.Basic:
        return sympy.Symbol("node")

    def text(self) -> str:
        return "the node"


@dataclass(frozen=True, eq=False)
class Tabled(Term):
    """What one head reads, looked up in a transducer instead of being given by a formula.

    The distinct vectors that the head can read are numbered, and each transition of the `LayeredDag` outputs one of
    those numbers, as `letter` [node, symbol]. This term is the output of the latest transition.
    """

    node: Node
    head: tuple[int, int]  # the index of the transformer block, and of the head within it
    labels: tuple[str, ...] | None = None  # the names of the values, if they have any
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


@dataclass(frozen=True)
class Number(Term):
    """A `Tabled` term whose values stand for numbers, as those numbers, so that they can be added."""

    of: Tabled
    numbers: tuple[int, ...]  # [value] its number; the last one is for `NOTHING`
    is_total: bool  # whether the term has a value after every symbol

    def step(self, before: Values, now: Values) -> np.ndarray:
        return np.array(self.numbers)[now[self.of]]

    def formula(self) -> sympy.Basic:
        return self.of.formula()

    def text(self) -> str:
        return self.of.text() + " (0, if it has none)" * (not self.is_total)

    def phrase(self) -> str:
        return self.text()


@dataclass(frozen=True)
class Named(Term):
    """The term `of`, under a short name such as "A" that is defined elsewhere."""

    of: Term
    name: str

    @property
    def start(self) -> int:  # type: ignore[override]
        return self.of.start

    def step(self, before: Values, now: Values) -> np.ndarray:
        return now[self.of]

    def formula(self) -> sympy.Basic:
        return self.of.formula()

    def text(self) -> str:
        return self.name

    def phrase(self) -> str:
        return self.name

    @property
    def names(self) -> Sequence[str] | None:
        return self.of.names


def back(term: Term, steps: int) -> Term:
    """Return the term for the value of `term` that many positions back."""
    return Earlier(back(term, steps - 1)) if steps else term


def _is_symbol_set(mark: Term) -> bool:
    """Return whether a mark only tests the current symbol."""
    return isinstance(mark, Is) and isinstance(mark.of, Symbol)


def _arguments(mark: Term) -> Sequence[sympy.Basic]:
    """Return a mark as the arguments of a sympy function. A set of symbols is written as a list: `count(a, b)`."""
    formula = mark.formula()
    return sorted(formula.free_symbols, key=str) if _is_symbol_set(mark) else [formula]


def _the_last(mark: Term) -> str:
    """Return "the last ..." for a mark. A condition is put in parentheses, to keep it apart from what follows."""
    text = mark.text().replace("positions", "position", 1)
    return f"the last {text}" if _is_symbol_set(mark) else f"the last ({text})"
