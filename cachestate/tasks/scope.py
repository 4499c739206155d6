"""The `Scope` protocol: the word lengths that a claim is about."""

from dataclasses import dataclass
from typing import Protocol


class Scope(Protocol):
    """A set of lengths, on all of whose words the model must be right for a run to end in agreement."""

    @property
    def max_length(self) -> int:
        """The length of the longest word that is run."""

    @property
    def limited_by(self) -> str:
        """Who chose that length: "model", "user" or "default"."""

    def is_covered_by(self, length: int) -> bool:
        """Return whether agreement on every word up to that length settles the whole scope."""

    def describe(self, length: int) -> str:
        """Say how that length relates to the scope, as a phrase that follows "every word of up to N symbols"."""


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
