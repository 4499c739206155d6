"""Loading, minimising and comparing large automata."""

import tempfile
from pathlib import Path

from harness import header, isolated, row, timed

import cachestate as cs


def measure(states: int) -> list[float]:
    machine = cs.load_automaton(f"zoo:random:{states}")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"a.{extension}" for extension in ("json", "dot", "jff", "att")]
        for path in paths:
            machine.save(path)
        jobs = [lambda path=path: cs.load_automaton(path) for path in paths]
        jobs += [machine.minimal, lambda: machine.counterexample(machine), lambda: machine.isomorphic(machine)]
        return [timed(job, 2)[1] for job in jobs]


def main() -> None:
    header("States", "Load JSON", "Load DOT", "Load JFLAP", "Load AT&T", "Minimise", "Compare", "Isomorphic", "Peak MB")
    for states in 1000, 10_000:
        seconds, peak = isolated(measure, states)
        row(f"{states:,}", *seconds, peak)
