"""Running single words that are far longer than those of a task's range.

A *backend* computes the model's logits, and its *task* says how they become labels. Its `exact` form runs the weights
in float64 if they are known, and its `definitive` form is the model's own forward pass.
"""

from bisect import bisect_right
from dataclasses import replace

from torch import Tensor

from cachestate.automata.moore import Word, symbol_numbers
from cachestate.automata.set_labels import parse_set
from cachestate.backends.backend import Backend
from cachestate.backends.cost import BYTES_PER_FLOAT
from cachestate.backends.reference import ReferenceBackend
from cachestate.models.config import UNLIMITED_POSITIONS
from cachestate.tasks.readout import Legal
from cachestate.tasks.scope import UpTo
from cachestate.tasks.task import Task
from cachestate.util.arrays import ints
from cachestate.verification.evidence import Refuted
from cachestate.verification.hypothesis import Hypothesis

MEMORY_SHARE = 0.25  # of the budget's memory, for one word


def for_long_words(backend: Backend, length: int) -> Backend:
    """Return the backend for words of up to that length, without float32, whose error was measured on shorter ones."""
    return backend.with_task(replace(backend.task, scope=UpTo(length))).precise


def longest_in_memory(backend: Backend, memory: float) -> int:
    """Return the length of the longest word that a backend can run within so many bytes."""
    encoding = backend.task.encoding
    # cachestate's own causal pass takes a long word in pieces. Any other holds a score for each pair of tokens.
    is_linear = isinstance(backend, ReferenceBackend) and backend.has_cache and not backend.task.tokens.suffix

    def size(length: int) -> float:
        tokens = encoding.token_count(length)
        floats = tokens * backend.cost.row_floats(1, 1) if is_linear else backend.cost.row_floats(tokens, tokens)
        return BYTES_PER_FLOAT * floats

    return bisect_right(range(1, encoding.longest_word(UNLIMITED_POSITIONS) + 1), MEMORY_SHARE * memory, key=size)


def confirm_whole(backend: Backend, hypothesis: Hypothesis, word: Word) -> list[Refuted]:
    """Return the word as a counterexample if the model's own forward pass gets it wrong. No prefix of it is run."""
    task, symbols = backend.task, ints([symbol_numbers(backend.task.alphabet, word)])
    logits, expected = backend.definitive.word_logits(symbols), hypothesis.automaton.label(word)
    if (label := mislabelled(task, logits, expected)) is None or backend.is_undecidable(symbols):
        return []
    return [Refuted(word, label, str(expected))]


def mislabelled(task: Task, logits: Tensor, expected: str | None) -> str | None:
    """Return the label of the logits [1, output] as the user sees it, or None if it meets the expected one."""
    reading = task.readout.read(logits)
    label = task.user_label(reading.names[reading.label[0]])
    # With `Legal`, the expected label is a set of moves, and any of them is right.
    is_right = label in parse_set(expected or "") if isinstance(task.readout, Legal) else label == expected
    return None if is_right or expected is None else label
