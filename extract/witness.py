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
from cachestate.base.loops import compiled
from cachestate.extractor.mutation import RUN_END, children
from cachestate.extractor.rates import confirm
from cachestate.question.evidence import Refuted
from cachestate.question.labelling import last_work, needs_prefixes, prefix_work, read_last
from cachestate.question.readout import NotFinite
from cachestate.question.runner import Reference, Runner

BATCH = 16, 256  # the fewest and the most words of a round...
ROUND_WORK = 5e8  # ...which takes about this: small rounds build on each other sooner, and large ones repay their calls
WORK_PER_ROUND, WORK_PER_SYMBOL = 3e7, 1500  # of making and filing its words
FRESH = 1 / 16  # of a round's words owe nothing to the kept ones
RANK_OFFSET = 8  # the r-th closest call is a parent with odds 1 / (r + this)
RESIZED = 0.4  # of the children get another length than their parent's
ANY_LENGTH = 0.3  # of the rounds that try one length take any, so that none is skipped
STATE_GROUPS = 32  # the states of a larger automaton share their places, or each word would be mutated too seldom
MAX_KEPT = 20_000_000  # symbols in all kept words; very long words leave room for fewer groups
SHORTER_PARENTS = 4  # symbols: words this much shorter than any that could differ are still kept, as parents
PATIENCE = 30  # rounds without progress for a start, and two more for each open length, before all is forgotten
PROGRESS = 0.02  # of the least margin: a smaller step down is none
NEAR = 0.7  # of the first round's least margin: where no round gets below that, another start would not either
STARTS = 3  # in a row that find no shorter word, before giving up with budget left


class _Archive:
    """For each length and group of states, the word with the least margin."""

    def __init__(self, longest: int, states: int) -> None:
        self.margins = np.full((longest + 1, min(states, STATE_GROUPS, max(MAX_KEPT // longest**2, 1))), np.inf)
        self.words = np.zeros((self.margins.size, longest), np.int32)  # [cell] each with what followed it in its row

    def ranked(self, shortest: int, longest: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The lengths and cells of the words within those lengths, closest call first. Ties fall at random."""
        margins = self.margins[shortest : longest + 1]
        lengths, groups = np.nonzero(margins < np.inf)
        order = np.lexsort((rng.random(len(lengths)), margins[lengths, groups]))
        lengths = shortest + lengths[order]
        return lengths, lengths * margins.shape[1] + groups[order]


@compiled
def _keep(least: FloatArray, kept: IntArray, words: IntArray, margins: FloatArray, states: IntArray) -> None:
    """Into an archive's two tables. A tie goes to the newer word, so that the search can drift."""
    groups = least.shape[1]
    best = np.full(least.size, -1, np.int32)  # [cell] a row of `words`
    for row in range(len(words)):
        for length in range(margins.shape[1]):
            group = states[row, length] if states[row, length] < groups else states[row, length] % groups
            if margins[row, length] <= least[length, group] and margins[row, length] < np.inf:
                least[length, group] = margins[row, length]
                best[length * groups + group] = row
    for cell in range(len(best)):
        for place in range(words.shape[1] if best[cell] >= 0 else 0):
            kept[cell, place] = words[best[cell], place]


class Search:
    def __init__(self, runner: Runner, automaton: Automaton, budget: Budget, rng: np.random.Generator) -> None:
        self.runner, self.automaton = runner, automaton
        self.scout = runner.rounded() if isinstance(runner, Reference) else runner  # `runner` confirms its suspects
        self.budget, self.rng = budget, rng
        self.question = runner.question
        self.moves = Moves(ints(automaton.delta), automaton.start, live_states(automaton, self.question.shown_sink))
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
                has_gained = self.start(from_best=failures == 0)
                failures = 0 if self.best is not before else failures + 1 if has_gained else STARTS
                bar.update(failures - bar.n)
        return [] if self.best is None or self.best is known else [self.best]

    def is_open(self) -> bool:
        return self.shortest <= self.longest and not self.budget.is_spent()

    def start(self, from_best: bool) -> bool:
        """Rounds from an empty memory, for as long as they make progress. Returns whether they came near a flaw."""
        archive = _Archive(self.longest + 1, self.automaton.states)  # one more, for a known word with shorter children
        if from_best and self.best is not None:
            known = ints(symbol_numbers(self.question.alphabet, self.best.word))[-self.longest - 1 :]
            archive.margins[len(known), 0] = 0
            archive.words[len(known) * archive.margins.shape[1], : len(known)] = known
        first, record, idle = np.inf, np.inf, 0
        while self.is_open() and idle < PATIENCE + 2 * (self.longest - self.shortest):
            longest = self.longest
            self.try_words(self.next_words(archive), archive)
            least = archive.margins[self.shortest : self.longest + 1].min(initial=np.inf)
            idle += 1
            if self.longest < longest or least < (1 - PROGRESS) * record:
                record, idle = least, 0
            first = least if first == np.inf else first
        return bool(record < NEAR * first) or (from_best and self.best is not None)

    def next_words(self, archive: _Archive) -> IntArray:
        lengths, cells = archive.ranked(max(self.shortest - SHORTER_PARENTS, 1), self.longest + 1, self.rng)
        odds = 1 / (np.arange(len(lengths)) + RANK_OFFSET)
        width = self.next_width(lengths, odds)
        count = int(np.clip(ROUND_WORK / self.scout.cost.row_work(width, width), *BATCH))
        chosen, own = np.full(count, -1), np.full(count, width)  # each word's parent, and that one's length
        if len(lengths):
            odds = odds if self.reads_prefixes else odds / (1 + np.abs(lengths - width))
            fresh = int(FRESH * count)
            ranks = self.rng.choice(len(lengths), count - fresh, p=odds / odds.sum())
            chosen[fresh:], own[fresh:] = cells[ranks], lengths[ranks]
        wanted = np.full(count, width)
        if self.reads_prefixes:
            shift = self.rng.geometric(RUN_END, count) * self.rng.choice([-1, 1], count)
            wanted = (own + shift * (self.rng.random(count) < RESIZED)).clip(1, width)
        moves, seed = self.moves, int(self.rng.integers(2**31))
        return children(
            archive.words, ints(chosen), ints(own), ints(wanted), width, moves.delta, moves.live, moves.start, seed
        )

    def next_width(self, lengths: np.ndarray, odds: FloatArray) -> int:
        """The longest open length, which shows all others too; or else any of them, or one near a close call's."""
        if self.reads_prefixes:
            return self.longest
        if not len(lengths) or self.rng.random() < ANY_LENGTH:
            return int(self.rng.integers(self.shortest, self.longest + 1))
        near = self.rng.choice(lengths, p=odds / odds.sum()) + self.rng.choice([-2, -1, 0, 0, 0, 1, 2])
        return int(np.clip(near, self.shortest, self.longest))

    def try_words(self, words: IntArray, archive: _Archive) -> None:
        self.budget.spend(WORK_PER_ROUND + WORK_PER_SYMBOL * words.size)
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
        _keep(archive.margins, archive.words, words, margins, states)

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
