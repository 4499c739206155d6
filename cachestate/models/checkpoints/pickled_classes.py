"""Checking that the classes in a pickled `nn.Module` agree with cachestate's conversion of its weights.

The conversion recognises an architecture by its tensors' names, and describes it in a `Config`. Each submodule must be
a layer of that architecture or have no effect on inference, or else an error names it. A pickle does not hold the code
of the user's own classes. A class that has submodules or weights is assumed to use them as the recognised architecture
does. A class with neither must compute some function of its own, so it is refused unless its name is known.

The pickle is read without running code, so a module here is a record of its class name and attributes (`fields_of`). A
*part* is the module or a submodule, and its *prefix* is its path in the state dict, such as "blocks.0.mlp.".
"""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

from cachestate.models.checkpoints.modules import (
    MLP,
    activation_of,
    class_name,
    is_module,
    layer_settings,
    modules_of,
    norm_of,
    state_of,
)
from cachestate.models.checkpoints.settings import fields_of, qualified_name
from cachestate.models.checkpoints.small_gpts import ACTIVATION_OF
from cachestate.models.config import Config
from cachestate.util.errors import Error

LIBRARIES = "transformers.models.", "transformer_lens."  # these classes are trusted to match their library's config
WITHOUT_EFFECT = re.compile(r"\w*Dropout\w*|Identity|\w+Loss|HookPoint")
# torch's own classes that the conversion implements, apart from norms and activations.
TORCH_LAYERS = re.compile(
    r"(Parametrized|NonDynamicallyQuantizable)?Linear|(Parametrized)?Embedding|Module(List|Dict)?|Sequential"
    r"|Parameter(List|Dict)|MultiheadAttention|TransformerEncoder(Layer)?|ParametrizationList|_WeightNorm"
)
# Positional encodings, which are accepted because the tensors or the config describe them.
POSITION_CLASS = re.compile(r"Position|Rotary|RoPE", re.IGNORECASE)
ATTENTION = re.compile(r"att(n|ention)", re.IGNORECASE)
BLOCK_NUMBER = re.compile(r"\b(h|layers|blocks)\.\d+\.")
DROPOUT_NAME = re.compile(r"drop|hook")  # an nn.Identity under such a name does not replace an activation
KNOWN_HOOKS = re.compile(r"torch\.nn\.utils\.(weight_norm|prune)\.")  # the conversion folds these into weights
UNSUPPORTED_OPTIONS = "max_norm", "add_zero_attn"  # options of nn.Embedding and nn.MultiheadAttention


def attributes_of(module: Any) -> dict[str, Any]:
    """Return the numeric and string attributes of the submodules whose classes are the user's own."""
    user_parts = (
        part for part in modules_of(module).values() if not qualified_name(part).startswith(("torch.", *LIBRARIES))
    )
    items = (item for part in user_parts for item in fields_of(part).items())
    return {key: value for key, value in items if isinstance(key, str) and isinstance(value, int | float | str)}


def check_classes(module: Any, config: Config, settings: Mapping[str, Any]) -> None:
    """Raise if a submodule contradicts `config`, to which the module was converted, or is not implemented.

    This is for modules that do not come from `transformers`. `settings` are the hyperparameters that the user gave. If
    they include the kind of norm or its epsilon, the norms' classes are not compared with `config`.
    """
    _check_blocks_alike(module)
    _check_activations_between_maps(module)
    activations = {config.act_fn, config.head_act_fn}  # of the MLPs, and of a classification head
    for prefix, part in _parts_to_check(module).items():
        name, is_from_torch = class_name(part), qualified_name(part).startswith("torch.")
        if (norm := norm_of(part)) is not None:  # its kind, and its eps or None
            if not settings.keys() & {"normalization_type", "eps"} and (
                norm[0] != config.normalization_type or norm[1] not in (None, config.eps)
            ):
                _refuse(prefix, part, "differs in its kind or its eps from the model's other norms")
        elif (activation := activation_of(part)) is not None:
            is_attention = activation == "softmax" and ATTENTION.search(prefix)
            # `ACTIVATION_OF` resolves aliases, such as "swish" for "silu".
            if ACTIVATION_OF.get(activation, activation) not in activations and not is_attention:
                _refuse(prefix, part, "is not the activation of the model's MLPs or of its head")
        else:  # a class of the user's with "Norm" in its name is a norm that `norm_of` did not recognise
            is_supported = TORCH_LAYERS.fullmatch(name) if is_from_torch else "Norm" not in name and _is_container(part)
            if not is_supported:
                _refuse(prefix, part, "is not implemented")


