"""A process that is drawn with a symbol and its probability on each edge."""

import re
from collections import defaultdict
from collections.abc import Sequence

from cachestate.automata.formats.dot_kinds import ROUNDED
from cachestate.automata.formats.dot_labels import NUMBER, shown, symbols_of
from cachestate.automata.formats.graphviz import Edge
from cachestate.automata.processes.hidden_markov import Move

CHANCE = rf"(?P<number>{NUMBER.pattern})\s*(?:(?P<percent>%)|/\s*(?P<parts>[1-9][0-9]{{0,8}}))?"
SYMBOL = r"(?P<symbol>[^/]+)"  # with a slash, it would be a stochastic Mealy machine's input and output
# Computational mechanics writes a bar, and the probability on either side of it.
FORMS = re.compile(rf"{SYMBOL}[:|]\s*{CHANCE}"), re.compile(rf"{CHANCE}\s*\|{SYMBOL}")


def draws_of(edges: Sequence[Edge]) -> list[Move]:
    """Empty, unless every edge has one of the forms, or the attribute `probability`."""
    return next(filter(_is_process, (_in_form(edges, form) for form in FORMS)), [])


def _in_form(edges: Sequence[Edge], form: re.Pattern[str]) -> list[Move]:
    draws = []
    for edge in edges:
        label, chance = shown(edge.attributes["label"]), edge.attributes["probability"]
        for piece in [f"{label}:{chance}"] if chance else symbols_of(label):
            if (found := form.fullmatch(piece)) is None:
                return []
            whole = 100 if found["percent"] else int(found["parts"] or 1)
            draws.append(Move(edge.source, found["symbol"].strip(), edge.target, float(found["number"]) / whole))
    return draws


def _is_process(draws: Sequence[Move]) -> bool:
    """And no decision process, where each input's own probabilities sum to 1."""
    sums = defaultdict[tuple[object, str], float](float)
    for draw in draws:
        sums[draw.source, draw.symbol] += draw.probability
    return all(0 <= draw.probability <= 1 for draw in draws) and any(0 < own < 1 - ROUNDED for own in sums.values())
