"""Find and test a formula for what each attention head computes, and describe the automaton's states by the formulas.

A formula is made of *terms*, such as counts or earlier symbols. A head's formula with its test results is its
*summary*. The *cascade* extracts the automaton exactly, by merging prefixes with equal key-value caches into *classes*.
If it succeeded, the formulas are derived from those, and hold on every word. Otherwise they are fitted to sampled
words, and count only if a permutation test sets the model apart from copies of itself with shuffled weights.

Either way, formulas are tested by resample ablation, first one head at a time and then all heads together. This
replaces a head's output with its output on another prefix that has the same position, last symbol and values of the
terms. An `Intervention` holds the sampled words, of which `test_count` are held out, and computes these metrics:

- `kept`: the share of the model's answers (*labels*) that the ablation leaves unchanged.
- `kept_without`: the same share if only the position and the last symbol are matched.
- `explained`: the share of the variance in the head's output, at a given position and last symbol, that the terms
  explain.

*Work* is the budget's unit, about one multiplication. A *live* word is one that has not entered the automaton's
rejecting sink, whose label is `user_sink`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cachestate.automata.machine import Automaton
from cachestate.backends.mixed_precision import is_steep
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.merging import BudgetExhausted, NoClusters
from cachestate.extractor.observations import MergeStatistics, Observations
from cachestate.interpret.head_formulas.descriptions import JointTable, decisions, exact_summaries
from cachestate.interpret.head_formulas.exact import exact_formula
from cachestate.interpret.head_formulas.intervention import Head, Intervention, draw_words, min_work
from cachestate.interpret.head_formulas.level_sets import MAX_STATES, StateTerms, history_dependence, level_sets
from cachestate.interpret.head_formulas.permutation_test import passes_permutation_test
from cachestate.interpret.head_formulas.summary import UNNAMED, Summary
from cachestate.interpret.head_formulas.traces import trace_heads
from cachestate.interpret.head_formulas.trained import DEFAULT_CRITERIA, STRICT_CRITERIA, Criteria, fitted_summaries
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.verification.schedule import Schedule

MAX_LENGTH = 64  # the longest words that are analysed; enough to tell a count from that count modulo 40
# The length of the test words, unless the user chose one. With longer words, more prefixes have no matching prefix to
# resample from.
DEFAULT_LENGTH = 16
WORK, EXACT_WORK = 40 * WORK_PER_SECOND, 4 * WORK_PER_SECOND  # for fitting formulas; for only testing exact ones
# The cascade merges activation vectors that are nearly equal. If they lie further apart than this, in the units of the
# residual stream, they differ by noise in the weights, and not only by float64 rounding.
NOISE = 1e-6
PASSES_SHARE = 0.5  # the share of WORK or EXACT_WORK that is for forward passes


@dataclass(frozen=True)
class HeadAnalysis:
    """The results for all heads of a model."""

    summaries: list[Summary] = field(default_factory=list)
    level_sets: dict[str, Any] | None = None  # the automaton's states as rules over the formulas' values
    replaced: dict[str, Any] | None = None  # the resample ablation of all heads at once
    left_out: list[str] = field(default_factory=list)  # a note for each step that was skipped
    state_terms: StateTerms = field(default_factory=StateTerms)  # the terms of those rules, with their short names
    idle: list[Head] = field(default_factory=list)  # the heads whose output, by the weights, never reaches the logits
    # `_exact_analysis` sets it to False if some head's classes fit no formula, or only a formula that earlier layers
    # compute. Only `_is_dominated_by_noise` reads it, and `_finish` does not carry it over.
    is_clean: bool = True

    @property
    def report(self) -> dict[str, Any]:
        """The keys that these results add to the JSON report."""
        rows = [summary.to_dict() for summary in self.summaries]
        idle = [{"block": block, "head": head} for block, head in self.idle]
        return {"summaries": rows, "idle_heads": idle, "level_sets": self.level_sets, "replaced": self.replaced}


def analyse_heads(
    backend: ReferenceBackend,
    automaton: Automaton,
    fits: bool,
    observations: Observations,
    asked_length: int | None,
    schedule: Schedule,
    seed: int,
    budget: Budget,
) -> HeadAnalysis:
    """Find and test a formula for each head.

    Args:
        backend: Runs the model in float64.
        automaton: The extracted automaton.
        fits: Whether the model follows that automaton but for rare errors. If not, fitted formulas must meet stricter
            criteria.
        observations: The model's labels on all words up to `observations.length`. Its `merges` holds the cascade's
            statistics, and is None unless the cascade found exact classes.
        asked_length: The `max_length` option, if the user gave it.
        schedule: Gives the numbers of words to sample.
        seed: Seeds all sampling.
        budget: Limits the time, work and memory.

    Raises:
        OutOfTime: If the budget's time runs out.
    """
    if not backend.has_cache or not backend.task.max_length:
        return HeadAnalysis(left_out=["Formulas for the heads need a causal model that answers at its last token."])
    length = min(asked_length or DEFAULT_LENGTH, backend.task.max_length, MAX_LENGTH)
    if exact := _exact_analysis(backend, automaton, observations, budget):
        intervention = _prepare_intervention(
            backend,
            automaton,
            len(exact.summaries),
            min(length, observations.length),
            EXACT_WORK,
            schedule,
            seed,
            budget,
        )
        if isinstance(intervention, str):
            return replace(exact, left_out=[intervention])
        summaries = [_with_metrics(intervention, summary) for summary in exact.summaries]
        if not _is_dominated_by_noise(exact, summaries, backend, observations.merges):
            finished = _finish(intervention, summaries, exact.level_sets or {}, min(observations.length, MAX_LENGTH))
            return replace(finished, idle=exact.idle)

    # A steep model has weights so large that float32 is unreliable.
    fast_backend = backend if is_steep(backend.network) else backend.in_float32()
    intervention = _prepare_intervention(
        fast_backend,
        automaton,
        sum(block.heads for block in backend.network.blocks),
        length,
        WORK,
        schedule,
        seed,
        budget,
    )
    if isinstance(intervention, str):
        return HeadAnalysis(left_out=[intervention])
    criteria = _criteria(intervention, fits)
    summaries = list(fitted_summaries(intervention, backend, criteria))
    if any(summary.terms for summary in summaries) and not passes_permutation_test(
        intervention, criteria.copies, budget
    ):
        summaries = [_marked_as_chance(summary) if summary.terms else summary for summary in summaries]
    state_entries = {"decided_by": None, "length": length, "pairs": list[Any]()}
    return _finish(intervention, summaries, state_entries, min(backend.task.max_length, MAX_LENGTH))


def _prepare_intervention(
    backend: ReferenceBackend,
    automaton: Automaton,
    heads: int,
    length: int,
    work: float,
    schedule: Schedule,
    seed: int,
    budget: Budget,
) -> Intervention | str:
    """Draw words and record the heads' outputs on them, or return a note that says why that cannot be done."""
    if min_work(backend, heads, length) > WORK:
        return "The heads are too many and too large to be tested."
    words, test_count = draw_words(backend, automaton, heads, length, PASSES_SHARE * work, schedule, budget, seed)
    intervention = Intervention.of(backend, automaton, words, test_count, budget.within(work=work), seed)
    if len(words) == test_count or not intervention.live[:, :test_count].any():
        return "There are too few live words to test the heads on."
    return intervention


