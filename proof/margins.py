"""A lower bound on the margin of every word in a region."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.base.arrays import FloatArray, IntArray, ints
from cachestate.proof.bounds import Bounds, Passage
from cachestate.proof.domains.layers import logits_of, logits_times_length
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.question.conditions import Conditions
from cachestate.question.readout import Support
from cachestate.transformer.block import Affine


@dataclass(frozen=True)
class Margins:
    least: FloatArray  # [region] where positive, none of its words has a smaller margin
    output: Zonotope  # of the last block
    slopes: Tensor  # [region, noise] of what is demanded and least sure


def margins_of(
    bounds: Bounds, conditions: Conditions, passage: Passage, state: np.ndarray, goal: FloatArray
) -> Margins:
    """For regions whose words end in `state` [region]. A bound that is below its `goal` [region] gets more work."""
    output = bounds.output(len(bounds.heads) - 1, passage.regions, passage.x)
    if conditions.readout.is_linear:
        least, slopes = _by_inequalities(bounds, conditions, passage, output, state, bounds.there(goal)[:, None])
    else:
        least, slopes = _by_probabilities(bounds, conditions, output, state)
    found = least.nan_to_num(-torch.inf, torch.inf, -torch.inf).cpu().numpy()
    is_run = (passage.words == 1) & ~(found >= goal) & ~passage.is_empty
    for position in np.unique(passage.regions.position[is_run]):
        rows = np.flatnonzero(is_run & (passage.regions.position == position))
        found[rows] = true_margins(bounds, conditions, _only_words(bounds, passage, rows), state[rows])
    return Margins(np.where(passage.is_empty, np.inf, found), output, slopes)


def true_margins(bounds: Bounds, conditions: Conditions, words: IntArray, state: np.ndarray) -> FloatArray:
    """[word] by a plain forward pass; minus infinity where the logits are not finite."""
    logits = bounds.runner.last_logits(words)
    return conditions.margins(logits, state).where(logits.isfinite().all(1), -torch.inf).cpu().numpy()


def _only_words(bounds: Bounds, passage: Passage, rows: np.ndarray) -> IntArray:
    """[row, position] for regions of one length that each hold one word."""
    edges, question = bounds.tables[0].trellis.edges, bounds.runner.question
    path = passage.attention[0].usable[rows].nonzero()[1].reshape(len(rows), passage.regions.position[rows[0]])
    letters = np.column_stack([edges.letter[path], passage.regions.letter[rows]])
    return ints(letters[:, len(question.prompt) : letters.shape[1] - len(question.suffix)])


def _by_inequalities(
    bounds: Bounds, conditions: Conditions, passage: Passage, output: Zonotope, state: np.ndarray, goal: Tensor
) -> tuple[Tensor, Tensor]:
    logits, length = logits_times_length(bounds.runner.network, output)
    states, place = np.unique(state, return_inverse=True)
    own = [conditions.inequalities(one) for one in states.tolist()]
    alike = np.array([np.resize(rows, (max(map(len, own)), rows.shape[1])).T for rows in own])  # by repeating some
    forms = logits.mapped(Affine(bounds.there(alike[place]), goal.new_zeros(1)))  # [region, inequality]

    # Each form is at least floor + noise @ slopes, where the noise is the place in the last box of what is written.
    # No word sits at a corner of the box, so the paths often give far more. Along an axis that was cut they reach
    # outside the region, and there the box is kept.
    regions, first = passage.regions, passage.x.generators.shape[1]
    low, high = regions.low[:, -1], regions.high[:, -1]
    middle, half = (low + high) / 2, (high - low) / 2
    by_paths = (bounds.there(~regions.is_cut[:, -1]) & (half > 0))[..., None]
    slopes = forms.generators[:, first : first + half.shape[1]].where(by_paths, 0)  # [region, axis, inequality]
    least, divisor = forms.bounds()[0], length.bounds()[1]
    floor = least + slopes.abs().sum(1)
    is_weak = (least < goal * divisor).any(1) & (floor >= goal * divisor).all(1)
    if len(rows := is_weak.nonzero()[:, 0].cpu().numpy()):
        pull = (slopes / half[..., None]).where(by_paths, 0)[rows].mT  # noise = (written - middle) / half
        highest = passage.attention[-1][rows].highest(-pull @ regions.axes[rows, -1])
        least[rows] = least[rows].fmax(floor[rows] - highest - (pull @ middle[rows, :, None])[..., 0])
    least, worst = (least / divisor).min(1)
    return least, forms.generators.take_along_dim(worst[:, None, None], 2)[..., 0]


def _by_probabilities(
    bounds: Bounds, conditions: Conditions, output: Zonotope, state: np.ndarray
) -> tuple[Tensor, Tensor]:
    """A probability rises with its own logit and falls with each other. All are measured from the highest."""
    assert isinstance(conditions.readout, Support) and conditions.readout.threshold is not None
    logits, signs = logits_of(bounds.runner.network, output), bounds.there(conditions.signs[state])
    units = torch.eye(signs.shape[1]).to(signs)
    logits = logits.mapped(Affine(units - units[logits.centre.argmax(1), :, None], signs.new_zeros(1)))
    low, high = logits.bounds()
    is_high = (signs > 0)[..., None]
    worst_case = torch.where(is_high == (units > 0), low[:, None], high[:, None])  # [region, output, logit]
    margins = signs * (worst_case.softmax(2).diagonal(0, 1, 2) - conditions.readout.threshold)
    least, worst = margins.where(signs != 0, torch.inf).min(1, keepdim=True)
    towards = signs.gather(1, worst) * (units[worst[:, 0]] - logits.centre.softmax(1))
    return least[:, 0].where((high - low).isfinite().all(1), torch.nan), (logits.generators @ towards[..., None])[
        ..., 0
    ]
