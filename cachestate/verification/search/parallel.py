"""Runs one counterexample search in parallel, with a disjoint set of prefixes for each worker.

The search looks for a word that a model, which `backend` runs, labels differently from the specification `spec`. Its
budget counts *work*, in units of about one multiplication. A prefix is *live* if it avoids the specification's
rejecting sink. A `Refuted` is a confirmed counterexample.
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

# A specification that is not an explicit automaton is unrolled into one, along at most this many words. That still
# gives far more distinct prefixes than there are workers.
MAX_UNROLLED_WORDS = 10_000


@dataclass(frozen=True)
class _SearchJob:
    """The job that each worker runs, with its own budget. It can be pickled and sent to another process."""

    backend: Backend
    spec: Spec
    lengths: tuple[int, int]  # the shortest and the longest length to try
    known: Refuted | None  # the shortest counterexample so far
    work: float  # each worker's budget
    seconds: float | None  # each worker's time limit, if there is one

    def __call__(self, part: tuple[Tensor, int]) -> tuple[list[Refuted], float, bool]:
        """Search the words that begin with the given prefixes, with the given seed.

        Returns:
            Any counterexample, the work spent, and whether the time limit ended the search.
        """
        prefixes, seed = part
        budget = Budget(self.work, math.inf if self.seconds is None else clock.now() + self.seconds)
        with evaluating():  # turns off gradients, and keeps numpy to one thread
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
    # `sink` is the label that marks the specification's sink, or None. No prefix may be longer than `depth`.
    sink, depth = backend.task.user_sink, min(lengths)
    # `spec.table` is the specification as an explicit automaton, if it is one.
    automaton, depth = (spec.table, depth) if spec.table else unroll(spec, depth, sink, MAX_UNROLLED_WORDS)
    moves = live_moves(automaton, sink)  # its transition table, with the live states marked
    counts = count_by_end_state(moves, depth).sum(1)  # [length] the number of live prefixes
    # Take all live prefixes of one length: the shortest with at least one per worker, or else the length with the most.
    prefix_length = int(np.argmax(counts >= min(executor.workers, counts.max())))
    prefixes = LivePrefixes(moves, prefix_length, torch.device("cpu"))
    all_prefixes, workers = prefixes.words(0, len(prefixes)), min(executor.workers, len(prefixes))
    # Workers get only a fraction of the time that is left, so that their results arrive before it ends.
    seconds = budget.seconds_left and HEADROOM * budget.seconds_left
    # The budget is stated for one computer. All workers together are `pace` times as fast, and may do that much more.
    job = _SearchJob(backend, spec, lengths, known, budget.work * executor.pace / executor.workers, seconds)
    parts = [(all_prefixes[worker::workers], int(rng.integers(2**62))) for worker in range(workers)]
    counterexamples: list[Refuted] = []
    with suppress(OutOfTime):
        for refutations, work, is_capped in executor.answers(job, parts, budget):
            counterexamples += refutations
            budget.spend(work / executor.pace)
            if is_capped:
                budget.note_cap()  # records that the time ran out before the work did
    return counterexamples
