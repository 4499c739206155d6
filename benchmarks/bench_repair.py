"""`repair` on flawed checkpoints, and `train --certify` on the zoo. Each row is one whole command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from checkpoints import available, checkpoint
from harness import ROOT, header, row

import cachestate as cs
from cachestate.models.transformer import network_of

SEEDS = 0, 1, 2
ZOO_LENGTH = 40
FLAWED = "huang/tomita4"
COLUMNS = "Proved", "Right to", "Wrong at", "Steps", "Weights moved", "Seconds", "Peak MB"


def command(*arguments: object) -> list:
    """Run a command that repairs, and check what it writes. The last cell is the folder's gap to transformers."""
    with tempfile.TemporaryDirectory() as folder:
        out, report, certificate = (Path(folder, name) for name in ("new", "report.json", "certificate.json"))
        files = "--out", out, "--report", report, "--certificate", certificate
        started, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([sys.executable, "-m", "cachestate", *map(str, (*arguments, *files))], **quiet)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, found = time.perf_counter() - started, json.loads(report.read_text())
        repair, verdict = found["repair"], found["expect"]
        assert os.waitstatus_to_exitcode(status) == (0 if repair["proved"] else 3)
        assert not repair["proved"] or cs.check(out, certificate).ok
        wrong = "-" if verdict["counterexample"] is None else len(verdict["counterexample"])
        moved, gap = f"{repair['weights_moved']:.0%}", gap_to_transformers(out) if out.is_dir() else "-"
    proved = "yes" if repair["proved"] else f"no ({repair['stopped']})"
    return [proved, verdict["exact_length"], wrong, f"{repair['steps']:,}", moved, seconds, usage.ru_maxrss / 1000, gap]


@torch.no_grad()
def gap_to_transformers(folder: Path) -> float:
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(folder).eval()
    torch.manual_seed(0)
    tokens = torch.randint(module.config.vocab_size, (64, module.config.n_positions))
    return float((module(tokens).logits - network_of(cs.load_model(folder))(tokens)).abs().max())


def repaired(name: str, seed: int) -> list:
    model = checkpoint(name)
    with tempfile.TemporaryDirectory() as folder:
        model.truth.save(truth := Path(folder, "truth.json"))
        task = "--expect", truth, "--labels", "support", "--vocab", ",".join(model.options["vocab"])
        return command("repair", model.path, *task, "--max-length", model.options["max_length"], "--seed", seed)


def certified(language: str) -> list:
    return command("train", language, "--max-length", ZOO_LENGTH, "--certify")[:-1]


def languages() -> list[str]:
    """The zoo without its processes and worlds, whose rows describe them as such."""
    rows = subprocess.check_output([sys.executable, "-m", "cachestate", "zoo"], text=True).splitlines()
    return [
        line.split()[0] for line in rows if line.startswith("zoo:") and not ("a process" in line or "a world" in line)
    ]


def main() -> None:
    header("Checkpoint", "Seed", *COLUMNS, "Gap to transformers")
    row("examples/ring.pt", 0, *command("repair", ROOT / "examples" / "ring.pt", "--expect", "zoo:ring"))
    for name in available(FLAWED):
        for seed in SEEDS:
            row(name, seed, *repaired(name, seed))
    print()
    header("Language", *COLUMNS)
    for language in languages():
        row(language, *certified(language))
