"""Bounds on the margin of a one-block model, over a set of attention masses.

Without position embeddings, a token's key and value depend only on the token. A head's output at the last token is then
sum(m w v) / sum(m w), summed over the distinct tokens. There w is the exponential of the token's attention score, v its
value, and m its *mass*: how often it occurs or, with ALiBi, the sum of its discounts. Scaling all of a head's masses
changes nothing, so words of every length fall into one bounded set.

A *margin* is how far the logits are from violating the `Conditions`, the inequalities that a state's label demands.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.backends.reference import ReferenceBackend
from cachestate.models.block import Affine
from cachestate.proof.domains.layers import block_output, logits_of
from cachestate.proof.domains.zonotope import ROUNDING, Zonotope
from cachestate.proof.margins import threshold_margins
from cachestate.tasks.conditions import Conditions
from cachestate.tasks.readout import Argmax
from cachestate.util.arrays import FloatArray

MIN_TOTAL = 1e-200  # a smaller sum of weights may have lost terms to underflow, and so gives no bound
BATCH_FLOATS = 2e6  # for the generators of a batch inside the MLP; larger batches leave the processor's cache
WORK_PER_BATCH, WORK_PER_GENERATED = 1e8, 150  # for a batch's calls into torch, and for each of those floats


@dataclass(frozen=True)
class Masses:
    """For each of some regions, the masses `centre + noise @ generators`, with each noise symbol in [-1, 1].

    A head axis of size 1 means that all heads have the same masses, and so share their noise symbols.
    """

    centre: FloatArray  # [region, head, token]
    generators: FloatArray  # [region, head, noise, token], none of them negative


class OneBlock:
    """A model's single block, tabulated on its *tokens*: the symbols, then those of the prompt and of the suffix."""

    def __init__(self, backend: ReferenceBackend, conditions: Conditions) -> None:
        self.network, self.conditions, layout = backend.network, conditions, backend.task.tokens
        (self.block,), tokens = self.network.blocks, backend.tensor([*layout.symbols, *layout.prompt, *layout.suffix])
        self.x = self.network.embed(tokens, 0 * tokens)  # [token, width]
        query, key, value = (part[0] for part in self.block.project(self.x[None], 0 * tokens))
        key, value = (part.repeat_interleave(self.block.heads // self.block.kv_heads, 0) for part in (key, value))
        scores = (query @ key.mT / self.block.d_head**0.5).transpose(0, 1)  # [query token, head, key token]
        self.weights = (scores - scores.amax(2, keepdim=True)).exp()
        out = self.block.out.weight.unflatten(0, (self.block.heads, -1))
        self.written = value @ out  # [head, token, width] what a head adds if it attends to that token alone
        # [head, width] An exponential's relative error is that of its argument times the argument's size.
        largest_score = (query.abs() @ key.abs().mT).max() / self.block.d_head**0.5
        self.rounding = ROUNDING * (1 + largest_score) * (value.abs() @ out.abs()).amax(1)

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
        shares = self._tensor(masses) * self.weights[query]
        written = torch.einsum("rht,htw->rw", shares / shares.sum(2, keepdim=True), self.written) + self.block.out.bias
        return self.network.unembed(self.block.after_heads(self.x[query], written))

    def margins(self, query: np.ndarray, state: np.ndarray, masses: FloatArray) -> FloatArray:
        """Return the margins [word] of words that end in those states. The other arguments are as for `logits`."""
        return self.conditions.margins(self.logits(query, masses), state).cpu().numpy()

    def bound(self, query: np.ndarray, state: np.ndarray, masses: Masses) -> tuple[FloatArray, FloatArray]:
        """Return lower bounds [region] on the margins, and each noise symbol's effect [region, head, noise].

        Let r be a head's output at the centre, and D its true sum of weights. Then output - r is exactly the sum over
        the noise symbols e of e G / D, where G = sum(g w (v - r)) for the generator g. Only 1 / D is relaxed, to its
        interval.
        """
        weights = self.weights[query]
        centre, generators = (
            self._tensor(masses.centre) * weights,
            self._tensor(masses.generators) * weights[:, :, None],
        )
        total, added = centre.sum(2, keepdim=True), generators.sum(3)  # [region, head, 1] and [region, head, noise]
        middle = torch.einsum("rht,htw->rhw", centre / total, self.written)
        moves = generators @ self.written - added[..., None] * middle[:, :, None]  # G [region, head, noise, width]
        most = total + added.sum(2, keepdim=True)
        least = total - added.sum(2, keepdim=True) - ROUNDING * most
        least = torch.where(least > MIN_TOTAL, least, torch.nan)
        if masses.centre.shape[1] == 1:  # the middle of 1 / D keeps the shared noise, and its radius gets new symbols
            mean, radius = ((1 / least + sign / most)[..., None] / 2 for sign in (1, -1))
            spread = torch.cat([(moves * mean).sum(1), (moves * radius).flatten(1, 2)], 1)
        else:
            spread = (moves / least[..., None]).flatten(1, 2)
        written = Zonotope.of(middle.sum(1) + self.block.out.bias, spread)
        written = written.widened((most / least * self.rounding).sum(1))
        logits = logits_of(self.network, block_output(self.block, Zonotope.point(self.x[query]), written))
        lower = self._least_margins(logits, state).nan_to_num(-torch.inf, torch.inf, -torch.inf)
        # If 1 / D has no useful bound, the noise symbols that add the most weight are the ones to split.
        influence = (moves.norm(dim=3) / least).nan_to_num(0) + least.isnan() * added / most / MIN_TOTAL
        return lower.cpu().numpy(), influence.cpu().numpy()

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

    def _tensor(self, array: FloatArray) -> Tensor:
        return torch.from_numpy(array).to(self.x)
