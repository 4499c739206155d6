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
from cachestate.backends.backend import Backend
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.util.arrays import IntArray, ints
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.comparators import Comparator, comparator_for
from cachestate.verification.exhaustive.prefixes import LivePrefixes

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
    work: float = 0.0  # that the backend has charged
    ties: frozenset[int] = frozenset()  # the scout's, which in another process is a copy

    def add(self, other: Findings) -> None:
        self.closest |= {size: min(own, self.closest.get(size, own)) for size, own in other.closest.items()}
        self.wrong = other.wrong if self.wrong is None else self.wrong.joined(other.wrong)
        self.work += other.work
        self.ties |= other.ties


@dataclass
class BatchComparison:
    """It can be sent to another process, and called there."""

    backend: Backend
    automaton: Automaton  # with the readout's own labels
    moves: Moves
    prefix_length: int
    covered: int  # words of up to this length are known to agree; at least `head_length`
    suffixes: dict[tuple[int, int], SuffixTrie] = field(default_factory=dict)  # the latest, by state and depth

    @cached_property
    def prefixes(self) -> LivePrefixes:
        return LivePrefixes(self.moves, self.prefix_length, self.backend.device)

    @cached_property
    def comparator(self) -> Comparator:
        return comparator_for(self.backend.task, self.automaton.labels, self.backend.device)

    def __call__(self, batches: Sequence[Batch]) -> Findings:
        found = Findings()
        with evaluating(), self.backend.working():
            for batch in batches:
                key = batch.state, batch.depth
                suffixes = self.suffixes.get(key) or SuffixTrie.along(self.moves, *key)
                self.suffixes = {key: suffixes}
                if len(suffixes):
                    found.add(_Comparison(self, self.prefixes.spelt(batch.first, batch.end), suffixes).findings())
        found.ties = self.backend.ties
        return found


class _Comparison:
    def __init__(self, walk: BatchComparison, prefixes: Tensor, suffixes: SuffixTrie) -> None:
        self.walk, self.prefixes, self.suffixes = walk, prefixes, suffixes
        self.budget = Budget(0.0)  # which only counts the work
        self.logits = walk.backend.trie_logits(prefixes, suffixes, self.budget)
        self.signed_margin = self.logits.new_zeros(self.logits.shape[:2])  # where anything overflows, all is in doubt
        if self.logits.sum().isfinite() or self.logits.isfinite().all():
            self.signed_margin = walk.comparator.signed_margin(
                self.logits, torch.from_numpy(suffixes.state).to(prefixes)
            )

    def findings(self) -> Findings:
        found, least = Findings(), self.signed_margin.amin(0).cpu().numpy()
        clear = []  # for each length without a close call, the node with the least slack
        for depth in range(self.walk.covered - self.walk.prefix_length + 1, int(self.suffixes.lengths[-1]) + 1):
            level = self.suffixes.level(depth)
            if least[level].min() > self.walk.backend.threshold:
                clear.append(level.start + int(least[level].argmin()))
            else:
                found.add(self.looked_into(depth))
            if found.wrong is not None:
                break
        found.add(self.closest_of(clear, least))
        found.work = -self.budget.work
        return found

    def closest_of(self, nodes: list[int], least: np.ndarray) -> Findings:
        rows = self.signed_margin[:, nodes].argmin(0)
        prefixes, logits = self.prefixes[rows].tolist(), self.logits[rows, nodes].tolist()
        found = Findings()
        for node, prefix, own in zip(nodes, prefixes, logits):
            word = (*prefix, *self.suffixes.words[node, : self.suffixes.lengths[node]].tolist())
            found.closest[len(word)] = Closest(float(least[node]), word, tuple(own))
        return found

    def looked_into(self, depth: int) -> Findings:
        """A length with words that are wrong, or may be."""
        backend, level = self.walk.backend, self.suffixes.level(depth)
        rows, nodes = (self.signed_margin[:, level] <= backend.threshold).nonzero().T
        nodes = nodes + level.start
        signed_margin, nodes_here = self.signed_margin[rows, nodes].double().cpu().numpy(), nodes.cpu().numpy()
        words = ints(np.hstack([self.prefixes[rows].cpu().numpy(), self.suffixes.words[nodes_here, :depth]]))
        states, is_wrong = self.suffixes.state[nodes_here], signed_margin < -backend.threshold
        if len(doubted := np.flatnonzero(~is_wrong)):
            true = backend.recheck(words[doubted], self.logits[rows, nodes][torch.from_numpy(doubted)], self.budget)
            is_wrong[doubted], signed_margin[doubted] = self.verdicts(true, states[doubted])
        if is_wrong.any():
            counts = np.bincount(states[is_wrong], minlength=len(self.walk.moves.delta))
            return Findings(wrong=Wrong(_first(words[is_wrong]), counts))
        closest = int(signed_margin.argmin())
        return Findings({words.shape[1]: Closest(float(signed_margin[closest]), tuple(words[closest].tolist()), None)})

    def verdicts(self, logits: Tensor, states: IntArray) -> tuple[np.ndarray, np.ndarray]:
        """[word] whether it is wrong, and its margin. The readout itself decides, since it has a rule for ties."""
        reading = self.walk.backend.task.readout.read(logits)
        claimed = label_numbers(self.walk.automaton.labels, reading.names)[states]
        is_free = self.walk.comparator.is_free.cpu().numpy()[states]
        return (claimed != reading.label) & ~is_free, np.where(is_free, math.inf, reading.margin)


def _first(words: IntArray) -> Symbols:
    for position in range(words.shape[1]):
        words = words[words[:, position] == words[:, position].min()]
    return tuple(words[0].tolist())
