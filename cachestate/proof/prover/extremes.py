"""The words at which a bound is weakest. That is where a flaw shows first."""

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.bounds import Bounds
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import Passage
from cachestate.proof.margins import box_slopes
from cachestate.proof.prover.splitting import letter_pulls
from cachestate.tasks.conditions import Conditions
from cachestate.util.arrays import BoolArray, IntArray, ints

LINEAR_SHARE = 0.75  # of a bound's width
STAGES = 8  # of a region, at most, for each of which a word is made


def holds_wrong_point(
    bounds: Bounds, conditions: Conditions, passage: Passage, state: np.ndarray, slopes: Tensor
) -> BoolArray:
    """[region] whether a point in its boxes breaks the conditions. If so, halving alone may never end.

    The middle is tried. So is the corner that the `slopes` [region, noise] lead down to, once they outweigh the errors.
    """
    network, regions, x = bounds.backend.network, passage.regions, passage.stream(0).centre
    by_axis = box_slopes(bounds, passage, slopes[..., None])[..., 0]
    is_linear = by_axis.abs().sum((1, 2)) > LINEAR_SHARE * slopes.abs().sum(1)
    middle, half = (regions.low + regions.high) / 2, (regions.high - regions.low) / 2
    points = torch.stack([middle, middle - half * by_axis.sign() * is_linear[:, None, None]])
    for heads, table, own in zip(bounds.heads, bounds.tables, (points[..., None, :] @ regions.axes).unbind(2)):
        written = heads.placed(Zonotope.point(own.flatten(0, 2)), table.boxes).centre
        x = heads.block.after_heads(x, written.unflatten(0, own.shape[:2]))
    return (conditions.margins(network.unembed(x), state) <= 0).any(0).cpu().numpy()


def extreme_words(bounds: Bounds, conditions: Conditions, passage: Passage, slopes: Tensor) -> IntArray:
    """[word, position] for a passage of one region: those whose letters pull furthest down the `slopes` [noise]."""
    task, regions = bounds.backend.task, passage.regions
    by_axis = (box_slopes(bounds, passage, slopes[None, :, None])[..., 0] / (regions.high - regions.low))[0]
    directions = (by_axis.nan_to_num(0, 0, 0)[:, None] @ regions.axes[0])[:, 0]
    positions = int(regions.position[0])
    pulls = [letter_pulls(passage.attention(block), positions)[0][0] @ way for block, way in enumerate(directions)]
    scores = np.nan_to_num(-torch.stack(pulls).sum(0).cpu().numpy(), posinf=0, neginf=0)
    free = slice(len(task.tokens.prompt), positions - max(len(task.tokens.suffix) - 1, 0))
    scores = np.where(regions.allowed[0, :positions], scores, -np.inf)[free, :-1]

    stages = np.flatnonzero(regions.stages[0])
    ends = ints(stages[:: (len(stages) - 1) // STAGES + 1] % len(conditions.signs))
    words, sums = conditions.moves.best_words(np.tile(scores, (len(ends), 1, 1)), ends)
    last = np.full((len(words), 0 if task.tokens.suffix else 1), regions.letter[0])
    return ints(np.hstack([words, last])[sums > -np.inf])
