"""Zonotopes: the vectors `centre + noise @ generators`, for all noise in [-1, 1]; and ellipsoids added to them.

Affine maps are exact. Each other step is replaced by a line, and a band round it that holds the error.
A set that is made from another keeps that one's noise, in front of its own, so that sums of the two are tight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.block import HEAD_ACTIVATIONS, Affine, Norm

ROUNDING = 2.0**-44  # of the sizes that go into one step: 512 times float64's unit, for long sums
LARGEST = 1e100  # past it the model's own squares and products may overflow, so nothing is claimed
TINY = 1e-100  # added to a length that is divided by; its square does not underflow
LEAST_LENGTH = 0.01  # of the centre's: a set that comes nearer to 0 has no useful bound after a norm
PAIRED = 32  # for a bound on their length, so many generators are multiplied in pairs; the others make an ellipsoid
SWELLING = 1e-11  # of its trace, added to an ellipsoid's matrix: more than the rounding of it and of its factor


@dataclass(frozen=True)
class Zonotope:
    """NaN anywhere in a set marks it as unbounded, and every operation passes that on."""

    centre: Tensor  # [set, dimension]
    generators: Tensor  # [set, noise, dimension]
    balls: tuple[Tensor, ...]  # [set, noise, dimension] each: generators whose noise is a vector of length at most 1
    band: Tensor  # [set, dimension] each coordinate also has a noise of its own, with this radius
    slack: Tensor  # [set, dimension] and this much more for float64 rounding, the model's and ours

    grid_steps: ClassVar[int] = 4  # of a neuron's range; the error between two points falls with the square of this

    @classmethod
    def of(cls, centre: Tensor, generators: Tensor) -> Self:
        none = torch.zeros_like(centre)
        return cls(centre, generators, (), none, none)

    @classmethod
    def point(cls, centre: Tensor) -> Self:
        return cls.of(centre, centre[:, None][:, :0])

    @classmethod
    def box(cls, low: Tensor, high: Tensor, axes: Tensor) -> Self:
        """The vectors that lie between `low` and `high` [set, axis] along `axes` [set, axis, dimension].

        Those are orthonormal only within rounding, which the slack allows for.
        """
        box = cls.of((((low + high) / 2)[:, None] @ axes)[:, 0], ((high - low) / 2)[..., None] * axes)
        return box.widened(ROUNDING * (low.abs() + high.abs()).sum(1, keepdim=True))

    @cached_property
    def radius(self) -> Tensor:
        """[set, dimension], without the slack."""
        return sum((ball.square().sum(1).sqrt_() for ball in self.balls), self.generators.abs().sum(1) + self.band)

    @cached_property
    def size(self) -> Tensor:
        """[set, dimension] no absolute value is larger."""
        size = self.centre.abs() + self.radius + self.slack
        return torch.where(size < LARGEST, size, torch.nan)

    @property
    def reach(self) -> Tensor:
        """[set, dimension] from the centre, with the slack; NaN if the set is unbounded."""
        return self.radius + self.slack + ROUNDING * self.size

    def bounds(self) -> tuple[Tensor, Tensor]:
        reach = self.radius + self.slack
        unbounded = self.size.isnan()
        low, high = self.centre - reach, self.centre + reach
        return low.masked_fill(unbounded, -torch.inf), high.masked_fill(unbounded, torch.inf)

    def __getitem__(self, sets: np.ndarray) -> Self:
        return self.changed(lambda rows: rows[sets], self.centre[sets], self.band[sets], self.slack[sets])

    def columns(self, chosen: slice) -> Self:
        return self.changed(
            lambda rows: rows[..., chosen], *(part[:, chosen] for part in (self.centre, self.band, self.slack))
        )

    def with_noise_of(self, other: Self) -> Self:
        """The same set, so that any noise that is made from it comes after the other's."""
        return self._with_noise(0 * other.generators[:, self.generators.shape[1] :])

    def widened(self, slack: Tensor) -> Self:
        return replace(self, slack=self.slack + slack)

    def changed(self, change: Callable[[Tensor], Tensor], centre: Tensor, band: Tensor, slack: Tensor) -> Self:
        """With the same noise, and a linear `change` to all of its generators."""
        return type(self)(centre, change(self.generators), tuple(map(change, self.balls)), band, slack)

    def mapped(self, affine: Affine) -> Self:
        """The weight may be [set, in, out], one for each set. The band becomes generators, since the map mixes it."""
        weight, bias = affine.weight, affine.bias
        centre = (self.centre[:, None] @ weight)[:, 0] + bias
        slack = ((self.slack + ROUNDING * self.size)[:, None] @ weight.abs())[:, 0] + ROUNDING * bias.abs()
        mapped = self.changed(lambda rows: rows @ weight, centre, torch.zeros_like(slack), slack)
        return mapped._with_noise(self.band[..., None] * weight) if self.band.any() else mapped

    def __add__(self, other: Self) -> Self:
        """For `other` made from this set, or both from one."""
        fewer, more = sorted((self.generators, other.generators), key=lambda rows: rows.shape[1])
        generators = more.clone()
        generators[:, : fewer.shape[1]] += fewer
        shared = [ours + theirs for ours, theirs in zip(self.balls, other.balls)]
        balls = *shared, *self.balls[len(shared) :], *other.balls[len(shared) :]
        slack = self.slack + other.slack + ROUNDING * (self.centre.abs() + other.centre.abs())
        return type(self)(self.centre + other.centre, generators, balls, self.band + other.band, slack)

    def __mul__(self, other: Self) -> Self:
        """(a + s) (b + t) = a b + b s + a t + s t, and |s t| is at most the product of the radii."""
        linear = self._scaled(other.centre) + other._scaled(self.centre)
        slack = self.slack * other.size + (other.slack + ROUNDING * other.size) * self.size
        band = linear.band + self.radius * other.radius
        return replace(linear, centre=self.centre * other.centre, band=band, slack=slack)

    def times(self, factor: Self) -> Self:
        """By one number [set, 1] that has all of this set's noise. Neither may have a band.

        (c + g) (m + h) = c m + m g + c h + h g, and all but the last are linear in the noise.
        """
        x = self
        linear = x._scaled(factor.centre) + factor._scaled(x.centre)
        shift, generators, balls = _products(factor, x.generators, x.balls)
        slack = x.slack * factor.size + (factor.slack + ROUNDING * factor.size) * x.size
        product = replace(linear, centre=x.centre * factor.centre + shift, balls=linear.balls + balls, slack=slack)
        return product._with_noise(generators)

    def activated(self, name: str) -> Self:
        slope, offset, band = self.secant(name, self.centre, self.radius)
        scaled = self._scaled(slope)
        slack = 2 * (self.slack + ROUNDING * self.size)  # no activation is steeper than 2
        return replace(scaled, centre=scaled.centre + offset, band=scaled.band + band, slack=slack)

    def secant(self, name: str, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[set, neuron] over each neuron's range, the activation is within a band of slope * x + offset.

        The gap is measured on a grid, and at 0, where a ReLU bends. Between two points h apart, a function lies
        within h^2 / 8 times its largest second derivative of their chord.
        """
        steps = self.grid_steps
        low, high = centre - radius, centre + radius
        step = 2 * radius / steps
        grid = low + step * torch.arange(steps + 1).to(low)[:, None, None]  # [point, set, neuron]
        points = torch.cat([grid, torch.zeros_like(low).clamp(low, high)[None]])
        values = HEAD_ACTIVATIONS[name](points)
        # Any slope is sound. No true secant passes 2, so more is only the rounding of a narrow range.
        slope = ((values[steps] - values[0]) / (2 * radius).clamp(min=1e-300)).clamp(-2, 2)
        gaps = values - slope * points
        sag = 0 if name == "relu" else self._sag(points, step)
        least, most = (gaps - sag).amin(0), (gaps + sag).amax(0)
        return slope, (least + most) / 2, (most - least) / 2

    def _sag(self, points: Tensor, step: Tensor) -> Tensor:
        """The last of the points is the nearest to 0. On either side of 0, every activation is within 1 of a line."""
        return (curvature(points[-1].abs()) * step**2 / 8).clamp(max=1)

    def fraction(self, norm: Norm) -> tuple[Self, Self]:
        """What a norm divides [set, dimension], and what it divides by [set, 1], before its scale and shift."""
        x, _, length, _ = self._polar(norm)
        return x, length

    def normalised(self, norm: Norm) -> Self:
        """With y = t u + s as in `_polar`, y / n = (t / n) u + s / n, where t / n is a cosine near 1.

        With 1 / n = m + h, that leaves m s, which is linear in the noise, and h s.
        """
        if norm.kind is None:
            return self
        x, across, length, cosine = self._polar(norm)
        inverse, unit = length._reciprocal(), x.centre / x._length(norm)
        s, s_balls = across.generators[..., :-1], [ball[..., :-1] for ball in across.balls]
        shift, fresh, fresh_balls = _products(inverse, s, s_balls)
        centre = unit * (1 + cosine) / 2 + shift
        generators = torch.cat([inverse.centre[..., None] * s, fresh, (unit * (1 - cosine) / 2)[:, None]], 1)
        balls = *(inverse.centre[..., None] * ball for ball in s_balls), *fresh_balls
        # No point moves further, on the unit sphere, than twice its own move over its length.
        slack = 4 * length.slack * inverse.size * x.centre.shape[1] ** 0.5
        scale, shift = scale_and_shift(norm, x.centre)
        unscaled = type(self)(centre, generators, balls, torch.zeros_like(centre), slack.expand_as(centre))
        scaled = unscaled._scaled(scale[None])
        return replace(scaled, centre=scaled.centre + shift, slack=scaled.slack + ROUNDING * shift.abs())

    def reduced(self, kept: int) -> Self:
        """With only the first noises, and one ellipsoid round all else. It must not be added to any earlier set."""
        x = self._without_band()
        shape = _ellipsoid(x.generators[:, kept:], x.balls)
        trace = shape.diagonal(0, 1, 2).sum(1, keepdim=True)
        swollen = shape + (SWELLING * trace + TINY**2).expand_as(x.centre).diag_embed()
        factor, failure = torch.linalg.cholesky_ex(swollen, upper=True)
        ball = factor.masked_fill_(failure[:, None, None] != 0, torch.nan)
        return type(self)(x.centre, x.generators[:, :kept], (ball,), x.band, x.slack)

    def _length(self, norm: Norm) -> Tensor:
        """[set, 1] that a norm would divide the centre by."""
        return (self.centre.square().mean(1, keepdim=True) + norm.eps).sqrt()

    def _polar(self, norm: Norm) -> tuple[Self, Self, Self, Tensor]:
        """A norm divides by the length n of y = (x, sqrt(d eps)) / sqrt(d), with x centred first for a layer norm.

        Split y into t along the centre's direction u, which is linear in the noise, and s across it. Then
        t <= n = sqrt(t^2 + |s|^2) <= t + excess, where excess = sqrt(t^2 + |s|^2) - t falls as t rises, and so is
        largest at the least t and the largest |s|. There t / n is least, too.
        Gives x, sqrt(d) s [set, dimension + 1], n [set, 1], and the least t / n.
        """
        x = self._without_band()
        if norm.kind is not None and norm.kind.startswith("LN"):
            x = x._centred()
        root, middle = x.centre.shape[1] ** 0.5, x._length(norm)
        direction = (F.pad(x.centre / root, (0, 1), value=norm.eps**0.5) / middle)[:, None]  # [set, 1, dimension + 1]
        slack = (x.slack + ROUNDING * x.size).norm(dim=1, keepdim=True) / root
        along = x.changed(lambda rows: rows @ direction[..., :-1].mT / root, middle, torch.zeros_like(slack), slack)
        pairs = zip((x.generators, *x.balls), (along.generators, *along.balls))
        rows = [F.pad(own, (0, 1)).addcmul_(t, direction, value=-root) for own, t in pairs]
        across = type(self)(0 * direction[:, 0], rows[0], tuple(rows[1:]), 0 * direction[:, 0], 0 * direction[:, 0])

        least = middle - along.radius
        least = torch.where(least - slack > LEAST_LENGTH * middle, least, torch.nan)
        farthest = (least**2 + (across._longest() / root) ** 2).sqrt()
        excess = farthest - least
        length = replace(along, centre=middle + excess / 2)._with_noise((excess / 2)[:, None])
        return x, across, length, least / farthest

    def _longest(self) -> Tensor:
        """[set, 1] a bound on the distance from the centre, for a set without a band.

        |noise @ generators|^2 is sum_ij e_i e_j g_i . g_j, with |e| <= 1. An ellipsoid's longest axis is the root of
        its matrix's largest eigenvalue, which is no more than the root of the sum of the squares of its entries.
        """
        paired, others = self.generators[:, :PAIRED], self.generators[:, PAIRED:]
        longest = (paired @ paired.mT).abs_().sum((1, 2)).sqrt()
        if others.shape[1] or self.balls:
            longest = longest + _ellipsoid(others, self.balls).square().sum((1, 2)) ** 0.25
        return longest[:, None]

    def _reciprocal(self) -> Self:
        """For a length [set, 1]: a band round 1 / n on [low, high], with the slope of the chord.

        1 / n is convex, so the chord lies above it, and the parallel tangent, at sqrt(low * high), lies below.
        """
        low, high = self.centre - self.radius, self.centre + self.radius
        slope = -1 / (low * high)
        chord = 1 / low + 1 / high  # where each line meets n = 0
        tangent = 2 / (low * high).sqrt()
        slack = self.slack / (low - self.slack) ** 2  # the steepest that 1 / n gets
        line = replace(self._scaled(slope), centre=(chord + tangent) / 2 + slope * self.centre, slack=slack)
        return line._with_noise(((chord - tangent) / 2)[:, None])

    def _scaled(self, factor: Tensor) -> Self:
        """By [set, dimension], with no allowance for rounding."""
        size = factor.abs()
        return self.changed(
            lambda rows: rows * factor[:, None], self.centre * factor, self.band * size, self.slack * size
        )

    def _centred(self) -> Self:
        def centred(rows: Tensor) -> Tensor:
            return rows - rows.mean(-1, keepdim=True)

        slack = self.slack + ROUNDING * self.size
        return self.changed(centred, centred(self.centre), self.band, slack + slack.mean(1, keepdim=True))

    def _with_noise(self, generators: Tensor) -> Self:
        return replace(self, generators=torch.cat([self.generators, generators], 1))

    def _without_band(self) -> Self:
        if not self.band.any():
            return self
        return replace(self, band=torch.zeros_like(self.band))._with_noise(self.band.diag_embed())


def scale_and_shift(norm: Norm, like: Tensor) -> tuple[Tensor, Tensor]:
    """[dimension] each, for vectors `like` [..., dimension]."""
    scale = like.new_ones(like.shape[-1]) if norm.weight is None else norm.weight
    return scale, torch.zeros_like(scale) if norm.bias is None else norm.bias


def curvature(distance: Tensor) -> Tensor:
    """A bound on the second derivative of GELU, SiLU and tanh at that distance from 0 and beyond.

    GELU's is at most 0.8, SiLU's 0.5 and tanh's 0.77. SiLU's decays the slowest, as |x| exp(-|x|).
    """
    return 0.85 * torch.exp(-0.8 * (distance - 1.5).clamp(min=0))


def _products(
    factor: Zonotope, generators: Tensor, balls: Sequence[Tensor]
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """h g, where h is what the noise adds to a number, and g what it adds to a vector: a centre, generators and balls.

    Since |h| <= H, h g lies in H times the set of g, with fresh noise. Where a noise e meets itself, e^2 lies within
    1/2 of 1/2, which saves half of that term.
    """
    own, reach = factor.generators[:, : generators.shape[1]], factor.radius[..., None]
    return (own * generators).sum(1) / 2, (reach - own.abs() / 2) * generators, tuple(reach * ball for ball in balls)


def _ellipsoid(generators: Tensor, balls: Sequence[Tensor]) -> Tensor:
    """[set, dimension, dimension] a matrix M such that u . x <= sqrt(u M u), for every u and every x in their sum.

    Along u, each generator or ball B reaches |B u|. By Cauchy and Schwarz, for any positive weights w,
    (sum |B u|)^2 <= sum(w) * sum(|B u|^2 / w). That is tight where each weight is the size of its B.
    """
    weights = generators.square().sum(2, keepdim=True).sqrt_() + TINY
    total, shape = weights.sum(1, keepdim=True), generators.mT @ (generators / weights)
    for ball in balls:
        weight = ball.square().sum((1, 2), keepdim=True).sqrt_() + TINY
        total, shape = total + weight, shape + ball.mT @ (ball / weight)
    return total * shape
