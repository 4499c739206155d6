"""What a proof by bounds tells the checker. Any hints are sound; poor ones only fail to prove the margins."""

from dataclasses import dataclass

from cachestate.proof.cases import Case
from cachestate.proof.regions import Tree
from cachestate.proof.tables import FrameHint, Grain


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
