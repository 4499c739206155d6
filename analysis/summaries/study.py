"""From a model to its heads' summaries, their test all together, and the states in their terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cachestate.analysis.summaries.chance import beats_chance
from cachestate.analysis.summaries.exact import exact_summary
from cachestate.analysis.summaries.level_sets import MAX_STATES, level_sets, untold
from cachestate.analysis.summaries.spelling import Joint, decisions, spelt
from cachestate.analysis.summaries.summary import UNNAMED, Summary
from cachestate.analysis.summaries.traces import trace_heads
from cachestate.analysis.summaries.trained import STRICT, USUAL, Bar, fitted_summaries
from cachestate.analysis.summaries.trial import Trial, draw_words, least_work
from cachestate.automata.machine import Automaton
from cachestate.base.budget import WORK_PER_SECOND, Budget
from cachestate.extractor.cascade.merging import Exhausted, NoGaps
from cachestate.extractor.survey import Merges, Survey
from cachestate.question.fast.scout import is_steep
from cachestate.question.runner import Reference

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
    runner: Reference,
    automaton: Automaton,
    fits: bool,
    survey: Survey,
    asked_length: int | None,
    seed: int,
    budget: Budget,
) -> Study:
    """Raises `Late` if the clock runs out."""
    if not runner.has_cache or not runner.question.length:
        return Study(left_out=["Summaries take a causal model that answers at its last token."])
    length = min(asked_length or USUAL_LENGTH, runner.question.length, MAX_LENGTH)
    if exact := _exact(runner, automaton, survey, budget):
        trial = _trial(runner, automaton, len(exact.summaries), min(length, survey.length), EXACT_WORK, seed, budget)
        if isinstance(trial, str):
            return replace(exact, left_out=[trial])
        summaries = [_with_figures(trial, summary) for summary in exact.summaries]
        if not _are_muddied(exact, summaries, runner, survey.merges):
            return _concluded(trial, summaries, exact.level_sets or {})

    quick = runner if is_steep(runner.network) else runner.rounded()
    trial = _trial(quick, automaton, sum(block.heads for block in runner.network.blocks), length, WORK, seed, budget)
    if isinstance(trial, str):
        return Study(left_out=[trial])
    bar = _bar(trial, fits)
    summaries = list(fitted_summaries(trial, runner, bar))
    if any(own.terms for own in summaries) and not beats_chance(trial, bar.copies, budget):
        summaries = [_left_to_chance(own) if own.terms else own for own in summaries]
    return _concluded(trial, summaries, {"decided_by": None, "length": length, "pairs": []})


def _trial(
    runner: Reference, automaton: Automaton, heads: int, length: int, work: float, seed: int, budget: Budget
) -> Trial | str:
    """Or why there can be none."""
    if least_work(runner, heads, length) > WORK:
        return "The heads are too many and too large to be tested."
    words, tested = draw_words(runner, automaton, heads, length, PASSES_SHARE * work, budget, seed)
    trial = Trial.of(runner, automaton, words, tested, budget.within(work=work), seed)
    if len(words) == tested or not trial.live[:, :tested].any():
        return "There are too few live words to test the heads on."
    return trial


def _concluded(trial: Trial, summaries: list[Summary], decisions: dict[str, Any]) -> Study:
    return Study(summaries, decisions | level_sets(trial, summaries), _all_replaced(trial, summaries))


def _are_muddied(exact: Study, summaries: Sequence[Summary], runner: Reference, merges: Merges | None) -> bool:
    """With noise in the weights, the classes also follow what no label depends on. Then formulas are fitted instead.

    Noise that was kept apart leaves heads with no formula of their own. Noise that was merged leaves idle heads.
    """
    if merges is None or any((block.out.weight == 0).any() for block in runner.network.blocks):  # noise leaves no 0
        return False
    return not exact.is_clean or (merges.widest > NOISE and any(own.figures["kept_without"] == 1 for own in summaries))


def _bar(trial: Trial, fits: bool) -> Bar:
    """The usual one if there is a state to explain: a small automaton fits, and it and the model both need memory."""
    is_small = fits and trial.automaton.states <= MAX_STATES
    is_used = 1 - trial.kept(dict.fromkeys(trial.heads, ())) >= STRICT.at_stake
    return USUAL if is_small and is_used and untold(trial) >= STRICT.at_stake else STRICT


def _left_to_chance(summary: Summary) -> Summary:
    text = f"it follows {summary.text}, which may be chance: the model is not seen to beat copies with shuffled weights"
    figures = {key: summary.figures[key] for key in ("explained", "kept", "kept_without")}
    return Summary(summary.head, UNNAMED, None, text, summary.length, figures=figures)


def _exact(runner: Reference, automaton: Automaton, survey: Survey, budget: Budget) -> Study | None:
    """None if the caches have no exact classes, or too many for the memory."""
    if survey.merges is None or not survey.length:
        return None
    try:
        traces = trace_heads(runner, min(survey.length, MAX_LENGTH), survey.merges.tolerance, budget)
    except (Exhausted, NoGaps):
        budget.keep_time()
        return None
    if not traces:
        return Study(level_sets={"decided_by": None, "pairs": []})
    found = []
    for trace in traces:
        budget.keep_time()
        found.append(exact_summary(trace))
    joint = Joint.of(found, automaton)
    is_clean = all(own.kind != "table" and own.is_own for own in found)
    return Study(list(spelt(found, joint)), decisions(joint, automaton, runner.question.shown_sink), is_clean=is_clean)


def _with_figures(trial: Trial, summary: Summary) -> Summary:
    head, terms = summary.head, summary.terms
    kept = {"kept": trial.kept({head: terms}), "kept_without": trial.kept({head: ()})}
    return replace(summary, figures=summary.figures | kept | {"explained": trial.explained(head, terms)})


def _all_replaced(trial: Trial, summaries: Sequence[Summary]) -> dict[str, Any]:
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
