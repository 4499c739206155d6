"""Estimates of how far the letter at each position moves the attention output, for a proof search's heuristics.

A *region* is a set of words of one length. Its *letters* are symbol indices, and `present` marks those that occur at
each position. A block's *table* has *entries* that bound its keys and values. The estimates are for a word whose
entries are drawn independently at each position, with the probabilities `prob`, which give each entry a `share` of the
attention and each head a `typical_read` (its weighted mean of values). A region has a *box* around each block's
attention output, and regions that differ only in their last box share one *row* of those estimates.

A letter's *shift* is how far it moves a quantity, such as the *margin* (the gap in logits to a wrong label), relative
to the other letters at its position. So the shifts at one position sum to 0. Nothing here affects soundness.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.attention import Attention
from cachestate.proof.frontier import PropagatedBatch
from cachestate.util.arrays import BoolArray, FloatArray

MIN_SHARE = 1e-12  # of the attention, for all other positions together; a smaller share is lost in rounding


class LetterShifts:
    """The shifts of every letter at every position, for the regions of one batch.

    Let a head of the first block read r on average, and let a position have the share S of its attention. If that
    position's letter has the weight w and the value v, the read moves by w (v - r), less the mean of that over the
    letters, and divided by 1 - S + w. The divisor matters for a head that attends sharply.
    """

    def __init__(self, batch: PropagatedBatch) -> None:
        rows, row = np.unique(batch.row, return_inverse=True)
        self.batch, self.present = batch, batch.activations.present[batch.row]
        attention, shape = batch.activations.attention[0][rows], self.present.shape[1:]
        table, prob = attention.table, attention.prob[:, :-1]
        slot = torch.from_numpy((table.position * shape[1] + table.letter)[: prob.shape[1]]).to(prob.device)

        def summed(by_entry: Tensor) -> Tensor:
            total = by_entry.new_zeros(len(rows), shape[0] * shape[1], *by_entry.shape[2:])
            return total.index_add_(1, slot, by_entry).unflatten(1, shape)

        chance = summed(prob)[..., None, None].clamp(min=1e-300)  # [row, position, letter, 1, 1]
        share = summed(attention.share[..., :-1].permute(1, 2, 0))[..., None]  # [row, position, letter, head, 1]
        pulls = summed(attention.shifts * prob[..., None]).unflatten(3, (len(attention.out), -1))
        others = (1 - share.sum(2, keepdim=True)).clamp(min=MIN_SHARE)
        shifts = (pulls / chance - pulls.sum(2, keepdim=True)) / (others + share / chance)
        self.reads = shifts.flatten(3).flatten(1, 2)[row]  # [region, position x letter, head x d_head]
        self.out = attention.out.flatten(0, 1)  # the output projection

    def of_first_block(self, directions: Tensor) -> FloatArray:
        """Return the shifts [region, position, letter, direction] of the first block's attention output.

        They are measured along `directions` [region, direction, d_model].
        """
        along = (self.reads @ (self.out @ directions.mT)).unflatten(1, self.present.shape[1:])
        return _relative(along.cpu().numpy(), self.present[..., None])

    def of_margin(self, slopes: Tensor) -> FloatArray:
        """Return the shifts [region, position, letter] of a linear bound on the margin.

        `slopes` [region, block, axis] is the bound's gradient along the boxes' axes, each scaled to [-1, 1]. The shifts
        are divided by the most that the bound can differ, within the boxes, from its value at their centres.
        """
        regions = self.batch.regions
        by_axis = slopes / slopes.abs().sum((1, 2), keepdim=True) / ((regions.high - regions.low) / 2)
        directions = by_axis.nan_to_num(0, 0, 0)[:, :, None] @ regions.axes  # [region, block, 1, d_model]
        shifts = self.of_first_block(directions[:, 0])[..., 0]
        for block in range(1, directions.shape[1]):
            shifts += _later_block_shifts(self.batch.attention(block), directions[:, block, 0], self.present)
        return shifts


def entry_shifts(attention: Attention, direction: Tensor) -> Tensor:
    """Return how far each entry [region, entry] moves the attention output along `direction` [region, d_model].

    The estimate is that of `LetterShifts`, with entries in place of letters. An unused entry gets 0.
    """
    prob, share = attention.prob[:, :-1], attention.share[..., :-1]
    position = torch.from_numpy(attention.table.position[: prob.shape[1]]).to(prob.device)

    def at_position(by_entry: Tensor) -> Tensor:
        """Replace each number [..., entry] by the sum over the entries at its position."""
        sums = by_entry.new_zeros(*by_entry.shape[:-1], attention.positions).index_add_(-1, position, by_entry)
        return sums[..., position]

    along = direction @ attention.out.mT  # [head, region, d_head]
    gaps = along @ attention.boxes.value.mT - (along * attention.typical_read).sum(2, keepdim=True)
    weight, others = share / prob.clamp(min=1e-300), (1 - at_position(share)).clamp(min=MIN_SHARE)
    shifts = ((weight * gaps - at_position(share * gaps)) / (others + weight)).sum(0).nan_to_num_(0, 0, 0)
    return (shifts - at_position(prob * shifts)) * (prob > 0)


def _later_block_shifts(attention: Attention, direction: Tensor, present: BoolArray) -> FloatArray:
    """Return the shifts [region, position, letter] along `direction` [region, d_model], in a block after the first.

    Each entry moves the read towards its value. The amount by which it does so more than the average entry at its
    position is attributed to the letters that a word must have in order to use that entry.
    """
    pulls = entry_shifts(attention, direction) * attention.prob[:, :-1]
    assert attention.table.requirements is not None
    by_letter = attention.table.requirements.by_letter(pulls.cpu().numpy(), present)
    return _relative(by_letter * present.sum(2, keepdims=True), present)


def _relative(shifts: FloatArray, present: BoolArray) -> FloatArray:
    """Subtract the mean over the present letters, on axis 2, and give 0 to the others."""
    shifts = np.where(present & np.isfinite(shifts), shifts, 0)
    return (shifts - shifts.sum(2, keepdims=True) / present.sum(2, keepdims=True).clip(min=1)) * present
