"""Reconstructing the config of a model of Hugging Face's `transformers` library from a bare state dict.

Sizes are read off the tensors' shapes. The number of heads must be given, and so must the family (the `model_type`) if
the tensors fit several.

`settings` are the entries of that config that are already known, from the checkpoint or the user. `c.remaining` is the
state dict, without prefixes such as `model.` in its names.
"""

from typing import Any

from cachestate.models.checkpoints.conversion import Conversion
from cachestate.models.checkpoints.settings import HEAD_COUNT_KEYS, Settings, count_heads, require_settings

STACKS = "h", "layers", "encoder.layer", "layer"  # the families' names for their list of blocks
# The families' names for the token embedding, and for the position embedding.
TOKEN_TABLES = "wte.weight", "embed_in.weight", "embed_tokens.weight", "embeddings.word_embeddings.weight"
POSITION_TABLES = "wpe.weight", "embeddings.position_embeddings.weight"
LLAMA_QUERIES = "layers.0.self_attn.q_proj"
USUAL_POSITIONS = 2048  # the context length of a rotary model whose config gives none
# For each tensor, the config key that equals the length of its first axis.
SIZE_KEY_BY_TENSOR = {
    "h.0.mlp.c_fc.bias": "n_inner",
    "layers.0.mlp.dense_h_to_4h.weight": "intermediate_size",
    "layers.0.mlp.up_proj.weight": "intermediate_size",
    "encoder.layer.0.intermediate.dense.weight": "intermediate_size",
    "layer.0.ffn.lin1.weight": "hidden_dim",
    "embeddings.token_type_embeddings.weight": "type_vocab_size",
    "score.weight": "num_labels",
    "classifier.weight": "num_labels",
}


def complete_config(c: Conversion, settings: Settings, family: str) -> dict[str, Any]:
    """Return the settings, with the sizes that they lack inferred from the tensors.

    Sizes that all families have go under the library's common names, such as `hidden_size`. Nothing is inferred for a
    config that the library saved, which is already complete, or if no token embedding is found.

    Raises:
        MissingSetting: If the settings lack the number of heads, or the family when the tensors fit several.
    """
    if "embed_tokens.weight" in c.remaining:
        # Several families have this tensor, so `model_type` is required. "llama" is only the error's example.
        require_settings(settings, "Llama, Mistral, Qwen2, Gemma and others", model_type="llama")
    table = next((c.remaining[name] for name in TOKEN_TABLES if name in c.remaining), None)
    if table is None or table.dim() != 2 or {"transformers_version", "vocab_size"} <= set(settings):
        return {**settings, "model_type": family}

    # The total width of all heads' queries. Outside Llama-like models it is the width of the token embedding.
    queries = len(c.remaining.get(f"{LLAMA_QUERIES}.weight", table.T))
    heads = count_heads(settings, family, "n_head" if "wte.weight" in c.remaining else "num_attention_heads", queries)
    positions = next((len(c.remaining[name]) for name in POSITION_TABLES if name in c.remaining), USUAL_POSITIONS)
    inferred: dict[str, Any] = {
        key: len(c.remaining[name]) for name, key in SIZE_KEY_BY_TENSOR.items() if name in c.remaining
    }
    inferred |= {"vocab_size": len(table), "hidden_size": table.shape[1], "max_position_embeddings": positions}
    # `c.count` gives the number of blocks under a name.
    inferred |= {"num_hidden_layers": max(map(c.count, STACKS)), "num_attention_heads": heads}
    # These are set to None, since the library's default ids may lie outside this vocabulary.
    inferred |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    inferred |= {"tie_word_embeddings": False} if {"lm_head.weight", "embed_out.weight"} & set(c.remaining) else {}
    if (keys := c.remaining.get("layers.0.self_attn.k_proj.weight")) is not None:
        inferred |= {"head_dim": queries // heads, "num_key_value_heads": len(keys) * heads // queries}
        inferred |= {
            "attention_bias": f"{LLAMA_QUERIES}.bias" in c.remaining,
            "mlp_bias": "layers.0.mlp.up_proj.bias" in c.remaining,
        }
    elif "embed_in.weight" in c.remaining:  # GPT-NeoX
        inferred["attention_bias"] = "layers.0.attention.dense.bias" in c.remaining
    if "id2label" in settings:
        inferred.pop("num_labels", None)
    return (
        inferred
        | {key: value for key, value in settings.items() if key not in HEAD_COUNT_KEYS}
        | {"model_type": family}
    )
