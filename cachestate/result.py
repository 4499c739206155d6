"""What a run gives its caller, and the report. These are made once, from the finished run."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from cachestate.automata.compare import distinguish, isomorphism, opened
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word, reachable
from cachestate.base.errors import Error
from cachestate.base.files import PathLike, write_whole
from cachestate.certifying import LARGEST_MARGIN, certificate_of
from cachestate.question.called import Called
from cachestate.question.evidence import Agreement, Standing
from cachestate.question.readout import NEAR_TIE, Distribution
from cachestate.run import Held, Run
from cachestate.statement import about_expected, about_extracted
from cachestate.transformer.base_model import Model, config_of, origin_of
from cachestate.transformer.model import Transformer, hash_of
from cachestate.transformer.shapes import count_blocks

FORMAT, VERSION = "cachestate-report", 1
LISTED_OUTPUTS = 1000  # a language model's whole vocabulary would swamp the report
# These are shown in other ways, or only if they are unusual.
UNREPORTED = "progress", "prompt_text", "config", "read_at", "words", "scheduler"
WORST_FIRST = "differs", "unsettled", "agrees"


@dataclass(frozen=True)
class Expected:
    name: str  # as the statement calls it
    automaton: Automaton  # with the user's own states, on the question's alphabet


@dataclass(frozen=True)
class Verdict:
    """The model against an automaton that it was expected to compute. The fields are those of the report's `expect`."""

    status: str  # "agrees", "differs" or "unsettled"
    isomorphic: bool  # the extracted automaton and the expected one
    checked_length: int  # every word up to here was compared
    counterexample: Word | None  # the shortest word known on which the model is wrong
    model_label: str | None = None
    expected_label: str | None = None
    reason: str | None = None  # why it is unsettled
    exact_length: int = field(default=-1, kw_only=True)
    certified_length: int | None = field(default=None, kw_only=True)
    statement: str = field(default="", kw_only=True, compare=False)
    agreement: list[Agreement] = field(default_factory=list, kw_only=True, compare=False, repr=False)
    certification: dict[str, Any] | None = field(default=None, kw_only=True, compare=False, repr=False)
    mapping: dict[int, str | int] | None = field(default=None, kw_only=True, compare=False)

    @property
    def ok(self) -> bool:
        return self.status == "agrees"


