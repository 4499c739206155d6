"""Telling the user that loops are being compiled. It is apart from `loops.py`, so that asking for it loads no numba."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

MESSAGE = "compiling loops for this machine; this takes a few seconds, once"

_unsaid: list[str] = []


@contextmanager
def announcing() -> Iterator[None]:
    """In here, the first loop that is compiled, and not loaded from disk, prints one line on standard error."""
    _unsaid[:] = [MESSAGE]
    try:
        yield
    finally:
        _unsaid.clear()


def announce() -> None:
    if _unsaid:
        print(_unsaid.pop(), file=sys.stderr, flush=True)
