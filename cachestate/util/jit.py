"""Loops that numba compiles on first use, and keeps on disk.

A first run waits for them, so they are written to compile quickly. Each use of numpy inside a loop is compiled too, so
the caller allocates. And a function is compiled again for each set of types, where an int32, an int64 and each
literal number are all different; so whole numbers are handed to an `inner` function as int64.
"""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import event

from cachestate.util import clock
from cachestate.util.compilation import on_compiling

Function = TypeVar("Function", bound=Callable)

# The rewrites are for expressions on whole arrays, which loops do without.
_SETTINGS = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}


def _kept(function: Function, **settings: Any) -> Function:
    try:
        return numba.njit(cache=True, nogil=True, **settings)(function)
    except RuntimeError:  # numba can write neither beside the code nor in the user's home
        return numba.njit(nogil=True, **settings)(function)


def compiled(function: Function) -> Function:
    return _kept(function, error_model="numpy", no_cfunc_wrapper=True)


def in_place(function: Function) -> Function:
    """For loops that only fill the arrays that they are given, and so are spared numba's reference counting."""
    return _kept(function, _nrt=False, **_SETTINGS)


def inner(function: Callable) -> Callable:
    """For helpers of hot loops. They allocate nothing either."""
    return numba.njit(_nrt=False, no_cpython_wrapper=True, **_SETTINGS)(function)


class _Uncharged(event.Listener):
    def on_start(self, happened: object) -> None:
        clock.pause()

    def on_end(self, happened: object) -> None:
        clock.resume()


class _Compiling(event.Listener):
    """Garbage collection waits meanwhile: numba makes many objects, and each full collection walks all of torch's."""

    def __init__(self) -> None:
        self.was_collecting: list[bool] = []  # compilations nest

    def on_start(self, happened: object) -> None:
        self.was_collecting.append(gc.isenabled())
        gc.disable()
        on_compiling()

    def on_end(self, happened: object) -> None:
        if self.was_collecting and self.was_collecting.pop():
            gc.enable()


# numba holds this lock both while it compiles a loop and while it loads one from disk.
event.register("numba:compiler_lock", _Uncharged())
event.register("numba:compile", _Compiling())
