"""One search, shared out among the hands of a crew."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.paths import live_moves
from cachestate.automata.spec import Spec
from cachestate.automata.tabulation import unroll
from cachestate.backends.backend import Backend
from cachestate.util import clock
from cachestate.util.budget import HEADROOM, Budget, OutOfTime
from cachestate.util.executors import Executor
from cachestate.util.thread_pools import evaluating
from cachestate.verification.evidence import Refuted
from cachestate.verification.exhaustive.prefixes import LivePrefixes
from cachestate.verification.search.evolution import CounterexampleSearch

MAX_UNROLLED_WORDS = 10_000  # give far more distinct prefixes than there are workers


@dataclass(frozen=True)
class _Share:
    """One hand's part of a search. It can be sent to another process, and called there."""

    backend: Backend
    spec: Spec
    lengths: tuple[int, int]
    known: Refuted | None
    work: float
    seconds: float | None

    def __call__(self, part: tuple[Tensor, int]) -> tuple[list[Refuted], float, bool]:
        """For the words with some heads, and a seed. Also gives the work done, and whether the clock ended it."""
        prefixes, seed = part
        budget = Budget(self.work, math.inf if self.seconds is None else clock.now() + self.seconds)
        with evaluating():
            search = CounterexampleSearch(self.backend, self.spec, budget, np.random.default_rng(seed), prefixes)
            return search.run(*self.lengths, self.known), self.work - budget.work, budget.capped


def search(
    backend: Backend,
    spec: Spec,
    lengths: tuple[int, int],
    known: Refuted | None,
    executor: Executor,
    budget: Budget,
    rng: np.random.Generator,
) -> Sequence[Refuted]:
    """As `CounterexampleSearch.run`. Several hands each get the words that begin in their own ways."""
    if executor.workers == 1:
        return CounterexampleSearch(backend, spec, budget, rng).run(*lengths, known)
    sink, depth = backend.task.shown_sink, min(lengths)
    automaton, depth = (spec.table, depth) if spec.table else unroll(spec, depth, sink, MAX_UNROLLED_WORDS)
    moves = live_moves(automaton, sink)
    counts = count_by_end_state(moves, depth).sum(1)
    prefixes = LivePrefixes(moves, int(np.argmax(counts >= min(executor.workers, counts.max()))), torch.device("cpu"))
    every, workers = prefixes.spelt(0, len(prefixes)), min(executor.workers, len(prefixes))
    seconds = budget.seconds_left and HEADROOM * budget.seconds_left  # or their answers would come too late
    share = _Share(backend, spec, lengths, known, budget.work * executor.pace / executor.workers, seconds)
    parts = [(every[worker::workers], int(rng.integers(2**62))) for worker in range(workers)]
    found: list[Refuted] = []
    with suppress(OutOfTime):
        for refutations, work, is_capped in executor.answers(share, parts, budget):
            found += refutations
            budget.spend(work / executor.pace)
            if is_capped:
                budget.note_cap()
    return found
