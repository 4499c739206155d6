"""Whether --seconds and --memory hold for models of ten times the ring's width, length or alphabet, and beyond."""

import ctypes
import gc
import os
import resource
import signal
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch
from harness import ROOT, header, isolated, row, timed

import cachestate as cs
import cachestate.explanation  # noqa: F401  (start-up)

SECONDS, GIGABYTES = 10, 0.2
CTRL_C_AFTER = 4  # seconds
SIZES = {  # width, length, symbols
    "width 480": (480, 23, 3),
    "230 positions": (48, 230, 3),
    "30 symbols": (48, 23, 30),
    "4,096 positions": (48, 4095, 2),
    "2,000 symbols": (48, 23, 2000),
}
COMMANDS = "extract", "certify", "explain", "probabilistic", "hidden", "evaluate", "repair"
SHARPER = 25  # an untrained model's logits are scaled by this, or every word would get the same probabilities
LEAD = 40  # of one symbol's logit where a proof is asked for, so that no wrong word ends it early


def language_model(command: str, width: int, length: int, symbols: int) -> cs.Transformer:
    even = cs.Automaton(map(str, range(symbols)), [[0] * symbols], ["u"], emissions={"u": [1 / symbols] * symbols})
    model = cs.train(even, width=width, max_length=length, batch=1, steps=0)
    weights = model.weights | {"unembed.W_U": SHARPER * (48 / width) ** 0.5 * model.weights["unembed.W_U"]}
    if command == "certify":
        weights["unembed.b_U"] = LEAD * torch.eye(len(weights["unembed.b_U"]))[1]
    return cs.Transformer.from_weights(model.config, weights)


def ask(command: str, model: object, **options: float) -> None:
    if command == "explain":
        with tempfile.TemporaryDirectory() as folder:
            cs.explain(model, **options).save(Path(folder) / "page.html")
    elif command in ("evaluate", "repair"):
        model = cs.load_model(model)
        symbols = [model.config["vocab"][token] for token in model.config["alphabet"]]
        if command == "evaluate":  # the first symbol may not follow itself
            world = cs.World(
                symbols, False, lambda was, symbol: None if was and symbol == symbols[0] else symbol == symbols[0]
            )
            _ = cs.evaluate(model, world, myhill_nerode=True, failures=True, samples=10**6, **options).report
        else:  # the label is the parity of the first symbol's count, which keeps the fine-tuning busy
            world = cs.World(symbols, 0, lambda odd, symbol: odd ^ (symbol == symbols[0]), symbols.__getitem__)
            _ = cs.repair(model, world, **options).report
    elif command in ("extract", "certify"):
        _ = cs.extract(model, certify=command == "certify", **options).report
    else:
        _ = cs.extract(model, fit=command, **options).report


def warm_up(command: str) -> None:
    """Loads the libraries and the compiled loops."""
    ask(command, ROOT / "examples/ring.pt", max_length=3, seconds=2)
    if command == "certify":
        ask(command, ROOT / "examples/two_blocks.pt", max_length=30)


def held_megabytes() -> float:
    """Free memory is first given back, and the peak starts again from here. This needs Linux."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def capped(command: str, size: str) -> tuple[float, float]:
    """The seconds, and the memory that was held before them."""
    warm_up(command)
    model, before = language_model(command, *SIZES[size]), held_megabytes()
    return timed(lambda: ask(command, model, seconds=SECONDS, memory=GIGABYTES))[1], before


def cell(command: str, size: str) -> str:
    try:
        (seconds, before), peak = isolated(capped, command, size)
    except cs.LimitError:
        return "refused"
    return f"{seconds:.1f}; {peak - before:.0f}"


def after_ctrl_c(command: str, size: str) -> float:
    warm_up(command)
    model, due = language_model(command, *SIZES[size]), time.perf_counter() + CTRL_C_AFTER
    (timer := threading.Timer(due - time.perf_counter(), os.kill, (os.getpid(), signal.SIGINT))).start()
    with suppress(KeyboardInterrupt):
        ask(command, model, seconds=100 * SECONDS)
    timer.cancel()
    return max(time.perf_counter() - due, 0.0)


def main() -> None:
    header(f"Seconds of {SECONDS}; MB of {1000 * GIGABYTES:.0f}", *COMMANDS)
    for size in SIZES:
        row(size, *(cell(command, size) for command in COMMANDS))
    size = "4,096 positions"
    row(f"{size}: seconds after Ctrl-C", *(isolated(after_ctrl_c, command, size)[0] for command in COMMANDS))
