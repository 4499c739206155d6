"""The hints that a certificate by bounds carries for the code that checks it: axes, table sizes and trees of splits.

Such a proof bounds the model's logits on sets of words by abstract interpretation, inside branch and bound. The checker
repeats it, and the hints only steer that search. Any hints are sound, and poor ones merely make the check fail.
"""

from dataclasses import dataclass

from cachestate.proof.cases import Case
from cachestate.proof.regions import Tree
from cachestate.proof.tables import FrameHint, Resolution


@dataclass(frozen=True)
class Round:
    """One set of tables, and the cases (sets of words) that were proved with it, each with its splits.

    A block's table bounds its keys and values at each edge of the layered DAG whose paths are the words.
    """

    resolution: Resolution  # how fine the tables are
    pieces: tuple[tuple[Tree, ...], ...]  # [block after the first][edge] how the words that take the edge are split
    cases: tuple[tuple[Case, Tree], ...]


@dataclass(frozen=True)
class Hints:
    """All hints of one proof."""

    frames: tuple[FrameHint, ...] = ()  # [block after the first] the axes along which its keys and values are bounded
    rounds: tuple[Round, ...] = ()

    def up_to(self, length: int) -> "Hints":
        """Return only the cases of at most that length, and the rounds that contain any of them."""
        kept = [tuple(pair for pair in round_.cases if pair[0].length <= length) for round_ in self.rounds]
        rounds = [Round(round_.resolution, round_.pieces, cases) for round_, cases in zip(self.rounds, kept) if cases]
        return Hints(self.frames, tuple(rounds))
