"""Next-symbol probabilities of a language model, and generation of words from them.

The probabilities after a word are the softmax of the logits of the alphabet's symbols. If no token comes before a word,
its first symbol is not predicted (`task.has_empty_word` is false), and counts as uniformly distributed.

A *backend* computes the model's logits, and charges the computation to a budget. Its *task* gives the alphabet, the
fixed tokens around a word (those after it are the *suffix*), the *outputs* (the tokens or classes that have a logit),
and the *readout*, which turns logits into a label. A *path* is one word that is being generated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
from torch import Tensor

from cachestate.backends.backend import Backend, State
from cachestate.tasks.encoding import SymbolEncoding
from cachestate.tasks.readout import Argmax, NotFinite
from cachestate.tasks.task import Task
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.budget import Budget
from cachestate.util.errors import Error, warn

BATCHES = 4  # this many batches' worth of paths are generated together, since equal paths share a row of a batch
TRIAL_WORDS, TRIAL_LENGTH = 4, 6  # for `warn_if_top_symbols_tie`; few enough that their cost is negligible
# A warning is given if the second symbol has over 85% of the top symbol's probability after over 25% of prefixes.
TIE_RATIO, TIE_SHARE = 0.85, 0.25

# Chooses the next symbols [path], given the step and the probabilities [path, symbol].
Pick = Callable[[int, FloatArray], np.ndarray]


def is_language_model(task: Task) -> bool:
    """Return whether the model predicts the next symbol: every symbol is an output, read at the word's last token."""
    encoding = task.encoding
    is_read_elsewhere = isinstance(encoding, SymbolEncoding) and (encoding.suffix or encoding.read_at != "last")
    return not is_read_elsewhere and set(task.alphabet) <= set(task.outputs)


def require_language_model(task: Task, what: str) -> None:
    """Raise an `Error` unless `is_language_model`. `what` names the feature that needs one."""
    if not is_language_model(task) and not isinstance(task.encoding, SymbolEncoding):
        raise Error(f"{what} needs the probability of each next symbol; leave [outputs] out of the task")
    if not is_language_model(task):
        raise Error(
            f"{what} needs a language model, and this is read as a classifier: "
            "every symbol must be an output, at the last token, with no suffix"
        )


def symbol_columns(task: Task) -> list[int]:
    """Return the index among the outputs of each symbol of the alphabet."""
    column = {output: index for index, output in reversed(list(enumerate(task.outputs)))}
    return [column[symbol] for symbol in task.alphabet]


def probabilities_of(task: Task, logits: Tensor) -> FloatArray:
    """Return the next-symbol probabilities [..., symbol] for logits [..., output]."""
    probabilities = logits[..., symbol_columns(task)].double().softmax(-1).cpu().numpy()
    if not np.isfinite(probabilities.sum()):
        raise NotFinite("the model's logits are NaN or infinite on some words")
    return probabilities


def probabilities_after(backend: Backend, words: IntArray, budget: Budget) -> FloatArray:
    """Return the next-symbol probabilities [word, symbol] after each word."""
    is_predicted = backend.task.has_empty_word or words.shape[1] > 0
    return probabilities_of(backend.task, backend.word_logits(words, budget) * is_predicted)  # zero logits are uniform


def warn_if_top_symbols_tie(backend: Backend) -> None:
    """Warn if a language model's label is its top symbol, and its two likeliest symbols are often nearly tied.

    The top symbol then follows the noise of training, and so would an automaton that is learned from it.
    """
    task = backend.task
    if not (isinstance(task.readout, Argmax) and is_language_model(task) and len(task.alphabet) > 1):
        return
    shape = TRIAL_WORDS, min(task.max_length, TRIAL_LENGTH)
    words = ints(np.random.default_rng(0).integers(len(task.alphabet), size=shape))
    probabilities = np.sort(probabilities_of(task, backend.prefix_logits(words)[:, 1:]))
    if probabilities.size and (probabilities[..., -2] > TIE_RATIO * probabilities[..., -1]).mean() > TIE_SHARE:
        warn(
            "the two likeliest symbols are often nearly tied, so the top one says little; "
            '`fit="probabilistic"` gives a language model\'s automaton with its probabilities'
        )


