"""Reading the tensors and settings (hyperparameters) of an `nn.Module`, whether it is in memory or in a pickle.

A pickled module is read without running its code, as a *record* of its class name and attributes, with no methods. So
these functions use only a module's class name (`qualified_name`) and attributes (`fields_of`), which both kinds have.
A module's *parts*, or layers, are itself and its submodules. A part's *prefix* is what `state_dict` puts before the
names of its tensors, such as "blocks.0.mlp.".
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from cachestate.models.checkpoints.settings import (
    EPS_KEYS,
    HEAD_COUNT_KEYS,
    POSITION_KEYS,
    ROTARY_BASE_KEYS,
    fields_of,
    first_of,
    flattened,
    nested_settings,
    qualified_name,
)
from cachestate.models.checkpoints.small_gpts import RMS_NORM_EPS
from cachestate.util.errors import LimitError

MAX_PARTS = 20_000  # a limit is needed because pickled modules may contain one another in a cycle
# Attributes that are taken as settings in whichever layer they are found: the usual names for the number of heads, a
# norm's epsilon, the context length and the rotary base, and torch's name for pre-norm.
LAYER_ATTRIBUTES = *HEAD_COUNT_KEYS, *EPS_KEYS, *POSITION_KEYS, *ROTARY_BASE_KEYS, "norm_first"
SWITCHES = "causal", "is_causal"  # also taken as settings, but only if they are booleans
MLP = re.compile(r"(^|\.)(mlp|feed_forward)\.\w+\.$")  # matches the prefix of a layer within an MLP
# Matches the name of a table of position embeddings.
POSITION_TABLE = re.compile(r"(^|[._])(pe|wpe|pos|positions?|positional)([._]|$)|posemb|posenc", re.IGNORECASE)


def is_module(thing: Any) -> bool:
    """Return whether this is an `nn.Module`, or the record of one."""
    fields = fields_of(thing)
    return not isinstance(thing, Mapping) and all(
        isinstance(fields.get(key), dict) for key in ("_modules", "_parameters")
    )


def parts_of(module: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the prefix and the attributes of the module and of each submodule, breadth first."""
    queue = [("", module)]
    for prefix, part in queue:
        if len(queue) > MAX_PARTS:
            raise LimitError(f"the module has more than {MAX_PARTS:,} parts, which is the limit")
        yield prefix, fields_of(part)
        inner = fields_of(part)["_modules"]
        queue += [(f"{prefix}{name}.", child) for name, child in inner.items() if is_module(child)]


def modules_of(module: Any) -> dict[str, Any]:
    """Return the module and each submodule, by prefix."""
    parts = ((prefix, fields["_modules"]) for prefix, fields in parts_of(module))
    return {"": module} | {
        f"{prefix}{name}.": part for prefix, inner in parts for name, part in inner.items() if is_module(part)
    }


def state_of(module: Any, whole: bool = False) -> dict[str, Tensor]:
    """Return what `state_dict` would, plus any position table that is a non-persistent buffer.

    With `whole`, also include all other buffers, and the tensors that are plain attributes.
    """
    state = {}
    for prefix, fields in parts_of(module):
        non_persistent = fields.get("_non_persistent_buffers_set")
        tensors = {**fields["_parameters"], **fields_of(fields.get("_buffers"))}
        if whole:  # skip an attribute `weight`, which weight norm and pruning compute from two stored tensors
            tensors |= {name: value for name, value in fields.items() if name != "weight" and name not in tensors}
        for name, tensor in tensors.items():
            is_kept = (
                whole
                or not (isinstance(non_persistent, set) and name in non_persistent)
                or POSITION_TABLE.search(f"{prefix}{name}")
            )
            if isinstance(tensor, Tensor) and is_kept:
                state[f"{prefix}{name}"] = tensor.detach()
    return state


def layer_settings(part: Any) -> dict[str, Any]:
    """Return the settings that one layer keeps as its own attributes."""
    fields = fields_of(part)
    settings = {key: fields[key] for key in LAYER_ATTRIBUTES if isinstance(fields.get(key), int | float)}
    settings |= {key: fields[key] for key in SWITCHES if type(fields.get(key)) is bool}
    if "norm_first" in settings:  # an nn.TransformerEncoderLayer
        function = fields.get("activation", fields["_modules"].get("activation"))
        settings |= {"activation": name} if (name := activation_of(function)) else {}
    return settings


def settings_of(module: Any) -> dict[str, Any]:
    """Return a module's settings: the fields of its Hugging Face or TransformerLens config, if it has one.

    Otherwise they are collected from the layers' attributes and classes, and from any config objects that the layers
    hold (`nested_settings`). Where layers disagree, the outermost one wins; but the activation is the last MLP's.
    """
    settings: dict[str, Any] = {}
    for prefix, part in modules_of(module).items():
        fields = fields_of(part)
        config = fields.get("config", fields.get("cfg"))
        if qualified_name(config).startswith(("transformers.", "transformer_lens.")):
            return flattened(config)  # its fields, merged with those of the configs nested in it
        layer = layer_settings(part)
        if (norm := norm_of(part)) is not None:
            kind, eps = norm
            layer |= {"normalization_type": kind} | ({} if eps is None else {"eps": eps})
        settings = layer | nested_settings(fields) | settings
        if MLP.search(prefix) and (name := activation_of(part)):
            settings["activation_function"] = name
    return settings


def class_name(thing: Any) -> str:
    """Return the name of a class, of a function or of an object's class, without the module."""
    return qualified_name(thing).rpartition(".")[2]


def activation_of(function: Any) -> str | None:
    """Return a name such as "relu" for one of torch's activations or a class named like one; otherwise None."""
    kind, name = qualified_name(function), class_name(function).lower().removesuffix("activation")
    is_layer = is_module(function)
    if fields_of(function).get("approximate") == "tanh" or name in ("newgelu", "gelutanh", "pytorchgelutanh"):
        return "gelu_new"  # Hugging Face's name for the tanh approximation of GELU
    is_from_torch = kind.startswith("torch.nn.modules.activation.") if is_layer else kind.startswith("torch.")
    return (
        name if (is_from_torch and name != "multiheadattention") or name in ("gelu", "relu", "silu", "swish") else None
    )


def norm_of(part: Any) -> tuple[str, float | None] | None:
    """Return ("LN" or "RMS", epsilon) for a class whose name ends in LayerNorm or RMSNorm; otherwise None."""
    name, fields = class_name(part), fields_of(part)
    if not (match := re.search(r"(RMS|Layer)Norm$", name)):
        return None
    eps = first_of(fields, ("eps", "variance_epsilon", "epsilon"))
    if eps is None and qualified_name(part).startswith("torch."):  # nn.RMSNorm's default
        eps = RMS_NORM_EPS
    return "RMS" if match[1] == "RMS" else "LN", eps
