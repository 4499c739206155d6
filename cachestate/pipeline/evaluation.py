"""Implements `evaluate`: verifies a model against one specification, and measures what the user asks for.

The *specification* is a machine that gives each word its expected *label*, and a word is *wrong* if the model gives it
another. No automaton is extracted. The accuracy by length is measured first, since a wrong word that it meets shortens
the verification. Next come the Myhill-Nerode scores (whether the model accepts the same suffixes after two prefixes
just when the specification does), and the verification. Last, more wrong words are collected, now that it is known at
which lengths there are none.

A *backend* computes the model's logits, and its *task* says how they become labels. The *observations* are the labels
of all words up to some length. They come from the *cascade*, which derives them from the weights, if it supports the
model and its kind of label. Otherwise they are just those of the words of one symbol. A wrong word is *confirmed* by
the model's own forward pass. The `Schedule` gives each step's share of the budget, which limits both time and *work*,
in units of about one multiplication.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.moore import symbol_numbers
from cachestate.automata.spec import Spec
from cachestate.backends.backend import ENUMERATED_LENGTH
from cachestate.backends.generation import require_language_model
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.pipeline.checking import Checked, check_distribution, spec_of
from cachestate.pipeline.engines import observe
from cachestate.pipeline.expectations import Expected
from cachestate.pipeline.learning import Learned
from cachestate.pipeline.run import Run, finished_run, settings_for
from cachestate.tasks.evaluation_options import EvaluationOptions
from cachestate.tasks.options import Options
from cachestate.tasks.readout import Legal
from cachestate.util.arrays import ints
from cachestate.util.budget import WORK_PER_SECOND, Budget, generator
from cachestate.util.errors import Error
from cachestate.util.executors import Executor
from cachestate.util.thread_pools import evaluating
from cachestate.verification.accuracy import Accuracy, AccuracyTest
from cachestate.verification.evidence import CheckResult, Covered, Evidence, Rate, Sampled, combine
from cachestate.verification.failures import Failure, FailurePool, confirmed_failures
from cachestate.verification.judging import first_observations
from cachestate.verification.myhill_nerode.scores import MyhillNerodeTest, Score
from cachestate.verification.schedule import Schedule
from cachestate.verification.search.failure_search import FailureSearch
from cachestate.verification.verifier import Settings
from cachestate.verification.verify import verify

EVERY_LENGTH = 12  # by default, accuracy is measured at each length up to this one, and then at two for each doubling
COUNTING_SHARE = 0.1  # the largest share of the work for running every word of the short lengths
VERIFYING_SHARE = 0.6  # of a time limit, if wrong words are to be collected afterwards
COLLECTING_SHARE = 0.7  # of the time that is then left; the rest is for confirming them


@dataclass(frozen=True, kw_only=True)
class EvaluationRun(Run):
    """A finished evaluation. It has one expected machine (the specification), and no extracted one."""

    options: EvaluationOptions
    accuracy: list[Accuracy] | None = None  # None if probabilities were compared
    failures: list[Failure] | None = None  # None unless asked for, and likewise the scores
    scores: dict[str, Score] | None = None


@evaluating()
def evaluate_once(
    backend: MixedPrecisionBackend,
    options: Options,
    expected: Sequence[Expected],
    schedule: Schedule,
    budget: Budget,
    executor: Executor | None = None,
) -> EvaluationRun:
    """Evaluate the model against the one machine in `expected`. An `executor` spreads the work over workers."""
    assert isinstance(options, EvaluationOptions)
    (one,), settings = expected, settings_for(backend.task, options, executor)
    if one.compares_probabilities:
        _refuse_measurements(options, one.name)
        checked = check_distribution(backend, one.process, schedule, settings, budget)
        return EvaluationRun(**vars(_run(backend, options, schedule, budget, one, checked, Learned(fit="none"))))
    if options.myhill_nerode:
        require_language_model(backend.task, "`myhill_nerode=True`")

    # Use the task that was prepared for this specification, or else one that ignores logits that its labels never name.
    if (task := one.task or backend.task.restricted_to(one.automaton.labels)) is not backend.task:
        backend = backend.with_task(task)
    spec, pool = spec_of(task, one), FailurePool(options.max_failures if options.failures else 1)
    # `for_estimates` is faster, but rounding may rarely change a label. It is used only with an explicit automaton
    # (`table`), since otherwise the verification relies on the lengths at which this test runs every word.
    measured = backend if spec.table is None else backend.for_estimates()
    test = AccuracyTest(measured, spec, settings, pool, generator(options.seed, "accuracy"))
    lengths = options.lengths or _default_lengths(test)
    _measure(test, lengths, options, schedule, budget)

    scores = None
    if options.myhill_nerode:
        assert one.rules is not None
        # `decoder` generates words, `definitive` is the model's own forward pass, and `rules` give the legal symbols.
        myhill_nerode = MyhillNerodeTest(backend.decoder, backend.definitive, one.rules, settings)
        scores = myhill_nerode.scores(options.pairs, budget.time_share(schedule.requested_share))

    part = budget.part(VERIFYING_SHARE if options.failures and options.seconds is not None else 1)
    learned, result = _verify(backend, spec, test, options, schedule, settings, part)
    wrong_length = result.refutation.length if result.refutation else -1
    if options.lengths is None and wrong_length in range(task.max_length + 1) and wrong_length not in lengths:
        _measure(test, [wrong_length], options, schedule, budget)

    failures = _failures(backend, test, result, options, schedule, settings, budget) if options.failures else None
    run = _run(backend, options, schedule, budget, one, Checked(result, task, spec), learned)
    # A rate stays as sampled if the user chose how many words to draw, or how to draw them.
    keeps_samples = options.samples is not None or options.words != "uniform"
    accuracy = [row if keeps_samples else _with_known_rate(row, result) for row in test.rows()]
    return EvaluationRun(**vars(run), accuracy=accuracy, failures=failures, scores=scores)


def _run(
    backend: MixedPrecisionBackend,
    options: Options,
    schedule: Schedule,
    budget: Budget,
    expected: Expected,
    checked: Checked,
    learned: Learned,
) -> Run:
    """Return the record of the run. `checked` is the verification's outcome, and `learned` holds any observations."""
    nothing = Checked(combine([], backend.task.scope), backend.task)  # there is no extracted machine to verify
    return finished_run(backend, options, schedule, budget, learned, nothing, [(expected, checked)])


