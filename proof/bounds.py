"""What the model can compute on regions. The prover and the checker both stand on this.

A region's last token goes through the blocks as a zonotope. At each block, the heads may meet any entry of that
block's table on any of the region's paths, and what they write is put in a box.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.base.arrays import BoolArray, FloatArray
from cachestate.base.budget import Budget
from cachestate.base.crew import Alone, Threads
from cachestate.base.pools import evaluating
from cachestate.proof.domains.attention import Attention, Table
from cachestate.proof.domains.layers import Heads, block_output
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.regions import Regions
from cachestate.question.runner import Reference
from cachestate.transformer.network import Network

KEPT_AXES = 6  # of a block's box keep their own noise past that block; the others are boxed with its errors

BATCH_FLOATS = 40_000_000  # that the regions of a batch hold at once...
BATCH_WORK, MAX_BATCH = 2e10, 512  # ...which take about a second at most; with so many, torch's calls no longer show
LEAST_PART = 24  # regions for a thread, or the two would mostly wait for each other's Python
GPU_BATCH = 4  # times as many regions, in about the same time

# Measured, in the unit of `base/budget.py`. Small models spend most of their time in calls and in memory.
WORK_PER_BLOCK, WORK_PER_REGION = 1e8, 1.5e6  # for a batch, and for a region in a block
WORK_PER_WEIGHT = 3  # for each axis of a box
WORK_PER_EDGE, WORK_PER_ENTRY = 120, 60  # for each head, and each axis

Answer = TypeVar("Answer")


def region_work(network: Network) -> float:
    """Of one region through all blocks, apart from attention."""
    weights = sum(affine.weight.numel() for affine in network.maps)
    return WORK_PER_REGION * len(network.blocks) + WORK_PER_WEIGHT * network.tokens.shape[1] * weights


@dataclass
class Passage:
    """A batch of regions on its way through the blocks."""

    regions: Regions
    x: Zonotope  # the residual stream that enters the latest block
    words: FloatArray  # [region] how many rows it has, boxes aside
    is_empty: BoolArray
    outputs: list[Zonotope] = field(default_factory=list)  # [block but the last]
    attention: list[Attention] = field(default_factory=list)  # [block]
    streams: list[Zonotope] = field(default_factory=list)  # [block] that enter it
    fitted: list[int] = field(default_factory=list)  # [block] the edges that paths were taken over, in all regions

    def __getitem__(self, rows: np.ndarray) -> Passage:
        """`rows` rise."""
        if len(rows) == len(self.regions):
            return self
        outputs, attention, streams = (
            [one[rows] for one in own] for own in (self.outputs, self.attention, self.streams)
        )
        return Passage(
            self.regions[rows], streams[-1], self.words[rows], self.is_empty[rows], outputs, attention, streams
        )


@dataclass(frozen=True)
class Bounds:
    runner: Reference
    heads: Sequence[Heads]  # [block]
    tables: Sequence[Table]  # [block], as far as they are made

    @property
    def kept_axes(self) -> int:
        return min(KEPT_AXES, self.runner.network.tokens.shape[1])

    def batch_size(self, blocks: int) -> int:
        """How many regions to bound at once, through so many blocks."""
        network, floats = self.runner.network, len(self.runner.question.outputs) ** 2
        for heads, table in zip(self.heads[:blocks], self.tables):
            width, neurons, trellis = len(heads.block.out.bias), len(heads.block.up.bias), table.trellis
            floats += (5 * width + neurons) * (4 * width + neurons) + len(trellis.edges) // 8
            floats += (len(table.position) + trellis.positions * trellis.letters) * (2 * width + 12 * len(heads.out))
        most = min(self.runner.memory / 64 / floats, BATCH_FLOATS / floats, BATCH_WORK / region_work(network))
        return int(np.clip(most * (1 if self.runner.device.type == "cpu" else GPU_BATCH), 1, MAX_BATCH))

    def answers(self, job: Callable[[Regions], Answer], regions: Regions, budget: Budget) -> list[Answer]:
        """For the parts of a batch, in order. The parts do not depend on the number of cores, and so nothing does."""
        if len(regions) < 2 * LEAST_PART or self.runner.device.type != "cpu":
            return list(Alone().answers(job, [regions] if len(regions) else [], budget))
        parts = [regions[: len(regions) // 2], regions[len(regions) // 2 :]]
        return list(Threads().answers(evaluating()(job), parts, budget))

    def work(self, passage: Passage) -> float:
        """Of a passage, and of what is usually done with it."""
        blocks, width = passage.regions.low.shape[1:]
        work = len(passage.regions) * region_work(self.runner.network) * blocks / len(self.heads)
        for attention, edges in zip(passage.attention, passage.fitted):
            work += len(attention.out) * (
                WORK_PER_EDGE * (width + 4) * edges + WORK_PER_ENTRY * width * attention.odds.numel()
            )
        return WORK_PER_BLOCK * blocks + work / (1 if self.runner.device.type == "cpu" else GPU_BATCH)

    def embedded(self, token: np.ndarray, position: np.ndarray) -> Zonotope:
        return Zonotope.point(self.runner.network.embed(self.there(token), self.there(position)))

    def there(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.runner.device)

    def passage(self, regions: Regions) -> Passage:
        """Fits the boxes of the regions, in place. The last block's is not yet added."""
        blocks = regions.low.shape[1]
        passage = Passage(
            regions, self.embedded(regions.token, regions.position), np.zeros(0), np.zeros(len(regions), bool)
        )
        for block in range(blocks):
            if block:
                passage.outputs.append(self.output(block - 1, regions, passage.x))
                passage.x = self.reduced(passage.outputs[-1], block)
            attention = self.attention(block, passage)
            passage.attention.append(attention)
            passage.streams.append(passage.x)
            passage.fitted.append(int(attention.usable[regions.settled <= block].sum()))
            self.fit_boxes(block, attention, regions)
            passage.is_empty |= (regions.low[:, block] > regions.high[:, block]).any(1).cpu().numpy()
        regions.settled[:] = blocks
        return passage

    def attention(self, block: int, passage: Passage) -> Attention:
        regions, heads, table, question = passage.regions, self.heads[block], self.tables[block], self.runner.question
        usable, words = table.trellis.usable(regions.position, regions.stages, regions.allowed)
        if not block:
            passage.words, passage.is_empty = words, words == 0
        asking = regions.position
        query, key, value = heads.project(passage.x, self.there(asking))
        if question.read_at == "first":  # one block that looks both ways, and answers at the prompt's first token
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
        return x.reduced(blocks * self.kept_axes)
