"""Hints as JSON, and back. A tree is a list of numbers: 0 for a leaf, or else a place in the list of splits, from 1."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from cachestate.proof import fields
from cachestate.proof.cases import Case
from cachestate.proof.fields import Rejected
from cachestate.proof.hints import Hints, Round
from cachestate.proof.regions import Halving, Parting, Split, Tree
from cachestate.proof.tables import FrameHint, Grain

KEYS = "frames", "splits", "rounds"


def to_dict(hints: Hints) -> dict[str, Any]:
    numbers: dict[Split | None, int] = {None: 0}

    def numbered(tree: Tree) -> list[int]:
        return [numbers.setdefault(split, len(numbers)) for split in tree]

    rounds = [
        {
            **asdict(one.grain),
            "pieces": [[numbered(tree) for tree in trees] for trees in one.pieces],
            "cases": [{**asdict(case), "tree": numbered(tree)} for case, tree in one.cases],
        }
        for one in hints.rounds
    ]
    return {
        "frames": [{name: part.tolist() for name, part in vars(frame).items()} for frame in hints.frames],
        "splits": [["axis" if isinstance(split, Halving) else "letters", *split] for split in numbers if split],
        "rounds": rounds,
    }


def parse(data: Mapping[str, Any]) -> Hints:
    splits = [None, *map(_split, fields.items(data["splits"], "splits"))]
    rounds = (_round(one, splits) for one in fields.items(data["rounds"], "rounds"))
    return Hints(tuple(map(_frame, fields.items(data["frames"], "frames"))), tuple(rounds))


def _frame(data: Any) -> FrameHint:
    own = fields.record(data, ("origin", "keys", "values"), "a frame")
    origin = fields.array(own["origin"], 2, "a frame's origin")
    return FrameHint(origin, *(fields.array(own[key], 3, f"a frame's {key}") for key in ("keys", "values")))


def _split(data: Any) -> Split:
    if len(fields.items(data, "a split")) != 3:
        raise Rejected("a split is not a kind and two places")
    place = fields.index(data[1], "a split's place")
    if fields.one_of(("axis", "letters"), data[0], "a split's kind") == "axis":
        return Halving(place, fields.index(data[2], "a split's axis"))
    return Parting(place, fields.indices(data[2], "a split's letters"))


def _round(data: Any, splits: Sequence[Split | None]) -> Round:
    def tree(numbers: Any) -> Tree:
        if max(own := fields.indices(numbers, "a tree"), default=0) >= len(splits):
            raise Rejected("a tree has a split that is not in the list")
        return [splits[number] for number in own]

    def case(one: Any) -> tuple[Case, Tree]:
        own = fields.record(one, ("length", "letter", "stages", "tree"), "a case")
        length, letter = (fields.index(own[key], f"a case's {key}") for key in ("length", "letter"))
        return Case(length, letter, fields.indices(own["stages"], "a case's stages")), tree(own["tree"])

    own = fields.record(data, ("length", "window", "cell_depth", "pieces", "cases"), "a round")
    length, window, cell_depth = (
        fields.index(own[key], f"a round's {key}") for key in ("length", "window", "cell_depth")
    )
    return Round(
        Grain(length, window, cell_depth, fields.exactly(bool, own.get("by_head", False), "a round's by_head")),
        tuple(tuple(map(tree, fields.items(trees, "pieces"))) for trees in fields.items(own["pieces"], "pieces")),
        tuple(map(case, fields.items(own["cases"], "cases"))),
    )
