"""What an extraction gives, and its report."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from cachestate.automata.compare import distinguish
from cachestate.automata.errors import Error
from cachestate.automata.files import PathLike, write_whole
from cachestate.automata.machine import Automaton, Word
from cachestate.extractor.labels import Distribution
from cachestate.extractor.measure import Agreement
from cachestate.extractor.options import Options
from cachestate.extractor.survey import Survey
from cachestate.extractor.task import Task
from cachestate.transformer.model import Transformer

FORMAT, VERSION = "cachestate-report", 1
NEAR_TIE = 1e-4  # float32 rounding can plausibly close a smaller gap between logits


@dataclass(frozen=True)
class Verdict:
    """The model against an automaton that it was expected to compute."""

    status: str  # "agrees", "differs" or "unsettled"
    isomorphic: bool  # the extracted automaton and the expected one
    checked_length: int  # every word up to here was compared
    counterexample: Word | None  # the shortest word known on which the model and the expected automaton differ
    model_label: str | None = None
    expected_label: str | None = None
    reason: str | None = None  # why it is unsettled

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
    counterexample: Word | None
    agreement: list[Agreement]
    candidates: list[dict[str, Any]]
    _model: Transformer
    _options: Options
    _task: Task
    _survey: Survey
    certified_length: int | None = None
    expect: Verdict | None = None
    _more: dict[str, Any] = field(default_factory=dict)  # further keys of the report
    _certificate: Callable[[], dict[str, Any]] | None = None

    def __repr__(self) -> str:
        exact = f"exact to length {self.exact_length} of {self.max_length}"
        return f"Result({self.states} states, {exact}, by the {self.engine})"

    def _repr_svg_(self) -> str | None:
        return self.automaton._repr_svg_()

    @property
    def states(self) -> int:
        return self.automaton.states

    @property
    def engine(self) -> str:
        return self._survey.engine

    @property
    def stopped(self) -> str | None:
        return self._survey.stopped

    @property
    def max_length(self) -> int:
        return self._task.length

    @property
    def growth(self) -> list[int]:
        return self._survey.covers.growth

    @property
    def tolerance(self) -> float:
        return float(self._survey.tolerance)

    @property
    def min_margin(self) -> float:
        return self._survey.min_margin

    @property
    def near_tie(self) -> bool:
        return self.min_margin < NEAR_TIE

    @property
    def cache_classes(self) -> list[list[int]]:
        """[block][position] how many classes the cascade kept; 1 where nothing reads the cache. Empty for the tree."""
        blocks = range(len(self._task.network.blocks) if self.engine == "cascade" else 0)
        return [self._survey.cache_classes.get(block, [1] * (self._survey.behaviour.length + 1)) for block in blocks]

    @property
    def access_words(self) -> list[Word]:
        """[state] the first word that reaches it."""
        return list(self.automaton.access_words().values())

    def state_of(self, word: Iterable[object]) -> int:
        return self.automaton.state_of(word)

    def distinguish(self, state: int, other: int) -> Word | None:
        """A shortest continuation after which the two states have different labels."""
        if not (0 <= state < self.states and 0 <= other < self.states):
            raise Error(f"the states are numbered from 0 to {self.states - 1}")
        return distinguish(self.automaton, state, other)

    @property
    def report(self) -> dict[str, Any]:
        """Plain data, as `--report` writes it."""
        task, stored = self._task, sorted({str(w.dtype).removeprefix("torch.") for w in self._model.weights.values()})
        settings = {
            key: value for key, value in asdict(self._options).items() if key not in ("progress", "prompt_text")
        }
        settings |= {
            "model_hash": self._model._hash,
            "alphabet": task.alphabet,
            "prompt": [task.vocab[token] for token in task.prompt],
            "outputs": task.outputs if len(task.outputs) <= 1000 else settings["outputs"],
            "fit": self.fit,
        }
        names = "states engine stopped max_length exact_length certified_length tolerance growth candidates unique fits"
        report = {"format": FORMAT, "version": VERSION, "settings": settings}
        report |= {name: getattr(self, name) for name in (*names.split(), "near_tie", "counterexample")}
        report |= {
            "covered_length": self._survey.behaviour.length,
            "min_margin": self.min_margin if math.isfinite(self.min_margin) else None,
            "precision": {"stored": ", ".join(stored), "evaluated": "float64"},
            "agreement": [asdict(row) for row in self.agreement],
            "expect": self.expect and asdict(self.expect),
        }
        if isinstance(task.labeller, Distribution):
            report["centres"] = {name: centre.tolist() for name, centre in zip(task.names, task.labeller.centres)}
        return json.loads(json.dumps(report | self._more))

    @property
    def certificate(self) -> dict[str, Any]:
        """Plain data, as `--certificate` writes it."""
        if self._certificate is None:
            raise Error("there is a certificate only with certify=True")
        return json.loads(json.dumps(self._certificate()))

    def save_report(self, path: PathLike) -> None:
        write_whole(path, json.dumps(self.report, indent=1, ensure_ascii=False) + "\n")
