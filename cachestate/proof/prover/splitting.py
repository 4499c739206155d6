"""The branching heuristic of branch and bound: choose the split that should tighten a region's bound most.

A *region* is a set of words of one length. For each transformer block it has a *box*, an interval along each of some
orthonormal axes, that holds the attention output at the last token. An axis split bisects a box, and a letter split
divides the words by their letter (symbol) at one position. The boxes are propagated as zonotopes. The *error* of
linearising norms and activations grows with the square of the boxes' widths, so a split's *gain* estimates how much it
narrows the widths that cause most error.

Regions are split for two purposes. One is to prove the *conditions*, the inequalities that a label demands of the
logits. The other is to fill a block's *table*, whose *entries* each bound the keys and values of some of the words at
one position. Regions that differ only in their last box share one *row* of the batch's activations (`batch.row`).
"""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.proof.bounds import Bounds
from cachestate.proof.domains.attention import Attention
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import PropagatedBatch
from cachestate.proof.regions import AxisSplit, LetterSplit, Split
from cachestate.util.arrays import BoolArray

LETTER_SPLIT_FACTOR = 1.5  # favours letter splits, which also cut off corners of the boxes that no word reaches
VIOLATION_FACTOR = 4  # replaces that factor where a point in the boxes violates the conditions
MAX_RELATIVE_ERROR = 1.0  # an output whose error is this multiple of its norm says nothing about later blocks

# Factors on the gain from bisecting the last box. The first two are below 1 because a bisected box must keep its axes.
PIECE_BISECTION = 0.7  # when filling a table
# When proving conditions. Their bound is afterwards minimised over real words, which rules out most of the box anyway.
CASE_BISECTION = 0.4
# When proving conditions with a box for each head. Bisection then also rules out the words outside each half.
HEAD_BISECTION = 3.0


def choose(
    bounds: Bounds, batch: PropagatedBatch, output: Zonotope, has_violation: BoolArray, last_box_factor: float
) -> list[Split | None]:
    """Return the best split of each region, or None where no split can help.

    Args:
        bounds: The model and its tables.
        batch: The regions.
        output: The residual stream after the last block for which they have a box.
        has_violation: [region] Whether a point in its boxes is known to violate the conditions.
        last_box_factor: A factor on the gain from bisecting the last block's box.
    """
    regions = batch.regions
    half = ((regions.high - regions.low) / 2).nan_to_num(0, 0, 0)  # [region, block, axis]
    effects = _effects(batch, output, half, bounds.kept_axes)
    axis_gains = effects / 2
    axis_gains[:, -1] *= last_box_factor
    axis_gain, best = axis_gains.flatten(1).max(1)
    splits: list[Split | None] = [
        AxisSplit(*divmod(axis, half.shape[2])) if gain > 0 else None
        for axis, gain in zip(best.tolist(), axis_gain.tolist())
    ]

    # Along an axis that has been bisected (`is_cut`), a letter split narrows nothing unless it leaves one half without
    # words. So such axes, and the blocks after the first, count only if there is a violation or no axis split helps.
    has_violation = has_violation | (axis_gain == 0).cpu().numpy()
    is_counted = bounds.to_device(~regions.is_cut | has_violation[:, None, None])
    scaled_axes = regions.axes * (is_counted * effects / half.clamp(min=1e-300))[..., None]
    for rows, blocks in (np.flatnonzero(~has_violation), 1), (np.flatnonzero(has_violation), half.shape[1]):
        if len(rows):
            min_gain = axis_gain[rows] / bounds.to_device(
                np.where(has_violation[rows], VIOLATION_FACTOR, LETTER_SPLIT_FACTOR)
            )
            for index, letter_split in _letter_splits(batch[rows], scaled_axes[rows, :blocks], min_gain):
                splits[rows[index]] = letter_split
    return splits


def _letter_splits(batch: PropagatedBatch, scaled_axes: Tensor, min_gain: Tensor) -> list[tuple[int, LetterSplit]]:
    """Return the index and the best letter split of each region that has one with a gain of at least `min_gain`.

    The gain is how far the letters at one position move the attention output along `scaled_axes`
    [region, block, axis, d_model], on average.
    """
    rows, row = np.unique(batch.row, return_inverse=True)
    positions = int(batch.regions.position.max())
    shifts, prob = zip(
        *(letter_shifts(item[rows], positions) for item in batch.activations.attention[: scaled_axes.shape[1]])
    )
    is_present = (prob[0] > 0)[row]  # [region, position, letter]
    moved = torch.cat([item[row].flatten(1, 2) @ axes.mT for item, axes in zip(shifts, scaled_axes.unbind(1))], 2)
    moved = moved.nan_to_num_(0, 0, 0).unflatten(1, is_present.shape[1:])
    letters = is_present.sum(2)
    score = (moved.abs().sum((2, 3)) / letters).where(letters > 1, -1)
    gain, position = F.pad(score, (0, 1), value=-1).max(1)
    chosen = (gain >= min_gain).nonzero()[:, 0]
    if not len(chosen):
        return []
    sides = _one_side(moved[chosen, position[chosen]], is_present[chosen, position[chosen]])
    splits = zip(chosen.tolist(), position[chosen].tolist(), sides)
    return [(index, LetterSplit(item, tuple(np.flatnonzero(side).tolist()))) for index, item, side in splits]


