"""Parsing the labels of a DOT file's nodes and edges.

Escapes and HTML markup are first resolved as Graphviz would draw them. The text is then split into symbols and outputs
by the conventions of hand-written files and of the automata-learning libraries AALpy and LearnLib.
"""

import html
import re

from cachestate.automata.formats.graphviz import Node
from cachestate.util.errors import warn

BREAK = re.compile(r"<br\b[^<>]*/>", re.IGNORECASE)  # an HTML line break
MARKUP = re.compile(r"</?(?:b|i|u|sub|sup|font|table|tr|td)\b[^<>]*>", re.IGNORECASE)
NUMBER = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
ESCAPE = re.compile(r"\\u(00[01][0-9a-f])|\\(.)|&#?\w+;", re.DOTALL)


def unescaped(label: str) -> str:
    """Resolve a label's backslash escapes and HTML entities."""

    def replacement(match: re.Match) -> str:
        if match[1]:  # a control character, as `dot_writer.escape` writes it
            return chr(int(match[1], 16))
        # `match[2]` is the character after a backslash. Without one, the match is an HTML entity.
        return {"n": "\n", "l": "\n", "r": "\r"}.get(match[2], match[2]) if match[2] else html.unescape(match[0])

    return ESCAPE.sub(replacement, label)


def label_text(label: str) -> str:
    """Return the text that Graphviz draws for a label.

    Graphviz's library does not say which labels are HTML, so a label is taken as HTML if it has a closing tag. A label
    that would come out blank keeps its first character, since a space can be a symbol.
    """
    return unescaped(MARKUP.sub("", label) if "</" in label else label).strip() or label[:1]


def state_text(state: Node) -> str:
    """Return the text that is drawn on a node: its label, or its name if it has none."""
    label = state.attributes["label"]
    return label_text(state.name if label in ("", r"\N") else label)  # \N is Graphviz's default, the name


def state_output(state: Node) -> str | None:
    """Return a node's Moore output from `name|output`, `{ name | output }` or `name / output`, or None."""
    label = BREAK.sub("\n", state_text(state))
    match = re.fullmatch(r"\{[^|]*\|(.*)\}|[^|]*\|(.*)|[^/]*/(.*)", label, re.DOTALL)
    return match and match[match.lastindex or 0].strip()


def transductions(label: str) -> list[tuple[str, str | None]]:
    """Return the pairs (input, output) on a Mealy machine's edge. The output is None where it is missing."""
    if BREAK.search(label):  # LearnLib: inputs joined by bars, a line break, the output
        inputs, output = BREAK.split(label, 1)
        return [(symbol.strip(), output.strip()) for symbol in inputs.split("|")]
    return [pair for line in label.splitlines() if line.strip() for pair in _transductions_in(line)]


def _transductions_in(line: str) -> list[tuple[str, str | None]]:
    """Return the pairs (input, output) on one line of a label.

    `0/x, 1/y` and `0,1/x` are two transitions each. If the text after the last comma has no slash, as in `0/x,y`, or an
    input is empty, the whole line is one transition.
    """
    pairs: list[tuple[str, str | None]] = []
    pending: list[str] = []  # inputs whose output has not been read yet
    for piece in split_symbols(line):
        symbol, slash, output = piece.partition("/")
        pending.append(symbol.strip())
        if slash:
            pairs += [(pending_symbol, output.strip()) for pending_symbol in pending]
            pending = []
    if not pending and all(symbol for symbol, _ in pairs):
        return pairs
    symbol, slash, output = line.partition("/")
    if slash and len(split_symbols(symbol)) > 1:
        warn(f'"{line.strip()}" is read as one move, on the symbol "{symbol.strip()}"')
    return [(symbol.strip(), output.strip() if slash else None)]


def split_symbols(label: str) -> list[str]:
    """Split a label into symbols, at line breaks and at commas outside brackets. An unclosed bracket is plain text."""
    # A piece is a run of bracketed groups, (), [], {} or <>, and of characters other than commas and line breaks. Round
    # brackets may nest once. Brackets whose content is empty or ends in a comma, as in `(,)`, do not form a group.
    pieces = re.findall(
        r"(?:\((?:[^()]|\([^()]*\))*[^(),]\)|\[[^\[\]]*[^\[\],]\]|\{[^{}]*[^{},]\}|<[^<>]*[^<>,]>|[^,\r\n])+", label
    )
    symbols = [piece.strip() for piece in pieces if piece.strip()] or [label]
    # A list of single punctuation marks, such as "(, )", is split at every comma.
    return re.split(r"\s*,\s*", label) if re.fullmatch(r"[^\w\s](\s*,\s*[^\w\s,])+", label) else symbols
