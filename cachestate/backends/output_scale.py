"""Decides whether a black box (a model that can only be called) returns logits, probabilities or log probabilities.

Which of the three it returns is its *scale*. The evidence is its outputs on random words, and the last torch operations
that produce them. A word's *label*, the model's answer for it, is usually the top output, which is the same on every
scale. The scale matters if the sign of a logit or the softmax is used:

- A single output is read by its sign, and so is each output of a multi-label classifier.
- With `labels="support"`, a label is the set of outputs with a positive logit, or with a probability above `threshold`.
- The softmax is used for clusters of distributions as labels (`labels="distribution"`), for learning a probabilistic
  automaton (a `fit` in `PROBABILISTIC_FITS`), for sampling words from the model (`words="model"`), and for testing
  which continuations the model finds likely (`scores_world_model`).
"""

import math
import re
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cachestate.models.function_checks import TRIAL_ROWS, CheckedFunction, TokenLayout, differ
from cachestate.models.operation_log import OperationLog
from cachestate.tasks.options import PROBABILISTIC_FITS, Options
from cachestate.util.errors import Error

LENGTHS = 1, 2, 8  # of the trial words; a model that rejects most long words still accepts some short ones
LONGEST_TRIAL = 64  # symbols in the longest trial word; it is the default maximum word length
# The names of the torch operations that give probabilities, and of those that give their logarithms.
TO_PROBABILITY = {"sigmoid", "sigmoid_", "special_expit", "hardsigmoid", "softmax"}
TO_LOG_PROBABILITY = {"log_sigmoid", "log_softmax"}
# Operations after which a linear map's result is still a logit. Any other, or a conversion to numpy, may have turned it
# into a probability.
KEEP_LOGITS = re.compile(
    r"__get(item)?__|(__[ir]?)?(add|sub)_*|mean|sum|(un)?squeeze|view|reshape|flatten|transpose|permute|contiguous|cat"
    r"|stack|float|double|to|cpu|detach|clone|dropout|masked_fill_?|index_\w+|size|dim|numel|__len__|is_\w+"
    r"|_set_grad_enabled"
)
NEEDS_THRESHOLD = "the model returns {}, so a logit above 0 means nothing; give `threshold=`, such as 0.05"


def logit_function(
    function: CheckedFunction, layout: TokenLayout, length: int, options: Options, is_multi_label: bool
) -> tuple[Callable[[Tensor], Tensor] | None, float | None]:
    """Find out how to turn the function's outputs into logits.

    Args:
        function: The black box. `function.outputs` is the number of its outputs.
        layout: Draws token sequences that the function accepts.
        length: The maximum word length.
        options: The user's options, which say how labels are read.
        is_multi_label: Whether a label is the set of outputs with a positive logit.

    Returns:
        The conversion, or None if none is needed; and the probability threshold that the caller still has to apply,
        which is None if the conversion includes it.

    Raises:
        Error: If the scale is ambiguous and the labels depend on it, or if the outputs are normalised and need a
            threshold.
    """
    by_sign = (options.labels == "support" and options.threshold is None) or function.outputs == 1 or is_multi_label
    by_softmax = (
        options.labels in ("support", "distribution") or options.fit in PROBABILISTIC_FITS or options.words == "model"
    ) or options.scores_world_model
    if not (by_sign or by_softmax):  # the top output is the same on every scale
        return None, options.threshold
    rng = np.random.default_rng(0)
    rows = [layout.draw(2 * TRIAL_ROWS, min(size, max(length, 1)), rng) for size in LENGTHS]  # a batch for each length
    values = torch.cat([function(ids).flatten(0, 1) for ids in rows]).double()

    def is_normalised(probabilities: Tensor) -> bool:
        """Return whether there are several outputs, and each row sums to 1 within rounding."""
        return function.outputs > 1 and not differ(
            torch.ones(len(values), 1), probabilities.sum(1, True), function.dtype
        )

    if by_sign and is_normalised(values.exp()):
        raise Error(NEEDS_THRESHOLD.format("log probabilities"))
    with OperationLog() as operations:
        function(rows[-1])
    last = operations.last  # the names of the torch functions that were called after the last linear map
    is_logarithm = bool(last & TO_LOG_PROBABILITY or ("log" in last and last & TO_PROBABILITY))
    if by_sign and is_logarithm and values.max() <= 0:  # each output is an independent log probability
        return _log_odds_of_logarithms, None
    # `linear_types` is empty if no linear map was seen.
    ends_in_linear_map = bool(operations.linear_types) and all(map(KEEP_LOGITS.fullmatch, last))
    if by_sign and values.max() <= 0 and values.min() < 0 and not ends_in_linear_map:
        guard = _LogProbabilityGuard()
        guard(torch.cat([values, *(function(ids).flatten(0, 1).double() for ids in _more_rows(layout, length, rng))]))
        return guard, options.threshold
    if not _is_in_unit_interval(values):
        return None, options.threshold
    is_sigmoid = bool(last & (TO_PROBABILITY - {"softmax"}))
    if is_normalised(values) and not is_sigmoid:
        if by_sign and (values != values.round()).any():
            raise Error(NEEDS_THRESHOLD.format("probabilities"))
        return None if by_sign else torch.log, options.threshold
    if last & TO_PROBABILITY:  # each output is an independent probability
        if by_sign or options.labels == "support":
            return partial(_log_odds, cut=0.5 if options.threshold is None else options.threshold), None
        return torch.log, options.threshold
    if ends_in_linear_map:
        return None, options.threshold
    if not by_sign:
        raise _ambiguous("return their logarithms, and if they are logits, their log_softmax")
    _probability_guard(values)  # checks the trial outputs now, and is returned to check all later ones
    return _probability_guard, options.threshold


