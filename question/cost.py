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
    blocks: int
    weights: int  # multiplications for each token
    activations: int  # floats that a token needs at once
    written: int  # floats that a token writes in all blocks together
    cached: int  # floats of keys and values for each position
    heads: int  # in all blocks together
    batch_bytes: float

    @staticmethod
    def of(network: Network, memory: float) -> Cost:
        """`memory` is in bytes, and a batch takes at most a sixteenth of it."""
        maps = [network.output]
        for block in network.blocks:
            maps += [block.query, block.key, block.value, block.out, block.up, block.down]
            maps += [block.gate] if block.gate else []
        weights = sum(affine.weight.numel() for affine in maps)
        return Cost(
            blocks=len(network.blocks),
            weights=weights,
            activations=network.floats_per_token,
            written=sum(3 * len(affine.bias) for affine in maps),  # and about twice more, by norms, sums and copies
            cached=sum(len(block.key.bias) + len(block.value.bias) for block in network.blocks),
            heads=sum(block.heads for block in network.blocks),
            batch_bytes=min(memory / 16, max(BATCH_BYTES, weights)),  # a large model needs rows to repay its reading
        )

    def row_work(self, new: int, total: int) -> float:
        """For one row of `new` tokens, which with those before them fill `total` positions."""
        token = WORK_PER_WEIGHT * self.weights + WORK_PER_WRITTEN * self.written
        attention = total * (WORK_PER_CACHED * self.cached + WORK_PER_SCORE * self.heads)
        return new * (token + attention) + WORK_PER_COPIED * self.cached * (total - new)

    @property
    def fixed_work(self) -> float:
        """Of a pass, however few its rows: it makes its calls, and reads every weight once."""
        return WORK_PER_BLOCK * (self.blocks + 1) + WORK_PER_LOADED * self.weights

    def pass_work(self, rows: int, new: int, total: int) -> float:
        return self.fixed_work + rows * self.row_work(new, total)

    def batch_rows(self, new: int, total: int) -> int:
        """How many such rows make one batch."""
        caches = 2 * total * self.cached  # the old one and the longer one
        scores = 2 * new * total * self.heads // max(self.blocks, 1)  # and their softmax
        floats = new * self.activations + caches + scores + 1
        by_memory = self.batch_bytes / BYTES_PER_FLOAT / floats
        by_work = max(BATCH_WORK, REPAID * self.fixed_work) / (self.row_work(new, total) + 1)
        return max(int(min(by_memory, by_work)), 1)
