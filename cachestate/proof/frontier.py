"""Regions with what the blocks compute on them, and the ones that wait their turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cachestate.proof.domains.attention import Attention
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.regions import Forest, Regions
from cachestate.util.arrays import BoolArray, FloatArray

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
