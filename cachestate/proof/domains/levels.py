"""How far heads fall short of their levels together, since all of them read one and the same word.

A head writes level + sum(w (v - level)) / sum(w). The upper sum is negative and the lower is at most 1, so that is at
most level + sum(w (v - level)). Such sums can be added over heads, and over blocks, before the best path is sought.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.paths import Terms, worst_weight


@dataclass(frozen=True)
class Levels:
    """Of one block's heads, along some directions."""

    terms: Terms
    own_term: Tensor  # [row, direction] of a row's own key and value, for all heads
    levels: Tensor  # [head, row, direction] that no path's ratio passes
    pad: Tensor  # [row, direction] for the rounding of a sum over a path; NaN where nothing is known

    def highest(self) -> Tensor:
        """[row, direction] a bound on what the block's heads write."""
        (heads, rows, _), bound = self.levels.shape, self.levels.sum(0) + self.pad
        if heads == 1:
            return bound
        sums = self.terms.best(np.tile(np.arange(heads), (rows, 1)), np.arange(rows), self.levels.transpose(0, 1))[0]
        return bound + (sums + self.own_term).clamp(max=0)

    def by_edge(self) -> Tensor:
        """[row, edge, direction] the terms of all heads."""
        terms, entries = self.terms, self.terms.values.shape[2]
        gap = terms.values - self.levels[:, :, None]
        weight = worst_weight(gap, terms.least[:, :, :entries, None], terms.most[:, :, :entries, None])
        return (weight * gap).sum(0)[:, terms.entry[: terms.usable.shape[1]]]


def highest_together(blocks: Sequence[Levels]) -> Tensor:
    """[row, direction] a bound on the sum of what all blocks write, each along its own direction."""
    last = blocks[-1].terms
    sums = blocks[-1].by_edge()
    for number, block in enumerate(blocks[:-1]):
        theirs, ours = (_steps(terms, by_token=not number) for terms in (block.terms, last))
        steps, step = np.unique(np.append(theirs, ours), return_inverse=True)
        own, index = block.by_edge(), torch.from_numpy(step[: len(theirs)]).to(sums.device)
        none = own.new_zeros(len(own), len(steps), own.shape[2])  # a step that a table lacks is taken by no word
        by_step = none.scatter_reduce(1, index[:, None].expand_as(own), own, "amax", include_self=False)
        sums += by_step[:, step[len(theirs) :]]

    # The terms are made already, so the best path is sought as for one head with weights of 1 and a level of 0.
    rows, ones = np.arange(len(sums)), sums.new_ones(1, *sums.shape[:2])
    terms = replace(last, entry=np.arange(len(last.entry)), least=ones, most=ones, values=sums[None])
    best = terms.best(0 * rows[:, None], rows, sums.new_zeros(len(rows), 1, sums.shape[2]))[0]
    shortfall = sum((block.own_term for block in blocks), best).clamp(max=0)
    return sum((block.levels.sum(0) + block.pad for block in blocks), shortfall)


def _steps(terms: Terms, by_token: bool) -> np.ndarray:
    """[edge] a number that tells it by position and token, or by the edge of the tables' trellis that it copies."""
    edges = terms.trellis.edges[: terms.usable.shape[1]]
    if by_token:
        return edges.token * terms.trellis.positions + edges.position
    return edges.source * terms.trellis.letters + edges.letter
