"""The evolutionary search, run for many different wrong words instead of the shortest one.

It differs from `CounterexampleSearch` in two ways. A wrong word does not narrow the lengths that are searched. And all
wrong words count as equally good, so a newer one replaces an older one in the archive, and the population drifts
through the wrong words instead of converging on the worst.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.spec import Spec
from cachestate.backends.backend import Backend
from cachestate.util.budget import Budget
from cachestate.verification.evidence import Refuted
from cachestate.verification.failures import FailurePool
from cachestate.verification.search.evolution import STARTS, CounterexampleSearch

SURPLUS = 4  # times the wanted number of words are collected, so that varied ones can be chosen
KEPT_PER_ROUND = 16  # words; the children of one round are alike, and keeping more would cost variety


class FailureSearch(CounterexampleSearch):
    """Adds wrong words to `pool`, from which `pool.capacity` will be chosen.

    The other arguments are those of `CounterexampleSearch`.
    """

    def __init__(
        self, backend: Backend, spec: Spec, pool: FailurePool, budget: Budget, rng: np.random.Generator
    ) -> None:
        super().__init__(backend, spec, budget, rng)
        self.pool = pool

    def collect(self, shortest: int, longest: int) -> None:
        """Search among words of `shortest` to `longest` symbols, until the pool is full or restarts stop helping.

        Every other start is seeded with a word from the pool.
        """
        self.shortest, self.longest = max(shortest, 1), longest
        starts = fruitless = 0
        with self.backend.working(), self.budget.bar("collecting wrong words", self.goal, "word") as bar:
            while fruitless < STARTS and self.is_open():
                before = self.progress()
                seeds = [word for length, words in self.pool.minimal.items() if length for word in words]
                self.best = Refuted(self.task.decode(seeds[self.rng.integers(len(seeds))]), "", "") if seeds else None
                self.start(from_best=starts % 2 == 0)
                starts, fruitless = starts + 1, 0 if self.progress() > before else fruitless + 1
                bar.update(min(self.pool.minimal_count, self.goal) - bar.n)

    @property
    def goal(self) -> int:
        """The number of minimal wrong words, those with no wrong prefix, at which the search ends."""
        return SURPLUS * self.pool.capacity

    def progress(self) -> int:
        """Return a count that grows with each useful word. Words that are not minimal are useful only as filling."""
        return self.pool.minimal_count + min(len(self.pool), self.pool.capacity)

    def is_open(self) -> bool:
        return super().is_open() and self.pool.minimal_count < self.goal

    def take_wrong_words(self, words: Tensor, states: Tensor, signed_margin: Tensor) -> None:
        unread = words.shape[1] + 1 - signed_margin.shape[1]  # the short prefixes that have no margin
        is_wrong = np.pad((signed_margin < 0).cpu().numpy(), [(0, 0), (unread, 0)])
        rows = self.rng.permutation(np.flatnonzero(is_wrong.any(1)))[:KEPT_PER_ROUND]
        self.pool.add(words.cpu().numpy()[rows], states.cpu().numpy()[rows], is_wrong[rows])
        # Only a word's first wrong prefix may become a parent, and a tie never does.
        is_past_first = (signed_margin <= 0).cumsum(1) > (signed_margin < 0).int()
        signed_margin.clamp_(min=0).masked_fill_(is_past_first, torch.inf)
