"""Tables of boxes that bound each block's keys and values on all words at once: an abstract key-value cache.

The words are the paths of the `Trellis`, a layered DAG whose edges have *letters* (symbol indices, or a mark for a
fixed token). Each vertex has a *stage*: the automaton's state, with progress through any fixed tokens after the word. A
*region* is a set of such paths, with a box around each block's attention output at the last token. A *split* divides a
region in two, by the letter at one position or by bisecting a box.

In the first block, keys and values depend only on position and token. For a later block, the words that take one edge
form a region, which is split into *pieces* on which the earlier blocks are nearly linear. The pieces that share their
first few splits form a *cell*, and the bounding box of their keys and values is one entry of the table. Words of all
lengths use the same tables.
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
from cachestate.proof.batches import batch_size, run_batches
from cachestate.proof.bounds import Bounds
from cachestate.proof.count_classes import CountClasses
from cachestate.proof.domains.attention import Boxes, Table
from cachestate.proof.domains.layers import Frame, Heads, SeparateHeads, orthonormal
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import Frontier, PropagatedBatch
from cachestate.proof.regions import Forest, LetterSplit, Regions, Split
from cachestate.proof.requirements import Requirements
from cachestate.proof.tightening import is_out_of_reach
from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.budget import Budget, OutOfTime

MAX_WINDOW, MAX_CELL_DEPTH = 12, 12  # the limits of a `Resolution`; each increment may double a table's size
POSITIONS_AT_ONCE = 12  # the pieces of this many positions share batches, and are held until they are merged into cells
MAX_FLAGS = 4_000_000  # for the letters that cells allow, which are held at once before they are made sparse


@dataclass(frozen=True)
class FrameHint:
    """The stored description of a `Frame`, the coordinate system in which a later block's keys and values are boxed."""

    origin: FloatArray  # [head, d_head] subtracted from all keys, which does not change the attention
    keys: FloatArray  # [head, direction, d_head] the leading axes, to be completed to an orthonormal basis
    values: FloatArray  # the same for the values


@dataclass(frozen=True)
class Resolution:
    """How finely the tables of the blocks after the first tell words apart. Any choice is sound."""

    length: int  # of the longest words
    window: int  # all paths through one edge share this many last letters, including the edge's own
    cell_depth: int  # the number of leading splits that separate cells
    by_head: bool = False  # whether a region has a box for each head's output; only for models of one block
    counted: int = 0  # the leading positions at which the second block's table is exact; see `count_classes.py`


@dataclass(frozen=True)
class Pieces:
    """The inputs that some regions give to a block. `query`, `key` and `value` have a zonotope per head and region."""

    batch: PropagatedBatch  # the regions, with their bounds in the earlier blocks
    output: Zonotope  # of the block before
    # How many leading generators of the next three fields come from the region's boxes. The rest bound errors.
    noises: int
    query: Zonotope
    key: Zonotope
    value: Zonotope


# Given a block and its pieces, returns a pair for each piece to split: its node in `Tables.forest`, and the split.
Refine = Callable[[int, Pieces], list[tuple[int, Split]]]


