"""The `BlackBox` model, which can only be called, and helpers that copy, cast and inspect its function.

To *convert* a user's module is to copy its weights into cachestate's own `Transformer`. A conversion is *rejected* if
its logits differ from the module's. A `Caller` wraps the user's module or function to take numpy token ids. A `Config`
holds the token names (`vocab`) and the fixed tokens before and after every word (the *prompt* and the *suffix*), and an
`Origin` says where a model came from. A `LibraryModel` is a function that runs a model of `transformers`.
"""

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
from cachestate.models.library_model import LibraryModel
from cachestate.models.model import Model, Origin
from cachestate.models.tokens import is_marker, is_padded, with_roles
from cachestate.util.errors import Error, warn

KIND = "black box"


class BlackBox(Model):
    """A model that can only be called, as a function from token ids to logits.

    `load_model` returns one for a model that it cannot convert into a `Transformer`. It is evaluated by its own code,
    in its own precision. Its automaton can be extracted and verified by running words. Whatever needs the weights
    raises an `Error`: proofs, checking a saved proof, fine-tuning with `cachestate.repair`, `cache` and `save`.
    """

    def __init__(self, caller: Caller, config: Config, origin: Origin | None = None) -> None:
        # These fields describe a conversion, so they are reset: the original module (`live`), the padding tokens that
        # only that module leaves out of attention (`masked`), and the weights as earlier releases of cachestate
        # converted them, which are needed to check proofs that those releases saved (`released_versions`).
        kind = caller.function.config.model_type if isinstance(caller.function, LibraryModel) else KIND
        super().__init__(config, replace(origin or Origin(), kind=kind, masked=(), live=None, released_versions=list))
        self._caller = caller

    def __repr__(self) -> str:
        function = self._caller.function
        return f"BlackBox({getattr(function, '__name__', type(function).__name__)})"

    def with_vocab(self, vocab: Sequence[object]) -> BlackBox:
        """Return the same model with new token names.

        Args:
            vocab: The token names, in the order of their ids. Each is converted to a string.

        Returns:
            A new black box that calls the same function.
        """
        names = tuple(map(str, vocab))
        # `with_roles` recognises special tokens, such as the start token, by their names.
        config = self._config if self._config.vocab is not None else with_roles(self._config, names)
        return self._with_config(replace(config, vocab=names))

    def cache(self, word: object) -> NoReturn:
        """Raise an `Error`, because a black box has no key-value cache.

        Args:
            word: Ignored. It is accepted to match `Transformer.cache`.
        """
        raise weights_needed_error("a key-value cache", self)

    def save(self, path: object) -> NoReturn:
        """Raise an `Error`, because a black box has no weights to save.

        Args:
            path: Ignored. It is accepted to match `Transformer.save`.
        """
        raise weights_needed_error("a model file", self)

    def _with_config(self, config: Config) -> BlackBox:
        return BlackBox(self._caller, config, self._origin)

    @cached_property
    def _checked_function(self) -> CheckedFunction:
        """The function, with its output shape and determinism checked on trial words without markers such as <eos>."""
        vocab = self._config.vocab or ()
        symbols = [token for token, name in enumerate(vocab) if not is_marker(name)] or range(len(vocab) or 1)
        return CheckedFunction.of(
            self._caller, TokenLayout(self._prompt, tuple(symbols), self._config.suffix or ()), self.positions
        )

    def _forward(self, tokens: Tensor) -> Tensor:
        return self._checked_function(tokens.numpy()).double().clone()


def weights_needed_error(what: str, model: BlackBox) -> Error:
    """Return the error that says that `what` is not available for a black box, and why it is one."""
    if isinstance(function := model._caller.function, LibraryModel):
        return Error(
            f"{what} needs converted weights, and this {model._origin.kind} of {function.weights:,} weights is only "
            "run by transformers; docs/models.md lists the architectures and sizes that are converted"
        )
    if (gap := model._origin.conversion_error) is not None:
        return Error(
            f"{what} needs the model's weights, and this one is a black box: its conversion was rejected, since the "
            f"logits are off by up to {gap:.3g}; some part of it differs from those under Conversion in docs/models.md"
        )
    return Error(
        f"{what} needs the model's weights, and this one is a black box; give the nn.Module itself if its layers are "
        "a plain transformer's, or rename its weights for Transformer.from_weights(..., reference=model)"
    )


