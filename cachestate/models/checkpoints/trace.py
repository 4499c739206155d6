"""Tracing a module's forward pass: its linear maps, norms and attention, in order, with their inputs and outputs.

Linear maps and attention are intercepted with a `TorchFunctionMode`, and norms with forward hooks. Each recorded step
has a one-letter code, so that a pass can be matched against a regular expression. In shapes, the axis `vector` runs
over all positions of all words in the batch.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cachestate.models.block import Affine
from cachestate.models.caller import Caller


@dataclass
class LinearMaps:
    """A step of consecutive linear maps that read the same input, such as a query, key and value projection."""

    input: Tensor  # [vector, in]
    parts: list[Affine] = field(default_factory=list)  # the maps, each a weight [in, out] and a bias
    outputs: list[Tensor] = field(default_factory=list)  # [part][vector, out]; empty for nn.MultiheadAttention's QKV
    heads: int = 0  # the number of attention heads that take their queries, keys and values from these maps

    @property
    def letter(self) -> str:
        """The step's code: "A" if the maps feed attention, and otherwise "L"."""
        return "A" if self.heads else "L"

    @property
    def joint(self) -> Affine:
        """The maps as a single one, with their outputs concatenated."""
        return Affine(torch.cat([part.weight for part in self.parts], 1), torch.cat([part.bias for part in self.parts]))


@dataclass
class NormStep:
    """A step that applies a normalisation module. Its code is "N"."""

    input: Tensor  # [vector, d_model]
    output: Tensor
    module: nn.Module
    letter = "N"


Step = LinearMaps | NormStep


class _StopTrace(BaseException):
    """Ends the pass early. It is a `BaseException`, to get past the `except Exception` around the user's code."""


def trace(module: nn.Module, caller: Caller, ids: np.ndarray, max_steps: float = math.inf) -> list[Step]:
    """Run the module on token ids [word, position], and return its first steps, at most `max_steps` of them.

    `caller` wraps the module so that it takes a numpy array. Pass a single word if `LinearMaps.heads` is needed,
    since it may otherwise be multiplied by the batch size.
    """
    recorder = _Recorder(ids.shape[1], max_steps)
    with ExitStack() as stack, suppress(_StopTrace):
        for layer in module.modules():
            if "norm" in type(layer).__name__.lower() and not any(layer.children()):
                stack.enter_context(layer.register_forward_hook(recorder.normed))
        with recorder:
            caller(ids)
    return recorder.steps


class _Recorder(TorchFunctionMode):
    """Records a step for each linear map and norm that is called. Attention marks the maps that feed it."""

    def __init__(self, positions: int, max_steps: float) -> None:
        super().__init__()
        self.positions, self.max_steps = positions, max_steps
        self.steps: list[Step] = []

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        result = function(*arguments, **keywords)
        if function is F.linear:
            given = dict(zip(("input", "weight", "bias"), arguments)) | keywords
            self.linear(given["input"], given["weight"], given.get("bias")).outputs.append(_vectors(result))
        elif function is F.multi_head_attention_forward:
            self.torch_attention(inspect.signature(function).bind(*arguments, **keywords).arguments, result[0])
        elif (
            function is F.scaled_dot_product_attention
            or getattr(function, "__name__", "") == "softmax"
            and result.shape[-2:] == (self.positions,) * 2
        ):
            self.attended(result)
        return result

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if len(self.steps) >= self.max_steps:
            raise _StopTrace

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> LinearMaps:
        """Record a linear map, within the last step if the two have the same input. Return the map's step."""
        last = self.steps[-1] if self.steps else None
        if not (isinstance(last, LinearMaps) and torch.equal(last.input, _vectors(x))):
            self.add(last := LinearMaps(_vectors(x)))
        last.parts.append(Affine(weight.detach().cpu().T, (0 * weight[:, 0] if bias is None else bias).detach().cpu()))
        return last

    def torch_attention(self, given: dict[str, Any], output: Tensor) -> None:
        """Record the input and output projections of an `nn.MultiheadAttention`, from its call's arguments `given`."""
        if given["in_proj_weight"] is not None:
            self.linear(given["query"], given["in_proj_weight"], given["in_proj_bias"]).heads = given["num_heads"]
            # The output projection's input is not exposed, so its output stands in for it.
            self.linear(output, given["out_proj_weight"], given["out_proj_bias"]).outputs.append(_vectors(output))

    def attended(self, by_head: Tensor) -> None:
        """Add to the last step's `heads` the heads of an attention pattern or output: all axes but its last two."""
        if self.steps and isinstance(last := self.steps[-1], LinearMaps):
            last.heads += by_head.shape[:-2].numel()

    def normed(self, module: nn.Module, inputs: tuple, output: Any) -> None:
        """Record a norm. This is a forward hook."""
        if inputs and isinstance(inputs[0], Tensor) and isinstance(output, Tensor):
            self.add(NormStep(_vectors(inputs[0]), _vectors(output), module))


def _vectors(x: Tensor) -> Tensor:
    """Return the tensor as [vector, width] in float64. It is a copy, since the next operation may be in place.

    With one word in the batch, the order is the same whether or not the batch is the first axis.
    """
    return x.detach().to("cpu", torch.float64, copy=True).reshape(-1, x.shape[-1])
