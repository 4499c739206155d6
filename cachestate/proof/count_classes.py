"""Exact keys and values for the second block of a model that has no positional encoding.

In such a model, the first block's output at a token depends only on that token and on how often each token occurs
before it. So do the second block's key and value there. The prefixes with equal counts of tokens form one *class*.

The *trellis* is the layered DAG whose paths are the words, with one token on each edge. This module lists the classes
that reach each edge, and runs the first block once for each pair of a token and a class. Nothing is relaxed, so the
*boxes* (intervals) around the keys and values are only as wide as rounding errors.
"""

from bisect import bisect_right
from collections.abc import Iterator
from math import comb

import numpy as np
import torch

from cachestate.models.config import UNLIMITED_POSITIONS
from cachestate.models.network import Network
from cachestate.proof.domains.layers import Heads, block_output
from cachestate.proof.domains.masses import FirstBlock, Masses, has_count_classes
from cachestate.proof.domains.scores import Boxes
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray
from cachestate.util.budget import Budget

# The most floats in the keys and values of one position's classes. With more, it is faster to bound them by branch and
# bound than to list them.
MAX_FLOATS = 2e6
BATCH_FLOATS = 2e5  # the most activations in a batch, so that it stays in the processor's cache
# Measured costs, in units of about one multiplication: of one batch, and of one activation for one class.
WORK_PER_BATCH, WORK_PER_NEURON = 1e8, 4e3


def countable_positions(network: Network, symbols: int) -> int:
    """Return how many leading positions have few enough classes to list, for an alphabet of that many symbols.

    It is 0 if there is no second block, or if the first block's output depends on the order of earlier tokens.
    """
    if not has_count_classes(network) or len(network.blocks) < 2:
        return 0
    floats = 2 * symbols * network.blocks[1].heads * network.blocks[1].d_head  # a class's key and value for each symbol
    # The prefixes of n symbols fall into comb(n + symbols - 1, n) classes.
    return bisect_right(range(UNLIMITED_POSITIONS), MAX_FLOATS, key=lambda n: comb(n + symbols - 1, n) * floats)


class CountClasses:
    """Lists the classes along the trellis, one position at a time. `heads` are the second block's projections."""

    def __init__(self, network: Network, trellis: Trellis, heads: Heads) -> None:
        self.trellis, self.heads = trellis, heads
        tokens, self.token = np.unique(trellis.edges.token, return_inverse=True)  # [edge] an index into `tokens`
        self.block = FirstBlock(network, torch.from_numpy(tokens).to(network.device))
        self.position = 0
        self.counts = np.zeros((1, len(tokens)), np.int64)  # [class, token] of the paths to that position
        # [vertex of the current layer, class] whether a path of that class ends at that vertex
        self.reaches: BoolArray = np.ones((1, 1), bool)

    def step(self, budget: Budget) -> Iterator[tuple[int, Boxes]]:
        """Advance by one position. Yield the index of each edge there, with a box for each class that reaches it."""
        # `first` holds the first vertex of each layer from here on, and `before(p)` counts the edges before position p.
        edges, first = self.trellis.edges, self.trellis.first[self.position :]
        layer = np.arange(edges.before(self.position), edges.before(self.position + 1))
        if not len(layer):  # the trellis has no path this long
            return
        takes = self.reaches[edges.source[layer] - first[0]]  # [edge, class] whether the class reaches the edge
        # Edges may share a pair of a token and a class, so the pairs in use are numbered in `pair` [token, class], and
        # each is run once. `old_class` and `new_class` [pair] are its classes without and with the token.
        is_used = np.zeros(self.counts.shape[::-1], bool)
        np.logical_or.at(is_used, self.token[layer], takes)
        (token, old_class), pair = is_used.nonzero(), is_used.cumsum().reshape(is_used.shape) - 1
        counts = self.counts[old_class] + np.eye(len(is_used), dtype=np.int64)[token]
        boxes = self._boxes(token, counts, budget)
        self.counts, new_class = np.unique(counts, axis=0, return_inverse=True)
        self.reaches, self.position = np.zeros((first[2] - first[1], len(self.counts)), bool), self.position + 1
        for edge, is_taken in zip(layer.tolist(), takes):
            pairs = pair[self.token[edge], is_taken]
            self.reaches[edges.target[edge] - first[1], new_class[pairs]] = True
            yield edge, boxes[pairs]

    def _boxes(self, token: np.ndarray, counts: np.ndarray, budget: Budget) -> Boxes:
        """Return boxes around the second block's keys and values, whose radii allow for rounding.

        `token` [pair] is the last token, and `counts` [pair, token] includes it.
        """
        neurons = len(self.block.block.up.bias) + self.block.x.shape[1]
        size, parts = max(int(BATCH_FLOATS / neurons), 1), []
        for start in range(0, len(token), size):
            budget.check_time()
            rows = slice(start, start + size)
            # `written` is the first block's attention output, for which the counts are the tokens' multiplicities.
            written = self.block.written_set(token[rows], Masses.of_counts(counts[rows]))[0]
            x = block_output(self.block.block, Zonotope.point(self.block.x[token[rows]]), _as_point(written))
            parts.append(self.heads.boxes(*self.heads.project(_as_point(x), torch.zeros(len(x.centre)))[1:]))
            budget.spend(WORK_PER_BATCH + WORK_PER_NEURON * neurons * len(x.centre))
        return Boxes.joined(parts)


def _as_point(x: Zonotope) -> Zonotope:
    """Enclose each zonotope in a box, which has no generators and so is cheap. This suits sets of tiny width."""
    return Zonotope.point(x.centre).widened(x.outer_radius)
