"""The prover and the checker against brute force, on seeded models with planted flaws. A false claim is an error."""

import sys
from collections import Counter
from unittest.mock import patch

from harness import ROOT, header, isolated, row, timed

MODELS = {1: 100, 2: 200, 3: 100}  # by blocks
OUTCOMES = "proved", "refuted", "near tie", "open"


def outcomes(blocks: int) -> list:
    sys.path.append(str(ROOT / "tests"))
    from test_prover import outcome

    # Bounds and splits alone must do it: the checker runs no sample of words, and only single words are run.
    with patch("cachestate.proof.checker._check_some_words"), patch("cachestate.proof.margins.FEW_TOKENS", 0):
        counts, seconds = timed(lambda: Counter(outcome(seed, blocks) for seed in range(MODELS[blocks])))
    return [*(counts[name] for name in OUTCOMES), seconds]


def main() -> None:
    header("Blocks", "Models", *map(str.capitalize, OUTCOMES), "Seconds")
    for blocks, models in MODELS.items():
        row(blocks, models, *isolated(outcomes, blocks)[0])
