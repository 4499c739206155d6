"""Verdicts against the models' own forward passes, on seeded models with planted quirks. A wrong label is an error."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby

import torch
from harness import ROOT, header, row

MODELS = 1000


def one(seed: int) -> object:
    from quirks import outcome
    from transformers.utils import logging

    logging.disable_progress_bar()
    torch.set_num_threads(1)
    return outcome(seed)


def main() -> None:
    sys.path.append(str(ROOT / "tests"))  # the forked workers inherit it
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        found = sorted(pool.map(one, range(MODELS)), key=lambda own: (own.dtype, own.source))
    header("Type", "Given as", "Models", "Converted", "Exact over the range", "Words compared", "Labelled otherwise")
    for key, group in groupby(found, lambda own: (own.dtype, own.source)):
        rows = list(group)
        converted = sum(own.is_converted for own in rows)
        whole = sum(own.exact_length == own.max_length for own in rows)
        row(*key, len(rows), converted, whole, sum(own.words for own in rows), sum(len(own.wrong) for own in rows))
    assert not [own for own in found if own.wrong]
