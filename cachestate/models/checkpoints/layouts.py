"""Knowing a state dict by its keys, converting it, and holding the config against its shapes and buffers."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cachestate.models.buffers import with_buffers
from cachestate.models.checkpoints import encoder, huggingface, lens, small_gpts
from cachestate.models.checkpoints.keys import check_attributes, check_keys
from cachestate.models.checkpoints.layers import Conversion, TensorError
from cachestate.models.checkpoints.settings import (
    ACTIVATION,
    DIRECTION,
    EPS,
    HEADS,
    NORM,
    POSITIONS,
    ROTARY_BASE,
    Settings,
    common_options,
    first_of,
)
from cachestate.models.config import Config
from cachestate.models.shapes import count_blocks
from cachestate.models.transformer import Transformer, with_origin
from cachestate.util.errors import Error, first_line, warn


@dataclass(frozen=True)
class Layout:
    kind: str
    convert: Callable[[Conversion, Settings], dict[str, Any]]  # moves the tensors, and gives our config
    keys: Collection[str]  # of the settings, which it reads


COMMON_KEYS = *HEADS, *POSITIONS, *EPS, *NORM, *DIRECTION, *ACTIVATION, "sliding_window"
BY_TENSOR = {
    "embed.W_E": Layout(lens.KIND, lens.from_lens, lens.READ),
    "blocks.0.attn.query.weight": Layout("minGPT", small_gpts.first_mingpt, COMMON_KEYS),
    "layers.0.attention.wq.weight": Layout("llama2.c", small_gpts.llama2c, (*COMMON_KEYS, *ROTARY_BASE)),
    "blocks.0.attn.W_Q.weight": Layout("centigpt", small_gpts.centigpt, (*COMMON_KEYS, *ROTARY_BASE)),
}
ENCODER = Layout(encoder.KIND, encoder.encoder, (*COMMON_KEYS, *encoder.READ))
# Keys of our config that a buffer may show, each with the settings that state it.
STATED_BY = {
    "attention_dir": DIRECTION,
    "window_size": ("sliding_window", "use_local_attn"),
    "rotary_base": ROTARY_BASE,
    "rotary_dim": ("rotary_dim",),
    "rotary_adjacent_pairs": ("rotary_adjacent_pairs",),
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


def layout_of(c: Conversion, settings: Settings) -> Layout | None:
    """None for the families of transformers, and for tensors that are named as in no library that we know."""
    joint = c.left.get("h.0.attn.c_attn.weight")
    is_linear = joint is not None and joint.dim() == 2 and joint.shape[0] > joint.shape[1]  # GPT-2 has the transpose
    if is_linear and "wte.weight" in c.left and settings.get("model_type") != "gpt_bigcode":
        keys = *COMMON_KEYS, *small_gpts.SCALING
        return Layout(small_gpts.kind_of_gpt(c, settings), small_gpts.nano_or_mingpt, keys)
    if any(name.endswith(encoder.FIRST_LAYER) for name in c.left):
        return ENCODER
    return next((layout for name, layout in BY_TENSOR.items() if name in c.left), None)


def from_module(state: Any, settings: Settings) -> Transformer:
    """A proposal for a live module, which is believed once it gives the module's logits."""
    with _sizes_checked():
        c = Conversion(state)
        if (layout := layout_of(c, settings)) is not None:
            if layout.kind == lens.KIND:  # an option such as clip_qkv may show only on rare words
                check_keys(layout.kind, settings, {*layout.keys, *lens.harmless_keys(settings)}, ())
            return _converted(c, layout, settings)
        if (family := huggingface.family_of(c, settings)) is None:
            raise unknown_layout(c)
        return huggingface.converted(c, settings, family)


def from_file(
    c: Conversion,
    layout: Layout,
    settings: Settings,
    explicit: Collection[str],
    attributes: Settings,
    folder: Path | None,
) -> Transformer:
    """Nothing live is at hand, so every key of the settings, and every attribute of a pickled module, is accounted for.

    `explicit` are the keys that the user gave, and `folder` is where token names may lie.
    """
    with _sizes_checked():
        model = _converted(c, layout, settings)
    check_sizes(model, settings)
    config, read = model.config, {*layout.keys, *(lens.harmless_keys(settings) if layout.kind == lens.KIND else ())}
    read |= {key for key, value in vars(Config.from_dict(config)).items() if _restates(settings.get(key), value)}
    check_keys(layout.kind, settings, read, explicit)
    # Many modules keep the usual scale of the scores as an attribute.
    root = model.weights["blocks.0.attn.W_Q"].shape[2] ** 0.5 if count_blocks(model.weights) else 1.0
    usual = {key for key, value in attributes.items() if "scal" in key and _is_near(value, root, 1 / root)}
    check_attributes(layout.kind, attributes, read | usual | set(settings))
    return (
        small_gpts.with_token_names(model, settings, folder) if layout.convert is small_gpts.nano_or_mingpt else model
    )


def _restates(given: object, value: object) -> bool:
    return isinstance(given, str | int | float) and given == value


def _is_near(value: object, *numbers: float) -> bool:
    return isinstance(value, int | float) and any(math.isclose(value, number, rel_tol=1e-6) for number in numbers)


def unknown_layout(c: Conversion) -> UnknownLayout:
    return UnknownLayout(
        f"the architecture is unknown (its tensors are {', '.join(list(c.left)[:3])}, ...); "
        "give a Python file that builds the module, loads these weights and names it `model`"
    )


@contextmanager
def _sizes_checked() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise Error(f"the checkpoint or its config has no {error}") from error
    except (RuntimeError, TypeError, ValueError, IndexError, ZeroDivisionError, AttributeError) as error:
        raise TensorError(f"the tensors do not have the sizes that the config gives ({first_line(error)})") from error


def _converted(c: Conversion, layout: Layout, settings: Settings) -> Transformer:
    options = layout.convert(c, settings) | ({} if layout.kind == lens.KIND else common_options(settings))
    config, weights = Config.from_dict(options), c.finished()
    if config.positional_embedding_type == "none" and (table := weights.pop("pos_embed.W_pos", None)) is not None:
        config = replace(config, n_ctx=config.n_ctx or len(table))  # the forward pass does not add it
    stated = {key for key, names in STATED_BY.items() if first_of(settings, names) is not None}
    config = with_buffers(config, weights, c.buffers, stated)
    return with_origin(Transformer.from_weights(config.to_dict(), weights), kind=layout.kind)


def check_sizes(model: Transformer, settings: Settings, ignored: Collection[str] = ()) -> None:
    """A key that is `ignored` is kept by the model's library, and never read."""
    weights = model.weights
    stated = {key: value for key, value in settings.items() if type(value) is int and value > 0}
    sizes = dict.fromkeys(BLOCKS, count_blocks(weights))
    for keys, (name, axis) in SIZES.items():
        sizes |= dict.fromkeys(keys, weights[name].shape[axis]) if name in weights else {}
    if "pos_embed.W_pos" in weights:  # to use fewer positions than the table has is no contradiction
        sizes |= {key: min(len(weights["pos_embed.W_pos"]), stated[key]) for key in TABLE_ROWS if key in stated}
    for key, size in sizes.items():
        if stated.get(key, size) == size:
            continue
        clash = f"the config gives {key} = {stated[key]}, but the tensors' sizes give {size}"
        if key not in ignored:
            raise Error(f"{clash}; correct the config")
        warn(f"{clash}, since {settings['model_type']} does not read that key")
