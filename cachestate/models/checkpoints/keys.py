"""Checking that no setting of a checkpoint is silently ignored when it is converted to cachestate's model.

The *settings* are the checkpoint's hyperparameters, merged with those that the user passed as `config=`, and a *key* is
the name of one. A key passes if the converter reads it, its name shows it to be harmless, or its value is the one that
a standard transformer has. Any other key is an error if it is likely to change the logits or the user gave it. If not,
it gets only a warning, since a checkpoint also holds the settings of its training run, under arbitrary names.
"""

import json
import re
from collections.abc import Collection

from torch import Tensor

from cachestate.models.checkpoints.settings import Settings
from cachestate.util.errors import Error, warn

# Keys that belong to the training run, the data or the hardware.
TRAINING_KEY = re.compile(
    r"(^|[_-])(lr|learning|optim\w*|adam\w*|batch\w*|epochs?|iters?|steps?|decay|momentum|beta\w*|warmup|schedul\w+"
    r"|grad\w*|loss\w*|seed|train(ing|er)?|test|val|eval\w*|data\w*|process|task|name|notes?|logs?|logg\w+|save|print"
    r"|wandb|path|folder|workers|verbose|samples|examples|patience|\w*drop(out)?|version|vocab|alphabet|init\w*|device"
    r"|dtype|precision|amp|cuda|gpus?|compile|shuffle|resume|debug|checkpoint\w*|ckpt|ema|acc(uracy)?|flash|cache"
    r"|tokenizer\w*)(_|$)|_token_id$|^(out|output|run)_dir$|^_"
)
# Keys whose values can be read off the tensors' shapes. `layouts.check_sizes` compares the common ones with those.
SHAPE_KEY = re.compile(
    r"(d|n|num)_(\w+_)?(model|embd|emb\w*|mlp|ff\w*|hid\w*|inner|heads?|layers?|blocks?|classes|labels|outputs?|tokens?"
    r"|params|devices|rep|positions|ctx)|(\w+_)?(emb\w*|mlp|hidden|ff\w*|model|head|intermediate|block|context|output)"
    r"_(dim|size|ratio|width|mult\w*|len\w*)|dim(_feedforward)?|width|depth|layers|heads|multiple_of|n?(hid|layers|token)"
    r"|(max_)?(seq_)?len(gth)?|(use_|(qkv|mlp|attn|attention)_)?bias|tie_\w+|weight_tying|model_(type|args)|layer_id\w*"
)
# Keys that name a part of a network, and so may change the logits.
NETWORK_KEY = re.compile(
    r"att(n|ention)|rope|rotary|alibi|norm|mlp|emb|head|layer|scal|cap(ping)?$|clip|clamp|window|chunk|expert|bias|qk"
    r"|(^|_)(pos|act|eps|read)|logit|resid|nonlin|quant|bit$|gate|glu|mask|causal|pool|parallel|loop|recur|temperature"
    r"|softmax|shift|sink"
)
# Keys that are on in a standard transformer, so turning them off matters. Any other has no effect if false or empty.
USUALLY_ON = re.compile(
    r"(is_|use_)?(causal\w*|scale_attn_weights|pos(ition\w*)?(_\w+)?|residual\w*|mask|(layer_?)?norm"
    r"|norm_first|(pre|final)_?(norm|ln)|scale_(attn|attention|scores|qk)|ln|mlp|ffn|attn|attention|softmax)"
)


def is_harmless(key: str) -> bool:
    """Return whether the key names a training setting, or something that the tensors' shapes already show."""
    return bool(TRAINING_KEY.search(key) or SHAPE_KEY.fullmatch(key))


def check_keys(kind: str, settings: Settings, read: Collection[str], explicit: Collection[str]) -> None:
    """Raise or warn about the settings that were not read and may change the logits.

    Such a key is an error if the user gave it, it is set to True, or it names a part of a network. Any other is assumed
    to be a training setting, and gets a warning.

    Args:
        kind: The name of the architecture, for messages.
        settings: All settings of the checkpoint.
        read: The keys that the converter reads.
        explicit: The keys that the user gave.
    """
    unread = [key for key, value in settings.items() if key not in read and _is_in_effect(key, value)]
    refuse_keys(kind, [key for key in unread if key in explicit or settings[key] is True or NETWORK_KEY.search(key)])
    if unread:
        warn(f"{kind} has no option {', '.join(unread)}; if your own code reads it, the logits will differ")


def check_attributes(kind: str, attributes: Settings, read: Collection[str]) -> None:
    """Raise if an attribute of a pickled module was not `read`, has a non-standard value, and names a network part.

    Other attributes get no warning, since most are the module's own bookkeeping.
    """
    unread = [key for key, value in attributes.items() if key not in read and _is_in_effect(key, value)]
    refuse_keys(kind, [key for key in unread if NETWORK_KEY.search(key)])


def _is_in_effect(key: str, value: object) -> bool:
    """Return whether this key, at this value, may make the model differ from a standard transformer."""
    if value is None or isinstance(value, Tensor) or is_harmless(key):
        return False
    is_off = isinstance(value, bool | int | float | str | list | tuple | dict) and not value
    return not is_off or USUALLY_ON.fullmatch(key) is not None


def refuse_keys(kind: str, keys: Collection[str]) -> None:
    """Raise an error that says that these keys are not implemented, unless there are none."""
    if keys:
        raise Error(
            f"for {kind}, the option {', '.join(keys)} is not implemented; if it changes no logit, turn it off with "
            f"`config='{json.dumps(dict.fromkeys(keys))}'`, and else give a Python file that defines `model`"
        )
