"""The clock for time limits. It is paused during start-up work, such as just-in-time compilation."""

import threading
import time


class _Pauses(threading.local):
    """The clock's pauses. Each thread has its own, since one may compile while another works."""

    depth = 0  # pauses nest
    began = 0.0  # when the current pause began
    total = 0.0  # the seconds spent in finished pauses


_PAUSES = _Pauses()


def now() -> float:
    """Return the monotonic time in seconds, minus this thread's pauses."""
    return (_PAUSES.began if _PAUSES.depth else time.monotonic()) - _PAUSES.total


def pause() -> None:
    """Stop this thread's clock until the matching `resume`."""
    if not _PAUSES.depth:
        _PAUSES.began = time.monotonic()
    _PAUSES.depth += 1


def resume() -> None:
    """End one `pause`. The clock runs again when the outermost has ended."""
    _PAUSES.depth -= 1
    if not _PAUSES.depth:
        _PAUSES.total += time.monotonic() - _PAUSES.began
