"""The public functions."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachestate.automata.formats.json_file import parse
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word, spell
from cachestate.base.budget import Budget
from cachestate.base.errors import Error, notify
from cachestate.base.files import PathLike, naming, read_text
from cachestate.base.interrupts import deferred_interrupt
from cachestate.base.pools import evaluating
from cachestate.expecting import expected_of
from cachestate.inquiry import Inquiry, black_box_scout, inquire
from cachestate.loading import Given, load
from cachestate.proof.certificate import parse as parse_certificate
from cachestate.proof.checker import Check, check_certificate
from cachestate.question.called import Mismatch
from cachestate.question.fast.scout import Scout
from cachestate.question.options import Options
from cachestate.question.question import Question
from cachestate.question.reading import called_runner, own_pass_of, reference_runner
from cachestate.question.runner import Reference
from cachestate.result import Result, result_of
from cachestate.run import budget_for, run
from cachestate.sources import DEFAULT_LENGTH, RaspSource, load_labelled, load_source, load_teacher
from cachestate.transformer.base_model import origin_of
from cachestate.transformer.black_box import BlackBox, needs_weights, try_out
from cachestate.transformer.lessons import Lesson, Settings
from cachestate.transformer.model import Transformer, network_of
from cachestate.transformer.tagger import read_at_last_symbol
from cachestate.verdict import Expected, Verdict, worst

if TYPE_CHECKING:
    from cachestate.compiler.plan import Plan
    from cachestate.explanation import Explanation

CHECK_GB = 1.0  # for the extraction that checks a compiled model


def load_model(
    model: Any,
    *,
    vocab: Sequence[object] | None = None,
    outputs: Sequence[object] | None = None,
    positions: int | None = None,
    config: Any = None,
) -> Transformer | BlackBox:
    """Read a checkpoint, running no code from it; or take a live module, a function, or a Python file's `model`.

    What can be converted gives a `Transformer`, and anything else that can be called gives a `BlackBox`.
    `config` is what a bare state dict cannot tell, as a dictionary, JSON text or a JSON file.
    """
    loaded = load(model, Given(vocab, outputs, positions, config))
    if isinstance(loaded, BlackBox):
        try_out(loaded)
    return loaded


def compile(
    source: Any, *, alphabet: Iterable[Any] | None = None, max_length: int = DEFAULT_LENGTH, strategy: str = "auto"
) -> Transformer:
    """Weights that compute an automaton or a RASP program on every word of up to `max_length` symbols.

    The weights are extracted again and compared with the source before they are returned.
    """
    return build_checked(make_plan(load_labelled(source, alphabet), max_length, strategy))


def train(source: Any, *, checkpoint: PathLike | None = None, progress: bool = False, **settings: Any) -> Transformer:
    """A small transformer trained on an automaton or a process. The settings are the flags of `cachestate train`.

    With `checkpoint`, the run keeps its state in that file, and resumes from it.
    """
    if strange := sorted(set(settings) - set(vars(Settings()))):
        raise Error(f"there is no setting {strange[0]}; the settings are {', '.join(vars(Settings()))}")
    return Lesson(load_teacher(source), Settings(**settings)).teach(Path(checkpoint) if checkpoint else None, progress)


def extract(model: Any, *, expect: Any = None, **options: Any) -> Result:
    """The automaton that a model computes. The options are the flags of `cachestate extract` that write no file.

    The main ones:
        expect      "zoo:NAME", "regex:PATTERN", a file or an `Automaton` to hold the model against
        prompt      the tokens before every word, if the start token is not named <bos>
        alphabet    the tokens that words are made of
        max_length  of a word
        seconds     a cap on the time
        certify     True for a proof from the weights
        fit         "probabilistic" or "hidden", for a language model's probabilities
        labels      "support", with a `threshold` such as 0.05, for the words that a language model allows

    Ctrl-C ends the budget, and the result is for the length reached.
    """
    settings = Options.of(**options)
    model, inquiry = _load_and_run(model, settings, lambda question: expected_of(expect, question, settings))
    return _noted(result_of(model, inquiry, *inquiry.verdicts))


@dataclass(frozen=True)
class Verification:
    """A model against its source and, if one was given, against another expected automaton."""

    result: Result
    source: Verdict
    expect: Verdict | None

    @property
    def status(self) -> str:
        return worst(self.source, self.expect).status

    @property
    def ok(self) -> bool:
        return worst(self.source, self.expect).ok

    @property
    def counterexample(self) -> Word | None:
        return worst(self.source, self.expect).counterexample


def verify(
    source: Any,
    *,
    alphabet: Iterable[Any] | None = None,
    max_length: int | None = None,
    strategy: str = "auto",
    expect: Any = None,
    model: Any = None,
    **options: Any,
) -> Verification:
    """Compile (or take `model`), save, load, extract, and compare with the source's own meaning and with `expect`."""
    loaded = (load_labelled if model is None else load_source)(source, alphabet)
    if model is not None and alphabet is not None:
        options["alphabet"] = loaded.alphabet if isinstance(loaded, RaspSource) else list(alphabet)
    settings = Options.of(max_length=max_length, **options)
    if model is None:
        plan = make_plan(load_labelled(loaded), DEFAULT_LENGTH if max_length is None else max_length, strategy)
        with tempfile.TemporaryDirectory() as folder:
            plan.build().save(Path(folder) / "model.pt")
            model = load_model(Path(folder) / "model.pt")
        # A compiled model also has to give `dead` after a missing move.
        truth: Any = replace(loaded, missing=None) if isinstance(loaded, Automaton) else plan.truth
    else:
        truth = source if isinstance(source, str) and source.startswith("regex:") else loaded  # on the model's symbols

    def expected(question: Question) -> list[Expected]:
        return expected_of(truth, question, settings, source) + expected_of(expect, question, settings)

    model, inquiry = _load_and_run(model, settings, expected)
    own, *other = inquiry.verdicts
    result = result_of(model, inquiry, expect=inquiry.verdicts[-1], source=own)
    return Verification(_noted(result), own, other[0] if other else None)


