"""Words that the model itself draws, with its chances along them. Machines are fitted to these."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from cachestate.automata.paths import choose
from cachestate.automata.processes.process import Process, chances_along, pruned, total_variation
from cachestate.base.arrays import FloatArray, IntArray
from cachestate.base.budget import Budget
from cachestate.question.predicting import own_paths, path_work
from cachestate.question.runner import Runner

WORDS, FEWEST_WORDS = 2000, 32  # the first fixes a state's mean emissions far better than any model keeps to them
LONGEST = 64  # symbols. Longer words are for measuring a machine, and add little to fitting it.
SHORTEST = 8  # whatever they cost
MAX_FLOATS = 10_000_000  # of chances
BYTES_PER_FLOAT = 160  # with a machine's chances and the copies of both, a quarter of the memory


@dataclass(frozen=True)
class Corpus:
    words: IntArray  # [word, position]
    chances: FloatArray  # [word, length + 1, symbol] with impossible symbols at 0
    shortest: int  # the first length at which the model predicts
    threshold: float  # below which a symbol is impossible

    @staticmethod
    def drawn(
        runner: Runner, threshold: float, budget: Budget, rng: np.random.Generator, most_dropped: float = 1.0
    ) -> Corpus:
        """The threshold is lowered until it rules out words of a total probability of at most `most_dropped`.

        Raises `Late` if the clock runs out before there are any words.
        """

        def pick(step: int, chances: FloatArray) -> IntArray:
            return choose(pruned(chances, threshold), rng)

        question = runner.question
        count, length = affordable(runner, min(question.length, LONGEST), budget.work, budget.memory)
        words, chances = own_paths(runner, count, length, pick, budget)
        if (lower := _largest_threshold(chances, question.length, most_dropped)) < threshold:
            threshold = lower
            words, chances = own_paths(runner, count, length, pick, budget)
        return Corpus(words, pruned(chances, threshold), 0 if question.has_empty else 1, threshold)

    @property
    def length(self) -> int:
        return self.words.shape[1]

    def gaps(self, process: Process) -> FloatArray:
        """[word, predicted length] in total variation."""
        return total_variation(chances_along(process, self.words), self.chances)[:, self.shortest :]


def _largest_threshold(chances: FloatArray, length: int, most_dropped: float) -> float:
    """For chances [word, position, symbol], such that words of `length` symbols are dropped with at most that chance.

    By the union bound, P(a word is dropped) <= length * the mean chance of a symbol below the threshold.
    """
    if most_dropped >= 1:
        return np.inf
    ascending = np.sort(chances, axis=None)
    dropped = length * ascending.cumsum() / chances[..., 0].size
    place = np.searchsorted(dropped, most_dropped, "right")
    # Half of it, so that the chances of one state do not fall on both sides of the threshold.
    return np.inf if place == len(ascending) else float(ascending[place]) / 2


def least_work(runner: Runner) -> float:
    """Of a corpus."""
    return FEWEST_WORDS * path_work(runner, min(runner.question.length, SHORTEST))


def affordable(runner: Runner, length: int, work: float, memory: float = np.inf) -> tuple[int, int]:
    """How many words to draw, and of how many symbols, up to that length."""
    lengths = range(min(length, SHORTEST), length + 1)
    fitting = bisect_right(lengths, work / FEWEST_WORDS, key=lambda own: path_work(runner, own))
    length = lengths[max(fitting - 1, 0)]
    by_memory = min(MAX_FLOATS, memory / BYTES_PER_FLOAT) / ((length + 1) * len(runner.question.alphabet))
    return int(np.clip(min(work / (path_work(runner, length) + 1), by_memory), FEWEST_WORDS, WORDS)), length
