"""How far the tree goes.

A walk tries every word up to one length, and keeps nothing for a longer one but its measure of the work. So walks
are repeated at greater lengths, each many times the work of the last, until the range ends or the next would not fit
in the budget. The plan rests on counted work alone, so it is the same on any machine.
"""

from dataclasses import dataclass

from cachestate.automata.levelled.cover import Covers
from cachestate.base.budget import Budget
from cachestate.extractor.survey import Survey
from cachestate.extractor.tree.walk import BYTES_PER_WORD, OutOfBudget, Walked, walk
from cachestate.question.runner import Runner

GROWTH = 12  # each walk is about this many times the work of the last, so under a tenth is done twice
FIRST_WORDS = 16  # the first walk counts as this many words, so that the second is not tiny too
TRUSTED_SYMBOLS = 4  # a forecast is trusted for twice the length walked and this many symbols more
NEARLY_DONE = 4  # a walk goes to the end of the range if that takes less than this many times its work


@dataclass(frozen=True)
class _Plan:
    length: int
    words: float  # forecast
    limit: str | None  # the budget that allows no more


def run_tree(runner: Runner, budget: Budget) -> Survey:
    walked = walk(runner, 0, Budget(memory=budget.memory))
    stopped = None
    with budget.bar("tree", 1, "word") as bar:
        while walked.length < runner.question.length and not stopped:
            plan = _plan(walked, runner, budget)
            stopped = plan.limit
            if plan.length > walked.length:
                bar.unit_scale, bar.total, bar.n = True, plan.words, 0
                bar.set_description(f"words of up to {plan.length} symbols", refresh=False)
                try:
                    walked = walk(runner, plan.length, budget, bar.update)
                except OutOfBudget as out:
                    stopped = out.budget
    return Survey(Covers(walked.behaviour()), stopped, min(walked.margins), tuple(walked.margins))


def _plan(walked: Walked, runner: Runner, budget: Budget) -> _Plan:
    forecast = _Forecast(walked, runner)
    end = runner.question.length
    # The next walk is the last if one more after it could not be paid for. Then it goes as far as it can.
    is_last = forecast.work(walked.length) * GROWTH**2 > budget.work
    length = walked.length
    while length < end:
        words = forecast.words(length + 1)
        if words * BYTES_PER_WORD > budget.memory / 2:  # the other half is for the batches
            return _Plan(length, forecast.words(length), "memory")
        if forecast.work(length + 1) > budget.work:
            return _Plan(length, forecast.words(length), "seconds")
        enough = words > GROWTH * max(forecast.words(walked.length), FIRST_WORDS)
        untrusted = length >= 2 * walked.length + TRUSTED_SYMBOLS
        nearly_done = forecast.words(end) < NEARLY_DONE * words
        if length > walked.length and (untrusted or (enough and not is_last)) and not nearly_done:
            break
        length += 1
    return _Plan(length, forecast.words(length), None)


class _Forecast:
    """The size of a longer walk, if each further level grows as the last ones did."""

    def __init__(self, walked: Walked, runner: Runner) -> None:
        self.walked, self.runner = walked, runner
        self.counts = [1, *walked.counts]  # [length] words tried
        self.ratio: float = len(runner.question.alphabet)
        if len(self.counts) >= 3:  # over two levels, since many languages alternate
            self.ratio = max((self.counts[-1] / max(self.counts[-3], 1)) ** 0.5, 1)

    def words(self, length: int) -> float:
        more = length - self.walked.length
        if self.ratio == 1:
            return sum(self.counts) + self.counts[-1] * more
        growth = self.ratio ** min(more, 64)  # which is past any budget already, and does not overflow
        return sum(self.counts) + self.counts[-1] * self.ratio * (growth - 1) / (self.ratio - 1)

    def work(self, length: int) -> float:
        """Each word at the price of one in the last walk, whose smaller batches make that a slight excess."""
        if not self.walked.length:
            return 0.0
        dearer = 1 if self.runner.has_cache else self.pass_work(length) / self.pass_work(self.walked.length)
        return self.walked.work / sum(self.counts) * dearer * self.words(length)

    def pass_work(self, length: int) -> float:
        """Without a cache, a word's price grows with its length."""
        tokens = len(self.runner.question.prompt) + length + len(self.runner.question.suffix)
        return self.runner.cost.row_work(tokens, tokens)
