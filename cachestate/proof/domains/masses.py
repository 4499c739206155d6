"""Bounds on what the first block's heads write, given how much of each token a word holds.

Without position embeddings, a token's key and value in the first block depend only on the token. A head's output at the
last token is then sum(m w v) / sum(m w), summed over the distinct tokens. There w is the exponential of the token's
attention score, v its value, and m its *mass*: how often it occurs or, with ALiBi, the sum of its discounts. Scaling
all of a head's masses changes nothing, so words of every length fall into one bounded set.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.models.network import Network
from cachestate.proof.domains.layers import block_output
from cachestate.proof.domains.zonotope import ROUNDING, Zonotope
from cachestate.util.arrays import FloatArray

MIN_TOTAL = 1e-200  # a smaller sum of weights may have lost terms to underflow, and so gives no bound


@dataclass(frozen=True)
class Masses:
    """For each of some regions, the masses `centre + noise @ generators`, with each noise symbol in [-1, 1].

    A head axis of size 1 means that all heads have the same masses, and so share their noise symbols.
    """

    centre: FloatArray  # [region, head, token]
    generators: FloatArray  # [region, head, noise, token], none of them negative

    @staticmethod
    def of_counts(counts: np.ndarray) -> "Masses":
        """Return the masses of words whose counts [word, token] are known exactly."""
        return Masses(counts[:, None].astype(float), np.zeros((len(counts), 1, 0, counts.shape[1])))


def has_count_classes(network: Network) -> bool:
    """Return whether the first block's cache is a bag of tokens, so that no query can tell equal counts apart."""
    config = network.config
    is_unordered = config.positional_embedding_type == "none" and config.attention_dir == "causal"
    return is_unordered and bool(network.blocks) and network.blocks[0].window is None


class FirstBlock:
    """The first block of a network, tabulated on some token ids. Its methods name a token by its index among those."""

    def __init__(self, network: Network, tokens: Tensor) -> None:
        self.network, self.block = network, network.blocks[0]
        self.x = network.embed(tokens, 0 * tokens)  # [token, width]
        query, key, value = (part[0] for part in self.block.project(self.x[None], 0 * tokens))
        key, value = (part.repeat_interleave(self.block.heads // self.block.kv_heads, 0) for part in (key, value))
        scores = (query @ key.mT / self.block.d_head**0.5).transpose(0, 1)  # [query token, head, key token]
        self.weights = (scores - scores.amax(2, keepdim=True)).exp()
        out = self.block.out.weight.unflatten(0, (self.block.heads, -1))
        self.written = value @ out  # [head, token, width] what a head adds if it attends to that token alone
        # [head, width] An exponential's relative error is that of its argument times the argument's size.
        largest_score = (query.abs() @ key.abs().mT).max() / self.block.d_head**0.5
        self.rounding = ROUNDING * (1 + largest_score) * (value.abs() @ out.abs()).amax(1)

    def output(self, query: np.ndarray, masses: FloatArray) -> Tensor:
        """Return the block's output [word, width], given each word's last token and its masses [word, head, token]."""
        shares = self._tensor(masses) * self.weights[query]
        written = torch.einsum("rht,htw->rw", shares / shares.sum(2, keepdim=True), self.written) + self.block.out.bias
        return self.block.after_heads(self.x[query], written)

    def output_set(self, query: np.ndarray, masses: Masses) -> tuple[Zonotope, Tensor]:
        """Return sets [region] around the block's outputs, and each noise symbol's effect [region, head, noise].

        Let r be a head's output at the centre, and D its true sum of weights. Then output - r is exactly the sum over
        the noise symbols e of e G / D, where G = sum(g w (v - r)) for the generator g. Only 1 / D is relaxed, to its
        interval.
        """
        weights = self.weights[query]
        centre, generators = (
            self._tensor(masses.centre) * weights,
            self._tensor(masses.generators) * weights[:, :, None],
        )
        total, added = centre.sum(2, keepdim=True), generators.sum(3)  # [region, head, 1] and [region, head, noise]
        middle = torch.einsum("rht,htw->rhw", centre / total, self.written)
        moves = generators @ self.written - added[..., None] * middle[:, :, None]  # G [region, head, noise, width]
        most = total + added.sum(2, keepdim=True)
        least = total - added.sum(2, keepdim=True) - ROUNDING * most
        least = torch.where(least > MIN_TOTAL, least, torch.nan)
        if masses.centre.shape[1] == 1:  # the middle of 1 / D keeps the shared noise, and its radius gets new symbols
            mean, radius = ((1 / least + sign / most)[..., None] / 2 for sign in (1, -1))
            spread = torch.cat([(moves * mean).sum(1), (moves * radius).flatten(1, 2)], 1)
        else:
            spread = (moves / least[..., None]).flatten(1, 2)
        written = Zonotope.of(middle.sum(1) + self.block.out.bias, spread)
        written = written.widened((most / least * self.rounding).sum(1))
        # If 1 / D has no useful bound, the noise symbols that add the most weight are the ones to split.
        influence = (moves.norm(dim=3) / least).nan_to_num(0) + least.isnan() * added / most / MIN_TOTAL
        return block_output(self.block, Zonotope.point(self.x[query]), written), influence

    def _tensor(self, array: FloatArray) -> Tensor:
        return torch.from_numpy(array).to(self.x)
