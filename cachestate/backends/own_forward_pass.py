"""The model's own forward pass, which decides labels in case of doubt, and the check of a faster substitute against it.

Most words are run by a *substitute*. That is cachestate's float64 pass on the model's weights (`ReferenceBackend`) or,
for a black box (a model that can only be called), one call on a word that gives the logits of all its prefixes. The
substitute is compared with the own pass on all short words, unless there are too many, and on random words of each
greater length. A *gap*, a difference between their logits, that rounding cannot explain rejects the substitute. A
smaller gap sets the margin (the distance in logits to another label) below which the model's own code reruns a word.

A *backend* computes logits on words. Its *task* gives the alphabet, the maximum length, and the *readout*: the rule
from logits to a *label*, the model's answer. Its `kind` says whose code runs: cachestate's ("native"), that of the
library "transformers", or a black box's. *Work* is in units of about one multiplication.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.words import all_words, random_words
from cachestate.backends.backend import Backend
from cachestate.backends.callable import CallableBackend, LogitMismatch
from cachestate.backends.sequences.backend import SequenceBackend
from cachestate.models.caller import Caller, UserCodeError
from cachestate.models.function_checks import clamp_logits, rounding_tolerance
from cachestate.tasks.readout import NEAR_TIE
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import WORK_PER_SECOND, Budget, generator

SAFETY = 16  # the allowed error is this many times the largest gap seen; docs/benchmarks.md has the evidence
# The same for a language model in half precision. Its gap is a sum of so many roundings that it is close to normally
# distributed, and a wider allowance would send every word to the own pass.
HALF_PRECISION_SAFETY = 4
ALARM = 0.5  # after the first check, a gap above this share of the allowed error raises `LogitMismatch`
ROUNDING_SAFETY = 4  # multiplies `rounding_tolerance`, since a substitute reorders every sum, not just a few
NOISE_SAFETY = 4  # the noise is this times the largest gap between two ways of calling the model, typically 1 or 2 ulps
# The work of the first check, before an automaton is learned. `check_up_to` later extends it to longer words.
CHECK_WORK = 2 * WORK_PER_SECOND
ALL_WORDS = 128  # a length with at most so many words is checked on all; so are lengths 1 and 2, if affordable
CHECK_LOGITS = 2**20  # the most logits at one length: 8 MB in float64, of which the comparison holds a few copies
RANDOM_WORDS = 2, 16  # how many words are drawn at a length that is only sampled: for a slow model, and a fast one
NOISE_WORDS, NOISE_LENGTH = 8, 8  # for measuring the noise; few, since each word takes a separate call

Original = CallableBackend | SequenceBackend  # a backend that calls the model as its user does

_CALL_LOCK = threading.RLock()  # a module may keep state during a call, and several threads share the module


@dataclass(frozen=True)
class OwnForwardPass:
    """The forward pass that decides labels, and what is known of the substitute's error against it.

    Attributes:
        backend: Runs each word as a separate sequence. If the model's code is not available, it is cachestate's pass.
        dtype: The float type in which `backend` computes.
        gap: The largest difference seen between the logits of `backend` and of the substitute.
        noise: How far a logit may move with the way in which the model is called, such as the batch size.
        variants: Those other ways of calling it. Noise without a variant means that the model's code is not
            available, and then a label whose margin the noise could close cannot be known.
        tolerance: [output] the gap that rounding can explain; None if no substitute was checked.
        checked: The length up to which the substitute has been compared.
        margins: The margins of the words that were compared.
        safety: The multiple of `gap` that is allowed for.
        is_imitation: Whether `backend` is cachestate's pass in a `dtype` that the user chose, and not in float64.
        assumed_layout: The name of the architecture, with its activation function, in which cachestate runs the
            weights. It is set only if the model's own code is not available to confirm that choice.
    """

    backend: Backend
    dtype: torch.dtype = torch.float64
    gap: float = 0.0
    noise: float = 0.0
    variants: tuple[Callable[[IntArray], Tensor], ...] = ()
    tolerance: Tensor | None = None
    checked: int = -1
    margins: FloatArray = field(default_factory=lambda: np.zeros(0))
    safety: float = SAFETY
    is_imitation: bool = False
    assumed_layout: str | None = None

    @property
    def error(self) -> float:
        """The error that is allowed for in each logit of the substitute."""
        return 0.0 if self.tolerance is None else max(self.safety * self.gap, self.noise)

    @staticmethod
    def of(substitute: Backend, original: Original, known_gap: float = 0.0) -> OwnForwardPass:
        """Check a substitute against the model's own code, and record the gap.

        Args:
            substitute: The faster backend.
            original: Calls the model's own code.
            known_gap: A gap that was accepted as rounding when the model was loaded.

        Raises:
            LogitMismatch: If the two are further apart than rounding can explain.
        """
        task = substitute.task
        if isinstance(original, CallableBackend):
            dtype = original.function.dtype
            backend: Original = replace(original, task=task, is_causal=False)  # so that every prefix gets its own call
        else:
            dtype, backend = original.dtype, original
        is_own = substitute is backend or (isinstance(substitute, CallableBackend) and not substitute.shares_prefixes)
        own = OwnForwardPass(backend, dtype, variants=(partial(_one_by_one, backend),))
        if is_own or substitute.kind != "transformers":
            own = _with_noise(OwnForwardPass(backend, dtype), backend)
        if is_own:
            return replace(own, backend=substitute)
        # If the model's answers are fed back into its input, `backend` chooses them, so that both see the same inputs.
        substitute = substitute.with_referee(backend, np.inf)
        work = 0.0  # `words_work(count, length)` is the work of running that many words
        for last in range(task.max_length + 1):
            work += sum(one.words_work(_word_count(backend, last), last) for one in (backend, substitute))
            # A substitute that `merges_prefixes` (runs a common prefix only once) leaves half the work for long words.
            if work > CHECK_WORK / (1 + substitute.merges_prefixes) and last > 1:
                last -= 1
                break
        lengths = [*range(last + 1)]
        if substitute.kind == "transformers":  # a key-value cache may go wrong only on long texts
            lengths += {substitute.affordable_length(last)} - {last}
        if not (pairs := list(_logit_pairs(substitute, backend, lengths))):
            return own
        approximate, true = map(torch.cat, zip(*pairs))
        tolerance = (ROUNDING_SAFETY * rounding_tolerance(true, dtype)).amax(0).clamp(min=NOISE_SAFETY * known_gap)
        gaps = _gaps(approximate, true)
        if (gaps > tolerance).any():
            raise LogitMismatch(float(gaps.max()))
        # Unless the substitute is the same call, its gap is kept above 0, so that the smallest margins are run again.
        min_gap = 0.0 if isinstance(substitute, CallableBackend) else torch.finfo(torch.float64).eps
        gap, margins = max(float(gaps.max()), min_gap), task.readout.read(true).margin
        if substitute.kind == "transformers":
            # The substitute is itself another way to call the model, so its gap shows the noise too.
            own = replace(own, noise=gap, safety=SAFETY if dtype.itemsize > 2 else HALF_PRECISION_SAFETY)
        return replace(own, gap=gap, tolerance=tolerance, checked=last, margins=margins)

    @staticmethod
    def without_code(exact: Backend, imitation: Original) -> OwnForwardPass:
        """Return the pass for half-precision weights whose code is not available: `exact`, their float64 pass.

        The noise is estimated from `imitation`, which is cachestate's pass in the weights' dtype.
        """
        lengths = range(min(exact.task.max_length, NOISE_LENGTH) + 1)
        gaps = (float(_gaps(*pair).max()) for pair in _logit_pairs(exact, imitation, lengths))
        return OwnForwardPass(exact, noise=NOISE_SAFETY * max(gaps, default=0.0))

    def logits(self, words: IntArray, budget: Budget | None = None) -> Tensor:
        """Return the logits [word, output] of whole words."""
        with _CALL_LOCK:
            return self.backend.word_logits(words, budget)

    def compare(self, approximate: Tensor, true: Tensor) -> None:
        """Raise `LogitMismatch` if the substitute's logits [word, output] are off by `ALARM` of the allowed error."""
        # Any margin below the small constant `NEAR_TIE` is rechecked, so a gap well under it is harmless.
        if self.tolerance is not None and (gaps := _gaps(approximate, true)).max() > max(
            ALARM * self.error, NEAR_TIE / 4
        ):
            raise LogitMismatch(float(gaps.max()), is_rounding=bool((gaps <= self.tolerance).all()))

    def check_up_to(self, substitute: Backend, length: int) -> None:
        """Extend the first check to words of up to that length. Raise `LogitMismatch` if the substitute fails it."""
        if self.tolerance is not None:
            for approximate, true in _logit_pairs(substitute, self.backend, range(self.checked + 1, length + 1)):
                self.compare(approximate, true)

    def unstable_words(self, words: IntArray, logits: Tensor) -> IntArray:
        """Return the words whose label could change if each logit moved by `noise`."""
        readout = self.backend.task.readout
        return words[readout.read(logits).margin <= readout.margin_lost(self.noise)] if self.noise else words[:0]

    def is_undecidable(self, word: IntArray) -> bool:
        """Return whether the label of this word [1, length] depends on rounding in code that is not available."""
        return bool(self.noise and not self.variants and len(self.unstable_words(word, self.logits(word))))

    def has_tie(self, words: IntArray, logits: Tensor, budget: Budget | None) -> bool:
        """Return whether one of these words gets another label when the model is called in another way.

        If there is no variant to try, any word whose margin the noise could close counts.
        """
        if not len(words := self.unstable_words(words, logits)):
            return False
        if budget is not None:
            budget.spend(len(words) * self.backend.words_work(1, words.shape[1]))

        def labels(logits: Tensor) -> list[str]:
            reading = self.backend.task.readout.read(logits)
            return [reading.names[label] for label in reading.label]

        with _CALL_LOCK:
            usual = labels(self.logits(words))
            return not self.variants or any(labels(variant(words)) != usual for variant in self.variants)


