"""A model's *labels* on given words: its discrete outputs, such as a class or the set of allowed next symbols.

A *backend* computes the logits, and its *task* says how to interpret them. `task.readout` turns a batch of logits into
a `Reading`: for each row a `label`, as an index into `names`, and a *margin*, the gap in logits to another label.

A label whose margin is at most `backend.threshold` is a *close call*, which rounding could change. Its word is
*rechecked*: run again by the model's own forward pass, whose logits are *definitive*. A backend whose threshold is 0
needs no rechecks. `backend.precise` is a version of the backend that does not use float32 as a shortcut.

If labels say which symbols may come next, any other symbol leads to the *sink*, a rejecting state that is never left.
`task.sink` is its label, or None if there is no sink. The empty word has a label only if `task.has_empty_word`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.paths import NO_LABEL, LabelledWords
from cachestate.backends.backend import Backend
from cachestate.tasks.readout import Reading
from cachestate.util.arrays import IntArray, ints
from cachestate.util.budget import Budget

PIECE_LOGITS = 2**17  # read at once; reading makes about ten copies in float64, of a megabyte each


class LabelTable:
    """Assigns one index to each label that is met in a series of readings."""

    def __init__(self, known: Iterable[str]) -> None:
        self._known = tuple(known)  # the labels that can be listed before any word is run
        self._numbers = {name: number for number, name in enumerate(self._known)}

    @property
    def names(self) -> tuple[str, ...]:
        """The labels, in the order of their indices."""
        return tuple(self._numbers)

    def number(self, name: str) -> int:
        """Return a label's index, and add the label if it is new."""
        return self._numbers.setdefault(name, len(self._numbers))

    def numbers(self, reading: Reading) -> IntArray:
        """Return the index of each row's label."""
        if reading.names == self._known:
            return reading.label
        return ints([self.number(name) for name in reading.names])[reading.label]


def in_pieces(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """Split batches of logits [word, ...] into pieces of at most `PIECE_LOGITS`, or of one word."""
    for logits in batches:
        yield from logits.split(max(PIECE_LOGITS // logits.shape[1:].numel(), 1))


def label_prefixes(backend: Backend, words: IntArray, budget: Budget | None = None) -> LabelledWords:
    """Label every prefix of the words. A prefix that contains a forbidden symbol gets the sink's label."""
    task = backend.task
    table = LabelTable(task.readout.known_labels)
    labels = np.full((len(words), words.shape[1] + 1), NO_LABEL, np.int32)
    shortest, done = 0 if task.has_empty_word else 1, 0
    for logits in in_pieces(backend.prefix_batches(words, budget)):
        rows = slice(done, done := done + len(logits))
        logits = _recheck_prefixes(backend, words[rows], logits, budget)[:, shortest:]
        labels[rows, shortest:] = table.numbers(task.readout.read(logits.flatten(0, 1))).reshape(logits.shape[:2])
    if task.sink is not None:
        # `allows` gives [label, symbol]. NO_LABEL is -1, so it indexes the added last row, which forbids nothing.
        anything = np.ones(len(task.alphabet), bool)
        allowed = np.vstack([task.allows(table.names), anything])[labels[:, :-1], words]
        labels[:, 1:][~np.logical_and.accumulate(allowed, axis=1)] = table.number(task.sink)
    return LabelledWords(words, labels, table.names)


def _recheck_prefixes(backend: Backend, words: IntArray, logits: Tensor, budget: Budget | None) -> Tensor:
    """Replace close calls and overflows among the logits [word, length + 1, output] by definitive ones."""
    if not backend.threshold:
        return logits
    logits = logits.to(torch.float64, copy=True)
    overflows = ~logits.isfinite().all(2)
    margins = backend.task.readout.read(logits.masked_fill(overflows[..., None], 0).flatten(0, 1)).margin
    is_close = (margins.reshape(overflows.shape) <= backend.threshold) | overflows.cpu().numpy()
    is_close[:, 0] &= backend.task.has_empty_word
    for length in np.flatnonzero(is_close.any(0)).tolist():
        rows = np.flatnonzero(is_close[:, length])
        logits[rows, length] = backend.recheck(words[rows, :length], logits[rows, length], budget)
    return logits


def batches_by_length(backend: Backend, words: Iterable[tuple[int, ...]]) -> Iterator[IntArray]:
    """Yield the distinct words in sorted batches [word, position], shortest first, each of which is quick to run."""
    for length, group in groupby(sorted(set(words), key=lambda word: (len(word), word)), len):
        same_length, step = list(group), backend.round_size(length)
        yield from (ints(same_length[first : first + step]) for first in range(0, len(same_length), step))


def needs_prefixes(backend: Backend) -> bool:
    """Return whether to label all prefixes of a word: when they come free with it, or when there is a sink."""
    return backend.shares_prefixes or backend.task.sink is not None


def label_words(backend: Backend, words: IntArray, budget: Budget | None = None) -> LabelledWords:
    """Label whole words.

    Proper prefixes are labelled too if `needs_prefixes`, and otherwise get `NO_LABEL`.
    """
    if needs_prefixes(backend):
        return label_prefixes(backend, words, budget)
    reading = read_logits(backend, backend.word_logits(words, budget), words.__getitem__, -np.inf, budget)
    labels = np.full((len(words), words.shape[1] + 1), NO_LABEL, np.int32)
    labels[:, -1] = reading.label
    return LabelledWords(words, labels, reading.names)


def read_empty_word(backend: Backend) -> Reading:
    """Return the definitive label and margin of the empty word."""
    precise, empty = backend.precise, ints([[]])
    return backend.task.readout.read(precise.recheck(empty, precise.word_logits(empty)))


def read_logits(
    backend: Backend,
    logits: Tensor,
    words: Callable[[np.ndarray], IntArray],
    least_margin: float,
    budget: Budget | None,
) -> Reading:
    """Read labels from the backend's logits, and recheck the close calls.

    Args:
        backend: The backend that gave the logits.
        logits: [row, output] for words of one length.
        words: Maps row indices to their words.
        least_margin: The least margin in earlier batches. The user is told the overall minimum, so a row that would
            set a new one is rechecked too.
        budget: Pays for the rechecks.
    """
    readout, logits = backend.task.readout, logits.double()
    if not backend.threshold:
        return readout.read(logits)
    if not logits.sum().isfinite():
        return readout.read(backend.recheck(words(np.arange(len(logits))), logits, budget))
    reading = readout.read(logits)
    is_close = reading.margin <= backend.threshold
    is_close[reading.margin.argmin()] |= reading.margin.min() < least_margin
    if not len(rows := np.flatnonzero(is_close)):
        return reading
    rechecked = readout.read(backend.recheck(words(rows), logits[torch.from_numpy(rows)], budget))
    table = LabelTable(reading.names)
    reading.label[rows], reading.margin[rows] = table.numbers(rechecked), rechecked.margin
    return replace(reading, names=table.names)
