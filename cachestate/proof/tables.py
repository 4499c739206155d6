"""Tables of boxes that bound each block's keys and values on all words at once: an abstract key-value cache.

The words are the paths of the `Trellis`, a layered DAG whose edges have *letters* (symbol indices, or a mark for a
token of the fixed prompt or suffix around every word). Each vertex has a *stage*: the automaton's state, with progress
through the suffix. A *region* is a set of such paths, with a box around each block's attention output at the last
token. A *split* divides a region in two, by the letter at one position or by bisecting a box.

In the first block, keys and values depend only on position and token. For a later block, the words that take one edge
form a region, which is split into *pieces* on which the earlier blocks are nearly linear. Pieces with similar keys and
values form a *cell*, and the bounding box of those is one entry of the table. Words of all lengths use the same tables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from cachestate.automata.viterbi import Moves
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.batches import batch_size, run_batches
from cachestate.proof.bounds import Bounds
from cachestate.proof.cells import cells_of, merged
from cachestate.proof.count_classes import CountClasses
from cachestate.proof.cubes import Cubes
from cachestate.proof.domains.attention import Table
from cachestate.proof.domains.layers import Frame, Heads, SeparateHeads, orthonormal
from cachestate.proof.domains.scores import Boxes
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import Frontier, PropagatedBatch
from cachestate.proof.regions import Forest, Regions, Split
from cachestate.proof.requirements import Requirements
from cachestate.proof.tightening import is_out_of_reach
from cachestate.proof.trellis import Edges, Trellis
from cachestate.util.arrays import FloatArray
from cachestate.util.budget import Budget, OutOfTime

MAX_WINDOW, MAX_CELL_DEPTH = 12, 12  # the limits of a `Resolution`; each increment may double a table's size
POSITIONS_AT_ONCE = 12  # the pieces of this many positions share batches


@dataclass(frozen=True)
class FrameHint:
    """What a saved proof stores of a `Frame`: the coordinates in which a later block's keys and values are boxed."""

    origin: FloatArray  # [head, d_head] subtracted from all keys, which does not change the attention
    keys: FloatArray  # [head, direction, d_head] the leading axes, to be completed to an orthonormal basis
    values: FloatArray  # the same for the values


@dataclass(frozen=True)
class Resolution:
    """How finely the tables of the blocks after the first tell words apart. Any choice is sound."""

    length: int  # of the longest words
    window: int  # all paths through one edge share this many last letters, including the edge's own
    cell_depth: int  # an edge has up to 2 ** this cells
    by_head: bool = False  # whether a region has a box for each head's output; only for models of one block
    counted: int = 0  # the leading positions at which the second block's table is exact; see `count_classes.py`
    # Whether each neuron's input is bounded over the attention outputs that words can give, and not over their box.
    constrained: bool = False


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


