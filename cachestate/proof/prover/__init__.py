"""The search for a proof by bounds. Nothing here has to be trusted: the checker follows its hints, and bounds anew.

A proof goes in rounds. Each has finer tables than the one before and allows a case more regions, and takes up the
cases that are still open, shortest first. A round ends when a few lengths have failed in it.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from math import isqrt

import numpy as np

from cachestate.automata.moore import Word
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.batches import affordable_edges, region_work
from cachestate.proof.cases import Case, cases_of
from cachestate.proof.hints import Hints, Round
from cachestate.proof.prover.refinement import Refiner, Usual, best_window, usual_blocks
from cachestate.proof.prover.round import Met, Sweep
from cachestate.proof.reasons import LOOSE_BOUND, NEAR_TIE_REASON
from cachestate.proof.tables import Grain, Tables
from cachestate.proof.trellis import Trellis, longest_in_limits
from cachestate.tasks.conditions import Conditions
from cachestate.util.budget import Budget, OutOfTime


@dataclass(frozen=True)
class Level:
    effort: int  # regions for a case
    tolerance: float  # of a piece, as `Refiner` has it
    cell_depth: int  # without a window, which parts the cells better
    edges: int  # at one position, at most, for the sake of a longer window


# A case that fails starts afresh at the next level. With eight times the effort, little of the whole is lost that way.
LEVELS = (
    Level(128, 0.15, 1, 16),
    Level(1024, 0.08, 1, 32),
    Level(8192, 0.04, 2, 128),
    Level(65_536, 0.02, 3, 256),
    Level(524_288, 0.01, 4, 256),
)
FAILED_LENGTHS = 3  # end a round
COARSE_ROUNDS = 2  # take seconds, and a failure in them is no sign that the bounds are too loose
DEEPER_PIECES = 3  # splits more than would give a case its effort. An edge that needs more is left to a finer round.
FEW_STAGES = 8  # a failed case with no more is parted into single stages, and a larger one into groups
LEAST_REGIONS = 50  # a budget that cannot pay for so many is not begun on


@dataclass(frozen=True)
class Bounded:
    margins: dict[int, float]  # for each length at which all cases are proved
    reasons: dict[int, str]  # for the open lengths at which more time may not help
    hints: Hints
    suspect: Word | None  # the shortest word met that breaks its conditions


class Prover:
    """For a runner that it `can_bound`. Each call to `advance` goes on from the last."""

    def __init__(self, backend: ReferenceBackend, conditions: Conditions, length: int) -> None:
        self.backend, self.conditions = backend, conditions
        self.length = self.goal = longest_in_limits(backend.task, conditions.moves, length, affordable_edges(backend))
        self.open: dict[int, list[Case]] = {}  # by length, as they were when the sweep began
        self.least: dict[int, float] = {}
        self.reasons: dict[int, str] = {}
        self.suspect: Word | None = None
        self.usual: list[Usual] = []
        self.rounds: list[Round] = []
        self.sweep: Sweep | None = None

    def advance(self, goal: int, budget: Budget, levels: int = len(LEVELS)) -> Bounded:
        """Up to the length `goal`, which may only fall, and with no more than so many levels."""
        self.goal = min(self.goal, goal)
        if self.goal >= 1 and budget.work > LEAST_REGIONS * region_work(self.backend.network):
            with suppress(OutOfTime), budget.bar("proving", self.goal, "length") as bar:
                while not budget.is_spent() and self.step(budget, min(levels, len(LEVELS))):
                    bar.update(len(self.margins()) - bar.n)
        rounds = self.rounds if self.sweep is None else [*self.rounds, self.sweep.hints()]
        hints = Hints(tuple(usual.frame for usual in self.usual), tuple(rounds))
        return Bounded(self.margins(), self.reasons | self.loose(), hints, self.suspect)

    def step(self, budget: Budget, levels: int) -> bool:
        """Whether there may be more to do."""
        if not self.open:
            self.list_cases()
        if self.sweep is None:
            cases = [case for length, own in self.open.items() if self.is_wanted(length) for case in own]
            if not cases or len(self.rounds) >= levels:
                return False
            self.sweep = self.new_sweep(cases, LEVELS[len(self.rounds)], budget)

        sweep = self.sweep
        failed = np.unique(sweep.lengths[sweep.has_failed])
        longest = failed[FAILED_LENGTHS - 1] if len(failed) >= FAILED_LENGTHS else self.goal
        ties = [length for length, reason in self.reasons.items() if reason == NEAR_TIE_REASON]
        sweep.is_wanted = (sweep.lengths <= min(longest, self.goal)) & ~np.isin(sweep.lengths, ties)
        if sweep.is_running_low():
            sweep.begin_more(budget)
        if not sweep.frontier:
            self.end_sweep(sweep)
            return True
        for met in sweep.step(budget):
            self.meet(met)
        return True

    def is_wanted(self, length: int) -> bool:
        return length <= self.goal and self.reasons.get(length) != NEAR_TIE_REASON

    def list_cases(self) -> None:
        task, moves = self.backend.task, self.conditions.moves
        self.length = self.goal
        trellis = Trellis.of(task, moves, self.length)
        self.open = {size: cases_of(task, self.conditions, trellis, size) for size in range(1, self.length + 1)}
        self.least = dict.fromkeys(self.open, np.inf)
        self.usual = usual_blocks(self.backend, moves, self.length)

    def new_sweep(self, cases: list[Case], level: Level, budget: Budget) -> Sweep:
        moves, frames = self.conditions.moves, [usual.frame for usual in self.usual]
        by_head = not frames and self.backend.network.blocks[0].heads > 1 and level is not LEVELS[0]
        tables = Tables(self.backend, moves, Grain(cases[-1].length, 1, 0, by_head), frames)
        if frames:
            window = best_window(tables, moves, level.edges, budget)
            grain = replace(tables.grain, window=window, cell_depth=level.cell_depth if window == 1 else 1)
            tables = Tables(self.backend, moves, grain, frames)
        refiner = Refiner(tables, self.usual, level.tolerance, level.effort.bit_length() + DEEPER_PIECES)
        return Sweep(tables, refiner, self.conditions, cases, level.effort)

    def end_sweep(self, sweep: Sweep) -> None:
        self.reasons, self.least = self.reasons | self.loose(), self.least_with_sweep()
        self.open |= {length: [] for length in sweep.lengths.tolist()}
        for number in np.flatnonzero(~sweep.is_proved).tolist():
            case = sweep.cases[number]
            self.open[case.length] += _by_stages(case) if sweep.has_failed[number] or self.rounds else [case]
        self.rounds.append(sweep.hints())
        self.sweep = None

    def meet(self, met: Met) -> None:
        """No longer word matters after a wrong one, nor after a near tie if a label rests on those before it."""
        length, is_wrong = len(met.word), -np.inf < met.margin < 0
        if length > self.goal:
            return
        self.reasons[length] = NEAR_TIE_REASON
        if is_wrong:
            self.suspect = self.backend.task.spelt(met.word)
        if is_wrong or self.backend.task.sink is not None:
            self.goal = length - 1

    def least_with_sweep(self) -> dict[int, float]:
        least = np.array([np.inf, *self.least.values()])
        if (sweep := self.sweep) is not None:
            np.minimum.at(least, sweep.lengths[sweep.is_proved], sweep.least[sweep.is_proved])
        return dict(enumerate(least[1:].tolist(), 1))

    def margins(self) -> dict[int, float]:
        unproved = {length for length, cases in self.open.items() if cases}
        if (sweep := self.sweep) is not None:
            unproved = (unproved - set(sweep.lengths.tolist())) | set(sweep.lengths[~sweep.is_proved].tolist())
        return {length: least for length, least in self.least_with_sweep().items() if length not in unproved}

    def loose(self) -> dict[int, str]:
        if len(self.rounds) == len(LEVELS):
            return {length: self.reasons.get(length, LOOSE_BOUND) for length, cases in self.open.items() if cases}
        if (sweep := self.sweep) is None or len(self.rounds) < COARSE_ROUNDS:
            return {}
        is_loose = sweep.has_failed & (sweep.is_loose | (len(self.rounds) + 1 == len(LEVELS)))
        return {length: self.reasons.get(length, LOOSE_BOUND) for length in sweep.lengths[is_loose].tolist()}


def _by_stages(case: Case) -> list[Case]:
    size = 1 if len(case.stages) <= FEW_STAGES else isqrt(len(case.stages))
    return [replace(case, stages=case.stages[first : first + size]) for first in range(0, len(case.stages), size)]
