"""The trained models that the benchmarks use: the examples, those that they train themselves, and published ones.

A published checkpoint is used only if `--published FOLDER` was given, and its repository is cloned in that folder.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness import PUBLISHED_VARIABLE, ROOT, isolated

import cachestate as cs

TRAINED = Path(tempfile.gettempdir()) / "cachestate-benchmarks"  # kept between runs, since training takes minutes
# docs/benchmarks.md gives each repository's owner and commit.
HUANG = "decompiling_transformers/share/saved_models"
SHAI = "epsilon-transformers/examples/models"
CUMSUM = "ARENA_2.0/chapter1_transformers/exercises/monthly_algorithmic_problems/november23_cumsum/cumsum_model.pt"
TAYSIR = "taysir_competition_mbt/models/1.7.taysir.model/data/model.pth"
TAYSIR_REJECTS = {2, 6, 13, 18, 22, 26, 33, 35, 42, 46, 47, 57}  # the symbols that its language forbids


@dataclass(frozen=True)
class Checkpoint:
    """A model's file, the automaton that it should compute, and the options with which to read it."""

    path: Path
    truth: cs.Automaton | None
    options: dict = field(default_factory=dict)

    def load(self) -> tuple[cs.Transformer, cs.Automaton, dict]:
        options = dict(self.options)
        return cs.load_model(self.path, config=options.pop("config", None)), self.truth, options


def next_symbols(pattern: str) -> cs.Automaton:
    """Label each state of a language's DFA with the tokens that may come next, as Huang et al.'s models do."""
    dfa = cs.load_automaton(f"regex:{pattern}", alphabet="ab" if "a" in pattern else "01").minimal()
    is_dead = [
        label == "reject" and set(row) == {state} for state, (row, label) in enumerate(zip(dfa.delta, dfa.labels))
    ]
    labels = [
        ",".join([a for a, target in zip(dfa.alphabet, row) if not is_dead[target]] + ["<eos>"] * (label == "accept"))
        for row, label in zip(dfa.delta, dfa.labels)
    ]
    return cs.Automaton(dfa.alphabet, dfa.delta, [label or "dead" for label in labels], dfa.start)


def published() -> dict[str, Checkpoint]:
    if PUBLISHED_VARIABLE not in os.environ:
        return {}
    root, found = Path(os.environ[PUBLISHED_VARIABLE]), {}
    for name, shape, pattern in (
        ("D2", "1l1h16d3lr00drop", "(a(ab)*b)*"),
        ("tomita1", "1l1h16d3lr00drop", "1*"),
        ("tomita2", "1l1h16d3lr00drop", "(10)*"),
        ("tomita4", "2l2h16d3lr01drop", "(0?0?1)*0?0?"),
    ):
        truth = next_symbols(pattern)
        options = {
            "vocab": [*truth.alphabet, "<bos>", "<sep>", "<eos>", "<pad>"],
            "labels": "support",
            "max_length": 150,
        }
        found[f"huang/{name}"] = Checkpoint(root / HUANG / f"bce_{name}-@{shape}", truth, options)
    found["shai/rrxor"] = Checkpoint(root / SHAI / "rrxor/509376000.pt", None, {"vocab": "01"})
    found["shai/mess3"] = Checkpoint(root / SHAI / "mess3/629209600.pt", None, {"vocab": "012"})

    steps = [f"{step:+}" for step in (*range(6), *range(-5, 0))]
    signs = cs.Automaton.from_function(  # the sum of 20 steps stays within 100
        alphabet=steps,
        start=0,
        step=lambda total, step: max(-100, min(100, total + int(step))),
        label=lambda total: "neg" if total < 0 else "pos" if total else "zero",
    )
    options = {"vocab": steps, "outputs": ["neg", "zero", "pos"], "max_length": 20}
    config = {"act_fn": "relu", "normalization_type": None}
    found["arena/cumsum"] = Checkpoint(root / CUMSUM, signs, options | {"config": config})

    symbols = [str(symbol) for symbol in range(64)]
    delta = [[int(symbol in TAYSIR_REJECTS) for symbol in range(64)], [1] * 64]
    options = {"vocab": ["<pad>", "<cls>", *symbols, "<start>", "<end>"], "outputs": ["reject", "accept"]}
    options |= {"prompt": ["<cls>", "<start>"], "suffix": ["<end>"], "max_length": 20}
    found["taysir"] = Checkpoint(root / TAYSIR, cs.Automaton(symbols, delta, ["accept", "reject"]), options)
    return {name: checkpoint for name, checkpoint in found.items() if checkpoint.path.exists()}


def example(name: str, source: str) -> Checkpoint:
    return Checkpoint(ROOT / "examples" / f"{name}.pt", cs.load_automaton(source))


def _save(path: Path, source: str, is_repaired: bool, settings: dict) -> None:
    model = cs.train(source, **settings)
    (cs.repair(model, source).model if is_repaired else model).save(path)


def trained(name: str, source: str, is_repaired: bool = False, **settings: object) -> Checkpoint:
    """Train a model with the default seed, in a process of its own, unless an earlier run has left it."""
    TRAINED.mkdir(exist_ok=True)
    if not (path := TRAINED / f"{name}.pt").exists():
        isolated(_save, path, source, is_repaired, settings)
    return Checkpoint(path, cs.load_automaton(source))


OWN: dict[str, Callable[[], Checkpoint]] = {
    "examples/ring.pt": lambda: example("ring", "zoo:ring"),
    "examples/two_blocks.pt": lambda: example("two_blocks", "zoo:even_pairs"),
    "trained tomita4": lambda: trained("tomita4", "zoo:tomita4", max_length=40, steps=1000),
    "repaired tomita4": lambda: trained("repaired", "zoo:tomita4", True, max_length=40, steps=1000),
}


def available(*names: str) -> list[str]:
    """Return those of the names that can be used, after training any that need it."""
    for name in set(names) & set(OWN):
        OWN[name]()
    return [name for name in names if name in OWN or name in published()]


def checkpoint(name: str) -> Checkpoint:
    return OWN[name]() if name in OWN else published()[name]
