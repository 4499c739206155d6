"""What an engine finds out about a model."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cachestate.automata.levelled.behaviour import Behaviour
from cachestate.automata.levelled.cover import Covers
from cachestate.automata.levelled.levels import Levels
from cachestate.automata.levelled.rows import ints


@dataclass(frozen=True)
class Bounds:
    """Lower bounds on the margin of every word."""

    float64: float  # with every merge counted
    float32: float  # and with float32 rounding too


@dataclass(frozen=True)
class Survey:
    behaviour: Behaviour  # the model's label for every word up to the length reached
    engine: str
    stopped: str | None  # why that is short of the length asked for
    min_margin: float
    tolerance: float = 0.0  # the widest merge
    cache_classes: dict[int, list[int]] = field(default_factory=dict)  # block to [position]
    margins: tuple[float, ...] = ()  # the tree's: [length] the least margin
    bounds: Bounds | None = None  # a bounded cascade's

    @cached_property
    def covers(self) -> Covers:
        return Covers(self.behaviour)


def behaviour_of(alphabet: tuple[str, ...], names: tuple[str, ...], levels: Levels, empty: int | None) -> Behaviour:
    """Keeps only the labels that occur; and the first, which an empty word without a label may need."""
    used = np.bincount(np.append(levels.letter, empty or 0), minlength=len(names)) > 0
    number = ints(used.cumsum() - 1)
    kept = tuple(names[label] for label in used.nonzero()[0])
    return Behaviour(alphabet, kept, levels.rewritten(number), None if empty is None else int(number[empty]))
