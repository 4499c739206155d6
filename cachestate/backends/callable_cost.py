"""The `Cost` of a function that can only be called.

Its calls into torch are counted, so that a run stops at the same place on an idle machine and on a busy one. What
does not go through torch cannot be counted, and has a flat price. Only a function that proves several times slower
than its price is priced by the clock, or the budget would not hold.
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
from cachestate.models.caller import Raised
from cachestate.models.function_checks import CheckedFunction, TokenLayout
from cachestate.util.budget import WORK_PER_SECOND

TOKENS = 16  # of the row that is counted and timed
WORK_PER_CALL = 2e5  # into torch, whatever the size
WORK_PER_WEIGHT = 0.3  # for each token, in float32
WORK_PER_WRITTEN = 100  # each number of a result
WORK_PER_SCORE = 500  # for each pair of positions in one attention layer of a few heads
WORK_PER_TOKEN = 2000  # laying it out, and reading its logits
FLAT_WORK = 2e4  # for each token of a function outside torch: a microsecond
FLAT_FLOATS = 96  # that such a token is taken to need at once
HELD_RESULTS = 3  # of the size of the largest, that a pass keeps at once
SCORES_HELD = 8  # for each pair of positions: those of a few heads, and their softmax
ATTENTION = "softmax", "scaled_dot_product_attention", "multi_head_attention_forward"
LOOKUPS = "embedding", "__getitem__", "__get__"  # which touch few of a table's weights
TOO_SLOW = 4  # times its price, and it is priced by the clock: in steps of this factor, so that runs mostly agree
TIMED_ROWS = 8, 64, 512
ENOUGH_SECONDS = 0.05  # a call this long shows the price, and no larger one is made


class _Tally(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls = self.written = self.largest = self.attentions = 0
        self.weights: dict[int, int] = {}  # their sizes, by identity

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        name = getattr(function, "__name__", "")
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.is_floating_point():
            self.calls += 1
            self.attentions += name in ATTENTION
            if not any(isinstance(given, Tensor) and given.data_ptr() == first.data_ptr() for given in arguments):
                self.written += first.numel()
                self.largest = max(self.largest, first.numel())
            given = [one for group in arguments for one in (group if isinstance(group, list | tuple) else [group])]
            self.weights |= {
                id(one): one.numel() for one in given if isinstance(one, nn.Parameter) and name not in LOOKUPS
            }
        return result


def estimate_cost(function: CheckedFunction, layout: TokenLayout, length: int, memory: float) -> Cost:
    """For words of up to that length. `memory` is in bytes, and a batch takes at most a sixteenth of it."""
    length = max(min(length, layout.longest_word(TOKENS)), 1)
    cost = _counted(function, layout.draw(1, length, np.random.default_rng(0)), memory)
    for rows in TIMED_ROWS:
        ids = layout.draw(rows, length, np.random.default_rng(0))
        seconds = min(_seconds(function, ids) for _ in range(3))  # the first may compile
        if seconds > ENOUGH_SECONDS or rows >= cost.batch_rows(ids.shape[1], ids.shape[1]):
            break
    while seconds * WORK_PER_SECOND > TOO_SLOW * cost.pass_work(rows, ids.shape[1], ids.shape[1]):
        cost = replace(cost, token_work=TOO_SLOW * cost.token_work, is_timed=True)
    return cost


def _counted(function: CheckedFunction, ids: np.ndarray, memory: float) -> Cost:
    with _Tally() as tally, suppress(Raised):  # some tensors, such as sparse ones, cannot be looked into
        function.caller(ids)
    tokens, weights = ids.shape[1], sum(tally.weights.values())
    in_torch = WORK_PER_TOKEN + WORK_PER_WEIGHT * weights + WORK_PER_WRITTEN * tally.written / tokens
    return Cost(
        weights=weights,
        fixed_work=WORK_PER_CALL * (tally.calls + 50),  # and as for fifty more, round the pass
        token_work=in_torch if weights else max(in_torch, FLAT_WORK),
        pair_work=WORK_PER_SCORE * tally.attentions,
        activations=max(HELD_RESULTS * tally.largest // tokens, 3 * function.outputs, 0 if weights else FLAT_FLOATS),
        scores=SCORES_HELD if tally.attentions else 0 if weights else 1,
        cached=0,
        batch_bytes=min(memory / 16, max(BATCH_BYTES, weights)),
    )


def _seconds(function: CheckedFunction, ids: np.ndarray) -> float:
    started = time.perf_counter()
    function(ids).sum()  # which waits for a library that answers before it is done
    return time.perf_counter() - started
