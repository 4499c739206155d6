"""The Hankel matrix of a language model, its singular value decomposition, and its rank.

The matrix holds the model's probability of each suffix after each prefix. Prefixes are drawn from a corpus that the
model generated. The corpus's most frequent substrings form the inner *nodes* of a trie, each with a child for every
symbol. The suffixes are that trie's leaves, so each row is a probability distribution.

With rows and columns scaled by the square roots of their marginals, the singular values are the canonical correlations
between past and future, and the first is 1. A process with r hidden states has at most r that are not 0.

The *backend* runs the model, and *work* is the budget's unit, about one multiplication. `corpus.shortest` is 1 if the
model predicts nothing after the empty word, and else 0. `corpus.length` is the length of the corpus's words.
"""

from __future__ import annotations

import heapq
from collections import Counter
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from cachestate.automata.processes.process import pruned
from cachestate.backends.backend import Backend
from cachestate.backends.generation import probabilities_after, probabilities_of
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.extractor.probabilistic.corpus import Corpus
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.budget import Budget
from cachestate.util.errors import LimitError

# Limits on the *size*: the number of prefixes, and also of trie nodes. A rank of up to half the size can be detected.
MAX_SIZE, MIN_SIZE = 256, 8
MAX_ENTRIES = 4_000_000  # in the matrix, whose decomposition then takes seconds
BYTES_PER_ENTRY = 200  # covers the decomposition's copies, and leaves half of the memory free
MAX_DEPTH = 12  # the most symbols in a trie node
# The least ratio of consecutive singular values that marks a rank. Noise, or a rank too high to see, gives less than 2.
MIN_RATIO = 3.0
FLOOR = 1e-12  # smaller singular values are rounding errors

Symbols = tuple[int, ...]  # a word, as symbol indices


@dataclass(frozen=True)
class Spectrum:
    """The singular values of the Hankel matrix, and its rows in the basis of the singular vectors.

    The matrix has a row for each prefix, and for each prefix followed by one symbol. A row's *coordinates* are 1,
    followed by the components of its difference from the mean row along the singular vectors.
    """

    values: FloatArray  # [axis] the singular values, as many as a matrix of this size can estimate
    weights: FloatArray  # [prefix] its share of the prefixes that were drawn
    probabilities: FloatArray  # [prefix, symbol] the model's next-symbol probabilities
    before: FloatArray  # [prefix, axis] the coordinates of each prefix
    after: FloatArray  # [prefix, symbol, axis] the coordinates of each prefix followed by a symbol
    # [word, axis] the coordinates of the empty word, or of each single symbol if not `has_empty_word`
    first: FloatArray
    has_empty_word: bool  # whether the model makes a prediction after the empty word

    def rank(self, tolerance: float) -> int | None:
        """Return the rank at the largest ratio of consecutive singular values, or None if no ratio is large enough.

        Only ranks that discard no singular value above `tolerance` are considered.
        """
        values = self.values.clip(min=FLOOR)
        ratios = np.where(values[1:] <= max(tolerance, FLOOR), values[:-1] / values[1:], 0)
        return int(ratios.argmax()) + 1 if ratios.max(initial=0) >= MIN_RATIO else None


