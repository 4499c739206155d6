"""Analyse a head of the first block from its weights alone, with results that hold on all words.

In the first block, attention scores and values depend only on positions and symbols, so a head is a finite table. The
table says where the head attends. It also bounds how much the head's *write* (its output to the residual stream) can
vary within a *class*: the words that agree in length, last symbol and the values of some *terms*, which are features of
a prefix such as a count.

The bound is by fractional programming. Along one axis, the write is a weighted mean of values. That mean is at most a
threshold m exactly if sum(weight * (value - m)) <= 0. The sum is additive over positions, so its maximum over a class
is a longest path through the automaton that computes the terms, which dynamic programming finds. `unroll` gives that
automaton's transitions, or *moves*, at each position, and stops early if a position has too many *nodes* (states). A
move has a `source` and a `target` node, and `values`, the value of each term after it.

The *backend* holds the model's `network` and its `task`, which gives the alphabet and the *prompt*: the fixed tokens
before every word.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cachestate.automata.layered.rows import number_rows  # gives equal rows the same `number`
from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.head_formulas.attention import Attention, attention_bias
from cachestate.interpret.head_formulas.candidates import Terms
from cachestate.interpret.head_formulas.evaluation import Moves, unroll
from cachestate.interpret.head_formulas.terms import Symbol
from cachestate.util.arrays import BoolArray, FloatArray, IntArray
from cachestate.util.budget import Budget

MAX_SCORES = 4_000_000  # the most entries in a table
THRESHOLDS = 9  # values of m at which the sums are maximised; between two of them, the bound interpolates linearly
MAX_SUMS = 1e8  # the most sums for one bound, which take about half a second
WORK_PER_SUM = 200  # in the budget's unit, about one multiplication
MAX_SCORE_RANGE = 600  # if scores lie further apart, an attention weight could underflow
ROUNDING = 1e-9  # this share of the values' range is added to a bound, to cover rounding error


@dataclass(frozen=True)
class HeadTable:
    """A first-block head's attention scores and values, for every position and symbol.

    The prompt's tokens come first among the key positions. Their entries are the same for every key symbol.
    """

    scores: FloatArray  # [position, symbol, key position, key symbol]; -inf where attention is masked
    values: FloatArray  # [key position, key symbol, axis] each value's write, centred, on orthonormal residual axes

    @staticmethod
    def of(backend: ReferenceBackend, head: int, length: int) -> HeadTable | None:
        """Tabulate a head for words of up to `length` symbols. Return None if the table would be too large."""
        block, symbols, prompt = backend.network.blocks[0], len(backend.task.alphabet), len(backend.task.tokens.prompt)
        if length * (prompt + length) * symbols**2 > MAX_SCORES:
            return None
        # Each symbol is repeated `length` times after the prompt, which puts it at every position.
        tokens = backend.prompted(np.arange(symbols, dtype=np.int32)[:, None].repeat(length, 1))
        positions = torch.arange(prompt + length, device=backend.device)
        queries, keys, values = block.project(backend.network.embed(tokens, positions), positions)
        kv_head = head * block.kv_heads // block.heads
        scores = torch.einsum("aid,bjd->iajb", queries[:, head], keys[:, kv_head]) / block.d_head**0.5
        added = attention_bias(block, head, positions)  # [query, key] the mask, and any positional bias on the scores
        written = values[:, kv_head].transpose(0, 1) @ block.out.weight.unflatten(0, (block.heads, -1))[head]
        written = written - written.mean((0, 1))
        axes = torch.linalg.svd(written.flatten(0, 1), full_matrices=False)[2][: values.shape[-1]]
        return HeadTable((scores + added[:, None, :, None])[prompt:].cpu().numpy(), (written @ axes.T).cpu().numpy())

    @property
    def prompt(self) -> int:
        """The number of tokens in the prompt."""
        return len(self.values) - len(self.scores)

    def attention(self) -> Attention:
        """Rank query-key offsets, positions and symbols by attention, as if each position held every symbol at once."""
        shares = torch.from_numpy(self.scores[:, :, self.prompt :]).flatten(2).softmax(2).mean(1)
        return Attention.of(shares.unflatten(1, (len(self.scores), -1)))


def bound(
    table: HeadTable, symbol: Symbol, terms: Terms, delta: IntArray, live: BoolArray, budget: Budget
) -> dict[str, Any] | None:
    """Bound the radius of a ball that holds all of the head's writes in any one class.

    `symbol` is the term for the current symbol. `delta` is the transition table of the model's automaton, and only
    words that stay in its `live` states, those outside its rejecting sink, count. The bound uses as many leading
    `terms` as `MAX_SUMS` allows. It then also holds for all the terms, whose classes are smaller.

    Returns:
        A dictionary with "terms" (how many were used), "radius", and "radius_without" (the radius with no terms).
        None if even one term is too expensive, or if the scores span more than `MAX_SCORE_RANGE`.
    """
    length, symbols = table.scores.shape[:2]
    if np.ptp(table.scores[np.isfinite(table.scores)]) > MAX_SCORE_RANGE:
        return None
    if live.all():  # the automaton excludes no word, so its states would only multiply the nodes
        delta, live = np.zeros((1, symbols), np.int32), live[:1]
    sums_per_node = length**2 * symbols**2 * THRESHOLDS * table.values.shape[2]
    for size in range(len(terms), 0, -1):
        moves = list(unroll([symbol, *terms[:size]], delta, live, length, int(MAX_SUMS / sums_per_node)))
        if len(moves) == length:
            plain = list(unroll([symbol], delta, live, length, len(delta) * symbols))
            radius, without = (
                _radius(table, symbol, terms[:size], moves, budget),
                _radius(table, symbol, (), plain, budget),
            )
            return {"terms": size, "radius": radius, "radius_without": without}
    return None


def _radius(table: HeadTable, symbol: Symbol, terms: Terms, moves: Sequence[Moves], budget: Budget) -> float:
    """Return half the longest diagonal of any class's bounding box, over all positions."""
    values = np.concatenate([table.values, -table.values], 2)  # two directions per axis, for upper and lower bounds
    thresholds = np.linspace(values.min((0, 1)), values.max((0, 1)), THRESHOLDS)  # [threshold, direction]
    widest = 0.0
    for position, last in enumerate(moves):
        budget.check_time()
        scores = table.scores[position]
        weights = np.exp(scores - scores.max((1, 2), keepdims=True))  # [query symbol, key position, key symbol]
        sums = _highest_sums(weights, values[:, :, None] - thresholds, table.prompt, moves[: position + 1], symbol)
        budget.spend(WORK_PER_SUM * sums.size * position)
        query_sums = sums[np.arange(len(sums)), last.values[symbol]]
        classes = number_rows(np.column_stack([last.values[term] for term in (symbol, *terms)])).number
        highest_means = _roots(_highest(query_sums, classes), thresholds)
        sides = highest_means.reshape(classes.max() + 1, 2, -1).sum(1)  # [class, axis] the sides of its bounding box
        widest = max(widest, float(np.linalg.norm(sides, axis=1).max()) / 2)
    return widest + ROUNDING * float(np.ptp(values))


