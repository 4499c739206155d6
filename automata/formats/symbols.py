"""Checks for transition labels that look like something other than one plain symbol.

A label may be meant as epsilon (an empty move), a wildcard, a set of symbols, or a list that was cut short. The parsers
of automaton files use these checks to refuse such a file or to warn, instead of silently reading a different automaton.
"""

import re
from collections.abc import Iterable, Sequence

from cachestate.util.errors import Error, warn

EMPTY_MOVE = {"ε", "ϵ", "ɛ", "𝜀", "𝜖", "𝛆", "λ", "𝜆", "<eps>", "<epsilon>"}  # the notations that are read as epsilon
LIKE_EMPTY = re.compile(r"[$<@_\\]*(eps|(var)?epsilon|lambda|empty_?(word|string)|[Єє∊Λ]|@0@)[$>@_]*", re.IGNORECASE)
LIKE_A_SET = re.compile(r"\[\^?(\w-\w|\w)+\]|(\d-\d|[a-z]-[a-z]|[A-Z]-[A-Z])|\w+(\|\w+)+|[Σ∑].*|any|else|other(wise)?")
# How the automata libraries HFST, foma, greenery and interegular write "any other symbol".
WILDCARD = re.compile(
    r"\?[?12]|@_(IDENTITY|UNKNOWN|DEFAULT)_SYMBOL_@|<?anything_else>?|<(rho|sigma|phi)>", re.IGNORECASE
)
LIKE_A_WILDCARD = {"?", "@", ".", "*", "_"}  # these may well be plain symbols, so they are not refused
# A list of symbols that a drawing tool has cut short, as in "a, b, ..." or "+3 more".
SHORTENED = re.compile(r".*(\.\.\.|…).*|\(?\+\s*\d+( more)?\)|.*\d+ more\)?")
MAX_MATCHED_LENGTH = 99  # text this long is not matched against `LIKE_A_SET` or `SHORTENED`, which can backtrack


def resembles_epsilon(symbol: str) -> bool:
    """Return whether a symbol is, or resembles, a notation for epsilon."""
    return symbol in EMPTY_MOVE or bool(LIKE_EMPTY.fullmatch(symbol))


def warn_of_empty_moves(symbols: Iterable[str], advice: str) -> None:
    """Warn about the first symbol that resembles epsilon. `advice` ends the message."""
    if (suspect := next(filter(resembles_epsilon, symbols), None)) is not None:
        warn(f'"{suspect}" is read as a symbol, and not as an empty move; {advice}')


def check_no_wildcards(symbols: Sequence[str]) -> None:
    """Raise on a wildcard or a shortened label, and warn about punctuation that may be meant as a wildcard."""
    for symbol in symbols:
        if WILDCARD.fullmatch(symbol):
            raise Error(
                f'"{symbol}" stands for any other symbol, which is not supported; write the moves on plain symbols'
            )
        if len(symbol) < MAX_MATCHED_LENGTH and SHORTENED.fullmatch(symbol):
            raise Error(f'"{symbol}" is a shortened label, so symbols are missing; give a file that lists them all')
    # If the alphabet has other punctuation too, these marks are taken as plain symbols without a warning.
    marks = [symbol for symbol in symbols if not re.search(r"\w", symbol) or symbol in LIKE_A_WILDCARD]
    if marks and set(marks) <= LIKE_A_WILDCARD:
        warn(f'"{marks[0]}" is read as a symbol, and not as any symbol or an empty move')


def warn_of_sets(symbols: Iterable[str]) -> None:
    """Warn about the first symbol that resembles a set of symbols, such as `[a-z]` or `a|b`."""
    sets = [symbol for symbol in symbols if len(symbol) < MAX_MATCHED_LENGTH and LIKE_A_SET.fullmatch(symbol)]
    if sets:
        warn(f'"{sets[0]}" is read as one symbol; for several, list them with commas')
