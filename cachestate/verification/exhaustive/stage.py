"""The verification stage that runs the exhaustive test, and turns its findings into evidence.

The test runs the words that are *live* in the hypothesis, which means that they have not entered its rejecting sink.
Where that cannot settle the comparison, the stage grows a prefix tree of the words that the model itself allows.
"""

import math
from functools import cached_property

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.paths import live_moves
from cachestate.automata.viterbi import Moves
from cachestate.backends.backend import Backend
from cachestate.extractor.observations import Observations
from cachestate.extractor.prefix_tree import PrefixTree
from cachestate.tasks.conditions import conditions_of, has_conditions
from cachestate.util.budget import Budget
from cachestate.util.executors import Executor
from cachestate.verification.counterexamples import compare_observed, confirm
from cachestate.verification.evidence import Covered, Enumerated, Evidence
from cachestate.verification.exhaustive.planner import MIN_WORD_WORK, ExhaustiveTest
from cachestate.verification.hypothesis import Hypothesis


class ExhaustiveStage:
    """Keeps an exhaustive test between stages, so that a later stage can continue it.

    The test follows `hypothesis.detailed`, whose labels are in the form that the readout produces. Up to the length
    `valid_length`, agreeing with that is the same as agreeing with the user's automaton. Past that length, or past a
    word on which the model departs from `detailed` alone, the prefix tree takes over.
    """

    def __init__(
        self,
        backend: Backend,
        observations: Observations,
        hypothesis: Hypothesis,
        executor: Executor,
        max_suffixes: int,
        max_length: int,
    ) -> None:
        self.backend, self.task, self.observations = backend, backend.task, observations
        self.hypothesis, self.detailed = hypothesis, hypothesis.detailed
        self.executor, self.max_suffixes = executor, max_suffixes
        self.max_length = max_length  # past it, the hypothesis says nothing about the specification
        # [length] the smallest margin, as far as the test has found all words to agree
        self.margins: list[float] = []

    @cached_property
    def moves(self) -> Moves:
        """The transitions and live states of `detailed`."""
        return live_moves(self.detailed, self.task.sink)

    @cached_property
    def valid_length(self) -> int:
        """The length up to which the test's findings hold for the user's automaton; -1 if they never do."""
        if (
            not self.observations.length
            or self.observations.behaviour.compare(self.detailed).counterexample is not None
        ):
            return -1
        if self.task.sink is None:
            return self.hypothesis.provable_length(self.task)
        # At a state without a label, the test would not notice that the model forbids a symbol.
        if not has_conditions(self.task) or self.detailed.is_partial:
            return -1
        return min(self.hypothesis.provable_length(self.task), conditions_of(self.task, self.detailed).length)

    @cached_property
    def test(self) -> ExhaustiveTest:
        """The exhaustive test, which starts after the observed words."""
        return ExhaustiveTest(
            self.backend, self.detailed, self.moves, list(self.observations.margins), self.executor, self.max_suffixes
        )

    @cached_property
    def tree(self) -> PrefixTree:
        """The prefix tree of the words that the model allows."""
        return PrefixTree(self.backend, self.max_length)

    def advance(self, goal: int, exact_length: int, budget: Budget) -> list[Evidence]:
        """Continue towards the length `goal`, and return the evidence.

        Nothing is spent unless the budget reaches past `exact_length`, up to which the model is known to agree.
        """
        beyond = max(exact_length, self.observations.length)
        if goal <= beyond or budget.is_spent():
            return []
        if (
            len(count_by_end_state(self.moves, beyond + 1, budget.work * self.executor.pace / MIN_WORD_WORK))
            <= beyond + 1
        ):
            return []
        evidence: list[Evidence] = []
        if self.valid_length > beyond:
            self.test.advance(min(goal, self.valid_length), beyond, budget)
            evidence = self.evidence()
        if max(beyond, len(self.margins) - 1) >= self.valid_length < goal and self.task.sink is not None:
            evidence += self.by_tree(beyond, budget)
        return evidence

    def evidence(self) -> list[Evidence]:
        """Return what the test has found beyond the observations, with its counterexample confirmed."""
        test, wrong = self.test, self.test.wrong
        if test.length == self.observations.length and wrong is None:
            return []
        self.margins = test.margins
        least = min(test.margins[self.observations.length + 1 :], default=math.inf)
        agreeing = Enumerated(test.length, frozenset(), (), least)
        if wrong is None:
            return [agreeing]
        length, word = len(wrong.first), self.task.decode(wrong.first)
        self.backend.audit(word)
        refuted = confirm(self.backend, self.hypothesis, word)
        if self.task.accept is None:
            return [Enumerated(length, frozenset([length]), (test.wrong_rate(),), least), *refuted]
        self.valid_length = test.length
        return [agreeing, *refuted]

    def by_tree(self, beyond: int, budget: Budget) -> list[Evidence]:
        """Grow the prefix tree, and return its evidence if it gets past the length `beyond`."""
        observations = self.tree.grow(budget)
        if observations.length <= beyond:
            return []
        covered, *refuted = compare_observed(self.backend, observations.behaviour, self.hypothesis)
        assert isinstance(covered, Covered)
        return [Enumerated(covered.length, covered.differing, covered.rows, observations.min_margin), *refuted]
