"""From a model to its heads' summaries, their test all together, and the states in their terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cachestate.analysis.summaries.exact import exact_summary
from cachestate.analysis.summaries.level_sets import level_sets
from cachestate.analysis.summaries.spelling import Joint, decisions, spelt
from cachestate.analysis.summaries.summary import Summary
from cachestate.analysis.summaries.traces import trace_heads
from cachestate.analysis.summaries.trained import fitted_summaries
from cachestate.analysis.summaries.trial import Trial, draw_words, least_work
from cachestate.automata.machine import Automaton
from cachestate.base.budget import WORK_PER_SECOND, Budget, generator
from cachestate.extractor.cascade.merging import Exhausted, NoGaps
from cachestate.extractor.survey import Survey
from cachestate.question.fast.scout import is_steep
from cachestate.question.runner import Reference

MAX_LENGTH = 64  # long enough to tell a count from that count modulo 40
USUAL_LENGTH = 16  # of tested words, unless the user chose the range. With longer ones, more classes lack a donor.
WORK, EXACT_WORK = 40 * WORK_PER_SECOND, 4 * WORK_PER_SECOND  # for fitting formulas, and for only testing them
PASSES_SHARE = 0.5  # of that is for forward passes


@dataclass(frozen=True)
class Study:
    summaries: list[Summary] = field(default_factory=list)
    level_sets: dict[str, Any] | None = None
    replaced: dict[str, Any] | None = None
    left_out: list[str] = field(default_factory=list)

    @property
    def report(self) -> dict[str, Any]:
        rows = [summary.to_dict() for summary in self.summaries]
        return {"summaries": rows, "level_sets": self.level_sets, "replaced": self.replaced}


def study_heads(
    runner: Reference, automaton: Automaton, survey: Survey, asked_length: int | None, seed: int, budget: Budget
) -> Study:
    """Raises `Late` if the clock runs out."""
    if not runner.has_cache or not runner.question.length:
        return Study(left_out=["Summaries take a causal model that answers at its last token."])
    length = min(asked_length or USUAL_LENGTH, runner.question.length, MAX_LENGTH)
    study = _exact(runner, automaton, survey, budget)
    work = EXACT_WORK if study else WORK
    length = min(length, survey.length) if study else length
    quick = runner if study or is_steep(runner.network) else runner.rounded()
    heads = len(study.summaries) if study else sum(block.heads for block in runner.network.blocks)
    if least_work(quick, heads, length) > WORK:
        return replace(study or Study(), left_out=["The heads are too many and too large to be tested."])

    words, tested = draw_words(quick, automaton, heads, length, PASSES_SHARE * work, generator(seed, "summaries"))
    trial = Trial.of(quick, automaton, words, tested, budget.within(work=work), seed)
    if len(words) == tested or not trial.live[:, :tested].any():
        return replace(study or Study(), left_out=["There are too few live words to test the heads on."])
    if study is None:
        study = Study(list(fitted_summaries(trial, runner)), {"decided_by": None, "length": length, "pairs": []})
    else:
        study = replace(study, summaries=[_with_figures(trial, summary) for summary in study.summaries])
    sets = (study.level_sets or {}) | level_sets(trial, study.summaries)
    return replace(study, level_sets=sets, replaced=_all_replaced(trial, study.summaries))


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
    return Study(list(spelt(found, joint)), decisions(joint, automaton, runner.question.shown_sink))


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
