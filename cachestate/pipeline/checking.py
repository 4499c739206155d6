"""Verifying a model against each machine that the user expects (a *specification*), and against the learned one.

A `Backend` computes the model's logits. Its *task* says how the model is read: the alphabet, the *readout* that turns
logits into a label, and the *scope*, all words up to a maximum length. A *hypothesis* is an automaton under test, and
the *observations* are the model's labels for all short words, which the learner collected. `Settings` holds these and
the other optional inputs of `verify`, and a `Schedule` divides the budget among its methods. `Fitted` holds the learned
automaton. A *proof* bounds the *margin*, the gap in logits to another label, on all words of a length.

Automata that agree over the whole scope are verified once. The *evidence* about one automaton, such as counterexamples
and proofs, is passed to the others, as far as they agree with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cachestate.automata.layered.cover import Covers
from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.processes.process import Pdfa
from cachestate.automata.processes.weighted import BeliefFilter
from cachestate.automata.spec import Spec
from cachestate.backends.backend import Backend
from cachestate.extractor.fitting import Fitted
from cachestate.pipeline.expectations import Expected
from cachestate.tasks.readout import Support
from cachestate.tasks.task import Task
from cachestate.util.budget import Budget
from cachestate.verification.counterexamples import confirm
from cachestate.verification.evidence import CheckResult, Covered, Evidence, Proved, Refuted
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.schedule import Schedule
from cachestate.verification.verifier import Settings, audited
from cachestate.verification.verify import verify


@dataclass(frozen=True)
class Checked:
    """The outcome of verifying one machine."""

    result: CheckResult
    task: Task  # the backend's, or one that leaves out the outputs (logits) that the machine's labels never name
    spec: Spec | None = None  # what gives each word's expected label; None if distributions were compared
    uses_observations: bool = True  # whether the verification started from the run's observations

    @property
    def hypothesis(self) -> Hypothesis | None:
        """The automaton whose labels were compared. None unless the specification has a full transition table."""
        return self.spec if isinstance(self.spec, Hypothesis) else None


def spec_of(task: Task, expected: Expected) -> Spec:
    """Return an expected machine that is compared by its labels, in the form that verification takes."""
    return expected.machine if isinstance(expected.machine, Spec) else Hypothesis.of(task, expected.automaton.minimal())


def check_alone(
    backend: Backend, expected: Expected, schedule: Schedule, settings: Settings, budget: Budget
) -> Checked:
    """Compare the model's labels with a machine that needs the model read in another way, and shares no evidence."""
    task = expected.task or backend.task
    spec, settings = spec_of(task, expected), replace(settings, observations=None, wants_proof=True)
    result = verify(backend.with_task(task), spec, task.scope, schedule, budget, settings)
    return Checked(result, task, spec, uses_observations=False)


def check_distribution(
    backend: Backend, machine: Automaton | Weighted, schedule: Schedule, settings: Settings, budget: Budget
) -> Checked:
    """Compare the model's next-symbol distributions with a machine's."""
    # A belief filter tracks a weighted automaton's distribution over hidden states along a word. A `Pdfa` is a
    # probabilistic deterministic finite automaton.
    process = BeliefFilter(machine) if isinstance(machine, Weighted) else Pdfa.of(machine)
    return Checked(verify(backend, process, backend.task.scope, schedule, budget, settings), backend.task)


def check_labels(
    backend: Backend,
    fitted: Fitted,
    expected: Sequence[Automaton],
    schedule: Schedule,
    settings: Settings,
    budget: Budget,
) -> tuple[Checked, list[Checked]]:
    """Compare the model's labels with the learned automaton's and with each expected one's.

    Return the outcome for the learned automaton, and a list of those for `expected`, in its order.
    """
    task, observations = backend.task, settings.observations
    # Whether the learned automaton was built to give exactly the observed labels. It was not if the learner ignored
    # some of them as the model's errors, or used a `proposal`: guessed labels for longer words.
    is_exact_fit = fitted.fit == "exact" and observations is not None and observations.proposal is None
    # `detailed` has the labels as read from the logits. `automaton` may reduce them to accept or reject (`_expected`).
    learned = Hypothesis.of(task, fitted.automaton, fitted.detailed, is_exact_fit)
    # The result that the user is shown is mainly about the last expected automaton. That goes first, since of each
    # group of agreeing automata only the first is verified.
    hypotheses = [*(_expected(task, automaton, fitted) for automaton in reversed(expected)), learned]
    groups = _groups(task, hypotheses)
    # Each group's relative share of the budget.
    weights = [1 if hypotheses[first] is learned else schedule.expected_weight for first in groups]

    results: dict[int, CheckResult] = {}  # by the first member of each group
    checked: dict[int, Checked] = {}
    for index, (first, members) in enumerate(groups.items()):
        hypothesis, is_expected = hypotheses[first], hypotheses[first] is not learned
        if hypotheses[members[-1]] is learned and is_exact_fit and task.accept is None:
            hypothesis = replace(hypothesis, is_exact_fit=True)
        others = [hypotheses[other].automaton for other in groups if other != first]
        # Words to run first, as likely counterexamples: where two automata differ, the model departs from one.
        suspects = [
            word for other in others if (word := task.distinguishing_word(hypothesis.automaton, other)) is not None
        ]
        suspects += [result.refutation.word for result in results.values() if result.refutation]  # found so far
        # A certificate is a proof that is saved to a file.
        group_settings = replace(settings, suspects=suspects, wants_proof=settings.wants_certificate or is_expected)
        part = budget.part(weights[index] / sum(weights[index:]))
        results[first] = verify(backend, hypothesis, task.scope, schedule, part, group_settings)
        if is_expected and (
            again := _on_named_outputs(backend, hypothesis, results[first], schedule, group_settings, part)
        ):
            checked |= {member: again for member in members if hypotheses[member] is not learned}

    for first, members in groups.items():
        elsewhere = [(hypotheses[other], result) for other, result in results.items() if other != first]
        evidence = [*results[first].evidence, *_transferred(backend, hypotheses[first], elsewhere)]
        result = audited(backend, evidence, task.scope)  # rechecks the counterexamples' logits, and combines it all
        checked = {member: Checked(result, task, hypotheses[member]) for member in members} | checked
    return checked[len(expected)], [checked[member] for member in reversed(range(len(expected)))]


