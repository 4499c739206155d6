"""How many regions are bounded at once, on which threads, and how much work that is."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from cachestate.backends.reference import ReferenceBackend
from cachestate.models.network import Network
from cachestate.proof.bounds import Bounds
from cachestate.proof.frontier import Batch, Frontier, Passage
from cachestate.proof.trellis import MAX_EDGES
from cachestate.util.arrays import BoolArray
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.executors import SerialExecutor, ThreadExecutor
from cachestate.util.thread_pools import evaluating

Answer = TypeVar("Answer")

BATCH_FLOATS = 12_000_000  # that the regions of a batch hold at once...
BATCH_WORK, MAX_BATCH = 1e10, 256  # ...which take under a second; with so many, torch's calls no longer show
REGION_WORK = 2e10  # a second: the most for one region's pass over a trellis
WORKERS = 2  # batches at once, on any machine, so that the number of cores changes no proof
LEAST_BATCH = 16  # regions for a thread, or the two would mostly wait for each other's Python
GPU_GAIN = 8  # times as many regions in a batch, which are taken to need the same time
JUNCTION_BYTES = 32  # for each axis: a sum and a weight, along it and against it

LEAST_MEMORY = 1e7  # bytes; smaller batches would save nothing beside the libraries
# Measured, in the unit of `base/budget.py`. Small models spend most of their time in calls and in memory.
WORK_PER_BLOCK, WORK_PER_REGION = 1.5e8, 2e6  # for a batch, and for a region in a block
WORK_PER_WEIGHT = 3  # for each axis of a box
WORK_PER_EDGE, WORK_PER_ENTRY = 200, 130  # for each head, and each axis
MARGIN_BLOCKS = 0.5, 2  # bounding a region's margin takes so many times a block's work for the region, and its weights
FIXED_AXES = 4  # a step's cost that does not grow with the width, counted as so many more axes
WORK_PER_CORNER = 200  # for each head and entry of a region's last block, whose corners may be asked about


def region_work(network: Network) -> float:
    """Of one region in one block, apart from attention."""
    weights = sum(affine.weight.numel() for affine in network.maps) / len(network.blocks)
    return WORK_PER_REGION + WORK_PER_WEIGHT * network.tokens.shape[1] * weights


def margin_work(bounds: Bounds, regions: int) -> float:
    by_weights = region_work(bounds.backend.network) - WORK_PER_REGION
    return regions * (MARGIN_BLOCKS[0] * WORK_PER_REGION + MARGIN_BLOCKS[1] * by_weights) / _gain(bounds)


def memory_of(backend: ReferenceBackend) -> float:
    return max(backend.memory, LEAST_MEMORY)


def affordable_edges(backend: ReferenceBackend) -> int:
    """Of a trellis. A single region passes over all of them, and must keep to `REGION_WORK` and half the memory."""
    network, letters = backend.network, len(backend.task.tokens.symbols) + 1
    width, heads = network.tokens.shape[1], max(block.heads for block in network.blocks)
    junctions = memory_of(backend) / 2 / (WORKERS * JUNCTION_BYTES * width)
    by_work = REGION_WORK / (WORK_PER_EDGE * heads * (width + FIXED_AXES))
    return int(min(MAX_EDGES, junctions * letters, by_work))


def batch_size(bounds: Bounds, blocks: int) -> int:
    """For regions that go through so many blocks."""
    backend, floats = bounds.backend, len(bounds.backend.task.outputs) ** 2
    for heads, table in zip(bounds.heads[:blocks], bounds.tables):
        width, neurons, trellis = len(heads.block.out.bias), len(heads.block.up.bias), table.trellis
        floats += (2 * width + neurons) * (4 * width + neurons) + len(trellis.edges) // 8
        floats += len(table.position) * (width + 8 * len(heads.out)) + trellis.positions * trellis.letters * width
    by_memory = min(memory_of(backend) / 64, BATCH_FLOATS * _gain(bounds)) / floats
    return max(
        int(min(by_memory, _gain(bounds) * min(MAX_BATCH, BATCH_WORK / blocks / region_work(backend.network)))), 1
    )


def answers(
    bounds: Bounds,
    job: Callable[[Passage], Answer],
    frontier: Frontier,
    blocks: int,
    budget: Budget,
    is_wanted: BoolArray | None = None,
) -> list[tuple[Passage, Answer]]:
    """For the next batches of the frontier, the first last. They are put back if the budget's time ends."""

    @evaluating()
    @torch.inference_mode()
    def answer(batch: Batch) -> tuple[Passage, Answer]:
        passage = batch if isinstance(batch, Passage) else bounds.passage(batch)
        return passage, job(passage)

    workers, size = WORKERS if bounds.backend.device.type == "cpu" else 1, batch_size(bounds, blocks)
    batches = [batch for _ in range(workers) if (batch := frontier.pop(size, is_wanted))]
    if 0 < len(batches) < workers and (half := len(batches[0]) // 2) >= LEAST_BATCH:
        batches = [batches[0][:half], batches[0][half:]]
    works = [_settled(batch) for batch in batches]
    try:
        found = list((ThreadExecutor() if len(batches) > 1 else SerialExecutor()).answers(answer, batches, budget))
    except OutOfTime:
        for batch in reversed(batches):
            frontier.push(batch)
        raise
    budget.spend(sum(_work(bounds, passage, settled) for (passage, _), settled in zip(found, works)))
    return found[::-1]


def _settled(batch: Batch) -> np.ndarray | None:
    return None if isinstance(batch, Passage) else batch.settled.copy()


def _work(bounds: Bounds, passage: Passage, settled: np.ndarray | None) -> float:
    """Of a passage and of what is usually done with it. It is new unless `settled` [region], from before, is None."""
    blocks, width = (1 if settled is None else len(passage.computed.streams)), passage.regions.low.shape[2]
    work = len(passage) * blocks * region_work(bounds.backend.network)
    last = passage.computed.attention[-1]
    work += len(passage) * WORK_PER_CORNER * len(last.out) * last.odds.shape[1]
    if settled is not None:
        for block, attention in enumerate(passage.computed.attention):
            steps = WORK_PER_EDGE * attention.usable[settled <= block].sum() + WORK_PER_ENTRY * attention.odds.numel()
            work += len(attention.out) * (width + FIXED_AXES) * steps
    return WORK_PER_BLOCK * (blocks + 1) + work / _gain(bounds)


def _gain(bounds: Bounds) -> int:
    return 1 if bounds.backend.device.type == "cpu" else GPU_GAIN
