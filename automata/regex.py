"""Regular expressions in Python's syntax, parsed by Python's own `re`, and matched against the whole word."""

import re
import string
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

from cachestate.automata.graph import Graph
from cachestate.automata.machine import Automaton, as_automaton
from cachestate.base.errors import Error, LimitError, notify

MAX_PIECES = 20_000  # once repeats are written out
MAX_RANGE = 256
FLAGS = re.IGNORECASE | re.DOTALL
CLASSES = {"DIGIT": string.digits, "WORD": string.ascii_letters + string.digits + "_", "SPACE": " \t\n\r\f\v"}
NOT_READ = {"GROUPREF": "a back-reference", "GROUPREF_EXISTS": "a back-reference", "AT": "an anchor inside it"}


def regex_automaton(pattern: str, alphabet: Iterable[object] | None = None) -> Automaton:
    """The alphabet is by default the characters that the pattern names; `.` and `[^a]` range over it."""
    try:
        parsed = import_module("re._parser").parse(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise Error(f"not a valid regular expression: {error}") from error
    if parsed.state.flags & FLAGS:
        raise Error("the flags i and s are not read")
    builder = _Thompson()
    end = builder.sequence(parsed, 0, True, True)
    symbols = sorted(builder.named) if alphabet is None else list(map(str, alphabet))
    if not symbols:
        raise Error("the pattern names no symbol, so there is no alphabet")
    if missing := sorted(builder.named - set(symbols)):
        notify(f"the pattern names {missing[0]!r}, which is not in the alphabet, so no word holds it")
    graph = builder.graph
    graph.starts, graph.accepting, graph.alphabet = [0], {end}, symbols
    for source, listed, negated, target in builder.reads:
        for symbol in set(symbols) - listed if negated else listed:
            graph.add(source, symbol, target)
    return as_automaton(graph.automaton()).minimal()


class _Thompson:
    def __init__(self) -> None:
        self.graph, self.states = Graph(), 1
        self.named: set[str] = set()
        self.reads: list[tuple[int, set[str], bool, int]] = []

    def after(self, *sources: int) -> int:
        """A new state, with an empty move from each of `sources`."""
        if self.states > MAX_PIECES:
            raise LimitError(
                f"with its repeats written out the pattern has over {MAX_PIECES:,} pieces, which is the limit"
            )
        for source in sources:
            self.graph.add(source, None, self.states)
        self.states += 1
        return self.states - 1

    def sequence(self, items: Sequence, state: int, first: bool = False, last: bool = False) -> int:
        """`first` and `last` say whether the items stand at the word's ends, where anchors change nothing."""
        for place, (kind, argument) in enumerate(items):
            ends = first and place == 0, last and place == len(items) - 1
            if kind.name != "AT" or not (
                ends[0] and "BEGINNING" in argument.name or ends[1] and "END" in argument.name
            ):
                state = self.item(kind.name, argument, state, *ends)
        return state

    def item(self, kind: str, argument: Any, state: int, first: bool, last: bool) -> int:
        if kind == "SUBPATTERN" and not argument[1] & FLAGS:
            return self.sequence(argument[3], state, first, last)
        if kind == "BRANCH":
            return self.after(*(self.sequence(branch, state, first, last) for branch in argument[1]))
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, body = argument
            for _ in range(least):
                state = self.sequence(body, self.after(state))
            if getattr(most, "name", "") == "MAXREPEAT":
                loop = self.after(state)
                self.graph.add(self.sequence(body, loop), None, loop)
                return self.after(loop)
            exits = [state]
            for _ in range(most - least):
                exits.append(self.sequence(body, self.after(exits[-1])))
            return self.after(*exits)
        if kind not in ("ANY", "IN", "LITERAL", "NOT_LITERAL"):
            raise Error(
                f"the pattern has {NOT_READ.get(kind, 'a look-around, an atomic group or a flag')}, which is not read"
            )
        listed, negated = _characters(kind, argument)
        self.named |= listed if kind != "ANY" else set()
        self.reads.append((state, listed, negated, self.after()))
        return self.states - 1


def _characters(kind: str, argument: Any) -> tuple[set[str], bool]:
    if kind != "IN":
        return {"\n"} if kind == "ANY" else {chr(argument)}, kind != "LITERAL"
    listed, negated = set[str](), False
    for part, value in argument:
        if part.name == "NEGATE":
            negated = True
        elif part.name == "CATEGORY":
            if "NOT" in value.name and len(argument) > 1:
                raise Error(r"\D, \S and \W are not read inside brackets")
            listed, negated = listed | set(CLASSES[value.name.split("_")[-1]]), negated or "NOT" in value.name
        else:
            low, high = value if part.name == "RANGE" else (value, value)
            if high - low >= MAX_RANGE:
                raise LimitError(f"a range holds up to {MAX_RANGE} symbols")
            listed |= set(map(chr, range(low, high + 1)))
    return listed, negated
