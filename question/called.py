"""The runner of a black box: whole rows of tokens go through the user's own function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.base.loops import compiled
from cachestate.question.cost import Cost, Price
from cachestate.question.labelling import last_batch
from cachestate.question.question import Question
from cachestate.question.runner import Words, separate_logits, separate_price
from cachestate.question.tails import Tails
from cachestate.transformer.network import chosen_outputs, picked
from cachestate.transformer.trials import MIXING, ROWS, Tried, rounding_of

IMPOSSIBLE = -1e30  # stands for a logit of minus infinity, with which many models rule a token out
CALLS = 4  # make one batch of tails: the function is fastest on few rows, and the comparing on many
FEW_TOKENS = 2**14  # a smaller batch is filled to the whole range for a library that compiles for each length


class Mismatch(Exception):
    """A conversion, or a pass that prefixes share, gives other logits than the model's own pass over the word."""

    def __init__(self, gap: float, is_rounding: bool = False) -> None:
        super().__init__(gap, is_rounding)
        self.gap, self.is_rounding = gap, is_rounding


@dataclass(frozen=True)
class Called:
    question: Question
    tried: Tried
    cost: Cost
    is_causal: bool
    to_logits: Callable[[Tensor], Tensor] | None = None  # for a function that returns probabilities

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def has_own_threads(self) -> bool:
        return self.tried.caller.recompiles

    @property
    def has_cache(self) -> bool:
        return False

    @property
    def shares_prefixes(self) -> bool:
        return self.is_causal and self.question.reads_last and not self.question.suffix

    def last_logits(self, words: Words) -> Tensor:
        ids = self._rows(words)
        if not ids.shape[1]:
            return torch.zeros(len(words), len(self.question.outputs), dtype=torch.float64)
        logits = self._logits(ids)
        if not self.tried.is_pooled:
            logits = picked(logits, torch.from_numpy(ids), self.question.read_at, self.question.pad_token)[:, None]
        return self._read(logits[:, 0])

    def prefix_logits(self, words: Words) -> Tensor:
        length = words.shape[1]
        if not self.shares_prefixes or not length:
            return torch.stack([self.last_logits(words[:, :end]) for end in range(length + 1)], 1)
        logits = self._along(words)
        return self._read(logits[:, -length - 1 :] if self.question.prompt else F.pad(logits, (0, 0, 1, 0)))

    def tail_logits(self, heads: Tensor, tails: Tails) -> Tensor:
        """If it shares prefixes, a pass over each of the longest words labels all the shorter ones too."""
        if not self.shares_prefixes:
            return separate_logits(self, heads, tails)
        leaves, leaf_of = tails.leaves
        words = tails.joined(heads, leaves, tails.depth)
        step = _round_down(last_batch(self, words.shape[1]))
        batches = [self._along(batch)[:, -tails.depth :] for batch in words.split(step)]
        logits = torch.cat(batches).view(len(heads), len(leaves) * tails.depth, -1)
        places = torch.from_numpy(leaf_of * tails.depth + tails.lengths - 1)
        return logits.index_select(1, places).double().clamp_(min=IMPOSSIBLE)

    def tail_price(self, length: int, levels: Sequence[float]) -> Price:
        if self.shares_prefixes:
            tokens = self.question.tokens_in(length + len(levels))
            work, floats = self.cost.row_work(tokens, tokens), self.cost.row_floats(tokens, tokens)
            price = self.cost.price(max(levels) * work, max(levels) * floats / CALLS)
        else:
            price = separate_price(self, length, levels)
        return replace(price, batch=_round_down(price.batch))

    def _rows(self, words: Words) -> np.ndarray:
        question, before = self.question, len(self.question.prompt)
        ids = np.empty((len(words), question.tokens_in(words.shape[1])), np.int64)
        ids[:, :before] = question.prompt
        ids[:, before + words.shape[1] :] = question.suffix
        ids[:, before : before + words.shape[1]] = np.take(question.symbols, np.asarray(words))
        return ids

    def _logits(self, ids: np.ndarray) -> Tensor:
        """[word, position, output] of the question's outputs, in the function's own type."""
        tokens, longest = ids.shape[1], len(self.question.prompt) + self.question.length
        if self.tried.caller.recompiles and self.shares_prefixes and len(ids) * longest < FEW_TOKENS:
            ids = np.pad(ids, [(0, 0), (0, longest - tokens)], constant_values=self.question.symbols[0])
        logits, outputs = self.tried(ids)[:, :tokens], self.question.output_ids
        logits = logits if self.to_logits is None else self.to_logits(logits)
        return logits if outputs == tuple(range(self.tried.outputs)) else chosen_outputs(logits, outputs)

    def _along(self, words: Words) -> Tensor:
        """Neighbours in a batch often begin alike, so the trial for causality goes on at next to no cost."""
        ids = self._rows(words)
        logits = self._logits(ids)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
        change = _largest_change(ids, logits.flatten(1).numpy(), logits.shape[2])
        if change and change > MIXING * rounding_of(logits[:: len(logits) // ROWS + 1], self.tried.dtype).median():
            raise Mismatch(change)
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
