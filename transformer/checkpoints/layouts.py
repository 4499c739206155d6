"""Knowing a state dict by its keys, converting it, and holding the config against its shapes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cachestate.base.errors import Error, first_line, notify
from cachestate.transformer.checkpoints import encoder, huggingface, lens, small_gpts
from cachestate.transformer.checkpoints.layers import Conversion
from cachestate.transformer.checkpoints.settings import Settings
from cachestate.transformer.model import Transformer, with_origin
from cachestate.transformer.shapes import count_blocks

FAMILY_BY_TENSOR = {
    "wte.weight": "gpt2",
    "embed_in.weight": "gpt_neox",
    "embed_tokens.weight": "llama",
    "embeddings.token_type_embeddings.weight": "bert",
    "layer.0.sa_layer_norm.weight": "distilbert",
}
SMALL_BY_TENSOR: dict[str, tuple[str, Callable[[Conversion, Settings], dict[str, Any]]]] = {
    "blocks.0.attn.query.weight": ("minGPT", small_gpts.first_mingpt),
    "layers.0.attention.wq.weight": ("llama2.c", small_gpts.llama2c),
    "blocks.0.attn.W_Q.weight": ("centigpt", small_gpts.centigpt),
}
# Keys of the libraries' configs that a tensor's shape also gives: its name, and the axis.
SIZES = {
    ("d_model", "n_embd", "dim"): ("embed.W_E", 1),
    ("d_vocab",): ("embed.W_E", 0),
    ("d_vocab_out",): ("unembed.W_U", 1),
    ("n_heads",): ("blocks.0.attn.W_Q", 0),
    ("n_kv_heads", "num_key_value_heads"): ("blocks.0.attn.W_K", 0),
    ("d_head", "head_dim"): ("blocks.0.attn.W_Q", 2),
    ("d_mlp", "dim_feedforward", "intermediate_size", "n_inner"): ("blocks.0.mlp.W_in", 1),
}
BLOCKS = "n_layer", "n_layers", "num_layers", "num_hidden_layers"
TABLE_ROWS = "n_ctx", "block_size", "n_positions", "max_position_embeddings"


class UnknownLayout(Error):
    """The tensors are named as in no library that we know."""


def from_state(state: Any, settings: Settings, folder: Path | None = None) -> Transformer:
    """`folder` is where token names may lie."""
    try:
        model = _converted(Conversion(state), settings, folder)
    except KeyError as error:
        raise Error(f"the checkpoint or its config has no {error}") from error
    except (RuntimeError, TypeError, ValueError, IndexError, ZeroDivisionError, AttributeError) as error:
        raise Error(f"the tensors do not have the sizes that the config gives ({first_line(error)})") from error
    _check_sizes(model, settings)
    return model


def _converted(c: Conversion, settings: Settings, folder: Path | None) -> Transformer:
    if "embed.W_E" in c.left:
        return lens.from_lens(c, settings)
    joint = c.left.get("h.0.attn.c_attn.weight")
    if joint is not None and joint.shape[0] > joint.shape[1]:  # an nn.Linear, where GPT-2 has its transpose
        return small_gpts.nano_or_mingpt(c, settings, folder)
    for name, family in FAMILY_BY_TENSOR.items():
        if name in c.left:
            return huggingface.from_state(c, settings, folder, family)
    layouts = [layout for name, layout in SMALL_BY_TENSOR.items() if name in c.left]
    layouts += [(encoder.KIND, encoder.encoder)] if any(name.endswith(encoder.FIRST_LAYER) for name in c.left) else []
    for kind, convert in layouts:
        config = convert(c, settings)
        return with_origin(Transformer.from_weights(config, c.finished()), kind=kind)
    if "model_type" in settings:
        huggingface.family_of(settings)
    raise UnknownLayout(
        f"the architecture is unknown (its tensors are {', '.join(list(c.left)[:3])}, ...); "
        "give a Python file that builds the module, loads these weights and names it `model`"
    )


def _check_sizes(model: Transformer, settings: Settings) -> None:
    weights = model.weights
    stated = {key: value for key, value in settings.items() if type(value) is int and value > 0}
    sizes = dict.fromkeys(BLOCKS, count_blocks(weights))
    for keys, (name, axis) in SIZES.items():
        sizes |= dict.fromkeys(keys, weights[name].shape[axis]) if name in weights else {}
    if "model_type" in settings:  # elsewhere these two may mean other things
        sizes |= {"hidden_size": weights["embed.W_E"].shape[1], "vocab_size": len(weights["embed.W_E"])}
    if "pos_embed.W_pos" in weights:  # to use fewer positions than the table has is no contradiction
        sizes |= {key: min(len(weights["pos_embed.W_pos"]), stated[key]) for key in TABLE_ROWS if key in stated}
    for key, size in sizes.items():
        if stated.get(key, size) == size:
            continue
        clash = f"the config gives {key} = {stated[key]}, but the tensors' sizes give {size}"
        if not huggingface.ignores(settings, key):
            raise Error(f"{clash}; correct the config")
        notify(f"{clash}, since {settings['model_type']} does not read that key")
