"""The model's own forward pass, which a verdict is about, and the check of a faster runner against it.

Most words are run by a stand-in: the converted weights, or for a black box a pass that prefixes share. The stand-in is
compared with the model's own pass on the question's own tokens: on all short words (so on each symbol and, unless they
are too many, each pair of symbols), and on random words of each length. A gap that rounding cannot explain rejects it.
A smaller gap sets the margin below which a word is run by the model's own code.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.words import all_words, random_words
from cachestate.backends.backend import Backend
from cachestate.backends.callable import CallableBackend, LogitMismatch
from cachestate.backends.reference import ReferenceBackend
from cachestate.models.caller import Caller, Raised
from cachestate.models.function_checks import bounded, rounding_of
from cachestate.tasks.readout import NEAR_TIE
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import WORK_PER_SECOND, Budget, generator

SAFETY = 16  # times the largest gap of the check is allowed for; the `differential` benchmark tries that margin
ALARM = 0.5  # of that allowance: a later gap this large ends it
SLACK = 4  # times `rounding_of`, since a stand-in orders every sum differently, and not only a few
NOISE_SAFETY = 4  # times the largest gap between two ways of calling the model, each a step or two of its type
CHECK_WORK = 2 * WORK_PER_SECOND  # before the run; the lengths that it does not reach are checked if they are claimed
ALL_WORDS = 128  # a length with no more words is checked on all of them, and so are lengths 1 and 2 within the limits
CHECK_LOGITS = 2**20  # of one length: 8 MB in float64, of which the comparison holds a few copies
RANDOM_WORDS = 2, 16  # at any other length: in a large model, and in a small one
NOISE_WORDS, NOISE_LENGTH = 8, 8  # few, since each takes a call of its own

_CALLING = threading.RLock()  # a module may keep state during a call, and the stream's threads share it


@dataclass(frozen=True)
class OwnForwardPass:
    """Without a live model, `backend` is the float64 pass itself."""

    backend: Backend  # which gives each word a row of its own
    dtype: torch.dtype = torch.float64
    gap: float = 0.0  # the largest that has been seen between its logits and the stand-in's
    # A logit may move this far with the way in which the model is called. `variants` are those ways; where there are
    # none, the arithmetic that the user runs is not at hand, and no label within this distance can be known.
    noise: float = 0.0
    variants: tuple[Callable[[IntArray], Tensor], ...] = ()
    tolerance: Tensor | None = None  # [output] the gap that rounding can explain
    checked: int = -1  # the stand-in has been compared at all lengths up to this one
    margins: FloatArray = field(default_factory=lambda: np.zeros(0))  # of the words that were compared
    is_imitation: bool = False  # the runner is our own pass in `dtype`, for want of the model's code
    assumed_layout: str | None = None  # of weights that came without their code, and were never held against it

    @property
    def error(self) -> float:
        """What is allowed for in each logit of the stand-in."""
        return 0.0 if self.tolerance is None else max(SAFETY * self.gap, self.noise)

    @staticmethod
    def of(stand_in: Backend, live: CallableBackend, known_gap: float = 0.0) -> OwnForwardPass:
        """Check the stand-in. `known_gap` was accepted as rounding when the model was loaded.

        Raises:
            Mismatch: if the stand-in is further from the live model than rounding explains.
        """
        task, dtype = stand_in.task, live.function.dtype
        backend = replace(live, task=task, is_causal=False)
        own = _with_noise(OwnForwardPass(backend, dtype), backend)
        if isinstance(stand_in, CallableBackend) and not stand_in.shares_prefixes:
            return replace(own, backend=stand_in)
        work = 0.0
        for last in range(task.max_length + 1):
            work += sum(one.words_work(_word_count(backend, last), last) for one in (backend, stand_in))
            if work > CHECK_WORK and last > 1:
                last -= 1
                break
        if not (pairs := list(_compared(stand_in, backend, range(last + 1)))):
            return own
        rough, true = map(torch.cat, zip(*pairs))
        tolerance = (SLACK * rounding_of(true, dtype)).amax(0).clamp(min=NOISE_SAFETY * known_gap)
        gaps = _gaps(rough, true)
        if (gaps > tolerance).any():
            raise LogitMismatch(float(gaps.max()))
        # A conversion's close calls are rechecked even where the check has shown no gap at all.
        least = torch.finfo(torch.float64).eps if isinstance(stand_in, ReferenceBackend) else 0.0
        gap, margins = max(float(gaps.max()), least), task.readout.read(true).margin
        return replace(own, gap=gap, tolerance=tolerance, checked=last, margins=margins)

    @staticmethod
    def without_code(exact: ReferenceBackend, imitation: CallableBackend) -> OwnForwardPass:
        """For weights in half precision whose own code is not at hand. Our pass in that type shows its rounding."""
        lengths = range(min(exact.task.max_length, NOISE_LENGTH) + 1)
        gaps = (float(_gaps(*pair).max()) for pair in _compared(exact, imitation, lengths))
        return OwnForwardPass(exact, noise=NOISE_SAFETY * max(gaps, default=0.0))

    def logits(self, words: IntArray, budget: Budget | None = None) -> Tensor:
        """Return the logits [word, output] of whole words."""
        with _CALLING:
            return self.backend.word_logits(words, budget)

    def compare(self, rough: Tensor, true: Tensor) -> None:
        """Raises `LogitMismatch` if the stand-in's logits [word, output] come near to the error that is allowed for."""
        if self.tolerance is not None and (gaps := _gaps(rough, true)).max() > max(ALARM * self.error, NEAR_TIE / 4):
            raise LogitMismatch(float(gaps.max()), is_rounding=bool((gaps <= self.tolerance).all()))

    def check_up_to(self, stand_in: Backend, length: int) -> None:
        """Raises `LogitMismatch` if the stand-in fails at a length that the first check did not reach."""
        if self.tolerance is not None:
            for rough, true in _compared(stand_in, self.backend, range(self.checked + 1, length + 1)):
                self.compare(rough, true)

    def unstable_words(self, words: IntArray, logits: Tensor) -> IntArray:
        """Those whose label is within `noise` of another one."""
        readout = self.backend.task.readout
        return words[readout.read(logits).margin <= readout.margin_lost(self.noise)] if self.noise else words[:0]

    def is_undecidable(self, word: IntArray) -> bool:
        """Whether the label of this word [1, length] rests on rounding in an arithmetic that is not at hand."""
        return bool(self.noise and not self.variants and len(self.unstable_words(word, self.logits(word))))

    def has_tie(self, words: IntArray, logits: Tensor, budget: Budget | None) -> bool:
        """Return whether one of these words gets another label when the model is called in another way."""
        if not len(words := self.unstable_words(words, logits)):
            return False
        if budget is not None:
            budget.spend(len(words) * self.backend.words_work(1, words.shape[1]))

        def labels(logits: Tensor) -> list[str]:
            reading = self.backend.task.readout.read(logits)
            return [reading.names[label] for label in reading.label]

        with _CALLING:
            usual = labels(self.logits(words))
            return not self.variants or any(labels(variant(words)) != usual for variant in self.variants)


