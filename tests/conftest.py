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

    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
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
def no_probes(monkeypatch):
    """`explain` without its probes, and on few words."""
    monkeypatch.setattr("cachestate.interpret.findings.MAX_PROBED_STATES", 0)
    monkeypatch.setattr("cachestate.interpret.sample.WORDS", 60)
    monkeypatch.setattr("cachestate.interpret.head_formulas.intervention.POOL", 3000)
    monkeypatch.setattr("cachestate.interpret.head_formulas.intervention.TESTED", 250)
