"""Reading a model's settings: the hyperparameters, such as the number of heads, that its tensors do not show.

They come from the user's `config=` argument, from the checkpoint, or from a JSON file beside it. A *config* here is any
dictionary or object that holds settings. Nested configs are flattened into one dictionary, in which a setting may go by
any of the names that libraries give it. `Config`, in contrast, is cachestate's own record of a model, with fixed names.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cachestate.automata.formats.json_file import parse
from cachestate.models.checkpoints.pickles import Record
from cachestate.util.errors import Error
from cachestate.util.files import errors_prefixed_with, read_text

Settings = Mapping[str, Any]

# Keys under which checkpoints, configs and modules keep the model's settings. A later key overrides an earlier one.
NESTING_KEYS = (
    "args", "hparams", "_hparams", "hyper_parameters", "params", "config", "cfg", "model", "model_config",
    "model_cfg", "model_args",
)  # fmt: skip
MAX_DEPTH = 4  # levels of nested configs; a pickled object may contain itself
# Each tuple lists the names that libraries give to one setting.
HEAD_COUNT_KEYS = "n_heads", "n_head", "num_heads", "nhead", "num_attention_heads"
POSITION_KEYS = "max_seq_len", "n_ctx", "block_size", "max_position_embeddings", "max_len"
EPS_KEYS = "norm_eps", "layer_norm_eps", "rms_norm_eps", "layer_norm_epsilon", "eps"
ROTARY_BASE_KEYS = "rope_base", "rope_theta", "rotary_base"
ACTIVATION_KEYS = "activation_function", "activation", "act_fn", "hidden_act"
NORM_KEYS = "normalization_type", "norm_type"
DIRECTION_KEYS = "is_causal", "causal", "attention_dir"
NORM_NAMES = {"ln": "LN", "layernorm": "LN", "rms": "RMS", "rmsnorm": "RMS"}
OPTIMISER_KEYS = {"lr", "learning_rate", "betas", "weight_decay"}  # these show that a config describes an optimiser
ANY_NUMBER = "N"  # a placeholder for a number in an error message's example config


class MissingSetting(Error):
    """A setting is needed that was not given and cannot be inferred from the tensors."""


def read_config(config: Any) -> dict[str, Any]:
    """Return the flattened settings of `config=`: JSON text, a JSON file, a dictionary or a config object."""
    if config is None:
        return {}
    if isinstance(config, str) and config.lstrip().startswith("{"):
        with errors_prefixed_with("`config=`"):
            return flattened(parse(config))
    if isinstance(config, str | os.PathLike):
        return flattened(read_json(Path(config)))
    if not isinstance(config, Mapping) and not hasattr(config, "__dict__"):
        raise Error(f"config must be a dictionary, JSON text or a JSON file, not a {type(config).__name__}")
    return flattened(config)


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file."""
    with errors_prefixed_with(path.name):
        if not isinstance(content := parse(read_text(path)), dict):
            raise Error("the file must hold a JSON object")
        return content


def fields_of(thing: Any) -> Mapping[Any, Any]:
    """Return a dictionary's entries or an object's attributes.

    A `Record` holds the attributes of a pickled object that was read without importing its class.
    """
    if isinstance(thing, Record):
        return thing.fields
    return thing if isinstance(thing, Mapping) else getattr(thing, "__dict__", {})


def qualified_name(thing: Any) -> str:
    """Return "module.name" of a class or a function, or of any other object's class. A `Record` has it as `kind`."""
    if isinstance(thing, Record) or (isinstance(thing, type) and issubclass(thing, Record)):
        return thing.kind
    named = thing if hasattr(thing, "__name__") else type(thing)
    return f"{getattr(named, '__module__', '')}.{named.__name__}"


