"""Each key of a config is read, known to be harmless, or refused by name.

A checkpoint also holds the settings of its training run, under any names. So a key that no layout reads is judged by
its name and its value, and more strictly if the user gave it with `--config`.
"""

import json
import re
from collections.abc import Collection

from torch import Tensor

from cachestate.models.checkpoints.settings import Settings
from cachestate.util.errors import Error, warn

OF_TRAINING = re.compile(
    r"(^|[_-])(lr|learning|optim\w*|adam\w*|batch\w*|epochs?|iters?|steps?|decay|momentum|beta\w*|warmup|schedul\w+"
    r"|grad\w*|loss\w*|seed|train(ing|er)?|test|val|eval\w*|data\w*|process|task|name|notes?|logs?|logg\w+|save|print"
    r"|wandb|path|folder|workers|verbose|samples|examples|patience|\w*drop(out)?|version|vocab|alphabet|init\w*|device"
    r"|dtype|precision|amp|cuda|gpus?|compile|shuffle|resume|debug|checkpoint\w*|ckpt|ema|acc(uracy)?|flash|cache"
    r"|tokenizer\w*)(_|$)|_token_id$|^(out|output|run)_dir$|^_"
)
# The tensors show these, and `layouts.py` holds the usual ones against their shapes.
OF_SHAPES = re.compile(
    r"(d|n|num)_(\w+_)?(model|embd|emb\w*|mlp|ff\w*|hid\w*|inner|heads?|layers?|blocks?|classes|labels|outputs?|tokens?"
    r"|params|devices|rep|positions|ctx)|(\w+_)?(emb\w*|mlp|hidden|ff\w*|model|head|intermediate|block|context|output)"
    r"_(dim|size|ratio|width|mult\w*|len\w*)|dim(_feedforward)?|width|depth|layers|heads|multiple_of|n?(hid|layers|token)"
    r"|(max_)?(seq_)?len(gth)?|(use_|(qkv|mlp|attn|attention)_)?bias|tie_\w+|weight_tying|model_(type|args)|layer_id\w*"
)
OF_NETWORK = re.compile(
    r"att(n|ention)|rope|rotary|alibi|norm|mlp|emb|head|layer|scal|cap(ping)?$|clip|clamp|window|chunk|expert|bias|qk"
    r"|(^|_)(pos|act|eps|read)|logit|resid|nonlin|quant|bit$|gate|glu|mask|causal|pool|parallel|loop|recur|temperature"
    r"|softmax|shift|sink"
)
# Other options change nothing when they are off. These are on in the usual model.
USUALLY_ON = re.compile(
    r"(is_|use_)?(causal\w*|scale_attn_weights|pos(ition\w*)?(_\w+)?|residual\w*|mask|(layer_?)?norm"
    r"|norm_first|(pre|final)_?(norm|ln)|scale_(attn|attention|scores|qk)|ln|mlp|ffn|attn|attention|softmax)"
)


def is_harmless(key: str) -> bool:
    return bool(OF_TRAINING.search(key) or OF_SHAPES.fullmatch(key))


def check_keys(kind: str, settings: Settings, read: Collection[str], explicit: Collection[str]) -> None:
    """Refuse the keys that are not `read` and may change the logits. A key that is not `explicit`, is no switch and
    names no part of a network is taken for the trainer's, with a warning.
    """
    unread = [key for key, value in settings.items() if key not in read and _is_in_effect(key, value)]
    refuse(kind, [key for key in unread if key in explicit or settings[key] is True or OF_NETWORK.search(key)])
    if unread:
        warn(f"{kind} has no option {', '.join(unread)}; if your own code reads it, the logits will differ")


def check_attributes(kind: str, attributes: Settings, read: Collection[str]) -> None:
    """The same for the attributes of a pickled module, most of which are its own bookkeeping."""
    unread = [key for key, value in attributes.items() if key not in read and _is_in_effect(key, value)]
    refuse(kind, [key for key in unread if OF_NETWORK.search(key)])


def _is_in_effect(key: str, value: object) -> bool:
    if value is None or isinstance(value, Tensor) or is_harmless(key):
        return False
    is_off = isinstance(value, bool | int | float | str | list | tuple | dict) and not value
    return not is_off or USUALLY_ON.fullmatch(key) is not None


def refuse(kind: str, keys: Collection[str]) -> None:
    if keys:
        raise Error(
            f"for {kind}, the option {', '.join(keys)} is not implemented; if it changes no logit, turn it off with "
            f"`config='{json.dumps(dict.fromkeys(keys))}'`, and else give a Python file that defines `model`"
        )
