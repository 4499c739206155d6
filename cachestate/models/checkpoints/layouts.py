"""Recognising a state dict's layout, converting it, and checking its settings against its shapes and buffers.

A *layout* is the way in which one library, such as nanoGPT or TransformerLens, names and shapes its tensors. It is
recognised by a tensor name that is peculiar to it. The model families of `transformers` are handled by `huggingface`.

The *settings* are the checkpoint's hyperparameters under its own library's names, with any that the user gave. Error
messages call them "the config". A converter translates them into a `Config`, cachestate's own record of the
architecture, which is what `config` means in the code. `c` is a `Conversion`: it holds the checkpoint's tensors in
`remaining`, and its methods move them to `weights`, under cachestate's names. Its `buffers` are the tensors that are
not weights, such as masks. The module `lens` is the converter for TransformerLens.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cachestate.models.buffers import with_buffers
from cachestate.models.checkpoints import encoder, huggingface, lens, small_gpts
from cachestate.models.checkpoints.conversion import Conversion, TensorError
from cachestate.models.checkpoints.keys import check_attributes, check_keys
from cachestate.models.checkpoints.settings import (
    ACTIVATION_KEYS,
    DIRECTION_KEYS,
    EPS_KEYS,
    HEAD_COUNT_KEYS,
    NORM_KEYS,
    POSITION_KEYS,
    ROTARY_BASE_KEYS,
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
    """A library's way of storing a transformer.

    Attributes:
        kind: The library's name, as it is reported.
        convert: The converter. It moves the tensors into `c.weights`, and returns the fields of a `Config`.
        keys: The keys of the settings that are read for this layout.
    """

    kind: str
    convert: Callable[[Conversion, Settings], dict[str, Any]]
    keys: Collection[str]


# The settings that are read for every layout except TransformerLens's.
COMMON_KEYS = (
    *HEAD_COUNT_KEYS,
    *POSITION_KEYS,
    *EPS_KEYS,
    *NORM_KEYS,
    *DIRECTION_KEYS,
    *ACTIVATION_KEYS,
    "sliding_window",
)
LAYOUT_BY_TENSOR = {
    "embed.W_E": Layout(lens.KIND, lens.from_lens, lens.READ_KEYS),
    "blocks.0.attn.query.weight": Layout("minGPT", small_gpts.original_mingpt, COMMON_KEYS),
    "layers.0.attention.wq.weight": Layout("llama2.c", small_gpts.llama2c, (*COMMON_KEYS, *ROTARY_BASE_KEYS)),
    "blocks.0.attn.W_Q.weight": Layout("centigpt", small_gpts.centigpt, (*COMMON_KEYS, *ROTARY_BASE_KEYS)),
}
# A user's module that is built around torch's `nn.TransformerEncoder`.
ENCODER = Layout(encoder.KIND, encoder.encoder, (*COMMON_KEYS, *encoder.READ_KEYS))
# Fields of `Config` that can be inferred from a buffer, each with the keys of the settings that can state it instead.
STATED_BY = {
    "attention_dir": DIRECTION_KEYS,
    "window_size": ("sliding_window", "use_local_attn"),
    "rotary_base": ROTARY_BASE_KEYS,
    "rotary_dim": ("rotary_dim",),
    "rotary_adjacent_pairs": ("rotary_adjacent_pairs",),
}
# Settings that must equal a dimension of a converted weight, with that weight's name and the axis.
SIZES = {
    ("d_model", "n_embd", "dim"): ("embed.W_E", 1),
    ("d_vocab",): ("embed.W_E", 0),
    ("d_vocab_out",): ("unembed.W_U", 1),
    ("n_heads",): ("blocks.0.attn.W_Q", 0),
    ("n_kv_heads", "num_key_value_heads"): ("blocks.0.attn.W_K", 0),
    ("d_head", "head_dim"): ("blocks.0.attn.W_Q", 2),
    ("d_mlp", "dim_feedforward", "intermediate_size", "n_inner"): ("blocks.0.mlp.W_in", 1),
}
BLOCK_COUNT_KEYS = "n_layer", "n_layers", "num_layers", "num_hidden_layers"
TABLE_ROW_KEYS = "n_ctx", "block_size", "n_positions", "max_position_embeddings"  # rows of position embeddings


class UnknownLayout(Error):
    """The tensors' names match no supported library."""


def layout_of(c: Conversion, settings: Settings) -> Layout | None:
    """Return the tensors' layout, or None if they belong to a family of `transformers` or to no supported library."""
    qkv = c.remaining.get("h.0.attn.c_attn.weight")
    # nanoGPT and minGPT use GPT-2's names, but store this matrix as `nn.Linear` does, [out, in], and not as [in, out].
    is_linear = qkv is not None and qkv.dim() == 2 and qkv.shape[0] > qkv.shape[1]
    if is_linear and "wte.weight" in c.remaining and settings.get("model_type") != "gpt_bigcode":
        keys = *COMMON_KEYS, *small_gpts.SCALING_KEYS
        return Layout(small_gpts.kind_of_gpt(c, settings), small_gpts.nano_or_mingpt, keys)
    if any(name.endswith(encoder.FIRST_LAYER) for name in c.remaining):
        return ENCODER
    return next((layout for name, layout in LAYOUT_BY_TENSOR.items() if name in c.remaining), None)


