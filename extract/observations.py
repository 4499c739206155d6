"""What an engine has established about a model, before any automaton is fitted."""

from dataclasses import dataclass, field

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.automata.layered.cover import Covers


@dataclass(frozen=True)
class Merges:
    """What the cascade merged."""

    tolerance: float  # of the pass that was kept
    widest: float  # the widest merge, in steps of a coordinate from 0 to 1
    cache_classes: dict[int, list[int]]  # block to [position]
    float32_margin: float | None  # a bound on the margin with float32 rounding too, if that was asked for
    is_plain: bool  # False if the stream had to be rotated, or has noise, or no causal mask: the checker takes none


@dataclass(frozen=True)
class Observations:
    covers: Covers  # of the model's labels for every word up to the length reached
    stopped: str | None  # why that is short of the range: "seconds", "memory", "tolerance" or "interrupt"
    min_margin: float
    margins: tuple[float, ...]  # [length] no word of that length has a smaller margin
    merges: Merges | None = None  # None for the tree
    # The cascade's labels for a longer range, where its merges could not be held against the margin. They agree
    # with `behaviour`. They may suggest an automaton, or a word to try, but they are no evidence.
    proposal: Behaviour | None = field(default=None, kw_only=True)

    @property
    def engine(self) -> str:
        return "tree" if self.merges is None else "cascade"

    @property
    def length(self) -> int:
        return self.behaviour.length

    @property
    def behaviour(self) -> Behaviour:
        return self.covers.behaviour
