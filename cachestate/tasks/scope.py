"""The `Scope` protocol: the word lengths on which a model is compared with an automaton."""

from dataclasses import dataclass
from typing import Protocol


class Scope(Protocol):
    """A set of word lengths. A model is reported to agree with an automaton only if it does on all those words."""

    @property
    def max_length(self) -> int:
        """The length of the longest word that is given to the model."""

    @property
    def limited_by(self) -> str:
        """What set `max_length`: "model" (its context window), "user", or "default" (cachestate's own limit)."""

    def is_covered_by(self, length: int) -> bool:
        """Return whether agreement on every word up to `length` implies agreement on the whole scope."""

    def describe(self, length: int) -> str:
        """Say how `length` relates to the scope, as a phrase that follows "every word of up to N symbols"."""


@dataclass(frozen=True)
class UpTo:
    """The scope of all words of at most `max_length` symbols."""

    max_length: int
    limited_by: str = "model"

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