@dataclass(frozen=True, repr=False, kw_only=True)
class Result:
    """An automaton, and how far it holds. The fields are those of the report."""

    automaton: Automaton
    fit: str
    fits: bool  # False if no small automaton fits
    unique: bool
    exact_length: int
    certified_length: int | None
    counterexample: Word | None
    agreement: list[Agreement]
    candidates: list[dict[str, Any]]
    expect: Verdict | None
    statement: str
    _model: Model  # as it was given, before --vocab
    _run: Run
    _source: Verdict | None  # only from `verify`

    def __repr__(self) -> str:
        exact = f"exact to length {self.exact_length} of {self.max_length}"
        return f"Result({self.states} states, {exact}, by the {self.engine})"

    def __str__(self) -> str:
        return self.statement

    def _repr_svg_(self) -> str | None:
        return self.automaton._repr_svg_()

    @property
    def states(self) -> int:
        return self.automaton.states

    @property
    def engine(self) -> str:
        return self._run.survey.engine

    @property
    def stopped(self) -> str | None:
        return self._run.stopped

    @property
    def max_length(self) -> int:
        return self._run.runner.question.length

    @property
    def growth(self) -> list[int]:
        return self._run.survey.covers.growth

    @property
    def tolerance(self) -> float:
        merges = self._run.survey.merges
        return 0.0 if merges is None else float(merges.widest)

    @property
    def min_margin(self) -> float:
        return self._run.min_margin

    @property
    def near_tie(self) -> bool:
        return self.min_margin < NEAR_TIE

    @property
    def cache_classes(self) -> list[list[int]]:
        """[block][position] how many classes the cascade kept; 1 where nothing reads the cache. Empty for the tree."""
        survey = self._run.survey
        if survey.merges is None or not isinstance(self._model, Transformer):
            return []
        blocks = range(count_blocks(self._model.weights))
        return [survey.merges.cache_classes.get(block, [1] * (survey.length + 1)) for block in blocks]

    @property
    def access_words(self) -> list[Word]:
        """[state] the first word that reaches it."""
        return list(self.automaton.access_words().values())

    def state_of(self, word: Iterable[object]) -> int:
        return self.automaton.state_of(word)

    def distinguish(self, state: int, other: int) -> Word | None:
        """A shortest continuation after which the two states have different labels."""
        if state not in range(self.states) or other not in range(self.states):
            raise Error(f"the states are numbers from 0 to {self.states - 1}; `state_of` gives a word's")
        return distinguish(self.automaton, int(state), int(other))

    @property
    def report(self) -> dict[str, Any]:
        """Plain data, as `--report` writes it."""
        run, readout = self._run, self._run.runner.question.readout
        origin = origin_of(self._model)
        report = {
            "format": FORMAT,
            "version": VERSION,
            "statement": self.statement,
            "settings": self._settings(),
            "model": {"kind": origin.kind, "causal": run.runner.is_causal, "conversion_error": origin.conversion_error},
            "states": self.states,
            "engine": self.engine,
            "stopped": self.stopped,
            "capped": run.capped,
            "max_length": self.max_length,
            "covered_length": run.covered_length,
            "proposed_length": run.survey.proposal and run.survey.proposal.length,
            "exact_length": self.exact_length,
            "certified_length": self.certified_length,
            "tolerance": self.tolerance,
            "growth": self.growth,
            "candidates": self.candidates,
            "unique": self.unique,
            "free": _free(run),
            "fits": self.fits,
            "near_tie": self.near_tie,
            "counterexample": self.counterexample,
            "min_margin": self.min_margin if math.isfinite(self.min_margin) else None,
            "precision": self._precision(),
            "rechecked_below": run.scout.used_threshold,
            "agreement": [asdict(row) for row in self.agreement],
            "expect": self.expect and asdict(self.expect),
        }
        if isinstance(readout, Distribution):
            report["centres"] = dict(zip(readout.known_labels, readout.centres.tolist()))
        if run.options.certify:
            report["certification"] = _certification(run.extracted.standing)
        if self._source is not None:
            report |= {"source": asdict(self._source), "status": worst(self.expect, self._source).status}
        return json.loads(json.dumps(report))

    def _precision(self) -> dict[str, str | None]:
        if isinstance(runner := self._run.runner, Called):
            return {"stored": None, "evaluated": str(runner.tried.dtype).removeprefix("torch.")}
        assert isinstance(self._model, Transformer)
        stored = sorted({str(weight.dtype).removeprefix("torch.") for weight in self._model.weights.values()})
        return {"stored": ", ".join(stored), "evaluated": "float64"}

    def _settings(self) -> dict[str, Any]:
        options, question = self._run.options, self._run.runner.question
        vocab = options.vocab or config_of(self._model).vocab or ()
        settings = {key: value for key, value in vars(options).items() if key not in UNREPORTED}
        settings |= {} if question.read_at == "last" else {"read_at": question.read_at}
        settings |= {} if options.words == "uniform" else {"words": options.words}
        return settings | {
            "model_hash": hash_of(self._model) if isinstance(self._model, Transformer) else None,
            "alphabet": question.alphabet,
            "prompt": [vocab[token] for token in question.prompt],
            "suffix": [vocab[token] for token in question.suffix],
            "outputs": question.outputs if len(question.outputs) <= LISTED_OUTPUTS else options.outputs,
            "fit": self.fit,
        }

    @property
    def certificate(self) -> dict[str, Any]:
        """Plain data, as `--certificate` writes it. It is about the expected automaton, if there is one."""
        if not self._run.options.certify:
            raise Error("there is a certificate only with certify=True")
        return copy.deepcopy(self._certificate)

    @cached_property
    def _certificate(self) -> dict[str, Any]:
        assert isinstance(self._model, Transformer)
        return certificate_of(self._model, self._run, [self._run.extracted, *self._run.expected][-1])

    def save_report(self, path: PathLike) -> None:
        write_whole(path, json.dumps(self.report, indent=1, ensure_ascii=False) + "\n")


def worst(*verdicts: Verdict | None) -> Verdict:
    return min(filter(None, verdicts), key=lambda verdict: WORST_FIRST.index(verdict.status))


