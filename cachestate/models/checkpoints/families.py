"""Converters from the model families (the `model_type`s) of `transformers` to cachestate's config and weights.

`settings` are the entries of that library's config.json. `c` is a `Conversion`: it holds the checkpoint's tensors in
`remaining`, and its methods move them to `weights`, under cachestate's names, which follow TransformerLens. `take` and
`linear` only remove and return tensors, the `put` methods only store them, and `count` counts the blocks with a prefix.

Each converter moves all tensors except the output layer's, and returns the entries of a `Config`, cachestate's own
record of the architecture. `theirs` is a block's prefix in the checkpoint, and `ours` that in the converted weights.
"""

import math
from typing import Any

from cachestate.models.checkpoints.conversion import Conversion, TensorError
from cachestate.models.checkpoints.settings import Settings, count_heads
from cachestate.util.errors import Error


def gpt2(c: Conversion, settings: Settings, transposed: bool = False) -> dict[str, Any]:
    """Convert GPT-2. nanoGPT and minGPT have its tensor names, but store matrices `transposed`, as [out, in]."""
    heads = count_heads(settings, "GPT-2", "n_head", c.embed("wte.weight"))  # `embed` returns d_model
    c.weights["pos_embed.W_pos"] = c.take("wpe.weight")
    for number in range(c.count("h")):
        theirs, ours = f"h.{number}", f"blocks.{number}"
        weight, bias = c.linear(f"{theirs}.attn.c_attn", transposed)
        # cachestate always divides scores by sqrt(d_head), so any other scale is folded into the queries.
        gain = 1 if settings.get("scale_attn_weights", True) else math.sqrt(len(weight) / heads)
        gain /= number + 1 if settings.get("scale_attn_by_inverse_layer_idx") else 1
        for part, w, b in zip("QKV", weight.chunk(3, 1), bias.chunk(3)):
            w, b = (w.double() * gain, b.double() * gain) if part == "Q" and gain != 1 else (w, b)
            c.put_heads(f"{ours}.attn.W_{part}", w, b, heads)
        c.put_out(f"{ours}.attn.W_O", *c.linear(f"{theirs}.attn.c_proj", transposed), heads)
        c.mlp(ours, f"{theirs}.mlp.c_fc", f"{theirs}.mlp.c_proj", transposed)
        c.norms(ours, theirs, "ln_1", "ln_2")
    c.norm("ln_final", "ln_f")
    activation, eps = settings.get("activation_function", "gelu_new"), settings.get("layer_norm_epsilon", 1e-5)
    return {"act_fn": activation, "normalization_type": "LN", "eps": eps}