def _more_rows(layout: TokenLayout, length: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Draw more words, of every short length and of one long one, to look for a positive output."""
    sizes = {*range(1, min(length, LENGTHS[-1]) + 1), min(length, LONGEST_TRIAL)} - {0}
    return [layout.draw(8 * TRIAL_ROWS, size, rng) for size in sorted(sizes)]


class _LogProbabilityGuard:
    """Passes outputs on as logits, and refuses them if they may be log probabilities that give other labels.

    One positive output proves that they are logits. Until then, a value above log(1/2) is ambiguous: its probability is
    below 1/2 if it is a logit, and above if it is a log probability.
    """

    def __init__(self) -> None:
        self.has_seen_positive = False

    def __call__(self, values: Tensor) -> Tensor:
        self.has_seen_positive |= bool(values.max() > 0)
        if not self.has_seen_positive and values.max() > -math.log(2):
            raise Error(
                "no output of the model is above 0, so they may be log probabilities or logits, which give different "
                "labels; if they are log probabilities, add log(2) to them, and if they are logits, return x + sign(x)"
            )
        return values


def _is_in_unit_interval(values: Tensor) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _log_odds(probabilities: Tensor, cut: float) -> Tensor:
    """Return log odds, shifted to be positive above `cut`. They are kept finite, as a sigmoid can round to 0 or 1."""
    eps = torch.finfo(torch.float64).eps
    return probabilities.double().logit(eps) - torch.tensor(cut, dtype=torch.float64).logit(eps)


def _log_odds_of_logarithms(logarithms: Tensor) -> Tensor:
    return _log_odds(logarithms.double().exp(), 0.5)


def _probability_guard(values: Tensor) -> Tensor:
    """Pass outputs on as logits, but raise an `Error` if they may be probabilities that give other labels.

    A value in (0, 1/2] stands for a probability above 1/2 if it is a logit, and not if it is a probability.
    """
    if _is_in_unit_interval(values) and ((values > 0) & (values <= 0.5)).any():
        raise _ambiguous("return log(p / (1 - p)), and if they are logits, multiply them by 100")
    return values


def _ambiguous(advice: str) -> Error:
    """Return the error for outputs that may be probabilities or logits."""
    return Error(
        "the model's outputs all lie between 0 and 1, so they may be probabilities or logits, which give different "
        f"labels; if they are probabilities, {advice}"
    )
