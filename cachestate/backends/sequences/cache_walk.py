"""Runs the prefix tree of many token sequences one level at a time, with the key-value cache of `transformers`.

As in beam search, a batch has one row for each node at the current depth, and the library's `reorder_cache` copies a
row where the tree branches. This needs only what generation needs, so it also works with sliding windows, ALiBi and
recurrent states. The sorted sequences are run in groups of limited size, which bounds the memory.

A `Cost` estimates *work*, in units of about one multiplication. A forward pass takes `fixed_work`, plus `row_work(new,
total)` and `row_floats(new, total)` of memory for each row of `total` tokens, of which `new` are not cached. A *column*
is one of the entries of the logit vector that are wanted.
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
    """Computes the logits at the last token of each sequence, for any model whose cache can be reordered."""

    forward: ReadingForward  # a forward pass that continues a cache, and gives logits only at chosen positions
    always_walks: bool = False  # if False, sequences that share little are run in plain batches, which is faster

    def run(self, sequences: Sequence[Tokens]) -> Tensor:
        floats_per_row = self.cost.row_floats(1, max(map(len, sequences)) + STATE_TOKENS)
        size = int(np.clip(self.cost.batch_bytes / BYTES_PER_FLOAT / floats_per_row, 1, MAX_ROWS))
        return torch.cat([self._subtree(sequences[first : first + size]) for first in range(0, len(sequences), size)])

    def _subtree(self, sequences: Sequence[Tokens]) -> Tensor:
        """Return the logits [sequence, column] of one group, by a walk or by padded batches, whichever is cheaper."""
        # `shared[i]` is the number of leading tokens that sequence i shares with the one before it. `trunk` is the
        # number that all sequences share, but at least 1.
        shared = [len(os.path.commonprefix(pair)) for pair in zip([(), *sequences], sequences)]
        lengths, trunk = np.array([*map(len, sequences)]), max(min(shared[1:], default=len(sequences[0])), 1)
        longest, nodes = int(lengths.max()), int(lengths.sum()) - sum(shared)
        walk_work = (longest - trunk + 1) * self.cost.fixed_work + nodes * self.cost.row_work(1, longest)
        rows = len(np.unique(containing_rows(sequences)))  # a padded batch needs one row for each leaf of the tree
        if self.always_walks or walk_work < self.cost.pass_work(rows, longest, longest):
            self.work += walk_work
            return self._walk(padded(sequences), lengths, trunk)
        plain = SharedPasses(self.forward, cost=self.cost)
        logits = plain.run(sequences)
        self.work += plain.work
        return logits

    def _walk(self, ids: Tensor, lengths: np.ndarray, trunk: int) -> Tensor:
        """Return the logits [sequence, column] of padded ids [sequence, position] with those lengths [sequence].

        The first forward pass runs the first `trunk` positions, and each later pass runs one more position.
        """
        row = np.zeros(len(ids), np.int64)  # [sequence] its row in the cache
        cache, order, logits = None, [], []
        for end in range(trunk, ids.shape[1] + 1):
            active = np.flatnonzero(lengths >= end)
            nodes = np.column_stack(
                [row[active], ids.numpy()[active, end - 1]]
            )  # each node's parent row and last token
            distinct, first, row[active] = np.unique(nodes, axis=0, return_index=True, return_inverse=True)
            if cache is not None:
                cache.reorder_cache(torch.from_numpy(distinct[:, 0].copy()))
            tokens = ids[torch.from_numpy(active[first]), 0 if end == trunk else end - 1 : end]
            # The sequences that end here are read at the last position of their rows.
            order.append(ending := np.flatnonzero(lengths == end))
            rows = torch.from_numpy(row[ending])
            last_logits, cache = self.forward.after(cache, tokens, rows, torch.full_like(rows, -1))
            logits.append(last_logits.cpu())
        return torch.cat(logits)[torch.from_numpy(np.concatenate(order).argsort())]
