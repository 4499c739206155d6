"""The runner of a black box: whole rows of tokens go through the user's own function."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from cachestate.base.arrays import IntArray
from cachestate.question.cost import Cost
from cachestate.question.question import Question
from cachestate.transformer.network import chosen_outputs, picked
from cachestate.transformer.trials import MIXING, Frame, Tried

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
        return logits[:, 0].double()

    def prefix_logits(self, words: IntArray) -> Tensor:
        length, before = words.shape[1], len(self.question.prompt)
        if not self.shares_prefixes or not length:
            return torch.stack([self.last_logits(words[:, :end]) for end in range(length + 1)], 1)
        logits = self._logits(self._rows(words))
        self._check_shared_prefixes(words, logits[:, before:])
        return torch.nn.functional.pad(logits, (0, 0, 0 if before else 1, 0))[:, -length - 1 :].double()

    def start(self) -> NoReturn:
        raise NotImplementedError

    def extend(self, *arguments: object) -> NoReturn:
        raise NotImplementedError

    def _rows(self, words: IntArray) -> np.ndarray:
        question = self.question
        return Frame(question.prompt, question.symbols, question.suffix).around(np.array(question.symbols)[words])

    def _logits(self, ids: np.ndarray) -> Tensor:
        """[word, position, output] of the question's outputs."""
        tokens, longest = ids.shape[1], len(self.question.prompt) + self.question.length
        if self.tried.caller.recompiles and self.shares_prefixes and len(ids) * longest < FEW_TOKENS:
            ids = np.pad(ids, [(0, 0), (0, longest - tokens)], constant_values=self.question.symbols[0])
        logits = chosen_outputs(self.tried(ids)[:, :tokens], self.question.output_ids)
        return logits.to(torch.promote_types(logits.dtype, torch.float32)).clamp(min=IMPOSSIBLE)

    def _check_shared_prefixes(self, words: IntArray, logits: Tensor) -> None:
        """Neighbours in a batch often begin alike, so the trial for causality goes on at next to no cost."""
        alike = torch.from_numpy(np.logical_and.accumulate(words[1:] == words[:-1], axis=1))
        changes = (logits[1:] - logits[:-1]).abs_().mul_(alike[..., None])
        if changes.any() and changes.max() > MIXING * self.tried.rounding(logits):
            raise SeesLaterTokens
