"""An evolutionary search for a short word on which a model and a specification differ, using only forward passes.

It minimises the *signed margin*: the gap in logits between the expected label and the best other one, which is negative
for a counterexample. An archive keeps the word with the smallest margin for each length and each state of the
specification (the machine that gives the expected labels). The smaller its margin, the more often a word is mutated.
Every length keeps its own words because, with learned position embeddings, a flaw may occur at only one length. When
the search stalls, it makes a new *start* with a fresh archive. Once a word differs, only shorter ones are sought. The
search can never show that there is no counterexample.

The *backend* computes the model's logits, perhaps in float32, and its `task` holds the alphabet and the `readout`, the
rule from logits to labels. Its `definitive` form is the model's own forward pass, which confirms each counterexample
(a `Refuted`). Words are generated, run, compared and stored on the backend's device, a *round* (one batch) at a time.
All words of a round have one length, its *width*. *Work* is in units of about one multiplication.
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
from cachestate.verification.search.repair_operator import Repaired, repair_for

BATCH = 16, 256  # the fewest and the most words in a round
# The work that a round should take. Small rounds build on each other sooner, and large ones have less overhead.
ROUND_WORK = 5e8
WORK_PER_ROUND, WORK_PER_SYMBOL = 4e7, 1500  # for generating and archiving the words
FRESH_SHARE = 1 / 16  # of a round's words are drawn at random, without a parent
RANK_OFFSET = 8  # the word with the r-th smallest margin is chosen as a parent with weight 1 / (r + this)
RESIZED_SHARE = 0.4  # of the children get a different length from their parent's
ANY_LENGTH_SHARE = 0.3  # of the rounds that test a single length choose it uniformly, so that no length is skipped
SHORTER_PARENTS = 4  # a parent may be this many symbols shorter than the shortest length that is searched
PATIENCE = 30  # rounds without progress before a restart, plus two for each length that is still searched
PROGRESS = 0.02  # the relative decrease in the smallest margin that counts as progress
PROMISING_RATIO = 0.7  # a restart is worth trying if the smallest margin fell below this share of the first round's
STARTS = 3  # consecutive starts that find no shorter word, after which the search gives up


class CounterexampleSearch:
    """Searches for counterexamples until the budget ends or restarts stop helping.

    Args:
        backend: Computes the model's logits.
        spec: Gives the expected labels.
        budget: The work and the time that may be spent.
        rng: The source of all randomness.
        prefixes: [prefix, position]. If given, only words that begin with one of them are tried.
    """

    def __init__(
        self, backend: Backend, spec: Spec, budget: Budget, rng: np.random.Generator, prefixes: Tensor | None = None
    ) -> None:
        # `active` computes the logits. It becomes the definitive backend if float32 overflows.
        self.backend, self.active, self.task = backend, backend, backend.task
        self.spec, self.budget, self.rng = spec, budget, rng
        self.device = self.active.device
        self.prefixes = None if prefixes is None else prefixes.to(self.device)
        self.mutator = Mutator(len(spec.alphabet), self.device, rng)
        self.repair = repair_for(self.task, spec, self.mutator, rng)  # replaces symbols that `spec` does not allow
        # Whether a round also tests every prefix of its words, as one pass of a causal model allows.
        self.reads_prefixes = needs_prefixes(self.active)
        self.best: Refuted | None = None  # the shortest confirmed counterexample
        self.rechecked: set[Word] = set()  # words that have been run by the model's own forward pass
        self.shortest = self.longest = 0  # the *open* lengths, at which a counterexample is still sought

    def run(self, shortest: int, longest: int, known: Refuted | None) -> list[Refuted]:
        """Search among words of `shortest` to `longest` symbols, starting from the `known` counterexample if given.

        Returns:
            The shortest new counterexample, or an empty list.
        """
        self.best, self.shortest, self.longest = known, max(shortest, 1), longest
        failures = 0  # consecutive starts that found no shorter word
        # `working` keeps torch's idle threads from competing with the backend's.
        with self.backend.working(), self.budget.bar("searching for a word that differs", STARTS, "start") as bar:
            while failures < STARTS and self.is_open():
                before = self.best
                is_promising = self.start(from_best=failures == 0)
                failures = failures + 1 if is_promising else STARTS
                failures = failures if self.best is before else 0
                bar.update(failures - bar.n)
        return [] if self.best is None or self.best is known else [self.best]

    def is_open(self) -> bool:
        """Return whether any length and any budget are left."""
        return self.shortest <= self.longest and not self.budget.is_spent()

    def start(self, from_best: bool) -> bool:
        """Run rounds on a new archive until they stall, and return whether a restart is worth trying.

        With `from_best`, the archive is seeded with the best counterexample so far.
        """
        # The archive must also hold the best counterexample, which is one symbol longer than the open lengths.
        # `spec.table` is the specification as an explicit automaton, if it is one.
        archive = Archive(self.longest + 1, self.spec.table.states if self.spec.table else None, self.device)
        if from_best and self.best is not None:
            symbols = symbol_numbers(self.task.alphabet, self.best.word)[-self.longest - 1 :]
            known = torch.tensor([symbols], device=self.device)
            states = torch.from_numpy(self.spec.trace(ints([symbols])).states).to(known)  # after each prefix
            archive.keep(known, states, signed_margin=archive.signed_margin.new_zeros(1, 1))
        # The smallest margin after the first round, the smallest at the last progress, and the rounds since then.
        first, record, idle = np.inf, np.inf, 0
        while self.is_open() and idle < PATIENCE + 2 * (self.longest - self.shortest):
            longest = self.longest
            self.try_words(self.next_words(archive), archive)
            least = archive.least(self.shortest, self.longest)
            idle += 1
            if self.longest < longest or least < (1 - PROGRESS) * record:
                record, idle = least, 0
            first = least if first == np.inf else first
        return bool(record < PROMISING_RATIO * first) or (from_best and self.best is not None)

    def next_words(self, archive: Archive) -> Tensor:
        """Return a round's words [word, position]: a few random ones, and mutations of archived ones."""
        mutator = self.mutator
        # The archive's occupied cells, smallest margin first. A cell holds one word, at the index
        # length * groups + state % groups, so states that are equal modulo `groups` share a cell.
        cells = archive.ranked(max(self.shortest - SHORTER_PARENTS, 1), self.longest + 1, mutator.generator)
        lengths = cells // archive.groups
        weights = 1 / (torch.arange(len(cells), device=self.device) + RANK_OFFSET)
        width = self.next_width(lengths, weights)
        count = self.round_size(width)
        if not len(cells):
            return mutator.fresh(count, width)

        fresh = int(FRESH_SHARE * count)
        weights = weights if self.reads_prefixes else weights / (1 + (lengths - width).abs())
        parents = cells[mutator.drawn(weights[None], count - fresh)[0]]  # drawn in proportion to the weights
        parent_lengths = parents[:, None] // archive.groups
        wanted = torch.full_like(parent_lengths, width)  # the children's lengths; their rows are filled up to `width`
        if self.reads_prefixes:  # some children grow or shrink by a geometrically distributed amount
            amount = mutator.run_lengths(RUN_END, *parent_lengths.shape)
            shift = amount * (2 * mutator.below(2, *parent_lengths.shape) - 1)  # `below(n)` is uniform on range(n)
            wanted = (parent_lengths + shift * (mutator.uniform(*parent_lengths.shape) < RESIZED_SHARE)).clamp(1, width)
        children = mutator.children(archive.words[parents], archive.states[parents], parent_lengths, wanted, width)
        return torch.cat([mutator.fresh(fresh, width), children])

    def next_width(self, lengths: Tensor, weights: Tensor) -> int:
        """Choose the length of a round's words.

        With `reads_prefixes`, it is the longest open length. Otherwise it is drawn uniformly, or near one of the
        archived words' `lengths`, which is drawn in proportion to `weights`.
        """
        if self.reads_prefixes:
            return self.longest
        if not len(lengths) or self.rng.random() < ANY_LENGTH_SHARE:
            return int(self.rng.integers(self.shortest, self.longest + 1))
        near = int(lengths[self.mutator.drawn(weights[None], 1)]) + self.rng.choice([-2, -1, 0, 0, 0, 1, 2])
        return int(np.clip(near, self.shortest, self.longest))

    def round_size(self, width: int) -> int:
        """Return how many words of that length make a round."""
        # It takes `full_rows` words to keep the device busy. `filled` rounds up to a multiple of the number of words
        # that are computed together with SIMD instructions.
        cost = self.active.cost
        count = np.clip(ROUND_WORK / cost.row_work(width, width), BATCH[0], max(BATCH[1], cost.full_rows))
        # The most words that the backend runs in one batch.
        limit = self.active.prefix_batch(width) if self.active.shares_prefixes else self.active.word_batch(width)
        return min(cost.filled(int(count)), limit)

    def try_words(self, words: Tensor, archive: Archive) -> None:
        """Run a round's words, recheck those that look wrong, and update the archive."""
        words, states, *_ = batch = self.repair(self.with_required_prefixes(words))
        # `gain` is the speed-up from float32 or a GPU.
        self.budget.spend(WORK_PER_ROUND + WORK_PER_SYMBOL * words.numel() / self.active.cost.gain)
        self.budget.spend(2 * self.spec.work(*words.shape))  # for repairing the words, and for their expected labels
        signed_margin = self.signed_margin(batch)
        self.take_wrong_words(words, states, signed_margin)
        archive.keep(words, states, signed_margin)

    def take_wrong_words(self, words: Tensor, states: Tensor, signed_margin: Tensor) -> None:
        """Record the shortest confirmed counterexample. The margins of false alarms are set to infinity in place."""
        shortest = words.shape[1] + 1 - signed_margin.shape[1]  # the prefix length of the first column
        least, rows = signed_margin.min(0)
        # A margin up to `threshold` is negative, or so small that the backend's error could hide a counterexample.
        for column in (least <= self.backend.threshold).nonzero()[:, 0].tolist():
            if self.confirmed(words[rows[column], : shortest + column]):
                break
            # These words look wrong only through rounding or a tie, so they must not become parents.
            signed_margin[:, column].masked_fill_(signed_margin[:, column] <= 0, torch.inf)

    def with_required_prefixes(self, words: Tensor) -> Tensor:
        """Overwrite the beginning of each word that does not start with one of `prefixes`."""
        if self.prefixes is not None:
            beginnings = words[:, : self.prefixes.shape[1]]
            is_allowed = (beginnings[:, None] == self.prefixes).all(2).any(1, keepdim=True)
            beginnings[:] = beginnings.where(
                is_allowed, self.prefixes[self.mutator.below(len(self.prefixes), len(words))]
            )
        return words

    def signed_margin(self, batch: Repaired) -> Tensor:
        """Return the signed margins [word, length] of all non-empty prefixes, or [word, 1] of the whole words.

        `batch` holds the words, the expected label after each prefix, and a `comparator` of logits with those labels.
        """
        words = batch.words.to(self.active.device)
        logits = (
            self.active.prefix_logits(words, self.budget)
            if self.reads_prefixes
            else self.active.word_logits(words, self.budget)[:, None]
        )
        logits = logits.to(self.device)
        if not (logits.sum().isfinite() or logits.isfinite().all()):
            if self.active is self.backend.definitive:
                self.task.readout.read(logits.flatten(0, 1))  # raises `NotFinite`
            self.active = self.backend.definitive  # float32 overflows in this model
            return self.signed_margin(batch)
        if self.reads_prefixes:
            return batch.comparator.signed_margin_along(logits, batch.words, batch.label_indices)[:, 1:].float()
        return batch.comparator.signed_margin(logits, batch.label_indices[:, -1:]).float()

    def confirmed(self, word: Tensor) -> bool:
        """Run a word through the model's own forward pass, if it is new. If it is wrong, record it and return True."""
        if (decoded := self.task.decode(word.tolist())) in self.rechecked:
            return False
        self.rechecked.add(decoded)
        self.budget.spend(self.backend.exact.prefixes_work(1, len(word)))  # `exact` is the backend without float32
        for refuted in confirm(self.backend, self.spec, decoded):
            self.best, self.longest = refuted, len(refuted.word) - 1
            return True
        return False
