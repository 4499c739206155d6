"""Searching the weights for a word on which model and automaton differ, at any depth.

The gradient of the margin scores each (position, symbol), and Viterbi over the automaton gives the best live
word under those scores. A population of words descends that way. Once such a word is known, the search goes
on from its deletions, at ever shorter lengths. It can never show that there is none.
"""

from dataclasses import dataclass

import numpy as np
import torch

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import symbol_numbers
from cachestate.base.arrays import FloatArray, IntArray, ints
from cachestate.base.budget import Budget
from cachestate.extractor.rates import confirm, round_size
from cachestate.question.conditions import Conditions
from cachestate.question.evidence import Refuted
from cachestate.question.labelling import prefix_work
from cachestate.question.runner import Branches, Reference
from cachestate.transformer.block import run_blocks

POPULATION = 48  # words: enough to keep one for each end state of a small automaton
ROUNDS = 10  # of descent at one length; it has mostly settled by then
LENGTHS = 8  # in each pass, spread evenly on a log scale
PASSES = 3  # over those lengths, before giving up with budget left
LEANINGS = 0, 1, 3  # how far a random word favours some symbols over others, since flaws sit at extremes
SUSPECTS = 4  # of one batch that are put to a plain forward pass, shortest first
GRADIENT_WORK = 2.5  # a forward and a backward pass, in forward passes
LARGEST_MARGIN = 1e9  # stands in for an infinite one, which has no gradient


@dataclass(frozen=True)
class _Population:
    words: IntArray  # [word, position]
    margins: FloatArray  # [word]
    slopes: FloatArray  # [word, position, symbol] of the margin

    def joined(self, other: "_Population") -> "_Population":
        return _Population(
            np.concatenate([self.words, other.words]),
            np.concatenate([self.margins, other.margins]),
            np.concatenate([self.slopes, other.slopes]),
        )

    def only(self, rows: np.ndarray) -> "_Population":
        return _Population(self.words[rows], self.margins[rows], self.slopes[rows])


