"""All analyses of one extraction."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from cachestate.analysis.heads import trace_heads
from cachestate.analysis.probes import probe_table, separation, untrained_twin
from cachestate.analysis.sample import Sample, draw_sample
from cachestate.analysis.summaries import level_sets, summarise
from cachestate.analysis.swap import swap_map
from cachestate.automata.machine import Automaton
from cachestate.base.budget import Budget, Late, generator
from cachestate.base.pools import evaluating
from cachestate.extractor.cascade.merging import Exhausted, NoGaps
from cachestate.extractor.survey import Survey
from cachestate.question.evidence import Standing
from cachestate.question.runner import Reference
from cachestate.transformer.model import Transformer

MAX_PROBED_STATES = 64  # with more, a sample has too few positions in each
MAX_SUMMARY_LENGTH = 64  # long enough to tell a count from that count modulo 40
ANALYSES_SHARE = 0.75  # of what --seconds has left; the rest is for the page
NOTHING_FOUND: dict[str, Any] = {"summaries": [], "level_sets": None, "probes": [], "separation": None, "swap": []}


@dataclass(frozen=True)
class Studied:
    """A model, the automaton that was extracted from it, and how far that holds."""

    model: Transformer
    runner: Reference
    survey: Survey
    automaton: Automaton
    standing: Standing
    statement: str


@dataclass(frozen=True)
class Findings:
    report: dict[str, Any]  # the keys that `explain` adds
    sample: Sample | None
    is_late: bool  # --seconds has cut an analysis short, so the page must be quick


@evaluating()
def analyse(studied: Studied, seed: int, budget: Budget) -> Findings:
    """The cheap analyses come first. One that --seconds cuts short is left out whole."""
    runner, automaton, budget = studied.runner, studied.automaton, budget.part(ANALYSES_SHARE)
    left_out: list[str] = []
    report = dict(NOTHING_FOUND)

    @contextmanager
    def in_time(what: str) -> Iterator[None]:
        try:
            yield
        except Late:
            left_out.append(f"{what} are left out, since --seconds ran out.")

    sample = None
    if runner.has_cache and runner.question.length:
        sample = draw_sample(runner, automaton, generator(seed, "probing"), work=budget.work)
    else:
        left_out.append(
            "Swaps and probes need a causal model that answers at its last token, and words of at least one symbol."
        )
    with in_time("The heads' summaries"):
        report |= _summaries(studied, budget, left_out)
    with in_time("Cache swaps"):
        report["swap"] = swap_map(runner, automaton, generator(seed, "swapping"), budget)
    if sample is not None and automaton.states > MAX_PROBED_STATES:
        left_out.append(f"Probes are left out past {MAX_PROBED_STATES} states.")
    elif sample is not None:
        with in_time("Probes"):
            report["separation"] = separation(runner, automaton, sample, budget)
            twin = untrained_twin(studied.model, seed, runner.device)
            with threadpool_limits(1):  # scikit-learn's small products are slower on two
                report["probes"] = probe_table(runner, automaton, sample, twin, budget)
    return Findings(report | {"left_out": left_out}, sample, budget.capped)


def _summaries(studied: Studied, budget: Budget, left_out: list[str]) -> dict[str, Any]:
    question, merges = studied.runner.question, studied.survey.merges
    if merges is None:
        left_out.append("This model's caches have no exact classes, so no formula is claimed for any head.")
        return {}
    length = min(studied.survey.length, MAX_SUMMARY_LENGTH)
    try:
        traces = trace_heads(studied.runner, length, merges.tolerance, budget)
    except (Exhausted, NoGaps):
        budget.keep_time()
        left_out.append("The heads' summaries are too many for --memory.")
        return {}
    summaries = []
    for trace in traces:
        budget.keep_time()
        summaries.append(summarise(trace, question.alphabet))
    sets = level_sets(summaries, studied.automaton, question.shown_sink)
    return {"summaries": [summary.to_dict() | {"length": length} for summary in summaries], "level_sets": sets}
