"""The base class of `Transformer` and `BlackBox`, and accessors for the private state of a model.

A model's input is its *prompt*, which is a fixed list of tokens such as <bos>, followed by one token for each symbol of
a word. A `Transformer` has known weights, often *converted* from another library's module, the *original*. A `BlackBox`
can only be called. A model's *config* holds its hyperparameters, its prompt, and the names of its tokens and logits.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from cachestate.models.caller import Caller
from cachestate.models.config import BOS, UNLIMITED_POSITIONS, Config
from cachestate.models.tokens import token_ids
from cachestate.util.errors import Error

BATCH_TOKENS = 8192  # per forward pass of `batch_logits`, so that activations stay small compared with its result

Limit = Literal["model", "user", "default"]  # who set a length limit: the model itself, the user, or cachestate


@dataclass(frozen=True)
class Origin:
    """Where a model came from, including the original module against which its conversion is checked."""

    kind: str = "cachestate"  # the library or architecture that was recognised, such as "nanoGPT"
    conversion_error: float | None = None  # the largest difference from the original's logits; None if not compared
    tokenizer: Any = None  # the checkpoint's `Tokenizer`, if it can encode text
    masked: tuple[int, ...] = ()  # ids of padding tokens, which only the original leaves out of attention
    live: Caller | None = None  # runs the original module; None if only its weights were loaded
    token_classifier: nn.Module | None = None  # the original module, if it is a Hugging Face token classifier
    limited_by: Limit = "model"  # who set the context length, `positions`
    # Builds the models into which earlier releases of cachestate converted the same checkpoint. A certificate (a saved
    # proof) identifies its model by a hash, so checking a certificate from such a release needs those models' hashes.
    released_versions: Callable[[], Iterable[Any]] = list


class Model(ABC):
    """A function from words to logits, with names for its tokens and outputs."""

    def __init__(self, config: Config, origin: Origin) -> None:
        self._config = config
        self._origin = origin

    @property
    def config(self) -> dict[str, Any]:
        """The config as a new dictionary, without the keys that have their default values."""
        return self._config.to_dict()

    @property
    def positions(self) -> int:
        """The most tokens that the model takes, including the prompt. It is 65,536 if no limit is stated."""
        return UNLIMITED_POSITIONS if self._limit is None else self._limit

    @abstractmethod
    def with_vocab(self, vocab: Sequence[object]) -> Self:
        """Return the same model with these token names."""

    def logits(self, word: Iterable[object]) -> Tensor:
        """Run the model on its prompt followed by a word.

        Args:
            word: The token names of the symbols. A string is read as one symbol for each character.

        Returns:
            The logits [position, output] in float64, including those at the prompt's positions. A black box that gives
                one prediction for the whole word has one position.

        Raises:
            Error: If a symbol is not in the vocabulary, or the word is too long for the model.
        """
        return self._forward(self._tokens(word, 0, self._prompt))[0]

    def batch_logits(self, words: Iterable[Iterable[object]]) -> Tensor:
        """Run the model on many words of one length, each after the prompt.

        Args:
            words: One or more words, each as for `logits`.

        Returns:
            The logits [word, position, output] in float64.

        Raises:
            Error: If there are no words, their lengths differ, or one is invalid for `logits`.
        """
        rows = [list(word) for word in words]
        if len(lengths := sorted({len(row) for row in rows})) != 1:
            raise Error(f"batch_logits takes one or more words of one length, and these have lengths {lengths}")
        tokens = self._tokens(rows[0], 0, self._prompt).repeat(len(rows), 1)
        symbols = token_ids(self._config.vocab or (), (symbol for row in rows for symbol in row), "a word")
        tokens[:, len(self._prompt) :] = torch.tensor(symbols, dtype=torch.long).view(len(rows), lengths[0])
        step = max(BATCH_TOKENS // max(tokens.shape[1], 1), 1)
        return torch.cat([self._forward(batch) for batch in tokens.split(step)])

    @abstractmethod
    def _forward(self, tokens: Tensor) -> Tensor:
        """Return the logits [word, position, output] of token ids [word, position], in float64."""

    @abstractmethod
    def _with_config(self, config: Config) -> Self:
        """Return the same model with another config."""

    @property
    def _limit(self) -> int | None:
        """The most tokens that the model takes, or None if it states no limit."""
        return self._config.n_ctx

    @property
    def _prompt(self) -> tuple[int, ...]:
        """The token ids before every word: the config's prompt, or else <bos> if the vocabulary has it."""
        vocab = self._config.vocab or ()
        if self._config.prompt is not None:
            return self._config.prompt
        return (vocab.index(BOS),) if BOS in vocab else ()

    def _tokens(self, word: Iterable[object], start: int, prompt: Sequence[int] = ()) -> Tensor:
        """Return the ids [1, position] of `prompt` and `word`, which must fit after `start` earlier tokens."""
        if self._config.vocab is None:
            raise Error("the checkpoint carries no token names; give them with load_model(..., vocab=[...])")
        tokens = [*prompt, *token_ids(self._config.vocab, word, "the word")]
        if start + len(tokens) > self.positions:
            raise Error(f"that takes {start + len(tokens)} positions, and the model has {self.positions}")
        return torch.tensor([tokens], dtype=torch.long)


AnyModel = TypeVar("AnyModel", bound=Model)

# Accessors for the rest of cachestate. They are functions because a method would become part of the public API.


def config_of(model: Model) -> Config:
    """Return the model's config as a `Config`."""
    return model._config


def origin_of(model: Model) -> Origin:
    """Return the record of where the model came from."""
    return model._origin


def limit_of(model: Model) -> int | None:
    """Return the most tokens that the model takes, or None if it states no limit."""
    return model._limit


def prompt_of(model: Model) -> tuple[int, ...]:
    """Return the token ids that precede every word."""
    return model._prompt


def with_outputs_and_positions(model: AnyModel, outputs: Sequence[object] | None, positions: int | None) -> AnyModel:
    """Return the model with these output names and this number of positions. None leaves either unchanged.

    Raises:
        Error: If the model has learned ("standard") position embeddings, and `positions` exceeds its current limit.
    """
    config = model._config if outputs is None else replace(model._config, outputs=tuple(map(str, outputs)))
    if positions is not None and positions != model._limit:
        if model._limit is not None and positions > model._limit and config.positional_embedding_type == "standard":
            raise Error(f"`positions` is {positions}, but the model has only {model._limit}")
        config = replace(config, n_ctx=positions)
    if config == model._config:
        return model
    changed = model._with_config(config)
    if changed._limit != model._limit:
        changed._origin = replace(changed._origin, limited_by="user")
    return changed


def with_config(model: AnyModel, config: Config, origin: Origin) -> AnyModel:
    """Return the same model with another config and origin."""
    return set_config(model._with_config(config), config, origin)


def set_config(model: AnyModel, config: Config, origin: Origin) -> AnyModel:
    """Replace the config and origin in place, and return the model. Use it only on a newly made model."""
    model._config, model._origin = config, origin
    return model


def encode_text(model: Model, text: str) -> list[int]:
    """Return the token ids that the checkpoint's tokenizer gives for the text."""
    if model._origin.tokenizer is None:
        raise Error("`prompt_text=` needs a checkpoint with a tokenizer; give the tokens with `prompt=`")
    return model._origin.tokenizer.encode(text)
