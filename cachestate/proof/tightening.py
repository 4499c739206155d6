"""Tighten box bounds, and prune regions that contain no word, with Viterbi passes.

A *region* is a set of paths through the *trellis*, the layered DAG of all words, with one box per block around the
last token's attention output. A box runs from `low` to `high` along orthonormal `axes`. Branch and bound bisects the
boxes: `cuts` [region, block, axis, low or high] marks the faces that bisection made, and `span`, of the same shape, is
the box before any cut. A linear bound over a box is weakest at a corner, which usually no word reaches. These functions
optimise the linear term over the region's paths instead.

A `PropagatedBatch` holds regions with bounds on their attention weights, from which a Viterbi pass bounds the attention
output along a direction. Regions that differ only in their last box share one *row* of those bounds. `ROUNDING` is the
relative error that is allowed for in float64 arithmetic.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.frank_wolfe import multipliers
from cachestate.proof.domains.joint_bounds import joint_upper_bound
from cachestate.proof.domains.zonotope import ROUNDING
from cachestate.proof.frontier import PropagatedBatch
from cachestate.util.arrays import BoolArray
from cachestate.util.lanes import LANES

MIN_OFFSET = 0.6  # a box within this many half-widths of the uncut box's middle is rarely empty, so is not tested


def path_gain(batch: PropagatedBatch, slopes: Tensor) -> Tensor:
    """Return a lower bound [region] on how far a linear form stays above its minimum over the boxes, on every path.

    The form is the dot product of `slopes` [region, block, axis] and the attention output's coordinates in the boxes,
    scaled to [-1, 1]. Some paths lie beyond a face that bisection made. So the bound is computed both with and without
    the axes along which the form decreases towards such a face, and the better one is kept.
    """
    regions, blocks = batch.regions, range(slopes.shape[1])
    half, cuts = (regions.high - regions.low) / 2, torch.from_numpy(regions.cuts).to(slopes.device)
    descent = (-slopes / half).where(half > 0, 0)  # scaled coordinate = (attention output - middle) / half
    points_at_cut = torch.where(descent > 0, cuts[..., 1], cuts[..., 0])
    # All regions are bounded once without those axes, and those that have any are bounded a second time with them.
    once, twice = np.arange(len(regions)), np.flatnonzero(points_at_cut.flatten(1).any(1).cpu().numpy())
    gaps = shortfalls(
        batch[np.append(once, twice)], blocks, torch.cat([descent.where(~points_at_cut, 0), descent[twice]])
    )
    gaps = gaps.nan_to_num(0, 0, 0).clamp(min=0)
    gaps[twice] = gaps[twice].maximum(gaps[len(once) :])
    separate, joint = gaps[once, : len(blocks)].sum(1), gaps[once, -1]  # equal if there is one block
    return separate.maximum(joint)


def is_out_of_reach(batch: PropagatedBatch) -> BoolArray:
    """Return for each region whether it is shown that one of its boxes holds no path's attention output.

    One direction is tried for each box. It points from the ellipsoid inscribed in the uncut box to the nearest point of
    the cut one. Along it, the cut box reaches from top - width to top, and all paths stay below top - shortfall (see
    `shortfalls`). So they miss the box if shortfall > width.
    """
    low, high, span = batch.regions.low, batch.regions.high, batch.regions.span
    middle, half = span.mean(3), (span[..., 1] - span[..., 0]) / 2
    offset = ((middle.clamp(low, high) - middle) / half).nan_to_num(0, 0, 0)
    directions = (offset / half).nan_to_num(0, 0, 0)
    widths = (1 + ROUNDING) * (directions.abs() * (high - low)).sum(2)
    is_out, is_far = np.zeros(len(batch), bool), (offset.norm(dim=2) > MIN_OFFSET).cpu().numpy()
    for block in range(low.shape[1]):
        if len(rows := np.flatnonzero(is_far[:, block] & ~is_out)):
            shortfall = shortfalls(batch[rows], [block], directions[rows, block, None])[:, 0]
            is_out[rows] = (shortfall > widths[rows, block]).cpu().numpy()
    return is_out


def is_missed_by_some_head(batch: PropagatedBatch, steps: int) -> BoolArray:
    """Return for each region whether it is shown that no path puts the outputs of all heads inside the box.

    This is for a model of one block whose box has separate axes for each head. Take a multiplier m for each axis, with
    the upper face if m > 0 and the lower one otherwise. Inside the box, a head satisfies sum(-m * output) >=
    sum(-m * face). A Frank-Wolfe search of at most `steps` steps proposes multipliers, and a Viterbi pass tests whether
    every path violates that inequality for some head.
    """
    regions, is_missed = batch.regions, np.zeros(len(batch), bool)
    if not len(batch):
        return is_missed
    axes, low, high = regions.axes[:, 0], regions.low[:, 0], regions.high[:, 0]
    rows, first, row = np.unique(batch.row, return_index=True, return_inverse=True)
    factors = multipliers(batch.activations.attention[0][rows], axes[first], row, low, high, steps)
    if len(chosen := np.flatnonzero(factors.any(1).cpu().numpy())):
        attention, factors = batch[chosen].attention(0), factors[chosen] / factors[chosen].abs().amax(1, keepdim=True)
        faces = -factors * high[chosen].where(factors > 0, low[chosen])
        heads = len(attention.out)
        levels = (faces - ROUNDING * faces.abs()).unflatten(1, (heads, -1)).sum(2)  # [region, head] sum(-m * face)
        is_missed[chosen] = attention.stays_below((-factors[:, None] @ axes[chosen])[:, 0], levels.T)
    return is_missed


def shortfalls(batch: PropagatedBatch, blocks: Sequence[int], directions: Tensor) -> Tensor:
    """Return a lower bound [region, block] on how far all paths stay below the highest corner of each block's box.

    Height is measured along `directions` [region, block, axis], given in the boxes' axes. With several blocks, one more
    column bounds the sum over all of them on a common path. NaN means that there is no bound.
    """
    regions = batch.regions
    low, high, axes = (part[:, list(blocks)] for part in (regions.low, regions.high, regions.axes))
    corners = directions * high.where(directions > 0, low)
    corners = corners.sum(2) - ROUNDING * corners.abs().sum(2)
    if len(blocks) > 1:
        corners = torch.cat([corners, corners.sum(1, keepdim=True)], 1)

    rows, group, slot = _groups(batch.row)
    grouped = directions.new_zeros(len(rows), LANES, *directions.shape[1:])
    grouped[group, slot] = (directions[:, :, None] @ axes)[:, :, 0]
    attention, highest = [batch.activations.attention[block] for block in blocks], []
    is_joint = len(blocks) > 1
    for part in attention[-1].chunks(len(rows), keeps_terms=is_joint):  # a few at a time, to save memory
        head_bounds = [  # [block] an upper bound on each head's output; `highest()` bounds their sum
            block_attention.along(rows[part], block_directions, keeps_terms=is_joint)
            for block_attention, block_directions in zip(attention, grouped[part].unbind(2))
        ]
        joint = [joint_upper_bound(head_bounds)] if is_joint else []
        highest.append(torch.stack([bounds.highest() for bounds in head_bounds] + joint, 2))
    return corners - torch.cat(highest)[group, slot]


def _groups(row: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the regions that share a row of attention bounds, up to `LANES` (the width of a SIMD vector) at a time.

    Returns each group's row [group], and each region's group and slot in that group [region].
    """
    order = np.argsort(row, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(row)) - np.searchsorted(row[order], row[order])  # among the regions of its row
    groups, group = np.unique(np.stack([row, rank // LANES]), axis=1, return_inverse=True)
    return groups[0], group.ravel(), rank % LANES
