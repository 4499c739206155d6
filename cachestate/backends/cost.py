"""What a forward pass takes, in work and in memory, from the model's sizes alone.

The factors were fitted to timings of models of width 16 to 256; `benchmarks/bench_budget.py` shows the fit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from cachestate.models.network import Network

WORK_PER_BLOCK = 8e6  # whatever the batch, a block is some dozens of calls into torch
WORK_PER_WEIGHT = 0.6  # for each token; products are the fastest part of a pass
WORK_PER_LOADED = 40  # each weight comes from memory once in a pass
WORK_PER_WRITTEN = 90  # norms, GELU and sums are bound by memory, not by arithmetic
WORK_PER_CACHED = 4  # each key or value that a new token reads
WORK_PER_SCORE = 120  # an exponential, and the mask beside it
WORK_PER_COPIED = 250  # each key or value of a prefix is picked out, and copied into a longer cache
BATCH_BYTES = 48e6  # of activations: large enough for full-speed matrix products, and no larger
BATCH_WORK = 5e9  # a quarter of a second, so that the clock and Ctrl-C are looked at often
GRANULE_WORK = 2e10  # a second: the most for the fewest words that fill the lanes
REPAID = 5  # but a batch is at least this many times the fixed work of a pass, which matters in a large model
BYTES_PER_FLOAT = 8

FLOAT32_GAIN = 1.8  # of torch's float32 over its float64, on a processor
LANE_WORK_PER_CALL = 1e7  # laying out steps and words, and starting threads
LANE_WORK_PER_WEIGHT = 0.28
LANE_WORK_PER_WRITTEN = 5  # each output of a product, for the norm or the activation that follows
LANE_WORK_PER_CACHED = 0.8
LANE_WORK_PER_SCORE = 6
LANE_ROWS = 64, 128  # that two cores take at once in a narrow model, and in a wide one
WIDE_WEIGHTS = 100_000  # in a block. Past that, each weight has to serve more words, or loading it is the bottleneck.
GPU_GAIN = 300  # over two cores in float64; an H200 does about twice as well, and a small card worse
GPU_ROWS = 4096  # fewer take no less time


@dataclass(frozen=True)
class BatchCost:
    """Of giving rows one tree of tails."""

    fixed: float  # for each batch
    per_row: float
    batch: int  # rows at once; 0 if even one is more than a batch should be
    granule: int = 1  # rows are paid for in groups of this many
    of_backend: BatchCost | None = None  # the cost before `plus`

    @property
    def is_excessive(self) -> bool:
        """Whether even the smallest batch is too large, so that the tails had better be shorter."""
        return not self.batch or (self.granule > 1 and self.granule * self.per_row > GRANULE_WORK)

    def batches(self, rows: float) -> int:
        return math.ceil(rows / max(self.batch, 1))

    def work(self, rows: float) -> float:
        return self.batches(rows) * self.fixed + math.ceil(rows / self.granule) * self.granule * self.per_row

    def plus(self, fixed: float, per_row: float) -> BatchCost:
        """Add the caller's own work for each batch and each row to a backend's cost."""
        return replace(self, fixed=self.fixed + fixed, per_row=self.per_row + per_row, of_backend=self)

    def overhead(self, rows: int) -> float:
        """Return the part of `work` that `plus` added, which the backend does not charge."""
        return self.work(rows) - (self.of_backend or self).work(rows)


@dataclass(frozen=True)
class Cost:
    weights: int  # multiplications for each token
    fixed_work: float  # of a pass, however few its rows: it makes its calls, and reads every weight once
    token_work: float  # of a token, apart from attention
    pair_work: float  # of each position that a token attends to
    activations: int  # floats that a token needs at once
    scores: float  # floats held at once for each position that a token attends to
    cached: int  # floats of keys and values for each position
    batch_bytes: float
    is_timed: bool = False  # whether the clock had a say in these
    gain: float = 1.0  # a row takes this many times less work than the figures above say
    granule: int = 1  # rows are run in groups of this many
    full_rows: int = 1  # a pass over fewer takes about as long

    @staticmethod
    def of(network: Network, memory: float) -> Cost:
        """`memory` is in bytes, and a batch takes at most a sixteenth of it."""
        weights, written = _weights_and_outputs(network)
        cached = sum(len(block.key.bias) + len(block.value.bias) for block in network.blocks)
        heads = sum(block.heads for block in network.blocks)
        return Cost(
            weights=weights,
            fixed_work=WORK_PER_BLOCK * (len(network.blocks) + 1) + WORK_PER_LOADED * weights,
            token_work=WORK_PER_WEIGHT * weights + WORK_PER_WRITTEN * 3 * written,  # with norms, sums, copies
            pair_work=WORK_PER_CACHED * cached + WORK_PER_SCORE * heads,
            activations=network.floats_per_token,
            scores=2 * heads / max(len(network.blocks), 1),  # one block's, and their softmax
            cached=cached,
            batch_bytes=min(memory / 16, max(BATCH_BYTES, weights)),  # a large model needs rows to repay its reading
        )

    @staticmethod
    def per_token(work: float, floats: int) -> Cost:
        """Return the cost of a backend that takes the same work, and holds the same floats, for every token."""
        return Cost(0, WORK_PER_BLOCK, work, 0, floats, 0, 0, BATCH_BYTES)

    @staticmethod
    def in_lanes(network: Network, batch_bytes: float) -> Cost:
        """Nothing is held for a token but its logits, and no cache is copied."""
        weights, written = _weights_and_outputs(network)
        read = sum(len(block.query.bias) + len(block.out.weight) for block in network.blocks)
        heads = sum(block.heads for block in network.blocks)
        granule = LANE_ROWS[is_wide(network)]
        return Cost(
            weights=weights,
            fixed_work=LANE_WORK_PER_CALL,
            token_work=LANE_WORK_PER_WEIGHT * weights + LANE_WORK_PER_WRITTEN * written,
            pair_work=LANE_WORK_PER_CACHED * read + LANE_WORK_PER_SCORE * heads,
            activations=len(network.output.bias),
            scores=0,
            cached=0,
            batch_bytes=batch_bytes,
            granule=granule,
            full_rows=granule,
        )

    def in_float32(self, device: str, memory: float) -> Cost:
        if device == "cpu":
            return replace(self, gain=FLOAT32_GAIN)
        # One batch may take all of `memory` on the device, and its floats are half the size that is counted.
        return replace(self, gain=GPU_GAIN, full_rows=GPU_ROWS, batch_bytes=2 * memory)

    def row_work(self, new: int, total: int) -> float:
        """For one row of `new` tokens, which with those before them fill `total` positions."""
        copying = WORK_PER_COPIED * self.cached * (total - new)
        return (new * (self.token_work + total * self.pair_work) + copying) / self.gain

    def row_floats(self, new: int, total: int) -> float:
        caches = 2 * total * self.cached  # the old one and the longer one
        return new * self.activations + caches + int(new * total * self.scores)

    def pass_work(self, rows: int, new: int, total: int) -> float:
        return self.fixed_work + self.filled(rows) * self.row_work(new, total)

    def filled(self, rows: int) -> int:
        return math.ceil(rows / self.granule) * self.granule

    def batch_rows(self, new: int, total: int) -> int:
        """How many such rows make one batch."""
        return max(self.batch_cost(self.row_work(new, total), self.row_floats(new, total)).batch, 1)

    def batch_cost(self, work: float, floats: float, passes: int = 1) -> BatchCost:
        """For rows that each take that much work and memory, in that many passes."""
        fixed = passes * self.fixed_work
        by_memory = self.batch_bytes / BYTES_PER_FLOAT / (floats + 1)
        by_work = max(BATCH_WORK, REPAID * fixed) / (work + 1)
        rows = int(min(by_memory, max(by_work, self.granule)))
        return BatchCost(fixed, work, rows - rows % self.granule, self.granule)


def _weights_and_outputs(network: Network) -> tuple[int, int]:
    """Of all products together."""
    maps = network.maps
    return sum(affine.weight.numel() for affine in maps), sum(len(affine.bias) for affine in maps)


def is_wide(network: Network) -> bool:
    return _weights_and_outputs(network)[0] > WIDE_WEIGHTS * len(network.blocks)
