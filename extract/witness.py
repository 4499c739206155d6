"""Searching for a short word on which model and automaton differ, with nothing but forward passes.

A word's *margin* is how far the model is from giving it another label than the automaton's. For each length and each
state, the word with the least margin so far is kept, and the closest calls among those are mutated most often. With
learned positions a flaw may belong to one length, so every length keeps its own words. Once a word differs, only
shorter ones are looked for. The search can never show that there is none.
"""

import numpy as np

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import symbol_numbers
from cachestate.automata.paths import NO_LABEL, label_numbers, live_states
from cachestate.automata.viterbi import Moves
from cachestate.base.arrays import FloatArray, IntArray, ints
from cachestate.base.budget import Budget
from cachestate.extractor.mutation import RUN_END, Mutator
from cachestate.extractor.rates import confirm
from cachestate.question.evidence import Refuted
from cachestate.question.labelling import last_work, needs_prefixes, prefix_work, read_last
from cachestate.question.readout import NotFinite
from cachestate.question.runner import Reference, Runner

BATCH = 16, 256  # the fewest and the most words of a round...
ROUND_WORK = 5e8  # ...which takes about this: small rounds build on each other sooner, and large ones repay their calls
WORK_PER_ROUND, WORK_PER_POSITION, WORK_PER_SYMBOL = 2e7, 4e5, 3000  # of making and filing its words
FRESH = 1 / 16  # of a round's words owe nothing to the kept ones
RANK_OFFSET = 8  # the r-th closest call is a parent with odds 1 / (r + this)
RESIZED = 0.4  # of the children get another length than their parent's
ALSO_CHANGED = 0.5  # of those; a child of its parent's length always is
ANY_LENGTH = 0.3  # of the rounds that try one length take any, so that none is skipped
STATE_GROUPS = 32  # the states of a larger automaton share their places, or each word would be mutated too seldom
SHORTER_PARENTS = 4  # symbols: words this much shorter than any that could differ are still kept, as parents
PATIENCE = 30  # rounds without progress for a start, and two more for each open length, before all is forgotten
PROGRESS = 0.02  # of the least margin: a smaller step down is none
STARTS = 3  # in a row that find no shorter word, before giving up with budget left


