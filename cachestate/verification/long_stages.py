"""The verification stages that prove or refute a model's agreement with an automaton on long words.

A *stage* is one method of testing or proof, and the *scope* is the range of word lengths to check. The other stages
take one length at a time, and end at `scope.max_length`. These may go on to the scope's end, `scope.limit`, which can
be infinite. Each is given `checked`, the result so far, and returns further evidence. In `checked`, every word agrees
up to `exact_length`, and `is_exact` says that every word in the scope does.

The *backend* computes the model's logits, and `backend.exact` does so in float64 unless the model is a black box. The
user's automaton is `hypothesis.automaton`. Proofs are about `hypothesis.detailed`, which has the labels as they are
read from the logits: for example a set of next symbols, where the user sees only "accept" or "reject". A *label* is the
answer for a word, and its *margin* is its lead in logits over the next best.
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
MAX_BOUNDED = 512  # symbols; bounding the logits one length at a time would need hours to get further
MAX_PUMPED = 2**16  # symbols; even a small model of two blocks takes a minute for one word of this length


class LongStages:
    """The stages for one model and one automaton. `observations` has the model's labels and margins on short words."""

    def __init__(self, backend: Backend, hypothesis: Hypothesis, scope: Scope, observations: Observations) -> None:
        self.backend, self.hypothesis, self.scope, self.observations = backend, hypothesis, scope, observations

    @cached_property
    def can_prove(self) -> bool:
        """Whether a proof from the weights is needed for long words, and can be attempted.

        The scope must go past `SHORT_WORDS`, and the prover must support the model. `hypothesis.detailed` must match
        the user's automaton at every length, and the model must be right on the words of at most one symbol.
        """
        task, hypothesis = self.backend.task, self.hypothesis
        if self.scope.limit <= SHORT_WORDS or not can_bound(self.backend.exact):
            return False
        no_limit = replace(task, scope=AllLengths(task.max_length))
        is_same = no_limit.distinguishing_word(task.with_user_labels(hypothesis.detailed), hypothesis.automaton) is None
        return is_same and starts_right(self.observations, hypothesis)

    @cached_property
    def sufficient_length(self) -> int | None:
        """A length n such that agreement up to n implies agreement at every length, or None if none is known.

        A model has one if its positions are relative and every block has sliding-window attention, since its answer
        then depends only on a fixed number of last tokens.
        """
        return sufficient_length(self.backend.exact, self.hypothesis.detailed) if self.can_prove else None

    @cached_property
    def _one_block(self) -> OneBlockStage | None:
        """The stage for a causal one-block model with ALiBi or no position encoding, or None if it does not apply."""
        exact = self.backend.exact
        if self.can_prove and (method := one_block_method(exact)) is not None:
            assert isinstance(exact, ReferenceBackend)
            with suppress(LimitError):  # the automaton is too large
                # `space` divides the words of all lengths into sets, and bounds the logits on each. The
                # conditions are the inequalities on the logits that each state's label demands.
                space = SPACES[method](exact, endless_conditions(exact.task, self.hypothesis.detailed))
                return OneBlockStage(self.backend, self.hypothesis, method, space, self.observations.margins[0])
        return None

    def extend_by_windows(self, checked: CheckResult) -> list[Evidence]:
        """Return the best proof so far, extended to the whole scope, if it has newly reached `sufficient_length`."""
        # All lengths up to `proof.length` are proved. `proof.reach` is the length to which the proof has been extended
        # without a separate margin bound for each length, or -1.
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
        # Past this length, the automaton gives some word a label for which the model has no output. The length is
        # `ENDLESS` if there is no such word.
        possible = self._one_block.space.model.conditions.length
        return self._one_block.advance(
            min(self._last_open(checked), possible if possible < ENDLESS else math.inf), budget
        )

    def bound(self, checked: CheckResult, rounds: int | None, budget: Budget) -> list[Evidence]:
        """If all words agree up to `scope.max_length`, try to prove longer ones by branch and bound.

        `rounds` limits the number of attempts, each of which has finer bounds and more splits than the last.
        """
        goal = int(min(self._last_open(checked), self.sufficient_length or MAX_BOUNDED, MAX_BOUNDED))
        is_due = self.scope.max_length <= checked.exact_length < goal and not checked.is_exact
        if not (is_due and self.can_prove):
            return []
        backend = for_long_words(self.backend, goal)
        return BoundsStage(backend, self.hypothesis, goal, self.observations.margins[0], rounds).advance(
            checked, budget
        )

    def pump(self, checked: CheckResult, seed: int, budget: Budget) -> list[Evidence]:
        """Search the words u v^k w, where v is a loop of the automaton, for a counterexample shorter than any known."""
        longest = int(min(self._last_open(checked), MAX_PUMPED))
        if longest <= max(SHORT_WORDS, checked.exact_length) or checked.is_exact:
            return []
        return pump(
            self.backend, self.hypothesis, checked.exact_length + 1, longest, budget, generator(seed, "pumping")
        )

    def _last_open(self, checked: CheckResult) -> float:
        """Return the greatest length in the scope that is less than that of every known wrong word."""
        return min([self.scope.limit, *(length - 1 for length in checked.differing)])
