"""A command's first run, with nothing in numba's cache, beside later ones."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from harness import ROOT, header, row, timed

from cachestate.util.compilation import MESSAGE

COMMANDS = ("verify zoo:ring", "extract examples/ring.pt")
TURNS = 3  # each with an empty cache; the one with the median difference is shown


def says_compiling(command: str, cache: str) -> bool:
    environment = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONSAFEPATH": "1"}
    arguments = [sys.executable, "-m", "cachestate", *command.split()]
    return MESSAGE in subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True).stderr


def turn(command: str) -> tuple[float, float, float, bool, bool]:
    with tempfile.TemporaryDirectory() as cache:
        said_first, first = timed(partial(says_compiling, command, cache))
        said_later, later = timed(partial(says_compiling, command, cache))
    return first - later, first, later, said_first, said_later


def main() -> None:
    header("Command", "Compiling, s", "First run, s", "Next run, s", "The first says so", "The next does")
    for command in COMMANDS:
        row(f"`{command}`", *sorted(turn(command) for _ in range(TURNS))[TURNS // 2])
