"""Choosing how fine the later blocks' tables are, and where their pieces are split."""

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

SAMPLED_WORDS, SAMPLED_LENGTH = 48, 128  # that frames are fitted to: a few words for each axis that matters
SAMPLE_MEMORY = 0.25  # of the memory, for their pass in float64; fitting the frames makes copies
FRAME_AXES, FRAME_DECIMALS = 12, 4  # are fitted and stored, which keeps a certificate small; the others complete them
EDGE_POWER = 0.25  # a longer window is worth it if the boxes narrow by more than this power of its edges
WINDOW_SAMPLE = 48  # edges whose boxes are measured
CELL_SIZE = 2  # times the tolerance: a smaller piece is not split to make cells


@dataclass(frozen=True)
class Usual:
    """Of one later block, on some live words."""

    frame: FrameHint
    stream: float  # the length of the residual stream
    spread: float  # of what single keys would make the heads write


def usual_blocks(backend: ReferenceBackend, moves: Moves, length: int) -> list[Usual]:
    if len(backend.network.blocks) == 1:
        return []
    floats = SAMPLED_WORDS * (backend.cost.activations + 2 * backend.cost.cached)  # for each position
    by_memory = int(SAMPLE_MEMORY * memory_of(backend) / (8 * floats))
    length = min(length, SAMPLED_LENGTH, max(by_memory, 1))
    streams: list[Tensor] = []
    backend.network.run(backend.prompted(_live_words(moves, length)), residuals=streams)
    found = []
    for block, stream in zip(backend.network.blocks[1:], streams[1:]):
        x = stream.nan_to_num(0, 0, 0)
        projected = block.project(x, torch.arange(x.shape[1], device=x.device))[1:]
        keys, values = (
            part.repeat_interleave(block.heads // block.kv_heads, 1).transpose(0, 1).nan_to_num(0, 0, 0)
            for part in projected
        )  # [head, word, position, d_head]
        written = (values - values.mean((1, 2), keepdim=True)).flatten(1, 2) @ block.out.weight.unflatten(
            0, (block.heads, -1)
        )
        origin = keys.mean((1, 2)).nan_to_num(0, 0, 0).cpu().numpy().astype(np.float32).astype(float)
        frame = FrameHint(np.nan_to_num(origin, posinf=0, neginf=0), _principal(keys), _principal(values))
        found.append(Usual(frame, float(x.norm(dim=2).median()), float(written.norm(dim=2).mean(1).sum())))
    return found


def _live_words(moves: Moves, length: int) -> IntArray:
    """As long as they can be, up to `length`. Each leans towards some symbols."""
    rng, goes_on = np.random.default_rng(0), count_by_start_state(moves, length, 1) > 0
    length = max(int(goes_on[:, moves.start].sum()) - 1, 0)
    leaning = rng.exponential(size=(SAMPLED_WORDS, moves.delta.shape[1]))

    def weights(states: np.ndarray, position: int) -> FloatArray:
        return leaning * goes_on[length - position - 1][moves.delta[states]]

    return random_walks(np.full(SAMPLED_WORDS, moves.start), moves.step, weights, length, rng)


def _principal(vectors: Tensor) -> FloatArray:
    """[head, direction, d_head] along which vectors [head, word, position, d_head] differ between words."""
    apart = (vectors - vectors.mean(1, keepdim=True)).flatten(1, 2)
    axes = torch.linalg.eigh((apart.mT @ apart).nan_to_num(0, 0, 0))[1].mT.flip(1)
    return axes[:, :FRAME_AXES].cpu().numpy().round(FRAME_DECIMALS)


def best_window(plain: Tables, moves: Moves, most_edges: int, budget: Budget) -> int:
    """By how narrow the first block's boxes are at a few positions, which may have up to so many edges each."""
    task, length = plain.backend.task, plain.grain.length
    positions = [plain.plain.positions * fifths // 5 for fifths in (2, 3, 4)]
    costs: dict[int, float] = {}
    with suppress(TooLarge):
        for window in range(1, min(MAX_WINDOW, positions[0] + 1) + 1):
            budget.check_time()
            trellis = Trellis.of(task, moves, length, window)
            edges = np.flatnonzero(np.isin(trellis.edges.position, positions))
            is_large = len(edges) > most_edges * len(positions) or len(trellis.edges) > affordable_edges(plain.backend)
            if not len(edges) or (costs and is_large):
                break
            sample = np.random.default_rng(0).permutation(edges)[: min(WINDOW_SAMPLE, batch_size(plain.bounds, 1))]
            regions = plain.bounds.passage(plain.regions_of(trellis, sample, 1)).regions
            width = float((regions.high - regions.low).nan_to_num(0, 0, 0).sum(2).mean())
            costs[window] = width * len(edges) ** EDGE_POWER
    return min(costs, key=lambda window: costs[window], default=1)


@dataclass(frozen=True)
class Refiner:
    """Splits a piece until its error moves the next block's residual stream by less than a share of its length."""

    tables: Tables
    usual: Sequence[Usual]
    tolerance: float
    depth: int  # of a piece, at most; one that is still loose there stays so

    def __call__(self, block: int, pieces: Pieces) -> list[tuple[int, Split]]:
        """The node of each region that is to be split, and how."""
        regions, grain = pieces.passage.regions, self.tables.grain
        size = self.effect(block, pieces, pieces.key.radius, pieces.value.radius)
        error = self.effect(block, pieces, *(_error(part, pieces.noises) for part in (pieces.key, pieces.value)))
        is_loose = ~(error < self.tolerance) & (regions.depth < self.depth)
        is_large = (size > CELL_SIZE * self.tolerance) & (regions.depth < grain.cell_depth)
        rows = np.flatnonzero(is_loose | is_large)
        if not len(rows):
            return []
        passage, corners = pieces.passage[rows], np.zeros(len(rows), bool)  # a piece has no conditions to break
        splits = splitting.choose(self.tables.bounds, passage, pieces.output[rows], corners, splitting.PIECE_HALVING)
        return [(node, split) for node, split in zip(regions.node[rows].tolist(), splits) if split is not None]

    def effect(self, block: int, pieces: Pieces, keys: Tensor, values: Tensor) -> FloatArray:
        """[piece] of radii [head * piece, d_head]."""
        usual, out = self.usual[block - 1], self.tables.heads[block].out
        scores = (keys * pieces.query.centre.abs()).sum(1).unflatten(0, (len(out), -1)).mean(0)
        written = (values.unflatten(0, (len(out), -1)) @ out.norm(dim=2)[..., None]).sum((0, 2))
        return ((written + usual.spread * scores) / usual.stream).cpu().numpy()


def _error(x: Zonotope, noises: int) -> Tensor:
    return x.radius - x.generators[:, :noises].abs().sum(1)
