"""Estimates how often a model gives a word the label that a specification expects, on sampled words.

A *specification* is a deterministic machine whose output for a word is the expected label. It is an *explicit*
automaton if it has a transition table, and otherwise it can only be stepped.

Words of the full length are drawn, by default uniformly among those that the specification allows, and their prefixes
serve the shorter lengths. Those prefixes need not be uniform, so they get importance weights (see `intervals.py`).
`accuracy.py` draws independent words for each length instead, where the user wants a table of accuracies.

The *backend* computes the model's logits, perhaps in float32. Its `exact` form avoids that approximation, and its
`definitive` form is the model as the user runs it. The backend's *task* says how words become tokens, and logits become
labels. `task.user_sink` is the label of the specification's sink, where forbidden words end, or None if there is none.
The *budget* limits time, memory and *work*, which is computation in units of about one multiplication.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle

import numpy as np

from cachestate.automata.moore import Word
from cachestate.automata.paths import PathSampler, label_groups, scored_states
from cachestate.automata.spec import Spec, Trace
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.backends.backend import Backend
from cachestate.tasks.task import Task
from cachestate.util.arrays import BoolArray, FloatArray, IntArray
from cachestate.util.budget import Budget, OutOfTime
from cachestate.verification.counterexamples import confirm
from cachestate.verification.evidence import Agreement, Evidence, Sampled
from cachestate.verification.intervals import rates
from cachestate.verification.judging import wrong_prefixes
from cachestate.verification.word_sources import WordSource, balancing_weights, draw_by_symbol, is_drawn_by_symbol

BYTES_PER_CELL = 80  # for each length and state: the counts, the shares, and the sampler's probabilities
MAX_LISTED_LABELS = 64  # with more, each label's own rate would rest on too few words to report
OTHER_LABELS = "\0"  # stands for all further labels of a specification that is not an explicit automaton


def sample(
    backend: Backend,
    spec: Spec,
    lengths: range,
    source: WordSource,
    total: int,
    budget: Budget,
    rng: np.random.Generator,
) -> list[Evidence]:
    """Estimate the rate of agreement at those lengths from up to `total` words, and confirm the shortest wrong one.

    `source` is the words that the user listed in a file, in one array for each length, or the *mode* in which to draw
    words: "uniform", "balanced" (each label is equally likely) or "model" (the model generates them). The result holds
    the rates (`Sampled`), and the wrong word if the model as the user runs it gets it wrong too.
    """
    # A large model may be too slow to run on the longest words.
    longest = min(lengths.stop - 1, backend.exact.affordable_length(lengths.start - 1))
    if isinstance(spec, AutomatonSpec):
        longest = min(longest, int(budget.memory / (BYTES_PER_CELL * spec.automaton.states)))
    if isinstance(source, list):
        tally = _Tally(backend.task, spec, source[-1].shape[1])
        _add_listed(tally, backend.definitive, [words for words in source if words.shape[1] in lengths], budget)
    elif longest >= lengths.start:
        tally = _Tally(backend.task, spec, longest)
        with backend.working():  # keeps torch's idle threads from competing with the backend's
            _add_drawn(tally, backend, source, total, budget, rng)
        backend.audit(tally.suspect)  # raises if the approximation was too coarse on that word
    else:
        return []
    return [Sampled(tuple(tally.rows(lengths.start))), *confirm(backend, spec, tally.suspect)]


class _Tally:
    """Counts the words that were tried and that failed, by length and stratum.

    A word's stratum is the state that it reaches in an explicit automaton, or its label in any other specification.
    """

    def __init__(self, task: Task, spec: Spec, length: int) -> None:
        self.task, self.spec, self.length = task, spec, length
        self.automaton = spec.automaton if isinstance(spec, AutomatonSpec) else None
        self.labels = [] if self.automaton is None else list(self.automaton.labels)  # [stratum]
        self.tried, self.failed = np.zeros((2, length + 1, len(self.labels)))
        self.drawn = np.zeros_like(self.tried)  # the expected number of sampled prefixes in each stratum
        # [length, stratum] its share of the distribution that the rates are about; None if the samples need no weights
        self.wanted: FloatArray | None = None
        self.suspect: Word | None = None  # the shortest word that failed

    def is_scored(self, sink: str | None) -> BoolArray:
        """Return which strata count in a rate: those with a label, except a sink that is labelled `sink`."""
        if self.automaton is None:
            return np.array([label is not None for label in self.labels], bool)
        return scored_states(self.automaton, sink)

    def add(self, backend: Backend, words: IntArray, budget: Budget, whole_words_only: bool = False) -> None:
        """Run and count a batch of words, with all their prefixes unless `whole_words_only`."""
        trace = self.spec.trace(words)  # each prefix's state and expected label
        budget.spend(2 * self.spec.work(*words.shape))  # for drawing the words, and for that trace
        differing = wrong_prefixes(backend, words, trace, budget, not whole_words_only)
        strata = self._strata(trace)
        is_counted = self.is_scored(None if whole_words_only else self.task.user_sink)[strata]
        is_counted[:, :-1] &= not whole_words_only
        rows, lengths = is_counted.nonzero()
        np.add.at(self.tried, (lengths, strata[rows, lengths]), 1)
        np.add.at(self.failed, (lengths, strata[rows, lengths]), differing[rows, lengths])
        for length, row in np.argwhere(differing.T)[:1]:  # the shortest
            if self.suspect is None or length < len(self.suspect):
                self.suspect = self.task.decode(words[row, :length])

    def _strata(self, trace: Trace) -> np.ndarray:
        """Return each prefix's stratum [word, length + 1]. A label that is new gets a new stratum."""
        if self.automaton is not None:
            return trace.states
        numbers = {label: number for number, label in enumerate(self.labels)}
        for label in trace.labels:
            numbers.setdefault(
                label if label is None or len(numbers) < MAX_LISTED_LABELS else OTHER_LABELS, len(numbers)
            )
        strata = np.array([numbers[label if label in numbers else OTHER_LABELS] for label in trace.labels])
        added, self.labels = [(0, 0), (0, len(numbers) - len(self.labels))], list(numbers)
        self.tried, self.failed = np.pad(self.tried, added), np.pad(self.failed, added)
        return strata[trace.label_indices]

    def rows(self, shortest: int) -> Iterator[Agreement]:
        """Yield the rate at each length from `shortest` that has samples."""
        (names, label_of), is_scored = label_groups(self.labels), self.is_scored(None)
        for length in range(shortest, self.length + 1) if self.labels else ():
            tried, failed = self.tried[length], self.failed[length]
            shares = (tried, tried) if self.wanted is None else (self.wanted[length], self.drawn[length] * is_scored)
            # `rates` gives one rate for each group of strata: first all as one group, and then grouped by label.
            for whole in rates(0 * label_of, *shares, tried, failed).values():
                by_label = {names[label]: rate for label, rate in rates(label_of, *shares, tried, failed).items()}
                by_label = {} if OTHER_LABELS in by_label else by_label
                yield Agreement(length, whole.share, whole.samples, whole.low, whole.high, by_label)


