"""Every live word against one automaton, as deep as the budget allows, in flat memory.

A *walk* tries all words up to one length, and one that is cut off is lost. So the last length is planned first, and
shorter walks lead up to it. When a word is wrong, the walk goes on only to that word's length, and is the last.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from cachestate.automata.counting import count_by_end_state, count_by_start_state
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import label_groups, scored_states
from cachestate.automata.viterbi import Moves
from cachestate.backends.backend import Backend
from cachestate.backends.cost import BatchCost
from cachestate.util import clock
from cachestate.util.arrays import FloatArray, ints
from cachestate.util.budget import HEADROOM, Budget, OutOfTime
from cachestate.util.executors import Executor, SerialExecutor, ThreadExecutor
from cachestate.util.thread_pools import cores
from cachestate.verification.comparators import comparator_for
from cachestate.verification.evidence import Agreement, Rate
from cachestate.verification.exhaustive.comparison import Batch, BatchComparison, Closest, Findings, Wrong
from cachestate.verification.schedule import DEFAULT_SCHEDULE

GROWTH = 16  # each walk has at least this many times the words of the one before, so few are tried twice
WORK_PER_BATCH, WORK_PER_POSITION = 1.5e7, 1e6  # the calls that compare a batch, and that spell its heads
LEAST_WORD_WORK = 10  # on any device; longer words than that allows for are not even counted
THREADED_FROM = 4  # batches for each core, or some would idle for long while the last batches end
TIMED_FROM = 0.2  # seconds: a shorter walk does not show the machine's pace


@dataclass(frozen=True)
class _Plan:
    length: int
    prefix_length: int
    work: float
    batches: int


class ExhaustiveTest:
    def __init__(
        self,
        backend: Backend,
        automaton: Automaton,
        moves: Moves,
        margins: list[float],
        executor: Executor,
        max_suffixes: int = DEFAULT_SCHEDULE.max_suffixes,
    ) -> None:
        """The automaton has the readout's own labels. Shorter words than `len(margins)` are known to agree."""
        self.backend, self.automaton, self.moves, self.executor = backend, automaton, moves, executor
        self.max_suffixes = max_suffixes
        self.margins = list(margins)  # [length] the least, as far as all words agree
        self.wrong: Wrong | None = None  # one symbol further
        self.word_work = comparator_for(backend.task, automaton.labels, torch.device("cpu")).word_work
        self.onward = count_by_start_state(
            moves, min(backend.task.max_length, self.max_suffixes), self.max_suffixes + 1e9
        )
        self.pace: float | None = None  # work in a second, as measured

    @property
    def length(self) -> int:
        return len(self.margins) - 1

    def advance(self, goal: int, beyond: int, budget: Budget) -> None:
        """Towards `goal`, but only if it can get past the length `beyond`."""
        counts = count_by_end_state(self.moves, goal, min(budget.work * self.executor.pace / LEAST_WORD_WORK, 2.0**53))
        words = counts.sum(1).cumsum()
        while self.wrong is None and (last := self.furthest(counts, budget)) > max(self.length, beyond):
            length = last
            while (shorter := int(np.searchsorted(words, words[length] / GROWTH, "right")) - 1) > self.length:
                length = shorter
            length = min(length, self.length + self.deepest(counts, self.length))
            try:
                self.walk(self.plan(counts, length, self.length), counts, budget)
            except OutOfTime:
                return

    def furthest(self, counts: FloatArray, budget: Budget) -> int:
        """The last length that can be paid for, with the walks that lead up to it."""
        work = budget.work * self.executor.pace
        if self.pace is not None and budget.seconds_left is not None:
            in_time = HEADROOM * budget.seconds_left * self.pace
            if self.affordable(counts, in_time) < self.affordable(counts, work):
                budget.note_cap()
                work = in_time
        return self.affordable(counts, work)

    def affordable(self, counts: FloatArray, work: float) -> int:
        low, high = self.length, len(counts) - 1
        while low < high:
            middle = (low + high + 1) // 2
            leading = 1 if middle == self.length + 1 else GROWTH / (GROWTH - 1)
            is_paid = leading * self.plan(counts, middle, middle - 1).work <= work
            low, high = (middle, high) if is_paid else (low, middle - 1)
        return low

    def deepest(self, counts: FloatArray, prefix_length: int) -> int:
        """The greatest depth of tails, for heads of that length."""
        nodes = self.onward[1:, counts[prefix_length] > 0].cumsum(0).max(1, initial=0)
        return max(int(np.searchsorted(nodes, self.max_suffixes, "right")), 1)

    def plan(self, counts: FloatArray, length: int, longest_prefix: int) -> _Plan:
        """With the heads that take least work. Short ones share more; long ones are enough to fill the batches."""
        plans: list[_Plan] = []
        for prefix_length in range(min(longest_prefix, length - 1), -1, -1):
            depth = length - prefix_length
            if plans and depth > self.deepest(counts, prefix_length):
                break
            prices = self.prices(counts, prefix_length, depth)
            if plans and any(price.is_excessive for price in prices.values()):
                break
            work = sum(price.work(counts[prefix_length, state]) for state, price in prices.items())
            batches = sum(price.batches(counts[prefix_length, state]) for state, price in prices.items())
            plans.append(_Plan(length, prefix_length, work, batches))
            if work > 2 * min(plan.work for plan in plans):
                break
        return min(plans, key=lambda plan: plan.work)

    def prices(self, counts: FloatArray, prefix_length: int, depth: int) -> dict[int, BatchCost]:
        """For each state in which heads end."""
        states = np.flatnonzero(counts[prefix_length])
        kinds, kind_of = np.unique(self.onward[1 : depth + 1, states].T, axis=0, return_inverse=True)
        prices = [self.price(prefix_length, levels) for levels in kinds.tolist()]
        return {state: prices[kind] for state, kind in zip(states.tolist(), kind_of.ravel())}

    def price(self, prefix_length: int, levels: list[float]) -> BatchCost:
        quick = self.backend
        fixed = WORK_PER_BATCH + WORK_PER_POSITION * prefix_length
        return quick.trie_cost(prefix_length, levels).plus(fixed, sum(levels) * self.word_work / quick.cost.gain)

    def walk(self, plan: _Plan, counts: FloatArray, budget: Budget) -> None:
        walk, found = (
            BatchComparison(self.backend, self.automaton, self.moves, plan.prefix_length, self.length),
            Findings(),
        )
        started, spent = clock.now(), 0.0
        works: list[tuple[float, float]] = []
        parts = self.parts(plan, counts, found, works)
        with (
            budget.bar(f"words of up to {plan.length} symbols", plan.work, "") as bar,
            closing(self.executor_for(plan).answers(walk, parts, budget)) as answers,
        ):
            bar.bar_format = "{l_bar}{bar}| {remaining}"
            for number, answer in enumerate(answers):
                found.add(answer)
                self.backend.note_ties(answer.ties)
                planned, overhead = works[number]
                spent += overhead + answer.work
                budget.spend((overhead + answer.work) / self.executor.pace)
                if budget.work * self.executor.pace < -plan.work:  # rechecks have taken far more than was planned
                    raise OutOfTime
                bar.update(planned)
        if (seconds := clock.now() - started) > TIMED_FROM:
            self.pace = spent / seconds
        end = plan.length + 1 if found.wrong is None else len(found.wrong.first)
        with self.backend.working():
            self.margins += [self.margin(found.closest.get(length), budget) for length in range(self.length + 1, end)]
        self.wrong = found.wrong

    def executor_for(self, plan: _Plan) -> Executor:
        """In a short walk the cores share each batch instead."""
        is_long = cores() > 1 and plan.batches >= cores() * THREADED_FROM
        return (
            ThreadExecutor()
            if is_long and isinstance(self.executor, SerialExecutor) and self.backend.is_thread_safe
            else self.executor
        )

    def parts(
        self, plan: _Plan, counts: FloatArray, found: Findings, works: list[tuple[float, float]]
    ) -> Iterator[list[Batch]]:
        """Group batches into parts for the executor, and append each part's planned work and overhead to `works`."""
        part, work, overhead = [], 0.0, 0.0
        for batch, cost in self.batches(plan, counts, found):
            part.append(batch)
            work, overhead = (
                work + cost.work(batch.end - batch.first),
                overhead + cost.overhead(batch.end - batch.first),
            )
            if work >= self.executor.part_work:
                works.append((work, overhead))
                yield part
                part, work, overhead = [], 0.0, 0.0
        works.append((work, overhead))
        yield part

    def batches(self, plan: _Plan, counts: FloatArray, found: Findings) -> Iterator[tuple[Batch, BatchCost]]:
        """With the work of each. They are no deeper than the wrong words that have been `found` meanwhile."""
        first, depth, prices = 0, 0, {}
        for state in np.flatnonzero(counts[plan.prefix_length]).tolist():
            end = first + int(counts[plan.prefix_length, state])
            while first < end:
                needed = (plan.length if found.wrong is None else len(found.wrong.first)) - plan.prefix_length
                if needed != depth:
                    depth, prices = needed, self.prices(counts, plan.prefix_length, needed)
                prefixes = min(max(prices[state].batch, 1), end - first)
                yield Batch(state, first, first + prefixes, depth), prices[state]
                first += prefixes

    def margin(self, closest: Closest | None, budget: Budget) -> float:
        """By the own pass. That also tests the quick runner on a word that no trial has chosen."""
        if closest is None or closest.quick_logits is None or closest.margin == np.inf:
            return np.inf if closest is None else closest.margin
        rough = torch.tensor([closest.quick_logits], dtype=torch.float64, device=self.backend.exact.device)
        true = self.backend.recheck(ints([closest.word]), rough, budget)
        return float(self.backend.task.readout.read(true).margin[0])

    def wrong_rate(self) -> Agreement:
        """At the first length with a wrong word, where all words were counted."""
        assert self.wrong is not None
        length = len(self.wrong.first)
        labels, label_of = label_groups(self.automaton.labels)
        totals = np.bincount(
            label_of, count_by_end_state(self.moves, length)[length] * scored_states(self.automaton, None)
        )
        agreeing = totals - np.bincount(label_of, self.wrong.counts)
        shares = {labels[own]: float(agreeing[own] / totals[own]) for own in np.flatnonzero(totals)}
        share = float(agreeing.sum() / totals.sum())
        return Agreement(
            length, share, None, share, share, {key: Rate(own, None, own, own) for key, own in shares.items()}
        )
