"""Train a transformer's attention and MLP matrices with torch's Muon, and all other weights with its Adam.

Muon is momentum SGD with each matrix's update orthogonalised. Weights have TransformerLens's names, or those of a
module of `transformers`.

The optimisers' state is stored under the weights' names and in their shapes, so that a run can be saved and resumed.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Weights = dict[str, Tensor]

MOMENTUM, SQUARE_MOMENTUM = 0.9, 0.98  # Adam's betas; Muon uses the first
WEIGHT_DECAY = 0.03  # applied to the attention and MLP matrices only
MAX_GRADIENT_NORM = 1.0


def _is_matrix(name: str, tensor: Tensor) -> bool:
    """Return whether the weight is an attention or MLP matrix: in a block, with several axes, and not a bias."""
    return re.search(r"(^|\.)\d+\.", name) is not None and ".b_" not in name and tensor.dim() > 1 and tensor.numel() > 0


def _is_qkv(name: str) -> bool:
    """Return whether the weight is W_Q, W_K or W_V, which have the shape [head, d_model, d_head]."""
    return name.endswith((".W_Q", ".W_K", ".W_V"))


def _join_heads(name: str, tensor: Tensor) -> Tensor:
    """Return a detached copy. An attention weight's heads are concatenated, since Muon takes only 2-D tensors."""
    if _is_qkv(name):
        tensor = tensor.transpose(0, 1).flatten(1)
    return (
        (tensor.flatten(0, -2) if _is_matrix(name, tensor) else tensor)
        .detach()
        .clone(memory_format=torch.contiguous_format)
    )


class _WithoutBfloat16(TorchFunctionMode):
    """Stops Muon from rounding its updates to bfloat16, which is slow on most CPUs and varies between them."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.clone if function is Tensor.bfloat16 else function)(*args, **kwargs or {})


class Optimisers:
    """The weights that are being trained, with one Muon and one Adam optimiser over them."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        """Start from a state in the format of the `stored` property."""
        self.step: int = stored["step"]
        self.shapes = {name: tensor.shape for name, tensor in stored["weights"].items()}
        self.parameters = {
            name: _join_heads(name, tensor).requires_grad_() for name, tensor in stored["weights"].items()
        }
        self.mean, self.square = (  # the running averages of the gradient and of its square
            {n: _join_heads(n, t) for n, t in stored[part].items()} for part in ("mean", "square")
        )
        matrices = [name for name, tensor in self.parameters.items() if _is_matrix(name, tensor)]
        others = [name for name in self.parameters if name not in matrices]

        self.muon = torch.optim.Muon(
            [{"params": [self.parameters[name] for name in matrices]}],
            weight_decay=WEIGHT_DECAY,
            momentum=MOMENTUM,
            adjust_lr_fn="match_rms_adamw",
        )
        self.adam = torch.optim.Adam(
            [self.parameters[name] for name in others], betas=(MOMENTUM, SQUARE_MOMENTUM), eps=1e-10
        )
        for name in matrices:
            self.muon.state[self.parameters[name]] = {"momentum_buffer": self.mean[name]}
        for name in others:
            moments = {"exp_avg": self.mean[name], "exp_avg_sq": self.square[name]}
            self.adam.state[self.parameters[name]] = {"step": torch.tensor(float(self.step)), **moments}

    def _split_heads(self, name: str, tensor: Tensor) -> Tensor:
        """Undo `_join_heads`: return a view of the tensor in the model's shape."""
        shape = self.shapes[name]
        return tensor.unflatten(1, (shape[0], -1)).transpose(0, 1) if _is_qkv(name) else tensor.view(shape)

    @property
    def weights(self) -> Weights:
        """The weights in the model's shapes. Gradients flow through them to the parameters."""
        return {name: self._split_heads(name, tensor) for name, tensor in self.parameters.items()}

    @property
    def stored(self) -> dict[str, Any]:
        """The state to save: the `step` count, and three dictionaries that are keyed by the weights' names.

        They are the `weights`, and the running averages of the gradient (`mean`) and of its `square`.
        """
        parts = {"weights": self.parameters, "mean": self.mean, "square": self.square}
        return {"step": self.step} | {
            part: {name: self._split_heads(name, tensor.detach()).contiguous() for name, tensor in tensors.items()}
            for part, tensors in parts.items()
        }

    def descend(self, loss: Tensor, rate: float) -> None:
        """Backpropagate the loss, clip the gradient, and take one step with that learning rate."""
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRADIENT_NORM)
        self.step += 1
        self.muon.param_groups[0]["lr"] = rate
        # Cancel Adam's bias correction of the mean, so that its momentum starts from 0, as Muon's does.
        self.adam.param_groups[0]["lr"] = rate * (1 - MOMENTUM**self.step)
        with _WithoutBfloat16():
            self.muon.step()
        self.adam.step()
        self.muon.zero_grad()
        self.adam.zero_grad()
