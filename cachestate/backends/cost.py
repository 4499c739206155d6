"""A cost model: estimates the work and the memory of a forward pass from the model's sizes alone.

*Work* is a cost in units of about one multiplication. A *row* is one sequence of tokens in a batch. A *backend* is
a way to run the model: in torch, or as a compiled CPU kernel with one row in each SIMD lane. The coefficients were
fitted to timings of models of width 16 to 256; `benchmarks/bench_budget.py` shows the fit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from cachestate.models.network import Network

WORK_PER_BLOCK = 8e6  # whatever the batch size, a block makes some dozens of calls into torch
WORK_PER_WEIGHT = 0.6  # for each weight and token; matrix products are the fastest part of a pass
WORK_PER_LOADED = 40  # each weight is loaded from memory once in a pass
WORK_PER_WRITTEN = 90  # for each activation; norms, GELU and sums are limited by memory bandwidth
WORK_PER_CACHED = 4  # for each float of the keys and values that a new token reads
WORK_PER_SCORE = 120  # for each attention score: an exponential and a mask
WORK_PER_COPIED = 250  # for each float of a prefix's keys and values, which is copied into a longer cache
BATCH_BYTES = 48e6  # of activations: large enough for full-speed matrix products, and no larger
BATCH_WORK = 5e9  # the usual limit of a batch: a quarter of a second, so that the clock and Ctrl-C are checked often
GRANULE_WORK = 2e10  # a second: the limit for one *granule*, the smallest batch that fills the SIMD lanes
# A batch may exceed `BATCH_WORK`, up to this many times its fixed work, the part that does not depend on its rows.
# Otherwise a large model would spend most of its time loading weights.
MIN_WORK_OVER_FIXED = 5
BYTES_PER_FLOAT = 8

FLOAT32_GAIN = 1.8  # the speed-up of torch's float32 over its float64, on a CPU
SIMD_WORK_PER_CALL = 1e7  # for preparing the kernel's inputs and starting threads
SIMD_WORK_PER_WEIGHT = 0.28  # this and the next three are the SIMD kernel's values of the constants above
SIMD_WORK_PER_WRITTEN = 5  # for each output of a matrix product: the norm or activation that follows
SIMD_WORK_PER_CACHED = 0.8
SIMD_WORK_PER_SCORE = 6
SIMD_ROWS = 64, 128  # the rows in a granule, which two cores run at once; the second value is for wide blocks
WIDE_WEIGHTS = 100_000  # a block with more weights is *wide*: each loaded weight must serve more rows, for speed
GPU_GAIN = 300  # a GPU's speed-up over two cores in float64; an H200 does about twice as well, a small card worse
GPU_ROWS = 4096  # on a GPU, a smaller batch takes no less time


@dataclass(frozen=True)
class BatchCost:
    """The estimated work and the batch size for running rows that all cost the same."""

    fixed: float  # work for each batch
    per_row: float  # work for each row
    batch: int  # rows in a batch; 0 if even one row is too large
    granule: int = 1  # the number of rows is rounded up to a multiple of this
    of_backend: BatchCost | None = None  # if this cost was made by `plus`, the backend's cost to which that added

    @property
    def is_excessive(self) -> bool:
        """Whether even the smallest batch takes too much memory or time, so that the caller should shorten the rows."""
        return not self.batch or (self.granule > 1 and self.granule * self.per_row > GRANULE_WORK)

    def batches(self, rows: float) -> int:
        """Return the number of batches that so many rows take."""
        return math.ceil(rows / max(self.batch, 1))

    def work(self, rows: float) -> float:
        """Return the total work for so many rows."""
        return self.batches(rows) * self.fixed + math.ceil(rows / self.granule) * self.granule * self.per_row

    def plus(self, fixed: float, per_row: float) -> BatchCost:
        """Add the caller's own work for each batch and each row to a backend's cost."""
        return replace(self, fixed=self.fixed + fixed, per_row=self.per_row + per_row, of_backend=self)

    def overhead(self, rows: int) -> float:
        """Return the part of `work` that `plus` added. The backend deducts only its own part from a run's budget."""
        return self.work(rows) - (self.of_backend or self).work(rows)


