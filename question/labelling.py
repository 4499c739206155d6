"""The model's labels on given words, by plain forward passes, and what those cost."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.paths import NO_LABEL, Labelled
from cachestate.base.arrays import FloatArray, IntArray, ints
from cachestate.question.readout import Reading
from cachestate.question.runner import Runner

FIXED_PART = 0.1  # of the work of such a batch; less would leave seconds between two looks at the clock
WORD_WORK = 2e9  # a tenth of a second: the most that one sampled or searched word may take


class LabelTable:
    """One numbering for the labels of many readings. A stage makes its own, and drops it when it ends."""

    def __init__(self, known: Iterable[str]) -> None:
        self._known = tuple(known)
        self._numbers = {name: number for number, name in enumerate(self._known)}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._numbers)

    def number(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def numbers(self, reading: Reading) -> IntArray:
        """[row]"""
        if reading.names == self._known:
            return reading.label
        return ints([self.number(name) for name in reading.names])[reading.label]


def _pass_sizes(runner: Runner, length: int) -> list[int]:
    """The tokens of each pass that one word's prefixes take."""
    before, after = len(runner.question.prompt), len(runner.question.suffix)
    if runner.shares_prefixes:
        return [(before + length) * (1 + after)]
    return [runner.question.tokens_in(end) for end in range(length + 1)]


def word_work(runner: Runner, length: int) -> float:
    """Of labelling all prefixes of one more word in a batch."""
    return sum(runner.cost.row_work(size, size) for size in _pass_sizes(runner, length))


def longest_affordable(runner: Runner) -> int:
    """Of single words. One word through all of a language model's positions takes minutes."""
    lengths = range(runner.question.length + 1)
    return bisect_right(lengths, WORD_WORK, key=lambda length: word_work(runner, length)) - 1


def prefix_work(runner: Runner, words: int, length: int) -> float:
    """Of labelling all prefixes of that many words."""
    passes = math.ceil(words / prefix_batch(runner, length)) * len(_pass_sizes(runner, length))
    return passes * runner.cost.fixed_work + runner.cost.filled(words) * word_work(runner, length)


def prefix_batch(runner: Runner, length: int) -> int:
    """How many words of that length make one batch."""
    sizes = _pass_sizes(runner, length)
    most = runner.cost.batch_rows(sizes[-1], sizes[-1])
    return max(most // len(sizes), min(most, repaying_words(runner, length)))


def repaying_words(runner: Runner, length: int) -> int:
    """Where each prefix takes a pass of its own: so many words at once that the passes' fixed work is a small part."""
    if runner.shares_prefixes:
        return 1
    return math.ceil((length + 1) * runner.cost.fixed_work / FIXED_PART / (word_work(runner, length) + 1))


def batched_logits(runner: Runner, words: IntArray) -> Iterator[Tensor]:
    """[word, length + 1, output] for every prefix, batch by batch."""
    step = prefix_batch(runner, words.shape[1])
    for first in range(0, len(words), step):
        yield runner.prefix_logits(words[first : first + step])


def label_prefixes(runner: Runner, words: IntArray) -> Labelled:
    """The readout's own labels, and the sink's from a forbidden symbol on."""
    return read_prefixes(runner, words)[0]


def read_prefixes(
    runner: Runner, words: IntArray, recheck: Callable[[IntArray, Tensor], Tensor] | None = None
) -> tuple[Labelled, FloatArray]:
    """Those labels, and their margins [word, length + 1]. `recheck` may correct the logits of each batch of words."""
    question = runner.question
    table = LabelTable(question.readout.known_labels)
    labels = np.full((len(words), words.shape[1] + 1), NO_LABEL, np.int32)
    margins = np.full(labels.shape, np.inf)
    shortest = 0 if question.has_empty else 1
    done = 0
    for logits in batched_logits(runner, words):
        own = slice(done, done + len(logits))
        labelled = (logits if recheck is None else recheck(words[own], logits))[:, shortest:]
        reading = question.readout.read(labelled.flatten(0, 1))
        labels[own, shortest:] = table.numbers(reading).reshape(labelled.shape[:2])
        margins[own, shortest:] = reading.margin.reshape(labelled.shape[:2])
        done += len(logits)
    if question.sink is not None:
        anything = np.ones(len(question.alphabet), bool)  # the last row, which NO_LABEL picks
        allowed = np.vstack([question.allows(table.names), anything])[labels[:, :-1], words]
        labels[:, 1:][~np.logical_and.accumulate(allowed, axis=1)] = table.number(question.sink)
    return Labelled(words, labels, table.names), margins


def needs_prefixes(runner: Runner) -> bool:
    """Whether a word's prefixes are read along with it: they come free, or one of them may have forbidden it."""
    return runner.shares_prefixes or runner.question.sink is not None


def read_last(runner: Runner, words: IntArray) -> tuple[Labelled, FloatArray]:
    """As `read_prefixes`, but proper prefixes are left without a label if they would take passes of their own."""
    if needs_prefixes(runner):
        return read_prefixes(runner, words)
    reading = runner.question.readout.read(last_logits(runner, words))
    labels = np.full((len(words), words.shape[1] + 1), NO_LABEL, np.int32)
    margins = np.full(labels.shape, np.inf)
    labels[:, -1], margins[:, -1] = reading.label, reading.margin
    return Labelled(words, labels, reading.names), margins


def last_work(runner: Runner, words: int, length: int) -> float:
    """Of `read_last`."""
    return (prefix_work if needs_prefixes(runner) else passes_work)(runner, words, length)


def last_logits(runner: Runner, words: IntArray) -> Tensor:
    """[word, output] for any number of words."""
    step = last_batch(runner, words.shape[1])
    return torch.cat([runner.last_logits(words[first : first + step]) for first in range(0, len(words), step)])


def last_batch(runner: Runner, length: int) -> int:
    tokens = runner.question.tokens_in(length)
    return runner.cost.batch_rows(tokens, tokens)


def passes_work(runner: Runner, words: int, length: int) -> float:
    """Of `last_logits`."""
    tokens = runner.question.tokens_in(length)
    return runner.cost.pass_work(words, tokens, tokens)
