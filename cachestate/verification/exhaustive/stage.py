"""A stream's findings as evidence about the user's automaton, and what is done where a stream cannot settle that."""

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
from cachestate.verification.exhaustive.planner import LEAST_WORD_WORK, ExhaustiveTest
from cachestate.verification.hypothesis import Hypothesis


class ExhaustiveStage:
    """A stream follows the live words of `detailed`, which has the readout's own labels.

    Up to the length `faithful`, agreeing with that is agreeing with `automaton`. Past it, and past a word on which
    the model departs from `detailed` alone, the model's own live words must be followed, as the tree does.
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
        self.margins: list[float] = []  # [length] as far as the stream has found all words to agree

    @cached_property
    def moves(self) -> Moves:
        return live_moves(self.detailed, self.task.sink)

    @cached_property
    def reach(self) -> int:
        """How far a stream can speak for the automaton."""
        if (
            not self.observations.length
            or self.observations.behaviour.compare(self.detailed).counterexample is not None
        ):
            return -1
        if self.task.sink is None:
            return self.hypothesis.provable_length(self.task)
        # At a state without a label, a stream would not notice that the model forbids a symbol.
        if not has_conditions(self.task) or self.detailed.is_partial:
            return -1
        return min(self.hypothesis.provable_length(self.task), conditions_of(self.task, self.detailed).length)

    @cached_property
    def stream(self) -> ExhaustiveTest:
        return ExhaustiveTest(
            self.backend, self.detailed, self.moves, list(self.observations.margins), self.executor, self.max_suffixes
        )

    @cached_property
    def tree(self) -> PrefixTree:
        return PrefixTree(self.backend, self.max_length)

    def advance(self, goal: int, exact_length: int, budget: Budget) -> list[Evidence]:
        """Towards the length `goal`. Nothing is spent unless more can be found than that `exact_length` is exact."""
        beyond = max(exact_length, self.observations.length)
        if goal <= beyond or budget.is_spent():
            return []
        if (
            len(count_by_end_state(self.moves, beyond + 1, budget.work * self.executor.pace / LEAST_WORD_WORK))
            <= beyond + 1
        ):
            return []
        found: list[Evidence] = []
        if self.reach > beyond:
            self.stream.advance(min(goal, self.reach), beyond, budget)
            found = self.evidence()
        if max(beyond, len(self.margins) - 1) >= self.reach < goal and self.task.sink is not None:
            found += self.by_tree(beyond, budget)
        return found

    def evidence(self) -> list[Evidence]:
        stream, wrong = self.stream, self.stream.wrong
        if stream.length == self.observations.length and wrong is None:
            return []
        self.margins = stream.margins
        least = min(stream.margins[self.observations.length + 1 :], default=math.inf)
        agreeing = Enumerated(stream.length, frozenset(), (), least)
        if wrong is None:
            return [agreeing]
        length, word = len(wrong.first), self.task.spelt(wrong.first)
        self.backend.audit(word)
        refuted = confirm(self.backend, self.hypothesis, word)
        if self.task.accept is None:
            return [Enumerated(length, frozenset([length]), (stream.wrong_rate(),), least), *refuted]
        self.reach = stream.length
        return [agreeing, *refuted]

    def by_tree(self, beyond: int, budget: Budget) -> list[Evidence]:
        observations = self.tree.grow(budget)
        if observations.length <= beyond:
            return []
        covered, *refuted = compare_observed(self.backend, observations.behaviour, self.hypothesis)
        assert isinstance(covered, Covered)
        return [Enumerated(covered.length, covered.differing, covered.rows, observations.min_margin), *refuted]
