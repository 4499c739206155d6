"""The cascade beside enumeration and AALpy's KV learner, on compiled models."""

import random
import tempfile
from pathlib import Path

from harness import header, isolated, row, timed, warm_up
from peers import float32_backend, learn
from tracr.rasp import rasp

import cachestate as cs

NEEDLE = "".join(random.Random(0).choices("01", k=40))
CASES = {"parity": 64, "tomita4": 64, "ring": 48, "needle": 64}
ENUMERATION_SECONDS, LEARNER_SECONDS = 5, 40


def needle() -> cs.Automaton:
    def step(state: tuple[bool, int], symbol: str) -> tuple[bool, int]:
        even, matched = state
        return even == (symbol == "0"), matched + 1 if NEEDLE[matched:][:1] == symbol and matched >= 0 else -1

    return cs.Automaton.from_function(alphabet="01", start=(True, 0), step=step, label=lambda s: s[0] != (s[1] == 40))


def program(name: str) -> tuple[rasp.SOp, list[str]]:
    def count(flag: rasp.SOp) -> rasp.SOp:
        return rasp.SelectorWidth(rasp.Select(flag, flag, lambda key, _: bool(key)))

    even = rasp.Map(lambda ones: ones % 2 == 0, count(rasp.tokens == "1"))
    misses = count(rasp.SequenceMap(lambda token, index: NEEDLE[index:][:1] != token, rasp.tokens, rasp.indices))
    hit = rasp.SequenceMap(lambda clean, last: clean and last, misses == 0, rasp.indices == 39)
    return (rasp.SequenceMap(lambda a, b: a != b, even, hit) if name == "needle" else even), ["0", "1"]


def build(name: str, length: int, path: Path) -> None:
    source = program(name)[0] if name in ("parity", "needle") else f"zoo:{name}"
    cs.compile(source, alphabet="01", max_length=length, strategy="scan" if name == "tomita4" else "auto").save(path)


def right(name: str, found: cs.Automaton | None, length: int) -> str:
    if found is None:
        return "gave up"
    truth = needle() if name == "needle" else cs.load_automaton(f"zoo:{name}")
    delta = [*found.delta, found.delta[found.start]]  # these models give the empty word no label
    word = cs.Automaton(
        found.alphabet, delta, [label or "" for label in found.labels] + [None], found.states
    ).counterexample(truth)
    return "right" if word is None or len(word) > length else "wrong"


def measure(method: str, name: str, path: Path) -> tuple[float, str]:
    warm_up()
    model, length = cs.load_model(path), CASES[name]
    if method == "AALpy KV":
        backend = float32_backend(model)
        found, seconds = timed(lambda: learn(backend, "KV", LEARNER_SECONDS))
        return seconds, right(name, found, length)
    options = {"engine": "tree", "seconds": ENUMERATION_SECONDS} if method == "enumeration" else {}
    result, seconds = timed(lambda: cs.extract(model, **options), 1 if options else 3)
    return seconds, f"{right(name, result.automaton, length)}; exact to {result.exact_length}"


def main() -> None:
    header("Model", "N", "Method", "Seconds", "Peak MB", "Answer")
    with tempfile.TemporaryDirectory() as folder:
        for name, length in CASES.items():
            isolated(build, name, length, path := Path(folder) / "model.pt")
            for method in "cascade", "enumeration", "AALpy KV":
                (seconds, answer), peak = isolated(measure, method, name, path)
                row(name, length, method, seconds, peak, answer)
