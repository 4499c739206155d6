"""Reading a hidden Markov model from DOT edges that each have a symbol and its probability.

The forms are `a: 0.5`, `a: 50%`, `a|1/2` and `1/2|a`, or a plain symbol with the edge attribute `probability`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from cachestate.automata.formats.dot_kinds import SUM_TOLERANCE
from cachestate.automata.formats.dot_labels import NUMBER, label_text, split_symbols
from cachestate.automata.formats.graphviz import Edge
from cachestate.automata.processes.hidden_markov import Move

PROBABILITY = rf"(?P<number>{NUMBER.pattern})\s*(?:(?P<percent>%)|/\s*(?P<denominator>[1-9][0-9]{{0,8}}))?"
SYMBOL = r"(?P<symbol>[^/]+)"  # no slash, since `a/x: 0.5` is an edge of a stochastic Mealy machine
# The symbol comes first, before a colon or a bar, or else last, after a bar.
FORMS = re.compile(rf"{SYMBOL}[:|]\s*{PROBABILITY}"), re.compile(rf"{PROBABILITY}\s*\|{SYMBOL}")


def process_moves_of(edges: Sequence[Edge]) -> list[Move]:
    """Return the transitions of the hidden Markov model that the edges describe, or an empty list if there is none.

    All edges must match the same one of `FORMS`, and their numbers must pass `_is_process`.
    """
    return next(filter(_is_process, (_parse_edges(edges, form) for form in FORMS)), [])


def _parse_edges(edges: Sequence[Edge], form: re.Pattern[str]) -> list[Move]:
    """Parse every edge by one pattern. Return an empty list if any does not match.

    A label may list several transitions, separated by commas or line breaks.
    """
    moves = []
    for edge in edges:
        label, probability = label_text(edge.attributes["label"]), edge.attributes["probability"]
        for piece in [f"{label}:{probability}"] if probability else split_symbols(label):
            if (match := form.fullmatch(piece)) is None:
                return []
            denominator = 100 if match["percent"] else int(match["denominator"] or 1)
            moves.append(Move(edge.source, match["symbol"].strip(), edge.target, float(match["number"]) / denominator))
    return moves


def _is_process(moves: Sequence[Move]) -> bool:
    """Return whether the numbers can be the probabilities of a hidden Markov model.

    They must lie between 0 and 1, and for some state and symbol their sum must be positive but clearly below 1. If all
    those sums were 1, the symbols would be the inputs of a Markov decision process.
    """
    sums = defaultdict[tuple[object, str], float](float)
    for move in moves:
        sums[move.source, move.symbol] += move.probability
    return all(0 <= move.probability <= 1 for move in moves) and any(
        0 < total < 1 - SUM_TOLERANCE for total in sums.values()
    )
