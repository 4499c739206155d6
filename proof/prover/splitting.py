"""Which split helps a region most."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.base.arrays import BoolArray
from cachestate.proof.bounds import Bounds, Passage
from cachestate.proof.domains.attention import Attention
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.regions import Halving, Parting, Split

PARTING_GAIN = 1.5  # parting by letters also drops corners that no word reaches, which halving keeps
WILD = 1.0  # of its length: an output with a larger error says nothing of what comes after it
FEW_WORDS = 8  # a region with no more is parted by letters, which must end


def choose(bounds: Bounds, passage: Passage, output: Zonotope, must_part: BoolArray) -> list[Split | None]:
    """None where no split can help. A bound's error grows with the square of the widths, so those are narrowed."""
    regions = passage.regions
    half = ((regions.high - regions.low) / 2).nan_to_num(0, 0, 0)  # [row, block, axis]
    effects = _effects(passage, [*passage.outputs, output], half, bounds.kept_axes)
    halving_gain, best_axis = (effects / 2).flatten(1).max(1)

    gains = effects / half.clamp(min=1e-300) * bounds.there(~regions.is_cut)
    pulls, counts = zip(*(letter_pulls(attention, int(regions.position.max())) for attention in passage.attention))
    is_there = counts[0] > 0  # [row, position, letter]
    moved = torch.cat(
        [own @ (regions.axes[:, block] * gains[:, block, :, None]).mT[:, None] for block, own in enumerate(pulls)], 3
    )
    moved = moved.nan_to_num(0, 0, 0) * is_there[..., None]
    moved = (moved - moved.sum(2, keepdim=True) / is_there.sum(2).clamp(min=1)[..., None, None]) * is_there[..., None]
    influence = (moved.abs().sum((2, 3)) / is_there.sum(2).clamp(min=1)).where(is_there.sum(2) > 1, -1)
    parting_gain, position = F.pad(influence, (0, 1), value=-1).max(1)

    is_parted = (PARTING_GAIN * parting_gain >= halving_gain).cpu().numpy() | must_part | (passage.words <= FEW_WORDS)
    is_parted &= (parting_gain >= 0).cpu().numpy()
    splits: list[Split | None] = [
        Halving(*divmod(axis, half.shape[2])) if gain > 0 else None
        for axis, gain in zip(best_axis.tolist(), halving_gain.tolist())
    ]
    if len(parted := np.flatnonzero(is_parted)):
        sides = _one_side(moved[parted, position[parted]], is_there[parted, position[parted]])
        for row, place, side in zip(parted.tolist(), position[parted].tolist(), sides):
            splits[row] = Parting(place, tuple(np.flatnonzero(side).tolist()))
    return splits


def _effects(passage: Passage, outputs: list[Zonotope], half: Tensor, kept: int) -> Tensor:
    """[row, block, axis] by what share the error of the last bounded output falls, for a share off each width."""
    blocks, width = half.shape[1:]
    of_error = effects = torch.zeros_like(half)  # the same for the error that enters a block
    is_done = torch.zeros(len(half), 1, 1, dtype=torch.bool, device=half.device)
    for block, (x, output, attention) in enumerate(zip(passage.streams, outputs, passage.attention)):
        lengths = x.generators.norm(dim=2).unflatten(1, (block, kept))
        error = sum((ball.norm(dim=(1, 2)) for ball in x.balls), half.new_zeros(len(half)))[:, None, None]
        of_input = F.pad(lengths, (0, width - kept, 0, blocks - block)) + error * of_error
        of_input = of_input.nan_to_num(0, 0, 0)
        input_size = (lengths.sum((1, 2), keepdim=True) + error).nan_to_num(0, 0, 0) + 1e-300

        # Where the weights are uncertain, a box is wide because its queries are.
        certainty = (attention.least.sum((0, 2)) / attention.most.sum((0, 2))).nan_to_num(0, 0, 0)
        blurred = (1 - certainty[:, None, None]) ** 2 * (block > 0)
        own, own_size = (
            F.pad(half[:, block, None], (0, 0, block, blocks - block - 1)),
            half[:, block].sum(1)[:, None, None],
        )
        of_sum = (of_input * (1 + blurred * own_size / input_size) + (1 - blurred) * own) / (input_size + own_size)

        sizes = output.generators.norm(dim=2)
        first = block * kept
        minor = F.pad(sizes[:, None, first + kept : first + width], (kept, 0, block, blocks - block - 1)) * (
            block < blocks - 1
        )
        made = sizes[:, first + width :].sum(1)[:, None, None]
        carried = sum((ball.norm(dim=(1, 2)) for ball in output.balls), half.new_zeros(len(half)))[:, None, None]
        whole = made + carried + minor.sum((1, 2), keepdim=True)
        of_error = (2 * made * of_sum + carried * of_error + minor) / (whole + 1e-300)
        is_wild = ~(whole < WILD * output.centre.norm(dim=1)[:, None, None]) | (whole == 0)
        effects = effects.where(is_done, of_sum.where(is_wild, of_error))
        is_done |= is_wild & (whole != 0)
    return effects


def letter_pulls(attention: Attention, positions: int) -> tuple[Tensor, Tensor]:
    """[row, position, letter, d_model] about how far each letter moves what is written; and its odds."""
    table, odds, letters = attention.table, attention.odds[:, :-1], attention.table.trellis.letters
    place = torch.from_numpy((table.position.clip(max=positions) * letters + table.letter)[: odds.shape[1]]).to(
        odds.device
    )
    size = (positions + 1) * letters  # the last holds all entries that lie further
    total = odds.new_zeros(len(odds), size).index_add_(1, place, odds)
    sums = odds.new_zeros(len(odds), size, attention.pulls.shape[2]).index_add_(
        1, place, attention.pulls * odds[..., None]
    )
    pulls = sums / total.clamp(min=1e-300)[..., None] @ attention.out.flatten(0, 1)
    return pulls.unflatten(1, (-1, letters))[:, :-1], total.unflatten(1, (-1, letters))[:, :-1]


def _one_side(moved: Tensor, is_there: Tensor) -> np.ndarray:
    """[row, letter] those that pull the same way as the one that pulls most: at least one, and never all."""
    strongest = moved.norm(dim=2).where(is_there, -1).argmax(1)
    is_along = (moved @ moved[torch.arange(len(moved)), strongest, :, None])[..., 0] > 0
    is_proper = (is_along.any(1) & (is_there & ~is_along).any(1))[:, None]
    return is_along.where(is_proper, F.one_hot(strongest, moved.shape[1]) > 0).cpu().numpy()
