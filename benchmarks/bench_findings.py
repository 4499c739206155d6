"""Where the state is kept, and what the heads read, in models trained here."""

import random
from dataclasses import replace

import numpy as np
from harness import ROOT, backend_for, header, row

import cachestate as cs
from cachestate.interpret.intervals import interval_text
from cachestate.interpret.probes import GAPS, probe_table, separation, untrained_twin
from cachestate.interpret.sample import draw_sample
from cachestate.models.trainer import Settings, Trainer
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating

LAST = "after block 1"


def random_automaton(groups: int, hidden: int, seed: int) -> cs.Automaton:
    """Strongly connected, with `hidden` states for each label, and labels that predict clearly apart."""
    rng, states = random.Random(seed), groups * hidden
    corners = [
        (0.55, 0.25, 0.2),
        (0.2, 0.55, 0.25),
        (0.25, 0.2, 0.55),
        (0.8, 0.1, 0.1),
        (0.1, 0.8, 0.1),
        (0.1, 0.1, 0.8),
    ]
    emissions = dict(zip(map(str, range(groups)), [*corners, (0.45, 0.5, 0.05), (0.05, 0.45, 0.5)]))
    while True:
        delta = [[rng.randrange(states) for _ in range(3)] for _ in range(states)]
        machine = cs.Automaton("012", delta, [str(state // hidden) for state in range(states)], emissions=emissions)
        if all(replace(machine, start=state).minimal().states == states for state in range(states)):
            return machine.minimal()


def study(name: str, machine: cs.Automaton, steps: int, seed: int, model: cs.Transformer | None = None) -> dict:
    trainer, rng = Trainer(machine, Settings(steps=steps, seed=seed)), np.random.default_rng(seed)
    model = model or trainer.fit()
    with evaluating():
        backend = backend_for(model)
        sample = draw_sample(backend, machine, rng, trainer.draw(900, rng))
        rows = probe_table(backend, machine, sample, untrained_twin(model, seed), Budget())
        found = {(r["source"], r["input"], r["probe"]): r for r in rows}
        return found | {
            "name": name,
            "model": model,
            "gap": float(np.subtract(*trainer.test(model))),
            "apart": separation(backend, machine, sample, Budget()),
        }


def heads(name: str, model: cs.Transformer) -> None:
    report = cs.explain(model, expect="zoo:ring").report
    print()
    header(name, "First terms", "Terms", "Explained", "Kept", "Kept with no formula")
    for own in report["summaries"]:
        terms = [term["formula"] for term in own.get("terms", [])]
        figures = (f"{own[key]:.3f}" for key in ("explained", "kept", "kept_without"))
        row(f"{own['block']}.{own['head']}", "; ".join(terms[:3]) or own["kind"], len(terms), *figures)
    row("all", "", "", "", f"{report['replaced']['kept']:.3f}", f"{report['replaced']['kept_without']:.3f}")
    sets = report["level_sets"]
    print("\nThe state follows from", [term["formula"] for term in sets["terms"]], f"on {sets['accuracy']:.3f}.")
    print(report["mechanism"], report["why_wrong"], "", sep="\n")
    header("Prefix length", "Samples", "The label stays", "Right with its own cache", "Right with the shortest word's")
    for own in report["replacement"]:
        stays = interval_text(own | {"value": own["share"]})
        row(own["length"], own["samples"], stays, own["right_with_own"], own["right_with_shortest"])


def main() -> None:
    columns = [
        ("model", LAST, "linear"),
        ("baseline", "position and last symbol", "trees"),
        ("untrained twin", LAST, "linear"),
    ]
    header("Automaton", "Loss gap", "Probe on trained model", "Position and last symbol", "Probe on untrained twin")
    for classes in 3, 6, 8:
        found = study(f"{classes} classes", random_automaton(classes, 1, classes), 600, 0)
        row(found["name"], found["gap"], *(interval_text(found[column]["state"]) for column in columns))

    ring = cs.load_automaton("zoo:ring")
    studies = [
        study("ring, seed 0", ring, 3000, 0, cs.load_model(ROOT / "examples/ring.pt")),
        study("ring, seed 1", ring, 3000, 1),
    ]
    studies += [study(f"random, seed {seed}", random_automaton(3, 2, seed), 1000, seed) for seed in (0, 1)]
    columns.append(("model", "after block 0", "linear"))
    print()
    header("Hidden part", "Loss gap", "Last layer", "Position and last symbol", "Untrained twin", "First layer")
    for found in studies:
        row(found["name"], found["gap"], *(interval_text(found[column]["hidden"]) for column in columns))
    print()
    header("Separation", "At the end", "Before it matters", "After any continuation")
    for found in studies:
        parts = (found["apart"].get(key) for key in ("at_the_end", "before_it_matters", "after_any"))
        row(found["name"], *(interval_text(part) if part else "-" for part in parts))
    print()
    header("Gap (both rings)", *(f"{a}-{b}" if a < b else str(a) for a, b in GAPS))
    window = ("baseline", "label and last 6 symbols", "trees")
    for key in ("model", LAST, "MLP"), ("model", "all layers", "MLP"), ("untrained twin", "all layers", "MLP"), window:
        means = np.mean([[gap["value"] for gap in found[key]["by_gap"]] for found in studies[:2]], 0)
        row(", ".join(key[:2]), *(f"{mean:.2f}" for mean in means))
    for found in studies[:2]:
        heads(found["name"], found["model"])
