"""The model against a machine that it was expected to compute, by label or by number."""

from dataclasses import dataclass, field, replace
from typing import Any

from cachestate.automata.compare import isomorphism, opened
from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import Word, reachable
from cachestate.automata.paths import live_states
from cachestate.automata.processes.beliefs import belief_machine
from cachestate.automata.processes.likeness import counterparts
from cachestate.base.errors import LimitError
from cachestate.certifying import LARGEST_MARGIN
from cachestate.extractor.futures.distance import Distance, Measured
from cachestate.qualifiers import qualifiers_of, qualifiers_of_process
from cachestate.question.evidence import Agreement, Standing
from cachestate.question.fast.scout import Scout
from cachestate.question.options import Options
from cachestate.question.readout import Support
from cachestate.run import Held, Run
from cachestate.statement import about_expected, about_expected_chances

WORST_FIRST = "differs", "unsettled", "agrees"
BELIEFS_TO_A_STATE = 8  # are listed, at most, in the hope that they merge into as few states as were extracted


@dataclass(frozen=True)
class Expected:
    name: str  # as the statement calls it
    machine: Automaton | Weighted  # with the user's own states, on the question's alphabet
    by_number: bool = False  # whether its probabilities are compared, and not its labels


@dataclass(frozen=True)
class Verdict:
    """The model against a machine that it was expected to compute. The fields are those of the report's `expect`."""

    status: str  # "agrees", "differs" or "unsettled"
    isomorphic: bool  # the extracted automaton and the expected one
    checked_length: int  # every word up to here was compared
    counterexample: Word | None  # the shortest word known on which the model is wrong
    model_label: str | None = None
    expected_label: str | None = None
    reason: str | None = None  # why it is unsettled
    exact_length: int = field(default=-1, kw_only=True)
    certified_length: int | None = field(default=None, kw_only=True)
    statement: str = field(default="", kw_only=True, compare=False)
    agreement: list[Agreement] = field(default_factory=list, kw_only=True, compare=False, repr=False)
    certification: dict[str, Any] | None = field(default=None, kw_only=True, compare=False, repr=False)
    mapping: dict[int, str | int] | None = field(default=None, kw_only=True, compare=False)
    distance: Distance | None = field(default=None, kw_only=True, compare=False, repr=False)

    @property
    def ok(self) -> bool:
        return self.status == "agrees"


def worst(*verdicts: Verdict | None) -> Verdict:
    return min(filter(None, verdicts), key=lambda verdict: WORST_FIRST.index(verdict.status))


def verdict_by_label(run: Run, expected: Expected, held: Held) -> Verdict:
    standing, minimal, extracted = held.standing, held.subject.automaton, run.fitted.automaton
    assert isinstance(theirs := expected.machine, Automaton)
    if isinstance(readout := held.question.readout, Support) and readout.unscored:
        extracted = replace(extracted, labels=[label and readout.restricted(label) for label in extracted.labels])
    mapping = isomorphism(extracted if run.runner.question.has_empty else opened(extracted), theirs)
    is_defined = live_states(minimal, None)
    needed_length = max(length for state, length in reachable(minimal).items() if is_defined[state])
    word = "specified word" if minimal.is_partial else "word"
    qualifiers = qualifiers_of(run.scout, standing, word, held.question, run.is_by_cascade(standing))
    return replace(
        _verdict(standing, needed_length, None if mapping is None else _named(mapping, extracted, theirs)),
        statement=about_expected(standing, expected.name, int(is_defined.sum()), needed_length, qualifiers),
    )


def verdict_by_number(
    scout: Scout, expected: Expected, measured: Measured, extracted: Automaton | Weighted | None, options: Options
) -> Verdict:
    theirs = expected.machine
    needed_length = max(reachable(theirs.minimal()).values()) if isinstance(theirs, Automaton) else 0
    mapping = _by_likeness(extracted, theirs, options.tolerance) if isinstance(extracted, Automaton) else None
    qualifiers = qualifiers_of_process(scout, measured.standing)
    statement = about_expected_chances(measured, expected.name, options.tolerance, needed_length, qualifiers)
    return replace(_verdict(measured.standing, needed_length, mapping), statement=statement, distance=measured.distance)


def _verdict(standing: Standing, needed_length: int, mapping: dict[int, str | int] | None) -> Verdict:
    refuted = standing.refutation
    reason = None if refuted else _why_unsettled(standing, needed_length)
    return Verdict(
        status="unsettled" if reason else standing.status,
        isomorphic=mapping is not None,
        checked_length=standing.compared_length if refuted else standing.exact_length,
        counterexample=refuted.word if refuted else None,
        model_label=refuted.model_label if refuted else None,
        expected_label=refuted.automaton_label if refuted else None,
        reason=reason,
        exact_length=standing.exact_length,
        certified_length=None if standing.proof is None else standing.proof.length,
        agreement=standing.agreement,
        certification=None if standing.proof is None else certification_of(standing),
        mapping=mapping,
    )


def _by_likeness(extracted: Automaton, theirs: Automaton | Weighted, tolerance: float) -> dict[int, str | int] | None:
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
    """A start that `opened` added stands for the extracted automaton's own, if no word comes back to that."""
    names = theirs.names or range(theirs.states)
    start = mapping[extracted.start if extracted.start in mapping else extracted.states]
    return {state: names[mapping.get(state, start)] for state in range(extracted.states)}


def _why_unsettled(standing: Standing, needed_length: int) -> str | None:
    if standing.is_tied:
        return f"a word of {standing.tie} symbols is a near tie between two labels"
    if not standing.is_exact:
        return f"every word was compared only up to length {standing.exact_length} of {standing.max_length}"
    if needed_length > standing.max_length:
        return (
            f"the range is too short: some expected states take {needed_length} symbols to reach, "
            f"and it ends at {standing.max_length}"
        )
    return None


def certification_of(standing: Standing) -> dict[str, Any]:
    proof = standing.proof
    assert proof is not None
    margins = {length: min(margin, LARGEST_MARGIN) for length, margin in proof.margins.items()}
    lengths = [
        {"length": length, "status": standing.status_at(length), "margin": margins.get(length)}
        | ({"reason": reason} if (reason := standing.reason_at(length)) else {})
        for length in range(standing.max_length + 1)
    ]
    least = min((margins[length] for length in range(proof.length + 1)), default=None)
    found: dict[str, Any] = {"method": proof.method, "min_margin": least, "lengths": lengths}
    if proof.float32_margin is not None:
        holds = proof.float32_margin > 0
        found["float32"] = {"holds": holds, "min_margin": min(proof.float32_margin, LARGEST_MARGIN) if holds else None}
    return found
