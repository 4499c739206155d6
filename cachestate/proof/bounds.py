"""What the model can compute on regions. The prover and the checker both stand on this.

A region's last token goes through the blocks as a zonotope. At each block, the heads may meet any entry of that
block's table on any of the region's paths, and what they write is put in a box.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.domains.attention import Attention, Table
from cachestate.proof.domains.layers import Heads, block_output
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import Computed, Passage
from cachestate.proof.regions import Regions
from cachestate.util.arrays import BoolArray

KEPT_AXES = 6  # of a block's box keep their own noise past that block; the others join its errors
NEW_AXES_EVERY = 4  # splits, in a later block, where they cost much and change little


@dataclass(frozen=True)
class Bounds:
    backend: ReferenceBackend
    heads: Sequence[Heads]  # [block]
    tables: Sequence[Table]  # [block], as far as they are made

    @property
    def kept_axes(self) -> int:
        return min(KEPT_AXES, self.backend.network.tokens.shape[1])

    def there(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.backend.device)

    def embedded(self, token: np.ndarray, position: np.ndarray) -> Zonotope:
        return Zonotope.point(self.backend.network.embed(self.there(token), self.there(position)))

    def passage(self, regions: Regions) -> Passage:
        """Fits the boxes of the regions, in place."""
        streams, outputs, attention = [], [], []
        x = self.embedded(regions.token, regions.position)
        for block, table in enumerate(self.tables[: regions.low.shape[1]]):
            if block:
                outputs.append(self.output(block - 1, regions, x))
                x = outputs[-1].reduced(block * self.kept_axes)
            usable, paths = table.trellis.usable(regions.position, regions.stages, regions.allowed)
            if not block:
                words = paths
            x, own = self.attention(block, regions, usable, x)
            self.fit_boxes(block, own, regions)
            streams.append(x)
            attention.append(own)
        regions.settled[:] = len(streams)
        is_empty = (words == 0) | (regions.low > regions.high).flatten(1).any(1).cpu().numpy()
        return Passage(regions, Computed(words, is_empty, streams, outputs, attention), np.arange(len(regions)))

    def attention(self, block: int, regions: Regions, usable: BoolArray, x: Zonotope) -> tuple[Zonotope, Attention]:
        """Also gives the stream that asks: `x`, unless one block looks both ways from the prompt's first token."""
        heads, task, asking = self.heads[block], self.backend.task, regions.position
        query, key, value = heads.project(x, self.there(asking))
        if task.tokens.read_at == "first":
            asking = np.zeros_like(asking)
            x = self.embedded(asking + task.tokens.prompt[0], asking)
            query = heads.project(x, self.there(asking))[0]
        own, bias = heads.boxes(key, value), heads.bias(self.there(asking), regions.position.max() + 1)
        return x, Attention.of(self.tables[block], heads.out, regions.position, usable, query, own, bias)

    def fit_boxes(self, block: int, attention: Attention, regions: Regions) -> None:
        """A box that keeps its axes can only shrink. One that was cut must keep them."""
        is_stale = regions.settled <= block
        is_unbounded = regions.low[:, block, 0].isnan().cpu().numpy()
        is_due = is_unbounded | (regions.depth % NEW_AXES_EVERY == 0) | (block == 0)
        if len(free := np.flatnonzero(is_stale & is_due & ~regions.is_cut[:, block].any(1))):
            regions.axes[free, block] = attention[free].axes(self.heads[block].groups)
            regions.low[free, block] = regions.high[free, block] = torch.nan
        if len(stale := np.flatnonzero(is_stale)):
            axes = regions.axes[stale, block]
            upper, lower = attention[stale].highest(torch.cat([axes, -axes], 1)).chunk(2, 1)
            regions.low[stale, block] = regions.low[stale, block].fmax(-lower)
            regions.high[stale, block] = regions.high[stale, block].fmin(upper)
            regions.span[stale, block] = torch.stack([-lower, upper], 2)

    def written(self, block: int, regions: Regions, x: Zonotope) -> Zonotope:
        """By the heads. The noise of the box comes after that of `x`."""
        box = Zonotope.box(regions.low[:, block], regions.high[:, block], regions.axes[:, block])
        box = replace(box, generators=F.pad(box.generators, (0, 0, x.generators.shape[1], 0)))
        return self.heads[block].placed(box, self.tables[block].boxes)

    def output(self, block: int, regions: Regions, x: Zonotope) -> Zonotope:
        """Its noise is that of `x`, then that of the box, then the block's errors."""
        return block_output(self.heads[block].block, x, self.written(block, regions, x))

    def last_output(self, passage: Passage) -> Zonotope:
        return self.output(len(passage.computed.streams) - 1, passage.regions, passage.stream(-1))
