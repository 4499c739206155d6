"""Merging nearly equal vectors within a tolerance and a budget, and the exceptions that end a pass.

A *pass* extracts an automaton by running a model on all words up to some length at once, one attention head at a time,
and merging key-value caches that are nearly equal. A `Residual` holds the residual-stream vectors that can occur,
called *rows*. They are compared by their `Sketch`, a weighted random projection of some coordinates (`sketch.columns`).
"""

import math
from dataclasses import dataclass

from cachestate.automata.layered.rows import Numbering, cluster_rows
from cachestate.extractor.cascade.records import Merge
from cachestate.extractor.cascade.residual import Residual, Sketch, Vectors
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget

BYTES_PER_COORDINATE = 16  # a float64 and one copy of it
SHORTER = 0.75  # if an array does not fit in memory, the next pass should try this fraction of the word length


class BudgetExhausted(Exception):
    """The pass ran out of time or memory."""

    def __init__(self, budget: str, shorter: int) -> None:
        self.budget = budget  # "seconds" or "memory"
        self.shorter = shorter  # a word length at which a pass may still succeed; 0 if the time is up


class NoClusters(Exception):
    """The model's caches do not fall into a few well-separated clusters, or its activations are not finite."""


class LooksAhead(Exception):
    """A head of a bidirectional model attends to later positions, so the model has no key-value cache."""


@dataclass
class Merger:
    """Merges the vectors of one pass, tracks how far apart they were, and enforces the limits on time and memory."""

    tolerance: float  # the distance between sketches within which vectors are merged
    length: int  # the pass covers the words of up to this many symbols
    budget: Budget
    widest: float = 0.0  # the largest distance between merged sketches so far
    size: int = 0  # the number of automaton states that the pass has built so far, for all heads together

    def cluster(self, rows: FloatArray) -> Numbering:
        """Group the rows of a matrix into classes, each within the tolerance of its first row.

        The result has each row's class (`number`) and each class's `first` row. Raises `NoClusters` if any row is not
        finite.
        """
        numbering, widest = cluster_rows(rows, self.tolerance)
        if math.isnan(widest):
            raise NoClusters
        self.note(widest, 0)
        return numbering

    def merge(self, rows: Residual, sketch: Sketch, prompt: FloatArray, scale: float = 1.0) -> tuple[IntArray, Merge]:
        """Cluster rows by their sketch times `scale`. Return each row's class [row] and a record of the merge.

        The record has each class's first row (`kept`), and for each coordinate the furthest that any row lies from the
        first of its class (`moved`). It also has `prompt` [position, d_model], the residual vectors of the fixed tokens
        before every word, which are not merged. All of these are restricted to `sketch.columns`.
        """
        restricted, sketches = rows.sketched(sketch, scale)  # the rows on `sketch.columns`, and their projections
        classes = self.cluster(sketches)
        self.check_budget(len(classes.first) * len(sketch.columns) * BYTES_PER_COORDINATE + rows.nbytes)
        kept, moved = restricted.merged(classes)
        return classes.number, Merge(Vectors(sketch.columns, kept), prompt.take(sketch.columns, axis=1), moved)

    def note(self, widest: float, size: int) -> None:
        """Record that vectors up to `widest` apart were merged, and that `size` more automaton states were built."""
        self.widest = max(self.widest, widest)
        self.size += size

    def check_budget(self, size: float) -> None:
        """Raise `BudgetExhausted` if time is up or `size` bytes do not fit. Call this before allocating them.

        The limit is half of the memory, because the states that are built for a head may take the other half.
        """
        if self.length and self.budget.is_out_of_time():  # a pass over only the empty word has no time limit
            raise BudgetExhausted("seconds", 0)
        if size > self.budget.memory / 2:
            raise BudgetExhausted("memory", int(self.length * SHORTER))
