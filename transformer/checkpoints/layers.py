"""What the converters share: taking a checkpoint's tensors one by one, and putting them under our names."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cachestate.base.errors import Error

PREFIXES = ("module.", "_orig_mod.", "transformer.", "gpt_neox.", "model.")
BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")


class Conversion:
    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
            raise Error("the checkpoint's weights are not a dictionary of tensors")
        self.left = {_bare(str(name)): tensor for name, tensor in state.items() if not str(name).endswith(BUFFERS)}
        self.weights: dict[str, Tensor] = {}

    def take(self, name: str) -> Tensor:
        if name not in self.left:
            raise Error(f"the tensor {name} is missing")
        return self.left.pop(name)

    def linear(self, theirs: str, transposed: bool = True) -> tuple[Tensor, Tensor]:
        """A weight [in, out] and its bias."""
        weight = self.take(f"{theirs}.weight")
        if weight.dim() != 2:
            raise Error(f"the tensor {theirs}.weight has shape {list(weight.shape)}, which is not a matrix")
        weight = weight.T if transposed else weight
        return weight, self.left.pop(f"{theirs}.bias", weight.new_zeros(weight.shape[1]))

    def put(self, ours: str, weight: Tensor, bias: Tensor) -> None:
        """`ours` is a name such as `blocks.0.mlp.W_in`."""
        self.weights |= {ours: weight, ours.replace("W_", "b_"): bias}

    def put_heads(self, ours: str, weight: Tensor, bias: Tensor, heads: int) -> None:
        self.put(ours, weight.unflatten(1, (heads, -1)).transpose(0, 1), bias.unflatten(0, (heads, -1)))

    def put_out(self, ours: str, weight: Tensor, bias: Tensor, heads: int) -> None:
        self.put(ours, weight.unflatten(0, (heads, -1)), bias)

    def norm(self, ours: str, theirs: str) -> None:
        self.weights[f"{ours}.w"] = self.take(f"{theirs}.weight")
        if f"{theirs}.bias" in self.left:
            self.weights[f"{ours}.b"] = self.take(f"{theirs}.bias")

    def unembed(self, tied: bool) -> bool:
        """Returns whether the head is a classifier's."""
        for name in ("score", "classifier", "lm_head", "embed_out"):
            if f"{name}.weight" in self.left:
                self.put("unembed.W_U", *self.linear(name))
                return name in ("score", "classifier")
        if not tied:
            raise Error("the tensor lm_head.weight is missing, and the embeddings are not tied")
        self.weights["unembed.W_U"] = self.weights["embed.W_E"].T
        return False

    def finished(self) -> dict[str, Tensor]:
        if self.left:
            raise Error(f"the tensor {next(iter(self.left))} is not part of an architecture that is implemented")
        return self.weights


def _bare(name: str) -> str:
    while name.startswith(PREFIXES):
        name = name.partition(".")[2]
    return name
