"""TransformerLens, whose names and shapes our model already has."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.automata.errors import Error
from cachestate.automata.interop import optional
from cachestate.transformer.model import Transformer

SHARED_KEYS = (
    "act_fn", "normalization_type", "eps", "attention_dir", "positional_embedding_type", "n_ctx", "rotary_dim",
    "rotary_base", "rotary_adjacent_pairs", "n_key_value_heads", "gated_mlp", "parallel_attn_mlp",
)  # fmt: skip
NOT_IMPLEMENTED = (
    "use_local_attn", "use_qk_norm", "post_embedding_ln", "num_experts", "use_normalization_before_and_after",
    "use_NTK_by_parts_rope", "use_yarn_rope", "rotary_base_local", "load_in_4bit", "use_attention_sinks",
)  # fmt: skip


def from_lens(state: Mapping[str, Tensor], settings: Mapping[str, Any], vocab: list[str] | None = None) -> Transformer:
    """From a HookedTransformer's state and its config."""
    for key in NOT_IMPLEMENTED:
        if settings.get(key):
            raise Error(f"the TransformerLens option {key} is not implemented")
    for key in ("attn_scores_soft_cap", "output_logits_soft_cap"):
        if (settings.get(key) or 0) > 0:
            raise Error(f"the TransformerLens option {key} is not implemented")
    config = {key: settings[key] for key in SHARED_KEYS if settings.get(key, None) is not None}
    if settings.get("final_rms") and not str(config.get("normalization_type")).startswith("RMS"):
        raise Error("the TransformerLens option final_rms is implemented only with RMS normalisation throughout")
    weights = {name.replace("._", "."): t for name, t in state.items()}
    for name in [name for name in weights if name.endswith(("attn.W_Q", "attn.b_Q"))]:
        root = math.sqrt(weights[name].shape[-1])
        scale = (settings.get("attn_scale") or -1) if settings.get("use_attn_scale", True) else 1
        scale = root if scale < 0 else float(scale)
        scale *= int(name.split(".")[1]) + 1 if settings.get("scale_attn_by_inverse_layer_idx") else 1
        weights[name] = weights[name] if scale == root else weights[name].double() * root / scale
    return Transformer.from_weights(config | {"vocab": vocab}, weights)


def to_lens(model: Transformer, dtype: torch.dtype) -> Any:
    """A HookedTransformer has one size for all blocks, so the smaller ones are padded with zeros."""
    lens, network = optional("transformer_lens", "transformer-lens<4"), model._network
    if not hasattr(lens, "HookedTransformer"):
        raise Error("TransformerLens 4 has no HookedTransformer: pip install 'transformer-lens<4'")
    blocks, weights = network.blocks, {name: tensor.to_dense().double() for name, tensor in model.weights.items()}
    d_head = max((t.shape[-1] for name, t in weights.items() if name.endswith(("W_Q", "W_V"))), default=1)
    if any(name.endswith(("b_gate", "b_up")) and tensor.any() for name, tensor in weights.items()):
        raise Error("a HookedTransformer has no biases inside a gated MLP")
    has_mlp = any(".mlp." in name for name in weights)
    settings = {key: getattr(model._config, key) for key in SHARED_KEYS} | {"n_ctx": model.positions}
    settings["act_fn"] = model._config.act_fn.replace("gelu_pytorch_tanh", "gelu_new")
    hooked = lens.HookedTransformer(
        lens.HookedTransformerConfig(
            n_layers=len(blocks), d_model=network.tokens.shape[1], d_head=d_head, d_vocab=len(network.tokens),
            n_heads=max((block.heads for block in blocks), default=1), d_vocab_out=len(network.output.bias),
            d_mlp=max(len(block.up.bias) for block in blocks) if has_mlp else None, attn_only=not has_mlp,
            dtype=dtype, device="cpu", init_weights=False, default_prepend_bos=False, **settings,
        )
    )  # fmt: skip
    for name, parameter in hooked.named_parameters():
        tensor = weights.get(name.replace("._", "."), torch.zeros_like(parameter))
        if name.endswith(("W_Q", "b_Q")):
            tensor = tensor * math.sqrt(d_head / tensor.shape[-1])
        padding = [n for have, want in zip(tensor.shape[::-1], parameter.shape[::-1]) for n in (0, want - have)]
        parameter.data.copy_(F.pad(tensor, padding))
    return hooked.eval()
