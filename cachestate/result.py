"""The `Result` that `extract` returns, and its JSON report. Both are made from a finished `Run`.

In a run, the *backend* computes the model's logits. Its *task* says how the model is read: the alphabet, the tokens
around a word, and the *readout*, the rule from logits to labels. The *observations* are the model's labels for all
words up to some length. They come from running the words, or from the *cascade*, which derives them from the weights by
merging equal key-value caches. A word is *covered* once its label has been found in either way. The *expected* machine
is one that the user gave as a specification, and a `Verdict` says whether the model agrees with such a machine.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from cachestate.automata.compare import distinguish
from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import Word
from cachestate.automata.runs import Runs
from cachestate.backends.reference import ReferenceBackend
from cachestate.models.model import Model
from cachestate.models.shapes import count_blocks
from cachestate.models.transformer import Transformer
from cachestate.pipeline.certification import certificate_of
from cachestate.pipeline.claims import claim_of
from cachestate.pipeline.diagnosis import Diagnosis
from cachestate.pipeline.run import Run
from cachestate.pipeline.sources import load_process
from cachestate.pipeline.statement import about_learned, about_no_machine
from cachestate.proof.domains.masses import has_count_classes
from cachestate.report import Reported, as_json_data, description_of, limit_of_run, precision_of, settings_of
from cachestate.tasks.readout import NEAR_TIE, Distribution
from cachestate.util.errors import Error, as_flags
from cachestate.verdict import Verdict, certification_of, verdict_of, worst
from cachestate.verification.evidence import Agreement, Distance

FORMAT, VERSION = "cachestate-report", 1


@dataclass(frozen=True, repr=False, kw_only=True)
class Result(Reported):
    """The machine that was extracted from a model, and how far the model is known to agree with it.

    It prints as its `statement`. All members but `expect`, `statement` and `certificate` are about the extracted
    machine, and most are also keys of `report`. A word is *in range* if it has at most `max_length` symbols.

    Attributes:
        fit: How the machine was fitted. An "exact" automaton equals the model on all observed words. A "core" is the
            small automaton that the model follows apart from its errors. "probabilistic" is an automaton with
            next-symbol probabilities, and "hidden" is a weighted automaton.
        fits: False if no small machine explains the model. The machine is then only the best candidate.
        unique: False if another machine of the same size may agree as well. The report's `free` lists what is left
            undetermined.
        exact_length: The model agrees with the machine on every word of up to this many symbols. It is -1 if not even
            the empty word is known to agree.
        certified_length: The length up to which a `certificate` proves that agreement, or -1. It is None without
            `certify=True`.
        counterexample: The shortest known word on which the model and the machine differ, as a tuple of symbols; or
            None. It is also None if that word has more than a million symbols.
        counterexample_runs: That word in run-length form: short sequences of symbols, each with its repeat count.
        all_lengths: Whether agreement is proved for every length.
        agreement: The rates of agreement at lengths past `exact_length`. Each has a `length`, the `share` that agrees,
            the number of `samples` (None if every word was counted), a 95% interval from `low` to `high`, and the same
            for each label in `by_label`.
        candidates: The automata that were considered for a "core" fit, each with its `states`, `exact_length` and
            `agreement`.
        expect: The verdict on the expected machine, or None if none was given.
        statement: The outcome in a few sentences. It is about the expected machine, if there is one.
        distance: How far the model's next-symbol probabilities are from the machine's; None if the machine has none.
        diagnosis: Why no small machine fits; None if one does. It has a `case` (the reason, such as "low rank"), the
            `rank` of the model's Hankel matrix if that is low, and `advice` on what to try next.
    """

    fit: str
    fits: bool
    unique: bool
    exact_length: int
    certified_length: int | None
    counterexample: Word | None
    counterexample_runs: Runs | None
    all_lengths: bool
    agreement: list[Agreement]
    candidates: list[dict[str, Any]]
    expect: Verdict | None
    statement: str
    distance: Distance | None
    diagnosis: Diagnosis | None
    _model: Model  # as it was given, before the `vocab` option was applied
    _run: Run
    _source: Verdict | None  # the verdict on the automaton or program that was compiled into the model, if checked

    def __repr__(self) -> str:
        return f"Result(states={self.states}, exact_length={self.exact_length}, max_length={self.max_length})"

    def __str__(self) -> str:
        return self.statement

    def _repr_svg_(self) -> str | None:
        return self._run.learned.machine._repr_svg_() if self._run.learned.machine else None

    @property
    def automaton(self) -> Automaton:
        """The extracted automaton.

        Raises:
            Error: If no machine was found, or if `fit="hidden"` gave a weighted automaton.
        """
        if isinstance(self._run.learned.machine, Weighted):
            raise Error('fit="hidden" gives a weighted automaton, which is `weighted`')
        if self._run.learned.machine is None:
            raise Error(f"no machine was found: {self.diagnosis and self.diagnosis.advice}")
        return self._run.learned.machine

    @property
    def weighted(self) -> Weighted:
        """The weighted automaton of `fit="hidden"`, or else the extracted automaton's probabilities as matrices.

        Raises:
            Error: If no machine was found, or it has no probabilities.
        """
        return (
            self._run.learned.machine
            if isinstance(self._run.learned.machine, Weighted)
            else load_process(self.automaton)
        )

    @property
    def states(self) -> int:
        """The number of states of the machine, or 0 if none was found."""
        return self._run.learned.machine.states if self._run.learned.machine else 0

    @property
    def rank(self) -> int | None:
        """The rank of the model's Hankel matrix. None without `fit="hidden"`, or if its singular values have no gap."""
        return self._run.learned.rank

    @property
    def singular_values(self) -> list[float]:
        """With `fit="hidden"`, the singular values of the Hankel matrix, largest first; else empty.

        The matrix's rows and columns are first scaled by the square roots of their marginal probabilities.
        """
        spectrum = self._run.learned.spectrum
        return spectrum.values.tolist() if spectrum else []

    @property
    def engine(self) -> str:
        """How the model was observed.

        "cascade" merges equal key-value caches, head by head. "tree" runs a prefix tree of words. "futures" samples
        continuations of prefixes, for a machine with probabilities.
        """
        return self._run.engine

    @property
    def stopped(self) -> str | None:
        """Why not every word in range was covered (run, or labelled by the cascade), or None if all were.

        It is "difference" (the shortest length at which model and machine disagree was found), "seconds" (the budget
        ended), "memory", "tolerance" (on longer words the cascade's merges could change a label) or "interrupt".
        """
        return self._run.stopped

    @property
    def max_length(self) -> int | None:
        """The length of the longest words in range, or None if all lengths are."""
        return limit_of_run(self._run)

    @property
    def growth(self) -> list[int]:
        """For each length from 0, the number of states that the words up to that length need."""
        return self._run.learned.growth

    @property
    def tolerance(self) -> float:
        """The largest difference between two activations that the cascade merged; 0 if the cascade was not used.

        It is not the option `tolerance`, which is about probabilities.
        """
        observations = self._run.learned.observations
        merges = None if observations is None else observations.merges
        return 0.0 if merges is None else float(merges.widest)

    @property
    def min_margin(self) -> float:
        """The smallest gap between a word's label and the next best, among the covered words.

        It is in logits, or in probability if labels are read from probabilities. It is infinite if no labels were read.
        """
        return self._run.min_margin

    @property
    def near_tie(self) -> bool:
        """Whether `min_margin` is below 1e-4, so that other arithmetic may give some word another label."""
        return self.min_margin < NEAR_TIE

    @property
    def cache_classes(self) -> list[list[int]]:
        """For each block and length, the number of classes of key-value caches that no continuation can tell apart.

        If `engine` is "cascade", every block has a row, with 1 where nothing reads the cache. Any other causal model
        without positional encoding has a row for its first block, unless that has a sliding window. In that row, words
        with equal counts of symbols are one class. Otherwise the list is empty.
        """
        observations, exact = self._run.learned.observations, self._run.backend.exact
        if observations is None or observations.merges is None or not isinstance(self._model, Transformer):
            if not isinstance(exact, ReferenceBackend) or not has_count_classes(exact.network):
                return []
            symbols = len(exact.task.alphabet)
            return [[math.comb(length + symbols - 1, length) for length in range(exact.task.max_length + 1)]]
        blocks = range(count_blocks(self._model.weights))
        return [observations.merges.cache_classes.get(block, [1] * (observations.length + 1)) for block in blocks]

    @property
    def access_words(self) -> list[Word]:
        """For each state of the automaton, the first word that reaches it, by length and then in alphabet order."""
        return list(self.automaton.access_words().values())

    def state_of(self, word: Iterable[object]) -> int:
        """Return the state of the automaton that a word reaches.

        Args:
            word: A sequence of symbols. A string is read as one symbol for each character.

        Returns:
            The number of the state.

        Raises:
            Error: If a symbol is not in the alphabet, or there is no automaton.
        """
        return self.automaton.state_of(word)

    def distinguish(self, state: int, other: int) -> Word | None:
        """Return a shortest word that distinguishes two states of the automaton.

        Args:
            state: The number of a state, as `state_of` gives it.
            other: The number of another state.

        Returns:
            A tuple of symbols that leads from the two states to different labels, or None if there is none.

        Raises:
            Error: If either number is not a state, or there is no automaton.
        """
        if state not in range(self.states) or other not in range(self.states):
            raise Error(f"the states are numbers from 0 to {self.states - 1}; `state_of` gives a word's")
        return distinguish(self.automaton, int(state), int(other))

    @property
    def report(self) -> dict[str, Any]:
        """The result and the options of its run, as JSON data. docs/reference.md lists the keys."""
        run, readout = self._run, self._run.backend.task.readout
        # A proposal is the cascade's unproved labels for longer words.
        proposal = run.learned.observations and run.learned.observations.proposal
        report = {
            "format": FORMAT,
            "version": VERSION,
            "statement": self.statement,
            "settings": settings_of(self._model, run) | {"fit": self.fit},
            "model": description_of(self._model, run),
            "states": self.states,
            "engine": self.engine,
            "stopped": self.stopped,
            "capped": run.capped,  # whether the clock influenced the run, so that a rerun may differ
            "max_length": self.max_length,
            "limited_by": run.backend.task.scope.limited_by,  # what set `max_length`: "model", "user" or "default"
            "covered_length": run.covered_length,
            "proposed_length": proposal and proposal.length,
            "exact_length": self.exact_length,
            "certified_length": self.certified_length,
            "tolerance": self.tolerance,
            "growth": self.growth,
            "cache_classes": self.cache_classes,
            "candidates": self.candidates,
            "unique": self.unique,
            "free": _undetermined(run),
            "fits": self.fits,
            "near_tie": self.near_tie,
            "counterexample": self.counterexample,
            "counterexample_runs": self.counterexample_runs,
            "all_lengths": self.all_lengths,
            # The smallest gaps in logits to a wrong label that a search has met on long words, by length.
            "least_margins": run.extracted.result.least_margins,
            "min_margin": self.min_margin if math.isfinite(self.min_margin) else None,
            "precision": precision_of(self._model, run),
            "rechecked_below": run.backend.used_threshold,  # words with a smaller margin were run again, more exactly
            "agreement": [asdict(row) for row in self.agreement],
            "expect": self.expect and asdict(self.expect),
            "distance": self.distance and asdict(self.distance),
            "diagnosis": self.diagnosis and asdict(self.diagnosis) | {"advice": as_flags(self.diagnosis.advice)},
        }
        if self.fit == "hidden":
            report |= {"rank": self.rank, "singular_values": self.singular_values}
        if isinstance(readout, Distribution):  # each label is a cluster of output distributions
            report["centres"] = dict(zip(readout.known_labels, readout.centres.tolist()))
        if run.options.certify:
            report["certification"] = certification_of(run.extracted.result)
        if self._source is not None:
            report |= {"source": asdict(self._source), "status": worst(self.expect, self._source).status}
        return as_json_data(report)

    @property
    def certificate(self) -> dict[str, Any]:
        """The proof as JSON data, for `cachestate.check`. It is about the expected automaton if there is one.

        Raises:
            Error: Without `certify=True`, or if the kind of label cannot be certified.
        """
        return copy.deepcopy(self._certificate)

    @cached_property
    def _certificate(self) -> dict[str, Any]:
        return certificate_of(self._model, self._run)


