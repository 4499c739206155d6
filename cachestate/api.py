"""The public functions."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachestate.automata.compare import opened, reordered
from cachestate.automata.errors import Error, notify
from cachestate.automata.files import PathLike, naming, read_text
from cachestate.automata.formats.json_file import parse
from cachestate.automata.interrupts import deferred_interrupt
from cachestate.automata.machine import Automaton, Word, spell
from cachestate.checker import Check, check_certificate
from cachestate.extractor import extraction
from cachestate.extractor.expect import judge
from cachestate.extractor.options import Options
from cachestate.extractor.reading import read_task
from cachestate.extractor.result import Result, Verdict
from cachestate.sources import DEFAULT_LENGTH, RaspSource, load_automaton, load_source
from cachestate.transformer.checkpoints import from_object, read_model
from cachestate.transformer.lessons import Lesson, Settings
from cachestate.transformer.model import Transformer

if TYPE_CHECKING:
    from cachestate.analysis.explanation import Explanation
    from cachestate.compiler.plan import Plan

CHECK_GB = 1.0  # for the extraction that checks a compiled model


def load_model(model: Any, *, vocab: Sequence[object] | None = None) -> Transformer:
    """Read a checkpoint, running no code from it; or take a live Tracr, TransformerLens or transformers model."""
    if type(model).__module__.startswith("tracr."):
        from cachestate.compiler.tracr_model import from_tracr

        model = from_tracr(model)
    elif isinstance(model, str | os.PathLike):
        model = read_model(model)
    elif not isinstance(model, Transformer):
        model = from_object(model)
    return model if vocab is None else model.with_vocab(vocab)


def compile(
    source: Any, *, alphabet: Iterable[Any] | None = None, max_length: int = DEFAULT_LENGTH, strategy: str = "auto"
) -> Transformer:
    """Weights that compute an automaton or a RASP program on every word of up to `max_length` symbols.

    The weights are extracted again and compared with the source before they are returned.
    """
    return build_checked(make_plan(load_source(source, alphabet), max_length, strategy))


def train(source: Any, *, checkpoint: PathLike | None = None, progress: bool = False, **settings: Any) -> Transformer:
    """A small transformer trained on an automaton. The settings are the flags of `cachestate train`.

    With `checkpoint`, the run keeps its state in that file, and resumes from it.
    """
    return Lesson(load_automaton(source), Settings(**settings)).teach(
        Path(checkpoint) if checkpoint else None, progress
    )


def extract(model: Any, *, expect: Any = None, **options: Any) -> Result:
    """The automaton that a model computes. The options are the flags of `cachestate extract`.

    Ctrl-C ends the budget, and the result is for the length reached.
    """
    settings, model = Options.of(**options), load_model(model)
    expected = None if expect is None else _expected(expect, model, settings)
    with deferred_interrupt():
        result = extraction.extract(model, settings)
        if expected is not None:
            result = replace(result, expect=judge(result, expected))
    if result.near_tie:
        notify(f"two labels are a near tie (margin {result.min_margin:.1e}): float32 may label some words otherwise")
    return result


@dataclass(frozen=True)
class Verification:
    """A model against its source and, if one was given, against another expected automaton."""

    result: Result
    source: Verdict
    expect: Verdict | None

    @property
    def _worst(self) -> Verdict:
        verdicts = [verdict for verdict in (self.source, self.expect) if verdict]
        return min(verdicts, key=lambda verdict: ("differs", "unsettled", "agrees").index(verdict.status))

    @property
    def status(self) -> str:
        return self._worst.status

    @property
    def ok(self) -> bool:
        return self._worst.ok

    @property
    def counterexample(self) -> Word | None:
        return self._worst.counterexample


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
    loaded, truth = load_source(source, alphabet), None
    if model is not None and alphabet is not None:
        options["alphabet"] = loaded.alphabet if isinstance(loaded, RaspSource) else list(alphabet)
    if model is None:
        plan = make_plan(loaded, DEFAULT_LENGTH if max_length is None else max_length, strategy)
        with tempfile.TemporaryDirectory() as folder:
            plan.build().save(Path(folder) / "model.pt")
            model, truth = load_model(Path(folder) / "model.pt"), plan.truth
    model, settings = load_model(model), Options.of(max_length=max_length, **options)
    truth = (
        _expected(source if isinstance(source, str) and source.startswith("regex:") else loaded, model, settings)
        if truth is None
        else truth
    )
    expected = None if expect is None else _expected(expect, model, settings)
    result = extract(model, max_length=max_length, **options)
    own, other = judge(result, truth), None if expected is None else judge(result, expected)
    more = {"source": replace(result, expect=own).report["expect"], "status": Verification(result, own, other).status}
    return Verification(replace(result, expect=other or own, _more=result._more | more), own, other)


def explain(model: Any, **options: Any) -> "Explanation":
    """Extract, and find where the model keeps its state. Gives `.result`, `.report`, and `.save(path)` for the page."""
    from cachestate.analysis import explanation

    return explanation.explain(extract(model, **options))


def check(model: Any, certificate: PathLike | dict[str, Any]) -> Check:
    """Whether a certificate holds for a model: `.ok`, and a `.message` that says what is proved or what fails."""
    model = load_model(model)
    if isinstance(certificate, dict):
        return check_certificate(model, certificate)
    with naming(certificate):
        return check_certificate(model, parse(read_text(certificate)))


def make_plan(source: Automaton | RaspSource, length: int, strategy: str) -> "Plan":
    from cachestate.compiler.plan import plan_automaton, plan_program

    if isinstance(source, Automaton):
        return plan_automaton(source, length, strategy)
    if strategy != "auto":
        raise Error("--strategy is for automata; a RASP program is compiled as it stands")
    return plan_program(source.expression, source.alphabet, length)


def build_checked(plan: "Plan", progress: bool = False) -> Transformer:
    model = plan.build()
    result = extraction.extract(model, Options(engine="cascade", memory=CHECK_GB, progress=progress))
    verdict = judge(result, plan.truth)
    if verdict.counterexample is not None:
        raise Error(
            f"the weights would be wrong, so there are none: {spell(verdict.counterexample)} gives "
            f"{verdict.model_label}, not {verdict.expected_label}"
        )
    if verdict.checked_length < result.max_length:
        notify(
            f"the weights were checked on every word only up to length {verdict.checked_length}, and on samples past it"
        )
    return model


def _expected(source: Any, model: Transformer, options: Options) -> Automaton:
    """Read before the extraction starts, so that a mistake in it costs no time."""
    task = read_task(model, options)
    loaded = load_source(source, task.alphabet)
    automaton = load_automaton(loaded, max_length=task.length)
    return reordered(
        opened(automaton) if isinstance(loaded, RaspSource) and task.has_empty else automaton, task.alphabet
    )