class Search:
    """For a model with a cache. `conditions` guide the search, and `automaton` is what a word must refute."""

    def __init__(
        self, runner: Reference, automaton: Automaton, conditions: Conditions, budget: Budget, rng: np.random.Generator
    ) -> None:
        self.runner, self.automaton, self.conditions = runner, automaton, conditions
        self.budget, self.rng = budget, rng
        self.moves = conditions.moves
        self.symbols = len(runner.question.alphabet)
        self.size = POPULATION
        self.best: Refuted | None = None

    def run(self, shortest: int, longest: int, known: Refuted | None) -> list[Refuted]:
        """A word of `shortest` to `longest` symbols that is shorter than the one `known`, if one is found."""
        self.best = known
        self.size = min(POPULATION, round_size(self.runner, longest))
        shortest = max(shortest, 1)
        with self.budget.bar("searching for a word that differs", PASSES, "pass") as bar:
            for _ in range(PASSES):
                top = max(self.longest_useful(longest), shortest)
                for length in np.unique(np.geomspace(shortest, top, LENGTHS).round().astype(int)).tolist():
                    if length <= self.longest_useful(longest) and not self.budget.is_spent():
                        self.descend(self.random_words(length))
                bar.update()
            self.shorten(shortest, longest)
        return [] if self.best is None or self.best is known else [self.best]

    def longest_useful(self, longest: int) -> int:
        return longest if self.best is None else min(len(self.best.word) - 1, longest)

    def shorten(self, shortest: int, longest: int) -> None:
        """Cuts a sixth of the best word, then 2, 1 and 3 symbols, and starts over whenever a cut succeeds."""
        failures = 0
        while (best := self.best) is not None and len(best.word) > shortest and not self.budget.is_spent():
            cuts = 1 + len(best.word) // 6, 2, 1, 3
            if failures == len(cuts):
                return
            length = min(max(len(best.word) - cuts[failures], shortest), longest)
            self.descend(np.concatenate([self.deletions(best, length), self.random_words(length)[: self.size // 4]]))
            failures = failures + 1 if self.best is best else 0

    def live_words(self, scores: FloatArray, ends: np.ndarray) -> IntArray:
        self.budget.spend(self.moves.work(*scores.shape[:2]))
        words, sums = self.moves.best_words(scores, ends)
        return words[np.isfinite(sums)]

    def random_words(self, length: int) -> IntArray:
        count = 4 * self.size  # many an end state has no word of this length
        leaning = self.rng.standard_normal((count, 1, self.symbols)) * self.rng.choice(LEANINGS, (count, 1, 1))
        ends = np.resize(self.rng.permutation(self.moves.live.nonzero()[0]), count)
        return self.live_words(self.rng.standard_normal((count, length, self.symbols)) + leaning, ends)[: self.size]

    def deletions(self, known: Refuted, length: int) -> IntArray:
        """The live words of that length that are nearest to the known word with a run or single symbols taken out."""
        word = ints(symbol_numbers(self.runner.question.alphabet, known.word))
        surplus = len(word) - length
        kept = []
        for row in range(3 * self.size):
            first = self.rng.integers(length + 1)
            dropped = self.rng.choice(len(word), surplus, False) if row % 2 else np.arange(first, first + surplus)
            kept.append(np.delete(word, dropped))
        same = np.array(kept)[..., None] == np.arange(self.symbols)
        likeness = same * (1 + 0.01 * self.rng.random((len(kept), length, 1)))  # the noise breaks ties
        return self.live_words(likeness, np.repeat(self.moves.states_along(word[None])[:, -1], len(kept)))

    def descend(self, words: IntArray) -> None:
        """Keeps the better half of parents and children, until a shorter word that differs turns up."""
        known = self.best
        parents = _Population(words[:0], np.zeros(0), np.zeros((0, words.shape[1], self.symbols)))
        for _ in range(ROUNDS if len(words) else 0):
            for first in range(0, len(words), self.size):
                if self.budget.is_spent() or self.best is not known:
                    return
                parents = parents.joined(self.evaluate(words[first : first + self.size]))
            parents = self.fittest(parents)
            words = self.children(parents)

    def fittest(self, population: _Population) -> _Population:
        """The distinct words with the least margins, taking each end state in turn so that none dies out."""
        distinct = np.unique(population.words, axis=0, return_index=True)[1]
        population = population.only(distinct[np.argsort(population.margins[distinct], kind="stable")])
        ends = self.moves.states_along(population.words)[:, -1]
        rank = [np.sum(ends[:place] == end) for place, end in enumerate(ends)]
        return population.only(np.argsort(rank, kind="stable")[: max(self.size // 2, 1)])

    def children(self, parents: _Population) -> IntArray:
        """Words to the same end states that go down the slopes, each by a step of its own size."""
        parents = parents.only(np.arange(self.size) % len(parents.words))
        pull = parents.slopes - parents.slopes.mean(2, keepdims=True)
        pull *= self.rng.uniform(0.3, 1.7, (*pull.shape[:2], 1))  # so that two children of one parent differ
        # A symbol changes only where the pull beats this. The cube makes long steps the common ones.
        stay = np.abs(pull).max((1, 2), keepdims=True) * self.rng.random((self.size, 1, 1)) ** 3
        same = parents.words[..., None] == np.arange(self.symbols)
        return self.live_words(stay * same - pull, self.moves.states_along(parents.words)[:, -1])

    @torch.enable_grad()
    def evaluate(self, words: IntArray) -> _Population:
        """Also notes any prefix that differs on the way."""
        runner, network, question = self.runner, self.runner.network, self.runner.question
        self.budget.spend(GRADIENT_WORK * prefix_work(runner, *words.shape))
        start, end = len(question.prompt), len(question.prompt) + words.shape[1]
        chain = Branches.chain(end, len(question.suffix), runner.device)
        x = runner.embed(runner.prompted(words), chain.depth).requires_grad_()
        last = run_blocks(network.blocks, x, positions=chain.depth, sees=chain.sees)[0][:, chain.answers[start:]]
        margins = self.conditions.margins(network.unembed(last), self.moves.states_along(words)[:, 1:])
        (gradient,) = torch.autograd.grad(margins[:, -1].clamp(max=LARGEST_MARGIN).sum(), x)
        slopes = gradient[:, start:end] @ network.tokens[list(question.symbols)].to(x).T

        values = margins.detach().cpu().numpy()  # [word, position]
        for position, row in np.argwhere(values.T <= 0)[:SUSPECTS]:
            if position + 1 <= self.longest_useful(end):
                self.budget.spend(prefix_work(runner, 1, position + 1))
                for refuted in confirm(runner, self.automaton, question.spelt(words[row, : position + 1])):
                    self.best = refuted
        return _Population(words, values[:, -1], np.nan_to_num(slopes.cpu().numpy()))
