"""The tensors and the settings of a module, whether it is live or a record from a pickle."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from cachestate.base.errors import LimitError
from cachestate.transformer.checkpoints.settings import (
    EPS,
    HEADS,
    POSITIONS,
    ROTARY_BASE,
    fields_of,
    flattened,
    held_in,
    kind_of,
)

MAX_PARTS = 20_000  # a pickle's modules may hold one another without end
OF_LAYERS = *HEADS, *EPS, *POSITIONS, *ROTARY_BASE, "norm_first"  # attributes that mean the same in any layer
MLP = re.compile(r"(^|\.)(mlp|feed_forward)\.$")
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


def state_of(module: Any) -> dict[str, Tensor]:
    """As `state_dict` gives it, and with a table of positions that it would leave out."""
    state = {}
    for prefix, fields in parts_of(module):
        passing = fields.get("_non_persistent_buffers_set")
        for name, tensor in {**fields["_parameters"], **fields_of(fields.get("_buffers"))}.items():
            is_kept = not (isinstance(passing, set) and name in passing) or POSITION_TABLE.search(f"{prefix}{name}")
            if isinstance(tensor, Tensor) and is_kept:
                state[f"{prefix}{name}"] = tensor.detach()
    return state


def settings_of(module: Any) -> dict[str, Any]:
    """Its config object's, and what its layers keep for themselves."""
    found: dict[str, Any] = {}
    for prefix, fields in parts_of(module):
        config = fields.get("config", fields.get("cfg"))
        if kind_of(config).startswith(("transformers.", "transformer_lens.")):
            return flattened(config)
        own = {key: fields[key] for key in OF_LAYERS if isinstance(fields.get(key), int | float)}
        if "norm_first" in own:  # an nn.TransformerEncoderLayer
            own |= _activation(fields.get("activation", fields["_modules"].get("activation")))
        found = own | held_in(fields) | found
        for part in fields["_modules"].values() if MLP.search(prefix) else ():
            if kind_of(part).startswith("torch.nn.modules.activation."):
                found["activation_function"] = _activation(part)["activation"]
    return found


def _activation(function: Any) -> dict[str, str]:
    """Nothing for one that is not torch's own."""
    kind = kind_of(function)
    name = "gelu_new" if fields_of(function).get("approximate") == "tanh" else kind.rpartition(".")[2].lower()
    return {"activation": name} if kind.startswith("torch.") else {}
