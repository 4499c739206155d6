"""Words that the model itself draws, with its chances along them. Machines are fitted to these."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from cachestate.automata.processes.process import Process, probabilities_along, pruned, total_variation
from cachestate.automata.words import choose
from cachestate.backends.backend import Backend
from cachestate.backends.generation import generate
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget

WORDS, FEWEST_WORDS = 2000, 32  # the first fixes a state's mean emissions far better than any model keeps to them
LONGEST = 64  # symbols. Longer words are for measuring a machine, and add little to fitting it.
SHORTEST = 8  # whatever they cost
MAX_FLOATS = 10_000_000  # of chances
BYTES_PER_FLOAT = 160  # with a machine's chances and the copies of both, a quarter of the memory


@dataclass(frozen=True)
class Corpus:
    words: IntArray  # [word, position]
    probabilities: FloatArray  # [word, length + 1, symbol] with impossible symbols at 0
    shortest: int  # the first length at which the model predicts
    threshold: float  # below which a symbol is impossible

    @staticmethod
    def drawn(
        backend: Backend, threshold: float, budget: Budget, rng: np.random.Generator, most_dropped: float = 1.0
    ) -> Corpus:
        """The threshold is lowered until it rules out words of a total probability of at most `most_dropped`.

        Raises `OutOfTime` if the clock runs out before there are any words.
        """

        def pick(step: int, probabilities: FloatArray) -> IntArray:
            return choose(pruned(probabilities, threshold), rng)

        task = backend.task
        count, length = affordable(backend, min(task.max_length, LONGEST), budget.work, budget.memory)
        words, probabilities = generate(backend, count, length, pick, budget)
        if (lower := _largest_threshold(probabilities, task.max_length, most_dropped)) < threshold:
            threshold = lower
            words, probabilities = generate(backend, count, length, pick, budget)
        return Corpus(words, pruned(probabilities, threshold), 0 if task.has_empty else 1, threshold)

    @property
    def length(self) -> int:
        return self.words.shape[1]

    def gaps(self, process: Process) -> FloatArray:
        """[word, predicted length] in total variation."""
        return total_variation(probabilities_along(process, self.words), self.probabilities)[:, self.shortest :]


def _largest_threshold(probabilities: FloatArray, length: int, most_dropped: float) -> float:
    """For chances [word, position, symbol], such that words of `length` symbols are dropped with at most that chance.

    By the union bound, P(a word is dropped) <= length * the mean chance of a symbol below the threshold.
    """
    if most_dropped >= 1:
        return np.inf
    ascending = np.sort(probabilities, axis=None)
    dropped = length * ascending.cumsum() / probabilities[..., 0].size
    place = np.searchsorted(dropped, most_dropped, "right")
    # Half of it, so that the chances of one state do not fall on both sides of the threshold.
    return np.inf if place == len(ascending) else float(ascending[place]) / 2


def least_work(backend: Backend) -> float:
    """Of a corpus."""
    return FEWEST_WORDS * backend.generation_work(min(backend.task.max_length, SHORTEST))


def affordable(
    backend: Backend, length: int, work: float, memory: float = np.inf, most: int = WORDS
) -> tuple[int, int]:
    """How many words to draw, and of how many symbols, up to that length."""
    lengths = range(min(length, SHORTEST), length + 1)
    fitting = bisect_right(lengths, work / FEWEST_WORDS, key=lambda own: backend.generation_work(own))
    length = lengths[max(fitting - 1, 0)]
    by_memory = min(MAX_FLOATS, memory / BYTES_PER_FLOAT) / ((length + 1) * len(backend.task.alphabet))
    return int(np.clip(min(work / (backend.generation_work(length) + 1), by_memory), FEWEST_WORDS, most)), length