def flattened(config: Any, depth: int = MAX_DEPTH) -> dict[str, Any]:
    """Return the fields of a config, merged with those of the configs that are nested in it."""
    fields = fields_of(config)
    settings = {key: value for key, value in fields.items() if isinstance(key, str) and key not in NESTING_KEYS}
    # A config that has `normalization_type`, as TransformerLens's does, describes a model whatever else it holds.
    if OPTIMISER_KEYS & set(settings) and "normalization_type" not in settings:
        settings.pop("eps", None)  # this eps is the optimiser's, not a norm's
    if (kind := qualified_name(config)).startswith("transformers.models."):  # model_type is a class attribute
        settings["model_type"] = kind.split(".")[2]
    return settings | nested_settings(fields, depth)


def nested_settings(fields: Mapping[Any, Any], depth: int = MAX_DEPTH) -> dict[str, Any]:
    """Return the merged settings under the `NESTING_KEYS`, skipping torch modules and state dicts."""
    settings: dict[str, Any] = {}
    for key in NESTING_KEYS if depth else ():
        inner = fields_of(fields.get(key))
        is_module = "_modules" in inner
        is_state_dict = any(hasattr(value, "shape") and "." in str(name) for name, value in inner.items())
        if inner and not is_module and not is_state_dict:
            settings |= flattened(fields[key], depth - 1)
    return settings


def first_of(settings: Settings, names: tuple[str, ...], default: Any = None) -> Any:
    """Return the value of the first of these keys that is set and is not None, or else the default."""
    return next((settings[name] for name in names if settings.get(name) is not None), default)


def require_settings(settings: Settings, kind: str, **examples: Any) -> None:
    """Check that the settings give each key of `examples`. The number of heads may go by any of its names.

    Args:
        settings: The settings to check.
        kind: The name of the architecture, for the message.
        **examples: An example value for each required key, for the message. A key whose example is None counts as
            given even if the settings set it to None.

    Raises:
        MissingSetting: If any are missing. The message lists them all.
    """

    def is_given(key: str) -> bool:
        if examples[key] is None:  # None is a valid value for this key
            return key in settings
        return first_of(settings, HEAD_COUNT_KEYS if key in HEAD_COUNT_KEYS else (key,)) is not None

    missing = {key: example for key, example in examples.items() if not is_given(key)}
    if missing:
        example = json.dumps(missing).replace(f'"{ANY_NUMBER}"', ANY_NUMBER)
        raise MissingSetting(
            f"the tensors are those of {kind}, but do not tell {', '.join(missing)}; "
            f"give your model's own values as in `config='{example}'`"
        )


def count_heads(settings: Settings, kind: str, key: str, width: int) -> int:
    """Return the number of attention heads, after checking that it is given and divides `width`.

    Args:
        settings: The model's settings.
        kind: The name of the architecture, for messages.
        key: That architecture's usual name for the number of heads.
        width: The total width of all heads' queries.
    """
    require_settings(settings, kind, **{key: ANY_NUMBER})
    heads = first_of(settings, (key, *HEAD_COUNT_KEYS))
    if type(heads) is not int:
        raise Error(f"the config gives {key} = {heads!r}, which is not a whole number; correct it")
    if heads < 1 or width % heads:
        raise Error(
            f"the config gives {key} = {heads!r}, which does not divide the tensors' sizes ({width}); correct it"
        )
    return heads


def common_options(settings: Settings) -> dict[str, Any]:
    """Return the `Config` entries for the settings that any architecture may vary: norms, masking and positions."""
    options = {"eps": first_of(settings, EPS_KEYS), "window_size": settings.get("sliding_window")}
    if (norm := first_of(settings, NORM_KEYS)) is not None:
        options["normalization_type"] = NORM_NAMES.get(str(norm).lower().replace("_", ""), norm)
    if (direction := first_of(settings, DIRECTION_KEYS)) is not None:
        options["attention_dir"] = ("bidirectional", "causal")[direction] if type(direction) is bool else direction
    if settings.get("positional_embedding_type") == "none":
        options["positional_embedding_type"] = "none"
    return {key: value for key, value in options.items() if value is not None}
