"""Forward passes of a `transformers` language model that return only the logits that are needed.

Each pass takes token ids [row, position] and a list of *reads*, given as `rows` [read] and `positions` [read]. It
returns the logits [read, column] at those places, where the *columns* are the wanted entries of the logit vector. These
are log probabilities if `columns.are_normalised`. `base_model_of` removes a PEFT wrapper, if there is one.

To avoid computing the other logits, `ReadingForward` replaces the output layer in a shallow copy of the model, which
shares all weights with the user's. Whatever the model does after that layer, such as soft-capping, still applies.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cachestate.backends.sequences.plain import Columns
from cachestate.models.caller import logits_in
from cachestate.models.library_model import LibraryModel, base_model_of

HALF_TYPES = torch.bfloat16, torch.float16
# The torch functions that refuse a mix of float types, or would round a float32 input to a weight's type.
PRODUCTS = {
    "linear", "addmm", "mm", "bmm", "baddbmm", "matmul", "__matmul__", "einsum", "grouped_mm", "_grouped_mm", "conv1d",
    "layer_norm", "rms_norm", "scaled_dot_product_attention",
}  # fmt: skip


class _InFloat32(TorchFunctionMode):
    """Runs a half-precision model in float32, by widening each weight just while it is used.

    Most CPUs are several times faster in float32, and the weights need no second copy in memory.
    """

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if name in PRODUCTS:
            return function(*map(_widened, arguments), **{key: _widened(value) for key, value in keywords.items()})
        result = function(*arguments, **keywords)
        return _widened(result) if name == "embedding" else result


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_TYPES else value


class _Reader(nn.Module):
    """Replaces the output layer `head`, and applies it only at `reads`, a pair of rows and positions.

    If `is_narrowed`, it also computes only the wanted columns. That needs a plain linear layer, and no softmax
    afterwards.
    """

    def __init__(self, head: Any, columns: Columns) -> None:
        super().__init__()
        self.head, self.weight, self.reads = head, head.weight, (torch.zeros(0), torch.zeros(0))
        self.is_narrowed = (
            type(head) is nn.Linear and not columns.are_normalised and len(columns.ids) < head.out_features
        )
        kept = list(columns.ids) if self.is_narrowed else []
        self.weight_and_bias = [part.detach()[kept] for part in (head.weight, head.bias) if part is not None]

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden[self.reads][None]  # [1, read, width]
        return F.linear(hidden, *self.weight_and_bias) if self.is_narrowed else self.head(hidden)


@dataclass(frozen=True)
class OwnForward:
    """The model's plain pass, as its user would call it. It ignores `positions`, and reads each row's last token."""

    model: LibraryModel
    columns: Columns

    def __call__(self, ids: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        module = self.model.module
        can_skip = "logits_to_keep" in inspect.signature(base_model_of(module).forward).parameters
        with self.model.running(ids):
            output = module(ids.to(self.model.device), use_cache=False, **({"logits_to_keep": 1} if can_skip else {}))
        return self.columns.of(logits_in(output)[rows, -1])


@dataclass(frozen=True)
class ReadingForward:
    """A pass that computes logits at any chosen positions, and can continue the library's key-value cache."""

    model: LibraryModel
    columns: Columns
    is_widened: bool  # whether a half-precision model is run in float32

    @property
    def dtype(self) -> torch.dtype:
        """The float type of the activations."""
        return torch.float32 if self.is_widened else self.model.dtype

    @cached_property
    def cache_argument(self) -> str:
        """The name under which the model takes and returns its cache. It varies with the family and the release."""
        arguments = inspect.signature(base_model_of(self.model.module).forward).parameters
        return next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")

    def __call__(self, ids: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        return self._run(ids, rows, positions, use_cache=False)[0]

    def after(
        self, cache: Any, ids: Tensor, rows: Tensor, positions: Tensor, **arguments: Tensor
    ) -> tuple[Tensor, Any]:
        """Run ids after the tokens in `cache`, which may be None. Return the logits [read, column] and the new cache.

        `positions` index into `ids`. The `arguments`, such as an attention mask, are passed on to the model.
        """
        name = self.cache_argument
        logits, output = self._run(ids, rows, positions, use_cache=True, **{name: cache}, **arguments)
        return logits, output.get(name)

    def _run(self, ids: Tensor, rows: Tensor, positions: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
        with self.model.running(ids):
            module, reader = self._with_reader
            reader.reads = rows, positions
            with _InFloat32() if self.is_widened else nullcontext():
                output = module(input_ids=ids.to(self.model.device), return_dict=True, **arguments)
            return output.logits[0] if reader.is_narrowed else self.columns.of(output.logits[0]), output

    @cached_property
    def _with_reader(self) -> tuple[nn.Module, _Reader]:
        """A shallow copy of the model in which a `_Reader` replaces the output layer, and that reader."""
        module = base_model_of(self.model.module)
        head = module.get_output_embeddings()
        path = next(name for name, part in module.named_modules() if part is head)
        reader = _Reader(head, self.columns)
        return _replaced(module, path.split("."), reader), reader

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the fields, since the cached `_with_reader` holds the weights."""
        return ReadingForward, (self.model, self.columns, self.is_widened)


def _replaced(module: Any, path: list[str], part: nn.Module) -> nn.Module:
    """Return a module with `part` as its submodule at `path`. The modules along the path are copied shallowly."""
    if not path:
        return part
    copied, children = copy(module), vars(module)["_modules"]
    vars(copied)["_modules"] = children | {path[0]: _replaced(children[path[0]], path[1:], part)}
    return copied
