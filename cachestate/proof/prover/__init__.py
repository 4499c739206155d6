"""Searches for a proof that a model gives an automaton's labels on every word up to a length.

The method is branch and bound with abstract interpretation, in rounds of rising effort.

`Conditions` states each of an automaton's labels as inequalities on the logits, and has its transitions (`moves`). The
proof shows that on every word the model's logits meet them, with a positive *margin*: the amount by which the tightest
one holds. A *near tie* is a word whose margin is too small to prove. The *backend* holds the model, and its *task* says
which tokens stand for a word. A length or case is *open* until it is proved. *Work* is counted in multiplications.

The words are the paths of the *trellis*, a layered DAG. Each vertex has a *stage*: an automaton state, and how many of
the fixed tokens that follow a word have been read. The words of each length are divided into *cases*, whose words share
their last token and their conditions. A case is split into subsets, its *regions*, until the margin bound of each is
high enough, and *fails* if that takes too many. Each round builds finer `Tables` (bounds on the keys and values at each
trellis edge) than the last, allows more regions per case, and takes up the unproved cases, shortest first. Once one
or two lengths have a failed case, the round leaves all greater lengths to the next.

Nothing here has to be trusted. The splits are recorded as *hints*, from which a separate checker recomputes every bound
when it reads the saved proof.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isqrt

import numpy as np

from cachestate.automata.moore import Word
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.batches import affordable_edges, region_work
from cachestate.proof.cases import Case, cases_of
from cachestate.proof.count_classes import countable_positions
from cachestate.proof.hints import Hints, Round
from cachestate.proof.prover.levels import CONSTRAINED_ABOVE, CONSTRAINED_LEVELS, LEVELS, ROUNDS, Level
from cachestate.proof.prover.parallel import is_worth_sharing, share_next_cases
from cachestate.proof.prover.refinement import BlockStats, Refiner, best_window, sample_block_stats, typical_error
from cachestate.proof.prover.round import CloseCall, RoundSearch
from cachestate.proof.reasons import LOOSE_BOUND, NEAR_TIE_REASON
from cachestate.proof.tables import Resolution, Tables
from cachestate.proof.trellis import Trellis, longest_in_limits
from cachestate.tasks.conditions import Conditions
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.executors import Executor, SerialExecutor

FEW_STAGES = 8  # a case with at most this many stages can be divided into one case for each; see `_by_stages`
MIN_REGIONS = 50  # no proof is started on a budget that cannot pay for this many


@dataclass(frozen=True)
class ProverResult:
    """What the prover has established so far."""

    margins: dict[int, float]  # a lower bound on the margin, for each length at which all cases are proved
    reasons: dict[int, str]  # why a length is open, if more time may not help: a near tie, or too loose a bound
    hints: Hints
    suspect: Word | None  # the shortest word found that violates its conditions
    weak_words: tuple[tuple[int, ...], ...] = ()  # some words at which the latest bounds were weakest


class Prover:
    """A resumable proof search, for a model and a task that `cases.can_bound` accepts."""

    def __init__(
        self, backend: ReferenceBackend, conditions: Conditions, length: int, executor: Executor | None = None
    ) -> None:
        self.backend, self.conditions, self.executor = backend, conditions, executor or SerialExecutor()
        # The greatest length to prove, lowered until the trellis is small enough. `goal` may fall during the search,
        # while `length` stays as it was when the cases were listed.
        self.length = self.goal = longest_in_limits(backend.task, conditions.moves, length, affordable_edges(backend))
        self.open: dict[int, list[Case]] = {}  # by length, as of the start of the current round
        self.least: dict[int, float] = {}  # by length, the least margin bound from the finished rounds
        self.reasons: dict[int, str] = {}  # this and `suspect` are as in `ProverResult`
        self.suspect: Word | None = None
        self.weak_words: Sequence[tuple[int, ...]] = ()
        self.stats: list[BlockStats] = []  # for each block after the first, statistics of sampled activations
        self.levels: Sequence[Level] = ()  # the settings of each round, chosen before the first
        self.rounds: list[Round] = []  # the hints of the finished rounds
        self.search: RoundSearch | None = None  # the current round; its arrays, such as `lengths`, are by case

    def advance(self, goal: int, budget: Budget, levels: int = ROUNDS) -> ProverResult:
        """Continue the search until it is finished or the budget ends, and return the results so far.

        Args:
            goal: The greatest length to prove. It can only lower the goal of earlier calls.
            budget: The computation and time allowed for this call.
            levels: The most rounds, counting those of earlier calls.
        """
        self.goal = min(self.goal, goal)
        if self.goal >= 1 and budget.work > MIN_REGIONS * region_work(self.backend.network):
            with suppress(OutOfTime), budget.bar("proving", self.goal, "length") as bar:
                while not budget.is_spent() and self.step(budget, min(levels, ROUNDS)):
                    bar.update(len(self.margins()) - bar.n)
        rounds = self.rounds if self.search is None else [*self.rounds, self.search.hints()]
        hints = Hints(tuple(stats.frame for stats in self.stats), tuple(rounds))
        return ProverResult(
            self.margins(), self.reasons | self.loose_reasons(), hints, self.suspect, tuple(self.weak_words)
        )

    def step(self, budget: Budget, levels: int) -> bool:
        """Bound the next regions, starting or ending a round where needed. Return whether there may be more to do."""
        if not self.open:
            self.list_cases()
        if self.search is None:
            cases = [case for length, of_length in self.open.items() if self.is_wanted(length) for case in of_length]
            if not cases or len(self.rounds) >= levels:
                return False
            self.search = self.start_round(cases, budget)

        search = self.search
        failed, enough = np.unique(search.lengths[search.has_failed]), search.level.failed_lengths
        longest = failed[enough - 1] if len(failed) >= enough else self.goal
        ties = [length for length, reason in self.reasons.items() if reason == NEAR_TIE_REASON]
        # The round skips the cases that this mask leaves out.
        search.is_wanted = (search.lengths <= min(longest, self.goal)) & ~np.isin(search.lengths, ties)
        if is_worth_sharing(search, self.executor):  # among the workers of a cluster
            close_calls = share_next_cases(search, self.executor, budget)
        else:
            if search.is_running_low():  # its frontier, the regions that wait to be bounded, cannot fill a batch
                search.begin_more(budget)  # adds postponed regions, or new cases
            close_calls = search.step(budget) if search.frontier else None
        if close_calls is None:
            self.end_round(search)
            return True
        for close_call in close_calls:
            self.record_close_call(close_call)
        self.weak_words = search.weak_words or self.weak_words
        return True

    def is_wanted(self, length: int) -> bool:
        """Return whether a length is within the goal and has no known near tie."""
        return length <= self.goal and self.reasons.get(length) != NEAR_TIE_REASON

    def list_cases(self) -> None:
        """List the cases of every length up to the goal, and sample the activations of the blocks after the first."""
        task, moves = self.backend.task, self.conditions.moves
        self.length = self.goal
        trellis = Trellis.of(task, moves, self.length)
        self.open = {size: cases_of(task, self.conditions, trellis, size) for size in range(1, self.length + 1)}
        if len(self.backend.network.blocks) > 1:
            # The first block's output often depends on the automaton's state. To separate the states by splitting on
            # symbols would take a split at every position, so each stage starts as its own case, unless there are many.
            for size, cases in self.open.items():
                self.open[size] = [part for case in cases for part in _by_stages(case, group=len(case.stages))]
        self.least = dict.fromkeys(self.open, np.inf)
        self.stats = sample_block_stats(self.backend, moves, self.length)

    def choose_levels(self, budget: Budget) -> Sequence[Level]:
        """Return the settings of the rounds, which depend on the error of linearising the first block."""
        if not self.stats or countable_positions(self.backend.network, len(self.backend.task.alphabet)):
            return LEVELS
        error = typical_error(self.tables_for(self.length, LEVELS[0], budget), self.stats)
        return CONSTRAINED_LEVELS if error > CONSTRAINED_ABOVE else LEVELS

    def tables_for(self, length: int, level: Level, budget: Budget) -> Tables:
        """Return the tables, not yet filled, for a round with these settings and words of up to that length."""
        # Each block after the first has a frame: the axes along which its keys and values are bounded.
        moves, frames = self.conditions.moves, [stats.frame for stats in self.stats]
        # After the first round, a model of one block gets a separate box around each head's output.
        by_head = not frames and self.backend.network.blocks[0].heads > 1 and bool(self.rounds)
        # The window is how many recent symbols a trellis edge records, and an edge gets up to 2 ** `cell_depth` boxes
        # around its keys and values. These are the coarsest tables, with a window of 1 and one box for each edge.
        tables = Tables(self.backend, moves, Resolution(length, 1, 0, by_head), frames)
        if not frames:
            return tables
        # If the first block's output depends only on the current token and on the counts of earlier ones, the first
        # `counted` positions are bounded by listing those counts. A longer window would then tell nothing more.
        counted = countable_positions(self.backend.network, len(self.backend.task.alphabet))
        window = 1 if counted else best_window(tables, moves, level.edges, budget)
        # A longer window multiplies the edges, and tells words apart as further boxes for an edge would.
        # `constrained` bounds each neuron's input over the attention outputs that words can give, not over a box.
        cell_depth = level.cell_depth if window == 1 or level.constrained else 1
        resolution = Resolution(length, window, cell_depth, counted=counted, constrained=level.constrained)
        return Tables(self.backend, moves, resolution, frames)

    def start_round(self, cases: list[Case], budget: Budget) -> RoundSearch:
        """Set up the next round, and return its search over the cases."""
        self.levels = self.levels or self.choose_levels(budget)
        tables = self.tables_for(cases[-1].length, level := self.levels[len(self.rounds)], budget)
        # The refiner chooses how the words on each edge are split to tighten the tables.
        refiner = Refiner(tables, self.stats, level.tolerance, level.split_depth)
        return RoundSearch(tables, refiner, self.conditions, cases, level)

    def end_round(self, search: RoundSearch) -> None:
        """Record a round's results, and carry its unproved cases to the next round, subdivided by stage.

        The first round is an exception: of its unproved cases, only those that failed are subdivided.
        """
        self.reasons, self.least = self.reasons | self.loose_reasons(), self.least_margins()
        self.open |= {length: [] for length in search.lengths.tolist()}
        for number in np.flatnonzero(~search.is_proved).tolist():
            case = search.cases[number]
            is_divided = search.has_failed[number] or self.rounds
            self.open[case.length] += _by_stages(case, group=isqrt(len(case.stages))) if is_divided else [case]
        self.rounds.append(search.hints())
        self.search = None

    def record_close_call(self, close_call: CloseCall) -> None:
        """Record a near tie or a counterexample that the search met, and lower the goal if longer words do not matter.

        They do not matter after a counterexample. Nor do they after a near tie if labels can forbid the next symbol
        (`task.sink`), since the labels of longer words then depend on the tied one.
        """
        # A margin of minus infinity stands for logits that are not finite.
        length, is_wrong = len(close_call.word), -np.inf < close_call.margin < 0
        if length > self.goal:
            return
        self.reasons[length] = NEAR_TIE_REASON
        if is_wrong:
            self.suspect = self.backend.task.decode(close_call.word)
        if is_wrong or self.backend.task.sink is not None:
            self.goal = length - 1

    def least_margins(self) -> dict[int, float]:
        """Return each length's least margin bound over its proved cases, including those of the current round."""
        least = np.array([np.inf, *self.least.values()])
        if (search := self.search) is not None:
            np.minimum.at(least, search.lengths[search.is_proved], search.least[search.is_proved])
        return dict(enumerate(least[1:].tolist(), 1))

    def margins(self) -> dict[int, float]:
        """Return the margin bound of each length at which all cases are proved."""
        unproved = {length for length, cases in self.open.items() if cases}
        if (search := self.search) is not None:
            unproved = (unproved - set(search.lengths.tolist())) | set(search.lengths[~search.is_proved].tolist())
        return {length: least for length, least in self.least_margins().items() if length not in unproved}

    def loose_reasons(self) -> dict[int, str]:
        """Return a reason for each open length for which more time is unlikely to help.

        Once the last round has ended, that is every open length. During it, that is every length with a failed case. In
        the first round, which takes seconds, it is none. In the rounds between, a failed case counts only if it
        `is_loose`: one of its latest regions had no finite bound, could not be split further, or had a point in its
        relaxation that violates the conditions.
        """
        if len(self.rounds) == ROUNDS:
            return {length: self.reasons.get(length, LOOSE_BOUND) for length, cases in self.open.items() if cases}
        if (search := self.search) is None or not self.rounds:
            return {}
        is_loose = search.has_failed & (search.is_loose | (len(self.rounds) + 1 == ROUNDS))
        return {length: self.reasons.get(length, LOOSE_BOUND) for length in search.lengths[is_loose].tolist()}


def _by_stages(case: Case, group: int) -> list[Case]:
    """Divide a case into cases of one stage each, or of `group` stages each if it has more than `FEW_STAGES`."""
    size = 1 if len(case.stages) <= FEW_STAGES else group
    return [replace(case, stages=case.stages[first : first + size]) for first in range(0, len(case.stages), size)]
