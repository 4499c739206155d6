"""A permutation test: whether a model makes more of its memory than chance would.

A *copy* is the model with the entries of each matrix in its blocks shuffled. If those were drawn independently, the
model is as likely as any copy to come first, whatever the architecture and the spread. So an untrained model leads n
copies on one of two measures with a probability of at most 2 / (n + 1), unless the words or the labels were
fitted to it.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.head_formulas.intervention import Intervention, spans, tapped_logits
from cachestate.models.block import Affine, Block
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import WORK_PER_SECOND, Budget, generator

FEWEST_COPIES = 19  # whatever the work: at most one untrained model in ten then passes
WORK = 10 * WORK_PER_SECOND  # about 1,000 copies of a model of the ring's size
WORK_SHARE = 0.5  # of the work that is left, at most, since the probes come after
WORK_PER_SHUFFLED = 300  # for each weight: drawing its place and moving it take some 15 to 20 ns
WORDS = 48  # with few symbols, some 500 pairs of prefixes
BYTES_PER_LOGIT = 100  # in float64, with the pairs' copies and the readout's, and as much again left free
CLOSEST = 0.03  # of the prefixes may be close calls in a model that counts as clear


def passes_permutation_test(trial: Intervention, copies: int, budget: Budget) -> bool:
    """Against that many copies, or as many as the work allows."""
    backend, rng = trial.backend, generator(trial.seed, "copies")
    fitting = budget.memory / (BYTES_PER_LOGIT * len(trial.labels) * len(backend.task.outputs))
    words = trial.words[: int(min(WORDS, fitting))]
    pairs = _alike(trial, len(words))
    if not pairs.size:
        return False
    own = _use_of_memory(backend, words, pairs, budget)
    leads = np.ones(len(own), bool)
    for _ in range(min(copies, _affordable_copies(backend, words, budget))):
        blocks = tuple(_shuffled(block, rng) for block in backend.network.blocks)
        copy = replace(backend, network=replace(backend.network, blocks=blocks))
        leads &= own > _use_of_memory(copy, words, pairs, budget)
        if not leads.any():
            return False
    return True


def _affordable_copies(backend: ReferenceBackend, words: IntArray, budget: Budget) -> int:
    one_pass = backend.cost.fixed_work + len(words) * backend.work_per_word(words.shape[1])
    each = one_pass + WORK_PER_SHUFFLED * backend.cost.weights
    return max(int(min(WORK, WORK_SHARE * budget.work) / each), FEWEST_COPIES)


def _alike(trial: Intervention, words: int) -> np.ndarray:
    """[2, pair] live prefixes of the first words that share position and last symbol, in [word, position] flattened."""
    classes = trial.classes(()).reshape(trial.labels.shape)[:, :words].T.ravel()
    live = np.flatnonzero(trial.live[:, :words].T)
    in_order = live[np.argsort(classes[live], kind="stable")]
    neighbours = np.stack([in_order[:-1], in_order[1:]])
    return neighbours[:, classes[neighbours[0]] == classes[neighbours[1]]]


def _use_of_memory(backend: ReferenceBackend, words: IntArray, pairs: np.ndarray, budget: Budget) -> FloatArray:
    """How far the logits differ within pairs; and how often the labels do, weighed by how clear the closest calls are.

    Training raises the first. The second has no unit, so it also serves where a copy's logits dwarf the model's.
    """
    one, other = pairs
    batches = tapped_logits(backend, words, lambda _rows, _block, read: read, budget)
    logits = torch.cat([*batches]).flatten(0, 1).nan_to_num()  # a copy may overflow
    reading = backend.task.readout.read(logits)
    margins = reading.margin[np.unique(pairs)]
    clearness = np.quantile(margins, CLOSEST) / margins.mean() if 0 < margins.mean() < np.inf else 0.0
    differing = np.mean(reading.label[one] != reading.label[other])
    apart = float(spans(logits[one] - logits[other]).mean())
    return np.array([apart, differing * clearness])


def _shuffled(block: Block, rng: np.random.Generator) -> Block:
    def mixed(own: Affine) -> Affine:
        order = torch.from_numpy(rng.permutation(own.weight.numel())).to(own.weight.device)
        return Affine(own.weight.take(order).view(own.weight.shape), own.bias)

    maps: dict[str, Any] = {name: mixed(own) for name, own in vars(block).items() if isinstance(own, Affine)}
    return replace(block, **maps)
