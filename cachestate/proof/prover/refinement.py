"""Heuristics for bounding the keys and values of the blocks after the first: which axes, window and splits to use.

A block's *table* bounds its keys and values, on all words, by boxes along the axes of a *frame*. The words are the
paths of the *trellis*, a layered DAG of the automaton's states by position, whose edges each record the last *window*
symbols. A *region* is a set of words, with a box (`low`, `high`) around each earlier block's attention output.

The region of one edge is split repeatedly, and the leaves of that tree are its *pieces*. Similar pieces form a *cell*,
whose bounding box is one entry of the table, and an edge has up to 2 ** `cell_depth` cells. These choices affect only
how tight the bounds are, never their soundness.

`backend` holds the model and runs it, and `moves` holds the automaton's transitions. `tables.resolution` holds the
longest word length, the window and `cell_depth`. `tables.bounds` propagates regions through the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.counting import count_by_start_state
from cachestate.automata.viterbi import Moves
from cachestate.automata.words import random_walks
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.batches import affordable_edges, batch_size, memory_of
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.prover import splitting
from cachestate.proof.regions import Split
from cachestate.proof.tables import MAX_WINDOW, FrameHint, Pieces, Tables
from cachestate.proof.trellis import TooLarge, Trellis
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget

SAMPLED_WORDS, SAMPLED_LENGTH = 48, 128  # the sample that frames are fitted to: a few words for each stored axis
SAMPLE_MEMORY = 0.25  # share of the memory for the sample's float64 pass; fitting the frames makes copies
# Only so many principal axes are stored, to so many decimals, which keeps the saved proof small. They are completed to
# an orthonormal basis when they are used.
FRAME_AXES, FRAME_DECIMALS = 12, 4
EDGE_POWER = 0.25  # the best window minimises the boxes' width times the number of edges to this power
SAMPLED_EDGES = 48  # the most edges that are measured, to choose a window or to estimate an error
# If `resolution.constrained`, the tolerance grows by its first value with every so many splits. A few edges would
# otherwise take most of the pieces, and an `EntrySplit` can set the loosest of their entries apart.
DEPTH_PER_TOLERANCE = 8
LARGE_PIECE = 2  # a piece is *large* if `Refiner.effect` of its keys' and values' radii exceeds this many tolerances


@dataclass(frozen=True)
class BlockStats:
    """Statistics of one block after the first, on a sample of words."""

    frame: FrameHint  # each head's mean key, and the principal axes of its keys and of its values
    stream: float  # the median norm of the residual stream that enters it
    spread: float  # the mean norm of a centred value after the output projection, summed over heads


def sample_block_stats(backend: ReferenceBackend, moves: Moves, length: int) -> list[BlockStats]:
    """Run a sample of words, and return the statistics and principal axes of each block after the first."""
    if len(backend.network.blocks) == 1:
        return []
    # The floats that are held at once for each position: the activations, and twice the key-value cache.
    floats = SAMPLED_WORDS * (backend.cost.activations + 2 * backend.cost.cached)
    by_memory = int(SAMPLE_MEMORY * memory_of(backend) / (8 * floats))
    length = min(length, SAMPLED_LENGTH, max(by_memory, 1))
    streams: list[Tensor] = []
    # `prompted` gives the words' token ids, after the fixed tokens that precede every word.
    backend.network.run(backend.prompted(_sample_words(moves, length)), residuals=streams)
    stats = []
    for block, stream in zip(backend.network.blocks[1:], streams[1:]):
        x = stream.nan_to_num(0, 0, 0)
        _queries, *projected = block.project(x, torch.arange(x.shape[1], device=x.device))
        keys, values = (
            part.repeat_interleave(block.heads // block.kv_heads, 1).transpose(0, 1).nan_to_num(0, 0, 0)
            for part in projected
        )  # [head, word, position, d_head]
        written = (values - values.mean((1, 2), keepdim=True)).flatten(1, 2) @ block.out.weight.unflatten(
            0, (block.heads, -1)
        )
        origin = keys.mean((1, 2)).nan_to_num(0, 0, 0).cpu().numpy().astype(np.float32).astype(float)
        frame = FrameHint(np.nan_to_num(origin, posinf=0, neginf=0), _principal(keys), _principal(values))
        stats.append(BlockStats(frame, float(x.norm(dim=2).median()), float(written.norm(dim=2).mean(1).sum())))
    return stats


def _sample_words(moves: Moves, length: int) -> IntArray:
    """Sample words that avoid the rejecting sink, and are as long as possible up to `length`.

    Each word has its own random preference among the symbols.
    """
    rng = np.random.default_rng(0)
    can_continue = count_by_start_state(moves, length, limit=1) > 0  # [n, state] whether n more symbols can follow
    length = max(int(can_continue[:, moves.start].sum()) - 1, 0)
    preference = rng.exponential(size=(SAMPLED_WORDS, moves.delta.shape[1]))

    def weights(states: np.ndarray, position: int) -> FloatArray:
        return preference * can_continue[length - position - 1][moves.delta[states]]

    return random_walks(np.full(SAMPLED_WORDS, moves.start), moves.step, weights, length, rng)


def _principal(vectors: Tensor) -> FloatArray:
    """Return the principal axes [head, direction, d_head] of vectors [head, word, position, d_head] across words."""
    centred = (vectors - vectors.mean(1, keepdim=True)).flatten(1, 2)
    axes = torch.linalg.eigh((centred.mT @ centred).nan_to_num(0, 0, 0))[1].mT.flip(1)
    return axes[:, :FRAME_AXES].cpu().numpy().round(FRAME_DECIMALS)


def best_window(tables: Tables, moves: Moves, max_edges: int, budget: Budget) -> int:
    """Choose the trellis window, the number of recent symbols that an edge determines.

    It trades the width of the boxes around the first block's attention output, at three positions, against the number
    of edges. `tables` has a window of 1, and a longer window may have up to `max_edges` edges per position.
    """
    task, length = tables.backend.task, tables.resolution.length
    # `base_trellis` has a window of 1, and `positions` is its number of token positions.
    positions = [tables.base_trellis.positions * fifths // 5 for fifths in (2, 3, 4)]
    costs: dict[int, float] = {}
    with suppress(TooLarge):
        for window in range(1, min(MAX_WINDOW, positions[0] + 1) + 1):
            budget.check_time()
            trellis = Trellis.of(task, moves, length, window)
            edges = np.flatnonzero(np.isin(trellis.edges.position, positions))
            is_large = len(edges) > max_edges * len(positions) or len(trellis.edges) > affordable_edges(tables.backend)
            if not len(edges) or (costs and is_large):
                break
            count = min(SAMPLED_EDGES, batch_size(tables.bounds, blocks=1))
            sample = np.random.default_rng(0).permutation(edges)[:count]
            regions = tables.bounds.propagate(tables.regions_of(trellis, sample, block=1)).regions
            width = float((regions.high - regions.low).nan_to_num(0, 0, 0).sum(2).mean())
            costs[window] = width * len(edges) ** EDGE_POWER
    return min(costs, key=lambda window: costs[window], default=1)


@dataclass(frozen=True)
class Refiner:
    """Chooses which pieces to split next, and how. A piece's queries, keys and values are bounded by zonotopes.

    A piece is *loose* if the error from relaxing nonlinearities in those bounds is estimated to move the residual
    stream by at least `tolerance` of its norm. Loose pieces are split. So are large ones, while that makes more cells.
    """

    tables: Tables
    stats: Sequence[BlockStats]  # for each block after the first
    tolerance: float
    depth: int  # the greatest depth in the tree of splits; a piece that is still loose there stays so

    def __call__(self, block: int, pieces: Pieces) -> list[tuple[int, Split]]:
        """Return each piece that should be split, as its node in the trees of splits, with its split."""
        regions, resolution = pieces.batch.regions, self.tables.resolution
        size = self.effect(block, pieces, pieces.key.interval[1], pieces.value.interval[1])
        tolerance = self.tolerance * (1 + resolution.constrained * regions.depth / DEPTH_PER_TOLERANCE)
        is_loose = ~(self.error(block, pieces) < tolerance) & (regions.depth < self.depth)
        is_large = (size > LARGE_PIECE * self.tolerance) & (regions.depth < resolution.cell_depth)
        rows = np.flatnonzero(is_loose | is_large)
        if not len(rows):
            return []
        # `choose` weighs a split by its effect on the previous block's `output`, and `PIECE_BISECTION` scales the gain
        # from halving that block's box.
        batch, output = pieces.batch[rows], pieces.output[rows]
        splits = splitting.choose(self.tables.bounds, batch, output, splitting.PIECE_BISECTION)
        return [(node, split) for node, split in zip(regions.node[rows].tolist(), splits) if split is not None]

    def error(self, block: int, pieces: Pieces) -> FloatArray:
        """Return the `effect` [piece] of the relaxation error in the keys and values."""
        return self.effect(block, pieces, *(_error(part, pieces.noises) for part in (pieces.key, pieces.value)))

    def effect(self, block: int, pieces: Pieces, keys: Tensor, values: Tensor) -> FloatArray:
        """Estimate by what fraction of its norm [piece] the residual stream moves if keys and values vary.

        `keys` and `values` [head * piece, d_head] are the radii within which they vary.
        """
        stats, out = self.stats[block - 1], self.tables.heads[block].out  # W_O [head, d_head, d_model]
        scores = (keys * pieces.query.centre.abs()).sum(1).unflatten(0, (len(out), -1)).mean(0)
        written = (values.unflatten(0, (len(out), -1)) @ out.norm(dim=2)[..., None]).sum((0, 2))
        return ((written + stats.spread * scores) / stats.stream).cpu().numpy()


def typical_error(tables: Tables, stats: Sequence[BlockStats]) -> float:
    """Return the median relaxation error in the second block's table, on a sample of edges whose words are unsplit."""
    count = min(SAMPLED_EDGES, batch_size(tables.bounds, blocks=1))
    sample = np.random.default_rng(0).permutation(len(tables.trellis.edges))[:count]
    pieces = tables.inputs(1, tables.bounds.propagate(tables.regions_of(tables.trellis, sample, block=1)))
    return float(np.median(np.nan_to_num(Refiner(tables, stats, 0, 0).error(1, pieces), nan=np.inf)))


def _error(x: Zonotope, noises: int) -> Tensor:
    """Return the part of the radius that is relaxation error.

    The first `noises` noise symbols come from the region's boxes, and all later ones from relaxations.
    """
    return x.radius - x.generators[:, :noises].abs().sum(1)
