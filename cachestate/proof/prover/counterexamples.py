"""Counterexample heuristics for branch and bound: try the points and words at which a region's bound is weakest.

The claim to be proved is that a model gives an automaton's labels. `Conditions` has the automaton's transitions
(`moves`), and for each state the inequalities on the logits that give its label (`signs` [state, output]). The *margin*
is how far the logits are from violating those of the `state` that a word ends in.

A *region* is a set of words that share their last token and its `position`; if that token is a symbol, `letter` is its
index. Its activations say which symbols are `present` at each earlier position, and its `stages` where a word may be
before the last token. A stage is a pair of an automaton state and the number k of tokens read of the fixed suffix that
follows every word. It is stored as state + k * (the number of states). For each transformer block, a box from `low` to
`high` along orthonormal `axes` bounds the attention output at the last token.

`Bounds` propagates regions through the model as zonotopes, and gives a `PropagatedBatch`. `slopes` is the gradient of a
region's lower bound on the margin with respect to each [block, axis] of its boxes.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.bounds import Bounds
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import PropagatedBatch
from cachestate.proof.margins import Margins
from cachestate.proof.prover.influence import LetterShifts
from cachestate.tasks.conditions import Conditions
from cachestate.util.arrays import BoolArray, IntArray, ints

# A margin bound is lowered by the boxes' widths and by the error of relaxing nonlinearities. If the boxes cause less
# than this share of that loss, the slopes say little about which corner is the worst.
LINEAR_SHARE = 0.75
MAX_STAGES = 8  # the most stages of a region for which a word is built


def has_violating_point(
    bounds: Bounds, conditions: Conditions, batch: PropagatedBatch, state: np.ndarray, margins: Margins
) -> BoolArray:
    """Return whether a point that violates the conditions is found in each region's boxes.

    If there is one, bisecting the boxes may never prove the region. The centre is tried. So is the corner at which the
    linear bound in `margins` is lowest, if the boxes cause over `LINEAR_SHARE` of the loss in that bound.
    """
    # `x` starts as the residual vector of the last token, before the first block.
    network, regions, x = bounds.backend.network, batch.regions, batch.stream(0).centre
    reach = margins.slopes.abs().sum((1, 2))
    is_linear = reach > LINEAR_SHARE * (reach + bounds.to_device(margins.error))
    middle, half = (regions.low + regions.high) / 2, (regions.high - regions.low) / 2
    points = torch.stack([middle, middle - half * margins.slopes.sign() * is_linear[:, None, None]])
    # Run each block with the points as its attention outputs. A `table` bounds the block's keys and values.
    for heads, table, outputs in zip(bounds.heads, bounds.tables, (points[..., None, :] @ regions.axes).unbind(2)):
        written = heads.to_residual(Zonotope.point(outputs.flatten(0, 2)), table.boxes).centre
        x = heads.block.after_heads(x, written.unflatten(0, outputs.shape[:2]))
    return (conditions.margins(network.unembed(x), state) <= 0).any(0).cpu().numpy()


def extreme_words(bounds: Bounds, conditions: Conditions, batch: PropagatedBatch, slopes: Tensor) -> IntArray:
    """Return words [word, position] that are estimated to have the lowest margin in the batch's only region.

    Each symbol at each position is scored by how far it shifts the attention outputs against `slopes`. A
    Viterbi pass then finds the word with the highest total for each of up to `MAX_STAGES` of the region's stages.
    """
    task, regions = bounds.backend.task, batch.regions
    positions, scores = int(regions.position[0]), -LetterShifts(batch).of_margin(slopes[None])[0]
    # Only the word's symbols are free, not the fixed prompt and suffix around it. The last column of `scores`
    # [position, symbol + 1] stands for those fixed tokens, and is dropped.
    free = slice(len(task.tokens.prompt), positions - max(len(task.tokens.suffix) - 1, 0))
    scores = np.where(batch.activations.present[batch.row[0]], scores, -np.inf)[free, :-1]

    stages = np.flatnonzero(regions.stages[0])
    ends = ints(stages[:: (len(stages) - 1) // MAX_STAGES + 1] % len(conditions.signs))  # the stages' states
    words, sums = conditions.moves.best_words(np.tile(scores, (len(ends), 1, 1)), ends)
    last = np.full((len(words), 0 if task.tokens.suffix else 1), regions.letter[0])
    return ints(np.hstack([words, last])[sums > -np.inf])