def _finish(
    intervention: Intervention, summaries: list[Summary], state_entries: dict[str, Any], longest: int
) -> HeadAnalysis:
    """Add the rules for the states, and the ablation of all heads at once, to the summaries.

    `state_entries` has the report's entries that only exact formulas can fill. "decided_by" says whether the formulas
    determine the automaton's state, and "pairs" lists the heads that tell each pair of states apart. The rules'
    terms are checked on all words of up to `longest` symbols.
    """
    rules, terms = level_sets(intervention, summaries, longest)
    return HeadAnalysis(summaries, state_entries | rules, _ablate_all_heads(intervention, summaries), state_terms=terms)


def _is_dominated_by_noise(
    exact: HeadAnalysis, summaries: Sequence[Summary], backend: ReferenceBackend, merges: MergeStatistics | None
) -> bool:
    """Return whether noise in the weights has spoilt the exact classes, so that formulas should be fitted instead.

    With noise, the classes also reflect differences that no label depends on. If the cascade kept such vectors apart,
    some head has no formula of its own. If it merged them, the largest distance between merged vectors (`widest`)
    exceeds `NOISE`, and there is a head whose ablation changes no label.
    """
    # Noise would leave no weight at exactly 0, so a model with such a weight has no noise.
    if merges is None or any((block.out.weight == 0).any() for block in backend.network.blocks):
        return False
    return not exact.is_clean or (
        merges.widest > NOISE and any(summary.metrics["kept_without"] == 1 for summary in summaries)
    )


