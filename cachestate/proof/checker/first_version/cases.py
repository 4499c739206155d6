"""The margin of a one-block model, bounded over a set of words.

A *case* is a length and a last move, and the cases together hold every live word. A *region* is a part of a case: the
words that keep to certain symbols, and whose reads lie in a box. However a region is split, its parts cover it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.models.block import Affine
from cachestate.models.network import Network
from cachestate.proof.checker.first_version.reads import Entries, Reads, Unbounded
from cachestate.proof.checker.first_version.sets import FirstZonotope
from cachestate.proof.domains.layers import block_output, logits_times_length
from cachestate.proof.hints import FirstSplit
from cachestate.tasks.conditions import Conditions, has_conditions
from cachestate.tasks.readout import Signed
from cachestate.util.arrays import BoolArray, FloatArray

BATCH_FLOATS = 2_000_000  # in the generators of the regions that are bounded together...
BATCH_REGIONS = 32  # ...which are at most this many; by then torch's cost for each call no longer shows


@dataclass(frozen=True)
class Region:
    allowed: BoolArray  # [free position, symbol]
    low: FloatArray  # [head * axis] the box, along the case's axes
    high: FloatArray  # [head * axis]
    cut: BoolArray  # [head * axis] where the box was halved, and so is narrower than the words' own reads


def has_cases(backend: Backend) -> TypeGuard[ReferenceBackend]:
    """Whether the model and the question are of the kind that this file bounds."""
    if not isinstance(backend, ReferenceBackend) or len(backend.network.blocks) != 1:
        return False
    task, network, block = backend.task, backend.network, backend.network.blocks[0]
    linear = has_conditions(task) and isinstance(task.readout, Signed) and task.readout.is_linear
    sees_all = block.window is None or block.window >= len(task.tokens.prompt) + task.max_length
    plain = block.heads > 0 and sees_all and not network.config.post_norm and network.head is None
    return linear and plain and backend.has_cache and not task.tokens.suffix and backend.device.type == "cpu"


def batch_size(network: Network) -> int:
    """How many regions to bound at once."""
    block = network.blocks[0]
    reads, neurons = len(block.out.weight), len(block.up.bias)
    floats = (2 * reads + neurons) * (len(block.out.bias) + len(network.output.bias)) + 2 * reads * neurons
    return int(np.clip(BATCH_FLOATS // floats, 1, BATCH_REGIONS))


def completed_axes(leading: FloatArray) -> FloatArray:
    """[head, axis, d_value] orthonormal, and beginning along the directions `leading` [head, direction, d_value]."""
    axes = np.linalg.qr(leading.swapaxes(1, 2), mode="complete")[0].swapaxes(1, 2)
    if not np.abs(axes @ axes.swapaxes(1, 2) - np.eye(axes.shape[1])).max(initial=0) < 1e-13:
        raise Unbounded
    return axes


@dataclass(frozen=True)
class Case:
    network: Network
    reads: Reads
    own: FloatArray  # [d_model] the residual vector that enters the block at the last position
    inequalities: FloatArray  # [inequality, output] what the label of these words demands
    axes: FloatArray  # [head, axis, d_value] orthonormal

    @staticmethod
    def of(
        network: Network,
        entries: Entries,
        conditions: Conditions,
        place: tuple[int, int, int],
        leading: FloatArray,
    ) -> Case:
        """`place` is the length, the state and the symbol. `leading` gives the first axes, and any are sound."""
        length, state, symbol = place
        reads = Reads.of(entries, conditions.moves, length, state, symbol)
        own = entries.stream[entries.prompt + length - 1, symbol]
        inequalities = conditions.inequalities(conditions.moves.delta[state, symbol])
        return Case(network, reads, own, inequalities, completed_axes(leading))

    @cached_property
    def joint_axes(self) -> FloatArray:
        """[head * axis, head * d_value] each head's axes, in the place of its own values."""
        heads, size, _ = self.axes.shape
        return np.einsum("hg,had->hagd", np.eye(heads), self.axes).reshape(heads * size, heads * size)

    def whole(self) -> Region | None:
        """None, here and below, stands for a region without words."""
        size = self.axes.shape[0] * self.axes.shape[1]
        everything = np.ones(self.reads.weights.shape[1:], bool)
        return self._shrunk(Region(everything, np.full(size, -np.inf), np.full(size, np.inf), np.zeros(size, bool)))

    def parts(self, region: Region, split: FirstSplit) -> list[Region | None]:
        if split.kind == "axis":
            chosen = np.arange(len(region.low)) == split.place
            middle = (region.low + region.high) / 2
            lower = replace(region, high=np.where(chosen, middle, region.high), cut=region.cut | chosen)
            upper = replace(region, low=np.where(chosen, middle, region.low), cut=region.cut | chosen)
            return [lower, upper]
        found = []
        for symbol in range(region.allowed.shape[1]):
            allowed = region.allowed.copy()
            allowed[split.place] &= np.arange(allowed.shape[1]) == symbol
            found.append(self._shrunk(replace(region, allowed=allowed)))
        return found

    def _highest(self, directions: FloatArray, allowed: BoolArray) -> FloatArray | None:
        """For directions [head, direction, axis]."""
        return self.reads.highest(directions @ self.axes, allowed)

    def _shrunk(self, region: Region) -> Region | None:
        """With its box no larger than the reads of its words."""
        heads, size, _ = self.axes.shape
        both_ways = np.broadcast_to(np.vstack([np.eye(size), -np.eye(size)]), (heads, 2 * size, size))
        if (ends := self._highest(both_ways, region.allowed)) is None:
            return None
        low = np.maximum(region.low, -ends[:, size:].ravel())
        high = np.minimum(region.high, ends[:, :size].ravel())
        return None if (low > high).any() else replace(region, low=low, high=high)

    def lowest(self, region: Region, slopes: FloatArray) -> FloatArray:
        """[inequality] a lower bound on noise @ slopes [head * axis, inequality], from the words and not the box.

        No word sits at a corner of the box, so this is often far better. Along an axis that was cut, the words
        reach outside the region, and the box is kept.
        """
        heads, size, _ = self.axes.shape
        middle, half = (region.low + region.high) / 2, (region.high - region.low) / 2
        by_words = ~region.cut & (half > 0)
        pull = np.divide(slopes.T, half, out=np.zeros(slopes.T.shape), where=by_words)  # noise = (read - middle) / half
        highest = self._highest(-pull.reshape(-1, heads, size).swapaxes(0, 1), region.allowed)
        assert highest is not None
        return -highest.sum(0) - pull @ middle - np.abs(slopes[~by_words]).sum(0)


