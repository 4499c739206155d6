"""Batching for branch and bound: how many regions are bounded at once, on which threads, and at what cost.

A *region* is one subproblem: a set of words, given as paths through the *trellis* (a layered DAG), with one box per
transformer block around the attention output. A trellis edge has a *letter*: a symbol, or a mark for a fixed token. The
`Frontier` is the stack of regions that are still to be bounded.

`Bounds` *propagates* a region, that is, bounds its activations block by block. That takes Viterbi passes over the
trellis, along each of a box's d_model *axes*, and reads each block's *table*, whose *entries* bound the keys and values
at the edges. The *backend* holds the model (`network`) and the memory limit. Costs are in *work*, the unit of `Budget`,
which is about one multiplication.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from cachestate.backends.reference import ReferenceBackend
from cachestate.models.network import Network
from cachestate.proof.bounds import Bounds
from cachestate.proof.frontier import Batch, Frontier, PropagatedBatch
from cachestate.proof.trellis import MAX_EDGES
from cachestate.util.arrays import BoolArray
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.executors import SerialExecutor, ThreadExecutor
from cachestate.util.thread_pools import evaluating

Answer = TypeVar("Answer")

BATCH_FLOATS = 12_000_000  # the most floats that a batch holds at once
# The most work (under a second) and the most regions in a batch. At this size, torch's call overhead is negligible.
BATCH_WORK, MAX_BATCH = 1e10, 256
REGION_WORK = 2e10  # about a second: the limit for one region's pass over a trellis
WORKERS = 2  # concurrent batches; fixed, so that a proof does not depend on the number of cores
MIN_BATCH = 48  # regions per thread; with fewer, the threads mostly wait for Python's interpreter lock
GPU_SPEEDUP = 8  # a batch on a GPU has this many times the regions, and is assumed to take the same time
VERTEX_BYTES = 32  # per vertex and axis: a float64 sum and weight, for the lower and for the upper bound

MIN_MEMORY = 1e7  # bytes; a lower limit would save little, since the libraries take far more
# These costs were measured. Small models spend most of their time on call overhead and memory access.
WORK_PER_BLOCK, WORK_PER_REGION = 1.5e8, 2e6  # per batch and block, and per region and block
WORK_PER_WEIGHT = 3  # per weight of the model and axis of a box
WORK_PER_EDGE, WORK_PER_ENTRY = 200, 130  # per trellis edge and per table entry, for each head and axis
# Bounding a region's logits costs these multiples of one block's fixed work, and of its work on the weights.
MARGIN_FIXED_FACTOR, MARGIN_WEIGHT_FACTOR = 0.5, 2
FIXED_AXES = 4  # the part of a Viterbi step's cost that does not grow with the width, counted as extra axes
# If `bounds.is_constrained`, each neuron, key and value is bounded by a Viterbi pass along its own direction. This is
# the work per head, direction and edge, and the part that does not grow with the trellis, counted as extra edges.
WORK_PER_CONSTRAINED_EDGE, CONSTRAINED_EDGES = 150, 150
# A linear bound over a box is weakest at a corner, which usually no word reaches. This is the work of tightening it by
# a pass over the words, per head and table entry of a region's last block.
WORK_PER_CORNER = 200


def region_work(network: Network) -> float:
    """Estimate the work of one region in one block, excluding attention."""
    # `maps` are the model's affine maps, and `tokens` is its embedding [token, d_model].
    weights = sum(affine.weight.numel() for affine in network.maps) / len(network.blocks)
    return WORK_PER_REGION + WORK_PER_WEIGHT * network.tokens.shape[1] * weights


def margin_work(bounds: Bounds, regions: int) -> float:
    """Estimate the work of bounding the margins (logit gaps to a wrong label) of that many propagated regions."""
    by_weights = region_work(bounds.backend.network) - WORK_PER_REGION
    return regions * (MARGIN_FIXED_FACTOR * WORK_PER_REGION + MARGIN_WEIGHT_FACTOR * by_weights) / _speedup(bounds)


def memory_of(backend: ReferenceBackend) -> float:
    """Return the memory limit in bytes from which batches are sized."""
    return max(backend.memory, MIN_MEMORY)


def affordable_edges(backend: ReferenceBackend) -> int:
    """Return the most trellis edges over which one region's pass fits in `REGION_WORK` and half of the memory."""
    network, letters = backend.network, len(backend.task.tokens.symbols) + 1
    width, heads = network.tokens.shape[1], max(block.heads for block in network.blocks)
    vertices = memory_of(backend) / 2 / (WORKERS * VERTEX_BYTES * width)
    by_work = REGION_WORK / (WORK_PER_EDGE * heads * (width + FIXED_AXES))
    return int(min(MAX_EDGES, vertices * letters, by_work))