def explain(model: Any, *, expect: Any = None, **options: Any) -> "Explanation":
    """Extract, and find where the model keeps its state. Gives `.result`, `.report`, and `.save(path)` for the page."""
    from cachestate.explanation import explain_run

    settings = Options.of(**options)
    name = Path(os.path.abspath(model)).name if isinstance(model, str | os.PathLike) else "this model"
    model = _read_at_last_symbol(load(model, Given(config=settings.config), settings.vocab), settings, "`explain`")
    try:
        scout = _scout(model, settings, "`explain`")
        assert isinstance(model, Transformer)
        expected = expected_of(expect, scout.exact.question, settings)
        whole = Budget.of(math.inf, settings.seconds, settings.memory, settings.progress)
        with deferred_interrupt():  # Ctrl-C ends the analyses too
            inquiry = inquire(scout, settings, expected, None if settings.seconds is None else whole)
            return explain_run(name, model, inquiry.run, _noted(result_of(model, inquiry, *inquiry.verdicts)), whole)
    except Mismatch as mismatch:
        raise _rejection(model, mismatch, "`explain`", settings.dtype) from None


def check(model: Any, certificate: PathLike | dict[str, Any]) -> Check:
    """Whether a certificate holds for a model: `.ok`, and a `.message` that says what is proved or what fails."""
    model = load(model, Given())
    if isinstance(model, BlackBox):
        raise needs_weights("a certificate", model)
    if not isinstance(certificate, str | os.PathLike):
        return _checked(model, certificate)
    with naming(certificate):
        return _checked(model, parse(read_text(certificate)))


def _checked(model: Transformer, certificate: Any) -> Check:
    """The checker sees only converted weights, so a live module is also held against those on the claim's words."""
    found = check_certificate(model, certificate)
    if not found.ok or origin_of(model).live is None:
        return found
    question, options = parse_certificate(certificate).question, Options()
    runner = Reference.of(question, network_of(model), options.memory * 1e9)
    try:
        with evaluating():
            own = own_pass_of(model, runner, replace(options, read_at=question.read_at))
            own.check_up_to(runner, question.length)
    except Mismatch as mismatch:
        return found if mismatch.is_rounding else Check(False, _why_rejected(model, mismatch))
    return found


