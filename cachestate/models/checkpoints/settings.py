"""What the tensors cannot tell: from `--config`, from the checkpoint, or from a file beside it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cachestate.automata.formats.json_file import parse
from cachestate.models.checkpoints.pickles import Record
from cachestate.util.errors import Error
from cachestate.util.files import naming, read_text

Settings = Mapping[str, Any]

# Keys under which checkpoints, configs and modules keep the model's settings. Of two, the later is believed.
HOLDERS = (
    "args", "hparams", "_hparams", "hyper_parameters", "params", "config", "cfg", "model", "model_config",
    "model_cfg", "model_args",
)  # fmt: skip
MAX_DEPTH = 4  # of holders within holders; a pickle may hold itself
# One setting under the names that libraries give it.
HEADS = "n_heads", "n_head", "num_heads", "nhead", "num_attention_heads"
POSITIONS = "max_seq_len", "n_ctx", "block_size", "max_position_embeddings", "max_len"
EPS = "norm_eps", "layer_norm_eps", "rms_norm_eps", "layer_norm_epsilon", "eps"
ROTARY_BASE = "rope_base", "rope_theta", "rotary_base"
ACTIVATION = "activation_function", "activation", "act_fn", "hidden_act"
NORM = "normalization_type", "norm_type"
DIRECTION = "is_causal", "causal", "attention_dir"
NORM_NAMES = {"ln": "LN", "layernorm": "LN", "rms": "RMS", "rmsnorm": "RMS"}
OPTIMISER = {"lr", "learning_rate", "betas", "weight_decay"}
ANY_NUMBER = "N"


class Missing(Error):
    """A setting that the tensors cannot tell is not given."""


def read_config(config: Any) -> dict[str, Any]:
    """`--config`: JSON text, a JSON file, a dictionary, or a library's own config object."""
    if config is None:
        return {}
    if isinstance(config, str) and config.lstrip().startswith("{"):
        with naming("`config=`"):
            return flattened(parse(config))
    if isinstance(config, str | os.PathLike):
        return flattened(read_json(Path(config)))
    if not isinstance(config, Mapping) and not hasattr(config, "__dict__"):
        raise Error(f"config must be a dictionary, JSON text or a JSON file, not a {type(config).__name__}")
    return flattened(config)


def read_json(path: Path) -> dict[str, Any]:
    with naming(path.name):
        if not isinstance(content := parse(read_text(path)), dict):
            raise Error("the file must hold a JSON object")
        return content


def fields_of(thing: Any) -> Mapping[Any, Any]:
    """Of a dictionary, of an object in a pickle, or of a live one."""
    if isinstance(thing, Record):
        return thing.fields
    return thing if isinstance(thing, Mapping) else getattr(thing, "__dict__", {})


def kind_of(thing: Any) -> str:
    """The full name of an object's class, or of a function."""
    if isinstance(thing, Record) or (isinstance(thing, type) and issubclass(thing, Record)):
        return thing.kind
    named = thing if hasattr(thing, "__name__") else type(thing)
    return f"{getattr(named, '__module__', '')}.{named.__name__}"


def flattened(holder: Any, depth: int = MAX_DEPTH) -> dict[str, Any]:
    """Its own fields, and those of the holders within it."""
    fields = fields_of(holder)
    found = {key: value for key, value in fields.items() if isinstance(key, str) and key not in HOLDERS}
    if OPTIMISER & set(found) and "normalization_type" not in found:
        found.pop("eps", None)  # the optimiser's
    if (kind := kind_of(holder)).startswith("transformers.models."):  # its model_type belongs to the class
        found["model_type"] = kind.split(".")[2]
    return found | held_in(fields, depth)


def held_in(fields: Mapping[Any, Any], depth: int = MAX_DEPTH) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key in HOLDERS if depth else ():
        inner = fields_of(fields.get(key))
        is_module = "_modules" in inner
        is_state = any(hasattr(value, "shape") and "." in str(name) for name, value in inner.items())
        if inner and not is_module and not is_state:
            found |= flattened(fields[key], depth - 1)
    return found


def first_of(settings: Settings, names: tuple[str, ...], default: Any = None) -> Any:
    return next((settings[name] for name in names if settings.get(name) is not None), default)


def demand(settings: Settings, kind: str, **examples: Any) -> None:
    """Asks at once for all that is missing. A number of heads may go by any of its names."""

    def is_given(key: str) -> bool:
        if examples[key] is None:  # for which null is an answer
            return key in settings
        return first_of(settings, HEADS if key in HEADS else (key,)) is not None

    missing = {key: example for key, example in examples.items() if not is_given(key)}
    if missing:
        example = json.dumps(missing).replace(f'"{ANY_NUMBER}"', ANY_NUMBER)
        raise Missing(
            f"the tensors are those of {kind}, but do not tell {', '.join(missing)}; "
            f"give your model's own values as in `config='{example}'`"
        )


def count_heads(settings: Settings, kind: str, key: str, width: int) -> int:
    """`key` is the library's own name for their number, and `width` is that of all heads' queries together."""
    demand(settings, kind, **{key: ANY_NUMBER})
    heads = first_of(settings, (key, *HEADS))
    if type(heads) is not int:
        raise Error(f"the config gives {key} = {heads!r}, which is not a whole number; correct it")
    if heads < 1 or width % heads:
        raise Error(
            f"the config gives {key} = {heads!r}, which does not divide the tensors' sizes ({width}); correct it"
        )
    return heads


def common_options(settings: Settings) -> dict[str, Any]:
    """The keys of our config for the options that forks of the small layouts change, and that no tensor shows."""
    found = {"eps": first_of(settings, EPS), "window_size": settings.get("sliding_window")}
    if (norm := first_of(settings, NORM)) is not None:
        found["normalization_type"] = NORM_NAMES.get(str(norm).lower().replace("_", ""), norm)
    if (direction := first_of(settings, DIRECTION)) is not None:
        found["attention_dir"] = ("bidirectional", "causal")[direction] if type(direction) is bool else direction
    if settings.get("positional_embedding_type") == "none":
        found["positional_embedding_type"] = "none"
    return {key: value for key, value in found.items() if value is not None}
