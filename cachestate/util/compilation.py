"""While loops are compiled: telling the user, and sharing the work. It is apart from `loops.py`, to load no numba."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache

MESSAGE = "compiling loops for this machine; this takes a few seconds, once"

_unsaid: list[str] = []
_start_helper: ContextVar[Callable[[], None]] = ContextVar("start_helper", default=lambda: None)


@contextmanager
def announcing() -> Iterator[None]:
    """In here, the first loop that is compiled, and not loaded from disk, prints one line on standard error."""
    _unsaid[:] = [MESSAGE]
    try:
        yield
    finally:
        _unsaid.clear()


@contextmanager
def helped_by(module: str) -> Iterator[None]:
    """In here, the first loop that is compiled runs `module` in a second process, which puts later loops on disk.

    Nothing waits for that process: a loop that is not there in time is compiled as usual.
    """
    command, silent = [sys.executable, "-P", "-m", module], subprocess.DEVNULL

    @cache
    def start() -> None:
        with suppress(OSError, TypeError):  # no process may be started, or an embedded Python has no executable
            helper = stack.enter_context(subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent))
            stack.callback(helper.kill)

    with ExitStack() as stack:
        stack.callback(_start_helper.reset, _start_helper.set(start))
        yield


def on_compiling() -> None:
    _start_helper.get()()
    if _unsaid:
        print(_unsaid.pop(), file=sys.stderr, flush=True)
