"""The backend for a black box, a model that can only be called: it passes whole token sequences to the function.

A *backend* computes a model's logits on words. Its *task* gives the tokens that stand for a word and the position at
which the word's logits are read (`task.encoding`), and which of the logits to keep (`task.outputs`). Some libraries,
such as jax, compile anew for each shape of input; `function.caller.recompiles` is true for a function that uses one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.backends.backend import WholeWordBackend, Words
from cachestate.backends.cost import BatchCost, Cost
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.models.function_checks import BATCH_TOLERANCE_FACTOR, TRIAL_ROWS, CheckedFunction, rounding_tolerance
from cachestate.models.network import select_outputs
from cachestate.tasks.task import Task
from cachestate.util.arrays import ints
from cachestate.util.jit import compiled

IMPOSSIBLE = -1e30  # replaces a logit of minus infinity, with which many models rule a token out
# One batch of `run_trie` may be split into this many calls of the function. The function is fastest on small batches,
# whereas the code that then reads the model's answers from the logits is fastest on large ones.
CALLS_PER_BATCH = 4
FEW_TOKENS = 2**14  # to avoid recompiling, a batch is padded to the longest word length if it stays below this size


class LogitMismatch(Exception):
    """A faster way to compute logits disagrees with the model's own forward pass.

    There are two such ways. One is to run the model's weights with cachestate's code. The other is to read the
    logits of all prefixes of a word from a single call, which is wrong unless the model is causal.

    Attributes:
        gap: The largest difference between the logits.
        is_rounding: Whether rounding can explain that difference.
    """

    def __init__(self, gap: float, is_rounding: bool = False) -> None:
        super().__init__(gap, is_rounding)
        self.gap, self.is_rounding = gap, is_rounding


@dataclass(frozen=True)
class CallableBackend(WholeWordBackend):
    """Calls the function on whole token sequences. If it is causal, one call gives the logits of all prefixes."""

    task: Task
    function: CheckedFunction  # from token ids to logits; if `is_pooled`, one row of them for a whole sequence
    cost: Cost  # estimates the time and the memory of a batch
    is_causal: bool = True
    to_logits: Callable[[Tensor], Tensor] | None = None  # for a function that returns probabilities

    @property
    def has_own_threads(self) -> bool:
        return self.function.caller.recompiles  # jax computes on threads of its own

    @property
    def shares_prefixes(self) -> bool:
        """Whether one call gives the logits of all prefixes of a word.

        The model must be causal, with the answer at the last token, and no fixed tokens after the word
        (`task.tokens.suffix`, which is unrelated to the suffixes of a trie).
        """
        return self.is_causal and self.task.tokens.reads_last and not self.task.tokens.suffix

    def run_words(self, words: Words) -> Tensor:
        """Return the logits [word, output] of words [word, position]."""
        ids = self._encode(words)
        if not ids.shape[1]:
            return torch.zeros(len(words), len(self.task.outputs), dtype=torch.float64)
        logits = self._logits(ids)
        return self._clamped(
            logits[:, 0] if self.function.is_pooled else self.task.tokens.read(logits, torch.from_numpy(ids))
        )

    def run_prefixes(self, words: Words) -> Tensor:
        """Return the logits [word, length + 1, output] of every prefix of the words, from the empty one on."""
        length = words.shape[1]
        if not self.shares_prefixes or not length:
            return super().run_prefixes(words)
        logits = self._causal_logits(words)
        # If no token precedes the word, the empty prefix has no logits, and gets zeros.
        return self._clamped(logits[:, -length - 1 :] if logits.shape[1] > length else F.pad(logits, (0, 0, 1, 0)))

    def run_trie(self, prefixes: Tensor, suffixes: SuffixTrie) -> Tensor:
        """Return the logits [prefix, suffix, output] of each prefix followed by each suffix of the trie.

        If `shares_prefixes`, only the leaves are run, which gives the inner nodes' logits too.
        """
        if not self.shares_prefixes:
            return super().run_trie(prefixes, suffixes)
        leaves, leaf_of = suffixes.leaves  # `leaf_of` [suffix] is the index of a leaf that begins with that suffix
        words = suffixes.joined(prefixes, leaves, suffixes.depth)  # each prefix followed by each leaf
        step = _round_down(self.word_batch(words.shape[1]))
        batches = [self._causal_logits(batch)[:, -suffixes.depth :] for batch in words.split(step)]
        logits = torch.cat(batches).view(len(prefixes), len(leaves) * suffixes.depth, -1)
        indices = torch.from_numpy(leaf_of * suffixes.depth + suffixes.lengths - 1)
        return logits.index_select(1, indices).double().clamp_(min=IMPOSSIBLE)

    def trie_cost(self, length: int, levels: Sequence[float]) -> BatchCost:
        """Estimate the cost of `run_trie` for prefixes of that length, and `levels[d]` suffixes of d + 1 symbols.

        For each prefix, `work` counts operations, and `floats` the numbers that are held at once.
        """
        if self.shares_prefixes:
            tokens = self.task.encoding.token_count(length + len(levels))
            work = self.cost.row_work(new=tokens, total=tokens)  # for one sequence, with no token cached
            floats = self.cost.row_floats(new=tokens, total=tokens)
            estimate = self.cost.batch_cost(max(levels) * work, max(levels) * floats / CALLS_PER_BATCH)
        else:
            estimate = super().trie_cost(length, levels)
        return replace(estimate, batch=_round_down(estimate.batch))

    def _encode(self, words: Words) -> np.ndarray:
        return self.task.tokens.encode(np.asarray(words))

    def _logits(self, ids: np.ndarray) -> Tensor:
        """Return the logits [word, position, output] of the task's outputs, in the function's own dtype."""
        tokens, longest = ids.shape[1], self.task.encoding.token_count(self.task.max_length)
        if self.function.caller.recompiles and self.shares_prefixes and len(ids) * longest < FEW_TOKENS:
            padding = self._encode(ints([[0]]))[0, -1]  # the token of the alphabet's first symbol
            ids = np.pad(ids, [(0, 0), (0, longest - tokens)], constant_values=padding)
        logits, outputs = self.function(ids)[:, :tokens], self.task.output_ids
        logits = logits if self.to_logits is None else self.to_logits(logits)
        return logits if outputs == tuple(range(self.function.outputs)) else select_outputs(logits, outputs)

    def _causal_logits(self, words: Words) -> Tensor:
        """Return the logits [word, position, output] at every position, and check that the function is causal.

        Neighbouring words in a batch often share a prefix, on which their logits must agree. So the check costs almost
        nothing.
        """
        ids = self._encode(words)
        logits = self._logits(ids)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
        if change := _largest_change(ids, logits.flatten(1).numpy(), logits.shape[2]):
            # Allow a multiple of the usual rounding error, which is estimated from about `TRIAL_ROWS` of the words.
            sample = logits[:: len(logits) // TRIAL_ROWS + 1]
            if change > BATCH_TOLERANCE_FACTOR * rounding_tolerance(sample, self.function.dtype).median():
                raise LogitMismatch(change)
        return logits

    def _clamped(self, logits: Tensor) -> Tensor:
        return logits.double().clamp(min=IMPOSSIBLE)


def _round_down(count: int) -> int:
    """Round down to a power of two, so that a library that compiles for each shape meets few shapes."""
    return (1 << count.bit_length()) // 2


@compiled  # by numba
def _largest_change(words: np.ndarray, logits: np.ndarray, outputs: int) -> float:
    """Return the largest difference between the logits of two consecutive words, on their common prefix.

    `words` [word, position] holds token ids, and `logits` has the shape [word, position * outputs].
    """
    largest = 0.0
    for row in range(1, len(words)):
        common = 0
        while common < words.shape[1] and words[row, common] == words[row - 1, common]:
            common += 1
        shared = logits.shape[1] - (words.shape[1] - common) * outputs
        current, previous = logits[row, :shared], logits[row - 1, :shared]
        unequal = 0
        for index in range(shared):  # this loop is vectorised, and nearly always the only one
            unequal += current[index] != previous[index]
        for index in range(shared if unequal else 0):
            largest = max(largest, abs(current[index] - previous[index]))
    return largest