def least_margins(pieces: Sequence[tuple[Case, Region]], goal: float) -> FloatArray:
    """[piece] where positive, no word in the region has a smaller margin. A bound below `goal` gets more work."""
    cases, regions = zip(*pieces)
    network = cases[0].network

    def stacked(arrays: Iterable[FloatArray]) -> Tensor:
        return torch.from_numpy(np.array(list(arrays)))

    low, high = stacked(region.low for region in regions), stacked(region.high for region in regions)
    axes = stacked(case.joint_axes for case in cases)  # [piece, head * axis, head * d_value]
    reads = FirstZonotope.of((((low + high) / 2)[:, None] @ axes)[:, 0], ((high - low) / 2)[..., None] * axes)
    own = stacked(case.own for case in cases)
    x = block_output(network.blocks[0], FirstZonotope.point(own), reads.mapped(network.blocks[0].out))
    logits, length = logits_times_length(network, x)
    inequalities = stacked(case.inequalities.T for case in cases)  # [piece, output, inequality]
    forms = logits.mapped(Affine(inequalities, inequalities.new_zeros(1)))

    # Each form is at least floor + noise @ slopes, where the noise is the place of the read in its box.
    least = forms.bounds()[0].numpy()  # [piece, inequality]
    slopes = forms.generators[:, : axes.shape[1]].numpy()  # [piece, head * axis, inequality]
    floor = least + np.abs(slopes).sum(1)
    divisor = length.bounds()[1].numpy()  # [piece, 1]
    weak = (least <= goal * divisor) & (floor > goal * divisor)
    for piece in np.flatnonzero(weak.any(1)):
        which = weak[piece]
        by_words = floor[piece, which] + cases[piece].lowest(regions[piece], slopes[piece][:, which])
        least[piece, which] = np.maximum(least[piece, which], by_words)
    margins = (least / divisor).min(1, initial=np.inf)
    return np.where(np.isnan(margins), -np.inf, margins)
