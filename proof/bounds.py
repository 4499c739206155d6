"""What the model can compute on regions. The prover and the checker both stand on this.

A region's last token goes through the blocks as a zonotope. At each block, the heads may meet any entry of that
block's table on any of the region's paths, and what they write is put in a box.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.base.arrays import BoolArray, FloatArray
from cachestate.proof.domains.attention import Attention, Table
from cachestate.proof.domains.layers import Heads, block_output
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.regions import Regions
from cachestate.question.runner import Reference

KEPT_AXES = 6  # of a block's box keep their own noise past that block; the others are boxed with its errors


@dataclass
class Passage:
    """A batch of regions on its way through the blocks."""

    regions: Regions
    x: Zonotope  # the residual stream, before the next block or before the last box
    words: FloatArray  # [region] how many rows it has, boxes aside
    is_empty: BoolArray
    outputs: list[Zonotope] = field(default_factory=list)
    attention: list[Attention] = field(default_factory=list)
    streams: list[Zonotope] = field(default_factory=list)


@dataclass(frozen=True)
class Bounds:
    runner: Reference
    heads: Sequence[Heads]  # [block]
    tables: Sequence[Table]  # [block], as far as they are made

    def embedded(self, token: np.ndarray, position: np.ndarray) -> Zonotope:
        return Zonotope.point(self.runner.network.embed(self.there(token), self.there(position)))

    def there(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.runner.device)

    def passage(self, regions: Regions) -> Passage:
        """Fits the boxes of the regions, in place. The last block's is not yet added."""
        blocks = regions.low.shape[1]
        passage = Passage(regions, self.embedded(regions.token, regions.position), np.zeros(0), np.zeros(len(regions), bool))
        for block in range(blocks):
            if block:
                passage.outputs.append(self.output(block - 1, regions, passage.x))
                passage.x = self.reduced(passage.outputs[-1], block)
            attention = self.attention(block, passage)
            passage.attention.append(attention)
            passage.streams.append(passage.x)
            self.fit_boxes(block, attention, regions)
            passage.is_empty |= (regions.low[:, block] > regions.high[:, block]).any(1).cpu().numpy()
        regions.settled[:] = blocks
        return passage

    def attention(self, block: int, passage: Passage) -> Attention:
        regions, heads, table, question = passage.regions, self.heads[block], self.tables[block], self.runner.question
        usable, words = table.trellis.usable(regions.position, regions.stage, regions.allowed)
        if not block:
            passage.words, passage.is_empty = words, words == 0
        asking = regions.position
        query, key, value = heads.project(passage.x, self.there(asking))
        if not question.reads_last:  # one block that looks both ways, and answers at the prompt's first token
            asking = np.zeros_like(asking)
            passage.x = self.embedded(asking + question.prompt[0], asking)
            query = heads.project(passage.x, self.there(asking))[0]
        bias = heads.bias(self.there(asking), regions.position.max() + 1)
        return Attention.of(table, heads.out, regions.position, usable, query, heads.boxes(key, value), bias)

    def fit_boxes(self, block: int, attention: Attention, regions: Regions) -> None:
        """A box that was cut keeps its axes, and can only shrink."""
        is_stale = regions.settled <= block
        if len(free := np.flatnonzero(is_stale & ~regions.is_cut[:, block].any(1))):
            regions.axes[free, block] = attention[free].axes()
            regions.low[free, block] = regions.high[free, block] = torch.nan
        if len(stale := np.flatnonzero(is_stale)):
            axes = regions.axes[stale, block]
            upper, lower = attention[stale].highest(torch.cat([axes, -axes], 1)).chunk(2, 1)
            regions.low[stale, block] = regions.low[stale, block].fmax(-lower)
            regions.high[stale, block] = regions.high[stale, block].fmin(upper)

    def output(self, block: int, regions: Regions, x: Zonotope) -> Zonotope:
        """Its noise is that of `x`, then that of the box, then the block's errors."""
        own, axes = self.heads[block].block, regions.axes[:, block]
        low, high = regions.low[:, block], regions.high[:, block]
        box = Zonotope.box(low, high, axes)
        written = replace(box, generators=F.pad(box.generators, (0, 0, x.generators.shape[1], 0)))
        return block_output(own, x, written + Zonotope.point(own.out.bias.expand_as(low)))

    def reduced(self, x: Zonotope, blocks: int) -> Zonotope:
        """After so many blocks. Its noise is that of the kept axes of their boxes."""
        return x.reduced(blocks * min(KEPT_AXES, x.centre.shape[1]))
