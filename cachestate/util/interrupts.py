"""Ctrl-C as a request to stop at the next safe point. A second one stops at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPT_REQUESTED = threading.Event()


def _note(number: int, frame: object) -> None:
    if INTERRUPT_REQUESTED.is_set():
        raise KeyboardInterrupt
    INTERRUPT_REQUESTED.set()


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Only the outermost use in the main thread takes over the signal."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is _note:
        yield INTERRUPT_REQUESTED
        return
    before = signal.signal(signal.SIGINT, _note)
    try:
        yield INTERRUPT_REQUESTED
    finally:
        signal.signal(signal.SIGINT, before)
        INTERRUPT_REQUESTED.clear()
