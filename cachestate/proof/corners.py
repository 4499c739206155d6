"""No word writes into the corners of a region's boxes. By how much, the paths are asked."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.levels import highest_together
from cachestate.proof.domains.reach import multipliers
from cachestate.proof.domains.zonotope import ROUNDING
from cachestate.proof.frontier import Passage
from cachestate.util.arrays import BoolArray

LANES = 16  # directions of one row that are asked together
LEAST_AWAY = 0.6  # of the span, from its middle: a box that is nearer is hardly ever out of reach


def gain(passage: Passage, slopes: Tensor) -> Tensor:
    """[region] by how much, at least, the sum of noise * slopes [region, block, axis] passes its least on every path.

    The paths go on past a face that was cut. So they are asked both with and without the slopes that lead to one.
    """
    regions, blocks = passage.regions, range(slopes.shape[1])
    half, cuts = (regions.high - regions.low) / 2, torch.from_numpy(regions.cuts).to(slopes.device)
    down = (-slopes / half).where(half > 0, 0)  # noise = (written - middle) / half
    to_cut = torch.where(down > 0, cuts[..., 1], cuts[..., 0])
    once, twice = np.arange(len(regions)), np.flatnonzero(to_cut.flatten(1).any(1).cpu().numpy())
    found = shortfalls(passage[np.append(once, twice)], blocks, torch.cat([down.where(~to_cut, 0), down[twice]]))
    found = found.nan_to_num(0, 0, 0).clamp(min=0)
    found[twice] = found[twice].maximum(found[len(once) :])
    apart, together = found[once, : len(blocks)].sum(1), found[once, -1]  # the same, for one block
    return apart.maximum(together)


def is_out_of_reach(passage: Passage) -> BoolArray:
    """[region] whether no path writes into one of its boxes.

    The direction that is tried leaves the span's inner ellipsoid towards the nearest point of the box. Along it, the
    paths stay below corner - shortfall, and the box starts at corner - width. So they miss it if shortfall > width.
    """
    low, high, span = passage.regions.low, passage.regions.high, passage.regions.span
    middle, half = span.mean(3), (span[..., 1] - span[..., 0]) / 2
    away = ((middle.clamp(low, high) - middle) / half).nan_to_num(0, 0, 0)
    directions = (away / half).nan_to_num(0, 0, 0)
    widths = (1 + ROUNDING) * (directions.abs() * (high - low)).sum(2)
    is_out, is_far = np.zeros(len(passage), bool), (away.norm(dim=2) > LEAST_AWAY).cpu().numpy()
    for block in range(low.shape[1]):
        if len(rows := np.flatnonzero(is_far[:, block] & ~is_out)):
            shortfall = shortfalls(passage[rows], [block], directions[rows, block, None])[:, 0]
            is_out[rows] = (shortfall > widths[rows, block]).cpu().numpy()
    return is_out


def is_missed_by_some_head(passage: Passage, steps: int) -> BoolArray:
    """[region] of one block with a box for each head: whether no one path writes into all of them.

    In its box, a head has sum(-m * written) >= sum(-m * face), for multipliers m with the signs of their faces.
    """
    regions, is_missed = passage.regions, np.zeros(len(passage), bool)
    if not len(passage):
        return is_missed
    axes, low, high = regions.axes[:, 0], regions.low[:, 0], regions.high[:, 0]
    rows, first, row = np.unique(passage.row, return_index=True, return_inverse=True)
    found = multipliers(passage.computed.attention[0][rows], axes[first], row, low, high, steps)
    if len(chosen := np.flatnonzero(found.any(1).cpu().numpy())):
        attention, found = passage[chosen].attention(0), found[chosen] / found[chosen].abs().amax(1, keepdim=True)
        faces = -found * high[chosen].where(found > 0, low[chosen])
        levels = (faces - ROUNDING * faces.abs()).unflatten(1, (len(attention.out), -1)).sum(2)
        is_missed[chosen] = attention.stays_below((-found[:, None] @ axes[chosen])[:, 0], levels.T)
    return is_missed


def shortfalls(passage: Passage, blocks: Sequence[int], directions: Tensor) -> Tensor:
    """[region, block] by how much, at least, the paths stay below the highest corner of each of those boxes.

    The directions [region, block, axis] are in the boxes' axes. For several blocks, one more column is for all of
    them together. It is NaN where nothing is known.
    """
    regions = passage.regions
    low, high, axes = (part[:, list(blocks)] for part in (regions.low, regions.high, regions.axes))
    corners = directions * high.where(directions > 0, low)
    corners = corners.sum(2) - ROUNDING * corners.abs().sum(2)
    if len(blocks) > 1:
        corners = torch.cat([corners, corners.sum(1, keepdim=True)], 1)

    rows, group, lane = _lanes(passage.row)
    table = directions.new_zeros(len(rows), lane.max() + 1, *directions.shape[1:])
    table[group, lane] = (directions[:, :, None] @ axes)[:, :, 0]
    attention, highest = [passage.computed.attention[block] for block in blocks], []
    for part in attention[-1].in_parts(len(rows), table.shape[1]):
        levels = [own[rows[part]].along(asked) for own, asked in zip(attention, table[part].unbind(2))]
        together = [highest_together(levels)] if len(blocks) > 1 else []
        highest.append(torch.stack([own.highest() for own in levels] + together, 2))
    return corners - torch.cat(highest)[group, lane]


def _lanes(row: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Groups the regions that share a row. Gives the row [group], and the group and the lane [region]."""
    order = np.argsort(row, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(row)) - np.searchsorted(row[order], row[order])  # among the regions of its row
    groups, group = np.unique(np.stack([row, rank // LANES]), axis=1, return_inverse=True)
    return groups[0], group.ravel(), rank % LANES
