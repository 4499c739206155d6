"""Budgets of work, time and memory for a run and its stages, such as learning an automaton and verifying it.

*Work* is counted from the sizes of what is computed, not measured, so a run stops at the same point on an idle machine
and on a busy one. Its unit is about one multiplication in a matrix product, and a slower operation is charged as
several units. Time is only an upper limit, and there is none unless the user sets one.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm

from cachestate.util import clock
from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.util.progress import progress_bar

WORK_PER_SECOND = 2e10  # the speed of the two-core machine in docs/benchmarks.md; it converts seconds into work
HEADROOM = 0.8  # the fraction of a time limit that is planned as work, so a slightly slower machine still finishes


class OutOfTime(Exception):
    """The deadline has passed, or the user pressed Ctrl-C."""


def why_out_of_time() -> str:
    """Return the cause of an `OutOfTime`, as a clause for a message."""
    return "the run was interrupted" if INTERRUPT_REQUESTED.is_set() else "the time limit was reached"


@dataclass
class Budget:
    """The work, time and memory that a computation may still use.

    Budgets form a tree: the work that a child spends is also charged to its ancestors.

    Attributes:
        work: The work that is left. It is negative if the last step overdrew it.
        deadline: The value of `clock.now` at which time runs out.
        memory: The bytes that a stage may use for its own arrays. Stages keep to this themselves.
        progress: Whether to show progress bars.
        parent: The budget that this one is a part of.
        capped: Whether the deadline has cut anything short, in this budget or in a descendant.
    """

    work: float = math.inf
    deadline: float = math.inf
    memory: float = 4e9
    progress: bool = False
    parent: Budget | None = None
    capped: bool = False

    @staticmethod
    def of(usual_seconds: float, cap_seconds: float | None, gigabytes: float, progress: bool = False) -> Budget:
        """Return the budget of a whole run.

        `cap_seconds` is the user's time limit. It sets both the deadline and the work, so a longer limit allows more
        work. If it is None, there is no deadline, and the work is what usually takes `usual_seconds`.
        """
        if cap_seconds is None:
            return Budget(usual_seconds * WORK_PER_SECOND, math.inf, gigabytes * 1e9, progress)
        work = HEADROOM * cap_seconds * WORK_PER_SECOND
        return Budget(work, clock.now() + cap_seconds, gigabytes * 1e9, progress)

    def part(self, share: float) -> Budget:
        """Return a child with that fraction of the remaining work and time. The parent keeps what is not used."""
        now = clock.now()
        return Budget(share * self.work, now + share * (self.deadline - now), self.memory, self.progress, self)

    def work_share(self, share: float) -> Budget:
        """Return a child with that fraction of the work but all of the time, for a stage that is not optional."""
        return self.within(work=share * self.work)

    def time_share(self, share: float) -> Budget:
        """Return a child with that fraction of the time and no limit on work."""
        return replace(self.part(share), work=math.inf)

    def within(self, *, work: float = math.inf, memory: float = math.inf) -> Budget:
        """Return a child with the same deadline, and at most this work and memory."""
        return Budget(min(work, self.work), self.deadline, min(memory, self.memory), self.progress, self)

    def spend(self, work: float) -> None:
        """Charge work to this budget and to its ancestors, stopping at the first that has no limit on work."""
        payer: Budget | None = self
        while payer is not None and payer.work < math.inf:
            payer.work -= work
            payer = payer.parent

    @property
    def seconds_left(self) -> float | None:
        """The time until the deadline, or None if there is none."""
        return None if self.deadline == math.inf else max(self.deadline - clock.now(), 0)

    def is_out_of_time(self) -> bool:
        """Return whether the deadline has passed, which sets `capped`, or the user pressed Ctrl-C.

        A stage should then return what it has finished.
        """
        if late := clock.now() > self.deadline:
            self.note_cap()
        return late or INTERRUPT_REQUESTED.is_set()

    def note_cap(self) -> None:
        """Set `capped` on this budget and on all of its ancestors."""
        self.capped = True
        if self.parent is not None:
            self.parent.note_cap()

    def check_time(self) -> None:
        """Raise `OutOfTime` if time has run out. This is for a computation whose partial results are of no use."""
        if self.is_out_of_time():
            raise OutOfTime

    def is_spent(self) -> bool:
        """Return whether the work or the time has run out."""
        return self.work <= 0 or self.is_out_of_time()

    def bar(self, name: str, total: float, unit: str) -> tqdm:
        """Return a progress bar, which is hidden unless `progress` is set."""
        return progress_bar(name, total, unit, self.progress)


def generator(seed: int, stage: str) -> np.random.Generator:
    """Return a random generator for one stage, so that how far a stage gets does not affect another's draws."""
    return np.random.default_rng([seed, zlib.crc32(stage.encode())])