def batch_size(bounds: Bounds, blocks: int) -> int:
    """Return how many regions make one batch, if they are propagated through that many blocks."""
    # `floats` is the memory for one region: an inequality for each pair of logits, and in each block its activations, a
    # flag for each edge, and the values of its table's entries.
    backend, floats = bounds.backend, len(bounds.backend.task.outputs) ** 2
    for heads, table in zip(bounds.heads[:blocks], bounds.tables):
        # `block.up` is the MLP's first layer. `heads.out` has a row for each head, and `table.position` for each entry.
        width, neurons, trellis = len(heads.block.out.bias), len(heads.block.up.bias), table.trellis
        floats += (2 * width + neurons) * (4 * width + neurons) + len(trellis.edges) // 8
        floats += len(table.position) * (width + 8 * len(heads.out)) + trellis.positions * trellis.letters * width
        if bounds.is_constrained:  # each neuron's direction and its opposite, with a copy; and the centred keys
            floats += 4 * neurons * width + len(table.position) * width
    by_memory = min(memory_of(backend) / 64, BATCH_FLOATS * _speedup(bounds)) / floats
    return max(
        int(min(by_memory, _speedup(bounds) * min(MAX_BATCH, BATCH_WORK / blocks / region_work(backend.network)))), 1
    )


def run_batches(
    bounds: Bounds,
    job: Callable[[PropagatedBatch], Answer],
    frontier: Frontier,
    blocks: int,
    budget: Budget,
    is_wanted: BoolArray | None = None,
) -> list[tuple[PropagatedBatch, Answer]]:
    """Pop the next batches from the frontier, propagate them, run `job` on each, and charge the budget.

    `blocks` is the number of blocks through which they go. The results are in reverse order of popping, so pushing
    their children in turn keeps the search depth first. A region is discarded if the mask `is_wanted` [root] is False
    for its root, the unsplit problem that it descends from.

    Raises:
        OutOfTime: If the budget's time ends. The batches are then back on the frontier.
    """

    @evaluating()  # without gradients
    @torch.inference_mode()
    def answer(batch: Batch) -> tuple[PropagatedBatch, Answer]:
        propagated = batch if isinstance(batch, PropagatedBatch) else bounds.propagate(batch)
        return propagated, job(propagated)

    workers, size = WORKERS if bounds.backend.device.type == "cpu" else 1, batch_size(bounds, blocks)
    batches = [batch for _ in range(workers) if (batch := frontier.pop(size, is_wanted))]
    if 0 < len(batches) < workers and (half := len(batches[0]) // 2) >= MIN_BATCH:
        batches = [batches[0][:half], batches[0][half:]]
    fitted_before = [_fitted_blocks(batch) for batch in batches]
    try:
        results = list((ThreadExecutor() if len(batches) > 1 else SerialExecutor()).answers(answer, batches, budget))
    except OutOfTime:
        for batch in reversed(batches):
            frontier.push(batch)
        raise
    budget.spend(
        sum(_work(bounds, propagated, fitted_blocks) for (propagated, _), fitted_blocks in zip(results, fitted_before))
    )
    return results[::-1]


def _fitted_blocks(batch: Batch) -> np.ndarray | None:
    """Count the leading boxes [region] that need no recomputing after the last split; None for a propagated batch."""
    return None if isinstance(batch, PropagatedBatch) else batch.fitted_blocks.copy()


def _work(bounds: Bounds, batch: PropagatedBatch, fitted_blocks: np.ndarray | None) -> float:
    """Estimate the work of propagating a batch and of a typical job on it.

    `fitted_blocks` [region] counts the leading blocks whose boxes the propagation did not have to recompute. It is
    None if the batch came from the frontier already propagated, because it reuses its parents' activations.
    """
    # `streams` has the residual stream of each block, and `low` [region, block, axis] the boxes' lower ends.
    blocks, width = (1 if fitted_blocks is None else len(batch.activations.streams)), batch.regions.low.shape[2]
    work = len(batch) * blocks * region_work(bounds.backend.network)
    last = batch.activations.attention[-1]  # `out` has a row for each head, and `prob` a column for each table entry
    work += len(batch) * WORK_PER_CORNER * len(last.out) * last.prob.shape[1]
    if fitted_blocks is not None:
        for block, attention in enumerate(batch.activations.attention):
            steps = (  # `usable` [region, edge] marks the edges on a region's paths
                WORK_PER_EDGE * attention.usable[fitted_blocks <= block].sum() + WORK_PER_ENTRY * attention.prob.numel()
            )
            work += len(attention.out) * (width + FIXED_AXES) * steps
    if bounds.is_constrained:
        for heads, attention in zip(bounds.heads, batch.activations.attention):
            # Each neuron has a direction. So has each coordinate of the keys and values of a next block.
            directions = len(heads.block.up.bias) + (0 if heads is bounds.heads[-1] else 2 * width)
            edges = attention.usable.sum(1)[batch.row].sum() + CONSTRAINED_EDGES * len(batch)
            work += WORK_PER_CONSTRAINED_EDGE * len(heads.out) * directions * edges
    return WORK_PER_BLOCK * (blocks + 1) + work / _speedup(bounds)


def _speedup(bounds: Bounds) -> int:
    return 1 if bounds.backend.device.type == "cpu" else GPU_SPEEDUP
