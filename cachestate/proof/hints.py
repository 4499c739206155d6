"""The hints that a proof by bounds passes to the checker: coordinate frames, table settings and trees of splits.

They only steer the checker's branch and bound. Any hints are sound, and poor ones merely fail to prove the margins.
"""

from dataclasses import dataclass

from cachestate.proof.cases import Case
from cachestate.proof.regions import Tree
from cachestate.proof.tables import FrameHint, Resolution


@dataclass(frozen=True)
class Round:
    """One set of key-value tables, and the cases (sets of words) that were proved with it, each with its splits."""

    resolution: Resolution
    pieces: tuple[tuple[Tree, ...], ...]  # [block after the first][edge] how each trellis edge is split
    cases: tuple[tuple[Case, Tree], ...]


@dataclass(frozen=True)
class Hints:
    """All hints of one proof."""

    frames: tuple[FrameHint, ...] = ()  # [block after the first]
    rounds: tuple[Round, ...] = ()

    def up_to(self, length: int) -> "Hints":
        """Return only the cases of at most that length, and the rounds that contain any of them."""
        kept = [tuple(pair for pair in round_.cases if pair[0].length <= length) for round_ in self.rounds]
        rounds = [Round(round_.resolution, round_.pieces, cases) for round_, cases in zip(self.rounds, kept) if cases]
        return Hints(self.frames, tuple(rounds))
