"""A head of the first block, from its weights alone.

There a score and a value depend only on positions and symbols, so the head is a table. The table says where the head
looks, and it bounds how far its writes can differ among all the words that agree on a formula.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cachestate.automata.layered.rows import number_rows
from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.head_formulas.attention import Attention, added_to_scores
from cachestate.interpret.head_formulas.candidates import Terms
from cachestate.interpret.head_formulas.evaluation import Moves, unrolled
from cachestate.interpret.head_formulas.terms import Symbol
from cachestate.util.arrays import BoolArray, FloatArray, IntArray
from cachestate.util.budget import Budget

MAX_SCORES = 4_000_000  # in the table
LEVELS = 9  # at which the sums are taken. Between two of them the bound is a chord.
MAX_SUMS = 1e8  # for one bound, which is about half a second
WORK_PER_SUM = 200
WIDEST_SCORES = 600  # apart, or a weight could underflow
ROUNDING = 1e-9  # of the values' range is added to a bound


@dataclass(frozen=True)
class Table:
    """The prompt's tokens come first among the keys. They are the same for every symbol."""

    scores: FloatArray  # [position, symbol, key position, key symbol]; -inf where the head cannot look
    values: FloatArray  # [key position, key symbol, axis], with the lengths of the residual stream

    @staticmethod
    def of(backend: ReferenceBackend, head: int, length: int) -> Table | None:
        block, symbols, prompt = backend.network.blocks[0], len(backend.task.alphabet), len(backend.task.tokens.prompt)
        if length * (prompt + length) * symbols**2 > MAX_SCORES:
            return None
        tokens = backend.prompted(np.arange(symbols, dtype=np.int32)[:, None].repeat(length, 1))
        positions = torch.arange(prompt + length, device=backend.device)
        queries, keys, values = block.project(backend.network.embed(tokens, positions), positions)
        shared = head * block.kv_heads // block.heads
        scores = torch.einsum("aid,bjd->iajb", queries[:, head], keys[:, shared]) / block.d_head**0.5
        added = added_to_scores(block, head, positions)
        written = values[:, shared].transpose(0, 1) @ block.out.weight.unflatten(0, (block.heads, -1))[head]
        written = written - written.mean((0, 1))
        axes = torch.linalg.svd(written.flatten(0, 1), full_matrices=False)[2][: values.shape[-1]]
        return Table((scores + added[:, None, :, None])[prompt:].cpu().numpy(), (written @ axes.T).cpu().numpy())

    @property
    def prompt(self) -> int:
        return len(self.values) - len(self.scores)

    def attention(self) -> Attention:
        """As if all symbols were at each position at once."""
        shares = torch.from_numpy(self.scores[:, :, self.prompt :]).flatten(2).softmax(2).mean(1)
        return Attention.of(shares.unflatten(1, (len(self.scores), -1)))


def bound(
    table: Table, symbol: Symbol, terms: Terms, delta: IntArray, live: BoolArray, budget: Budget
) -> dict[str, Any] | None:
    """For as many of the terms as can be paid for: the radius of a ball round the writes of each class of live words.

    The bound for some terms also holds for them all, whose classes are smaller.
    """
    length, symbols = table.scores.shape[:2]
    if np.ptp(table.scores[np.isfinite(table.scores)]) > WIDEST_SCORES:
        return None
    if live.all():  # then the automaton's states would only multiply the nodes
        delta, live = np.zeros((1, symbols), np.int32), live[:1]
    sums_per_node = length**2 * symbols**2 * LEVELS * table.values.shape[2]
    for size in range(len(terms), 0, -1):
        moves = list(unrolled([symbol, *terms[:size]], delta, live, length, int(MAX_SUMS / sums_per_node)))
        if len(moves) == length:
            plain = list(unrolled([symbol], delta, live, length, len(delta) * symbols))
            radius, without = (
                _radius(table, symbol, terms[:size], moves, budget),
                _radius(table, symbol, (), plain, budget),
            )
            return {"terms": size, "radius": radius, "radius_without": without}
    return None


def _radius(table: Table, symbol: Symbol, terms: Terms, moves: Sequence[Moves], budget: Budget) -> float:
    """Half the diagonal of the widest box round a class."""
    values = np.concatenate([table.values, -table.values], 2)  # the most of each axis, and of its opposite
    levels = np.linspace(values.min((0, 1)), values.max((0, 1)), LEVELS)  # [level, direction]
    widest = 0.0
    for position, last in enumerate(moves):
        budget.check_time()
        scores = table.scores[position]
        weights = np.exp(scores - scores.max((1, 2), keepdims=True))  # [symbol asking, key position, key symbol]
        sums = _highest_sums(weights, values[:, :, None] - levels, table.prompt, moves[: position + 1], symbol)
        budget.spend(WORK_PER_SUM * sums.size * position)
        own = sums[np.arange(len(sums)), last.values[symbol]]
        classes = number_rows(np.column_stack([last.values[term] for term in (symbol, *terms)])).number
        sides = _roots(_highest(own, classes), levels).reshape(classes.max() + 1, 2, -1).sum(1)
        widest = max(widest, float(np.linalg.norm(sides, axis=1).max()) / 2)
    return widest + ROUNDING * float(np.ptp(values))


def _highest_sums(
    weights: FloatArray, excess: FloatArray, prompt: int, moves: Sequence[Moves], symbol: Symbol
) -> FloatArray:
    """[last move, symbol asking, level, direction] the most of sum(weight * (value - level)) over the paths to it."""
    best = np.einsum("aj,jld->ald", weights[:, :prompt, 0], excess[:prompt, 0])[None]
    for key, level in enumerate(moves, prompt):
        gains = weights[:, key].T[..., None, None] * excess[key][:, None]  # [key symbol, symbol asking, ...]
        sums = best[level.source] + gains[level.values[symbol]]
        best = _highest(sums, level.target)
    return sums


def _highest(rows: FloatArray, groups: IntArray) -> FloatArray:
    """[group, ...]"""
    index = torch.from_numpy(groups).long()[:, None].expand(-1, rows[0].size)
    flat = torch.from_numpy(rows).flatten(1)
    none = flat.new_full((groups.max() + 1, flat.shape[1]), -torch.inf)
    return none.scatter_reduce_(0, index, flat, "amax").numpy().reshape(-1, *rows.shape[1:])


def _roots(sums: FloatArray, levels: FloatArray) -> FloatArray:
    """[class, direction] at least the highest mean value in each class, from its `sums` [class, level, direction].

    That mean is the level at which the highest sum is 0. The highest sum is convex in the level and falls, so the
    chord between two levels lies above it, and crosses 0 no earlier.
    """
    upper = np.clip((sums > 0).sum(1, keepdims=True), 1, LEVELS - 1)
    above, below = (np.take_along_axis(sums, place, 1)[:, 0] for place in (upper - 1, upper))
    part = np.divide(above, above - below, out=np.zeros_like(above), where=above > 0)
    return levels[0] + (levels[1] - levels[0]) * (upper[:, 0] - 1 + part)
