"""The words at which a bound is weakest. That is where a flaw shows first."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.base.arrays import BoolArray, IntArray, ints
from cachestate.proof.bounds import Bounds, Passage
from cachestate.proof.prover.splitting import letter_pulls
from cachestate.question.conditions import Conditions

STAGES = 8  # of a region, at most, for each of which a word is made


def has_wrong_centre(bounds: Bounds, conditions: Conditions, passage: Passage, state: np.ndarray) -> BoolArray:
    """[region] whether the middle of its boxes breaks the conditions. If so, halving the last box cannot help."""
    network, regions, x = bounds.runner.network, passage.regions, passage.streams[0].centre
    written = (((regions.low + regions.high) / 2)[:, :, None] @ regions.axes)[:, :, 0]
    for block, own in zip(network.blocks, written.unbind(1)):
        x = block.after_heads(x, own + block.out.bias)
    return (conditions.margins(network.unembed(x), state) <= 0).cpu().numpy()


def extreme_words(bounds: Bounds, conditions: Conditions, passage: Passage, slopes: Tensor) -> IntArray:
    """[word, position] for a passage of one region: those whose letters pull furthest down the `slopes` [noise]."""
    question, regions, kept = bounds.runner.question, passage.regions, bounds.kept_axes
    blocks, width = regions.low.shape[1:]
    earlier = F.pad(slopes[: (blocks - 1) * kept].view(-1, kept), (0, width - kept))
    by_axis = torch.cat([earlier, slopes[None, (blocks - 1) * kept :][:, :width]]) / (regions.high - regions.low)[0]
    directions = (by_axis.nan_to_num(0, 0, 0)[:, None] @ regions.axes[0])[:, 0]
    positions = int(regions.position[0])
    pulls = (letter_pulls(own, positions)[0][0] @ way for own, way in zip(passage.attention, directions))
    scores = np.nan_to_num(-sum(pulls).cpu().numpy(), posinf=0, neginf=0)
    free = slice(len(question.prompt), positions - max(len(question.suffix) - 1, 0))
    scores = np.where(regions.allowed[0, :positions], scores, -np.inf)[free, :-1]

    stages = np.flatnonzero(regions.stages[0])
    ends = stages[:: (len(stages) - 1) // STAGES + 1] % len(conditions.signs)
    words, sums = conditions.moves.best_words(np.tile(scores, (len(ends), 1, 1)), ends)
    last = np.full((len(words), 0 if question.suffix else 1), regions.letter[0])
    return ints(np.hstack([words, last])[sums > -np.inf])
