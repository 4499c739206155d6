"""The branching heuristic of branch and bound: choose the split that should tighten a region's bound most.

A *region* is a set of words with one box per block around the attention output. An axis split bisects a box, and a
letter split divides the words by their letter (symbol) at one position. The relaxation error grows with the square of
the boxes' widths, so each split is scored by how much it narrows the widths that matter.

Regions are split both to prove the *conditions*, the inequalities that a label demands of the logits, and to fill a
block's *table*, whose entries bound its keys and values. Regions that differ only in their last box share one *row* of
abstract activations.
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

LETTER_SPLIT_FACTOR = 1.5  # favours letter splits, which also remove corners that no word reaches
VIOLATION_FACTOR = 4  # replaces that factor where a point in the boxes violates the conditions
MAX_RELATIVE_ERROR = 1.0  # an output whose error is this multiple of its length says nothing about later blocks

# Factors on the gain from bisecting the last box. Other splits should come first, since bisection fixes the box's axes.
# This matters more when proving conditions (for a case) than when filling a table (with pieces), since a case's bound
# is then minimised over real words, which rules out most of the box.
PIECE_BISECTION, CASE_BISECTION = 0.7, 0.4
HEAD_BISECTION = 3.0  # where each head has its own box, bisection also rules out the words beyond the cut


def choose(
    bounds: Bounds, batch: PropagatedBatch, output: Zonotope, has_violation: BoolArray, last_box_factor: float
) -> list[Split | None]:
    """Return the best split of each region, or None where no split can help.

    Args:
        bounds: The model and its tables.
        batch: The regions.
        output: The output of their last block.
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

    # A letter's influence along a bisected axis narrows nothing, unless it leaves one child without words.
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

    The gain is measured along `scaled_axes` [region, block, axis, d_model].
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

    Returns that shift [row, position, letter, d_model], and each letter's probability [row, position, letter] if usable
    table entries are drawn uniformly.
    """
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
    """Return a mask [region, letter] of the letters that move the output the same way as the strongest one.

    It has at least one of the letters that are present, and never all of them.
    """
    strongest = moved.norm(dim=2).where(is_present, -1).argmax(1)
    is_along = (moved @ moved[torch.arange(len(moved)), strongest, :, None])[..., 0] > 0
    is_proper = (is_along.any(1) & (is_present & ~is_along).any(1))[:, None]
    return is_along.where(is_proper, F.one_hot(strongest, moved.shape[1]) > 0).cpu().numpy()


def _effects(batch: PropagatedBatch, last: Zonotope, half: Tensor, kept: int) -> Tensor:
    """Estimate the elasticity [region, block, axis] of the output's error with respect to each box width.

    That is the relative fall in the error for a relative fall in the width. It is taken at the last block's output, or
    at the first block whose error reaches `MAX_RELATIVE_ERROR`. Each size below is a sum of parts, so its elasticity is
    the mean of theirs, weighted by size.

    `last` is the last block's output, and `half` [region, block, axis] holds the boxes' half-widths. The first `kept`
    axes of a box keep their own noise symbols in later blocks, and the `minor` ones join the error.
    """
    (count, blocks, width), activations, row = half.shape, batch.activations, batch.row

    def total(by_axis: Tensor) -> Tensor:
        return by_axis.sum((1, 2), keepdim=True)

    def in_block(block: int, by_axis: Tensor) -> Tensor:
        return F.pad(by_axis[:, None], (width - by_axis.shape[1], 0, block, blocks - block - 1))

    error_elasticity = effects = torch.zeros_like(half)  # of the error that enters a block
    is_done = torch.zeros(count, 1, 1, dtype=torch.bool, device=half.device)
    for block in range(blocks):
        lengths, error, _ = (size[row] for size in _sizes(activations.streams[block]))
        lengths = F.pad(lengths.unflatten(1, (block, kept)), (0, width - kept, 0, blocks - block))
        entering = (lengths + error * error_elasticity).nan_to_num(0, 0, 0)
        entering_size = (total(lengths) + error).nan_to_num(0, 0, 0) + 1e-300

        # Where the attention weights are uncertain, a box is wide because the set of queries is.
        uncertainty = (1 - activations.attention[block].certainty[row, None, None]) ** 2 * (block > 0)
        box = in_block(block, half[:, block])
        by_queries = uncertainty * total(box) * entering / entering_size
        sum_elasticity = (entering + by_queries + (1 - uncertainty) * box) / (entering_size + total(box))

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
    """Return the norms of a zonotope's generators [set, noise], of its ellipsoids [set, 1, 1] and of its centre."""
    length = x.centre.norm(dim=1)[:, None, None]
    balls = sum((ball.norm(dim=(1, 2), keepdim=True) for ball in x.balls), torch.zeros_like(length))
    return x.generators.norm(dim=2), balls, length