class Tables:
    """The tables of all blocks, with the splits of their edges. Later blocks' tables are filled by `extend`.

    `backend` holds the model and says which tokens stand for a word. `moves` holds the automaton's transitions.
    `hints` has the coordinate system of each block after the first.
    """

    def __init__(
        self, backend: ReferenceBackend, moves: Moves, resolution: Resolution, hints: Sequence[FrameHint]
    ) -> None:
        self.backend, self.resolution = backend, resolution
        self.base_trellis = Trellis.of(backend.task, moves, resolution.length)  # with a window of 1, for block 0
        self.trellis = Trellis.of(backend.task, moves, resolution.length, resolution.window)
        frames = [None, *(self.frame(hint) for hint in hints)]
        # [block] its attention projections, in those coordinates. `out` is the output projection.
        self.heads = [Heads(block, frame) for block, frame in zip(backend.network.blocks, frames, strict=True)]
        if resolution.by_head:
            self.heads = [SeparateHeads.of(block) for block in backend.network.blocks]
        self.like = self.heads[0].out[0, 0]  # [axis] a template with the width, dtype and device of a region's box
        self.tables = [self.first_table()]
        self.tables += [self.empty_table(heads) for heads in self.heads[1:]]
        self.bounds = Bounds(backend, self.heads, self.tables)  # propagates regions through the model
        self.forest = Forest()  # a tree of splits below each of `roots` [block after the first, edge]
        self.roots = self.forest.add_roots(len(hints) * len(self.trellis.edges)).reshape(
            len(hints), len(self.trellis.edges)
        )
        self.filled = [0] * len(self.heads)  # [block] the number of positions in its table
        self.classes = CountClasses(backend.network, self.trellis, self.heads[1]) if resolution.counted else None

    def frame(self, hint: FrameHint) -> Frame:
        """Complete a hint's directions to orthonormal axes, on the model's device."""
        parts = hint.origin, orthonormal(hint.keys), orthonormal(hint.values)
        return Frame(*(torch.from_numpy(part).to(self.backend.device) for part in parts))

    def first_table(self) -> Table:
        """Compute the first block's table, which has one entry for each distinct position and token."""
        edges = self.base_trellis.edges
        distinct, entry = np.unique(np.stack([edges.position, edges.token, edges.letter]), axis=1, return_inverse=True)
        position, token, letter = distinct
        bounds = Bounds(self.backend, self.heads, [])
        _, key, value = self.heads[0].project(bounds.embedded(token, position), bounds.to_device(position))
        # A `Table` holds a trellis, the entry of each edge, and the position, letter and boxes of each entry.
        return Table(self.base_trellis, entry.ravel(), position, letter, self.heads[0].boxes(key, value))

    def empty_table(self, heads: Heads) -> Table:
        """Return a table with no entries, for a later block."""
        no_entries = heads.out[:, :, :0].mT  # [head, 0, d_head], for the centres and radii of the keys and the values
        empty, boxes = np.zeros(0, np.int64), Boxes(*[no_entries] * 4)
        requirements = Requirements.of(self.trellis.allowed_before(edges := self.trellis.edges[:0]))
        return Table(self.trellis.with_edges(edges), empty, empty, empty, boxes, requirements)

    def regions_of(self, trellis: Trellis, chosen: np.ndarray, block: int, node: np.ndarray | None = None) -> Regions:
        """Return one unsplit region for each chosen edge, with a box for each block before `block`.

        `node` gives each region's root in a forest of splits. By default it is the edge's index.
        """
        edges, node = trellis.edges[chosen], chosen if node is None else node
        stages = trellis.stage[edges.source, None] == np.arange(trellis.stages)
        last_token = edges.position, edges.token, edges.letter
        allowed = trellis.allowed_before(edges)  # [edge, position, letter] the letters on the paths to each edge
        return Regions.roots(chosen, node, *last_token, stages, allowed, block, self.like)

    def extend(self, positions: int, budget: Budget, refine: Refine | None = None) -> None:
        """Fill the later blocks' tables for the first `positions` positions.

        With `refine`, pieces are split further as it chooses. Without it, the forest's splits are followed as they are.

        Raises:
            OutOfTime: If the budget ends. The finished positions and all splits are kept.
        """
        while self.classes and self.filled[1] < min(positions, self.resolution.counted):
            if refine is not None and budget.is_spent():
                raise OutOfTime
            if edges := [*self.classes.step(self.resolution.cell_depth, budget)]:
                self.tables[1] = self.with_cells(1, *zip(*edges))
            self.filled[1] += 1
        for block in range(1, len(self.heads)):
            while self.filled[block] < positions:
                end = min(self.filled[block] + POSITIONS_AT_ONCE, positions)
                # Edges are sorted by position, and `before` counts those at earlier positions.
                chosen = np.arange(self.trellis.edges.before(self.filled[block]), self.trellis.edges.before(end))
                if len(chosen):
                    self.tables[block] = self.with_cells(block, *self.leaves(block, chosen, budget, refine))
                self.filled[block] = end

    def leaves(
        self, block: int, chosen: np.ndarray, budget: Budget, refine: Refine | None
    ) -> tuple[list[np.ndarray], list[Boxes]]:
        """Split the chosen edges into pieces, and return each piece's cell number and boxes, batch by batch."""
        frontier, cells, boxes = Frontier(), [], []  # `frontier` is the stack of regions that are still to be bounded
        step, depth = batch_size(self.bounds, block), self.resolution.cell_depth
        for edges in np.split(chosen, range(step, len(chosen), step)):
            frontier.push(self.regions_of(self.trellis, edges, block, self.roots[block - 1, edges]))
            while frontier:
                if refine is not None and budget.is_spent():
                    raise OutOfTime
                job = partial(self.pieces, block, refine)
                for batch, (rows, row_boxes, splits) in run_batches(self.bounds, job, frontier, block, budget):
                    for node, split in splits:
                        self.forest.split(node, split)
                    frontier.push_children(batch, self.forest)
                    regions = batch.regions[rows]
                    leaves = np.flatnonzero(~self.forest.is_split(regions.node))
                    # A cell's number joins its edge (`root`) with the sides taken at the first splits (`branch`).
                    cells.append((regions.root << depth | regions.branch % 2**depth)[leaves])
                    boxes.append(row_boxes[leaves])
        return cells, boxes

    def pieces(
        self, block: int, refine: Refine | None, batch: PropagatedBatch
    ) -> tuple[np.ndarray, Boxes, list[tuple[int, Split]]]:
        """Bound the keys and values of a batch's unsplit regions, skipping those that are shown to contain no word.

        Returns their indices in the batch, their boxes, and the new splits that `refine` chooses.
        """
        rows = np.flatnonzero(~self.forest.is_split(batch.regions.node) & ~batch.is_empty)
        rows = rows[~is_out_of_reach(batch[rows])]  # drop those with a box that no path's output lies in
        if not len(rows):
            return rows, self.tables[block].boxes[:0], []
        output = self.bounds.last_output(leaves := batch[rows])
        # Keep a generator for `kept_axes` axes of each earlier block's box, and enclose the rest in an ellipsoid.
        x, position = output.reduced(block * self.bounds.kept_axes), self.bounds.to_device(leaves.regions.position)
        pieces = Pieces(leaves, output, x.generators.shape[1], *self.heads[block].project(x, position))
        return rows, self.heads[block].boxes(pieces.key, pieces.value), refine(block, pieces) if refine else []

    def with_cells(self, block: int, cells: Sequence[np.ndarray], pieces: Sequence[Boxes]) -> Table:
        """Return a block's table with one new entry for each cell, given each piece's cell number and boxes."""
        table = self.tables[block]
        assert table.requirements is not None
        numbers, cell = np.unique(np.concatenate(cells), return_inverse=True)
        all_pieces, owner = Boxes.joined(pieces), self.bounds.to_device(cell)
        keys = _hulls(all_pieces.key, all_pieces.key_radius, owner, len(numbers))
        values = _hulls(all_pieces.value, all_pieces.value_radius, owner, len(numbers))
        edges = table.trellis.edges + self.trellis.edges[numbers >> self.resolution.cell_depth]
        boxes = Boxes.joined([table.boxes, Boxes(*keys, *values)])
        step = max(MAX_FLAGS // (self.trellis.positions * self.trellis.letters), 1)
        chunks = np.split(numbers, range(step, len(numbers), step))
        new = [Requirements.of(self.letters_of(block, chunk)) for chunk in chunks]
        requirements = Requirements.joined([table.requirements, *new])
        entry = np.arange(len(edges))
        return Table(self.trellis.with_edges(edges), entry, edges.position, edges.letter, boxes, requirements)

    def letters_of(self, block: int, cells: np.ndarray) -> BoolArray:
        """Return which letters [cell, position, letter] the words in the cells with those numbers may have."""
        edge, depth = cells >> self.resolution.cell_depth, self.resolution.cell_depth
        edges = self.trellis.edges[edge]
        allowed = self.trellis.allowed_before(edges)
        allowed[np.arange(len(edge)), edges.position] = edges.letter[:, None] == np.arange(self.trellis.letters)
        # The cells of a table from counts are no parts of the forest's trees, whatever splits those have.
        for row in np.flatnonzero(edges.position >= self.resolution.counted * (block == 1)).tolist():
            for split, side in self.forest.path(self.roots[block - 1, edge[row]], cells[row], depth):
                # A region's letters are those before its edge, so a split at any other position divides no words.
                if isinstance(split, LetterSplit) and split.position < edges.position[row]:
                    is_listed = np.isin(np.arange(self.trellis.letters), split.letters)
                    allowed[row, split.position] &= is_listed != side
        return allowed


def _hulls(centre: Tensor, radius: Tensor, owner: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the centre and radius [head, owner, d_head] of the bounding box of each owner's pieces.

    The pieces are boxes [head, piece, d_head], and `owner` [piece] puts each in one of `count` groups. NaN, which means
    unbounded, propagates.
    """
    index, zeros = owner[:, None].expand_as(centre), centre.new_zeros(len(centre), count, centre.shape[2])
    low = zeros.scatter_reduce(1, index, centre - radius, "amin", include_self=False)
    high = zeros.scatter_reduce(1, index, centre + radius, "amax", include_self=False)
    return (low + high) / 2, (high - low) / 2
