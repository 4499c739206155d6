import os
import sys
from pathlib import Path

import pytest

# The folder automata/ would hide automata-lib.
ROOT = Path(__file__).parent.parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in two processes


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder, and gives its exit code, output and errors."""
    from cachestate.cli import main
    from cachestate.util.compilation import MESSAGE
    from cachestate.verification.schedule import DEFAULT_SCHEDULE

    monkeypatch.chdir(tmp_path)

    def call(*arguments, schedule=DEFAULT_SCHEDULE):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments], schedule)
        out, err = capsys.readouterr()
        return code, out, err.replace(f"{MESSAGE}\n", "")  # which comes in whichever test first needs a loop

    return call


@pytest.fixture
def refused(run):
    """Checks for exit 2 with one line of error, and gives that line."""

    def call(*arguments):
        code, out, err = run(*arguments)
        lines = [line for line in err.split("\r")[-1].splitlines() if line.strip()]
        assert (code, out, len(lines)) == (2, "", 1), err
        assert lines[0].startswith("error: ")
        return lines[0]

    return call


@pytest.fixture
def short_wait(monkeypatch):
    """Dask gives up on waiting for workers after half a second."""
    from distributed import Client

    wait = Client.wait_for_workers
    monkeypatch.setattr(Client, "wait_for_workers", lambda client, count, timeout: wait(client, count, timeout=0.5))
