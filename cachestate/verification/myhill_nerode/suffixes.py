"""The Myhill-Nerode scores (Vafa et al., 2024) of pairs of prefixes, found by following the same suffixes after both.

A language model is compared with a *world*: a state machine, such as a game, that says which symbols are legal next.
The model *accepts* a suffix after a prefix if it gives each of its symbols a probability above a threshold. The world's
*boundary* for a pair is the set of minimal suffixes that are legal after the first prefix and illegal after the second.

The suffixes form a tree for each pair, and a *node* is a pair with one suffix. For each node, the model's state (such
as its key-value cache) is kept after both words, so a suffix's symbols are run once however many longer ones begin with
it. A branch is followed only as long as it can still change the pair's score.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from cachestate.automata.spec import Spec
from cachestate.automata.words import choose
from cachestate.backends.backend import Backend, State
from cachestate.backends.generation import symbol_columns
from cachestate.tasks.readout import require_finite
from cachestate.util.arrays import BoolArray, FloatArray, IntArray, ints
from cachestate.util.budget import Budget

# The published settings.
COMPRESSION_SUFFIXES, PRECISION_SUFFIXES = 30, 5  # suffixes that the model draws after the first prefix
RECALL_LENGTH = 5  # the longest suffix in the boundary
MAX_SUFFIX = 100  # symbols in a drawn suffix, if the context has room for so many

# The most nodes at one depth of a pair's tree when the boundary is listed; more are sampled. This is 4^4, so nothing is
# left out if no state has more than four legal symbols.
MAX_NODES = 256

Suffix = tuple[int, ...]


@dataclass(frozen=True)
class Outcome:
    """A pair's score, and a shortest suffix that lowered it."""

    score: float  # NaN if the pair's boundary is empty, so that it has no recall
    suffix: Suffix | None = None


