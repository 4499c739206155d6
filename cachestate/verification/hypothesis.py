"""An automaton under test, in the two labellings that verification needs."""

from __future__ import annotations

from dataclasses import dataclass, field

from cachestate.automata.compare import without_empty_word
from cachestate.automata.machine import Automaton
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.tasks.task import Task


@dataclass(frozen=True)
class Hypothesis(AutomatonSpec):
    """An automaton with the labels that the user sees, and the same machine with the readout's own labels.

    The two differ only if the task has an `accept` output. Then `automaton` is a DFA, while `detailed` labels each
    state with a set of outputs. Proofs are about `detailed`.
    """

    detailed: Automaton = field(kw_only=True)
    is_exact_fit: bool = field(default=False, kw_only=True)  # it was built to equal the observations

    @staticmethod
    def of(
        task: Task, automaton: Automaton, detailed: Automaton | None = None, is_exact_fit: bool = False
    ) -> Hypothesis:
        """Make a hypothesis. By default a DFA is taken to allow just the symbols that can still lead to acceptance."""
        if detailed is None:
            detailed = automaton if task.accept is None else task.support_of(automaton)
        if not task.has_empty and detailed.labels[detailed.start] == task.sink:
            detailed = without_empty_word(detailed)  # a label that is never read must not make every word dead
        return Hypothesis(automaton, task.user_sink, detailed=detailed, is_exact_fit=is_exact_fit)

    def provable_length(self, task: Task) -> int:
        """Return the length up to which agreeing with `detailed` implies agreeing with `automaton`."""
        if task.accept is None:
            return task.max_length
        return task.agreed_length(task.with_user_labels(self.detailed), self.automaton)
