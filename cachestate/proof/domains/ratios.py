"""Zonotopes in homogeneous coordinates: a set of vectors x = X / w is held as one zonotope for (X, w), with w > 0.

Normalisation then only replaces w, and affine maps stay exact, so this is far tighter than dividing. It is used for the
last block of a transformer, since an inequality on the logits keeps its sign when multiplied by w.

A `Zonotope` is a centre plus generators, each scaled by a *noise symbol* in [-1, 1]. It also has two radii for each
coordinate: the `band` for the error of relaxations, and the `slack` for floating-point rounding. Its `radius` is a
coordinate's half-width without the slack, its `magnitude` bounds the absolute value, and `ROUNDING` times that bounds
one step's rounding. `map_generators(f, centre, band, slack)` applies a linear f to the generators and replaces the
other three fields. `widened` adds slack, `columns` selects dimensions, and NaN marks a set as unbounded.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.block import Affine, Block, Norm
from cachestate.models.network import Network
from cachestate.proof.domains.zonotope import ROUNDING, Zonotope, scale_and_shift

MIN_DIVISOR = 1e-40  # so that no ratio is large enough for its square to overflow
# An RMS norm with no scale, shift or epsilon. `Zonotope.fraction` returns a norm's numerator and divisor, which for
# this norm are the set itself and its root mean square.
LENGTH = Norm("RMS", None, None, 0.0)


@dataclass(frozen=True)
class Ratios:
    """A batch of sets of vectors X / w."""

    homogeneous: Zonotope  # [set, dimension + 1] X, followed by w

    @staticmethod
    def of(x: Zonotope) -> Ratios:
        """Return the zonotope `x` with w = 1."""

        def padded(part: Tensor) -> Tensor:
            return F.pad(part, (0, 1))

        return Ratios(x.map_generators(padded, F.pad(x.centre, (0, 1), value=1), padded(x.band), padded(x.slack)))

    @property
    def numerator(self) -> Zonotope:
        """The vectors X [set, dimension]."""
        return self.homogeneous.columns(slice(-1))

    @property
    def divisor(self) -> Zonotope:
        """The divisors w [set, 1]."""
        return self.homogeneous.columns(slice(-1, None))

    def mapped(self, affine: Affine) -> Ratios:
        """Apply an affine map, using X / w @ W + b = (X @ W + w b) / w."""
        weight = F.pad(torch.cat([affine.weight, affine.bias[None]]), (0, 1))
        weight[-1, -1] = 1
        return Ratios(self.homogeneous.mapped(_linear(weight)))

    def plus_numerator(self, addend: Zonotope) -> Ratios:
        """Return (X + addend) / w, for an addend that shares this set's noise symbols."""
        padded = Ratios.of(addend).homogeneous
        return Ratios(self.homogeneous + replace(padded, centre=F.pad(addend.centre, (0, 1))))

    def normalised(self, norm: Norm, is_last: bool = False) -> Ratios:
        """Apply a layer norm or an RMS norm.

        Before its scale and shift, it maps X / w to X / n, where n = |(X, sqrt(d eps) w)| / sqrt(d) and d is the width.
        After the last norm (`is_last`), the set of n may include 0, since only the signs of linear functions matter.
        """
        if norm.kind is None:
            return self
        size = self.homogeneous.centre.shape[1] - 1
        identity = torch.eye(size).to(self.homogeneous.centre)
        centring = identity - 1 / size if norm.kind.startswith("LN") else identity
        joined = torch.block_diag(centring, identity.new_full((1, 1), (size * norm.eps) ** 0.5))
        x, length = self.homogeneous.mapped(_linear(joined)).fraction(LENGTH)
        scale, shift = scale_and_shift(norm, identity)
        # The result is (scale * X + shift * n, n). `length` averages over d + 1 entries, so it is rescaled to n.
        by_length = F.pad(shift, (0, 1), value=1)[None] * ((size + 1) / size) ** 0.5
        homogeneous = x.mapped(_linear(F.pad(scale, (0, 1)).diag())) + length.mapped(_linear(by_length))
        least, most = length.bounds()
        return Ratios(homogeneous.widened(torch.where((most if is_last else least) > MIN_DIVISOR, 0, torch.nan)))

    def activated(self, name: str) -> Ratios:
        """Apply an activation function to a set whose `band` is 0, as it is after an affine map.

        `secant` finds a line near the function f on the range of x = X / w. If f(x) lies within b of
        slope * x + offset, then w f(X / w) lies within w b of slope * X + offset * w.
        """
        homogeneous = self.homogeneous
        low, high = self._range()
        slope, offset, band = homogeneous.secant(name, (low + high) / 2, (high - low) / 2)

        def line(rows: Tensor) -> Tensor:
            numerator = torch.addcmul(rows[..., :-1] * slope[:, None], rows[..., -1:], offset[:, None])
            return torch.cat([numerator, rows[..., -1:]], 2)

        error = homogeneous.slack + ROUNDING * homogeneous.magnitude
        numerator_slack = 2 * error[:, :-1] + offset.abs() * error[:, -1:]  # |slope| <= 2
        slack = torch.cat([numerator_slack, homogeneous.slack[:, -1:]], 1)
        return Ratios(
            homogeneous.map_generators(
                line,
                line(homogeneous.centre[:, None])[:, 0],
                F.pad(band * homogeneous.magnitude[:, -1:], (0, 1)),
                slack,
            )
        )

    def _range(self) -> tuple[Tensor, Tensor]:
        """Return lower and upper bounds [set, dimension] on X / w.

        For any guess g, X / w = g + (X - g w) / w. The nearer g is to the bound, the less the range of w matters.
        """
        homogeneous, (w_low, w_high) = self.homogeneous, self.divisor.bounds()
        error = homogeneous.slack + ROUNDING * homogeneous.magnitude

        def difference(guess: Tensor) -> tuple[Tensor, Tensor]:
            """Return the centre and the radius of X - guess * w."""

            def subtract(rows: Tensor) -> Tensor:
                return torch.addcmul(rows[..., :-1], rows[..., -1:], guess[:, None], value=-1)

            moved = homogeneous.map_generators(
                subtract, subtract(homogeneous.centre[:, None])[:, 0], 0 * guess, 0 * guess
            )
            return moved.centre, moved.radius + error[:, :-1] + guess.abs() * error[:, -1:]

        middle = homogeneous.centre[:, :-1] / homogeneous.centre[:, -1:]
        half_width = difference(middle)[1] / homogeneous.centre[:, -1:]
        ends = []
        for side in -1, 1:
            centre, radius = difference(guess := middle + side * half_width)
            excess = side * centre + radius
            ends.append(guess + side * excess / torch.where(excess > 0, w_low.clamp(min=0), w_high))
        return ends[0], ends[1]


