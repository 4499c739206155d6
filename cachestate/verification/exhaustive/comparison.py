"""The inner loop of the exhaustive test: compares batches of words with an automaton, and keeps only a summary.

Only *live* words are run: those that have not entered the automaton's rejecting sink. Prefixes that end in the same
state have the same live suffixes, so a batch is some prefixes of one state, each with all of those suffixes.

A word's *signed margin*, or just *margin*, is the gap in logits between the label that the automaton expects and the
best other one. The word is *wrong* if the model gives it another label. The *backend* computes the logits, perhaps
approximately, and `backend.task.readout` turns them into labels. A *close call* is a word whose margin is within
`backend.threshold` of 0, so that rounding matters. It is *rechecked*: run again by the model's own forward pass.

Words, logits and margins stay on the backend's device. Only the smallest margin for each suffix is copied back, with
the few wrong words and close calls.

The suffixes are the *nodes* of a `SuffixTrie`, in order of length. `level(n)` is the slice of those of length n, and
`words`, `lengths` and `state` give each one's padded symbols, its length, and the automaton's state after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.machine import Automaton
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
    """A range of prefixes that end in `state`, each to be followed by all its live suffixes."""

    state: int
    first: int  # the range of the prefixes, as `LivePrefixes` numbers them
    end: int
    depth: int  # the maximum length of the suffixes


@dataclass(frozen=True)
class ClosestWord:
    """The word with the smallest margin among those of one length."""

    margin: float
    word: Symbols
    # The logits from the backend, which may be approximate, or None if the margin has been rechecked already.
    fast_logits: tuple[float, ...] | None = field(compare=False)

    def __lt__(self, other: ClosestWord) -> bool:
        return (self.margin, self.word) < (other.margin, other.word)


@dataclass(frozen=True)
class WrongWords:
    """A summary of the wrong words at the shortest length that has any."""

    first: Symbols  # the alphabetically first of them
    counts: np.ndarray  # [state] how many of them end in each state

    def joined(self, other: WrongWords | None) -> WrongWords:
        """Merge two summaries. If their lengths differ, the one for the shorter words is kept."""
        if other is None or len(other.first) != len(self.first):
            return self if other is None or len(self.first) < len(other.first) else other
        return WrongWords(min(self.first, other.first), self.counts + other.counts)


@dataclass
class Findings:
    """What one or more batches have shown."""

    # The word with the smallest margin at each length below that of the wrong words.
    closest: dict[int, ClosestWord] = field(default_factory=dict)
    wrong: WrongWords | None = None
    work: float = 0.0  # the backend's computation, in units of about one multiplication
    # The word lengths at which two labels are so nearly tied that two calls of the model gave different ones. They are
    # sent back because a worker process records them only in its own copy of the backend.
    ties: frozenset[int] = frozenset()

    def add(self, other: Findings) -> None:
        """Merge the findings of other batches into these."""
        self.closest |= {
            length: min(closest, self.closest.get(length, closest)) for length, closest in other.closest.items()
        }
        self.wrong = other.wrong if self.wrong is None else self.wrong.joined(other.wrong)
        self.work += other.work
        self.ties |= other.ties


@dataclass
class BatchComparison:
    """The job that a worker runs on each list of batches. It can be pickled and sent to another process."""

    backend: Backend
    automaton: Automaton  # with labels in the form that the readout produces
    moves: Moves  # its transitions and live states, as arrays
    prefix_length: int
    covered: int  # words of up to this length are known to agree; at least `prefix_length`
    # A cache of the latest trie, by state and depth.
    suffixes: dict[tuple[int, int], SuffixTrie] = field(default_factory=dict)

    @cached_property
    def prefixes(self) -> LivePrefixes:
        """All live words of `prefix_length` symbols."""
        return LivePrefixes(self.moves, self.prefix_length, self.backend.device)

    @cached_property
    def comparator(self) -> Comparator:
        """Computes signed margins against the automaton's labels, on the backend's device."""
        return comparator_for(self.backend.task, self.automaton.labels, self.backend.device)

    def __call__(self, batches: Sequence[Batch]) -> Findings:
        """Run the batches, and return their merged findings."""
        findings = Findings()
        with evaluating(), self.backend.working():  # turn off gradients, and keep idle threads from spinning
            for batch in batches:
                key = batch.state, batch.depth
                suffixes = self.suffixes.get(key) or SuffixTrie.along(self.moves, *key)
                self.suffixes = {key: suffixes}
                if len(suffixes):
                    findings.add(_Comparison(self, self.prefixes.words(batch.first, batch.end), suffixes).findings())
        findings.ties = self.backend.ties
        return findings


class _Comparison:
    """One batch's logits [prefix, suffix, output] and signed margins [prefix, suffix]."""

    def __init__(self, job: BatchComparison, prefixes: Tensor, suffixes: SuffixTrie) -> None:
        self.job, self.prefixes, self.suffixes = job, prefixes, suffixes
        self.budget = Budget(0.0)  # limits nothing; it falls below 0 by the work that is done
        self.logits = job.backend.trie_logits(prefixes, suffixes, self.budget)
        # If any logit has overflowed, all margins stay 0, so that every word is rechecked.
        self.signed_margin = self.logits.new_zeros(self.logits.shape[:2])
        if self.logits.sum().isfinite() or self.logits.isfinite().all():
            self.signed_margin = job.comparator.signed_margin(
                self.logits, torch.from_numpy(suffixes.state).to(prefixes)
            )

    def findings(self) -> Findings:
        """Go through the lengths past `job.covered`, up to the first with a wrong word."""
        findings, least = Findings(), self.signed_margin.amin(0).cpu().numpy()
        clear = []  # for each length without a close call, the suffix with the smallest margin
        for depth in range(self.job.covered - self.job.prefix_length + 1, int(self.suffixes.lengths[-1]) + 1):
            level = self.suffixes.level(depth)
            if least[level].min() > self.job.backend.threshold:
                clear.append(level.start + int(least[level].argmin()))
            else:
                findings.add(self.examine(depth))
            if findings.wrong is not None:
                break
        findings.add(self.closest_of(clear, least))
        findings.work = -self.budget.work
        return findings

    def closest_of(self, nodes: list[int], least: np.ndarray) -> Findings:
        """Return the word with the smallest margin for each suffix in `nodes`. `least` [suffix] is that margin."""
        rows = self.signed_margin[:, nodes].argmin(0)
        prefixes, logits = self.prefixes[rows].tolist(), self.logits[rows, nodes].tolist()
        findings = Findings()
        for node, prefix, word_logits in zip(nodes, prefixes, logits):
            word = (*prefix, *self.suffixes.words[node, : self.suffixes.lengths[node]].tolist())
            findings.closest[len(word)] = ClosestWord(float(least[node]), word, tuple(word_logits))
        return findings

    def examine(self, depth: int) -> Findings:
        """Examine a suffix length at which some words are wrong or are close calls, and recheck the close calls."""
        backend, level = self.job.backend, self.suffixes.level(depth)
        rows, nodes = (self.signed_margin[:, level] <= backend.threshold).nonzero().T
        nodes = nodes + level.start
        signed_margin, nodes_on_cpu = self.signed_margin[rows, nodes].double().cpu().numpy(), nodes.cpu().numpy()
        words = ints(np.hstack([self.prefixes[rows].cpu().numpy(), self.suffixes.words[nodes_on_cpu, :depth]]))
        states, is_wrong = self.suffixes.state[nodes_on_cpu], signed_margin < -backend.threshold
        if len(close_calls := np.flatnonzero(~is_wrong)):
            rechecked = backend.recheck(
                words[close_calls], self.logits[rows, nodes][torch.from_numpy(close_calls)], self.budget
            )
            # `verdicts` gives whether each word is wrong, and its margin, from the rechecked logits.
            is_wrong[close_calls], signed_margin[close_calls] = self.job.comparator.verdicts(
                rechecked, states[close_calls]
            )
        if is_wrong.any():
            counts = np.bincount(states[is_wrong], minlength=len(self.job.moves.delta))
            return Findings(wrong=WrongWords(_first(words[is_wrong]), counts))
        closest = int(signed_margin.argmin())
        return Findings(
            {words.shape[1]: ClosestWord(float(signed_margin[closest]), tuple(words[closest].tolist()), None)}
        )


def _first(words: IntArray) -> Symbols:
    """Return the alphabetically first of the words [word, position]."""
    for position in range(words.shape[1]):
        words = words[words[:, position] == words[:, position].min()]
    return tuple(words[0].tolist())