def spectrum_of(backend: Backend, corpus: Corpus, budget: Budget, rng: np.random.Generator) -> Spectrum | None:
    """Build the model's Hankel matrix and decompose it. Return None if words are too short for any matrix.

    Raises `OutOfTime` if the clock runs out, and `LimitError` if the alphabet is too large.
    """
    symbols = len(backend.task.alphabet)
    if (room := corpus.length - corpus.shortest - 1) < 0:  # symbols for a prefix and a trie node together
        return None
    size = _size(backend, corpus, budget)
    nodes = _frequent_substrings(corpus, size, min((room + 1) // 2, MAX_DEPTH))
    counts = _prefixes(corpus, size, corpus.length - 1 - max(map(len, nodes), default=0), rng)
    prefixes, weights = list(counts), np.array([*counts.values()]) / counts.total()
    extended = [(*prefix, symbol) for prefix in prefixes for symbol in range(symbols)]
    starts: list[Symbols] = [(symbol,) for symbol in range(symbols)] if corpus.shortest else [()]
    words = sorted({*prefixes, *extended, *starts}, key=lambda word: (len(word), word))
    probabilities, matrix = _rows(backend, words, nodes, corpus.threshold, budget)

    row_of = {word: number for number, word in enumerate(words)}
    before, after, first = (np.array([row_of[word] for word in group]) for group in (prefixes, extended, starts))
    # The rows' marginals give half of the weight to the prefixes, and half to their extensions by one symbol.
    shares = np.append(weights, weights[:, None] * probabilities[before]) / 2
    values, coordinates = _decomposed(matrix, np.bincount(np.append(before, after), shares, len(words)))
    reliable = min(len(prefixes), matrix.shape[1]) // 2 + 1  # later values decay only because the matrix is finite
    coordinates = coordinates[:, :reliable]
    successors = coordinates[after].reshape(len(prefixes), symbols, -1)
    return Spectrum(
        values[:reliable],
        weights,
        probabilities[before],
        coordinates[before],
        successors,
        coordinates[first],
        not corpus.shortest,
    )


def _size(backend: Backend, corpus: Corpus, budget: Budget) -> int:
    """Return the number s of prefixes, and of trie nodes, that the budget and the memory allow.

    The matrix then has s (symbols + 1) rows. Each takes s tokens to compute, and has about s (symbols - 1) entries.
    """
    rows = len(backend.task.alphabet) + 1
    by_memory = min(MAX_ENTRIES, budget.memory / BYTES_PER_ENTRY) ** 0.5 / rows
    if MAX_ENTRIES**0.5 / rows < MIN_SIZE:
        max_symbols = int(MAX_ENTRIES**0.5 / MIN_SIZE) - 1
        raise LimitError(f"a rank is sought for at most {max_symbols} symbols; choose them with `alphabet=`")
    # The work for one node is estimated from a typical trie, with equally many nodes at each depth.
    # `trie_cost` takes the prefixes' length and the nodes at each depth. `per_row` is the work for one prefix.
    cost = backend.trie_cost(corpus.length // 2, [MAX_SIZE // MAX_DEPTH] * min(MAX_DEPTH, corpus.length))
    node_work = cost.per_row / (MAX_SIZE // MAX_DEPTH * min(MAX_DEPTH, corpus.length))
    return int(np.clip(min((max(budget.work, 0) / rows / node_work) ** 0.5, by_memory), MIN_SIZE, MAX_SIZE))


def _frequent_substrings(corpus: Corpus, size: int, depth: int) -> list[Symbols]:
    """Return the `size` most frequent substrings of up to `depth` symbols, prefix-closed and in shortlex order."""
    text = np.pad(corpus.words, [(0, 0), (0, 1)], constant_values=-1).ravel()
    # Each entry is minus the count, the length, the substring, and the indices in `text` after its occurrences.
    heap: list[tuple[int, int, Symbols, np.ndarray]] = [(0, 0, (), np.flatnonzero(text >= 0))]
    substrings: list[Symbols] = []
    while heap and len(substrings) <= size:
        _, length, substring, ends = heapq.heappop(heap)
        substrings.append(substring)
        following = text[ends]
        for symbol in np.unique(following[following >= 0]).tolist() if length < depth else []:
            new_ends = ends[following == symbol] + 1
            heapq.heappush(heap, (-len(new_ends), length + 1, (*substring, symbol), new_ends))
    return sorted(substrings[1:], key=lambda substring: (len(substring), substring))


def _prefixes(corpus: Corpus, size: int, longest: int, rng: np.random.Generator) -> Counter[Symbols]:
    """Draw up to `size` distinct prefixes from the corpus, evenly over lengths, and count how often each is drawn."""
    counts: Counter[Symbols] = Counter()
    lengths = np.resize(np.arange(corpus.shortest, longest + 1), 2 * len(corpus.words)).tolist()
    for row, length in zip(rng.integers(len(corpus.words), size=len(lengths)).tolist(), lengths):
        if len(counts) < size:
            counts[tuple(corpus.words[row, :length].tolist())] += 1
    return counts


def _rows(
    backend: Backend, words: list[Symbols], nodes: list[Symbols], threshold: float, budget: Budget
) -> tuple[FloatArray, FloatArray]:
    """Return the next-symbol probabilities [word, symbol] and the Hankel rows [word, leaf of the trie].

    `nodes` are the trie's inner nodes. Next-symbol probabilities below `threshold` are set to 0.
    """
    # The model is run only on the inner nodes, since a node's next-symbol probabilities cover its children.
    # The trie has each node's `parent` (-1 for the root) and its last symbol (`symbols`), hence the offsets of 1.
    suffixes = SuffixTrie.of(nodes) if nodes else None
    is_leaf = np.ones((len(nodes) + 1, len(backend.task.alphabet)), bool)  # [the word itself and each node, symbol]
    if suffixes:
        is_leaf[suffixes.parent + 1, suffixes.symbols] = False
    next_symbol, rows = [], []
    for length, group in groupby(words, len):
        prefixes, step = ints(list(group)), len(words)
        if suffixes:
            cost = backend.trie_cost(length, suffixes.level_sizes)
            step = max(cost.batch, 1)  # prefixes in a batch
        for batch in np.split(prefixes, range(step, len(prefixes), step)):
            budget.check_time()
            probabilities = pruned(_probabilities_in_trie(backend, batch, suffixes, budget), threshold)
            next_symbol.append(probabilities[:, 0].copy())
            # By the chain rule, each node's next-symbol probabilities are multiplied by the probability of the node.
            for depth in range(1, suffixes.depth + 1) if suffixes else []:
                assert suffixes is not None
                level = np.arange(len(suffixes))[suffixes.level(depth)]
                probabilities[:, level + 1] *= probabilities[
                    :, suffixes.parent[level] + 1, suffixes.symbols[level], None
                ]
            rows.append(probabilities[:, is_leaf])
    return np.concatenate(next_symbol), np.concatenate(rows)


def _probabilities_in_trie(
    backend: Backend, prefixes: IntArray, suffixes: SuffixTrie | None, budget: Budget
) -> FloatArray:
    """Return the next-symbol probabilities [prefix, node + 1, symbol]. Index 0 is the prefix with no suffix."""
    at_root = probabilities_after(backend, prefixes, budget)[:, None]
    if suffixes is None:
        return at_root
    logits = backend.trie_logits(torch.from_numpy(prefixes).long().to(backend.device), suffixes, budget)
    return np.concatenate([at_root, probabilities_of(backend.task, logits)], 1)


def _decomposed(matrix: FloatArray, weights: np.ndarray) -> tuple[FloatArray, FloatArray]:
    """Return the singular values, and the coordinates [row, axis].

    `weights` [row] are the rows' marginals. The first pair of singular vectors is known (the square roots of the
    marginals), and is removed by subtracting the mean row.
    """
    mean = weights @ matrix
    centred = np.divide(matrix - mean, np.sqrt(mean), out=np.zeros_like(matrix), where=mean > 0)
    _, values, vectors = torch.linalg.svd(torch.from_numpy(centred * np.sqrt(weights)[:, None]), full_matrices=False)
    return np.append(1, values.numpy()), np.column_stack([np.ones(len(matrix)), centred @ vectors[:MAX_SIZE].numpy().T])
