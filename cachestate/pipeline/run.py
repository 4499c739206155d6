"""One run of the pipeline: learn a machine (a plain or weighted automaton) from a model, and verify the model.

The model is also verified against any *expected* machines, which the user supplies as specifications. If no small
machine fits the model, the run diagnoses why. The `Schedule` divides the budget among these steps. The budget counts
time and *work* (in units of about one multiplication).

A *backend* computes the model's logits. A `MixedPrecisionBackend` runs most words quickly, in float32 if that pays. It
also holds two slower ways: `exact` runs the weights in float64, or else the user's function, and `own` is the model's
own forward pass, as the user runs it, which decides near ties between logits (`definitive` is its backend). The
backend's *task* says how the model is read: the alphabet, the rule from logits to labels, and the *scope*, all words up
to a maximum length.

The *observations* are the model's labels for all words up to some length, from one of two *engines*. The "cascade"
derives them from the weights, by merging equal key-value caches, and the "tree" runs a prefix tree of words. In the
result of a check, all words up to `exact_length` agree, all up to `compared_length` were compared, and `differing`
holds the lengths at which some word disagrees.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from cachestate.automata.compare import without_empty_word
from cachestate.automata.machine import Automaton
from cachestate.backends.callable import CallableBackend, LogitMismatch
from cachestate.backends.generation import require_language_model, warn_if_top_symbols_tie
from cachestate.backends.mixed_precision import MixedPrecisionBackend, PrecisionError
from cachestate.backends.own_forward_pass import OwnForwardPass
from cachestate.pipeline.checking import Checked, check_alone, check_distribution, check_labels
from cachestate.pipeline.diagnosis import Diagnosis, diagnose
from cachestate.pipeline.expectations import Expected
from cachestate.pipeline.learning import Learned, learn
from cachestate.tasks.options import PROBABILISTIC_FITS, Options
from cachestate.tasks.task import Task
from cachestate.util.budget import Budget
from cachestate.util.dask_executor import executor_for
from cachestate.util.errors import Error, warn
from cachestate.util.executors import Executor, SerialExecutor
from cachestate.util.interrupts import INTERRUPT_REQUESTED, deferred_interrupt
from cachestate.util.thread_pools import evaluating
from cachestate.verification.evidence import CheckResult, Distance, Enumerated, combine
from cachestate.verification.schedule import Schedule
from cachestate.verification.verifier import Settings
from cachestate.verification.word_sources import word_source

RESTART_SHARE = 0.25  # a restarted run gets at least this share of the first budget, or it could establish nothing


@dataclass(frozen=True, kw_only=True)
class Run:
    """Everything that a finished run has found."""

    backend: MixedPrecisionBackend
    options: Options
    schedule: Schedule
    # `learned.machine` is the result, if any, and `is_cut_short` says that time ran out before there was one. If it was
    # learned from labels, `fitted` holds it with the learner's details. `fit` is the kind of machine that was sought.
    learned: Learned
    extracted: Checked  # against the learned machine; a check's `spec` is the machine, if labels were compared
    expected: list[tuple[Expected, Checked]]  # each expected machine, and the model against it
    distance: Distance | None  # of the model from the learned machine, if that has probabilities
    diagnosis: Diagnosis | None  # None if the learned machine fits
    capped: bool  # whether a time limit or a measured speed steered the run, so that a rerun may give another result
    seconds_left: float | None  # None without a time limit
    was_interrupted: bool

    @property
    def main(self) -> Checked:
        """The check that the result is about: that of the last expected machine, or else of the learned one."""
        return self.expected[-1][1] if self.expected else self.extracted

    @property
    def main_by_labels(self) -> Checked:
        """Like `main`, but skipping expected machines that are compared by probabilities (with no `spec`)."""
        return [self.extracted, *(checked for _, checked in self.expected if checked.spec is not None)][-1]

    @property
    def engine(self) -> str:
        """The engine that observed the labels, or "futures" if the machine was learned from sampled continuations."""
        return "futures" if self.learned.observations is None else self.learned.observations.engine

    @property
    def covered_length(self) -> int:
        """The length up to which every word was *covered* (run, or labelled by the cascade), agreeing or not."""
        if (observations := self.learned.observations) is None:
            return self.extracted.result.compared_length
        return max([observations.length, *(enumeration.length for enumeration in self._enumerations)])

    @property
    def min_margin(self) -> float:
        """The smallest gap between a covered word's label and the next best; infinite if no labels were read."""
        observed = math.inf if self.learned.observations is None else self.learned.observations.min_margin
        return min([observed, *(enumeration.min_margin for enumeration in self._enumerations)])

    @property
    def stopped(self) -> str | None:
        """Why `covered_length` is short of the scope, or None if it is not.

        The reason is "interrupt" (Ctrl-C), "difference" (the model was found to differ from the automaton), "seconds"
        (the budget ended), or the one that the engine gives. It is also None if the learner finished with no machine.
        """
        learned, result = self.learned, self.main_by_labels.result
        if self.backend.task.scope.is_covered_by(self.covered_length) or not (learned.machine or learned.is_cut_short):
            return None
        if self.was_interrupted:
            return "interrupt"
        # A "core" is the small automaton that the model follows apart from its errors. Once the first length with an
        # error is known, covering more is of no use.
        if self.engine == "tree" and learned.fit == "core" and result.exact_length + 1 in result.differing:
            return "difference"
        return "seconds" if self._enumerations or learned.observations is None else learned.observations.stopped

    def is_by_cascade(self, checked: Checked) -> bool:
        """Return whether the cascade alone established a check's `exact_length`."""
        observations = self.learned.observations
        if observations is None or checked.spec is None or not checked.uses_observations:
            return False
        return observations.engine == "cascade" and checked.result.exact_length <= observations.length

    @property
    def _enumerations(self) -> list[Enumerated]:
        """The exhaustive tests that verification ran, at most one for each machine."""
        checks = self.extracted, *(checked for _, checked in self.expected)
        return [checked.result.enumerated for checked in checks if checked.result.enumerated]


