"""Joint bounds on the outputs of several attention heads, which use the fact that all heads read the same word.

A word is a path through the *trellis*, a layered DAG with one token on each edge. Projected on one *direction* of the
residual stream, a head's output is sum(w v) / sum(w), with unnormalised attention weights w and values v summed over a
path. Let the *level* be an upper bound on that output, and write the output as level + sum(w (v - level)) / sum(w). The
numerator is at most 0, so with the weights scaled to sum(w) <= 1, the output is at most level + sum(w (v - level)).
These sums can be added over heads and over blocks before one Viterbi pass maximises them. An edge's *term* is its
largest w (v - level). A *row* is a set of paths that are bounded together, followed by one last token, the query's.

A `Terms` object holds what the terms are computed from: `min_weight` and `max_weight` [head, row, entry], and upper
bounds on the `values` [head, row, entry, direction]. `entry` [edge] gives each edge's index in those, and `usable`
[row, edge] marks the edges on each row's paths. `best(heads, rows, levels)` is the Viterbi pass: its first result is,
for each of the rows, the largest sum of those heads' terms along one path.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.viterbi import Terms, worst_weight


@dataclass(frozen=True)
class HeadBounds:
    """Upper bounds on the output of each head of one block, along some directions."""

    terms: Terms
    own_term: Tensor  # [row, direction] the term of the row's last token, summed over the heads
    levels: Tensor  # [head, row, direction] no path's output exceeds these
    pad: Tensor  # [row, direction] allows for the rounding of a sum over a path; NaN if there is no bound

    def highest(self) -> Tensor:
        """Return an upper bound [row, direction] on the sum of the heads' outputs."""
        (heads, rows, _), bound = self.levels.shape, self.levels.sum(0) + self.pad
        if heads == 1:
            return bound
        sums = self.terms.best(np.tile(np.arange(heads), (rows, 1)), np.arange(rows), self.levels.transpose(0, 1))[0]
        return bound + (sums + self.own_term).clamp(max=0)

    def by_edge(self) -> Tensor:
        """Return each edge's term [row, edge, direction], summed over the heads."""
        terms, entries = self.terms, self.terms.values.shape[2]
        gap = terms.values - self.levels[:, :, None]
        # The end of each weight's interval that maximises weight * gap.
        weight = worst_weight(gap, terms.min_weight[:, :, :entries, None], terms.max_weight[:, :, :entries, None])
        return (weight * gap).sum(0)[:, terms.entry[: terms.usable.shape[1]]]


def joint_upper_bound(blocks: Sequence[HeadBounds]) -> Tensor:
    """Return an upper bound [row, direction] on the sum of all blocks' attention outputs, each along its direction.

    The Viterbi pass runs on the last block's trellis. To the term of each edge it adds, for each earlier block, the
    largest term among that block's edges that a word can take at the same time (see `_steps`).
    """
    last = blocks[-1].terms
    sums = blocks[-1].by_edge()
    for number, block in enumerate(blocks[:-1]):
        theirs, ours = (_steps(terms, by_token=not number) for terms in (block.terms, last))
        steps, step = np.unique(np.append(theirs, ours), return_inverse=True)
        block_sums, index = block.by_edge(), torch.from_numpy(step[: len(theirs)]).to(sums.device)
        # No word takes a step for which this block has no edge, so 0 will do there.
        zeros = block_sums.new_zeros(len(block_sums), len(steps), block_sums.shape[2])
        by_step = zeros.scatter_reduce(1, index[:, None].expand_as(block_sums), block_sums, "amax", include_self=False)
        sums += by_step[:, step[len(theirs) :]]

    # The terms are already weighted, so the Viterbi pass is that of one head with weights of 1 and a level of 0.
    rows, ones = np.arange(len(sums)), sums.new_ones(1, *sums.shape[:2])
    terms = replace(last, entry=np.arange(len(last.entry)), min_weight=ones, max_weight=ones, values=sums[None])
    only_head = 0 * rows[:, None]
    best = terms.best(only_head, rows, sums.new_zeros(len(rows), 1, sums.shape[2]))[0]
    shortfall = sum((block.own_term for block in blocks), best).clamp(max=0)
    return sum((block.levels.sum(0) + block.pad for block in blocks), shortfall)


def _steps(terms: Terms, by_token: bool) -> np.ndarray:
    """Return each edge's *step* [edge]: a number that is equal for the edges that a word takes together in two blocks.

    The first block has a trellis of its own, so it is matched `by_token`, that is, by position and token. The later
    blocks share one trellis, but each may hold several copies of an edge. The copies have the same source vertex
    and letter (symbol index). `trellis.positions` and `trellis.letters` are the numbers of positions and of letters.
    """
    edges = terms.trellis.edges[: terms.usable.shape[1]]
    if by_token:
        return edges.token * terms.trellis.positions + edges.position
    return edges.source * terms.trellis.letters + edges.letter
