"""What the converters share: taking a checkpoint's tensors one by one, and putting them under our names."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cachestate.util.errors import Error

PREFIXES = ("module.", "transformer.", "gpt_neox.", "model.", "bert.", "distilbert.")
# Buffers say how the weights are used, and `transformer/buffers.py` holds them against the config.
BUFFER = re.compile(
    r"(\.attn\.bias|\.attention\.bias|(^|[._])(mask|tril)|\.masked_bias|\.IGNORE|\.position_ids|\.token_type_ids"
    r"|inv_freq|freqs(_cis|_cos|_sin)?|rotary_(sin|cos)|(sin|cos)_cached)$"
)
OF_TRAINING = re.compile(r"(^|\.)(criterion|(last_)?loss\w*|n_averaged)(\.|$)")  # the last is AveragedModel's count
OLD_NAMES = {".LayerNorm.gamma": ".LayerNorm.weight", ".LayerNorm.beta": ".LayerNorm.bias", "_orig_mod.": ""}
# The endings under which torch stores a weight as two tensors: weight norm in its two forms, and pruning.
WEIGHT_NORMS = ("parametrizations.weight.original0", "parametrizations.weight.original1"), ("weight_g", "weight_v")
PRUNED = "_orig", "_mask"


class TensorError(Error):
    """A tensor is missing, unused or of the wrong shape for the layout."""


class Conversion:
    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
            raise Error("the checkpoint's weights are not a dictionary of tensors")
        state = _folded({str(name): tensor for name, tensor in state.items() if not OF_TRAINING.search(str(name))})
        self.buffers = {name: tensor for name, tensor in state.items() if BUFFER.search(name)}
        used = {name: tensor for name, tensor in state.items() if name not in self.buffers}
        wrapper = os.path.commonprefix(list(used)).rfind(".") + 1  # such as the attribute of a Lightning module
        self.left = {bare_name(name[wrapper:]): tensor for name, tensor in used.items()}
        self.weights: dict[str, Tensor] = {}
        if len(self.left) < len(used) or _is_two_copies([name[wrapper:] for name in used]):
            raise Error("the checkpoint holds the tensors of two models; save the state_dict() of one")

    def count(self, stack: str) -> int:
        """How many blocks there are under a name such as `layers`."""
        numbers = (re.match(rf"{re.escape(stack)}\.(\d{{1,5}})\.", name) for name in self.left)
        return max((int(number[1]) + 1 for number in numbers if number), default=0)

    def take(self, name: str) -> Tensor:
        if name not in self.left:
            raise TensorError(f"the tensor {name} is missing")
        return self.left.pop(name)

    def embed(self, theirs: str) -> int:
        """Takes the tokens' table, and returns the model's width."""
        self.weights["embed.W_E"] = self.take(theirs)
        return self.weights["embed.W_E"].shape[1]

    def linear(self, theirs: str, transposed: bool = True) -> tuple[Tensor, Tensor]:
        """A weight [in, out] and its bias."""
        weight = self.take(f"{theirs}.weight")
        if weight.dim() != 2:
            raise TensorError(f"the tensor {theirs}.weight has shape {list(weight.shape)}, which is not a matrix")
        weight = weight.T if transposed else weight
        return weight, self.left.pop(f"{theirs}.bias", weight.new_zeros(weight.shape[1]))

    def put(self, ours: str, weight: Tensor, bias: Tensor) -> None:
        """`ours` is a name such as `blocks.0.mlp.W_in`."""
        self.weights |= {ours: weight, ours.replace("W_", "b_"): bias}

    def put_heads(self, ours: str, weight: Tensor, bias: Tensor, heads: int) -> None:
        self.put(ours, weight.unflatten(1, (heads, -1)).transpose(0, 1), bias.unflatten(0, (heads, -1)))

    def put_out(self, ours: str, weight: Tensor, bias: Tensor, heads: int) -> None:
        self.put(ours, weight.unflatten(0, (heads, -1)), bias)

    def attention(self, ours: str, theirs: str, names: tuple[str, str, str, str], heads: int) -> int:
        """From four linear layers: query, key, value and output. Returns how many heads have keys of their own."""
        maps = [self.linear(f"{theirs}.{name}") for name in names]
        shared = heads * len(maps[1][1]) // len(maps[0][1])
        for part, (weight, bias), count in zip("QKV", maps, (heads, shared, shared)):
            self.put_heads(f"{ours}.attn.W_{part}", weight, bias, count)
        self.put_out(f"{ours}.attn.W_O", *maps[3], heads)
        return shared

    def mlp(self, ours: str, up: str, down: str, transposed: bool = True) -> None:
        self.put(f"{ours}.mlp.W_in", *self.linear(up, transposed))
        self.put(f"{ours}.mlp.W_out", *self.linear(down, transposed))

    def gated_mlp(self, ours: str, theirs: str, gate: str, up: str, down: str) -> None:
        self.mlp(ours, f"{theirs}.{up}", f"{theirs}.{down}")
        self.put(f"{ours}.mlp.W_gate", *self.linear(f"{theirs}.{gate}"))
        self.weights[f"{ours}.mlp.b_up"] = self.weights.pop(f"{ours}.mlp.b_in")

    def norm(self, ours: str, theirs: str) -> None:
        self.weights[f"{ours}.w"] = self.take(f"{theirs}.weight")
        if f"{theirs}.bias" in self.left:
            self.weights[f"{ours}.b"] = self.take(f"{theirs}.bias")

    def norms(self, ours: str, theirs: str, first: str, second: str) -> None:
        self.norm(f"{ours}.ln1", f"{theirs}.{first}")
        self.norm(f"{ours}.ln2", f"{theirs}.{second}")

    def unembed(self, names: tuple[str, ...], tied: bool) -> str | None:
        """From the first of these layers that is there, whose name is returned; else from the tokens' table."""
        for name in names:
            if f"{name}.weight" in self.left:
                self.put("unembed.W_U", *self.linear(name))
                return name
        if not tied:
            raise TensorError(f"the tensor {names[0]}.weight is missing, so the model has no head that gives logits")
        self.weights["unembed.W_U"] = self.weights["embed.W_E"].T
        return None

    def finished(self) -> dict[str, Tensor]:
        if self.left:
            raise TensorError(f"the tensor {next(iter(self.left))} is not part of an architecture that is implemented")
        return self.weights


