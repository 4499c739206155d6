"""A stream's findings as evidence about the user's automaton, and what is done where a stream cannot settle that."""

import math
from functools import cached_property

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import live_moves
from cachestate.automata.ranking import words_by_end
from cachestate.automata.viterbi import Moves
from cachestate.base.budget import Budget
from cachestate.base.crew import Crew
from cachestate.extractor import rates
from cachestate.extractor.survey import Survey
from cachestate.extractor.tree.engine import Tree
from cachestate.extractor.tree.stream import LEAST_WORD_WORK, Stream
from cachestate.question.conditions import conditions_of, has_conditions
from cachestate.question.evidence import Covered, Evidence, Streamed
from cachestate.question.fast.scout import Scout


class Streaming:
    """A stream follows the live words of `detailed`, which has the readout's own labels.

    Up to the length `faithful`, agreeing with that is agreeing with `automaton`. Past it, and past a word on which
    the model departs from `detailed` alone, the model's own live words must be followed, as the tree does.
    """

    def __init__(
        self, scout: Scout, survey: Survey, automaton: Automaton, detailed: Automaton, faithful: int, crew: Crew
    ) -> None:
        self.scout, self.question, self.survey = scout, scout.exact.question, survey
        self.automaton, self.detailed, self.faithful, self.crew = automaton, detailed, faithful, crew
        self.margins: list[float] = []  # [length] as far as the stream has found all words to agree

    @cached_property
    def moves(self) -> Moves:
        return live_moves(self.detailed, self.question.sink)

    @cached_property
    def reach(self) -> int:
        """How far a stream can speak for the automaton."""
        if not self.survey.length or self.survey.behaviour.compare(self.detailed).counterexample is not None:
            return -1
        if self.question.sink is None:
            return self.faithful
        # At a state without a label, a stream would not notice that the model forbids a symbol.
        if not has_conditions(self.question) or self.detailed.is_partial:
            return -1
        return min(self.faithful, conditions_of(self.question, self.detailed).length)

    @cached_property
    def stream(self) -> Stream:
        return Stream(self.scout, self.detailed, self.moves, list(self.survey.margins), self.crew)

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.scout)

    def advance(self, goal: int, exact_length: int, budget: Budget) -> list[Evidence]:
        """Towards the length `goal`. Nothing is spent unless more can be found than that `exact_length` is exact."""
        beyond = max(exact_length, self.survey.length)
        if goal <= beyond or budget.is_spent():
            return []
        if len(words_by_end(self.moves, beyond + 1, budget.work * self.crew.pace / LEAST_WORD_WORK)) <= beyond + 1:
            return []
        found: list[Evidence] = []
        if self.reach > beyond:
            self.stream.advance(min(goal, self.reach), beyond, budget)
            found = self.evidence()
        if max(beyond, len(self.margins) - 1) >= self.reach < goal and self.question.sink is not None:
            found += self.by_tree(beyond, budget)
        return found

    def evidence(self) -> list[Evidence]:
        stream, wrong = self.stream, self.stream.wrong
        if stream.length == self.survey.length and wrong is None:
            return []
        self.margins = stream.margins
        least = min(stream.margins[self.survey.length + 1 :], default=math.inf)
        agreeing = Streamed(stream.length, frozenset(), (), least)
        if wrong is None:
            return [agreeing]
        length, word = len(wrong.first), self.question.spelt(wrong.first)
        self.scout.audit(word)
        refuted = rates.confirm(self.scout, self.automaton, word)
        if self.question.accept is None:
            return [Streamed(length, frozenset([length]), (stream.wrong_rate(),), least), *refuted]
        self.reach = stream.length
        return [agreeing, *refuted]

    def by_tree(self, beyond: int, budget: Budget) -> list[Evidence]:
        survey = self.tree.grow(budget)
        if survey.length <= beyond:
            return []
        covered, *refuted = rates.count(self.scout, survey.behaviour, self.automaton)
        assert isinstance(covered, Covered)
        return [Streamed(covered.length, covered.differing, covered.rows, survey.min_margin), *refuted]
