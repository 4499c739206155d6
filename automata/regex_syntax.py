"""A parser from regular expressions to syntax trees.

The pattern must already have compiled with Python's `re`, so its syntax is not checked again. Which characters an atom
matches is also left to `re`. Back-references, look-arounds, word boundaries, atomic groups and possessive repeats are
refused.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from cachestate.util.errors import Error

FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "u": re.UNICODE, "x": re.VERBOSE}
# One token of a pattern. `manner` is the ? that makes a repeat lazy, or the + that makes it possessive.
TOKEN = re.compile(
    r"""(?P<comment>\(\?\#(?:\\.|[^\\)])*\))
    |(?P<refused>\(\?(?:[=!>(]|<[=!]|P=)|\\(?![1-7][0-7]{2})[1-9]|\\[bB])
    |(?P<flags>\(\?[aimsux]+\))
    |(?P<open>\((?:\?P<[^>]+>|\?(?P<on>[aimsux]*)(?:-(?P<off>[imsx]+))?:)?)
    |(?P<close>\))|(?P<bar>\|)|(?P<start>\^|\\A)|(?P<end>\$|\\[Zz])
    |(?P<repeat>(?:[*+?]|\{(?=[0-9,])(?P<least>[0-9]*)(?P<comma>,?)(?P<most>[0-9]*)\})(?P<manner>[?+]?))
    |(?P<atom>\[\^?\]?(?:\\.|[^\\\]])*\]|\\(?:x..|u.{4}|U.{8}|N\{[^}]*\}|0[0-7]{0,2}|[0-7]{3}|.)|.)""",
    re.VERBOSE | re.DOTALL,
)
# Whitespace and comments, which the verbose flag skips.
IGNORED = re.compile(r"(?:[ \t\n\r\f\v]|#(?:\\.|[^\\\n])*)*", re.DOTALL)
QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
# How an error message names these refused tokens, after "the pattern has".
UNSUPPORTED = {"\\b": "a word boundary", "\\B": "a word boundary", "(?>": "an atomic group"}


@dataclass(frozen=True)
class Atom:
    """A part of the pattern that matches one character, with the `re` flags that apply to it."""

    text: str
    flags: int


@dataclass(frozen=True)
class Anchor:
    """An anchor at the start of the word, such as `^`, or at its end, such as `$`."""

    is_start: bool


@dataclass(frozen=True)
class Repeat:
    """A repetition of `body`. A `max_count` of None means that there is no upper bound."""

    body: Item
    min_count: int
    max_count: int | None


@dataclass(frozen=True)
class Choice:
    """A group of alternatives, each of which is a sequence of items."""

    branches: list[list[Item]]


Item = Atom | Anchor | Repeat | Choice


def parse(pattern: str, flags: int) -> Choice:
    """Return the syntax tree of a pattern. `flags` are those of the compiled pattern."""
    groups, position = [(Choice([[]]), flags)], 0
    while True:
        group, flags = groups[-1]
        if flags & re.VERBOSE and (ignored := IGNORED.match(pattern, position)):
            position = ignored.end()
        if (token := TOKEN.match(pattern, position)) is None:
            return group
        items, position = group.branches[-1], token.end()
        if token["refused"] or token["manner"] == "+":
            raise Error(f"the pattern has {_feature_name(token)}, which is not supported")
        if token["open"]:
            items.append(inner := Choice([[]]))
            groups.append((inner, _scoped_flags(flags, token["on"] or "", token["off"] or "")))
        elif token["close"]:
            groups.pop()
        elif token["bar"]:
            group.branches.append([])
        elif token["start"] or token["end"]:
            items.append(Anchor(bool(token["start"])))
        elif token["repeat"]:
            items.append(Repeat(items.pop(), *_bounds(token)))
        elif token["atom"]:
            items.append(Atom(token[0], flags & ~re.VERBOSE))


def _feature_name(token: re.Match) -> str:
    """Name the unsupported feature that a token begins, for an error message."""
    if token["repeat"]:
        return "a possessive repeat"
    return UNSUPPORTED.get(token[0], "a look-around" if re.fullmatch(r"\(\?<?[=!]", token[0]) else "a back-reference")


def _scoped_flags(flags: int, on: str, off: str) -> int:
    """Return the flags inside a group such as `(?i-s:...)`, which turns the letters `on` on and `off` off."""
    if set(on) & set("au"):  # the ASCII and Unicode flags exclude each other
        flags &= ~(re.ASCII | re.UNICODE)
    return (flags | sum(FLAGS[name] for name in set(on))) & ~sum(FLAGS[name] for name in set(off))


def _bounds(token: re.Match) -> tuple[int, int | None]:
    """Return the minimum and maximum count of a quantifier. The maximum is None if there is none."""
    if token[0][0] in QUANTIFIERS:
        return QUANTIFIERS[token[0][0]]
    min_count = int(token["least"] or 0)
    return min_count, min_count if not token["comma"] else int(token["most"]) if token["most"] else None
