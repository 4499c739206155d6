"""The structure of a regular expression that Python's `re` has accepted. What one character matches is left to `re`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from cachestate.util.errors import Error

FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "u": re.UNICODE, "x": re.VERBOSE}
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
IGNORED = re.compile(r"(?:[ \t\n\r\f\v]|#(?:\\.|[^\\\n])*)*", re.DOTALL)  # under the flag x
SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
NOT_READ = {"\\b": "an anchor inside it", "\\B": "an anchor inside it", "(?>": "an atomic group"}


@dataclass(frozen=True)
class Atom:
    """It matches one character."""

    text: str
    flags: int


@dataclass(frozen=True)
class Anchor:
    is_start: bool


@dataclass(frozen=True)
class Repeat:
    body: Item
    least: int
    most: int | None


@dataclass(frozen=True)
class Choice:
    branches: list[list[Item]]


Item = Atom | Anchor | Repeat | Choice


def parse(pattern: str, flags: int) -> Choice:
    """`flags` are those of the compiled pattern."""
    groups, place = [(Choice([[]]), flags)], 0
    while True:
        group, flags = groups[-1]
        if flags & re.VERBOSE and (ignored := IGNORED.match(pattern, place)):
            place = ignored.end()
        if (token := TOKEN.match(pattern, place)) is None:
            return group
        items, place = group.branches[-1], token.end()
        if token["refused"] or token["manner"] == "+":
            raise Error(f"the pattern has {_name_of(token)}, which is not read")
        if token["open"]:
            items.append(inner := Choice([[]]))
            groups.append((inner, _scoped(flags, token["on"] or "", token["off"] or "")))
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


def _name_of(token: re.Match) -> str:
    if token["repeat"]:
        return "a possessive repeat"
    return NOT_READ.get(token[0], "a look-around" if re.fullmatch(r"\(\?<?[=!]", token[0]) else "a back-reference")


def _scoped(flags: int, on: str, off: str) -> int:
    if set(on) & set("au"):  # which exclude each other
        flags &= ~(re.ASCII | re.UNICODE)
    return (flags | sum(FLAGS[name] for name in set(on))) & ~sum(FLAGS[name] for name in set(off))


def _bounds(token: re.Match) -> tuple[int, int | None]:
    if token[0][0] in SIGNS:
        return SIGNS[token[0][0]]
    least = int(token["least"] or 0)
    return least, least if not token["comma"] else int(token["most"]) if token["most"] else None
