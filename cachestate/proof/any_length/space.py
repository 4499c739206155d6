"""The `Space` protocol: a way to cover the words of every length by regions, for branch and bound.

A *region* is a set of words with the same last token and the same label. A `Space` holds the model, and bounds the
*margin* of a region's words: how far their logits are from giving another label. Its splits cover their parent whatever
axis is chosen, so the choice of splits cannot affect soundness.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np

from cachestate.proof.any_length.one_block import OneBlock
from cachestate.util.arrays import FloatArray

NO_SPLIT = -1
GROWTH = 4  # an interval of lengths from n without end is split at this multiple of n
MAX_SPLIT_LENGTH = 1e13  # past this, float64 can no longer tell the lengths and counts of a region apart

Blocks = list[tuple[tuple[int, ...], int]]  # a word as blocks of symbol indices, each with its number of repetitions


@dataclass(frozen=True)
class Regions:
    """A batch of regions. Each field is an array [region, ...]."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        """Return the regions of all batches, in their order."""
        return cls(*map(np.concatenate, zip(*(vars(batch).values() for batch in batches))))


@dataclass(frozen=True)
class Findings:
    """What a `Space` has found out about a batch of regions. Each array is [region]."""

    lower: FloatArray  # a lower bound on the margins of its words, which is valid only if it is positive
    axes: np.ndarray  # the most promising axis to split, or `NO_SPLIT`
    margins: FloatArray  # of one word that was tried, or infinity if none was
    lengths: FloatArray  # of that word
    word: Callable[[int], Blocks]  # gives that word for a region
    work: float  # in units of about one multiplication


Batch = TypeVar("Batch", bound=Regions)


class Space(ABC, Generic[Batch]):
    """Covers the non-empty live words, which are those that have not entered the automaton's rejecting sink."""

    model: OneBlock
    noise: int  # the number of noise symbols in a region's masses
    axes: int  # the number of ways to split a region

    @abstractmethod
    def roots(self) -> Batch:
        """Return regions that cover all words whose label demands anything."""

    @abstractmethod
    def shortest(self, regions: Batch) -> FloatArray:
        """Return a lower bound on the length of each region's words. It is infinite if the region is empty."""

    @abstractmethod
    def examine(self, regions: Batch, target: float, stop: float, effort: int = 1) -> Findings:
        """Bound the regions' margins, and try a word for each.

        A bound need not be refined once it exceeds `target`, and `effort` multiplies the steps of any refinement.
        Words of `stop` symbols or more do not matter, which may steer the choice of splits.
        """

    def can_split(self, regions: Batch, axes: np.ndarray) -> np.ndarray:
        """Return whether each region may be split along its axis."""
        return np.ones(len(regions), bool)

    @abstractmethod
    def children(self, regions: Batch, axes: np.ndarray) -> tuple[Batch, np.ndarray]:
        """Split each region along its axis. Return the children, in their parents' order, and how many each has."""


def halves(low: FloatArray, high: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Split intervals of positive integers at their geometric mean. Return one half's end and the next's start."""
    end = np.where(np.isinf(high), GROWTH * low - 1, np.floor(np.sqrt(low) * np.sqrt(high)).clip(low, None))
    end = np.minimum(end, np.maximum(high - 1, low))
    return end, end + 1
