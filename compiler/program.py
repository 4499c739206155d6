"""The compiler's intermediate form: a RASP expression lowered to a flat list of variables.

RASP is the language of sequence operations (`SOp`) that the Tracr library compiles into transformer weights. A
*selector* is its attention pattern: a predicate on a key and a query, which says which positions a query selects.

A variable has one value at each position. Apart from the tokens and indices, each is computed either by one attention
head, or by an MLP as a *lookup*: a table with an entry for each combination of its inputs' values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tracr.rasp import rasp

from cachestate.util.errors import Error, LimitError, first_line

MAX_TABLE = 250_000  # entries in one lookup; each becomes a neuron
MAX_SELECTOR = 4_000_000  # pairs of a key value and a query value in one selector


class Kind(Enum):
    """How a variable is computed. The last three kinds are attention heads."""

    TOKENS = auto()
    INDICES = auto()
    LOOKUP = auto()  # a function of one or two variables at the same position
    WIDTH = auto()  # the number of selected positions (SelectorWidth)
    PICK = auto()  # the single value that all selected positions hold (a categorical Aggregate)
    MEAN = auto()  # the mean of the numbers at the selected positions (a numerical Aggregate)


@dataclass(frozen=True, eq=False)
class Variable:
    """One operation of a program. Variables are compared by identity."""

    name: str
    kind: Kind
    inputs: tuple[Variable, ...] = ()  # for a head: keys, queries and, except for WIDTH, values
    function: Callable[..., Any] = bool  # a lookup's function, or a head's predicate on a key and a query; else unused
    default: Any = None  # the result of an Aggregate that selects nothing
    factors: tuple[float, float] | None = None  # (a, b) if the lookup is a x + b y (a LinearSequenceMap)
    passes_none: bool = True  # whether a None argument gives None, as it does in RASP's maps

    @property
    def is_head(self) -> bool:
        """Whether an attention head computes this variable."""
        return self.kind in (Kind.WIDTH, Kind.PICK, Kind.MEAN)

    def apply(self, *arguments: Any) -> Any:
        """Return a lookup's value for these input values."""
        if self.passes_none and any(argument is None for argument in arguments):
            return None
        return self.function(*arguments)

    def selects(self, keys: Sequence[Any], queries: Sequence[Any]) -> NDArray[np.bool_]:
        """Return a head's predicate as a matrix [query, key] over the given values."""
        if len(keys) * len(queries) > MAX_SELECTOR:
            raise LimitError(
                f"{self.name} compares {len(keys):,} keys with {len(queries):,} queries, which is too many"
            )
        try:
            rows = [[bool(self.function(key, query)) for key in keys] for query in queries]
        except Exception as error:  # the predicate is the user's code
            raise Error(f"the selector of {self.name} fails on values that can occur: {first_line(error)}") from error
        return np.array(rows, bool).reshape(len(queries), len(keys))


@dataclass
class Table:
    """The values that a variable can take, and how they are computed. Other code refers to a value by its index."""

    values: list[Any]
    entries: dict[tuple[int, ...], int] = field(default_factory=dict)  # for a lookup: input indices to result index
    selects: NDArray[np.bool_] | None = None  # for a head: its predicate [query, key]
    default: int | None = None  # for an Aggregate that can select nothing: the index of its default


@dataclass(frozen=True)
class Program:
    """A RASP program as a list of variables in topological order."""

    variables: tuple[Variable, ...]  # starts with the tokens and the indices, and includes the output
    output: Variable
    alphabet: tuple[Any, ...]  # the symbols as the program sees them, which need not be strings


def lower(expression: rasp.SOp, alphabet: Sequence[Any]) -> Program:
    """Convert a RASP expression to a `Program`. Raises `Error` for an operation that Tracr cannot express."""
    if not isinstance(expression, rasp.SOp):
        raise Error(f"a program must be a RASP sequence expression, not {type(expression).__name__}")
    lowering = _Lowering()
    stack = [expression]
    while stack:  # not recursive, because a program with a step for each position exceeds Python's recursion limit
        pending = [child for child in stack[-1].children if id(child) not in lowering.done]
        if pending:
            # An Aggregate's values are lowered before its selector. Variables are later evaluated in this order, on
            # all words at once, and two prefixes are treated as one if they agree on all variables still in use. A
            # selector often depends on counts, which would keep many prefixes apart while the values are computed.
            stack.append(pending[-1 if isinstance(stack[-1], rasp.Aggregate) else 0])
        else:
            top = stack.pop()
            lowering.done[id(top)] = lowering.selector(top) if isinstance(top, rasp.Selector) else lowering.sop(top)
    return Program(tuple(lowering.variables), lowering.done[id(expression)], tuple(alphabet))


