"""A permutation test of whether a model uses earlier symbols more than random weights would.

Even with random weights, a head that attends evenly computes a count of symbols. So finding a formula for what a head
computes is not yet evidence of learning. A *copy* is the model with the entries of each matrix in its blocks shuffled.
Under the null hypothesis that those entries were drawn independently from one distribution, the model and its copies
are exchangeable, whatever the architecture and the weights' scale. So an untrained model beats all n copies on at least
one of two statistics with a probability of at most 2 / (n + 1), provided that the test words and the rule that turns
logits into labels (the *readout*) were chosen independently of the model.

Nothing is ablated here: an `Intervention` only supplies the *backend*, which runs the model, and sampled words with the
model's `labels` [position, word] after each prefix. The backend's `task` holds the readout and the names of the logits
(`outputs`). A *margin* is the gap in logits between the best label and the next. *Work* is the budget's unit, about one
multiplication.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.head_formulas.intervention import Intervention, hooked_logits, logit_range
from cachestate.models.block import Affine, Block
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import WORK_PER_SECOND, Budget, generator

MIN_COPIES = 19  # used whatever the budget, so that at most one untrained model in ten passes
WORK = 10 * WORK_PER_SECOND  # the most to spend; enough for about 1,000 copies of the small model examples/ring.pt
WORK_SHARE = 0.5  # at most this share of the remaining work is used, since other analyses run afterwards
WORK_PER_WEIGHT = 300  # drawing a weight's new index and moving it there take about 15 to 20 ns
WORDS = 48  # the most test words; with a small alphabet, they give about 500 pairs of prefixes to compare
BYTES_PER_LOGIT = 100  # float64, with temporary arrays for the pairs and labels, doubled to leave memory free
MARGIN_QUANTILE = 0.03  # this share of the prefixes may have small margins without counting against the model


def passes_permutation_test(intervention: Intervention, copies: int, budget: Budget) -> bool:
    """Return whether the model beats all shuffled copies on at least one statistic.

    It is compared with `copies` of them, or with fewer if the budget is short, though the budget never lowers their
    number below `MIN_COPIES`.
    """
    backend, rng = intervention.backend, generator(intervention.seed, "copies")
    by_memory = budget.memory / (BYTES_PER_LOGIT * len(intervention.labels) * len(backend.task.outputs))
    words = intervention.words[: int(min(WORDS, by_memory))]
    pairs = _matched_pairs(intervention, len(words))
    if not pairs.size:
        return False
    observed = _test_statistics(backend, words, pairs, budget)
    beats_all = np.ones(len(observed), bool)
    for _ in range(min(copies, _affordable_copies(backend, words, budget))):
        blocks = tuple(_shuffled(block, rng) for block in backend.network.blocks)
        copy = replace(backend, network=replace(backend.network, blocks=blocks))
        beats_all &= observed > _test_statistics(copy, words, pairs, budget)
        if not beats_all.any():
            return False
    return True


def _affordable_copies(backend: ReferenceBackend, words: IntArray, budget: Budget) -> int:
    """Return how many copies can be shuffled and run on the words within the budget, but at least `MIN_COPIES`."""
    one_pass = backend.cost.fixed_work + len(words) * backend.work_per_word(words.shape[1])
    per_copy = one_pass + WORK_PER_WEIGHT * backend.cost.weights  # `cost.weights` is the number of weights
    return max(int(min(WORK, WORK_SHARE * budget.work) / per_copy), MIN_COPIES)


def _matched_pairs(intervention: Intervention, words: int) -> np.ndarray:
    """Return pairs [2, pair] of prefixes that share position and last symbol, from the first `words` words.

    A prefix is given as a flat index into [word, position]. Only *live* prefixes are used: those that have not led the
    model's extracted automaton into a rejecting state that it cannot leave.
    """
    # `classes(())` gives two prefixes the same number if they have the same position and last symbol.
    classes = intervention.classes(()).reshape(intervention.labels.shape)[:, :words].T.ravel()
    live = np.flatnonzero(intervention.live[:, :words].T)
    ordered = live[np.argsort(classes[live], kind="stable")]
    neighbours = np.stack([ordered[:-1], ordered[1:]])
    return neighbours[:, classes[neighbours[0]] == classes[neighbours[1]]]


def _test_statistics(backend: ReferenceBackend, words: IntArray, pairs: np.ndarray, budget: Budget) -> FloatArray:
    """Return two measures of how much the model's output depends on more than the position and the last symbol.

    The first is how far the logits differ within the `pairs` of prefixes, which training increases. The second is how
    often the labels differ within them, times the ratio of a low quantile of the margins to their mean. The second is
    scale-free, so it also works where a copy's logits are much larger than the model's.
    """
    one, other = pairs
    batches = hooked_logits(backend, words, lambda _rows, _block, heads: heads, budget)  # a hook that does nothing
    logits = torch.cat([*batches]).flatten(0, 1).nan_to_num()  # a copy's logits may overflow
    reading = backend.task.readout.read(logits)  # each prefix's `label` and `margin`
    margins = reading.margin[np.unique(pairs)]
    relative_margin = np.quantile(margins, MARGIN_QUANTILE) / margins.mean() if 0 < margins.mean() < np.inf else 0.0
    differing = np.mean(reading.label[one] != reading.label[other])
    logit_gap = float(logit_range(logits[one] - logits[other]).mean())  # the largest change in a logit difference
    return np.array([logit_gap, differing * relative_margin])


def _shuffled(block: Block, rng: np.random.Generator) -> Block:
    """Return the block with the entries of each weight matrix randomly permuted. Biases are unchanged."""

    def shuffle(affine: Affine) -> Affine:
        order = torch.from_numpy(rng.permutation(affine.weight.numel())).to(affine.weight.device)
        return Affine(affine.weight.take(order).view(affine.weight.shape), affine.bias)

    maps: dict[str, Any] = {name: shuffle(affine) for name, affine in vars(block).items() if isinstance(affine, Affine)}
    return replace(block, **maps)
