"""The runner of a black box: whole rows of tokens go through the user's own function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.backends.backend import WholeWordBackend, Words
from cachestate.backends.cost import BatchCost, Cost
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.models.function_checks import MIXING, ROWS, CheckedFunction, rounding_of
from cachestate.models.network import chosen_outputs
from cachestate.tasks.encoding import closing_token_count
from cachestate.tasks.task import Task
from cachestate.util.arrays import ints
from cachestate.util.jit import compiled

IMPOSSIBLE = -1e30  # stands for a logit of minus infinity, with which many models rule a token out
CALLS = 4  # make one batch of tails: the function is fastest on few rows, and the comparing on many
FEW_TOKENS = 2**14  # a smaller batch is filled to the whole range for a library that compiles for each length


class LogitMismatch(Exception):
    """A conversion, or a pass that prefixes share, gives other logits than the model's own pass over the word."""

    def __init__(self, gap: float, is_rounding: bool = False) -> None:
        super().__init__(gap, is_rounding)
        self.gap, self.is_rounding = gap, is_rounding


@dataclass(frozen=True)
class CallableBackend(WholeWordBackend):
    """Calls the function on whole rows of tokens. If it is causal, one call labels all prefixes of a word."""

    task: Task
    function: CheckedFunction
    cost: Cost
    is_causal: bool = True
    to_logits: Callable[[Tensor], Tensor] | None = None  # for a function that returns probabilities

    @property
    def has_own_threads(self) -> bool:
        return self.function.caller.recompiles

    @property
    def shares_prefixes(self) -> bool:
        return self.is_causal and self.task.encoding.reads_last and not closing_token_count(self.task.encoding)

    def run_words(self, words: Words) -> Tensor:
        ids = self._rows(words)
        if not ids.shape[1]:
            return torch.zeros(len(words), len(self.task.outputs), dtype=torch.float64)
        logits = self._logits(ids)
        return self._read(
            logits[:, 0] if self.function.is_pooled else self.task.encoding.read(logits, torch.from_numpy(ids))
        )

    def run_prefixes(self, words: Words) -> Tensor:
        length = words.shape[1]
        if not self.shares_prefixes or not length:
            return super().run_prefixes(words)
        logits = self._along(words)
        return self._read(logits[:, -length - 1 :] if logits.shape[1] > length else F.pad(logits, (0, 0, 1, 0)))

    def run_trie(self, prefixes: Tensor, suffixes: SuffixTrie) -> Tensor:
        """If it shares prefixes, a pass over each of the longest words labels all the shorter ones too."""
        if not self.shares_prefixes:
            return super().run_trie(prefixes, suffixes)
        leaves, leaf_of = suffixes.leaves
        words = suffixes.joined(prefixes, leaves, suffixes.depth)
        step = _round_down(self.word_batch(words.shape[1]))
        batches = [self._along(batch)[:, -suffixes.depth :] for batch in words.split(step)]
        logits = torch.cat(batches).view(len(prefixes), len(leaves) * suffixes.depth, -1)
        places = torch.from_numpy(leaf_of * suffixes.depth + suffixes.lengths - 1)
        return logits.index_select(1, places).double().clamp_(min=IMPOSSIBLE)

    def trie_cost(self, length: int, levels: Sequence[float]) -> BatchCost:
        if self.shares_prefixes:
            tokens = self.task.encoding.token_count(length + len(levels))
            work, floats = self.cost.row_work(tokens, tokens), self.cost.row_floats(tokens, tokens)
            price = self.cost.batch_cost(max(levels) * work, max(levels) * floats / CALLS)
        else:
            price = super().trie_cost(length, levels)
        return replace(price, batch=_round_down(price.batch))

    def _rows(self, words: Words) -> np.ndarray:
        return self.task.encoding.encode(np.asarray(words))

    def _logits(self, ids: np.ndarray) -> Tensor:
        """[word, position, output] of the question's outputs, in the function's own type."""
        tokens, longest = ids.shape[1], self.task.encoding.token_count(self.task.max_length)
        if self.function.caller.recompiles and self.shares_prefixes and len(ids) * longest < FEW_TOKENS:
            ids = np.pad(ids, [(0, 0), (0, longest - tokens)], constant_values=self._rows(ints([[0]]))[0, -1])
        logits, outputs = self.function(ids)[:, :tokens], self.task.output_ids
        logits = logits if self.to_logits is None else self.to_logits(logits)
        return logits if outputs == tuple(range(self.function.outputs)) else chosen_outputs(logits, outputs)

    def _along(self, words: Words) -> Tensor:
        """Neighbours in a batch often begin alike, so the trial for causality goes on at next to no cost."""
        ids = self._rows(words)
        logits = self._logits(ids)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
        change = _largest_change(ids, logits.flatten(1).numpy(), logits.shape[2])
        if change and change > MIXING * rounding_of(logits[:: len(logits) // ROWS + 1], self.function.dtype).median():
            raise LogitMismatch(change)
        return logits

    def _read(self, logits: Tensor) -> Tensor:
        return logits.double().clamp(min=IMPOSSIBLE)


def _round_down(count: int) -> int:
    """To a power of two, so that a library that compiles for each shape meets few."""
    return (1 << count.bit_length()) // 2


@compiled
def _largest_change(words: np.ndarray, logits: np.ndarray, outputs: int) -> float:
    """Between the logits [word, token * output] of each word and the one before it, as far as the two are alike."""
    largest = 0.0
    for row in range(1, len(words)):
        alike = 0
        while alike < words.shape[1] and words[row, alike] == words[row - 1, alike]:
            alike += 1
        shared = logits.shape[1] - (words.shape[1] - alike) * outputs
        own, earlier = logits[row, :shared], logits[row - 1, :shared]
        unequal = 0
        for place in range(shared):  # this loop is vectorised, and nearly always the only one
            unequal += own[place] != earlier[place]
        for place in range(shared if unequal else 0):
            largest = max(largest, abs(own[place] - earlier[place]))
    return largest
