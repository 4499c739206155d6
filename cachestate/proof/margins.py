"""Lower bounds on the margin of every word in a region, one subproblem of branch and bound.

A *region* is a set of words of one length. For each transformer block it has a *box*, an interval along each of some
axes, that holds the attention output at the last token. A word's *margin* is how far its logits are from violating the
`Conditions`, the inequalities under which the model gives the same *label* (output) as an automaton does on that word.

The margin is first bounded by propagating zonotopes through the last block and the unembedding. If that bound is too
low, three things are tried. Viterbi passes over the *trellis* (the layered DAG whose paths are the words) tighten it,
the region is tested for being empty, and a region with few words is settled by running them.

In shapes, `noise` runs over a zonotope's noise symbols, and *slopes* are a linear bound's coefficients on them. The
*backend* runs the model, and its `task` says how a word becomes tokens. The *readout* is the rule from logits to
labels. *Work* is a cost, in units of about one multiplication.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.block import Affine
from cachestate.models.network import Network
from cachestate.proof.bounds import Bounds
from cachestate.proof.domains.layers import block_output, logits_of, logits_times_length
from cachestate.proof.domains.ratios import last_steps
from cachestate.proof.domains.reachable import ReachableOutputs
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.frontier import PropagatedBatch
from cachestate.proof.tightening import is_missed_by_some_head, is_out_of_reach, path_gain
from cachestate.tasks.conditions import Conditions
from cachestate.tasks.readout import Support
from cachestate.util.arrays import BoolArray, FloatArray, IntArray, ints

MIN_TOKENS = 512  # a batch of words may have this many tokens, however small the memory limit is
# A region is small enough to run if its words have this many tokens in all. That costs as much as a few bounds.
FEW_TOKENS = 4096
# A bound costs about this many times as much if `Bounds.is_constrained`, so that many times more tokens are then run.
CONSTRAINED_COST = 4
FRANK_WOLFE_STEPS = 40  # for showing that a region is empty, if each head has its own box; more hardly help
# The boxes' widths lower a bound by the sum of its absolute slopes. The Viterbi passes may raise it by at most this
# multiple of that sum, and are skipped if even that would not reach the margin that is to be proved.
MAX_GAIN = 3
# A constraint hardly ever proves a region whose last box has a half-diagonal of over this share of the stream's length.
MAX_CONSTRAINED_WIDTH = 0.8


@dataclass(frozen=True)
class Margins:
    """The margin bounds of a batch of regions, and what the prover needs in order to choose splits."""

    least: FloatArray  # [region] a lower bound on its words' margins, which is valid only if it is positive
    output: Zonotope  # the last block's output
    slopes: Tensor  # [region, block, axis] the gradient of the lowest bound, for boxes that are scaled to [-1, 1]
    error: FloatArray  # [region] how much that bound is lowered by relaxing nonlinearities
    work: float  # of the forward passes for regions with few words

    def __getitem__(self, rows: np.ndarray) -> Margins:
        return Margins(self.least[rows], self.output[rows], self.slopes[rows], self.error[rows], self.work)


def margins_of(
    bounds: Bounds,
    conditions: Conditions,
    batch: PropagatedBatch,
    state: np.ndarray,
    goal: FloatArray,
    steps: int = FRANK_WOLFE_STEPS,
) -> Margins:
    """Bound the margins of a batch of regions. A region that is shown to be empty gets infinity.

    Args:
        bounds: The model, with the bounds on its keys and values.
        conditions: What the automaton requires of the logits.
        batch: The regions, with bounds on their activations up to the last block.
        state: [region] The automaton state in which the words end.
        goal: [region] A bound below this is refined by the more expensive methods.
        steps: The most Frank-Wolfe steps, where each head has its own box.
    """
    network, x = bounds.backend.network, batch.stream(-1)  # `x` is the last block's input
    written = bounds.written(-1, batch.regions, x, batch.activations.attention[-1], batch.row)
    if not conditions.readout.is_linear:  # the label compares probabilities with a threshold
        output = block_output(network.blocks[-1], x, written)
        least, slopes = threshold_margins(conditions, logits_of(network, output), state)
        error, slopes = (
            slopes[:, written.generators.shape[1] :].abs().sum(1),
            box_slopes(bounds, batch, slopes[..., None])[..., 0],
        )
    else:
        goals = bounds.to_device(goal)[:, None]
        output, forms = _linear_bounds(bounds, conditions, batch, state, x, written, goals)
        least, slopes, error = _tightened(batch, forms, goals)
    lower = least.nan_to_num(-torch.inf, torch.inf, -torch.inf).cpu().numpy()
    below_goal = np.flatnonzero(~(lower >= goal))
    has_box_per_head = bounds.heads[0].groups > 1  # `groups` is the number of boxes in that block
    # Either test shows that no word has its attention outputs inside all of the region's boxes.
    is_shown_empty = (
        is_missed_by_some_head(batch[below_goal], steps) if has_box_per_head else is_out_of_reach(batch[below_goal])
    )
    lower[below_goal[is_shown_empty]] = np.inf
    enumerated = np.flatnonzero(has_few_words(bounds, batch) & ~(lower >= goal))
    work = 0.0
    for position in np.unique(batch.regions.position[enumerated]):
        rows = enumerated[batch.regions.position[enumerated] == position]
        owner, words = words_of(bounds, batch[rows])
        lower[rows], work = np.inf, work + bounds.backend.words_work(*words.shape)
        np.minimum.at(lower, rows[owner], true_margins(bounds, conditions, words, state[rows[owner]]))
    return Margins(np.where(batch.is_empty, np.inf, lower), output, slopes, error.cpu().numpy(), work)


def scaled_logits(network: Network, x: Zonotope, written: Zonotope) -> tuple[Zonotope, Zonotope]:
    """Bound the rest of the network, given the last block's input and what its attention adds to the stream.

    The final norm divides by a positive *length*. That division is skipped, since it changes no inequality's sign.

    Returns:
        The logits times the length, and the length [region, 1].
    """
    if network.blocks[-1].gate is None:  # `last_steps` keeps each vector as a fraction, and needs an ungated MLP
        ratios = last_steps(network, x, written)
        return ratios.numerator, ratios.divisor
    return logits_times_length(network, block_output(network.blocks[-1], x, written))


def forms_of(conditions: Conditions, logits: Zonotope, state: np.ndarray) -> Zonotope:
    """Return the linear functions [region, inequality] of the logits that each region's state needs to be positive."""
    states, state_index = np.unique(state, return_inverse=True)
    by_state = [conditions.inequalities(end_state) for end_state in states.tolist()]
    # A state with fewer inequalities than the others repeats some of them.
    padded = np.array([np.resize(rows, (max(map(len, by_state)), rows.shape[1])).T for rows in by_state])
    return logits.mapped(Affine(torch.from_numpy(padded[state_index]).to(logits.centre), logits.centre.new_zeros(1)))


