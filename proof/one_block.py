"""Branch and bound over all live words, for a model of one block.

`cases.py` bounds the margin over a region of words. Where the bound is too loose, the region is split: by the
symbol at one position if that position matters much, and else by halving its box.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from cachestate.automata.moore import Word
from cachestate.base.arrays import FloatArray, IntArray
from cachestate.base.budget import Budget
from cachestate.proof.cases import Case, Region, Split
from cachestate.proof.certificate import Hint
from cachestate.proof.domains.reads import Entries, Reads, Unbounded
from cachestate.question.conditions import Conditions
from cachestate.question.readout import NEAR_TIE
from cachestate.question.runner import Reference

EFFORTS = (30, 1000, 100_000)  # regions for a case, in each round over those still open: easy cases all come first
LEADING = 12  # axes that are fitted to the reads, and stored; the others only complete them
AXIS_WORDS = 48  # that the axes are fitted to: a few for each axis
AXIS_DECIMALS = 4  # which keeps a certificate small; any axes are sound
FEW_WORDS = 64  # a region with no more is split by symbols, which must end, and not by halves
TELLING = 0.1  # a position is split if it has this share of all positions' influence

# Measured, in the unit of `base/budget.py`. Small models spend nearly all of their time in calls, not in arithmetic.
WORK_PER_CASE, WORK_PER_BATCH, WORK_PER_SPLIT, WORK_PER_EXTREMES = 5e7, 1e8, 1e7, 2e7
VITERBI_ROUNDS = 4  # that Dinkelbach's iteration usually takes


@dataclass(frozen=True)
class Bounded:
    margins: dict[int, float]  # for each length at which all cases are settled
    hints: list[Hint]
    suspect: Word | None  # the shortest word met that breaks its conditions


def prove(
    runner: Reference, conditions: Conditions, length: int, budget: Budget, efforts: Sequence[int] = EFFORTS
) -> Bounded:
    """For a runner that `has_cases`. Short lengths come first, and none past a word that fails."""
    entries = Entries.of(runner.network, runner.question, length)
    waiting = dict(enumerate(conditions.moves.last_moves(length), 1))
    least = dict.fromkeys(waiting, np.inf)
    hints = []
    suspect: Word | None = None
    with budget.bar("proving", sum(map(len, waiting.values())), "case") as bar:
        for effort in efforts:
            for place in [(size, *move) for size, moves in waiting.items() for move in moves]:
                size, state, symbol = place
                if budget.is_spent() or (suspect is not None and size >= len(suspect)):
                    break
                search = _Search(runner, entries, conditions, place, budget)
                with suppress(Unbounded):
                    if settled := search.settle(effort):
                        margin, hint = settled
                        waiting[size].remove((state, symbol))
                        least[size] = min(least[size], margin)
                        hints.append(hint)
                        bar.update()
                if search.failing is not None:
                    suspect = runner.question.spelt([*search.failing, symbol])
    return Bounded({size: least[size] for size, moves in waiting.items() if not moves}, hints, suspect)


@dataclass
class _Node:
    region: Region | None
    split: Split | None = None
    parts: list[_Node] = field(default_factory=list)

    def preorder(self) -> tuple[Split | None, ...]:
        splits, stack = [], [self]
        while stack:
            node = stack.pop()
            splits.append(node.split)
            stack += reversed(node.parts)
        return tuple(splits)


class _Search:
    """One case."""

    def __init__(
        self, runner: Reference, entries: Entries, conditions: Conditions, place: tuple[int, int, int], budget: Budget
    ) -> None:
        self.runner, self.entries, self.conditions, self.place, self.budget = runner, entries, conditions, place, budget
        self.leading = np.zeros((0, 0, 0))
        self.extremes: list[IntArray] = []  # words met since the last look at their margins
        self.failing: list[int] | None = None  # a word with a negative margin, without its last symbol

    def settle(self, effort: int) -> tuple[float, Hint] | None:
        """A lower bound on the margin and the splits that give it, if they take at most `effort` regions."""
        self.budget.spend(WORK_PER_CASE)
        case = Case.of(self.runner.network, self.entries, self.conditions, self.place, self.fit_axes, self.meet)
        root = _Node(case.whole())
        stack = [root] if root.region is not None else []
        least, regions = np.inf, 1
        while stack:
            if regions > effort or self.budget.is_spent():
                return None
            batch, stack = stack[-case.batch :], stack[: -case.batch]
            self.budget.spend(WORK_PER_BATCH + len(batch) * self.region_work(case))
            margins = case.margins([node.region for node in batch if node.region is not None], NEAR_TIE)
            proved = margins > NEAR_TIE
            least = margins[proved].min(initial=least)
            if not proved.all() and self.is_hopeless(case):
                return None
            self.extremes.clear()
            for node in (node for node, done in zip(batch, proved) if not done):
                assert node.region is not None
                node.split = self.choose_split(case, node.region)
                node.parts = [_Node(part) for part in case.parts(node.region, node.split)]
                stack += [part for part in node.parts if part.region is not None]
                regions += len(node.parts)
        return float(least), Hint(*self.place, self.leading, root.preorder())

    def region_work(self, case: Case) -> float:
        """Each generator goes through the weights, as a token would."""
        generators = 3 * case.axes.shape[0] * case.axes.shape[1]
        return generators * self.runner.cost.row_work(1, 1)

    def meet(self, words: IntArray) -> None:
        self.budget.spend(WORK_PER_EXTREMES + VITERBI_ROUNDS * self.conditions.moves.work(*words.shape))
        self.extremes.append(words)

    def fit_axes(self, reads: Reads) -> FloatArray:
        """The principal axes of what random words read, each word leaning towards some symbols."""
        rng = np.random.default_rng(0)
        _, positions, symbols, size = reads.values.shape
        scores = rng.standard_normal((AXIS_WORDS, positions, symbols)) + rng.standard_normal((AXIS_WORDS, 1, symbols))
        words = reads.moves.best_words(scores, np.full(AXIS_WORDS, reads.state))[0]
        read = reads.on(words).swapaxes(0, 1)  # [head, word, d_value]
        principal = np.linalg.svd(read - read.mean(1, keepdims=True), full_matrices=False)[2]
        self.leading = principal[:, : min(LEADING, size)].round(AXIS_DECIMALS)
        return self.leading

    def is_hopeless(self, case: Case) -> bool:
        """Whether an extreme word is a near tie or worse. That is where a flaw shows first."""
        if not self.extremes:
            return False
        words = np.concatenate(self.extremes)
        margins = case.true_margins(words)
        if margins.min() < 0:
            self.failing = words[margins.argmin()].tolist()
        return not margins.min() > NEAR_TIE

    def choose_split(self, case: Case, region: Region) -> Split:
        """Whichever moves the residual stream most: the symbol at a position, or the read along an axis."""
        self.budget.spend(WORK_PER_SPLIT)
        reads, (heads, size, _) = case.reads, case.axes.shape
        out = self.runner.network.blocks[0].out.weight.numpy().reshape(heads, size, -1)
        widths = (region.high - region.low) * np.linalg.norm(case.axes @ out, axis=2).ravel()  # [head * axis]

        centre = np.einsum("ha,had->hd", (region.low + region.high).reshape(heads, size) / 2, case.axes)
        lightest = reads.fixed_weight + np.where(region.allowed, reads.weights, np.inf).min(2).sum(1)  # [head]
        share = reads.weights / (lightest[:, None, None] + reads.weights)  # about the most attention that it can get
        pulls = (share[..., None] * (reads.values - centre[:, None, None]) @ out[:, None]).sum(0)
        influence = np.linalg.norm(pulls - pulls.mean(1, keepdims=True), axis=2).max(1)  # [free position]
        influence *= region.allowed.sum(1) > 1

        few_words = np.log(region.allowed.sum(1)).sum() <= np.log(FEW_WORDS)
        telling = influence.max(initial=0) > min(TELLING * influence.sum(), widths.max() / 2)
        if influence.any() and (few_words or telling):
            return Split("position", int(influence.argmax()))
        return Split("axis", int(widths.argmax()))
