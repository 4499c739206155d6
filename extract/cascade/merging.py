"""Merging rows at one tolerance, within a budget, and the ways in which that can fail."""

import math
from dataclasses import dataclass

from cachestate.automata.layered.rows import Numbering, cluster_rows
from cachestate.extractor.cascade.records import Merge
from cachestate.extractor.cascade.residual import Gauge, Residual, Vectors
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget

BYTES_PER_COORDINATE = 16  # a float, and the copy that is made of it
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
        numbering, widest = cluster_rows(rows, self.tolerance)
        if math.isnan(widest):
            raise NoGaps
        self.note(widest, 0)
        return numbering

    def merge(self, rows: Residual, gauge: Gauge, prompt: FloatArray, scale: float = 1.0) -> tuple[IntArray, Merge]:
        """Each row's class [row] under `scale` times the gauge, and what that merged."""
        held, mixed = rows.gauged(gauge, scale)
        classes = self.cluster(mixed)
        self.need(len(classes.first) * len(gauge.columns) * BYTES_PER_COORDINATE + rows.nbytes)
        kept, moved = held.merged(classes)
        return classes.number, Merge(Vectors(gauge.columns, kept), prompt.take(gauge.columns, axis=1), moved)

    def note(self, widest: float, size: int) -> None:
        self.widest = max(self.widest, widest)
        self.size += size

    def need(self, size: float) -> None:
        """Call before taking `size` bytes. The threads may hold the other half of the memory."""
        if self.length and self.budget.is_out_of_time():
            raise Exhausted("seconds", 0)
        if size > self.budget.memory / 2:
            raise Exhausted("memory", int(self.length * SHORTER))