def run_of(result: Result) -> Run:
    """Return the run behind a result. This is a function because a method would be public."""
    return result._run


def verdicts_of(result: Result) -> list[Verdict]:
    """Return the verdict on each of the run's expected machines, in their order."""
    return [verdict for verdict in (result._source, result.expect) if verdict][: len(result._run.expected)]


def result_of(model: Model, run: Run, has_source: bool = False) -> Result:
    """Make the result of a run.

    With `has_source`, the run's first expected machine is the one that the model was compiled from.
    """
    learned, checked = run.learned, run.extracted.result  # the extracted machine, and its comparison with the model
    verdicts = [verdict_of(run, *pair) for pair in run.expected]
    if verdicts:
        statement = worst(*reversed(verdicts)).statement
    elif learned.machine is None:
        statement = about_no_machine(learned.is_cut_short)
    else:
        statement = about_learned(claim_of(run, run.extracted), learned.machine, fits=run.diagnosis is None)
    return Result(
        fit=learned.fit,
        fits=run.diagnosis is None,
        unique=not _undetermined(run),
        exact_length=checked.exact_length,
        certified_length=checked.certified_length if run.options.certify else None,
        counterexample=checked.refutation.written if checked.refutation else None,
        counterexample_runs=checked.refutation.runs if checked.refutation else None,
        all_lengths=checked.all_lengths,
        agreement=checked.agreement,
        candidates=learned.fitted.candidates if learned.fitted else [],
        expect=verdicts[-1] if verdicts else None,
        statement=statement,
        distance=run.distance,
        diagnosis=run.diagnosis,
        _model=model,
        _run=run,
        _source=verdicts[0] if has_source else None,
    )


def _undetermined(run: Run) -> list[str]:
    """Return what the observed words leave undetermined in a machine of this size.

    That is any of "moves" (the transitions) and "start" (the start state's label). For a machine that was learned
    from probabilities, it is always "probabilities".
    """
    task, fitted, observations = run.backend.task, run.learned.fitted, run.learned.observations
    if fitted is None or observations is None:
        return ["probabilities"]
    # `has_empty_word` says whether the model labels the empty word. `cover` is the smallest automaton for the labels.
    no_word_has_a_label = not task.has_empty_word and not observations.length and len(task.outputs) > 1
    is_start_undetermined = not fitted.cover.start_fixed or no_word_has_a_label
    return ["moves"] * (not fitted.cover.moves_fixed) + ["start"] * is_start_undetermined
