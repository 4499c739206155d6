"""The verification stages for long words: those past the lengths that are examined one at a time.

They need an explicit automaton, the *hypothesis*, whose `detailed` form has the labels that the logits give.
The *backend* computes the model's logits, and its `exact` form holds the weights if they are known. The *scope* is the
range of lengths to check. Its `limit` may be infinite, while the other stages end at its `max_length`. Each stage is
given the `CheckResult` so far, in which every word agrees up to `exact_length`, and returns further evidence.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.observations import Observations
from cachestate.proof.any_length.methods import ENDLESS, SPACES, endless_conditions, one_block_method, sufficient_length
from cachestate.proof.cases import can_bound
from cachestate.tasks.scope import AllLengths, Scope
from cachestate.util.budget import Budget, generator
from cachestate.util.errors import LimitError
from cachestate.verification.bounds_stage import BoundsStage, starts_right
from cachestate.verification.evidence import CheckResult, Evidence
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.long_words import for_long_words
from cachestate.verification.one_block_stage import OneBlockStage
from cachestate.verification.search.pumping import pump

SHORT_WORDS = 64  # symbols; the methods that take one length at a time are enough for a scope that ends here
MAX_BOUNDED = 512  # symbols; bounds that take one length at a time would need hours to get further
MAX_PUMPED = 2**16  # symbols, at which a single word takes even a small model of two blocks a minute


class LongStages:
    """The stages, with the state that they keep. `observations` has the model's labels for short words."""

    def __init__(self, backend: Backend, hypothesis: Hypothesis, scope: Scope, observations: Observations) -> None:
        self.backend, self.hypothesis, self.scope, self.observations = backend, hypothesis, scope, observations

    @cached_property
    def can_prove(self) -> bool:
        """Whether the scope has long words, and a proof about `detailed` would hold for the user's automaton on all."""
        task, hypothesis = self.backend.task, self.hypothesis
        if self.scope.limit <= SHORT_WORDS or not can_bound(self.backend.exact):
            return False
        endless = replace(task, scope=AllLengths(task.max_length))
        is_same = endless.distinguishing_word(task.with_user_labels(hypothesis.detailed), hypothesis.automaton) is None
        return is_same and starts_right(self.observations, hypothesis)

    @cached_property
    def sufficient_length(self) -> int | None:
        """A length up to which a proof covers all longer words too, if the model's sliding windows give one."""
        return sufficient_length(self.backend.exact, self.hypothesis.detailed) if self.can_prove else None

    @cached_property
    def _one_block(self) -> OneBlockStage | None:
        exact = self.backend.exact
        if self.can_prove and (method := one_block_method(exact)) is not None:
            assert isinstance(exact, ReferenceBackend)
            with suppress(LimitError):  # the automaton is too large
                space = SPACES[method](exact, endless_conditions(exact.task, self.hypothesis.detailed))
                return OneBlockStage(self.backend, self.hypothesis, method, space, self.observations.margins[0])
        return None

    def extend_by_windows(self, checked: CheckResult) -> list[Evidence]:
        """Return the best proof for the whole scope, if it has just reached `sufficient_length`."""
        proof, needed = checked.proof, self.sufficient_length
        return (
            [replace(proof, reach=self.scope.limit)]
            if proof and needed and proof.reach < needed <= proof.length
            else []
        )

    def settle_one_block(self, checked: CheckResult, budget: Budget) -> list[Evidence]:
        """Prove a one-block model up to its first wrong word, or for every length. A later call continues the proof."""
        if self._one_block is None:
            return []
        possible = self._one_block.space.model.conditions.length  # past it, some label is one that no logits can give
        return self._one_block.advance(
            min(self._last_open(checked), possible if possible < ENDLESS else math.inf), budget
        )

    def bound(self, checked: CheckResult, rounds: int | None, budget: Budget) -> list[Evidence]:
        """If every length up to `max_length` agrees, start a new proof by bounds that aims beyond it."""
        goal = int(min(self._last_open(checked), self.sufficient_length or MAX_BOUNDED, MAX_BOUNDED))
        is_due = self.scope.max_length <= checked.exact_length < goal and not checked.is_exact
        if not (is_due and self.can_prove):
            return []
        backend = for_long_words(self.backend, goal)
        return BoundsStage(backend, self.hypothesis, goal, self.observations.margins[0], rounds).advance(
            checked, budget
        )

    def pump(self, checked: CheckResult, seed: int, budget: Budget) -> list[Evidence]:
        """Search for a long counterexample that is shorter than any known one."""
        longest = int(min(self._last_open(checked), MAX_PUMPED))
        if longest <= max(SHORT_WORDS, checked.exact_length) or checked.is_exact:
            return []
        return pump(
            self.backend, self.hypothesis, checked.exact_length + 1, longest, budget, generator(seed, "pumping")
        )

    def _last_open(self, checked: CheckResult) -> float:
        """Return the greatest length in the scope that is below every known difference."""
        return min([self.scope.limit, *(length - 1 for length in checked.differing)])
