"""Treat Ctrl-C as a request to stop at the next safe point. A second Ctrl-C stops at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPT_REQUESTED = threading.Event()


def _handle_interrupt(number: int, frame: object) -> None:
    if INTERRUPT_REQUESTED.is_set():
        raise KeyboardInterrupt
    INTERRUPT_REQUESTED.set()


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Within this context, the first Ctrl-C sets the yielded event instead of raising `KeyboardInterrupt`.

    Uses may nest. Only the outermost one in the main thread installs the signal handler and, on exit, clears the event.
    """
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is _handle_interrupt
    ):
        yield INTERRUPT_REQUESTED
        return
    before = signal.signal(signal.SIGINT, _handle_interrupt)
    try:
        yield INTERRUPT_REQUESTED
    finally:
        signal.signal(signal.SIGINT, before)
        INTERRUPT_REQUESTED.clear()
