"""The values that the variables of one of our own strategies can hold, without evaluating the program.

This errs on the large side, but costs nothing even where the meaning is exponential, as a window scan's is.
A strategy's functions return None for arguments that cannot meet.
"""

import itertools
import math
from functools import cache
from typing import Any

from cachestate.compiler.program import MAX_TABLE, Kind, Program, Table, Variable
from cachestate.util.errors import LimitError


def infer_tables(program: Program, length: int) -> dict[Variable, Table]:
    tokens, indices, *others = program.variables
    tables = {tokens: Table(list(program.alphabet)), indices: Table(list(range(length)))}
    infer = cache(_infer)  # the steps of a relay soon repeat
    for variable in others:
        inputs = tuple(tuple(tables[source].values) for source in variable.inputs)
        tables[variable] = infer(variable.kind, variable.function, variable.default, inputs, length)
    return tables


def _infer(kind: Kind, function: Any, default: Any, inputs: tuple[tuple, ...], length: int) -> Table:
    if kind is Kind.LOOKUP:
        if (cases := math.prod(map(len, inputs))) > MAX_TABLE:
            raise LimitError(f"it needs a table of {cases:,} entries, and the limit is {MAX_TABLE:,}")
        places = itertools.product(*(range(len(values)) for values in inputs))
        results = {case: function(*arguments) for case, arguments in zip(places, itertools.product(*inputs))}
        place = {value: n for n, value in enumerate(sorted(set(results.values()) - {None}))}
        return Table(list(place), {case: place[value] for case, value in results.items() if value is not None})
    selects = Variable("a head", kind, function=function).selects(inputs[0], inputs[1])
    if kind is Kind.WIDTH:
        return Table(list(range(length + 1)), selects=selects)
    values = sorted({*inputs[2], default} - {None})
    return Table(values, selects=selects, default=None if default is None else values.index(default))
