"""Walks the prefix tree of many token sequences over the library's own cache, one token at a time, as beam search does.

A batch has one row for each node at the current depth, and the library's `reorder_cache` copies a row where the tree
branches. That asks nothing of the model but to generate, so it also serves sliding windows, ALiBi and recurrent states.
The sorted sequences are taken a subtree at a time, which keeps memory flat.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.backends.cost import BYTES_PER_FLOAT
from cachestate.backends.sequences.library_forward import ReadingForward
from cachestate.backends.sequences.plain import Method, SharedPasses, containing_rows, padded
from cachestate.tasks.encoding import Tokens

STATE_TOKENS = 128  # a recurrent state may take as much memory as the keys and values of so many tokens
MAX_ROWS = 4096  # more would not make a pass faster, even on a GPU


@dataclass(eq=False)
class CacheWalk(Method):
    """The method for any model whose cache can be reordered."""

    forward: ReadingForward
    always_walks: bool = False  # if False, sequences that share little are run in plain batches, which is faster

    def run(self, sequences: Sequence[Tokens]) -> Tensor:
        floats = self.cost.row_floats(1, max(map(len, sequences)) + STATE_TOKENS)
        step = int(np.clip(self.cost.batch_bytes / BYTES_PER_FLOAT / floats, 1, MAX_ROWS))
        return torch.cat([self._subtree(sequences[first : first + step]) for first in range(0, len(sequences), step)])

    def _subtree(self, sequences: Sequence[Tokens]) -> Tensor:
        """Return the logits [sequence, column], by a walk or by plain batches, whichever takes less work."""
        shared = [len(os.path.commonprefix(pair)) for pair in zip([(), *sequences], sequences)]  # with the one before
        lengths, trunk = np.array([*map(len, sequences)]), max(min(shared[1:], default=len(sequences[0])), 1)
        longest, nodes = int(lengths.max()), int(lengths.sum()) - sum(shared)
        walk_work = (longest - trunk + 1) * self.cost.fixed_work + nodes * self.cost.row_work(1, longest)
        rows = len(np.unique(containing_rows(sequences)))
        if self.always_walks or walk_work < self.cost.pass_work(rows, longest, longest):
            self.work += walk_work
            return self._walk(padded(sequences), lengths, trunk)
        plain = SharedPasses(self.forward, cost=self.cost)
        logits = plain.run(sequences)
        self.work += plain.work
        return logits

    def _walk(self, ids: Tensor, lengths: np.ndarray, trunk: int) -> Tensor:
        """Run the first `trunk` positions of ids [sequence, position] in one pass, and each further one in another."""
        row = np.zeros(len(ids), np.int64)  # [sequence] its row in the cache
        cache, order, logits = None, [], []
        for end in range(trunk, ids.shape[1] + 1):
            going_on = np.flatnonzero(lengths >= end)
            nodes = np.column_stack([row[going_on], ids.numpy()[going_on, end - 1]])  # each parent's row and token
            distinct, first, row[going_on] = np.unique(nodes, axis=0, return_index=True, return_inverse=True)
            if cache is not None:
                cache.reorder_cache(torch.from_numpy(distinct[:, 0].copy()))
            tokens = ids[torch.from_numpy(going_on[first]), 0 if end == trunk else end - 1 : end]
            order.append(ending := np.flatnonzero(lengths == end))
            rows = torch.from_numpy(row[ending])
            read, cache = self.forward.after(cache, tokens, rows, torch.full_like(rows, -1))
            logits.append(read.cpu())
        return torch.cat(logits)[torch.from_numpy(np.concatenate(order).argsort())]
