"""Strict parsers for the JSON fields of a certificate, a saved proof that a model computes an automaton.

Each accepts a value only if it has exactly the expected type and range, so later code cannot be misled by, say, a list
in place of an index. Otherwise it raises `Rejected`, with a message that calls the field `what`.
"""

import math
from typing import Any, TypeVar

import numpy as np

from cachestate.util.arrays import FloatArray

MAX_INDEX = 2**31 - 1  # no array that a certificate indexes is longer

Kind = TypeVar("Kind")


class Rejected(Exception):
    """The certificate does not prove its claim. The message says why."""


def exactly(kind: type[Kind], value: Any, what: str) -> Kind:
    """Return the value if its type is exactly `kind`. Subclasses are rejected, since `True` is an `int`."""
    if type(value) is not kind:
        raise Rejected(f"{what} is of type {type(value).__name__}, not {kind.__name__}")
    return value


def items(value: Any, what: str) -> list[Any]:
    """Return a list or a tuple as a list."""
    return exactly(list, list(value) if type(value) is tuple else value, what)


def record(value: Any, keys: tuple[str, ...], what: str) -> dict[str, Any]:
    """Return a dictionary that has at least the given keys."""
    fields = exactly(dict, value, what)
    if missing := [key for key in keys if key not in fields]:
        raise Rejected(f'{what} has no "{missing[0]}"')
    return fields


def one_of(choices: tuple[str, ...], value: Any, what: str) -> str:
    """Return a string that is one of the choices."""
    if exactly(str, value, what) not in choices:
        raise Rejected(f"{what} is none of {', '.join(choices)}")
    return str(value)


def index(value: Any, what: str) -> int:
    """Return an integer from 0 to `MAX_INDEX`."""
    if not 0 <= exactly(int, value, what) <= MAX_INDEX:
        raise Rejected(f"{what} is negative, or too large")
    return int(value)


def indices(value: Any, what: str) -> tuple[int, ...]:
    """Return a list of indices as a tuple."""
    return tuple(index(entry, f"an entry of {what}") for entry in items(value, what))


def number(value: Any, what: str) -> float:
    """Return a finite float. Integers are accepted too, since some JSON tools write 1.0 as 1."""
    if type(value) is int and abs(value) <= 2**63:
        return float(value)
    if not (isinstance(value, float) and math.isfinite(value)):
        raise Rejected(f"{what} is not a finite number")
    return float(value)


def array(value: Any, dimensions: int, what: str) -> FloatArray:
    """Return nested lists of finite numbers as an array. The lists must be rectangular and not empty."""
    if not dimensions:
        return np.array(number(value, f"an entry of {what}"))
    rows = [array(row, dimensions - 1, what) for row in items(value, what)]
    if len({row.shape for row in rows}) != 1:
        raise Rejected(f"{what}: its rows are not all of one size")
    return np.array(rows)
