"""Text on a move that may be no plain symbol."""

import re
from collections.abc import Iterable, Sequence

from cachestate.util.errors import Error, warn

EMPTY_MOVE = {"ε", "ϵ", "ɛ", "𝜀", "𝜖", "𝛆", "λ", "𝜆", "<eps>", "<epsilon>"}
LIKE_EMPTY = re.compile(r"[$<@_\\]*(eps|(var)?epsilon|lambda|empty_?(word|string)|[Єє∊Λ]|@0@)[$>@_]*", re.IGNORECASE)
LIKE_A_SET = re.compile(r"\[\^?(\w-\w|\w)+\]|(\d-\d|[a-z]-[a-z]|[A-Z]-[A-Z])|\w+(\|\w+)+|[Σ∑].*|any|else|other(wise)?")
# As HFST, foma, greenery and interegular draw "any other symbol". A lone ?, @, . or * may well be a symbol.
WILDCARD = re.compile(
    r"\?[?12]|@_(IDENTITY|UNKNOWN|DEFAULT)_SYMBOL_@|<?anything_else>?|<(rho|sigma|phi)>", re.IGNORECASE
)
LIKE_A_WILDCARD = {"?", "@", ".", "*", "_"}
SHORTENED = re.compile(r".*(\.\.\.|…).*|\(?\+\s*\d+( more)?\)|.*\d+ more\)?")
LONGEST_SET = 99  # characters; longer text is not held against that pattern, which can backtrack


def may_be_empty(symbol: str) -> bool:
    return symbol in EMPTY_MOVE or bool(LIKE_EMPTY.fullmatch(symbol))


def warn_of_empty_moves(symbols: Iterable[str], advice: str) -> None:
    if (found := next(filter(may_be_empty, symbols), None)) is not None:
        warn(f'"{found}" is read as a symbol, and not as an empty move; {advice}')


def check_no_wildcards(symbols: Sequence[str]) -> None:
    for symbol in symbols:
        if WILDCARD.fullmatch(symbol):
            raise Error(f'"{symbol}" stands for any other symbol, which is not read; write the moves on plain symbols')
        if len(symbol) < LONGEST_SET and SHORTENED.fullmatch(symbol):
            raise Error(f'"{symbol}" is a shortened label, so symbols are missing; give a file that lists them all')
    # Among other punctuation, such a mark is a symbol too.
    marks = [symbol for symbol in symbols if not re.search(r"\w", symbol) or symbol in LIKE_A_WILDCARD]
    if marks and set(marks) <= LIKE_A_WILDCARD:
        warn(f'"{marks[0]}" is read as a symbol, and not as any symbol or an empty move')


def warn_of_sets(symbols: Iterable[str]) -> None:
    sets = [symbol for symbol in symbols if len(symbol) < LONGEST_SET and LIKE_A_SET.fullmatch(symbol)]
    if sets:
        warn(f'"{sets[0]}" is read as one symbol; for several, list them with commas')
