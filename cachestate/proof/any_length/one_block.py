"""Bounds on the margin of a one-block model, over a set of attention masses.

A token's *mass* is how often it occurs in a word or, with ALiBi, the sum of its discounts. A *margin* is how far the
logits are from violating the `Conditions`, the inequalities that a state's label demands.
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

BATCH_FLOATS = 2e6  # for the generators of a batch inside the MLP; larger batches leave the processor's cache
WORK_PER_BATCH, WORK_PER_GENERATED = 1e8, 300  # for a batch's calls into torch, and for each of those floats


@dataclass(frozen=True)
class Forms:
    """Lower bounds on each inequality that regions must meet. They are valid only where they are positive."""

    least: FloatArray  # [region, inequality] over all values of the masses' noise symbols
    constant: FloatArray  # with `slopes`, a bound that is linear in those symbols; minus infinity if there is none
    slopes: FloatArray  # [region, inequality, noise]


class OneBlock(FirstBlock):
    """A model's single block, tabulated on the symbols, and then on the tokens of the prompt and of the suffix."""

    def __init__(self, backend: ReferenceBackend, conditions: Conditions) -> None:
        layout, self.conditions = backend.task.tokens, conditions
        super().__init__(backend.network, backend.tensor([*layout.symbols, *layout.prompt, *layout.suffix]))

    @cached_property
    def metric(self) -> Tensor:
        """A map [width, width] under which a move of the stream is about as long as its image after the MLP.

        It only steers the choice of axes and splits.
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
        """Return whether a state's label demands anything. A top output does only if some other logit must be lower."""
        signs = self.conditions.signs[state]
        return bool((signs < 0).any() if isinstance(self.conditions.readout, Argmax) else signs.any())

    def batch_size(self, noise: int) -> int:
        """Return how many regions with so many noise symbols are bounded at once."""
        return max(int(BATCH_FLOATS / self._floats(noise)), 1)

    def work(self, regions: int, noise: int) -> float:
        """Estimate the work of bounding them, in units of about one multiplication."""
        return WORK_PER_BATCH + WORK_PER_GENERATED * regions * self._floats(noise)

    def logits(self, query: np.ndarray, masses: FloatArray) -> Tensor:
        """Return the logits [word, output], given each word's last token and its masses [word, head, token]."""
        return self.network.unembed(self.output(query, masses))

    def margins(self, query: np.ndarray, state: np.ndarray, masses: FloatArray) -> FloatArray:
        """Return the margins [word] of words that end in those states. The other arguments are as for `logits`."""
        return self.conditions.margins(self.logits(query, masses), state).cpu().numpy()

    def bound(self, query: np.ndarray, state: np.ndarray, masses: Masses) -> tuple[Forms, FloatArray]:
        """Bound the regions' inequalities. Also return how far each noise symbol moves the heads [region, noise]."""
        x, (written, influence) = Zonotope.point(self.x[query]), self.written_set(query, masses)
        # A noise symbol moves the stream, and it also causes a share of the error in bounding the heads.
        noise, sizes = influence.shape[1], (written.generators @ self.metric).norm(dim=2)
        share = (influence / influence.sum(1, keepdim=True)).nan_to_num(0, 0, 0)
        joint = sizes[:, :noise] + 2 * share * sizes[:, noise:].sum(1, keepdim=True)
        influence = joint.nan_to_num(0, 0, 0)
        if self.conditions.readout.is_linear:
            logits, length = scaled_logits(self.network, x, written)
            forms, divisor = forms_of(self.conditions, logits, state), length.bounds()[1]
            least, slopes = forms.bounds()[0] / divisor, forms.generators[:, :noise].mT / divisor[..., None]
            constant = least + (1 - ROUNDING) * slopes.abs().sum(2)
        else:  # the label compares probabilities with a threshold, so the slopes only point to a low margin
            logits = logits_of(self.network, block_output(self.block, x, written))
            least, slopes = (part[:, None] for part in threshold_margins(self.conditions, logits, state))
            constant, slopes = torch.full_like(least, -torch.inf), slopes[..., :noise]
        lower = (part.nan_to_num(-torch.inf, torch.inf, -torch.inf).cpu().numpy() for part in (least, constant))
        return Forms(next(lower), next(lower), slopes.nan_to_num(0, 0, 0).cpu().numpy()), influence.cpu().numpy()

    def effects(self, query: int, masses: FloatArray, changes: FloatArray) -> FloatArray:
        """Return how each of `changes` [head, change, token] to the `masses` [head, token] moves the stream.

        The result [head, change, width] is in the coordinates of `metric`.
        """
        weights = self.weights[query] / (self._tensor(masses) * self.weights[query]).sum(1, keepdim=True)
        middle = (self._tensor(masses) * weights)[:, None] @ self.written
        return ((self._tensor(changes) * weights[:, None]) @ (self.written - middle) @ self.metric).cpu().numpy()

    def _floats(self, noise: int) -> int:
        width, neurons = self.x.shape[1], len(self.block.up.bias)
        generators = 2 * (noise + self.block.heads * len(self.x))
        return (generators + 1) * (neurons + width) + 2 * (generators + neurons) * width
