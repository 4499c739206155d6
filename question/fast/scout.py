"""A quick runner labels most words, and the model's own pass decides the close calls.

The quick runner is float32 where that pays, and the own pass is float64 unless a live model is at hand. The gap between
the two is *measured*, on all prefixes of some random words; no bound that is proved comes near enough to be of use. A
label is taken from float32 only if it would stand an error `SAFETY` times the largest gap seen. Every other word is run
again by the own pass, and so is each word that is put forward as wrong. Those show further gaps, and if one of them
comes near the allowance, the quick runner is given up for this model.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.moore import Word, symbol_numbers
from cachestate.automata.paths import NO_LABEL, Labelled
from cachestate.base.arrays import IntArray, ints
from cachestate.base.budget import Budget, generator
from cachestate.base.pools import torch_on_one_thread
from cachestate.question.called import Called
from cachestate.question.fast.lanes import Lanes, suits_lanes
from cachestate.question.labelling import (
    LabelTable,
    batched_logits,
    last_logits,
    longest_affordable,
    passes_work,
    prefix_work,
    read_prefixes,
    word_work,
)
from cachestate.question.own_pass import OwnPass
from cachestate.question.question import Question
from cachestate.question.readout import NEAR_TIE, Reading, Readout
from cachestate.question.runner import Reference, Runner
from cachestate.transformer.network import Network
from cachestate.transformer.trials import bounded

SAFETY = 64  # among 200,000 words, the largest gap is about 3 times the trial's; see docs/benchmarks.md
ALARM = 0.5  # of the allowance
TRIAL_WORK = 1e9  # for the words that are run both ways...
TRIAL_WORDS = 2, 64  # ...within these numbers
SHORTEST_TRIAL = 8  # symbols, even in a model in which that is dear
MOST_DOUBTED = 0.02  # of the trial's labels; rechecking more would take as long as float64 alone
STEEPEST = 1e3  # weight. Trained ones stay far below, and a ramp built of such hides its rounding until it is reached.
SMALL_RANGE = 1e10  # work: the reference is through all words before the kernel is compiled and tried


class Astray(Exception):
    """float32 has erred by nearly as much as is allowed for."""


@dataclass(frozen=True)
class Trial:
    quick: Runner
    allowance: float = 0.0  # for the error of one of its logits


def trial_of(exact: Runner, quick: Runner) -> Trial:
    """It gives the exact runner itself if the other is too far off."""
    question = exact.question
    length = min(max(longest_affordable(exact), SHORTEST_TRIAL), question.length)
    count = int(np.clip(TRIAL_WORK / (word_work(exact, length) + 1), *TRIAL_WORDS))
    words = _varied_words(len(question.alphabet), count, length)
    true, rough = (torch.cat(list(batched_logits(runner, words)))[:, 1:] for runner in (exact, quick))
    allowance = SAFETY * float((true - rough).abs().max())
    if not allowance < 1:  # also if anything is not finite
        return Trial(exact)
    doubted = question.readout.read(true.flatten(0, 1)).margin <= _threshold(question.readout, allowance)
    return Trial(quick, allowance) if doubted.mean() <= MOST_DOUBTED else Trial(exact)


def _varied_words(symbols: int, count: int, length: int) -> IntArray:
    """From uniform ones to a single run, since long runs take a head's sums furthest."""
    rng = generator(0, "float32")
    repeats = rng.random((count, length)) < np.linspace(0, 1, count)[:, None]
    run_start = np.maximum.accumulate(np.where(repeats, 0, np.arange(length)), axis=1)
    return ints(np.take_along_axis(rng.integers(symbols, size=(count, length)), run_start, 1))


def _threshold(readout: Readout, allowance: float) -> float:
    """Near ties are always rechecked, since they are reported."""
    return readout.margin_lost(allowance) + NEAR_TIE