def _criteria(intervention: Intervention, fits: bool) -> Criteria:
    """Return the default criteria for accepting a formula if the heads appear to track a state, else the strict ones.

    That takes three things. An automaton of at most `MAX_STATES` states fits the model. Ablating all heads with no
    formulas changes the label on enough prefixes. And on enough prefixes, the position and the last symbol do not
    predict the automaton's state. "Enough" is a share of at least `STRICT_CRITERIA.min_loss`.
    """
    is_small = fits and intervention.automaton.states <= MAX_STATES
    is_used = 1 - intervention.kept(dict.fromkeys(intervention.heads, ())) >= STRICT_CRITERIA.min_loss
    return (
        DEFAULT_CRITERIA
        if is_small and is_used and history_dependence(intervention) >= STRICT_CRITERIA.min_loss
        else STRICT_CRITERIA
    )


def _marked_as_chance(summary: Summary) -> Summary:
    """Withdraw a formula because the model failed the permutation test. Its text and test results are kept."""
    text = (
        f"it follows {summary.text}, which may be chance: "
        "a permutation test does not show that the model beats copies of itself with shuffled weights"
    )
    metrics = {key: summary.metrics[key] for key in ("explained", "kept", "kept_without")}
    # UNNAMED is the kind of summary for a head that has no accepted formula.
    return Summary(summary.head, UNNAMED, None, text, summary.length, metrics=metrics)


def _exact_analysis(
    backend: ReferenceBackend, automaton: Automaton, observations: Observations, budget: Budget
) -> HeadAnalysis | None:
    """Derive formulas from the cascade's classes. Return None if there are none, or too many for the memory."""
    if observations.merges is None or not observations.length:
        return None
    try:
        # A trace is one head's behaviour on all words, as a transducer over the classes.
        traces = trace_heads(backend, min(observations.length, MAX_LENGTH), observations.merges.tolerance, budget)
    except (BudgetExhausted, NoClusters):
        budget.check_time()
        return None
    heads = {(index, head) for index, block in enumerate(backend.network.blocks) for head in range(block.heads)}
    idle = sorted(heads - {(trace.block, trace.head) for trace in traces})
    if not traces:
        return HeadAnalysis(level_sets={"decided_by": None, "pairs": []}, idle=idle)
    formulas = []
    for trace in traces:
        budget.check_time()
        formulas.append(exact_formula(trace))
    joint = JointTable.of(formulas, automaton)  # which values of the formulas occur together with which states
    # The kind "table" means that no formula fits.
    is_clean = all(formula.kind != "table" and formula.is_computed_by_head for formula in formulas)
    summaries = list(exact_summaries(formulas, joint))
    return HeadAnalysis(summaries, decisions(joint, automaton, backend.task.user_sink), idle=idle, is_clean=is_clean)


def _with_metrics(intervention: Intervention, summary: Summary) -> Summary:
    """Add the results of resample ablation to an exact summary."""
    head, terms = summary.head, summary.terms
    kept = {"kept": intervention.kept({head: terms}), "kept_without": intervention.kept({head: ()})}
    return replace(summary, metrics=summary.metrics | kept | {"explained": intervention.explained(head, terms)})


def _ablate_all_heads(intervention: Intervention, summaries: Sequence[Summary]) -> dict[str, Any]:
    """Resample all heads at once, both with and without matching their formulas.

    Each head draws its replacement prefixes independently. For a head without a formula, only the position and the last
    symbol are matched.
    """
    formulas = dict.fromkeys(intervention.heads, ()) | {summary.head: summary.terms for summary in summaries}
    without = dict.fromkeys(intervention.heads, ())
    return {
        "length": len(intervention.labels),
        "words": intervention.test_count,
        "kept": intervention.kept(formulas),
        "kept_without": intervention.kept(without),
        "by_length": intervention.kept_by_length(formulas),
        "by_length_without": intervention.kept_by_length(without),
    }
