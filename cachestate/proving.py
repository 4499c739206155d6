"""A proof by bounds as a stage of a run: how far it aims, and whether it is worth more of the budget."""

from dataclasses import dataclass, field, replace

from cachestate.automata.machine import Automaton
from cachestate.automata.ranking import words_by_end
from cachestate.base.budget import WORK_PER_SECOND, Budget
from cachestate.proof.hints import Hints
from cachestate.proof.prover import LEVELS, Bounded, Prover
from cachestate.question.conditions import conditions_of
from cachestate.question.evidence import LOOSE_BOUND, Proved, Standing
from cachestate.question.readout import NEAR_TIE
from cachestate.question.runner import Reference

FEW_WORDS = 100_000  # are checked by forward passes as quickly as by the bounds of several blocks
FAIR_WORK = 4 * WORK_PER_SECOND  # bounds that are still behind after so much are loose, and not just short of time
LIGHT_LEVELS = 2  # of the prover's, where all words have been tried and only a quicker certificate is to be had


@dataclass(frozen=True)
class ProvedByBounds(Proved):
    hints: Hints = field(default_factory=Hints, kw_only=True)


class Proving:
    def __init__(self, runner: Reference, automaton: Automaton, length: int, least_margin: float = NEAR_TIE) -> None:
        """The automaton has the readout's own labels."""
        self.runner = runner
        self.conditions = replace(conditions_of(runner.question, automaton), least_margin=least_margin)
        self.prover = Prover(runner, self.conditions, max(min(length, self.conditions.length), 0))
        self.proved = 0  # all lengths up to this one
        self.is_light = False
        self.is_behind = False  # trying words has gone further

    def advance(self, standing: Standing, budget: Budget) -> Bounded | None:
        goal = min(min(standing.differing, default=standing.max_length + 1) - 1, self.prover.goal)
        self.is_light = self.is_light or (not self.proved and goal <= standing.exact_length)
        is_deep = len(self.runner.network.blocks) > 1
        if goal < 1 or (self.is_light and is_deep and words_by_end(self.conditions.moves, goal).sum() < FEW_WORDS):
            return None
        is_fair = budget.work >= FAIR_WORK and not self.is_light
        bounded = self.prover.advance(goal, budget, LIGHT_LEVELS if self.is_light else len(LEVELS))
        self.proved = Proved("bounds", {0: 1.0} | bounded.margins).length
        self.is_behind = max(bounded.margins, default=0) < min(standing.exact_length, self.prover.goal)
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
