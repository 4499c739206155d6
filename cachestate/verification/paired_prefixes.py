"""Prefixes with the model's chances and a process's side by side, and how a batch of them is continued.

A prefix's *gap* is the total variation between the two. It is *possible* if the process gives each of its symbols a
chance, and it does not go on past the end of a word.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import rel_entr

from cachestate.automata.processes.process import END, Process, normalised, pruned, total_variation
from cachestate.backends.backend import Backend
from cachestate.backends.cost import BatchCost
from cachestate.backends.generation import probabilities_after, probabilities_of
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.util.arrays import BoolArray, FloatArray, IntArray, ints
from cachestate.util.budget import Budget

MODEL, PROCESS = 0, 1  # the two sides
WORK_PER_PREFIX, WORK_PER_NUMBER = 4000, 400  # beside the model's pass; and for each symbol, chance and weight in it
BATCH_FLOATS = 2_000_000


@dataclass(frozen=True)
class Prefixes:
    """Possible ones, of one length."""

    words: IntArray  # [prefix, position]
    states: np.ndarray  # [prefix, ...] of the process
    weights: FloatArray  # [prefix, side] the model's probability of it and the process's, over that of drawing it
    model: FloatArray  # [prefix, symbol]
    process: FloatArray  # [prefix, symbol]

    @staticmethod
    def joined(parts: Sequence[Prefixes]) -> Prefixes:
        return Prefixes(*map(np.concatenate, zip(*(part.arrays for part in parts))))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.words, self.states, self.weights, self.model, self.process

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, rows: slice | np.ndarray) -> Prefixes:
        return Prefixes(*(array[rows] for array in self.arrays))

    @property
    def length(self) -> int:
        return self.words.shape[1]

    @cached_property
    def gaps(self) -> FloatArray:
        return total_variation(self.model, self.process)

    @property
    def divergences(self) -> FloatArray:
        """[prefix] KL(model, process), given that the symbol is one to which the process gives a chance."""
        is_allowed = self.process > 0
        return rel_entr(normalised(self.model * is_allowed) * is_allowed, self.process).sum(1)

    @property
    def losses(self) -> FloatArray:
        """[prefix] KL(process, model): the model's loss above the least, if the process draws the symbol."""
        return rel_entr(self.process, self.model.clip(min=np.finfo(float).tiny)).sum(1)

    @property
    def probabilities(self) -> FloatArray:
        """[prefix, side, symbol]"""
        return np.stack([self.model, self.process], 1)


@dataclass(frozen=True)
class ModelAndProcess:
    """A model and a process on the same alphabet."""

    backend: Backend
    process: Process
    threshold: float  # a symbol to which the process gives less is impossible too
    tolerance: float

    def empty(self, budget: Budget) -> Prefixes:
        words, states = ints([[]]), self.process.start_states(1)
        model = probabilities_after(self.backend.definitive, words, budget)
        return Prefixes(words, states, np.ones((1, 2)), model, self.process.probabilities(states))

    def impossible(self, prefixes: Prefixes) -> BoolArray:
        """[prefix, symbol] whether the process rules it out."""
        return pruned(prefixes.process, self.threshold) == 0

    def possible(self, prefixes: Prefixes) -> BoolArray:
        """[prefix, symbol] whether it makes a possible prefix."""
        return ~self.impossible(prefixes) & np.array([own != END for own in self.process.alphabet])

    def continued(self, prefixes: Prefixes, rows: np.ndarray, symbols: np.ndarray, model: FloatArray) -> Prefixes:
        """Each of those rows with one more symbol, after which the model has the given chances."""
        states = self.process.step(prefixes.states[rows], symbols)
        weights = prefixes.weights[rows] * prefixes.probabilities[rows, :, symbols]
        words = ints(np.column_stack([prefixes.words[rows], symbols]))
        return Prefixes(words, states, weights, model, self.process.probabilities(states))

    def floats(self, prefixes: Prefixes) -> int:
        """For each of them."""
        return sum(array[:1].size for array in prefixes.arrays)

    def price(self, frontier: Prefixes, suffixes: SuffixTrie) -> BatchCost:
        own = WORK_PER_PREFIX + WORK_PER_NUMBER * self.floats(frontier)
        return self.backend.trie_cost(frontier.length, suffixes.level_sizes).plus(0, len(suffixes) * own)

    def stride(self, frontier: Prefixes, suffixes: SuffixTrie, budget: Budget) -> Iterator[Prefixes]:
        """All their possible continuations among the tails, which are complete. Raises `OutOfTime` if the clock runs out."""
        quick, price = self.backend, self.price(frontier, suffixes)
        step = max(min(price.batch, BATCH_FLOATS // (len(suffixes) * self.floats(frontier))), 1)
        for first in range(0, len(frontier), step):
            budget.check_time()
            prefixes = frontier[first : first + step]
            budget.spend(price.overhead(len(prefixes)))
            logits = quick.trie_logits(torch.from_numpy(prefixes.words).long().to(quick.device), suffixes, budget).cpu()
            origin, place = np.arange(len(prefixes)), np.zeros(len(prefixes), int)  # among the tails of its length
            for depth in range(suffixes.depth):
                rows, symbols = self.possible(prefixes).nonzero()
                if not len(rows):
                    break
                origin, place = origin[rows], place[rows] * len(self.process.alphabet) + symbols
                rough = logits[torch.from_numpy(origin), torch.from_numpy(suffixes.first[depth] + place)]
                prefixes = self.continued(prefixes, rows, symbols, probabilities_of(quick.task, rough))
                yield (prefixes := self._rechecked(prefixes, rough, budget))

    def _rechecked(self, prefixes: Prefixes, rough: torch.Tensor, budget: Budget) -> Prefixes:
        """Logits that err by e move the chances by less than exp(2 e) - 1, and so a gap too."""
        doubt = np.expm1(2 * self.backend.allowance)
        if len(rows := np.flatnonzero(np.abs(prefixes.gaps - self.tolerance) < doubt)):
            true = self.backend.recheck(
                prefixes.words[rows], rough[torch.from_numpy(rows)].to(self.backend.exact.device), budget
            )
            prefixes.model[rows] = probabilities_of(self.backend.task, true)
            return prefixes[:]
        return prefixes