class Scout:
    def __init__(self, exact: Runner, trial: Trial | None = None, own: OwnPass | None = None) -> None:
        """`exact` has the weights, if there are any. Without a `trial` of float32, one is made when it is first
        needed, which for a compiled model is mostly never.
        """
        self.exact, self._float32, self.own = exact, trial, own or OwnPass(exact)
        self.ties: set[int] = set()  # lengths at which a word's label depends on how the model is called
        self._audited: set[Word] = set()

    @staticmethod
    def plain(exact: Runner, own: OwnPass | None = None) -> Scout:
        """One that does not use float32."""
        return Scout(exact, Trial(exact), own)

    def asking(self, question: Question) -> Scout:
        """The same model, with another readout."""
        exact, own = with_question(self.exact, question), with_question(self.own.runner, question)
        trial = self._float32
        if trial is not None:
            trial = replace(trial, quick=exact if trial.quick is self.exact else with_question(trial.quick, question))
        scout = Scout(exact, trial, replace(self.own, runner=exact if self.own.runner is self.exact else own))
        scout.ties = self.ties
        return scout

    @cached_property
    def trial(self) -> Trial:
        exact, own = self.exact, self.own
        if own.error and (own.margins <= _threshold(exact.question.readout, own.error)).mean() > MOST_DOUBTED:
            return Trial(own.runner)
        if self._float32 is None:
            self._float32 = Trial(exact)
            if isinstance(exact, Reference) and not _is_small(exact) and not is_steep(exact.network):
                self._float32 = trial_of(exact, Lanes.of(exact) if suits_lanes(exact) else exact.rounded())
        return Trial(self._float32.quick, self._float32.allowance + own.error)

    @property
    def quick(self) -> Runner:
        return self.trial.quick

    @property
    def has_used_float32(self) -> bool:
        return "trial" in vars(self) and self.quick is not self.exact and self.quick is not self.own.runner

    @property
    def used_threshold(self) -> float | None:
        """None if every word has been run by the own pass alone."""
        return None if "trial" not in vars(self) or self._is_own(self.quick) else self.threshold

    @property
    def is_plain(self) -> bool:
        return self._is_own(self.quick) and not self.own.noise

    @property
    def threshold(self) -> float:
        """A word whose quick margin is no greater is rechecked."""
        return 0.0 if self.is_plain else _threshold(self.exact.question.readout, self.trial.allowance + self.own.noise)

    @property
    def rounding(self) -> float:
        """How much of a margin of `exact` the model's own arithmetic may take away."""
        return self.exact.question.readout.margin_lost(max(self.own.error, self.own.noise))

    def working(self) -> AbstractContextManager:
        """Round a stage that mostly runs `quick`."""
        return torch_on_one_thread() if self.quick.has_own_threads else nullcontext()

    def _is_own(self, runner: Runner) -> bool:
        return runner is self.own.runner or (runner is self.exact and not self.own.error)

    def recheck(self, words: IntArray, rough: Tensor, budget: Budget, source: Runner | None = None) -> Tensor:
        """[word, output] by the own pass, for words to which `source`, by default the quick runner, gave `rough`."""
        source, true = source or self.quick, rough.double()
        if not self._is_own(source):
            budget.spend(passes_work(self.own.runner, *words.shape))
            true = self.own.logits(words).to(rough.device)
            gaps = (bounded(true) - bounded(rough)).abs().where(rough.isfinite(), 0)  # an overflow misleads nobody
            if source is self.exact:
                self.own.compare(rough, true)
            elif gaps.max() > max(ALARM * self.trial.allowance, NEAR_TIE / 4):
                self.own.compare(last_logits(self.exact, words), true)
                raise Astray
        is_shortest = words.shape[1] < min(self.ties, default=np.inf)
        if is_shortest and len(unstable := self.own.unstable_words(words, true)):
            budget.spend(len(unstable) * passes_work(self.own.runner, 1, words.shape[1]))
            self.ties |= {words.shape[1]} if self.own.has_two_labels(unstable) else set()
        return true

    def empty_logits(self) -> Tensor:
        """[1, output] of the empty word."""
        return self.recheck(ints([[]]), self.exact.last_logits(ints([[]])), Budget(), self.exact)

    def audit(self, word: Word | None) -> None:
        """Raises if a runner that has stood in for the own pass is far off on this word."""
        if word and word not in self._audited:
            self._audited.add(word)
            source = self.quick if self.has_used_float32 else self.exact
            if not self._is_own(source):
                words = ints([symbol_numbers(self.exact.question.alphabet, word)])
                self.recheck(words, source.last_logits(words), Budget(), source)

    def read(self, logits: Tensor, words: Callable[[np.ndarray], IntArray], record: float, budget: Budget) -> Reading:
        """For quick logits [row, output]; `words` gives the words of some rows, all of one length.

        A margin that is the least, and below `record`, is the own pass's too.
        """
        readout, true = self.exact.question.readout, logits.double()
        if self.is_plain:
            return readout.read(true)
        if not true.sum().isfinite():
            return readout.read(self.recheck(words(np.arange(len(true))), true, budget))
        reading = readout.read(true)
        is_doubted = reading.margin <= self.threshold
        is_doubted[reading.margin.argmin()] |= reading.margin.min() < record
        if not len(rows := np.flatnonzero(is_doubted)):
            return reading
        again = readout.read(self.recheck(words(rows), true[torch.from_numpy(rows)], budget))
        table = LabelTable(reading.names)
        reading.label[rows], reading.margin[rows] = table.numbers(again), again.margin
        return replace(reading, names=table.names)

    def label_prefixes(self, words: IntArray, budget: Budget, source: Runner | None = None) -> Labelled:
        """As the function of that name, by `source` or else the quick runner. Each close call is rechecked."""
        threshold = self.rounding + NEAR_TIE if source else self.threshold
        source, question = source or self.quick, self.exact.question
        budget.spend(prefix_work(source, *words.shape))

        def rechecked(batch: IntArray, logits: Tensor) -> Tensor:
            logits = logits.to(torch.float64, copy=True)
            overflows = ~logits.isfinite().all(2)
            margins = question.readout.read(logits.masked_fill(overflows[..., None], 0).flatten(0, 1)).margin
            is_doubted = (margins.reshape(overflows.shape) <= threshold) | overflows.cpu().numpy()
            is_doubted[:, 0] &= question.has_empty
            for length in np.flatnonzero(is_doubted.any(0)).tolist():
                rows = np.flatnonzero(is_doubted[:, length])
                logits[rows, length] = self.recheck(batch[rows, :length], logits[rows, length], budget, source)
            return logits

        return read_prefixes(source, words, None if self._is_own(source) and not self.own.noise else rechecked)[0]

    def shown_labels(self, word: Word) -> list[str | None]:
        """[length + 1] the label of each prefix of one word, as the user's automaton would carry it. No float32."""
        question = self.exact.question
        found = self.label_prefixes(ints([symbol_numbers(question.alphabet, word)]), Budget(), self.exact)
        return [None if label == NO_LABEL else question.shown(found.names[label]) for label in found.labels[0]]


def with_question(runner: Runner, question: Question) -> Runner:
    if isinstance(runner, Lanes):
        return replace(runner, reference=replace(runner.reference, question=question))
    assert isinstance(runner, Reference | Called)
    return replace(runner, question=question)


def is_steep(network: Network) -> bool:
    return any(affine.weight.numel() and affine.weight.abs().max() > STEEPEST for affine in network.maps)


def _is_small(runner: Reference) -> bool:
    question = runner.question
    tokens = question.tokens_in(question.length)
    word = runner.cost.row_work(tokens, tokens) / (max(tokens, 1) if runner.has_cache else 1)
    words = accumulate(len(question.alphabet) ** length for length in range(1, question.length + 1))
    return all(count * word < SMALL_RANGE for count in words)
