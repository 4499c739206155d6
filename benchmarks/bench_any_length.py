"""Models whose positions have no end: default runs beside sampling in bins of length, and planted flaws."""

import itertools
import sys
import time
from collections.abc import Iterator

import numpy as np
import torch
from harness import ROOT, SHARED, header, isolated, row, timed, warm_up

import cachestate as cs
from cachestate.automata.runs import length_of
from cachestate.automata.words import random_walks
from cachestate.models.transformer import network_of

sys.path.append(str(ROOT / "tests"))
from long_words import KINDS, last_logits, outcome  # noqa: E402

BINS = 50, 100, 150, 250, 500, 1000, 2000  # the greatest length in each
TOKENS = 4000  # in each bin's batch, so that all bins get about the same time
SHARPER = 2.4  # the factor on some_one's queries that moves its first failure past a billion symbols
MODELS = {"counts": 200, "alibi": 100, "window": 100, "two blocks": 50}  # with planted flaws


def trained() -> Iterator[tuple[str, cs.Transformer, cs.Automaton]]:
    ends_in_01 = cs.Automaton("01", [[1, 0], [1, 2], [1, 0]], ["reject", "reject", "accept"])
    yield "examples/alibi.pt", cs.load_model(ROOT / "examples" / "alibi.pt"), ends_in_01
    for folder in sorted((SHARED / "models" / "unbounded").glob("*")):
        model, truth = cs.load_model(folder / "model.pt"), cs.load_automaton(folder / "truth.json")
        yield folder.name, model, truth
        if folder.name == "some_one":
            weights = {name: SHARPER ** name.endswith("_Q") * tensor for name, tensor in model.weights.items()}
            yield "some_one, sharper", cs.Transformer.from_weights(model.config, weights), truth


def is_wrong(model: cs.Transformer, truth: cs.Automaton, logits: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Compare logits [..., output] with the labels of states [...]. A label with a dead state is a set of tokens."""
    names = model.config.get("outputs") or model.config["vocab"]
    wanted = np.array([[name in label.split(",") for name in names] for label in truth.labels])[states]
    if "dead" in truth.labels:
        return ((logits > 0) != wanted)[..., [name != "<bos>" for name in names]].any(-1)
    return ~np.take_along_axis(wanted, logits.argmax(-1)[..., None], -1)[..., 0]


def by_default(model: cs.Transformer, truth: cs.Automaton) -> tuple:
    warm_up()
    labels = "support" if "dead" in truth.labels else "argmax"
    verdict, seconds = timed(lambda: cs.evaluate(model, truth, labels=labels).expect)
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
    """Draw random live words for each bin in turn. Return the shortest wrong prefix's length, and the words drawn."""
    network, rng, delta = network_of(model).to(torch.float32), np.random.default_rng(0), np.array(truth.delta)
    is_live = 1.0 * (np.array(truth.labels) != "dead")[delta]
    ids = np.array([model.config["vocab"].index(symbol) for symbol in truth.alphabet])
    started, shortest, drawn = time.perf_counter(), np.inf, 0
    for length in itertools.cycle(BINS):
        if time.perf_counter() - started > seconds:
            break
        starts = np.full(TOKENS // length, truth.start)
        words = random_walks(starts, lambda at, by: delta[at, by], lambda at, _: is_live[at], length, rng)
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
    for name, model, truth in trained():
        cells, peak = isolated(by_default, model, truth)
        row(name, *cells, peak, *isolated(by_sampling, model, truth, cells[-1])[0])
    print()
    header("Kind", "Models", "Longest planted", "Longest proved", "Refuted", "Settled", "Forgeries rejected", "Seconds")
    for kind in KINDS:
        row(kind, MODELS[kind], *isolated(planted, kind)[0])
