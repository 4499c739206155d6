"""Check that converted weights compute the same logits as the original module or function, on random inputs.

Converted weights are those of a user's model, the *original*, under cachestate's names and shapes. The original's
logits are compared with those of `Network`, cachestate's own forward pass, in float64. The tolerance is a multiple of
the rounding error, which is measured by running `Network` a second time in the original's float type, or in float32 for
an original in float64. An *output* is one coordinate of the logits, and each has its own tolerance.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.models.config import Config
from cachestate.models.function_checks import (
    MASKED,
    MAX_TRIAL_TOKENS,
    CheckedFunction,
    TokenLayout,
    clamp_logits,
    coarsest,
)
from cachestate.models.network import Network

ROW_LIMITS = 2, 32  # the fewest and the most inputs of each length
WORK_PER_LENGTH = 2e9  # the multiplications (tokens times weights) for each input length, so a check takes seconds
MIN_LONGEST_TOKENS = 32  # even the largest model is tested on inputs this long

# An output may differ by ROUNDING_FACTOR times its measured rounding error, plus RELATIVE_TOLERANCE times its
# magnitude. MAX_RELATIVE_GAP caps that, or a model that amplifies rounding would pass whatever its logits are.
ROUNDING_FACTOR = 16
RELATIVE_TOLERANCE = 4e-6  # the last few digits of float32
MAX_RELATIVE_GAP = 1e-2  # of the output's magnitude; the cap is higher for weights in half precision


@dataclass(frozen=True)
class ConversionCheck:
    """The result of comparing converted weights with the original model."""

    gap: float  # the largest difference between an original logit and the converted one
    allowed: float  # the tolerance of the worst output, the one with the largest difference minus tolerance
    holds: bool  # whether every output is within its tolerance


INCOMPARABLE = ConversionCheck(np.inf, 0.0, False)  # the result when the shapes differ, or there is no token to test


@dataclass(frozen=True)
class ReferenceLogits:
    """The original model's logits on batches of token ids, with one batch for each of several lengths."""

    is_pooled: bool  # whether it gives one prediction for a whole input, and not one for each position
    tokens: list[Tensor]  # [length][row, position]
    logits: list[Tensor]  # [length][row, position, output]
    weight_types: Collection[torch.dtype] = ()  # of the original's parameters, if they are known

    @staticmethod
    def of(function: CheckedFunction, layout: TokenLayout, positions: int, weights: int) -> ReferenceLogits:
        """Run the original, `function`, on random inputs of up to `positions` tokens.

        `layout` draws the inputs: words over the token ids in `layout.symbols`, with any fixed tokens around them.
        `weights` is the model's number of parameters. A larger model gets fewer and shorter inputs.
        """
        affordable = int(WORK_PER_LENGTH / max(weights, 1))  # tokens
        # `MAX_TRIAL_TOKENS` is the general limit on the length of a test input.
        longest = layout.longest_word(min(positions, MAX_TRIAL_TOKENS, max(affordable, MIN_LONGEST_TOKENS)))
        lengths = sorted({min(length, longest) for length in (1, 2, 5, 12, 40, longest)})
        rng, tokens_per_length = np.random.default_rng(0), min(affordable, 4 * MAX_TRIAL_TOKENS)
        ids = [layout.draw(int(np.clip(tokens_per_length // n, *ROW_LIMITS)), n, rng) for n in lengths]
        if len(layout.symbols) <= affordable:  # then every token is tried at least once
            tokens = rng.permutation(layout.symbols)
            ids.append(np.resize(tokens, (-(-len(tokens) // lengths[-1]), lengths[-1])).astype(np.int64))
        logits = [function(rows).clone() for rows in ids]
        return ReferenceLogits(
            function.is_pooled, list(map(torch.from_numpy, ids)), logits, function.caller.weight_types
        )

    @torch.no_grad()
    def compare(self, config: Config, weights: Mapping[str, Tensor]) -> ConversionCheck:
        """Compare these logits with those that the converted `config` and `weights` give on the same inputs."""
        # `dtype` is the least precise float type of the original, or float32 if that is less precise.
        dtype = coarsest([torch.float32, *(self.weight_types or (tensor.dtype for tensor in weights.values()))])
        exact, rounded = (
            clamp_logits(self._converted_logits(Network.from_weights(config, weights, t)))
            for t in (torch.float64, dtype)
        )
        original = clamp_logits(torch.cat([logits.flatten(0, 1) for logits in self.logits]))
        if exact.shape != original.shape:
            return INCOMPARABLE
        # Each output has its own tolerance, so a large logit cannot hide an error in another. An output's magnitude
        # and rounding error are raised to at least their medians over all outputs. Logits as large as `MASKED` only
        # rule an output out, so they are clamped to that size, and do not count towards its magnitude.
        size = exact.abs().where(exact.abs() < MASKED, 0).amax(0)
        rounding = (exact - rounded).abs().nan_to_num().amax(0)
        size, rounding = (values.maximum(values.median()) for values in (size, rounding))
        largest = max(MAX_RELATIVE_GAP, 2 * ROUNDING_FACTOR * torch.finfo(dtype).eps) * size
        allowed = largest.minimum(ROUNDING_FACTOR * rounding + RELATIVE_TOLERANCE * size)
        gaps = (exact - original).abs().nan_to_num(nan=np.inf).amax(0)
        return ConversionCheck(
            float(gaps.max()), float(allowed[(gaps - allowed).argmax()]), bool((gaps <= allowed).all())
        )

    def _converted_logits(self, network: Network) -> Tensor:
        """Return the converted network's logits [prediction, output], in the order of `logits` when flattened."""
        config = network.config
        if self.is_pooled:  # `read_at` and `pad_token` say at which position the prediction is read
            return torch.cat([network.pooled_logits(rows, config.read_at, config.pad_token) for rows in self.tokens])
        return torch.cat([network(rows).flatten(0, 1) for rows in self.tokens])
