"""A model that can only be called."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from cachestate.models.caller import Caller
from cachestate.models.config import Config
from cachestate.models.copies import deep_copy
from cachestate.models.function_checks import CheckedFunction, TokenLayout
from cachestate.models.model import Model, Origin
from cachestate.models.tokens import is_marker, is_padded, with_roles
from cachestate.util.errors import Error, warn

KIND = "black box"


class BlackBox(Model):
    """`load_model` makes one of whatever it cannot convert. It is evaluated by its own code, in its own precision."""

    def __init__(self, caller: Caller, config: Config, origin: Origin | None = None) -> None:
        super().__init__(config, replace(origin or Origin(), kind=KIND, masked=(), live=None, former=list))
        self._caller = caller

    @staticmethod
    def in_place_of(model: Model, caller: Caller, gap: float) -> BlackBox:
        """The live object whose conversion `model` is off by `gap`, with the same names and roles for its tokens."""
        config = replace(model._config, n_ctx=model._limit, read_at="last")
        return BlackBox(caller, config, replace(model._origin, conversion_error=gap))

    def __repr__(self) -> str:
        function = self._caller.function
        return f"BlackBox({getattr(function, '__name__', type(function).__name__)})"

    def with_vocab(self, vocab: Sequence[object]) -> BlackBox:
        names = tuple(map(str, vocab))
        config = self._config if self._config.vocab is not None else with_roles(self._config, names)
        return self._with_config(replace(config, vocab=names))

    def cache(self, word: object) -> NoReturn:
        raise needs_weights("a key-value cache", self)

    def save(self, path: object) -> NoReturn:
        raise needs_weights("a model file", self)

    def _with_config(self, config: Config) -> BlackBox:
        return BlackBox(self._caller, config, self._origin)

    @cached_property
    def _tried(self) -> CheckedFunction:
        vocab = self._config.vocab or ()
        symbols = [token for token, name in enumerate(vocab) if not is_marker(name)] or range(len(vocab) or 1)
        return CheckedFunction.of(
            self._caller, TokenLayout(self._prompt, tuple(symbols), self._config.suffix or ()), self.positions
        )

    def _forward(self, tokens: Tensor) -> Tensor:
        return self._tried(tokens.numpy()).double().clone()


def needs_weights(what: str, model: BlackBox) -> Error:
    if (gap := model._origin.conversion_error) is not None:
        return Error(
            f"{what} needs the model's weights, and this one is a black box: its conversion was rejected, since the "
            f"logits are off by up to {gap:.3g}"
        )
    return Error(
        f"{what} needs the model's weights, and this one is a black box; give the nn.Module itself if its layers are "
        "a plain transformer's, or rename its weights for Transformer.from_weights(..., reference=model)"
    )


def try_out(model: BlackBox) -> None:
    """Raises now what a first use would. Without token names there is nothing to try it on."""
    if model._config.vocab:
        model._tried  # noqa: B018


def caller_of(model: BlackBox, device: str, dtype: str | None) -> Caller:
    """The CPU is the default device, and leaves a module where it is."""
    caller = in_type(model._caller, dtype)
    if device == "cpu":
        return caller
    function = caller.function
    return Caller(deep_copy(function).to(device) if isinstance(function, nn.Module) else function, device)


def in_type(caller: Caller, dtype: str | None) -> Caller:
    """The caller of a copy of the module, cast to that type."""
    if dtype is None or caller.weight_types == {getattr(torch, dtype)}:
        return caller
    if not isinstance(caller.function, nn.Module):
        raise Error("`dtype=` needs an nn.Module that can be copied; cast this model inside your own function instead")
    return Caller(deep_copy(caller.function).to(getattr(torch, dtype)))


def named_outputs(model: BlackBox, outputs: int) -> int:
    """All, unless it predicts the tokens of a vocabulary that was rounded up: then those that have names."""
    table, names = first_embedding(model._caller.function), len(model._config.vocab or ())
    if (
        model._config.outputs is not None
        or table is None
        or table.num_embeddings != outputs
        or not is_padded(outputs, names)
    ):
        return outputs
    warn(f"the model's last {outputs - names} tokens have no name, and are dropped as padding")
    return names


def first_embedding(function: Callable[..., Any]) -> nn.Embedding | None:
    parts = function.modules() if isinstance(function, nn.Module) else ()
    return next((part for part in parts if isinstance(part, nn.Embedding)), None)


def snapshot(function: Callable[..., Any]) -> Callable[..., Any]:
    """A module, or a module's method, as a copy in evaluation mode; so that neither side sees what the other does."""
    module = getattr(function, "__self__", function)
    if not isinstance(module, nn.Module):
        return function
    try:
        copied = deep_copy(function)
    except Exception:  # it holds something that cannot be copied, such as a lock or the last activations
        return _evaluating(module)(function)
    own: Any = getattr(copied, "__self__", copied)
    own.eval()
    return copied


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
