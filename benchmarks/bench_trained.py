"""The trained checkpoints beside AALpy, with certificates for one block."""

from checkpoints import available, checkpoint
from harness import header, isolated, row, timed, warm_up
from peers import float32_backend, learn

import cachestate as cs
from cachestate.models.transformer import network_of

MODELS = "examples/ring.pt", "trained tomita4", "huang/D2", "huang/tomita1", "huang/tomita2", "huang/tomita4"


def extraction(name: str) -> list:
    warm_up()
    model, truth, options = checkpoint(name).load()
    result, seconds = timed(lambda: cs.extract(model, certify=len(network_of(model).blocks) == 1, **options))
    learnt, learning = timed(lambda: learn(float32_backend(model, **options), "KV", 10))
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


def main() -> None:
    header(
        "Checkpoint", "States", "Exact to", "Certified to", "Wrong word", "Seconds", "AALpy KV", "AALpy s", "Peak MB"
    )
    for name in available(*MODELS):
        cells, peak = isolated(extraction, name)
        row(name, *cells, peak)
