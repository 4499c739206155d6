"""200 checkpoints of one training run: serially, and on a Dask scheduler that loses one of its two workers."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import header, row

PYTHON = [sys.executable, "-m"]
SMALL = ["--width", "16", "--blocks", "1", "--max-length", "8", "--steps", "199", "--keep-every", "1"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)

        def start(*arguments: str) -> subprocess.Popen:
            quiet, single = subprocess.DEVNULL, os.environ | {"OMP_NUM_THREADS": "1"}
            process = subprocess.Popen([*PYTHON, *arguments], cwd=folder, stdout=quiet, stderr=quiet, env=single)
            stack.callback(process.kill)
            return process

        start("cachestate", "train", "zoo:flip_flop", "--out", "m.pt", *SMALL).wait()
        models, started = sorted(path.name for path in folder.glob("m-*.pt")), time.monotonic()
        start("cachestate", "sweep", *models, "--out", "serial.csv", "--workers", "0").wait()
        serial = time.monotonic() - started

        local = [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            "at.json",
        ]
        start("dask", "scheduler", "--port", "0", *local)
        workers = [start("dask", "worker", "--nthreads", "1", "--no-nanny", *local) for _ in range(2)]
        while not (folder / "at.json").exists():
            time.sleep(0.5)
        time.sleep(2)
        address, started, table = (
            json.loads((folder / "at.json").read_text())["address"],
            time.monotonic(),
            folder / "dask.csv",
        )
        sweep = start("cachestate", "sweep", *models, "--out", table.name, "--scheduler", address)
        while sweep.poll() is None and (not table.exists() or table.read_text().count("\n") < len(models) // 2):
            time.sleep(0.05)
        workers[0].send_signal(signal.SIGKILL)
        sweep.wait()
        header("Checkpoints", "Serial s", "Two workers, one killed midway, s", "Same table")
        row(len(models), serial, time.monotonic() - started, table.read_text() == (folder / "serial.csv").read_text())
