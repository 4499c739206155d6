"""The branching heuristic of branch and bound: choose the split that should tighten a region's bound most.

A *region* is a set of words of one length. For each transformer block it has a *box*, an interval along each of some
orthonormal axes, that holds the attention output at the last token. An axis split bisects a box, and a letter split
divides the words by their letter (symbol) at one position. `edge_splits.py` explains two further kinds, by *arrival*
and by *entry*. The boxes are propagated as zonotopes. The *error* of linearising norms and activations grows with the
square of the boxes' widths, so a split's *gain* estimates how much it narrows the widths that cause most error.

Regions are split for two purposes. One is to prove the *conditions*, the inequalities that a label demands of the
logits. The other is to fill a block's *table* of bounds on the keys and values at each position. A region's *margin* is
how far its logits are from violating the conditions. Regions that differ only in their last box share one *row* of the
batch's activations (`batch.row`).
"""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.proof.bounds import Bounds
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import PropagatedBatch
from cachestate.proof.prover import edge_splits
from cachestate.proof.prover.influence import LetterShifts
from cachestate.proof.regions import AxisSplit, LetterSplit, Split
from cachestate.util.arrays import BoolArray, FloatArray

# Factors on the gain of a letter split, which also cuts off corners of the boxes that no word reaches. The second is
# for a first box of many dimensions, in which no bisection gains `SMALL_GAIN`. The third is for a region that *needs
# letters*, since bisection cannot prove it. All were chosen by counting the regions of proofs.
LETTER_FACTOR, MANY_AXES_FACTOR, NEEDED_FACTOR = 1.5, 3, 4
SMALL_GAIN = 0.15
# This replaces all three if each neuron's input is bounded by maximising over the region's words, and not only over its
# boxes (`is_constrained`). That makes full use of every letter split.
CONSTRAINED_FACTOR = 5
# The factor on the gain of an entry split, which also rules out letters. It is used only if `is_constrained`; on other
# models it saved no regions. It was chosen, like the next constant, by counting regions on three trained models.
ENTRY_FACTOR = 20
ARRIVAL_SHARE = 1 / 3  # a region is split by arrival if the later blocks' boxes cause over this share of its error
# The weight of a letter's effect on the margin, beside that on the error: usually, and where letters are needed.
MARGIN_WEIGHT, NEEDED_MARGIN_WEIGHT = 0.3, 3
MAX_RELATIVE_ERROR = 1.0  # an output whose error is this multiple of its norm says nothing about later blocks

# Factors on the gain from bisecting the last box. The first two are below 1 because a box that has been bisected can no
# longer be given new, better fitting axes.
PIECE_BISECTION = 0.7  # when filling a table, whose regions are called pieces
# When proving the conditions for a set of words (a case). Their bound is afterwards minimised over the region's words,
# which rules out most of the box anyway.
CASE_BISECTION = 0.4
# When proving conditions with a box for each head. Bisection then also rules out the words outside each half.
HEAD_BISECTION = 3.0


