"""The model's *labels* (its answers) for all words up to a length, before any automaton is fitted to them.

They come from one of two engines. The *cascade* derives them from the weights, by merging equal key-value caches head
by head. It also merges vectors that are only nearly equal, and then proves that this changes no label. The *tree* runs
the model on every word. A word's *margin* is the gap in logits between its label and the next best. A `Behaviour` is a
table of the labels of all words up to a length.
"""

from dataclasses import dataclass, field

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.automata.layered.cover import Covers


@dataclass(frozen=True)
class MergeStatistics:
    """Statistics of the cascade's merges."""

    tolerance: float  # the distance up to which vectors were merged; the cascade may have tried others first
    widest: float  # the largest distance between merged vectors, in the units of the residual stream
    cache_classes: dict[int, list[int]]  # for each block, the number of distinguishable caches at each position
    float32_margin: float | None  # a lower bound on the margin under float32 rounding too, if one was requested
    # Whether `cachestate check`, which rechecks a saved proof, supports this model. It does not if the cascade had to
    # rotate the residual stream to make the weights sparse, or treat tiny weights as 0, or if there is no causal mask.
    is_plain: bool


@dataclass(frozen=True)
class Observations:
    """The labels that an engine has established, with lower bounds on their margins."""

    covers: Covers  # the `behaviour`, and for each length the smallest automaton that agrees with it up to that length
    # Why `length` is less than was asked for: "seconds" (the budget ran out), "memory", "interrupt" (Ctrl-C), or
    # "tolerance" (on longer words the cascade's merges could change a label). None if it is not less.
    stopped: str | None
    min_margin: float  # the smallest margin that was computed, with no allowance for the error of merges
    margins: tuple[float, ...]  # [length] no word of that length has a smaller margin
    merges: MergeStatistics | None = None  # None for the tree
    # Labels for longer words, from a cascade whose merges could not be proved to leave the labels unchanged. They agree
    # with `behaviour`. They may suggest an automaton or a word to test, but they are not evidence.
    proposal: Behaviour | None = field(default=None, kw_only=True)

    @property
    def engine(self) -> str:
        """The engine that found the labels: "tree" or "cascade"."""
        return "tree" if self.merges is None else "cascade"

    @property
    def length(self) -> int:
        """The length up to which every word's label is known."""
        return self.behaviour.length

    @property
    def behaviour(self) -> Behaviour:
        """The label of every word up to `length`."""
        return self.covers.behaviour
