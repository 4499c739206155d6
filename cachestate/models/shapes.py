"""Validate a model's weights against its config: their names (as in TransformerLens), shapes and values."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from cachestate.models.config import Config
from cachestate.util.errors import Error, LimitError

MAX_WEIGHTS = 400_000_000  # 3.2 GB in float64; a small file of sparse tensors could otherwise fill the memory
MAX_SINUSOIDS = 65_536  # the most positions with sinusoidal embeddings, since all are computed in advance

Axes = tuple[str, ...]  # the names of a tensor's axes; axes with one name must have one size
# The tensors outside the blocks. "outputs" counts the logits, which need not be one for each token.
OUTER: dict[str, Axes] = {
    "embed.W_E": ("tokens", "d_model"),
    "pos_embed.W_pos": ("positions", "d_model"),
    "unembed.W_U": ("d_model", "outputs"),
    "unembed.b_U": ("outputs",),
}
# A classification head with a hidden layer, before the unembedding.
HEAD: dict[str, Axes] = {
    "head.W_in": ("d_model", "d_hidden"),
    "head.b_in": ("d_hidden",),
    "unembed.W_U": ("d_hidden", "outputs"),
}
ATTENTION: dict[str, Axes] = {
    "attn.W_Q": ("heads", "d_model", "d_head"),
    "attn.W_K": ("kv_heads", "d_model", "d_head"),
    "attn.W_V": ("kv_heads", "d_model", "d_value"),
    "attn.W_O": ("heads", "d_value", "d_model"),
    "attn.b_Q": ("heads", "d_head"),
    "attn.b_K": ("kv_heads", "d_head"),
    "attn.b_V": ("kv_heads", "d_value"),
    "attn.b_O": ("d_model",),
}
MLP: dict[str, Axes] = {
    "mlp.W_in": ("d_model", "d_mlp"),
    "mlp.W_out": ("d_mlp", "d_model"),
    "mlp.b_in": ("d_mlp",),
    "mlp.b_out": ("d_model",),
}
# The further tensors of a gated MLP. `b_up` is the bias of the branch that W_in computes.
GATE: dict[str, Axes] = {"mlp.W_gate": ("d_model", "d_mlp"), "mlp.b_gate": ("d_mlp",), "mlp.b_up": ("d_mlp",)}


def count_blocks(weights: Mapping[str, Tensor]) -> int:
    """Return the number of transformer blocks, from the weights' names."""
    return max((int(match[1]) + 1 for name in weights if (match := re.match(r"blocks\.(\d{1,5})\.", name))), default=0)


def check_weights(config: Config, weights: Mapping[str, Tensor]) -> None:
    """Raise an `Error` if a tensor is missing, unused, misshapen or not finite, or the model is too large."""
    for name, tensor in weights.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise Error(f"the weight {name!r} is not a tensor of floats")
    if (total := sum(tensor.numel() for tensor in weights.values())) > MAX_WEIGHTS:
        raise LimitError(f"the model has {total:,} weights, and the limit is {MAX_WEIGHTS:,}")
    _check_options(config, weights)
    outer = _outer(config)
    sizes = _match(weights, outer, {})
    known = set(outer)
    for block in range(count_blocks(weights)):
        known |= _check_block(config, weights, block, sizes["d_model"])
    for name, tensor in weights.items():
        if name not in known:
            raise Error(f"the tensor {name} has no place in a model with this config")
        values = tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()
        values = values if values.element_size() > 1 else values.float()  # `isfinite` lacks some 8-bit float types
        if not values.isfinite().all():
            raise Error(f"the tensor {name} holds NaN or infinity")
    _check_names(config, sizes)


def _check_options(config: Config, weights: Mapping[str, Tensor]) -> None:
    """Raise an `Error` if the config's options do not fit together."""
    if config.post_norm and config.parallel_attn_mlp:
        raise Error("config post_norm and parallel_attn_mlp exclude each other")
    if config.window_size is not None and (config.attention_dir != "causal" or not config.window_size):
        raise Error("config window_size must be at least 1, and is implemented only for causal attention")
    if config.positional_embedding_type == "sinusoidal" and not 0 < (config.n_ctx or 0) <= MAX_SINUSOIDS:
        raise Error(f"a model with sinusoidal positions needs n_ctx in its config, of at most {MAX_SINUSOIDS:,}")
    if config.final_norm and _norm(config, "ln_final") and "ln_final.w" not in weights:
        raise Error("the tensor ln_final.w is missing; for a model without a last norm, set final_norm to False")


