"""Run the interpretability analyses on a model and its extracted automaton, and collect their results.

The analyses are activation patching on a counterexample, swaps of key-value caches between prefixes, a formula (a
*summary*) for what each attention head reads, and probes for the state. A counterexample (`refutation`) is a word to
which model and automaton give different labels.

The *backend* runs the model, and `has_cache` says that the model is causal and answers at its last token. A *task* says
how words become tokens and how logits become labels. A `Budget` limits time and *work*, a count of arithmetic
operations. The *report* is the JSON output of `cachestate explain`, and the *page* is the HTML that shows it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from cachestate.automata.machine import Automaton
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.observations import Observations
from cachestate.interpret.activation_patching import patch_activations
from cachestate.interpret.cache_swap import swap_table
from cachestate.interpret.head_formulas.analysis import HeadAnalysis, analyse_heads
from cachestate.interpret.head_formulas.summary import Summary
from cachestate.interpret.probes import probe_table, separation, untrained_twin
from cachestate.interpret.sample import Sample, draw_sample
from cachestate.interpret.sentences import patching_sentences
from cachestate.models.transformer import Transformer
from cachestate.tasks.task import Task
from cachestate.util.budget import Budget, OutOfTime, generator, why_out_of_time
from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.util.thread_pools import evaluating
from cachestate.verification.evidence import CheckResult
from cachestate.verification.schedule import Schedule

ANALYSES_SHARE = 0.75  # of the remaining time; the rest is for rendering the page
# The report before any analysis has run. `HeadAnalysis` supplies the keys for the heads' summaries.
EMPTY_REPORT: dict[str, Any] = HeadAnalysis().report | {
    "wrong_word": None,  # the result of activation patching on the counterexample
    "probes": [],
    "separation": None,  # how far apart the residual stream keeps states that have the same label
    "swap": [],  # for each part of the cache, how often the labels follow the prefix from which it is swapped in
}


@dataclass(frozen=True)
class Comparison:
    """The automaton that the model is compared with, and how far the two agree."""

    automaton: Automaton
    checked: CheckResult  # the result of verifying the model against that automaton
    is_expected: bool  # True for the user's expected automaton, False for the extracted one
    task: Task  # how the model is read in this comparison; it may ignore logits for labels that the automaton lacks


@dataclass(frozen=True)
class AnalysisInputs:
    """The inputs to the analyses: a model, and the results of extracting an automaton from it."""

    model: Transformer
    backend: ReferenceBackend
    observations: Observations  # the model's labels on the words that the extraction examined
    automaton: Automaton  # the extracted automaton
    # Whether the extraction found a small automaton that gives those labels without merely listing the words.
    fits: bool
    hypothesis: Comparison  # the model against the user's expected automaton if any, or else the extracted one
    asked_length: int | None  # the greatest word length that the user asked for, if any


@dataclass(frozen=True)
class Findings:
    """The results of the analyses."""

    report: dict[str, Any]  # the keys that `explain` adds to the extraction's report
    summaries: list[Summary]  # one for each head that was analysed
    sample: Sample | None  # the words for the probes and plots, if the model can be probed
    stop_reason: str | None  # why an analysis was cut short, if one was; the page then skips its slow plots


@evaluating()  # turns off gradients and floating-point warnings
def analyse(inputs: AnalysisInputs, schedule: Schedule, seed: int, budget: Budget) -> Findings:
    """Run all analyses, the cheap ones first.

    An analysis that runs out of time, or that does not apply to the model, is omitted entirely. A note under the
    report's "left_out" key says why. `schedule` gives the sizes of the samples, and the most states to probe for.
    """
    backend, automaton, budget = inputs.backend, inputs.automaton, budget.part(ANALYSES_SHARE)
    left_out: list[str] = []
    report = dict(EMPTY_REPORT)

    @contextmanager
    def skip_if_out_of_time(what: str) -> Iterator[None]:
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
            max_words=schedule.probe_words,
            work=0 if INTERRUPT_REQUESTED.is_set() else budget.work,
        )
    else:
        left_out.append(
            "Swaps and probes need a causal model that answers at its last token, and words of at least one symbol."
        )
    with skip_if_out_of_time("The causes of the counterexample"):
        report["wrong_word"] = _patch_counterexample(inputs, budget, left_out)
    with skip_if_out_of_time("Cache swaps"):
        report["swap"] = swap_table(backend, automaton, generator(seed, "swapping"), budget)
    heads = HeadAnalysis()
    with skip_if_out_of_time("The heads' summaries"):
        heads = analyse_heads(
            backend, automaton, inputs.fits, inputs.observations, inputs.asked_length, schedule, seed, budget
        )
    left_out += heads.left_out
    if patching := report["wrong_word"]:
        # Patching names key-value heads and summaries name query heads. So the text quotes summaries only if each query
        # head has a key-value head of its own.
        has_own_keys = all(block.heads == block.kv_heads for block in backend.network.blocks)
        patching["text"] = patching_sentences(patching, heads.summaries if has_own_keys else [], backend.task.alphabet)
    if sample is not None and automaton.states > schedule.max_probed_states:
        left_out.append(f"Probes are left out past {schedule.max_probed_states} states.")
    elif sample is not None:
        with skip_if_out_of_time("Probes"):
            report["separation"] = separation(backend, automaton, sample, budget)
            twin = untrained_twin(inputs.model, seed, backend.device)  # the control: this architecture, random weights
            report["probes"] = probe_table(backend, automaton, sample, twin, budget)
    return Findings(
        report | heads.report | {"left_out": left_out},
        heads.summaries,
        sample,
        why_out_of_time() if budget.capped or INTERRUPT_REQUESTED.is_set() else None,  # the deadline, or Ctrl-C
    )


def _patch_counterexample(inputs: AnalysisInputs, budget: Budget, left_out: list[str]) -> dict[str, Any] | None:
    """Run activation patching on the counterexample, if there is one. A failure is noted in `left_out`."""
    refutation, backend = inputs.hypothesis.checked.refutation, replace(inputs.backend, task=inputs.hypothesis.task)
    if refutation is None or refutation.length > backend.task.max_length:  # a longer word is too slow to patch
        return None
    patching = (
        patch_activations(backend, inputs.hypothesis.automaton, refutation.word, budget) if backend.has_cache else None
    )
    if patching is None and len(refutation.word) > 1:
        left_out.append("Activation patching found no similar word whose cache corrects the counterexample's label.")
    return patching
