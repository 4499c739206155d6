"""From a model as the user gave it to a finished run: load it, choose its backend, and run the pipeline.

The *pipeline* learns an automaton from the model and verifies it, in the stages that a `Schedule` gives, and a `Run` is
its result. A *backend* computes the model's logits on words, and its *task* says how words become tokens and logits
become labels (the model's answers). `options.certify` asks for a proof, from the weights, that the model agrees with
the automaton. `options.vocab` gives names to the tokens. `options.task` is None unless the user says how each symbol
and answer is spelt, as text or as a list of tokens.

Weights are *converted* to cachestate's `Transformer` if possible, and the conversion is checked against the original
module, `origin_of(model).live`, if there is one. A failed check raises `LogitMismatch`, whose `gap` is the largest
difference in a logit. Any other model is run as a *black box*, which is only called.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from cachestate.backends.callable import LogitMismatch
from cachestate.backends.construction import callable_backend, own_forward_pass_of, reference_backend
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.backends.sequences.construction import sequence_backend
from cachestate.models.black_box import BlackBox, black_box_in_place_of, weights_needed_error
from cachestate.models.library_model import SMALL_WEIGHTS
from cachestate.models.model import origin_of
from cachestate.models.shapes import MAX_WEIGHTS
from cachestate.models.token_classifier import read_at_last_symbol
from cachestate.models.transformer import Transformer
from cachestate.pipeline.expectations import Expected
from cachestate.pipeline.forecast import announce_speed
from cachestate.pipeline.loading import ModelDescription, load
from cachestate.pipeline.run import AnyRun, Attempt, Run, checked_black_box, run_once, run_pipeline
from cachestate.tasks.options import Options
from cachestate.tasks.task import Task
from cachestate.util.budget import Budget
from cachestate.util.errors import Error, warn
from cachestate.util.interrupts import deferred_interrupt
from cachestate.util.thread_pools import evaluating
from cachestate.verification.schedule import Schedule

T = TypeVar("T")
AnyModel = Transformer | BlackBox
# Loads the machines that the user expects the model to compute, which is possible only once the alphabet is known.
Expectations = Callable[[Task], list[Expected]]


def load_and_run(
    attempt: Attempt[AnyRun], source: Any, options: Options, expected: Expectations, schedule: Schedule
) -> tuple[AnyModel, AnyRun]:
    """Load a model and run the pipeline, which calls `attempt` to extract an automaton or to measure accuracy.

    If the converted weights turn out to give other logits than the original module, run the module as a black box.
    Raise an `Error` if there is no such module, or if a proof was asked for.
    """

    def run(backend: MixedPrecisionBackend) -> AnyRun:
        machines = expected(backend.task)
        if options.progress:
            announce_speed(backend, options, schedule.total_seconds(options.certify, len(machines)))
        return run_pipeline(attempt, backend, options, machines, schedule)

    return _with_backend(run, source, options, schedule, wants_weights=False)


@contextmanager
def load_and_run_for_analysis(
    source: Any, options: Options, expected: Expectations, schedule: Schedule
) -> Iterator[tuple[AnyModel, Run, Budget]]:
    """Run the pipeline, on converted weights if possible, and yield the model, the run, and the budget that is left.

    The budget is for `explain`, the command that analyses how the model computes its automaton. From the start of the
    run to the end of the context, Ctrl-C uses up the budget instead of raising `KeyboardInterrupt`.
    """

    def run(backend: MixedPrecisionBackend) -> tuple[Run, Budget]:
        machines = expected(backend.task)
        # A machine has a `task` of its own if the model's logits must be read in another way to compare with it.
        if unsuited := [machine.name for machine in machines if machine.task is not None]:
            raise Error(
                f"`explain` needs an automaton with the model's own kind of labels; give {unsuited[0]} to `evaluate`, "
                'or compare the sets of legal moves with `labels="support"` and `threshold=`'
            )
        # The pipeline takes a share of this budget if there is a time limit, and otherwise has a budget of its own.
        whole = Budget.of(math.inf, options.seconds, options.memory, options.progress)
        contexts.enter_context(deferred_interrupt())
        shared = None if options.seconds is None else whole
        return run_pipeline(run_once, backend, options, machines, schedule, shared), whole

    with ExitStack() as contexts:
        model, (finished, budget) = _with_backend(run, source, options, schedule, wants_weights=options.task is None)
        yield model, finished, budget


def _with_backend(
    job: Callable[[MixedPrecisionBackend], T], source: Any, options: Options, schedule: Schedule, wants_weights: bool
) -> tuple[AnyModel, T]:
    """Load a model, and do a job with its backend. If its conversion is rejected, do the job again on a black box.

    With `wants_weights`, a large language model is converted too, although its own library would run it faster.
    """
    purpose = "a proof" if options.certify else None
    max_converted = _max_converted(options, wants_weights or options.certify)
    model = _load(source, options, purpose, max_converted)
    while True:
        try:
            return model, job(_backend(model, options, schedule, purpose, max_converted))
        except LogitMismatch as mismatch:
            if purpose or (live := origin_of(model).live) is None:
                raise _rejection(model, mismatch, purpose, options.dtype) from None
            warn(f"this module is called as a black box, so it gets no proofs: {why_rejected(model, mismatch)}")
            named = model if options.vocab is None else model.with_vocab(options.vocab)
            model = black_box_in_place_of(named, live, mismatch.gap)


def load_converted(
    source: Any, options: Options, schedule: Schedule, purpose: str
) -> tuple[Transformer, MixedPrecisionBackend]:
    """Load a model whose weights are needed for `purpose`, such as a command, and return it with its backend."""
    model = _load(source, options, purpose, MAX_WEIGHTS)
    try:
        backend = _backend(model, options, schedule, purpose, MAX_WEIGHTS)
    except LogitMismatch as mismatch:
        raise _rejection(model, mismatch, purpose, options.dtype) from None
    assert isinstance(model, Transformer)
    return model, backend


def _load(source: Any, options: Options, purpose: str | None, max_converted: int) -> AnyModel:
    """Load a model. A token classifier's logits are taken at the word's last symbol, unless the options say where.

    If a closing token such as [SEP] follows that symbol, only a black box can answer there. `options.suffix` replaces
    the closing tokens. `purpose` names what the weights are needed for, or is None if a black box will do.
    """
    if purpose and options.task is not None and not options.task.allows_proofs:
        raise Error(f"{purpose} needs `task=` to give lists of token names, not text, and one token for each answer")
    model = load(
        source,
        ModelDescription(config=options.config, tokenizer=options.tokenizer, max_converted=max_converted),
        options.vocab,
    )
    if options.suffix is not None or options.read_at is not None or (classifier := read_at_last_symbol(model)) is None:
        return model
    if purpose:
        raise Error(
            f"{purpose} cannot read a token classifier before its closing token; give `suffix=[]` to drop that token"
        )
    return classifier


def _max_converted(options: Options, wants_weights: bool) -> int:
    """Return the most weights of a language model of `transformers` that is converted, and not run by that library.

    Proofs and analyses need conversion, as does the "cascade" engine, which finds the labels of all words from the
    weights. Otherwise it pays only for a small model whose symbols are given as tokens, and not as text.
    """
    if wants_weights or options.engine == "cascade":
        return MAX_WEIGHTS
    return SMALL_WEIGHTS if options.task is None or options.task.allows_proofs else 0


@evaluating()  # turns off gradients and floating-point warnings
def _backend(
    model: AnyModel, options: Options, schedule: Schedule, purpose: str | None, max_converted: int
) -> MixedPrecisionBackend:
    """Make the backend for a model, and check it against the model's own forward pass."""
    model = model if options.vocab is None else model.with_vocab(options.vocab)
    if purpose and isinstance(model, BlackBox):
        raise weights_needed_error(purpose, model)
    backend = sequence_backend(model, options, max_converted, schedule.float32_from)
    if backend is not None:
        return backend
    if isinstance(model, Transformer):
        exact = reference_backend(model, options)  # the converted weights in float64
        # The backend may use float32 if running every word would take at least `float32_from` multiplications.
        return MixedPrecisionBackend(
            exact, own_forward_pass_of(model, exact, options), float32_from=schedule.float32_from
        )
    return checked_black_box(callable_backend(model, options))


def _rejection(model: AnyModel, mismatch: LogitMismatch, purpose: str | None, dtype: str | None) -> Error:
    """Return the error for a mismatch that running the model as a black box cannot get around."""
    if origin_of(model).live is None:  # then the converted weights were compared with themselves, in `dtype`
        return Error(f"in {dtype} the model's logits are off by {mismatch.gap:.3g}; choose a wider `dtype=`")
    return Error(f"{purpose} needs the model's weights, but {why_rejected(model, mismatch)}")


def why_rejected(model: AnyModel, mismatch: LogitMismatch) -> str:
    """Say why a model's conversion is not used."""
    masked = origin_of(model).masked  # padding tokens, which the original masks and the conversion does not
    cause = f" (it treats token {masked[0]} as padding, and the words may contain that token)" if masked else ""
    return f"the conversion is rejected, since on these words its logits are off by up to {mismatch.gap:.3g}{cause}"
