"""Deep copies of a user's `nn.Module` that share no layers with the original, even through closures."""

import copy
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import nn

Copied = TypeVar("Copied")


def deep_copy(original: Copied) -> Copied:
    """Return a deep copy in which functions stored as attributes of an `nn.Module` refer to the copied layers.

    `copy.deepcopy` alone would leave a lambda, such as minGPT's `mlpf`, calling the layers of the original.
    """
    copies: dict[int, Any] = {}  # deepcopy's memo, from the id of each original to its copy
    copied = copy.deepcopy(original, copies)
    for part in copies.values():
        if isinstance(part, nn.Module):
            attributes = vars(part)
            attributes |= {
                name: _rebound(value, copies) for name, value in attributes.items() if isinstance(value, FunctionType)
            }
    return copied


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Return the function with the objects in its closure and its default arguments replaced by their copies."""
    if not function.__closure__ and not function.__defaults__ and not function.__kwdefaults__:
        return function
    defaults = tuple(copies.get(id(value), value) for value in function.__defaults__ or ())
    cells = tuple(_rebound_cell(cell, copies) for cell in function.__closure__ or ())
    rebound = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
    rebound.__kwdefaults__ = {
        name: copies.get(id(value), value) for name, value in (function.__kwdefaults__ or {}).items()
    }
    vars(rebound).update(vars(function))
    return rebound


def _rebound_cell(cell: CellType, copies: dict[int, Any]) -> CellType:
    with suppress(ValueError, KeyError):  # the cell is empty, or holds no part of the module
        return CellType(copies[id(cell.cell_contents)])
    return cell
