"""Zonotopes with the bands that these certificates were split for. Others may be looser on some region, and fail."""

from __future__ import annotations

from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.block import Norm
from cachestate.proof.domains.zonotope import ROUNDING, Zonotope, curvature, scale_and_shift

GRAM_GENERATORS = 256  # up to here, all pairs of generators are multiplied; past it, an eigenvalue is cheaper


class FirstZonotope(Zonotope):
    """It never has an ellipsoid."""

    grid_steps: ClassVar[int] = 16

    def normalised(self, norm: Norm) -> Self:
        """x * (1 / n). With x = c + g and 1 / n = m + h, that is c m + m g + c h + h g.

        The first three terms are linear in the noise. For the last, |h| <= H, so h g lies in H times the
        zonotope of g, with fresh noise.
        """
        if norm.kind is None:
            return self
        x, length = self.fraction(norm)
        inverse = length._reciprocal()
        own = F.pad(inverse.centre[:, None] * x.generators, (0, 0, 0, 2))  # the length has two more noises
        linear = own + inverse.generators * x.centre[:, None]
        generators = torch.cat([linear, inverse.radius[:, None] * x.generators], 1)
        slack = x.slack * inverse.size + (inverse.slack + ROUNDING * inverse.size) * x.size
        scale, shift = scale_and_shift(norm, x.centre)
        normalised = self.of(x.centre * inverse.centre * scale + shift, generators * scale)
        return normalised.widened(slack * scale.abs() + ROUNDING * shift.abs())

    def _sag(self, points: Tensor, step: Tensor) -> Tensor:
        return curvature(points.abs() - step) * step**2 / 8

    def _longest(self) -> Tensor:
        generators = self.generators
        if generators.shape[1] <= GRAM_GENERATORS:
            return (generators @ generators.mT).abs().sum((1, 2))[:, None].sqrt()
        # By Cauchy and Schwarz, (sum_i e_i g_i . u)^2 <= sum_i |g_i| * sum_i (g_i . u)^2 / |g_i| for a unit vector u.
        lengths = generators.norm(dim=2, keepdim=True) + 1e-300
        spread = generators.mT @ (generators / lengths)
        largest = torch.linalg.eigvalsh(spread.nan_to_num(0, 0, 0))[:, -1:]
        return torch.where(spread.isfinite().all(2).all(1, keepdim=True), lengths.sum(1) * largest, torch.nan).sqrt()
