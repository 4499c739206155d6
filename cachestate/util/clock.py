"""The clock that `--seconds` is held against. It stands still during start-up work, such as compiling loops."""

import threading
import time


class _Pauses(threading.local):
    """Each thread has its own, since one may compile while another works."""

    depth = 0  # pauses nest
    began = 0.0
    total = 0.0


_PAUSES = _Pauses()


def now() -> float:
    return (_PAUSES.began if _PAUSES.depth else time.monotonic()) - _PAUSES.total


def pause() -> None:
    if not _PAUSES.depth:
        _PAUSES.began = time.monotonic()
    _PAUSES.depth += 1


def resume() -> None:
    _PAUSES.depth -= 1
    if not _PAUSES.depth:
        _PAUSES.total += time.monotonic() - _PAUSES.began
