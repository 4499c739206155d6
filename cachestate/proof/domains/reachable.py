"""Constrain a zonotope's noise symbols to the attention outputs that words can really produce.

A transformer block's attention outputs on a set of input words are bounded by a box, which becomes a zonotope with one
noise symbol in [-1, 1] for each axis. In many dimensions most of a box is near its corners, which no word reaches, so
the range of a linear function over the box is several times its range over the words. The error of relaxing a neuron
grows with the square of that range.

As in CROWN (Zhang et al. 2018), each linear function of the noise is therefore traced back to a direction in the
attention output, and is maximised there. `Attention.extent` does that with Viterbi passes over the words.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.attention import Attention
from cachestate.proof.domains.zonotope import ROUNDING
from cachestate.util.arrays import BoolArray


@dataclass(frozen=True, kw_only=True)
class ReachableOutputs:
    """For a batch of zonotopes (*sets*), limits a box's noise symbols to values that some word produces."""

    attention: Attention  # bounds on the attention weights and values
    row: np.ndarray  # [box] the row of `attention` that covers its words
    low: Tensor  # [box, axis] the box's lower ends
    high: Tensor
    axes: Tensor  # [box, axis, d_model] orthonormal
    is_cut: Tensor  # [box, axis] whether branch and bound bisected the box along it, leaving some words outside
    noise: slice  # the noise symbols of the axes
    is_used: BoolArray  # [box] whether to constrain it at all; that takes most of a bound's time
    box: np.ndarray  # [set] which box each zonotope of the batch derives from

    def __getitem__(self, sets: np.ndarray) -> ReachableOutputs:
        return replace(self, box=self.box[sets])

    def unreached(self, generators: Tensor) -> tuple[Tensor, Tensor]:
        """Return how much [set, dimension] of each coordinate's range no word reaches, at its low and its high end.

        With y as the attention output, a noise symbol is e = (axis . y - middle) / half. So a coordinate's sum(g e) is
        d . y plus a constant, for the direction d = sum(g axis / half). The result is the largest d . y in the box,
        less a bound on it over the words. Along a bisected axis, that bound would count words outside the box, so such
        an axis is left out of d, and keeps its whole range.
        """
        low, high, is_cut = self.low[self.box], self.high[self.box], self.is_cut[self.box]
        middle, half, slopes = (low + high) / 2, (high - low) / 2, generators[:, self.noise].mT
        scale = (1 / half).where((half > 0) & ~is_cut, 0)  # [set, axis]
        directions = slopes @ (scale[..., None] * self.axes[self.box])
        rounding = ROUNDING * (low.abs() + high.abs()).sum(1, keepdim=True)
        centre = (slopes @ (scale * middle)[..., None])[..., 0]
        reach = (slopes.abs() @ (scale * (half - rounding))[..., None])[..., 0]
        lower, upper = torch.full([2, *centre.shape], torch.nan).to(centre)
        if len(sets := np.flatnonzero(self.is_used[self.box])):
            lower[sets], upper[sets] = self.attention.extent(directions[sets], self.row[self.box[sets]])
        below, above = (
            gap.nan_to_num(0, 0, 0).clamp(min=0) for gap in (lower - centre + reach, centre + reach - upper)
        )
        return below, above
