"""Conversion of the weighted transducers of OpenFst, HFST and foma to Moore machines.

A transducer is read as an acceptor if every arc's output equals its input, and otherwise as a Mealy machine. Finite
weights are dropped. The readers of these tools' two formats, AT&T text and DOT, share this module. Arcs are collected
in a `Graph`, which may be partial or nondeterministic, and which `Graph.automaton` makes a complete Moore machine.
"""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cachestate.automata.formats.symbols import warn_of_empty_moves
from cachestate.automata.graph import Graph
from cachestate.automata.moore import Moore
from cachestate.util.errors import Error, warn

EMPTY_MOVE = {"<eps>", "<epsilon>", "@0@", "@_EPSILON_SYMBOL_@", "ε"}  # the notations for an epsilon transition
# What `@_NAME_@` stands for in a symbol. The first three names are HFST's, and EMPTY is cachestate's own.
ESCAPE_NAMES = {"SPACE": " ", "TAB": "\t", "COLON": ":", "EMPTY": ""}
ESCAPE = re.compile(r"@_(SPACE|TAB|COLON|EMPTY|U\+(?:10|0?[0-9A-F])?[0-9A-F]{4})_@")  # U+ gives a code point
FLAG_DIACRITIC = re.compile(r"@[PNRDCUE]\.[^@]+@")  # a symbol that sets or tests a variable instead of being read
SPECIAL = re.compile(r"@[^@]+@")  # the form of all reserved symbols


@dataclass(frozen=True)
class Arc:
    """A transition of a transducer, with its input and output as the file writes them."""

    source: Hashable
    target: Hashable
    input: str
    output: str
    weight: float


def parse_weight(text: str) -> float | None:
    """Parse a weight, or return None if the text is not a number."""
    try:
        return float(text)
    except ValueError:
        return None


def transducer_to_moore(start: Hashable, arcs: Sequence[Arc], finals: Mapping[Any, float]) -> Moore:
    """Build the Moore machine of a transducer. `finals` maps each final state to its weight.

    As in the tropical semiring, an infinite weight means that the arc is absent, or that the state is not final.
    """
    for text in (text for arc in arcs for text in (arc.input, arc.output)):
        _check_plain(text)
    if any(0 < abs(weight) < math.inf for weight in (*finals.values(), *(arc.weight for arc in arcs))):
        warn("the weights are dropped")
    inputs = sorted({arc.input for arc in arcs} - EMPTY_MOVE)
    warn_of_empty_moves(inputs, "for that, write <eps>")  # warns if another input, such as "eps", looks like epsilon

    arcs = [arc for arc in arcs if arc.weight != math.inf]
    is_mealy = any(_symbol_or_none(arc.input) != _symbol_or_none(arc.output) for arc in arcs)
    accepting = {state for state, weight in finals.items() if weight != math.inf}
    graph = Graph([start], accepting, alphabet=sorted({_unescaped(symbol) for symbol in inputs}))
    for arc in arcs:
        graph.add(
            arc.source,
            _symbol_or_none(arc.input),
            arc.target,
            (_symbol_or_none(arc.output) or "") if is_mealy else None,
        )

    states = {start, *(arc.target for arc in arcs)}
    if is_mealy and accepting and not states <= accepting:
        warn("inputs and outputs differ, so this is a Mealy machine, and which states are final is dropped")
    if not is_mealy and not accepting:
        warn("no state is final, so this is read as the empty language")
    # If every state has a transition on "0", that is evidently a real symbol.
    has_zero_everywhere = all((state, "0") in graph.moves for state in states)  # its keys are (state, symbol)
    if "0" in inputs and all(map(str.isdecimal, inputs)) and not has_zero_everywhere:
        warn('"0" is read as a symbol, but in OpenFst\'s files without symbol tables it is the empty move, <eps>')
    return graph.automaton()


def _check_plain(text: str) -> None:
    """Raise on a flag diacritic, a wildcard or another special `@...@` symbol."""
    if FLAG_DIACRITIC.fullmatch(text):
        raise Error(f"{text} is a flag diacritic, which is not supported; foma's `eliminate flags` removes them")
    if SPECIAL.fullmatch(text) and text not in EMPTY_MOVE and not ESCAPE.match(text):
        meaning = (
            "stands for any other symbol" if re.search("IDENTITY|UNKNOWN|DEFAULT", text) else "is a special symbol"
        )
        raise Error(f"{text} {meaning}, which is not supported; write the moves on plain symbols")


def _symbol_or_none(field: str) -> str | None:
    """Return an arc's input or output without its escapes, or None for epsilon."""
    return None if field in EMPTY_MOVE else _unescaped(field)


def _unescaped(field: str) -> str:
    return ESCAPE.sub(lambda m: ESCAPE_NAMES[m[1]] if m[1] in ESCAPE_NAMES else chr(int(m[1][2:], 16)), field)
