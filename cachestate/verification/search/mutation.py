"""Draws random words and random mutations for an evolutionary search, a batch at a time on one torch device.

The search looks for words on which a model differs from an automaton, the *specification*. A child is its parent
resized, by cutting or repeating a segment, and then given at most one edit that keeps its length: replacing single
symbols (a *point* mutation), filling a segment with one symbol, rotating or copying a segment, or taking the beginning
of another word in the batch. This module draws the parameters, and `edited` applies them.
"""

import math

import numpy as np
import torch
from torch import Tensor

from cachestate.verification.search.edits import UNCHANGED, Change, Resizing, drawn, edited

RUN_END = 0.3  # the probability that a segment ends at each symbol, so that most are short and a few are long
CHANGES = 1.5  # symbols that a point mutation changes beyond the first, on average
MAX_CHANGES = 10  # the most symbols in one point mutation; four times the average
ALSO_CHANGED = 0.5  # the share of resized children that are also edited; a child that is not resized always is
# A new word's symbols are drawn from a softmax of normal numbers, whose standard deviation is at most this. Models tend
# to fail on words in which a few symbols dominate.
MAX_SKEW = 3


class Mutator:
    """Makes words over an alphabet of size `symbols`, with a torch generator that is seeded from `rng`."""

    def __init__(self, symbols: int, device: torch.device, rng: np.random.Generator) -> None:
        self.symbols, self.device = symbols, device
        self.generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))

    def uniform(self, *shape: int) -> Tensor:
        """Draw uniform numbers from 0 to 1."""
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def below(self, bounds: Tensor | int, *shape: int) -> Tensor:
        """Draw uniform integers from 0 to `bounds` - 1."""
        return (self.uniform(*shape) * bounds).long()

    def run_lengths(self, end_probability: float, *shape: int) -> Tensor:
        """Draw lengths of at least 1 from the geometric distribution with that probability of ending."""
        return 1 + ((1 - self.uniform(*shape)).log() / math.log(1 - end_probability)).long()

    def drawn(self, weights: Tensor, count: int) -> Tensor:
        """Draw column indices [row, count] in proportion to `weights` [row, column]."""
        return drawn(weights, self.uniform(len(weights), count))

    def fresh(self, count: int, width: int) -> Tensor:
        """Draw new words [count, width], each from its own random distribution over the symbols."""
        normal = torch.randn(count, self.symbols, generator=self.generator, device=self.device, dtype=torch.float32)
        return self.drawn((self.below(MAX_SKEW + 1, count, 1) * normal).softmax(1), width)

    def children(self, parents: Tensor, states: Tensor, lengths: Tensor, wanted: Tensor, width: int) -> Tensor:
        """Return one mutated child [child, width] of each parent.

        Args:
            parents: [child, position] rows that each hold a parent word and then arbitrary symbols. Those symbols also
                fill the returned row after the child.
            states: [child, position + 1] the specification's state after each prefix. Resizing prefers segments that
                begin and end in the same state.
            lengths: [child, 1] the parents' lengths.
            wanted: [child, 1] the children's lengths.
            width: The length of the returned rows.
        """
        count = len(parents)
        # The uniform number chooses which segment is cut or repeated.
        resizing = Resizing(lengths, wanted, self.uniform(count, 1))
        kind = self.below(UNCHANGED, count, 1)  # the kinds of edit are numbered below `UNCHANGED`
        is_only_resized = (wanted != lengths) & (self.uniform(count, 1) > ALSO_CHANGED)
        change = self._change(kind.masked_fill_(is_only_resized, UNCHANGED), wanted)
        return edited(parents, states, resizing, change, width)

    def _change(self, kind: Tensor, lengths: Tensor) -> Change:
        """Draw the parameters of every kind of edit for each word. Only those of its `kind` are used."""
        count = len(kind)
        first, elsewhere = self.below(lengths, count, 1), self.below(lengths, count, 1)
        return Change(
            kind=kind,
            lengths=lengths,
            first=first,  # the segment is first:end
            end=(first + self.run_lengths(RUN_END, count, 1)).minimum(lengths),
            elsewhere=elsewhere,  # the source of a copy, or the other end of a rotated segment
            rotation=self.run_lengths(2 * RUN_END, count, 1) * (elsewhere - first).sign(),  # a signed number of places
            partner=self.below(count, count, 1),  # the word whose beginning is taken
            run_symbol=self._other_symbols(lengths, 1),  # fills the segment
            point_positions=self.below(lengths, count, MAX_CHANGES),
            points=self.run_lengths(1 / (1 + CHANGES), count, 1),  # how many point positions are used
            point_symbols=self._other_symbols(lengths, MAX_CHANGES),
        )

    def _other_symbols(self, lengths: Tensor, count: int) -> Tensor:
        """Draw replacement symbols [word, count]. A negative one, s, stands for the word's symbol at position -1 - s.

        Half are copied from the word itself, since a random symbol of a large alphabet is unlikely to matter.
        """
        shape = len(lengths), count
        from_word = -1 - self.below(lengths, *shape)
        return torch.where(self.uniform(*shape) < 0.5, self.below(self.symbols, *shape), from_word)