AnyRun = TypeVar("AnyRun", bound=Run)
# One attempt at a run, such as `run_once`.
Attempt = Callable[[MixedPrecisionBackend, Options, Sequence[Expected], Schedule, Budget, Executor], AnyRun]


def budget_for(options: Options, schedule: Schedule, expected: int = 0) -> Budget:
    """Return the budget of a run with that many expected machines. The clock starts here."""
    return Budget.of(
        schedule.total_seconds(options.certify, expected), options.seconds, options.memory, options.progress
    )


def run_pipeline(
    attempt: Attempt[AnyRun],
    backend: MixedPrecisionBackend,
    options: Options,
    expected: Sequence[Expected],
    schedule: Schedule,
    whole: Budget | None = None,
) -> AnyRun:
    """Make an attempt at a run, and start it again with a more careful backend if an approximation proves too coarse.

    If `whole` is given, the run takes the schedule's `extraction_share` of that budget, and leaves the rest for the
    caller.

    Raises:
        LogitMismatch: If the model's weights were converted to cachestate's `Transformer`, and on some word their
            logits differ from the original's by more than rounding.
    """
    if options.labels == "legal" and not expected:
        raise Error('`labels="legal"` needs `expect=`, which says which moves are legal')
    if options.fit in PROBABILISTIC_FITS:
        require_language_model(backend.task, f'`fit="{options.fit}"`')
    elif attempt is run_once and all(one.compares_probabilities for one in expected):
        with evaluating():  # without gradients or floating-point warnings
            warn_if_top_symbols_tie(backend.exact)

    # Jobs run on a Dask cluster if there is a scheduler. Ctrl-C ends the budget, so that the run still has a result.
    with executor_for(options.scheduler) as executor, deferred_interrupt():
        budget = (
            budget_for(options, schedule, len(expected)) if whole is None else whole.part(schedule.extraction_share)
        )
        least_work = RESTART_SHARE * budget.work
        while True:
            try:
                budget.work = max(budget.work, least_work)
                return attempt(backend, options, expected, schedule, budget, executor)
            except PrecisionError:
                warn("on some words float32 is too far from float64 in this model, so float64 takes its place")
                backend = backend.without_float32()
            except LogitMismatch as mismatch:
                if mismatch.is_rounding:  # the logits differ only by rounding, so allow for a gap of that size
                    backend = backend.with_error(mismatch.gap)
                elif isinstance(backend.exact, CallableBackend):  # a black box, which was taken to be causal
                    backend = _one_call_per_word(backend.exact)
                elif backend.kind == "transformers" and backend.exact is not backend.definitive:
                    warn("on some words the model gives other logits with its cache than without, so it is not used")
                    backend = MixedPrecisionBackend(backend.definitive, replace(backend.own, tolerance=None))
                else:
                    raise


