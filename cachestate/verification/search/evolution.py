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

from cachestate.automata.moore import Word, symbol_numbers
from cachestate.automata.spec import Spec
from cachestate.backends.backend import Backend
from cachestate.backends.labels import needs_prefixes
from cachestate.util.arrays import ints
from cachestate.util.budget import Budget
from cachestate.verification.counterexamples import confirm
from cachestate.verification.evidence import Refuted
from cachestate.verification.search.archive import Archive
from cachestate.verification.search.mutation import RUN_END, Mutator
from cachestate.verification.search.repair import Repaired, repair_for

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


class CounterexampleSearch:
    def __init__(
        self, backend: Backend, spec: Spec, budget: Budget, rng: np.random.Generator, prefixes: Tensor | None = None
    ) -> None:
        """With `prefixes` [head, position], only words that begin with one of them are tried."""
        self.backend, self.running, self.task = backend, backend, backend.task
        self.spec, self.budget, self.rng = spec, budget, rng
        self.device = self.running.device
        self.prefixes = None if prefixes is None else prefixes.to(self.device)
        self.mutator = Mutator(len(spec.alphabet), self.device, rng)
        self.repair = repair_for(self.task, spec, self.mutator, rng)
        # Where a word's prefixes take passes of their own, a round tries words of one length, and only those.
        self.reads_prefixes = needs_prefixes(self.running)
        self.best: Refuted | None = None
        self.suspected: set[Word] = set()  # and run by the model's own pass
        self.shortest = self.longest = 0  # the lengths that are still open

    def run(self, shortest: int, longest: int, known: Refuted | None) -> list[Refuted]:
        """A word of `shortest` to `longest` symbols that is shorter than the one `known`, if one is found."""
        self.best, self.shortest, self.longest = known, max(shortest, 1), longest
        failures = 0
        with self.backend.working(), self.budget.bar("searching for a word that differs", STARTS, "start") as bar:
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
        archive = Archive(
            self.longest + 1, self.spec.table.states if self.spec.table else None, self.device
        )  # one more, for the known word
        if from_best and self.best is not None:
            symbols = symbol_numbers(self.task.alphabet, self.best.word)[-self.longest - 1 :]
            known = torch.tensor([symbols], device=self.device)
            archive.keep(
                known,
                torch.from_numpy(self.spec.trace(ints([symbols])).states).to(known),
                archive.signed_margin.new_zeros(1, 1),
            )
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
        mutator = self.mutator
        cells = archive.ranked(max(self.shortest - SHORTER_PARENTS, 1), self.longest + 1, mutator.generator)
        lengths = cells // archive.groups
        odds = 1 / (torch.arange(len(cells), device=self.device) + RANK_OFFSET)
        width = self.next_width(lengths, odds)
        count = self.round_size(width)
        if not len(cells):
            return mutator.fresh(count, width)

        fresh = int(FRESH * count)
        odds = odds if self.reads_prefixes else odds / (1 + (lengths - width).abs())
        parents = cells[mutator.drawn(odds[None], count - fresh)[0]]
        own = parents[:, None] // archive.groups
        wanted = torch.full_like(own, width)
        if self.reads_prefixes:
            shift = mutator.run_lengths(RUN_END, *own.shape) * (2 * mutator.below(2, *own.shape) - 1)
            wanted = (own + shift * (mutator.uniform(*own.shape) < RESIZED)).clamp(1, width)
        children = mutator.children(archive.words[parents], archive.states[parents], own, wanted, width)
        return torch.cat([mutator.fresh(fresh, width), children])

    def next_width(self, lengths: Tensor, odds: Tensor) -> int:
        """The longest open length, which shows all others too; or else any of them, or one near a close call's."""
        if self.reads_prefixes:
            return self.longest
        if not len(lengths) or self.rng.random() < ANY_LENGTH:
            return int(self.rng.integers(self.shortest, self.longest + 1))
        near = int(lengths[self.mutator.drawn(odds[None], 1)]) + self.rng.choice([-2, -1, 0, 0, 0, 1, 2])
        return int(np.clip(near, self.shortest, self.longest))

    def round_size(self, width: int) -> int:
        cost = self.running.cost
        count = np.clip(ROUND_WORK / cost.row_work(width, width), BATCH[0], max(BATCH[1], cost.full_rows))
        most = self.running.prefix_batch(width) if self.running.shares_prefixes else self.running.word_batch(width)
        return min(cost.filled(int(count)), most)

    def try_words(self, words: Tensor, archive: Archive) -> None:
        words, states, *_ = batch = self.repair(self.with_own_prefixes(words))
        self.budget.spend(WORK_PER_ROUND + WORK_PER_SYMBOL * words.numel() / self.running.cost.gain)
        signed_margin = self.signed_margin(batch)
        shortest = words.shape[1] + 1 - signed_margin.shape[1]
        least, rows = signed_margin.min(0)
        for column in (least <= self.backend.threshold).nonzero()[:, 0].tolist():
            if self.confirmed(words[rows[column], : shortest + column]):
                break
            signed_margin[:, column].masked_fill_(
                signed_margin[:, column] <= 0, torch.inf
            )  # rounding or a tie, which must not breed
        archive.keep(words, states, signed_margin)

    def with_own_prefixes(self, words: Tensor) -> Tensor:
        if self.prefixes is not None:
            begun = words[:, : self.prefixes.shape[1]]
            is_own = (begun[:, None] == self.prefixes).all(2).any(1, keepdim=True)
            begun[:] = begun.where(is_own, self.prefixes[self.mutator.below(len(self.prefixes), len(words))])
        return words

    def signed_margin(self, batch: Repaired) -> Tensor:
        """[word, length] for every prefix that is not empty, or only for the whole word."""
        own = batch.words.to(self.running.device)
        logits = (
            self.running.prefix_logits(own, self.budget)
            if self.reads_prefixes
            else self.running.word_logits(own, self.budget)[:, None]
        )
        logits = logits.to(self.device)
        if not (logits.sum().isfinite() or logits.isfinite().all()):
            if self.running is self.backend.definitive:
                self.task.readout.read(logits.flatten(0, 1))  # which says so
            self.running = self.backend.definitive  # float32 overflows in this model
            return self.signed_margin(batch)
        if self.reads_prefixes:
            return batch.comparator.signed_margin_along(logits, batch.words, batch.label_indices)[:, 1:].float()
        return batch.comparator.signed_margin(logits, batch.label_indices[:, -1:]).float()

    def confirmed(self, word: Tensor) -> bool:
        if (spelt := self.task.spelt(word.tolist())) in self.suspected:
            return False
        self.suspected.add(spelt)
        self.budget.spend(self.backend.exact.prefixes_work(1, len(word)))
        for refuted in confirm(self.backend, self.spec, spelt):
            self.best, self.longest = refuted, len(refuted.word) - 1
            return True
        return False
