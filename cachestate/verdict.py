"""The `Verdict`: how the model compares with a machine that it was expected to compute.

The *extracted*, or learned, automaton is the one that was found from the model alone. The expected machine is an
automaton, a weighted automaton, or a *world*: a machine given by its `rules` for legal moves, such as a game. A `Task`
says how the model's logits are read as *labels* (its answers on words), and whether the empty word gets one. A
`CheckResult` holds the evidence from comparing the model with one machine.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from cachestate.automata.compare import isomorphism, without_empty_word
from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import Word
from cachestate.automata.paths import live_states
from cachestate.automata.processes.beliefs import belief_machine
from cachestate.automata.processes.matching import counterparts
from cachestate.automata.runs import Runs
from cachestate.pipeline.certification import LARGEST_MARGIN
from cachestate.pipeline.checking import Checked
from cachestate.pipeline.claims import claim_of
from cachestate.pipeline.expectations import Expected
from cachestate.pipeline.run import Run
from cachestate.pipeline.statement import about_expected, counted
from cachestate.tasks.readout import Support
from cachestate.tasks.task import Task
from cachestate.util.errors import LimitError
from cachestate.verification.evidence import Agreement, CheckResult, Distance

WORST_FIRST = "differs", "unsettled", "agrees"
# The most *beliefs* (a weighted automaton's reachable distributions over hidden states) to list for each extracted
# state. It is above 1, since beliefs may be equivalent.
MAX_BELIEFS_PER_STATE = 8


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """How the model compares with a machine that it was expected to compute.

    The fields are the keys of `expect` in the JSON report. The *range* is the words of up to the run's `max_length`
    symbols.

    Attributes:
        status: "agrees" if the two agree on every word in range, "differs" if there is a counterexample, and otherwise
            "unsettled". Agreement on a range that is too short to reach every expected state is also "unsettled".
        isomorphic: Whether the extracted automaton is the expected one, up to the names of its states.
        checked_length: Every word of up to this many symbols was compared, whether or not the two agree on it.
        counterexample: The shortest known word on which the model is wrong, as a tuple of symbols; or None. It is also
            None past a million symbols.
        counterexample_runs: That word as blocks of symbols, each with its number of repetitions.
        all_lengths: Whether agreement is proved for every length.
        least_margins: For long words, the least `margin` (gap in logits to a wrong label) that a search has found among
            the lengths from each power of two to the next, with its word's `length`.
        counterexample_text: The model's whole input for that word, if each symbol stands for a piece of text or several
            tokens (as set by the option `task=`). Otherwise it is None.
        model_label: The model's label for the counterexample, or its next-symbol probabilities as text.
        expected_label: The same for the expected machine. With the option `labels="legal"`, which asks only that the
            model's top output be a legal move, it is the legal moves, joined by commas.
        state: The name of the state in which the counterexample ends, for a world or with `labels="legal"`.
        reason: Why the status is "unsettled"; None otherwise.
        exact_length: The two agree on every word of up to this many symbols. It is -1 if not even the empty word is
            known to agree.
        certified_length: The length up to which agreement was also proved. It is None if no proof was attempted.
        statement: The verdict in a few sentences.
        agreement: The share of words on which the two agree, at lengths past `exact_length`, as in `Result.agreement`.
        certification: The proof's `method`, its `min_margin` (the smallest gap in logits to a wrong label), and the
            status ("proved", "refuted" or "open") of each of the `lengths`. It is None if no proof was attempted.
        mapping: If `isomorphic`, a map from each extracted state to the expected state's name, or its number if it has
            no name.
        distance: How far the next-symbol probabilities are apart; None if labels were compared.
    """

    status: str
    isomorphic: bool
    checked_length: int
    counterexample: Word | None
    counterexample_runs: Runs | None = None
    all_lengths: bool = False
    least_margins: list[dict[str, float]] = field(default_factory=list, compare=False, repr=False)
    counterexample_text: str | None = None
    model_label: str | None = None
    expected_label: str | None = None
    state: str | None = None
    reason: str | None = None
    exact_length: int = -1
    certified_length: int | None = None
    statement: str = field(default="", compare=False)
    agreement: list[Agreement] = field(default_factory=list, compare=False, repr=False)
    certification: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    mapping: dict[int, str | int] | None = field(default=None, compare=False)
    distance: Distance | None = field(default=None, compare=False, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the status is "agrees"."""
        return self.status == "agrees"


def worst(*verdicts: Verdict | None) -> Verdict:
    """Return the verdict with the worst status, or the first of several such. Arguments that are None are skipped."""
    return min(filter(None, verdicts), key=lambda verdict: WORST_FIRST.index(verdict.status))


