"""What a forward pass takes, in work and in memory, from the model's sizes alone.

The factors were fitted to the tree's timings on models of width 16 to 256; `benchmarks/bench_budget.py` shows the fit.
"""

from __future__ import annotations

from dataclasses import dataclass

from cachestate.transformer.network import Network

WORK_PER_BLOCK = 8e6  # whatever the batch, a block is some dozens of calls into torch
WORK_PER_ACTIVATION = 40  # norms, GELU and copies are bound by memory, not by arithmetic
WORK_PER_CACHED = 4  # each key or value that a new token reads
WORK_PER_SCORE = 150  # an exponential, and the mask beside it
WORK_PER_COPIED = 40  # each key or value that is copied into a longer cache
BATCH_BYTES = 48e6  # of activations: large enough for full-speed matrix products, and no larger
BATCH_WORK = 4e9  # a fifth of a second, so that the clock and Ctrl-C are looked at often
BYTES_PER_FLOAT = 8


@dataclass(frozen=True)
class Cost:
    blocks: int
    weights: int  # multiplications for each token
    activations: int  # floats that a token needs at once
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
            cached=sum(len(block.key.bias) + len(block.value.bias) for block in network.blocks),
            heads=sum(block.heads for block in network.blocks),
            batch_bytes=min(memory / 16, max(BATCH_BYTES, weights)),  # a large model needs rows to repay its reading
        )

    def row_work(self, new: int, total: int) -> float:
        """For one row of `new` tokens, which with those before them fill `total` positions."""
        token = self.weights + WORK_PER_ACTIVATION * self.activations * max(self.blocks, 1)
        attention = total * (WORK_PER_CACHED * self.cached + WORK_PER_SCORE * self.heads)
        return new * (token + attention) + WORK_PER_COPIED * self.cached * (total - new)

    def pass_work(self, rows: int, new: int, total: int) -> float:
        """A pass also reads every weight once, however few its rows."""
        fixed = WORK_PER_BLOCK * (self.blocks + 1) + WORK_PER_COPIED * self.weights
        return fixed + rows * self.row_work(new, total)

    def batch_rows(self, new: int, total: int) -> int:
        """How many such rows make one batch."""
        caches = 2 * total * self.cached  # the old one and the longer one
        scores = 2 * new * total * self.heads // max(self.blocks, 1)  # and their softmax
        floats = new * self.activations + caches + scores + 1
        by_memory = self.batch_bytes / BYTES_PER_FLOAT / floats
        by_work = BATCH_WORK / (self.row_work(new, total) + 1)
        return max(int(min(by_memory, by_work)), 1)
