"""Run the interpretability analyses on a model and its extracted automaton, and collect their results.

Any model gets the *replacement* test: whether its answer, or *label*, stays when a prefix (and so its key-value cache)
is replaced with the shortest word that leads to the same state. A model whose weights cachestate can read also gets
activation patching on a counterexample, swaps of parts of the cache between prefixes, a formula (a *summary*) for each
attention head's output, and probes for the state. A counterexample (`refutation`) is a word to which model and
automaton give different labels.

The *backend* runs the model, and `has_cache` says that the model is causal and answers at its last token. A *task* says
how words become tokens and how logits become labels. A `Budget` limits time and *work*, a count of arithmetic
operations. The *report* is the JSON output of `cachestate explain`, and the *page* is the HTML that shows it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import live_states
from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.observations import Observations
from cachestate.interpret.activation_patching import patch_activations
from cachestate.interpret.cache_swap import swap_table
from cachestate.interpret.head_formulas.analysis import HeadAnalysis, analyse_heads
from cachestate.interpret.mechanism import mechanism
from cachestate.interpret.probes import probe_table, separation, untrained_twin
from cachestate.interpret.replacement import Symbols, labels_of, replace_caches
from cachestate.interpret.sample import Sample, draw_sample
from cachestate.interpret.sentences import patching_sentences
from cachestate.models.black_box import BlackBox
from cachestate.models.transformer import Transformer
from cachestate.tasks.task import Task
from cachestate.util.budget import Budget, OutOfTime, generator, why_out_of_time
from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.util.thread_pools import evaluating
from cachestate.verification.evidence import CheckResult
from cachestate.verification.schedule import Schedule

ANALYSES_SHARE = 0.75  # of the remaining time; the rest is for rendering the page
REPLACEMENT_SHARE = 0.15  # of the work, if the analyses of the weights follow
MAX_WRONG_WORDS = 10  # that are listed; `cachestate evaluate` collects more
# The report before any analysis has run. `HeadAnalysis` supplies the keys for the heads' summaries.
EMPTY_REPORT: dict[str, Any] = HeadAnalysis().report | {
    "mechanism": None,  # how the model computes its state, in two or three sentences
    "replacement": [],  # the results of the replacement test, for each length of prefix
    "wrong_words": [],  # a few words to which the model and the automaton give different labels
    "wrong_word": None,  # the result of activation patching on the counterexample
    "why_wrong": None,  # that result in words, or why there is none
    "probes": [],
    "separation": None,  # how far apart the residual stream keeps states that have the same label
    "swap": [],  # for each part of the cache, how often the labels follow the prefix from which it is swapped in
}
# The "live model" is a copy of the transformer that the page runs in the browser.
NO_WEIGHTS_NOTE = (
    "The live model and the analyses of its heads and activations are left out. They need weights that "
    "cachestate can convert, and one token for each symbol."
)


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

    model: Transformer | BlackBox
    backend: Backend  # a `ReferenceBackend` if the weights can be analysed
    definitive: Backend  # runs the model's own forward pass
    observations: Observations  # the model's labels on the words that the extraction examined
    automaton: Automaton  # the extracted automaton
    # Whether the extraction found a small automaton that gives those labels without merely listing the words.
    fits: bool
    hypothesis: Comparison  # the model against the user's expected automaton if any, or else the extracted one
    asked_length: int | None  # the greatest word length that the user asked for, if any


@dataclass
class Findings:
    """The results of the analyses, which each add theirs."""

    # The analyses' keys in the report, to which the extraction's keys are added later.
    report: dict[str, Any] = field(default_factory=lambda: EMPTY_REPORT | {"left_out": []})
    heads: HeadAnalysis = field(default_factory=HeadAnalysis)
    mechanism: list[str] = field(default_factory=list)  # the sentences of the report's entry of that name
    sample: Sample | None = None  # the words for the probes and plots, if the model can be probed
    stop_reason: str | None = None  # why an analysis was cut short, if one was; the page then skips its slow plots

    def leave_out(self, note: str) -> None:
        """Record a sentence that says what was not measured, and why."""
        self.report["left_out"].append(note)

    @contextmanager
    def unless_out_of_time(self, what: str) -> Iterator[None]:
        """Return a context that ends, with a note that `what` are left out, if the time runs out."""
        try:
            yield
        except OutOfTime:
            self.leave_out(f"{what} are left out, since {why_out_of_time()}.")


@evaluating()  # turns off gradients and floating-point warnings
def analyse(inputs: AnalysisInputs, schedule: Schedule, seed: int, budget: Budget) -> Findings:
    """Run all analyses that apply to the model, the cheap ones first.

    An analysis that runs out of time, or that does not apply, is omitted entirely. A note under the report's "left_out"
    key says why. `schedule` gives the sizes of the samples, and the most states to probe for.
    """
    findings, budget, hypothesis = Findings(), budget.part(ANALYSES_SHARE), inputs.hypothesis
    has_weights = isinstance(inputs.backend, ReferenceBackend)
    with findings.unless_out_of_time("The replacement of caches and further wrong words"):
        part = budget.work_share(REPLACEMENT_SHARE if has_weights else 1)
        backend, rng = inputs.backend.with_task(hypothesis.task), generator(seed, "replacing")
        replacement = replace_caches(backend, hypothesis.automaton, schedule.replaced_prefixes, rng, part)
        findings.report["replacement"] = replacement.rows
        findings.report["wrong_words"] = _confirmed(inputs, replacement.wrong[:MAX_WRONG_WORDS], budget)
    if isinstance(inputs.backend, ReferenceBackend):
        _analyse_weights(inputs, inputs.backend, schedule, seed, budget, findings)
    else:
        findings.leave_out(NO_WEIGHTS_NOTE)
    if budget.capped or INTERRUPT_REQUESTED.is_set():  # the deadline, or Ctrl-C
        findings.stop_reason = why_out_of_time()
    return findings


def _confirmed(inputs: AnalysisInputs, suspects: Sequence[Symbols], budget: Budget) -> list[dict[str, Any]]:
    """Return the report's "wrong_words": those `suspects` that the model's own forward pass gets wrong."""
    automaton, task = inputs.hypothesis.automaton, inputs.hypothesis.task
    labels = labels_of(inputs.definitive.with_task(task), suspects, budget)
    rows = (
        {"word": (w := task.decode(word)), "expected": automaton.label(w), "got": labels[word]} for word in suspects
    )
    return [row for row in rows if row["expected"] != row["got"]]


def _analyse_weights(
    inputs: AnalysisInputs, backend: ReferenceBackend, schedule: Schedule, seed: int, budget: Budget, findings: Findings
) -> None:
    """Add the results of the analyses that look inside the model to `findings`."""
    automaton, report = inputs.automaton, findings.report
    if backend.has_cache and backend.task.max_length:
        work, rng = 0 if INTERRUPT_REQUESTED.is_set() else budget.work, generator(seed, "probing")
        findings.sample = draw_sample(backend, automaton, rng, max_words=schedule.probe_words, work=work)
    else:
        findings.leave_out(
            "Swaps and probes need a causal model that answers at its last token, and words of at least one symbol."
        )
    refutation = inputs.hypothesis.checked.refutation
    # A word past the maximum length is too slow to patch.
    if backend.has_cache and refutation is not None and 1 < refutation.length <= backend.task.max_length:
        with findings.unless_out_of_time("The causes of the counterexample"):
            reader = backend.with_task(inputs.hypothesis.task)
            patching = patch_activations(reader, inputs.hypothesis.automaton, refutation.word, budget)
            report["why_wrong" if isinstance(patching, str) else "wrong_word"] = patching
    with findings.unless_out_of_time("Cache swaps"):
        report["swap"] = swap_table(backend, automaton, generator(seed, "swapping"), budget)
    with findings.unless_out_of_time("The heads' summaries"):
        findings.heads = analyse_heads(
            backend, automaton, inputs.fits, inputs.observations, inputs.asked_length, schedule, seed, budget
        )
    heads = findings.heads
    report |= heads.report | {"left_out": report["left_out"] + heads.left_out}
    if inputs.fits:  # `user_sink` is the label of the rejecting sink, and the live states are the others
        findings.mechanism = mechanism(heads, has_sink=not live_states(automaton, backend.task.user_sink).all())
        report["mechanism"] = " ".join(findings.mechanism) or None
    if report["wrong_word"]:
        # Patching names key-value heads and summaries name query heads. So the text quotes summaries only if each query
        # head has a key-value head of its own.
        summaries = heads.summaries if all(block.heads == block.kv_heads for block in backend.network.blocks) else []
        names = heads.state_terms.names if report["mechanism"] else {}  # short names for long formulas
        text = patching_sentences(report["wrong_word"], summaries, backend.task.alphabet, names)
        report["why_wrong"] = report["wrong_word"]["text"] = text
    if findings.sample is not None and automaton.states > schedule.max_probed_states:
        findings.leave_out(f"Probes are left out past {schedule.max_probed_states} states.")
    elif findings.sample is not None:
        assert isinstance(inputs.model, Transformer)
        with findings.unless_out_of_time("Probes"):
            report["separation"] = separation(backend, automaton, findings.sample, budget)
            twin = untrained_twin(inputs.model, seed, backend.device)  # the control: this architecture, random weights
            report["probes"] = probe_table(backend, automaton, findings.sample, twin, budget)
