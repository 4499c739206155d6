"""Rates of agreement on sampled words, drawn in one of the ways of `--words`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word
from cachestate.automata.paths import Paths, choose, label_groups, scored_states, states_along
from cachestate.base.arrays import BoolArray, FloatArray, IntArray, ints
from cachestate.base.budget import Budget
from cachestate.base.errors import Error
from cachestate.extractor.rates import affordable_length, confirm, round_size
from cachestate.extractor.shares import rates
from cachestate.extractor.word_lists import read_words_file
from cachestate.question.evidence import Agreement, Evidence, Sampled
from cachestate.question.fast.scout import Scout
from cachestate.question.labelling import last_batch, last_work, read_last
from cachestate.question.options import WAYS_TO_DRAW
from cachestate.question.predicting import Front
from cachestate.question.runner import Runner

SAMPLES = 2000  # a rate near 99% is then known to about half a point
BYTES_PER_CELL = 80  # for each length and state: the counts, the shares, and the odds of drawing

Words = str | list[IntArray]  # a way to draw them, or a file's, by length


def words_for(runner: Runner, given: str) -> Words:
    """Raises before any work is done, if they cannot be had."""
    question = runner.question
    if given == "model" and (question.suffix or not set(question.alphabet) <= set(question.outputs)):
        raise Error("--words model needs a language model: every symbol must be an output, and there is no suffix")
    if given not in WAYS_TO_DRAW and not Path(given).exists():
        raise Error(f"--words must be {', '.join(WAYS_TO_DRAW)} or a file, and there is no file {given}")
    return given if given in WAYS_TO_DRAW else read_words_file(given, question)


def sample(
    scout: Scout, automaton: Automaton, covered: int, words: Words, budget: Budget, rng: np.random.Generator
) -> list[Evidence]:
    """Rates past the length `covered`."""
    runner = scout.exact
    fitting = int(budget.memory / (BYTES_PER_CELL * automaton.states))  # the longest words whose tables fit
    if isinstance(words, list):
        tally = _Tally(runner, automaton, words[-1].shape[1])
        tally.add_listed(scout, [own for own in words if own.shape[1] > covered], budget)
    elif (length := min(affordable_length(runner, covered), fitting)) > covered:
        tally = _Tally(runner, automaton, length)
        with scout.working():
            tally.add_drawn(scout, words, budget, rng)
        scout.audit(tally.lead)
    else:
        return []
    return [Sampled(tuple(tally.rows(covered + 1))), *confirm(scout, automaton, tally.lead)]


@dataclass(frozen=True)
class _Draw:
    paths: Paths
    state_shares: FloatArray  # [length, state] of its words' prefixes


class _Tally:
    def __init__(self, runner: Runner, automaton: Automaton, length: int) -> None:
        self.runner, self.automaton, self.length = runner, automaton, length
        self.labels, self.label_of = label_groups(automaton)
        self.tried, self.failed = np.zeros((2, length + 1, automaton.states))
        self.drawn = np.zeros_like(self.tried)  # how many prefixes were to be expected in each state...
        self.wanted: FloatArray | None = None  # ...and its due share; None if words are drawn as they are due
        self.lead: Word | None = None

    def add_listed(self, scout: Scout, by_length: list[IntArray], budget: Budget) -> None:
        """Only the words themselves count, and not their prefixes."""
        runner = scout.own.runner
        for words in by_length:
            step = last_batch(runner, words.shape[1])
            for batch in np.split(words, range(step, len(words), step)):
                if budget.is_spent():
                    return
                budget.spend(last_work(runner, *batch.shape))
                differing = read_last(runner, batch)[0].renamed(runner.question.shown).differing(self.automaton)
                has_label = scored_states(self.automaton, None)[states_along(self.automaton, batch)]
                self.count(batch, differing, has_label & (np.arange(batch.shape[1] + 1) == batch.shape[1]))

    def add_drawn(self, scout: Scout, way: str, budget: Budget, rng: np.random.Generator) -> None:
        runner, sink = self.runner, self.runner.question.shown_sink
        draws = cycle([None] if way == "model" else self.plan(is_balanced=way == "balanced"))
        is_scored = scored_states(self.automaton, sink)
        step = round_size(runner if way == "model" else scout.quick, self.length)
        with budget.bar("sampling", SAMPLES, "word") as bar:
            for done, draw in zip(range(0, SAMPLES, step), draws):
                if budget.is_spent():
                    return
                count = min(step, SAMPLES - done)
                if draw is None:
                    words = _generated(runner, count, self.length, budget, rng)
                else:
                    words = draw.paths.draw(count, rng)
                    budget.spend(draw.paths.work(count))
                    self.drawn[: len(draw.state_shares)] += count * draw.state_shares
                differing = scout.label_prefixes(words, budget).renamed(runner.question.shown).differing(self.automaton)
                self.count(words, differing, is_scored[states_along(self.automaton, words)])
                bar.update(count)

    def plan(self, is_balanced: bool) -> list[_Draw]:
        """Balanced words end at two lengths, since a label may be one of even lengths only, or of odd ones."""
        sink = self.runner.question.shown_sink
        paths = [Paths(self.automaton, self.length, sink)]
        self.wanted = paths[0].live_shares() * scored_states(self.automaton, sink)
        if is_balanced:
            totals = np.array([np.bincount(self.label_of, shares)[self.label_of] for shares in self.wanted])
            worth = np.divide(
                1, totals, out=np.zeros_like(totals), where=totals > 1e-300
            )  # of one word, at each length
            self.wanted = self.wanted * worth
            ends = self.length, max(self.length - 1, 1)
            paths = [Paths(self.automaton, end, sink, worth[end]) for end in ends]
        return [_Draw(own, own.drawn_shares()) for own in paths]

    def count(self, words: IntArray, differing: BoolArray, counted: BoolArray) -> None:
        """The last two are [word, length + 1]."""
        rows, lengths = np.broadcast_to(counted, differing.shape).nonzero()
        cells = lengths, states_along(self.automaton, words)[rows, lengths]
        np.add.at(self.tried, cells, 1)
        np.add.at(self.failed, cells, differing[rows, lengths])
        for size, row in np.argwhere(differing.T)[:1]:  # the shortest
            if self.lead is None or size < len(self.lead):
                self.lead = self.runner.question.spelt(words[row, :size])

    def rows(self, shortest: int) -> Iterator[Agreement]:
        is_scored = scored_states(self.automaton, None)
        for length in range(shortest, self.length + 1):
            tried, failed = self.tried[length], self.failed[length]
            counts = (tried, tried) if self.wanted is None else (self.wanted[length], self.drawn[length] * is_scored)
            for whole in rates(0 * self.label_of, *counts, tried, failed).values():
                by_label = {
                    self.labels[own]: rate for own, rate in rates(self.label_of, *counts, tried, failed).items()
                }
                yield Agreement(length, whole.share, whole.samples, whole.low, whole.high, by_label)


def _generated(runner: Runner, count: int, length: int, budget: Budget, rng: np.random.Generator) -> IntArray:
    """Each symbol from the model's softmax over the symbols. Without a prompt, the first is any."""
    front, rows = Front.of(runner, ints([[]]), budget), np.zeros(count, np.int64)
    for _ in range(length):
        front, rows = front.stepped(rows, choose(front.chances[rows], rng), budget)
    return front.words[rows]
