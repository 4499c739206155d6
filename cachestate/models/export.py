"""Export a model to TransformerLens's `HookedTransformer`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.network import Network
from cachestate.util.errors import Error
from cachestate.util.imports import import_optional

# The config keys that have the same name and meaning in cachestate and in TransformerLens.
SHARED_KEYS = (
    "act_fn", "normalization_type", "eps", "attention_dir", "positional_embedding_type", "n_ctx", "rotary_dim",
    "rotary_base", "rotary_adjacent_pairs", "n_key_value_heads", "gated_mlp", "parallel_attn_mlp",
)  # fmt: skip


def to_lens(network: Network, stored: Mapping[str, Tensor], positions: int, dtype: torch.dtype) -> Any:
    """Return a `HookedTransformer` that computes the same function as `network`, whose weights are `stored`.

    `network` is cachestate's forward pass, which holds the embedding matrices as `tokens` and `positions`, and the
    unembedding as `output`. `stored` uses TransformerLens's names. The argument `positions` is the context length to
    give the new model.

    All blocks of a `HookedTransformer` have the same sizes, so smaller ones are padded with zeros. Queries are rescaled
    to make up for the division of scores by the square root of the padded head size.

    Raises:
        Error: If TransformerLens is missing or too new, or lacks a feature of the architecture.
    """
    lens = import_optional("transformer_lens", "transformer-lens<4")
    if not hasattr(lens, "HookedTransformer"):
        raise Error("TransformerLens 4 has no HookedTransformer: pip install 'transformer-lens<4'")
    blocks, config = network.blocks, network.config
    unsupported = {
        "post-norm": config.post_norm,
        "norm after the positions are added": config.embedding_norm,
        "hidden layer before the unembedding": config.head_act_fn,
        "model with norms but no last one": config.normalization_type and not config.final_norm,
        "ALiBi that looks ahead": config.positional_embedding_type == "alibi" and config.attention_dir != "causal",
    }
    if what := next((name for name, present in unsupported.items() if present), None):
        raise Error(f"a HookedTransformer has no {what}")
    weights = {name: tensor.to_dense().double() for name, tensor in stored.items()}
    d_head = max((t.shape[-1] for name, t in weights.items() if name.endswith(("W_Q", "W_V"))), default=1)
    if any(name.endswith(("b_gate", "b_up")) and tensor.any() for name, tensor in weights.items()):
        raise Error("a HookedTransformer has no biases inside a gated MLP")
    has_mlp = any(".mlp." in name for name in weights)
    lens_config = {key: getattr(config, key) for key in SHARED_KEYS} | {"n_ctx": positions}
    lens_config["act_fn"] = config.act_fn.replace("gelu_pytorch_tanh", "gelu_new")  # two names for one function
    if network.positions is not None:  # any table of position embeddings is exported as a learned one
        lens_config["positional_embedding_type"] = "standard"
        weights["pos_embed.W_pos"] = network.positions[:positions]
    if config.window_size is not None:
        kinds = ["global" if block.window is None else "local" for block in blocks]
        lens_config |= {"use_local_attn": True, "window_size": config.window_size, "attn_types": kinds}
    hooked = lens.HookedTransformer(
        lens.HookedTransformerConfig(
            n_layers=len(blocks), d_model=network.tokens.shape[1], d_head=d_head, d_vocab=len(network.tokens),
            n_heads=max((block.heads for block in blocks), default=1), d_vocab_out=len(network.output.bias),
            d_mlp=max(len(block.up.bias) for block in blocks) if has_mlp else None, attn_only=not has_mlp,
            dtype=dtype, device="cpu", init_weights=False, default_prepend_bos=False, **lens_config,
        )
    )  # fmt: skip
    for name, parameter in hooked.named_parameters():
        # With grouped-query attention, TransformerLens puts an underscore before some names, as in `attn._W_K`.
        tensor = weights.get(name.replace("._", "."), torch.zeros_like(parameter))
        if name.endswith(("W_Q", "b_Q")):
            tensor = tensor * math.sqrt(d_head / tensor.shape[-1])
        # `F.pad` takes the amounts before and after each axis, from the last axis to the first.
        padding = [n for have, want in zip(tensor.shape[::-1], parameter.shape[::-1]) for n in (0, want - have)]
        parameter.data.copy_(F.pad(tensor, padding))
    return hooked.eval()
