"""Which split helps a region most. A bound's error grows with the square of the widths, so those are narrowed."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.proof.bounds import Bounds
from cachestate.proof.domains.attention import Attention
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import Passage
from cachestate.proof.regions import Halving, Parting, Split
from cachestate.util.arrays import BoolArray

PARTING_GAIN = 1.5  # parting by letters also drops corners that no word reaches, which halving keeps
NEEDED_GAIN = 4  # and where such a corner breaks the conditions, that is worth more
WILD = 1.0  # of its length: an output with a larger error says nothing of what comes after it

# Factors on the gain of halving the last box. Other splits had best come first, since a cut fixes the box's axes.
# That holds the more for a case, where the paths then rule out most of the box.
PIECE_HALVING, CASE_HALVING = 0.7, 0.4
HEAD_HALVING = 3.0  # where each head has a box, a cut also rules out the paths that write past it


def choose(
    bounds: Bounds, passage: Passage, output: Zonotope, has_corner: BoolArray, last_box: float
) -> list[Split | None]:
    """None where no split can help. `output` is the last block's; `has_corner` [region] if one is wrong.

    `last_box` is a factor on the gain of halving that box.
    """
    regions = passage.regions
    half = ((regions.high - regions.low) / 2).nan_to_num(0, 0, 0)  # [region, block, axis]
    effects = _effects(passage, output, half, bounds.kept_axes)
    halving_gains = effects / 2
    halving_gains[:, -1] *= last_box
    halving_gain, best = halving_gains.flatten(1).max(1)
    splits: list[Split | None] = [
        Halving(*divmod(axis, half.shape[2])) if gain > 0 else None
        for axis, gain in zip(best.tolist(), halving_gain.tolist())
    ]

    # A letter's pull along an axis that was cut narrows nothing, unless it leaves one part without words.
    has_corner = has_corner | (halving_gain == 0).cpu().numpy()
    counts = bounds.there(~regions.is_cut | has_corner[:, None, None])
    scaled_axes = regions.axes * (counts * effects / half.clamp(min=1e-300))[..., None]
    for rows, blocks in (np.flatnonzero(~has_corner), 1), (np.flatnonzero(has_corner), half.shape[1]):
        if len(rows):
            least_gain = halving_gain[rows] / bounds.there(np.where(has_corner[rows], NEEDED_GAIN, PARTING_GAIN))
            for place, parting in _partings(passage[rows], scaled_axes[rows, :blocks], least_gain):
                splits[rows[place]] = parting
    return splits


def _partings(passage: Passage, scaled_axes: Tensor, least_gain: Tensor) -> list[tuple[int, Parting]]:
    """The best of each region that has one with that gain. `scaled_axes` [region, block, axis, d_model] measure it."""
    rows, row = np.unique(passage.row, return_inverse=True)
    positions = int(passage.regions.position.max())
    pulls, odds = zip(
        *(letter_pulls(own[rows], positions) for own in passage.computed.attention[: scaled_axes.shape[1]])
    )
    is_there = (odds[0] > 0)[row]  # [region, position, letter]
    moved = torch.cat([own[row].flatten(1, 2) @ axes.mT for own, axes in zip(pulls, scaled_axes.unbind(1))], 2)
    moved = moved.nan_to_num_(0, 0, 0).unflatten(1, is_there.shape[1:])
    letters = is_there.sum(2)
    influence = (moved.abs().sum((2, 3)) / letters).where(letters > 1, -1)
    gain, position = F.pad(influence, (0, 1), value=-1).max(1)
    places = (gain >= least_gain).nonzero()[:, 0]
    if not len(places):
        return []
    sides = _one_side(moved[places, position[places]], is_there[places, position[places]])
    parted = zip(places.tolist(), position[places].tolist(), sides)
    return [(place, Parting(own, tuple(np.flatnonzero(side).tolist()))) for place, own, side in parted]


def letter_pulls(attention: Attention, positions: int) -> tuple[Tensor, Tensor]:
    """[row, position, letter, d_model] about how far it moves what is written, beside its rivals; and its odds."""
    table, odds, letters = attention.table, attention.odds[:, :-1], attention.table.trellis.letters
    place = (table.position.clip(max=positions) * letters + table.letter)[: odds.shape[1]]

    def summed(by_entry: Tensor) -> Tensor:
        total = by_entry.new_zeros(len(odds), (positions + 1) * letters, by_entry.shape[2])
        total.index_add_(1, torch.from_numpy(place).to(odds.device), by_entry)
        return total.unflatten(1, (positions + 1, letters))[:, :-1]  # the last holds all entries that lie further

    total = summed(odds[..., None])
    pulls, is_there = summed(attention.pulls * odds[..., None]) / total.clamp(min=1e-300), total > 0
    pulls = (pulls - pulls.sum(2, keepdim=True) / is_there.sum(2, keepdim=True).clamp(min=1)) * is_there
    return pulls @ attention.out.flatten(0, 1), total[..., 0]


def _one_side(moved: Tensor, is_there: Tensor) -> np.ndarray:
    """[region, letter] those that pull the same way as the one that pulls most: at least one, and never all."""
    strongest = moved.norm(dim=2).where(is_there, -1).argmax(1)
    is_along = (moved @ moved[torch.arange(len(moved)), strongest, :, None])[..., 0] > 0
    is_proper = (is_along.any(1) & (is_there & ~is_along).any(1))[:, None]
    return is_along.where(is_proper, F.one_hot(strongest, moved.shape[1]) > 0).cpu().numpy()


def _effects(passage: Passage, last: Zonotope, half: Tensor, kept: int) -> Tensor:
    """[region, block, axis] by what share the error of the last tame output falls, for a share off that width.

    Each size below is a sum of parts, and its dependence on the widths is the mean of theirs, weighted by size.
    """
    (count, blocks, width), computed, row = half.shape, passage.computed, passage.row

    def total(by_axis: Tensor) -> Tensor:
        return by_axis.sum((1, 2), keepdim=True)

    def in_block(block: int, by_axis: Tensor) -> Tensor:
        return F.pad(by_axis[:, None], (width - by_axis.shape[1], 0, block, blocks - block - 1))

    of_error = effects = torch.zeros_like(half)  # of the error that enters a block
    is_done = torch.zeros(count, 1, 1, dtype=torch.bool, device=half.device)
    for block in range(blocks):
        lengths, error, _ = (size[row] for size in _sizes(computed.streams[block]))
        lengths = F.pad(lengths.unflatten(1, (block, kept)), (0, width - kept, 0, blocks - block))
        entering = (lengths + error * of_error).nan_to_num(0, 0, 0)
        entering_size = (total(lengths) + error).nan_to_num(0, 0, 0) + 1e-300

        # Where the weights are uncertain, a box is wide because its queries are.
        blurred = (1 - computed.attention[block].certainty[row, None, None]) ** 2 * (block > 0)
        box = in_block(block, half[:, block])
        by_queries = blurred * total(box) * entering / entering_size
        of_sum = (entering + by_queries + (1 - blurred) * box) / (entering_size + total(box))

        is_last, first = block == blocks - 1, block * kept
        sizes, carried, length = _sizes(last) if is_last else (size[row] for size in _sizes(computed.outputs[block]))
        minor = in_block(block, sizes[:, first + kept : first + width]) * (not is_last)
        made = sizes[:, first + width :].sum(1)[:, None, None]
        whole = made + carried + total(minor)
        of_error = (2 * made * of_sum + carried * of_error + minor) / (whole + 1e-300)
        is_wild = ~(whole < WILD * length)
        effects = effects.where(is_done, of_sum.where(is_wild | (whole == 0), of_error))
        is_done |= is_wild
    return effects


def _sizes(x: Zonotope) -> tuple[Tensor, Tensor, Tensor]:
    """The lengths of its generators [set, noise]; and [set, 1, 1] the size of its balls, and of its centre."""
    length = x.centre.norm(dim=1)[:, None, None]
    balls = sum((ball.norm(dim=(1, 2), keepdim=True) for ball in x.balls), torch.zeros_like(length))
    return x.generators.norm(dim=2), balls, length