def true_margins(bounds: Bounds, conditions: Conditions, words: IntArray, state: np.ndarray) -> FloatArray:
    """Return the margins [word] from a plain forward pass, with minus infinity where the logits are not finite.

    `state` [word] is the automaton state in which each word ends.
    """
    backend = bounds.backend
    step = max(
        backend.word_batch(words.shape[1]), MIN_TOKENS // max(backend.task.encoding.token_count(words.shape[1]), 1)
    )
    logits = torch.cat([backend.run_words(chunk) for chunk in np.split(words, range(step, len(words), step))])
    return conditions.margins(logits, state).where(logits.isfinite().all(1), -torch.inf).cpu().numpy()


def has_few_words(bounds: Bounds, batch: PropagatedBatch) -> BoolArray:
    """Return whether each region is small enough to be enumerated if its bound is too low."""
    # `batch.words` [region] is the number of words, and `position` is that of their last token.
    most = FEW_TOKENS * (CONSTRAINED_COST if bounds.is_constrained else 1)
    return ((batch.words == 1) | (batch.words * (batch.regions.position + 1) <= most)) & ~batch.is_empty


def words_of(bounds: Bounds, batch: PropagatedBatch) -> tuple[np.ndarray, IntArray]:
    """Enumerate the words of regions of one length, ignoring their boxes.

    Returns the index [word] of each word's region, and the symbols [word, position].
    """
    # An edge's `letter` is its symbol. The fixed tokens before and after every word (`prompt` and `suffix`) have a
    # placeholder instead, and are cut off below. `edges.before(p)` is the number of edges at positions below p.
    edges, task = bounds.tables[0].trellis.edges, bounds.backend.task
    usable = batch.activations.attention[0].usable[batch.row]  # [region, edge] whether one of its words takes the edge
    owner, vertex = np.arange(len(batch)), np.zeros(len(batch), np.int64)
    letters = np.zeros((len(batch), 0), np.int64)
    for position in range(batch.regions.position[0]):
        layer = slice(edges.before(position), edges.before(position + 1))
        path, edge = (usable[owner, layer] & (edges.source[layer] == vertex[:, None])).nonzero()
        owner, vertex = owner[path], edges.target[layer][edge]
        letters = np.column_stack([letters[path], edges.letter[layer][edge]])
    letters = np.column_stack([letters, batch.regions.letter[owner]])  # a region's words share their last token
    return owner, ints(letters[:, len(task.tokens.prompt) : letters.shape[1] - len(task.tokens.suffix)])


