"""The `Verdict`: how the model compares with a machine that it was expected to compute."""

from dataclasses import dataclass, field, replace
from typing import Any

from cachestate.automata.compare import isomorphism, without_empty_word
from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import Word
from cachestate.automata.paths import live_states
from cachestate.automata.processes.beliefs import belief_machine
from cachestate.automata.processes.matching import counterparts
from cachestate.pipeline.certification import LARGEST_MARGIN
from cachestate.pipeline.checking import Checked
from cachestate.pipeline.claims import claim_of
from cachestate.pipeline.expectations import Expected
from cachestate.pipeline.run import Run
from cachestate.pipeline.statement import about_expected
from cachestate.tasks.readout import Support
from cachestate.tasks.task import Task
from cachestate.util.errors import LimitError
from cachestate.verification.evidence import Agreement, CheckResult, Distance

WORST_FIRST = "differs", "unsettled", "agrees"
BELIEFS_TO_A_STATE = 8  # are listed, at most, in the hope that they merge into as few states as were extracted


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The model against a machine that it was expected to compute. The fields are those of the report's `expect`."""

    status: str  # "agrees", "differs" or "unsettled"
    isomorphic: bool  # the extracted automaton and the expected one
    checked_length: int  # every word up to here was compared
    counterexample: Word | None  # the shortest word known on which the model is wrong
    model_label: str | None = None
    expected_label: str | None = None
    reason: str | None = None  # why it is unsettled
    exact_length: int = -1
    certified_length: int | None = None
    statement: str = field(default="", compare=False)
    agreement: list[Agreement] = field(default_factory=list, compare=False, repr=False)
    certification: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    mapping: dict[int, str | int] | None = field(default=None, compare=False)
    distance: Distance | None = field(default=None, compare=False, repr=False)

    @property
    def ok(self) -> bool:
        return self.status == "agrees"


def worst(*verdicts: Verdict | None) -> Verdict:
    return min(filter(None, verdicts), key=lambda verdict: WORST_FIRST.index(verdict.status))


def verdict_of(run: Run, expected: Expected, checked: Checked) -> Verdict:
    """Make the verdict on one of a run's expected machines."""
    result, claim, learned = checked.result, claim_of(run, checked, expected), run.learned.machine
    refuted, states, mapping = result.refutation, 0, None
    if checked.hypothesis is not None:
        states = int(live_states(checked.hypothesis.automaton, None).sum())
    if isinstance(learned, Automaton) and expected.compares_probabilities:
        mapping = _mapping_by_emissions(learned, expected.machine, run.options.tolerance)
    elif isinstance(learned, Automaton):
        mapping = _mapping_by_labels(learned, expected.automaton, checked.task)
    reason = None if refuted else _why_unsettled(result, claim.needed_length)
    return Verdict(
        status="unsettled" if reason else result.status,
        isomorphic=mapping is not None,
        checked_length=result.compared_length if refuted else result.exact_length,
        counterexample=refuted.word if refuted else None,
        model_label=refuted.model_label if refuted else None,
        expected_label=refuted.automaton_label if refuted else None,
        reason=reason,
        exact_length=result.exact_length,
        certified_length=None if result.proof is None else result.proof.length,
        statement=about_expected(claim, expected.name, states),
        agreement=result.agreement,
        certification=None if result.proof is None else certification_of(result),
        mapping=mapping,
        distance=result.distance,
    )


def _mapping_by_labels(extracted: Automaton, theirs: Automaton, task: Task) -> dict[int, str | int] | None:
    """Map each learned state to the name of its counterpart, if the two automata are isomorphic."""
    if isinstance(readout := task.readout, Support) and readout.unscored:
        labels = [label and readout.restricted(label) for label in extracted.labels]
        extracted = replace(extracted, labels=labels, emissions=None)
    mapping = isomorphism(extracted if task.has_empty else without_empty_word(extracted), theirs)
    return None if mapping is None else _named(mapping, extracted, theirs)


def _mapping_by_emissions(
    extracted: Automaton, theirs: Automaton | Weighted, tolerance: float
) -> dict[int, str | int] | None:
    """A process's states are those of its belief machine."""
    if not extracted.emissions:
        return None
    try:
        machine = (
            belief_machine(theirs, BELIEFS_TO_A_STATE * extracted.states) if isinstance(theirs, Weighted) else theirs
        )
    except LimitError:
        return None
    machine = machine if machine.minimal().states == machine.states else machine.minimal()
    found, names = counterparts(extracted, machine, tolerance), machine.names or range(machine.states)
    return None if found is None else {own: names[their] for own, their in found.items()}


def _named(mapping: dict[int, int], extracted: Automaton, theirs: Automaton) -> dict[int, str | int]:
    """A start that `without_empty_word` added stands for the extracted automaton's own, if no word comes back to that."""
    names = theirs.names or range(theirs.states)
    start = mapping[extracted.start if extracted.start in mapping else extracted.states]
    return {state: names[mapping.get(state, start)] for state in range(extracted.states)}


def _why_unsettled(result: CheckResult, needed_length: int) -> str | None:
    if result.is_tied:
        return f"a word of {result.tie} symbols is a near tie between two labels"
    if not result.is_exact:
        return f"every word was compared only up to length {result.exact_length} of {result.max_length}"
    if needed_length > result.max_length:
        return (
            f"the range is too short: some expected states take {needed_length} symbols to reach, "
            f"and it ends at {result.max_length}"
        )
    return None


def certification_of(result: CheckResult) -> dict[str, Any]:
    proof = result.proof
    assert proof is not None
    margins = {length: min(margin, LARGEST_MARGIN) for length, margin in proof.margins.items()}
    lengths = [
        {"length": length, "status": result.status_at(length), "margin": margins.get(length)}
        | ({"reason": reason} if (reason := result.reason_at(length)) else {})
        for length in range(result.max_length + 1)
    ]
    least = min((margins[length] for length in range(proof.length + 1)), default=None)
    found: dict[str, Any] = {"method": proof.method, "min_margin": least, "lengths": lengths}
    if proof.float32_margin is not None:
        holds = proof.float32_margin > 0
        found["float32"] = {"holds": holds, "min_margin": min(proof.float32_margin, LARGEST_MARGIN) if holds else None}
    return found