def verdicts_of(run: Run, expected: list[Expected]) -> list[Verdict]:
    return [_verdict(run, one, held) for one, held in zip(expected, run.expected, strict=True)]


def result_of(model: Model, run: Run, expect: Verdict | None = None, source: Verdict | None = None) -> Result:
    standing, automaton = run.extracted.standing, run.fitted.automaton
    fits = run.fitted.explains or standing.is_exact
    return Result(
        automaton=automaton,
        fit=run.fitted.fit,
        fits=fits,
        unique=not _free(run),
        exact_length=standing.exact_length,
        certified_length=_certified_length(standing) if run.options.certify else None,
        counterexample=standing.refutation.word if standing.refutation else None,
        agreement=standing.agreement,
        candidates=run.fitted.candidates,
        expect=expect,
        statement=worst(expect, source).statement if expect else about_extracted(standing, automaton.states, fits),
        _model=model,
        _run=run,
        _source=source,
    )


def _verdict(run: Run, expected: Expected, held: Held) -> Verdict:
    standing, refuted, minimal = held.standing, held.standing.refutation, held.subject.automaton
    extracted = run.fitted.automaton
    mapping = isomorphism(extracted if run.runner.question.has_empty else opened(extracted), expected.automaton)
    names = expected.automaton.names or range(expected.automaton.states)
    needed_length = max(reachable(minimal).values())
    reason = None if refuted else _why_unsettled(standing, needed_length)
    return Verdict(
        status="unsettled" if reason else standing.status,
        isomorphic=mapping is not None,
        checked_length=standing.compared_length if refuted else standing.exact_length,
        counterexample=refuted.word if refuted else None,
        model_label=refuted.model_label if refuted else None,
        expected_label=refuted.automaton_label if refuted else None,
        reason=reason,
        exact_length=standing.exact_length,
        certified_length=None if standing.proof is None else standing.proof.length,
        statement=about_expected(standing, expected.name, minimal.states, needed_length),
        agreement=standing.agreement,
        certification=None if standing.proof is None else _certification(standing),
        mapping=None if mapping is None else _named(mapping, extracted, names),
    )


def _named(mapping: dict[int, int], extracted: Automaton, names: Any) -> dict[int, str | int]:
    """A start that `opened` added stands for the extracted automaton's own, if no word comes back to that."""
    start = mapping.get(extracted.start, mapping.get(extracted.states))
    return {state: names[mapping.get(state, start)] for state in range(extracted.states)}


def _why_unsettled(standing: Standing, needed_length: int) -> str | None:
    if standing.is_tied:
        return f"a word of {min(standing.differing)} symbols is a near tie between two labels"
    if not standing.is_exact:
        return f"every word was compared only up to length {standing.exact_length} of {standing.max_length}"
    if needed_length > standing.max_length:
        return (
            f"the range is too short: some expected states take {needed_length} symbols to reach, "
            f"and it ends at {standing.max_length}"
        )
    return None


def _free(run: Run) -> list[str]:
    """What the model leaves to choice in an automaton of this size: "moves", "start", both or neither."""
    question, cover = run.runner.question, run.fitted.cover
    no_word_has_a_label = not question.has_empty and not run.survey.length and len(question.outputs) > 1
    return ["moves"] * (not cover.moves_fixed) + ["start"] * (not cover.start_fixed or no_word_has_a_label)


def _certified_length(standing: Standing) -> int:
    return -1 if standing.proof is None else standing.proof.length


def _certification(standing: Standing) -> dict[str, Any]:
    proof = standing.proof
    assert proof is not None
    margins = {length: min(margin, LARGEST_MARGIN) for length, margin in proof.margins.items()}
    lengths = [
        {"length": length, "status": standing.status_at(length), "margin": margins.get(length)}
        | ({"reason": reason} if (reason := standing.reason_at(length)) else {})
        for length in range(standing.max_length + 1)
    ]
    least = min((margins[length] for length in range(proof.length + 1)), default=None)
    found: dict[str, Any] = {"method": proof.method, "min_margin": least, "lengths": lengths}
    if proof.float32_margin is not None:
        holds = proof.float32_margin > 0
        found["float32"] = {"holds": holds, "min_margin": min(proof.float32_margin, LARGEST_MARGIN) if holds else None}
    return found
