"""What a run may spend.

Work is *counted*, from the sizes of what is computed, so a run stops at the same place on an idle machine and on a
busy one. Its unit is about one multiplication in a matrix product; slower steps are charged as so many of those.
The clock is only a cap, and there is none unless the user gives `--seconds`.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from cachestate.util import clock
from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.util.progress import progress_bar

WORK_PER_SECOND = 2e10  # what the two cores of docs/benchmarks.md get through; it turns seconds into work
HEADROOM = 0.8  # of a cap is planned as work, so that on a slightly slower machine the work still ends first


class OutOfTime(Exception):
    """The clock or Ctrl-C has ended the budget."""


def why_out_of_time() -> str:
    return "the run was interrupted" if INTERRUPT_REQUESTED.is_set() else "the time limit was reached"


@dataclass
class Budget:
    work: float = math.inf  # left to spend; negative once the last step has overdrawn it
    deadline: float = math.inf  # on `clock`
    memory: float = 4e9  # bytes, for a stage's own tables
    progress: bool = False
    parent: Budget | None = None  # which pays for all that this one spends
    capped: bool = False  # whether the clock has cut anything short, here or in a part

    @staticmethod
    def of(usual_seconds: float, cap_seconds: float | None, gigabytes: float, progress: bool = False) -> Budget:
        """The work that usually takes `usual_seconds`. A cap replaces that, so a longer one buys more work."""
        if cap_seconds is None:
            return Budget(usual_seconds * WORK_PER_SECOND, math.inf, gigabytes * 1e9, progress)
        work = HEADROOM * cap_seconds * WORK_PER_SECOND
        return Budget(work, clock.now() + cap_seconds, gigabytes * 1e9, progress)

    def part(self, share: float) -> Budget:
        """That share of the work and of the time that are left. What the part does not use stays with the whole."""
        now = clock.now()
        return Budget(share * self.work, now + share * (self.deadline - now), self.memory, self.progress, self)

    def work_share(self, share: float) -> Budget:
        """That share of the work, but all of the time: for a stage without which there is no answer."""
        return self.within(work=share * self.work)

    def within(self, *, work: float = math.inf, memory: float = math.inf) -> Budget:
        """A part with no more than this work and memory."""
        return Budget(min(work, self.work), self.deadline, min(memory, self.memory), self.progress, self)

    def spend(self, work: float) -> None:
        payer: Budget | None = self
        while payer is not None:
            payer.work -= work
            payer = payer.parent

    @property
    def seconds_left(self) -> float | None:
        return None if self.deadline == math.inf else max(self.deadline - clock.now(), 0)

    def is_out_of_time(self) -> bool:
        """Whether the clock or Ctrl-C has ended this budget. Each stage then hands back what it has finished."""
        if late := clock.now() > self.deadline:
            self.note_cap()
        return late or INTERRUPT_REQUESTED.is_set()

    def note_cap(self) -> None:
        self.capped = True
        if self.parent is not None:
            self.parent.note_cap()

    def check_time(self) -> None:
        """For work that is of no use unless it is finished."""
        if self.is_out_of_time():
            raise OutOfTime

    def is_spent(self) -> bool:
        return self.work <= 0 or self.is_out_of_time()

    def bar(self, name: str, total: float, unit: str) -> tqdm:
        return progress_bar(name, total, unit, self.progress)


def generator(seed: int, stage: str) -> np.random.Generator:
    """A stage's own random numbers, so that how far one stage got changes nothing that another draws."""
    return np.random.default_rng([seed, zlib.crc32(stage.encode())])
