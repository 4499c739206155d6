"""The `Conversion` class, which moves a checkpoint's tensors to cachestate's names and shapes.

Each supported architecture has a function that calls its methods. To *take* a tensor is to remove it from the
checkpoint, to *put* one is to store it in the converted weights, and to *move* one is to do both.

In the arguments of its methods, `theirs` is a name or a prefix in the checkpoint, and `ours` is one in cachestate's
weights, which are named as in TransformerLens.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cachestate.util.errors import Error

# Prefixes that wrapper modules add to the names of tensors.
PREFIXES = ("module.", "transformer.", "gpt_neox.", "model.", "bert.", "distilbert.")
# The names of buffers, such as masks and rotary tables. `cachestate.models.buffers` checks their values.
BUFFER = re.compile(
    r"(\.attn\.bias|\.attention\.bias|(^|[._])(mask|tril)|\.masked_bias|\.IGNORE|\.position_ids|\.token_type_ids"
    r"|inv_freq|freqs(_cis|_cos|_sin)?|rotary_(sin|cos)|(sin|cos)_cached)$"
)
# Tensors that only training uses. `n_averaged` is the counter of torch's AveragedModel.
TRAINING_TENSOR = re.compile(r"(^|\.)(criterion|(last_)?loss\w*|n_averaged)(\.|$)")
OLD_NAMES = {".LayerNorm.gamma": ".LayerNorm.weight", ".LayerNorm.beta": ".LayerNorm.bias", "_orig_mod.": ""}
# The suffixes under which torch stores a weight as two tensors: weight norm in its two forms, and pruning.
WEIGHT_NORMS = ("parametrizations.weight.original0", "parametrizations.weight.original1"), ("weight_g", "weight_v")
PRUNED = "_orig", "_mask"


class TensorError(Error):
    """A tensor is missing, unused or of the wrong shape for the architecture."""


class Conversion:
    """A state dict that is being converted, one tensor at a time.

    On construction, training state is dropped, weight norm and pruning are folded into the weights, and the prefixes of
    wrapper modules are removed.

    Attributes:
        remaining: The checkpoint's tensors that have not been taken yet.
        buffers: The checkpoint's masks, rotary tables and other buffers.
        weights: The converted tensors, under cachestate's names.
    """

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
            raise Error("the checkpoint's weights are not a dictionary of tensors")
        state = _fold_parametrizations(
            {str(name): tensor for name, tensor in state.items() if not TRAINING_TENSOR.search(str(name))}
        )
        self.buffers = {name: tensor for name, tensor in state.items() if BUFFER.search(name)}
        used = {name: tensor for name, tensor in state.items() if name not in self.buffers}
        wrapper = os.path.commonprefix(list(used)).rfind(".") + 1  # the length of a prefix such as Lightning's `net.`
        self.remaining = {bare_name(name[wrapper:]): tensor for name, tensor in used.items()}
        self.weights: dict[str, Tensor] = {}
        if len(self.remaining) < len(used) or _is_two_copies([name[wrapper:] for name in used]):
            raise Error("the checkpoint holds the tensors of two models; save the state_dict() of one")

    def count(self, stack: str) -> int:
        """Return the number of blocks under a prefix such as `layers`."""
        numbers = (re.match(rf"{re.escape(stack)}\.(\d{{1,5}})\.", name) for name in self.remaining)
        return max((int(number[1]) + 1 for number in numbers if number), default=0)

    def take(self, name: str) -> Tensor:
        """Remove and return a tensor of the checkpoint. Raise `TensorError` if it is missing."""
        if name not in self.remaining:
            raise TensorError(f"the tensor {name} is missing")
        return self.remaining.pop(name)

    def embed(self, theirs: str) -> int:
        """Move the token embedding, and return d_model."""
        self.weights["embed.W_E"] = self.take(theirs)
        return self.weights["embed.W_E"].shape[1]

    def linear(self, theirs: str, transposed: bool = True) -> tuple[Tensor, Tensor]:
        """Take a linear layer, and return its weight [in, out] and its bias, which is zero if it has none.

        `transposed` means that the checkpoint stores the weight as [out, in], as `nn.Linear` does.
        """
        weight = self.take(f"{theirs}.weight")
        if weight.dim() != 2:
            raise TensorError(f"the tensor {theirs}.weight has shape {list(weight.shape)}, which is not a matrix")
        weight = weight.T if transposed else weight
        return weight, self.remaining.pop(f"{theirs}.bias", weight.new_zeros(weight.shape[1]))

    def put(self, ours: str, weight: Tensor, bias: Tensor) -> None:
        """Store a weight under a name such as `blocks.0.mlp.W_in`, and its bias under the matching `b_` name."""
        self.weights |= {ours: weight, ours.replace("W_", "b_"): bias}

    def put_heads(self, ours: str, weight: Tensor, bias: Tensor, heads: int) -> None:
        """Store a query, key or value projection [d_model, heads * d_head] as [head, d_model, d_head]."""
        self.put(ours, weight.unflatten(1, (heads, -1)).transpose(0, 1), bias.unflatten(0, (heads, -1)))

    def put_out(self, ours: str, weight: Tensor, bias: Tensor, heads: int) -> None:
        """Store an output projection [heads * d_head, d_model] as [head, d_head, d_model]."""
        self.put(ours, weight.unflatten(0, (heads, -1)), bias)

    def attention(self, ours: str, theirs: str, names: tuple[str, str, str, str], heads: int) -> int:
        """Move the query, key, value and output layers with these `names`. Return the number of key-value heads."""
        query, key, value, out = (self.linear(f"{theirs}.{name}") for name in names)
        (_, query_bias), (_, key_bias) = query, key
        kv_heads = heads * len(key_bias) // len(query_bias)
        for part, (weight, bias), count in zip("QKV", (query, key, value), (heads, kv_heads, kv_heads)):
            self.put_heads(f"{ours}.attn.W_{part}", weight, bias, count)
        self.put_out(f"{ours}.attn.W_O", *out, heads)
        return kv_heads

    def mlp(self, ours: str, up: str, down: str, transposed: bool = True) -> None:
        """Move an MLP, given the full names of its two linear layers."""
        self.put(f"{ours}.mlp.W_in", *self.linear(up, transposed))
        self.put(f"{ours}.mlp.W_out", *self.linear(down, transposed))

    def gated_mlp(self, ours: str, theirs: str, gate: str, up: str, down: str) -> None:
        """Move a gated MLP, whose three linear layers have these names under the prefix `theirs`."""
        self.mlp(ours, f"{theirs}.{up}", f"{theirs}.{down}")
        self.put(f"{ours}.mlp.W_gate", *self.linear(f"{theirs}.{gate}"))
        # The bias of `up` is added before the product with the gate, so it is `b_up`. `b_in` would be added after it.
        self.weights[f"{ours}.mlp.b_up"] = self.weights.pop(f"{ours}.mlp.b_in")

    def norm(self, ours: str, theirs: str) -> None:
        """Move a norm's scale, and its bias if it has one."""
        self.weights[f"{ours}.w"] = self.take(f"{theirs}.weight")
        if f"{theirs}.bias" in self.remaining:
            self.weights[f"{ours}.b"] = self.take(f"{theirs}.bias")

    def norms(self, ours: str, theirs: str, first: str, second: str) -> None:
        """Move a block's two norms, which are named `first` and `second` under the prefix `theirs`."""
        self.norm(f"{ours}.ln1", f"{theirs}.{first}")
        self.norm(f"{ours}.ln2", f"{theirs}.{second}")

    def unembed(self, names: tuple[str, ...], tied: bool) -> str | None:
        """Move the first layer in `names` that the checkpoint has to the unembedding, and return that layer's name.

        If none exists and `tied` is true, use the token embedding instead and return None.
        """
        for name in names:
            if f"{name}.weight" in self.remaining:
                self.put("unembed.W_U", *self.linear(name))
                return name
        if not tied:
            raise TensorError(f"the tensor {names[0]}.weight is missing, so the model has no head that gives logits")
        self.weights["unembed.W_U"] = self.weights["embed.W_E"].T
        return None

    def finished(self) -> dict[str, Tensor]:
        """Return the converted weights. Raise `TensorError` if a tensor of the checkpoint was not used."""
        if self.remaining:
            raise TensorError(
                f"the tensor {next(iter(self.remaining))} is not part of an architecture that is implemented"
            )
        return self.weights


def _is_two_copies(names: list[str]) -> bool:
    """Return whether all the tensors come twice, under two prefixes such as `model.` and `ema_model.`."""
    by_prefix = defaultdict(set)
    for prefix, _, rest in (name.partition(".") for name in names):
        by_prefix[prefix].add(rest)
    first, *others = by_prefix.values() or [set()]
    return others == [first] and any("." in name for name in first) and not all(map(str.isdigit, by_prefix))


def _fold_parametrizations(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replace each pair of tensors that weight norm or pruning stores by the weight that torch computes from it.

    Raise `TensorError` on any other parametrization.
    """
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
    """Return a tensor's name without the prefixes of wrapper modules, and with obsolete spellings replaced."""
    for old, new in OLD_NAMES.items():
        name = name.replace(old, new)
    while name.startswith(PREFIXES):
        name = name.partition(".")[2]
    return name
