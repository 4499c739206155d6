"""The public functions: load, compile or train a model, extract its automaton, and check the answer.

A *source* describes a machine: "zoo:NAME" (a built-in example), "regex:PATTERN", a file, or an object. A *process* is a
machine that gives the next symbol's probabilities, such as a weighted automaton (`Weighted`). A `World` is a game or an
environment, given by its legal moves. A word's *label* is the output for it, such as "accept", and a *wrong word* is
one that the model mislabels. A run has a *budget* of time and computation, and reports what it established within that.
A *verdict* says whether the model agrees with one machine. RASP is a programming language for transformers, and Tracr
is its compiler.

`with_keywords_of` adds the fields of a dataclass to a function's signature and docstring: `Options` for an extraction,
and `Settings` for training.
"""

import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachestate.automata.formats.json_file import parse
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word
from cachestate.evaluation import Evaluation, evaluation_of
from cachestate.models.black_box import BlackBox, run_trial_calls, weights_needed_error
from cachestate.models.trainer import Settings, Trainer
from cachestate.models.transformer import Transformer
from cachestate.pipeline.certificate_check import check_with_live_model
from cachestate.pipeline.compilation import build_checked, make_plan
from cachestate.pipeline.evaluation import evaluate_once
from cachestate.pipeline.expectations import Expected, expected_of
from cachestate.pipeline.loading import ModelDescription, load
from cachestate.pipeline.model_run import load_and_run, load_and_run_for_analysis
from cachestate.pipeline.repair import repair_model
from cachestate.pipeline.run import run_once
from cachestate.pipeline.sources import DEFAULT_LENGTH, RaspSource, load_labelled, load_source, load_training_source
from cachestate.proof.checker import Check
from cachestate.repaired import Repair, repair_of
from cachestate.result import Result, result_of, run_of, verdicts_of
from cachestate.tasks.evaluation_options import EvaluationOptions, RepairOptions
from cachestate.tasks.options import Options
from cachestate.tasks.task import Task
from cachestate.util.errors import Error, warn
from cachestate.util.files import PathLike, check_writable, errors_prefixed_with, read_text
from cachestate.util.signatures import with_keywords_of
from cachestate.verdict import Verdict, worst
from cachestate.verification.schedule import DEFAULT_SCHEDULE, Schedule

if TYPE_CHECKING:
    from cachestate.explanation import Explanation


def load_model(
    model: Any,
    *,
    vocab: Sequence[object] | None = None,
    outputs: Sequence[object] | None = None,
    positions: int | None = None,
    config: Any = None,
    tokenizer: Any = None,
) -> Transformer | BlackBox:
    """Load a model. A Python file is run, but code inside a checkpoint never is.

    Args:
        model: A checkpoint, a Hugging Face folder or name, a Python file that defines `model`, an `nn.Module`, or a
            function from token ids [batch, position] to logits.
        vocab: The token names, in the order of their ids.
        outputs: The names of a classifier's logits.
        positions: The most tokens that the model takes.
        config: What a bare state dict does not show, such as its number of heads, as a dictionary, JSON text or a
            JSON file.
        tokenizer: A tokenizer of transformers, or its folder or name, for a model that carries none.

    Returns:
        A `Transformer` if the weights can be converted to cachestate's own architecture, which allows proofs.
        Otherwise a `BlackBox`, which can only be called.

    Raises:
        Error: If the model cannot be read, or does not behave as a function from token ids to logits.

    Example:
        >>> import cachestate as cs
        >>> def ones_are_even(ids):
        ...     return 1.0 - 2 * ((ids == 1).cumsum(1) % 2)
        >>> model = cs.load_model(ones_are_even, vocab=["0", "1", "<bos>"])
        >>> cs.extract(model, max_length=6).states
        2
    """
    loaded = load(model, ModelDescription(vocab, outputs, positions, config, tokenizer))
    if isinstance(loaded, BlackBox):
        run_trial_calls(loaded)  # on short words, so that a faulty function raises now
    return loaded


