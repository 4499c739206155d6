"""Abstract interpretation of a transformer on sets of words, used both to find proofs and to check them.

The words are the paths of the *trellis*: an automaton unrolled into a DAG with one layer for each position. A *region*
is a set of paths with the same last `token` at the same `position`. For each transformer block it has a *box* that
holds the attention output at that token: an interval from `low` to `high` [region, block, axis] along each of some
orthonormal `axes`, with NaN for unbounded. Branch and bound splits a region by dividing its paths or by bisecting a
box. A block's `Table` bounds its keys and values at each trellis edge.

The residual stream at a region's last token is propagated through the blocks as a zonotope. In each block, the heads
may attend to the keys and values on any of the region's paths, and the box is *fitted*: shrunk around the outputs that
this allows.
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
from cachestate.proof.domains.reachable import ReachableOutputs
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import Activations, PropagatedBatch
from cachestate.proof.regions import EntrySplit, Regions
from cachestate.util.arrays import BoolArray, FloatArray

# After a block, this many axes of its box keep their own noise symbols. The rest are merged into one ellipsoid.
KEPT_AXES = 10


@dataclass(frozen=True)
class Bounds:
    """Propagates regions through a model, given its key-value tables."""

    backend: ReferenceBackend  # holds the weights (`network`), and the tokens that stand for a word (`task`)
    heads: Sequence[Heads]  # [block] its attention projections
    tables: Sequence[Table]  # [block] while tables are being built, only those of the first few blocks
    is_constrained: bool = False  # whether a `constraint` limits zonotopes to attention outputs that words reach

    @property
    def kept_axes(self) -> int:
        """The number of each box's axes that keep their own noise symbol in later blocks."""
        d_model = self.backend.network.tokens.shape[1]
        return min(KEPT_AXES, d_model)

    def to_device(self, array: np.ndarray) -> Tensor:
        """Return the array as a tensor on the model's device."""
        return torch.from_numpy(array).to(self.backend.device)

    def embedded(self, token: np.ndarray, position: np.ndarray) -> Zonotope:
        """Return the embeddings of tokens at positions, as zonotopes of one point each."""
        return Zonotope.point(self.backend.network.embed(self.to_device(token), self.to_device(position)))

    def propagate(self, regions: Regions) -> PropagatedBatch:
        """Propagate the regions up to the attention of the last block that has a box, and fit the boxes in place."""
        streams, outputs, attention = [], [], list[Attention]()
        x, rows = self.embedded(regions.token, regions.position), np.arange(len(regions))
        self.infer_letters(regions)
        # `usable` [region, edge] marks the edges on a region's paths, and `present` [region, position, symbol] their
        # symbols.
        usable, word_counts = self.paths(0, regions)
        present, is_empty = self.tables[0].trellis.letters_on(usable), word_counts == 0
        for block in range(regions.low.shape[1]):
            if block:
                outputs.append(self.output(block - 1, regions, x, attention[-1], rows))
                x = self.block_input(block, outputs[-1])
                usable, path_counts = self.paths(block, regions, attention[0].usable)
                is_empty |= path_counts == 0
            x, block_attention = self.attention(block, regions, usable, x)
            self.fit_boxes(block, block_attention, regions)
            if block and self.is_constrained:  # the constraint has served for this block's query, key and value
                x = replace(x, constraint=None).reduced(block * self.kept_axes)
            streams.append(x)
            attention.append(block_attention)
        regions.fitted_blocks[:] = len(streams)
        is_empty |= (regions.low > regions.high).flatten(1).any(1).cpu().numpy()
        activations = Activations(word_counts, present, is_empty, streams, outputs, attention)
        return PropagatedBatch(regions, activations, rows)  # region i has row i of the activations

    def paths(self, block: int, regions: Regions, in_first: BoolArray | None = None) -> tuple[BoolArray, FloatArray]:
        """Return which edges [region, edge] of a block's table lie on each region's paths, and the number of paths.

        A region's paths reach one of its `stages` (automaton states) before the last token, and have only its `allowed`
        letters. After the first block, an edge's bounds are only for the words in its `cubes`, so it is left out if the
        region has none of those. For that test, `in_first` is the mask that this method gave for the first block.
        """
        table = self.tables[block]
        may_use = regions.allowed_edges(table.trellis, block == len(self.heads) - 1)
        if table.cubes is not None and in_first is not None:
            is_reached = table.cubes.reached(self.tables[0].trellis, in_first)
            may_use = is_reached if may_use is None else may_use & is_reached
        return table.trellis.usable(regions.position, regions.stages, regions.allowed, may_use)

    def infer_letters(self, regions: Regions) -> None:
        """Disallow, in place, the symbols that the requirements of a region's entries in the last table rule out.

        So an `EntrySplit` narrows the earlier blocks too. Inferring again could rule out more symbols. So it is done
        only once, after a split that divides the paths, and propagating a region again gives the same bounds.
        """
        table, rows = self.tables[-1], np.flatnonzero((regions.fitted_blocks == 0) & regions.edge_splits.astype(bool))
        rows = rows[[any(isinstance(split, EntrySplit) for split, _ in above) for above in regions.edge_splits[rows]]]
        if table.requirements and len(rows):
            chosen, allowed = regions[rows], regions.allowed[rows]
            usable, _ = self.paths(len(self.tables) - 1, chosen, self.paths(0, chosen)[0])
            regions.allowed[rows] = allowed & ~table.requirements.ruled_out(usable, table.position, allowed.shape[2])

    def block_input(self, block: int, output: Zonotope) -> Zonotope:
        """Simplify the previous block's output, by enclosing most of its generators in one ellipsoid.

        The leading axes of each earlier box keep their noise symbols. With a constraint, all axes of the latest box do.
        """
        latest = output.centre.shape[1] if self.is_constrained else self.kept_axes
        return output.reduced((block - 1) * self.kept_axes + latest)

    def attention(self, block: int, regions: Regions, usable: BoolArray, x: Zonotope) -> tuple[Zonotope, Attention]:
        """Return the residual stream from which the query is computed, and the block's attention bounds.

        That stream is `x`, the block's input at the last token. The exception is a bidirectional model that answers at
        the first token of its *prompt*, the fixed tokens before every word. `usable` [region, edge] marks the edges on
        the regions' paths.
        """
        heads, task, query_position = self.heads[block], self.backend.task, regions.position
        query, key, value = heads.project(x, self.to_device(query_position))
        if task.tokens.read_at == "first":
            query_position = np.zeros_like(query_position)
            x = self.embedded(query_position + task.tokens.prompt[0], query_position)
            query = heads.project(x, self.to_device(query_position))[0]
        # `own` bounds the last token's key and value, `bias` is the additive mask, and `out` the output projection.
        own, bias = heads.boxes(key, value), heads.bias(self.to_device(query_position), regions.position.max() + 1)
        return x, Attention.of(self.tables[block], heads.out, regions.position, usable, query, own, bias)

    def fit_boxes(self, block: int, attention: Attention, regions: Regions) -> None:
        """Recompute a block's boxes for the regions in which a split has made them stale.

        A box that keeps its axes can only shrink. A box that branch and bound has bisected must keep its axes. So
        does a bounded box after the first block, where new axes cost much and tighten little.
        """
        is_stale = regions.fitted_blocks <= block  # `fitted_blocks` counts the leading blocks whose boxes are current
        is_unbounded = regions.low[:, block, 0].isnan().cpu().numpy()
        is_free = (is_unbounded | (block == 0)) & ~regions.is_cut[:, block].any(1)  # `is_cut` marks bisected axes
        if len(free := np.flatnonzero(is_stale & is_free)):
            # The new axes are the output's principal axes, found for all heads together or for each head separately.
            regions.axes[free, block] = attention[free].axes(self.heads[block].groups)
            regions.low[free, block] = regions.high[free, block] = torch.nan
        if len(stale := np.flatnonzero(is_stale)):
            lower, upper = attention.extent(regions.axes[stale, block], stale)
            regions.low[stale, block] = regions.low[stale, block].fmax(lower)
            regions.high[stale, block] = regions.high[stale, block].fmin(upper)
            regions.span[stale, block] = torch.stack([lower, upper], 2)  # the box as it would be without bisections

    def written(self, block: int, regions: Regions, x: Zonotope, attention: Attention, row: np.ndarray) -> Zonotope:
        """Return what a block's heads add to the residual stream. The box's noise symbols follow those of `x`.

        `row` [region] is each region's row of `attention`.
        """
        low, high, axes, is_cut = (
            part[:, block] for part in (regions.low, regions.high, regions.axes, self.to_device(regions.is_cut))
        )
        box = Zonotope.box(low, high, axes)
        box = replace(box, generators=F.pad(box.generators, (0, 0, x.generators.shape[1], 0)))
        if self.is_constrained:
            reachable = ReachableOutputs(
                attention=attention,
                row=row,
                low=low,
                high=high,
                axes=axes,
                is_cut=is_cut,
                noise=slice(x.generators.shape[1], box.generators.shape[1]),
                is_used=np.ones(len(row), bool),
                box=np.arange(len(row)),
            )
            box = replace(box, constraint=reachable)
        return self.heads[block].to_residual(box, self.tables[block].boxes)

    def output(self, block: int, regions: Regions, x: Zonotope, attention: Attention, row: np.ndarray) -> Zonotope:
        """Return a block's output. Its noise symbols are those of `x`, then the box's, then those of relaxations."""
        return block_output(self.heads[block].block, x, self.written(block, regions, x, attention, row))

    def last_output(self, batch: PropagatedBatch) -> Zonotope:
        """Return the output of the last block that the batch was propagated to."""
        attention = batch.activations.attention
        return self.output(len(attention) - 1, batch.regions, batch.stream(-1), attention[-1], batch.row)
