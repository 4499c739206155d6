"""The table of the model's probabilities for suffixes after prefixes, and its rank.

Prefixes are drawn from the model's own words. Suffixes are the leaves of a tree of its commonest continuations, so each
row is a distribution. With rows and columns scaled by the roots of their margins, the singular values are the canonical
correlations of past and future, and the first is 1. A process of r hidden states has only r that are not 0.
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

MOST, FEWEST = 256, 8  # prefixes, and nodes of the tree. Half as many hidden states can show.
MAX_ENTRIES = 4_000_000  # of the table, whose decomposition then takes seconds
BYTES_PER_ENTRY = 200  # with the decomposition's copies, it then leaves half of the memory to the rest
DEEPEST = 12  # symbols in a suffix
GAP = 3.0  # between two singular values. Those of noise, or of a model with no small rank, fall by less than 2.
FLOOR = 1e-12  # below which a singular value is rounding

Numbers = tuple[int, ...]  # a word, as the numbers of its symbols


@dataclass(frozen=True)
class Spectrum:
    """Each prefix is in the table, and so is each with one more symbol. They are given by their *coordinates*: 1, and
    then the row's departure from the mean, along the singular vectors."""

    values: FloatArray  # [rank] as far as the table can show them
    weights: FloatArray  # [prefix]
    probabilities: FloatArray  # [prefix, symbol]
    before: FloatArray  # [prefix, rank] coordinates
    after: FloatArray  # [prefix, symbol, rank]
    first: FloatArray  # [word, rank] of the empty word, or of each single symbol if that one is not predicted
    has_empty: bool

    def rank(self, tolerance: float) -> int | None:
        """The widest gap that leaves out no value above the tolerance; None if even that is no gap."""
        values = self.values.clip(min=FLOOR)
        gaps = np.where(values[1:] <= max(tolerance, FLOOR), values[:-1] / values[1:], 0)
        return int(gaps.argmax()) + 1 if gaps.max(initial=0) >= GAP else None