def compile(
    source: Any, *, alphabet: Iterable[Any] | None = None, max_length: int = DEFAULT_LENGTH, strategy: str = "auto"
) -> Transformer:
    """Compile an automaton or a RASP program into transformer weights, with Tracr.

    Before the model is returned, its automaton is extracted and compared with the source.

    Args:
        source: An `Automaton`, "zoo:NAME", "regex:PATTERN", an automaton's file, or a RASP program.
        alphabet: The symbols, for a regular expression or a RASP program.
        max_length: The model is right on every word of up to this many symbols.
        strategy: How an automaton is written in RASP: by counting symbols ("count"), as a chain of counters with
            resets ("layered"), by a parallel prefix scan ("scan", "window"), or with a block for each position
            ("relay"). "auto" chooses a small model, with a preference for constant depth.

    Returns:
        The compiled model.

    Raises:
        Error: If the source cannot be read, or the model would be too large.

    Example:
        >>> import cachestate as cs
        >>> model = cs.compile("zoo:parity", max_length=4)
        >>> model.config["outputs"][model.logits("0110")[-1].argmax()]
        'accept'
    """
    return build_checked(make_plan(load_labelled(source, alphabet), max_length, strategy))


@with_keywords_of(Settings)
def train(source: Any, *, checkpoint: PathLike | None = None, progress: bool = False, **settings: Any) -> Transformer:
    """Train a small transformer on an automaton, a process, or random play in a world.

    Args:
        source: An `Automaton`, a `Weighted`, a `World`, "zoo:NAME", "regex:PATTERN", or a machine's file.
        checkpoint: A file in which the run keeps its state, and from which it resumes.
        progress: Whether to show a progress bar.

    Returns:
        The trained model.

    Raises:
        Error: If the source cannot be read, or a setting is invalid.

    Example:
        >>> import cachestate as cs
        >>> cs.train("zoo:parity", max_length=4, width=8, steps=2).positions
        5
    """
    if unknown := sorted(set(settings) - set(vars(Settings()))):
        raise Error(f"there is no setting {unknown[0]}; the settings are {', '.join(vars(Settings()))}")
    trainer = Trainer(load_training_source(source), Settings(**settings))
    return trainer.fit(Path(checkpoint) if checkpoint else None, progress)


@with_keywords_of(Options)
def extract(model: Any, *, expect: Any = None, schedule: Schedule = DEFAULT_SCHEDULE, **options: Any) -> Result:
    """Find the minimal automaton that a model computes, and up to which word length that answer holds.

    Ctrl-C ends the budget early, and the result is then for the length that was reached.

    Args:
        model: Anything that `load_model` takes, or its result.
        expect: A specification to verify the model against: an `Automaton`, a `Weighted`, a `World`, "zoo:NAME",
            "regex:PATTERN", or a machine's file.
        schedule: The methods that the run tries, such as sampling or a proof, and their shares of the budget. It is for
            tests and experiments, and may change.

    Returns:
        The automaton, the length up to which it agrees with the model on every word, any counterexample, and the
        verdict on `expect`.

    Raises:
        Error: If the model or the specification cannot be read, or an option is invalid.

    Example:
        >>> import cachestate as cs
        >>> result = cs.extract(cs.compile("zoo:parity", max_length=8), expect="regex:(0|10*1)*")
        >>> result.states, result.exact_length, result.expect.status
        (2, 8, 'agrees')
    """
    validated = Options.of(**options)
    return _warn_of_near_tie(
        result_of(*load_and_run(run_once, model, validated, partial(expected_of, expect, options=validated), schedule))
    )


@with_keywords_of(EvaluationOptions)
def evaluate(model: Any, expect: Any, *, schedule: Schedule = DEFAULT_SCHEDULE, **options: Any) -> Evaluation:
    """Measure a model against a specification, without extracting an automaton.

    Args:
        model: Anything that `load_model` takes, or its result.
        expect: The specification, as for `extract`.
        schedule: As for `extract`.

    Returns:
        The verdict with the shortest known wrong word, the accuracy by length, and any wrong words and Myhill-Nerode
        scores that were asked for. Those scores measure whether the model treats two prefixes alike just when they lead
        to the same state.

    Raises:
        Error: If the model or the specification cannot be read, or an option is invalid.

    Example:
        >>> import cachestate as cs
        >>> model = cs.compile("zoo:parity", max_length=8)
        >>> evaluation = cs.evaluate(model, expect="regex:0*", lengths=[2, 8], failures=True, max_failures=20)
        >>> evaluation.counterexample, evaluation.accuracy[0].share, len(evaluation.failures)
        (('1', '1'), 0.75, 20)
    """
    validated = EvaluationOptions.of(**options)
    if expect is None:
        raise Error("`expect=` must name the specification to evaluate the model against")
    path = validated.failures if isinstance(validated.failures, str | os.PathLike) else None
    if path is not None:
        check_writable(path)
    expected = partial(expected_of, expect, options=validated)
    evaluation = evaluation_of(*load_and_run(evaluate_once, model, validated, expected, schedule))
    if path is not None:
        evaluation.save_failures(path)
    return evaluation