def _add_listed(tally: _Tally, backend: Backend, by_length: list[IntArray], budget: Budget) -> None:
    """Count a file's words, without their prefixes, until the budget ends."""
    for words in by_length:
        step = backend.word_batch(words.shape[1])
        for batch in np.split(words, range(step, len(words), step)):
            if budget.is_spent():
                return
            tally.add(backend, batch, budget, whole_words_only=True)


def _add_drawn(
    tally: _Tally, backend: Backend, mode: str, total: int, budget: Budget, rng: np.random.Generator
) -> None:
    """Draw and count up to `total` words, with their prefixes, until the budget ends."""
    draw = _sampler(tally, backend.exact, mode, budget, rng)
    step = (backend.exact if mode == "model" else backend).round_size(tally.length)  # words between budget checks
    with suppress(OutOfTime), budget.bar("sampling", total, "word") as bar:
        for done in range(0, total, step):
            if budget.is_spent():
                return
            count = min(step, total - done)
            tally.add(backend, draw(count), budget)
            bar.update(count)


def _sampler(
    tally: _Tally, model: Backend, mode: str, budget: Budget, rng: np.random.Generator
) -> Callable[[int], IntArray]:
    """Return a function that draws a given number of words. For an automaton it also records the tally's weights."""
    spec, automaton, length, sink = tally.spec, tally.automaton, tally.length, tally.task.user_sink
    if is_drawn_by_symbol(mode, spec):  # the model generates the words, or there is no table to count paths in
        return lambda count: draw_by_symbol(mode, model, spec, count, length, rng, budget)

    assert automaton is not None
    samplers = [PathSampler(automaton, length, sink)]
    tally.wanted = samplers[0].live_shares() * tally.is_scored(sink)  # each state's share of the allowed words
    if mode == "balanced":
        weights = balancing_weights(automaton, tally.wanted)
        tally.wanted = tally.wanted * weights
        # Words end at two lengths in turn, since a label may occur at only even lengths or only odd ones.
        samplers = [PathSampler(automaton, end, sink, weights[end]) for end in (length, max(length - 1, 1))]
    turns = cycle([(paths, paths.drawn_shares()) for paths in samplers])

    def draw(count: int) -> IntArray:
        paths, shares = next(turns)
        budget.spend(paths.work(count))
        tally.drawn[: len(shares)] += count * shares
        return paths.draw(count, rng)

    return draw
