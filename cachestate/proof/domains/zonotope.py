"""The zonotope abstract domain, extended with ellipsoids and a bound on floating-point rounding.

A zonotope is the set of vectors `centre + noise @ generators`, where each *noise symbol* ranges over [-1, 1]. Affine
maps are exact. Every other operation is relaxed to a linear function plus an error term that gets new noise symbols. A
derived set keeps its source's noise symbols, ahead of its new ones, so that sums of the two stay tight.

A set here is the Minkowski sum of a zonotope, some ellipsoids (`balls`), and two axis-aligned boxes: the *band* for
relaxation error that has no noise symbols yet, and the *slack* for rounding. A *norm* is always a LayerNorm or an
RMSNorm, and the size of a vector is called its *length*. A set may also have a *constraint* on its noise symbols, which
narrows the ranges on which norms and activations are relaxed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.block import HEAD_ACTIVATIONS, Affine, Norm
from cachestate.util.caching import cached_property

ROUNDING = 2.0**-44  # relative to the magnitudes that enter a step: 512 times float64's unit roundoff, for long sums
MAX_MAGNITUDE = 1e100  # beyond this, the model's own squares and products may overflow, so the set counts as unbounded
TINY = 1e-100  # added to a length that is a divisor; its square does not underflow
MIN_LENGTH = 0.01  # relative to the centre's length; a set that comes nearer to 0 has no useful bound after a norm
PAIRED = 32  # generators that are multiplied pairwise to bound a length; the rest are enclosed in an ellipsoid
JITTER = 1e-11  # times the trace, added to an ellipsoid's diagonal: exceeds the rounding of the matrix and its factor

GRID_STEPS = 4  # across a neuron's range; the error between grid points falls with the square of this number


class NoiseConstraint(Protocol):
    """Knowledge that some noise symbols of each set in a batch take only part of their joint range."""

    @property
    def noise(self) -> slice:
        """The noise symbols that it is about."""

    def __getitem__(self, sets: np.ndarray) -> NoiseConstraint:
        """Return the constraint on those sets of the batch."""

    def unreached(self, generators: Tensor) -> tuple[Tensor, Tensor]:
        """Return how much [set, dimension] it cuts off each coordinate's range, at the low and at the high end."""


