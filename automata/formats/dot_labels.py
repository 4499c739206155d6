"""The text on a DOT file's nodes and edges, as Graphviz draws it and as people mean it."""

import html
import re

from cachestate.automata.formats.graphviz import Node
from cachestate.util.errors import warn

BREAK = re.compile(r"<br\b[^<>]*/>", re.IGNORECASE)
MARKUP = re.compile(r"</?(?:b|i|u|sub|sup|font|table|tr|td)\b[^<>]*>", re.IGNORECASE)
NUMBER = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
ESCAPE = re.compile(r"\\u(00[01][0-9a-f])|\\(.)|&#?\w+;", re.DOTALL)


def unescaped(label: str) -> str:
    def meant(found: re.Match) -> str:
        if found[1]:  # a control character, as we write it
            return chr(int(found[1], 16))
        return {"n": "\n", "l": "\n", "r": "\r"}.get(found[2], found[2]) if found[2] else html.unescape(found[0])

    return ESCAPE.sub(meant, label)


def shown(label: str) -> str:
    """The text that Graphviz draws. Its library does not say which labels are HTML, so a closing tag decides."""
    return unescaped(MARKUP.sub("", label) if "</" in label else label).strip() or label[:1]


def state_text(state: Node) -> str:
    label = state.attributes["label"]
    return shown(state.name if label in ("", r"\N") else label)


def state_output(state: Node) -> str | None:
    """From `name|output`, `{ name | output }` or `name / output`, in the label or else in the name."""
    label = BREAK.sub("\n", state_text(state))
    found = re.fullmatch(r"\{[^|]*\|(.*)\}|[^|]*\|(.*)|[^/]*/(.*)", label, re.DOTALL)
    return found and found[found.lastindex or 0].strip()


def transductions(label: str) -> list[tuple[str, str | None]]:
    if BREAK.search(label):  # LearnLib: inputs joined by bars, a line break, the output
        inputs, output = BREAK.split(label, 1)
        return [(symbol.strip(), output.strip()) for symbol in inputs.split("|")]
    return [pair for line in label.splitlines() if line.strip() for pair in _transductions_in(line)]


def _transductions_in(line: str) -> list[tuple[str, str | None]]:
    """`0/x, 1/y` and `0,1/x` are two moves each. Where an output has a comma, the line is one move."""
    found: list[tuple[str, str | None]] = []
    waiting: list[str] = []
    for piece in symbols_of(line):
        symbol, slash, output = piece.partition("/")
        waiting.append(symbol.strip())
        if slash:
            found += [(own, output.strip()) for own in waiting]
            waiting = []
    if not waiting and all(symbol for symbol, _ in found):
        return found
    symbol, slash, output = line.partition("/")
    if slash and len(symbols_of(symbol)) > 1:
        warn(f'"{line.strip()}" is read as one move, on the symbol "{symbol.strip()}"')
    return [(symbol.strip(), output.strip() if slash else None)]


def symbols_of(label: str) -> list[str]:
    """Split at line breaks, and at commas outside brackets. A bracket that is never closed is a symbol."""
    pieces = re.findall(
        r"(?:\((?:[^()]|\([^()]*\))*[^(),]\)|\[[^\[\]]*[^\[\],]\]|\{[^{}]*[^{},]\}|<[^<>]*[^<>,]>|[^,\r\n])+", label
    )
    symbols = [piece.strip() for piece in pieces if piece.strip()] or [label]
    return re.split(r"\s*,\s*", label) if re.fullmatch(r"[^\w\s](\s*,\s*[^\w\s,])+", label) else symbols
