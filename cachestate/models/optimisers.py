"""torch's Muon for the blocks' matrices and its Adam for the rest, with their state stored by the weights' names."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Weights = dict[str, Tensor]

MOMENTUM, SQUARE_MOMENTUM = 0.9, 0.98
DECAY = 0.03  # of the matrices
LONGEST_GRADIENT = 1.0


def _is_matrix(name: str) -> bool:
    return name.startswith("blocks.") and ".W_" in name


def _is_by_head(name: str) -> bool:
    return _is_matrix(name) and name[-1] in "QKV"


def _joined(name: str, tensor: Tensor) -> Tensor:
    """Muon takes two axes, so the heads of a matrix stand side by side."""
    if _is_by_head(name):
        tensor = tensor.transpose(0, 1).flatten(1)
    return (tensor.flatten(0, -2) if _is_matrix(name) else tensor).detach().clone()


class _Unrounded(TorchFunctionMode):
    """Muon rounds its steps to bfloat16, which most processors multiply slowly, and each in its own way."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.clone if function is Tensor.bfloat16 else function)(*args, **kwargs or {})


class Optimisers:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        """`stored` has the `step`, and by name the `weights` and their gradients' `mean` and `square`."""
        self.step: int = stored["step"]
        self.shapes = {name: tensor.shape for name, tensor in stored["weights"].items()}
        self.own = {name: _joined(name, tensor).requires_grad_() for name, tensor in stored["weights"].items()}
        self.mean, self.square = ({n: _joined(n, t) for n, t in stored[part].items()} for part in ("mean", "square"))
        matrices = [name for name in self.own if _is_matrix(name)]
        others = [name for name in self.own if not _is_matrix(name)]

        self.muon = torch.optim.Muon(
            [{"params": [self.own[name] for name in matrices]}],
            weight_decay=DECAY,
            momentum=MOMENTUM,
            adjust_lr_fn="match_rms_adamw",
        )
        self.adam = torch.optim.Adam([self.own[name] for name in others], betas=(MOMENTUM, SQUARE_MOMENTUM), eps=1e-10)
        for name in matrices:
            self.muon.state[self.own[name]] = {"momentum_buffer": self.mean[name]}
        for name in others:
            moments = {"exp_avg": self.mean[name], "exp_avg_sq": self.square[name]}
            self.adam.state[self.own[name]] = {"step": torch.tensor(float(self.step)), **moments}

    def _apart(self, name: str, tensor: Tensor) -> Tensor:
        shape = self.shapes[name]
        return tensor.unflatten(1, (shape[0], -1)).transpose(0, 1) if _is_by_head(name) else tensor.view(shape)

    @property
    def weights(self) -> Weights:
        """In the model's shapes. Gradients flow through them."""
        return {name: self._apart(name, tensor) for name, tensor in self.own.items()}

    @property
    def stored(self) -> dict[str, Any]:
        parts = {"weights": self.own, "mean": self.mean, "square": self.square}
        return {"step": self.step} | {
            part: {name: self._apart(name, tensor.detach()).contiguous() for name, tensor in tensors.items()}
            for part, tensors in parts.items()
        }

    def descend(self, loss: Tensor, rate: float) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.own.values(), LONGEST_GRADIENT)
        self.step += 1
        self.muon.param_groups[0]["lr"] = rate
        self.adam.param_groups[0]["lr"] = rate * (1 - MOMENTUM**self.step)  # its momentum starts from 0, as Muon's does
        with _Unrounded():
            self.muon.step()
        self.adam.step()
        self.muon.zero_grad()
        self.adam.zero_grad()
