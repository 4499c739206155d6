"""Runs a model on single words that may be far longer than the length being verified, and checks its labels.

A *backend* computes the model's logits. Its *task* says how a word becomes tokens, how logits become a label (the
`readout`), and which lengths are allowed (the `scope`).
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

MEMORY_SHARE = 0.25  # the fraction of the available memory that the forward pass on one word may take


def for_long_words(backend: Backend, length: int) -> Backend:
    """Return a copy of the backend that takes words of up to that length.

    The copy does not use the fast float32 approximation, since its error was measured only on shorter words.
    """
    return backend.with_task(replace(backend.task, scope=UpTo(length))).precise


def longest_in_memory(backend: Backend, memory: float) -> int:
    """Return the greatest word length that fits in `MEMORY_SHARE * memory` bytes.

    The word must also fit in `UNLIMITED_POSITIONS` tokens, the context length assumed for a model that states none.
    """
    encoding = backend.task.encoding
    # cachestate's own causal forward pass takes a long word in chunks, so its memory is linear in the length, unless
    # fixed tokens follow the word. Any other pass is assumed to hold an attention score for each pair of tokens.
    is_linear = isinstance(backend, ReferenceBackend) and backend.has_cache and not backend.task.tokens.suffix

    def size(length: int) -> float:
        tokens = encoding.token_count(length)
        # `row_floats(new, total)` estimates the floats needed to run the last `new` of `total` tokens.
        floats = tokens * backend.cost.row_floats(1, 1) if is_linear else backend.cost.row_floats(tokens, tokens)
        return BYTES_PER_FLOAT * floats

    return bisect_right(range(1, encoding.longest_word(UNLIMITED_POSITIONS) + 1), MEMORY_SHARE * memory, key=size)


def confirm_whole(backend: Backend, hypothesis: Hypothesis, word: Word) -> list[Refuted]:
    """Return the word in a list if the model and `hypothesis.automaton` label it differently, or else an empty list.

    The word is run by `backend.definitive`, the model as the user runs it, and its prefixes are not checked. If only
    the weights are available, a word whose label depends on rounding (`is_undecidable`) is not a counterexample.
    """
    task, symbols = backend.task, ints([symbol_numbers(backend.task.alphabet, word)])
    logits, expected = backend.definitive.word_logits(symbols), hypothesis.automaton.label(word)
    if (label := mislabelled(task, logits, expected)) is None or backend.is_undecidable(symbols):
        return []
    return [Refuted(word, label, str(expected))]


def mislabelled(task: Task, logits: Tensor, expected: str | None) -> str | None:
    """Return the label that the user sees for logits [1, output] if it is wrong, and otherwise None.

    If `expected` is None, any label is right.
    """
    reading = task.readout.read(logits)
    label = task.user_label(reading.names[reading.label[0]])
    # With the readout `Legal`, the expected label is a set of legal outputs, such as a game's moves. Any one is right.
    is_right = label in parse_set(expected or "") if isinstance(task.readout, Legal) else label == expected
    return None if is_right or expected is None else label
