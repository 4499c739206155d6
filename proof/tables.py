"""Each block's keys and values, for all words at once.

In the first block they depend on position and token alone. In a later one, each edge of a trellis is a region, which
is split into pieces that are nearly linear. The pieces that share their first few splits make one *cell*, and a box
round their keys and values is an entry of the table. All lengths use the same tables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.viterbi import Moves
from cachestate.base.arrays import FloatArray
from cachestate.proof.bounds import Bounds, Passage
from cachestate.proof.domains.attention import Boxes, Table
from cachestate.proof.domains.layers import Frame, Heads, orthonormal
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.regions import Forest, Regions, Stack
from cachestate.proof.trellis import Trellis
from cachestate.question.runner import Reference

BATCH = 256


@dataclass(frozen=True)
class FrameHint:
    origin: FloatArray  # [head, d_head]
    keys: FloatArray  # [head, direction, d_head] that the axes begin along
    values: FloatArray


@dataclass(frozen=True)
class Grain:
    """How fine the later blocks' tables are. Any is sound."""

    length: int  # of the longest words
    window: int  # letters that an edge knows, its own included
    cell_depth: int  # splits that part one cell from another


@dataclass(frozen=True)
class Pieces:
    """What some regions put in a block, with a set for each head and region."""

    passage: Passage
    output: Zonotope
    query: Zonotope
    key: Zonotope
    value: Zonotope


class Tables:
    def __init__(self, runner: Reference, moves: Moves, grain: Grain, hints: Sequence[FrameHint]) -> None:
        self.runner, self.grain = runner, grain
        self.plain = Trellis.of(runner.question, moves, grain.length)
        self.trellis = Trellis.of(runner.question, moves, grain.length, grain.window)
        frames = [None, *(self.frame(hint) for hint in hints)]
        self.heads = [Heads(block, frame) for block, frame in zip(runner.network.blocks, frames, strict=True)]
        self.tables = [self.first_table()]
        self.tables += [self.empty_table(heads) for heads in self.heads[1:]]
        self.bounds = Bounds(runner, self.heads, self.tables)
        self.forest = Forest()
        self.roots = self.forest.plant(len(hints) * len(self.trellis.edges)).reshape(len(hints), -1)
        self.filled = 0  # positions

    def frame(self, hint: FrameHint) -> Frame:
        parts = hint.origin, orthonormal(hint.keys), orthonormal(hint.values)
        return Frame(*(torch.from_numpy(part).to(self.runner.device) for part in parts))

    def first_table(self) -> Table:
        edges = self.plain.edges
        places, entry = np.unique(np.stack([edges.position, edges.token, edges.letter]), axis=1, return_inverse=True)
        position, token, letter = places
        bounds = Bounds(self.runner, self.heads, [])
        _, key, value = self.heads[0].project(bounds.embedded(token, position), bounds.there(position))
        return Table(self.plain, entry.ravel(), position, letter, self.heads[0].boxes(key, value))

    def empty_table(self, heads: Heads) -> Table:
        none, boxes = np.zeros(0, np.int64), Boxes(*[heads.out[:, :, :0].mT] * 4)
        return Table(self.trellis.with_edges(self.trellis.edges[:0]), none, none, none, boxes)

    def extend(self, positions: int, refine: Callable[[int, Pieces], None] | None) -> None:
        """`refine` may split the regions of a block's pieces further, in the forest."""
        edges = self.trellis.edges
        chosen = np.arange(edges.before(self.filled), edges.before(positions))
        for block, roots in enumerate(self.roots if len(chosen) else [], 1):
            stack, found = Stack(), []
            stack.push(Regions.whole(self.trellis, chosen, roots[chosen], block, self.heads[0].out[0, 0]))
            while stack:
                pieces = self.pieces(block, stack.pop(BATCH))
                if refine is not None:
                    refine(block, pieces)
                regions, is_there = pieces.passage.regions, ~pieces.passage.is_empty
                is_split = self.forest.is_split(regions.node)
                stack.push(regions[np.flatnonzero(is_split & is_there)].parts(self.forest))
                leaves = np.flatnonzero(~is_split & is_there)
                cells = regions.root << self.grain.cell_depth | regions.branch % 2**self.grain.cell_depth
                found.append((cells[leaves], self.heads[block].boxes(pieces.key, pieces.value)[leaves]))
            self.tables[block] = self.with_cells(self.tables[block], *zip(*found))
        self.filled = max(self.filled, positions)

    def pieces(self, block: int, regions: Regions) -> Pieces:
        passage = self.bounds.passage(regions)
        output = self.bounds.output(block - 1, regions, passage.x)
        x, position = self.bounds.reduced(output, block), self.bounds.there(regions.position)
        return Pieces(passage, output, *self.heads[block].project(x, position))

    def with_cells(self, table: Table, cells: Sequence[np.ndarray], pieces: Sequence[Boxes]) -> Table:
        """For the cell [piece] of each of some pieces."""
        numbers, cell = np.unique(np.concatenate(cells), return_inverse=True)
        all_pieces, owner = Boxes.joined(pieces), self.bounds.there(cell)
        keys = _hulls(all_pieces.key, all_pieces.key_radius, owner, len(numbers))
        values = _hulls(all_pieces.value, all_pieces.value_radius, owner, len(numbers))
        edges = table.trellis.edges + self.trellis.edges[numbers >> self.grain.cell_depth]
        boxes = Boxes.joined([table.boxes, Boxes(*keys, *values)])
        return Table(self.trellis.with_edges(edges), np.arange(len(edges)), edges.position, edges.letter, boxes)


def _hulls(centre: Tensor, radius: Tensor, owner: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[head, owner, d_head] a centre and a radius round each owner's boxes [head, piece, d_head]. NaN is passed on."""
    index, none = owner[:, None].expand_as(centre), centre.new_zeros(len(centre), count, centre.shape[2])
    low = none.scatter_reduce(1, index, centre - radius, "amin", include_self=False)
    high = none.scatter_reduce(1, index, centre + radius, "amax", include_self=False)
    return (low + high) / 2, (high - low) / 2
