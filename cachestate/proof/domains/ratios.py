"""Sets of ratios x = X / w, as one zonotope for (X, w), where w > 0 is its last coordinate.

A norm then only changes w, and an affine map stays exact, so far less is lost than by dividing. This serves the last
block: an inequality on the logits keeps its sign when it is multiplied by w, so nothing ever has to be divided.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.block import Affine, Block, Norm
from cachestate.models.network import Network
from cachestate.proof.domains.zonotope import ROUNDING, Zonotope, scale_and_shift

LEAST_DIVISOR = 1e-40  # so that no ratio is large enough for its square to overflow
LENGTH = Norm("RMS", None, None, 0.0)


@dataclass(frozen=True)
class Ratios:
    both: Zonotope  # [set, dimension + 1]

    @staticmethod
    def of(x: Zonotope) -> Ratios:
        def padded(part: Tensor) -> Tensor:
            return F.pad(part, (0, 1))

        return Ratios(x.changed(padded, F.pad(x.centre, (0, 1), value=1), padded(x.band), padded(x.slack)))

    @property
    def above(self) -> Zonotope:
        return self.both.columns(slice(-1))

    @property
    def below(self) -> Zonotope:
        return self.both.columns(slice(-1, None))

    def mapped(self, affine: Affine) -> Ratios:
        """X / w @ W + b = (X @ W + w b) / w"""
        weight = F.pad(torch.cat([affine.weight, affine.bias[None]]), (0, 1))
        weight[-1, -1] = 1
        return Ratios(self.both.mapped(_linear(weight)))

    def plus_above(self, more: Zonotope) -> Ratios:
        """(X + more) / w, for `more` that shares its noise."""
        padded = Ratios.of(more).both
        return Ratios(self.both + replace(padded, centre=F.pad(more.centre, (0, 1))))

    def normalised(self, norm: Norm) -> Ratios:
        """The norm of X / w is X / n, where n is the length of (X, sqrt(d eps) w) over sqrt(d)."""
        if norm.kind is None:
            return self
        size = self.both.centre.shape[1] - 1
        units = torch.eye(size).to(self.both.centre)
        centring = units - 1 / size if norm.kind.startswith("LN") else units
        joined = torch.block_diag(centring, units.new_full((1, 1), (size * norm.eps) ** 0.5))
        x, length = self.both.mapped(_linear(joined)).fraction(LENGTH)
        scale, shift = scale_and_shift(norm, units)
        by_length = F.pad(shift, (0, 1), value=1)[None] * ((size + 1) / size) ** 0.5
        both = x.mapped(_linear(F.pad(scale, (0, 1)).diag())) + length.mapped(_linear(by_length))
        return Ratios(both.widened(torch.where(length.bounds()[0] > LEAST_DIVISOR, 0, torch.nan)))

    def activated(self, name: str) -> Ratios:
        """For a set without a band, as an affine map leaves it.

        If f(x) lies within b of slope * x + offset, then w f(X / w) lies within w b of slope * X + offset * w.
        """
        both = self.both
        low, high = self._range()
        slope, offset, band = both.secant(name, (low + high) / 2, (high - low) / 2)

        def line(rows: Tensor) -> Tensor:
            above = torch.addcmul(rows[..., :-1] * slope[:, None], rows[..., -1:], offset[:, None])
            return torch.cat([above, rows[..., -1:]], 2)

        error = both.slack + ROUNDING * both.size
        slack = torch.cat([2 * error[:, :-1] + offset.abs() * error[:, -1:], both.slack[:, -1:]], 1)  # |slope| <= 2
        return Ratios(
            both.changed(line, line(both.centre[:, None])[:, 0], F.pad(band * both.size[:, -1:], (0, 1)), slack)
        )

    def _range(self) -> tuple[Tensor, Tensor]:
        """[set, dimension] the least and the most of the ratios.

        For any guess g, a ratio is g + (X - g w) / w. The nearer g is to an end, the less w matters.
        """
        both, (least, most) = self.both, self.below.bounds()
        error = both.slack + ROUNDING * both.size

        def past(guess: Tensor) -> tuple[Tensor, Tensor]:
            """The centre and the radius of X - guess * w."""

            def less(rows: Tensor) -> Tensor:
                return torch.addcmul(rows[..., :-1], rows[..., -1:], guess[:, None], value=-1)

            moved = both.changed(less, less(both.centre[:, None])[:, 0], 0 * guess, 0 * guess)
            return moved.centre, moved.radius + error[:, :-1] + guess.abs() * error[:, -1:]

        middle = both.centre[:, :-1] / both.centre[:, -1:]
        reach = past(middle)[1] / both.centre[:, -1:]
        ends = []
        for side in -1, 1:
            centre, radius = past(guess := middle + side * reach)
            excess = side * centre + radius
            ends.append(guess + side * excess / torch.where(excess > 0, least.clamp(min=0), most))
        return ends[0], ends[1]


def last_steps(network: Network, x: Zonotope, written: Zonotope) -> tuple[Zonotope, Ratios]:
    """The last block's output times some w, and the logits. As for `block_output`, but its MLP has no gate."""
    block, middle = network.blocks[-1], x + written
    if block.config.post_norm:
        inner = Ratios.of(middle).normalised(block.norm1)
        output = _mlp(block, inner).plus_above(inner.above)
        last = output.normalised(block.norm2)
    else:
        inner = Ratios.of(x.with_noise_of(written) if block.config.parallel_attn_mlp else middle)
        added = _mlp(block, inner.normalised(block.norm2))
        output = last = added.plus_above(middle.times(added.below))
    last = last.normalised(network.norm)
    if network.head is not None:
        last = last.mapped(network.head).activated(str(network.config.head_act_fn))
    return output.above, last.mapped(network.output)


def _mlp(block: Block, x: Ratios) -> Ratios:
    return x.mapped(block.up).activated(block.config.act_fn).mapped(block.down)


def _linear(weight: Tensor) -> Affine:
    return Affine(weight, weight.new_zeros(1))
