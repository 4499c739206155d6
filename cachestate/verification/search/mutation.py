"""New words from old ones, a whole batch at once, on the runner's device."""

import math

import numpy as np
import torch
from torch import Tensor

from cachestate.verification.search.edits import UNCHANGED, Change, Resizing, drawn, edited

RUN_END = 0.3  # the chance that a run ends at each symbol, so that most are short and a few are long
CHANGES = 1.5  # symbols that a point mutation changes beyond the first, on average
MOST_CHANGES = 10  # four times as many as are usual
ALSO_CHANGED = 0.5  # of the children of another length than their parent's; one of the same length always is
MOST_LEANING = 3  # how far a fresh word may favour some symbols over others, since flaws sit at extremes


class Mutator:
    def __init__(self, symbols: int, device: torch.device, rng: np.random.Generator) -> None:
        self.symbols, self.device = symbols, device
        self.generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def below(self, bounds: Tensor | int, *shape: int) -> Tensor:
        return (self.uniform(*shape) * bounds).long()

    def run_lengths(self, end_chance: float, *shape: int) -> Tensor:
        return 1 + ((1 - self.uniform(*shape)).log() / math.log(1 - end_chance)).long()

    def drawn(self, odds: Tensor, count: int) -> Tensor:
        """[row, count] columns, in proportion to their odds [row, column]."""
        return drawn(odds, self.uniform(len(odds), count))

    def fresh(self, count: int, width: int) -> Tensor:
        normal = torch.randn(count, self.symbols, generator=self.generator, device=self.device, dtype=torch.float32)
        return self.drawn((self.below(MOST_LEANING + 1, count, 1) * normal).softmax(1), width)

    def children(self, parents: Tensor, states: Tensor, lengths: Tensor, wanted: Tensor, width: int) -> Tensor:
        """[child, width] Each comes from the first `lengths` [child, 1] symbols of its row of `parents`, whose end is
        moved to `wanted`; what followed them still follows. `states` are those along the parents.
        """
        count = len(parents)
        resizing = Resizing(lengths, wanted, self.uniform(count, 1))
        kind = self.below(UNCHANGED, count, 1)
        is_spared = (wanted != lengths) & (self.uniform(count, 1) > ALSO_CHANGED)
        change = self._change(kind.masked_fill_(is_spared, UNCHANGED), wanted)
        return edited(parents, states, resizing, change, width)

    def _change(self, kind: Tensor, lengths: Tensor) -> Change:
        count = len(kind)
        first, elsewhere = self.below(lengths, count, 1), self.below(lengths, count, 1)
        return Change(
            kind=kind,
            lengths=lengths,
            first=first,
            end=(first + self.run_lengths(RUN_END, count, 1)).minimum(lengths),
            elsewhere=elsewhere,
            carried=self.run_lengths(2 * RUN_END, count, 1) * (elsewhere - first).sign(),
            partner=self.below(count, count, 1),
            run_symbol=self._other_symbols(lengths, 1),
            point_places=self.below(lengths, count, MOST_CHANGES),
            points=self.run_lengths(1 / (1 + CHANGES), count, 1),
            point_symbols=self._other_symbols(lengths, MOST_CHANGES),
        )

    def _other_symbols(self, lengths: Tensor, count: int) -> Tensor:
        """[word, count] Any, or as often one of the word's own: of many symbols, few are of use."""
        shape = len(lengths), count
        own = -1 - self.below(lengths, *shape)
        return torch.where(self.uniform(*shape) < 0.5, self.below(self.symbols, *shape), own)