def _gaps(approximate: Tensor, true: Tensor) -> Tensor:
    """Return the largest difference [output] between two sets of logits [word, output]."""
    return (clamp_logits(approximate).cpu() - clamp_logits(true).cpu()).abs().nan_to_num(nan=torch.inf).amax(0)


def _word_count(backend: Backend, length: int) -> int:
    """Return how many words of that length the check compares."""
    symbols = len(backend.task.alphabet)
    count = symbols ** min(length, ALL_WORDS)
    if length <= 2 or (count <= ALL_WORDS and backend.words_work(count, length) < CHECK_WORK / 4):
        # Lengths 1 and 2 each get at most a quarter of the work, which leaves half for the longer ones.
        affordable = int(CHECK_WORK / 4 / max(backend.words_work(ALL_WORDS, length) / ALL_WORDS, 1))
        limit = min(CHECK_LOGITS // len(backend.task.outputs), affordable if length <= 2 else ALL_WORDS)
        return min(symbols**length, max(limit, RANDOM_WORDS[1]))
    # A sixty-fourth of the work for each length leaves enough for the default maximum length, 64.
    return RANDOM_WORDS[backend.words_work(RANDOM_WORDS[1], length) < CHECK_WORK / 64]


def _words(backend: Backend, length: int, count: int) -> IntArray:
    """Return `count` words of that length: all of them if there are just so many, and otherwise random ones."""
    symbols = len(backend.task.alphabet)
    if count == symbols ** min(length, ALL_WORDS):
        return all_words(symbols, length)
    return random_words(symbols, count, length, generator(length, "the own pass"))


def _logit_pairs(substitute: Backend, own: Backend, lengths: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the logits [word, output] of the substitute and of the model's own forward pass, for each length.

    A call that prefixes share is tried twice: with one more symbol after each word, and with the word extended to the
    last of `lengths`.
    """
    task = own.task
    for length in (length for length in lengths if length or task.has_empty_word):
        words = _words(own, length, _word_count(own, length))
        true = own.word_logits(words)
        if substitute.kind == "native" or substitute.merges_prefixes:
            yield substitute.word_logits(words).cpu(), true
            continue
        for end in {min(length + 1, task.max_length), lengths[-1]}:
            longer = np.hstack([words, _words(own, end - length, 1).repeat(len(words), 0)])
            yield torch.cat([logits[:, length] for logits in substitute.prefix_batches(longer)]), true


def _one_by_one(backend: Backend, words: IntArray) -> Tensor:
    backend = copy(backend)  # which forgets any logits that it remembers
    return torch.cat([backend.word_logits(word[None]) for word in words])


def _with_noise(own: OwnForwardPass, backend: Original) -> OwnForwardPass:
    """Measure how far the logits move with the way of calling the model, and return `own` with that noise.

    Kernels differ with the batch size, and torch's own layers take another code path when gradients are on.
    """
    variants: list[Callable[[IntArray], Tensor]] = [partial(_one_by_one, backend)]
    if isinstance(backend, CallableBackend):
        caller = backend.function.caller  # the wrapper that invokes the user's module or function
        if caller.recompiles:  # jax would compile anew for each batch size
            return own
        with_gradients = replace(backend.function, caller=Caller(caller.function, caller.device, gradients=True))
        variants.insert(0, replace(backend, function=with_gradients).word_logits)
    if not backend.task.max_length:
        return own
    length = min(backend.task.max_length, NOISE_LENGTH)
    words = _words(backend, length, min(_word_count(backend, length), NOISE_WORDS))
    usual = backend.word_logits(words)
    for variant in variants:
        with suppress(UserCodeError):  # a function need not work with gradients on
            if gap := float(_gaps(variant(words), usual).max()):
                own = replace(own, noise=max(own.noise, NOISE_SAFETY * gap), variants=(*own.variants, variant))
    return own
