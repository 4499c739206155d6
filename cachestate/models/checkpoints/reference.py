"""Checks weights that came without their code against a few logits that the user's own code gave.

A state dict does not show the forward pass, so a fork of nanoGPT with another activation looks like nanoGPT itself. The
logits of a single input tell the two apart. The user passes them under the key "reference" of `config=`, the
option that gives whatever a state dict does not show.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from cachestate.models.black_box import BlackBox
from cachestate.models.config import ACTIVATION_NAMES
from cachestate.models.conversion_check import ReferenceLogits
from cachestate.models.model import config_of, origin_of
from cachestate.models.transformer import Transformer
from cachestate.util.errors import Error

KEY = "reference"
# The error message for a malformed reference.
FORM = f'"{KEY}" needs "tokens", ids [input, position], and "logits", the numbers that your model returns for them'


def matched_to(model: Transformer | BlackBox, reference: Any, keeps_activation: bool) -> Transformer:
    """Return the model with the activation under which it comes closest to the reference logits.

    Raises:
        Error: If it misses them by more than rounding under every activation, or under its own if `keeps_activation`.
    """
    # A model has a `conversion_error`, its largest difference in logits, once it has been compared with its own code.
    if not isinstance(model, Transformer) or origin_of(model).conversion_error is not None:
        raise Error(f'"{KEY}" is for weights that come without their code, and this model has its code; leave it out')
    config, logits = config_of(model), _read(reference, model)
    activations = dict.fromkeys([config.act_fn, *(() if keeps_activation else ACTIVATION_NAMES)])
    checks = {name: logits.compare(replace(config, act_fn=name), model.weights) for name in activations}
    best = min(checks, key=lambda name: checks[name].gap)  # `gap` is the largest difference in logits
    if not checks[best].holds:  # rounding does not explain the gap
        tried = f"the activation {config.act_fn}" if keeps_activation else "any activation"
        raise Error(
            f"read as {origin_of(model).kind} with {tried}, the weights miss the reference logits by "
            f"{checks[best].gap:.3g}; correct the config, or give a Python file that defines `model`"
        )
    origin = replace(origin_of(model), conversion_error=checks[best].gap)
    return Transformer(replace(config, act_fn=best), model.weights, origin)


def _read(reference: Any, model: Transformer) -> ReferenceLogits:
    """Return the user's logits. They may be one row for each position, or a single row for each whole input."""
    if not isinstance(reference, Mapping):
        raise Error(FORM)
    try:
        tokens = torch.atleast_2d(torch.as_tensor(reference["tokens"])).cpu()
        logits = torch.as_tensor(reference["logits"], dtype=torch.float64).detach().cpu()
        logits = logits.reshape(len(tokens), -1, model.weights["unembed.W_U"].shape[1])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise Error(FORM) from error
    if (
        tokens.dim() != 2
        or tokens.is_floating_point()
        or not tokens.numel()
        or logits.shape[1] not in (1, tokens.shape[1])
    ):
        raise Error(FORM)
    if tokens.min() < 0 or tokens.max() >= len(model.weights["embed.W_E"]) or tokens.shape[1] > model.positions:
        raise Error(f'the "tokens" of "{KEY}" do not fit the model\'s vocabulary and its {model.positions} positions')
    is_one_row_per_input = logits.shape[1] < tokens.shape[1]
    return ReferenceLogits(is_one_row_per_input, [tokens.long()], [logits])