def _gaps(rough: Tensor, true: Tensor) -> Tensor:
    """[output] the largest."""
    return (bounded(rough).cpu() - bounded(true).cpu()).abs().nan_to_num(nan=torch.inf).amax(0)


def _word_count(backend: Backend, length: int) -> int:
    """How many words of that length the check compares."""
    symbols = len(backend.task.alphabet)
    if length <= 2 or symbols ** min(length, ALL_WORDS) <= ALL_WORDS:
        # Lengths 1 and 2 each get at most a quarter of the work, which leaves half for the longer ones.
        affordable = int(CHECK_WORK / 4 / max(backend.words_work(ALL_WORDS, length) / ALL_WORDS, 1))
        most = min(CHECK_LOGITS // len(backend.task.outputs), affordable if length <= 2 else ALL_WORDS)
        return min(symbols**length, max(most, RANDOM_WORDS[1]))
    # A sixty-fourth of the work for each length leaves enough for the default range.
    return RANDOM_WORDS[backend.words_work(RANDOM_WORDS[1], length) < CHECK_WORK / 64]


def _words(backend: Backend, length: int, count: int) -> IntArray:
    """All words of that length if they are `count`, and else so many random ones."""
    symbols = len(backend.task.alphabet)
    if count == symbols ** min(length, ALL_WORDS):
        return all_words(symbols, length)
    return random_words(symbols, count, length, generator(length, "the own pass"))


def _compared(stand_in: Backend, own: Backend, lengths: range) -> Iterator[tuple[Tensor, Tensor]]:
    """The logits [word, output] of both, length by length.

    A black box's shared pass is tried with one more symbol after the word, and with as many as the longest word has.
    """
    task = own.task
    for length in (length for length in lengths if length or task.has_empty):
        words = _words(own, length, _word_count(own, length))
        true = own.word_logits(words)
        if isinstance(stand_in, ReferenceBackend):
            yield stand_in.word_logits(words).cpu(), true
            continue
        for end in {min(length + 1, task.max_length), lengths[-1]}:
            longer = np.hstack([words, _words(own, end - length, 1).repeat(len(words), 0)])
            yield torch.cat([logits[:, length] for logits in stand_in.prefix_batches(longer)]), true


def _one_by_one(backend: Backend, words: IntArray) -> Tensor:
    return torch.cat([backend.word_logits(word[None]) for word in words])


def _with_noise(own: OwnForwardPass, backend: CallableBackend) -> OwnForwardPass:
    """Kernels differ with the size of the batch, and torch's own layers take another path when gradients are on."""
    caller = backend.function.caller
    if caller.recompiles or not backend.task.max_length:
        return own
    recording = replace(
        backend, function=replace(backend.function, caller=Caller(caller.function, caller.device, gradients=True))
    )
    length = min(backend.task.max_length, NOISE_LENGTH)
    words = _words(backend, length, min(_word_count(backend, length), NOISE_WORDS))
    usual = backend.word_logits(words)
    for variant in recording.word_logits, partial(_one_by_one, backend):
        with suppress(Raised):  # a function need not work with gradients on
            if gap := float(_gaps(variant(words), usual).max()):
                own = replace(own, noise=max(own.noise, NOISE_SAFETY * gap), variants=(*own.variants, variant))
    return own
