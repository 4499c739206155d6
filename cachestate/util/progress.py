"""Progress bars. They go to standard error, and only if that is a terminal, so a log is the same on every run."""

import sys
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from cachestate.util.errors import as_flags

DELAY_SECONDS = 1.0  # quicker work shows no bar at all


def progress_bar(name: str, total: float, unit: str, enabled: bool, **settings: Any) -> tqdm:
    """Return a tqdm bar, which is hidden unless `enabled`. Other keyword arguments go to tqdm."""
    settings = {"delay": DELAY_SECONDS, "leave": False, "mininterval": 0.5} | settings
    return tqdm(desc=name, total=total, unit=unit, disable=None if enabled else True, **settings)


def announce(message: str) -> None:
    """Print a line on standard error at once, above any progress bar."""
    with suppress(OSError):
        tqdm.write(f"note: {as_flags(message)}", file=sys.stderr)