@with_keywords_of(Options)
def repair(
    model: Any,
    expect: Any,
    *,
    checkpoint: PathLike | None = None,
    schedule: Schedule = DEFAULT_SCHEDULE,
    **options: Any,
) -> Repair:
    """Fine-tune a copy of a model until it is proved to agree with a specification on every word that it takes.

    Args:
        model: Anything that `load_model` converts, or its result. It is not changed.
        expect: The specification: an `Automaton`, a small `World`, "zoo:NAME", "regex:PATTERN", or a machine's file.
        checkpoint: A file in which the run keeps its state after each training round, and from which it resumes.
        schedule: As for `extract`.

    Returns:
        The new model, its evaluation, its certificate (a proof that can be saved), and what has changed. If the budget
        ends first, the model is the best so far, and `proved` is False.

    Raises:
        Error: If the model is a black box, no weights could meet the specification, or an option is invalid.

    Example:
        >>> import cachestate as cs
        >>> repaired = cs.repair(cs.compile("zoo:parity", max_length=4), expect="zoo:parity")
        >>> repaired.proved, repaired.changes.weights_moved
        (True, 0.0)
    """
    validated = RepairOptions.of(**vars(Options.of(**options)) | {"certify": True})
    if expect is None:
        raise Error("`expect=` must name the specification that the model should meet")
    return repair_of(repair_model(model, expect, validated, schedule, Path(checkpoint) if checkpoint else None))


@dataclass(frozen=True)
class Verification:
    """The outcome of `verify`.

    Attributes:
        result: The extracted automaton and the evidence for it, as from `extract`.
        source: The verdict on the model against the `source` that `verify` was given.
        expect: The verdict against the `expect` that `verify` was given, or None if there was none.
    """

    result: Result
    source: Verdict
    expect: Verdict | None

    @property
    def status(self) -> str:
        """The worse of the two statuses. From best to worst: "agrees", "unsettled" (not decided), "differs"."""
        return worst(self.source, self.expect).status

    @property
    def ok(self) -> bool:
        """Whether the model agrees with the source and any `expect` on all words up to `result.max_length`."""
        return worst(self.source, self.expect).ok

    @property
    def counterexample(self) -> Word | None:
        """A word on which the model is wrong, if one is known."""
        return worst(self.source, self.expect).counterexample


@with_keywords_of(Options)
def verify(
    source: Any,
    *,
    alphabet: Iterable[Any] | None = None,
    max_length: int | str | None = None,
    strategy: str = "auto",
    expect: Any = None,
    model: Any = None,
    schedule: Schedule = DEFAULT_SCHEDULE,
    **options: Any,
) -> Verification:
    """Make the round trip: compile a source, save and load the model, extract its automaton, and compare the two.

    Args:
        source: Anything that `compile` takes.
        alphabet: The symbols, for a regular expression or a RASP program.
        max_length: Consider words of up to this many symbols. The default is 32. If `model` is given, the default is
            that of `extract`.
        strategy: As for `compile`.
        expect: A second specification to verify the model against.
        model: A model to compare with the source. Nothing is then compiled or saved.
        schedule: As for `extract`.

    Returns:
        The extraction and the verdicts.

    Raises:
        Error: If an input cannot be read, or an option is invalid.

    Example:
        >>> import cachestate as cs
        >>> cs.verify("zoo:parity", max_length=8).ok
        True
    """
    # Only a deterministic machine with labels can be compiled. So a weighted automaton becomes one whose states are its
    # beliefs (its normalised state weights after a prefix), each labelled by its next-symbol distribution.
    loaded = (load_labelled if model is None else load_source)(source, alphabet)
    if model is not None and alphabet is not None:
        options["alphabet"] = loaded.alphabet if isinstance(loaded, RaspSource) else list(alphabet)
    validated = Options.of(max_length=max_length, **options)
    if model is None:
        if isinstance(max_length, str):
            raise Error("a compiled model has a last position, so `max_length=` must be a number")
        plan = make_plan(load_labelled(loaded), DEFAULT_LENGTH if max_length is None else max_length, strategy)
        with tempfile.TemporaryDirectory() as folder:
            plan.build().save(Path(folder) / "model.pt")
            model = load_model(Path(folder) / "model.pt")
        # `truth` is the machine to compare with. Transitions that its file left undefined lead to an added state,
        # `missing`, whose words are normally skipped. A compiled model must label those too, so `missing` is cleared.
        # For a RASP program, `plan.truth` is the equivalent automaton.
        truth: Any = replace(loaded, missing=None) if isinstance(loaded, Automaton) else plan.truth
    else:
        # A regular expression is kept as text, so that it is read again over the model's alphabet.
        truth = source if isinstance(source, str) and source.startswith("regex:") else loaded

    def expected(task: Task) -> list[Expected]:
        """Load the machines to compare with, once the model's alphabet and kind of labels (`task`) are known."""
        return expected_of(truth, task, validated, source) + expected_of(expect, task, validated)

    result = _warn_of_near_tie(
        result_of(*load_and_run(run_once, model, validated, expected, schedule), has_source=True)
    )
    on_source, *on_expect = verdicts_of(result)
    return Verification(result, on_source, on_expect[0] if on_expect else None)


