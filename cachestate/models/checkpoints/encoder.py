"""Converts the state dict of a user's module around an `nn.TransformerEncoder` to cachestate's weights and config.

The module's `forward` is not in the checkpoint, so the *settings* (hyperparameters from the checkpoint, or from the
user's `config=`) must state what only its code would show, such as whether attention is causal. The tensors outside the
encoder have names of the author's choosing, and are recognised by patterns in those names and by their shapes.

`c` is a `Conversion`: it holds the checkpoint's tensors in `remaining`, and its methods move them to `weights`, under
TransformerLens-style names. `c.take` and `c.linear` remove tensors and return them, and the `put` methods store them. A
`Config` is cachestate's own record of the architecture.
"""

import math
import re
from typing import Any

from cachestate.models.checkpoints.conversion import Conversion, TensorError
from cachestate.models.checkpoints.modules import POSITION_TABLE
from cachestate.models.checkpoints.settings import (
    ANY_NUMBER,
    POSITION_KEYS,
    Settings,
    count_heads,
    first_of,
    require_settings,
)
from cachestate.util.errors import Error, warn

KIND = "nn.TransformerEncoder"
FIRST_LAYER = ".0.self_attn.in_proj_weight"  # the end of a tensor's name that identifies such an encoder
TOKEN_TABLE = re.compile(r"emb|tok|wte|^encoder\.weight", re.IGNORECASE)  # the usual names of a token embedding
# Fields of `Config` that the settings give directly, since torch has no names for them. `embedding_norm` puts a norm
# after the embedding, `head_act_fn` is the output head's activation, and `read_at` is how a classifier pools over
# positions: "first", "last" or "mean".
CACHESTATE_KEYS = "positional_embedding_type", "embedding_norm", "head_act_fn", "read_at"
READ_KEYS = *CACHESTATE_KEYS, "norm_first", "scale_embedding"  # the settings that only this converter reads


