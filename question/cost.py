"""What a forward pass takes, in work and in memory, from the model's sizes alone.

The factors were fitted to the tree's timings on models of width 16 to 256; `benchmarks/bench_budget.py` shows the fit.
"""

from __future__ import annotations

from dataclasses import dataclass

from cachestate.transformer.network import Network

WORK_PER_BLOCK = 8e6  # whatever the batch, a block is some dozens of calls into torch
WORK_PER_WEIGHT = 0.6  # for each token; products are the fastest part of a pass
WORK_PER_LOADED = 40  # each weight comes from memory once in a pass
WORK_PER_WRITTEN = 90  # norms, GELU and sums are bound by memory, not by arithmetic
WORK_PER_CACHED = 4  # each key or value that a new token reads
WORK_PER_SCORE = 120  # an exponential, and the mask beside it
WORK_PER_COPIED = 250  # each key or value of a prefix is picked out, and copied into a longer cache
BATCH_BYTES = 48e6  # of activations: large enough for full-speed matrix products, and no larger
BATCH_WORK = 5e9  # a quarter of a second, so that the clock and Ctrl-C are looked at often
REPAID = 5  # but a batch is at least this many times the fixed work of a pass, which matters in a large model
BYTES_PER_FLOAT = 8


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

    @staticmethod
    def of(network: Network, memory: float) -> Cost:
        """`memory` is in bytes, and a batch takes at most a sixteenth of it."""
        maps = [network.output] + ([network.head] if network.head else [])
        for block in network.blocks:
            maps += [block.query, block.key, block.value, block.out, block.up, block.down]
            maps += [block.gate] if block.gate else []
        weights = sum(affine.weight.numel() for affine in maps)
        written = sum(3 * len(affine.bias) for affine in maps)  # and about twice more, by norms, sums and copies
        cached = sum(len(block.key.bias) + len(block.value.bias) for block in network.blocks)
        heads = sum(block.heads for block in network.blocks)
        return Cost(
            weights=weights,
            fixed_work=WORK_PER_BLOCK * (len(network.blocks) + 1) + WORK_PER_LOADED * weights,
            token_work=WORK_PER_WEIGHT * weights + WORK_PER_WRITTEN * written,
            pair_work=WORK_PER_CACHED * cached + WORK_PER_SCORE * heads,
            activations=network.floats_per_token,
            scores=2 * heads / max(len(network.blocks), 1),  # one block's, and their softmax
            cached=cached,
            batch_bytes=min(memory / 16, max(BATCH_BYTES, weights)),  # a large model needs rows to repay its reading
        )

    def row_work(self, new: int, total: int) -> float:
        """For one row of `new` tokens, which with those before them fill `total` positions."""
        return new * (self.token_work + total * self.pair_work) + WORK_PER_COPIED * self.cached * (total - new)

    def pass_work(self, rows: int, new: int, total: int) -> float:
        return self.fixed_work + rows * self.row_work(new, total)

    def batch_rows(self, new: int, total: int) -> int:
        """How many such rows make one batch."""
        caches = 2 * total * self.cached  # the old one and the longer one
        floats = new * self.activations + caches + int(new * total * self.scores) + 1
        by_memory = self.batch_bytes / BYTES_PER_FLOAT / floats
        by_work = max(BATCH_WORK, REPAID * self.fixed_work) / (self.row_work(new, total) + 1)
        return max(int(min(by_memory, by_work)), 1)