def make_plan(source: Automaton | RaspSource, length: int, strategy: str) -> "Plan":
    from cachestate.compiler.plan import plan_automaton, plan_program

    if isinstance(source, Automaton):
        return plan_automaton(source, length, strategy)
    if strategy != "auto":
        raise Error("--strategy is for automata; a RASP program is compiled as it stands")
    return plan_program(source.expression, source.alphabet, length)


def build_checked(plan: "Plan", progress: bool = False) -> Transformer:
    model, options = plan.build(), Options(engine="cascade", memory=CHECK_GB, progress=progress)
    scout = Scout.plain(reference_runner(model, options))
    standing = run(scout, options, [plan.truth], budget_for(options)).expected[0].standing
    if (refuted := standing.refutation) is not None:
        raise Error(
            f"the weights would be wrong, so there are none: {spell(refuted.word)} gives "
            f"{refuted.model_label}, not {refuted.automaton_label}"
        )
    if not standing.is_exact:
        notify(
            f"the weights were checked on every word only up to length {standing.exact_length}, and on samples past it"
        )
    return model


def _load_and_run(
    source: Any, options: Options, expected: Callable[[Question], list[Expected]]
) -> tuple[Transformer | BlackBox, Inquiry]:
    """Load the model and run it. If its conversion fails on the question's words, run it again as a black box."""
    model = load(source, Given(config=options.config), options.vocab)
    needs = "a proof" if options.certify else None
    model = _read_at_last_symbol(model, options, needs)
    while True:
        try:
            scout = _scout(model, options, needs)
            return model, inquire(scout, options, expected(scout.exact.question))
        except Mismatch as mismatch:
            if needs or (live := origin_of(model).live) is None:
                raise _rejection(model, mismatch, needs, options.dtype) from None
            notify(f"this module is called as a black box, so it gets no proofs: {_why_rejected(model, mismatch)}")
            named = model if options.vocab is None else model.with_vocab(options.vocab)
            model = BlackBox.in_place_of(named, live, mismatch.gap)


def _read_at_last_symbol(model: Transformer | BlackBox, options: Options, needs: str | None) -> Transformer | BlackBox:
    """A token classifier is read at the word's last symbol, unless the options say where to read."""
    if options.suffix is not None or options.read_at is not None or (tagger := read_at_last_symbol(model)) is None:
        return model
    if needs:
        raise Error(
            f"{needs} cannot read a token classifier before its closing token; give --suffix '[]' to drop that token"
        )
    return tagger


@evaluating()
def _scout(model: Transformer | BlackBox, options: Options, needs: str | None) -> Scout:
    """`needs` names what cannot do without weights."""
    model = model if options.vocab is None else model.with_vocab(options.vocab)
    if isinstance(model, Transformer):
        runner = reference_runner(model, options)
        return Scout(runner, own=own_pass_of(model, runner, options))
    if needs:
        raise needs_weights(needs, model)
    return black_box_scout(called_runner(model, options))


def _rejection(model: Transformer | BlackBox, mismatch: Mismatch, needs: str | None, dtype: str | None) -> Error:
    if origin_of(model).live is None:  # the float64 pass was held against our own pass in another type
        return Error(f"in {dtype} the model's logits are off by {mismatch.gap:.3g}; choose a wider --dtype")
    return Error(f"{needs} needs the model's weights, but {_why_rejected(model, mismatch)}")


def _why_rejected(model: Transformer | BlackBox, mismatch: Mismatch) -> str:
    masked = origin_of(model).masked
    cause = f" (it treats token {masked[0]} as padding, and the words may contain that token)" if masked else ""
    return f"the conversion is rejected, since on these words its logits are off by up to {mismatch.gap:.3g}{cause}"


def _noted(result: Result) -> Result:
    if result.near_tie:
        notify(f"two labels are a near tie (margin {result.min_margin:.1e}): other arithmetic may label them otherwise")
    return result
