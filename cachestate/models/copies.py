"""Copies of a user's module that share nothing with it."""

import copy
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import nn

Copied = TypeVar("Copied")


def deep_copy(original: Copied) -> Copied:
    """`copy.deepcopy` leaves a lambda, such as minGPT's `mlpf`, calling the layers of the original."""
    copies: dict[int, Any] = {}  # by the id of what was copied
    copied = copy.deepcopy(original, copies)
    for part in copies.values():
        if isinstance(part, nn.Module):
            own = vars(part)
            own |= {name: _rebound(value, copies) for name, value in own.items() if isinstance(value, FunctionType)}
    return copied


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    if not function.__closure__ and not function.__defaults__:
        return function
    defaults = tuple(copies.get(id(value), value) for value in function.__defaults__ or ())
    cells = tuple(_rebound_cell(cell, copies) for cell in function.__closure__ or ())
    rebound = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    return rebound


def _rebound_cell(cell: CellType, copies: dict[int, Any]) -> CellType:
    with suppress(ValueError, KeyError):  # the cell is empty, or holds no part of the module
        return CellType(copies[id(cell.cell_contents)])
    return cell