def _check_blocks_alike(module: Any) -> None:
    """Raise if a layer's eps, number of heads or the like differs from block to block. A `Config` has only one."""
    first: dict[str, Any] = {}
    for prefix, part in modules_of(module).items():
        settings = layer_settings(part)
        if settings != (expected := first.setdefault(BLOCK_NUMBER.sub(r"\1.N.", prefix, count=1), settings)):
            key = min(key for key in settings.keys() | expected.keys() if settings.get(key) != expected.get(key))
            _refuse(prefix, part, f"differs from the first block's in its {key}")


def _check_activations_between_maps(module: Any) -> None:
    """Raise if an `nn.Sequential` of linear maps starts or ends with an activation, or an MLP's is an `nn.Identity`.

    Every supported architecture has its activations between two linear maps.
    """
    for prefix, part in modules_of(module).items():
        layers = {name: layer for name, layer in fields_of(part)["_modules"].items() if is_module(layer)}
        kinds = "".join(  # in order: L for a linear map, and A for an activation
            "L" if class_name(layer).endswith("Linear") else "A" * bool(activation_of(layer))
            for layer in layers.values()
        )
        if class_name(part) == "Sequential" and "L" in kinds and kinds.strip("A") != kinds:
            _refuse(prefix, part, "has an activation that is not between two linear maps")
        for name, layer in layers.items():  # `MLP` matches the prefix of a layer within an MLP
            in_activation_slot = kinds == "LL" and not DROPOUT_NAME.search(name) and MLP.search(f"{prefix}{name}.")
            if class_name(layer) == "Identity" and in_activation_slot:
                _refuse(f"{prefix}{name}.", layer, "stands where the MLP has its activation")


def check_against_rebuilt(module: Any, rebuilt: nn.Module) -> None:
    """Raise if a pickled model of `transformers` differs in its layers from `rebuilt`, built from its own config."""
    rebuilt_parts = modules_of(rebuilt)
    # The prefix of the `transformers` model, which the user's own classes may wrap.
    wrapper = next(prefix for prefix, part in modules_of(module).items() if "config" in fields_of(part))
    for prefix, part in modules_of(module).items():
        counterpart = rebuilt_parts.get(prefix.removeprefix(wrapper))
        if (norm := norm_of(part)) is not None and counterpart is not None and norm != norm_of(counterpart):
            _refuse(prefix, part, "is not the norm that the config gives")
    for prefix, part in _parts_to_check(module).items():
        counterpart = rebuilt_parts.get(prefix.removeprefix(wrapper))
        is_same = (  # a parametrization, such as weight norm, renames a layer's class and adds submodules to it
            class_name(part).removeprefix("Parametrized") == class_name(counterpart) or ".parametrizations." in prefix
        )
        is_same = is_same or (activation_of(part) is not None and activation_of(part) == activation_of(counterpart))
        if not is_same and len(prefix) > len(wrapper):  # the model itself and its wrappers are not compared
            _refuse(prefix, part, "is not the layer that the config gives")


def _parts_to_check(module: Any) -> dict[str, Any]:
    """Return the submodules whose class matters, by prefix. Raise if any has a hook or an unsupported option."""
    parts = modules_of(module)
    for prefix, part in parts.items():
        fields = fields_of(part)
        hooks = [
            hook for key in ("_forward_hooks", "_forward_pre_hooks") for hook in fields_of(fields.get(key)).values()
        ]
        if not all(KNOWN_HOOKS.match(qualified_name(hook)) for hook in hooks):
            _refuse(prefix, part, "has a hook, whose code is not in the file")
        for option in filter(fields.get, UNSUPPORTED_OPTIONS):
            _refuse(prefix, part, f"has the option {option}, which is not implemented")
    return {
        prefix: part
        for prefix, part in parts.items()
        if not qualified_name(part).startswith(LIBRARIES) and not WITHOUT_EFFECT.fullmatch(class_name(part))
    }


def _is_container(part: Any) -> bool:
    """Return whether a module has submodules or any tensor attribute, or is named like a positional encoding."""
    return bool(fields_of(part)["_modules"] or state_of(part, whole=True) or POSITION_CLASS.search(class_name(part)))


def _refuse(prefix: str, part: Any, problem: str) -> NoReturn:
    place = f"the layer {prefix.removesuffix('.')}" if prefix else "the module"
    raise Error(f"{place}, a {class_name(part)}, {problem}; give a Python file that defines `model`")
