"""Text on a move that may be no plain symbol."""

import re
from collections.abc import Iterable

from cachestate.base.errors import notify

EMPTY_MOVE = {"ε", "ϵ", "ɛ", "𝜀", "𝜖", "𝛆", "λ", "𝜆", "<eps>", "<epsilon>"}
LIKE_EMPTY = re.compile(r"[$<@_\\]*(eps|(var)?epsilon|lambda|empty_?(word|string)|[Єє∊Λ]|@0@)[$>@_]*", re.IGNORECASE)
LIKE_A_SET = re.compile(r"\[\^?(\w-\w|\w)+\]|(\d-\d|[a-z]-[a-z]|[A-Z]-[A-Z])|\w+(\|\w+)+|[Σ∑].*|any|else|other(wise)?")
LONGEST_SET = 99  # characters; longer text is not held against that pattern, which can backtrack


def may_be_empty(symbol: str) -> bool:
    return symbol in EMPTY_MOVE or bool(LIKE_EMPTY.fullmatch(symbol))


def warn_of_empty_moves(symbols: Iterable[str], advice: str) -> None:
    if (found := next(filter(may_be_empty, symbols), None)) is not None:
        notify(f'"{found}" is read as a symbol, and not as an empty move; {advice}')


def warn_of_sets(symbols: Iterable[str]) -> None:
    sets = [symbol for symbol in symbols if len(symbol) < LONGEST_SET and LIKE_A_SET.fullmatch(symbol)]
    if sets:
        notify(f'"{sets[0]}" is read as one symbol; for several, list them with commas')