@dataclass(frozen=True)
class Cost:
    """The coefficients from which one backend's work and memory are estimated."""

    weights: int  # the number of weights, and so of multiplications for each token
    fixed_work: float  # for each pass, however few its rows: the calls, and loading every weight once
    token_work: float  # for each token, apart from attention
    pair_work: float  # for each position that a token attends to
    activations: int  # floats that a token needs at once
    scores: float  # floats held at once for each position that a token attends to
    cached: int  # floats of keys and values for each position
    batch_bytes: float  # the memory limit of a batch
    work_per_copied: float = WORK_PER_COPIED  # for each cached float that a pass continues from
    is_timed: bool = False  # whether `token_work` rests on a timing of the model, and so may differ between runs
    gain: float = 1.0  # the speed-up from float32 or a GPU, by which the work of a row is divided
    granule: int = 1  # rows are run in groups of this many
    full_rows: int = 1  # a pass over fewer rows takes about as long as one over this many

    @staticmethod
    def of(network: Network, memory: float) -> Cost:
        """Return the cost of a network in torch's float64. A batch takes at most a sixteenth of `memory` bytes."""
        weights, written = _weights_and_outputs(network)
        cached = sum(len(block.key.bias) + len(block.value.bias) for block in network.blocks)
        heads = sum(block.heads for block in network.blocks)
        return Cost(
            weights=weights,
            fixed_work=WORK_PER_BLOCK * (len(network.blocks) + 1) + WORK_PER_LOADED * weights,
            token_work=WORK_PER_WEIGHT * weights + WORK_PER_WRITTEN * 3 * written,  # 3: norms, sums and copies
            pair_work=WORK_PER_CACHED * cached + WORK_PER_SCORE * heads,
            activations=network.floats_per_token,
            scores=2 * heads / max(len(network.blocks), 1),  # one block's scores, and their softmax
            cached=cached,
            batch_bytes=min(memory / 16, max(BATCH_BYTES, weights)),  # large models amortise loading over more rows
        )

    @staticmethod
    def per_token(work: float, floats: int) -> Cost:
        """Return the cost of a backend that takes the same work, and holds the same floats, for every token."""
        return Cost(0, WORK_PER_BLOCK, work, 0, floats, 0, 0, BATCH_BYTES)

    @staticmethod
    def for_simd(network: Network, batch_bytes: float) -> Cost:
        """Return the cost of the SIMD backend, which stores nothing but logits for the batch, and copies no cache."""
        weights, written = _weights_and_outputs(network)
        # The floats of keys and values that all heads together read at one position.
        read = sum(len(block.query.bias) + len(block.out.weight) for block in network.blocks)
        heads = sum(block.heads for block in network.blocks)
        granule = SIMD_ROWS[is_wide(network)]
        return Cost(
            weights=weights,
            fixed_work=SIMD_WORK_PER_CALL,
            token_work=SIMD_WORK_PER_WEIGHT * weights + SIMD_WORK_PER_WRITTEN * written,
            pair_work=SIMD_WORK_PER_CACHED * read + SIMD_WORK_PER_SCORE * heads,
            activations=len(network.output.bias),
            scores=0,
            cached=0,
            batch_bytes=batch_bytes,
            granule=granule,
            full_rows=granule,
        )

    def in_float32(self, device: str, memory: float) -> Cost:
        """Return the cost of the same pass in torch's float32, on that type of device with `memory` bytes."""
        if device == "cpu":
            return replace(self, gain=FLOAT32_GAIN)
        # One batch may take all of `memory` on the device, and `BYTES_PER_FLOAT` counts a float32 at twice its size.
        return replace(self, gain=GPU_GAIN, full_rows=GPU_ROWS, batch_bytes=2 * memory)

    def row_work(self, new: int, total: int) -> float:
        """Return the work for one row of `total` tokens, of which the last `new` are run and the rest are cached."""
        copying = self.work_per_copied * self.cached * (total - new)
        return (new * (self.token_work + total * self.pair_work) + copying) / self.gain

    def row_floats(self, new: int, total: int) -> float:
        """Return the number of floats that such a row needs at once."""
        caches = 2 * total * self.cached  # the old cache and the extended one
        return new * self.activations + caches + int(new * total * self.scores)

    def pass_work(self, rows: int, new: int, total: int) -> float:
        """Return the work of one forward pass over so many rows, with `new` and `total` as in `row_work`."""
        return self.fixed_work + self.filled(rows) * self.row_work(new, total)

    def filled(self, rows: int) -> int:
        """Round a number of rows up to whole groups of `granule`."""
        return math.ceil(rows / self.granule) * self.granule

    def batch_rows(self, new: int, total: int) -> int:
        """Return how many rows make one batch, at least 1, with `new` and `total` as in `row_work`."""
        return max(self.batch_cost(self.row_work(new, total), self.row_floats(new, total)).batch, 1)

    def batch_cost(self, work: float, floats: float, passes: int = 1) -> BatchCost:
        """Choose the batch size for rows that each take that much work and that many floats, in so many passes."""
        fixed = passes * self.fixed_work
        by_memory = self.batch_bytes / BYTES_PER_FLOAT / (floats + 1)
        by_work = max(BATCH_WORK, MIN_WORK_OVER_FIXED * fixed) / (work + 1)
        rows = int(min(by_memory, max(by_work, self.granule)))
        return BatchCost(fixed, work, rows - rows % self.granule, self.granule)


def _weights_and_outputs(network: Network) -> tuple[int, int]:
    """Return the total number of weights and of outputs in the network's affine maps."""
    maps = network.maps
    return sum(affine.weight.numel() for affine in maps), sum(len(affine.bias) for affine in maps)


def is_wide(network: Network) -> bool:
    """Return whether the network has more than `WIDE_WEIGHTS` weights per block."""
    return _weights_and_outputs(network)[0] > WIDE_WEIGHTS * len(network.blocks)