def box_slopes(bounds: Bounds, batch: PropagatedBatch, slopes: Tensor) -> Tensor:
    """Rearrange the slopes [region, noise, form] of linear functions by box axis, as [region, block, axis, form].

    The noise symbols begin with the first `kept_axes` axes of each earlier block's box, followed by all axes of the
    last box. The other axes have no noise symbol of their own, and get 0.
    """
    (_, blocks, width), kept = batch.regions.low.shape, bounds.kept_axes
    earlier = F.pad(slopes[:, : (blocks - 1) * kept].unflatten(1, (blocks - 1, kept)), (0, 0, 0, width - kept))
    return torch.cat([earlier, slopes[:, None, (blocks - 1) * kept :][:, :, :width]], 1).nan_to_num(0, 0, 0)


@dataclass(frozen=True)
class _Forms:
    """Lower bounds on the *forms*: the linear functions of the logits that the inequalities require to be positive.

    Each form times a positive length, the final norm's divisor, is at least a constant plus noise @ slopes.
    """

    least: Tensor  # [region, inequality] the lowest value of that linear bound
    slopes: Tensor  # [region, block, axis, inequality] for the coordinates of the attention outputs in their boxes
    error: Tensor  # [region, inequality] how far all other noise lowers it
    divisor: Tensor  # [region, 1] an upper bound on the length

    @staticmethod
    def of(bounds: Bounds, batch: PropagatedBatch, forms: Zonotope, length: Zonotope) -> _Forms:
        slopes = box_slopes(bounds, batch, forms.generators)
        return _Forms(forms.bounds()[0], slopes, forms.radius - slopes.abs().sum((1, 2)), length.bounds()[1])

    @property
    def lowest(self) -> Tensor:
        """The lowest bound [region] on any form, which is very low if some form has none."""
        return (self.least / self.divisor).nan_to_num(-torch.inf).amin(1)

    def where(self, is_kept: Tensor, other: _Forms) -> _Forms:
        """Return these bounds for the regions that are marked in `is_kept`, and those of `other` for the rest."""
        pairs = zip(vars(self).values(), vars(other).values())
        return _Forms(*(ours.where(is_kept.view(-1, *[1] * (ours.dim() - 1)), theirs) for ours, theirs in pairs))


