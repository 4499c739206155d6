"""Plans and runs the exhaustive test: every live word against an automaton, to the greatest affordable length.

A word is *live* if it has not entered the automaton's rejecting sink. A *pass* runs all live words up to one length, as
batches of prefixes that share a trie of suffixes, so memory does not grow with the number of words. A pass that is
interrupted establishes nothing. So the greatest affordable length is planned first, and passes of geometrically growing
size lead up to it. A word is *wrong* if the model's label differs from the automaton's. Once one is found, the pass
continues only to that word's length, and is the last.

Costs are in units of *work*, about one multiplication. The executor's `pace` is its speed-up from having several
workers, so a budget buys that many times its work. An argument `counts` [length, state] is the number of live words of
each length that end in each state.

The *backend* computes the model's logits, perhaps in float32, and `backend.exact` does so in full precision. If
rounding could matter, a word is *rechecked*: it is run again by the model's own forward pass. The backend's *task* has
the maximum word length, and the *readout* that turns logits into a label and a margin.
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
from cachestate.verification.exhaustive.comparison import Batch, BatchComparison, ClosestWord, Findings, WrongWords
from cachestate.verification.schedule import DEFAULT_SCHEDULE

GROWTH = 16  # each pass has at least this many times the words of the one before, so little work is repeated
WORK_PER_BATCH, WORK_PER_POSITION = 1.5e7, 1e6  # for comparing a batch, and for enumerating its prefixes
MIN_WORD_WORK = 10  # the least work for a word on any device; `counts` stops at lengths too costly even at this rate
MIN_BATCHES_PER_CORE = 4  # batches for each core; with fewer, some cores would idle while the last batches finish
MIN_TIMED_SECONDS = 0.2  # a shorter pass does not show the machine's speed


@dataclass(frozen=True)
class _Plan:
    """One pass: its maximum word length, the length of its prefixes, and its estimated work and number of batches."""

    length: int
    prefix_length: int
    work: float
    batches: int


class ExhaustiveTest:
    """Runs every live word, and keeps the smallest margin (the gap in logits to another label) at each length.

    Args:
        backend: Computes the model's logits.
        automaton: The specification. Its labels (the states' outputs) are in the form that the readout gives.
        moves: Its transitions and live states.
        margins: [length] the smallest margin at each length that is already known to agree.
        executor: Runs the batches.
        max_suffixes: The most nodes in a batch's suffix trie.
    """

    def __init__(
        self,
        backend: Backend,
        automaton: Automaton,
        moves: Moves,
        margins: list[float],
        executor: Executor,
        max_suffixes: int = DEFAULT_SCHEDULE.max_suffixes,
    ) -> None:
        self.backend, self.automaton, self.moves, self.executor = backend, automaton, moves, executor
        self.max_suffixes = max_suffixes
        self.margins = list(margins)  # [length] the smallest margin, as far as all words agree
        # The wrong words of the next length, if any were found: the `first` of them, and their `counts` by end state.
        self.wrong: WrongWords | None = None
        # Compares logits with the automaton's labels.
        self.comparator = comparator_for(backend.task, automaton.labels, torch.device("cpu"))
        # [length, state] the number of live suffixes of that length from each state, capped far above `max_suffixes`
        self.suffix_counts = count_by_start_state(
            moves, min(backend.task.max_length, self.max_suffixes), self.max_suffixes + 1e9
        )
        self.work_per_second: float | None = None  # as measured in the latest long pass

    @property
    def length(self) -> int:
        """The length up to which every word is known to agree."""
        return len(self.margins) - 1

    def advance(self, goal: int, beyond: int, budget: Budget) -> None:
        """Run passes towards the length `goal`. Nothing is run unless the budget reaches past the length `beyond`."""
        counts = count_by_end_state(self.moves, goal, min(budget.work * self.executor.pace / MIN_WORD_WORK, 2.0**53))
        words = counts.sum(1).cumsum()
        while self.wrong is None and (last := self.furthest(counts, budget)) > max(self.length, beyond):
            length = last  # go back from there by factors of `GROWTH`, to the first pass that is still to be run
            while self.length < (shorter := int(np.searchsorted(words, words[length] / GROWTH, "right")) - 1) < length:
                length = shorter
            length = min(length, self.length + self.deepest(counts, self.length))
            try:
                self.run_pass(self.plan(counts, length, self.length), counts, budget)
            except OutOfTime:
                return

    def furthest(self, counts: FloatArray, budget: Budget) -> int:
        """Return the greatest length that the budget affords, both in work and, once the speed is known, in time."""
        work = budget.work * self.executor.pace
        in_time = self.work_in_time(budget)
        if in_time is not None and self.affordable(counts, in_time) < self.affordable(counts, work):
            budget.note_cap()  # for the report: the clock, and not the work, limited this run
            work = in_time
        return self.affordable(counts, work)

    def work_in_time(self, budget: Budget) -> float | None:
        """Return the work that fits before the deadline with time to spare, if there is one and the speed is known."""
        if self.work_per_second is None or budget.seconds_left is None:
            return None
        return HEADROOM * budget.seconds_left * self.work_per_second

    def affordable(self, counts: FloatArray, work: float) -> int:
        """Return the greatest length that `work` pays for, including the shorter passes that lead up to it."""
        low, high = self.length, len(counts) - 1
        while low < high:
            middle = (low + high + 1) // 2
            factor = 1 if middle == self.length + 1 else GROWTH / (GROWTH - 1)
            is_affordable = factor * self.plan(counts, middle, middle - 1).work <= work
            low, high = (middle, high) if is_affordable else (low, middle - 1)
        return low

    def deepest(self, counts: FloatArray, prefix_length: int) -> int:
        """Return the greatest depth, at least 1, that keeps the trie after any such prefix within `max_suffixes`."""
        nodes = self.suffix_counts[1:, counts[prefix_length] > 0].cumsum(0).max(1, initial=0)
        return max(int(np.searchsorted(nodes, self.max_suffixes, "right")), 1)

    def plan(self, counts: FloatArray, length: int, longest_prefix: int) -> _Plan:
        """Plan a pass up to `length`, with the prefix length that takes the least work.

        Short prefixes share more computation, while long ones are numerous enough to fill the batches.
        """
        plans: list[_Plan] = []
        for prefix_length in range(min(longest_prefix, length - 1), -1, -1):
            depth = length - prefix_length
            if plans and depth > self.deepest(counts, prefix_length):
                break
            costs = self.costs(counts, prefix_length, depth)
            if plans and any(cost.is_excessive for cost in costs.values()):  # even the smallest batch is too large
                break
            work = sum(cost.work(counts[prefix_length, state]) for state, cost in costs.items())
            batches = sum(cost.batches(counts[prefix_length, state]) for state, cost in costs.items())
            plans.append(_Plan(length, prefix_length, work, batches))
            if work > 2 * min(plan.work for plan in plans):
                break
        return min(plans, key=lambda plan: plan.work)

    def costs(self, counts: FloatArray, prefix_length: int, depth: int) -> dict[int, BatchCost]:
        """Return the cost of a batch with suffixes of up to `depth` symbols, for each state in which prefixes end."""
        states = np.flatnonzero(counts[prefix_length])
        # States with the same number of suffixes at every depth are of one kind, and cost the same.
        kinds, kind_of = np.unique(self.suffix_counts[1 : depth + 1, states].T, axis=0, return_inverse=True)
        costs = [self.cost(prefix_length, levels) for levels in kinds.tolist()]
        return {state: costs[kind] for state, kind in zip(states.tolist(), kind_of.ravel())}

    def cost(self, prefix_length: int, levels: list[float]) -> BatchCost:
        """Return the cost of running and comparing a batch with `levels[d]` suffixes of d + 1 symbols."""
        backend = self.backend
        fixed = WORK_PER_BATCH + WORK_PER_POSITION * prefix_length
        # `plus` adds this overhead to the model's own cost. `gain` is the speed-up from float32 or a GPU.
        return backend.trie_cost(prefix_length, levels).plus(
            fixed, sum(levels) * self.comparator.word_work / backend.cost.gain
        )

    def run_pass(self, plan: _Plan, counts: FloatArray, budget: Budget) -> None:
        """Run one pass, and record its margins and wrong words. Raise `OutOfTime` if it cannot be finished."""
        job = BatchComparison(self.backend, self.automaton, self.moves, plan.prefix_length, self.length)
        findings = Findings()  # the `wrong` words so far, and each length's word with the smallest margin (`closest`)
        started, spent = clock.now(), 0.0
        works: list[tuple[float, float]] = []
        parts = self.parts(plan, counts, findings, works)
        with (
            budget.bar(f"words of up to {plan.length} symbols", plan.work, "") as bar,
            closing(self.executor_for(plan).answers(job, parts, budget)) as answers,
        ):
            bar.bar_format = "{l_bar}{bar}| {remaining}"
            for number, answer in enumerate(answers):
                findings.add(answer)
                self.backend.note_ties(answer.ties)  # lengths at which a worker saw rounding change a label
                planned, overhead = works[number]
                spent += overhead + answer.work
                budget.spend((overhead + answer.work) / self.executor.pace)
                if budget.work * self.executor.pace < -plan.work:  # rechecks have taken far more than was planned
                    raise OutOfTime
                bar.update(planned)
        if (seconds := clock.now() - started) > MIN_TIMED_SECONDS:
            self.work_per_second = spent / seconds
        end = plan.length + 1 if findings.wrong is None else len(findings.wrong.first)
        with self.backend.working():  # keeps torch's idle threads from competing with the backend's
            self.margins += [
                self.margin(findings.closest.get(length), budget) for length in range(self.length + 1, end)
            ]
        self.wrong = findings.wrong

    def executor_for(self, plan: _Plan) -> Executor:
        """Return the executor for a pass. A long one runs a batch on each core; in a short one, cores share a batch."""
        is_long = cores() > 1 and plan.batches >= cores() * MIN_BATCHES_PER_CORE
        return (
            ThreadExecutor()
            if is_long and isinstance(self.executor, SerialExecutor) and self.backend.is_thread_safe
            else self.executor
        )

    def parts(
        self, plan: _Plan, counts: FloatArray, findings: Findings, works: list[tuple[float, float]]
    ) -> Iterator[list[Batch]]:
        """Group batches into *parts*, which go to one worker each, of about `executor.part_work`.

        Each part's planned work is appended to `works`, with its *overhead*: the work outside the model.
        """
        part, work, overhead = [], 0.0, 0.0
        for batch, cost in self.batches(plan, counts, findings):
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

    def batches(self, plan: _Plan, counts: FloatArray, findings: Findings) -> Iterator[tuple[Batch, BatchCost]]:
        """Yield a pass's batches with their costs. Once `findings` has a wrong word, no longer words are included."""
        first, depth, costs = 0, 0, {}  # prefixes are numbered in order of their end states, and a batch takes a range
        for state in np.flatnonzero(counts[plan.prefix_length]).tolist():
            end = first + int(counts[plan.prefix_length, state])
            while first < end:
                needed = (plan.length if findings.wrong is None else len(findings.wrong.first)) - plan.prefix_length
                if needed != depth:
                    depth, costs = needed, self.costs(counts, plan.prefix_length, needed)
                prefixes = min(max(costs[state].batch, 1), end - first)
                yield Batch(state, first, first + prefixes, depth), costs[state]
                first += prefixes

    def margin(self, closest: ClosestWord | None, budget: Budget) -> float:
        """Return the margin, under the model's own forward pass, of the word with the smallest margin at its length.

        `closest.fast_logits` are the backend's logits, or None if the word was rechecked already. The recheck also
        tests the backend's estimate of its own rounding error, which was measured only on random words.
        """
        if closest is None or closest.fast_logits is None or closest.margin == np.inf:
            return np.inf if closest is None else closest.margin
        approximate = torch.tensor([closest.fast_logits], dtype=torch.float64, device=self.backend.exact.device)
        true = self.backend.recheck(words := ints([closest.word]), approximate, budget)
        _, margins = self.comparator.verdicts(true, self.moves.states_along(words)[:, -1])
        return float(margins[0])

    def wrong_rate(self) -> Agreement:
        """Return the exact rate of agreement at the first length that has a wrong word."""
        assert self.wrong is not None
        length = len(self.wrong.first)
        labels, label_of = label_groups(self.automaton.labels)
        totals = np.bincount(  # [label] the live words; `scored_states` leaves out states without a label
            label_of, count_by_end_state(self.moves, length)[length] * scored_states(self.automaton, None)
        )
        agreeing = totals - np.bincount(label_of, self.wrong.counts)
        shares = {labels[index]: float(agreeing[index] / totals[index]) for index in np.flatnonzero(totals)}
        share = float(agreeing.sum() / totals.sum())
        # Every word was counted, so there is no sample size (None), and both ends of each interval equal the rate.
        return Agreement(
            length, share, None, share, share, {label: Rate(rate, None, rate, rate) for label, rate in shares.items()}
        )
