"""The step of verification that proves lower bounds on the margins from the weights, by branch and bound.

A word's *margin* is the gap in logits between the expected label and the next best, so a positive bound proves every
word of a length at once. The proof itself is in `cachestate.proof`, and goes in *rounds*, each with finer bounds and
more splits. This module decides which lengths to attempt, and whether the prover deserves more of the budget than the
*exhaustive test*, which runs every word. The budget counts *work*, in units of about one multiplication.

The prover's `goal` is the greatest length that it will attempt. Its result has the `margins` of the proved lengths, and
`reasons` why others are unproved.
"""

from dataclasses import dataclass, field, replace

from cachestate.automata.counting import count_by_end_state
from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.observations import Observations
from cachestate.proof.hints import Hints
from cachestate.proof.prover import Prover, ProverResult
from cachestate.proof.prover.levels import ROUNDS
from cachestate.proof.reasons import LOOSE_BOUND
from cachestate.tasks.conditions import conditions_of
from cachestate.tasks.readout import NEAR_TIE
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.util.executors import Executor
from cachestate.verification.counterexamples import confirm
from cachestate.verification.evidence import CheckResult, Evidence, Proved
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.margin_proofs import proof_from_margins

FEW_WORDS = 100_000  # fewer words than this are run as quickly as they are bounded, in a model of several blocks
# If the prover is still at a shorter length than the exhaustive test after this much work, its bounds are taken to be
# too loose, so that more time would hardly help.
FAIR_WORK = 4 * WORK_PER_SECOND
LIGHT_LEVELS = 2  # the most rounds if every word has been run, when bounds only give a proof that is faster to check


@dataclass(frozen=True)
class ProvedByBounds(Proved):
    """A proof by bounds, with *hints*: the prover's choices, such as where it split, from which it can be repeated."""

    hints: Hints = field(default_factory=Hints, kw_only=True)
    weak_words: tuple[tuple[int, ...], ...] = field(default=(), kw_only=True)  # at which its bounds were weakest


def starts_right(observations: Observations, hypothesis: Hypothesis) -> bool:
    """Return whether the model is known to be right on words of at most one symbol, as the prover assumes."""
    if observations.length < 1:
        return False
    return observations.behaviour.truncated(1).compare(hypothesis.detailed).counterexample is None


class BoundsStage:
    """Keeps a prover while other methods of verification take their turns, so that its proof can be continued.

    Args:
        backend: Runs the model. `backend.exact` does so in float64, and must be one that the prover supports.
        hypothesis: The automaton that the model should follow. The bounds are about its `detailed` form, whose labels
            are those that the logits give, even if the user sees only "accept" or "reject".
        length: The greatest length to prove.
        empty_margin: The margin of the empty word, which is known to be right.
        rounds: The most rounds of branch and bound. By default, all of the prover's `ROUNDS`.
        executor: A cluster, on which the harder rounds run.
    """

    def __init__(
        self,
        backend: Backend,
        hypothesis: Hypothesis,
        length: int,
        empty_margin: float,
        rounds: int | None = None,
        executor: Executor | None = None,
    ) -> None:
        exact = backend.exact
        assert isinstance(exact, ReferenceBackend)
        self.backend, self.hypothesis, self.empty_margin = backend, hypothesis, empty_margin
        self.rounds = rounds or ROUNDS
        # The inequalities that the logits must meet in each state, with a margin that rounding cannot close.
        # Past `conditions.length`, some word reaches a state whose label no logits can give.
        self.conditions = conditions_of(exact.task, hypothesis.detailed)
        self.conditions = replace(self.conditions, least_margin=NEAR_TIE + backend.rounding)
        # Up to `provable_length`, agreeing with `detailed` implies agreeing with the user's automaton.
        length = min(length, self.conditions.length, hypothesis.provable_length(exact.task))
        self.prover = Prover(exact, self.conditions, max(length, 0), executor)
        self.proved = 0  # all lengths up to this one are proved
        # If every word has been run already, the proof is light: it has at most `LIGHT_LEVELS` rounds.
        self.is_light = False
        self.is_behind = False  # whether the exhaustive test has reached a greater length

    def advance(self, checked: CheckResult, budget: Budget) -> list[Evidence]:
        """Continue the proof, short of the first length at which some word is known to get a wrong label.

        `checked` is what verification has found so far. Every word agrees up to its `exact_length`, and `differing` has
        the lengths with a known wrong word.

        Returns:
            The proof so far and any counterexample that it met, or nothing if there is nothing worth proving.
        """
        if (bounded := self._bound(checked, budget)) is None:
            return []
        proof = proof_from_margins(self.backend, self.hypothesis, "bounds", {0: self.empty_margin} | bounded.margins)
        proof = ProvedByBounds(
            "bounds",
            proof.margins,
            reasons={**bounded.reasons, **proof.reasons},
            hints=bounded.hints,
            weak_words=bounded.weak_words,
        )
        # `suspect` is a word that seemed wrong to the prover, and `confirm` tests it on the model.
        return [proof, *confirm(self.backend, self.hypothesis, bounded.suspect)]

    def _bound(self, checked: CheckResult, budget: Budget) -> ProverResult | None:
        goal = min([self.prover.goal, *(length - 1 for length in checked.differing)])
        self.is_light = self.is_light or (not self.proved and goal <= checked.exact_length)
        is_deep = len(self.prover.backend.network.blocks) > 1
        if goal < 1 or (
            self.is_light and is_deep and count_by_end_state(self.conditions.moves, goal).sum() < FEW_WORDS
        ):
            return None
        had_enough_work = budget.work >= FAIR_WORK and not self.is_light
        bounded = self.prover.advance(goal, budget, min(LIGHT_LEVELS, self.rounds) if self.is_light else self.rounds)
        self.proved = Proved("bounds", {0: 1.0} | bounded.margins).length  # the empty word is checked elsewhere
        self.is_behind = max(bounded.margins, default=0) < min(checked.exact_length, self.prover.goal)
        is_behind_bounds = isinstance(checked.proof, ProvedByBounds) and checked.proof.length >= checked.exact_length
        # If an earlier proof by bounds reached `exact_length`, lagging behind it does not show that bounds are loose.
        if not (self.is_behind and had_enough_work) or is_behind_bounds:
            return bounded
        # Report the unproved lengths as due to a loose bound, which more time would hardly help.
        loose = dict.fromkeys(range(self.proved + 1, self.prover.goal + 1), LOOSE_BOUND)
        return replace(bounded, reasons=loose | bounded.reasons)

    @property
    def is_promising(self) -> bool:
        """Whether the proof is unfinished, and has reached as great a length as the exhaustive test.

        Doubling the work takes the exhaustive test about one symbol further. Bounds that have kept up with it gain far
        more length from the same work.
        """
        return not self.is_behind and self.proved < self.prover.goal
