"""Merging rows at one tolerance, within a budget, and the ways in which that can fail."""

from dataclasses import dataclass

import numpy as np

from cachestate.automata.levelled.rows import Numbering, cluster_rows
from cachestate.base.arrays import FloatArray
from cachestate.base.budget import Budget

SHORTER = 0.75  # of the length: what to try next when tables outgrow the memory and nothing tells how far they got


class Exhausted(Exception):
    def __init__(self, budget: str, shorter: int) -> None:
        self.budget = budget  # "seconds" or "memory"
        self.shorter = shorter  # a length that may still fit


class NoGaps(Exception):
    """The model's caches do not fall into clean classes."""


class LooksAhead(Exception):
    """A head of a bidirectional model reads later positions, so the model has no cache."""


@dataclass
class Merger:
    tolerance: float
    length: int
    budget: Budget
    widest: float = 0.0  # merge so far, under its gauge
    size: int = 0  # threads and cache classes so far

    def cluster(self, rows: FloatArray) -> Numbering:
        if not np.isfinite(rows).all():
            raise NoGaps
        numbering, widest = cluster_rows(rows, self.tolerance)
        self.note(widest, 0)
        return numbering

    def note(self, widest: float, size: int) -> None:
        self.widest = max(self.widest, widest)
        self.size += size

    def need(self, size: float) -> None:
        """Call before taking `size` bytes. The threads may hold the other half of the memory."""
        if self.length and self.budget.is_late():
            raise Exhausted("seconds", 0)
        if size > self.budget.memory / 2:
            raise Exhausted("memory", int(self.length * SHORTER))
