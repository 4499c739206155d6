"""That counted work follows the clock, that a busy machine changes no byte, and that `--seconds` holds."""

import hashlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_tree import untrained
from harness import ROOT, backend_for, header, isolated, row, timed

from cachestate.automata.paths import live_moves
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.util.executors import SerialExecutor
from cachestate.util.thread_pools import evaluating
from cachestate.verification.exhaustive.planner import ExhaustiveTest

RING = ROOT / "examples/ring.pt"
WALKS = {(16, 1): 22, (48, 2): 20, (256, 2): 16}  # width and blocks, to the length walked on two symbols


def counted_and_taken(width: int, blocks: int, length: int) -> list[float]:
    model, constant = untrained(width, length, blocks)
    mixed = MixedPrecisionBackend(backend_for(model))

    def walk() -> float:
        budget = Budget(1e15)
        ExhaustiveTest(mixed, constant, live_moves(constant, None), [float("inf")], SerialExecutor()).advance(
            length, 0, budget
        )
        return 1e15 - budget.work

    with evaluating():
        work, seconds = timed(walk, 3)
    return [work / WORK_PER_SECOND, seconds]


def spin() -> None:
    while True:
        pass


def digest(spinners: int) -> list:
    """Of all that the command prints and writes."""
    others = [multiprocessing.Process(target=spin, daemon=True) for _ in range(spinners)]
    command = [sys.executable, "-m", "cachestate", "extract", RING, "--expect", "zoo:ring"]
    command += ["--out", "a.dot", "--report", "r.json", "--plot", "p.svg"]
    with tempfile.TemporaryDirectory() as folder:
        for other in others:
            other.start()
        done, seconds = timed(lambda: subprocess.run(command, capture_output=True, cwd=folder))
        for other in others:
            other.terminate()
        written = b"".join(path.read_bytes() for path in sorted(Path(folder).iterdir()))
    return [seconds, done.returncode, hashlib.sha256(done.stdout + done.stderr + written).hexdigest()[:12]]


def main() -> None:
    header("Width", "Blocks", "Length", "Counted s", "Taken s")
    for (width, blocks), length in WALKS.items():
        row(width, blocks, length, *isolated(counted_and_taken, width, blocks, length)[0])
    print()
    header("Other busy processes", "Seconds", "Exit", "SHA-256 of all output")
    for spinners in 0, os.cpu_count() or 1:
        row(spinners, *digest(spinners))
