"""The causal meaning of a RASP program on every word in range: each position sees only its prefix.

The program is evaluated symbolically, head by head, into a levelled transducer whose letters are the values
still needed. No weights are involved, so the result can judge them. On the way we learn exactly which values
each variable can hold, and find a word for anything that has no meaning.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.product import multiply
from cachestate.automata.layered.query_states import Fold, Head, Overflow, ahead, follow
from cachestate.automata.layered.rows import number_rows
from cachestate.automata.moore import label_of, spell
from cachestate.compiler.program import MAX_TABLE, Kind, Program, Table, Variable
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.errors import Error, LimitError, first_line, warn

MEMORY = 1.5e9
ROUNDING = 1e-9  # numbers closer than this are one label


@dataclass(frozen=True)
class Meaning:
    behaviour: Behaviour
    tables: dict[Variable, Table]
    labels: list[str]  # of each value of the output


def causal_meaning(program: Program, length: int) -> Meaning:
    evaluation = _Evaluation(program, length)
    for variable in program.variables:
        if variable.is_head:
            evaluation.attend(variable, evaluation.settle())
    levels = evaluation.settle()
    if evaluation.looking_ahead:
        warn(
            f"{', '.join(evaluation.looking_ahead)} can select later positions, so the causal meaning differs "
            "from RASP's own: here every position sees only its prefix"
        )
    labels = _label_names(evaluation.tables[program.output].values)
    alphabet = tuple(map(str, program.alphabet))
    by_value = Behaviour(alphabet, tuple(labels), levels.rewritten(evaluation.columns[program.output]), None)
    return Meaning(by_value.renamed(str), evaluation.tables, labels)


def _label_names(values: list[Any]) -> list[str]:
    if all(isinstance(value, bool | np.bool_) for value in values):
        return [label_of(bool(value)) for value in values]
    names = [str(value) for value in values]
    floats = sorted((value, place) for place, value in enumerate(values) if isinstance(value, float))
    group: list[int] = []
    for (value, place), (following, _) in zip(floats, [*floats[1:], (math.inf, 0)]):
        group.append(place)
        if not following - value < ROUNDING:
            shortest = min((names[member] for member in group), key=len)
            for member in group:
                names[member] = shortest
            group = []
    return names


class _Evaluation:
    """`columns` holds a value for each variable and row; `realise` makes the transducer that writes a letter
    for each row.
    """

    def __init__(self, program: Program, length: int) -> None:
        self.program, self.length, symbols = program, length, len(program.alphabet)
        tokens, indices = program.variables[:2]
        self.tables = {tokens: Table(list(program.alphabet)), indices: Table(list(range(length)))}
        rows = ints(np.arange(length * symbols))
        self.columns: dict[Variable, IntArray] = {tokens: rows % symbols, indices: rows // symbols}
        self.realise: Callable[[IntArray], LayeredDag] = LayeredDag.chain(length, symbols).rewritten
        self.looking_ahead: list[str] = []

    def settle(self) -> LayeredDag:
        """Apply every lookup that is ready, forget what nothing more reads, and minimise."""
        for variable in self.program.variables:
            ready = variable not in self.tables and all(source in self.tables for source in variable.inputs)
            if ready and variable.kind is Kind.LOOKUP:
                self.look_up(variable)
        needed = {source for v in self.program.variables if v not in self.tables for source in v.inputs}
        live = {v: column for v, column in self.columns.items() if v in needed or v is self.program.output}
        letter, first = number_rows(np.column_stack(list(live.values())))
        self.columns = {variable: column[first] for variable, column in live.items()}
        levels = self.realise(letter)
        if levels.length < self.length:
            raise self.too_large(levels.length)
        return levels.minimal()

    def look_up(self, variable: Variable) -> None:
        inputs = np.column_stack([self.columns[source] for source in variable.inputs])
        number, first = number_rows(inputs)
        if len(first) > MAX_TABLE:
            raise LimitError(
                f"{variable.name} has {len(first):,} cases (limit {MAX_TABLE:,}); try a smaller `max_length=`"
            )
        cases = [tuple(row) for row in inputs[first].tolist()]
        values = [self.tables[source].values for source in variable.inputs]
        results = self.record(variable, number, lambda n: variable.apply(*(v[i] for v, i in zip(values, cases[n]))))
        self.tables[variable].entries = dict(zip(cases, results))

    def record(self, variable: Variable, case: IntArray, value_of: Callable[[int], Any]) -> list[int]:
        """Give `variable` a value in each row, by the row's case. Cases come in the order of their first words."""
        places: dict[Any, int] = {}
        results = []
        for number in range(int(case.max(initial=-1)) + 1):
            try:
                results.append(places.setdefault(value_of(number), len(places)))
            except Exception as error:  # the user's own function
                symbols = self.realise(ints(case == number)).first_word(np.array([False, True])) or []
                word = spell([str(self.program.alphabet[symbol]) for symbol in symbols])
                reason = (
                    str(error) if isinstance(error, Error) else f"raises {type(error).__name__} ({first_line(error)})"
                )
                raise Error(f"on the word {word}, {variable.name} {reason}") from error
        self.tables[variable], self.columns[variable] = Table(list(places)), ints(results)[case]
        return results

    def attend(self, variable: Variable, levels: LayeredDag) -> None:
        keys, queries, *values = variable.inputs
        key, query = self.columns[keys], self.columns[queries]
        selects = variable.selects(self.tables[keys].values, self.tables[queries].values)
        wanted = np.packbits(selects, axis=1, bitorder="little")[query[levels.letter]]
        if (wanted & ahead(levels, key)[levels.target]).any():
            self.looking_ahead.append(variable.name)

        fold, entries, decode = _summary_rule(variable, self.tables[values[0]].values if values else [None])
        alike = number_rows(selects)
        score, start = np.where(selects[alike.first], 0.0, -np.inf), np.zeros((len(alike.first), entries.shape[1]))
        value = self.columns[values[0]] if values else np.zeros_like(key)
        head = Head(alike.number[query], key, value, score, entries, start, fold, entries.shape[1], 0.25)
        threads = follow(levels, head, MEMORY, MAX_TABLE)
        if isinstance(threads, Overflow):
            raise self.too_large(threads.reached)
        self.realise = lambda written: multiply(levels, threads, written, MEMORY)
        self.columns = {source: column[threads.reads[:, 0]] for source, column in self.columns.items()}
        case, first = number_rows(threads.reads[:, 1:])
        summaries = threads.summaries[threads.reads[first, 1]].astype(np.int64).tolist()
        results = self.record(variable, case, lambda number: decode(*summaries[number]))
        self.tables[variable].selects = selects
        if variable.kind is not Kind.WIDTH:
            self.tables[variable].default = next((r for r, row in zip(results, summaries) if not row[0]), None)

    def too_large(self, reached: int) -> LimitError:
        return LimitError(
            f"this program tells too many prefixes apart to be checked at length {self.length}; "
            f"try `max_length={max(reached, 1)}`"
        )


