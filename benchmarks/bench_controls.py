"""Whether `explain` can fail: planted formulas must come back under noise, and untrained models must get none."""

import sys
from collections import Counter
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
import transformers as hf
from harness import ROOT, header, row

import cachestate as cs

sys.path.append(str(ROOT / "tests"))
from makers import disguised, noisy, untrained  # noqa: E402

LENGTH = 14
PLANTED = "parity", "counter:3", "counter:5", "tomita5", "tomita6"
NOISES = 1e-7, 3e-6
PLANTED_SEEDS, UNTRAINED_SEEDS = range(500, 503), range(500, 506)  # none that a test or a threshold has seen
SPREADS = 0.02, 0.06, 0.12, 0.3  # of an untrained model's weights; the first is transformers' own


def named(model: cs.Transformer, **options: object) -> list[str]:
    with patch("cachestate.analysis.findings.MAX_PROBED_STATES", 0):  # probes have no say in formulas
        return [own["formula"] for own in cs.explain(model, **options).report["summaries"] if own["formula"]]


def planted() -> None:
    header("Compiled from", "Noisy models", "Function changed", "Planted formulas named", "Others named")
    for name in PLANTED:
        clean, found = cs.compile(source := f"zoo:{name}", max_length=LENGTH), Counter[str]()
        expected = named(clean)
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


def main() -> None:
    planted()
    print()
    not_trained()
