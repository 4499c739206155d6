"""A trie of suffixes, stored as arrays.

A *suffix* here is a continuation: the model is run on every prefix in a batch, followed by every suffix in the trie.
Words then share the computation on their common beginnings, so each word costs about as much as one token.
"""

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
    """A prefix-closed set of non-empty suffixes. Each is a *node*, numbered by length and then alphabetically."""

    first: IntArray  # [depth + 1] the nodes in range(first[d], first[d + 1]) have d + 1 symbols
    parent: IntArray  # [node] the suffix without its last symbol; -1 for a suffix of one symbol
    words: IntArray  # [node, depth] the symbols of each suffix, padded with -1
    state: IntArray  # [node] the state after each suffix, of the automaton that was given to `along`

    @staticmethod
    def along(moves: Moves, state: int, depth: int) -> SuffixTrie:
        """Return the suffixes of up to `depth` symbols that an automaton can read from `state`.

        `moves.delta` is the automaton's transition table. A suffix must stay in the states that `moves.live` marks,
        which are all but any rejecting sink.
        """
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
        """Return the trie of the given suffixes, which must be prefix-closed and in node order, with states of 0."""
        node, depth = {word: number for number, word in enumerate(words)}, len(words[-1])
        first = np.searchsorted([len(word) for word in words], np.arange(1, depth + 2))
        parent = ints([node.get(word[:-1], -1) for word in words])
        return SuffixTrie(ints(first), parent, ints([word + (-1,) * (depth - len(word)) for word in words]), 0 * parent)

    @staticmethod
    def complete(symbols: int, depth: int) -> SuffixTrie:
        """Return the trie of all suffixes of up to `depth` symbols, over an alphabet of size `symbols`."""
        one_state = Moves(delta=np.zeros((1, symbols), np.int32), start=0, live=np.ones(1, bool))
        return SuffixTrie.along(one_state, 0, depth)

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def depth(self) -> int:
        """The maximum length of a suffix."""
        return len(self.first) - 1

    @cached_property
    def level_sizes(self) -> list[int]:
        """The number of suffixes of each length, from 1."""
        return np.diff(self.first).tolist()

    def level(self, length: int) -> slice:
        """Return the nodes whose suffixes have that length."""
        return slice(int(self.first[length - 1]), int(self.first[length]))

    @cached_property
    def lengths(self) -> IntArray:
        """The length [node] of each suffix."""
        return ints(np.repeat(np.arange(1, self.depth + 1), np.diff(self.first)))

    @cached_property
    def symbols(self) -> IntArray:
        """The last symbol [node] of each suffix."""
        return self.words[np.arange(len(self)), self.lengths - 1]

    @cached_property
    def depth_first(self) -> IntArray:
        """The nodes in depth-first preorder."""
        return ints(np.lexsort(self.words.T[::-1]))

    @cached_property
    def leaves(self) -> tuple[IntArray, IntArray]:
        """The leaves in depth-first order, and for each node the index in that list of a leaf at or below the node."""
        order = self.depth_first
        indices = np.flatnonzero(~np.isin(order, self.parent))
        return order[indices], ints(np.searchsorted(indices, np.argsort(order)))

    def joined(self, prefixes: Tensor, nodes: slice | IntArray, length: int) -> Tensor:
        """Return the words [prefix * node, position]: each prefix followed by the suffix of each of `nodes`.

        A suffix is cut to `length` symbols, or padded to that with symbol 0.
        """
        suffixes = torch.from_numpy(self.words[nodes, :length].clip(0)).to(prefixes)
        return torch.cat(
            [prefixes[:, None].expand(-1, len(suffixes), -1), suffixes.expand(len(prefixes), -1, -1)], 2
        ).flatten(0, 1)
