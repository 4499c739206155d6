"""Choosing the attention heads and groups of neurons (the *parts*) that compute a program's variables.

The program is a RASP expression, flattened into variables. A variable's `Table` lists the values that it can take, and
a *value index* is a place in that list. A part's size is fixed here, but its weights are built only on demand, by
`craft`, a wrapper around Tracr. A variable is stored in the residual stream as a one-hot vector, as a number, or as
both, depending on what the parts that read it need.

A head is of the kind WIDTH (RASP's SelectorWidth), MEAN (a numerical Aggregate) or PICK (a categorical one). Its
*coldness* is its inverse softmax temperature, and its *default* is its result where it selects nothing.

RASP (Weiss et al. 2021) is a language for transformer computations, and Tracr (Lindner et al. 2023) is its compiler.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from cachestate.compiler import craft
from cachestate.compiler.craft import FIRST, SECOND, VALUE, Attention, Neurons
from cachestate.compiler.program import Kind, Program, Table, Variable
from cachestate.util.errors import Error

MIN_GAP = 1e-10  # numbers closer than this cannot be distinguished after a softmax in float64


@dataclass(frozen=True, eq=False)
class Slot:
    """A group of residual dimensions that holds one variable. Their indices are assigned later."""

    size: int
    signed: bool = False  # whether it can hold negative numbers


@dataclass(frozen=True, eq=False)
class Part:
    """One attention head or one group of neurons, with a function that builds its weights."""

    reads: dict[str, Slot]  # by role: FIRST and SECOND (two arguments, or a head's keys and queries), and VALUE
    writes: Slot
    size: int  # neurons, or d_head
    build: Callable[[], Neurons | Attention]
    is_head: bool = False
    # A PICK head selects nothing at the <bos> token, and so writes its default there, into this dimension of `writes`.
    default: int | None = None


@dataclass(frozen=True)
class Parts:
    """All parts of a model, and the slots of its inputs and output."""

    tokens: Slot
    indices: Slot  # RASP's name for the positions
    output: Slot
    parts: list[Part]  # in topological order


def program_parts(program: Program, tables: Mapping[Variable, Table], output_of: Sequence[int], outputs: int) -> Parts:
    """Return the parts that the program's output depends on.

    `output_of` maps each value index of the output variable to the index of a logit, and `outputs` is their number.
    """
    planner = _Planner(program, tables)
    for variable in program.variables[2:]:  # the first two are the tokens and the indices
        planner.add(variable)
    last = program.output
    if last in planner.one_hots and list(output_of) == list(range(outputs)):
        output = planner.one_hots[last]
    else:
        output = planner.mapped(last, dict(enumerate(output_of)), outputs)
    needed, parts = {output}, []
    for part in reversed(planner.parts):
        if part.writes in needed:
            needed.update(part.reads.values())
            parts.append(part)
    tokens, indices = (planner.one_hots[variable] for variable in program.variables[:2])
    return Parts(tokens, indices if indices in needed else Slot(0), output, parts[::-1])


class _Planner:
    """Adds parts variable by variable, and converts between one-hot vectors and numbers on demand."""

    def __init__(self, program: Program, tables: Mapping[Variable, Table]) -> None:
        self.tables = tables
        self.parts: list[Part] = []
        self.one_hots = {variable: Slot(len(tables[variable].values)) for variable in program.variables[:2]}
        self.numbers: dict[Variable, Slot] = {}
        self.widths: dict[Variable, Slot] = {}  # each holds 1 / (selector width + 1)
        self.builders: dict[Any, Callable] = {}  # by the `id` of a table; see `once`

    def part(self, reads: dict[str, Slot], writes: Slot, size: int, build: Callable, **more: Any) -> Slot:
        """Add a part, and return the slot that it writes."""
        self.parts.append(Part(reads, writes, size, build, **more))
        return writes

    def once(self, table: Table, build: Callable) -> Callable:
        """Return a cached `build`, so that variables that share a table also share the weights built for it."""
        return self.builders.setdefault(id(table), cache(build))

    def add(self, variable: Variable) -> None:
        """Add the parts that compute a variable whose inputs have been added.

        Unless a head computes the variable, its table's `entries` map the inputs' value indices to its own.
        """
        table, inputs = self.tables[variable], variable.inputs
        if variable.is_head:
            self.add_head(variable, table)
        elif variable.factors and None not in table.values:  # a weighted sum with those coefficients, never undefined
            reads = {FIRST: self.number(inputs[0]), SECOND: self.number(inputs[1])}
            build = partial(craft.weighted_sum, variable.factors)  # one neuron for each input and sign
            self.numbers[variable] = self.part(reads, Slot(1, signed=True), 4, build)
        elif len(inputs) == 1:
            results = {index: result for (index,), result in table.entries.items()}
            self.one_hots[variable] = self.mapped(inputs[0], results, len(table.values))
        else:
            reads = {FIRST: self.one_hot(inputs[0]), SECOND: self.one_hot(inputs[1])}
            build = partial(craft.lookup, table.entries, [slot.size for slot in reads.values()], len(table.values))
            self.one_hots[variable] = self.part(
                reads, Slot(len(table.values)), len(table.entries), self.once(table, build)
            )

    def add_head(self, variable: Variable, table: Table) -> None:
        """Add the head that computes a variable, whose `inputs` are the keys, the queries and any values.

        `table.selects` [query value, key value] is the selector's predicate. The third argument of `craft.head` is the
        number of dimensions that the head averages, or None for a head that counts.
        """
        assert table.selects is not None
        reads = {FIRST: self.one_hot(variable.inputs[0]), SECOND: self.one_hot(variable.inputs[1])}
        build: Callable[[], Attention]
        if variable.kind is Kind.WIDTH:
            self.widths[variable] = writes = Slot(1)
            build = partial(craft.head, table.selects, craft.WIDTH_COLDNESS, None)
        elif variable.kind is Kind.MEAN:
            reads[VALUE] = self.number(variable.inputs[2])
            self.numbers[variable] = writes = Slot(1, signed=True)
            build = partial(craft.head, table.selects, craft.MEAN_COLDNESS, 1)
        else:
            reads[VALUE] = self.one_hot(variable.inputs[2])
            self.one_hots[variable] = writes = Slot(len(table.values))
            build = partial(_pick, table, self.tables[variable.inputs[2]].values)
        default = table.default if variable.kind is Kind.PICK else None
        size = max(reads[FIRST].size + 1, writes.size)  # keys have one more dimension, for the <bos> token
        self.part(reads, writes, size, self.once(table, build), is_head=True, default=default)

    def one_hot(self, variable: Variable) -> Slot:
        """Return the slot that holds the variable as a one-hot vector, adding a conversion if needed."""
        if variable not in self.one_hots:
            size = len(self.tables[variable].values)
            self.one_hots[variable] = self.mapped(variable, {index: index for index in range(size)}, size)
        return self.one_hots[variable]

    def number(self, variable: Variable) -> Slot:
        """Return the slot that holds the variable as a number, adding a conversion if needed."""
        if variable not in self.numbers:
            build = partial(craft.to_number, [float(value) for value in self.tables[variable].values])
            reads = {FIRST: self.one_hot(variable)}
            self.numbers[variable] = self.part(reads, Slot(1, signed=True), 2, build)  # one neuron for each sign
        return self.numbers[variable]

    def mapped(self, source: Variable, results: Mapping[int, int], size: int) -> Slot:
        """Add neurons that set dimension `results[i]` of a one-hot vector of `size`, where `source` has value index i.

        A number is thresholded directly, without being converted to a one-hot vector first. Each threshold is a *ramp*,
        the difference of two steep ReLUs.
        """
        if source in self.one_hots:
            slot = self.one_hots[source]
            entries: dict[tuple[int, ...], int] = {(index,): result for index, result in results.items()}
            build = partial(craft.lookup, entries, [slot.size], size)
            return self.part({FIRST: slot}, Slot(size), len(set(results.values())), build)
        values = self.tables[source].values
        if source in self.widths:
            # The input is negated so that the steep ramps lie near 0 and no activation grows large.
            slot, sign = self.widths[source], -1
            points = sorted((-1 / (values[index] + 1), result) for index, result in results.items())
        else:
            slot, sign = self.numbers[source], 1
            points = sorted((float(values[index]), result) for index, result in results.items())
        # `points` holds (number, result) pairs, and a ramp is needed between neighbours whose results differ.
        steps = [(low, high, below, above) for (low, below), (high, above) in pairwise(points) if below != above]
        for low, high, _, _ in steps:
            if high - low < MIN_GAP:
                raise Error(
                    f"{source.name} can be {low!r} or {high!r}, which differ only by rounding but are told apart"
                )
        lowest_result = points[0][1]
        build = partial(craft.discretise, lowest_result, steps, size, sign)
        return self.part({FIRST: slot}, Slot(size), 2 * len(steps) + 1, build)


def _pick(table: Table, input_values: Sequence[Any]) -> Attention:
    """Build a categorical Aggregate's head, which maps its `input_values` to the values in `table`.

    The head has output dimensions only for the values that it can select, and for its default.
    """
    assert table.selects is not None
    built = craft.head(table.selects, craft.PICK_COLDNESS, len(table.values), table.default)
    index_of = {value: number for number, value in enumerate(table.values)}
    # The value matrix gets one row for each input value. It is zero for a value that is never selected.
    rows = np.vstack([built.values[VALUE], np.zeros(len(index_of))])[
        [index_of.get(value, -1) for value in input_values]
    ]
    return replace(built, values=built.values | {VALUE: rows})
