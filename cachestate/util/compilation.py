"""Hooks for when numba first compiles a function: telling the user, and compiling ahead in a second process.

The hooks are separate from `jit.py`, cachestate's wrapper of numba, so that importing them does not load numba.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache

MESSAGE = "compiling loops for this machine, which takes up to a minute; they are kept for later runs"

_pending_message: list[str] = []  # holds `MESSAGE` while it is still to be printed
# Starts the second process of `precompiling`. Outside that context it does nothing.
_start_helper: ContextVar[Callable[[], None]] = ContextVar("start_helper", default=lambda: None)


@contextmanager
def announcing() -> Iterator[None]:
    """Within this context, print `MESSAGE` on standard error the first time that numba compiles a function.

    Loading a compiled function from the disk cache prints nothing.
    """
    _pending_message[:] = [MESSAGE]
    try:
        yield
    finally:
        _pending_message.clear()


@contextmanager
def precompiling(module: str) -> Iterator[None]:
    """Within this context, run `module` in a second process as soon as numba has to compile a function.

    The module should compile functions that will be needed later, which puts them in numba's disk cache. Nothing waits
    for it: a function that is not cached in time is compiled as usual. The process is killed when the context ends.
    """
    command, silent = [sys.executable, "-P", "-m", module], subprocess.DEVNULL

    @cache
    def start() -> None:
        with suppress(OSError, TypeError):  # starting processes is forbidden, or `sys.executable` is None
            helper = stack.enter_context(subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent))
            stack.callback(helper.kill)

    with ExitStack() as stack:
        stack.callback(_start_helper.reset, _start_helper.set(start))
        yield


def on_compiling() -> None:
    """Run the active hooks. `jit.py` calls this whenever numba starts to compile."""
    _start_helper.get()()
    if _pending_message:
        print(_pending_message.pop(), file=sys.stderr, flush=True)
