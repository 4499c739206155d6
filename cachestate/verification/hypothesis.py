"""An automaton under test, in the two labellings that verification needs.

The *task* says how a model's logits become *labels*, its answers to words. A label may be the set of *outputs*
(tokens) that can come next. If the task names one output as `accept`, such as an end token, the user sees only whether
the set holds that output: "accept" or "reject". A symbol outside the set leads to the rejecting *sink*, whose label is
`task.sink`, or `task.user_sink` as the user sees it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cachestate.automata.compare import without_empty_word
from cachestate.automata.machine import Automaton
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.tasks.task import Task


@dataclass(frozen=True)
class Hypothesis(AutomatonSpec):
    """An automaton with the labels that the user sees, and the same machine with the labels that logits give.

    The first is `automaton` and the second is `detailed`. If the task has an `accept` output, `automaton` is a DFA,
    while `detailed` labels each state with a set of outputs. Otherwise they have the same labels. Proofs about the
    logits use `detailed`. The base class holds `automaton` and `sink`, the label of its sink.
    """

    detailed: Automaton = field(kw_only=True)
    # Whether it was built to give exactly the model's labels on all the words that it was learned from.
    is_exact_fit: bool = field(default=False, kw_only=True)

    @staticmethod
    def of(
        task: Task, automaton: Automaton, detailed: Automaton | None = None, is_exact_fit: bool = False
    ) -> Hypothesis:
        """Make a hypothesis.

        If the task has an `accept` output and `detailed` is not given, each state of the DFA is taken to allow just the
        symbols that can still lead to acceptance.
        """
        if detailed is None:
            detailed = automaton if task.accept is None else task.support_of(automaton)
        if not task.has_empty_word and detailed.labels[detailed.start] == task.sink:
            # The model gives the empty word no label. The start state's label is therefore removed, or it would put
            # every word in the sink.
            detailed = without_empty_word(detailed)
        return Hypothesis(automaton, task.user_sink, detailed=detailed, is_exact_fit=is_exact_fit)

    def provable_length(self, task: Task) -> int:
        """Return the word length up to which a model that agrees with `detailed` also agrees with `automaton`."""
        if task.accept is None:
            return task.max_length
        return task.agreed_length(task.with_user_labels(self.detailed), self.automaton)
