"""Branch and bound over all live words, for a model of one block.

A *case* is a length and a last move. Its words are the paths of the automaton unrolled, and what a head reads
along any direction is a ratio of two sums over a path, whose extremes are found exactly. That gives a box,
and `transformer/bounds.py` bounds the margin over it. Where the bound is too loose, the case is split: by the
symbol at one position if that position matters much, and else by halving the box.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from cachestate.automata.levelled.rows import BoolArray, FloatArray, IntArray
from cachestate.extractor.budget import Budget
from cachestate.extractor.certify.viterbi import best_words, highest_ratios
from cachestate.extractor.result import NEAR_TIE
from cachestate.extractor.task import Task
from cachestate.transformer.bounds import Box, least_margin, position_table
from cachestate.transformer.claims import Claims

LEADING = 12  # axes that are fitted to the reads, and stored; the others only complete them
EFFORTS = (30, 1000, 100_000)  # boxes for a case, in each pass over those that are still open
TELLING = 0.1  # a position is split if it has this share of all positions' influence
MAX_SCORE_RANGE = 600  # past it the exponentials underflow


@dataclass
class Outcome:
    margins: dict[int, float] = field(default_factory=dict)  # of each length that is proved
    wrong: list[int] | None = None  # the shortest word found
    cases: list[dict[str, Any]] = field(default_factory=list)


def applies(task: Task, claims: Claims) -> bool:
    shape = len(task.network.blocks) == 1 and task.network.blocks[0].heads > 0
    return shape and task.causal and not task.suffix and claims.threshold is None and task.network.device.type == "cpu"


def prove(task: Task, claims: Claims, length: int, budget: Budget) -> Outcome:
    table = position_table(task.network, list(task.prompt), list(task.symbols), length)
    outcome, states, waiting = Outcome(), {claims.start} if claims.live[claims.start] else set(), {}
    for size in range(1, length + 1):
        waiting[size] = [
            (s, a) for s in sorted(states) for a, target in enumerate(claims.delta[s]) if claims.live[target]
        ]
        states = {int(claims.delta[move]) for move in waiting[size]}
    least = dict.fromkeys(waiting, np.inf)
    with budget.bar("certifying", sum(map(len, waiting.values())), "case") as bar:
        for effort in EFFORTS:
            for size, state, symbol in [(size, *move) for size, moves in waiting.items() for move in moves]:
                if budget.left < 0 or (outcome.wrong is not None and size >= len(outcome.wrong)):
                    break
                case = _Case(task, claims, table, size, state, symbol)
                if (margin := case.settle(effort, budget)) is not None:
                    waiting[size].remove((state, symbol))
                    least[size] = min(least[size], margin)
                    proof = {"axes": case.leading.tolist(), "splits": case.splits}
                    outcome.cases.append({"length": size, "state": state, "symbol": symbol, **proof})
                    bar.update()
                outcome.wrong = case.wrong or outcome.wrong
    outcome.margins = {size: least[size] for size, moves in waiting.items() if not moves}
    return outcome


class _Case:
    """The words of `length` symbols that end by leaving `state` on `symbol`."""

    def __init__(self, task: Task, claims: Claims, table: tuple[FloatArray, ...], length: int, state: int, symbol: int):
        self.network, self.claims, self.state, self.symbol = task.network, claims, state, symbol
        (x, queries, keys, values), start = table, len(task.prompt)
        last = start + length - 1
        scores = np.einsum("hpsd,hd->hps", keys[:, : last + 1], queries[:, last, symbol])
        self.in_range = np.ptp(scores, axis=(1, 2)).max() < MAX_SCORE_RANGE
        weights, always = np.exp(scores - scores.max((1, 2), keepdims=True)), [*range(start), last]
        self.weights, self.values = weights[:, start:last], values[:, start:last]  # [head, position, symbol, ...]
        self.fixed_weight = weights[:, always, symbol].sum(1)
        self.fixed_sum = np.einsum("hp,hpd->hd", weights[:, always, symbol], values[:, always, symbol])
        self.own, self.conditions = x[last, symbol], claims.conditions(claims.delta[state, symbol])
        self.splits: list[Any] = []  # in preorder: None for a leaf, ["axis", n] or ["position", n]
        self.wrong: list[int] | None = None
        self.extremes: list[IntArray] = []  # words met since the last look at their margins

    def settle(self, effort: int, budget: Budget) -> float | None:
        """A lower bound on the margin, if one is proved within `effort` boxes."""
        if not self.in_range:
            return None
        axes = self.fit_axes()
        everything, size = np.ones(self.weights.shape[1:], bool), axes.shape[0] * axes.shape[1]
        stack, least = (
            [(everything, Box(axes, np.full(size, -np.inf), np.full(size, np.inf), np.zeros(size, bool)), True)],
            np.inf,
        )
        while stack:
            if len(self.splits) >= effort or budget.left < 0:
                return None
            allowed, box, fresh = stack.pop()

            def highest(directions: FloatArray, allowed: BoolArray = allowed) -> FloatArray:
                return self.highest(directions @ axes, allowed)

            shrunk = box.within(highest) if fresh else box
            margin = (
                np.inf if shrunk is None else least_margin(self.network, self.own, shrunk, self.conditions, highest)
            )
            if shrunk is None or margin > NEAR_TIE:
                least = min(least, margin)
                self.splits.append(None)
                self.extremes.clear()
            elif self.lowest_met() <= NEAR_TIE:
                return None
            else:
                stack += self.split(allowed, shrunk)[::-1]
        return least

    def fit_axes(self) -> FloatArray:
        rng, size = np.random.default_rng(0), self.values.shape[-1]
        scores = rng.standard_normal((48, *self.weights.shape[1:])) + rng.standard_normal(
            (48, 1, self.weights.shape[2])
        )
        reads = self.reads(best_words(self.claims, scores, np.full(48, self.state))[0]).swapaxes(0, 1)
        principal = np.linalg.svd(reads - reads.mean(1, keepdims=True), full_matrices=False)[2]
        self.leading = principal[:, : min(LEADING, size)].round(4)
        return Box.frame(self.leading)

    def reads(self, words: IntArray) -> FloatArray:
        """[word, head, d_head] for the words without their last symbol."""
        taken = np.eye(self.weights.shape[2])[words].reshape(len(words), -1) * self.weights.reshape(
            len(self.weights), 1, -1
        )
        sums = taken @ self.values.reshape(len(taken), -1, self.values.shape[-1]) + self.fixed_sum[:, None]
        return (sums / (taken.sum(2) + self.fixed_weight[:, None])[..., None]).swapaxes(0, 1)

    def highest(self, directions: FloatArray, allowed: BoolArray) -> FloatArray:
        heads, count, size = directions.shape
        values = (directions @ self.values.reshape(heads, -1, size).swapaxes(1, 2)).reshape(
            heads * count, *allowed.shape
        )
        fixed = np.column_stack([(directions @ self.fixed_sum[..., None]).ravel(), self.fixed_weight.repeat(count)])
        words, bounds = highest_ratios(
            self.claims, np.where(allowed, self.weights, -1).repeat(count, 0), values, fixed, self.state
        )
        self.extremes.append(words[np.isfinite(bounds)])
        return bounds.reshape(heads, count)

    def lowest_met(self) -> float:
        """The true margin of the extreme words, which is where a flaw shows first."""
        if not self.extremes or not len(words := np.concatenate(self.extremes)):
            return np.inf
        self.extremes.clear()
        x = self.network.blocks[0].finish(torch.from_numpy(self.own), torch.from_numpy(self.reads(words)).flatten(1))
        margins = (self.network.unembed(x.expand(len(words), -1)).numpy() @ self.conditions.T).min(1)
        if margins.min() < 0:
            self.wrong = [*words[margins.argmin()].tolist(), self.symbol]
        return float(margins.min())

    def split(self, allowed: BoolArray, box: Box) -> list[tuple[BoolArray, Box, bool]]:
        heads, size, _ = box.axes.shape
        out = self.network.blocks[0].out.weight.numpy().reshape(heads, size, -1)
        centre = np.einsum("ha,had->hd", (box.low + box.high).reshape(heads, size) / 2, box.axes)
        total = self.fixed_weight + np.where(allowed, self.weights, np.inf).min(2).sum(1)
        share = self.weights / (total[:, None, None] + self.weights)
        pulls = (share[..., None] * (self.values - centre[:, None, None]) @ out[:, None]).sum(0)
        influence = np.linalg.norm(pulls - pulls.mean(1, keepdims=True), axis=2).max(1) * (allowed.sum(1) > 1)
        widths = (box.high - box.low) * np.linalg.norm(box.axes @ out, axis=2).ravel()
        if influence.any() and (influence.max() > TELLING * influence.sum() or 2 * influence.max() > widths.max()):
            position = int(influence.argmax())
            self.splits.append(["position", position])
            only = [
                np.where(np.arange(len(allowed))[:, None] == position, row, allowed)
                for row in np.eye(allowed.shape[1], dtype=bool)
            ]
            return [(mask, box, True) for mask in only]
        self.splits.append(["axis", int(widths.argmax())])
        return [(allowed, half, False) for half in box.halves(int(widths.argmax()))]
