"""The prover and the checker against brute force, on seeded models with planted flaws. A false claim is an error."""

import math
import sys
from collections import Counter
from unittest.mock import patch

from harness import ROOT, header, isolated, row, timed

# The number of models, by their blocks and by the relaxation error above which ranges are bounded over the words.
MODELS = {(1, math.inf): 100, (2, math.inf): 200, (3, math.inf): 100, (2, -1): 200, (3, -1): 100}
OUTCOMES = "proved", "refuted", "near tie", "open"


def outcomes(blocks: int, above: float) -> list:
    sys.path.append(str(ROOT / "tests"))
    from test_prover import outcome

    # Bounds and splits alone must do it: the checker runs no sample of words, and only single words are run.
    with (
        patch("cachestate.proof.checker._check_some_words"),
        patch("cachestate.proof.margins.FEW_TOKENS", 0),
        patch("cachestate.proof.prover.CONSTRAINED_ABOVE", above),
    ):
        counts, seconds = timed(lambda: Counter(outcome(seed, blocks) for seed in range(MODELS[blocks, above])))
    return [*(counts[name] for name in OUTCOMES), seconds]


def main() -> None:
    header("Blocks", "Ranges over", "Models", *map(str.capitalize, OUTCOMES), "Seconds")
    for (blocks, above), models in MODELS.items():
        row(blocks, "boxes" if above > 0 else "words", models, *isolated(outcomes, blocks, above)[0])
