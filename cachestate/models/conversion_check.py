"""Whether converted weights compute what the live model does, on random rows of tokens."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.models.config import Config
from cachestate.models.function_checks import LONGEST, MASKED, CheckedFunction, TokenLayout, bounded, coarsest
from cachestate.models.network import Network

ROWS = 2, 32  # for each length: the fewest, and the most
WORK = 2e9  # tokens times weights, for each length; it keeps the check of a language model to seconds
SHORTEST_LONG = 32  # tokens: even the largest model is tried on so many

# The live model's rounding is like that of our own pass in its type, which can be measured. For each output, the
# gap may be this many times that, and some last places of float32; but never so much that a model which amplifies
# rounding passes anyway.
ROUNDINGS = 16
LAST_PLACES = 4e-6  # of the output's size
LARGEST_GAP = 1e-2  # of the output's size; more for weights in half precision


@dataclass(frozen=True)
class ConversionCheck:
    gap: float  # the largest difference between two logits
    allowed: float  # for the output that is nearest to its tolerance, or furthest past it
    holds: bool


UNLIKE = ConversionCheck(np.inf, 0.0, False)


@dataclass(frozen=True)
class Answers:
    """What the live model gives for rows of many lengths."""

    is_pooled: bool
    tokens: list[Tensor]  # [length][row, position]
    logits: list[Tensor]  # [length][row, position, output]
    weight_types: Collection[torch.dtype] = ()  # of the live model, if they are known

    @staticmethod
    def of(tried: CheckedFunction, layout: TokenLayout, positions: int, weights: int) -> Answers:
        affordable = int(WORK / max(weights, 1))  # tokens
        longest = layout.longest_word(min(positions, LONGEST, max(affordable, SHORTEST_LONG)))
        lengths = sorted({min(length, longest) for length in (1, 2, 5, 12, 40, longest)})
        rng = np.random.default_rng(0)
        ids = [layout.draw(int(np.clip(min(affordable, 4 * LONGEST) // n, *ROWS)), n, rng) for n in lengths]
        if len(layout.symbols) <= affordable:  # then every token is tried at least once
            tokens = rng.permutation(layout.symbols)
            ids.append(np.resize(tokens, (-(-len(tokens) // lengths[-1]), lengths[-1])).astype(np.int64))
        logits = [tried(rows).clone() for rows in ids]
        return Answers(tried.is_pooled, list(map(torch.from_numpy, ids)), logits, tried.caller.weight_types)

    @torch.no_grad()
    def likeness(self, config: Config, weights: Mapping[str, Tensor]) -> ConversionCheck:
        dtype = coarsest([torch.float32, *(self.weight_types or (tensor.dtype for tensor in weights.values()))])
        exact, rounded = (bounded(self._ours(Network.from_weights(config, weights, t))) for t in (torch.float64, dtype))
        theirs = bounded(torch.cat([logits.flatten(0, 1) for logits in self.logits]))
        if exact.shape != theirs.shape:
            return UNLIKE
        # Each output has its own tolerance, so that a large logit excuses no other. The median is a floor for them all.
        size = exact.abs().where(exact.abs() < MASKED, 0).amax(0)
        rounding = (exact - rounded).abs().nan_to_num().amax(0)
        size, rounding = (own.maximum(own.median()) for own in (size, rounding))
        largest = max(LARGEST_GAP, 2 * ROUNDINGS * torch.finfo(dtype).eps) * size
        allowed = largest.minimum(ROUNDINGS * rounding + LAST_PLACES * size)
        gaps = (exact - theirs).abs().nan_to_num(nan=np.inf).amax(0)
        return ConversionCheck(
            float(gaps.max()), float(allowed[(gaps - allowed).argmax()]), bool((gaps <= allowed).all())
        )

    def _ours(self, network: Network) -> Tensor:
        """[answer, output]"""
        config = network.config
        if self.is_pooled:
            return torch.cat([network.answer(rows, config.read_at, config.pad_token) for rows in self.tokens])
        return torch.cat([network(rows).flatten(0, 1) for rows in self.tokens])
