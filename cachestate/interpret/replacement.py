"""Test whether a model treats all prefixes of one state alike, as the Myhill-Nerode theorem says an automaton does.

A prefix's key-value cache is replaced with that of the shortest word that leads to the same state (its *access word*),
and the model reads a continuation. If the automaton's states are the classes of caches, the model's answer (its
*label*) stays. The whole cache is replaced, and so the continuation goes on from the access word's last position. That
is the same as running the access word followed by the continuation, so the test applies to a black box too.

The *backend* computes the model's logits, and its `task.readout` turns them into labels. Words stay out of the
automaton's rejecting sink, whose label is `task.user_sink`. *Work* is the budget's unit, about one multiplication.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import symbol_numbers
from cachestate.automata.paths import PathSampler, live_states, states_along
from cachestate.backends.backend import ENUMERATED_LENGTH, Backend
from cachestate.backends.labels import batches_by_length
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.verification.intervals import wilson

Symbols = tuple[int, ...]  # a word, as indices into the alphabet

WORK = 8 * WORK_PER_SECOND  # for all lengths together
LENGTHS = 12  # the most lengths of prefix that are tried, which is enough for a plot
MAX_LENGTH = 256  # of a prefix with its continuation
MAX_CONTINUATION = 4  # after more symbols, many automata have forgotten the prefix
MIN_SAMPLES = 8  # at each length, however slow the model is


@dataclass(frozen=True)
class Replacement:
    """The results of the test."""

    rows: list[dict[str, Any]]  # one for each length of prefix, with the share of samples whose label stays
    wrong: list[Symbols]  # the sampled words to which the model does not give the automaton's label, shortest first


def labels_of(backend: Backend, words: Iterable[Symbols], budget: Budget) -> dict[Symbols, str]:
    """Return the model's label of each distinct word. For a model that accepts or rejects, it says only which.

    Raises:
        OutOfTime: If the budget's time runs out.
    """
    labels, task = dict[Symbols, str](), backend.task
    for batch in batches_by_length(backend, words):
        budget.check_time()
        reading = task.readout.read(backend.word_logits(batch).double())
        labels.update(zip(map(tuple, batch.tolist()), (task.user_label(reading.names[n]) for n in reading.label)))
    return labels


def replace_caches(
    backend: Backend, automaton: Automaton, most: int, rng: np.random.Generator, budget: Budget
) -> Replacement:
    """Measure, by the length of the prefix, how often the label stays when the prefix's cache is replaced.

    Up to `most` prefixes of each length are drawn, and fewer for a slow model.

    Raises:
        OutOfTime: If the budget's time runs out.
    """
    longest = min(backend.affordable_length(ENUMERATED_LENGTH // 2), MAX_LENGTH)
    ahead = min(MAX_CONTINUATION, max(longest // 3, 1))
    lengths = np.unique(np.linspace(0, max(longest - ahead, 0), LENGTHS + 1).round().astype(int))[1:].tolist()
    access = {
        state: tuple(symbol_numbers(automaton.alphabet, word)) for state, word in automaton.access_words().items()
    }
    # A sample takes two words, and the one with the access word is no longer than the other.
    sample_work = sum(2 * backend.words_work(most, length + ahead) / most for length in lengths)
    count = int(np.clip(min(WORK, budget.work) / (sample_work + 1), MIN_SAMPLES, most))
    rows, wrong = [], set()
    for length in lengths:
        # Each sample has the word, the same with the access word for its prefix, and the automaton's label of both.
        samples = {
            (word, access[state] + word[length:], label)
            for word, state, label in _draw(automaton, backend.task.user_sink, length, ahead, count, rng)
            if word[:length] != access[state]  # else nothing would be replaced
        }
        if not samples:
            continue
        labels = labels_of(backend, (word for sample in samples for word in sample[:2]), budget)
        own, short, true = np.array([(labels[word], labels[other], label) for word, other, label in samples]).T
        low, high = wilson(np.array(share := float((own == short).mean())), np.array(len(samples)))
        rows.append(
            {"length": length, "share": share, "samples": len(samples), "low": float(low), "high": min(float(high), 1)}
            | {"right_with_own": float((own == true).mean()), "right_with_shortest": float((short == true).mean())}
        )
        wrong |= {word for *pair, label in samples for word in pair if labels[word] != label}
    return Replacement(rows, sorted(wrong, key=lambda word: (len(word), word)))


def _draw(
    automaton: Automaton, sink: str | None, length: int, ahead: int, count: int, rng: np.random.Generator
) -> list[tuple[Symbols, int, str]]:
    """Draw prefixes of that length, each with a continuation of 1 to `ahead` symbols.

    The states that such prefixes reach are drawn equally often, since uniform words may almost all end in one of them.

    Returns:
        Up to `count` whole words, each with its prefix's state and its own label. Words without a label are dropped.
    """
    # [state] the share that end there, among the prefixes that are live (outside the sink)
    shares = PathSampler(automaton, length, sink).live_shares()[-1]
    weights = np.divide(1, shares, out=np.zeros_like(shares), where=shares > np.finfo(float).tiny)
    prefixes = PathSampler(automaton, length, sink, weights).draw(count, rng)
    starts = states_along(automaton, prefixes)[:, -1]
    words = np.hstack([prefixes, PathSampler(automaton, ahead, sink).draw_from(starts, rng)])
    ends = length + rng.integers(1, ahead + 1, count)
    last_states, live = states_along(automaton, words)[np.arange(count), ends], live_states(automaton, sink)
    return [
        (tuple(word[:end]), start, label)
        for word, end, start, state in zip(words.tolist(), ends, starts.tolist(), last_states)
        if live[state] and (label := automaton.labels[state]) is not None
    ]
