"""Trained models proved by bounds: how far and how soon, beside trying every word. Draws docs/proofs.svg."""

import time
from functools import partial
from unittest.mock import patch

import numpy as np
from bench_tree import untrained
from checkpoints import available, checkpoint
from harness import ROOT, backend_for, header, isolated, row, timed, warm_up

import cachestate as cs
from cachestate.automata.counting import count_by_end_state
from cachestate.automata.paths import live_moves
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.cli.plots import BLUE, ORANGE, save_figure
from cachestate.proof.cases import cases_of
from cachestate.proof.prover import Prover
from cachestate.proof.trellis import Trellis
from cachestate.tasks.conditions import conditions_of
from cachestate.util.budget import Budget
from cachestate.util.executors import SerialExecutor
from cachestate.util.thread_pools import evaluating
from cachestate.verification.evidence import Proved
from cachestate.verification.exhaustive.planner import ExhaustiveTest

CAPS = {  # --seconds
    "examples/two_blocks.pt": 60,
    "repaired tomita4": 60,
    "trained tomita4": 60,
    "huang/tomita2": 60,
    "huang/tomita4": 60,
    "arena/cumsum": 60,
    "taysir": 60,
}
DRAWN = "examples/two_blocks.pt", "repaired tomita4"
LONGEST_WALK = 5  # seconds. Longer walks are extrapolated from the last, by their numbers of words.
LONGEST_CHECK = 10**7  # words, in a certificate by enumeration that is checked here
WIDE, WIDE_LENGTH = 256, 20


def proof(name: str) -> tuple[list, dict[int, float]]:
    """A row, and the second of the run at which bounds had proved each length."""
    warm_up()
    (model, truth, options), step, reached = checkpoint(name).load(), Prover.step, {}

    def noting(prover: Prover, *arguments: object) -> bool:
        goes_on = step(prover, *arguments)
        reached.setdefault(Proved("", {0: 1.0} | prover.margins()).length, time.perf_counter() - started)
        return goes_on

    with patch.object(Prover, "step", noting):
        started = time.perf_counter()
        result, seconds = timed(lambda: cs.extract(model, expect=truth, certify=True, seconds=CAPS[name], **options))
    verdict, certificate = result.expect, result.certificate
    lengths = result.report["expect"]["certification"]["lengths"]
    why = next((own["reason"] for own in lengths[1:] if own["status"] == "open"), "-")
    checking: object = "-"
    if certificate["method"] == "bounds" or len(truth.alphabet) ** certificate["length"] <= LONGEST_CHECK:
        checked, checking = timed(lambda: cs.check(model, certificate))
        assert checked.ok, checked.message
    wrong = len(verdict.counterexample) if verdict.counterexample else "-"
    cells = [result.report["max_length"], max(reached, default=0), verdict.certified_length, why, wrong]
    return [*cells, seconds, checking], reached


def walks(name: str) -> tuple[dict[int, float], int]:
    """The seconds that trying every word takes to each length, and the last length at which that was measured."""
    warm_up()
    model, truth, options = checkpoint(name).load()
    mixed, moves, seconds = MixedPrecisionBackend(backend_for(model, **options)), live_moves(truth, "dead"), {}
    words = count_by_end_state(moves, mixed.task.max_length, np.inf).sum(1)

    def walk(length: int) -> None:
        ExhaustiveTest(mixed, truth, moves, [float("inf")], SerialExecutor()).advance(length, 0, Budget(1e15))

    with evaluating():
        for length in range(12, mixed.task.max_length):
            seconds[length] = timed(partial(walk, length), 2)[1]
            if seconds[length] > LONGEST_WALK:
                break
    extrapolated = {longer: seconds[length] * words[longer] / words[length] for longer in range(length, len(words))}
    return seconds | extrapolated, length


def wide_case() -> list:
    """A constant label, with a margin that one region for each case can prove."""
    model, constant = untrained(WIDE, WIDE_LENGTH, blocks=1, heads=2)
    backend = backend_for(model)
    conditions = conditions_of(backend.task, constant)
    trellis = Trellis.of(backend.task, conditions.moves, WIDE_LENGTH)
    cases = sum(len(cases_of(backend.task, conditions, trellis, size + 1)) for size in range(WIDE_LENGTH))
    with evaluating():
        found, seconds = timed(lambda: Prover(backend, conditions, WIDE_LENGTH).advance(WIDE_LENGTH, Budget()), 2)
    return [WIDE, backend.network.blocks[0].heads, cases, len(found.margins), seconds / cases]


def draw(bounds: dict[str, dict[int, float]], tried: dict[str, tuple[dict[int, float], int]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, name in zip(panels.flat, DRAWN):
        (seconds, measured), proved = tried[name], bounds[name]
        panel.step(list(proved.values()), list(proved), where="post", color=BLUE, label="bounds, within a whole run")
        panel.plot(max(proved.values()), max(proved), "o", color=BLUE, markersize=4)
        lengths, times = np.array(list(seconds)), np.array(list(seconds.values()))
        panel.plot(times[lengths <= measured], lengths[lengths <= measured], color=ORANGE, label="trying every word")
        panel.plot(times[lengths >= measured], lengths[lengths >= measured], ":", color=ORANGE, label="extrapolated")
        panel.set(title=name, xlabel="seconds", xscale="log", xlim=(0.3, 600), ylim=(0, 50))
        panel.set_xticks([1, 10, 100, 600], ["1", "10", "100", "600"])
        panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel("every word is right up to this length", fontsize="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    save_figure(figure, ROOT / "docs/proofs.svg")


def main() -> None:
    names = available(*CAPS)
    tried, bounds = {name: isolated(walks, name)[0] for name in DRAWN}, {}
    columns = "Range", "Bounds to", "Certified to", "Next is open for", "Wrong word", "Seconds", "Check s", "Peak MB"
    header("Checkpoint", "Cap", "Tried in the cap", *columns)
    for name in names:
        (cells, bounds[name]), peak = isolated(proof, name)
        in_cap = [length for length, seconds in tried.get(name, [{}])[0].items() if seconds <= CAPS[name]]
        row(name, CAPS[name], max(in_cap, default="-"), *cells, peak)
    draw(bounds, tried)
    print()
    header("Width", "Heads", "Cases", "Proved to", "Seconds a case")
    row(*isolated(wide_case)[0])
