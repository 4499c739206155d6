"""The AT&T text format of OpenFst, HFST and foma. Weights are dropped."""

import math
import re

from cachestate.automata.graph import Graph
from cachestate.automata.moore import ACCEPT, Moore
from cachestate.base.errors import Error, notify

EMPTY_MOVE = {"<eps>", "<epsilon>", "@0@", "@_EPSILON_SYMBOL_@", "ε"}
NAMED = {"SPACE": " ", "TAB": "\t", "EMPTY": ""}  # the first two as HFST writes them
ESCAPE = re.compile(r"@_(SPACE|TAB|EMPTY|U\+[0-9A-F]{4})_@")


def read(text: str) -> Moore:
    lines = {n: re.split("[ \t]+", line.strip(" \t")) for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    for number, fields in lines.items():
        if len(fields) > 5 or not all(field.isdecimal() for field in fields[: 2 if len(fields) > 2 else 1]):
            raise Error(f"line {number} is neither a move (from, to, input, output, weight) nor a final state")
        if len(fields) in (2, 5) and _weight(fields[-1]) is None:
            raise Error(f'line {number} ends in "{fields[-1]}", which is not a weight')
    moves = [fields for fields in lines.values() if len(fields) > 2]
    fourth = [fields[3] for fields in moves if len(fields) > 3]
    sizes = set(map(len, moves))
    weighted = 5 not in sizes and None not in map(_weight, fourth) and (3 in sizes or any("." in f for f in fourth))
    if weighted and fourth:
        notify("the fourth column is read as weights, and dropped; for outputs, add a fifth column of 0")
    mealy = not weighted and any(fields[2] != fields[3] for fields in moves if len(fields) > 3)
    graph = Graph([int(next(iter(lines.values()))[0])])
    for fields in lines.values():
        if len(fields) > 2:
            symbol = None if fields[2] in EMPTY_MOVE else _unescaped(fields[2])
            output = _unescaped(fields[min(3, len(fields) - 1)]) if mealy else None
            graph.add(int(fields[0]), symbol, int(fields[1]), output)
        elif len(fields) == 1 or _weight(fields[1]) != math.inf:
            graph.accepting.add(int(fields[0]))
    return graph.automaton()


def _weight(field: str) -> float | None:
    try:
        return float(field)
    except ValueError:
        return None


def _unescaped(field: str) -> str:
    return ESCAPE.sub(lambda m: NAMED[m[1]] if m[1] in NAMED else chr(int(m[1][2:], 16)), field)


def _escaped(text: str) -> str:
    names = {character: name for name, character in NAMED.items()}
    special = r"^.|\s" if text in EMPTY_MOVE else r"\s|@(?=_)|^\Z"
    return re.sub(special, lambda m: f"@_{names.get(m[0]) or f'U+{ord(m[0]):04X}'}_@", text)


def write(automaton: Moore) -> str:
    """A DFA as an acceptor; any other machine as a transducer that writes the label of the state it enters."""
    is_dfa, symbols = automaton.is_dfa, [_escaped(symbol) for symbol in automaton.alphabet]
    labels = [_escaped(label or "") for label in automaton.labels]
    moves = [
        (str(state), str(target), symbol, *([symbol] if is_dfa else [labels[target], "0"]))
        for state, row in enumerate(automaton.delta)
        for symbol, target in zip(symbols, row)
    ]
    if not is_dfa and all(move[2] == move[3] for move in moves):
        raise Error("each label equals the symbol before it, and this format would read that as an acceptor")
    if not is_dfa and None not in automaton.labels:
        notify("the AT&T format has no place for the label of the empty word, so it is left out")
    finals = [(str(state),) for state, label in enumerate(automaton.labels) if label == ACCEPT or not is_dfa]
    return "".join("\t".join(fields) + "\n" for fields in (*moves, *finals))
