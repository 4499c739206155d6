"""The `Space` interface: a way to cover the words of every length by regions, for branch and bound.

A *region* is a set of words that have the same last token, and the same label under an automaton. A `Space` holds a
model, and bounds the *margin* of a region's words: how far the model's logits are from giving another label. An *axis*
is the number of one way to split a region. The children cover their parent whatever axis is chosen, so the choice of
splits cannot affect soundness.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np

from cachestate.proof.any_length.one_block import OneBlock
from cachestate.util.arrays import FloatArray

NO_SPLIT = -1  # in place of an axis, for a region that is not split
GROWTH = 4  # the unbounded interval [n, infinity) is split at this multiple of n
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

    lower: FloatArray  # a lower bound on the margins of the region's words, which is valid only if it is positive
    axes: np.ndarray  # the most promising axis to split, or `NO_SPLIT`
    margins: FloatArray  # the margin of one word that was tried as a counterexample, or infinity if none was
    lengths: FloatArray  # the length of that word
    word: Callable[[int], Blocks]  # builds that word, given the region's index
    work: float  # the cost of the whole batch, in units of about one multiplication


Batch = TypeVar("Batch", bound=Regions)


class Space(ABC, Generic[Batch]):
    """Covers the non-empty live words, which are those that have not entered the automaton's rejecting sink."""

    model: OneBlock  # bounds the margins, given a zonotope around the words' token counts, plain or weighted by ALiBi
    noise: int  # the number of generators, or noise symbols, of that zonotope
    axes: int  # the number of ways to split a region

    @abstractmethod
    def roots(self) -> Batch:
        """Return the initial regions. They cover the non-empty live words whose label constrains the logits."""

    @abstractmethod
    def shortest(self, regions: Batch) -> FloatArray:
        """Return a lower bound on the length of each region's words. It is infinite if the region is empty."""

    @abstractmethod
    def examine(self, regions: Batch, target: float, stop: float, effort: int = 1) -> Findings:
        """Bound the regions' margins, and for each region try one word as a counterexample.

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
    """Split each interval of positive integers in two, and return the first part's end and the second part's start.

    A finite interval is split at its geometric mean, and an infinite one at `GROWTH` times its start.
    """
    end = np.where(np.isinf(high), GROWTH * low - 1, np.floor(np.sqrt(low) * np.sqrt(high)).clip(low, None))
    end = np.minimum(end, np.maximum(high - 1, low))
    return end, end + 1
