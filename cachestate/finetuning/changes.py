"""Measures how far fine-tuning has moved a model's weights, and what became of its behaviour."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.finetuning.tuner import FineTuner
from cachestate.models.network import Network
from cachestate.models.optimisers import Weights

OTHER_INPUTS = 64  # random sequences of any tokens
MAX_COMPARED = 2e7  # logits in all of them, which limits their number for a large vocabulary


@dataclass(frozen=True)
class Changes:
    """What fine-tuning has changed. The rates are over the scored prefixes of words with runs and skewed frequencies.

    Attributes:
        weights_moved: The Euclidean length of the change in all weights, divided by that of the weights before.
        largest_step: The largest change in one weight.
        right_before: The share of the prefixes on which the model was right.
        right_after: The share on which it now is.
        mean_tv: Where it was right, the mean total variation distance between its old and new output distributions.
            For outputs that are read by their signs, it is the distance of the output that moved most.
        max_tv: The largest such distance.
        other_inputs_kept: On random sequences of any tokens, which the specification may say nothing about, the share
            of positions at which the top output is unchanged.
    """

    weights_moved: float
    largest_step: float
    right_before: float
    right_after: float
    mean_tv: float
    max_tv: float
    other_inputs_kept: float


@torch.no_grad()
def changes_of(tuner: FineTuner, tensors: Weights, seed: int) -> Changes:
    """Compare the model with those values of the parameters against the one that fine-tuning started from."""
    both, objective, rng = (tuner.parameters.initial, tensors), tuner.objective, np.random.default_rng([seed, 1])
    old, new = (torch.cat([values[name].flatten() for name in tensors]) for values in both)
    words = tuner.new_words(len(tuner.sample), tuner.length, rng)
    before, after = (objective.scores(tuner.network(values), words) for values in both)
    signs = objective.scored_signs[before.states]
    was_right, is_right = (objective.readout.margins(one.logits, signs)[signs.any(2)] > 0 for one in (before, after))
    if objective.reads_signs:
        distance = (before.logits.sigmoid() - after.logits.sigmoid()).abs().amax(2)
    else:
        distance = (before.logits.softmax(2) - after.logits.softmax(2)).abs().sum(2) / 2
    distance = distance[signs.any(2)][was_right]

    whole = [Network.from_weights(tuner.config, tuner.parameters.weights(values), torch.float32) for values in both]
    positions = tuner.task.encoding.token_count(tuner.length)
    count = int(np.clip(MAX_COMPARED / positions / len(whole[0].output.bias), 1, OTHER_INPUTS))
    tokens = torch.from_numpy(rng.integers(len(whole[0].tokens), size=(count, positions)))
    return Changes(
        weights_moved=float((new - old).norm() / old.norm().clamp(min=1e-30)),
        largest_step=float((new - old).abs().max()),
        right_before=_mean(was_right),
        right_after=_mean(is_right),
        mean_tv=_mean(distance),
        max_tv=float(distance.max()) if len(distance) else 0.0,
        other_inputs_kept=_mean(whole[0](tokens).argmax(2) == whole[1](tokens).argmax(2)),
    )


def _mean(values: Tensor) -> float:
    return float(values.sum() / max(values.numel(), 1))
