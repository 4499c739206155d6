"""How the cascade's time grows with the length, the states and the alphabet."""

import numpy as np
from harness import header, isolated, row, timed, warm_up

import cachestate as cs
from cachestate.compiler.plan import plan_automaton

SERIES = {
    "N, the ring": {n: ("ring", n, "auto") for n in (32, 64, 128)},
    "N, parity": {n: ("parity", n, "auto") for n in (128, 256, 512)},
    "states, random DFAs at N = 24": {n: (f"random:{n}", 24, "relay") for n in (25, 50, 100)},
    "symbols, 25 states at N = 24": {n: (f"random:25:{n}", 24, "relay") for n in (4, 8, 16)},
    "N, Tomita 4 by window": {n: ("tomita4", n, "window") for n in (16, 24, 32)},
}


def measure(name: str, length: int, strategy: str) -> float:
    warm_up()
    model = plan_automaton(cs.load_automaton(f"zoo:{name}"), length, strategy).build()
    result, seconds = timed(lambda: cs.extract(model), 2)
    assert result.exact_length == length
    return seconds


def main() -> None:
    header("Growing", "Sizes", "Seconds", "Exponent", "Peak MB")
    for name, cases in SERIES.items():
        seconds, peaks = zip(*(isolated(measure, *case) for case in cases.values()))
        exponent = float(np.polyfit(np.log(list(cases)), np.log(seconds), 1)[0])
        row(name, ", ".join(map(str, cases)), ", ".join(f"{s:.2g}" for s in seconds), exponent, max(peaks))
