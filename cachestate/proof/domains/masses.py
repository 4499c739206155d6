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
from cachestate.proof.domains.zonotope import ROUNDING, Zonotope
from cachestate.util.arrays import FloatArray

MIN_TOTAL = 1e-200  # a smaller weight may have been lost to underflow


@dataclass(frozen=True)
class Masses:
    """For each of some regions, the masses `centre + noise @ generators`, with each noise symbol in [-1, 1].

    All heads share the noise symbols. A head axis of size 1 means that they also have the same masses.
    """

    centre: FloatArray  # [region, head, token]
    generators: FloatArray  # [region, head, noise, token]
    error: FloatArray | None = None  # [region, head, token] how far a mass may lie outside that set, by rounding
    totals: FloatArray | None = None  # [low or high, region, head] bounds on sum(m w) that are known otherwise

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
        written = self._mixed(self._tensor(masses) * self.weights[query]).sum(1) + self.block.out.bias
        return self.block.after_heads(self.x[query], written)

    def written_set(self, query: np.ndarray, masses: Masses) -> tuple[Zonotope, Tensor]:
        """Return sets [region] around what the heads write, and each noise symbol's part [region, noise] in the error.

        Let r be a head's output at the centre, and D its true sum of weights. Then output - r is exactly the sum over
        the noise symbols e of e G / D, where G = sum(g w (v - r)) for the generator g. Only 1 / D is relaxed: its
        middle keeps the noise symbols, and its radius gets a new one for each token. If D varies so much that this
        error exceeds the head's whole range, that range is used instead.
        """
        weights = self.weights[query]
        centre, generators = (
            self._tensor(masses.centre) * weights,
            self._tensor(masses.generators) * weights[:, :, None],
        )
        error = 0 * weights if masses.error is None else self._tensor(masses.error) * weights
        total, by_token = centre.sum(2, keepdim=True), generators.abs().sum(2)
        gross = (centre.abs() + by_token + error).sum(2, keepdim=True)
        reach = (generators.sum(3).abs().sum(2) + error.sum(2))[..., None] + ROUNDING * gross
        least, most = total - reach, total + reach
        if masses.totals is not None:
            least, most = (end.clamp(*self._tensor(masses.totals)[..., None]) for end in (least, most))
        least = torch.where(least > MIN_TOTAL, least, torch.nan)
        mean, radius = ((1 / least + sign / most) / 2 for sign in (1, -1))
        middle = self._mixed(centre)
        apart = self.written - middle[:, :, None]  # v - r [region, head, token, width]
        moves, loose = generators @ apart * mean[..., None], (by_token * radius)[..., None] * apart
        slack = (gross / total.abs() * gross * self.rounding + (error[..., None] * apart.abs()).sum(2)) / least

        # A token's share of the attention is extreme if its weight is at one end, and all others are at the other.
        outer = by_token + error + ROUNDING * (centre.abs() + by_token)
        low, high, others = (
            (centre - outer - MIN_TOTAL).clamp(min=0),
            centre + outer + MIN_TOTAL,
            1 - torch.eye(centre.shape[2]).to(centre),
        )
        low, high = low / (low + high @ others), high / (high + low @ others)
        whole = ((high - low) / 2)[..., None] * (self.written - (range_middle := self._mixed(low + high))[:, :, None])
        sizes = loose.norm(dim=3).sum(2, keepdim=True), whole.norm(dim=3).sum(2, keepdim=True)
        is_linear = sizes[0] + slack.norm(dim=2, keepdim=True) <= sizes[1]  # [region, head, 1]

        spread = moves.where(is_linear[..., None], 0).sum(1), loose.where(is_linear[..., None], whole).flatten(1, 2)
        written = Zonotope.of(middle.where(is_linear, range_middle).sum(1) + self.block.out.bias, torch.cat(spread, 1))
        parts = generators.abs().sum(3) / by_token.sum(2, keepdim=True) * sizes[0].where(is_linear, sizes[1])
        return written.widened(slack.where(is_linear, self.rounding).sum(1)), parts.nan_to_num(0, 0, 0).sum(1)

    def _mixed(self, weights: Tensor) -> Tensor:
        """Return what each head writes [region, head, width] if it gives the tokens those weights."""
        return torch.einsum("rht,htw->rhw", weights / weights.sum(2, keepdim=True), self.written)

    def _tensor(self, array: FloatArray) -> Tensor:
        return torch.from_numpy(array).to(self.x)
