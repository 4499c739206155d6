"""Batches of prefixes with the next-symbol distributions of both a model and a process, and how to extend them.

A *process* is a machine that gives next-symbol probabilities. A prefix's *gap* is the total variation distance between
the two distributions after it. A prefix is *possible* if each of its symbols had a probability of at least a threshold
under the process, and none is the end-of-word symbol `END`.

The *backend* computes the model's logits, quickly, with an error of up to `backend.allowance` in each.
`backend.definitive` and `backend.recheck` run the model's original forward pass, which defines the true logits.
`backend.task` says which logits belong to the symbols. The *budget* limits time and *work*, which is computation in
units of about one multiplication.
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

MODEL, PROCESS = 0, 1  # indices into an axis named `side`, which has one entry for each of the two
# The work in addition to the model's forward pass: for each prefix, and for each number that is stored with it.
WORK_PER_PREFIX, WORK_PER_NUMBER = 4000, 400
BATCH_FLOATS = 2_000_000  # the most numbers in the extended prefixes of one batch


@dataclass(frozen=True)
class Prefixes:
    """A batch of possible prefixes of one length. Indexing it selects rows."""

    words: IntArray  # [prefix, position]
    states: np.ndarray  # [prefix, ...] the process's states
    weights: FloatArray  # [prefix, side] its probability under each side; for a sampled prefix, its importance weight
    model: FloatArray  # [prefix, symbol] the model's next-symbol probabilities
    process: FloatArray  # [prefix, symbol] the process's

    @staticmethod
    def joined(parts: Sequence[Prefixes]) -> Prefixes:
        """Concatenate batches of the same length."""
        return Prefixes(*map(np.concatenate, zip(*(part.arrays for part in parts))))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The fields, in order."""
        return self.words, self.states, self.weights, self.model, self.process

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, rows: slice | np.ndarray) -> Prefixes:
        return Prefixes(*(array[rows] for array in self.arrays))

    @property
    def length(self) -> int:
        """The number of symbols in each prefix."""
        return self.words.shape[1]

    @cached_property
    def gaps(self) -> FloatArray:
        """The total variation distance [prefix] between the two distributions."""
        return total_variation(self.model, self.process)

    @property
    def divergences(self) -> FloatArray:
        """KL(model, process) [prefix], with the model conditioned on the symbols to which the process gives mass."""
        is_allowed = self.process > 0
        return rel_entr(normalised(self.model * is_allowed) * is_allowed, self.process).sum(1)

    @property
    def losses(self) -> FloatArray:
        """KL(process, model) [prefix]: the model's excess cross-entropy when the process draws the next symbol."""
        return rel_entr(self.process, self.model.clip(min=np.finfo(float).tiny)).sum(1)

    @property
    def probabilities(self) -> FloatArray:
        """Both distributions [prefix, side, symbol]."""
        return np.stack([self.model, self.process], 1)


@dataclass(frozen=True)
class ModelAndProcess:
    """A model and a process on the same alphabet."""

    backend: Backend
    process: Process
    threshold: float  # a symbol to which the process gives less is impossible, unless it is the likeliest
    tolerance: float  # the largest gap that counts as agreement

    def empty(self, budget: Budget) -> Prefixes:
        """Return the batch that holds only the empty word."""
        words, states = ints([[]]), self.process.start_states(1)
        model = probabilities_after(self.backend.definitive, words, budget)
        return Prefixes(words, states, np.ones((1, 2)), model, self.process.probabilities(states))

    def impossible(self, prefixes: Prefixes) -> BoolArray:
        """Return [prefix, symbol] whether the process rules that symbol out."""
        return pruned(prefixes.process, self.threshold) == 0  # `pruned` zeroes the probabilities below the threshold

    def possible(self, prefixes: Prefixes) -> BoolArray:
        """Return [prefix, symbol] whether appending that symbol gives a possible prefix."""
        return ~self.impossible(prefixes) & np.array([symbol != END for symbol in self.process.alphabet])

    def continued(self, prefixes: Prefixes, rows: np.ndarray, symbols: np.ndarray, model: FloatArray) -> Prefixes:
        """Append `symbols` [row] to the prefixes at `rows`. `model` [row, symbol] is the prediction after that."""
        states = self.process.step(prefixes.states[rows], symbols)
        weights = prefixes.weights[rows] * prefixes.probabilities[rows, :, symbols]
        words = ints(np.column_stack([prefixes.words[rows], symbols]))
        return Prefixes(words, states, weights, model, self.process.probabilities(states))

    def floats(self, prefixes: Prefixes) -> int:
        """Return how many numbers are stored for each prefix."""
        return sum(array[:1].size for array in prefixes.arrays)

    def cost(self, frontier: Prefixes, suffixes: SuffixTrie) -> BatchCost:
        """Return the estimated work and batch size of `extensions` with these arguments."""
        work = WORK_PER_PREFIX + WORK_PER_NUMBER * self.floats(frontier)
        forward_passes = self.backend.trie_cost(frontier.length, suffixes.level_sizes)
        return forward_passes.plus(fixed=0, per_row=len(suffixes) * work)

    def extensions(self, frontier: Prefixes, suffixes: SuffixTrie, budget: Budget) -> Iterator[Prefixes]:
        """Yield the possible extensions of the prefixes in `frontier`, in batches of one length.

        `suffixes` must hold all non-empty words up to its depth. They are numbered by length, and those of d + 1
        symbols start at `suffixes.first[d]`.

        Raises:
            OutOfTime: If the clock runs out.
        """
        backend, cost = self.backend, self.cost(frontier, suffixes)
        step = max(min(cost.batch, BATCH_FLOATS // (len(suffixes) * self.floats(frontier))), 1)
        for first in range(0, len(frontier), step):
            budget.check_time()
            prefixes = frontier[first : first + step]
            budget.spend(cost.overhead(len(prefixes)))  # only the additional work; the backend charges the rest
            logits = backend.trie_logits(  # [prefix, suffix, output]
                torch.from_numpy(prefixes.words).long().to(backend.device), suffixes, budget
            ).cpu()
            # For each extension: the row of its prefix, and the index of its suffix among those of that length.
            origin, index = np.arange(len(prefixes)), np.zeros(len(prefixes), int)
            for depth in range(suffixes.depth):
                rows, symbols = self.possible(prefixes).nonzero()
                if not len(rows):
                    break
                origin, index = origin[rows], index[rows] * len(self.process.alphabet) + symbols
                approximate = logits[torch.from_numpy(origin), torch.from_numpy(suffixes.first[depth] + index)]
                prefixes = self.continued(prefixes, rows, symbols, probabilities_of(backend.task, approximate))
                yield (prefixes := self._rechecked(prefixes, approximate, budget))

    def _rechecked(self, prefixes: Prefixes, approximate: torch.Tensor, budget: Budget) -> Prefixes:
        """Recompute the model's probabilities precisely where the backend's error could move a gap past the tolerance.

        An error of e in each logit changes the probabilities, and so the gap, by less than exp(2 e) - 1.
        """
        max_error = np.expm1(2 * self.backend.allowance)
        if len(rows := np.flatnonzero(np.abs(prefixes.gaps - self.tolerance) < max_error)):
            device = self.backend.exact.device  # `exact` is the backend without its approximations
            true = self.backend.recheck(prefixes.words[rows], approximate[torch.from_numpy(rows)].to(device), budget)
            prefixes.model[rows] = probabilities_of(self.backend.task, true)
            return prefixes[:]  # a new batch, without the cached `gaps`
        return prefixes