def spectrum_of(backend: Backend, corpus: Corpus, budget: Budget, rng: np.random.Generator) -> Spectrum | None:
    """None if the range is too short for any table. Raises `OutOfTime` if the clock runs out."""
    symbols = len(backend.task.alphabet)
    if (room := corpus.length - corpus.shortest - 1) < 0:  # for a prefix and a node together
        return None
    size = _size(backend, corpus, budget)
    tree = _commonest(corpus, size, min((room + 1) // 2, DEEPEST))
    counts = _prefixes(corpus, size, corpus.length - 1 - max(map(len, tree), default=0), rng)
    prefixes, weights = list(counts), np.array([*counts.values()]) / counts.total()
    longer = [(*prefix, symbol) for prefix in prefixes for symbol in range(symbols)]
    starts: list[Numbers] = [(symbol,) for symbol in range(symbols)] if corpus.shortest else [()]
    words = sorted({*prefixes, *longer, *starts}, key=lambda word: (len(word), word))
    probabilities, table = _rows(backend, words, tree, corpus.threshold, budget)

    place = {word: number for number, word in enumerate(words)}
    before, after, first = (np.array([place[word] for word in own]) for own in (prefixes, longer, starts))
    shares = np.append(weights, weights[:, None] * probabilities[before]) / 2
    values, coordinates = _decomposed(table, np.bincount(np.append(before, after), shares, len(words)))
    shown = min(len(prefixes), table.shape[1]) // 2 + 1  # further on, values fall off only because the table ends
    coordinates = coordinates[:, :shown]
    moved = coordinates[after].reshape(len(prefixes), symbols, -1)
    return Spectrum(
        values[:shown],
        weights,
        probabilities[before],
        coordinates[before],
        moved,
        coordinates[first],
        not corpus.shortest,
    )


def _size(backend: Backend, corpus: Corpus, budget: Budget) -> int:
    """With s prefixes and nodes, there are s (symbols + 1) rows, of s tokens and s (symbols - 1) entries each."""
    rows = len(backend.task.alphabet) + 1
    by_memory = min(MAX_ENTRIES, budget.memory / BYTES_PER_ENTRY) ** 0.5 / rows
    if MAX_ENTRIES**0.5 / rows < FEWEST:
        most = int(MAX_ENTRIES**0.5 / FEWEST) - 1
        raise LimitError(f"a rank is sought for at most {most} symbols; choose them with `alphabet=`")
    price = backend.trie_cost(corpus.length // 2, [MOST // DEEPEST] * min(DEEPEST, corpus.length))
    node_work = price.per_row / (MOST // DEEPEST * min(DEEPEST, corpus.length))
    return int(np.clip(min((max(budget.work, 0) / rows / node_work) ** 0.5, by_memory), FEWEST, MOST))


def _commonest(corpus: Corpus, size: int, depth: int) -> list[Numbers]:
    """Pieces of the words, each after its own prefixes, by length and then in the order of the alphabet."""
    text = np.pad(corpus.words, [(0, 0), (0, 1)], constant_values=-1).ravel()
    waiting: list[tuple[int, int, Numbers, np.ndarray]] = [(0, 0, (), np.flatnonzero(text >= 0))]  # and where it ends
    found: list[Numbers] = []
    while waiting and len(found) <= size:
        _, length, piece, ends = heapq.heappop(waiting)
        found.append(piece)
        following = text[ends]
        for symbol in np.unique(following[following >= 0]).tolist() if length < depth else []:
            own = ends[following == symbol] + 1
            heapq.heappush(waiting, (-len(own), length + 1, (*piece, symbol), own))
    return sorted(found[1:], key=lambda piece: (len(piece), piece))


def _prefixes(corpus: Corpus, size: int, longest: int, rng: np.random.Generator) -> Counter[Numbers]:
    """Of all lengths alike, with how often each was drawn."""
    counts: Counter[Numbers] = Counter()
    lengths = np.resize(np.arange(corpus.shortest, longest + 1), 2 * len(corpus.words)).tolist()
    for row, length in zip(rng.integers(len(corpus.words), size=len(lengths)).tolist(), lengths):
        if len(counts) < size:
            counts[tuple(corpus.words[row, :length].tolist())] += 1
    return counts


def _rows(
    backend: Backend, words: list[Numbers], tree: list[Numbers], threshold: float, budget: Budget
) -> tuple[FloatArray, FloatArray]:
    """The chances [word, symbol] after each word, and the probabilities [word, leaf] of the tree's leaves."""
    suffixes = SuffixTrie.of(tree) if tree else None
    is_leaf = np.ones((len(tree) + 1, len(backend.task.alphabet)), bool)  # [the word itself and each node, symbol]
    if suffixes:
        is_leaf[suffixes.parent + 1, suffixes.symbols] = False
    firsts, rows = [], []
    for length, own in groupby(words, len):
        prefixes, step = ints(list(own)), len(words)
        if suffixes:
            price = backend.trie_cost(length, suffixes.level_sizes)
            step = max(price.batch, 1)
        for batch in np.split(prefixes, range(step, len(prefixes), step)):
            budget.check_time()
            probabilities = pruned(_probabilities_in_tree(backend, batch, suffixes, budget), threshold)
            firsts.append(probabilities[:, 0].copy())
            for depth in range(1, suffixes.depth + 1) if suffixes else []:
                assert suffixes is not None
                nodes = np.arange(len(suffixes))[suffixes.level(depth)]
                probabilities[:, nodes + 1] *= probabilities[
                    :, suffixes.parent[nodes] + 1, suffixes.symbols[nodes], None
                ]
            rows.append(probabilities[:, is_leaf])
    return np.concatenate(firsts), np.concatenate(rows)


def _probabilities_in_tree(
    backend: Backend, prefixes: IntArray, suffixes: SuffixTrie | None, budget: Budget
) -> FloatArray:
    """[head, node + 1, symbol]"""
    own = probabilities_after(backend, prefixes, budget)[:, None]
    if suffixes is None:
        return own
    logits = backend.trie_logits(torch.from_numpy(prefixes).long().to(backend.device), suffixes, budget)
    return np.concatenate([own, probabilities_of(backend.task, logits)], 1)


def _decomposed(table: FloatArray, weights: np.ndarray) -> tuple[FloatArray, FloatArray]:
    """The singular values, and the coordinates [row, value]. The first pair of vectors is known, and is taken out."""
    mean = weights @ table
    apart = np.divide(table - mean, np.sqrt(mean), out=np.zeros_like(table), where=mean > 0)
    _, values, vectors = torch.linalg.svd(torch.from_numpy(apart * np.sqrt(weights)[:, None]), full_matrices=False)
    return np.append(1, values.numpy()), np.column_stack([np.ones(len(table)), apart @ vectors[:MOST].numpy().T])
