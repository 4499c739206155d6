"""The `Scope` protocol: the word lengths on which a model is compared with an automaton."""

import math
from dataclasses import dataclass
from typing import Protocol


class Scope(Protocol):
    """A set of word lengths. A model is reported to agree with an automaton only if it does on all those words."""

    @property
    def max_length(self) -> int:
        """The length up to which each length is checked separately, by running words or by a proof from the weights."""

    @property
    def limit(self) -> float:
        """The greatest length in the scope. It may be infinite, and so greater than `max_length`."""

    @property
    def limited_by(self) -> str | None:
        """What set `limit`: "model" (its context window), "user", "default" (cachestate's own), or None if infinite."""

    def is_covered_by(self, length: int) -> bool:
        """Return whether agreement on every word up to `length` implies agreement on the whole scope."""

    def describe(self, length: int) -> str:
        """Say how `length` relates to the scope, as a phrase that follows "every word of up to N symbols"."""


@dataclass(frozen=True)
class UpTo:
    """The scope of all words of at most `max_length` symbols."""

    max_length: int
    limited_by: str = "model"

    @property
    def limit(self) -> float:
        return self.max_length

    def is_covered_by(self, length: int) -> bool:
        return length >= self.max_length

    def describe(self, length: int) -> str:
        if self.is_covered_by(length):
            return {
                "model": "the whole range",
                "user": "the limit that was asked for",
                "default": "cachestate's default limit; the model takes longer words, which were not tried",
            }[self.limited_by]
        return {
            "model": f"short of the {self.max_length:,} that the model takes",
            "user": f"short of the limit of {self.max_length:,} that was asked for",
            "default": f"short of cachestate's default limit of {self.max_length:,}",
        }[self.limited_by]


@dataclass(frozen=True)
class AllLengths:
    """The scope of all words. Only methods that treat many lengths at once look past `max_length`."""

    max_length: int
    limit = math.inf
    limited_by = None

    def is_covered_by(self, length: int) -> bool:
        return False

    def describe(self, length: int) -> str:
        return "but that does not settle its longer words"