def encoder(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Move the tensors into `c.weights`, and return the entries of a `Config`.

    Outside the encoder there must be one token embedding, an output head of one or two linear layers, at most one
    table of position embeddings and at most one norm.
    """
    # The prefix under which the encoder's layers are numbered, such as "encoder.layers".
    stack = next(name for name in c.remaining if name.endswith(FIRST_LAYER)).removesuffix(FIRST_LAYER)
    _drop_template(c, stack)
    last_norm = stack.removesuffix("layers") + "norm"
    has_last_norm = stack.endswith("layers") and f"{last_norm}.weight" in c.remaining
    inside = (f"{stack}.", f"{last_norm}.") if has_last_norm else f"{stack}."
    outside = [name for name in c.remaining if not name.startswith(inside)]
    positions = [name for name in outside if POSITION_TABLE.search(name) and c.remaining[name].squeeze().dim() == 2]
    if settings.get("positional_embedding_type") == "none":  # the module has a position table but never uses it
        c.remaining = {name: tensor for name, tensor in c.remaining.items() if name not in positions}
        outside, positions = [name for name in outside if name not in positions], []
    layers = [name.removesuffix(".weight") for name in outside if name.endswith(".weight") and name not in positions]
    norms = [name for name in layers if c.remaining[f"{name}.weight"].dim() == 1]
    embeddings = [name for name in layers if name not in norms and f"{name}.bias" not in c.remaining]
    embeddings = [name for name in embeddings if TOKEN_TABLE.search(f"{name}.weight") and "unemb" not in name]
    head = [name for name in layers if name not in norms + embeddings]  # the output head's linear layers
    # A norm between the head's two layers, as "head.1" is between "head.0" and "head.3", is not implemented.
    is_within_head = bool(norms and head[1:]) and head[0] < norms[0] < head[-1] and norms[0][-1].isdigit()
    if is_within_head or len(embeddings) != 1 or len(positions) > 1 or len(norms) > 1 or len(head) not in (1, 2):
        raise TensorError(
            f"the tensors round its {KIND} are not one embedding, a table of positions, a norm and a head of one or "
            "two layers; give a Python file that builds the module as `model`"
        )

    # The settings that must be given. The values are only examples for the error message.
    required = {
        "nhead": ANY_NUMBER,
        "norm_first": False,
        "activation": "relu",
        "is_causal": True,
        "scale_embedding": False,
    }
    required |= {} if positions else {"positional_embedding_type": "sinusoidal"}
    required |= {"embedding_norm": False} if norms else {}
    required |= {"head_act_fn": "relu"} if len(head) == 2 else {}
    require_settings(settings, f"an {KIND}", **required)
    for key in ("norm_first", "is_causal", "scale_embedding"):
        if type(settings[key]) is not bool:
            raise Error(f"the config must give {key} as true or false, not {settings[key]!r}")

    width = c.embed(f"{embeddings[0]}.weight")  # moves the token embedding, and returns d_model
    if settings["scale_embedding"]:
        c.weights["embed.W_E"] = c.weights["embed.W_E"].double() * math.sqrt(width)
    if positions:
        c.weights["pos_embed.W_pos"] = c.take(positions[0]).squeeze()
    _blocks(c, stack, count_heads(settings, KIND, "nhead", width))
    if has_last_norm:
        c.norm("ln_final", last_norm)
    for name in norms:
        if has_last_norm and not settings["embedding_norm"]:
            raise Error(f"{name} is a second norm after the encoder's own last one, which is not implemented")
        c.norm("ln_embed" if settings["embedding_norm"] else "ln_final", name)
    _output_head(c, head, width)
    return {key: settings[key] for key in CACHESTATE_KEYS if settings.get(key) is not None} | {
        "act_fn": settings["activation"],
        "normalization_type": "LN",
        "post_norm": not settings["norm_first"],
        "final_norm": "ln_final.w" in c.weights,
        # The context length is that of the position table, or else the setting with one of the usual names for it.
        "n_ctx": None if positions else first_of(settings, POSITION_KEYS),
    }


def _drop_template(c: Conversion, stack: str) -> None:
    """Drop the `encoder_layer` that torch cloned to make the stack. Many modules keep it, but never call it."""
    suffix = FIRST_LAYER.removeprefix(".0")
    for layer in [name.removesuffix(suffix) for name in c.remaining if name.endswith(suffix)]:
        if not layer.startswith(f"{stack}.") and not layer[-1].isdigit():
            warn(f"{layer} is taken for the unused layer that the encoder was made from")
            c.remaining = {name: tensor for name, tensor in c.remaining.items() if not name.startswith(f"{layer}.")}


def _blocks(c: Conversion, stack: str, heads: int) -> None:
    """Move the encoder's layers, which are numbered under the prefix `stack` and have `heads` attention heads each."""
    for number in range(c.count(stack)):
        theirs, ours = f"{stack}.{number}", f"blocks.{number}"
        weight = c.take(f"{theirs}.self_attn.in_proj_weight").T
        bias = c.remaining.pop(f"{theirs}.self_attn.in_proj_bias", weight.new_zeros(weight.shape[1]))
        for part, w, b in zip("QKV", weight.chunk(3, 1), bias.chunk(3)):
            c.put_heads(f"{ours}.attn.W_{part}", w, b, heads)
        c.put_out(f"{ours}.attn.W_O", *c.linear(f"{theirs}.self_attn.out_proj"), heads)
        c.mlp(ours, f"{theirs}.linear1", f"{theirs}.linear2")
        c.norms(ours, theirs, "norm1", "norm2")


def _output_head(c: Conversion, names: list[str], width: int) -> None:
    """Move an output head of one or two linear layers. If there are two, their shapes show which is first."""
    *hidden, last = (c.linear(name) for name in names)  # each is a pair (weight [in, out], bias)
    if hidden and hidden[0][0].shape != (width, len(last[0])):
        hidden, last = [last], hidden[0]
    for layer in hidden:
        c.put("head.W_in", *layer)
    c.put("unembed.W_U", *last)