def _expected(task: Task, automaton: Automaton, fitted: Fitted) -> Hypothesis:
    """Make the user's automaton a hypothesis.

    If the task names an output as `accept`, the model's label is a set of outputs, and a word is accepted if its set
    holds that one. A proof needs the sets, which the user's DFA lacks. If the learned automaton accepts the same words,
    the sets are taken from `fitted.detailed`, which is that automaton with sets as labels.
    """
    automaton = automaton.minimal()
    if task.accept is not None and task.distinguishing_word(task.with_user_labels(fitted.detailed), automaton) is None:
        return Hypothesis.of(task, automaton, fitted.detailed)
    return Hypothesis.of(task, automaton)


def _groups(task: Task, hypotheses: Sequence[Hypothesis]) -> dict[int, list[int]]:
    """Group the indices of hypotheses that agree over the whole scope, under the first index of each group."""

    def are_alike(one: Automaton, other: Automaton) -> bool:
        if one.is_partial or other.is_partial:  # leaving a word unlabelled is not the same as claiming a label for it
            return one == other
        starts_alike = not task.has_empty_word or one.label(()) == other.label(())
        return starts_alike and task.distinguishing_word(one, other) is None

    groups: dict[int, list[int]] = {}
    for index, hypothesis in enumerate(hypotheses):
        first = next((first for first in groups if are_alike(hypotheses[first].automaton, hypothesis.automaton)), index)
        groups.setdefault(first, []).append(index)
    return groups


def _on_named_outputs(
    backend: Backend,
    hypothesis: Hypothesis,
    result: CheckResult,
    schedule: Schedule,
    settings: Settings,
    budget: Budget,
) -> Checked | None:
    """If the model differs from a specification, verify it again on only the outputs that the specification names.

    This is for the readout `Support`, whose label is the set of outputs that may come next. Return None for any other
    readout, or if the model does not differ, or if the specification names every output.

    Agreement on all outputs implies agreement on some, so the evidence of agreement is kept, and the observed margins
    remain lower bounds. Trying all outputs first lets a model that agrees share one proof with the learned automaton.
    """
    task, observations = backend.task.restricted_to(hypothesis.automaton.labels), settings.observations
    if task is backend.task or not result.differing:  # the lengths at which some word differs
        return None
    assert isinstance(readout := task.readout, Support) and observations is not None
    observations = replace(
        observations,
        # `covers` wraps the observed labels (`behaviour`), from which `restricted` drops the unnamed outputs.
        covers=Covers(observations.behaviour.renamed(readout.restricted)),
        proposal=observations.proposal and observations.proposal.renamed(readout.restricted),
    )
    # Every word up to a result's `exact_length` agrees, and `Covered` records that as evidence.
    known: list[Evidence] = [Covered(min(result.exact_length, task.max_length), frozenset(), ())]
    known += [item for item in result.evidence if isinstance(item, Proved)]
    suspects = [item.word for item in result.evidence if isinstance(item, Refuted)]
    settings = replace(settings, observations=observations, known=known, suspects=suspects)
    again = verify(
        backend.with_task(task), replace(hypothesis, is_exact_fit=False), task.scope, schedule, budget, settings
    )
    return Checked(again, task, hypothesis)


def _transferred(
    backend: Backend, hypothesis: Hypothesis, others: Sequence[tuple[Hypothesis, CheckResult]]
) -> list[Evidence]:
    """Return what the results for other automata imply about `hypothesis`.

    Their counterexamples are tried on it. It also agrees with the model up to any length to which another automaton
    agrees with both.
    """
    evidence: list[Evidence] = []
    for other, result in others:
        evidence += confirm(backend, hypothesis, result.refutation.word if result.refutation else None)
        if not other.automaton.is_partial:  # a partial one leaves words unlabelled, which were never compared
            agreed = backend.task.agreed_length(hypothesis.automaton, other.automaton)
            evidence.append(Covered(min(result.exact_length, agreed), frozenset(), ()))
    return evidence
