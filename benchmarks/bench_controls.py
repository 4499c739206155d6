"""Whether `explain` can fail: planted formulas must come back under noise, and chance must get none."""

import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from harness import ROOT, backend_for, header, row

import cachestate as cs
from cachestate.interpret.head_formulas.intervention import Intervention
from cachestate.interpret.head_formulas.trained import DEFAULT_CRITERIA, fitted_summaries
from cachestate.util.arrays import ints
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.schedule import Schedule

sys.path.append(str(ROOT / "tests"))
from counters import TARGETS, attending_evenly, learns, loaded, started  # noqa: E402
from makers import disguised, noisy, untrained  # noqa: E402

LENGTH = 14
POOL, TESTED = Schedule.formula_pool_words, Schedule.formula_test_words
PLANTED = "parity", "counter:3", "counter:5", "tomita5", "tomita6"
NOISES = 1e-7, 3e-6
PLANTED_SEEDS, UNTRAINED_SEEDS = range(1000, 1003), range(1000, 1006)  # none that a test or a threshold has seen
HARD_SEEDS = range(1100, 1124)
SPREADS = 0.02, 0.06, 0.12, 0.3  # of an untrained model's weights; the first is transformers' own
HARD_KINDS = ("llama", 0.12, False), ("llama", 0.3, False), ("llama", 0.3, True), ("gpt_neox", 0.3, True)
WIDTHS, STEPS = (4, 8, 16, 32), 600
OUTCOMES = "named", "left to chance", "no formula"


def summaries(model: cs.Transformer, **options: object) -> list[dict]:
    schedule = Schedule(max_probed_states=0)  # probes have no say in formulas
    return cs.explain(model, schedule=schedule, **options).report["summaries"]


def named(model: cs.Transformer, **options: object) -> list[str]:
    return [own["formula"] for own in summaries(model, **options) if own["formula"]]


def planted() -> None:
    header("Compiled from", "Noisy models", "Function changed", "Planted formulas named", "Others named")
    for name in PLANTED:
        clean, found = cs.compile(source := f"zoo:{name}", max_length=LENGTH), Counter[str]()
        expected = named(clean)
        assert expected, f"nothing was planted in {name}"
        for noise, seed in product(NOISES, PLANTED_SEEDS):
            model = noisy(disguised(clean, seed), noise, seed)
            if cs.extract(model, expect=source).report["exact_length"] < LENGTH:
                found["changed"] += 1
            else:
                found["same" if named(model) == expected else "other"] += 1
        row(name, found.total(), found["changed"], found["same"], found["other"])


def from_transformers(kind: str, seed: int, spread: float) -> list[str]:
    alphabet = "012"[: 2 + seed % 2]
    return named(loaded(started(kind, seed, spread, alphabet), alphabet), alphabet=alphabet)


def classifier(seed: int, spread: float) -> list[str]:
    return named(untrained(seed, LENGTH, blocks=1 + seed % 2, width=16, outputs="uv", scale=10 * spread))


def not_trained() -> None:
    kinds = {kind: partial(from_transformers, kind) for kind in ("gpt2", "gpt_neox", "llama")}
    header(f"Untrained, of {len(UNTRAINED_SEEDS)} each", *(f"Named at {spread}" for spread in SPREADS))
    for kind, run in (kinds | {"classifier": classifier}).items():
        row(kind, *(sum(bool(run(seed, spread)) for seed in UNTRAINED_SEEDS) for spread in SPREADS))


def outcome(model: cs.Transformer) -> str:
    heads = summaries(model, alphabet="01")
    if any(own["formula"] for own in heads):
        return "named"
    return "left to chance" if any("shuffled weights" in own["text"] for own in heads) else "no formula"


def hardest() -> None:
    """On two symbols, one count tells all that even attention reads."""
    header("Untrained, on two symbols", "Spread", "Attention", *OUTCOMES)
    for kind, spread, is_even in HARD_KINDS:
        models = (loaded(started(kind, seed, spread)) for seed in HARD_SEEDS)
        found = Counter(outcome(attending_evenly(model) if is_even else model) for model in models)
        row(kind, spread, "even" if is_even else "as drawn", *(found[name] for name in OUTCOMES))


def trained_to_count() -> None:
    """What the test of chance costs. Models that do not learn their target are passed over."""
    header("Trained to count, of width", *OUTCOMES)
    for width in WIDTHS:
        found = Counter[str]()
        cases = product(TARGETS, ("gpt2", "llama"), (SPREADS[0], SPREADS[-1]))
        for seed, (target, kind, spread) in enumerate(cases, HARD_SEEDS[0]):
            module = started(kind, seed, spread, length=12, width=width, blocks=1, heads=1)
            if learns(module, target, STEPS):
                found[outcome(loaded(module))] += 1
        row(width, *(found[name] for name in OUTCOMES))


@evaluating()
def on_shuffled_words(name: str, source: str, seed: int | None) -> int:
    """Heads that are named when the formulas are read off other words than the model ran on."""
    backend, automaton = backend_for(cs.load_model(ROOT / "examples" / name)), cs.load_automaton(source)
    words = ints(np.random.default_rng(0).integers(len(automaton.alphabet), size=(POOL + TESTED, LENGTH)))
    true = Intervention.of(backend, automaton, words, TESTED, Budget(), 0)
    others = words if seed is None else np.random.default_rng(seed).permutation(words)
    trial = Intervention.of(backend, automaton, others, TESTED, Budget(), 0)
    trial = replace(trial, reads=true.reads, labels=true.labels, table=true.table, words=true.words)
    return sum(own.formula is not None for own in fitted_summaries(trial, backend, DEFAULT_CRITERIA))


def shuffled() -> None:
    header("Checkpoint", "Heads named", f"In {len(PLANTED_SEEDS)} shuffles")
    for model in ("ring.pt", "zoo:ring"), ("two_blocks.pt", "zoo:even_pairs"):
        by_chance = sum(on_shuffled_words(*model, seed) for seed in PLANTED_SEEDS)
        row(model[0], on_shuffled_words(*model, None), by_chance)


def main() -> None:
    for control in planted, shuffled, not_trained, hardest, trained_to_count:
        control()
        print()
