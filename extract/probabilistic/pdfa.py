"""Learning a probabilistic deterministic finite automaton (PDFA) from a language model, by state merging.

A prefix is represented by continuations (*paths*) sampled from the model after it, with the next-symbol probabilities
along them. All prefixes use the same random numbers, so two with similar predictions also take the same paths, and can
be compared many symbols ahead whatever the size of the alphabet. A *gap* is a total variation distance between two
next-symbol distributions. Two prefixes are merged if at most a share t of the paths has a gap above t (the Ky Fan
metric). The radius t is `tolerance`, the largest gap that the user accepts, or a fraction of it.

States are found breadth first. Each transition leads to the nearest state within t, or else to a new one. So the cost
is one set of continuations per transition (*move*) of the result. A state's *emissions* are its next-symbol
probabilities.

The fit is measured on the *corpus*, a set of words of `corpus.length` symbols sampled from the model. An *exception* is
a prefix after which the gap between the PDFA and the model exceeds the tolerance. `pruned` sets probabilities below
`corpus.threshold` to 0, and `corpus.shortest` is 1 if the model predicts nothing after the empty word, and else 0. The
*backend* runs the model, and *work* is the budget's unit, about one multiplication.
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
from cachestate.extractor.probabilistic.pdfa_pruning import (
    WeightedSample,
    fit_emissions,
    median_emissions,
    prune_states,
)
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.budget import Budget, OutOfTime


@dataclass(frozen=True)
class Resolution:
    """How finely one attempt compares prefixes."""

    strictness: float  # t is the tolerance divided by this
    paths: int  # continuations per prefix
    steps: int  # symbols per continuation


# These are tried in order while the corpus still has exceptions. Short continuations come first, because a trained
# model makes more errors on longer words.
RESOLUTIONS = Resolution(1, 128, 4), Resolution(1, 128, 12), Resolution(2, 256, 12), Resolution(4, 512, 48)
# A PDFA fits if its share of exceptions is at most the tolerance. It is then replaced only by one with at most
# MORE_STATES times the states and FEWER_EXCEPTIONS times fewer exceptions. A smaller gain only memorises model errors.
MORE_STATES, FEWER_EXCEPTIONS = 4, 4
KEPT_PATHS = 32  # the most paths per state that `_Merger.examples` adds to the corpus
MIN_MOVES, MIN_PATHS = 40, 16  # an expensive model gets fewer paths, to afford this many transitions
WORK_PER_PAIR, WORK_PER_PROBABILITY = 6e5, 60  # per comparison of two prefixes, and per probability in it


@dataclass(frozen=True)
class LearnedPdfa:
    """A learned PDFA, and how well it fits."""

    pdfa: Pdfa
    growth: list[int]  # [length] the number of states found with words up to that length, before any were removed
    is_closed: bool  # False if new states were still appearing at the limit on length, states or budget
    exceptions: float  # the share of the corpus's prefixes that are exceptions


@dataclass(frozen=True)
class Continuations:
    """Paths sampled after one prefix, and the model's next-symbol probabilities along them."""

    symbols: IntArray  # [path, step]
    probabilities: FloatArray  # [path, step + 1, symbol]

    @property
    def next_symbol(self) -> FloatArray:
        """The next-symbol probabilities [symbol] directly after the prefix."""
        return self.probabilities[0, 0]

    def gaps(self, other: Continuations) -> FloatArray:
        """Return the largest gap [path] between the two prefixes, over the steps until their paths diverge."""
        steps = min(self.symbols.shape[1], other.symbols.shape[1])
        gaps = total_variation(self.probabilities[:, : steps + 1], other.probabilities[:, : steps + 1])
        gaps[:, 1:] *= np.logical_and.accumulate(self.symbols[:, :steps] == other.symbols[:, :steps], axis=1)
        return gaps.max(1)


def learn_pdfa(
    backend: Backend, corpus: Corpus, tolerance: float, max_states: int, budget: Budget, rng: np.random.Generator
) -> LearnedPdfa:
    """Learn a PDFA, and learn it again with finer comparisons while the corpus has exceptions.

    Raises `OutOfTime` if the clock runs out before there is one state.
    """
    best = _Merger(backend, corpus, tolerance, RESOLUTIONS[0], budget, rng).learn(max_states)
    with suppress(OutOfTime):
        for resolution in RESOLUTIONS[1:]:
            if not best.exceptions or not best.is_closed or budget.is_spent():
                break
            fits = best.exceptions <= tolerance
            state_limit = min(MORE_STATES * best.growth[-1], max_states) if fits else max_states
            finer = _Merger(backend, corpus, tolerance, resolution, budget, rng).learn(state_limit)
            if not finer.is_closed:
                break
            if finer.exceptions * (FEWER_EXCEPTIONS if fits else 1) < best.exceptions:
                best = finer
    return best


