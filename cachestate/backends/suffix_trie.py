"""A tree of continuations. Many words, the *heads*, are given the same *tails* at once, so that prefixes are shared."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.viterbi import Moves
from cachestate.util.arrays import IntArray, ints


@dataclass(frozen=True, eq=False)
class SuffixTrie:
    """A node is a continuation that is not empty. They are numbered by length, and then in the order of the words."""

    first: IntArray  # [depth + 1] the nodes from first[d] to first[d + 1] have d + 1 symbols
    parent: IntArray  # [node] -1 for those of one symbol
    words: IntArray  # [node, depth] filled up with -1
    state: IntArray  # [node] in which it ends

    @staticmethod
    def along(moves: Moves, state: int, depth: int) -> SuffixTrie:
        """The live continuations from a state, of at most `depth` symbols."""
        first, parents, levels, states = [0], [], [np.full((1, depth), -1, np.int32)], [ints([state])]
        for level in range(depth):
            targets = moves.delta[states[-1]]
            parent, symbol = moves.live[targets].nonzero()
            levels.append(levels[-1][parent])
            levels[-1][:, level] = symbol
            parents.append(parent + first[-2] if level else parent - 1)
            states.append(targets[parent, symbol])
            first.append(first[-1] + len(parent))
        return SuffixTrie(
            ints(first), ints(np.concatenate(parents)), np.concatenate(levels[1:]), np.concatenate(states[1:])
        )

    @staticmethod
    def of(words: Sequence[tuple[int, ...]]) -> SuffixTrie:
        """These continuations, which are in the nodes' order and hold their own prefixes. They know no states."""
        node, depth = {word: number for number, word in enumerate(words)}, len(words[-1])
        first = np.searchsorted([len(word) for word in words], np.arange(1, depth + 2))
        parent = ints([node.get(word[:-1], -1) for word in words])
        return SuffixTrie(ints(first), parent, ints([word + (-1,) * (depth - len(word)) for word in words]), 0 * parent)

    @staticmethod
    def complete(symbols: int, depth: int) -> SuffixTrie:
        return SuffixTrie.along(Moves(np.zeros((1, symbols), np.int32), 0, np.ones(1, bool)), 0, depth)

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def depth(self) -> int:
        return len(self.first) - 1

    @cached_property
    def level_sizes(self) -> list[int]:
        """The number of suffixes of each length, from 1."""
        return np.diff(self.first).tolist()

    def level(self, length: int) -> slice:
        return slice(int(self.first[length - 1]), int(self.first[length]))

    @cached_property
    def lengths(self) -> IntArray:
        """[node]"""
        return ints(np.repeat(np.arange(1, self.depth + 1), np.diff(self.first)))

    @cached_property
    def symbols(self) -> IntArray:
        """[node] the last."""
        return self.words[np.arange(len(self)), self.lengths - 1]

    @cached_property
    def depth_first(self) -> IntArray:
        """The nodes, each followed at once by all that continue it."""
        return ints(np.lexsort(self.words.T[::-1]))

    @cached_property
    def leaves(self) -> tuple[IntArray, IntArray]:
        """The nodes that nothing continues; and for each node, the place among those of one that it begins."""
        order = self.depth_first
        places = np.flatnonzero(~np.isin(order, self.parent))
        return order[places], ints(np.searchsorted(places, np.argsort(order)))

    def joined(self, prefixes: Tensor, nodes: slice | IntArray, length: int) -> Tensor:
        """[head * node, position] each head with the first `length` symbols of each of those nodes."""
        suffixes = torch.from_numpy(self.words[nodes, :length].clip(0)).to(prefixes)
        return torch.cat(
            [prefixes[:, None].expand(-1, len(suffixes), -1), suffixes.expand(len(prefixes), -1, -1)], 2
        ).flatten(0, 1)
