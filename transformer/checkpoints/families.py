"""GPT-2, GPT-NeoX and Llama. Each converter moves the tensors, and returns our config for the Hugging Face one."""

import math
from collections.abc import Mapping
from typing import Any

from cachestate.base.errors import Error
from cachestate.transformer.checkpoints.layers import Conversion

Settings = Mapping[str, Any]


def gpt2(c: Conversion, settings: Settings, transposed: bool = False) -> dict[str, Any]:
    """nanoGPT has the same layout, with its matrices `transposed`."""
    heads = settings.get("n_head", 12)
    c.weights |= {"embed.W_E": c.take("wte.weight"), "pos_embed.W_pos": c.take("wpe.weight")}
    for number in range(settings.get("n_layer", 12)):
        theirs, ours = f"h.{number}", f"blocks.{number}"
        weight, bias = c.linear(f"{theirs}.attn.c_attn", transposed)
        gain = 1 if settings.get("scale_attn_weights", True) else math.sqrt(len(weight) / heads)
        gain /= number + 1 if settings.get("scale_attn_by_inverse_layer_idx") else 1
        for part, w, b in zip("QKV", weight.chunk(3, 1), bias.chunk(3)):
            w, b = (w.double() * gain, b.double() * gain) if part == "Q" and gain != 1 else (w, b)
            c.put_heads(f"{ours}.attn.W_{part}", w, b, heads)
        c.put_out(f"{ours}.attn.W_O", *c.linear(f"{theirs}.attn.c_proj", transposed), heads)
        c.put(f"{ours}.mlp.W_in", *c.linear(f"{theirs}.mlp.c_fc", transposed))
        c.put(f"{ours}.mlp.W_out", *c.linear(f"{theirs}.mlp.c_proj", transposed))
        c.norm(f"{ours}.ln1", f"{theirs}.ln_1")
        c.norm(f"{ours}.ln2", f"{theirs}.ln_2")
    c.norm("ln_final", "ln_f")
    activation, eps = settings.get("activation_function", "gelu_new"), settings.get("layer_norm_epsilon", 1e-5)
    return {"act_fn": activation, "normalization_type": "LN", "eps": eps}


def gpt_neox(c: Conversion, settings: Settings) -> dict[str, Any]:
    heads = settings["num_attention_heads"]
    c.weights["embed.W_E"] = c.take("embed_in.weight")
    for number in range(settings["num_hidden_layers"]):
        theirs, ours = f"layers.{number}", f"blocks.{number}"
        weight, bias = (t.unflatten(-1, (heads, 3, -1)) for t in c.linear(f"{theirs}.attention.query_key_value"))
        for place, part in enumerate("QKV"):
            c.put(f"{ours}.attn.W_{part}", weight[:, :, place].transpose(0, 1), bias[:, place])
        c.put_out(f"{ours}.attn.W_O", *c.linear(f"{theirs}.attention.dense"), heads)
        c.put(f"{ours}.mlp.W_in", *c.linear(f"{theirs}.mlp.dense_h_to_4h"))
        c.put(f"{ours}.mlp.W_out", *c.linear(f"{theirs}.mlp.dense_4h_to_h"))
        c.norm(f"{ours}.ln1", f"{theirs}.input_layernorm")
        c.norm(f"{ours}.ln2", f"{theirs}.post_attention_layernorm")
    c.norm("ln_final", "final_layer_norm")
    config = {"act_fn": settings.get("hidden_act", "gelu"), "normalization_type": "LN"}
    config |= {
        "eps": settings.get("layer_norm_eps", 1e-5),
        "parallel_attn_mlp": settings.get("use_parallel_residual", True),
    }
    return config | _rotary(settings, settings["hidden_size"] // heads, settings.get("rotary_pct", 0.25))


def llama(c: Conversion, settings: Settings) -> dict[str, Any]:
    heads = settings["num_attention_heads"]
    shared = settings.get("num_key_value_heads") or heads
    c.weights["embed.W_E"] = c.take("embed_tokens.weight")
    for number in range(settings["num_hidden_layers"]):
        theirs, ours = f"layers.{number}", f"blocks.{number}"
        for part, count in zip("QKV", (heads, shared, shared)):
            c.put_heads(f"{ours}.attn.W_{part}", *c.linear(f"{theirs}.self_attn.{part.lower()}_proj"), count)
        c.put_out(f"{ours}.attn.W_O", *c.linear(f"{theirs}.self_attn.o_proj"), heads)
        for part, name in ("gate", "gate"), ("in", "up"), ("out", "down"):
            c.put(f"{ours}.mlp.W_{part}", *c.linear(f"{theirs}.mlp.{name}_proj"))
        c.weights[f"{ours}.mlp.b_up"] = c.weights.pop(f"{ours}.mlp.b_in")
        c.norm(f"{ours}.ln1", f"{theirs}.input_layernorm")
        c.norm(f"{ours}.ln2", f"{theirs}.post_attention_layernorm")
    c.norm("ln_final", "norm")
    config = {"act_fn": settings.get("hidden_act", "silu"), "normalization_type": "RMS", "gated_mlp": True}
    config |= {"eps": settings.get("rms_norm_eps", 1e-6), "n_key_value_heads": shared if shared != heads else None}
    config |= _rotary(settings, settings.get("head_dim") or settings["hidden_size"] // heads, 1.0)
    window = settings.get("sliding_window") if settings.get("use_sliding_window", True) else None
    if window is not None and window < config["n_ctx"]:
        raise Error(f"the config option sliding_window = {window} is not implemented")
    return config


def _rotary(settings: Settings, d_head: int, share: float) -> dict[str, Any]:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise Error(f'the config option {key} of type "{kind}" is not implemented')
    given = {**settings, **rope}
    if (chosen := share if (factor := given.get("partial_rotary_factor")) is None else factor) != 1 and settings[
        "model_type"
    ] != "gpt_neox":
        raise Error("the config option partial_rotary_factor is implemented only for gpt_neox")
    return {
        "positional_embedding_type": "rotary",
        "rotary_dim": int(d_head * chosen),
        "rotary_base": given.get("rope_theta") or given.get("rotary_emb_base") or 10_000,
        "n_ctx": settings.get("max_position_embeddings", 2048),
    }
