"""What a proof by bounds tells the checker. Any hints are sound; poor ones only fail to prove the margins."""

from dataclasses import dataclass
from typing import Literal

from cachestate.proof.cases import Case
from cachestate.proof.regions import Tree
from cachestate.proof.tables import FrameHint, Grain
from cachestate.util.arrays import FloatArray


@dataclass(frozen=True)
class Round:
    """One set of tables, and the cases that were proved with it."""

    grain: Grain
    pieces: tuple[tuple[Tree, ...], ...]  # [block after the first][edge]
    cases: tuple[tuple[Case, Tree], ...]


@dataclass(frozen=True)
class Hints:
    frames: tuple[FrameHint, ...] = ()  # [block after the first]
    rounds: tuple[Round, ...] = ()

    def up_to(self, length: int) -> "Hints":
        kept = [tuple(own for own in one.cases if own[0].length <= length) for one in self.rounds]
        rounds = [Round(one.grain, one.pieces, cases) for one, cases in zip(self.rounds, kept) if cases]
        return Hints(self.frames, tuple(rounds))


@dataclass(frozen=True)
class FirstSplit:
    """By the symbol at a free position, into a part for each symbol; or along an axis of the box, into halves."""

    kind: Literal["position", "axis"]
    place: int


@dataclass(frozen=True)
class FirstHint:
    """How one case of a one-block model is split, in a certificate of the first version."""

    length: int
    state: int
    symbol: int
    axes: FloatArray  # [head, direction, d_value]
    splits: tuple[FirstSplit | None, ...]  # the tree of regions in preorder, with None for a leaf
