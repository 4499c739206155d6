"""Searching for a short word on which model and automaton differ, with nothing but forward passes.

A word's *slack* is how far the model is from giving it another label than the automaton's. For each length and each
state, the word with the least slack so far is kept, and the closest calls among those are mutated most often. With
learned positions a flaw may belong to one length, so every length keeps its own words. Once a word differs, only
shorter ones are looked for. The search can never show that there is none.

Words are made, run, compared and kept on the runner's device.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word, symbol_numbers
from cachestate.automata.paths import live_moves
from cachestate.base.budget import Budget
from cachestate.extractor.archive import Archive
from cachestate.extractor.mutation import RUN_END, Breeder
from cachestate.extractor.rates import confirm
from cachestate.question.evidence import Refuted
from cachestate.question.fast.scout import Scout
from cachestate.question.judge import shown_judge_for
from cachestate.question.labelling import last_batch, last_work, needs_prefixes, prefix_batch, prefix_work

BATCH = 16, 256  # the fewest and the most words of a round...
ROUND_WORK = 5e8  # ...which takes about this: small rounds build on each other sooner, and large ones repay their calls
WORK_PER_ROUND, WORK_PER_SYMBOL = 4e7, 1500  # of making and filing its words
FRESH = 1 / 16  # of a round's words owe nothing to the kept ones
RANK_OFFSET = 8  # the r-th closest call is a parent with odds 1 / (r + this)
RESIZED = 0.4  # of the children get another length than their parent's
ANY_LENGTH = 0.3  # of the rounds that try one length take any, so that none is skipped
SHORTER_PARENTS = 4  # symbols: words this much shorter than any that could differ are still kept, as parents
PATIENCE = 30  # rounds without progress for a start, and two more for each open length, before all is forgotten
PROGRESS = 0.02  # of the least slack: a smaller step down is none
NEAR = 0.7  # of the first round's least slack: where no round gets below that, another start would not either
STARTS = 3  # in a row that find no shorter word, before giving up with budget left


class Search:
    def __init__(
        self, scout: Scout, automaton: Automaton, budget: Budget, rng: np.random.Generator, heads: Tensor | None = None
    ) -> None:
        """With `heads` [head, position], only words that begin with one of them are tried."""
        self.scout, self.runner, self.question = scout, scout.quick, scout.exact.question
        self.automaton, self.budget, self.rng = automaton, budget, rng
        self.device = self.runner.device
        self.heads = None if heads is None else heads.to(self.device)
        self.breeder = Breeder(live_moves(automaton, self.question.shown_sink), self.device, rng)
        self.judge = shown_judge_for(self.question, automaton, self.device)
        # Where a word's prefixes take passes of their own, a round tries words of one length, and only those.
        self.reads_prefixes = needs_prefixes(self.runner)
        self.best: Refuted | None = None
        self.suspected: set[Word] = set()  # and run by the model's own pass
        self.shortest = self.longest = 0  # the lengths that are still open

    def run(self, shortest: int, longest: int, known: Refuted | None) -> list[Refuted]:
        """A word of `shortest` to `longest` symbols that is shorter than the one `known`, if one is found."""
        self.best, self.shortest, self.longest = known, max(shortest, 1), longest
        failures = 0
        with self.scout.working(), self.budget.bar("searching for a word that differs", STARTS, "start") as bar:
            while failures < STARTS and self.is_open():
                before = self.best
                has_gained = self.start(from_best=failures == 0)
                failures = failures + 1 if has_gained else STARTS
                failures = failures if self.best is before else 0
                bar.update(failures - bar.n)
        return [] if self.best is None or self.best is known else [self.best]

    def is_open(self) -> bool:
        return self.shortest <= self.longest and not self.budget.is_spent()

    def start(self, from_best: bool) -> bool:
        """Rounds from an empty memory, for as long as they make progress. Returns whether they came near a flaw."""
        archive = Archive(self.longest + 1, self.automaton.states, self.device)  # one more, for the known word
        if from_best and self.best is not None:
            symbols = symbol_numbers(self.question.alphabet, self.best.word)[-self.longest - 1 :]
            known = torch.tensor([symbols], device=self.device)
            archive.keep(known, self.breeder.states_along(known), archive.slack.new_zeros(1, 1))
        first, record, idle = np.inf, np.inf, 0
        while self.is_open() and idle < PATIENCE + 2 * (self.longest - self.shortest):
            longest = self.longest
            self.try_words(self.next_words(archive), archive)
            least = archive.least(self.shortest, self.longest)
            idle += 1
            if self.longest < longest or least < (1 - PROGRESS) * record:
                record, idle = least, 0
            first = least if first == np.inf else first
        return bool(record < NEAR * first) or (from_best and self.best is not None)

    def next_words(self, archive: Archive) -> Tensor:
        breeder = self.breeder
        cells = archive.ranked(max(self.shortest - SHORTER_PARENTS, 1), self.longest + 1, breeder.generator)
        lengths = cells // archive.groups
        odds = 1 / (torch.arange(len(cells), device=self.device) + RANK_OFFSET)
        width = self.next_width(lengths, odds)
        count = self.round_size(width)
        if not len(cells):
            return breeder.fresh(count, width)

        fresh = int(FRESH * count)
        odds = odds if self.reads_prefixes else odds / (1 + (lengths - width).abs())
        parents = cells[breeder.drawn(odds[None], count - fresh)[0]]
        own = parents[:, None] // archive.groups
        wanted = torch.full_like(own, width)
        if self.reads_prefixes:
            shift = breeder.run_lengths(RUN_END, *own.shape) * (2 * breeder.below(2, *own.shape) - 1)
            wanted = (own + shift * (breeder.uniform(*own.shape) < RESIZED)).clamp(1, width)
        children = breeder.children(archive.words[parents], archive.states[parents], own, wanted, width)
        return torch.cat([breeder.fresh(fresh, width), children])

    def next_width(self, lengths: Tensor, odds: Tensor) -> int:
        """The longest open length, which shows all others too; or else any of them, or one near a close call's."""
        if self.reads_prefixes:
            return self.longest
        if not len(lengths) or self.rng.random() < ANY_LENGTH:
            return int(self.rng.integers(self.shortest, self.longest + 1))
        near = int(lengths[self.breeder.drawn(odds[None], 1)]) + self.rng.choice([-2, -1, 0, 0, 0, 1, 2])
        return int(np.clip(near, self.shortest, self.longest))

    def round_size(self, width: int) -> int:
        cost = self.runner.cost
        count = np.clip(ROUND_WORK / cost.row_work(width, width), BATCH[0], max(BATCH[1], cost.full_rows))
        most = (prefix_batch if self.runner.shares_prefixes else last_batch)(self.runner, width)
        return min(cost.filled(int(count)), most)

    def try_words(self, words: Tensor, archive: Archive) -> None:
        words, states = self.breeder.kept_live(self.with_own_heads(words))
        self.budget.spend(WORK_PER_ROUND + WORK_PER_SYMBOL * words.numel() / self.runner.cost.gain)
        slack = self.slack(words, states)
        shortest = words.shape[1] + 1 - slack.shape[1]
        least, rows = slack.min(0)
        for column in (least <= self.scout.threshold).nonzero()[:, 0].tolist():
            if self.confirmed(words[rows[column], : shortest + column]):
                break
            slack[:, column].masked_fill_(slack[:, column] <= 0, torch.inf)  # rounding or a tie, which must not breed
        archive.keep(words, states, slack)

    def with_own_heads(self, words: Tensor) -> Tensor:
        if self.heads is not None:
            begun = words[:, : self.heads.shape[1]]
            is_own = (begun[:, None] == self.heads).all(2).any(1, keepdim=True)
            begun[:] = begun.where(is_own, self.heads[self.breeder.below(len(self.heads), len(words))])
        return words

    def slack(self, words: Tensor, states: Tensor) -> Tensor:
        """[word, length] for every prefix that is not empty, or only for the whole word."""
        self.budget.spend(last_work(self.runner, *words.shape))
        own = words.to(self.runner.device)
        logits = self.runner.prefix_logits(own) if self.reads_prefixes else self.runner.last_logits(own)[:, None]
        logits = logits.to(self.device)
        if not (logits.sum().isfinite() or logits.isfinite().all()):
            if self.runner is self.scout.own.runner:
                self.question.readout.read(logits.flatten(0, 1))  # which says so
            self.runner = self.scout.own.runner  # float32 overflows in this model
            return self.slack(words, states)
        if self.reads_prefixes:
            return self.judge.slack_along(logits, words, states)[:, 1:].float()
        return self.judge.slack(logits, states[:, -1:]).float()

    def confirmed(self, word: Tensor) -> bool:
        if (spelt := self.question.spelt(word.tolist())) in self.suspected:
            return False
        self.suspected.add(spelt)
        self.budget.spend(prefix_work(self.scout.exact, 1, len(word)))
        for refuted in confirm(self.scout, self.automaton, spelt):
            self.best, self.longest = refuted, len(refuted.word) - 1
            return True
        return False