@dataclass(frozen=True)
class Zonotope:
    """A batch of zonotopes. NaN anywhere in a set marks it as unbounded, and every operation propagates that."""

    centre: Tensor  # [set, dimension]
    generators: Tensor  # [set, noise, dimension]
    balls: tuple[Tensor, ...]  # ellipsoids: generators [set, noise, dimension] whose noise vector has length at most 1
    band: Tensor  # [set, dimension] the radius of an independent error in each coordinate
    slack: Tensor  # [set, dimension] a further radius for float64 rounding, both in the model and in these bounds
    constraint: NoiseConstraint | None = None  # derived sets inherit it, and it narrows their `interval`

    @classmethod
    def of(cls, centre: Tensor, generators: Tensor) -> Self:
        """Create plain zonotopes, with no ellipsoids, band or slack."""
        zeros = torch.zeros_like(centre)
        return cls(centre, generators, (), zeros, zeros)

    @classmethod
    def point(cls, centre: Tensor) -> Self:
        """Create sets of one point each."""
        return cls.of(centre, centre[:, None][:, :0])

    @classmethod
    def box(cls, low: Tensor, high: Tensor, axes: Tensor) -> Self:
        """Create the boxes between `low` and `high` [set, axis] along `axes` [set, axis, dimension].

        The axes are orthonormal only up to rounding, which the slack allows for.
        """
        box = cls.of((((low + high) / 2)[:, None] @ axes)[:, 0], ((high - low) / 2)[..., None] * axes)
        return box.widened(ROUNDING * (low.abs() + high.abs()).sum(1, keepdim=True))

    @cached_property
    def radius(self) -> Tensor:
        """The half-width [set, dimension] of each coordinate's range, without the slack."""
        return sum((ball.square().sum(1).sqrt_() for ball in self.balls), self.generators.abs().sum(1) + self.band)

    @cached_property
    def interval(self) -> tuple[Tensor, Tensor]:
        """The middle and half-width [set, dimension] of each coordinate's range under the constraint, without slack."""
        if self.constraint is None or not self.centre.numel():  # a block without an MLP has no neurons
            return self.centre, self.radius
        below, above = self.constraint.unreached(self.generators)
        return self.centre + (below - above) / 2, (self.radius - (below + above) / 2).clamp(min=0)

    def box_around(self) -> tuple[Tensor, Tensor]:
        """Return `interval`, widened by the slack and one more rounding; the radius is NaN if the set is unbounded."""
        middle, half = self.interval
        return middle, self._padded(half)

    @cached_property
    def magnitude(self) -> Tensor:
        """An upper bound [set, dimension] on each coordinate's absolute value; NaN from `MAX_MAGNITUDE` on."""
        size = self.centre.abs() + self.radius + self.slack
        return torch.where(size < MAX_MAGNITUDE, size, torch.nan)

    @property
    def outer_radius(self) -> Tensor:
        """The radius [set, dimension] including the slack and one more rounding; NaN if the set is unbounded."""
        return self._padded(self.radius)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Return lower and upper bounds [set, dimension], which are infinite where the set is unbounded."""
        reach = self.radius + self.slack
        unbounded = self.magnitude.isnan()
        low, high = self.centre - reach, self.centre + reach
        return low.masked_fill(unbounded, -torch.inf), high.masked_fill(unbounded, torch.inf)

    def __getitem__(self, sets: np.ndarray) -> Self:
        chosen = self.map_generators(lambda rows: rows[sets], self.centre[sets], self.band[sets], self.slack[sets])
        return replace(chosen, constraint=self.constraint and self.constraint[sets])

    def columns(self, chosen: slice) -> Self:
        """Return the projection on the chosen dimensions."""
        return self.map_generators(
            lambda rows: rows[..., chosen], *(part[:, chosen] for part in (self.centre, self.band, self.slack))
        )

    def with_noise_of(self, other: Self) -> Self:
        """Return the same set padded with zero generators, so that its next noise symbols come after `other`'s."""
        return self._with_noise(0 * other.generators[:, self.generators.shape[1] :])

    def widened(self, slack: Tensor) -> Self:
        """Return the set with this much more slack."""
        return replace(self, slack=self.slack + slack)

    def map_generators(self, change: Callable[[Tensor], Tensor], centre: Tensor, band: Tensor, slack: Tensor) -> Self:
        """Apply the linear map `change` to all generators, keeping their noise symbols; replace the other fields."""
        return type(self)(centre, change(self.generators), tuple(map(change, self.balls)), band, slack, self.constraint)

    def mapped(self, affine: Affine) -> Self:
        """Apply an affine map, whose weight may be [set, in, out] to give each set its own.

        The band becomes generators, since the map mixes coordinates.
        """
        weight, bias = affine.weight, affine.bias
        centre = (self.centre[:, None] @ weight)[:, 0] + bias
        slack = ((self.slack + ROUNDING * self.magnitude)[:, None] @ weight.abs())[:, 0] + ROUNDING * bias.abs()
        mapped = self.map_generators(lambda rows: rows @ weight, centre, torch.zeros_like(slack), slack)
        return mapped._with_noise(self.band[..., None] * weight) if self.band.any() else mapped

    def __add__(self, other: Self) -> Self:
        """Add two sets that share their leading noise symbols: one derives from the other, or both from a third."""
        fewer, more = sorted((self.generators, other.generators), key=lambda rows: rows.shape[1])
        generators = more.clone()
        generators[:, : fewer.shape[1]] += fewer
        shared = [ours + theirs for ours, theirs in zip(self.balls, other.balls)]
        balls = *shared, *self.balls[len(shared) :], *other.balls[len(shared) :]
        slack = self.slack + other.slack + ROUNDING * (self.centre.abs() + other.centre.abs())
        constraint = other.constraint or self.constraint
        return type(self)(self.centre + other.centre, generators, balls, self.band + other.band, slack, constraint)

    def __mul__(self, other: Self) -> Self:
        """Multiply elementwise: (a + s) (b + t) = a b + b s + a t + s t, for centres a, b and deviations s, t."""
        linear = self._scaled(other.centre) + other._scaled(self.centre)
        slack = self.slack * other.magnitude + (other.slack + ROUNDING * other.magnitude) * self.magnitude
        band = linear.band + self.radius * other.radius  # covers s t
        return replace(linear, centre=self.centre * other.centre, band=band, slack=slack)

    def times(self, factor: Self) -> Self:
        """Multiply by a scalar [set, 1] that has all of this set's noise symbols. Neither may have a band.

        With centres c, m and deviations g, h, (c + g) (m + h) = c m + m g + c h + h g. Only h g is not linear in the
        noise.
        """
        x = self
        linear = x._scaled(factor.centre) + factor._scaled(x.centre)
        shift, generators, balls = _products(factor, x.generators, x.balls)
        slack = x.slack * factor.magnitude + (factor.slack + ROUNDING * factor.magnitude) * x.magnitude
        product = replace(linear, centre=x.centre * factor.centre + shift, balls=linear.balls + balls, slack=slack)
        return product._with_noise(generators)

    def activated(self, name: str) -> Self:
        """Apply the named activation function, relaxed to its secant plus a band."""
        slope, offset, band = self.secant(name, *self.interval)
        scaled = self._scaled(slope)
        slack = 2 * (self.slack + ROUNDING * self.magnitude)  # no activation is steeper than 2
        return replace(scaled, centre=scaled.centre + offset, band=scaled.band + band, slack=slack)

    def secant(self, name: str, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return slope, offset and band [set, neuron] with |f(x) - slope * x - offset| <= band on centre +- radius.

        The gap to the line is measured on a grid, and at 0, where a ReLU bends. Between two points h apart, a function
        differs from their chord by at most h^2 / 8 times its largest absolute second derivative.
        """
        steps = GRID_STEPS
        low, high = centre - radius, centre + radius
        step = 2 * radius / steps
        grid = low + step * torch.arange(steps + 1).to(low)[:, None, None]  # [point, set, neuron]
        points = torch.cat([grid, torch.zeros_like(low).clamp(low, high)[None]])
        values = HEAD_ACTIVATIONS[name](points)  # this table has the activations of MLPs and of classification heads
        # Any slope is sound. No true secant is steeper than 2, so a larger slope is rounding error on a narrow range.
        slope = ((values[steps] - values[0]) / (2 * radius).clamp(min=1e-300)).clamp(-2, 2)
        gaps = values - slope * points
        chord_error = 0 if name == "relu" else self._chord_error(points, step)
        least, most = (gaps - chord_error).amin(0), (gaps + chord_error).amax(0)
        return slope, (least + most) / 2, (most - least) / 2

    def _chord_error(self, points: Tensor, step: Tensor) -> Tensor:
        """Bound how far a smooth activation departs from its chord between neighbouring grid points.

        The last of `points` is the nearest to 0. On either side of 0, every activation is within 1 of a line.
        """
        return (curvature(points[-1].abs()) * step**2 / 8).clamp(max=1)

    def fraction(self, norm: Norm) -> tuple[Self, Self]:
        """Return the numerator [set, dimension] and the divisor [set, 1] of a norm, before its scale and shift."""
        x, _, length, _, _ = self._polar(norm)
        return x, length

    def normalised(self, norm: Norm) -> Self:
        """Apply a layer norm or an RMS norm.

        With y = t u + s as in `_polar`, y / n = (t / n) u + s / n, where t / n is a cosine near 1. Write 1 / n as its
        centre m plus a deviation h. Then s / n is m s, which is linear in the noise, plus the product h s.
        """
        if norm.kind is None:  # the model has no norm here
            return self
        # `across` is s times sqrt(d), n lies between `low` and `high`, and `cosine` is the least t / n.
        x, across, length, (low, high), cosine = self._polar(norm)
        middle = x._length(norm)
        # 1 / n has a useful bound only if the least n is well above 0.
        low = low.where(low - length.slack > MIN_LENGTH * middle, torch.nan)
        inverse, unit = length._reciprocal(low, high), x.centre / middle
        s, s_balls = across.generators[..., :-1], [ball[..., :-1] for ball in across.balls]
        offset, fresh, fresh_balls = _products(inverse, s, s_balls)  # h s, with new noise symbols
        centre = unit * (1 + cosine) / 2 + offset
        generators = torch.cat([inverse.centre[..., None] * s, fresh, (unit * (1 - cosine) / 2)[:, None]], 1)
        balls = *(inverse.centre[..., None] * ball for ball in s_balls), *fresh_balls
        # Moving a vector by e moves its projection on the unit sphere by at most 2 |e| over the vector's length.
        slack = 4 * length.slack * inverse.magnitude * x.centre.shape[1] ** 0.5
        scale, shift = scale_and_shift(norm, x.centre)
        unscaled = type(self)(
            centre, generators, balls, torch.zeros_like(centre), slack.expand_as(centre), x.constraint
        )
        scaled = unscaled._scaled(scale[None])
        return replace(scaled, centre=scaled.centre + shift, slack=scaled.slack + ROUNDING * shift.abs())

    def reduced(self, kept: int) -> Self:
        """Reduce the order: keep the first `kept` noise symbols, and enclose all else in one ellipsoid.

        The result no longer shares its other noise with earlier sets, so it must not be added to any of them.
        """
        x = self._without_band()
        matrix = _ellipsoid(x.generators[:, kept:], x.balls)
        trace = matrix.diagonal(0, 1, 2).sum(1, keepdim=True)
        inflated = matrix + (JITTER * trace + TINY**2).expand_as(x.centre).diag_embed()
        factor, failure = torch.linalg.cholesky_ex(inflated, upper=True)
        ball = factor.masked_fill_(failure[:, None, None] != 0, torch.nan)
        constraint = x.constraint if x.constraint and x.constraint.noise.stop <= kept else None
        return type(self)(x.centre, x.generators[:, :kept], (ball,), x.band, x.slack, constraint)

    def _padded(self, radius: Tensor) -> Tensor:
        """Add the slack and one more rounding to a radius [set, dimension]."""
        return radius + self.slack + ROUNDING * self.magnitude

    def _length(self, norm: Norm) -> Tensor:
        """Return the length [set, 1] by which a norm would divide the centre."""
        return (self.centre.square().mean(1, keepdim=True) + norm.eps).sqrt()

    def _polar(self, norm: Norm) -> tuple[Self, Self, Self, tuple[Tensor, Tensor], Tensor]:
        """Decompose the input of a norm into components along and across its centre.

        A norm divides by the length n of y = (x, sqrt(d eps)) / sqrt(d), where d is the width, and x is centred first
        for a layer norm. Write y = t u + s, where u is the centre's direction, s is orthogonal to it, and t is linear
        in the noise. Then t <= n = sqrt(t^2 + |s|^2) <= t + excess. The excess sqrt(t^2 + |s|^2) - t falls as t rises,
        so it is largest at the least t and the largest |s|. The cosine t / n is least there too.

        Returns:
            The sets x, sqrt(d) s [set, dimension + 1] and n [set, 1], the bounds on n, and the least t / n.
        """
        x = self._without_band()
        if norm.kind is not None and norm.kind.startswith("LN"):  # a layer norm, and not an RMS norm
            x = x._centred()
        root, middle = x.centre.shape[1] ** 0.5, x._length(norm)
        direction = (F.pad(x.centre / root, (0, 1), value=norm.eps**0.5) / middle)[:, None]  # [set, 1, dimension + 1]
        slack = (x.slack + ROUNDING * x.magnitude).norm(dim=1, keepdim=True) / root
        along = x.map_generators(
            lambda rows: rows @ direction[..., :-1].mT / root, middle, torch.zeros_like(slack), slack
        )
        pairs = zip((x.generators, *x.balls), (along.generators, *along.balls))
        rows = [F.pad(generators, (0, 1)).addcmul_(t, direction, value=-root) for generators, t in pairs]
        across = type(self)(0 * direction[:, 0], rows[0], tuple(rows[1:]), 0 * direction[:, 0], 0 * direction[:, 0])

        least, most = torch.sub(*along.interval), torch.add(*along.interval)
        farthest = (least**2 + (across._longest() / root) ** 2).sqrt()
        excess = farthest - least
        length = replace(along, centre=middle + excess / 2)._with_noise((excess / 2)[:, None])
        return x, across, length, (least, most + excess), least / farthest

    def _longest(self) -> Tensor:
        """Return a bound [set, 1] on the Euclidean distance from the centre, for a set without a band.

        For generators g and noise e, |e @ g|^2 <= sum_ij |g_i . g_j|. An ellipsoid's longest semi-axis is the square
        root of its matrix's largest eigenvalue, which is at most the root of the sum of the matrix's squared entries.
        """
        paired, others = self.generators[:, :PAIRED], self.generators[:, PAIRED:]
        longest = (paired @ paired.mT).abs_().sum((1, 2)).sqrt()
        if others.shape[1] or self.balls:
            longest = longest + _ellipsoid(others, self.balls).square().sum((1, 2)) ** 0.25
        return longest[:, None]

    def _reciprocal(self, low: Tensor, high: Tensor) -> Self:
        """Return 1 / n for a scalar n [set, 1] that lies between the positive `low` and `high`, up to its slack.

        The result is a line with the chord's slope, plus an error term. On [low, high], 1 / n is convex, so the chord
        lies above it and the parallel tangent at sqrt(low * high) below. Under a constraint, that line would range far
        beyond [1 / high, 1 / low], so the result is that interval instead.
        """
        slack = self.slack / (low - self.slack) ** 2  # times the steepest slope of 1 / n
        if self.constraint is not None:
            return type(self)((1 / low + 1 / high) / 2, 0 * self.generators, (), (1 / low - 1 / high) / 2, slack)
        slope = -1 / (low * high)
        chord = 1 / low + 1 / high  # each line's intercept at n = 0
        tangent = 2 / (low * high).sqrt()
        line = replace(self._scaled(slope), centre=(chord + tangent) / 2 + slope * self.centre, slack=slack)
        return line._with_noise(((chord - tangent) / 2)[:, None])

    def _scaled(self, factor: Tensor) -> Self:
        """Multiply elementwise by a constant [set, dimension], with no allowance for rounding."""
        size = factor.abs()
        return self.map_generators(
            lambda rows: rows * factor[:, None], self.centre * factor, self.band * size, self.slack * size
        )

    def _centred(self) -> Self:
        """Subtract from each vector the mean of its coordinates, as a layer norm does."""

        def centred(rows: Tensor) -> Tensor:
            return rows - rows.mean(-1, keepdim=True)

        slack = self.slack + ROUNDING * self.magnitude
        return self.map_generators(centred, centred(self.centre), self.band, slack + slack.mean(1, keepdim=True))

    def _with_noise(self, generators: Tensor) -> Self:
        """Append generators with new noise symbols."""
        return replace(self, generators=torch.cat([self.generators, generators], 1))

    def _without_band(self) -> Self:
        """Return the same set with its band turned into generators."""
        if not self.band.any():
            return self
        return replace(self, band=torch.zeros_like(self.band))._with_noise(self.band.diag_embed())


def scale_and_shift(norm: Norm, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return a norm's scale and shift [dimension], with 1 and 0 as defaults, for vectors `like` [..., dimension]."""
    scale = like.new_ones(like.shape[-1]) if norm.weight is None else norm.weight
    return scale, torch.zeros_like(scale) if norm.bias is None else norm.bias


def curvature(distance: Tensor) -> Tensor:
    """Bound the absolute second derivative of GELU, SiLU and tanh at that distance from 0 and beyond.

    GELU's is at most 0.8, SiLU's 0.5 and tanh's 0.77. SiLU's decays the slowest, as |x| exp(-|x|).
    """
    return 0.85 * torch.exp(-0.8 * (distance - 1.5).clamp(min=0))


def _products(
    factor: Zonotope, generators: Tensor, balls: Sequence[Tensor]
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Enclose h g, where h and g are the deviations of a scalar and a vector from their centres.

    With H as the scalar's radius, h g lies in H times the set of g, with new noise symbols. Where a noise symbol e is
    multiplied by itself, e^2 lies within 1/2 of 1/2, which halves that term. Returns a centre, generators and balls.
    """
    shared, radius = factor.generators[:, : generators.shape[1]], factor.radius[..., None]
    return (
        (shared * generators).sum(1) / 2,
        (radius - shared.abs() / 2) * generators,
        tuple(radius * ball for ball in balls),
    )


def _ellipsoid(generators: Tensor, balls: Sequence[Tensor]) -> Tensor:
    """Return an ellipsoid around the Minkowski sum of generators and balls, as a matrix M [set, dimension, dimension].

    For every direction u and every x in the sum, u . x <= sqrt(u M u). Along u, each generator or ball B extends to
    |B u|. By the Cauchy-Schwarz inequality, (sum |B u|)^2 <= sum(w) * sum(|B u|^2 / w) for any positive weights w. It
    is tight if each w is proportional to |B u|, so each w is taken as the size of its B.
    """
    weights = generators.square().sum(2, keepdim=True).sqrt_() + TINY
    total, matrix = weights.sum(1, keepdim=True), generators.mT @ (generators / weights)
    for ball in balls:
        weight = ball.square().sum((1, 2), keepdim=True).sqrt_() + TINY
        total, matrix = total + weight, matrix + ball.mT @ (ball / weight)
    return total * matrix
