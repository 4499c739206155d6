"""The `Encoding` protocol: which tokens stand for a word, and where in them the model's answer is read.

The *answer* is the one row of logits from which a word's *label*, such as its top output, is taken.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from cachestate.models.function_checks import TokenLayout
from cachestate.models.network import pool_positions


class Encoding(Protocol):
    """Maps words to the model's input, and the model's output to one row of logits for each word."""

    @property
    def reads_last(self) -> bool:
        """Whether the answer is always read at the last token."""

    def token_count(self, length: int) -> int:
        """Return the most tokens in the model's input for a word of that length."""

    def prefix_token_count(self, length: int) -> int:
        """Return how many leading tokens a word of that length shares with every longer word that begins with it."""

    def encode(self, words: np.ndarray) -> np.ndarray:
        """Return the token ids [word, token] of words [word, position]."""

    def read(self, logits: Tensor, ids: Tensor) -> Tensor:
        """Return the answer's logits [word, output], given the logits [word, token, output] at every token."""


@dataclass(frozen=True)
class SymbolEncoding(TokenLayout):
    """The encoding with one token for each symbol, between fixed tokens before (the *prompt*) and after (the *suffix*).

    `TokenLayout` holds those tokens, and supplies `encode`, `token_count` and `prefix_token_count`.
    """

    read_at: str = "last"  # the answer is the "last", the "first" or the "mean" of all tokens' logits, fixed ones too
    pad_token: int | None = None  # if given, "last" means the last token that is not this one

    @property
    def reads_last(self) -> bool:
        return self.read_at == "last" and self.pad_token is None

    def read(self, logits: Tensor, ids: Tensor) -> Tensor:
        return pool_positions(logits, ids, self.read_at, self.pad_token)


def closing_token_count(encoding: Encoding) -> int:
    """Return the number of fixed tokens, such as [SEP], that follow a word's last symbol."""
    return encoding.token_count(0) - encoding.prefix_token_count(0)
