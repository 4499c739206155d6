"""The runner of a black box: whole rows of tokens go through the user's own function."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.base.arrays import IntArray, ints
from cachestate.base.loops import compiled
from cachestate.question.cost import Cost
from cachestate.question.question import Question
from cachestate.transformer.network import chosen_outputs, picked
from cachestate.transformer.trials import MIXING, ROWS, Tried

IMPOSSIBLE = -1e30  # stands for a logit of minus infinity, with which many models rule a token out
FEW_TOKENS = 2**14  # a smaller batch is filled to the whole range for a library that compiles for each length


class SeesLaterTokens(Exception):
    """A function that was causal on trial has given one prefix two answers."""


@dataclass(frozen=True)
class Called:
    question: Question
    tried: Tried
    cost: Cost
    is_causal: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def has_cache(self) -> bool:
        return False

    @property
    def shares_prefixes(self) -> bool:
        return self.is_causal and self.question.reads_last and not self.question.suffix

    def last_logits(self, words: IntArray) -> Tensor:
        ids = self._rows(words)
        if not ids.shape[1]:
            return torch.zeros(len(words), len(self.question.outputs), dtype=torch.float64)
        logits = self._logits(ids)
        if not self.tried.is_pooled:
            logits = picked(logits, torch.from_numpy(ids), self.question.read_at, self.question.pad_token)[:, None]
        return self._read(logits[:, 0])

    def prefix_logits(self, words: IntArray) -> Tensor:
        length = words.shape[1]
        if not self.shares_prefixes or not length:
            return torch.stack([self.last_logits(words[:, :end]) for end in range(length + 1)], 1)
        logits = self._along(words)
        return self._read(logits[:, -length - 1 :] if self.question.prompt else F.pad(logits, (0, 0, 1, 0)))

    def logits_at(self, words: IntArray, rows: np.ndarray, lengths: np.ndarray) -> Tensor:
        """[prefix, output] for the non-empty prefixes of `words[rows]` with those lengths. Only if it shares them."""
        logits = self._along(words)
        places = rows * logits.shape[1] + lengths + len(self.question.prompt) - 1
        return self._read(logits.flatten(0, 1).index_select(0, torch.from_numpy(places)))

    def _rows(self, words: IntArray) -> np.ndarray:
        question = self.question
        return _framed(ints(words), ints(question.prompt), ints(question.symbols), ints(question.suffix))

    def _logits(self, ids: np.ndarray) -> Tensor:
        """[word, position, output] of the question's outputs, in the function's own type."""
        tokens, longest = ids.shape[1], len(self.question.prompt) + self.question.length
        if self.tried.caller.recompiles and self.shares_prefixes and len(ids) * longest < FEW_TOKENS:
            ids = np.pad(ids, [(0, 0), (0, longest - tokens)], constant_values=self.question.symbols[0])
        logits, outputs = self.tried(ids)[:, :tokens], self.question.output_ids
        return logits if outputs == tuple(range(self.tried.outputs)) else chosen_outputs(logits, outputs)

    def _along(self, words: IntArray) -> Tensor:
        """Neighbours in a batch often begin alike, so the trial for causality goes on at next to no cost."""
        logits = self._logits(self._rows(words))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
        change = _largest_change(ints(words), logits.flatten(1).numpy(), logits.shape[2])
        if change and change > MIXING * self.tried.rounding(logits[:: len(logits) // ROWS + 1]):
            raise SeesLaterTokens
        return logits

    def _read(self, logits: Tensor) -> Tensor:
        return logits.double().clamp(min=IMPOSSIBLE)


@compiled
def _framed(words: IntArray, prompt: IntArray, symbols: IntArray, suffix: IntArray) -> np.ndarray:
    """[word, token]"""
    ids = np.empty((len(words), len(prompt) + words.shape[1] + len(suffix)), np.int64)
    for row in range(len(words)):
        for place in range(len(prompt)):
            ids[row, place] = prompt[place]
        for place in range(words.shape[1]):
            ids[row, len(prompt) + place] = symbols[np.uint32(words[row, place])]
        for place in range(len(suffix)):
            ids[row, len(prompt) + words.shape[1] + place] = suffix[place]
    return ids


@compiled
def _largest_change(words: IntArray, logits: np.ndarray, outputs: int) -> float:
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