def _linear_bounds(
    bounds: Bounds,
    conditions: Conditions,
    batch: PropagatedBatch,
    state: np.ndarray,
    x: Zonotope,
    written: Zonotope,
    goal: Tensor,
) -> tuple[Zonotope, _Forms]:
    """Return the last block's output and the bounds on the forms, given its input and what its attention adds.

    The normalisation before the MLP is handled in two ways, and the better is kept. Multiplying all else by the
    length of the MLP's input is tighter if the MLP adds much to the residual stream. Dividing that input by its length
    is tighter if it adds little. Only that way gains from a `constraint` on `written`, and it is then so slow that it
    counts only where the first way misses the `goal` [region, 1].
    """
    network = bounds.backend.network

    def forms(logits: Zonotope, length: Zonotope) -> _Forms:
        return _Forms.of(bounds, batch, forms_of(conditions, logits, state), length)

    if network.blocks[-1].gate is not None:  # multiplying needs an MLP without a gate
        output = block_output(network.blocks[-1], x, written)
        return output, forms(*logits_times_length(network, output))
    multiplied = forms(*scaled_logits(network, x, replace(written, constraint=None)))
    is_needed = torch.ones(len(batch), dtype=torch.bool, device=goal.device)
    if isinstance(constraint := written.constraint, ReachableOutputs):
        # The constraint's Viterbi passes are skipped where the first way is enough, or they are unlikely to help.
        is_needed = ~(multiplied.least >= goal * multiplied.divisor).all(1)
        half_diagonal = (constraint.high - constraint.low).norm(dim=1) / 2
        is_narrow = half_diagonal < MAX_CONSTRAINED_WIDTH * (x.centre + written.centre).norm(dim=1)
        written = replace(written, constraint=replace(constraint, is_used=(is_needed & is_narrow).cpu().numpy()))
    output = block_output(network.blocks[-1], x, written)
    divided = forms(*logits_times_length(network, output))
    # A checker's goal is higher, so it may make passes that were skipped here, and get another bound. To keep the proof
    # repeatable, the second way is therefore ignored wherever it was not needed.
    return output, divided.where(is_needed & (divided.lowest > multiplied.lowest), multiplied)


def _tightened(batch: PropagatedBatch, forms: _Forms, goal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the margin bounds [region], and the slopes [region, block, axis] and error [region] of the lowest form.

    Words do not reach the corners of a box, so a form's minimum over words is often far higher than over the boxes.
    `path_gain` bounds how much higher, by Viterbi passes.
    """
    least, needed = forms.least.clone(), goal * forms.divisor
    ceiling = least + MAX_GAIN * forms.slopes.abs().sum((1, 2))
    rows, weak = ((least < needed) & (ceiling >= needed).all(1, keepdim=True)).nonzero().T
    if len(rows):
        gained = path_gain(batch[rows.cpu().numpy()], forms.slopes[rows, :, :, weak])
        least[rows, weak] = (least[rows, weak] + gained).minimum(ceiling[rows, weak])
    (least, worst), every = (least / forms.divisor).min(1), np.arange(len(batch))
    slopes, error = forms.slopes[every, :, :, worst], forms.error[every, worst]
    return least, slopes / forms.divisor[..., None], error / forms.divisor[:, 0]


def threshold_margins(conditions: Conditions, logits: Zonotope, state: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the margin bounds [region] and slopes [region, noise] for a threshold on probabilities.

    A probability rises with its own logit and falls with every other, so its extremes follow from the logits'
    intervals. The logits are taken relative to the highest one.
    """
    # `Support` is the readout whose label is the set of outputs with a probability above its threshold.
    assert isinstance(conditions.readout, Support) and conditions.readout.threshold is not None
    signs = torch.from_numpy(conditions.signs[state]).to(logits.centre)
    identity = torch.eye(signs.shape[1]).to(signs)
    logits = logits.mapped(Affine(identity - identity[logits.centre.argmax(1), :, None], signs.new_zeros(1)))
    low, high = logits.bounds()
    is_high = (signs > 0)[..., None]  # a sign is 1 for an output that must be above the threshold, -1 below, 0 if free
    worst_case = torch.where(is_high == (identity > 0), low[:, None], high[:, None])  # [region, output, logit]
    margins = signs * (worst_case.softmax(2).diagonal(0, 1, 2) - conditions.readout.threshold)
    least, worst = margins.where(signs != 0, torch.inf).min(1, keepdim=True)
    gradient = signs.gather(1, worst) * (identity[worst[:, 0]] - logits.centre.softmax(1))
    slopes = (logits.generators @ gradient[..., None])[..., 0]
    return least[:, 0].where((high - low).isfinite().all(1), torch.nan), slopes
