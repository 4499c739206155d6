"""A command's first run, with nothing in numba's cache, beside later ones."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from harness import ROOT, header, row, timed

from cachestate.base.compiling import MESSAGE

COMMANDS = ("verify zoo:ring", "extract examples/ring.pt")
LATER_RUNS = 2


def says_compiling(command: str, cache: str) -> bool:
    environment = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONSAFEPATH": "1"}
    arguments = [sys.executable, "-m", "cachestate", *command.split()]
    return MESSAGE in subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True).stderr


def main() -> None:
    header("Command", "First run, s", "Later runs, s", "Compiling, s", "The first says so", "A later one does")
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as cache:
            said_first, first = timed(partial(says_compiling, command, cache))
            said_later, later = timed(partial(says_compiling, command, cache), LATER_RUNS)
        row(f"`{command}`", first, later, first - later, said_first, said_later)
