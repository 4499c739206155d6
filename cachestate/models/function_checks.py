"""Probe a user's function from token ids to logits with trial calls.

The trials find its output shape, its float type, its longest input and whether it is causal. They also check that it is
deterministic and treats the words of a batch independently. Logits are compared up to a tolerance for rounding.

A `Caller` wraps the function so that it takes numpy ids and returns a tensor. It raises `UserCodeError` if the function
fails. An *output* is a token or class that has a logit, and its *spread* is the range of that logit over the inputs.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.words import random_words
from cachestate.models.caller import Caller, UserCodeError
from cachestate.models.operation_log import OperationLog
from cachestate.util.errors import Error

TRIAL_ROWS = 7  # the batch size of a trial; it differs from the lengths, so that the two axes cannot be confused
MAX_TRIAL_TOKENS = 512  # the most tokens in a trial; a function that accepts this many is assumed to have no limit
TRIAL_LOGITS = 2**23  # the logits in the causality trial: 64 MB in float64, and 24 tokens a row for 50,000 outputs
SPREAD_TOLERANCE = 1e-4  # a fraction of an output's spread; reordered float32 sums differ by far less
TOLERANCE_EPSILONS = 8  # reordered sums in half precision differ by fewer machine epsilons than this
MAX_SPREAD = 30.0  # odds of exp(30) are certainty, so a wider spread means that an output was masked out
BATCH_TOLERANCE_FACTOR = 10  # the rest of a batch may change a logit by this many times the tolerance for rounding
MASKED = 1e4  # a logit of greater magnitude stands for infinity, as when an impossible output is masked out
SHAPES = "[batch, position, output] or [batch, output]"


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the float type with the largest rounding error, or float32 if there is no float type."""
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def machine_epsilon(dtype: torch.dtype) -> float:
    """Return the type's epsilon, but at least float32's, since models in float64 often hold float32 constants."""
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)


def clamp_logits(logits: Tensor) -> Tensor:
    """Return the logits in float64, clamped to +-`MASKED`, since only the sign of a masking logit matters."""
    return logits.double().clamp(-MASKED, MASKED)


