"""Convert the hints that are saved with a proof to JSON and back.

The proof bounds a transformer's logits on sets of words, by branch and bound. A *certificate* is the proof as a
file, and its *hints* are the prover's choices, from which the proof can be replayed and checked. A *split* bisects the
box around a block's attention output along an axis, or divides the words: by their letter (symbol index) at a position,
by how they arrive in a set of the automaton's states, or by which of the bounds on a key and value holds for them.

- A *frame* holds the origin and the axes of the coordinates in which one block's keys and values are bounded.
- A *round* holds one set of such bounds, as their resolution and the trees of splits that refine them (`pieces`). It
  also holds the *cases*: the sets of words that are proved with those bounds, each with its own tree.
- The *resolution* is the greatest word `length`, the number of recent letters on which a bound depends (`window`), the
  base-2 logarithm of the most separate bounds for one edge of the layered DAG of all words (`cell_depth`), whether each
  head has its own box (`by_head`), the number of leading positions at which the second block's keys and values are
  found exactly, by listing how often each token can have occurred (`counted`), and whether each neuron's input is
  bounded over the attention outputs that words can give, and not over their whole box (`constrained`).

Each distinct split is stored once, in a list. A tree is stored as its nodes in preorder, with 0 for a leaf and
otherwise a 1-based index into that list.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple
from typing import Any

from cachestate.proof import fields  # strict parsers of JSON values; their last argument names the value in errors
from cachestate.proof.cases import Case
from cachestate.proof.fields import Rejected
from cachestate.proof.hints import Hints, Round
from cachestate.proof.regions import ArrivalSplit, AxisSplit, EntrySplit, LetterSplit, Split, Tree
from cachestate.proof.tables import FrameHint, Resolution

KEYS = "frames", "splits", "rounds"
KINDS = {AxisSplit: "axis", LetterSplit: "letters", ArrivalSplit: "arrival", EntrySplit: "entries"}


def to_dict(hints: Hints) -> dict[str, Any]:
    """Return the certificate's fields `KEYS` for these hints."""
    numbers: dict[Split | None, int] = {None: 0}

    def numbered(tree: Tree) -> list[int]:
        return [numbers.setdefault(split, len(numbers)) for split in tree]

    rounds = [
        {
            **asdict(round_.resolution),
            # For each block after the first, one tree for each edge of the layered DAG of all words.
            "pieces": [[numbered(tree) for tree in trees] for trees in round_.pieces],
            "cases": [{**asdict(case), "tree": numbered(tree)} for case, tree in round_.cases],
        }
        for round_ in hints.rounds
    ]
    return {
        "frames": [{name: part.tolist() for name, part in vars(frame).items()} for frame in hints.frames],
        "splits": [[KINDS[type(split)], *astuple(split)] for split in numbers if split],
        "rounds": rounds,
    }


def parse(data: Mapping[str, Any]) -> Hints:
    """Read the hints from a certificate's fields, or raise `Rejected` if they are malformed."""
    splits = [None, *map(_split, fields.items(data["splits"], "splits"))]
    rounds = (_round(round_, splits) for round_ in fields.items(data["rounds"], "rounds"))
    return Hints(tuple(map(_frame, fields.items(data["frames"], "frames"))), tuple(rounds))


def _frame(data: Any) -> FrameHint:
    record = fields.record(data, ("origin", "keys", "values"), "a frame")
    origin = fields.array(record["origin"], 2, "a frame's origin")  # 2 is the number of dimensions
    return FrameHint(origin, *(fields.array(record[key], 3, f"a frame's {key}") for key in ("keys", "values")))


def _split(data: Any) -> Split:
    match fields.items(data, "a split"):
        case ["axis", block, axis]:
            return AxisSplit(fields.index(block, "a split's block"), fields.index(axis, "a split's axis"))
        case ["letters", position, letters]:
            return LetterSplit(
                fields.index(position, "a split's position"), fields.indices(letters, "a split's letters")
            )
        case ["entries", position, entries]:
            return EntrySplit(
                fields.index(position, "a split's position"), fields.indices(entries, "a split's entries")
            )
        case ["arrival", stage, position, transitions]:
            return ArrivalSplit(
                fields.index(stage, "a split's stage"),
                fields.index(position, "a split's position"),
                fields.indices(transitions, "a split's transitions"),
            )
    raise Rejected("a split is not a known kind followed by that kind's indices")


def _round(data: Any, splits: Sequence[Split | None]) -> Round:
    def tree(numbers: Any) -> Tree:
        if max(indices := fields.indices(numbers, "a tree"), default=0) >= len(splits):
            raise Rejected("a tree has a split that is not in the list")
        return [splits[number] for number in indices]

    def case(stored: Any) -> tuple[Case, Tree]:
        """Parse a case: the words' length, the last token's letter, and the stages from which that token is read.

        A stage is an automaton state, combined with how many of the fixed tokens after the word have been read.
        """
        record = fields.record(stored, ("length", "letter", "stages", "tree"), "a case")
        length, letter = (fields.index(record[key], f"a case's {key}") for key in ("length", "letter"))
        return Case(length, letter, fields.indices(record["stages"], "a case's stages")), tree(record["tree"])

    record = fields.record(data, ("length", "window", "cell_depth", "pieces", "cases"), "a round")
    length, window, cell_depth = (
        fields.index(record[key], f"a round's {key}") for key in ("length", "window", "cell_depth")
    )
    by_head, constrained = (
        fields.exactly(bool, record.get(key, False), f"a round's {key}") for key in ("by_head", "constrained")
    )
    counted = fields.index(record.get("counted", 0), "a round's counted")
    return Round(
        Resolution(length, window, cell_depth, by_head, counted, constrained),
        tuple(tuple(map(tree, fields.items(trees, "pieces"))) for trees in fields.items(record["pieces"], "pieces")),
        tuple(map(case, fields.items(record["cases"], "cases"))),
    )
