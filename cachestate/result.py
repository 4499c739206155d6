"""What a run gives its caller, and the report. These are made once, from the finished run."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from cachestate.automata.compare import distinguish
from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import Word
from cachestate.base.errors import Error
from cachestate.base.files import PathLike, write_whole
from cachestate.certifying import certificate_of
from cachestate.diagnosis import Diagnosis
from cachestate.extractor.futures.distance import Distance
from cachestate.futures_run import FuturesRun
from cachestate.inquiry import Inquiry
from cachestate.qualifiers import qualifiers_of, qualifiers_of_process, type_name
from cachestate.question.evidence import Agreement, Standing
from cachestate.question.readout import NEAR_TIE, Distribution, Support
from cachestate.run import Run
from cachestate.sources import load_process
from cachestate.statement import about_extracted, about_fitted
from cachestate.transformer.base_model import Model, config_of, origin_of
from cachestate.transformer.model import Transformer, hash_of
from cachestate.transformer.shapes import count_blocks
from cachestate.verdict import Verdict, certification_of, worst

FORMAT, VERSION = "cachestate-report", 1
LISTED_OUTPUTS = 1000  # a language model's whole vocabulary would swamp the report
# These are shown in other ways, or only if they are unusual.
UNREPORTED = "progress", "prompt_text", "config", "read_at", "words", "scheduler", "dtype"


@dataclass(frozen=True, repr=False, kw_only=True)
class Result:
    """A machine, and how far it holds. The fields are those of the report."""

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
    distance: Distance | None  # None unless the machine has probabilities
    diagnosis: Diagnosis | None  # None if it fits
    _machine: Automaton | Weighted | None
    _model: Model  # as it was given, before --vocab
    _run: Run | FuturesRun
    _capped: bool
    _source: Verdict | None  # only from `verify`

    def __repr__(self) -> str:
        exact = f"exact to length {self.exact_length} of {self.max_length}"
        return f"Result({self.states} states, {exact}, by the {self.engine})"

    def __str__(self) -> str:
        return self.statement

    def _repr_svg_(self) -> str | None:
        return self._machine._repr_svg_() if self._machine else None

    @property
    def automaton(self) -> Automaton:
        if isinstance(self._machine, Weighted):
            raise Error('fit="hidden" gives a weighted automaton, which is `weighted`')
        if self._machine is None:
            raise Error(f"no machine was found: {self.diagnosis and self.diagnosis.advice}")
        return self._machine

    @property
    def weighted(self) -> Weighted:
        """That of `fit="hidden"`; or an automaton with emissions, as matrices."""
        return self._machine if isinstance(self._machine, Weighted) else load_process(self.automaton)

    @property
    def states(self) -> int:
        """0 if no machine was found."""
        return self._machine.states if self._machine else 0

    @property
    def rank(self) -> int | None:
        return self._run.rank if isinstance(self._run, FuturesRun) else None

    @property
    def singular_values(self) -> list[float]:
        spectrum = self._run.spectrum if isinstance(self._run, FuturesRun) else None
        return spectrum.values.tolist() if spectrum else []

    @property
    def engine(self) -> str:
        return self._run.engine

    @property
    def stopped(self) -> str | None:
        return self._run.stopped

    @property
    def max_length(self) -> int:
        return self._run.runner.question.length

    @property
    def growth(self) -> list[int]:
        return self._run.growth

    @property
    def tolerance(self) -> float:
        merges = self._run.survey.merges if isinstance(self._run, Run) else None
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
        survey = self._run.survey if isinstance(self._run, Run) else None
        if survey is None or survey.merges is None or not isinstance(self._model, Transformer):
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
        origin, proposal = origin_of(self._model), run.survey.proposal if isinstance(run, Run) else None
        gap = origin.conversion_error
        if gap is not None and isinstance(self._model, Transformer):
            gap = max(gap, run.scout.own.gap)
        report = {
            "format": FORMAT,
            "version": VERSION,
            "statement": self.statement,
            "settings": self._settings(),
            "model": {"kind": origin.kind, "causal": run.runner.is_causal, "conversion_error": gap},
            "states": self.states,
            "engine": self.engine,
            "stopped": self.stopped,
            "capped": self._capped,
            "max_length": self.max_length,
            "limited_by": run.runner.question.limited_by,
            "covered_length": run.covered_length,
            "proposed_length": proposal and proposal.length,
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
            "distance": self.distance and asdict(self.distance),
            "diagnosis": self.diagnosis and asdict(self.diagnosis),
        }
        if self.fit == "hidden":
            report |= {"rank": self.rank, "singular_values": self.singular_values}
        if isinstance(readout, Distribution):
            report["centres"] = dict(zip(readout.known_labels, readout.centres.tolist()))
        if run.options.certify:
            report["certification"] = certification_of(run.standing)
        if self._source is not None:
            report |= {"source": asdict(self._source), "status": worst(self.expect, self._source).status}
        return json.loads(json.dumps(report))

    def _precision(self) -> dict[str, str | None]:
        evaluated = type_name(self._run.scout.own.dtype)
        if not isinstance(self._model, Transformer):
            return {"stored": None, "evaluated": evaluated}
        live = origin_of(self._model).live
        stored = (live and live.weight_types) or {weight.dtype for weight in self._model.weights.values()}
        return {"stored": ", ".join(sorted(map(type_name, stored))), "evaluated": evaluated}

    def _settings(self) -> dict[str, Any]:
        options, question = self._run.options, self._run.runner.question
        vocab = options.vocab or config_of(self._model).vocab or ()
        settings = {key: value for key, value in vars(options).items() if key not in UNREPORTED}
        settings |= {} if question.read_at == "last" else {"read_at": question.read_at}
        settings |= {} if options.words == "uniform" else {"words": options.words}
        settings |= {} if options.dtype is None else {"dtype": options.dtype}
        is_set = isinstance(question.readout, Support) and not question.readout.prunes
        return settings | {
            "labels": options.labels or ("set" if is_set else "argmax"),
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
        run = self._run
        assert isinstance(self._model, Transformer) and isinstance(run, Run)
        return certificate_of(self._model, run, [run.extracted, *run.expected][-1])

    def save_report(self, path: PathLike) -> None:
        write_whole(path, json.dumps(self.report, indent=1, ensure_ascii=False) + "\n")


def machine_of(result: Result) -> Automaton | Weighted | None:
    return result._machine


def is_by_number(result: Result) -> bool:
    """Whether the subject and the model were compared by their probabilities, and not by their labels."""
    return result.expect.distance is not None if result.expect else isinstance(result._run, FuturesRun)


def result_of(model: Model, inquiry: Inquiry, expect: Verdict | None = None, source: Verdict | None = None) -> Result:
    run, standing = inquiry.run, inquiry.run.standing
    if expect is not None:
        statement = worst(expect, source).statement
    elif isinstance(run, Run):
        qualifiers = qualifiers_of(run.scout, standing, by_cascade=run.is_by_cascade(standing))
        statement = about_extracted(standing, run.fitted.automaton.states, run.fits, qualifiers)
    else:
        qualifiers, tolerance = qualifiers_of_process(run.scout, standing), run.options.tolerance
        statement = about_fitted(run.machine, run.measured, tolerance, run.fits, run.is_cut_short, qualifiers)
    return Result(
        fit=run.fitted.fit if isinstance(run, Run) else str(run.options.fit),
        fits=run.fits,
        unique=not _free(run),
        exact_length=standing.exact_length,
        certified_length=_certified_length(standing) if run.options.certify else None,
        counterexample=standing.refutation.word if standing.refutation else None,
        agreement=standing.agreement,
        candidates=run.fitted.candidates if isinstance(run, Run) else [],
        expect=expect,
        statement=statement,
        distance=inquiry.distance,
        diagnosis=inquiry.diagnosis,
        _machine=inquiry.machine,
        _model=model,
        _run=run,
        _capped=inquiry.capped,
        _source=source,
    )


def _free(run: Run | FuturesRun) -> list[str]:
    """What the model leaves to choice in a machine of this size."""
    if isinstance(run, FuturesRun):
        return ["probabilities"]
    question, cover = run.runner.question, run.fitted.cover
    no_word_has_a_label = not question.has_empty and not run.survey.length and len(question.outputs) > 1
    return ["moves"] * (not cover.moves_fixed) + ["start"] * (not cover.start_fixed or no_word_has_a_label)


def _certified_length(standing: Standing) -> int:
    return -1 if standing.proof is None else standing.proof.length
