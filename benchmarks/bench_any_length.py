"""Models whose positions have no end: default runs beside sampling in bins of length, and planted flaws."""

import itertools
import sys
import time
from collections.abc import Iterator

import numpy as np
import torch
from checkpoints import example, trained
from harness import ROOT, header, isolated, row, timed, warm_up

import cachestate as cs
from cachestate.automata.runs import length_of
from cachestate.models.transformer import network_of

sys.path.append(str(ROOT / "tests"))
from long_words import KINDS, last_logits, outcome  # noqa: E402

BINS = 50, 100, 150, 250, 500, 1000, 2000  # the greatest length in each
TOKENS = 4000  # in each bin's batch, so that all bins get about the same time
TRAINED = {  # the language, the position encoding, the blocks and the heads
    "some 1": ("0*1(0|1)*", "none", 1, 1),
    "three 1s": ("0*10*10*1(0|1)*", "none", 1, 2),
    "both symbols": ("(00*1|11*0)(0|1)*", "none", 1, 2),
    "ends in 1, ALiBi": ("(0|1)*1", "alibi", 1, 2),
    "0 and later 1": ("1*00*1(0|1)*", "none", 2, 2),
    "no 000, rotary": ("(0?0?1)*0?0?", "rotary", 2, 2),
}
MODELS = {"counts": 200, "alibi": 100, "window": 100, "two blocks": 50}  # with planted flaws


def models() -> Iterator[tuple[str, cs.Transformer, cs.Automaton]]:
    yield "examples/alibi.pt", *example("alibi", "regex:(0|1)*01").load()[:2]
    for name, (pattern, encoding, blocks, heads) in TRAINED.items():
        shape = {"position_encoding": encoding, "blocks": blocks, "heads": heads}
        yield name, *trained(name, f"regex:{pattern}", width=16, max_length=50, steps=600, **shape).load()[:2]


def is_wrong(model: cs.Transformer, truth: cs.Automaton, logits: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Compare logits [..., output] with the labels of states [...]."""
    wanted = np.array([[name == label for name in model.config["outputs"]] for label in truth.labels])[states]
    return ~np.take_along_axis(wanted, logits.argmax(-1)[..., None], -1)[..., 0]


def by_default(model: cs.Transformer, truth: cs.Automaton) -> tuple:
    warm_up()
    verdict, seconds = timed(lambda: cs.evaluate(model, truth).expect)
    word = verdict.counterexample
    if word is not None and model.config["positional_embedding_type"] != "rotary":  # which the oracle lacks
        state = truth.start
        for symbol in word:
            state = truth.delta[state][truth.alphabet.index(symbol)]
        assert is_wrong(model, truth, last_logits(model, word), np.array(state))
    wrong = verdict.counterexample_runs and f"{length_of(verdict.counterexample_runs):,}"
    return "every length" if verdict.all_lengths else f"{verdict.exact_length:,}", wrong or "none", seconds


@torch.no_grad()
def by_sampling(model: cs.Transformer, truth: cs.Automaton, seconds: float) -> tuple[str, str]:
    """Draw random words for each bin in turn. Return the shortest wrong prefix's length, and the words drawn."""
    network, rng, delta = network_of(model).to(torch.float32), np.random.default_rng(0), np.array(truth.delta)
    ids = np.array([model.config["vocab"].index(symbol) for symbol in truth.alphabet])
    started, shortest, drawn = time.perf_counter(), np.inf, 0
    for length in itertools.cycle(BINS):
        if time.perf_counter() - started > seconds:
            break
        starts = np.full(TOKENS // length, truth.start)
        words = rng.integers(len(ids), size=(len(starts), length))
        states = np.array([*itertools.accumulate(words.T, lambda at, by: delta[at, by], initial=starts)]).T
        tokens = np.pad(ids[words], [(0, 0), (1, 0)], constant_values=model.config["vocab"].index("<bos>"))
        wrong = is_wrong(model, truth, network(torch.from_numpy(tokens)).numpy(), states).any(0)
        shortest, drawn = min([shortest, *np.flatnonzero(wrong)]), drawn + len(words)
    return "none" if shortest == np.inf else f"{shortest:,}", f"{drawn:,}"


def planted(kind: str) -> list:
    found, seconds = timed(lambda: [outcome(seed, kind) for seed in range(MODELS[kind])])
    settled = sum(one.found is not None and one.found <= 1.001 * (one.proved + 1) for one in found)
    cells = (
        max(one.planted for one in found),
        max(one.proved for one in found),
        sum(one.found is not None for one in found),
    )
    return [*(f"{cell:,}" for cell in cells), settled, sum(one.forgeries for one in found), seconds]


def main() -> None:
    header("Model", "Proved to", "Wrong at", "Seconds", "Peak MB", "Sampling: wrong at", "Words sampled")
    for name, model, truth in models():
        cells, peak = isolated(by_default, model, truth)
        row(name, *cells, peak, *isolated(by_sampling, model, truth, cells[-1])[0])
    print()
    header("Kind", "Models", "Longest planted", "Longest proved", "Refuted", "Settled", "Forgeries rejected", "Seconds")
    for kind in KINDS:
        row(kind, MODELS[kind], *isolated(planted, kind)[0])
