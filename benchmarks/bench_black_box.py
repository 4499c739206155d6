"""What a black box costs beside its own forward passes.

An extraction is timed whole, from the call to the result, and so is each call that it makes to the function. Then the
same rows are run again by themselves, regrouped into batches of the size that suits the function best. The ratio is
to the lesser of those two. The machine's pace wanders, so extraction and rerun take turns, and each is given its best.
"""

import runpy
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import ROOT, SHARED, header, row, timed, warm_up

import cachestate as cs

TORCH_SECONDS = 24  # in place of the default budget, which these models would use up: each pass is made six times
TURNS = 3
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
    header(
        "Model", "Every word to", "Tokens, millions", "Extraction, s", "In the function, s", "Best batches, s", "Ratio"
    )
    for name, function, names, expected in models():
        cs.extract(Recording(function), **names, expect=expected, seconds=2)  # loads what each stage loads at first
        extract = partial(cs.extract, **names, expect=expected, seconds=None if "jax" in name else TORCH_SECONDS)
        turns = [turn(function, extract) for _ in range(TURNS)]
        alike = [own for own in turns if own[:2] == max(turns)[:2]]  # not those that the clock has cut short
        length, tokens, whole, inside, best = map(min, zip(*alike))
        row(name, length, tokens / 1e6, whole, inside, best, whole / min(inside, best))


def turn(function: Callable, extract: Callable) -> tuple[int, int, float, float, float]:
    forget_compiled(function)
    recording = Recording(function)
    result, whole = timed(partial(extract, recording))
    tokens = sum(len(batch) * batch.shape[1] for batch in recording.batches)
    best = seconds(function, regrouped(function, recording.batches))
    return result.report["covered_length"], tokens, whole, recording.seconds, best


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
    forget_compiled(function)
    total = 0.0
    for batch in batches:
        started = time.perf_counter()
        np.asarray(function(batch))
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
