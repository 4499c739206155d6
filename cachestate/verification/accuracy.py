"""Measures a model's accuracy against a specification at chosen lengths, beside that of the best constant answer.

If a length has few words, it is *counted*: all are run. Otherwise independent words are drawn, for Wilson's interval.
For an explicit automaton they are uniform over the words that it scores. For any other specification, such as the rules
of a game, each symbol is uniform over those that are allowed next. If the prefixes of drawn words have the right
distribution for the shorter lengths, and cost nothing extra, one set of words serves all lengths.

A word is *live* if it has not entered the rejecting sink, and *scored* if the specification also gives it a label. The
*backend* computes the model's logits, and its *task* says how they become labels. *Work* is in units of about one
multiplication.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from cachestate.automata.paths import PathSampler, scored_states
from cachestate.automata.spec import Spec, Trace
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.backends.backend import Backend
from cachestate.tasks.readout import Legal
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.thread_pools import evaluating
from cachestate.verification.evidence import Agreement
from cachestate.verification.failures import FailurePool
from cachestate.verification.intervals import rate_of
from cachestate.verification.judging import wrong_prefixes
from cachestate.verification.sampling import MAX_LISTED_LABELS
from cachestate.verification.verifier import Settings
from cachestate.verification.word_sources import balancing_weights, draw_by_symbol, is_drawn_by_symbol

BATCH_WORK = 1e10  # half a second, so that the budget is looked at often, and a worker still has enough to do
BATCH_OVER_FIXED = 16  # a large model's batch has this many times the work that any pass takes to load its weights
FEW_WORDS_SHARE = 0.25  # the most of the budget for counting a length only because it has fewer words than a sample
BATCH_SYMBOLS = 2**17  # the most symbols in a batch, whose tables then take a few megabytes
WORK_PER_SYMBOL = 5e3  # for drawing a symbol, and comparing the labels after it
BATCH_MOVES = 1_000_000  # pairs of a word and a next symbol that are held at once, with up to 50 bytes for each
MAX_COUNTED_SYMBOLS = 2e7  # in all words of a length that is counted; they take 80 MB
# Drawing for a length ends after so many words for each that is wanted. That happens if few words are scored.
MAX_DRAWS_PER_SAMPLE = 30
MAX_FRUITLESS_DRAWS = 1000  # it also ends after so many words of which none is scored


@dataclass(frozen=True)
class Accuracy(Agreement):
    """A model's accuracy at one length.

    Attributes:
        length: The number of symbols in a word.
        share: The share of the words that the model gets right.
        samples: The number of words that were drawn, or None if `share` is about every word.
        low: The lower end of a 95% interval for `share`.
        high: The upper end.
        by_label: `share`, `samples`, `low` and `high` for each expected label. It is empty past 64 labels.
        words: The number of words that `share` rests on. It is None if `share` comes from another test or a proof.
        wrong: How many of those words the model gets wrong.
        constant: The accuracy of the best constant answer, on the words that were drawn or counted.
        constant_label: That answer.
    """

    words: int | None = None
    wrong: int | None = None
    constant: float | None = None
    constant_label: str | None = None


@dataclass(frozen=True)
class _Batch:
    """Words to run, with what the specification expects along them."""

    words: IntArray  # [word, position]
    trace: Trace  # the specification's states and labels after every prefix
    is_sample: BoolArray  # [word, length + 1] whether that prefix enters the accuracy at its length


@dataclass(frozen=True)
class _Job:
    """The job that a worker runs on each batch. It can be pickled and sent to another process."""

    backend: Backend

    def __call__(self, batch: _Batch) -> tuple[BoolArray, float, frozenset[int]]:
        """Return which prefixes are wrong, the work spent, and the lengths at which rounding changed a label."""
        budget = Budget(0.0)  # limits nothing; it falls below 0 by the work that is done
        with evaluating(), self.backend.working():
            is_wrong = wrong_prefixes(
                self.backend, batch.words, batch.trace, budget, bool(batch.is_sample[:, :-1].any())
            )
        return is_wrong, -budget.work, self.backend.ties


@dataclass
class _Tally:
    """The words of one length that were tried and that failed, by their expected label."""

    tried: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)


class AccuracyTest:
    """Collects the accuracy at each length, and passes the wrong words that it meets to `failures`."""

    def __init__(
        self, backend: Backend, spec: Spec, settings: Settings, failures: FailurePool, rng: np.random.Generator
    ) -> None:
        self.backend, self.spec, self.failures, self.rng = backend, spec, failures, rng
        # Where words come from: "uniform", "balanced" (all labels equally often), "model" (generated by it), or a list
        # of arrays, one for each length, with the words of a file that the user gave.
        self.source = settings.words
        self.executor = settings.executor  # runs the batches, at `pace` times the speed of one computer
        self.automaton = spec.automaton if isinstance(spec, AutomatonSpec) else None
        self.tallies: dict[int, _Tally] = defaultdict(_Tally)
        self.counted: set[int] = set()  # the lengths at which every word was run

    def measure(
        self, lengths: Collection[int], samples: int, counting_work: float, tops_up: bool, budget: Budget
    ) -> None:
        """Measure the accuracy at those lengths, which must be new, until the budget ends.

        A length is counted if it has at most `samples` words and the budget allows, or if `counting_work` pays for it
        and all shorter ones. Words from the user's file are all run. If the lengths share their words, unscored
        prefixes leave some lengths short of samples. With `tops_up`, more are drawn for those.
        """
        if isinstance(self.source, list):
            listed = [words for words in self.source if words.shape[1] in lengths]
            self.run((batch for words in listed for batch in self.whole_words(words)), sum(map(len, listed)), budget)
            return
        if self.source == "uniform":
            self.count(lengths, samples, counting_work, budget)
        if drawn := sorted(set(lengths) - self.counted):
            total = samples * (1 if self.shares_words else len(drawn))
            self.run(self.drawn_batches(drawn, samples, tops_up, budget), total, budget)

    def count(self, lengths: Collection[int], max_words: int, work: float, budget: Budget) -> None:
        """Run every word of those lengths, from the shortest, while they have at most `max_words` or `work` lasts."""
        levels: Iterable[IntArray] = self.affordable_words(lengths, max_words, work, budget)
        # A backend that computes common prefixes only once is fastest if it gets the longest words first, sorted.
        if (is_sorted := self.backend.merges_prefixes) and budget.seconds_left is None:
            levels = [*levels][::-1]
        for words in levels:
            # Otherwise the order is random, so that the first failures that are met are a fair sample.
            batches = self.whole_words(words if is_sorted else self.rng.permutation(words), is_enumerated=True)
            if not self.run(batches, len(words), budget):
                if is_sorted:  # the words that were run are no random sample
                    self.tallies.pop(words.shape[1], None)
                return
            self.counted.add(words.shape[1])

    def affordable_words(
        self, lengths: Collection[int], max_words: int, work: float, budget: Budget
    ) -> Iterator[IntArray]:
        """Yield all live words [word, position] of each length that `count` can afford, shortest first."""
        spec = self.spec
        words, states = ints([[]]), spec.start_states(1)
        for length in range(max(lengths, default=-1) + 1):
            if length:
                each = self.word_work(length, is_enumerated=True)
                affordable = max(work / each, min(max_words, FEW_WORDS_SHARE * budget.work / each))
                if (moves := _allowed_moves(spec, states, min(affordable, MAX_COUNTED_SYMBOLS / length))) is None:
                    return
                rows, symbols = moves
                words, states = ints(np.column_stack([words[rows], symbols])), spec.step(states[rows], symbols)
            if length in lengths:
                work -= len(words) * self.word_work(length, is_enumerated=True)
                yield words

    def word_work(self, length: int, is_enumerated: bool = False) -> float:
        """Estimate the work of running and comparing one more word. `is_enumerated` says that its length is counted."""
        model = self.backend.labelling_work(length, is_enumerated)
        return model + WORK_PER_SYMBOL * (length + 1) + self.spec.work(2, length) - self.spec.work(1, length)

    def batch_size(self, length: int, is_enumerated: bool = False) -> int:
        """Return how many words of that length make a batch."""
        work = max(BATCH_WORK, BATCH_OVER_FIXED * self.backend.cost.fixed_work)
        by_memory = min(BATCH_SYMBOLS / (length + 1), BATCH_MOVES / len(self.spec.alphabet))
        size = min(work / self.word_work(length, is_enumerated), by_memory)
        return self.backend.cost.filled(max(int(size), 1))  # rounded up, as the backend may run words in groups

    @property
    def shares_words(self) -> bool:
        """Whether the prefixes of the longest words are run as the samples of the shorter lengths."""
        allows_all = isinstance(self.spec, AutomatonSpec) and bool(self.spec.moves.live.all())
        is_sequential = is_drawn_by_symbol(self.source, self.spec) or (self.source == "uniform" and allows_all)
        return is_sequential and self.backend.shares_prefixes  # so that the prefixes' logits cost nothing extra

    def batch(self, words: IntArray, lengths: Sequence[int]) -> _Batch:
        """Return the batch in which the words' scored prefixes of those lengths are the samples."""
        trace, task = self.spec.trace(words).compact(), self.backend.task
        is_sample = np.array([label is not None for label in trace.labels])[trace.label_indices]
        if isinstance(self.spec, AutomatonSpec) and not isinstance(self.source, list):  # all of a file's words are used
            is_sample &= self.spec.moves.live[trace.states]
        is_sample[:, 0] &= task.has_empty_word
        return _Batch(words, trace, is_sample & np.isin(np.arange(is_sample.shape[1]), lengths))

    def whole_words(self, words: IntArray, is_enumerated: bool = False) -> Iterator[_Batch]:
        """Yield batches in which just the words themselves are the samples."""
        length, step = words.shape[1], self.batch_size(words.shape[1], is_enumerated)
        return (self.batch(words[first : first + step], [length]) for first in range(0, len(words), step))

    def drawn_batches(self, lengths: Sequence[int], samples: int, tops_up: bool, budget: Budget) -> Iterator[_Batch]:
        """Yield batches until each length has so many samples. The lengths take turns, in case the budget ends."""
        missing, draws = dict.fromkeys(lengths, samples), dict.fromkeys(lengths, 0)
        if self.shares_words:
            step = self.batch_size(lengths[-1])
            for done in range(0, samples, step):
                yield (batch := self.batch(self.draw(min(step, samples - done), lengths[-1], budget), lengths))
                missing = {length: left - int(batch.is_sample[:, length].sum()) for length, left in missing.items()}
            if not tops_up:
                return
            draws = dict.fromkeys(lengths, samples)

        def is_open(length: int) -> bool:
            limit = MAX_FRUITLESS_DRAWS if missing[length] == samples else MAX_DRAWS_PER_SAMPLE * samples
            return missing[length] > 0 and draws[length] < limit

        while open_lengths := [*filter(is_open, lengths)]:
            for length in open_lengths:
                # Enough to give the missing words, at the rate at which drawn words have been scored so far.
                count = missing[length] * (draws[length] + 1) // (samples - missing[length] + 1)
                words = self.draw(min(count, self.batch_size(length)), length, budget)
                scored = words[self.batch(words, [length]).is_sample[:, -1]][: missing[length]]
                missing[length], draws[length] = missing[length] - len(scored), draws[length] + len(words)
                yield from self.whole_words(scored)
                if budget.is_spent():
                    return

    def draw(self, count: int, length: int, budget: Budget) -> IntArray:
        """Draw words [word, position]. Some may not be scored."""
        budget.spend(WORK_PER_SYMBOL * count * length + 2 * self.spec.work(count, length))
        if is_drawn_by_symbol(self.source, self.spec):  # `backend.exact` runs the model at full precision
            return draw_by_symbol(self.source, self.backend.exact, self.spec, count, length, self.rng, budget)
        assert self.automaton is not None
        sink = self.backend.task.user_sink  # the sink's label in the automaton
        weights = (self.shares_words | scored_states(self.automaton, sink)).astype(float)  # of a word's last state
        if self.source == "balanced":
            shares = PathSampler(self.automaton, length, sink).live_shares()[length:] * weights
            weights *= balancing_weights(self.automaton, shares)[0]
        return PathSampler(self.automaton, length, sink, weights).draw(count, self.rng)

    def run(self, batches: Iterable[_Batch], total: int, budget: Budget) -> bool:
        """Run the batches, which hold about `total` words, and return whether the budget lasted for all of them."""
        sent: list[_Batch] = []

        def recorded() -> Iterator[_Batch]:
            for batch in batches:
                if budget.is_spent():
                    raise OutOfTime
                sent.append(batch)
                yield batch

        answers = self.executor.answers(_Job(self.backend), recorded(), budget)
        with suppress(OutOfTime), budget.bar("measuring accuracy", total, "word") as bar, closing(answers):
            for is_wrong, work, ties in answers:
                self.add(batch := sent.pop(0), is_wrong)
                self.backend.note_ties(ties)
                budget.spend(work / self.executor.pace)
                bar.update(len(batch.words))
            return True
        return False

    def add(self, batch: _Batch, is_wrong: BoolArray) -> None:
        """Tally a batch's samples, and keep its wrong prefixes."""
        labels = batch.trace.labels
        for length in np.flatnonzero(batch.is_sample.any(0)).tolist():
            tally, is_sample = self.tallies[length], batch.is_sample[:, length]
            for counter, chosen in (tally.tried, is_sample), (tally.failed, is_sample & is_wrong[:, length]):
                indices, numbers = np.unique(batch.trace.label_indices[chosen, length], return_counts=True)
                counter.update(
                    {str(labels[index]): number for index, number in zip(indices.tolist(), numbers.tolist())}
                )
        self.failures.add(batch.words, batch.trace.states, is_wrong)

    def rows(self) -> list[Accuracy]:
        """Return the accuracy at each length that has a scored word."""
        return [self.row(length, tally) for length, tally in sorted(self.tallies.items()) if tally.tried]

    def row(self, length: int, tally: _Tally) -> Accuracy:
        """Return the accuracy at one length."""
        rate = partial(rate_of, is_counted=length in self.counted)
        words, wrong, readout = tally.tried.total(), tally.failed.total(), self.backend.task.readout
        answers, by_label = tally.tried, {}  # `answers` has the number of words on which each answer would be right
        if isinstance(readout, Legal):  # an expected label is a set of legal moves, and each member is a right answer
            right = np.array([*tally.tried.values()]) @ readout.memberships([*tally.tried])
            answers = Counter(dict(zip(readout.outputs, right.tolist())))
        elif len(tally.tried) <= MAX_LISTED_LABELS:
            by_label = {label: rate(tried, tally.failed[label]) for label, tried in sorted(tally.tried.items())}
        (best, count), whole = answers.most_common(1)[0], rate(words, wrong)
        return Accuracy(
            length, whole.share, whole.samples, whole.low, whole.high, by_label, words, wrong, count / words, best
        )


def _allowed_moves(spec: Spec, states: np.ndarray, limit: float) -> tuple[np.ndarray, ...] | None:
    """Return the index in `states` and the symbol of every allowed move, or None as soon as they exceed `limit`."""
    step, found, count = max(BATCH_MOVES // len(spec.alphabet), 1), [], 0
    for first in range(0, len(states) or 1, step):  # at least once, so that no states give empty arrays
        rows, symbols = spec.allowed(states[first : first + step]).nonzero()
        if (count := count + len(rows)) > limit:
            return None
        found.append((rows + first, symbols))
    return tuple(map(np.concatenate, zip(*found)))
