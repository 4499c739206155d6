"""A probabilistic automaton, by merging prefixes whose futures are alike.

A prefix's *future* is some continuations that the model draws after it, with its chances along them. All prefixes draw
with the same random numbers, so two that predict alike also go on alike, and can be compared far ahead whatever the
alphabet. Two are one state if at most a share t of those paths takes their chances more than t apart (Ky Fan's metric).

States are found breadth first, and each move leads to the nearest state within t, or else to a new one. So the work is
that of one future for each move of the result.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cachestate.automata.processes.process import Pdfa, pruned, total_variation
from cachestate.backends.backend import Backend
from cachestate.backends.generation import Decoding, paths_at_once
from cachestate.extractor.probabilistic.corpus import Corpus
from cachestate.extractor.probabilistic.pdfa_pruning import WeightedSample, centred, fitted, pruned_pdfa
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.budget import Budget, OutOfTime


@dataclass(frozen=True)
class Rung:
    strictness: float  # t is the tolerance over this
    paths: int
    steps: int


# A later one is tried while some of the model's words are still past the tolerance.
# Short futures come first, since a trained model errs more as words grow.
RUNGS = Rung(1, 128, 4), Rung(1, 128, 12), Rung(2, 256, 12), Rung(4, 512, 48)
# A machine that fits gives way only to one with few more states and far fewer exceptions. Any other lists flaws.
MORE_STATES, FEWER_EXCEPTIONS = 4, 4  # times
KEPT_PATHS = 32  # of each state's future, for thinning
FEWEST_MOVES, FEWEST_PATHS = 40, 16  # a dear model gets fewer paths, so that the budget pays for so many moves
WORK_PER_PAIR, WORK_PER_COMPARED = 6e5, 60  # for a batch of comparisons, and for each chance in it


@dataclass(frozen=True)
class Merged:
    chain: Pdfa
    growth: list[int]  # [length] the states that words up to it reach
    is_closed: bool  # False if new states were still coming when the range, the states or the budget ended
    exceptions: float  # the share of the model's own prefixes that are past the tolerance


@dataclass(frozen=True)
class Future:
    symbols: IntArray  # [path, step]
    probabilities: FloatArray  # [path, step + 1, symbol]

    @property
    def first(self) -> FloatArray:
        return self.probabilities[0, 0]

    def gaps(self, other: Future) -> FloatArray:
        """[path] the most that the chances are apart, for as long as both take the same symbols."""
        steps = min(self.symbols.shape[1], other.symbols.shape[1])
        gaps = total_variation(self.probabilities[:, : steps + 1], other.probabilities[:, : steps + 1])
        gaps[:, 1:] *= np.logical_and.accumulate(self.symbols[:, :steps] == other.symbols[:, :steps], axis=1)
        return gaps.max(1)


def learn_pdfa(
    backend: Backend, corpus: Corpus, tolerance: float, max_states: int, budget: Budget, rng: np.random.Generator
) -> Merged:
    """Raises `OutOfTime` if the clock runs out before there is one state."""
    best = _Merger(backend, corpus, tolerance, RUNGS[0], budget, rng).merged(max_states)
    with suppress(OutOfTime):
        for rung in RUNGS[1:]:
            if not best.exceptions or not best.is_closed or budget.is_spent():
                break
            fits = best.exceptions <= tolerance
            most = min(MORE_STATES * best.growth[-1], max_states) if fits else max_states
            finer = _Merger(backend, corpus, tolerance, rung, budget, rng).merged(most)
            if not finer.is_closed:
                break
            if finer.exceptions * (FEWER_EXCEPTIONS if fits else 1) < best.exceptions:
                best = finer
    return best


class _Merger:
    def __init__(
        self, backend: Backend, corpus: Corpus, tolerance: float, rung: Rung, budget: Budget, rng: np.random.Generator
    ) -> None:
        self.backend, self.corpus, self.tolerance, self.budget = backend, corpus, tolerance, budget
        self.radius, self.steps = tolerance / rung.strictness, min(rung.steps, corpus.length)
        paths = np.clip(
            budget.work / FEWEST_MOVES / (backend.generation_work(self.steps) + 1), FEWEST_PATHS, rung.paths
        )
        self.noise = rng.gumbel(size=(self.steps, int(paths), len(backend.task.alphabet)))
        self.words: list[tuple[int, ...]] = [()]  # [state] the first that reaches it
        self.odds = [1.0]  # [state] of that word
        self.futures = list(self.futures_of(ints([[]])))
        self.moves: dict[tuple[int, int], int] = {}

    def futures_of(self, words: IntArray) -> Iterator[Future]:
        """Of words of one length."""
        backend, (_, paths, symbols) = self.backend, self.noise.shape
        steps = min(self.steps, backend.task.max_length - words.shape[1])

        def pick(step: int, probabilities: FloatArray) -> np.ndarray:
            odds = np.log(pruned(probabilities, self.corpus.threshold)).reshape(-1, paths, symbols)
            return (odds + self.noise[step]).argmax(2).ravel()  # Gumbel's way to draw

        size = max(paths_at_once(backend, words.shape[1] + steps) // paths, 1)
        for batch in np.split(words, range(size, len(words), size)):
            front = Decoding.of(backend, batch, self.budget)
            drawn = front.paths(np.arange(len(batch)).repeat(paths), steps, pick, self.budget)
            for own in zip(*(np.split(part, len(batch)) for part in drawn)):
                yield Future(*(part.copy() for part in own))

    def merged(self, max_states: int) -> Merged:
        growth, is_closed = [1], False
        with suppress(OutOfTime):
            for length in range(1, self.backend.task.max_length + 1):
                self.add_level(length, max_states)
                growth.append(len(self.words))
                if is_closed := growth[-1] == growth[-2]:
                    break
        chain, examples = self.chain(), self.examples()
        if is_closed:
            rivals = [self.rivals(state) for state in range(len(self.words))]
            chain = pruned_pdfa(chain, examples, self.tolerance, rivals, self.budget)
        else:
            chain = fitted(chain, examples, self.tolerance).chain
        chain = centred(chain, examples, self.tolerance)
        return Merged(chain, growth, is_closed, float((self.corpus.gaps(chain) > self.tolerance).mean()))

    def add_level(self, length: int, max_states: int) -> None:
        """The moves of the states that were found last. The likeliest come first, since the model knows those best.

        Raises `OutOfTime` where the budget or the states end.
        """
        probabilities = {
            (state, symbol): self.odds[state] * chance
            for state, word in enumerate(self.words)
            if len(word) == length - 1
            for symbol, chance in enumerate(pruned(self.futures[state].first, self.corpus.threshold).tolist())
            if chance
        }
        moves = sorted(probabilities, key=lambda move: -probabilities[move])
        words = [(*self.words[state], symbol) for state, symbol in moves]
        for move, word, future in zip(moves, words, self.futures_of(ints(words))):
            if (target := self.nearest(future)) is None:
                is_full = len(self.words) * future.probabilities.nbytes > self.budget.memory / 8
                if len(self.words) > self.corpus.shortest and (len(self.words) >= max_states or is_full):
                    raise OutOfTime
                target = len(self.words)
                self.words.append(word)
                self.odds.append(probabilities[move])
                self.futures.append(future)
            self.moves[move] = target
            if self.budget.is_spent() and length > 1:
                raise OutOfTime

    @property
    def firsts(self) -> FloatArray:
        """[state, symbol]"""
        return np.array([own.first for own in self.futures])

    def gaps_to(self, future: Future, radius: float) -> dict[int, FloatArray]:
        """[path] for each state whose next symbol is within the radius, those with the least mean gap first."""
        is_near = total_variation(self.firsts, future.first) <= radius
        near = [state for state in np.flatnonzero(is_near).tolist() if state >= self.corpus.shortest]
        self.budget.spend((1 + len(near)) * (WORK_PER_PAIR + WORK_PER_COMPARED * future.probabilities.size))
        gaps = {state: future.gaps(self.futures[state]) for state in near}
        return dict(sorted(gaps.items(), key=lambda item: item[1].mean()))

    def nearest(self, future: Future) -> int | None:
        gaps = self.gaps_to(future, self.radius)
        return next((state for state, own in gaps.items() if (own > self.radius).mean() <= self.radius), None)

    def rivals(self, state: int) -> list[int]:
        """Two that are both within the tolerance of one emission are within twice that of each other."""
        near = {} if self.budget.is_spent() else self.gaps_to(self.futures[state], 2 * self.tolerance)
        return [other for other in near if other != state]

    def chain(self) -> Pdfa:
        """A move that was not reached stays where it is."""
        firsts = pruned(self.firsts, self.corpus.threshold)
        staying = np.arange(len(firsts)).clip(min=min(self.corpus.shortest, len(firsts) - 1))
        delta = staying[:, None].repeat(firsts.shape[1], 1)
        for move, target in self.moves.items():
            delta[move] = target
        return Pdfa(self.backend.task.alphabet, delta, 0, firsts)

    def examples(self) -> WeightedSample:
        """The corpus; and some of each state's future, so that a rare state is not lost."""
        corpus, count = self.corpus, len(self.corpus.words)
        paths = int(np.clip(count // len(self.words), 1, min(KEPT_PATHS, self.noise.shape[1])))
        length = max(corpus.length, *(len(word) + own.symbols.shape[1] for word, own in zip(self.words, self.futures)))
        words = np.zeros((count + paths * len(self.words), length), np.int32)
        probabilities, weights = (
            np.zeros((len(words), length + 1, corpus.probabilities.shape[2])),
            np.zeros((len(words), length + 1)),
        )
        words[:count, : corpus.length], probabilities[:count, : corpus.length + 1] = corpus.words, corpus.probabilities
        weights[:count, : corpus.length + 1] = 1
        for state, (word, future) in enumerate(zip(self.words, self.futures)):
            rows, end = slice(count + state * paths, count + (state + 1) * paths), len(word) + future.symbols.shape[1]
            words[rows, : len(word)], words[rows, len(word) : end] = word, future.symbols[:paths]
            probabilities[rows, len(word) : end + 1] = pruned(future.probabilities[:paths], corpus.threshold)
            weights[rows, len(word) : end + 1] = 1 / paths
        return WeightedSample(words, probabilities, weights, corpus.threshold)
