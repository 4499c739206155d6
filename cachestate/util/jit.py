"""Decorators for functions that numba compiles on first use, and caches on disk.

A first run waits for the compiler, so such functions are written to compile quickly. Most leave the allocation of
arrays to their caller, since `np.zeros` and the like would have to be compiled too. A function is also compiled again
for each combination of argument types, and int32, int64 and each integer literal are different types. So pass integers
as int64 to a function that is decorated with `inner`.

Importing this module registers listeners with numba, so that compilation does not count against a user's time limit.
"""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import event

from cachestate.util import clock
from cachestate.util.compilation import on_compiling

Function = TypeVar("Function", bound=Callable)

# `error_model` makes division by zero give inf or NaN. The rest saves compile time: no wrapper for callers in C, and no
# passes that rewrite whole-array expressions, which these functions do not use.
_SETTINGS = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}


def _compile_cached(function: Function, **settings: Any) -> Function:
    """Compile with a disk cache if numba can write one, and without one otherwise."""
    try:
        return numba.njit(cache=True, nogil=True, **settings)(function)
    except RuntimeError:  # numba can write neither beside the code nor in the user's home
        return numba.njit(nogil=True, **settings)(function)


def compiled(function: Function) -> Function:
    """Compile a function that is called from Python, and may allocate arrays."""
    return _compile_cached(function, error_model="numpy", no_cfunc_wrapper=True)


def in_place(function: Function) -> Function:
    """Compile a function that only fills the arrays it is given, and so needs no reference counting (`_nrt`)."""
    return _compile_cached(function, _nrt=False, **_SETTINGS)


def inner(function: Callable) -> Callable:
    """Compile a helper that only other compiled functions call. It must not allocate arrays."""
    return numba.njit(_nrt=False, no_cpython_wrapper=True, **_SETTINGS)(function)


class _PauseClock(event.Listener):
    """Pauses the clock that time limits are measured on, while numba compiles or loads a function."""

    def on_start(self, numba_event: object) -> None:
        clock.pause()

    def on_end(self, numba_event: object) -> None:
        clock.resume()


class _Compiling(event.Listener):
    """Calls `on_compiling`, which may tell the user to wait, and suspends garbage collection while numba compiles.

    numba creates many objects, and each full collection would also traverse all of torch's.
    """

    def __init__(self) -> None:
        self.was_collecting: list[bool] = []  # compilations nest

    def on_start(self, numba_event: object) -> None:
        self.was_collecting.append(gc.isenabled())
        gc.disable()
        on_compiling()

    def on_end(self, numba_event: object) -> None:
        if self.was_collecting and self.was_collecting.pop():
            gc.enable()


# numba holds this lock both while it compiles a function and while it loads one from disk.
event.register("numba:compiler_lock", _PauseClock())
event.register("numba:compile", _Compiling())
