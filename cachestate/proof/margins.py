"""A lower bound on the margin of every word in a region."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.block import Affine
from cachestate.proof.bounds import Bounds
from cachestate.proof.corners import gain, is_missed_by_some_head, is_out_of_reach
from cachestate.proof.domains.layers import logits_of, logits_times_length
from cachestate.proof.domains.ratios import last_steps
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import Passage
from cachestate.tasks.conditions import Conditions
from cachestate.tasks.readout import Support
from cachestate.util.arrays import BoolArray, FloatArray, IntArray, ints

LEAST_TOKENS = 512  # in a forward pass, however small --memory is
FEW_TOKENS = 4096  # in all words of a region, which are then run for the work of a few regions
STEPS = 40  # for showing that no word is in all heads' boxes. More hardly drop more regions.
MOST_GAIN = 3  # times what a bound loses to the boxes: the paths are not asked if even that would be too little


@dataclass(frozen=True)
class Margins:
    least: FloatArray  # [region] where positive, none of its words has a smaller margin
    output: Zonotope  # of the last block, or a positive multiple of it
    slopes: Tensor  # [region, noise] of what is demanded and least sure
    work: float  # of the forward passes for regions with few words


def margins_of(
    bounds: Bounds, conditions: Conditions, passage: Passage, state: np.ndarray, goal: FloatArray, steps: int = STEPS
) -> Margins:
    """For regions whose words end in `state` [region]. A bound that is below its `goal` [region] gets more work."""
    network, x = bounds.backend.network, passage.stream(-1)
    if not conditions.readout.is_linear:
        output = bounds.last_output(passage)
        least, slopes = _by_probabilities(bounds, conditions, output, state)
    else:
        if network.blocks[-1].gate is None:
            output, ratios = last_steps(network, x, bounds.written(-1, passage.regions, x))
            logits, length = ratios.above, ratios.below
        else:
            logits, length = logits_times_length(network, output := bounds.last_output(passage))
        least, slopes = _by_inequalities(
            bounds, conditions, passage, logits, length, state, bounds.there(goal)[:, None]
        )
    found = least.nan_to_num(-torch.inf, torch.inf, -torch.inf).cpu().numpy()
    short = np.flatnonzero(~(found >= goal))
    is_apart = bounds.heads[0].groups > 1
    is_out = is_missed_by_some_head(passage[short], steps) if is_apart else is_out_of_reach(passage[short])
    found[short[is_out]] = np.inf
    run = np.flatnonzero(has_few_words(passage) & ~(found >= goal))
    work = 0.0
    for position in np.unique(passage.regions.position[run]):
        rows = run[passage.regions.position[run] == position]
        owner, words = words_of(bounds, passage[rows])
        found[rows], work = np.inf, work + bounds.backend.words_work(*words.shape)
        np.minimum.at(found, rows[owner], true_margins(bounds, conditions, words, state[rows[owner]]))
    return Margins(np.where(passage.is_empty, np.inf, found), output, slopes, work)


def true_margins(bounds: Bounds, conditions: Conditions, words: IntArray, state: np.ndarray) -> FloatArray:
    """[word] by a plain forward pass; minus infinity where the logits are not finite."""
    backend = bounds.backend
    step = max(
        backend.word_batch(words.shape[1]), LEAST_TOKENS // max(backend.task.encoding.token_count(words.shape[1]), 1)
    )
    logits = torch.cat([backend.run_words(batch) for batch in np.split(words, range(step, len(words), step))])
    return conditions.margins(logits, state).where(logits.isfinite().all(1), -torch.inf).cpu().numpy()


def has_few_words(passage: Passage) -> BoolArray:
    """[region] whether they are run, if the bound is too low."""
    return ((passage.words == 1) | (passage.words * (passage.regions.position + 1) <= FEW_TOKENS)) & ~passage.is_empty


def words_of(bounds: Bounds, passage: Passage) -> tuple[np.ndarray, IntArray]:
    """The region [word] and the symbols [word, position] of all words, boxes aside, in regions of one length."""
    edges, task = bounds.tables[0].trellis.edges, bounds.backend.task
    usable = passage.computed.attention[0].usable[passage.row]
    owner, junction = np.arange(len(passage)), np.zeros(len(passage), np.int64)
    letters = np.zeros((len(passage), 0), np.int64)
    for position in range(passage.regions.position[0]):
        level = slice(edges.before(position), edges.before(position + 1))
        path, edge = (usable[owner, level] & (edges.source[level] == junction[:, None])).nonzero()
        owner, junction = owner[path], edges.target[level][edge]
        letters = np.column_stack([letters[path], edges.letter[level][edge]])
    letters = np.column_stack([letters, passage.regions.letter[owner]])
    return owner, ints(letters[:, len(task.tokens.prompt) : letters.shape[1] - len(task.tokens.suffix)])


def box_slopes(bounds: Bounds, passage: Passage, slopes: Tensor) -> Tensor:
    """[region, block, axis, form] for slopes [region, noise, form]; 0 for an axis that has no noise of its own."""
    (_, blocks, width), kept = passage.regions.low.shape, bounds.kept_axes
    earlier = F.pad(slopes[:, : (blocks - 1) * kept].unflatten(1, (blocks - 1, kept)), (0, 0, 0, width - kept))
    return torch.cat([earlier, slopes[:, None, (blocks - 1) * kept :][:, :, :width]], 1).nan_to_num(0, 0, 0)


def _by_inequalities(
    bounds: Bounds,
    conditions: Conditions,
    passage: Passage,
    logits: Zonotope,
    length: Zonotope,
    state: np.ndarray,
    goal: Tensor,
) -> tuple[Tensor, Tensor]:
    """The logits are given times a positive length [region, 1]."""
    states, place = np.unique(state, return_inverse=True)
    own = [conditions.inequalities(one) for one in states.tolist()]
    alike = np.array([np.resize(rows, (max(map(len, own)), rows.shape[1])).T for rows in own])  # by repeating some
    forms = logits.mapped(Affine(bounds.there(alike[place]), goal.new_zeros(1)))  # [region, inequality]

    # In the region, a form is at least floor + noise @ slopes, and some of the noise is the place in each block's box
    # of what is written. No word sits at a corner of a box, so the least that any path gives is often far more.
    least, divisor = forms.bounds()[0], length.bounds()[1]
    slopes = box_slopes(bounds, passage, forms.generators)  # [region, block, axis, inequality]
    most, needed = least + MOST_GAIN * slopes.abs().sum((1, 2)), goal * divisor
    rows, weak = ((least < needed) & (most >= needed).all(1, keepdim=True)).nonzero().T
    if len(rows):
        gained = gain(passage[rows.cpu().numpy()], slopes[rows, :, :, weak])
        least[rows, weak] = (least[rows, weak] + gained).minimum(most[rows, weak])
    least, worst = (least / divisor).min(1)
    return least, forms.generators.take_along_dim(worst[:, None, None], 2)[..., 0]


def _by_probabilities(
    bounds: Bounds, conditions: Conditions, output: Zonotope, state: np.ndarray
) -> tuple[Tensor, Tensor]:
    """A probability rises with its own logit and falls with each other. All are measured from the highest."""
    assert isinstance(conditions.readout, Support) and conditions.readout.threshold is not None
    logits, signs = logits_of(bounds.backend.network, output), bounds.there(conditions.signs[state])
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
