"""Runs one round of a proof search on the workers of a cluster, with each of its cases as a job of its own.

A *case* is a set of words, which branch and bound splits into regions until each has a high enough bound on its margin
(the gap in logits to a wrong label). A *round* tries the cases with one set of tables that bound the keys and values.
Those are filled in the calling process, and sent to the workers, which return each case's tree of splits. A budget
counts *work*, in units of about one multiplication. An executor's `pace` is its speed relative to one machine.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cachestate.proof.batches import region_work
from cachestate.proof.prover.round import CloseCall, RoundSearch
from cachestate.proof.regions import Tree
from cachestate.util import clock
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.executors import Executor
from cachestate.util.thread_pools import evaluating


@dataclass(frozen=True)
class _Outcome:
    """The result of one case. The fields after `tree` are its entries in the arrays of `RoundSearch`."""

    close_calls: list[CloseCall]  # the words that were found to have too small a margin
    weak_words: Sequence[tuple[int, ...]]  # those at which the bounds were weakest
    work: float
    tree: Tree
    waiting: int  # the number of regions that are not yet bounded
    least: float  # the least margin bound among the proved regions
    has_failed: bool  # whether the round has given up on the case
    # Whether one of its latest regions had no finite bound, could not be split further, or had bounds on its
    # activations that include a point with a wrong label.
    is_loose: bool


@dataclass(frozen=True)
class _CaseJob:
    """Searches one of the round's cases, within that much work and time."""

    search: RoundSearch
    work: float
    seconds: float

    @evaluating()  # without gradients
    def __call__(self, number: int) -> _Outcome | None:
        """Return the outcome, or None if the work or the time ends first."""
        whole, budget, close_calls = self.search, Budget(self.work, clock.now() + self.seconds), list[CloseCall]()
        search = RoundSearch(whole.tables, whole.refiner, whole.conditions, [whole.cases[number]], whole.level)
        try:
            search.begin_more(budget)
            while search.frontier and not close_calls:
                if budget.is_spent():
                    return None
                close_calls += search.step(budget)
        except OutOfTime:
            return None
        state = search.waiting[0], search.least[0], search.has_failed[0], search.is_loose[0]
        return _Outcome(close_calls, search.weak_words, self.work - budget.work, search.forest.tree(0), *state)


def is_worth_sharing(search: RoundSearch, executor: Executor) -> bool:
    """Return whether the executor is a cluster, and a case of this round may take enough work to be sent to it."""
    # `part_work` is the least work that is worth sending, and `effort` the most regions for one case.
    return 0 < executor.part_work <= search.level.effort * region_work(search.tables.backend.network)


def share_next_cases(search: RoundSearch, executor: Executor, budget: Budget) -> list[CloseCall] | None:
    """Search the next cases on the workers, and return their close calls, or None if no case is left.

    Raises:
        OutOfTime: If the budget ends. The cases before the first unfinished one keep their results.
    """
    if not len(numbers := search.next_cases(budget)):
        return None
    job, close_calls = _CaseJob(search, budget.work, budget.deadline - clock.now()), []
    for number, outcome in zip(numbers.tolist(), executor.answers(job, numbers.tolist(), budget)):
        if outcome is None:
            budget.spend(job.work / executor.pace)
            raise OutOfTime
        search.forest.add_tree(number, outcome.tree)
        search.waiting[number], search.least[number] = outcome.waiting, outcome.least
        search.has_failed[number], search.is_loose[number] = outcome.has_failed, outcome.is_loose
        search.begun = number + 1
        search.weak_words += outcome.weak_words
        budget.spend(outcome.work / executor.pace)
        if (close_calls := outcome.close_calls) or budget.is_spent():  # a close call may make the others needless
            break
    return close_calls