def from_module(state: Any, settings: Settings) -> Transformer:
    """Convert the state dict of a module in memory. The caller must check the result against the module's logits."""
    with _sizes_checked():
        c = Conversion(state)
        if (layout := layout_of(c, settings)) is not None:
            # Refuse settings that are neither read nor known to leave the logits unchanged (`harmless_keys`). The
            # caller's check on random inputs may not reveal one such as clip_qkv.
            if layout.kind == lens.KIND:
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
    """Convert the tensors of a checkpoint file.

    There is no module to compare logits with. So a setting, or an attribute of a pickled module, that the converter
    does not read causes an error or a warning if it may change the logits.

    Args:
        c: The tensors.
        layout: Their layout.
        settings: The checkpoint's settings, merged with the user's.
        explicit: The keys that the user gave.
        attributes: The numeric and string attributes of a pickled module; empty for a state dict.
        folder: Where to look for token names.
    """
    with _sizes_checked():
        model = _converted(c, layout, settings)
    check_sizes(model, settings)
    config, read = model.config, {*layout.keys, *(lens.harmless_keys(settings) if layout.kind == lens.KIND else ())}
    read |= {key for key, value in vars(Config.from_dict(config)).items() if _restates(settings.get(key), value)}
    check_keys(layout.kind, settings, read, explicit)
    # Many modules keep the usual attention scale, sqrt(d_head) or its inverse, as an attribute.
    root = model.weights["blocks.0.attn.W_Q"].shape[2] ** 0.5 if count_blocks(model.weights) else 1.0
    usual = {key for key, value in attributes.items() if "scal" in key and _is_near(value, root, 1 / root)}
    check_attributes(layout.kind, attributes, read | usual | set(settings))
    return (
        small_gpts.with_token_names(model, settings, folder) if layout.convert is small_gpts.nano_or_mingpt else model
    )


def _restates(given: object, value: object) -> bool:
    """Return whether a setting merely repeats the value that the `Config` field of the same name already has."""
    return isinstance(given, str | int | float) and given == value


def _is_near(value: object, *numbers: float) -> bool:
    return isinstance(value, int | float) and any(math.isclose(value, number, rel_tol=1e-6) for number in numbers)


def unknown_layout(c: Conversion) -> UnknownLayout:
    """Return the error for tensors whose layout is not recognised."""
    return UnknownLayout(
        f"the architecture is unknown (its tensors are {', '.join(list(c.remaining)[:3])}, ...); "
        "give a Python file that builds the module, loads these weights and names it `model`"
    )


@contextmanager
def _sizes_checked() -> Iterator[None]:
    """Turn the exceptions that missing or mis-shaped tensors cause in a converter into errors for the user."""
    try:
        yield
    except KeyError as error:
        raise Error(f"the checkpoint or its config has no {error}") from error
    except (RuntimeError, TypeError, ValueError, IndexError, ZeroDivisionError, AttributeError) as error:
        raise TensorError(f"the tensors do not have the sizes that the config gives ({first_line(error)})") from error


def _converted(c: Conversion, layout: Layout, settings: Settings) -> Transformer:
    """Run the layout's converter, and reconcile the `Config` with the buffers, such as masks and rotary tables."""
    options = layout.convert(c, settings) | ({} if layout.kind == lens.KIND else common_options(settings))
    config, weights = Config.from_dict(options), c.finished()  # which raises if a tensor was left unused
    if config.positional_embedding_type == "none" and (table := weights.pop("pos_embed.W_pos", None)) is not None:
        config = replace(config, n_ctx=config.n_ctx or len(table))  # the unused table only limits the length
    stated = {key for key, names in STATED_BY.items() if first_of(settings, names) is not None}
    config = with_buffers(config, weights, c.buffers, stated)
    return with_origin(Transformer.from_weights(config.to_dict(), weights), kind=layout.kind)


def check_sizes(model: Transformer, settings: Settings, ignored: Collection[str] = ()) -> None:
    """Raise if a size in the settings contradicts the shapes of the weights.

    `ignored` has keys that the model's library stores without reading them. A wrong size there gets only a warning.
    """
    weights = model.weights
    stated = {key: value for key, value in settings.items() if type(value) is int and value > 0}
    sizes = dict.fromkeys(BLOCK_COUNT_KEYS, count_blocks(weights))
    for keys, (name, axis) in SIZES.items():
        sizes |= dict.fromkeys(keys, weights[name].shape[axis]) if name in weights else {}
    if "pos_embed.W_pos" in weights:  # the settings may allow fewer positions than are embedded
        sizes |= {key: min(len(weights["pos_embed.W_pos"]), stated[key]) for key in TABLE_ROW_KEYS if key in stated}
    for key, size in sizes.items():
        if stated.get(key, size) == size:
            continue
        clash = f"the config gives {key} = {stated[key]}, but the tensors' sizes give {size}"
        if key not in ignored:
            raise Error(f"{clash}; correct the config")
        warn(f"{clash}, since {settings['model_type']} does not read that key")
