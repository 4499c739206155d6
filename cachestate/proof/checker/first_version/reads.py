"""What the heads of a first block can read, over all words that end with one move.

In a first block, a key and a value depend on position and symbol alone. So what a head reads along any direction
is a ratio of two sums over a word's path, sum(w v) / sum(w). Its highest value is found exactly by Dinkelbach's
iteration: no word's ratio passes a level just if no word has a positive sum(w (v - level)), and Viterbi finds the
word with the highest such sum.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from cachestate.automata.viterbi import Moves
from cachestate.models.error_bounds import SCORE_ROUNDING
from cachestate.models.network import Network
from cachestate.tasks.task import Task
from cachestate.util.arrays import BoolArray, FloatArray

PAD = 1e-9  # of the values' size: added to every ratio, so that rounding cannot leave a word just outside
MAX_SCORE_RANGE = 600  # past it a weight times a value may underflow
LARGEST = 1e100  # past it a sum of values may overflow


class Unbounded(Exception):
    """The scores or the values are beyond what float64 can bound."""


@dataclass(frozen=True)
class Entries:
    """What each symbol puts in the first block at each position. A token of the prompt fills all of its row."""

    prompt: int  # its length
    stream: FloatArray  # [position, symbol, d_model]
    queries: FloatArray  # [head, position, symbol, d_head], divided by the square root of d_head
    keys: FloatArray  # [head, position, symbol, d_head]
    values: FloatArray  # [head, position, symbol, d_value]

    @staticmethod
    def of(network: Network, task: Task, length: int) -> Entries:
        block, symbols = network.blocks[0], list(task.tokens.symbols)
        rows = [[token] * len(symbols) for token in task.tokens.prompt] + [symbols] * length
        tokens = torch.tensor(rows, dtype=torch.long).reshape(len(rows), len(symbols)).T  # [symbol, position]
        positions = torch.arange(len(rows))
        stream = network.embed(tokens, positions)
        queries, keys, values = block.project(stream, positions)
        keys, values = (part.repeat_interleave(block.heads // block.kv_heads, 1) for part in (keys, values))
        queries = queries / block.d_head**0.5
        if network.config.positional_embedding_type == "alibi":
            # -slope * (i - j) is slope * j, but for a shift that all keys share: one more coordinate gives that.
            ones = torch.ones_like(queries[..., :1])
            queries = torch.cat([queries, ones * block.slopes[:, None, None]], -1)
            keys = torch.cat([keys, ones * positions[:, None]], -1)
        parts = (part.permute(1, 2, 0, 3).contiguous().numpy() for part in (queries, keys, values))
        return Entries(len(task.tokens.prompt), stream.transpose(0, 1).numpy(), *parts)


@dataclass(frozen=True)
class Reads:
    """For the live words of one length that end by leaving `state` on one symbol. The other positions are *free*."""

    moves: Moves
    state: int
    weights: FloatArray  # [head, free position, symbol] the exponential of the score
    values: FloatArray  # [head, free position, symbol, d_value]
    fixed_weight: FloatArray  # [head] of the prompt and the last position, which all the words share
    fixed_sum: FloatArray  # [head, d_value] their values times their weights
    pad: float  # of the values' size

    @staticmethod
    def of(entries: Entries, moves: Moves, length: int, state: int, symbol: int) -> Reads:
        last = entries.prompt + length - 1
        query, keys, values = (
            entries.queries[:, last, symbol],
            entries.keys[:, : last + 1],
            entries.values[:, : last + 1],
        )
        scores = np.einsum("hpsd,hd->hps", keys, query)
        rounding = SCORE_ROUNDING * (np.abs(keys).max((1, 2)) * np.abs(query)).sum(1).max()
        in_range = np.ptp(scores, axis=(1, 2)).max() < MAX_SCORE_RANGE and rounding < 1
        if not (in_range and np.abs(values).max(initial=0) < LARGEST):  # NaN fails every comparison
            raise Unbounded
        weights = np.exp(scores - scores.max((1, 2), keepdims=True))
        fixed, free = [*range(entries.prompt), last], slice(entries.prompt, last)
        return Reads(
            moves=moves,
            state=state,
            weights=weights[:, free],
            values=values[:, free],
            fixed_weight=weights[:, fixed, symbol].sum(1),
            fixed_sum=np.einsum("hp,hpd->hd", weights[:, fixed, symbol], values[:, fixed, symbol]),
            pad=PAD + np.expm1(2 * rounding),  # as `drift.mean_drift`, with a deviation of twice the size
        )

    def highest(self, directions: FloatArray, allowed: BoolArray) -> FloatArray | None:
        """Over the words that keep to `allowed` [free position, symbol]; None if there are no such words.

        For directions [head, direction, d_value], gives [head, direction] a bound on each head's read along each.
        """
        heads, count, size = directions.shape
        rows = heads * count
        flat_values = self.values.reshape(heads, allowed.size, size)
        fixed_means = self.fixed_sum / self.fixed_weight[:, None]

        # Each row is scaled to values of at most 1, so that one pad suits all, and no product underflows.
        sizes = np.maximum(np.abs(flat_values).max(1, initial=0), np.abs(fixed_means))
        scale = np.maximum(np.abs(directions) @ sizes[..., None], np.finfo(float).tiny)  # [head, direction, 1]
        values = (directions / scale @ flat_values.swapaxes(1, 2)).reshape(rows, *allowed.shape)
        fixed_mean = (directions / scale @ fixed_means[..., None]).ravel()
        if not (np.isfinite(scale).all() and np.isfinite(values).all() and np.isfinite(fixed_mean).all()):
            raise Unbounded
        weights, fixed_weight = self.weights.repeat(count, 0), self.fixed_weight.repeat(count)

        levels = np.full(rows, -2.0)  # below every ratio, so the first word always lifts it
        rising = np.arange(rows)
        while len(rising):
            own_weights, own_values = weights[rising], values[rising]
            scores = np.where(allowed, own_weights * (own_values - levels[rising, None, None]), -np.inf)
            found, sums = self.moves.best_words(scores, np.full(len(rising), self.state))
            if sums[0] == -np.inf:
                return None
            path = np.arange(len(rising))[:, None], np.arange(len(allowed)), found
            total = (own_weights[path] * own_values[path]).sum(1) + (fixed_weight * fixed_mean)[rising]
            ratio = total / (own_weights[path].sum(1) + fixed_weight[rising])
            # A row is done only if its best word falls clearly short, so that no rounded sum can hide a better one.
            lifts = ratio > levels[rising] - PAD / 2
            rising = rising[lifts]
            levels[rising] = ratio[lifts] + PAD
        return (levels + self.pad - PAD).reshape(heads, count) * scale[..., 0]
