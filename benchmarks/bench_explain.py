"""What `explain` names, how many labels its formulas keep, and what that costs."""

import tempfile
from collections import Counter
from pathlib import Path

from checkpoints import available, checkpoint
from harness import header, isolated, row, timed, warm_up

import cachestate as cs
import cachestate.explanation  # noqa: F401  (start-up)

MODELS = "examples/ring.pt", "trained tomita4", "huang/D2", "huang/tomita4"


def explained(name: str) -> list:
    warm_up()
    path, options = checkpoint(name).path, checkpoint(name).options

    def command() -> dict:
        with tempfile.TemporaryDirectory() as folder:
            (explanation := cs.explain(path, **options | {"max_length": None})).save(Path(folder) / "page.html")
        return explanation.report

    report, seconds = timed(command)
    kinds, replaced = Counter(row["kind"] for row in report["summaries"]), report["replaced"]
    shares = replaced["kept"], replaced["by_length"][-1], replaced["kept_without"], report["level_sets"]["accuracy"]
    return [kinds["fitted"], kinds["not needed"], kinds["unnamed"], *(f"{share:.4f}" for share in shares), seconds]


def main() -> None:
    heads, shares = ("Named", "Not needed", "Unnamed"), ("Kept", "At the last symbol", "With no formulas", "State told")
    header("Checkpoint", *heads, *shares, "Seconds", "Peak MB")
    for name in available(*MODELS):
        found, peak = isolated(explained, name)
        row(name, *found, peak)