Selection = tuple[Variable, Variable, Callable[[Any, Any], Any]]  # keys, queries, predicate


class _Lowering:
    """The variables created so far, and the result for each expression that has been lowered, by its `id`."""

    def __init__(self) -> None:
        self.tokens, self.indices = Variable("tokens", Kind.TOKENS), Variable("indices", Kind.INDICES)
        self.variables = [self.tokens, self.indices]
        self.done: dict[int, Any] = {}

    def add(self, *arguments: Any, **options: Any) -> Variable:
        self.variables.append(Variable(*arguments, **options))
        return self.variables[-1]

    def sop(self, expr: rasp.SOp) -> Variable:
        """Lower a sequence operation whose children are already lowered."""
        name, inputs = expr.label, [self.done[id(child)] for child in expr.children]
        if isinstance(expr, rasp.TokensType | rasp.IndicesType):
            return self.tokens if isinstance(expr, rasp.TokensType) else self.indices
        if isinstance(expr, rasp.LengthType):
            return self.add(name, Kind.WIDTH, (self.tokens, self.tokens), lambda key, query: True)
        if isinstance(expr, rasp.Full):
            return self.add(name, Kind.LOOKUP, (self.tokens,), lambda token: expr.fill)
        if isinstance(expr, rasp.SequenceMap) and inputs[0] is inputs[1]:
            return self.add(name, Kind.LOOKUP, (inputs[0],), lambda value: expr.f(value, value))
        if isinstance(expr, rasp.Map | rasp.SequenceMap):
            factors = (expr.fst_fac, expr.snd_fac) if isinstance(expr, rasp.LinearSequenceMap) else None
            return self.add(name, Kind.LOOKUP, tuple(inputs), expr.f, factors=factors)
        if isinstance(expr, rasp.SelectorWidth | rasp.Aggregate):
            keys, queries, predicate = inputs[0]
            if isinstance(expr, rasp.SelectorWidth):
                return self.add(name, Kind.WIDTH, (keys, queries), predicate)
            kind = Kind.MEAN if rasp.is_numerical(expr) or rasp.is_numerical(expr.sop) else Kind.PICK
            return self.add(name, kind, (keys, queries, inputs[1]), predicate, expr.default)
        raise Error(f"{name} is a {type(expr).__name__}, which Tracr cannot express")

    def selector(self, expr: rasp.Selector) -> Selection:
        """Lower a selector whose children are already lowered."""
        inputs = [self.done[id(child)] for child in expr.children]
        if isinstance(expr, rasp.Select):
            return inputs[0], inputs[1], expr.predicate
        if isinstance(expr, rasp.SelectorNot):
            keys, queries, inner = inputs[0]
            return keys, queries, lambda key, query: not inner(key, query)
        if not isinstance(expr, rasp.SelectorAnd | rasp.SelectorOr):
            raise Error(f"{expr.label} is a {type(expr).__name__}, which Tracr cannot express")
        # A head has one key and one query, so the conjunction or disjunction of two selectors pairs up their keys,
        # and likewise their queries.
        keys, split_key = self.pair(expr.label, inputs[0][0], inputs[1][0])
        queries, split_query = self.pair(expr.label, inputs[0][1], inputs[1][1])
        join = all if isinstance(expr, rasp.SelectorAnd) else any

        def predicate(key: Any, query: Any) -> bool:
            return join(test(k, q) for (_, _, test), k, q in zip(inputs, split_key(key), split_query(query)))

        return keys, queries, predicate

    def pair(self, name: str, one: Variable, other: Variable) -> tuple[Variable, Callable[[Any], tuple]]:
        """Return one variable that holds the values of both, and a function that splits its value into the two."""
        if one is other:
            return one, lambda value: (value, value)
        return self.add(name, Kind.LOOKUP, (one, other), lambda *both: both, passes_none=False), tuple