def _refuse_measurements(options: EvaluationOptions, name: str) -> None:
    """Raise if an option is given that is about labels, although probabilities are compared."""
    for option in ("lengths", "samples", "failures", "myhill_nerode"):
        if getattr(options, option):
            raise Error(
                f"{name} is compared by its probabilities, and `{option}=` is about right and wrong answers; "
                'give `labels="legal"` or `labels="support"` to ask which symbols the model allows'
            )


def _default_lengths(test: AccuracyTest) -> Sequence[int]:
    """Return every length if the shorter samples are prefixes of the longest, and otherwise a spread of lengths."""
    backend, first = test.backend, int(test.backend.task.max_length > 0)
    if isinstance(test.source, list):  # the words in a file that the user gave, in one array for each length
        return [words.shape[1] for words in test.source]
    longest = backend.exact.affordable_length(ENUMERATED_LENGTH)  # a large model may be too slow for the longest words
    if test.shares_words:
        return range(first, longest + 1)
    spread = [factor << power for power in range(longest.bit_length()) for factor in (2, 3)]
    return sorted({length for length in (*range(first, EVERY_LENGTH), *spread, longest) if first <= length <= longest})


def _measure(
    test: AccuracyTest, lengths: Sequence[int], options: EvaluationOptions, schedule: Schedule, budget: Budget
) -> None:
    """Measure the accuracy. If the user chose the lengths or the samples, only a time limit cuts that short."""
    is_requested = options.lengths is not None or options.samples is not None
    part = budget.time_share(schedule.requested_share) if is_requested else budget.part(schedule.accuracy_share)
    counting_work = (
        0.0 if options.samples else min(schedule.counting_seconds * WORK_PER_SECOND, COUNTING_SHARE * budget.work)
    )
    test.measure(lengths, options.samples or schedule.samples, counting_work, is_requested, part)


