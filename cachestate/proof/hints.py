"""The hints in a certificate (a saved proof): the choices that the proof's search made, so that a check can skip it.

The proof bounds the model's logits on sets of words by abstract interpretation, inside branch and bound. The words are
the paths of a layered DAG, and a transformer block's *table* bounds its keys and values at each edge of that DAG. A
`Tree` records how a set of words was split in two, recursively. Whoever checks the certificate recomputes every bound,
following the hints. So any hints are sound, and poor ones merely make the check fail.
"""

from dataclasses import dataclass

from cachestate.proof.cases import Case
from cachestate.proof.regions import Tree
from cachestate.proof.tables import FrameHint, Resolution


@dataclass(frozen=True)
class Round:
    """How to build one table for each block, and the sets of words that were proved with those tables.

    The first block's keys and values depend only on token and position, so its table needs no splits.
    """

    resolution: Resolution  # how finely the tables tell words apart, such as by how many of their latest symbols
    pieces: tuple[tuple[Tree, ...], ...]  # [block after the first][edge] how the words that take the edge are split
    cases: tuple[tuple[Case, Tree], ...]  # each `Case` is a set of words of one length, given with how it is split


@dataclass(frozen=True)
class Hints:
    """All hints of one proof."""

    frames: tuple[FrameHint, ...] = ()  # [block after the first] the axes along which its keys and values are bounded
    rounds: tuple[Round, ...] = ()

    def up_to(self, length: int) -> "Hints":
        """Return the hints for words of at most that length. A round that is left with no case is dropped."""
        kept = [tuple(pair for pair in round_.cases if pair[0].length <= length) for round_ in self.rounds]
        rounds = [Round(round_.resolution, round_.pieces, cases) for round_, cases in zip(self.rounds, kept) if cases]
        return Hints(self.frames, tuple(rounds))