def _outer(config: Config) -> dict[str, Axes]:
    """Return the axes of the tensors that belong to no block."""
    outer = OUTER | (HEAD if config.head_act_fn else {})  # the activation is set only if there is such a hidden layer
    outer |= _norm(config, "ln_embed") if config.embedding_norm else {}
    outer |= _norm(config, "ln_final") if config.final_norm else {}
    if config.positional_embedding_type != "standard":  # "standard" means learned
        del outer["pos_embed.W_pos"]
    return outer


def _norm(config: Config, name: str) -> dict[str, Axes]:
    """Return the axes of a norm's tensors. TransformerLens's types LNPre and RMSPre have no scale or bias."""
    parts = {"LN": "wb", "RMS": "w"}.get(config.normalization_type or "", "")  # w is the scale, and b the bias
    return {f"{name}.{part}": ("d_model",) for part in parts}


def _check_block(config: Config, weights: Mapping[str, Tensor], block: int, d_model: int) -> set[str]:
    """Check one block's tensors, and return the names that they may have.

    A model may have no MLPs, or no bias of some kind, but a tensor that one block has must be in every block.
    """
    parts = ATTENTION | _norm(config, "ln1")
    if any(".mlp." in name for name in weights):
        parts |= MLP | _norm(config, "ln2") | (GATE if config.gated_mlp else {})
    wanted = {f"blocks.{block}.{part}": axes for part, axes in parts.items()}
    for part in parts:
        if f"blocks.{block}.{part}" not in weights and any(name.endswith(f".{part}") for name in weights):
            raise Error(f"the tensor blocks.{block}.{part} is missing")
    sizes = _match(weights, wanted, {"d_model": d_model})
    if sizes["kv_heads"] != (config.n_key_value_heads or sizes["heads"]) or sizes["heads"] % max(sizes["kv_heads"], 1):
        raise Error(f"blocks.{block}.attn.W_K has {sizes['kv_heads']} heads for the {sizes['heads']} of W_Q")
    if config.positional_embedding_type == "rotary":
        rotated = sizes["d_head"] if config.rotary_dim is None else config.rotary_dim
        if rotated % 2 or rotated > sizes["d_head"]:
            raise Error(f"rotary_dim = {rotated} must be even, and at most d_head = {sizes['d_head']}")
    return set(wanted)


def _match(weights: Mapping[str, Tensor], wanted: Mapping[str, Axes], sizes: dict[str, int]) -> dict[str, int]:
    """Check the tensors' shapes, and record the size of each named axis in `sizes`. Biases may be missing."""
    for name, axes in wanted.items():
        if name not in weights:
            if name.rsplit(".", 1)[1].startswith("b"):
                continue
            raise Error(f"the tensor {name} is missing")
        shape = tuple(weights[name].shape)
        if len(shape) != len(axes) or any(sizes.setdefault(axis, size) != size for axis, size in zip(axes, shape)):
            expected = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
            raise Error(f"the tensor {name} has shape {list(shape)}, not [{expected}]")
    return sizes


def _check_names(config: Config, sizes: Mapping[str, int]) -> None:
    """Check that no axis is empty, and that the config's names and token ids fit the tensors."""
    for axis, size in sizes.items():
        if not size:
            raise Error(f"the model's tensors have no {axis}")
    if config.vocab is not None and len(config.vocab) != sizes["tokens"]:
        raise Error(f"the vocab names {len(config.vocab)} tokens, but embed.W_E has {sizes['tokens']}")
    # A single output may have two names: the model's answer if the logit is not positive, and its answer if it is.
    both_signs = sizes["outputs"] == 1 and len(config.outputs or ()) == 2
    if config.outputs is not None and len(config.outputs) != sizes["outputs"] and not both_signs:
        raise Error(f"the config names {len(config.outputs)} outputs, but unembed.W_U has {sizes['outputs']}")
    for key in ("alphabet", "prompt", "suffix"):  # the tokens of a word's symbols, and fixed ones before and after it
        for token in getattr(config, key) or ():
            if not 0 <= token < sizes["tokens"]:
                raise Error(f"config {key} holds the token id {token}, but there are {sizes['tokens']} tokens")
