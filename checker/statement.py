"""What a certificate asks to have checked."""

from dataclasses import dataclass
from typing import Any

from cachestate.transformer.claims import Claims
from cachestate.transformer.network import Network


class Rejected(Exception):
    pass


@dataclass(frozen=True)
class Statement:
    network: Network
    claims: Claims
    symbols: list[int]  # tokens
    prompt: list[int]
    suffix: list[int]
    length: int
    cases: list[dict[str, Any]]

    def moves(self, state: int) -> list[tuple[int, int]]:
        """The symbols that keep a word live, and where they lead."""
        return [
            (symbol, target)
            for symbol, target in enumerate(self.claims.delta[state].tolist())
            if self.claims.live[target]
        ]
