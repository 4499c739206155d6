"""Sets of vectors that a block's operations can be applied to, so that the result holds every true result.

The prover searches with these bounds, and the checker relies on them. Each operation states the inequality that it
rests on, and has a containment test. `reads.py` gives the first set, by bounding attention over all words of a case.
"""

from typing import Protocol, Self

from torch import Tensor

from cachestate.transformer.block import Affine, Norm


class Domain(Protocol):
    """A batch of sets. A set that cannot be bounded has infinite bounds; no operation ever makes one empty."""

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value [set, dimension]."""

    def mapped(self, affine: Affine) -> Self: ...

    def __add__(self, other: Self) -> Self:
        """For `other` made from this set, or both from one."""

    def __mul__(self, other: Self) -> Self:
        """Coordinate by coordinate, likewise."""

    def activated(self, name: str) -> Self: ...

    def normalised(self, norm: Norm) -> Self: ...

    def fraction(self, norm: Norm) -> tuple[Self, Self]:
        """What a norm divides [set, dimension], and what it divides by [set, 1], before its scale and shift."""