def choose(
    bounds: Bounds,
    batch: PropagatedBatch,
    output: Zonotope,
    last_box_factor: float,
    needs_letters: BoolArray | bool = False,
    slopes: Tensor | None = None,
) -> list[Split | None]:
    """Return the best split of each region, or None where no split can help.

    Args:
        bounds: The model and its tables.
        batch: The regions.
        output: The residual stream after the last block for which they have a box.
        last_box_factor: A factor on the gain from bisecting the last block's box.
        needs_letters: [region] Whether bisection alone is unlikely to prove it.
        slopes: [region, block, axis] The gradient of its margin bound, if letters are also to be judged by that.
    """
    regions = batch.regions
    half = ((regions.high - regions.low) / 2).nan_to_num(0, 0, 0)  # [region, block, axis]
    effects = _effects(batch, output, half, bounds.kept_axes)
    axis_gains = effects / 2
    axis_gains[:, -1] *= last_box_factor
    axis_gain, best = (part.cpu().numpy() for part in axis_gains.flatten(1).max(1))
    block, axis = np.divmod(best, half.shape[2])

    needs_letters = (axis_gain == 0) | needs_letters
    # Along an axis that has been bisected (`is_cut`), a letter split narrows nothing unless it leaves one half without
    # words. So such axes count only where letters are needed.
    is_counted = bounds.to_device(~regions.is_cut[:, 0] | needs_letters[:, None])
    scaled_axes = regions.axes[:, 0] * (is_counted * effects[:, 0] / half[:, 0].clamp(min=1e-300))[..., None]
    shifts = LetterShifts(batch)
    moved = shifts.of_first_block(scaled_axes)  # [region, position, letter, axis]
    if slopes is not None:
        weight = np.where(needs_letters, NEEDED_MARGIN_WEIGHT, MARGIN_WEIGHT)[:, None, None]
        moved = np.concatenate([moved, (weight * shifts.of_margin(slopes))[..., None]], 3)
    position, letter_gain, sides = _letter_splits(moved, shifts.present)
    # `groups` is 1 if all heads share one box.
    has_many_axes = (axis_gain < SMALL_GAIN) & (block == 0) & (bounds.heads[0].groups == 1)
    factor = np.select([needs_letters, has_many_axes], [NEEDED_FACTOR, MANY_AXES_FACTOR], LETTER_FACTOR)
    letter_gain *= CONSTRAINED_FACTOR if bounds.is_constrained else factor
    # Edges are split only to prove conditions, and only with a table of a later block.
    may_split_edges = slopes is not None and half.shape[1] > 1
    by_edges = _edge_splits(bounds, batch, effects, np.maximum(letter_gain, axis_gain)) if may_split_edges else {}

    def split(row: int) -> Split | None:
        if row in by_edges:
            return by_edges[row]
        if letter_gain[row] >= axis_gain[row]:
            return LetterSplit(int(position[row]), tuple(np.flatnonzero(sides[row]).tolist()))
        return AxisSplit(int(block[row]), int(axis[row])) if axis_gain[row] > 0 else None

    return [*map(split, range(len(batch)))]


def _edge_splits(bounds: Bounds, batch: PropagatedBatch, effects: Tensor, other_gain: FloatArray) -> dict[int, Split]:
    """Return, by row, a split of the edges for each region that should have one.

    A split by arrival is taken whenever the later blocks cause enough of the error. A split by entry must gain more
    than `other_gain` [region]. `effects` [region, block, axis] is the result of `_effects`.
    """
    regions, splits = batch.regions, dict[int, Split]()
    if bounds.is_constrained and regions.position.any():  # the first token attends to no entry
        every, (effect, axis) = np.arange(len(batch)), effects[:, -1].max(1)
        # The gain is that of bisecting this axis, times the factor and the share of its width that the entries cause.
        min_share = bounds.to_device(other_gain) / (ENTRY_FACTOR * effect / 2)
        min_range = (min_share * (regions.high - regions.low)[every, -1, axis]).where(min_share < 1, torch.inf)
        splits |= edge_splits.by_entry(batch, regions.axes[every, -1, axis], min_range.cpu().numpy())
    rows = (effects[:, 1:].sum((1, 2)) > ARRIVAL_SHARE * effects.sum((1, 2))).nonzero()[:, 0].cpu().numpy()
    return splits | {row: split for row, split in zip(rows.tolist(), edge_splits.by_arrival(batch[rows])) if split}


def _letter_splits(moved: FloatArray, present: BoolArray) -> tuple[np.ndarray, FloatArray, BoolArray]:
    """Return the position, the gain and the first child's letters [region, letter] of each region's best letter split.

    `moved` [region, position, letter, axis] estimates how far each letter shifts the output. The gain is its mean size
    over the letters that are `present` at a position, and is negative if every position has only one.
    """
    letters, every = present.sum(2), np.arange(len(moved))
    gains = np.where(letters > 1, np.abs(moved).sum((2, 3)) / letters.clip(min=1), -1)
    position = gains.argmax(1)
    return position, gains[every, position], _one_side(moved[every, position], present[every, position])


def _one_side(moved: FloatArray, is_present: BoolArray) -> BoolArray:
    """Return a mask [region, letter] of the letters that move the output the same way as the one that moves it most.

    `moved` [region, letter, axis] holds their shifts. The mask has some of the letters in `is_present`, but never all.
    """
    strongest = np.where(is_present, np.linalg.norm(moved, axis=2), -1).argmax(1)
    is_along = (moved @ moved[np.arange(len(moved)), strongest, :, None])[..., 0] > 0
    is_proper = is_along.any(1, keepdims=True) & (is_present & ~is_along).any(1, keepdims=True)
    return np.where(is_proper, is_along, strongest[:, None] == np.arange(moved.shape[1]))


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

        # `certainty` is 1 if the queries' widths add nothing to the bounds on the attention weights, and falls to 0 as
        # they add more. To that extent, this block's box is wide because the block's input is.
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
