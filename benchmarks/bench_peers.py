"""The zoo at N = 64: the cascade, with and without --certify, beside AALpy's learners."""

import math
import statistics
from functools import partial

import numpy as np
from harness import header, isolated, row, timed, warm_up
from peers import BATCH, LEARNERS, TEST_WORDS, float32_backend, learn

import cachestate as cs
from cachestate.automata.zoo import FAMILIES
from cachestate.backends.labels import label_prefixes
from cachestate.backends.reference import ReferenceBackend
from cachestate.compiler.plan import plan_automaton
from cachestate.util.thread_pools import evaluating

LENGTH, SLOW_TEST = 64, 2
PATIENCE = 8  # a learner is stopped after this many seconds, which then count as its time
TURNS = 2  # the machine's pace wanders, so the rivals take turns, and each is given its best


def measure(name: str) -> tuple:
    warm_up()
    truth = cs.load_automaton(f"zoo:{name}")
    model = (plan := plan_automaton(truth, LENGTH, "auto")).build()
    backend = float32_backend(model)
    ours, certifying, peer, theirs = math.inf, math.inf, "", math.inf
    for _ in range(TURNS):
        result, seconds = timed(lambda: cs.extract(model), 3)
        proved, with_proof = timed(lambda: cs.extract(model, certify=True), 2)
        ours, certifying = min(ours, seconds), min(certifying, with_proof)
        peer, theirs = min((peer, theirs), best_learner(backend, truth), key=lambda learner: learner[1])
    assert result.automaton == truth and result.exact_length == LENGTH
    return plan.strategy, ours, peer, theirs, theirs / ours, proved.certified_length, certifying / ours


def best_learner(backend: ReferenceBackend, truth: cs.Automaton) -> tuple[str, float]:
    """Every learner must at least pass the last test. Where that alone is slow, its time stands as a lower bound."""
    words = np.random.default_rng(0).integers(len(backend.task.alphabet), size=(BATCH, LENGTH), dtype=np.int32)
    with evaluating():
        last_test = timed(lambda: label_prefixes(backend, words), 2)[1] * TEST_WORDS / BATCH
    if last_test > SLOW_TEST:
        return "last test alone", last_test
    best = "stopped", float(PATIENCE)
    for learner in LEARNERS:
        found, seconds = timed(partial(learn, backend, learner, best[1]))
        if found is not None and seconds < best[1]:
            best = f"{learner}, {'right' if found.isomorphic(truth) else 'wrong'}", seconds
    return best


def main() -> None:
    header(
        "Entry",
        "Strategy",
        "Cascade s",
        "AALpy's best",
        "AALpy s",
        "Ratio",
        "Certified to",
        "Cost of --certify",
        "Peak MB",
    )
    ratios = []
    for name in FAMILIES:
        cells, peak = isolated(measure, name)
        row(name, *cells, peak)
        ratios.append(cells[4])
    print(f"\nGeometric mean of the ratio: at least {statistics.geometric_mean(ratios):.0f}")
