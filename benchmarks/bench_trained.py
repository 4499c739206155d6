"""The trained checkpoints beside AALpy, with certificates for one block."""

from pathlib import Path

from harness import ROOT, SHARED, header, isolated, row, timed, warm_up

import cachestate as cs
from cachestate.models.transformer import network_of


def gpt2_folder(name: str) -> tuple[Path, cs.Automaton, dict]:
    """The folder, the automaton that it was trained on, and the options to read it with."""
    folder = SHARED / "models" / name
    truth = cs.load_automaton(folder / "truth.json")
    vocab = [*truth.alphabet, "<bos>", "<sep>", "<eos>", "<pad>"]
    length = 150 if name.startswith("huang") else 48 if name.endswith("three_blocks") else 64
    return folder, truth, {"vocab": vocab, "labels": "support", "max_length": length}


def checkpoints() -> dict[str, tuple[Path, cs.Automaton, dict]]:
    found = {"our ring": (ROOT / "examples/ring.pt", cs.load_automaton("zoo:ring"), {})}
    if SHARED.is_dir():
        found["nanoGPT ring"] = (
            SHARED / "models/ring/ckpt.pt",
            found["our ring"][1],
            {"vocab": ["0", "1", "2", "<bos>"]},
        )
        names = [f"huang/{folder.name}" for folder in sorted((SHARED / "models/huang").iterdir())]
        found |= {Path(name).name: gpt2_folder(name) for name in (*names, "deep/flipflop")}
    return found


def extraction(name: str) -> list:
    from peers import float32_backend, learn  # needs AALpy, which those who only want the checkpoints may lack

    warm_up()
    path, truth, options = checkpoints()[name]
    model = cs.load_model(path)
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
    for name in checkpoints():
        cells, peak = isolated(extraction, name)
        row(name, *cells, peak)
