"""A proof by bounds as a stage of a run: how far it aims, and whether it is worth more of the budget."""

from dataclasses import dataclass, field, replace

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.machine import Automaton
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.hints import Hints
from cachestate.proof.prover import LEVELS, Bounded, Prover
from cachestate.proof.reasons import LOOSE_BOUND
from cachestate.tasks.conditions import conditions_of
from cachestate.tasks.readout import NEAR_TIE
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.verification.evidence import CheckResult, Proved

FEW_WORDS = 100_000  # are checked by forward passes as quickly as by the bounds of several blocks
FAIR_WORK = 4 * WORK_PER_SECOND  # bounds that are still behind after so much are loose, and not just short of time
LIGHT_LEVELS = 2  # of the prover's, where all words have been tried and only a quicker certificate is to be had


@dataclass(frozen=True)
class ProvedByBounds(Proved):
    hints: Hints = field(default_factory=Hints, kw_only=True)


class BoundsStage:
    def __init__(
        self,
        backend: ReferenceBackend,
        automaton: Automaton,
        length: int,
        least_margin: float = NEAR_TIE,
        rounds: int | None = None,
    ) -> None:
        """The automaton has the readout's own labels."""
        self.backend, self.rounds = backend, rounds or len(LEVELS)
        self.conditions = replace(conditions_of(backend.task, automaton), least_margin=least_margin)
        self.prover = Prover(backend, self.conditions, max(min(length, self.conditions.length), 0))
        self.proved = 0  # all lengths up to this one
        self.is_light = False
        self.is_behind = False  # trying words has gone further

    def advance(self, checked: CheckResult, budget: Budget) -> Bounded | None:
        goal = min(min(checked.differing, default=checked.max_length + 1) - 1, self.prover.goal)
        self.is_light = self.is_light or (not self.proved and goal <= checked.exact_length)
        is_deep = len(self.backend.network.blocks) > 1
        if goal < 1 or (
            self.is_light and is_deep and count_by_end_state(self.conditions.moves, goal).sum() < FEW_WORDS
        ):
            return None
        is_fair = budget.work >= FAIR_WORK and not self.is_light
        bounded = self.prover.advance(goal, budget, min(LIGHT_LEVELS, self.rounds) if self.is_light else self.rounds)
        self.proved = Proved("bounds", {0: 1.0} | bounded.margins).length
        self.is_behind = max(bounded.margins, default=0) < min(checked.exact_length, self.prover.goal)
        if not (self.is_behind and is_fair):
            return bounded
        loose = dict.fromkeys(range(self.proved + 1, self.prover.goal + 1), LOOSE_BOUND)
        return replace(bounded, reasons=loose | bounded.reasons)

    @property
    def is_promising(self) -> bool:
        """After a first try, and after all words were run up to some length in a little less of the budget.

        Trying words gains a symbol or so each time its work doubles. Bounds that have kept up with it gain far more.
        """
        return not self.is_behind and self.proved < self.prover.goal