class _Merger:
    """One attempt at state merging, with one `Resolution`."""

    def __init__(
        self,
        backend: Backend,
        corpus: Corpus,
        tolerance: float,
        resolution: Resolution,
        budget: Budget,
        rng: np.random.Generator,
    ) -> None:
        self.backend, self.corpus, self.tolerance, self.budget = backend, corpus, tolerance, budget
        self.radius, self.steps = tolerance / resolution.strictness, min(resolution.steps, corpus.length)
        work_per_path = backend.generation_work(self.steps) + 1
        paths = np.clip(budget.work / MIN_MOVES / work_per_path, MIN_PATHS, resolution.paths)
        # [step, path, symbol] the random numbers that all prefixes share
        self.noise = rng.gumbel(size=(self.steps, int(paths), len(backend.task.alphabet)))
        self.words: list[tuple[int, ...]] = [()]  # [state] the first word that reaches it
        self.word_probabilities = [1.0]  # [state] the model's probability of that word
        self.samples = list(self.sample_after(ints([[]])))  # [state] the continuations of that word
        self.moves: dict[tuple[int, int], int] = {}  # from a state and a symbol to the next state

    def sample_after(self, words: IntArray) -> Iterator[Continuations]:
        """Yield the sampled continuations of each of the words [word, position]."""
        backend, (_, paths, symbols) = self.backend, self.noise.shape
        steps = min(self.steps, backend.task.max_length - words.shape[1])

        def pick(step: int, probabilities: FloatArray) -> np.ndarray:
            log_probabilities = np.log(pruned(probabilities, self.corpus.threshold)).reshape(-1, paths, symbols)
            return (log_probabilities + self.noise[step]).argmax(2).ravel()  # the Gumbel-max trick

        size = max(paths_at_once(backend, words.shape[1] + steps) // paths, 1)
        for batch in np.split(words, range(size, len(words), size)):
            # `Decoding.paths` continues those rows of the batch, and returns the two fields of `Continuations`.
            decoding = Decoding.of(backend, batch, self.budget)
            sampled = decoding.paths(np.arange(len(batch)).repeat(paths), steps, pick, self.budget)
            for arrays in zip(*(np.split(part, len(batch)) for part in sampled)):
                yield Continuations(*(part.copy() for part in arrays))

    def learn(self, max_states: int) -> LearnedPdfa:
        """Find the states and fit their emissions. If no transition was left unexplored, remove unneeded states.

        `prune_states` removes a state by redirecting its incoming transitions to one of its `neighbours`, if that
        hardly worsens the fit. Both it and `fit_emissions` give each state the mean distribution of the sampled
        prefixes (`examples`) that reach it, and `median_emissions` then moves that towards their median.
        """
        growth, is_closed = [1], False
        with suppress(OutOfTime):
            for length in range(1, self.backend.task.max_length + 1):
                self.add_level(length, max_states)
                growth.append(len(self.words))
                if is_closed := growth[-1] == growth[-2]:
                    break
        pdfa, examples = self.pdfa(), self.examples()
        if is_closed:
            neighbours = [self.neighbours(state) for state in range(len(self.words))]
            pdfa = prune_states(pdfa, examples, self.tolerance, neighbours, self.budget)
        else:
            pdfa = fit_emissions(pdfa, examples, self.tolerance).pdfa
        pdfa = median_emissions(pdfa, examples, self.tolerance)
        return LearnedPdfa(pdfa, growth, is_closed, float((self.corpus.gaps(pdfa) > self.tolerance).mean()))

    def add_level(self, length: int, max_states: int) -> None:
        """Add the transitions of the newest states, likeliest first, since the model is most accurate on those.

        The newest states are those whose words have `length` - 1 symbols. Raises `OutOfTime`, which here ends the
        search, when the budget is spent or the states reach `max_states` or the memory limit.
        """
        probabilities = {
            (state, symbol): self.word_probabilities[state] * probability
            for state, word in enumerate(self.words)
            if len(word) == length - 1
            for symbol, probability in enumerate(
                pruned(self.samples[state].next_symbol, self.corpus.threshold).tolist()
            )
            if probability
        }
        moves = sorted(probabilities, key=lambda move: -probabilities[move])
        words = [(*self.words[state], symbol) for state, symbol in moves]
        for move, word, sample in zip(moves, words, self.sample_after(ints(words))):
            if (target := self.nearest(sample)) is None:
                # The states' continuations may take an eighth of the memory.
                is_full = len(self.words) * sample.probabilities.nbytes > self.budget.memory / 8
                if len(self.words) > self.corpus.shortest and (len(self.words) >= max_states or is_full):
                    raise OutOfTime
                target = len(self.words)
                self.words.append(word)
                self.word_probabilities.append(probabilities[move])
                self.samples.append(sample)
            self.moves[move] = target
            if self.budget.is_spent() and length > 1:
                raise OutOfTime

    @property
    def emissions(self) -> FloatArray:
        """The model's next-symbol probabilities [state, symbol] after each state's word."""
        return np.array([sample.next_symbol for sample in self.samples])

    def gaps_to(self, sample: Continuations, radius: float) -> dict[int, FloatArray]:
        """Return `Continuations.gaps` to each state whose emissions are within `radius`, the smallest mean first."""
        is_near = total_variation(self.emissions, sample.next_symbol) <= radius
        # If the model predicts nothing after the empty word, nothing is merged with the start state, 0.
        near = [state for state in np.flatnonzero(is_near).tolist() if state >= self.corpus.shortest]
        self.budget.spend((1 + len(near)) * (WORK_PER_PAIR + WORK_PER_PROBABILITY * sample.probabilities.size))
        gaps = {state: sample.gaps(self.samples[state]) for state in near}
        return dict(sorted(gaps.items(), key=lambda item: item[1].mean()))

    def nearest(self, sample: Continuations) -> int | None:
        """Of the states within the radius t in the Ky Fan metric, return that with the smallest mean gap, or None."""
        gaps = self.gaps_to(sample, self.radius)
        return next(
            (state for state, path_gaps in gaps.items() if (path_gaps > self.radius).mean() <= self.radius), None
        )

    def neighbours(self, state: int) -> list[int]:
        """Return the states that could replace this one, nearest first.

        Two states that are both within the tolerance of one distribution are within twice that of each other.
        """
        near = {} if self.budget.is_spent() else self.gaps_to(self.samples[state], 2 * self.tolerance)
        return [other for other in near if other != state]

    def pdfa(self) -> Pdfa:
        """Return the PDFA found so far.

        Unexplored transitions are self-loops. But if the model predicts nothing after the empty word, no transition may
        return to the start state, so those of the start state lead to state 1.
        """
        emissions = pruned(self.emissions, self.corpus.threshold)
        default_targets = np.arange(len(emissions)).clip(min=min(self.corpus.shortest, len(emissions) - 1))
        delta = default_targets[:, None].repeat(emissions.shape[1], 1)
        for move, target in self.moves.items():
            delta[move] = target
        return Pdfa(self.backend.task.alphabet, delta, 0, emissions)

    def examples(self) -> WeightedSample:
        """Return the corpus plus some continuations of each state, so that rare states are represented too."""
        corpus, count = self.corpus, len(self.corpus.words)
        paths = int(np.clip(count // len(self.words), 1, min(KEPT_PATHS, self.noise.shape[1])))
        length = max(
            corpus.length, *(len(word) + sample.symbols.shape[1] for word, sample in zip(self.words, self.samples))
        )
        words = np.zeros((count + paths * len(self.words), length), np.int32)
        probabilities, weights = (
            np.zeros((len(words), length + 1, corpus.probabilities.shape[2])),
            np.zeros((len(words), length + 1)),
        )
        words[:count, : corpus.length], probabilities[:count, : corpus.length + 1] = corpus.words, corpus.probabilities
        weights[:count, : corpus.length + 1] = 1
        for state, (word, sample) in enumerate(zip(self.words, self.samples)):
            rows, end = slice(count + state * paths, count + (state + 1) * paths), len(word) + sample.symbols.shape[1]
            words[rows, : len(word)], words[rows, len(word) : end] = word, sample.symbols[:paths]
            probabilities[rows, len(word) : end + 1] = pruned(sample.probabilities[:paths], corpus.threshold)
            weights[rows, len(word) : end + 1] = 1 / paths
        return WeightedSample(words, probabilities, weights, corpus.threshold)
