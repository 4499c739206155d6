"""Converters for the single-file GPTs that researchers start from: nanoGPT, minGPT, llama2.c and centigpt.

`c` is a `Conversion`: it holds the checkpoint's tensors in `remaining`, and its methods move them to `weights`, under
cachestate's names. A method that takes both names takes cachestate's first. `settings` are the checkpoint's
hyperparameters, under its own library's names. Each converter moves all the tensors, and returns the entries of a
`Config`, cachestate's own record of the architecture. Each imported `..._KEYS` lists the names that libraries use for
one setting, and `first_of` looks it up under any of them.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from cachestate.models.checkpoints.conversion import Conversion
from cachestate.models.checkpoints.families import gpt2
from cachestate.models.checkpoints.pickles import read_plain_pickle
from cachestate.models.checkpoints.settings import (
    ACTIVATION_KEYS,
    DIRECTION_KEYS,
    EPS_KEYS,
    NORM_KEYS,
    POSITION_KEYS,
    ROTARY_BASE_KEYS,
    Settings,
    count_heads,
    first_of,
)
from cachestate.models.checkpoints.tokenizer import Tokenizer
from cachestate.models.tokens import token_ids
from cachestate.models.transformer import Transformer, with_origin
from cachestate.util.errors import Error
from cachestate.util.files import errors_prefixed_with

# The arguments of each library's model constructor, which its checkpoints store as `model_args`.
NANOGPT_ARGUMENTS = {"n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size", "dropout"}
LLAMA2C_ARGUMENTS = {
    "dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "hidden_dim", "multiple_of", "norm_eps", "max_seq_len",
    "dropout",
}  # fmt: skip
MINGPT_HEADS = {  # the number of heads for each of minGPT's `model_type`s
    "gpt-nano": 3, "gpt-micro": 4, "gpt-mini": 6, "gopher-44m": 16, "openai-gpt": 12, "gpt2": 12, "gpt2-medium": 16,
    "gpt2-large": 20, "gpt2-xl": 25,
}  # fmt: skip
# The activation for an alias, or for the name of a gated MLP.
ACTIVATION_OF = {"swish": "silu", "swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
SCALING_KEYS = "scale_attn_weights", "scale_attn_by_inverse_layer_idx"  # GPT-2's options for the attention scale
RMS_NORM_EPS = torch.finfo(torch.float32).eps  # what nn.RMSNorm takes when it is given none


def kind_of_gpt(c: Conversion, settings: Settings) -> str:
    """Return "nanoGPT" or "minGPT". They name their tensors alike, but only nanoGPT ties its unembedding."""
    tokens = c.remaining["wte.weight"]
    is_nano = "model_args" in settings or torch.equal(c.remaining.get("lm_head.weight", tokens), tokens)
    return "nanoGPT" if is_nano else "minGPT"


def nano_or_mingpt(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Convert nanoGPT, whose default is the exact GELU, or minGPT, whose default is the tanh approximation."""
    kind, (qkv_width, width) = kind_of_gpt(c, settings), c.remaining["h.0.attn.c_attn.weight"].shape
    if qkv_width != 3 * width:
        raise Error(
            "its heads share their keys and values, as GPT-BigCode's do; give its config.json, or "
            """`config='{"model_type": "gpt_bigcode", "n_head": N}'`"""
        )
    _check_arguments(settings, NANOGPT_ARGUMENTS)
    heads = settings.get("n_head") or (MINGPT_HEADS.get(str(settings.get("model_type"))) if kind == "minGPT" else None)
    gpt2_settings = {key: settings[key] for key in SCALING_KEYS if settings.get(key) is not None}
    gpt2_settings["n_head"] = count_heads({**settings, "n_head": heads}, kind, "n_head", width)
    gpt2_settings["activation_function"] = _activation(settings, "gelu" if kind == "nanoGPT" else "gelu_new")
    config = gpt2(c, gpt2_settings, transposed=True)  # the tensors are GPT-2's, but with weights stored as [out, in]
    c.unembed(("lm_head",), tied=True)  # with `tied`, the embedding stands in if the checkpoint lacks this layer
    return config


def with_token_names(model: Transformer, settings: Settings, folder: Path | None) -> Transformer:
    """Return the model with the token names in nanoGPT's `meta.pkl` and a character-level tokenizer, if found."""
    if folder is None or (names := _token_names(settings, folder)) is None:
        return model
    tokenizer = Tokenizer(dict(enumerate(names)), encode=partial(token_ids, names, where="the text"))
    return with_origin(model.with_vocab(names), tokenizer=tokenizer)


