"""Lower bounds on the margin of a one-block model, over sets of words that are given by their masses.

A token's *mass* is how often it occurs in a word. With ALiBi, each occurrence is weighted in proportion to
exp(-slope * distance from the end). The masses and the last token (the *query*) determine the logits. A *margin* is how
far the logits are from violating the `Conditions`, the inequalities that the label of an automaton's state demands. A
*region* is a set of words with one query and one label, which branch and bound may split. Its masses lie in a zonotope:
a centre plus generators, each scaled by a *noise symbol* in [-1, 1].
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.domains.layers import block_output, logits_of
from cachestate.proof.domains.masses import FirstBlock, Masses
from cachestate.proof.domains.zonotope import ROUNDING, Zonotope, scale_and_shift
from cachestate.proof.margins import forms_of, scaled_logits, threshold_margins
from cachestate.tasks.conditions import Conditions
from cachestate.tasks.readout import Argmax
from cachestate.util.arrays import FloatArray

BATCH_FLOATS = 2e6  # the most floats in a batch's generators inside the MLP; more do not fit the processor's cache
# The estimated cost, in multiplications, of a batch's calls into torch, and of each float in its generators.
WORK_PER_BATCH, WORK_PER_GENERATED = 1e8, 300


@dataclass(frozen=True)
class Forms:
    """Constant and affine lower bounds on the slack of each inequality. A bound is valid only if it is positive."""

    least: FloatArray  # [region, inequality] slack >= least, for all values of the masses' noise symbols
    # [region, inequality] slack >= constant + slopes @ noise. It is minus infinity if there is no such linear bound.
    constant: FloatArray
    slopes: FloatArray  # [region, inequality, noise]


class OneBlock(FirstBlock):
    """A model's single block, evaluated in advance on each token that it can read.

    Tokens are numbered with the automaton's symbols first, then the fixed prompt before a word, then the fixed suffix
    after it. `FirstBlock` provides their embeddings `x` [token, width], the unnormalised attention `weights`
    [query, head, token], and what each head adds to the residual stream for each token, `written` [head, token, width].
    """

    def __init__(self, backend: ReferenceBackend, conditions: Conditions) -> None:
        layout, self.conditions = backend.task.tokens, conditions
        super().__init__(backend.network, backend.tensor([*layout.symbols, *layout.prompt, *layout.suffix]))

    @cached_property
    def metric(self) -> Tensor:
        """A matrix M [width, width] such that |d M| estimates the effect of a change d to the stream before the MLP.

        It has |d M|^2 = |d|^2 + |d N|^2, where N [width, neuron] is the MLP's input weights, scaled by the norm's gain
        and by the length of each neuron's output weights. It only steers how regions are enclosed and split.
        """
        block, stream = self.block, self.x + self.written.mean(1).sum(0)
        gain = scale_and_shift(block.norm2, stream)[0] / (stream.square().mean().sqrt() if block.norm2.kind else 1)
        neurons = (gain[:, None] * block.up.weight * block.down.weight.norm(dim=1)).nan_to_num(0, 0, 0)
        values, vectors = torch.linalg.eigh((neurons @ neurons.T).nan_to_num(0, 0, 0))
        return vectors * (1 + values.clamp(min=0)).sqrt() @ vectors.T

    @property
    def logit_size(self) -> float:
        """The largest absolute logit for any last token, if all tokens are equally frequent."""
        tokens = len(self.x)
        return float(self.logits(np.arange(tokens), np.ones((tokens, 1, tokens))).abs().max())

    def is_constrained(self, state: int) -> bool:
        """Return whether a state's label demands anything of the logits.

        A sign is +1 for an output that must be high, -1 for one that must be low, and 0 otherwise. If the label is read
        from the top logit (`Argmax`), there is a demand only if some output must be low.
        """
        signs = self.conditions.signs[state]
        return bool((signs < 0).any() if isinstance(self.conditions.readout, Argmax) else signs.any())

    def batch_size(self, noise: int) -> int:
        """Return how many regions with so many noise symbols are bounded at once."""
        return max(int(BATCH_FLOATS / self._floats(noise)), 1)

    def work(self, regions: int, noise: int) -> float:
        """Estimate the cost of bounding a batch of so many regions, in units of about one multiplication."""
        return WORK_PER_BATCH + WORK_PER_GENERATED * regions * self._floats(noise)

    def logits(self, query: np.ndarray, masses: FloatArray) -> Tensor:
        """Return the logits [word, output], given each word's last token and its masses [word, head, token]."""
        return self.network.unembed(self.output(query, masses))

    def margins(self, query: np.ndarray, state: np.ndarray, masses: FloatArray) -> FloatArray:
        """Return the margins [word] of words that end in those states. The other arguments are as for `logits`."""
        return self.conditions.margins(self.logits(query, masses), state).cpu().numpy()

    def bound(self, query: np.ndarray, state: np.ndarray, masses: Masses) -> tuple[Forms, FloatArray]:
        """Bound the inequalities of regions with the last tokens `query` [region] and the end states `state` [region].

        Also return how much each noise symbol widens the set of the heads' outputs [region, noise], measured with
        `metric`. That guides the choice of splits.
        """
        x, (written, influence) = Zonotope.point(self.x[query]), self.written_set(query, masses)
        # A noise symbol moves the residual stream by its own generator. It is also charged its share of the generators
        # after the first `noise`, which hold the error in bounding the heads.
        noise, sizes = influence.shape[1], (written.generators @ self.metric).norm(dim=2)
        share = (influence / influence.sum(1, keepdim=True)).nan_to_num(0, 0, 0)
        joint = sizes[:, :noise] + 2 * share * sizes[:, noise:].sum(1, keepdim=True)
        influence = joint.nan_to_num(0, 0, 0)
        if self.conditions.readout.is_linear:  # whether the inequalities are linear in the logits
            # These are the logits times the final norm's divisor, `length`. Dividing a positive lower bound by the
            # largest possible divisor gives a lower bound for the true logits.
            logits, length = scaled_logits(self.network, x, written)
            forms, divisor = forms_of(self.conditions, logits, state), length.bounds()[1]
            least, slopes = forms.bounds()[0] / divisor, forms.generators[:, :noise].mT / divisor[..., None]
            constant = least + (1 - ROUNDING) * slopes.abs().sum(2)
        else:  # the label compares probabilities with a threshold; the slopes are no bound, and only guide the search
            logits = logits_of(self.network, block_output(self.block, x, written))
            least, slopes = (part[:, None] for part in threshold_margins(self.conditions, logits, state))
            constant, slopes = torch.full_like(least, -torch.inf), slopes[..., :noise]
        lower = (part.nan_to_num(-torch.inf, torch.inf, -torch.inf).cpu().numpy() for part in (least, constant))
        return Forms(next(lower), next(lower), slopes.nan_to_num(0, 0, 0).cpu().numpy()), influence.cpu().numpy()

    def effects(self, query: int, masses: FloatArray, changes: FloatArray) -> FloatArray:
        """Return how each of `changes` [head, change, token] to the `masses` [head, token] moves the residual stream.

        The result [head, change, width] is a first-order estimate, multiplied by `metric`.
        """
        weights = self.weights[query] / (self._tensor(masses) * self.weights[query]).sum(1, keepdim=True)
        middle = (self._tensor(masses) * weights)[:, None] @ self.written
        return ((self._tensor(changes) * weights[:, None]) @ (self.written - middle) @ self.metric).cpu().numpy()

    def _floats(self, noise: int) -> int:
        """Estimate how many floats one region's zonotopes take inside the MLP."""
        width, neurons = self.x.shape[1], len(self.block.up.bias)
        generators = 2 * (noise + self.block.heads * len(self.x))
        return (generators + 1) * (neurons + width) + 2 * (generators + neurons) * width
