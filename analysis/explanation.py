"""All analyses of one extraction."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from cachestate.analysis.explain_page import explain_page
from cachestate.analysis.heads import trace_heads
from cachestate.analysis.probes import probe_table, separation, untrained_twin
from cachestate.analysis.sample import Sample, draw_sample
from cachestate.analysis.summaries import level_sets, summarise
from cachestate.analysis.swap import swap_map
from cachestate.automata.files import PathLike, write_whole
from cachestate.extractor.budget import Budget
from cachestate.extractor.cascade.engine import TIGHT
from cachestate.extractor.cascade.liveness import UNIT
from cachestate.extractor.cascade.sweep import Exhausted, NoGaps
from cachestate.extractor.cores import evaluating
from cachestate.extractor.result import Result

MAX_PROBED_STATES = 64
MAX_SUMMARY_LENGTH = 64


@dataclass(frozen=True, repr=False)
class Explanation:
    result: Result
    _findings: dict[str, Any]
    _sample: Sample | None

    @property
    def report(self) -> dict[str, Any]:
        """The extraction's report, with `summaries`, `level_sets`, `swap`, `probes`, `separation` and `left_out`."""
        return self.result.report | json.loads(json.dumps(self._findings))

    def save(self, path: PathLike) -> None:
        """Write the page."""
        with evaluating():
            write_whole(path, explain_page(self.result, self.report, self._sample))


@evaluating()
def explain(result: Result) -> Explanation:
    task, automaton, options = result._task, result.automaton, result._options
    budget, rng = Budget.of(None, options.memory, options.progress), np.random.default_rng(options.seed)
    findings: dict[str, Any] = {"summaries": [], "level_sets": None, "probes": [], "separation": None, "left_out": []}
    findings |= _summaries(result, budget)
    findings["swap"], sample = swap_map(task, automaton, rng), None
    if not task.causal or not task.length:
        findings["left_out"].append("Swaps and probes need a key-value cache, and words of at least one symbol.")
    else:
        sample = draw_sample(task, automaton, rng)
        if automaton.states > MAX_PROBED_STATES:
            findings["left_out"].append(f"Probes are left out past {MAX_PROBED_STATES} states.")
        else:
            findings["separation"] = separation(task, automaton, sample)
            with threadpool_limits(1):
                findings["probes"] = probe_table(
                    task, automaton, sample, untrained_twin(result._model, options.seed), budget
                )
    return Explanation(result, findings, sample)


def _summaries(result: Result, budget: Budget) -> dict[str, Any]:
    task, length = result._task, min(result._survey.behaviour.length, MAX_SUMMARY_LENGTH)
    if result.engine != "cascade":
        return {"left_out": ["This model's caches have no exact classes, so no formula is claimed for any head."]}
    try:
        traces = trace_heads(task, length, max(2 * UNIT * result.tolerance, TIGHT), budget)
    except (Exhausted, NoGaps):
        return {"left_out": ["The heads' summaries are too many for --memory."]}
    summaries = [summarise(trace, task.alphabet) for trace in traces]
    sets = level_sets(summaries, result.automaton, task.shown_sink)
    return {"summaries": [summary.to_dict() | {"length": length} for summary in summaries], "level_sets": sets}
