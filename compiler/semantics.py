"""Symbolic evaluation of a RASP program on all words up to a length, with each position seeing only its prefix.

RASP is a language whose programs compile to transformers. Here each of a program's operations is a *variable*, with a
value at every position. A *lookup* is a function of one or two variables at the same position. A *head* (an Aggregate
or a SelectorWidth) combines the positions that its query selects. A SelectorWidth counts them. An Aggregate averages
their values if it is numerical, and copies their one common value if it is categorical.

The words are the paths of a layered DAG with one layer per position. Each edge outputs a *letter*: an integer that
identifies the values, at that position, of the variables that are still needed. `dag.rewritten(new)` replaces each
letter i by `new[i]`. Each head turns the DAG into a new one, which is then minimised.

No weights are involved, so the result is the reference that compiled weights are checked against. The evaluation also
finds exactly which values each variable can take, and an example word for any operation that is undefined.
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
from cachestate.automata.layered.product import cache_class_product
from cachestate.automata.layered.query_states import Fold, Head, Overflow, future_marks, track_queries
from cachestate.automata.layered.rows import number_rows
from cachestate.automata.moore import format_word, label_of
from cachestate.compiler.program import MAX_TABLE, Kind, Program, Table, Variable
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.errors import Error, LimitError, first_line, warn

MEMORY = 1.5e9  # bytes for evaluating one head
ROUNDING = 1e-9  # outputs closer than this get the same label


@dataclass(frozen=True)
class Semantics:
    """What a program computes under causal attention."""

    behaviour: Behaviour  # a layered DAG with the label of every word
    tables: dict[Variable, Table]  # each variable's possible `values`, and how they are computed from its inputs
    labels: list[str]  # the label for each value of the output variable


def causal_semantics(program: Program, length: int) -> Semantics:
    """Evaluate a program on all words of up to `length` symbols, with a warning if it can select later positions.

    Raises `Error` if the program is undefined on some word, and `LimitError` if the evaluation grows too large.
    """
    evaluation = _Evaluation(program, length)
    for variable in program.variables:
        if variable.is_head:
            evaluation.attend(variable, evaluation.settle())
    dag = evaluation.settle()
    if evaluation.looking_ahead:
        warn(
            f"{', '.join(evaluation.looking_ahead)} can select later positions, so the causal meaning differs "
            "from RASP's own: here every position sees only its prefix"
        )
    labels = _label_names(evaluation.tables[program.output].values)
    alphabet = tuple(map(str, program.alphabet))
    by_value = Behaviour(alphabet, tuple(labels), dag.rewritten(evaluation.columns[program.output]), None)
    return Semantics(by_value.renamed(str), evaluation.tables, labels)  # renaming merges equal labels


def _label_names(values: list[Any]) -> list[str]:
    """Return a label for each output value. Floats that differ only by rounding share the shortest of their names."""
    if all(isinstance(value, bool | np.bool_) for value in values):
        return [label_of(bool(value)) for value in values]  # "accept" or "reject"
    names = [str(value) for value in values]
    floats = sorted((value, index) for index, value in enumerate(values) if isinstance(value, float))
    group: list[int] = []
    for (value, index), (following, _) in zip(floats, [*floats[1:], (math.inf, 0)]):
        group.append(index)
        if not following - value < ROUNDING:
            shortest = min((names[member] for member in group), key=len)
            for member in group:
                names[member] = shortest
            group = []
    return names


class _Evaluation:
    """The state of an evaluation. A *row* is a combination of the variables' values that can occur at one position.

    Attributes:
        tables: For each variable that has been evaluated, its possible values.
        columns: For each variable that is still needed, the index [row] of its value among those.
        build_dag: Given a letter for each row, builds the DAG whose edges output those letters.
        looking_ahead: The names of the heads that can select later positions.
    """

    def __init__(self, program: Program, length: int) -> None:
        self.program, self.length, symbols = program, length, len(program.alphabet)
        tokens, indices = program.variables[:2]
        self.tables = {tokens: Table(list(program.alphabet)), indices: Table(list(range(length)))}
        rows = ints(np.arange(length * symbols))
        self.columns: dict[Variable, IntArray] = {tokens: rows % symbols, indices: rows // symbols}
        # `chain` has one node in each layer, and its edge for a position and a symbol outputs the index of that row.
        self.build_dag: Callable[[IntArray], LayeredDag] = LayeredDag.chain(length, symbols).rewritten
        self.looking_ahead: list[str] = []

    def settle(self) -> LayeredDag:
        """Apply every lookup whose inputs are known, drop unneeded variables, and return the minimal DAG.

        Equal rows are merged, and the DAG's letters are the indices of the rows that remain.
        """
        for variable in self.program.variables:
            ready = variable not in self.tables and all(source in self.tables for source in variable.inputs)
            if ready and variable.kind is Kind.LOOKUP:
                self.look_up(variable)
        needed = {source for v in self.program.variables if v not in self.tables for source in v.inputs}
        live = {v: column for v, column in self.columns.items() if v in needed or v is self.program.output}
        # `number_rows` gives equal rows the same number, and also returns the first row with each number.
        letter, first = number_rows(np.column_stack(list(live.values())))
        self.columns = {variable: column[first] for variable, column in live.items()}
        dag = self.build_dag(letter)
        if dag.length < self.length:  # building it ran out of memory
            raise self.too_large(dag.length)
        return dag.minimal()

    def look_up(self, variable: Variable) -> None:
        """Evaluate a lookup once for each combination of inputs that occurs."""
        inputs = np.column_stack([self.columns[source] for source in variable.inputs])
        number, first = number_rows(inputs)
        if len(first) > MAX_TABLE:
            raise LimitError(
                f"{variable.name} has {len(first):,} cases (limit {MAX_TABLE:,}); try a smaller `max_length=`"
            )
        cases = [tuple(row) for row in inputs[first].tolist()]
        values = [self.tables[source].values for source in variable.inputs]
        results = self.record(variable, number, lambda n: variable.apply(*(v[i] for v, i in zip(values, cases[n]))))
        # The table maps the indices of the inputs' values to the index of the result.
        self.tables[variable].entries = dict(zip(cases, results))

    def record(self, variable: Variable, case: IntArray, value_of: Callable[[int], Any]) -> list[int]:
        """Set `variable` to `value_of(case[row])` in each row, and return the index of each case's value.

        A *case* is a distinct input to the variable. Cases are numbered in the order of the first words on which they
        occur, so an error names the first word on which the variable is undefined.
        """
        index_of: dict[Any, int] = {}
        results = []
        for number in range(int(case.max(initial=-1)) + 1):
            try:
                results.append(index_of.setdefault(value_of(number), len(index_of)))
            except Exception as error:  # the function is the user's code
                # Give the failing rows the letter 1, and find the first word whose last edge outputs it.
                symbols = self.build_dag(ints(case == number)).first_word(np.array([False, True])) or []
                word = format_word([str(self.program.alphabet[symbol]) for symbol in symbols])
                reason = (
                    str(error) if isinstance(error, Error) else f"raises {type(error).__name__} ({first_line(error)})"
                )
                raise Error(f"on the word {word}, {variable.name} {reason}") from error
        self.tables[variable], self.columns[variable] = Table(list(index_of)), ints(results)[case]
        return results

    def attend(self, variable: Variable, dag: LayeredDag) -> None:
        """Evaluate a head. Each new row is an old row with one *summary* that its query can get.

        A summary is a running sum or maximum over the selected values, from which the head's value follows.
        """
        keys, queries, *values = variable.inputs
        key, query = self.columns[keys], self.columns[queries]
        selects = variable.selects(self.tables[keys].values, self.tables[queries].values)  # [query, key]
        selected_keys = np.packbits(selects, axis=1, bitorder="little")[query[dag.letter]]
        # Both are bit sets of keys: those that an edge's query selects, and those that can still occur after the edge.
        if (selected_keys & future_marks(dag, key)[dag.target]).any():
            self.looking_ahead.append(variable.name)

        fold, entries, decode = _summary_rule(variable, self.tables[values[0]].values if values else [None])
        query_classes = number_rows(selects)  # queries that select the same keys share a class
        score = np.where(selects[query_classes.first], 0.0, -np.inf)  # [class, key] the attention score
        start = np.zeros((len(query_classes.first), entries.shape[1]))  # [class, column] the summary of no positions
        value = self.columns[values[0]] if values else np.zeros_like(key)
        # `Head` is the head as lookup tables. Its last two arguments are the number of columns on which summaries are
        # compared, and a tolerance. Summaries are integers, so 0.25 merges only equal ones.
        head = Head(query_classes.number[query], key, value, score, entries, start, fold, entries.shape[1], 0.25)
        # Find every summary that each query can get. Each of the `reads` is an old row and an index into `summaries`.
        query_states = track_queries(dag, head, MEMORY, MAX_TABLE)
        if isinstance(query_states, Overflow):
            raise self.too_large(query_states.reached)
        # A node of the new DAG is an old node with the summaries of all queries that can still be asked from it.
        self.build_dag = lambda letters: cache_class_product(dag, query_states, letters, MEMORY)
        self.columns = {source: column[query_states.reads[:, 0]] for source, column in self.columns.items()}
        case, first = number_rows(query_states.reads[:, 1:])
        summaries = query_states.summaries[query_states.reads[first, 1]].astype(np.int64).tolist()
        results = self.record(variable, case, lambda number: decode(*summaries[number]))
        self.tables[variable].selects = selects
        if variable.kind is not Kind.WIDTH:  # record an Aggregate's value where it selects nothing, if that occurs
            self.tables[variable].default = next((r for r, row in zip(results, summaries) if not row[0]), None)

    def too_large(self, reached: int) -> LimitError:
        """Return the error for an evaluation that ran out of room at length `reached`."""
        return LimitError(
            f"this program tells too many prefixes apart to be checked at length {self.length}; "
            f"try `max_length={max(reached, 1)}`"
        )


def _summary_rule(head: Variable, values: list[Any]) -> tuple[Fold, FloatArray, Callable[..., Any]]:
    """Return how to accumulate a head's selected values into a *summary*, a short vector of integers.

    The result is the operation (sum or maximum), each value's contribution [value, column], and a function from a
    summary's columns to the head's value. Column 0 is 0 until something is selected.
    """
    if head.kind is Kind.WIDTH:  # SelectorWidth
        return Fold.SUM, np.ones((1, 1)), int
    # A categorical Aggregate. Its summary is 1 + the highest value index, and len(values) - the lowest, so that one
    # maximum tracks both.
    if head.kind is Kind.PICK:

        def picked(highest: int, lowest: int) -> Any:
            if highest and highest - 1 != len(values) - lowest:
                both = f"{values[len(values) - lowest]!r} and {values[highest - 1]!r}"
                raise Error(f"selects positions with different values ({both}); a categorical Aggregate cannot average")
            return values[highest - 1] if highest else head.default

        indices = np.arange(len(values), dtype=float)
        return Fold.MAX, np.column_stack([indices + 1, len(values) - indices]), picked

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
