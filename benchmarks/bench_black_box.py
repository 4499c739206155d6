"""What a black box costs beside its own forward passes.

An extraction is timed whole, from the call to the result. Each batch that it gave the function is then run again by
itself, twice: as it was, and with all rows of one length regrouped into batches of the size that suits the function
best.
"""

import runpy
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from harness import ROOT, SHARED, header, row, timed, warm_up

import cachestate as cs

SLOW_SECONDS = 24  # in place of the default budget, for a model that would use it all: each pass is made thrice
SIZES = 256, 1024, 4096  # rows of a batch, among which the function's best is looked for


def main() -> None:
    warm_up()
    header("Model", "Every word to", "Tokens, millions", "Extraction, s", "Same batches, s", "Best batches, s", "Ratio")
    for name, function, names, expected in models():
        batches: list[Any] = []

        def recording(ids: Any, function: Callable = function, batches: list = batches) -> Any:
            answer = function(ids)
            batches.append(ids.to(torch.uint8) if isinstance(ids, torch.Tensor) else np.asarray(ids, np.uint8))
            return answer

        cs.extract(recording, **names, expect=expected, seconds=2)  # loads what a first run of each stage loads
        batches.clear()
        cap = SLOW_SECONDS if "encoder" in name else None
        result, whole = timed(lambda: cs.extract(recording, **names, expect=expected, seconds=cap))  # noqa: B023
        same, best = seconds(function, batches), seconds(function, regrouped(function, batches))
        tokens = sum(len(batch) * batch.shape[1] for batch in batches) / 1e6
        row(name, result.report["covered_length"], tokens, whole, same, best, whole / min(same, best))


def models() -> list[tuple[str, Callable, dict[str, Any], str]]:
    found = []
    scripts = [("LSTM, width 16", ROOT / "examples/models/lstm.py", "zoo:parity")]
    scripts += [("`encoder`, as a function", SHARED / "models/encoder/model.py", "zoo:tomita4")] * SHARED.is_dir()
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
    """With nothing compiled beforehand, as in the extraction."""
    getattr(function, "clear_cache", lambda: None)()
    total = 0.0
    for batch in batches:
        ids = batch.long() if isinstance(batch, torch.Tensor) else batch.astype(np.int64)
        started = time.perf_counter()
        np.asarray(function(ids))
        total += time.perf_counter() - started
    return total


def regrouped(function: Callable, batches: list[Any]) -> list[Any]:
    by_length = defaultdict(list)
    for batch in batches:
        by_length[batch.shape[1]].append(np.asarray(batch))
    wrap = torch.from_numpy if isinstance(batches[-1], torch.Tensor) else np.asarray
    tables = [np.concatenate(parts) for parts in by_length.values()]
    most = max(tables, key=np.size)

    def split(table: np.ndarray, size: int) -> list[Any]:
        rows = max(size * most.shape[1] // table.shape[1], 1)
        return [wrap(table[first : first + rows]) for first in range(0, len(table), rows)]

    size = min(SIZES, key=lambda size: seconds(function, split(most[: 2 * SIZES[-1]], size)))
    return [batch for table in tables for batch in split(table, size)]