@dataclass(frozen=True)
class _Entries:
    """Some entries of a table. Each has a copy of an edge, and a box for its key and value."""

    edges: Edges
    boxes: Boxes
    requirements: Requirements  # the letters that a word must have, by position, for each entry to apply to it
    cubes: Cubes  # the same for each of an entry's pieces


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
        self.bounds = Bounds(backend, self.heads, self.tables, resolution.constrained)  # propagates regions
        self.forest = Forest()  # a tree of splits below each of `roots` [block after the first, edge]
        self.roots = self.forest.add_roots(len(hints) * len(self.trellis.edges)).reshape(
            len(hints), len(self.trellis.edges)
        )
        self.filled = [0] * len(self.heads)  # [block] the number of positions in its table
        # Lists the prefixes by their counts of tokens, for a model in which those determine the first block's output.
        self.classes = CountClasses(backend.network, self.trellis, self.heads[1]) if resolution.counted else None

    @property
    def filled_positions(self) -> int:
        """The number of leading positions at which all tables are filled. The first block's table is always full."""
        return min(self.filled[1:], default=self.trellis.positions)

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
        cubes = Cubes.of(self.base_trellis, empty, empty, np.packbits(self.trellis.allowed_before(edges), 1))
        return Table(self.trellis.with_edges(edges), empty, empty, empty, boxes, requirements, cubes)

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
            classes = self.classes.step(budget)
            self.append(1, [self.entries(np.full(boxes.key.shape[1], edge), boxes) for edge, boxes in classes])
            self.filled[1] += 1
        for block in range(1, len(self.heads)):
            while self.filled[block] < positions:
                end = min(self.filled[block] + POSITIONS_AT_ONCE, positions)
                # Edges are sorted by position, and `before` counts those at earlier positions.
                chosen = np.arange(self.trellis.edges.before(self.filled[block]), self.trellis.edges.before(end))
                step = batch_size(self.bounds, block)
                chunks = (chosen[first : first + step] for first in range(0, len(chosen), step))
                self.append(block, [part for edges in chunks for part in self.leaves(block, edges, budget, refine)])
                self.filled[block] = end

    def leaves(self, block: int, edges: np.ndarray, budget: Budget, refine: Refine | None) -> list[_Entries]:
        """Split those edges into pieces, and return the entries that the pieces make."""
        frontier, found = Frontier(), []  # `frontier` is the stack of regions that are still to be bounded
        frontier.push(self.regions_of(self.trellis, edges, block, self.roots[block - 1, edges]))
        while frontier:
            if refine is not None and budget.is_spent():
                raise OutOfTime
            job = partial(self.pieces, block, refine)
            for batch, (rows, boxes, splits) in run_batches(self.bounds, job, frontier, block, budget):
                for node, split in splits:
                    self.forest.split(node, split)
                regions, is_leaf = batch.regions, ~self.forest.is_split(batch.regions.node)
                # A head with sharply peaked attention needs a long chain of splits by letter, each with one child that
                # is a leaf. Such splits do not multiply the pieces, and so are not counted in the depth of the tree.
                regions.depth[np.isin(regions.parent, regions.parent[is_leaf & (regions.parent >= 0)])] -= 1
                frontier.push_children(batch, self.forest)
                if len(leaves := np.flatnonzero(is_leaf[rows])):
                    found.append(
                        (regions.root[rows[leaves]], np.packbits(regions.allowed[rows[leaves]], 1), boxes[leaves])
                    )
        if not found:
            return []
        edge, allowed, pieces = zip(*found)
        return [self.entries(np.concatenate(edge), Boxes.joined(pieces), np.concatenate(allowed))]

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
        pieces = self.inputs(block, batch[rows])
        return rows, self.heads[block].boxes(pieces.key, pieces.value), refine(block, pieces) if refine else []

    def inputs(self, block: int, batch: PropagatedBatch) -> Pieces:
        """Bound a block's queries, keys and values, for regions that were propagated through the blocks before it."""
        output, position = self.bounds.last_output(batch), self.bounds.to_device(batch.regions.position)
        x = self.bounds.block_input(block, output)
        return Pieces(batch, output, x.generators.shape[1], *self.heads[block].project(x, position))

    def entries(self, edge: np.ndarray, pieces: Boxes, allowed: np.ndarray | None = None) -> _Entries:
        """Merge pieces into cells, given the `edge` [piece] of each, and return one entry for each cell.

        `allowed` [piece, position, letter] has the letters that a piece's words may have, with eight positions packed
        into each byte. By default they may have all.
        """
        cell = cells_of(edge, pieces, self.resolution.cell_depth)
        order = np.argsort(cell)
        starts = np.searchsorted(cell[order], np.arange(cell.max() + 1))
        edges = self.trellis.edges[edge[order[starts]]]
        letters = self.trellis.allowed_before(edges)
        base_edge = self.base_trellis.matching(self.trellis, edges)
        if allowed is None:
            cubes = Cubes.of(self.base_trellis, base_edge, np.arange(len(edges)), np.packbits(letters, 1))
        else:
            cubes = Cubes.of(self.base_trellis, base_edge, cell, allowed)
            # A region's letters are those before its edge, so a split at any other position divides no words.
            is_later = np.arange(self.trellis.positions) >= edges.position[:, None]
            in_some_piece = np.unpackbits(np.bitwise_or.reduceat(allowed[order], starts), 1, self.trellis.positions)
            letters &= (in_some_piece > 0) | is_later[..., None]
        letters[np.arange(len(edges)), edges.position] = edges.letter[:, None] == np.arange(self.trellis.letters)
        return _Entries(edges, merged(pieces, cell), Requirements.of(letters), cubes)

    def append(self, block: int, new: Sequence[_Entries]) -> None:
        """Add entries to the end of a block's table."""
        table = self.tables[block]
        assert table.requirements is not None and table.cubes is not None
        edges = sum((part.edges for part in new), table.trellis.edges)
        boxes = Boxes.joined([table.boxes, *(part.boxes for part in new)])
        requirements = Requirements.joined([table.requirements, *(part.requirements for part in new)])
        cubes = Cubes.joined([table.cubes, *(part.cubes for part in new)])
        trellis, entry = self.trellis.with_edges(edges), np.arange(len(edges))
        is_bounded = torch.stack([part.isfinite().all(2).all(0) for part in vars(boxes).values()]).all(0)  # [entry]
        unbounded = np.append(table.unbounded, np.flatnonzero(~is_bounded.cpu().numpy()))
        boxes = Boxes(*(part.where(is_bounded[:, None], 0) for part in vars(boxes).values()))
        self.tables[block] = Table(trellis, entry, edges.position, edges.letter, boxes, requirements, cubes, unbounded)