def _verify(
    backend: MixedPrecisionBackend,
    spec: Spec,
    test: AccuracyTest,
    options: Options,
    schedule: Schedule,
    settings: Settings,
    budget: Budget,
) -> tuple[Learned, CheckResult]:
    """Verify the model, starting from what the accuracy test has found. Return the observations too."""
    task, rows = backend.task, test.rows()
    if isinstance(task.readout, Legal):  # any legal next symbol is right, and `spec` says which those are
        observations = first_observations(backend, spec, task.max_length)
    else:  # with `tree_share=None`, the model is not run on words of more than one symbol
        observations = next(observe(backend, options, schedule, budget, tree_share=None))
    known: list[Evidence] = [Sampled(tuple(rows))]
    # Lengths at which the test ran every word (`counted`) need no second comparison (they are `Covered`). That is not
    # so if a label lists the symbols that may follow (the task then has a `sink`), or if the specification is an
    # explicit automaton (`table`), whose proof needs the words' gaps in logits.
    if spec.table is None and task.sink is None:
        counted = next(length for length in range(1, task.max_length + 2) if length not in test.counted) - 1
        known += [Covered(counted, differing=frozenset(), rows=())] if observations.length else []
    suspects = [] if test.failures.shortest is None else [task.decode(test.failures.shortest)]
    if any(row.length == task.max_length for row in rows):  # the longest words have been sampled already
        schedule = schedule.without("sampling")
    settings = replace(settings, observations=observations, known=known, suspects=suspects, wants_proof=True)
    return Learned(fit="none", observations=observations), verify(backend, spec, task.scope, schedule, budget, settings)


def _with_known_rate(row: Accuracy, result: CheckResult) -> Accuracy:
    """Replace a sampled rate by the rate on every word, if the verification has found that."""
    if row.samples is None:
        return row
    if row.length <= result.exact_length:  # every word up to that length agrees
        by_label = dict.fromkeys(row.by_label, Rate(share=1.0, samples=None, low=1.0, high=1.0))
        return replace(row, share=1.0, samples=None, low=1.0, high=1.0, by_label=by_label, words=None, wrong=0)
    for exact in result.agreement:
        if exact.length == row.length and exact.samples is None:
            by_label = exact.by_label if row.by_label else {}
            row = replace(row, share=exact.share, low=exact.low, high=exact.high, by_label=by_label)
            return replace(row, samples=None, words=None, wrong=None)
    return row


def _failures(
    backend: MixedPrecisionBackend,
    test: AccuracyTest,
    result: CheckResult,
    options: EvaluationOptions,
    schedule: Schedule,
    settings: Settings,
    budget: Budget,
) -> list[Failure]:
    """Add to the wrong words that the accuracy test met, by enumeration and by search, and confirm a varied choice."""
    if (refuted := result.refutation) is None or refuted.written is None:  # no wrong word, or one too long to write out
        return []
    first = Failure(refuted.word, refuted.automaton_label, refuted.model_label, None)
    if refuted.length > backend.task.max_length:  # too long to enumerate, or for the search to start from
        return [first]
    task, spec, pool, rng = backend.task, test.spec, test.failures, generator(options.seed, "failures")
    word = ints([symbol_numbers(task.alphabet, refuted.word)])
    is_wrong = np.arange(word.shape[1] + 1)[None] == word.shape[1]  # among its prefixes, only the whole word
    pool.add(word, spec.trace(word).states, is_wrong)
    part = replace(budget.part(COLLECTING_SHARE), work=max(budget.work, schedule.failure_seconds * WORK_PER_SECOND))
    shortest, longest = result.exact_length + 1, max(backend.exact.affordable_length(1), word.shape[1])
    uncounted = set(range(shortest, longest + 1)) - test.counted
    enumeration = AccuracyTest(backend, spec, replace(settings, words="uniform"), pool, rng)
    enumeration.count(uncounted, 0, schedule.counting_seconds * WORK_PER_SECOND, part)
    if uncounted - enumeration.counted:
        FailureSearch(backend, spec, pool, part, rng).collect(min(uncounted - enumeration.counted), longest)
    candidates = iter(dict.fromkeys([tuple(word[0].tolist()), *pool.varied(rng)]))
    # `own.noise` is how far the logits of the model's own forward pass vary, such as with the batch size.
    failures = confirmed_failures(backend, spec, candidates, options.max_failures, backend.own.noise, budget)
    # The counterexample is confirmed already. It can be lost above, as `spec` may give no label to a word that has a
    # symbol where `spec` does not allow it.
    return failures or [first]
