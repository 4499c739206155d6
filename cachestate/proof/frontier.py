"""The frontier of branch and bound: the stack of regions (sets of words) that are still to be bounded.

A region is a set of paths through the *trellis*, the layered DAG of all words, whose edges have *letters* (symbol
indices, or a mark for a fixed token before or after the word). For each transformer block a region also has a box, in
which the attention output at the last token must lie. *Propagating* a region computes its abstract activations (sets
that enclose those of all its words), and *fits* each box: shrinks it around the outputs that can occur.

`Regions` is a batch of regions. Each is a `node` of a binary tree of splits, below an unsplit `root`. A child that
differs from its parent only in the last block's box reuses the parent's activations.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cachestate.proof.domains.attention import Attention
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.regions import Forest, Regions
from cachestate.util.arrays import BoolArray, FloatArray

MIN_SHARED_BATCH = 32  # regions; fewer are cheaper to propagate again in a larger batch than to bound on their own


@dataclass(frozen=True)
class Activations:
    """The abstract activations of a batch, up to the attention of its last block. A row is one propagated region."""

    words: FloatArray  # [row] the number of paths through the trellis, ignoring the boxes
    present: BoolArray  # [row, position, letter] whether one of those paths has that letter there
    is_empty: BoolArray  # [row] whether it is known to contain no word
    streams: Sequence[Zonotope]  # [block] the residual stream that enters it
    outputs: Sequence[Zonotope]  # [block except the last] its output, before the zonotope's generators are reduced
    attention: Sequence[Attention]  # [block] the bounds on its attention


@dataclass(frozen=True)
class PropagatedBatch:
    """Regions with fitted boxes, and their activations. Regions that differ only in their last box share a row."""

    regions: Regions
    activations: Activations
    row: np.ndarray  # [region] its row of `activations`

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, chosen: np.ndarray | slice) -> PropagatedBatch:
        return PropagatedBatch(self.regions[chosen], self.activations, self.row[chosen])

    @property
    def words(self) -> FloatArray:
        """The number [region] of paths in each region, ignoring its boxes."""
        return self.activations.words[self.row]

    @property
    def is_empty(self) -> BoolArray:
        """Whether each region is known to contain no word."""
        return self.activations.is_empty[self.row]

    def stream(self, block: int) -> Zonotope:
        """Return the residual stream that enters a block, with one zonotope for each region."""
        return self.activations.streams[block][self.row]

    def attention(self, block: int) -> Attention:
        """Return a block's attention bounds, with one row for each region."""
        return self.activations.attention[block][self.row]


Batch = Regions | PropagatedBatch


@dataclass
class Frontier:
    """A stack of batches. The search is depth first, so few regions wait at once.

    Propagated batches hold much memory, so they are popped before the batches in `regions`, which have no activations.
    """

    regions: list[Regions] = field(default_factory=list)
    propagated: list[PropagatedBatch] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.regions)) + sum(map(len, self.propagated))

    def push(self, batch: Batch) -> None:
        """Add a batch. A small propagated batch loses its activations, so that it can be merged with others."""
        if isinstance(batch, PropagatedBatch) and len(batch) >= MIN_SHARED_BATCH:
            self.propagated.append(batch)
        elif len(batch):
            self.regions.append(batch.regions if isinstance(batch, PropagatedBatch) else batch)

    def push_children(self, batch: PropagatedBatch, forest: Forest) -> None:
        """Add the two children of each non-empty region that has a split in `forest`, which holds the trees."""
        split = batch[np.flatnonzero(forest.is_split(batch.regions.node) & ~batch.is_empty)]
        children = PropagatedBatch(split.regions.children(forest), split.activations, split.row.repeat(2))
        # `fitted_blocks` counts the leading blocks whose boxes need no new fitting after the split. A child can keep
        # its parent's activations only if that is all of them.
        is_fitted = children.regions.fitted_blocks == len(batch.activations.streams)
        self.push(children.regions[np.flatnonzero(~is_fitted)])
        self.push(children[np.flatnonzero(is_fitted)])

    def pop(self, count: int, is_wanted: BoolArray | None = None) -> Batch | None:
        """Remove and return up to `count` regions, or None if none are left.

        Regions are discarded on the way if the root of their tree is not in the mask `is_wanted` [root].
        """
        taken: list[Regions] = []
        while self and (room := count - sum(map(len, taken))):
            batch: Batch = self.propagated.pop() if self.propagated else self.regions.pop()
            root = batch.regions.root if isinstance(batch, PropagatedBatch) else batch.root
            wanted = np.arange(len(root)) if is_wanted is None else np.flatnonzero(is_wanted[root])
            if isinstance(batch, PropagatedBatch) and len(wanted):
                self.push(batch[wanted[room:]])
                return batch[wanted[:room]]
            if isinstance(batch, Regions) and len(wanted):
                self.push(batch[wanted[room:]])
                taken.append(batch[wanted[:room]])
        return Regions.joined(taken) if taken else None
