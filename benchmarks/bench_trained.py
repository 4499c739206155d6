"""The trained checkpoints beside AALpy; certificates; and witness search beside other ways to find a flaw."""

import time
from pathlib import Path

import numpy as np
from aalpy.oracles import RandomWMethodEqOracle, StatePrefixEqOracle
from harness import ROOT, SHARED, header, isolated, row, timed, warm_up
from peers import ModelSUL, OutOfTime, float32_runner, learn

import cachestate as cs
from cachestate.automata.paths import Paths
from cachestate.base import clock
from cachestate.base.budget import Budget
from cachestate.base.pools import evaluating
from cachestate.extractor.witness import Search
from cachestate.question.conditions import conditions_of
from cachestate.question.labelling import label_prefixes
from cachestate.transformer.model import network_of

SEARCH_SECONDS = 5


def checkpoints() -> dict[str, tuple[Path, cs.Automaton, dict]]:
    found = {"our ring": (ROOT / "examples/ring.pt", cs.load_automaton("zoo:ring"), {})}
    if SHARED.is_dir():
        found["nanoGPT ring"] = (
            SHARED / "models/ring/ckpt.pt",
            found["our ring"][1],
            {"vocab": ["0", "1", "2", "<bos>"]},
        )
        for folder in sorted((SHARED / "models/huang").iterdir()):
            truth = cs.load_automaton(folder / "truth.json")
            vocab = [*truth.alphabet, "<bos>", "<sep>", "<eos>", "<pad>"]
            found[folder.name] = folder, truth, {"vocab": vocab, "labels": "support", "max_length": 150}
    return found


def extraction(name: str) -> list:
    warm_up()
    path, truth, options = checkpoints()[name]
    model = cs.load_model(path)
    result, seconds = timed(lambda: cs.extract(model, certify=len(network_of(model).blocks) == 1, **options))
    learnt, learning = timed(lambda: learn(float32_runner(model, **options), "KV", 10))
    theirs = "stopped" if learnt is None else f"{learnt.states}, {'right' if learnt.isomorphic(truth) else 'wrong'}"
    ours = f"{result.states}, {'right' if result.automaton.isomorphic(truth) else 'wrong'}"
    word = result.counterexample
    return [
        ours,
        result.exact_length,
        result.certified_length or "-",
        len(word) if word else "-",
        seconds,
        theirs,
        learning,
    ]


def searches(name: str) -> list:
    warm_up()
    path, truth, options = checkpoints()[name]
    runner, rng = float32_runner(cs.load_model(path), **options), np.random.default_rng(0)
    question = runner.question

    def search() -> tuple | None:
        budget = Budget(deadline=clock.now() + SEARCH_SECONDS)
        found = Search(runner, truth, conditions_of(question, truth), budget, rng).run(1, question.length, None)
        return found[0].word if found else None

    def sampling() -> tuple | None:
        deadline, found = time.monotonic() + SEARCH_SECONDS, []
        while time.monotonic() < deadline:
            words = Paths(truth, question.length, question.sink).draw(200, rng)
            wrong = np.argwhere(
                label_prefixes(runner, words).differing(truth).T
            )  # [word] length and row, shortest first
            found += [question.spelt(words[row, :length]) for length, row in wrong[:1]]
        return min(filter(None, found), key=len, default=None)

    def oracle(kind: type, **settings: int) -> tuple | None:
        model, hypothesis, found = ModelSUL(runner, SEARCH_SECONDS), truth.to_aalpy(), []
        hypothesis.compute_prefixes()
        while time.monotonic() < model.deadline:
            try:
                found.append(kind(list(question.alphabet), model, **settings).find_cex(hypothesis))
            except OutOfTime:
                continue
        return min(filter(None, found), key=len, default=None)

    with evaluating():
        words = [search(), sampling()]
        words += [
            oracle(RandomWMethodEqOracle, walk_len=question.length - 8),
            oracle(StatePrefixEqOracle, walk_len=question.length - 4),
        ]
    return [len(word) if word else "none" for word in words]


def main() -> None:
    header(
        "Checkpoint", "States", "Exact to", "Certified to", "Wrong word", "Seconds", "AALpy KV", "AALpy s", "Peak MB"
    )
    for name in checkpoints():
        cells, peak = isolated(extraction, name)
        row(name, *cells, peak)
    print(f"\nLength of the shortest wrong word found in {SEARCH_SECONDS} s:\n")
    header("Checkpoint", "Witness search", "Sampling live words", "AALpy random W", "AALpy state prefix")
    for name in checkpoints():
        if name not in ("tomita1", "tomita2", "our ring"):
            row(name, *isolated(searches, name)[0])
