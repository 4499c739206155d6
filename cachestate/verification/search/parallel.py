"""Runs one counterexample search in parallel, with a disjoint set of prefixes for each worker.

The search looks for a word that a model, which `backend` runs, labels differently from the specification `spec`. Its
budget counts *work*, in units of about one multiplication. A prefix is *live* if it avoids the specification's
rejecting sink.
"""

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

# A specification that is not an explicit automaton is unrolled into one, on at most so many words. They give far more
# distinct prefixes than there are workers.
MAX_UNROLLED_WORDS = 10_000


@dataclass(frozen=True)
class _SearchJob:
    """The job that each worker runs, with its own budget. It can be pickled and sent to another process."""

    backend: Backend
    spec: Spec
    lengths: tuple[int, int]
    known: Refuted | None
    work: float
    seconds: float | None

    def __call__(self, part: tuple[Tensor, int]) -> tuple[list[Refuted], float, bool]:
        """Search the words that begin with the given prefixes, with the given seed.

        Returns:
            Any counterexample, the work spent, and whether the clock ended the search.
        """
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
    """Run `CounterexampleSearch` on each of the executor's workers, and return the counterexamples that they find.

    `lengths` is the shortest and the longest length to try, and `known` is the shortest counterexample so far.
    """
    if executor.workers == 1:
        return CounterexampleSearch(backend, spec, budget, rng).run(*lengths, known)
    sink, depth = backend.task.user_sink, min(lengths)  # the sink's label in the specification, if it has one
    automaton, depth = (spec.table, depth) if spec.table else unroll(spec, depth, sink, MAX_UNROLLED_WORDS)
    moves = live_moves(automaton, sink)
    counts = count_by_end_state(moves, depth).sum(1)
    # The live words of the shortest length that has one for each worker, or else of the length that has the most.
    prefixes = LivePrefixes(moves, int(np.argmax(counts >= min(executor.workers, counts.max()))), torch.device("cpu"))
    all_prefixes, workers = prefixes.words(0, len(prefixes)), min(executor.workers, len(prefixes))
    seconds = budget.seconds_left and HEADROOM * budget.seconds_left  # so that the results arrive in time
    # `pace` is the speed of all workers together, relative to one machine.
    job = _SearchJob(backend, spec, lengths, known, budget.work * executor.pace / executor.workers, seconds)
    parts = [(all_prefixes[worker::workers], int(rng.integers(2**62))) for worker in range(workers)]
    counterexamples: list[Refuted] = []
    with suppress(OutOfTime):
        for refutations, work, is_capped in executor.answers(job, parts, budget):
            counterexamples += refutations
            budget.spend(work / executor.pace)
            if is_capped:
                budget.note_cap()  # for the report: the clock, and not the work, ended the search
    return counterexamples
