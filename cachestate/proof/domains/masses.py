"""Bounds on what the first block's heads add to the residual stream, given how often each token occurs in a word.

Without position embeddings, a token's key and value in the first block depend only on the token. A head's output at the
last token is then sum(m w v) / sum(m w), summed over the distinct tokens. There w is the exponential of the token's
attention score, v its value, and m its *mass*: how often it occurs or, with ALiBi, the sum of exp(-slope distance) over
its occurrences. Scaling all of a head's masses changes nothing, so words of every length fall into one bounded set.

A *region* is a set of words with the same last token. That token is called the `query`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.models.network import Network
from cachestate.proof.domains.zonotope import ROUNDING, Zonotope
from cachestate.util.arrays import FloatArray

MIN_TOTAL = 1e-200  # a smaller m w may have been lost to underflow, so a smaller sum of them is not divided by


@dataclass(frozen=True)
class Masses:
    """A zonotope of masses for each region: `centre + noise @ generators`, with each *noise symbol* in [-1, 1].

    All heads share the noise symbols. A head axis of size 1 means that they also have the same masses.
    """

    centre: FloatArray  # [region, head, token]
    generators: FloatArray  # [region, head, noise, token]
    error: FloatArray | None = None  # [region, head, token] how far a mass may lie outside that set, by rounding
    totals: FloatArray | None = None  # [low or high, region, head] further bounds on sum(m w), if the caller has any

    @staticmethod
    def of_counts(counts: np.ndarray) -> "Masses":
        """Return the masses of words whose counts [word, token] are known exactly."""
        return Masses(counts[:, None].astype(float), np.zeros((len(counts), 1, 0, counts.shape[1])))


def has_count_classes(network: Network) -> bool:
    """Return whether the first block's output at a token depends only on it and on the counts of earlier tokens."""
    config = network.config
    is_unordered = config.positional_embedding_type == "none" and config.attention_dir == "causal"
    return is_unordered and bool(network.blocks) and network.blocks[0].window is None


