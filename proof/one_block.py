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
from cachestate.proof.cases import Case, Region, Split, batch_size, least_margins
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
WORK_PER_CASE, WORK_PER_BATCH, WORK_PER_SPLIT, WORK_PER_EXTREMES = 3e7, 1e8, 1e7, 2e7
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
    step = batch_size(runner.network)
    with budget.bar("proving", sum(map(len, waiting.values())), "case") as bar:
        for effort in efforts:
            groups = [
                (size, moves[n : n + step]) for size, moves in waiting.items() for n in range(0, len(moves), step)
            ]
            for size, moves in groups:
                if budget.is_spent() or (suspect is not None and size >= len(suspect)):
                    break
                searches = []
                for move in moves:
                    with suppress(Unbounded):
                        searches.append(_Search(runner, entries, conditions, (size, *move), budget))
                with suppress(Unbounded):
                    _work_on(searches, effort, step, budget)
                for search in searches:
                    if search.failing is not None:
                        suspect = runner.question.spelt([*search.failing, search.place[2]])
                    elif search.is_settled:
                        waiting[size].remove(search.place[1:])
                        least[size] = min(least[size], search.least)
                        hints.append(Hint(*search.place, search.leading, search.root.preorder()))
                        bar.update()
    return Bounded({size: least[size] for size, moves in waiting.items() if not moves}, hints, suspect)


def _work_on(searches: Sequence[_Search], effort: int, step: int, budget: Budget) -> None:
    """Bounds the open regions of several cases together, until each is settled, hopeless or past its effort."""
    while not budget.is_spent() and all(search.failing is None for search in searches):
        active = [search for search in searches if search.open and search.regions <= effort and not search.is_hopeless]
        if not active:
            return
        taken = [(search, node) for search in active for node in search.open[-(step // len(active)) :]]
        budget.spend(WORK_PER_BATCH + len(taken) * active[0].region_work)
        margins = least_margins([(search.case, node.region) for search, node in taken if node.region], NEAR_TIE)
        for search in active:
            search.take([(node, margin) for (own, node), margin in zip(taken, margins) if own is search])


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
        self.runner, self.conditions, self.place, self.budget = runner, conditions, place, budget
        self.leading = np.zeros((0, 0, 0))
        self.extremes: list[IntArray] = []  # words met since the last look at their margins
        self.failing: list[int] | None = None  # a word with a negative margin, without its last symbol
        self.is_hopeless = False  # a word is a near tie, or worse
        self.least = np.inf  # of the regions that are proved
        self.regions = 1
        budget.spend(WORK_PER_CASE)
        self.case = Case.of(runner.network, entries, conditions, place, self.fit_axes, self.meet)
        self.root = _Node(self.case.whole())
        self.open = [self.root] if self.root.region is not None else []  # a stack

    @property
    def is_settled(self) -> bool:
        return not self.open

    @property
    def region_work(self) -> float:
        """Each generator goes through the weights, as a token would."""
        return 3 * len(self.case.joint_axes) * self.runner.cost.row_work(1, 1)

    def take(self, bounded: Sequence[tuple[_Node, float]]) -> None:
        """The margins of the topmost open regions. Those that are not proved give way to their parts."""
        loose = [node for node, margin in bounded if not margin > NEAR_TIE]
        if loose:
            self.look_at_extremes()
        if self.is_hopeless:
            return
        self.extremes.clear()
        self.least = min([self.least, *(float(margin) for _, margin in bounded if margin > NEAR_TIE)])
        for node in loose:
            assert node.region is not None
            node.split = self.choose_split(self.case, node.region)
            node.parts = [_Node(part) for part in self.case.parts(node.region, node.split)]
            self.regions += len(node.parts)
        self.open[-len(bounded) :] = [part for node in loose for part in node.parts if part.region is not None]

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

    def look_at_extremes(self) -> None:
        """That is where a flaw shows first."""
        if not self.extremes:
            return
        words = np.concatenate(self.extremes)
        margins = self.case.true_margins(words)
        self.is_hopeless = not margins.min() > NEAR_TIE
        if margins.min() < 0:
            self.failing = words[margins.argmin()].tolist()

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
