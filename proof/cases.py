"""The margin of a one-block model, bounded over a set of words. The prover and the checker both stand on this.

A *case* is a length and a last move, and the cases together hold every live word. A *region* is a part of a case: the
words that keep to certain symbols, and whose reads lie in a box. However a region is split, its parts cover it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np
import torch

from cachestate.base.arrays import BoolArray, FloatArray, IntArray
from cachestate.proof.domains import Domain
from cachestate.proof.domains.reads import Entries, Reads, Unbounded
from cachestate.proof.domains.zonotope import Zonotope, scale_and_shift
from cachestate.question.conditions import Conditions, has_conditions
from cachestate.question.readout import Signed
from cachestate.question.runner import Reference
from cachestate.transformer.block import Affine, Block
from cachestate.transformer.network import Network

Sets = TypeVar("Sets", bound=Domain)

BATCH_FLOATS = 2_000_000  # in the generators of the regions that are bounded together...
BATCH_REGIONS = 32  # ...which are at most this many; by then torch's cost for each call no longer shows


@dataclass(frozen=True)
class Split:
    """By the symbol at a free position, into a part for each symbol; or along an axis of the box, into halves."""

    kind: Literal["position", "axis"]
    place: int


@dataclass(frozen=True)
class Region:
    allowed: BoolArray  # [free position, symbol]
    low: FloatArray  # [head * axis] the box, along the case's axes
    high: FloatArray  # [head * axis]
    cut: BoolArray  # [head * axis] where the box was halved, and so is narrower than the words' own reads


def has_cases(runner: Reference) -> bool:
    """Whether the model and the question are of the kind that this file bounds."""
    question, blocks = runner.question, runner.network.blocks
    linear = has_conditions(question) and isinstance(question.readout, Signed) and question.readout.is_linear
    one_block = len(blocks) == 1 and blocks[0].heads > 0
    return linear and one_block and runner.has_cache and not question.suffix and runner.device.type == "cpu"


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
    met: Callable[[IntArray], object]  # is shown the extreme words [word, free position] that come up

    @staticmethod
    def of(
        network: Network,
        entries: Entries,
        conditions: Conditions,
        place: tuple[int, int, int],
        leading: Callable[[Reads], FloatArray],
        met: Callable[[IntArray], object] = lambda words: None,
    ) -> Case:
        """`place` is the length, the state and the symbol. `leading` chooses the first axes, and any are sound."""
        length, state, symbol = place
        reads = Reads.of(entries, conditions.moves, length, state, symbol)
        own = entries.stream[entries.prompt + length - 1, symbol]
        inequalities = conditions.inequalities(conditions.moves.delta[state, symbol])
        return Case(network, reads, own, inequalities, completed_axes(leading(reads)), met)

    @property
    def batch(self) -> int:
        """How many regions to bound at once."""
        block = self.network.blocks[0]
        noise = 2 * len(block.out.weight) + len(block.up.bias)
        floats = noise * (len(self.own) + len(self.inequalities)) + len(block.up.bias) * len(block.out.weight)
        return int(np.clip(BATCH_FLOATS // max(floats, 1), 1, BATCH_REGIONS))

    def whole(self) -> Region | None:
        """None, here and below, stands for a region without words."""
        size = self.axes.shape[0] * self.axes.shape[1]
        everything = np.ones(self.reads.weights.shape[1:], bool)
        return self._shrunk(Region(everything, np.full(size, -np.inf), np.full(size, np.inf), np.zeros(size, bool)))

    def parts(self, region: Region, split: Split) -> list[Region | None]:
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

    def margins(self, regions: Sequence[Region], goal: float) -> FloatArray:
        """[region] where positive, no word in the region has a smaller margin. A bound below `goal` gets more work."""
        low, high = (np.array(ends) for ends in zip(*((region.low, region.high) for region in regions)))
        middle, half = (low + high) / 2, (high - low) / 2  # [region, head * axis]
        axes = torch.block_diag(*torch.from_numpy(self.axes))  # [head * axis, head * d_value]
        reads = Zonotope.of(torch.from_numpy(middle) @ axes, torch.from_numpy(half)[..., None] * axes)
        own = Zonotope.of(
            torch.from_numpy(self.own).expand(len(regions), -1), axes.new_zeros(len(regions), 0, len(self.own))
        )
        forms, length = self._inequalities_times_length(block_output(self.network.blocks[0], own, reads))

        # Each form is at least floor + noise @ slopes, where the noise is the place of the read in its box.
        least = forms.bounds()[0].numpy()  # [region, inequality]
        slopes = forms.generators[:, : len(axes)].numpy()  # [region, head * axis, inequality]
        floor = least + np.abs(slopes).sum(1)
        divisor = length.bounds()[1].numpy()  # [region, 1]
        weak = (least <= goal * divisor) & (floor > goal * divisor)
        for row in weak.any(1).nonzero()[0]:
            by_words = self._lowest(regions[row], slopes[row][:, weak[row]])
            least[row, weak[row]] = np.maximum(least[row, weak[row]], floor[row, weak[row]] + by_words)
        return np.nan_to_num((least / divisor).min(1, initial=np.inf), nan=-np.inf, posinf=np.inf, neginf=-np.inf)

    def true_margins(self, words: IntArray) -> FloatArray:
        """[word] for words [word, free position]."""
        reads = torch.from_numpy(self.reads.on(words)).flatten(1)
        x = self.network.blocks[0].finish(torch.from_numpy(self.own), reads).expand(len(words), -1)
        return (self.network.unembed(x).numpy() @ self.inequalities.T).min(1, initial=np.inf)

    def _highest(self, directions: FloatArray, allowed: BoolArray) -> FloatArray | None:
        """For directions [head, direction, axis]."""
        found = self.reads.highest(directions @ self.axes, allowed)
        if found is not None:
            self.met(found[1])
        return found and found[0]

    def _shrunk(self, region: Region) -> Region | None:
        """With its box no larger than the reads of its words."""
        heads, size, _ = self.axes.shape
        both_ways = np.broadcast_to(np.vstack([np.eye(size), -np.eye(size)]), (heads, 2 * size, size))
        if (ends := self._highest(both_ways, region.allowed)) is None:
            return None
        low = np.maximum(region.low, -ends[:, size:].ravel())
        high = np.minimum(region.high, ends[:, :size].ravel())
        return None if (low > high).any() else replace(region, low=low, high=high)

    def _lowest(self, region: Region, slopes: FloatArray) -> FloatArray:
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

    def _inequalities_times_length(self, x: Zonotope) -> tuple[Zonotope, Zonotope]:
        """[set, inequality], and the length [set, 1] that the last norm divides by.

        An inequality is (x / n * scale + shift) @ W + b. Times n it keeps its sign, and is linear in x and n.
        """
        norm, output = self.network.norm, self.network.output
        rows = torch.from_numpy(self.inequalities).T  # [output, inequality]
        if norm.kind is None:
            one = Zonotope.of(x.centre.new_ones(len(x.centre), 1), x.centre.new_zeros(len(x.centre), 0, 1))
            return x.mapped(output).mapped(Affine(rows, rows.new_zeros(rows.shape[1]))), one
        x, length = x.fraction(norm)
        scale, shift = scale_and_shift(norm, x.centre)
        nothing = torch.zeros_like(output.bias)
        logits = x.mapped(Affine(scale[:, None] * output.weight, nothing)) + length.mapped(
            Affine(output(shift)[None], nothing)
        )
        return logits.mapped(Affine(rows, rows.new_zeros(rows.shape[1]))), length


def block_output(block: Block, x: Sets, reads: Sets) -> Sets:
    """`Block.finish` for sets."""
    middle = x + reads.mapped(block.out)
    # A parallel MLP reads x alone, but its own noise must come after that of the reads.
    inner = (x + reads.mapped(_zero(block.out)) if block.config.parallel_attn_mlp else middle).normalised(block.norm2)
    hidden = inner.mapped(block.gate or block.up).activated(block.config.act_fn)
    if block.gate is not None:
        hidden = hidden * inner.mapped(block.up)
    return middle + hidden.mapped(block.down)


def _zero(affine: Affine) -> Affine:
    return Affine(torch.zeros_like(affine.weight), torch.zeros_like(affine.bias))