def run_trial_calls(model: BlackBox) -> None:
    """Try the function on short words, so that a faulty one raises now. A model without token names is skipped."""
    if isinstance(model._caller.function, LibraryModel):
        model._caller.function.module  # noqa: B018  (which loads it)
    elif model._config.vocab:
        model._checked_function  # noqa: B018


def caller_of(model: BlackBox, device: str, dtype: str | None) -> Caller:
    """Return a caller of the model on that device, and in that type if one is given.

    "cpu" is the default device, so it leaves a module where it is. For another device a module is copied.
    """
    if isinstance(library := model._caller.function, LibraryModel):
        return Caller(library.to(dtype, device))
    caller = cast_caller(model._caller, dtype)
    if device == "cpu":
        return caller
    function = caller.function
    return Caller(deep_copy(function).to(device) if isinstance(function, nn.Module) else function, device)


def cast_caller(caller: Caller, dtype: str | None) -> Caller:
    """Return a caller of a copy of the module, cast to `dtype`, or `caller` itself if no cast is needed."""
    if dtype is None or caller.weight_types == {getattr(torch, dtype)}:
        return caller
    if not isinstance(caller.function, nn.Module):
        raise Error("`dtype=` needs an nn.Module that can be copied; cast this model inside your own function instead")
    return Caller(deep_copy(caller.function).to(getattr(torch, dtype)))


def count_named_outputs(model: BlackBox, outputs: int) -> int:
    """Return how many of the model's `outputs` logits to keep.

    All are kept, unless the model predicts the tokens of a vocabulary whose size was rounded up. Then those without a
    name are dropped, with a warning. A classifier, whose config names its `outputs`, keeps all.
    """
    names = len(model._config.vocab or ())
    if model._config.outputs is not None or count_tokens(model) != outputs or not is_padded(outputs, names):
        return outputs
    warn(f"the model's last {outputs - names} tokens have no name, and are dropped as padding")
    return names


def count_tokens(model: BlackBox) -> int | None:
    """Return the number of rows in the model's token embedding, or None if it has none that can be found."""
    if isinstance(function := model._caller.function, LibraryModel):
        return function.text_config.vocab_size
    return None if (table := first_embedding(function)) is None else table.num_embeddings


def first_embedding(function: Callable[..., Any]) -> nn.Embedding | None:
    """Return the first `nn.Embedding` in a module, or None if it has none or is not a module."""
    parts = function.modules() if isinstance(function, nn.Module) else ()
    return next((part for part in parts if isinstance(part, nn.Embedding)), None)


def snapshot(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of a module, or of a module's method, in evaluation mode. Other functions are not copied.

    The copy keeps the user's module unchanged, and is not affected if the user goes on training. A module that cannot
    be copied is switched to evaluation mode for each call instead.
    """
    module = getattr(function, "__self__", function)
    if not isinstance(module, nn.Module):
        return function
    try:
        copied = deep_copy(function)
    except Exception:  # it holds something that cannot be copied, such as a lock or the last activations
        return _eval_mode(module)(function)
    copied_module: Any = getattr(copied, "__self__", copied)
    copied_module.eval()
    return copied


@contextmanager
def _eval_mode(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and restore the mode of each submodule afterwards."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def black_box_in_place_of(model: Model, caller: Caller, gap: float) -> BlackBox:
    """Return a black box to replace a converted model whose conversion was rejected.

    Args:
        model: The converted model. Its token names, prompt and special tokens are kept.
        caller: The caller of the original module or function.
        gap: The largest difference that was measured between the logits of the two.

    Returns:
        A black box that calls the original, and records `gap` as its conversion error.
    """
    # `_limit` is the context length, and `read_at` the position whose logits give the answer.
    config = replace(model._config, n_ctx=model._limit, read_at="last")
    return BlackBox(caller, config, replace(model._origin, conversion_error=gap))


def function_of(model: BlackBox) -> Callable[..., Any]:
    """Return the module or function that a black box calls."""
    return model._caller.function