def _highest_sums(
    weights: FloatArray, excess: FloatArray, prompt: int, moves: Sequence[Moves], symbol: Symbol
) -> FloatArray:
    """Return the maximum of sum(weight * (value - threshold)) over the paths that end in each move of `moves[-1]`.

    `excess` [key position, key symbol, threshold, direction] is value - threshold. The result has the shape [last move,
    query symbol, threshold, direction].
    """
    best = np.einsum("aj,jld->ald", weights[:, :prompt, 0], excess[:prompt, 0])[None]
    for key, step in enumerate(moves, prompt):
        gains = weights[:, key].T[..., None, None] * excess[key][:, None]  # [key symbol, query symbol, ...]
        sums = best[step.source] + gains[step.values[symbol]]
        best = _highest(sums, step.target)
    return sums


def _highest(rows: FloatArray, groups: IntArray) -> FloatArray:
    """Return the elementwise maximum [group, ...] of the rows in each group."""
    index = torch.from_numpy(groups).long()[:, None].expand(-1, rows[0].size)
    flat = torch.from_numpy(rows).flatten(1)
    none = flat.new_full((groups.max() + 1, flat.shape[1]), -torch.inf)
    return none.scatter_reduce_(0, index, flat, "amax").numpy().reshape(-1, *rows.shape[1:])


def _roots(sums: FloatArray, thresholds: FloatArray) -> FloatArray:
    """Bound the highest mean [class, direction] from above, given the highest `sums` [class, threshold, direction].

    That mean is the threshold at which the highest sum is 0. The highest sum is convex and decreasing in the threshold,
    so the chord between two thresholds lies above it, and crosses 0 no earlier.
    """
    upper = np.clip((sums > 0).sum(1, keepdims=True), 1, THRESHOLDS - 1)
    above, below = (np.take_along_axis(sums, index, 1)[:, 0] for index in (upper - 1, upper))
    part = np.divide(above, above - below, out=np.zeros_like(above), where=above > 0)
    return thresholds[0] + (thresholds[1] - thresholds[0]) * (upper[:, 0] - 1 + part)
