"""What every model has, whether we hold its weights or can only call it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from cachestate.models.caller import Caller
from cachestate.models.config import BOS, OPEN_POSITIONS, Config
from cachestate.models.tokens import token_ids
from cachestate.util.errors import Error

BATCH_TOKENS = 8192  # of one pass of `batch_logits`, whose activations then stay small beside the logits it returns

Limit = Literal["model", "user", "default"]  # who set a limit on length: the model itself, the user, or cachestate


@dataclass(frozen=True)
class Origin:
    """Where a model came from, and the live object against which a conversion is checked."""

    kind: str = "cachestate"  # the layout that was recognised
    conversion_error: float | None = None  # the largest gap to the live object's logits, if that was at hand
    encode: Callable[[str], list[int]] | None = None  # the checkpoint's tokenizer
    masked: tuple[int, ...] = ()  # tokens that the live object treats in a way of its own, and the conversion does not
    live: Caller | None = None  # the module that was converted
    tagger: nn.Module | None = None  # the module, if it is a token classifier of transformers
    limited_by: Limit = "model"  # who set the number of positions
    # The models that earlier releases made of the same checkpoint. Their certificates hold those hashes.
    former: Callable[[], Iterable[Any]] = list


class Model(ABC):
    def __init__(self, config: Config, origin: Origin) -> None:
        self._config = config
        self._origin = origin

    @property
    def config(self) -> dict[str, Any]:
        return self._config.to_dict()

    @property
    def positions(self) -> int:
        """How many tokens the model takes, the prompt's included."""
        return OPEN_POSITIONS if self._limit is None else self._limit

    @abstractmethod
    def with_vocab(self, vocab: Sequence[object]) -> Self:
        """The same model with these token names."""

    def logits(self, word: Iterable[object]) -> Tensor:
        """[position, output] along the model's prompt and then `word`."""
        return self._forward(self._tokens(word, 0, self._prompt))[0]

    def batch_logits(self, words: Iterable[Iterable[object]]) -> Tensor:
        """[word, position, output] as `logits`, for many words of one length."""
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
        """[word, position, output] in float64."""

    @abstractmethod
    def _with_config(self, config: Config) -> Self: ...

    @property
    def _limit(self) -> int | None:
        return self._config.n_ctx

    @property
    def _prompt(self) -> tuple[int, ...]:
        vocab = self._config.vocab or ()
        if self._config.prompt is not None:
            return self._config.prompt
        return (vocab.index(BOS),) if BOS in vocab else ()

    def _tokens(self, word: Iterable[object], start: int, prompt: Sequence[int] = ()) -> Tensor:
        if self._config.vocab is None:
            raise Error("the checkpoint carries no token names; give them with load_model(..., vocab=[...])")
        tokens = [*prompt, *token_ids(self._config.vocab, word, "the word")]
        if start + len(tokens) > self.positions:
            raise Error(f"that takes {start + len(tokens)} positions, and the model has {self.positions}")
        return torch.tensor([tokens], dtype=torch.long)


AnyModel = TypeVar("AnyModel", bound=Model)

# What the other packages may know of a model. These are functions, since a method would be public for good.


def config_of(model: Model) -> Config:
    return model._config


def origin_of(model: Model) -> Origin:
    return model._origin


def limit_of(model: Model) -> int | None:
    """Its positions, or None if it states no limit."""
    return model._limit


def prompt_of(model: Model) -> tuple[int, ...]:
    return model._prompt


def described(model: AnyModel, outputs: Sequence[object] | None, positions: int | None) -> AnyModel:
    """With these names for its outputs, and no more than these positions."""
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


def set_config(model: AnyModel, config: Config, origin: Origin) -> AnyModel:
    """Changes the model in place, so it is only for one that has just been made."""
    model._config, model._origin = config, origin
    return model


def encode_text(model: Model, text: str) -> list[int]:
    if model._origin.encode is None:
        raise Error("`prompt_text=` needs a checkpoint with a tokenizer; give the tokens with `prompt=`")
    return model._origin.encode(text)
