"""Values of a stored certificate, let through only if they have the exact type and range that their field should.

So nothing after this can be fooled by, say, a list in place of an index.
"""

import math
from typing import Any, TypeVar

import numpy as np

from cachestate.util.arrays import FloatArray

LARGEST_INDEX = 2**31 - 1  # no table here is longer

Kind = TypeVar("Kind")


class Rejected(Exception):
    """The certificate does not prove its claim. The message says why."""


def exactly(kind: type[Kind], value: Any, what: str) -> Kind:
    """No subclass will do: True is an int."""
    if type(value) is not kind:
        raise Rejected(f"{what} is of type {type(value).__name__}, not {kind.__name__}")
    return value


def items(value: Any, what: str) -> list[Any]:
    return exactly(list, list(value) if type(value) is tuple else value, what)


def record(value: Any, keys: tuple[str, ...], what: str) -> dict[str, Any]:
    fields = exactly(dict, value, what)
    if missing := [key for key in keys if key not in fields]:
        raise Rejected(f'{what} has no "{missing[0]}"')
    return fields


def one_of(choices: tuple[str, ...], value: Any, what: str) -> str:
    if exactly(str, value, what) not in choices:
        raise Rejected(f"{what} is none of {', '.join(choices)}")
    return str(value)


def index(value: Any, what: str) -> int:
    if not 0 <= exactly(int, value, what) <= LARGEST_INDEX:
        raise Rejected(f"{what} is negative, or too large")
    return int(value)


def indices(value: Any, what: str) -> tuple[int, ...]:
    return tuple(index(entry, f"an entry of {what}") for entry in items(value, what))


def number(value: Any, what: str) -> float:
    """JSON tools write 1.0 as 1."""
    if type(value) is int and abs(value) <= 2**63:
        return float(value)
    if not (isinstance(value, float) and math.isfinite(value)):
        raise Rejected(f"{what} is not a finite number")
    return float(value)


def array(value: Any, dimensions: int, what: str) -> FloatArray:
    """Nested lists of numbers, none empty, and all alike at each depth."""
    if not dimensions:
        return np.array(number(value, f"an entry of {what}"))
    rows = [array(row, dimensions - 1, what) for row in items(value, what)]
    if len({row.shape for row in rows}) != 1:
        raise Rejected(f"{what}: its rows are not all of one size")
    return np.array(rows)
