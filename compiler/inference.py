"""An over-approximation of the values that each variable can take, for programs generated from automata.

The programs are in RASP, the language of sequence operations that Tracr compiles to transformers. Apart from the tokens
and their indices, a variable is a *lookup* (a function of one or two variables at the same position) or an attention
head, which counts (`Kind.WIDTH`) or copies from the positions that it selects. Each lookup is applied to all
combinations of its inputs' values, whether or not they occur together. This is cheap even where the combinations that
do occur would take exponential time to find. A lookup's function may return None to say that a combination cannot
occur, which is then left out.

A variable's `Table` lists its values. For a lookup it also maps the indices of input values to that of the result. For
a head it has `selects` [query, key], the head's predicate, and the index of its `default`, the value when nothing is
selected.
"""

import itertools
import math
from functools import cache
from typing import Any

from cachestate.compiler.program import MAX_TABLE, Kind, Program, Table, Variable
from cachestate.util.errors import LimitError


def infer_tables(program: Program, length: int) -> dict[Variable, Table]:
    """Return the table of possible values of each variable, for words of up to `length` symbols."""
    tokens, indices, *others = program.variables
    tables = {tokens: Table(list(program.alphabet)), indices: Table(list(range(length)))}
    infer = cache(_infer)  # some programs repeat a step for each position, and those steps then share tables
    for variable in others:
        inputs = tuple(tuple(tables[source].values) for source in variable.inputs)
        tables[variable] = infer(variable.kind, variable.function, variable.default, inputs, length)
    return tables


def _infer(kind: Kind, function: Any, default: Any, inputs: tuple[tuple, ...], length: int) -> Table:
    """Return the table of one variable, given the possible values of each of its inputs."""
    if kind is Kind.LOOKUP:
        if (cases := math.prod(map(len, inputs))) > MAX_TABLE:
            raise LimitError(f"it needs a table of {cases:,} entries, and the limit is {MAX_TABLE:,}")
        indices = itertools.product(*(range(len(values)) for values in inputs))
        results = {case: function(*arguments) for case, arguments in zip(indices, itertools.product(*inputs))}
        index_of = {value: n for n, value in enumerate(sorted(set(results.values()) - {None}))}
        return Table(list(index_of), {case: index_of[value] for case, value in results.items() if value is not None})
    # A head's inputs are its keys, its queries and, unless it counts, its values.
    # The temporary `Variable` only serves to evaluate the predicate `function` on every pair of a key and a query.
    selects = Variable("a head", kind, function=function).selects(inputs[0], inputs[1])
    if kind is Kind.WIDTH:
        return Table(list(range(length + 1)), selects=selects)
    values = sorted({*inputs[2], default} - {None})
    return Table(values, selects=selects, default=None if default is None else values.index(default))
