"""What can be learnt of a function by trying it: its shapes, that it is a function of one word, and if it is causal."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.words import random_words
from cachestate.models.caller import Caller, Raised
from cachestate.models.operation_log import Operations
from cachestate.util.errors import Error

ROWS = 7  # of a trial: unlike its lengths, so that the two axes cannot be mistaken
LONGEST = 512  # tokens of a trial. A function that takes so many is taken to have no limit.
TRIAL_LOGITS = 2**23  # of the trial for causality: 64 MB in float64, and 24 tokens a row for 50,000 outputs
ROUNDING = 1e-4  # of a logit's spread: float32 sums in another order stay far below this...
ROUNDING_STEPS = 8  # ...and those of a half-precision type, below this many of its own steps
WIDEST_SPREAD = 30.0  # odds of exp(30) are certainty, so a wider spread comes from a mask and says nothing of rounding
MIXING = 10  # times the rounding: a larger change with the rest of the batch is a fault of the function
MASKED = 1e4  # a logit past this marks an impossible token, and says nothing of the others' size
SHAPES = "[batch, position, output] or [batch, output]"


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The float type with the largest rounding error; float32 if there is none."""
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def machine_epsilon(dtype: torch.dtype) -> float:
    """Return the type's epsilon, but at least float32's, since models in float64 often hold float32 tables."""
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)


def bounded(logits: Tensor) -> Tensor:
    """In float64, and cut off at `MASKED`: of a logit that rules an output out, only the sign counts."""
    return logits.double().clamp(-MASKED, MASKED)


def rounding_of(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., output] how far two computations of these logits [..., output] in that type may lie apart.

    The error inside a model grows with how much a logit varies between inputs, and only the error of the last sum
    grows with its size. So a logit that is constant, or a common offset, widens no other tolerance.
    """
    logits, step = bounded(logits), machine_epsilon(dtype)
    lowest, highest = logits.reshape(-1, logits.shape[-1]).aminmax(dim=0)
    spread = (highest - lowest).clamp(max=WIDEST_SPREAD)
    return max(ROUNDING, ROUNDING_STEPS * step) * spread.maximum(spread.median()) + ROUNDING_STEPS * step * logits.abs()


def differ(one: Tensor, other: Tensor, dtype: torch.dtype, slack: float = 1) -> bool:
    return bool(((bounded(one) - bounded(other)).abs() > slack * rounding_of(one, dtype)).any())


@dataclass(frozen=True)
class TokenLayout:
    """How a word is written in token ids: a prompt, then one token for each symbol, then a suffix."""

    prompt: tuple[int, ...]
    symbols: tuple[int, ...]  # [symbol] its token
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
    """A function whose shapes are known. It gives logits [word, position, output]; a pooled one has one position."""

    caller: Caller
    is_pooled: bool
    outputs: int
    dtype: torch.dtype  # the coarsest among its parameters, its linear maps and its logits

    @staticmethod
    def of(caller: Caller, layout: TokenLayout, positions: int) -> CheckedFunction:
        rng = np.random.default_rng(0)
        longest = max(min(layout.longest_word(positions), 4), 1)
        ids, shorter = (layout.draw(ROWS, length, rng) for length in (longest, max(longest - 1, 1)))
        logits = caller(ids)
        with Operations() as operations:
            other = caller(shorter)
        dtype = coarsest([logits.dtype, *caller.weight_types, *operations.linear_types])
        tried = CheckedFunction(caller, *_form(ids, logits, shorter, other), dtype)
        tried.check_is_a_function(ids)
        return tried

    def __call__(self, ids: np.ndarray) -> Tensor:
        logits = self.caller(ids)
        shape = len(ids), 1 if self.is_pooled else ids.shape[1], self.outputs
        if [size for size in logits.shape if size != 1] != [size for size in shape if size != 1]:  # it may squeeze
            raise _wrong_shape(ids, logits)
        logits = logits.int() * 2 - 1 if logits.dtype == torch.bool else logits  # a 0 would lie on the signs' border
        return logits.reshape(shape) if logits.is_floating_point() else logits.reshape(shape).float()

    def check_is_a_function(self, ids: np.ndarray) -> None:
        logits = self(ids).clone()
        if logits.isnan().any():
            raise Error("the model returns NaN for some words; it must give logits for every word in the alphabet")
        if differ(logits, self(ids), self.dtype):
            raise Error(
                "the model is not deterministic: the same ids gave other logits the second time; "
                "turn off its dropout and sampling (with .eval()), and let it keep no state between calls"
            )
        alone = torch.cat([self(row[None]).clone() for row in ids])
        if differ(logits, alone, self.dtype, MIXING):
            raise Error(
                "the model's logits for a word depend on the other words in the batch; "
                "transpose the ids for layers without batch_first, and use no statistics of the batch"
            )

    def limit(self, layout: TokenLayout, wanted: int) -> int | None:
        """How many tokens it takes, if that is fewer than `wanted`."""
        rng = np.random.default_rng(0)

        def fails(tokens: int) -> bool:
            try:
                self(layout.draw(1, layout.longest_word(tokens), rng))
            except Raised:
                return True
            return False

        # On a GPU, an index out of range would break the device for the rest of the process.
        if self.caller.device.type != "cpu" or wanted <= layout.token_count(0) or not fails(wanted):
            return None
        return bisect_left(range(wanted), True, lo=layout.token_count(1), key=fails) - 1

    def is_causal(self, layout: TokenLayout, length: int) -> bool:
        """Whether each position's logits stay the same when later tokens change, on words of up to that length.

        Both passes have one shape, so a causal model rounds them alike, and its type earns it no tolerance.
        """
        if self.is_pooled:
            return False
        ids = layout.draw(
            ROWS, min(length, LONGEST, TRIAL_LOGITS // (ROWS * self.outputs) + 2), np.random.default_rng(0)
        )
        whole = self(ids).clone()
        first, tokens = max(len(layout.prompt), 1), ids.shape[1]
        ends = {end for end in (first, first + 1, tokens // 2, tokens - 1) if first <= end < tokens}
        changed = {end: np.hstack([ids[:, :end], np.roll(ids, 1, axis=0)[:, end:]]) for end in ends}
        return not any(differ(whole[:, :end], self(own)[:, :end], torch.float32) for end, own in changed.items())


def _form(ids: np.ndarray, logits: Tensor, other_ids: np.ndarray, other: Tensor) -> tuple[bool, int]:
    """Whether it is pooled, and its outputs. Two lengths tell an axis of positions from one of outputs."""
    if logits.dim() not in (1, 2, 3) or len(logits) != len(ids) or logits.is_complex() or not logits.numel():
        raise _wrong_shape(ids, logits)
    follows = logits.shape[1:2] == ids.shape[1:] and other.shape[1:2] == other_ids.shape[1:]
    by_position = follows and (logits.dim() == 3 or ids.shape != other_ids.shape)
    rest = logits.shape[2:] if by_position else logits.shape[1:]
    if rest != other.shape[-len(rest) or other.dim() :] or (len(rest) == 2 and rest[0] != 1):
        raise _wrong_shape(ids, logits)
    if rest in ((), (1,)) and not logits.is_floating_point() and logits.dtype != torch.bool:
        raise Error(f"the model returns whole numbers, such as an argmax; it must return logits {SHAPES}")
    return not by_position, rest[-1] if rest else 1


def _wrong_shape(ids: np.ndarray, logits: Tensor) -> Error:
    return Error(
        f"for token ids of shape {list(ids.shape)} the model returns shape {list(logits.shape)}; "
        f"it must return logits {SHAPES}"
    )
