"""One batch after another of live words, held against an automaton. Nothing is kept of a word that agrees.

Heads that end in one state have the same live tails, so a batch is some heads of one state with all their tails.
Words, logits and comparisons stay on the runner's device. Only the least slack of each tail comes back, and the few
words that are close calls or wrong.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import label_numbers
from cachestate.automata.viterbi import Moves
from cachestate.base.arrays import IntArray, ints
from cachestate.base.budget import Budget
from cachestate.base.pools import evaluating
from cachestate.question.fast.scout import Scout
from cachestate.question.heads import Heads
from cachestate.question.judge import Judge, judge_for
from cachestate.question.tails import Tails

Symbols = tuple[int, ...]


@dataclass(frozen=True)
class Batch:
    state: int
    first: int  # the numbers of its heads
    end: int
    depth: int  # of its tails


@dataclass(frozen=True)
class Closest:
    """The word of one length with the least margin."""

    margin: float
    word: Symbols
    quick_logits: tuple[float, ...] | None = field(compare=False)  # None if the margin is the own pass's already

    def __lt__(self, other: Closest) -> bool:
        return (self.margin, self.word) < (other.margin, other.word)


@dataclass(frozen=True)
class Wrong:
    """All the wrong words of the least length at which there are any."""

    first: Symbols
    counts: np.ndarray  # [state] in which they end

    def joined(self, other: Wrong | None) -> Wrong:
        if other is None or len(other.first) != len(self.first):
            return self if other is None or len(self.first) < len(other.first) else other
        return Wrong(min(self.first, other.first), self.counts + other.counts)


@dataclass
class Findings:
    closest: dict[int, Closest] = field(default_factory=dict)  # by length, short of the wrong words'
    wrong: Wrong | None = None
    rechecking: float = 0.0  # work
    ties: frozenset[int] = frozenset()  # the scout's, which in another process is a copy

    def add(self, other: Findings) -> None:
        self.closest |= {size: min(own, self.closest.get(size, own)) for size, own in other.closest.items()}
        self.wrong = other.wrong if self.wrong is None else self.wrong.joined(other.wrong)
        self.rechecking += other.rechecking
        self.ties |= other.ties


@dataclass
class Walk:
    """It can be sent to another process, and called there."""

    scout: Scout
    automaton: Automaton  # with the readout's own labels
    moves: Moves
    head_length: int
    covered: int  # words of up to this length are known to agree; at least `head_length`
    tails: dict[tuple[int, int], Tails] = field(default_factory=dict)  # the latest, by state and depth

    @cached_property
    def heads(self) -> Heads:
        return Heads(self.moves, self.head_length, self.scout.quick.device)

    @cached_property
    def judge(self) -> Judge:
        return judge_for(self.scout.exact.question, self.automaton, self.scout.quick.device)

    def __call__(self, batches: Sequence[Batch]) -> Findings:
        found = Findings()
        with evaluating(), self.scout.working():
            for batch in batches:
                key = batch.state, batch.depth
                tails = self.tails.get(key) or Tails.along(self.moves, *key)
                self.tails = {key: tails}
                if len(tails):
                    found.add(_Comparison(self, self.heads.spelt(batch.first, batch.end), tails).findings())
        found.ties = frozenset(self.scout.ties)
        return found


class _Comparison:
    def __init__(self, walk: Walk, heads: Tensor, tails: Tails) -> None:
        self.walk, self.heads, self.tails = walk, heads, tails
        self.logits = walk.scout.quick.tail_logits(heads, tails)
        self.budget = Budget(0.0)
        self.slack = self.logits.new_zeros(self.logits.shape[:2])  # where anything overflows, all is in doubt
        if self.logits.sum().isfinite() or self.logits.isfinite().all():
            self.slack = walk.judge.slack(self.logits, torch.from_numpy(tails.state).to(heads))

    def findings(self) -> Findings:
        found, least = Findings(), self.slack.amin(0).cpu().numpy()
        clear = []  # for each length without a close call, the node with the least slack
        for depth in range(self.walk.covered - self.walk.head_length + 1, int(self.tails.lengths[-1]) + 1):
            level = self.tails.level(depth)
            if least[level].min() > self.walk.scout.threshold:
                clear.append(level.start + int(least[level].argmin()))
            else:
                found.add(self.looked_into(depth))
            if found.wrong is not None:
                break
        found.add(self.closest_of(clear, least))
        found.rechecking = -self.budget.work
        return found

    def closest_of(self, nodes: list[int], least: np.ndarray) -> Findings:
        rows = self.slack[:, nodes].argmin(0)
        heads, logits = self.heads[rows].tolist(), self.logits[rows, nodes].tolist()
        found = Findings()
        for node, head, own in zip(nodes, heads, logits):
            word = (*head, *self.tails.words[node, : self.tails.lengths[node]].tolist())
            found.closest[len(word)] = Closest(float(least[node]), word, tuple(own))
        return found

    def looked_into(self, depth: int) -> Findings:
        """A length with words that are wrong, or may be."""
        scout, level = self.walk.scout, self.tails.level(depth)
        rows, nodes = (self.slack[:, level] <= scout.threshold).nonzero().T
        nodes = nodes + level.start
        slack, nodes_here = self.slack[rows, nodes].double().cpu().numpy(), nodes.cpu().numpy()
        words = ints(np.hstack([self.heads[rows].cpu().numpy(), self.tails.words[nodes_here, :depth]]))
        states, is_wrong = self.tails.state[nodes_here], slack < -scout.threshold
        if len(doubted := np.flatnonzero(~is_wrong)):
            true = scout.recheck(words[doubted], self.logits[rows, nodes][torch.from_numpy(doubted)], self.budget)
            is_wrong[doubted], slack[doubted] = self.verdicts(true, states[doubted])
        if is_wrong.any():
            counts = np.bincount(states[is_wrong], minlength=len(self.walk.moves.delta))
            return Findings(wrong=Wrong(_first(words[is_wrong]), counts))
        closest = int(slack.argmin())
        return Findings({words.shape[1]: Closest(float(slack[closest]), tuple(words[closest].tolist()), None)})

    def verdicts(self, logits: Tensor, states: IntArray) -> tuple[np.ndarray, np.ndarray]:
        """[word] whether it is wrong, and its margin. The readout itself decides, since it has a rule for ties."""
        reading = self.walk.scout.exact.question.readout.read(logits)
        claimed = label_numbers(self.walk.automaton, reading.names)[states]
        is_free = self.walk.judge.is_free.cpu().numpy()[states]
        return (claimed != reading.label) & ~is_free, np.where(is_free, math.inf, reading.margin)


def _first(words: IntArray) -> Symbols:
    for position in range(words.shape[1]):
        words = words[words[:, position] == words[:, position].min()]
    return tuple(words[0].tolist())
