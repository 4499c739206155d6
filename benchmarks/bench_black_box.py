"""What a black box costs beside its own forward passes.

An extraction is timed whole, from the call to the result, and so is each call that it makes to the function. That
gives its overhead. Its batches may also be of a size that does not suit the function: so the rows of each length are
run again as they came, and in batches of the best size. The machine's pace wanders, so those two take turns.
"""

import runpy
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import ROOT, header, row, timed, warm_up

import cachestate as cs

TORCH_SECONDS = 24  # in place of the default budget, which these models would use up: each pass is made three times
TURN_TOKENS = 2**19  # some tenths of a second
SIZES = 256, 1024, 4096  # rows of a batch, among which the function's best is looked for


class Recording:
    def __init__(self, function: Callable) -> None:
        self.function, self.seconds = function, 0.0
        self.batches: list[Any] = []

    def __call__(self, ids: Any) -> Any:
        started = time.perf_counter()
        answer = self.function(ids)
        getattr(answer, "block_until_ready", lambda: None)()
        self.seconds += time.perf_counter() - started
        self.batches.append(ids)
        return answer


def forget_compiled(function: Callable) -> None:
    getattr(function, "clear_cache", lambda: None)()


def main() -> None:
    warm_up()
    header("Model", "Every word to", "Tokens, millions", "Seconds", "Overhead", "Batching", "Ratio")
    for name, function, names, expected in models():
        cs.extract(Recording(function), **names, expect=expected, seconds=2)  # loads what each stage loads at first
        forget_compiled(function)
        recording, cap = Recording(function), None if "jax" in name else TORCH_SECONDS
        result, whole = timed(partial(cs.extract, recording, **names, expect=expected, seconds=cap))
        tokens = sum(len(batch) * batch.shape[1] for batch in recording.batches)
        overhead, batching = whole / recording.seconds, against_best_batches(function, recording.batches)
        row(name, result.report["covered_length"], tokens / 1e6, whole, overhead, batching, overhead * max(batching, 1))


def models() -> list[tuple[str, Callable, dict[str, Any], str]]:
    found = []
    scripts = [("LSTM, width 16", ROOT / "examples/models/lstm.py", "zoo:parity")]
    scripts += [("`encoder`, as a function", ROOT / "examples/models/encoder.py", "zoo:tomita4")]
    for name, path, expected in scripts:
        script = runpy.run_path(str(path))
        module, names = script["model"].eval(), {key: script[key] for key in ("vocab", "outputs")}
        found.append((name, module, names, expected))
    module, names = found[-1][1:3]
    found.append((f"{found[-1][0]}, pooled", lambda ids: module(ids)[:, -1], names, found[-1][3]))
    return found + [(f"jax RNN, width {width}, untrained", jax_rnn(width), names, "zoo:parity") for width in (128, 32)]


def jax_rnn(width: int) -> Callable:
    import jax

    keys = jax.random.split(jax.random.key(0), 3)
    tokens, mixing, head = map(jax.random.normal, keys, [(3, width), (width, width), (width, 2)])

    def step(state: Any, entering: Any) -> tuple[Any, Any]:
        state = jax.numpy.tanh(state @ mixing / (3 * width**0.5) + entering)
        return state, state @ head

    return jax.jit(lambda ids: jax.lax.scan(step, 0 * tokens[ids[:, 0]], tokens[ids.T])[1].swapaxes(0, 1))


@torch.no_grad()
def seconds(function: Callable, batches: list[Any]) -> float:
    return timed(lambda: [np.asarray(function(batch)).shape for batch in batches])[1]


def regrouped(batches: list[Any], tokens: int) -> list[Any]:
    """Rows of one length, in batches of about that many tokens."""
    table = np.concatenate([np.asarray(batch) for batch in batches])
    wrap = torch.from_numpy if isinstance(batches[-1], torch.Tensor) else np.asarray
    rows = max(tokens // table.shape[1], 1)
    return [wrap(table[first : first + rows]) for first in range(0, len(table), rows)]


def against_best_batches(function: Callable, batches: list[Any]) -> float:
    """A function that compiles is charged for each shape that came, but at its best for one of each length."""
    turns, tokens = defaultdict(list), Counter[int]()
    for batch in batches:
        length = batch.shape[1]
        turns[length, tokens[length] // TURN_TOKENS].append(batch)
        tokens[length] += len(batch) * length
    commonest = tokens.most_common(1)[0][0]
    first, compiles = turns[commonest, 0], hasattr(function, "clear_cache")

    def warm_seconds(own: list[Any]) -> float:
        seconds(function, list({batch.shape: batch for batch in own if compiles}.values()))
        return seconds(function, own)

    size = min(SIZES, key=lambda size: min(warm_seconds(regrouped(first, size * commonest)) for _ in range(3)))
    times = [(warm_seconds(own), warm_seconds(regrouped(own, size * commonest))) for own in turns.values()]
    as_they_came, best = np.sum(times, axis=0)
    forget_compiled(function)
    compiling = seconds(function, first[:1]) - seconds(function, first[:1]) if compiles else 0
    shapes = {tuple(batch.shape) for batch in batches}
    return float((as_they_came + compiling * len(shapes)) / (best + compiling * len(tokens)))
