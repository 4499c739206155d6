"""Measures how far fine-tuning has moved a model's weights, and how much its outputs have changed.

Fine-tuning trains the model to agree with an automaton, the *specification*, on each word's *label*: the answer that is
read from the model's logits.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.finetuning.tuner import FineTuner
from cachestate.models.network import Network
from cachestate.models.optimisers import Weights

OTHER_INPUTS = 64  # the most random token sequences on which `other_inputs_kept` is measured
MAX_COMPARED = 2e7  # the most logits for all those sequences together, so a large vocabulary gets fewer sequences


@dataclass(frozen=True)
class Changes:
    """What fine-tuning has changed.

    The model is tested on new random words of the kinds that it was fine-tuned on, some with long runs of one symbol
    or skewed symbol frequencies. All prefixes of a word count if one forward pass labels them all, and otherwise only
    the whole word does. Those for which the specification accepts any answer are left out.

    Attributes:
        weights_moved: The relative change ||new - old|| / ||old|| of all weights together, in the Euclidean norm.
        largest_step: The largest absolute change in one weight.
        right_before: The share of the prefixes on which the model was right.
        right_after: The share on which it now is.
        mean_tv: Where it was right, the mean total variation distance between its old and new output distributions.
            If each output is a separate yes or no, the distance is the largest change in the sigmoid of any logit.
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
    """Compare the model whose parameters are `tensors` with the model from which `tuner` started."""
    both, objective, rng = (tuner.parameters.initial, tensors), tuner.objective, np.random.default_rng([seed, 1])
    old, new = (torch.cat([values[name].flatten() for name in tensors]) for values in both)
    words = tuner.new_words(len(tuner.sample), tuner.length, rng)
    before, after = (objective.scores_in_batches(tuner.network(values), words) for values in both)
    # [word, prefix, output] +1 where the specification needs a high logit, -1 for a low one, and 0 where any will do
    signs = objective.scored_signs[before.states]
    # The `readout` is the rule from logits to labels. Its margin is positive where the label is right.
    was_right, is_right = (objective.readout.margins(one.logits, signs)[signs.any(2)] > 0 for one in (before, after))
    if objective.reads_signs:
        distance = (before.logits.sigmoid() - after.logits.sigmoid()).abs().amax(2)
    else:
        distance = (before.logits.softmax(2) - after.logits.softmax(2)).abs().sum(2) / 2
    distance = distance[signs.any(2)][was_right]

    # The old and the new network with all their outputs. Those above have only the outputs that labels are read from.
    whole = [Network.from_weights(tuner.config, tuner.parameters.weights(values), torch.float32) for values in both]
    if len(whole[0].output.bias) == 1:  # a lone logit is read by its sign, which is to compare it with an output of 0
        whole = [network.with_outputs([0, 1]) for network in whole]
    positions = tuner.task.encoding.token_count(tuner.length)
    count = int(
        np.clip(
            MAX_COMPARED / positions / len(whole[0].output.bias),
            1,
            min(OTHER_INPUTS, len(words), objective.words_at_once),
        )
    )
    tokens = torch.from_numpy(rng.integers(len(whole[0].tokens), size=(count, positions)))  # from the whole vocabulary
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
    """Return the mean, or 0 if there are no values."""
    return float(values.sum() / max(values.numel(), 1))
