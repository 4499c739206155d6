"""Reading and writing the AT&T text format of OpenFst, HFST and foma.

A line is either a transition (a *move*), `source target input [output] [weight]`, or a final state, `state [weight]`.
The state on the first line is the start. In memory every machine is a `Moore` machine, whose states' outputs are called
*labels*. A DFA is one with the labels "accept" and "reject".
"""

import math
import re
from collections.abc import Sequence

from cachestate.automata.formats.symbols import resembles_epsilon
from cachestate.automata.formats.transducers import Arc, parse_weight, transducer_to_moore
from cachestate.automata.moore import ACCEPT, Moore, require_labels
from cachestate.util.errors import Error, warn

STATE = re.compile(r"[0-9]{1,18}")
ESCAPED = {" ": "SPACE", "\t": "TAB", "": "EMPTY"}  # written as @_SPACE_@ and so on


def read(text: str) -> Moore:
    """Parse an acceptor or a Mealy machine, and return the equivalent Moore machine. Weights are dropped."""
    lines = [_fields(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    moves = [fields for fields in lines if len(fields) > 2]
    has_outputs = not _fourth_is_weight(moves)
    arcs = []
    for source, target, symbol, *rest in moves:
        output = rest.pop(0) if rest and has_outputs else symbol
        arcs.append(Arc(int(source), int(target), symbol, output, float(rest[0]) if rest else 0))
    finals = {int(fields[0]): float(fields[1]) if fields[1:] else 0 for fields in lines if len(fields) <= 2}
    return transducer_to_moore(int(lines[0][0]), arcs, finals)


def _fields(line: str, number: int) -> list[str]:
    """Split a line into its fields and validate them. `number` is the line number, for error messages.

    Tabs are tried as separators first, because foma writes the space symbol as a bare space between tabs.
    """
    if line.strip() == "--":
        raise Error(f"line {number} begins a second machine; keep one in a file")
    fields = [field.strip(" ") or field[:1] for field in line.strip("\t").split("\t")]
    if not (len(fields) in (4, 5) and all(fields) and all(map(STATE.fullmatch, fields[:2]))):
        fields = re.split("[ \t]+", line.strip(" \t"))
    if len(fields) == 5 and fields[4] == " ":  # a blank weight
        fields.pop()
    if len(fields) > 5 or not all(map(STATE.fullmatch, fields[: 2 if len(fields) > 2 else 1])):
        raise Error(f"line {number} is neither a move (from, to, input, output, weight) nor a final state")
    if len(fields) in (2, 5) and parse_weight(fields[-1]) is None:
        raise Error(f'line {number} ends in "{fields[-1]}", which is not a weight')
    return fields


def _fourth_is_weight(moves: Sequence[Sequence[str]]) -> bool:
    """Guess whether the fourth column holds weights rather than outputs, and warn if it could be either.

    The doubt arises because a weighted acceptor's lines have no output column. They also omit a weight of 0, so a mix
    of three and four columns means weights, as does a number that is not written as an integer.
    """
    sizes, fourth = set(map(len, moves)), [fields[3] for fields in moves if len(fields) > 3]
    is_identity = all(fields[2:3] == fields[3:4] for fields in moves)
    if not fourth or 5 in sizes or is_identity or None in map(parse_weight, fourth):
        return False
    if 3 in sizes or any(re.search("[.eE]", field) or float(field) == math.inf for field in fourth):
        warn("the fourth column is read as weights, and dropped; for outputs, add a fifth column of 0")
        return True
    warn("the fourth column is read as the outputs of a Mealy machine; if it holds weights, write them as 2.0")
    return False


def _escaped(text: str) -> str:
    """Escape whitespace, and text that would be read as epsilon or as a special `@...@` symbol."""
    # A lookalike of epsilon, such as "<eps>", has its first character escaped. `^\Z` matches the empty string.
    special = r"^.|\s|@" if resembles_epsilon(text) else r"\s|@(?=_)|^@(?=.*@)|^\Z"
    return re.sub(special, lambda m: f"@_{ESCAPED.get(m[0]) or f'U+{ord(m[0]):04X}'}_@", text)


def write(automaton: Moore) -> str:
    """Format a DFA as an acceptor, and any other machine as a transducer that outputs each entered state's label."""
    require_labels(automaton, "the AT&T format")  # raises if a non-empty word can have no label
    is_dfa, symbols = automaton.is_dfa, [_escaped(symbol) for symbol in automaton.alphabet]
    labels = [_escaped(label or "") for label in automaton.labels]
    moves = [  # a transducer's lines end in a weight of 0, so that the output is not mistaken for a weight
        (str(state), str(target), symbol, *([symbol] if is_dfa else [labels[target], "0"]))
        for state, row in enumerate(automaton.delta)
        for symbol, target in zip(symbols, row)
    ]
    if not is_dfa and all(move[2] == move[3] for move in moves):
        raise Error("each label equals the symbol before it, and this format would read that as an acceptor")
    if not is_dfa and None not in automaton.labels:
        warn("the AT&T format has no place for the label of the empty word, so it is left out")
    finals = [(str(state),) for state, label in enumerate(automaton.labels) if label == ACCEPT or not is_dfa]
    return "".join("\t".join(fields) + "\n" for fields in (*moves, *finals))