def original_mingpt(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Convert minGPT as it was until 2022, which is the version that Othello-GPT uses."""
    width = c.embed("tok_emb.weight")  # moves the token embedding, and returns d_model
    heads = count_heads(settings, "minGPT", "n_head", width)
    c.weights["pos_embed.W_pos"] = c.take("pos_emb")[0]
    for number in range(c.count("blocks")):
        block = f"blocks.{number}"
        c.attention(block, f"{block}.attn", ("query", "key", "value", "proj"), heads)
        c.mlp(block, f"{block}.mlp.0", f"{block}.mlp.2")
        c.norms(block, block, "ln1", "ln2")
    c.norm("ln_final", "ln_f")
    c.unembed(("head",), tied=False)
    return {"act_fn": _activation(settings, "gelu"), "normalization_type": "LN"}


def llama2c(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Convert a checkpoint of llama2.c."""
    _check_arguments(settings, LLAMA2C_ARGUMENTS)
    heads = kv_heads = count_heads(settings, "llama2.c", "n_heads", c.embed("tok_embeddings.weight"))
    for number in range(c.count("layers")):
        theirs, ours = f"layers.{number}", f"blocks.{number}"
        kv_heads = c.attention(ours, f"{theirs}.attention", ("wq", "wk", "wv", "wo"), heads)
        c.gated_mlp(ours, f"{theirs}.feed_forward", "w1", "w3", "w2")
        c.norms(ours, theirs, "attention_norm", "ffn_norm")
    c.norm("ln_final", "norm")
    c.unembed(("output",), tied=True)
    return _like_llama(settings, eps=1e-5) | {"n_key_value_heads": kv_heads if kv_heads != heads else None}


def centigpt(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Convert centigpt, a Llama-like model with the tensors `tok_emb`, `blocks.N.attn.W_Q` and `norm_f`."""
    heads = count_heads(settings, "centigpt", "n_heads", c.embed("tok_emb.weight"))
    for number in range(c.count("blocks")):
        block = f"blocks.{number}"
        c.attention(block, f"{block}.attn", ("W_Q", "W_K", "W_V", "W_O"), heads)
        c.gated_mlp(block, f"{block}.mlp", "w_gate", "w_up", "w_down")
        c.norms(block, block, "norm1", "norm2")
    c.norm("ln_final", "norm_f")
    c.unembed(("lm_head",), tied=True)
    return _like_llama(settings, eps=RMS_NORM_EPS)


def _activation(settings: Settings, usual: str) -> str:
    """Return the activation that the settings give, or `usual`. Forks often change it, and no tensor shows it."""
    name = str(first_of(settings, ACTIVATION_KEYS, usual)).lower()
    return ACTIVATION_OF.get(name, name)


def _like_llama(settings: Settings, eps: float) -> dict[str, Any]:
    """Return the `Config` entries for rotary positions, RMSNorm and a gated MLP."""
    return {
        "act_fn": _activation(settings, "silu"),
        "gated_mlp": True,
        "normalization_type": "RMS",
        "eps": eps,
        "positional_embedding_type": "rotary",
        "rotary_adjacent_pairs": True,  # coordinate 2i rotates with 2i + 1, and not with one in the other half
        "rotary_base": first_of(settings, ROTARY_BASE_KEYS, 10_000),
        "n_ctx": first_of(settings, POSITION_KEYS),  # the context length
    }


def _check_arguments(settings: Settings, known: set[str]) -> None:
    """Raise on an unknown constructor argument in `model_args`, since it suggests a fork with another forward pass."""
    known = known | {*ACTIVATION_KEYS, *EPS_KEYS, *NORM_KEYS, *DIRECTION_KEYS, "sliding_window"}
    if unknown := sorted(map(str, set(settings.get("model_args", ())) - known)):
        raise Error(
            f"the option {unknown[0]} in model_args is not implemented; give a Python file that defines `model`"
        )


def _token_names(settings: Settings, folder: Path) -> list[str] | None:
    """Read the token names in `meta.pkl`, in the checkpoint's `folder` or in nanoGPT's folder for the data set."""
    for path in folder / "meta.pkl", folder.resolve().parent / "data" / str(settings.get("dataset", "")) / "meta.pkl":
        if path.is_file():
            with errors_prefixed_with(path):
                meta = read_plain_pickle(path)
                try:
                    names = meta.get("itos") or {token: name for name, token in meta["stoi"].items()}
                    return [str(names[token]) for token in range(len(names))]
                except (AttributeError, KeyError, TypeError):
                    return None
    return None
