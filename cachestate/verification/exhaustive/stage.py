"""The verification stage that runs the exhaustive test, and turns its findings into evidence.

Verification tries several methods in turn, its *stages*. This one's test compares a model with an automaton, the
*hypothesis*, on every word up to a length. If labels say which symbols may come next, any other symbol leads to a
rejecting *sink*, and only the *live* words, which avoid it in the hypothesis, are run. Where agreement on those would
not imply agreement on all words, the stage instead runs every word whose symbols the model's own labels allow, in a
*prefix tree*.

The *backend* computes the model's logits, and its *task* says how they become labels; `task.sink` is the sink's label,
or None if labels forbid nothing. The *observations* are the labels (`behaviour`) of all short words, which are known
already. A *margin* is the gap in logits to another label. A budget limits time and *work*, which is counted in
multiplications. The evidence `Covered` says that every word up to a length was compared, and `Enumerated` adds their
smallest margin.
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
    """Keeps an exhaustive test between calls of `advance`, so that it can be continued with more budget.

    If the task names an `accept` token, the model's label is the set of tokens that may come next, and the user's
    automaton says only whether the set holds that one. So the test follows `hypothesis.detailed`, a version of the
    automaton with such sets as labels; without `accept`, the two are the same. Up to `valid_length`, agreeing with
    `detailed` implies agreeing with the user's automaton. The prefix tree takes over past that length, which is lowered
    if the model departs from `detailed`.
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
        # The test runs batches of prefixes, each extended by the same suffixes, of which there are at most this many.
        self.executor, self.max_suffixes = executor, max_suffixes
        self.max_length = max_length  # limits the prefix tree, since the hypothesis may be defined only this far
        # [length] the smallest margin, for the lengths at which the test has found all words to agree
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
            return self.hypothesis.provable_length(self.task)  # up to which `detailed` implies the user's labels
        # Agreement on live words extends to the others only if each label is a set of inequalities on the logits, its
        # *conditions*, and only up to the `length` within which no word reaches a state whose conditions cannot be
        # met. And at a state without a label (`is_partial`), the test would not notice a forbidden symbol.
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
        # Give up if the budget cannot pay for the next length even at the least work per word, in which case the list
        # of counts ends early. The executor runs batches, perhaps on a cluster, `pace` times as fast as one machine.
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

    def work_in_time(self, budget: Budget) -> float:
        """Return the work that the test could be given for the budget's remaining time, or 0 if it was never timed."""
        return (self.test.work_in_time(budget) or 0) / self.executor.pace if self.margins else 0

    def evidence(self) -> list[Evidence]:
        """Return what the test has found beyond the observations. A counterexample is run again at full precision."""
        test, wrong = self.test, self.test.wrong  # `wrong` has the differing words of the shortest length that has any
        if test.length == self.observations.length and wrong is None:
            return []
        self.margins = test.margins
        least = min(test.margins[self.observations.length + 1 :], default=math.inf)
        agreeing = Enumerated(test.length, differing=frozenset(), rows=(), min_margin=least)
        if wrong is None:
            return [agreeing]
        length, word = len(wrong.first), self.task.decode(wrong.first)
        self.backend.audit(word)  # raises if an approximation, such as float32, was too coarse on that word
        refuted = confirm(self.backend, self.hypothesis, word)
        if self.task.accept is None:
            rows = (test.wrong_rate(),)  # the share of words that agree, for each length that has wrong ones
            return [Enumerated(length, differing=frozenset([length]), rows=rows, min_margin=least), *refuted]
        self.valid_length = test.length  # the word departs from `detailed`, but perhaps not from the user's automaton
        return [agreeing, *refuted]

    def by_tree(self, beyond: int, budget: Budget) -> list[Evidence]:
        """Grow the prefix tree, and return its evidence if it gets past the length `beyond`."""
        observations = self.tree.grow(budget)
        if observations.length <= beyond:
            return []
        covered, *refuted = compare_observed(self.backend, observations.behaviour, self.hypothesis)
        assert isinstance(covered, Covered)
        return [Enumerated(covered.length, covered.differing, covered.rows, observations.min_margin), *refuted]