def _summary_rule(head: Variable, values: list[Any]) -> tuple[Fold, FloatArray, Callable[..., Any]]:
    """How selected values fold into whole numbers, and what those mean. Column 0 is 0 until something is selected."""
    if head.kind is Kind.WIDTH:
        return Fold.SUM, np.ones((1, 1)), int
    if head.kind is Kind.PICK:

        def picked(highest: int, lowest: int) -> Any:
            if highest and highest - 1 != len(values) - lowest:
                both = f"{values[len(values) - lowest]!r} and {values[highest - 1]!r}"
                raise Error(f"selects positions with different values ({both}); a categorical Aggregate cannot average")
            return values[highest - 1] if highest else head.default

        places = np.arange(len(values), dtype=float)
        return Fold.MAX, np.column_stack([places + 1, len(values) - places]), picked

    if not all(isinstance(value, Real | np.bool_) and math.isfinite(value) for value in values):
        raise Error(f"{head.name} is a numerical Aggregate, but not all of its values are numbers")
    exact = [Fraction(float(value)).limit_denominator(10**6) for value in values]
    scale = math.lcm(*(number.denominator for number in exact))
    inexact = not all(math.isclose(number, float(value), rel_tol=1e-13) for number, value in zip(exact, values))
    if inexact or scale * max(map(abs, exact), default=0) > 2**40:
        raise LimitError(f"{head.name} averages numbers that are too large or too finely spaced to add exactly")

    def mean(count: int, total: int) -> float:
        if not count and head.default != 0:
            raise Error("selects nothing; a numerical Aggregate needs default=0 for that")
        return total / (count * scale) if count else 0.0

    return Fold.SUM, np.array([[1.0, float(number * scale)] for number in exact]), mean
