"""float32 goes ahead, and float64 decides the close calls.

The gap between the two is *measured*, on all prefixes of some random words; no bound that is proved comes near enough
to be of use. A label is taken from float32 only if it would stand an error `SAFETY` times the largest gap seen. Every
other word is run again by the reference, and so is each word that is put forward as wrong. Those show further gaps, and
if one of them comes near the allowance, float32 is given up for this model.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.moore import Word, symbol_numbers
from cachestate.automata.paths import NO_LABEL, Labelled
from cachestate.base.arrays import IntArray, ints
from cachestate.base.budget import Budget, generator
from cachestate.base.pools import torch_on_one_thread
from cachestate.question.fast.lanes import Lanes, suits_lanes
from cachestate.question.labelling import (
    LabelTable,
    batched_logits,
    label_prefixes,
    last_logits,
    longest_affordable,
    passes_work,
    prefix_work,
    read_prefixes,
    word_work,
)
from cachestate.question.readout import NEAR_TIE, NotFinite, Reading, Readout
from cachestate.question.runner import Reference, Runner
from cachestate.transformer.network import Network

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
    def __init__(self, exact: Runner, trial: Trial | None = None) -> None:
        """Without a trial, one is made when it is first needed, which for a compiled model is mostly never."""
        self.exact, self._trial = exact, trial
        self._audited: set[Word] = set()

    @staticmethod
    def plain(exact: Runner) -> Scout:
        return Scout(exact, Trial(exact))

    @property
    def trial(self) -> Trial:
        if self._trial is None:
            exact = self.exact
            if isinstance(exact, Reference) and not _is_small(exact) and not is_steep(exact.network):
                self._trial = trial_of(exact, Lanes.of(exact) if suits_lanes(exact) else exact.rounded())
            else:
                self._trial = Trial(exact)
        return self._trial

    @property
    def quick(self) -> Runner:
        return self.trial.quick

    @property
    def used_threshold(self) -> float | None:
        """None if no word has been run in float32."""
        return None if self._trial is None or self.is_plain else self.threshold

    @property
    def is_plain(self) -> bool:
        return self.quick is self.exact

    @property
    def threshold(self) -> float:
        """A word whose quick margin is no greater is rechecked."""
        return 0.0 if self.is_plain else _threshold(self.exact.question.readout, self.trial.allowance)

    def working(self) -> AbstractContextManager:
        """Round a stage that mostly runs `quick`."""
        return torch_on_one_thread() if self.quick.has_own_threads else nullcontext()

    def recheck(self, words: IntArray, rough: Tensor, budget: Budget) -> Tensor:
        """[word, output] in float64, for words whose quick logits are `rough`."""
        if self.is_plain:
            return rough.double()
        budget.spend(passes_work(self.exact, *words.shape))
        true = last_logits(self.exact, words)
        gaps = (true - rough).abs().nan_to_num(0, 0)  # an overflow shows itself, so it misleads nobody
        if gaps.max() > max(ALARM * self.trial.allowance, NEAR_TIE / 4):
            raise Astray
        return true

    def audit(self, word: Word | None) -> None:
        """Raises if float32 is in use, and far off on this word."""
        if word and self.used_threshold is not None and word not in self._audited:
            self._audited.add(word)
            words = ints([symbol_numbers(self.exact.question.alphabet, word)])
            self.recheck(words, self.quick.last_logits(words), Budget())

    def read(self, logits: Tensor, words: Callable[[np.ndarray], IntArray], record: float, budget: Budget) -> Reading:
        """For quick logits [row, output]; `words` gives the words of some rows, all of one length.

        A margin that is the least, and below `record`, is float64's too.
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

    def label_prefixes(self, words: IntArray, budget: Budget) -> Labelled:
        """As the function of that name. A word with any close call is run again whole."""
        budget.spend(prefix_work(self.quick, *words.shape))
        if self.is_plain:
            return label_prefixes(self.exact, words)
        try:
            labelled, margins = read_prefixes(self.quick, words)
        except NotFinite:
            labelled = Labelled(words, np.full((len(words), words.shape[1] + 1), NO_LABEL, np.int32), ())
            margins = np.zeros(labelled.labels.shape)
        if not len(rows := np.flatnonzero(margins.min(1) <= self.threshold)):
            return labelled
        budget.spend(prefix_work(self.exact, len(rows), words.shape[1]))
        again, table = label_prefixes(self.exact, words[rows]), LabelTable(labelled.names)
        labelled.labels[rows] = ints([*map(table.number, again.names), NO_LABEL])[again.labels]
        return replace(labelled, names=table.names)


def is_steep(network: Network) -> bool:
    return any(affine.weight.numel() and affine.weight.abs().max() > STEEPEST for affine in network.maps)


def _is_small(runner: Reference) -> bool:
    question = runner.question
    tokens = question.tokens_in(question.length)
    word = runner.cost.row_work(tokens, tokens) / (max(tokens, 1) if runner.has_cache else 1)
    words = accumulate(len(question.alphabet) ** length for length in range(1, question.length + 1))
    return all(count * word < SMALL_RANGE for count in words)