@evaluating()
def run_once(
    backend: MixedPrecisionBackend,
    options: Options,
    expected: Sequence[Expected],
    schedule: Schedule,
    budget: Budget,
    executor: Executor | None = None,
) -> Run:
    """Learn, and then verify.

    The budget has an equal part for each machine, learned or expected. Expected automata that can be compared with the
    learned machine label by label are verified together with it, so they share their parts.
    """
    task, settings = backend.task, settings_for(backend.task, options, executor)
    # An expected machine is verified separately if it is compared by probabilities, or if it comes with a task in
    # which to read the model (`one.task`).
    is_alone = [one.compares_probabilities or one.task is not None for one in expected]
    automata = [one.automaton for one, alone in zip(expected, is_alone) if not alone]
    for_learned = budget.part((1 + len(automata)) / (1 + len(expected)))
    # With `task.emissions`, each label stands for a next-symbol distribution, so the learned automaton has
    # probabilities too. Some of the budget is then kept for comparing them.
    reserved = schedule.emissions_share * for_learned.work
    for_labels = for_learned.part(1 - schedule.emissions_share) if task.emissions else for_learned

    learned = learn(backend, options, schedule, for_labels, len(automata))

    unchecked = Checked(combine([], task.scope), task)  # the result of no evidence
    extracted, by_labels, distance = unchecked, list[Checked](), None
    if learned.fitted is not None:  # the machine was fitted to labels
        settings = replace(settings, observations=learned.observations)
        extracted, by_labels = check_labels(backend, learned.fitted, automata, schedule, settings, for_labels)
    if (machine := learned.machine) is not None and (task.emissions or learned.fitted is None):
        if isinstance(machine, Automaton) and not task.has_empty_word:
            machine = without_empty_word(machine)  # the model gives the empty word no label
        part = for_learned.within(work=reserved) if task.emissions else for_learned.part(schedule.distance_share)
        measured = check_distribution(backend, machine, schedule, settings, part)
        extracted, distance = extracted if learned.fitted else measured, measured.result.distance
    fits = _fits(learned, extracted.result, options.tolerance)
    diagnosis = None if fits else diagnose(backend.exact, learned, options, schedule, for_learned)

    checks = []
    for index, one in enumerate(expected):
        if not is_alone[index]:
            checks.append(by_labels.pop(0))
        elif one.compares_probabilities:
            checks.append(
                check_distribution(backend, one.process, schedule, settings, budget.part(1 / sum(is_alone[index:])))
            )
        else:
            checks.append(check_alone(backend, one, schedule, settings, budget.part(1 / sum(is_alone[index:]))))
    run = finished_run(backend, options, schedule, budget, learned, extracted, list(zip(expected, checks)))
    return replace(run, distance=distance, diagnosis=diagnosis)


def settings_for(task: Task, options: Options, executor: Executor | None) -> Settings:
    """Return the verifier's inputs, from the user's options."""
    return Settings(
        seed=options.seed,
        executor=executor or SerialExecutor(),
        words=word_source(task, options.words),  # where the test words are sampled from
        wants_certificate=options.certify,  # a proof from the weights that can be saved
        tolerance=options.tolerance,
        threshold=options.threshold or 0,  # a next symbol with a lower probability counts as impossible
    )


def finished_run(
    backend: MixedPrecisionBackend,
    options: Options,
    schedule: Schedule,
    budget: Budget,
    learned: Learned,
    extracted: Checked,
    expected: list[tuple[Expected, Checked]],
) -> Run:
    """Return the run, after comparing `exact` with the model's own pass up to the checks' greatest `exact_length`."""
    checks = extracted, *(checked for _, checked in expected)
    backend.own.check_up_to(
        backend.exact, min(max(checked.result.exact_length for checked in checks), backend.task.max_length)
    )
    return Run(
        backend=backend,
        options=options,
        schedule=schedule,
        learned=learned,
        extracted=extracted,
        expected=expected,
        distance=None,
        diagnosis=None,
        # `is_timed` means that a backend's estimates of work rest on a timing.
        capped=budget.capped or backend.exact.cost.is_timed or backend.definitive.cost.is_timed,
        seconds_left=budget.seconds_left,
        was_interrupted=INTERRUPT_REQUESTED.is_set(),
    )


def _fits(learned: Learned, result: CheckResult, tolerance: float) -> bool:
    """Return whether the learned machine explains the model.

    `is_adequate` is false if the learner itself found that no small machine does. An automaton for labels fits if it
    is adequate, or agrees on the whole scope. A machine with probabilities must be adequate and also close: the
    prefixes after which it is more than `tolerance` from the model, in total variation, must have a probability of at
    most `tolerance` under the model.
    """
    if learned.fitted is not None:
        return learned.is_adequate or result.is_exact
    return learned.is_adequate and result.distance is not None and result.distance.beyond_tolerance <= tolerance


def checked_black_box(backend: CallableBackend) -> MixedPrecisionBackend:
    """Wrap a model that can only be called.

    One call on a word serves all its prefixes, unless a trial shows that separate calls give them other logits.
    """
    try:
        return MixedPrecisionBackend(backend, OwnForwardPass.of(backend, backend))
    except LogitMismatch:
        return _one_call_per_word(backend)


def _one_call_per_word(backend: CallableBackend) -> MixedPrecisionBackend:
    warn("on some words the model's logits depend on later tokens, so each word takes a pass of its own")
    return checked_black_box(replace(backend, is_causal=False))
