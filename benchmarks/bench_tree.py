"""The tree beside plain forward passes, and its arithmetic beside the machine's matrix products."""

import itertools

import numpy as np
import torch
from harness import header, isolated, row, runner_for, timed, warm_up

import cachestate as cs
from cachestate.base.budget import Budget
from cachestate.base.pools import evaluating
from cachestate.extractor.tree.engine import run_tree
from cachestate.question.labelling import label_prefixes

CASES = {48: 12, 256: 12}  # width to length, on two symbols


def measure(width: int, length: int) -> list[float]:
    warm_up()
    runner = runner_for(cs.train("zoo:parity", width=width, max_length=length, steps=0), memory=1)
    words = [np.array(list(itertools.product((0, 1), repeat=n)), np.int32) for n in range(1, length + 1)]
    with evaluating():
        tree = timed(lambda: run_tree(runner, Budget(memory=1e9)), 3)[1]
        passes = [timed(lambda level=level: label_prefixes(runner, level))[1] for level in words]
        square = torch.randn(1536, 1536, dtype=torch.float64)
        peak = 2 * 1536**3 / timed(lambda: square @ square, 5)[1]
    useful = 2 * runner.cost.weights * sum(map(len, words)) / tree
    return [tree, sum(passes) / tree, passes[-1] / tree, useful / 1e9, useful / peak]


def main() -> None:
    header(
        "Width",
        "Length",
        "Tree s",
        "Times faster than every prefix",
        "than longest words",
        "GFLOP/s",
        "Share of matmul rate",
        "Peak MB",
    )
    for width, length in CASES.items():
        cells, peak = isolated(measure, width, length)
        row(width, length, *cells, peak)
