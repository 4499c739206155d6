"""Mixed precision: a fast backend computes most logits, and the model's own forward pass decides the close calls.

A *backend* computes logits on words. Its *task* gives the alphabet, the maximum word length, and the *readout*: the
rule from logits to a label. The model's *own* or *definitive* forward pass is the one that the user runs. The backend
`exact`, usually the same weights in float64, stands in for that pass and may differ from it by rounding. A *close call*
is a label whose margin, the gap in logits to another label, is small enough for rounding to matter.

The fast backend runs in float32 if that saves time. Its error is measured on all prefixes of some random words, because
no provable bound is tight enough to be useful. The *allowance* is `SAFETY` times the largest error measured, and a
label is taken from the fast backend only if it would survive an error of that size. Every other word is *rechecked*,
that is, run by the own pass, and so is every counterexample. Rechecks measure the error again, and one that comes near
the allowance raises `PrecisionError`.

A *tie* is a word whose label changes with the way of calling the model, such as the batch size. A `Cost` estimates
*work*, in units of about one multiplication.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.moore import Word, symbol_numbers
from cachestate.automata.words import random_words
from cachestate.backends.backend import Backend, State, Words
from cachestate.backends.cost import BatchCost, Cost
from cachestate.backends.own_forward_pass import OwnForwardPass
from cachestate.backends.reference import ReferenceBackend
from cachestate.backends.simd.backend import SimdBackend, suits_simd
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.models.function_checks import clamp_logits
from cachestate.models.network import Network
from cachestate.tasks.readout import NEAR_TIE, Legal, Readout
from cachestate.tasks.task import Task
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.budget import Budget, generator

SAFETY = 64  # the largest error on 200,000 words is about 3 times the measured one; see docs/benchmarks.md
ALARM = 0.5  # a recheck that shows an error above this fraction of the allowance ends the use of float32
CALIBRATION_WORK = 1e9  # a twentieth of a second, for the words that are run in both precisions
CALIBRATION_WORDS = 2, 64  # the fewest and the most of those words
MIN_CALIBRATION_LENGTH = 8  # symbols, even if words that long are expensive
MAX_CLOSE_CALLS = 0.02  # a fraction of all labels; rechecking more would cancel the gain of the fast backend
MAX_LEGAL_THRESHOLD = 0.1  # logits; in a trained model, few best legal moves lead the best illegal one by less
MAX_FLOAT32_WEIGHT = 1e3  # trained weights stay far below; a hand-built ReLU step this steep rounds badly on rare words


class PrecisionError(Exception):
    """The error of float32 has come close to its allowance."""


@dataclass(frozen=True)
class Approximation:
    """A backend, and the error that is allowed for in each of its logits."""

    backend: Backend
    allowance: float = 0.0


def calibrate(exact: Backend, fast: Backend) -> Approximation:
    """Measure the error of `fast` against `exact`. Return `fast`, or `exact` if too many words need a recheck."""
    task = exact.task
    # `affordable_length` is the greatest length at which one word takes no more than about a tenth of a second.
    length = min(max(exact.affordable_length(), MIN_CALIBRATION_LENGTH), task.max_length)
    count = int(np.clip(CALIBRATION_WORK / (exact.work_per_word(length) + 1), *CALIBRATION_WORDS))
    # With `skewed=False`, the words range from uniform ones to long runs of one symbol, which round worst.
    words = random_words(len(task.alphabet), count, length, generator(0, "float32"), skewed=False)
    true, approximate = (backend.prefix_logits(words)[:, 1:] for backend in (exact, fast))
    allowance = SAFETY * float((true - approximate).abs().max())
    if not allowance < 1:  # which also catches NaN
        return Approximation(exact)
    is_too_coarse = _has_many_close_calls(task.readout, task.readout.read(true.flatten(0, 1)).margin, allowance)
    return Approximation(exact) if is_too_coarse else Approximation(fast, allowance)


def _has_many_close_calls(readout: Readout, margins: FloatArray, allowance: float) -> bool:
    """Return whether too many of the words with these margins would need a recheck.

    The readout `Legal` accepts any legal move of a game as the top output. Its margins are mostly between two legal
    moves and do not matter, so the threshold is compared with a fixed limit instead.
    """
    threshold = _threshold(readout, allowance)
    return (
        threshold > MAX_LEGAL_THRESHOLD
        if isinstance(readout, Legal)
        else _share_below(margins, threshold) > MAX_CLOSE_CALLS
    )


def _share_below(margins: FloatArray, threshold: float) -> float:
    """Return the fraction of the margins that are at most the threshold."""
    return float((margins <= threshold).mean()) if len(margins) else 0.0


def _threshold(readout: Readout, allowance: float) -> float:
    """Return the margin that an error of `allowance` in each logit could close, plus a small constant, `NEAR_TIE`."""
    return readout.margin_lost(allowance) + NEAR_TIE


class MixedPrecisionBackend(Backend):
    """Wraps a fast backend and the model's own forward pass.

    The fast backend is chosen and calibrated on first use, so a run that works only on the weights never pays for it.

    Args:
        exact: The weights in float64, or the user's function.
        own: The model's own forward pass, by default `exact`. `own.error` is how far the logits of `exact` are allowed
            to be from it, and `own.noise` is how far its logits move with the way of calling it.
        float32: A calibrated fast backend. By default one is made from `exact`, if it holds weights.
        float32_from: float32 is tried only if running all words up to the maximum length in `exact` would take at least
            this much work.
    """

    def __init__(
        self,
        exact: Backend,
        own: OwnForwardPass | None = None,
        float32: Approximation | None = None,
        float32_from: float = 0.0,
    ) -> None:
        self.task, self.is_causal, self.own = exact.task, exact.is_causal, own or OwnForwardPass(exact)
        # If the model's answers are fed back into its input, the own pass chooses each answer that is a close call. The
        # factor is 2 because the best logit may fall while the second best rises.
        exact = exact.with_referee(self.own.backend, 2 * (self.own.error + self.own.noise) + NEAR_TIE)
        self._exact, self._float32, self._float32_from = exact, float32, float32_from
        self.kind, self.merges_prefixes = exact.kind, exact.merges_prefixes
        self._chosen: Approximation | None = None
        self._is_estimating = False
        self._ties: set[int] = set()  # the lengths at which a tie was seen
        self._audited: set[Word] = set()  # the words on which `audit` has measured the error

    def without_float32(self) -> MixedPrecisionBackend:
        """Return a fresh backend for the same model that never uses float32."""
        return MixedPrecisionBackend(self.exact, self.own, Approximation(self.exact))

    def with_error(self, gap: float) -> MixedPrecisionBackend:
        """Return a fresh backend whose `own.error` allows for an observed `gap` between `exact` and the own pass."""
        return MixedPrecisionBackend(self.exact, replace(self.own, gap=gap), float32_from=self._float32_from)

    def for_estimates(self) -> MixedPrecisionBackend:
        """Return the backend for estimating a rate, such as an accuracy, where a rare wrong label does little harm.

        If `exact` shares work between words with a common prefix, rechecks are far slower than it is. The result then
        rechecks only the margins that the largest error seen so far (`own.gap`) could close, without a safety factor.
        """
        view = copy(self)  # a shallow copy, so both record their ties in the same set
        view._is_estimating = True
        return view if self.merges_prefixes else self

    def with_task(self, task: Task) -> MixedPrecisionBackend:
        exact = self.exact.with_task(task)

        def converted(backend: Backend) -> Backend:
            return exact if backend is self.exact else backend.with_task(task)

        own = replace(self.own, backend=converted(self.own.backend))
        float32 = self._float32 and replace(self._float32, backend=converted(self._float32.backend))
        other = MixedPrecisionBackend(exact, own, float32, self._float32_from)
        other._ties = self._ties
        return other

    @property
    def fast(self) -> Backend:
        """The backend that computes the logits."""
        return self._approximation.backend

    @property
    def _approximation(self) -> Approximation:
        self._chosen = self._chosen or self._choose()
        return self._chosen

    def _choose(self) -> Approximation:
        """Choose the own pass if close calls are common, else float32 if it saves time, and else `exact`."""
        exact, own = self.exact, self.own
        # `own.margins` are those of the words on which `exact` was compared with the own pass.
        # If `exact` shares work between words (`merges_prefixes`), it is so much faster that it is kept in any case.
        if own.error and not exact.merges_prefixes and _has_many_close_calls(self.task.readout, own.margins, own.error):
            return Approximation(own.backend)
        if self._float32 is None:
            self._float32 = Approximation(exact)
            # Only a `ReferenceBackend` holds weights. A `SimdBackend` runs them as generated float32 machine code.
            if isinstance(exact, ReferenceBackend) and self._is_large(exact) and not is_steep(exact.network):
                self._float32 = calibrate(exact, SimdBackend.of(exact) if suits_simd(exact) else exact.in_float32())
        return Approximation(self._float32.backend, self._float32.allowance + own.error)

    def _is_large(self, exact: Backend) -> bool:
        """Return whether `exact` would take at least `float32_from` work on all words up to the maximum length."""
        tokens = self.task.encoding.token_count(self.task.max_length)
        # With a key-value cache, a word costs only its last token.
        word_work = exact.cost.row_work(new=tokens, total=tokens) / (max(tokens, 1) if exact.has_cache else 1)
        counts = accumulate(len(self.task.alphabet) ** length for length in range(1, self.task.max_length + 1))
        return any(count * word_work >= self._float32_from for count in counts)

    @property
    def decoder(self) -> Backend:
        """The backend for generating words, whose probabilities are not rechecked.

        It is the weights in float32, with a key-value cache, unless those could be far from the model's own pass.
        """
        exact = self.exact
        if not isinstance(exact, ReferenceBackend):
            return exact
        if self.own.dtype.itemsize < torch.float32.itemsize:
            return self.definitive
        return exact if is_steep(exact.network) else exact.in_float32()

    @property
    def has_used_float32(self) -> bool:
        """Whether any word has been run in float32 in place of float64."""
        # If symbols are lists of tokens, `token_backend` runs the same model with each token as a symbol, for proofs.
        if isinstance(by_token := self.exact.token_backend, MixedPrecisionBackend):
            return by_token.has_used_float32
        return self._chosen is not None and self.fast is not self.exact and self.fast is not self.definitive

    @property
    def used_threshold(self) -> float | None:
        """The `threshold`, or None if every word so far has been run by the model's own forward pass."""
        return None if self._chosen is None or self._is_definitive else self.threshold

    @property
    def _is_definitive(self) -> bool:
        """Whether the fast backend's logits count as those of the own pass, so that a recheck need not run it."""
        return self.fast is self.definitive or (self.fast is self.exact and not self.own.error)

    # These members of `Backend`, which documents them, are delegated to the fast backend.

    @cached_property
    def cost(self) -> Cost:  # type: ignore[override]
        return self.fast.cost

    @property
    def device(self) -> torch.device:
        return self.fast.device

    @property
    def has_cache(self) -> bool:
        return self.fast.has_cache

    @property
    def shares_prefixes(self) -> bool:
        return self.fast.shares_prefixes

    @property
    def has_own_threads(self) -> bool:
        return self.fast.has_own_threads

    @property
    def is_thread_safe(self) -> bool:
        return self.fast.is_thread_safe

    def start(self) -> State:
        return self.fast.start()

    def extend(self, state: State, symbols: IntArray) -> State:
        return self.fast.extend(state, symbols)

    def select(self, state: State, rows: np.ndarray) -> State:
        return self.fast.select(state, rows)

    def logits(self, state: State) -> Tensor:
        return self.fast.logits(state)

    def word_logits(self, words: Words, budget: Budget | None = None) -> Tensor:
        return self.fast.word_logits(words, budget)

    def prefix_batches(self, words: Words, budget: Budget | None = None) -> Iterator[Tensor]:
        return self.fast.prefix_batches(words, budget)

    def trie_logits(self, prefixes: Tensor, suffixes: SuffixTrie, budget: Budget | None = None) -> Tensor:
        return self.fast.trie_logits(prefixes, suffixes, budget)

    def decode(self, state: State, symbols: IntArray, length: int, budget: Budget) -> State:
        return self.fast.decode(state, symbols, length, budget)

    def work_per_word(self, length: int) -> float:
        return self.fast.work_per_word(length)

    def prefix_batch(self, length: int) -> int:
        return self.fast.prefix_batch(length)

    def labelling_work(self, length: int, is_enumerated: bool) -> float:
        # This is the fast backend's work plus that of the expected rechecks. A sampled word's prefixes may be labelled
        # in the same pass, and then each may need a recheck. In an enumeration, they are counted as words of their own.
        labelled = length + 1 if self.shares_prefixes and not is_enumerated else 1
        share = 0.0 if self._is_definitive else _share_below(self.own.margins, self.threshold)
        rechecks = share * labelled * self.definitive.labelling_work(length, is_enumerated)
        return self.fast.labelling_work(length, is_enumerated) + rechecks

    def trie_cost(self, length: int, levels: Sequence[float]) -> BatchCost:
        return self.fast.trie_cost(length, levels)

    # Close calls go to the model's own forward pass.

    @property
    def allowance(self) -> float:
        return self._approximation.allowance

    @property
    def threshold(self) -> float:
        """The largest margin at which a label is rechecked."""
        if self._is_definitive and not self.own.noise:
            return 0.0
        return _threshold(self.task.readout, self.own.gap if self._is_estimating else self.allowance + self.own.noise)

    @property
    def rounding(self) -> float:
        """How much of a margin in `exact` may be lost in the own pass."""
        return self.task.readout.margin_lost(max(self.own.error, self.own.noise))

    @property
    def ties(self) -> frozenset[int]:
        return frozenset(self._ties)

    @property
    def exact(self) -> Backend:
        return self._exact

    @property
    def precise(self) -> MixedPrecisionBackend:
        """A view of this backend in which `exact` computes the logits, and close calls are still rechecked."""
        view = copy(self)  # a shallow copy, so both record their ties in the same set
        view._chosen, view.cost = Approximation(self.exact, self.own.error), self.exact.cost
        return view

    @property
    def definitive(self) -> Backend:
        return self.own.backend

    def recheck(self, words: IntArray, logits: Tensor, budget: Budget | None = None) -> Tensor:
        """Return the definitive logits of words of one length, check the fast `logits` against them, and note ties."""
        true = logits.double()
        if not self._is_definitive:
            true = self.own.logits(words, budget).to(logits.device)
            # An overflow does not count as an error, since it is always rechecked.
            errors = (clamp_logits(true) - clamp_logits(logits)).abs().where(logits.isfinite(), 0)
            if self.fast is self.exact:
                self.own.compare(logits, true)  # raises if the difference comes near `own.error`
            elif errors.max() > max(ALARM * self.allowance, NEAR_TIE / 4):
                self.own.compare(self.exact.word_logits(words), true)  # `exact` may be at fault, and not float32
                raise PrecisionError
        length = words.shape[1]
        if length < min(self._ties, default=np.inf) and self.own.has_tie(words, true, budget):
            self._ties.add(length)
        return true

    def audit(self, word: Word | None) -> None:
        """Recheck one word, such as a counterexample, in order to measure the error on it."""
        if word and word not in self._audited:
            self._audited.add(word)
            used = self if self.has_used_float32 else self.precise
            if not used._is_definitive:
                words = ints([symbol_numbers(self.task.alphabet, word)])
                used.recheck(words, used.word_logits(words))

    def note_ties(self, lengths: Iterable[int]) -> None:
        self._ties.update(lengths)

    def is_undecidable(self, word: IntArray) -> bool:
        """Return whether the word's label depends on rounding in model code that is not available."""
        return self.own.is_undecidable(word)


def is_steep(network: Network) -> bool:
    """Return whether any weight is too large for the error of float32 to be measured reliably."""
    return any(affine.weight.numel() and affine.weight.abs().max() > MAX_FLOAT32_WEIGHT for affine in network.maps)
