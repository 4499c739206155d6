"""All analyses of one extraction."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from cachestate.automata.machine import Automaton
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.observations import Observations
from cachestate.interpret.activation_patching import patch_activations
from cachestate.interpret.cache_swap import swap_map
from cachestate.interpret.head_formulas.analysis import Study, study_heads
from cachestate.interpret.head_formulas.summary import Summary
from cachestate.interpret.probes import probe_table, separation, untrained_twin
from cachestate.interpret.sample import Sample, draw_sample
from cachestate.interpret.sentences import why_wrong
from cachestate.models.transformer import Transformer
from cachestate.tasks.task import Task
from cachestate.util.budget import Budget, OutOfTime, generator, why_out_of_time
from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.util.thread_pools import evaluating
from cachestate.verification.evidence import CheckResult
from cachestate.verification.schedule import Schedule

ANALYSES_SHARE = 0.75  # of what --seconds has left; the rest is for the page
NOTHING_FOUND: dict[str, Any] = Study().report | {"wrong_word": None, "probes": [], "separation": None, "swap": []}


@dataclass(frozen=True)
class Comparison:
    """The automaton that the model is held against, and how far the two agree."""

    automaton: Automaton
    checked: CheckResult
    is_expected: bool  # whether it is the user's
    task: Task  # which may leave out outputs that the automaton never names


@dataclass(frozen=True)
class Studied:
    model: Transformer
    backend: ReferenceBackend
    observations: Observations
    automaton: Automaton  # the extracted one
    fits: bool  # False if no small automaton does, or one does only by listing the words of a short range
    hypothesis: Comparison
    asked_length: int | None  # --max-length


@dataclass(frozen=True)
class Findings:
    report: dict[str, Any]  # the keys that `explain` adds
    summaries: list[Summary]
    sample: Sample | None
    late: str | None  # what has cut an analysis short; the page must then be quick


@evaluating()
def analyse(studied: Studied, schedule: Schedule, seed: int, budget: Budget) -> Findings:
    """The cheap analyses come first. One that --seconds cuts short is left out whole."""
    backend, automaton, budget = studied.backend, studied.automaton, budget.part(ANALYSES_SHARE)
    left_out: list[str] = []
    report = dict(NOTHING_FOUND)

    @contextmanager
    def in_time(what: str) -> Iterator[None]:
        try:
            yield
        except OutOfTime:
            left_out.append(f"{what} are left out, since {why_out_of_time()}.")

    sample = None
    if backend.has_cache and backend.task.max_length:
        sample = draw_sample(
            backend,
            automaton,
            generator(seed, "probing"),
            most=schedule.probe_words,
            work=0 if INTERRUPT_REQUESTED.is_set() else budget.work,
        )
    else:
        left_out.append(
            "Swaps and probes need a causal model that answers at its last token, and words of at least one symbol."
        )
    with in_time("The causes of the differing word"):
        report["wrong_word"] = _wrong_word(studied, budget, left_out)
    with in_time("Cache swaps"):
        report["swap"] = swap_map(backend, automaton, generator(seed, "swapping"), budget)
    study = Study()
    with in_time("The heads' summaries"):
        study = study_heads(
            backend, automaton, studied.fits, studied.observations, studied.asked_length, schedule, seed, budget
        )
    left_out += study.left_out
    if found := report["wrong_word"]:
        has_own_keys = all(block.heads == block.kv_heads for block in backend.network.blocks)
        found["text"] = why_wrong(found, study.summaries * has_own_keys, backend.task.alphabet)
    if sample is not None and automaton.states > schedule.max_probed_states:
        left_out.append(f"Probes are left out past {schedule.max_probed_states} states.")
    elif sample is not None:
        with in_time("Probes"):
            report["separation"] = separation(backend, automaton, sample, budget)
            twin = untrained_twin(studied.model, seed, backend.device)
            report["probes"] = probe_table(backend, automaton, sample, twin, budget)
    return Findings(
        report | study.report | {"left_out": left_out},
        study.summaries,
        sample,
        why_out_of_time() if budget.capped or INTERRUPT_REQUESTED.is_set() else None,
    )


def _wrong_word(studied: Studied, budget: Budget, left_out: list[str]) -> dict[str, Any] | None:
    refuted, backend = studied.hypothesis.checked.refutation, replace(studied.backend, task=studied.hypothesis.task)
    if refuted is None:
        return None
    found = (
        patch_activations(backend, studied.hypothesis.automaton, refuted.word, budget) if backend.has_cache else None
    )
    if found is None and len(refuted.word) > 1:
        left_out.append("No near word was found whose cache mends the word on which model and automaton differ.")
    return found
