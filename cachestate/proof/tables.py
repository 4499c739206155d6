"""Each block's keys and values, for all words at once.

In the first block they depend on position and token alone. In a later one, each edge of a trellis is a region, which
is split into pieces that are nearly linear. The pieces that share their first few splits make one *cell*, and a box
round their keys and values is an entry of the table. All lengths use the same tables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.viterbi import Moves
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.batches import answers, batch_size
from cachestate.proof.bounds import Bounds
from cachestate.proof.corners import is_out_of_reach
from cachestate.proof.domains.attention import Boxes, Table
from cachestate.proof.domains.layers import Frame, Heads, HeadsApart, orthonormal
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import Frontier, Passage
from cachestate.proof.regions import Forest, Regions, Split
from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import FloatArray
from cachestate.util.budget import Budget, OutOfTime

MAX_WINDOW, MAX_CELL_DEPTH = 12, 12  # each step may double a table
POSITIONS_AT_ONCE = 8  # whose pieces share batches, and are held until their cells are made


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
    by_head: bool = False  # for one block: each head has a box of its own


@dataclass(frozen=True)
class Pieces:
    """What some regions put in a block, with a set for each head and region."""

    passage: Passage
    output: Zonotope
    noises: int  # of the sets below belong to boxes; the others are errors
    query: Zonotope
    key: Zonotope
    value: Zonotope


Refine = Callable[[int, Pieces], list[tuple[int, Split]]]  # for a block's pieces, nodes and their new splits


class Tables:
    def __init__(self, backend: ReferenceBackend, moves: Moves, grain: Grain, hints: Sequence[FrameHint]) -> None:
        self.backend, self.grain = backend, grain
        self.plain = Trellis.of(backend.task, moves, grain.length)
        self.trellis = Trellis.of(backend.task, moves, grain.length, grain.window)
        frames = [None, *(self.frame(hint) for hint in hints)]
        self.heads = [Heads(block, frame) for block, frame in zip(backend.network.blocks, frames, strict=True)]
        if grain.by_head:
            self.heads = [HeadsApart.of(block) for block in backend.network.blocks]
        self.like = self.heads[0].out[0, 0]  # [axis] of a box
        self.tables = [self.first_table()]
        self.tables += [self.empty_table(heads) for heads in self.heads[1:]]
        self.bounds = Bounds(backend, self.heads, self.tables)
        self.forest = Forest()
        self.roots = self.forest.plant(len(hints) * len(self.trellis.edges)).reshape(
            len(hints), len(self.trellis.edges)
        )
        self.filled = [0] * len(self.heads)  # [block] positions

    def frame(self, hint: FrameHint) -> Frame:
        parts = hint.origin, orthonormal(hint.keys), orthonormal(hint.values)
        return Frame(*(torch.from_numpy(part).to(self.backend.device) for part in parts))

    def first_table(self) -> Table:
        edges = self.plain.edges
        places, entry = np.unique(np.stack([edges.position, edges.token, edges.letter]), axis=1, return_inverse=True)
        position, token, letter = places
        bounds = Bounds(self.backend, self.heads, [])
        _, key, value = self.heads[0].project(bounds.embedded(token, position), bounds.there(position))
        return Table(self.plain, entry.ravel(), position, letter, self.heads[0].boxes(key, value))

    def empty_table(self, heads: Heads) -> Table:
        none, boxes = np.zeros(0, np.int64), Boxes(*[heads.out[:, :, :0].mT] * 4)
        return Table(self.trellis.with_edges(self.trellis.edges[:0]), none, none, none, boxes)

    def regions_of(self, trellis: Trellis, chosen: np.ndarray, block: int, node: np.ndarray | None = None) -> Regions:
        """One for each chosen edge, up to that block."""
        edges, node = trellis.edges[chosen], chosen if node is None else node
        stages = trellis.stage[edges.source, None] == np.arange(trellis.stages)
        ends = edges.position, edges.token, edges.letter
        return Regions.whole(chosen, node, *ends, stages, trellis.allowed_before(edges), block, self.like)

    def extend(self, positions: int, budget: Budget, refine: Refine | None = None) -> None:
        """Raises `OutOfTime` where the budget ends. What is finished then is kept, and so are the splits."""
        for block in range(1, len(self.heads)):
            while self.filled[block] < positions:
                end = min(self.filled[block] + POSITIONS_AT_ONCE, positions)
                chosen = np.arange(self.trellis.edges.before(self.filled[block]), self.trellis.edges.before(end))
                if len(chosen):
                    self.tables[block] = self.with_cells(
                        self.tables[block], *self.leaves(block, chosen, budget, refine)
                    )
                self.filled[block] = end

    def leaves(
        self, block: int, chosen: np.ndarray, budget: Budget, refine: Refine | None
    ) -> tuple[list[np.ndarray], list[Boxes]]:
        """The cells and the boxes of all pieces of those edges."""
        frontier, cells, boxes = Frontier(), [], []
        step, depth = batch_size(self.bounds, block), self.grain.cell_depth
        for batch in np.split(chosen, range(step, len(chosen), step)):
            frontier.push(self.regions_of(self.trellis, batch, block, self.roots[block - 1, batch]))
            while frontier:
                if refine is not None and budget.is_spent():
                    raise OutOfTime
                job = partial(self.pieces, block, refine)
                for passage, (rows, own, splits) in answers(self.bounds, job, frontier, block, budget):
                    for node, split in splits:
                        self.forest.split(node, split)
                    frontier.push_parts(passage, self.forest)
                    regions = passage.regions[rows]
                    leaves = np.flatnonzero(~self.forest.is_split(regions.node))
                    cells.append((regions.root << depth | regions.branch % 2**depth)[leaves])
                    boxes.append(own[leaves])
        return cells, boxes

    def pieces(
        self, block: int, refine: Refine | None, passage: Passage
    ) -> tuple[np.ndarray, Boxes, list[tuple[int, Split]]]:
        """The rows that are leaves so far and hold words, their boxes, and any new splits."""
        rows = np.flatnonzero(~self.forest.is_split(passage.regions.node) & ~passage.is_empty)
        rows = rows[~is_out_of_reach(passage[rows])]
        if not len(rows):
            return rows, self.tables[block].boxes[:0], []
        output = self.bounds.last_output(leaves := passage[rows])
        x, position = output.reduced(block * self.bounds.kept_axes), self.bounds.there(leaves.regions.position)
        pieces = Pieces(leaves, output, x.generators.shape[1], *self.heads[block].project(x, position))
        return rows, self.heads[block].boxes(pieces.key, pieces.value), refine(block, pieces) if refine else []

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