def gpt_neox(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Convert GPT-NeoX, the architecture of Pythia."""
    width = c.embed("embed_in.weight")
    heads = count_heads(settings, "GPT-NeoX", "num_attention_heads", width)
    for number in range(c.count("layers")):
        theirs, ours = f"layers.{number}", f"blocks.{number}"
        weight, bias = (t.unflatten(-1, (heads, 3, -1)) for t in c.linear(f"{theirs}.attention.query_key_value"))
        for index, part in enumerate("QKV"):
            c.put(f"{ours}.attn.W_{part}", weight[:, :, index].transpose(0, 1), bias[:, index])
        c.put_out(f"{ours}.attn.W_O", *c.linear(f"{theirs}.attention.dense"), heads)
        c.mlp(ours, f"{theirs}.mlp.dense_h_to_4h", f"{theirs}.mlp.dense_4h_to_h")
        c.norms(ours, theirs, "input_layernorm", "post_attention_layernorm")
    c.norm("ln_final", "final_layer_norm")
    rope = _rope(settings)
    rotary_dim = int((settings.get("head_dim") or width // heads) * rope.get("partial_rotary_factor", 1))
    return _rotary(settings, rotary_dim, rope.get("rope_theta")) | {
        "act_fn": settings.get("hidden_act", "gelu"),
        "normalization_type": "LN",
        "eps": settings.get("layer_norm_eps", 1e-5),
        "parallel_attn_mlp": settings.get("use_parallel_residual", True),
    }


def llama(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Convert Llama, Mistral, Ministral or Qwen2."""
    c.embed("embed_tokens.weight")
    queries = len(c.remaining["layers.0.self_attn.q_proj.weight"])  # heads * d_head
    heads = kv_heads = count_heads(settings, "Llama", "num_attention_heads", queries)
    blocks = c.count("layers")
    for number in range(blocks):
        theirs, ours = f"layers.{number}", f"blocks.{number}"
        kv_heads = c.attention(ours, f"{theirs}.self_attn", ("q_proj", "k_proj", "v_proj", "o_proj"), heads)
        c.gated_mlp(ours, f"{theirs}.mlp", "gate_proj", "up_proj", "down_proj")
        c.norms(ours, theirs, "input_layernorm", "post_attention_layernorm")
    c.norm("ln_final", "norm")
    config = _rotary(settings, queries // heads, _rope(settings).get("rope_theta", settings.get("rope_theta")))
    return config | _window(settings, blocks, config["n_ctx"]) | {
        "act_fn": settings.get("hidden_act", "silu"),
        "normalization_type": "RMS",
        "eps": settings.get("rms_norm_eps", 1e-6),
        "gated_mlp": True,
        "n_key_value_heads": kv_heads if kv_heads != heads else None,
    }  # fmt: skip


def _window(settings: Settings, blocks: int, positions: int) -> dict[str, Any]:
    """Return the `Config` entries for sliding-window attention.

    Mistral has a window in every block, Ministral and Qwen2 in the blocks that `layer_types` marks, and Llama in none.
    """
    size, family = settings.get("sliding_window"), settings["model_type"]
    if family == "llama" or size is None or size >= positions:
        return {}
    if family == "mistral":
        return {"window_size": size}
    kinds = settings.get("layer_types") or ["sliding_attention"] * blocks
    return {"window_size": size, "local_blocks": [n for n, kind in enumerate(kinds) if kind == "sliding_attention"]}


def _rope(settings: Settings) -> Settings:
    """Return the rotary parameters. Raise if they use rope scaling, which is not converted."""
    rope = settings.get("rope_parameters") or {}
    if (kind := rope.get("rope_type", "default")) != "default":
        raise Error(f'rope scaling of type "{kind}" is not converted')
    return rope


def _rotary(settings: Settings, coordinates: int, base: float | None) -> dict[str, Any]:
    """Return the `Config` entries for a rotary embedding that rotates the first `coordinates` of each head.

    For an odd number n, the library rotates n + 1 coordinates, but pair i keeps the frequency base^(-2i / n). That
    equals a rotation of n + 1 coordinates with the base raised to the power (n + 1) / n.
    """
    base = base or 10_000
    if coordinates % 2:
        base, coordinates = base ** ((coordinates + 1) / coordinates), coordinates + 1
    positions = settings.get("max_position_embeddings", 2048)
    return {"positional_embedding_type": "rotary", "rotary_dim": coordinates, "rotary_base": base, "n_ctx": positions}


def bert(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Convert a BERT classifier. Every token is in segment 0, whose embedding is added to the position table."""
    heads = count_heads(settings, "BERT", "num_attention_heads", _bert_embeddings(c))
    first_segment = c.take("embeddings.token_type_embeddings.weight")[0]
    c.weights["pos_embed.W_pos"] = c.weights["pos_embed.W_pos"].double() + first_segment.double()
    for number in range(c.count("encoder.layer")):
        theirs, ours = f"encoder.layer.{number}", f"blocks.{number}"
        c.attention(ours, f"{theirs}.attention", ("self.query", "self.key", "self.value", "output.dense"), heads)
        c.mlp(ours, f"{theirs}.intermediate.dense", f"{theirs}.output.dense")
        c.norms(ours, theirs, "attention.output.LayerNorm", "output.LayerNorm")
    return _bert_config(c, "pooler.dense", "tanh") | {
        "act_fn": settings.get("hidden_act", "gelu"),
        "eps": settings.get("layer_norm_eps", 1e-12),
        "attention_dir": "causal" if settings.get("is_decoder") else "bidirectional",
    }


def distilbert(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Convert a DistilBERT classifier."""
    heads = count_heads(settings, "DistilBERT", "n_heads", _bert_embeddings(c))
    for number in range(c.count("layer")):
        theirs, ours = f"layer.{number}", f"blocks.{number}"
        c.attention(ours, f"{theirs}.attention", ("q_lin", "k_lin", "v_lin", "out_lin"), heads)
        c.mlp(ours, f"{theirs}.ffn.lin1", f"{theirs}.ffn.lin2")
        c.norms(ours, theirs, "sa_layer_norm", "output_layer_norm")
    return _bert_config(c, "pre_classifier", "relu") | {
        "act_fn": settings.get("activation", "gelu"),
        "eps": 1e-12,  # fixed in its code
        "attention_dir": "bidirectional",
    }


def _bert_embeddings(c: Conversion) -> int:
    """Move the token and position embeddings and their norm, and return d_model."""
    c.weights["pos_embed.W_pos"] = c.take("embeddings.position_embeddings.weight")
    c.norm("ln_embed", "embeddings.LayerNorm")
    return c.embed("embeddings.word_embeddings.weight")


def _bert_config(c: Conversion, pooler: str, activation: str) -> dict[str, Any]:
    """Return the `Config` entries that BERT and DistilBERT share, and move the `pooler` layer if there is one.

    A sequence classifier applies that hidden layer at the first position. A token classifier has none.
    """
    config = {"normalization_type": "LN", "post_norm": True, "embedding_norm": True, "final_norm": False}
    if "classifier.weight" not in c.remaining:
        raise TensorError(
            "the tensor classifier.weight is missing; of BERT's kinds, only the classifiers are converted"
        )
    if f"{pooler}.weight" not in c.remaining:
        return config
    c.put("head.W_in", *c.linear(pooler))
    # The "head" here is the classification head, and `read_at` is the position at which it is applied.
    return config | {"head_act_fn": activation, "read_at": "first"}
