"""The `Encoding` protocol: which tokens stand for a word, and where in them the model's answer is read.

The *answer* is the one row of logits from which a word's *label*, such as its top output, is taken.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from cachestate.models.function_checks import TokenLayout
from cachestate.models.model import Model, config_of, prompt_of
from cachestate.models.network import pool_positions

Symbols = tuple[int, ...]  # a word, as indices into the alphabet
Tokens = tuple[int, ...]  # token ids


class Encoding(Protocol):
    """Maps words to the model's input. `text_encoding.py` has the one whose symbols are text or lists of tokens."""

    @property
    def tokens_per_symbol(self) -> float:
        """The mean number of tokens that a symbol adds to the input."""

    def token_count(self, length: int) -> int:
        """Return the most tokens in the model's input for a word of that length."""

    def prefix_token_count(self, length: int) -> int:
        """Return how many leading tokens a word of that length shares with every longer word that begins with it."""

    def longest_word(self, positions: int) -> int:
        """Return the greatest length at which every word fits in so many positions; negative if there is none."""

    def sequences(self, words: Sequence[Symbols], written: Sequence[Symbols] | None = None) -> list[Tokens]:
        """Return the input for each word.

        Some encodings insert the output that the model chose after each symbol into its input, as in a chain of
        thought. For those, `written` has each word's chosen outputs so far, as indices.
        """


@dataclass(frozen=True)
class SymbolEncoding(TokenLayout):
    """The encoding with one token for each symbol, between fixed tokens before (the *prompt*) and after (the *suffix*).

    `TokenLayout` holds those tokens, and supplies `encode` and the counts of tokens.
    """

    read_at: str = "last"  # the answer is the "last", the "first" or the "mean" of all tokens' logits, fixed ones too
    pad_token: int | None = None  # if given, "last" means the last token that is not this one

    tokens_per_symbol = 1.0

    def sequences(self, words: Sequence[Symbols], written: Sequence[Symbols] | None = None) -> list[Tokens]:
        return [(*self.prompt, *map(self.symbols.__getitem__, word), *self.suffix) for word in words]

    @property
    def reads_last(self) -> bool:
        """Whether the answer is always read at the last token."""
        return self.read_at == "last" and self.pad_token is None

    def read(self, logits: Tensor, ids: Tensor) -> Tensor:
        """Return the answer's logits [word, output], given the logits [word, token, output] at every token."""
        return pool_positions(logits, ids, self.read_at, self.pad_token)


def closing_token_count(encoding: Encoding) -> int:
    """Return the number of fixed tokens, such as [SEP], that follow a word's last symbol."""
    return encoding.token_count(0) - encoding.prefix_token_count(0)


def labels_empty_word(model: Model, prompt: Sequence[int], suffix: Sequence[int]) -> bool:
    """Return whether the model gives the empty word a label.

    It does if there is a prompt or a suffix to read the label at, unless there is only the model's usual prompt, and
    the config's `empty_word` says that the output there has no meaning.
    """
    if suffix:
        return True
    return bool(prompt) and (config_of(model).empty_word or tuple(prompt) != prompt_of(model))
