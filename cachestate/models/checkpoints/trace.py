"""Watching a module's forward pass: its linear maps, norms and attention, in order, with what went in and came out."""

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
class Maps:
    """Linear maps that read the same vectors, side by side."""

    input: Tensor  # [vector, in]
    parts: list[Affine] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)  # [part][vector, out]; none inside torch's own attention
    heads: int = 0  # that attend with these as queries, keys and values

    @property
    def letter(self) -> str:
        return "A" if self.heads else "L"

    @property
    def joint(self) -> Affine:
        return Affine(torch.cat([part.weight for part in self.parts], 1), torch.cat([part.bias for part in self.parts]))


@dataclass
class Normed:
    input: Tensor  # [vector, d_model]
    output: Tensor
    module: nn.Module
    letter = "N"


Step = Maps | Normed


class _Enough(BaseException):
    """Ends the pass early. It must get past the `except Exception` round the user's code."""


def trace(module: nn.Module, caller: Caller, ids: np.ndarray, most: float = math.inf) -> list[Step]:
    """The steps of a pass over ids [word, position], or the first few. Heads are counted right only for one word."""
    recorder = _Recorder(ids.shape[1], most)
    with ExitStack() as stack, suppress(_Enough):
        for part in module.modules():
            if "norm" in type(part).__name__.lower() and not any(part.children()):
                stack.enter_context(part.register_forward_hook(recorder.normed))
        with recorder:
            caller(ids)
    return recorder.steps


class _Recorder(TorchFunctionMode):
    def __init__(self, positions: int, most: float) -> None:
        super().__init__()
        self.positions, self.most = positions, most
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
        if len(self.steps) >= self.most:
            raise _Enough

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Maps:
        last = self.steps[-1] if self.steps else None
        if not (isinstance(last, Maps) and torch.equal(last.input, _vectors(x))):
            self.add(last := Maps(_vectors(x)))
        last.parts.append(Affine(weight.detach().cpu().T, (0 * weight[:, 0] if bias is None else bias).detach().cpu()))
        return last

    def torch_attention(self, given: dict[str, Any], output: Tensor) -> None:
        if given["in_proj_weight"] is not None:
            self.linear(given["query"], given["in_proj_weight"], given["in_proj_bias"]).heads = given["num_heads"]
            self.linear(output, given["out_proj_weight"], given["out_proj_bias"]).outputs.append(_vectors(output))

    def attended(self, by_head: Tensor) -> None:
        if self.steps and isinstance(last := self.steps[-1], Maps):
            last.heads += by_head.shape[:-2].numel()

    def normed(self, module: nn.Module, inputs: tuple, output: Any) -> None:
        if inputs and isinstance(inputs[0], Tensor) and isinstance(output, Tensor):
            self.add(Normed(_vectors(inputs[0]), _vectors(output), module))


def _vectors(x: Tensor) -> Tensor:
    """A copy, since the next operation may be in place. For one word, it does not matter which axis is the batch."""
    return x.detach().to("cpu", torch.float64, copy=True).reshape(-1, x.shape[-1])
