"""One search, shared out among the hands of a crew."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import live_moves
from cachestate.automata.ranking import words_by_end
from cachestate.base import clock
from cachestate.base.budget import HEADROOM, Budget, Late
from cachestate.base.crew import Crew
from cachestate.base.pools import evaluating
from cachestate.extractor.witness import Search
from cachestate.question.evidence import Refuted
from cachestate.question.fast.scout import Scout
from cachestate.question.heads import Heads


@dataclass(frozen=True)
class _Share:
    """One hand's part of a search. It can be sent to another process, and called there."""

    scout: Scout
    automaton: Automaton
    lengths: tuple[int, int]
    known: Refuted | None
    work: float
    seconds: float | None

    def __call__(self, part: tuple[Tensor, int]) -> tuple[list[Refuted], float, bool]:
        """For the words with some heads, and a seed. Also gives the work done, and whether the clock ended it."""
        heads, seed = part
        budget = Budget(self.work, math.inf if self.seconds is None else clock.now() + self.seconds)
        with evaluating():
            search = Search(self.scout, self.automaton, budget, np.random.default_rng(seed), heads)
            return search.run(*self.lengths, self.known), self.work - budget.work, budget.capped


def search(
    scout: Scout,
    automaton: Automaton,
    lengths: tuple[int, int],
    known: Refuted | None,
    crew: Crew,
    budget: Budget,
    rng: np.random.Generator,
) -> Sequence[Refuted]:
    """As `Search.run`. Several hands each get the words that begin in their own ways."""
    if crew.hands == 1:
        return Search(scout, automaton, budget, rng).run(*lengths, known)
    moves = live_moves(automaton, scout.exact.question.shown_sink)
    counts = words_by_end(moves, min(lengths)).sum(1)
    heads = Heads(moves, int(np.argmax(counts >= min(crew.hands, counts.max()))), torch.device("cpu"))
    every, hands = heads.spelt(0, len(heads)), min(crew.hands, len(heads))
    seconds = budget.seconds_left and HEADROOM * budget.seconds_left  # or their answers would come too late
    share = _Share(scout, automaton, lengths, known, budget.work * crew.pace / crew.hands, seconds)
    parts = [(every[hand::hands], int(rng.integers(2**62))) for hand in range(hands)]
    found: list[Refuted] = []
    with suppress(Late):
        for refutations, work, is_capped in crew.answers(share, parts, budget):
            found += refutations
            budget.spend(work / crew.pace)
            if is_capped:
                budget.note_cap()
    return found