def letter_shifts(attention: Attention, positions: int) -> tuple[Tensor, Tensor]:
    """Estimate how far each letter moves the attention output, relative to the other letters at its position.

    Returns that shift [row, position, letter, d_model], and each letter's probability [row, position, letter] if at
    each position one of the table entries that the row's words use is drawn uniformly.
    """
    # `attention.prob` and `attention.shifts` give each entry's probability and shift, before the output projection
    # `attention.out`. The last column of `prob` is the query's own token. `letters` is the number of letters.
    table, prob, letters = attention.table, attention.prob[:, :-1], attention.table.trellis.letters
    slot = (table.position.clip(max=positions) * letters + table.letter)[: prob.shape[1]]

    def summed(by_entry: Tensor) -> Tensor:
        total = by_entry.new_zeros(len(prob), (positions + 1) * letters, by_entry.shape[2])
        total.index_add_(1, torch.from_numpy(slot).to(prob.device), by_entry)
        return total.unflatten(1, (positions + 1, letters))[:, :-1]  # the last slot collects all later entries

    total = summed(prob[..., None])
    shifts, is_present = summed(attention.shifts * prob[..., None]) / total.clamp(min=1e-300), total > 0
    shifts = (shifts - shifts.sum(2, keepdim=True) / is_present.sum(2, keepdim=True).clamp(min=1)) * is_present
    return shifts @ attention.out.flatten(0, 1), total[..., 0]


def _one_side(moved: Tensor, is_present: Tensor) -> np.ndarray:
    """Return a mask [region, letter] of the letters that move the output the same way as the one that moves it most.

    `moved` [region, letter, axis] holds their shifts. The mask has some of the letters in `is_present`, but never all.
    """
    strongest = moved.norm(dim=2).where(is_present, -1).argmax(1)
    is_along = (moved @ moved[torch.arange(len(moved)), strongest, :, None])[..., 0] > 0
    is_proper = (is_along.any(1) & (is_present & ~is_along).any(1))[:, None]
    return is_along.where(is_proper, F.one_hot(strongest, moved.shape[1]) > 0).cpu().numpy()


def _effects(batch: PropagatedBatch, last: Zonotope, half: Tensor, kept: int) -> Tensor:
    """Estimate the elasticity [region, block, axis] of the output's error with respect to each box width.

    The elasticity is d log(error) / d log(width). It is taken at the last block's output, or at the first block whose
    error reaches `MAX_RELATIVE_ERROR`. The size of each set below is a sum of terms, so its elasticity is the mean of
    the terms' elasticities, weighted by their sizes.

    `last` is the last block's output, and `half` [region, block, axis] holds the boxes' half-widths. The first `kept`
    axes of a box keep their own noise symbols in later blocks. The other axes (`minor`) are added to the error, which
    is passed on as ellipsoids.
    """
    (count, blocks, width), activations, row = half.shape, batch.activations, batch.row

    def total(by_axis: Tensor) -> Tensor:
        return by_axis.sum((1, 2), keepdim=True)

    def in_block(block: int, by_axis: Tensor) -> Tensor:
        """Pad one block's values for its last axes with zeros, to the shape [region, block, axis]."""
        return F.pad(by_axis[:, None], (width - by_axis.shape[1], 0, block, blocks - block - 1))

    effects = torch.zeros_like(half)  # the result
    error_elasticity = torch.zeros_like(half)  # of the error that enters a block
    is_done = torch.zeros(count, 1, 1, dtype=torch.bool, device=half.device)
    for block in range(blocks):
        # `streams` holds each block's input, and `lengths` the sizes of the earlier boxes' kept axes within it.
        lengths, error, _ = (size[row] for size in _sizes(activations.streams[block]))
        lengths = F.pad(lengths.unflatten(1, (block, kept)), (0, width - kept, 0, blocks - block))
        entering = (lengths + error * error_elasticity).nan_to_num(0, 0, 0)
        entering_size = (total(lengths) + error).nan_to_num(0, 0, 0) + 1e-300

        # `certainty` is 1 if the attention weights are known exactly, and falls to 0 as their bounds widen. To the
        # extent that they are uncertain, this block's box is wide because the queries, and so the block's input, are.
        uncertainty = (1 - activations.attention[block].certainty[row, None, None]) ** 2 * (block > 0)
        box = in_block(block, half[:, block])
        by_queries = uncertainty * total(box) * entering / entering_size
        sum_elasticity = (entering + by_queries + (1 - uncertainty) * box) / (entering_size + total(box))

        # The output's generators are the earlier boxes' kept axes, then this box's axes, then this block's new errors.
        # Its ellipsoids are the error that is `carried` over from earlier blocks.
        is_last, first = block == blocks - 1, block * kept
        sizes, carried, length = _sizes(last) if is_last else (size[row] for size in _sizes(activations.outputs[block]))
        minor = in_block(block, sizes[:, first + kept : first + width]) * (not is_last)
        new_error = sizes[:, first + width :].sum(1)[:, None, None]
        total_error = new_error + carried + total(minor)
        error_elasticity = (2 * new_error * sum_elasticity + carried * error_elasticity + minor) / (
            total_error + 1e-300
        )
        has_diverged = ~(total_error < MAX_RELATIVE_ERROR * length)
        effects = effects.where(is_done, sum_elasticity.where(has_diverged | (total_error == 0), error_elasticity))
        is_done |= has_diverged
    return effects


def _sizes(x: Zonotope) -> tuple[Tensor, Tensor, Tensor]:
    """Return the norms of a zonotope's generators [set, noise], of its ellipsoids (`balls`) and of its centre.

    The last two have the shape [set, 1, 1].
    """
    length = x.centre.norm(dim=1)[:, None, None]
    balls = sum((ball.norm(dim=(1, 2), keepdim=True) for ball in x.balls), torch.zeros_like(length))
    return x.generators.norm(dim=2), balls, length