def probability_of(backend: Backend, word: IntArray) -> float:
    """Return the probability that the model's output begins with the word."""
    logits = backend.prefix_logits(word[None])[0]
    logits[0] *= backend.task.has_empty_word  # zero logits are uniform
    return float(probabilities_of(backend.task, logits)[np.arange(len(word)), word].prod())


@dataclass(frozen=True)
class Decoding:
    """A batch of words of one length that the model can continue, with its next-symbol probabilities."""

    backend: Backend
    length: int
    state: State  # what the backend keeps about the words, such as their key-value caches
    probabilities: FloatArray  # [word, symbol]

    @staticmethod
    def of(backend: Backend, words: IntArray, budget: Budget) -> Decoding:
        """Start from the given words [word, position]."""
        # `start` is the empty word's state, `select` copies rows of a state, and `decode` appends symbols to them.
        state, length = backend.select(backend.start(), np.zeros(len(words), np.int64)), words.shape[1]
        if length:
            state = backend.decode(state, words, length, budget)
        else:
            budget.spend(backend.words_work(1, 0))  # the cost of running one empty word
        logits = backend.logits(state) * (backend.task.has_empty_word or length > 0)
        return Decoding(backend, length, state, probabilities_of(backend.task, logits))

    def steps(self, rows: np.ndarray, pick: Pick, budget: Budget) -> Iterator[tuple[np.ndarray, FloatArray]]:
        """Generate one continuation of each word whose index is in `rows`, a symbol at a time and without end.

        Continuations that are equal so far share one row of the backend's state.

        Yields:
            The symbol [path] that `pick` chose, and the probabilities [path, symbol] of the one after it.

        Raises:
            OutOfTime: If the clock runs out.
        """
        backend, state, probabilities = self.backend, self.state, self.probabilities[rows]
        size = probabilities.shape[1]
        for step in count():
            budget.check_time()
            symbols = pick(step, probabilities)
            distinct, rows = np.unique(rows * size + symbols, return_inverse=True)
            state = backend.select(state, distinct // size)
            state = backend.decode(state, ints(distinct % size)[:, None], self.length + step + 1, budget)
            probabilities = probabilities_of(backend.task, backend.logits(state))[rows]
            yield symbols, probabilities

    def paths(self, rows: np.ndarray, steps: int, pick: Pick, budget: Budget) -> tuple[IntArray, FloatArray]:
        """Generate `steps` symbols. Return them [path, step], and the probabilities [path, step + 1, symbol]."""
        words, history = np.empty((len(rows), steps), np.int32), [self.probabilities[rows]]
        for step, (symbols, probabilities) in enumerate(islice(self.steps(rows, pick, budget), steps)):
            words[:, step] = symbols
            history.append(probabilities)
        return words, np.stack(history, 1)


def generate(backend: Backend, total: int, length: int, pick: Pick, budget: Budget) -> tuple[IntArray, FloatArray]:
    """Generate `total` words from the empty word, in batches. The result is that of `Decoding.paths`."""
    start, step = Decoding.of(backend, ints([[]]), budget), paths_at_once(backend, length)
    sizes = [min(step, total - done) for done in range(0, total, step)]
    words, probabilities = zip(*(start.paths(np.zeros(size, np.int64), length, pick, budget) for size in sizes))
    return np.concatenate(words), np.concatenate(probabilities)


def paths_at_once(backend: Backend, length: int) -> int:
    """Return how many words of that final length to generate together."""
    # `batch_rows` is the batch size for adding one token to inputs of that many tokens.
    return BATCHES * backend.cost.batch_rows(1, backend.task.encoding.token_count(length))