def _is_two_copies(names: list[str]) -> bool:
    """Whether all the tensors come twice, under two prefixes such as `model.` and `ema_model.`."""
    by_prefix = defaultdict(set)
    for prefix, _, rest in (name.partition(".") for name in names):
        by_prefix[prefix].add(rest)
    first, *others = by_prefix.values() or [set()]
    return others == [first] and any("." in name for name in first) and not all(map(str.isdigit, by_prefix))


def _folded(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """With each weight that torch computes from two stored tensors in place of those two."""
    for name in list(state):
        for size, direction in WEIGHT_NORMS:
            if name.endswith(size) and (stem := name.removesuffix(size)) + direction in state:
                norm, weight = state.pop(name), state.pop(stem + direction)
                state[f"{stem}weight"] = weight * norm / weight.square().sum_to_size(norm.shape).sqrt()
        if name.endswith(PRUNED[0]) and (stem := name.removesuffix(PRUNED[0])) + PRUNED[1] in state:
            state[stem] = state.pop(name) * state.pop(stem + PRUNED[1])
    for name in (name for name in state if ".parametrizations." in name or name.endswith("weight_orig")):
        raise TensorError(
            f"the tensor {name} belongs to a parametrization, such as a spectral norm, whose code is not in the file; "
            "remove it from the module before saving, or give a Python file that defines `model`"
        )
    return state


def bare_name(name: str) -> str:
    for old, new in OLD_NAMES.items():
        name = name.replace(old, new)
    while name.startswith(PREFIXES):
        name = name.partition(".")[2]
    return name
