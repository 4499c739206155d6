"""Estimates the `Cost`, in time and memory, of a forward pass of a black box: a model that can only be called.

The estimate is in units of *work*, about one multiplication. It comes from counting the torch operations of one call,
not from timing it, so that a run with a budget of work stops at the same point on an idle machine and on a busy one.
Code outside torch cannot be counted, and gets a flat cost per token. Measured time is used only if the model proves
several times slower than its estimate, since the run would otherwise take far too long. A *row* is one input of a
batch.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cachestate.backends.cost import BATCH_BYTES, Cost
from cachestate.models.caller import UserCodeError
from cachestate.models.function_checks import CheckedFunction, TokenLayout
from cachestate.util.budget import WORK_PER_SECOND

TRIAL_TOKENS = 16  # in the input that is counted and timed
WORK_PER_CALL = 2e5  # for each torch operation, whatever its size
WORK_PER_WEIGHT = 0.3  # for each weight and token, in float32
WORK_PER_WRITTEN = 100  # for each element of an operation's result
WORK_PER_SCORE = 500  # for each pair of positions in one attention layer of a few heads
WORK_PER_TOKEN = 2000  # for encoding a token and reading its logits
FLAT_WORK = 2e4  # for each token of a function outside torch: a microsecond
FLAT_FLOATS = 96  # the floats of memory that are assumed for such a token
LIVE_TENSORS = 3  # a pass is assumed to hold this many tensors the size of its largest at once
SCORE_FLOATS = 8  # floats for each pair of positions: the scores of a few heads, and their softmax
ATTENTION = "softmax", "scaled_dot_product_attention", "multi_head_attention_forward"  # one call for each layer
LOOKUPS = "embedding", "__getitem__", "__get__"  # operations that touch only a few entries of a weight matrix
# A function this many times slower than its estimate has the estimate raised, in steps of this factor so that repeated
# runs mostly agree.
MAX_SLOWDOWN = 4
TIMED_ROWS = 8, 64, 512  # the batch sizes that are timed
RETRIES = 2  # a call that seems too slow is timed again, since it may have compiled or been interrupted
ENOUGH_SECONDS = 0.05  # a call this long gives a reliable time, so no larger batch is tried


class _OperationCounter(TorchFunctionMode):
    """Counts the torch operations within its context, the elements that they write, and the weights that they read."""

    def __init__(self) -> None:
        super().__init__()
        # `written` counts the elements of all results, `largest` those of the largest, and `attentions` the layers.
        self.calls = self.written = self.largest = self.attentions = 0
        self.weights: dict[int, int] = {}  # the size of each parameter, by its id

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        name = getattr(function, "__name__", "")
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.is_floating_point():
            self.calls += 1
            self.attentions += name in ATTENTION
            if not any(isinstance(one, Tensor) and one.data_ptr() == first.data_ptr() for one in arguments):
                self.written += first.numel()
                self.largest = max(self.largest, first.numel())
            inputs = [one for group in arguments for one in (group if isinstance(group, list | tuple) else [group])]
            self.weights |= {
                id(one): one.numel() for one in inputs if isinstance(one, nn.Parameter) and name not in LOOKUPS
            }
        return result


def estimate_cost(function: CheckedFunction, layout: TokenLayout, length: int, memory: float) -> Cost:
    """Estimate the cost on words of up to `length` symbols. A batch takes at most a sixteenth of `memory` bytes.

    `function` is the black box, with checks on its output's shape. `layout` draws random words as token ids.
    """
    length = max(min(length, layout.longest_word(TRIAL_TOKENS)), 1)
    cost = _counted_cost(function, layout.draw(1, length, np.random.default_rng(0)), memory)
    # `batch_rows` (the largest batch) takes the new and the total tokens, which are equal with no cache.
    for rows in TIMED_ROWS:
        ids = layout.draw(rows, length, np.random.default_rng(0))
        seconds = _seconds(function, ids)
        for _ in range(RETRIES):
            if _is_too_slow(seconds, cost, ids):
                seconds = min(seconds, _seconds(function, ids))
        if seconds > ENOUGH_SECONDS or rows >= cost.batch_rows(ids.shape[1], ids.shape[1]):
            break
    while _is_too_slow(seconds, cost, ids):
        cost = replace(cost, token_work=MAX_SLOWDOWN * cost.token_work, is_timed=True)
    return cost


def _is_too_slow(seconds: float, cost: Cost, ids: np.ndarray) -> bool:
    """Return whether a call on the token ids [row, position] took over `MAX_SLOWDOWN` times its estimate."""
    rows, tokens = ids.shape
    return seconds * WORK_PER_SECOND > MAX_SLOWDOWN * cost.pass_work(rows, tokens, tokens)


def _counted_cost(function: CheckedFunction, ids: np.ndarray, memory: float) -> Cost:
    """Return the cost that follows from counting the operations of one call on the token ids [1, position]."""
    # Counting fails on some tensors, such as sparse ones. What was counted until then is used.
    with _OperationCounter() as counter, suppress(UserCodeError):
        function.caller(ids)  # without the checks, whose operations would be counted too
    tokens, weights = ids.shape[1], sum(counter.weights.values())
    in_torch = WORK_PER_TOKEN + WORK_PER_WEIGHT * weights + WORK_PER_WRITTEN * counter.written / tokens
    return Cost(
        weights=weights,
        fixed_work=WORK_PER_CALL * (counter.calls + 50),  # the overhead around a call counts as fifty operations
        token_work=in_torch if weights else max(in_torch, FLAT_WORK),
        pair_work=WORK_PER_SCORE * counter.attentions,  # for each pair of positions
        # The next three are floats of memory: for each token, for each pair of positions, and for each cached position.
        # `function.outputs` is the number of logits. A function in which no weights were seen runs outside torch.
        activations=max(LIVE_TENSORS * counter.largest // tokens, 3 * function.outputs, 0 if weights else FLAT_FLOATS),
        scores=SCORE_FLOATS if counter.attentions else 0 if weights else 1,
        cached=0,
        batch_bytes=min(memory / 16, max(BATCH_BYTES, weights)),  # a large model gets larger batches
    )


def _seconds(function: CheckedFunction, ids: np.ndarray) -> float:
    started = time.perf_counter()
    function(ids).sum()  # the sum waits for a library that computes asynchronously
    return time.perf_counter() - started
