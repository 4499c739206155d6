"""Regions with what the blocks compute on them, and the ones that wait their turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cachestate.base.arrays import BoolArray, FloatArray
from cachestate.proof.domains.attention import Attention
from cachestate.proof.domains.levels import highest_together
from cachestate.proof.domains.zonotope import ROUNDING, Zonotope
from cachestate.proof.regions import Forest, Regions

LANES = 16  # directions of one row that are asked together
LEAST_AWAY = 0.6  # of the span, from its middle: a box that is nearer is hardly ever out of reach
LEAST_SHARING = 32  # regions. Fewer are better put in a new batch with others than bounded alone.


@dataclass(frozen=True)
class Computed:
    """For each row of a batch, as far as the heads of its last block."""

    words: FloatArray  # [row] how many paths it has, boxes aside
    is_empty: BoolArray  # [row]
    streams: Sequence[Zonotope]  # [block] that enter it
    outputs: Sequence[Zonotope]  # [block but the last], before they are reduced to streams
    attention: Sequence[Attention]  # [block]


@dataclass(frozen=True)
class Passage:
    """Regions whose boxes are fitted. Those that differ only in their last box share a row of what was computed."""

    regions: Regions
    computed: Computed
    row: np.ndarray  # [region]

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, chosen: np.ndarray | slice) -> Passage:
        return Passage(self.regions[chosen], self.computed, self.row[chosen])

    @property
    def words(self) -> FloatArray:
        return self.computed.words[self.row]

    @property
    def is_empty(self) -> BoolArray:
        return self.computed.is_empty[self.row]

    def stream(self, block: int) -> Zonotope:
        return self.computed.streams[block][self.row]

    def attention(self, block: int) -> Attention:
        return self.computed.attention[block][self.row]

    def shortfalls(self, blocks: Sequence[int], regions: np.ndarray, directions: Tensor) -> Tensor:
        """[ask, block] by how much, at least, the paths stay below the highest corner of each of those boxes.

        The regions [ask] have directions [ask, block, axis]. For several blocks, one more column is for all together.
        It is NaN where nothing is known.
        """
        order = np.argsort(row := self.row[regions], kind="stable")
        rank = np.empty_like(order)
        rank[order] = np.arange(len(row)) - np.searchsorted(row[order], row[order])  # among the asks of its row
        groups, group = np.unique(np.stack([row, rank // LANES]), axis=1, return_inverse=True)
        place, lanes = (group.ravel(), rank % LANES), min(rank.max() + 1, LANES)
        low, high, axes = (
            part[regions][:, list(blocks)] for part in (self.regions.low, self.regions.high, self.regions.axes)
        )
        table = directions.new_zeros(groups.shape[1], lanes, *directions.shape[1:])
        table[place] = (directions[:, :, None] @ axes)[:, :, 0]

        attention, found = [self.computed.attention[block][groups[0]] for block in blocks], []
        for rows in attention[-1].in_parts(lanes):
            levels = [own[rows].along(part) for own, part in zip(attention, table[rows].unbind(2))]
            together = [highest_together(levels)] if len(blocks) > 1 else []
            found.append(torch.stack([own.highest() for own in levels] + together, 2))
        corner = directions * high.where(directions > 0, low)
        corner = corner.sum(2) - ROUNDING * corner.abs().sum(2)
        if len(blocks) > 1:
            corner = torch.cat([corner, corner.sum(1, keepdim=True)], 1)
        return corner - torch.cat(found)[place]

    def gain(self, regions: np.ndarray, slopes: Tensor) -> Tensor:
        """[ask] by how much, at least, the sum of noise * slopes [ask, block, axis] passes its least, on every path.

        The paths go on past a face that was cut. So they are asked both with and without the slopes that lead to one.
        """
        half, blocks = (self.regions.high[regions] - self.regions.low[regions]) / 2, slopes.shape[1]
        cuts = torch.from_numpy(self.regions.cuts[regions]).to(half.device)
        down = (-slopes / half).where(half > 0, 0)  # noise = (written - middle) / half
        to_cut = torch.where(down > 0, cuts[..., 1], cuts[..., 0])
        twice = np.flatnonzero(to_cut.flatten(1).any(1).cpu().numpy())
        asks = np.append(regions, regions[twice]), torch.cat([down.where(~to_cut, 0), down[twice]])
        found = self.shortfalls(range(blocks), *asks).nan_to_num(0, 0, 0).clamp(min=0)
        found[twice] = found[twice].maximum(found[len(regions) :])
        return found[: len(regions), :blocks].sum(1).maximum(found[: len(regions), -1])

    def is_out_of_reach(self) -> BoolArray:
        """[region] whether no path writes into one of its boxes. What paths write is round, and misses the corners.

        The direction that is tried leaves the span's inner ellipsoid towards the nearest point of the box.
        """
        low, high, span = self.regions.low, self.regions.high, self.regions.span
        middle, half = span.mean(3), (span[..., 1] - span[..., 0]) / 2
        away = ((middle.clamp(low, high) - middle) / half).nan_to_num(0, 0, 0)
        is_out, is_far = np.zeros(len(self), bool), (away.norm(dim=2) > LEAST_AWAY).cpu().numpy()
        for block in range(low.shape[1]):
            if len(rows := np.flatnonzero(is_far[:, block] & ~is_out)):
                direction = (away / half)[rows, block].nan_to_num(0, 0, 0)
                width = (direction.abs() * (high - low)[rows, block]).sum(1)
                is_out[rows] = (
                    (self.shortfalls([block], rows, direction[:, None])[:, 0] > (1 + ROUNDING) * width).cpu().numpy()
                )
        return is_out


Batch = Regions | Passage


@dataclass
class Frontier:
    """The last in are the first out, so few wait at once. Passages come first, since they hold much memory."""

    regions: list[Regions] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.regions)) + sum(map(len, self.passages))

    def push(self, batch: Batch) -> None:
        if isinstance(batch, Passage) and len(batch) >= LEAST_SHARING:
            self.passages.append(batch)
        elif len(batch):
            self.regions.append(batch.regions if isinstance(batch, Passage) else batch)

    def push_parts(self, passage: Passage, forest: Forest) -> None:
        """Of those of its regions that the forest splits."""
        split = passage[np.flatnonzero(forest.is_split(passage.regions.node) & ~passage.is_empty)]
        parts = Passage(split.regions.parts(forest), split.computed, split.row.repeat(2))
        is_fitted = parts.regions.settled == len(passage.computed.streams)
        self.push(parts.regions[np.flatnonzero(~is_fitted)])
        self.push(parts[np.flatnonzero(is_fitted)])

    def pop(self, count: int, is_wanted: BoolArray | None = None) -> Batch | None:
        """Up to `count` regions, of the roots that are wanted [root]."""
        taken: list[Regions] = []
        while self and (room := count - sum(map(len, taken))):
            batch: Batch = self.passages.pop() if self.passages else self.regions.pop()
            root = batch.regions.root if isinstance(batch, Passage) else batch.root
            wanted = np.arange(len(root)) if is_wanted is None else np.flatnonzero(is_wanted[root])
            if isinstance(batch, Passage) and len(wanted):
                self.push(batch[wanted[room:]])
                return batch[wanted[:room]]
            if isinstance(batch, Regions) and len(wanted):
                self.push(batch[wanted[room:]])
                taken.append(batch[wanted[:room]])
        return Regions.joined(taken) if taken else None
