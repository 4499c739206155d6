"""Zonotopes: the vectors `centre + noise @ generators`, for all noise in [-1, 1].

Affine maps are exact. Each other step is replaced by a line, and a band round it that holds the error.
A set that is made from another keeps that one's noise, in front of its own, so that sums of the two are tight.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.transformer.block import HEAD_ACTIVATIONS, Affine, Norm

ROUNDING = 2.0**-44  # of the sizes that go into one step: 512 times float64's unit, for long sums
LARGEST = 1e100  # past it the model's own squares and products may overflow, so nothing is claimed
LEAST_LENGTH = 0.01  # of the centre's: a set that comes nearer to 0 has no useful bound after a norm
GRAM_GENERATORS = 256  # up to here, all pairs of generators are multiplied; past it, an eigenvalue is cheaper
GRID_STEPS = 16  # of a neuron's range; the error between two points falls with the square of this


@dataclass(frozen=True)
class Zonotope:
    """NaN anywhere in a set marks it as unbounded, and every operation passes that on."""

    centre: Tensor  # [set, dimension]
    generators: Tensor  # [set, noise, dimension]
    band: Tensor  # [set, dimension] each coordinate also has a noise of its own, with this radius
    slack: Tensor  # [set, dimension] and this much more for float64 rounding, the model's and ours

    @staticmethod
    def of(centre: Tensor, generators: Tensor) -> Zonotope:
        none = torch.zeros_like(centre)
        return Zonotope(centre, generators, none, none)

    @staticmethod
    def point(centre: Tensor) -> Zonotope:
        return Zonotope.of(centre, centre[:, None][:, :0])

    @staticmethod
    def box(low: Tensor, high: Tensor, axes: Tensor) -> Zonotope:
        """The vectors that lie between `low` and `high` [set, axis] along `axes` [set, axis, dimension].

        Those are orthonormal only within rounding, which the slack allows for.
        """
        box = Zonotope.of((((low + high) / 2)[:, None] @ axes)[:, 0], ((high - low) / 2)[..., None] * axes)
        return box.widened(ROUNDING * (low.abs() + high.abs()).sum(1, keepdim=True))

    def __getitem__(self, sets: Tensor) -> Zonotope:
        return Zonotope(self.centre[sets], self.generators[sets], self.band[sets], self.slack[sets])

    def widened(self, slack: Tensor) -> Zonotope:
        return replace(self, slack=self.slack + slack)

    def with_noises(self, count: int) -> Zonotope:
        """The same set, with no generator for the further noises."""
        return replace(self, generators=F.pad(self.generators, (0, 0, 0, count - self.generators.shape[1])))

    def reduced(self, kept: Sequence[int]) -> Zonotope:
        """With only those noises, and then a box round the other generators, along their principal axes.

        Its noise is new, so it must not be added to any earlier set.
        """
        x = self._without_band()
        others = x.generators[:, sorted(set(range(x.generators.shape[1])) - set(kept))]
        weighted = others / (others.norm(dim=2, keepdim=True) + 1e-300)  # the box is as wide as their lengths' sum
        axes = torch.linalg.eigh((weighted.mT @ others).nan_to_num(0, 0, 0))[1]
        half = (others @ axes).abs().sum(1)
        generators = torch.cat([x.generators[:, list(kept)], half[..., None] * axes.mT], 1)
        return Zonotope(x.centre, generators, x.band, x.slack + ROUNDING * half.sum(1, keepdim=True))

    @cached_property
    def radius(self) -> Tensor:
        """[set, dimension], without the slack."""
        return self.generators.abs().sum(1) + self.band

    @property
    def reach(self) -> Tensor:
        """[set, dimension] from the centre, with the slack; NaN if the set is unbounded."""
        return self.radius + self.slack + ROUNDING * self.size

    @cached_property
    def size(self) -> Tensor:
        """[set, dimension] no absolute value is larger."""
        size = self.centre.abs() + self.radius + self.slack
        return torch.where(size < LARGEST, size, torch.nan)

    def bounds(self) -> tuple[Tensor, Tensor]:
        reach = self.radius + self.slack
        unbounded = self.size.isnan()
        low, high = self.centre - reach, self.centre + reach
        return low.masked_fill(unbounded, -torch.inf), high.masked_fill(unbounded, torch.inf)

    def mapped(self, affine: Affine) -> Zonotope:
        """The weight may be [set, in, out], one for each set. The band becomes generators, since the map mixes it."""
        weight, bias = affine.weight, affine.bias
        generators = self.generators @ weight
        if self.band.any():
            generators = torch.cat([generators, self.band[..., None] * weight], 1)
        centre = (self.centre[:, None] @ weight)[:, 0] + bias
        slack = ((self.slack + ROUNDING * self.size)[:, None] @ weight.abs())[:, 0] + ROUNDING * bias.abs()
        return Zonotope(centre, generators, torch.zeros_like(slack), slack)

    def __add__(self, other: Zonotope) -> Zonotope:
        ours, theirs = _aligned(self.generators, other.generators)
        slack = self.slack + other.slack + ROUNDING * (self.centre.abs() + other.centre.abs())
        return Zonotope(self.centre + other.centre, ours + theirs, self.band + other.band, slack)

    def __mul__(self, other: Zonotope) -> Zonotope:
        """(a + s) (b + t) = a b + b s + a t + s t, and |s t| is at most the product of the radii."""
        ours, theirs = _aligned(self.generators, other.generators)
        generators = ours * other.centre[:, None] + theirs * self.centre[:, None]
        band = self.band * other.centre.abs() + other.band * self.centre.abs() + self.radius * other.radius
        slack = self.slack * other.size + (other.slack + ROUNDING * other.size) * self.size
        return Zonotope(self.centre * other.centre, generators, band, slack)

    def activated(self, name: str) -> Zonotope:
        """Each neuron's secant over its range, with a band that holds the gap between the two.

        The gap is measured on a grid, and at 0, where a ReLU bends. Between two points h apart, a function lies
        within h^2 / 8 times its largest second derivative of their chord.
        """
        radius = self.radius
        low, high = self.centre - radius, self.centre + radius
        step = 2 * radius / GRID_STEPS
        grid = low + step * torch.arange(GRID_STEPS + 1).to(low)[:, None, None]  # [point, set, neuron]
        points = torch.cat([grid, torch.zeros_like(low).clamp(low, high)[None]])
        values = HEAD_ACTIVATIONS[name](points)
        # Any slope is sound. No true secant passes 2, so more is only the rounding of a narrow range.
        slope = ((values[GRID_STEPS] - values[0]) / (2 * radius).clamp(min=1e-300)).clamp(-2, 2)
        gaps = values - slope * points
        sag = 0 if name == "relu" else curvature(points.abs() - step) * step**2 / 8
        least, most = (gaps - sag).amin(0), (gaps + sag).amax(0)
        return Zonotope(
            centre=slope * self.centre + (least + most) / 2,
            generators=slope[:, None] * self.generators,
            band=slope.abs() * self.band + (most - least) / 2,
            slack=2 * (self.slack + ROUNDING * self.size),  # no activation is steeper than 2
        )

    def fraction(self, norm: Norm) -> tuple[Zonotope, Zonotope]:
        """A norm divides by the length n of y = (x / sqrt(d), sqrt(eps)), with x centred first for a layer norm.

        Split y into t along the centre's direction, which is linear in the noise, and s across it. Then
        t <= n = sqrt(t^2 + |s|^2) <= t + excess, where excess = sqrt(t^2 + |s|^2) - t falls as t rises,
        and so is largest at the least t and the largest |s|.
        """
        x = self._without_band()
        if norm.kind is not None and norm.kind.startswith("LN"):
            x = x._centred()
        root = x.centre.shape[1] ** 0.5
        centre = F.pad(x.centre / root, (0, 1), value=norm.eps**0.5)
        generators = F.pad(x.generators / root, (0, 1))
        length = centre.norm(dim=1, keepdim=True)  # [set, 1]
        direction = (centre / length)[:, None]  # [set, 1, dimension + 1]
        along = (generators * direction).sum(2, keepdim=True)  # [set, noise, 1]
        slack = (x.slack + ROUNDING * x.size).norm(dim=1, keepdim=True) / root
        least = length - along.abs().sum(1)
        least = torch.where(least - slack > LEAST_LENGTH * length, least, torch.nan)
        excess = (least**2 + _largest_square(generators - along * direction)).sqrt() - least
        own_noise = (excess / 2)[:, None]
        return x, Zonotope(length + excess / 2, torch.cat([along, own_noise], 1), torch.zeros_like(slack), slack)

    def normalised(self, norm: Norm) -> Zonotope:
        """x * (1 / n). With x = c + g and 1 / n = m + h, that is c m + m g + c h + h g.

        The first three terms are linear in the noise. For the last, |h| <= H, so h g lies in H times the
        zonotope of g, with fresh noise.
        """
        if norm.kind is None:
            return self
        x, length = self.fraction(norm)
        inverse = length._reciprocal()
        own, by_length = _aligned(inverse.centre[:, None] * x.generators, inverse.generators * x.centre[:, None])
        generators = torch.cat([own + by_length, inverse.radius[:, None] * x.generators], 1)
        slack = x.slack * inverse.size + (inverse.slack + ROUNDING * inverse.size) * x.size
        scale, shift = scale_and_shift(norm, x.centre)
        slack = slack * scale.abs() + ROUNDING * shift.abs()
        return Zonotope(x.centre * inverse.centre * scale + shift, generators * scale, torch.zeros_like(slack), slack)

    def _reciprocal(self) -> Zonotope:
        """For a length [set, 1]: a band round 1 / n on [low, high], with the slope of the chord.

        1 / n is convex, so the chord lies above it, and the parallel tangent, at sqrt(low * high), lies below.
        """
        low, high = self.centre - self.radius, self.centre + self.radius
        slope = -1 / (low * high)
        chord = 1 / low + 1 / high  # where each line meets n = 0
        tangent = 2 / (low * high).sqrt()
        generators = torch.cat([slope[:, None] * self.generators, ((chord - tangent) / 2)[:, None]], 1)
        slack = self.slack / (low - self.slack) ** 2  # the steepest that 1 / n gets
        return Zonotope((chord + tangent) / 2 + slope * self.centre, generators, torch.zeros_like(slack), slack)

    def _centred(self) -> Zonotope:
        slack = self.slack + ROUNDING * self.size
        centre = self.centre - self.centre.mean(1, keepdim=True)
        generators = self.generators - self.generators.mean(2, keepdim=True)
        return Zonotope(centre, generators, self.band, slack + slack.mean(1, keepdim=True))

    def _without_band(self) -> Zonotope:
        if not self.band.any():
            return self
        generators = torch.cat([self.generators, self.band.diag_embed()], 1)
        return Zonotope(self.centre, generators, torch.zeros_like(self.band), self.slack)


def scale_and_shift(norm: Norm, like: Tensor) -> tuple[Tensor, Tensor]:
    """[dimension] each, for vectors `like` [..., dimension]."""
    scale = like.new_ones(like.shape[-1]) if norm.weight is None else norm.weight
    return scale, torch.zeros_like(scale) if norm.bias is None else norm.bias


def curvature(distance: Tensor) -> Tensor:
    """A bound on the second derivative of GELU and SiLU at that distance from 0 and beyond.

    GELU's is at most 0.8 and SiLU's 0.5, both at 0. SiLU's decays the slower, as |x| exp(-|x|).
    """
    return 0.85 * torch.exp(-0.8 * (distance - 1.5).clamp(min=0))


def _aligned(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Two sets' generators over the same noise: the one with less has none for the rest."""
    noise = max(one.shape[1], other.shape[1])
    return F.pad(one, (0, 0, 0, noise - one.shape[1])), F.pad(other, (0, 0, 0, noise - other.shape[1]))


def _largest_square(generators: Tensor) -> Tensor:
    """[set, 1] a bound on |noise @ generators|^2."""
    if generators.shape[1] <= GRAM_GENERATORS:
        return (generators @ generators.mT).abs().sum((1, 2))[:, None]  # sum_ij e_i e_j g_i . g_j, with |e| <= 1
    # By Cauchy and Schwarz, (sum_i e_i g_i . u)^2 <= sum_i |g_i| * sum_i (g_i . u)^2 / |g_i| for any unit vector u.
    lengths = generators.norm(dim=2, keepdim=True) + 1e-300
    spread = generators.mT @ (generators / lengths)
    largest = torch.linalg.eigvalsh(spread.nan_to_num(0, 0, 0))[:, -1:]
    return torch.where(spread.isfinite().all(2).all(1, keepdim=True), lengths.sum(1) * largest, torch.nan)
