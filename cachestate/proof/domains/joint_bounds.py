"""Joint bounds on the outputs of several attention heads, which use the fact that all heads read the same word.

A word is a path through the *trellis*, a layered DAG with one token on each edge. Projected on one *direction* of the
residual stream, a head's output is sum(w v) / sum(w), with unnormalised attention weights w and values v summed over a
path. Let the *level* be an upper bound on that output, and write the output as level + sum(w (v - level)) / sum(w). The
numerator is at most 0, so with the weights scaled to sum(w) <= 1, the output is at most level + sum(w (v - level)).
These sums can be added over heads and over blocks before one Viterbi pass maximises them.

Each edge has an *entry* in a table, which bounds its key and value. An entry's *term* is its largest w (v - level).
A *job* is one problem in a batch: a set of `Paths`, followed by one last token, the query's. It is solved for several
directions at once, each in its own *lane*.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.viterbi import Paths


@dataclass(frozen=True)
class HeadBounds:
    """Upper bounds on the output of each head of one block, along some directions."""

    paths: Paths
    levels: Tensor  # [head, job, lane] no path's output exceeds these
    largest_sum: Tensor  # [job, lane] at least the sum of the terms on any path, with the last token's
    # [job, entry + 1, lane] summed over the heads, with the last token's at the end; for `joint_upper_bound` only
    terms: Tensor
    pad: Tensor  # [job, lane] allows for the rounding of a sum over a path; NaN if there is no bound

    def highest(self) -> Tensor:
        """Return an upper bound [job, lane] on the sum of the heads' outputs."""
        return self.levels.sum(0) + self.pad + self.largest_sum.clamp(max=0)


def joint_upper_bound(blocks: Sequence[HeadBounds]) -> Tensor:
    """Return an upper bound [job, lane] on the sum of all blocks' attention outputs, each along its direction.

    The Viterbi pass runs on the last block's trellis, in which each edge has an entry of its own. To its term it adds,
    for each earlier block, the largest term among that block's edges that a word can take at the same time (see
    `_steps`).
    """
    last, sums = blocks[-1].paths, blocks[-1].terms[:, :-1]
    for number, block in enumerate(blocks[:-1]):
        theirs, ours = (_steps(paths, by_token=not number) for paths in (block.paths, last))
        steps, step = np.unique(np.append(theirs, ours), return_inverse=True)
        block_sums = block.terms[:, block.paths.entry[: len(theirs)]]
        index, our_steps = torch.from_numpy(step).to(sums.device).split([len(theirs), len(ours)])
        # No word takes a step for which this block has no edge.
        by_step = block_sums.new_full((len(block_sums), len(steps), block_sums.shape[2]), -torch.inf)
        by_step.scatter_reduce_(1, index[:, None].expand_as(block_sums), block_sums, "amax")
        sums = by_step[:, our_steps].add_(sums)
    shortfall = sum((block.terms[:, -1] for block in blocks), last.highest(sums)).clamp(max=0)
    return sum((block.levels.sum(0) + block.pad for block in blocks), shortfall)


def _steps(paths: Paths, by_token: bool) -> np.ndarray:
    """Return each edge's *step* [edge]: a number that is equal for the edges that a word takes together in two blocks.

    The first block has a trellis of its own, so it is matched `by_token`, that is, by position and token. The later
    blocks share one trellis, but each may repeat an edge to give it several entries. The copies have the same source
    vertex and letter (symbol index). `trellis.positions` and `trellis.letters` count the positions and the letters.
    """
    edges = paths.trellis.edges[: paths.usable.shape[1]]
    if by_token:
        return edges.token * paths.trellis.positions + edges.position
    return edges.source * paths.trellis.letters + edges.letter