def last_steps(network: Network, x: Zonotope, written: Zonotope) -> Ratios:
    """Propagate through the rest of the last block and the unembedding, given the attention output `written`.

    `x` is the block's input, and the noise symbols of `written` must begin with those of `x`. The MLP must have no
    gate. Returns the logits.
    """
    block, middle = network.blocks[-1], x + written  # `middle` is the residual stream between attention and the MLP
    if block.config.post_norm:
        inner = Ratios.of(middle).normalised(block.norm1)
        last = _mlp(block, inner).plus_numerator(inner.numerator).normalised(block.norm2)
    else:
        # A parallel MLP reads `x`, padded with zero generators so that the MLP's noise symbols come after attention's.
        inner = Ratios.of(x.with_noise_of(written) if block.config.parallel_attn_mlp else middle)
        added = _mlp(block, inner.normalised(block.norm2))
        last = added.plus_numerator(middle.times(added.divisor))
    last = last.normalised(network.norm, is_last=network.head is None)
    if network.head is not None:  # the hidden layer of a classification head
        last = last.mapped(network.head).activated(str(network.config.head_act_fn))
    return last.mapped(network.output)


def _mlp(block: Block, x: Ratios) -> Ratios:
    return x.mapped(block.up).activated(block.config.act_fn).mapped(block.down)


def _linear(weight: Tensor) -> Affine:
    return Affine(weight, weight.new_zeros(1))