@with_keywords_of(Options)
def explain(model: Any, *, expect: Any = None, schedule: Schedule = DEFAULT_SCHEDULE, **options: Any) -> "Explanation":
    """Extract a model's automaton, find formulas for its heads' outputs, and find out where it keeps the state.

    Args:
        model: Anything that `load_model` takes, or its result. Its heads are not analysed if it is a `BlackBox`, or
            if the option `task` is given, which spells each symbol as text or as a list of tokens. It then still gets
            its automaton, its wrong words, and a test of whether it treats all prefixes of one state alike.
        expect: As for `extract`. The counterexample and the rates of agreement then compare the model with this
            machine, and not with the extracted one.
        schedule: As for `extract`.

    Returns:
        An object with the extraction as `result`, the numbers as `report`, and `save(path)` to write an HTML page.

    Raises:
        Error: As for `extract`.

    Example:
        >>> import cachestate as cs
        >>> explanation = cs.explain(cs.compile("zoo:parity", max_length=6))
        >>> [head["formula"] for head in explanation.report["summaries"]]
        ['Mod(count(1), 2)']
    """
    from cachestate.explanation import explain_run

    validated = Options.of(**options)
    name = Path(os.path.abspath(model)).name if isinstance(model, str | os.PathLike) else "this model"
    expected = partial(expected_of, expect, options=validated)
    with load_and_run_for_analysis(model, validated, expected, schedule) as (loaded, run, budget):
        return explain_run(name, loaded, run, _warn_of_near_tie(result_of(loaded, run)), budget)


def check(model: Any, certificate: PathLike | dict[str, Any]) -> Check:
    """Check a certificate, a saved proof that a model computes an automaton, independently of the run that made it.

    Args:
        model: Anything that `load_model` converts to a `Transformer`. One that needs `config`, `vocab` or `positions`
            must go through `load_model` first.
        certificate: A `Result.certificate`, or its JSON file.

    Returns:
        An object with `ok`, and a `message` that says what is proved or why the certificate is rejected.

    Raises:
        Error: If the model is a `BlackBox`, or the file is not a certificate.

    Example:
        >>> import cachestate as cs
        >>> model = cs.compile("zoo:parity", max_length=8)
        >>> cs.check(model, cs.extract(model, certify=True).certificate).ok
        True
    """
    model = load(model, ModelDescription())
    if isinstance(model, BlackBox):
        raise weights_needed_error("a certificate", model)
    # `check_with_live_model` also compares the converted weights' logits with the user's own module's, if there is one.
    if not isinstance(certificate, str | os.PathLike):
        return check_with_live_model(model, certificate)
    with errors_prefixed_with(certificate):
        return check_with_live_model(model, parse(read_text(certificate)))


def _warn_of_near_tie(result: Result) -> Result:
    """Return the result, after a warning if on some word the gap in logits between two labels (the margin) is tiny."""
    # With `labels="legal"`, any legal move is right, so a tie between two of them is harmless.
    if result.near_tie and run_of(result).main.task.readout.kind != "legal":
        warn(f"two labels are a near tie (margin {result.min_margin:.1e}): other arithmetic may label them otherwise")
    return result