def rounding_tolerance(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Estimate how far two computations of these logits [..., output] in that type may differ, entry by entry.

    The tolerance has two terms. One, for the error inside the model, is proportional to the output's spread, or to the
    median spread if that is greater. The other, for the model's final sum, is proportional to the logit's magnitude. So
    a large constant logit does not widen the tolerance of the other outputs.
    """
    logits, epsilon = clamp_logits(logits), machine_epsilon(dtype)
    lowest, highest = logits.reshape(-1, logits.shape[-1]).aminmax(dim=0)
    spread = (highest - lowest).clamp(max=MAX_SPREAD)
    return (
        max(SPREAD_TOLERANCE, TOLERANCE_EPSILONS * epsilon) * spread.maximum(spread.median())
        + TOLERANCE_EPSILONS * epsilon * logits.abs()
    )


def differ(one: Tensor, other: Tensor, dtype: torch.dtype, factor: float = 1) -> bool:
    """Return whether two tensors of logits differ by more than `factor` times the tolerance for rounding."""
    return bool(((clamp_logits(one) - clamp_logits(other)).abs() > factor * rounding_tolerance(one, dtype)).any())


@dataclass(frozen=True)
class TokenLayout:
    """How a word is written in token ids: a fixed prompt, one token for each symbol, and a fixed suffix."""

    prompt: tuple[int, ...]
    symbols: tuple[int, ...]  # [symbol] the token id of each symbol
    suffix: tuple[int, ...] = ()

    def prefix_token_count(self, length: int) -> int:
        """Return the number of tokens up to and including the last symbol of a word of that length."""
        return len(self.prompt) + length

    def token_count(self, length: int) -> int:
        """Return the number of tokens in the model's input for a word of that length."""
        return len(self.prompt) + length + len(self.suffix)

    def longest_word(self, positions: int) -> int:
        """Return the length of the longest word that fits in so many positions; negative if none does."""
        return positions - self.token_count(0)

    def encode(self, words: np.ndarray) -> np.ndarray:
        """Return the token ids [word, token] of words [word, position]."""
        start, end = self.prefix_token_count(0), self.prefix_token_count(words.shape[1])
        ids = np.empty((len(words), self.token_count(words.shape[1])), np.int64)
        ids[:, :start], ids[:, start:end], ids[:, end:] = self.prompt, np.take(self.symbols, words), self.suffix
        return ids

    def draw(self, count: int, length: int, rng: np.random.Generator) -> np.ndarray:
        """Return the token ids [word, token] of random words."""
        return self.encode(random_words(len(self.symbols), count, length, rng))


@dataclass(frozen=True)
class CheckedFunction:
    """A user's function whose output shape is known, and is checked on every call.

    Calling it on token ids [word, position] returns logits [word, position, output]. A *pooled* function gives one
    prediction for the whole word, so its logits have one position.
    """

    caller: Caller
    is_pooled: bool
    outputs: int  # the number of logits in one prediction
    dtype: torch.dtype  # the least precise float type among its parameters, its linear maps and its logits

    @staticmethod
    def of(caller: Caller, layout: TokenLayout, positions: int) -> CheckedFunction:
        """Probe the function on short words, and raise an `Error` if it has a bad shape or fails a check.

        `positions` is the most tokens that the function may be given.
        """
        rng = np.random.default_rng(0)
        longest = max(min(layout.longest_word(positions), 4), 1)
        ids, shorter = (layout.draw(TRIAL_ROWS, length, rng) for length in (longest, max(longest - 1, 1)))
        logits = caller(ids)
        with OperationLog() as operations:  # records the float types in which torch computes linear maps
            other = caller(shorter)
        dtype = coarsest([logits.dtype, *caller.weight_types, *operations.linear_types])
        function = CheckedFunction(caller, *_output_shape(ids, logits, shorter, other), dtype)
        function.check_is_a_function(ids)
        return function

    def __call__(self, ids: np.ndarray) -> Tensor:
        logits = self.caller(ids)
        shape = len(ids), 1 if self.is_pooled else ids.shape[1], self.outputs
        # The function may leave out axes of size 1.
        if [size for size in logits.shape if size != 1] != [size for size in shape if size != 1]:
            raise _wrong_shape(ids, logits)
        logits = logits.int() * 2 - 1 if logits.dtype == torch.bool else logits  # True is logit 1, and False is -1
        return logits.reshape(shape) if logits.is_floating_point() else logits.reshape(shape).float()

    def check_is_a_function(self, ids: np.ndarray) -> None:
        """Raise an `Error` if the logits are NaN, vary between calls, or depend on the rest of the batch."""
        logits = self(ids).clone()
        if logits.isnan().any():
            raise Error("the model returns NaN for some words; it must give logits for every word in the alphabet")
        if differ(logits, self(ids), self.dtype):
            raise Error(
                "the model is not deterministic: the same ids gave other logits the second time; "
                "turn off its dropout and sampling (with .eval()), and let it keep no state between calls"
            )
        alone = torch.cat([self(row[None]).clone() for row in ids])
        if differ(logits, alone, self.dtype, BATCH_TOLERANCE_FACTOR):
            raise Error(
                "the model's logits for a word depend on the other words in the batch; "
                "transpose the ids for layers without batch_first, and use no statistics of the batch"
            )

    def limit(self, layout: TokenLayout, wanted: int) -> int | None:
        """Return the most tokens that the function accepts, found by bisection, if that is fewer than `wanted`.

        Return None if it accepts `wanted` tokens, if the prompt and the suffix alone take that many, or if the function
        does not run on the CPU.
        """
        rng = np.random.default_rng(0)

        def fails(tokens: int) -> bool:
            try:
                self(layout.draw(1, layout.longest_word(tokens), rng))
            except UserCodeError:
                return True
            return False

        # On a GPU, an index out of range would break the device for the rest of the process.
        if self.caller.device.type != "cpu" or wanted <= layout.token_count(0) or not fails(wanted):
            return None
        return bisect_left(range(wanted), True, lo=layout.token_count(1), key=fails) - 1

    def is_causal(self, layout: TokenLayout, length: int) -> bool:
        """Return whether each position's logits ignore later tokens, on random words of up to that length.

        A batch is run, and then run again with other tokens after some position. Both passes have the same shape, so a
        causal model rounds them alike. The tolerance is therefore float32's, even for a coarser type.
        """
        if self.is_pooled:
            return False
        ids = layout.draw(
            TRIAL_ROWS,
            min(length, MAX_TRIAL_TOKENS, TRIAL_LOGITS // (TRIAL_ROWS * self.outputs) + 2),
            np.random.default_rng(0),
        )
        whole = self(ids).clone()
        first, tokens = max(len(layout.prompt), 1), ids.shape[1]
        ends = {end for end in (first, first + 1, tokens // 2, tokens - 1) if first <= end < tokens}
        changed = {end: np.hstack([ids[:, :end], np.roll(ids, 1, axis=0)[:, end:]]) for end in ends}
        return not any(
            differ(whole[:, :end], self(changed_ids)[:, :end], torch.float32) for end, changed_ids in changed.items()
        )


def _output_shape(ids: np.ndarray, logits: Tensor, other_ids: np.ndarray, other: Tensor) -> tuple[bool, int]:
    """Return whether the function is pooled, and its number of outputs, from two calls with different lengths.

    An axis of positions changes with the length of the input, and an axis of outputs does not.
    """
    if logits.dim() not in (1, 2, 3) or len(logits) != len(ids) or logits.is_complex() or not logits.numel():
        raise _wrong_shape(ids, logits)
    tracks_length = logits.shape[1:2] == ids.shape[1:] and other.shape[1:2] == other_ids.shape[1:]
    by_position = tracks_length and (logits.dim() == 3 or ids.shape != other_ids.shape)
    rest = logits.shape[2:] if by_position else logits.shape[1:]  # the shape of one prediction
    other_rest = other.shape[-len(rest) :] if rest else ()  # as many last axes as `rest` has
    if rest != other_rest or (len(rest) == 2 and rest[0] != 1):
        raise _wrong_shape(ids, logits)
    if rest in ((), (1,)) and not logits.is_floating_point() and logits.dtype != torch.bool:
        raise Error(f"the model returns whole numbers, such as an argmax; it must return logits {SHAPES}")
    return not by_position, rest[-1] if rest else 1


def _wrong_shape(ids: np.ndarray, logits: Tensor) -> Error:
    return Error(
        f"for token ids of shape {list(ids.shape)} the model returns shape {list(logits.shape)}; "
        f"it must return logits {SHAPES}"
    )