def verdict_of(run: Run, expected: Expected, checked: Checked) -> Verdict:
    """Make the verdict on one of a finished run's expected machines. `checked` is its comparison with the model."""
    # `claim` holds what is needed to put the result into words, and a refutation is the shortest counterexample.
    result, claim, learned = checked.result, claim_of(run, checked, expected), run.learned.machine
    refuted, states, mapping = result.refutation, None, None
    if checked.hypothesis is not None and expected.rules is None:
        # `hypothesis.automaton` is the expected automaton, minimised. Any absorbing state without a label is not
        # counted. A world gets no count, since minimising may have merged some of its states.
        states = int(live_states(checked.hypothesis.automaton, None).sum())
    if isinstance(learned, Automaton) and expected.compares_probabilities:
        mapping = _mapping_by_emissions(learned, expected.process, run.options.tolerance)
    # `expected.task` is set only if the expected machine needs its own way of reading labels from the logits, so that
    # it cannot be compared with the extracted automaton.
    elif isinstance(learned, Automaton) and expected.task is None:
        mapping = _mapping_by_labels(learned, expected.automaton, checked.task)
    reason = None if refuted else _why_unsettled(result, claim.needed_length)
    return Verdict(
        status="unsettled" if reason else result.status,
        isomorphic=mapping is not None,
        checked_length=result.compared_length if refuted else result.exact_length,
        counterexample=refuted.written if refuted else None,
        counterexample_runs=refuted.runs if refuted else None,
        all_lengths=result.all_lengths,
        least_margins=result.least_margins,
        counterexample_text=claim.input_text,
        model_label=refuted.model_label if refuted else None,
        expected_label=refuted.automaton_label if refuted else None,
        state=claim.state,
        reason=reason,
        exact_length=result.exact_length,
        certified_length=None if result.proof is None else result.certified_length,
        statement=about_expected(claim, expected.name, states),
        agreement=result.agreement,
        certification=None if result.proof is None else certification_of(result),
        mapping=mapping,
        distance=result.distance,
    )


def _mapping_by_labels(extracted: Automaton, expected: Automaton, task: Task) -> dict[int, str | int] | None:
    """Map each learned state to the name of its counterpart, if the two automata are isomorphic."""
    # The readout is the rule from logits to labels. With `Support`, a label is a set of output tokens, from which
    # `restricted` drops the `unscored` ones: those that the expected automaton never names.
    if isinstance(readout := task.readout, Support) and readout.unscored:
        labels = [label and readout.restricted(label) for label in extracted.labels]
        extracted = replace(extracted, labels=labels, emissions=None)
    mapping = isomorphism(extracted if task.has_empty_word else without_empty_word(extracted), expected)
    return None if mapping is None else _named(mapping, extracted, expected)


def _mapping_by_emissions(
    extracted: Automaton, expected: Automaton | Weighted, tolerance: float
) -> dict[int, str | int] | None:
    """Map each learned state to the name of its counterpart, or return None if there is no such map.

    Their *emissions* (next-symbol probabilities) must match within the tolerance. The counterparts in a weighted
    automaton are its beliefs.
    """
    if not extracted.emissions:
        return None
    try:
        machine = (
            belief_machine(expected, MAX_BELIEFS_PER_STATE * extracted.states)
            if isinstance(expected, Weighted)
            else expected
        )
    except LimitError:
        return None
    machine = machine if machine.minimal().states == machine.states else machine.minimal()
    mapping, names = counterparts(extracted, machine, tolerance), machine.names or range(machine.states)
    return None if mapping is None else {state: names[counterpart] for state, counterpart in mapping.items()}


def _named(mapping: dict[int, int], extracted: Automaton, expected: Automaton) -> dict[int, str | int]:
    """Replace the expected states in a mapping by their names.

    For a model that gives the empty word no label, `mapping` starts from an unlabelled copy of the extracted start
    state, numbered `extracted.states`. If no word returns to the original start state, `mapping` omits that state, and
    it is given the name of the copy's counterpart.
    """
    names = expected.names or range(expected.states)
    start = mapping[extracted.start if extracted.start in mapping else extracted.states]
    return {state: names[mapping.get(state, start)] for state in range(extracted.states)}


def _why_unsettled(result: CheckResult, needed_length: int) -> str | None:
    """Return why a result without a counterexample does not establish agreement, or None if it does.

    `needed_length` is the length at which words reach every expected state.
    """
    if result.is_tied:  # the label of some word of length `tie` depends on rounding
        return f"a word of {result.tie} symbols is a near tie between two labels"
    if not result.is_exact:
        limit = f" of {result.max_length}" if result.scope.limited_by else ", and the model takes any length"
        return f"every word was compared only up to length {result.exact_length}{limit}"
    if needed_length > result.scope.limit:
        return (
            f"the range is too short: some expected states take {counted(needed_length, 'symbol')} to reach, "
            f"and it ends at {result.max_length}"
        )
    return None


def certification_of(result: CheckResult) -> dict[str, Any]:
    """Return the report's `certification`: the proof's method, its smallest margin, and the status of each length."""
    proof = result.proof
    assert proof is not None
    # JSON has no infinity, so `LARGEST_MARGIN` stands for it. `proof.length` is the length up to which all is proved.
    margins = {length: min(margin, LARGEST_MARGIN) for length, margin in proof.margins.items()}
    least = proof.least_margin and min(proof.least_margin, LARGEST_MARGIN)
    lengths = [
        {
            "length": length,
            "status": result.status_at(length),
            "margin": margins.get(length, least if proof.covers(length) else None),
        }
        | ({"reason": reason} if (reason := result.reason_at(length)) else {})
        for length in range(result.max_length + 1)
    ]
    certification: dict[str, Any] = {"method": proof.method, "min_margin": least, "lengths": lengths}
    if proof.float32_margin is not None:  # a margin that also allows for float32 rounding
        holds = proof.float32_margin > 0
        certification["float32"] = {
            "holds": holds,
            "min_margin": min(proof.float32_margin, LARGEST_MARGIN) if holds else None,
        }
    return certification
