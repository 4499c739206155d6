"""The `Evaluation` that `cachestate.evaluate` returns, and its JSON report.

It measures a model against a specification: a machine that gives each word its expected *label*, such as "accept".
Keywords such as `failures=` are options of `evaluate`.
"""

from __future__ import annotations

import copy
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from cachestate.automata.moore import Word
from cachestate.models.model import Model
from cachestate.pipeline.certification import certificate_of
from cachestate.pipeline.evaluation import EvaluationRun
from cachestate.report import Reported, as_json_data, description_of, limit_of_run, precision_of, settings_of
from cachestate.util.errors import Error, warn
from cachestate.util.files import PathLike, write_atomically
from cachestate.verdict import Verdict, verdict_of
from cachestate.verification.evidence import Agreement
from cachestate.verification.failures import Failure
from cachestate.verification.myhill_nerode.scores import Score

FORMAT, VERSION = "cachestate-evaluation", 1


@dataclass(frozen=True, repr=False, kw_only=True)
class Evaluation(Reported):
    """How a model compares with a specification. It prints as its `statement`.

    Attributes:
        expect: The verdict on the specification, with the shortest known wrong word.
        failures: With `failures=`, distinct wrong words, shortest first. Each has its `word`, the `expected` label, the
            label that the model gave (`got`), and the `margin`: the expected label's logit minus the best other one.
            Otherwise None.
        myhill_nerode: With `myhill_nerode=True`, three scores on pairs of prefixes, and otherwise None. "compression"
            measures whether the model accepts the same suffixes after two prefixes that lead to the same state.
            "distinction_precision" and "distinction_recall" measure whether it tells different states apart by the
            right suffixes. Each has a `value`, a 95% interval from `low` to `high`, the number of `pairs`, and a
            `witness` of an error, with the prefixes `first` and `second` and the `suffix`.
    """

    expect: Verdict
    failures: list[Failure] | None
    myhill_nerode: dict[str, Score] | None
    _model: Model  # as it was given, before the `vocab` option was applied
    _run: EvaluationRun

    def __repr__(self) -> str:
        return f"Evaluation(status={self.status!r}, exact_length={self.exact_length})"

    def __str__(self) -> str:
        return self.statement

    @property
    def statement(self) -> str:
        """The verdict in a few sentences."""
        return self.expect.statement

    @property
    def status(self) -> str:
        """The verdict in a word: "agrees", "differs", or "unsettled" if neither was established."""
        return self.expect.status

    @property
    def ok(self) -> bool:
        """Whether the status is "agrees"."""
        return self.expect.ok

    @property
    def exact_length(self) -> int:
        """The model is right on every word of up to this many symbols; -1 if not even the empty word is known to be."""
        return self.expect.exact_length

    @property
    def counterexample(self) -> Word | None:
        """The shortest known word on which the model is wrong, as a tuple of symbols; or None."""
        return self.expect.counterexample

    @property
    def accuracy(self) -> list[Agreement]:
        """The accuracy at each measured length.

        A row has the `length`, the `share` of words that the model gets right, the number of `samples` (None if the
        share is about every word), and a 95% interval from `low` to `high`. It also has the numbers of `words` and of
        `wrong` ones, and the accuracy of always giving the most common label, `constant`. Those three are missing if
        the specification gives next-symbol probabilities in place of labels; the model is then right where its own are
        within a tolerance of them.
        """
        return self.expect.agreement

    @property
    def report(self) -> dict[str, Any]:
        """The evaluation and the options of its run, as JSON data. docs/reference.md lists the keys."""
        run, scope = self._run, self._run.backend.task.scope
        report = {
            "format": FORMAT,
            "version": VERSION,
            "statement": self.statement,
            "settings": settings_of(self._model, run),
            "model": description_of(self._model, run),
            "capped": run.capped,  # whether the run did less because of the clock, and so may differ on another machine
            "max_length": limit_of_run(run),
            "all_lengths": self.expect.all_lengths,
            "limited_by": scope.limited_by,  # who set `max_length`: "model", "user" or "default"
            "precision": precision_of(self._model, run),  # the dtypes of the weights and of the forward pass
            "expect": asdict(self.expect),
        }
        if self.failures is not None:
            report["failures"] = len(self.failures)
        if self.myhill_nerode is not None:
            report["myhill_nerode"] = {name: asdict(score) for name, score in self.myhill_nerode.items()}
        return as_json_data(report)

    @property
    def certificate(self) -> dict[str, Any]:
        """The proof of agreement as JSON data, for `cachestate.check`.

        Raises:
            Error: Without `certify=True`, or if the kind of label cannot be certified.
        """
        return copy.deepcopy(self._certificate)

    @cached_property
    def _certificate(self) -> dict[str, Any]:
        return certificate_of(self._model, self._run)

    def save_failures(self, path: PathLike) -> None:
        """Write `failures` as JSON Lines, with one object for each wrong word.

        Args:
            path: The file to write. It is replaced atomically, and is empty if no wrong word is known.

        Raises:
            Error: Without `failures=`, or if the file cannot be written.
        """
        if self.failures is None:
            raise Error("wrong words are collected only with failures=True")
        write_atomically(path, "".join(json.dumps(asdict(failure)) + "\n" for failure in self.failures))


def run_of(evaluation: Evaluation) -> EvaluationRun:
    """Return the run behind an evaluation. This is a function because a method would be public."""
    return evaluation._run


def evaluation_of(model: Model, run: EvaluationRun) -> Evaluation:
    """Make the evaluation of a run, and warn of anything that was asked for and could not be measured."""
    specification, comparison = run.expected[0]
    verdict = verdict_of(run, specification, comparison)
    if run.accuracy is not None:
        verdict = replace(verdict, agreement=[*run.accuracy])
        measured = {row.length for row in run.accuracy}
        if missing := [length for length in run.options.lengths or () if length not in measured]:
            why = "time ran out" if run.capped or run.was_interrupted else "no word was found that has a label to check"
            others = f" and {len(missing) - 1:,} more" * (len(missing) > 1)
            warn(f"there is no accuracy at length {missing[0]:,}{others}: {why}")
    for name, score in (run.scores or {}).items():
        if score.reason is not None:
            outcome = "has no value" if score.value is None else f"rests on only {score.pairs} pairs"
            warn(f"{name.replace('_', ' ')} {outcome}: {score.reason}")
    return Evaluation(expect=verdict, failures=run.failures, myhill_nerode=run.scores, _model=model, _run=run)
