"""The verification stage that proves lower bounds on the margins from the weights, by branch and bound.

A word's *margin* is the gap in logits between the expected label and the next best, so a positive bound proves every
word of a length at once. The proof itself is in `cachestate.proof`, and goes in *rounds*, each with finer bounds and
more splits. This module decides which lengths to attempt, and whether the prover deserves more of the budget than the
*exhaustive test*, which runs every word. The budget counts *work*, in units of about one multiplication.

The prover's `goal` is the greatest length that it will attempt. Its result has the `margins` of the proved lengths, and
`reasons` why others are unproved.
"""

from dataclasses import dataclass, field, replace

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.machine import Automaton
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.hints import Hints
from cachestate.proof.prover import LEVELS, Prover, ProverResult
from cachestate.proof.reasons import LOOSE_BOUND
from cachestate.tasks.conditions import conditions_of
from cachestate.tasks.readout import NEAR_TIE
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.verification.evidence import CheckResult, Proved

FEW_WORDS = 100_000  # fewer words than this are run as quickly as they are bounded, in a model of several blocks
# If the prover is still at a shorter length than the exhaustive test after this much work, its bounds are taken to be
# too loose, so that more time would hardly help.
FAIR_WORK = 4 * WORK_PER_SECOND
LIGHT_LEVELS = 2  # the most rounds if every word has been run, when bounds only give a proof that is faster to check


@dataclass(frozen=True)
class ProvedByBounds(Proved):
    """A proof by bounds, with *hints*: the prover's choices, such as where it split, from which it can be repeated."""

    hints: Hints = field(default_factory=Hints, kw_only=True)


class BoundsStage:
    """Keeps a prover between stages, so that a later stage can continue its proof.

    Args:
        backend: The model's weights in float64.
        automaton: The automaton that the model should follow. Its labels are those that the logits give, such as sets
            of possible next symbols, even if the user sees only "accept" or "reject".
        length: The greatest length to prove.
        least_margin: The margin that every word must be shown to have. The default allows for float32 rounding.
        rounds: The most rounds of branch and bound. By default, one for each of the prover's `LEVELS` of effort.
    """

    def __init__(
        self,
        backend: ReferenceBackend,
        automaton: Automaton,
        length: int,
        least_margin: float = NEAR_TIE,
        rounds: int | None = None,
    ) -> None:
        self.backend, self.rounds = backend, rounds or len(LEVELS)
        # The inequalities that the logits must meet in each state, by the rule from logits to labels in `backend.task`.
        # `conditions.moves` is the transition table. Past `conditions.length`, some word reaches a state whose label no
        # logits can give.
        self.conditions = replace(conditions_of(backend.task, automaton), least_margin=least_margin)
        self.prover = Prover(backend, self.conditions, max(min(length, self.conditions.length), 0))
        self.proved = 0  # all lengths up to this one are proved
        # If every word has been run already, the proof is light: it has at most `LIGHT_LEVELS` rounds.
        self.is_light = False
        self.is_behind = False  # whether the exhaustive test has reached a greater length

    def advance(self, checked: CheckResult, budget: Budget) -> ProverResult | None:
        """Continue the proof, short of the first length at which some word is known to get a wrong label.

        `checked` is what all stages have found so far. Every word agrees up to its `exact_length`, and `differing` has
        the lengths with a known wrong word.

        Returns:
            The bounds so far, or None if there is nothing worth proving.
        """
        goal = min(min(checked.differing, default=checked.max_length + 1) - 1, self.prover.goal)
        self.is_light = self.is_light or (not self.proved and goal <= checked.exact_length)
        is_deep = len(self.backend.network.blocks) > 1
        if goal < 1 or (
            self.is_light and is_deep and count_by_end_state(self.conditions.moves, goal).sum() < FEW_WORDS
        ):
            return None
        had_enough_work = budget.work >= FAIR_WORK and not self.is_light
        bounded = self.prover.advance(goal, budget, min(LIGHT_LEVELS, self.rounds) if self.is_light else self.rounds)
        self.proved = Proved("bounds", {0: 1.0} | bounded.margins).length  # the empty word is checked elsewhere
        self.is_behind = max(bounded.margins, default=0) < min(checked.exact_length, self.prover.goal)
        if not (self.is_behind and had_enough_work):
            return bounded
        # Report the open lengths as due to a loose bound, which more time would hardly help.
        loose = dict.fromkeys(range(self.proved + 1, self.prover.goal + 1), LOOSE_BOUND)
        return replace(bounded, reasons=loose | bounded.reasons)

    @property
    def is_promising(self) -> bool:
        """Whether the proof is unfinished, and has reached as great a length as the exhaustive test.

        Doubling the work takes the exhaustive test about one symbol further. Bounds that have kept up with it gain far
        more length from the same work.
        """
        return not self.is_behind and self.proved < self.prover.goal