class FirstBlock:
    """The first block of a network, evaluated in advance on the token ids `tokens`.

    Its methods name a token by its index in `tokens`.
    """

    def __init__(self, network: Network, tokens: Tensor) -> None:
        self.network, self.block = network, network.blocks[0]
        self.x = network.embed(tokens, 0 * tokens)  # [token, width]
        query, key, value = (part[0] for part in self.block.project(self.x[None], 0 * tokens))
        key, value = (part.repeat_interleave(self.block.heads // self.block.kv_heads, 0) for part in (key, value))
        scores = (query @ key.mT / self.block.d_head**0.5).transpose(0, 1)  # [query token, head, key token]
        self.weights = (scores - scores.amax(2, keepdim=True)).exp()  # w, scaled so that the largest is 1
        out = self.block.out.weight.unflatten(0, (self.block.heads, -1))
        self.written = value @ out  # [head, token, width] what a head adds if it attends to that token alone
        # `rounding` [head, width] bounds the rounding error in what a head adds. It grows with the largest score, since
        # an exponential's relative error is that of its argument times the argument's size.
        largest_score = (query.abs() @ key.abs().mT).max() / self.block.d_head**0.5
        self.rounding = ROUNDING * (1 + largest_score) * (value.abs() @ out.abs()).amax(1)

    def output(self, query: np.ndarray, masses: FloatArray) -> Tensor:
        """Return the block's output [word, width], given each word's last token and its masses [word, head, token]."""
        written = self._mixed(self._tensor(masses) * self.weights[query]).sum(1) + self.block.out.bias
        return self.block.after_heads(self.x[query], written)

    def written_set(self, query: np.ndarray, masses: Masses) -> tuple[Zonotope, Tensor]:
        """Bound what attention adds to the residual stream, for regions with the last tokens `query` [region].

        Let r be a head's output at the centre of the masses, and D its true sum(m w). Then output - r is exactly the
        sum over the noise symbols e of e G / D, where G = sum(g w (v - r)) for that symbol's generator g. Only 1 / D is
        relaxed, to an interval. Its midpoint gives a term that is linear in e, and its radius gives an error with a new
        noise symbol for each head and token. If D varies so much that this error exceeds the head's whole range of
        outputs, that range is used instead.

        Returns:
            A zonotope [region, width] whose first noise symbols are those of the masses, and an estimate
            [region, noise] of how much of the error each of those symbols causes.
        """
        # From here on, the zonotope is one of the products m w. D lies between `least` and `most`, where NaN means that
        # it may be too near 0.
        weights = self.weights[query]
        centre, generators = (
            self._tensor(masses.centre) * weights,
            self._tensor(masses.generators) * weights[:, :, None],
        )
        error = 0 * weights if masses.error is None else self._tensor(masses.error) * weights
        total, token_radius = centre.sum(2, keepdim=True), generators.abs().sum(2)
        magnitude = (centre.abs() + token_radius + error).sum(2, keepdim=True)
        total_radius = (generators.sum(3).abs().sum(2) + error.sum(2))[..., None] + ROUNDING * magnitude
        least, most = total - total_radius, total + total_radius
        if masses.totals is not None:
            least, most = (end.clamp(*self._tensor(masses.totals)[..., None]) for end in (least, most))
        least = torch.where(least > MIN_TOTAL, least, torch.nan)
        inverse_middle, inverse_radius = ((1 / least + sign / most) / 2 for sign in (1, -1))
        middle = self._mixed(centre)
        offsets = self.written - middle[:, :, None]  # v - r [region, head, token, width]
        linear, relaxed = (
            generators @ offsets * inverse_middle[..., None],
            (token_radius * inverse_radius)[..., None] * offsets,
        )
        # [region, head, width] the allowance for rounding, and for `masses.error`
        slack = (
            magnitude / total.abs() * magnitude * self.rounding + (error[..., None] * offsets.abs()).sum(2)
        ) / least

        # The whole range follows from an interval for each token's share of the attention. That share is lowest if the
        # token's weight is at its lowest and all others are at their highest, and the other way round.
        outer_radius = token_radius + error + ROUNDING * (centre.abs() + token_radius)
        low, high, others = (
            (centre - outer_radius - MIN_TOTAL).clamp(min=0),
            centre + outer_radius + MIN_TOTAL,
            1 - torch.eye(centre.shape[2]).to(centre),
        )
        low, high = low / (low + high @ others), high / (high + low @ others)
        whole_range = ((high - low) / 2)[..., None] * (
            self.written - (range_middle := self._mixed(low + high))[:, :, None]
        )
        error_sizes = relaxed.norm(dim=3).sum(2, keepdim=True), whole_range.norm(dim=3).sum(2, keepdim=True)
        is_linear = error_sizes[0] + slack.norm(dim=2, keepdim=True) <= error_sizes[1]  # [region, head, 1]

        new_generators = (
            linear.where(is_linear[..., None], 0).sum(1),
            relaxed.where(is_linear[..., None], whole_range).flatten(1, 2),
        )
        written = Zonotope.of(
            middle.where(is_linear, range_middle).sum(1) + self.block.out.bias, torch.cat(new_generators, 1)
        )
        error_parts = (
            generators.abs().sum(3)
            / token_radius.sum(2, keepdim=True)
            * error_sizes[0].where(is_linear, error_sizes[1])
        )
        return written.widened(slack.where(is_linear, self.rounding).sum(1)), error_parts.nan_to_num(0, 0, 0).sum(1)

    def _mixed(self, weights: Tensor) -> Tensor:
        """Return what each head writes [region, head, width] if it gives the tokens those weights."""
        return torch.einsum("rht,htw->rhw", weights / weights.sum(2, keepdim=True), self.written)

    def _tensor(self, array: FloatArray) -> Tensor:
        return torch.from_numpy(array).to(self.x)
