"""The config of a bare state dict of `transformers`: its family and heads are asked for, and its sizes read off."""

from typing import Any

from cachestate.models.checkpoints.layers import Conversion
from cachestate.models.checkpoints.settings import HEADS, Settings, count_heads, demand

STACKS = "h", "layers", "encoder.layer", "layer"
TOKEN_TABLES = "wte.weight", "embed_in.weight", "embed_tokens.weight", "embeddings.word_embeddings.weight"
POSITION_TABLES = "wpe.weight", "embeddings.position_embeddings.weight"
LLAMA_QUERIES = "layers.0.self_attn.q_proj"
USUAL_POSITIONS = 2048  # of a rotary model whose config gives none
# A key of the config, for the tensor whose first axis gives it.
BY_TENSOR = {
    "h.0.mlp.c_fc.bias": "n_inner",
    "layers.0.mlp.dense_h_to_4h.weight": "intermediate_size",
    "layers.0.mlp.up_proj.weight": "intermediate_size",
    "encoder.layer.0.intermediate.dense.weight": "intermediate_size",
    "layer.0.ffn.lin1.weight": "hidden_dim",
    "embeddings.token_type_embeddings.weight": "type_vocab_size",
    "score.weight": "num_labels",
    "classifier.weight": "num_labels",
}


def completed(c: Conversion, settings: Settings, family: str) -> dict[str, Any]:
    """A config that the library has saved is whole. Any other gets what the tensors show, under the common names.

    Raises:
        Missing: if the settings do not give the number of heads, or one of several families that the tensors fit.
    """
    if "embed_tokens.weight" in c.left:
        demand(settings, "Llama, Mistral, Qwen2, Gemma and others", model_type="llama")
    table = next((c.left[name] for name in TOKEN_TABLES if name in c.left), None)
    if table is None or table.dim() != 2 or {"transformers_version", "vocab_size"} <= set(settings):
        return {**settings, "model_type": family}

    queries = len(c.left.get(f"{LLAMA_QUERIES}.weight", table.T))
    heads = count_heads(settings, family, "n_head" if "wte.weight" in c.left else "num_attention_heads", queries)
    positions = next((len(c.left[name]) for name in POSITION_TABLES if name in c.left), USUAL_POSITIONS)
    shown: dict[str, Any] = {key: len(c.left[name]) for name, key in BY_TENSOR.items() if name in c.left}
    shown |= {"vocab_size": len(table), "hidden_size": table.shape[1], "max_position_embeddings": positions}
    shown |= {"num_hidden_layers": max(map(c.count, STACKS)), "num_attention_heads": heads}
    shown |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    shown |= {"tie_word_embeddings": False} if {"lm_head.weight", "embed_out.weight"} & set(c.left) else {}
    if (keys := c.left.get("layers.0.self_attn.k_proj.weight")) is not None:
        shown |= {"head_dim": queries // heads, "num_key_value_heads": len(keys) * heads // queries}
        shown |= {
            "attention_bias": f"{LLAMA_QUERIES}.bias" in c.left,
            "mlp_bias": "layers.0.mlp.up_proj.bias" in c.left,
        }
    elif "embed_in.weight" in c.left:
        shown["attention_bias"] = "layers.0.attention.dense.bias" in c.left
    if "id2label" in settings:
        shown.pop("num_labels", None)
    return shown | {key: value for key, value in settings.items() if key not in HEADS} | {"model_type": family}
