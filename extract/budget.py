"""Time and memory for a run, and the progress bars that show it going."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace

from tqdm import tqdm

from cachestate.automata.interrupts import ASKED


@dataclass(frozen=True)
class Budget:
    deadline: float  # on the monotonic clock
    memory: float  # bytes, for the engine's own tables
    progress: bool = False

    @staticmethod
    def of(seconds: float | None, gigabytes: float, progress: bool = False) -> Budget:
        return Budget(math.inf if seconds is None else time.monotonic() + seconds, gigabytes * 1e9, progress)

    @property
    def left(self) -> float:
        """Ctrl-C ends every budget, so that each stage hands back what it has finished."""
        return -1.0 if ASKED.is_set() else self.deadline - time.monotonic()

    def share(self, fraction: float) -> Budget:
        """That part of the time that is left."""
        return replace(self, deadline=time.monotonic() + fraction * self.left)

    def capped(self, seconds: float) -> Budget:
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))

    def bar(self, name: str, total: float, unit: str) -> tqdm:
        """On standard error, and only once the work has taken a second."""
        return tqdm(desc=name, total=total, unit=unit, disable=not self.progress, delay=1, leave=False, mininterval=0.5)
