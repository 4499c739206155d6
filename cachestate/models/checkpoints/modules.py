"""The tensors and the settings of a module, whether it is live or a record from a pickle."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from cachestate.models.checkpoints.settings import (
    EPS,
    HEADS,
    POSITIONS,
    ROTARY_BASE,
    fields_of,
    first_of,
    flattened,
    held_in,
    kind_of,
)
from cachestate.models.checkpoints.small_gpts import RMS_NORM_EPS
from cachestate.util.errors import LimitError

MAX_PARTS = 20_000  # a pickle's modules may hold one another without end
OF_LAYERS = *HEADS, *EPS, *POSITIONS, *ROTARY_BASE, "norm_first"  # attributes that mean the same in any layer
SWITCHES = "causal", "is_causal"  # and those that do if they are booleans
MLP = re.compile(r"(^|\.)(mlp|feed_forward)\.\w+\.$")  # the prefix of one of its layers
POSITION_TABLE = re.compile(r"(^|[._])(pe|wpe|pos|positions?|positional)([._]|$)|posemb|posenc", re.IGNORECASE)


def is_module(thing: Any) -> bool:
    fields = fields_of(thing)
    return not isinstance(thing, Mapping) and all(
        isinstance(fields.get(key), dict) for key in ("_modules", "_parameters")
    )


def parts_of(module: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The prefix and the fields of the module and of each one within it, outermost first."""
    waiting = [("", module)]
    for prefix, part in waiting:
        if len(waiting) > MAX_PARTS:
            raise LimitError(f"the module has more than {MAX_PARTS:,} parts, which is the limit")
        yield prefix, fields_of(part)
        inner = fields_of(part)["_modules"]
        waiting += [(f"{prefix}{name}.", child) for name, child in inner.items() if is_module(child)]


def modules_of(module: Any) -> dict[str, Any]:
    """The module and each one within it, by prefix."""
    parts = ((prefix, fields["_modules"]) for prefix, fields in parts_of(module))
    return {"": module} | {
        f"{prefix}{name}.": part for prefix, inner in parts for name, part in inner.items() if is_module(part)
    }


def state_of(module: Any, whole: bool = False) -> dict[str, Tensor]:
    """As `state_dict` gives it, and with a table of positions that it would leave out.

    The `whole` state also has every other buffer, and the tensors that are plain attributes.
    """
    state = {}
    for prefix, fields in parts_of(module):
        passing = fields.get("_non_persistent_buffers_set")
        tensors = {**fields["_parameters"], **fields_of(fields.get("_buffers"))}
        if whole:  # a weight that is computed from two others is an attribute too
            tensors |= {name: value for name, value in fields.items() if name != "weight" and name not in tensors}
        for name, tensor in tensors.items():
            is_kept = (
                whole or not (isinstance(passing, set) and name in passing) or POSITION_TABLE.search(f"{prefix}{name}")
            )
            if isinstance(tensor, Tensor) and is_kept:
                state[f"{prefix}{name}"] = tensor.detach()
    return state


def layer_settings(part: Any) -> dict[str, Any]:
    """What one layer keeps for itself."""
    fields = fields_of(part)
    own = {key: fields[key] for key in OF_LAYERS if isinstance(fields.get(key), int | float)}
    own |= {key: fields[key] for key in SWITCHES if type(fields.get(key)) is bool}
    if "norm_first" in own:  # an nn.TransformerEncoderLayer
        function = fields.get("activation", fields["_modules"].get("activation"))
        own |= {"activation": name} if (name := activation_of(function)) else {}
    return own


def settings_of(module: Any) -> dict[str, Any]:
    """Its config object's, and what its layers keep for themselves."""
    found: dict[str, Any] = {}
    for prefix, part in modules_of(module).items():
        fields = fields_of(part)
        config = fields.get("config", fields.get("cfg"))
        if kind_of(config).startswith(("transformers.", "transformer_lens.")):
            return flattened(config)
        own = layer_settings(part)
        if (norm := norm_of(part)) is not None:
            own |= {"normalization_type": norm[0]} | ({} if norm[1] is None else {"eps": norm[1]})
        found = own | held_in(fields) | found
        if MLP.search(prefix) and (name := activation_of(part)):
            found["activation_function"] = name
    return found


def class_name(thing: Any) -> str:
    return kind_of(thing).rpartition(".")[2]


def activation_of(function: Any) -> str | None:
    """Our name for one of torch's activations, or for a class that is called like one. None for anything else."""
    kind, name = kind_of(function), class_name(function).lower().removesuffix("activation")
    is_layer = is_module(function)
    if fields_of(function).get("approximate") == "tanh" or name in ("newgelu", "gelutanh", "pytorchgelutanh"):
        return "gelu_new"
    is_torchs = kind.startswith("torch.nn.modules.activation.") if is_layer else kind.startswith("torch.")
    return name if (is_torchs and name != "multiheadattention") or name in ("gelu", "relu", "silu", "swish") else None


def norm_of(part: Any) -> tuple[str, float | None] | None:
    """The kind and the epsilon of a LayerNorm or an RMSNorm, torch's own or one that is called so."""
    name, fields = class_name(part), fields_of(part)
    if not (found := re.search(r"(RMS|Layer)Norm$", name)):
        return None
    eps = first_of(fields, ("eps", "variance_epsilon", "epsilon"))
    if eps is None and kind_of(part).startswith("torch."):  # nn.RMSNorm's default
        eps = RMS_NORM_EPS
    return "RMS" if found[1] == "RMS" else "LN", eps
