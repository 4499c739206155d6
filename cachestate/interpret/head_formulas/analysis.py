"""From a model to its heads' summaries, their test all together, and the states in their terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cachestate.automata.machine import Automaton
from cachestate.backends.mixed_precision import is_steep
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.merging import Exhausted, NoGaps
from cachestate.extractor.observations import Merges, Observations
from cachestate.interpret.head_formulas.descriptions import Joint, decisions, spelt
from cachestate.interpret.head_formulas.exact import exact_summary
from cachestate.interpret.head_formulas.intervention import Intervention, draw_words, least_work
from cachestate.interpret.head_formulas.level_sets import MAX_STATES, level_sets, untold
from cachestate.interpret.head_formulas.permutation_test import passes_permutation_test
from cachestate.interpret.head_formulas.summary import UNNAMED, Summary
from cachestate.interpret.head_formulas.traces import trace_heads
from cachestate.interpret.head_formulas.trained import STRICT, USUAL, Bar, fitted_summaries
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.verification.schedule import Schedule

MAX_LENGTH = 64  # long enough to tell a count from that count modulo 40
USUAL_LENGTH = 16  # of tested words, unless the user chose the range. With longer ones, more classes lack a donor.
WORK, EXACT_WORK = 40 * WORK_PER_SECOND, 4 * WORK_PER_SECOND  # for fitting formulas, and for only testing them
NOISE = 1e-6  # a merge that is wider than this, in steps from 0 to 1, is more than float64's rounding
PASSES_SHARE = 0.5  # of that is for forward passes


@dataclass(frozen=True)
class Study:
    summaries: list[Summary] = field(default_factory=list)
    level_sets: dict[str, Any] | None = None
    replaced: dict[str, Any] | None = None
    left_out: list[str] = field(default_factory=list)
    is_clean: bool = True  # False if a head's exact classes have no formula of their own

    @property
    def report(self) -> dict[str, Any]:
        rows = [summary.to_dict() for summary in self.summaries]
        return {"summaries": rows, "level_sets": self.level_sets, "replaced": self.replaced}


def study_heads(
    backend: ReferenceBackend,
    automaton: Automaton,
    fits: bool,
    observations: Observations,
    asked_length: int | None,
    schedule: Schedule,
    seed: int,
    budget: Budget,
) -> Study:
    """Raises `OutOfTime` if the clock runs out."""
    if not backend.has_cache or not backend.task.max_length:
        return Study(left_out=["Summaries take a causal model that answers at its last token."])
    length = min(asked_length or USUAL_LENGTH, backend.task.max_length, MAX_LENGTH)
    if exact := _exact(backend, automaton, observations, budget):
        trial = _trial(
            backend,
            automaton,
            len(exact.summaries),
            min(length, observations.length),
            EXACT_WORK,
            schedule,
            seed,
            budget,
        )
        if isinstance(trial, str):
            return replace(exact, left_out=[trial])
        summaries = [_with_figures(trial, summary) for summary in exact.summaries]
        if not _are_muddied(exact, summaries, backend, observations.merges):
            return _concluded(trial, summaries, exact.level_sets or {})

    quick = backend if is_steep(backend.network) else backend.in_float32()
    trial = _trial(
        quick, automaton, sum(block.heads for block in backend.network.blocks), length, WORK, schedule, seed, budget
    )
    if isinstance(trial, str):
        return Study(left_out=[trial])
    bar = _bar(trial, fits)
    summaries = list(fitted_summaries(trial, backend, bar))
    if any(own.terms for own in summaries) and not passes_permutation_test(trial, bar.copies, budget):
        summaries = [_left_to_chance(own) if own.terms else own for own in summaries]
    return _concluded(trial, summaries, {"decided_by": None, "length": length, "pairs": []})


def _trial(
    backend: ReferenceBackend,
    automaton: Automaton,
    heads: int,
    length: int,
    work: float,
    schedule: Schedule,
    seed: int,
    budget: Budget,
) -> Intervention | str:
    """Or why there can be none."""
    if least_work(backend, heads, length) > WORK:
        return "The heads are too many and too large to be tested."
    words, tested = draw_words(backend, automaton, heads, length, PASSES_SHARE * work, schedule, budget, seed)
    trial = Intervention.of(backend, automaton, words, tested, budget.within(work=work), seed)
    if len(words) == tested or not trial.live[:, :tested].any():
        return "There are too few live words to test the heads on."
    return trial


def _concluded(trial: Intervention, summaries: list[Summary], decisions: dict[str, Any]) -> Study:
    return Study(summaries, decisions | level_sets(trial, summaries), _all_replaced(trial, summaries))


def _are_muddied(exact: Study, summaries: Sequence[Summary], backend: ReferenceBackend, merges: Merges | None) -> bool:
    """With noise in the weights, the classes also follow what no label depends on. Then formulas are fitted instead.

    Noise that was kept apart leaves heads with no formula of their own. Noise that was merged leaves idle heads.
    """
    if merges is None or any((block.out.weight == 0).any() for block in backend.network.blocks):  # noise leaves no 0
        return False
    return not exact.is_clean or (merges.widest > NOISE and any(own.figures["kept_without"] == 1 for own in summaries))


def _bar(trial: Intervention, fits: bool) -> Bar:
    """The usual one if there is a state to explain: a small automaton fits, and it and the model both need memory."""
    is_small = fits and trial.automaton.states <= MAX_STATES
    is_used = 1 - trial.kept(dict.fromkeys(trial.heads, ())) >= STRICT.at_stake
    return USUAL if is_small and is_used and untold(trial) >= STRICT.at_stake else STRICT


def _left_to_chance(summary: Summary) -> Summary:
    text = f"it follows {summary.text}, which may be chance: the model is not seen to beat copies with shuffled weights"
    figures = {key: summary.figures[key] for key in ("explained", "kept", "kept_without")}
    return Summary(summary.head, UNNAMED, None, text, summary.length, figures=figures)


def _exact(backend: ReferenceBackend, automaton: Automaton, observations: Observations, budget: Budget) -> Study | None:
    """None if the caches have no exact classes, or too many for the memory."""
    if observations.merges is None or not observations.length:
        return None
    try:
        traces = trace_heads(backend, min(observations.length, MAX_LENGTH), observations.merges.tolerance, budget)
    except (Exhausted, NoGaps):
        budget.check_time()
        return None
    if not traces:
        return Study(level_sets={"decided_by": None, "pairs": []})
    found = []
    for trace in traces:
        budget.check_time()
        found.append(exact_summary(trace))
    joint = Joint.of(found, automaton)
    is_clean = all(own.kind != "table" and own.is_own for own in found)
    return Study(list(spelt(found, joint)), decisions(joint, automaton, backend.task.shown_sink), is_clean=is_clean)


def _with_figures(trial: Intervention, summary: Summary) -> Summary:
    head, terms = summary.head, summary.terms
    kept = {"kept": trial.kept({head: terms}), "kept_without": trial.kept({head: ()})}
    return replace(summary, figures=summary.figures | kept | {"explained": trial.explained(head, terms)})


def _all_replaced(trial: Intervention, summaries: Sequence[Summary]) -> dict[str, Any]:
    """Each head has a donor of its own. One without a formula gets any with that position and last symbol."""
    formulas = dict.fromkeys(trial.heads, ()) | {summary.head: summary.terms for summary in summaries}
    without = dict.fromkeys(trial.heads, ())
    return {
        "length": len(trial.labels),
        "words": trial.tested,
        "kept": trial.kept(formulas),
        "kept_without": trial.kept(without),
        "by_length": trial.kept_by_length(formulas),
        "by_length_without": trial.kept_by_length(without),
    }
