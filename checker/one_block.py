"""Bounds over all live words, for a model of one block.

Every live word has a length and a last move, and the certificate must have a case for each such pair. A case
gives axes, and a tree that splits its words by the symbol at a position, or its box of reads in half. Any axes
and any tree cover all the words, so we only have to bound the margin at each leaf.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cachestate.checker.statement import Rejected, Statement
from cachestate.transformer.bounds import Box, Floats, least_margin, position_table

PAD = 1e-9


def bounded_margins(statement: Statement) -> list[float]:
    network, claims = statement.network, statement.claims
    if (
        len(network.blocks) != 1
        or network.config.attention_dir != "causal"
        or statement.suffix
        or claims.threshold is not None
    ):
        raise Rejected("its method is for one causal block, with no suffix and no threshold")
    table = position_table(network, statement.prompt, statement.symbols, statement.length)
    cases = {(case["length"], case["state"], case["symbol"]): case for case in statement.cases}
    states, least = {claims.start}, []
    for length in range(1, statement.length + 1):
        moves, margins = [(state, *move) for state in states for move in statement.moves(state)], [np.inf]
        for state, symbol, _ in moves:
            if (length, state, symbol) not in cases:
                raise Rejected(
                    f"it has no case for words of length {length} that leave state {state} on symbol {symbol}"
                )
            margins += _leaf_margins(statement, table, cases[length, state, symbol])
        least.append(float(np.min(margins)))
        states = {target for _, _, target in moves}
    return least


def _leaf_margins(statement: Statement, table: tuple[Floats, ...], case: dict[str, Any]) -> Iterator[float]:
    (x, queries, keys, values), claims, symbol = table, statement.claims, case["symbol"]
    start, last = len(statement.prompt), len(statement.prompt) + case["length"] - 1
    scores = np.einsum("hpsd,hd->hps", keys[:, : last + 1], queries[:, last, symbol])
    weights = np.exp(scores - scores.max((1, 2), keepdims=True))
    axes, always = Box.frame(np.array(case["axes"], float)), [*range(start), last]
    if not (weights.min() > 1e-290 and np.isfinite(axes).all() and axes.shape[::2] == values.shape[::3]):
        raise Rejected("the attention weights underflow, or the axes do not fit the heads")
    size, conditions, splits = (
        axes[..., 0].size,
        claims.conditions(claims.delta[case["state"], symbol]),
        iter(case["splits"]),
    )
    everything = Box(axes, np.full(size, -np.inf), np.full(size, np.inf), np.zeros(size, bool))
    stack = [(np.ones((last - start, len(statement.symbols)), bool), everything, True)]
    while stack:
        allowed, box, fresh = stack.pop()

        def highest(directions: Floats, allowed: np.ndarray = allowed) -> Floats:
            along = np.einsum("hnd,hpsd->pshn", directions @ axes, values[:, : last + 1])
            terms = np.stack(np.broadcast_arrays(along, 1.0), -1) * weights.transpose(1, 2, 0)[..., None, None]
            return _highest_mean(statement, terms[start:last], terms[always, symbol].sum(0), allowed, case["state"])

        shrunk = box.within(highest) if fresh else box
        kind, place = next(splits, None) or ("leaf", 0)
        if shrunk is None:
            continue
        if kind == "axis":
            stack += [(allowed, half, False) for half in shrunk.halves(place)[::-1]]
        elif kind == "position":
            for only in np.eye(len(statement.symbols), dtype=bool)[::-1]:
                stack.append((np.where(np.arange(len(allowed))[:, None] == place, only, allowed), shrunk, True))
        else:
            yield least_margin(statement.network, x[last, symbol], shrunk, conditions, highest)


def _highest_mean(statement: Statement, terms: Floats, fixed: Floats, allowed: np.ndarray, end: int) -> Floats:
    """A number that no word's weighted mean exceeds, for each head and direction.

    `terms` [position, symbol, head, direction, 2] holds weight times value, and weight. No mean exceeds `level` if
    no word has a positive sum of weight * (value - level); the word with the highest sum is found position by
    position. While that sum is positive, its mean is the next level to try.
    """
    level = np.full(fixed.shape[:-1], -1e6)
    while True:
        best = {statement.claims.start: np.concatenate([fixed, (fixed[..., 0] - level * fixed[..., 1])[..., None]], -1)}
        for step, may in zip(np.concatenate([terms, (terms[..., 0] - level * terms[..., 1])[..., None]], -1), allowed):
            before, best = best, {}
            for state, sums in before.items():
                for symbol, target in statement.moves(state):
                    if may[symbol]:
                        new = sums + step[symbol]
                        best[target] = (
                            np.where(new[..., 2:] > best[target][..., 2:], new, best[target]) if target in best else new
                        )
        if end not in best:
            return np.full_like(level, -np.inf)
        if not (higher := best[end][..., 2] > 0).any():
            return level
        mean = np.maximum(best[end][..., 0] / best[end][..., 1], level)
        level = np.where(higher, mean + PAD * (1 + np.abs(mean)), level)
