"""A corpus of words sampled from a language model, with its next-symbol probabilities after every prefix.

Probabilistic and weighted automata are fitted to this corpus. A `Process` is either kind, seen as a predictor of the
next symbol. The *backend* runs the model. Its `task` has the alphabet, the maximum word length, and `has_empty_word`,
which says whether the first symbol is predicted. A `Budget` limits time, memory and *work*, the amount of computation
in units of about one multiplication.
"""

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

# The usual and the minimum number of words. An automaton state's probabilities are the mean over the prefixes that
# reach it. With the usual number, the sampling error of that mean is far below the variation among those prefixes.
WORDS, MIN_WORDS = 2000, 32
MAX_LENGTH = 64  # symbols; longer words help in evaluating an automaton, but add little to fitting it
MIN_LENGTH = 8  # symbols; a small budget never shortens the words below this
MAX_FLOATS = 10_000_000  # the most probabilities that are stored
# The memory budget per stored probability. The corpus, an automaton's predictions and copies take a quarter of it.
BYTES_PER_FLOAT = 160


@dataclass(frozen=True)
class Corpus:
    """Words sampled from the model, and its next-symbol probabilities along them."""

    words: IntArray  # [word, position]
    probabilities: FloatArray  # [word, length + 1, symbol] with impossible symbols at 0
    shortest: int  # the shortest prefix length at which the model makes a prediction: 0 or 1
    threshold: float  # a symbol with a lower probability counts as impossible

    @staticmethod
    def drawn(
        backend: Backend, threshold: float, budget: Budget, rng: np.random.Generator, max_dropped: float = 1.0
    ) -> Corpus:
        """Sample as many words as the budget allows, never choosing a symbol with a probability below `threshold`.

        If the words that the threshold rules out may have a total probability above `max_dropped`, the threshold is
        lowered and the corpus is sampled again. Raises `OutOfTime` if the clock runs out before there are any words.
        """

        def pick(step: int, probabilities: FloatArray) -> IntArray:
            return choose(pruned(probabilities, threshold), rng)  # `pruned` sets those below the threshold to 0

        task = backend.task
        count, length = affordable_corpus_size(backend, min(task.max_length, MAX_LENGTH), budget.work, budget.memory)
        words, probabilities = generate(backend, count, length, pick, budget)
        if (lower := _largest_threshold(probabilities, task.max_length, max_dropped)) < threshold:
            threshold = lower
            words, probabilities = generate(backend, count, length, pick, budget)
        return Corpus(words, pruned(probabilities, threshold), 0 if task.has_empty_word else 1, threshold)

    @property
    def length(self) -> int:
        """The number of symbols in each word."""
        return self.words.shape[1]

    def gaps(self, process: Process) -> FloatArray:
        """Return the total variation distance [word, prefix length - `shortest`] between `process` and the model."""
        return total_variation(probabilities_along(process, self.words), self.probabilities)[:, self.shortest :]


def _largest_threshold(probabilities: FloatArray, length: int, max_dropped: float) -> float:
    """Return a threshold that rules out words of `length` with a total probability of at most `max_dropped`.

    By the union bound, P(a word is dropped) <= length * the mean probability mass below the threshold, which is
    estimated from `probabilities` [word, position, symbol].
    """
    if max_dropped >= 1:
        return np.inf
    ascending = np.sort(probabilities, axis=None)
    dropped = length * ascending.cumsum() / probabilities[..., 0].size
    index = np.searchsorted(dropped, max_dropped, "right")
    # `ascending[index]` must be kept. Other prefixes in the same automaton state give that symbol slightly different
    # probabilities, and halving keeps those above the threshold too.
    return np.inf if index == len(ascending) else float(ascending[index]) / 2


def min_corpus_work(backend: Backend) -> float:
    """Estimate the work of sampling the smallest corpus."""
    return MIN_WORDS * backend.generation_work(min(backend.task.max_length, MIN_LENGTH))


def affordable_corpus_size(
    backend: Backend, length: int, work: float, memory: float = np.inf, most: int = WORDS
) -> tuple[int, int]:
    """Return how many words to sample (up to `most`) and their length (up to `length`), given work and memory."""
    # Take the greatest length at which `MIN_WORDS` words are affordable. `generation_work` is the work for one word.
    lengths = range(min(length, MIN_LENGTH), length + 1)
    affordable = bisect_right(lengths, work / MIN_WORDS, key=lambda size: backend.generation_work(size))
    length = lengths[max(affordable - 1, 0)]
    by_memory = min(MAX_FLOATS, memory / BYTES_PER_FLOAT) / ((length + 1) * len(backend.task.alphabet))
    return int(np.clip(min(work / (backend.generation_work(length) + 1), by_memory), MIN_WORDS, most)), length