class _Archive:
    """For each length and group of states, the word with the least margin."""

    def __init__(self, longest: int, states: int) -> None:
        self.margins = np.full((longest + 1, min(states, STATE_GROUPS)), np.inf)
        self.words: dict[tuple[int, int], IntArray] = {}  # each with what followed it in its row

    def keep(self, words: IntArray, margins: FloatArray, states: IntArray) -> None:
        """For margins and states [word, length + 1]. A tie goes to the newer word, so that the search can drift."""
        groups = states % self.margins.shape[1]
        rows, lengths = np.nonzero((margins <= self.margins[np.arange(margins.shape[1]), groups]) & (margins < np.inf))
        order = np.argsort(margins[rows, lengths], kind="stable")
        rows, lengths = rows[order], lengths[order]
        cells = lengths * self.margins.shape[1] + groups[rows, lengths]
        for place in np.unique(cells, return_index=True)[1]:
            row, length = int(rows[place]), int(lengths[place])
            cell = length, int(groups[row, length])
            self.margins[cell], self.words[cell] = margins[row, length], words[row].copy()

    def ranked(self, shortest: int, longest: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The lengths and groups of the words within those lengths, closest call first. Ties fall at random."""
        margins = self.margins[shortest : longest + 1]
        lengths, groups = np.nonzero(margins < np.inf)
        order = np.lexsort((rng.random(len(lengths)), margins[lengths, groups]))
        return shortest + lengths[order], groups[order]


class Search:
    def __init__(self, runner: Runner, automaton: Automaton, budget: Budget, rng: np.random.Generator) -> None:
        self.runner, self.automaton = runner, automaton
        self.scout = runner.rounded() if isinstance(runner, Reference) else runner  # `runner` confirms its suspects
        self.budget, self.rng = budget, rng
        self.question = runner.question
        self.moves = Moves(ints(automaton.delta), automaton.start, live_states(automaton, self.question.shown_sink))
        self.mutator = Mutator(self.moves, rng)
        # Where a word's prefixes take passes of their own, a round tries words of one length, and only those.
        self.reads_prefixes = needs_prefixes(runner)
        self.best: Refuted | None = None
        self.shortest = self.longest = 0  # the lengths that are still open

    def run(self, shortest: int, longest: int, known: Refuted | None) -> list[Refuted]:
        """A word of `shortest` to `longest` symbols that is shorter than the one `known`, if one is found."""
        self.best, self.shortest, self.longest = known, max(shortest, 1), longest
        failures = 0
        with self.budget.bar("searching for a word that differs", STARTS, "start") as bar:
            while failures < STARTS and self.is_open():
                before = self.best
                self.start(from_best=failures == 0)
                failures = failures + 1 if self.best is before else 0
                bar.update(failures - bar.n)
        return [] if self.best is None or self.best is known else [self.best]

    def is_open(self) -> bool:
        return self.shortest <= self.longest and not self.budget.is_spent()

    def start(self, from_best: bool) -> None:
        """Rounds from an empty memory, for as long as they make progress."""
        archive = _Archive(self.longest + 1, self.automaton.states)  # one more, for a known word with shorter children
        if from_best and self.best is not None:
            known = ints(symbol_numbers(self.question.alphabet, self.best.word))[-self.longest - 1 :]
            archive.margins[len(known), 0], archive.words[len(known), 0] = 0, known
        record, idle = np.inf, 0
        while self.is_open() and idle < PATIENCE + 2 * (self.longest - self.shortest):
            longest = self.longest
            self.try_words(self.next_words(archive), archive)
            least = archive.margins[self.shortest : self.longest + 1].min(initial=np.inf)
            idle += 1
            if self.longest < longest or least < (1 - PROGRESS) * record:
                record, idle = least, 0

    def next_words(self, archive: _Archive) -> IntArray:
        lengths, groups = archive.ranked(max(self.shortest - SHORTER_PARENTS, 1), self.longest + 1, self.rng)
        odds = 1 / (np.arange(len(lengths)) + RANK_OFFSET)
        width = self.next_width(lengths, odds)
        count = int(np.clip(ROUND_WORK / self.scout.cost.row_work(width, width), *BATCH))
        if not len(lengths):
            return self.mutator.live(self.mutator.fresh(count, width))

        odds = odds if self.reads_prefixes else odds / (1 + np.abs(lengths - width))
        chosen = self.rng.choice(len(lengths), count, p=odds / odds.sum())
        words = ints(self.rng.integers(self.mutator.symbols, size=(count, self.longest + 1)))
        for row, cell in zip(words, zip(lengths[chosen].tolist(), groups[chosen].tolist())):
            kept = archive.words[cell][: len(row)]
            row[: len(kept)] = kept
        lengths, wanted = lengths[chosen], np.full(count, width)
        if self.reads_prefixes:
            shift = self.rng.geometric(RUN_END, count) * self.rng.choice([-1, 1], count)
            wanted = (lengths + shift * (self.rng.random(count) < RESIZED)).clip(1, width)
        words = self.mutator.resized(words, lengths, wanted)[:, :width]
        words = self.mutator.changed(words, wanted, chance=np.where(wanted == lengths, 1, ALSO_CHANGED))
        words[: int(FRESH * count)] = self.mutator.fresh(int(FRESH * count), width)
        return self.mutator.live(words)

    def next_width(self, lengths: np.ndarray, odds: FloatArray) -> int:
        """The longest open length, which shows all others too; or else any of them, or one near a close call's."""
        if self.reads_prefixes:
            return self.longest
        if not len(lengths) or self.rng.random() < ANY_LENGTH:
            return int(self.rng.integers(self.shortest, self.longest + 1))
        near = self.rng.choice(lengths, p=odds / odds.sum()) + self.rng.choice([-2, -1, 0, 0, 0, 1, 2])
        return int(np.clip(near, self.shortest, self.longest))

    def try_words(self, words: IntArray, archive: _Archive) -> None:
        count, width = words.shape
        self.budget.spend(WORK_PER_ROUND + width * (WORK_PER_POSITION + WORK_PER_SYMBOL * count))
        states = self.moves.states_along(words)
        try:
            margins = self.signed_margins(words, states)
        except NotFinite:
            if self.scout is self.runner:
                raise
            self.scout = self.runner  # float32 overflows in this model
            return
        for length in np.flatnonzero((margins[:, : self.longest + 1] < 0).any(0)):
            if self.confirmed(words[margins[:, length].argmin(), :length]):
                break
            margins[margins[:, length] < 0, length] = np.inf  # the scout's rounding, which must not breed
        archive.keep(words, margins, states)

    def signed_margins(self, words: IntArray, states: IntArray) -> FloatArray:
        """[word, length + 1] negative where the labels differ, and infinite where nothing was read."""
        self.budget.spend(last_work(self.scout, *words.shape))
        labelled, margins = read_last(self.scout, words)
        shown = labelled if self.question.accept is None else labelled.renamed(self.question.shown)
        claimed = label_numbers(self.automaton, shown.names)[states]
        is_read = (shown.labels != NO_LABEL) & (claimed != NO_LABEL)
        return np.where(is_read, np.where(claimed == shown.labels, margins, -1 - margins), np.inf)

    def confirmed(self, word: IntArray) -> bool:
        self.budget.spend(prefix_work(self.runner, 1, len(word)))
        for refuted in confirm(self.runner, self.automaton, self.question.spelt(word)):
            self.best, self.longest = refuted, len(refuted.word) - 1
            return True
        return False
