"""`cachestate extract examples/ring.pt`, start-up included, beside the same command of the first release."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import ROOT, header, row, timed

RELEASE = "74d855e"
TURNS = 4  # the first of which fills the caches of Python and numba


def seconds(checkout: Path, site: Path) -> float:
    site.mkdir(exist_ok=True)
    if not (site / "cachestate").exists():
        (site / "cachestate").symlink_to(checkout / "cachestate")
    command = [sys.executable, "-P", "-m", "cachestate", "extract", ROOT / "examples/ring.pt"]
    done, taken = timed(lambda: subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": site}))
    assert b"6 states" in done.stdout, done.stderr
    return taken


def main() -> None:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as name, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        folder = Path(name)
        files.extractall(folder / "release", filter="data")
        turns = [(seconds(folder / "release", folder / "a"), seconds(ROOT, folder / "b")) for _ in range(TURNS)]
    then, now = map(min, zip(*turns))
    header(f"At {RELEASE}, s", "Now, s", "Ratio")
    row(then, now, now / then)
