"""Whether `explain` can fail: planted formulas must come back under noise, and chance must get none."""

import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf
from harness import ROOT, header, row, runner_for

import cachestate as cs
from cachestate.analysis.summaries.trained import USUAL, fitted_summaries
from cachestate.analysis.summaries.trial import POOL, TESTED, Trial
from cachestate.base.arrays import ints
from cachestate.base.budget import Budget
from cachestate.base.pools import evaluating

sys.path.append(str(ROOT / "tests"))
from makers import disguised, noisy, untrained  # noqa: E402

LENGTH = 14
PLANTED = "parity", "counter:3", "counter:5", "tomita5", "tomita6"
NOISES = 1e-7, 3e-6
PLANTED_SEEDS, UNTRAINED_SEEDS = range(600, 603), range(600, 606)  # none that a test or a threshold has seen
HARD_SEEDS = range(700, 748, 2)  # even, for two symbols: one count then tells all that even attention reads
SPREADS = 0.02, 0.06, 0.12, 0.3  # of an untrained model's weights; the first is transformers' own


def named(model: cs.Transformer, **options: object) -> list[str]:
    with patch("cachestate.analysis.findings.MAX_PROBED_STATES", 0):  # probes have no say in formulas
        return [own["formula"] for own in cs.explain(model, **options).report["summaries"] if own["formula"]]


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
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    tokens = {"vocab_size": len(alphabet) + 1, "bos_token_id": len(alphabet), "eos_token_id": len(alphabet)}
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(kind, **sizes, **tokens, max_position_embeddings=11, initializer_range=spread)
    model = cs.load_model(hf.AutoModelForCausalLM.from_config(config), vocab=[*alphabet, "<bos>"])
    return named(model, alphabet=alphabet)


def classifier(seed: int, spread: float) -> list[str]:
    return named(untrained(seed, LENGTH, blocks=1 + seed % 2, width=16, outputs="uv", scale=10 * spread))


def not_trained() -> None:
    kinds = {kind: partial(from_transformers, kind) for kind in ("gpt2", "gpt_neox", "llama")}
    header(f"Untrained, of {len(UNTRAINED_SEEDS)} each", *(f"Named at {spread}" for spread in SPREADS))
    for kind, run in (kinds | {"classifier": classifier}).items():
        row(kind, *(sum(bool(run(seed, spread)) for seed in UNTRAINED_SEEDS) for spread in SPREADS))


def hardest() -> None:
    header("Spread", "Untrained Llamas on two symbols", "Named")
    for spread in SPREADS[2:]:
        row(spread, len(HARD_SEEDS), sum(bool(from_transformers("llama", seed, spread)) for seed in HARD_SEEDS))


@evaluating()
def on_shuffled_words(name: str, source: str, seed: int | None) -> int:
    """Heads that are named when the formulas are read off other words than the model ran on."""
    runner, automaton = runner_for(cs.load_model(ROOT / "examples" / name)), cs.load_automaton(source)
    words = ints(np.random.default_rng(0).integers(len(automaton.alphabet), size=(POOL + TESTED, LENGTH)))
    true = Trial.of(runner, automaton, words, TESTED, Budget(), 0)
    others = words if seed is None else np.random.default_rng(seed).permutation(words)
    trial = Trial.of(runner, automaton, others, TESTED, Budget(), 0)
    trial = replace(trial, reads=true.reads, labels=true.labels, table=true.table, words=true.words)
    return sum(own.formula is not None for own in fitted_summaries(trial, runner, USUAL))


def shuffled() -> None:
    header("Checkpoint", "Heads named", f"In {len(PLANTED_SEEDS)} shuffles")
    for model in ("ring.pt", "zoo:ring"), ("two_blocks.pt", "zoo:even_pairs"):
        by_chance = sum(on_shuffled_words(*model, seed) for seed in PLANTED_SEEDS)
        row(model[0], on_shuffled_words(*model, None), by_chance)


def main() -> None:
    for control in planted, shuffled, not_trained, hardest:
        control()
        print()
