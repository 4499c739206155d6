"""Loops that numba compiles on first use, and keeps on disk."""

from collections.abc import Callable
from typing import TypeVar

import numba
from numba.core import event

from cachestate.base import clock

Function = TypeVar("Function", bound=Callable)


def compiled(function: Function) -> Function:
    return numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)


def inner(function: Callable) -> Callable:
    """For helpers of hot loops. They allocate nothing, so they are spared numba's reference counting."""
    return numba.njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


class _Uncharged(event.Listener):
    def on_start(self, happened: object) -> None:
        clock.pause()

    def on_end(self, happened: object) -> None:
        clock.resume()


# numba holds this lock both while it compiles a loop and while it loads one from disk.
event.register("numba:compiler_lock", _Uncharged())
