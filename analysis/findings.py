"""All analyses of one extraction."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from cachestate.analysis.answers import why_wrong
from cachestate.analysis.mending import mend
from cachestate.analysis.probes import probe_table, separation, untrained_twin
from cachestate.analysis.sample import Sample, draw_sample
from cachestate.analysis.summaries.study import Study, study_heads
from cachestate.analysis.summaries.summary import Summary
from cachestate.analysis.swap import swap_map
from cachestate.automata.machine import Automaton
from cachestate.base.budget import Budget, Late, generator, why_late
from cachestate.base.interrupts import ASKED
from cachestate.base.pools import evaluating
from cachestate.extractor.survey import Survey
from cachestate.question.evidence import Standing
from cachestate.question.question import Question
from cachestate.question.runner import Reference
from cachestate.transformer.model import Transformer

MAX_PROBED_STATES = 64  # with more, a sample has too few positions in each
ANALYSES_SHARE = 0.75  # of what --seconds has left; the rest is for the page
NOTHING_FOUND: dict[str, Any] = Study().report | {"wrong_word": None, "probes": [], "separation": None, "swap": []}


@dataclass(frozen=True)
class Subject:
    """The automaton that the model is held against, and how far the two agree."""

    automaton: Automaton
    standing: Standing
    is_expected: bool  # whether it is the user's
    question: Question  # which may leave out outputs that the automaton never names


@dataclass(frozen=True)
class Studied:
    model: Transformer
    runner: Reference
    survey: Survey
    automaton: Automaton  # the extracted one
    fits: bool  # False if no small automaton does, or one does only by listing the words of a short range
    subject: Subject
    asked_length: int | None  # --max-length


@dataclass(frozen=True)
class Findings:
    report: dict[str, Any]  # the keys that `explain` adds
    summaries: list[Summary]
    sample: Sample | None
    late: str | None  # what has cut an analysis short; the page must then be quick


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
            left_out.append(f"{what} are left out, since {why_late()}.")

    sample = None
    if runner.has_cache and runner.question.length:
        sample = draw_sample(runner, automaton, generator(seed, "probing"), work=0 if ASKED.is_set() else budget.work)
    else:
        left_out.append(
            "Swaps and probes need a causal model that answers at its last token, and words of at least one symbol."
        )
    with in_time("The causes of the differing word"):
        report["wrong_word"] = _wrong_word(studied, budget, left_out)
    with in_time("Cache swaps"):
        report["swap"] = swap_map(runner, automaton, generator(seed, "swapping"), budget)
    study = Study()
    with in_time("The heads' summaries"):
        study = study_heads(runner, automaton, studied.fits, studied.survey, studied.asked_length, seed, budget)
    left_out += study.left_out
    if found := report["wrong_word"]:
        has_own_keys = all(block.heads == block.kv_heads for block in runner.network.blocks)
        found["text"] = why_wrong(found, study.summaries * has_own_keys, runner.question.alphabet)
    if sample is not None and automaton.states > MAX_PROBED_STATES:
        left_out.append(f"Probes are left out past {MAX_PROBED_STATES} states.")
    elif sample is not None:
        with in_time("Probes"):
            report["separation"] = separation(runner, automaton, sample, budget)
            twin = untrained_twin(studied.model, seed, runner.device)
            report["probes"] = probe_table(runner, automaton, sample, twin, budget)
    return Findings(
        report | study.report | {"left_out": left_out},
        study.summaries,
        sample,
        why_late() if budget.capped or ASKED.is_set() else None,
    )


def _wrong_word(studied: Studied, budget: Budget, left_out: list[str]) -> dict[str, Any] | None:
    refuted, runner = studied.subject.standing.refutation, replace(studied.runner, question=studied.subject.question)
    if refuted is None:
        return None
    found = mend(runner, studied.subject.automaton, refuted.word, budget) if runner.has_cache else None
    if found is None and len(refuted.word) > 1:
        left_out.append("No near word was found whose cache mends the word on which model and automaton differ.")
    return found
