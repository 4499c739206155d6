"""An evolutionary search for many different *wrong* words, on which a model's label (answer) is not a specification's.

The *specification* is the state machine that gives the expected labels.

The base class, `CounterexampleSearch`, seeks the shortest wrong word. It keeps an archive of the words with the least
*signed margin* (the expected label's logit minus the best other one), and mutates them a *round* (one batch) at a time.
This search differs in two ways. A wrong word does not narrow the lengths that are searched. And all wrong words count
as equally good, so a newer one replaces an older one in the archive, and the population drifts through the wrong words
instead of converging on the worst. A wrong word is *minimal* if no proper prefix of it is known to be wrong.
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

SURPLUS = 4  # this many times the wanted number of words are collected, so that varied ones can be chosen
KEPT_PER_ROUND = 16  # the most words taken from one round; they are alike, so taking more would cost variety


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
        """Search among words of `shortest` to `longest` symbols, until `goal` is reached or restarts stop helping.

        A *start* runs rounds on a new archive until they stall. Every second one is seeded with a word from the pool.
        The search gives up after `STARTS` consecutive starts without progress.
        """
        self.shortest, self.longest = max(shortest, 1), longest
        starts = fruitless = 0
        with self.backend.working(), self.budget.bar("collecting wrong words", self.goal, "word") as bar:
            while fruitless < STARTS and self.is_open():
                before = self.progress()
                seeds = [word for length, words in self.pool.minimal.items() if length for word in words]
                # `start` takes its seed from `best`. It reads only the word, so the two labels are left empty.
                self.best = Refuted(self.task.decode(seeds[self.rng.integers(len(seeds))]), "", "") if seeds else None
                self.start(from_best=starts % 2 == 0)
                starts, fruitless = starts + 1, 0 if self.progress() > before else fruitless + 1
                bar.update(min(self.pool.minimal_count, self.goal) - bar.n)

    @property
    def goal(self) -> int:
        """The number of minimal wrong words at which the search ends."""
        return SURPLUS * self.pool.capacity

    def progress(self) -> int:
        """Return a count that grows with each minimal word, and with other words until the pool has `capacity`."""
        return self.pool.minimal_count + min(len(self.pool), self.pool.capacity)

    def is_open(self) -> bool:
        """Return whether the search should go on: there is budget left, and the goal is not reached."""
        return super().is_open() and self.pool.minimal_count < self.goal

    def take_wrong_words(self, words: Tensor, states: Tensor, signed_margin: Tensor) -> None:
        """Add a round's wrong prefixes to the pool, and overwrite the margins with those that the archive is to see.

        `words` is [word, position], and `states` [word, position + 1] has the specification's state after each prefix.
        `signed_margin` has a column for each non-empty prefix, or only one for the whole word.
        """
        unread = words.shape[1] + 1 - signed_margin.shape[1]  # the number of short prefixes that have no margin
        is_wrong = np.pad((signed_margin < 0).cpu().numpy(), [(0, 0), (unread, 0)])
        rows = self.rng.permutation(np.flatnonzero(is_wrong.any(1)))[:KEPT_PER_ROUND]
        self.pool.add(words.cpu().numpy()[rows], states.cpu().numpy()[rows], is_wrong[rows])
        # Only a word's first wrong prefix may become a parent, and a tie (a margin of 0) never does.
        is_past_first = (signed_margin <= 0).cumsum(1) > (signed_margin < 0).int()
        signed_margin.clamp_(min=0).masked_fill_(is_past_first, torch.inf)
