"""Bounds on the margin of a one-block model, over a set of attention masses.

A token's *mass* is how often it occurs in a word or, with ALiBi, the sum of its discounts. A *margin* is how far the
logits are from violating the `Conditions`, the inequalities that a state's label demands.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.backends.reference import ReferenceBackend
from cachestate.models.block import Affine
from cachestate.proof.domains.layers import logits_of
from cachestate.proof.domains.masses import FirstBlock, Masses
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.margins import threshold_margins
from cachestate.tasks.conditions import Conditions
from cachestate.tasks.readout import Argmax
from cachestate.util.arrays import FloatArray

BATCH_FLOATS = 2e6  # for the generators of a batch inside the MLP; larger batches leave the processor's cache
WORK_PER_BATCH, WORK_PER_GENERATED = 1e8, 150  # for a batch's calls into torch, and for each of those floats


class OneBlock(FirstBlock):
    """A model's single block, tabulated on the symbols, and then on the tokens of the prompt and of the suffix."""

    def __init__(self, backend: ReferenceBackend, conditions: Conditions) -> None:
        layout, self.conditions = backend.task.tokens, conditions
        super().__init__(backend.network, backend.tensor([*layout.symbols, *layout.prompt, *layout.suffix]))

    def is_constrained(self, state: int) -> bool:
        """Return whether a state's label demands anything. A top output does only if some other logit must be lower."""
        signs = self.conditions.signs[state]
        return bool((signs < 0).any() if isinstance(self.conditions.readout, Argmax) else signs.any())

    def batch_size(self, noise: int) -> int:
        """Return how many regions with so many noise symbols for each head are bounded at once."""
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

    def bound(self, query: np.ndarray, state: np.ndarray, masses: Masses) -> tuple[FloatArray, FloatArray]:
        """Return lower bounds [region] on the margins, and each noise symbol's effect [region, head, noise]."""
        output, influence = self.output_set(query, masses)
        lower = self._least_margins(logits_of(self.network, output), state)
        return lower.nan_to_num(-torch.inf, torch.inf, -torch.inf).cpu().numpy(), influence.cpu().numpy()

    def _least_margins(self, logits: Zonotope, state: np.ndarray) -> Tensor:
        if not self.conditions.readout.is_linear:  # the label compares probabilities with a threshold
            return threshold_margins(self.conditions, logits, state)[0]
        distinct, index = np.unique(state, return_inverse=True)
        rows = [self.conditions.inequalities(one) for one in distinct]
        shape = max(map(len, rows)), rows[0].shape[1]  # a state with fewer inequalities repeats them
        weight = self._tensor(np.array([np.resize(one, shape) for one in rows]))[index].mT
        return logits.mapped(Affine(weight, weight.new_zeros(1))).bounds()[0].amin(1)

    def _floats(self, noise: int) -> int:
        width, neurons = self.x.shape[1], len(self.block.up.bias)
        generators = 2 * (self.block.heads + 1) * noise
        return (generators + 1) * (neurons + width) + 2 * (generators + neurons) * width