@dataclass(frozen=True)
class _Nodes:
    """Nodes whose words have one length, with what the model keeps about them."""

    backend: Backend  # runs the model; `select` copies rows of a state, and `decode` appends symbols to them
    state: State  # of the first prefix and then of the second, for each node in turn
    count: int
    length: int

    @staticmethod
    def roots(backend: Backend, pairs: IntArray, budget: Budget) -> "_Nodes":
        """Run the prefixes [pair, 2, position]."""
        words = pairs.reshape(-1, pairs.shape[2])
        state = backend.select(backend.start(), np.zeros(len(words), np.int64))
        return _Nodes(backend, backend.decode(state, words, words.shape[1], budget), len(pairs), words.shape[1])

    def children(self, parents: np.ndarray, symbols: np.ndarray, budget: Budget) -> "_Nodes":
        """Return the nodes that add one symbol to each of those parents."""
        budget.check_time()
        state = self.state
        if not np.array_equal(parents, np.arange(self.count)):  # no copy is needed if each node has just one child
            state = self.backend.select(state, (2 * parents[:, None] + np.arange(2)).ravel())
        state = self.backend.decode(state, ints(symbols.repeat(2))[:, None], self.length + 1, budget)
        return _Nodes(self.backend, state, len(parents), self.length + 1)

    def probabilities(self) -> FloatArray:
        """Return the probabilities [node, prefix, output] of what comes next."""
        logits = self.backend.logits(self.state)
        return output_probabilities(logits).reshape(len(logits) // 2, 2, -1)


def output_probabilities(logits: Tensor) -> FloatArray:
    """Return the softmax [..., output] over all the logits, including any that do not stand for symbols."""
    require_finite(logits)
    return logits.double().softmax(-1).cpu().numpy()


@dataclass(frozen=True)
class PairScorer:
    """Computes each score for a batch of pairs [pair, 2, position] of one length."""

    backend: Backend  # runs the model; its `task` has the names of the logits (`outputs`) and the maximum word length
    rules: Spec  # allows just the world's legal moves
    threshold: float
    max_nodes: int  # the most nodes of one length that the model holds at once

    def compression(self, pairs: IntArray, rng: np.random.Generator, budget: Budget) -> list[Outcome]:
        """Score 1 if all suffixes that the model draws after the first prefix are accepted after the second, else 0."""
        rejected = self.rejected_suffixes(pairs, COMPRESSION_SUFFIXES, True, rng, budget)
        return [Outcome(0.0, min(suffixes)) if suffixes else Outcome(1.0) for suffixes in rejected]

    def distinction_precision(self, pairs: IntArray, rng: np.random.Generator, budget: Budget) -> list[Outcome]:
        """Score the share of the `rejected_suffixes` that are legal after the first prefix only."""
        rejected = self.rejected_suffixes(pairs, PRECISION_SUFFIXES, False, rng, budget)
        owners = [number for number, suffixes in enumerate(rejected) for _ in suffixes]
        suffixes = [suffix for found in rejected for suffix in sorted(found, key=lambda suffix: (len(suffix), suffix))]
        first, second = (self.are_legal(states[owners], suffixes) for states in self.states_after(pairs))
        false: list[list[Suffix]] = [[] for _ in pairs]
        for index in np.flatnonzero(~first | second):
            false[owners[index]].append(suffixes[index])
        return [
            Outcome(1 - len(wrong) / len(found), wrong[0]) if wrong else Outcome(1.0)
            for wrong, found in zip(false, rejected)
        ]

    def distinction_recall(self, pairs: IntArray, rng: np.random.Generator, budget: Budget) -> list[Outcome]:
        """Score the share of the world's boundary that the model accepts after the first prefix only."""
        room = min(self.backend.task.max_length - pairs.shape[2], RECALL_LENGTH)
        levels = _pruned([*self.boundary_levels(pairs, room, rng)])
        found = [np.zeros_like(level.boundary) for level in levels]  # [node, symbol] the recalled suffixes
        columns = symbol_columns(self.backend.task)  # [symbol] its index among the outputs

        def visit(nodes: _Nodes, depth: int, indices: np.ndarray, second_accepts: BoolArray) -> None:
            """Mark the recalled boundary suffixes that are one symbol longer than these nodes', and descend.

            The nodes are at `indices` in `levels[depth]`. The model accepts their suffixes after the first prefix, and
            `second_accepts` [node] says whether it does after the second too.
            """
            first, second = (nodes.probabilities()[..., columns] > self.threshold).transpose(1, 0, 2)
            second = second & second_accepts[:, None]
            found[depth][indices] = levels[depth].boundary[indices] & first & ~second
            if depth + 1 == len(levels):
                return
            below = levels[depth + 1]
            children = np.flatnonzero(np.isin(below.parent, indices))
            parents, symbols = indices.searchsorted(below.parent[children]), below.suffixes[children, -1]
            accepted = np.flatnonzero(first[parents, symbols])
            for part in _parts(accepted, self.max_nodes):
                deeper = nodes.children(parents[part], symbols[part], budget)
                visit(deeper, depth + 1, children[part], second[parents[part], symbols[part]])

        for roots in _parts(np.arange(len(levels[0].pair)), self.max_nodes):
            visit(_Nodes.roots(self.backend, pairs[levels[0].pair[roots]], budget), 0, roots, np.ones(len(roots), bool))

        total, recalled, missed = np.zeros(len(pairs)), np.zeros(len(pairs)), dict[int, Suffix]()
        for level, is_recalled in zip(levels, found):
            total += np.bincount(level.pair, level.weight * level.boundary.sum(1), len(pairs))
            recalled += np.bincount(level.pair, level.weight * is_recalled.sum(1), len(pairs))
            nodes, symbols = (level.boundary & ~is_recalled).nonzero()
            for index in np.unique(level.pair[nodes], return_index=True)[1]:
                suffix = (*level.suffixes[nodes[index]].tolist(), int(symbols[index]))
                missed.setdefault(int(level.pair[nodes[index]]), suffix)
        return [Outcome(float(score), missed.get(number)) for number, score in enumerate(recalled / total)]

    def rejected_suffixes(
        self, pairs: IntArray, draws: int, one_is_enough: bool, rng: np.random.Generator, budget: Budget
    ) -> list[set[Suffix]]:
        """Draw suffixes after each first prefix, and return those rejected after the second, cut at that symbol.

        A symbol is drawn in proportion to its probability among the accepted outputs. A suffix ends at the maximum
        length, or when the drawn output is not a symbol, or none is accepted. With `one_is_enough`, a pair's draws stop
        at its first rejection.
        """
        task = self.backend.task
        columns = np.array(symbol_columns(task))
        symbol_of = np.full(len(task.outputs), -1)  # [output] its index in the alphabet, or -1
        symbol_of[columns] = np.arange(len(columns))
        rejected: list[set[Suffix]] = [set() for _ in pairs]
        room = min(task.max_length - pairs.shape[2], MAX_SUFFIX)

        def follow(nodes: _Nodes, node: np.ndarray, pair: np.ndarray, suffixes: IntArray) -> None:
            """Continue the draws that are at those nodes, belong to those pairs, and have those suffixes so far."""
            while True:
                probabilities = nodes.probabilities()
                weights = np.where(probabilities[:, 0] > self.threshold, probabilities[:, 0], 0)[node]
                outputs = choose(weights, rng)
                suffixes = np.column_stack([suffixes, symbol_of[outputs]])
                goes_on = weights.any(1) & (suffixes[:, -1] >= 0)
                is_rejected = goes_on & (probabilities[node, 1, outputs] <= self.threshold)
                for draw in np.flatnonzero(is_rejected):
                    rejected[pair[draw]].add(tuple(suffixes[draw].tolist()))
                goes_on &= ~(np.isin(pair, pair[is_rejected]) if one_is_enough else is_rejected)
                if suffixes.shape[1] == room or not goes_on.any():
                    return
                pair, suffixes = pair[goes_on], suffixes[goes_on]
                moves, node = np.unique(node[goes_on] * len(columns) + suffixes[:, -1], return_inverse=True)
                nodes = nodes.children(*np.divmod(moves, len(columns)), budget)

        # If the nodes of even one pair's draws would not fit, its draws are made in several passes.
        for part in _parts(np.arange(len(pairs)), max(self.max_nodes // draws, 1)):
            for batch in _parts(np.arange(draws), self.max_nodes):
                if not (one_is_enough and all(rejected[number] for number in part)):
                    node = np.arange(len(part)).repeat(len(batch))
                    follow(
                        _Nodes.roots(self.backend, pairs[part], budget),
                        node,
                        part[node],
                        ints(np.zeros((len(node), 0))),
                    )
        return rejected

    def boundary_levels(self, pairs: IntArray, length: int, rng: np.random.Generator) -> Iterator["_Level"]:
        """Yield the suffixes of 0 to `length` - 1 symbols that are legal after both prefixes, by breadth-first search.

        If a pair has more than `MAX_NODES` of one length, a uniform sample of them stands for all, with weights.
        """
        first, second = self.states_after(pairs)
        pair = parent = np.arange(len(pairs))
        suffixes, weight = ints(np.zeros((len(pairs), 0))), np.ones(len(pairs))
        for depth in range(length):
            legal, also_legal = self.rules.allowed(first), self.rules.allowed(second)
            yield _Level(pair, parent, suffixes, weight, legal & ~also_legal)
            parent, symbols = (legal & also_legal).nonzero()
            if depth + 1 == length or not len(parent):
                return
            sizes = np.bincount(pair[parent], minlength=len(pairs))
            shuffled = np.lexsort((rng.random(len(parent)), pair[parent]))  # by pair, and at random within one
            kept = np.sort(shuffled[np.arange(len(parent)) - (sizes.cumsum() - sizes).repeat(sizes) < MAX_NODES])
            parent, symbols = parent[kept], symbols[kept]
            pair, suffixes = pair[parent], ints(np.column_stack([suffixes[parent], symbols]))
            weight = weight[parent] * np.maximum(sizes[pair] / MAX_NODES, 1)
            first, second = self.rules.step(first[parent], symbols), self.rules.step(second[parent], symbols)

    def states_after(self, pairs: IntArray) -> tuple[np.ndarray, np.ndarray]:
        """Return the world's states after the first prefixes, and after the second."""
        states = self.rules.start_states(2 * len(pairs))
        for symbols in pairs.reshape(len(states), -1).T:
            states = self.rules.step(states, symbols)
        return states[::2], states[1::2]

    def are_legal(self, states: np.ndarray, suffixes: list[Suffix]) -> BoolArray:
        """Return whether each suffix is legal from its state."""
        is_legal, lengths, rows = np.ones(len(suffixes), bool), ints([*map(len, suffixes)]), np.arange(len(suffixes))
        for position in range(lengths.max(initial=0)):
            symbols = ints([suffixes[row][position] for row in rows])
            is_legal[rows] = self.rules.allowed(states)[np.arange(len(rows)), symbols]
            goes_on = is_legal[rows] & (lengths[rows] > position + 1)
            if not len(rows := rows[goes_on]):
                break
            states = self.rules.step(states[goes_on], symbols[goes_on])
        return is_legal


@dataclass(frozen=True)
class _Level:
    """The nodes with suffixes of one length that are legal after both prefixes."""

    pair: np.ndarray  # [node] the index of its pair
    parent: np.ndarray  # [node] an index into the level before
    suffixes: IntArray  # [node, position]
    weight: FloatArray  # [node] how many nodes it stands for
    boundary: BoolArray  # [node, symbol] whether that symbol makes the suffix illegal after the second prefix only


def _pruned(levels: list[_Level]) -> list[_Level]:
    """Drop the nodes that lead to no suffix of the boundary."""
    is_needed = [level.boundary.sum(1) > 0 for level in levels]
    for depth in range(len(levels) - 1, 0, -1):
        is_needed[depth - 1][levels[depth].parent[is_needed[depth]]] = True
    new_indices = [np.arange(len(levels[0].pair)), *(kept.cumsum() - 1 for kept in is_needed)]
    return [
        _Level(
            level.pair[kept], index[level.parent[kept]], level.suffixes[kept], level.weight[kept], level.boundary[kept]
        )
        for level, kept, index in zip(levels, is_needed, new_indices)
    ]


def _parts(indices: np.ndarray, size: int) -> list[np.ndarray]:
    """Split indices into the fewest equal parts of at most that size."""
    return np.array_split(indices, -(-len(indices) // size)) if len(indices) else []
