"""Regular expressions in Python's syntax, matched against the whole word, by Thompson's construction."""

import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from cachestate.automata.formats.symbols import warn_of_empty_moves
from cachestate.automata.graph import Graph
from cachestate.automata.machine import Automaton, as_automaton
from cachestate.automata.moore import MAX_MOVES
from cachestate.automata.regex_syntax import Anchor, Atom, Choice, Item, Repeat, parse
from cachestate.util.errors import Error, LimitError, warn

MAX_PIECES = 20_000  # once repeats are written out
MAX_NAMED = 1024  # characters in one pair of brackets, where they make the alphabet
STRANGER = "\U0010fffd"  # a symbol of several characters is matched by whatever matches one that is not named


def regex_automaton(pattern: str, alphabet: Iterable[object] | None = None) -> Automaton:
    """The alphabet is by default the characters that the pattern names; `.` and `[^a]` range over it."""
    builder = _Thompson()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of what `[[` may mean one day
        try:
            end = builder.item(parse(pattern, re.compile(pattern).flags), 0, True, True)
        except (re.error, RecursionError, OverflowError, ValueError) as error:
            raise Error(f"not a valid regular expression: {error}") from error
        symbols = sorted(set().union(*map(_named, builder.reads))) if alphabet is None else list(map(str, alphabet))
        matched = {atom: _matched(atom, symbols) for atom in builder.reads}
    if not symbols:
        raise Error("the pattern names no symbol, so there is no alphabet")
    if missing := [atom.text for atom, own in matched.items() if not own and atom.text != "."]:
        warn(f"the pattern names {missing[0]!r}, which is not in the alphabet, so no word holds it")
    if alphabet is None:
        warn_of_empty_moves(symbols, "for that, write ()")
    if sum(len(matched[atom]) * len(ends) for atom, ends in builder.reads.items()) > MAX_MOVES:
        raise LimitError(f"the pattern has over {MAX_MOVES:,} moves, which is the limit")

    graph = builder.graph
    graph.starts, graph.accepting, graph.alphabet = [0], {end}, symbols
    for atom, ends in builder.reads.items():
        for source, target in ends:
            for symbol in matched[atom]:
                graph.add(source, symbol, target)
    return as_automaton(graph.automaton()).minimal()


def _matched(atom: Atom, symbols: Sequence[str]) -> list[str]:
    matches = re.compile(atom.text, atom.flags).fullmatch
    return [symbol for symbol in symbols if matches(symbol if len(symbol) == 1 else STRANGER)]


@cache
def _all_characters() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


def _named(atom: Atom) -> set[str]:
    r"""A set names the same characters as its complement does, and `\w`, `\d` and `\s` name only ASCII."""
    if len(atom.text) == 1 and not atom.flags & re.IGNORECASE:
        return set(atom.text) - {"."}
    if atom.text == ".":
        return set()
    positive = re.sub(r"\\.", lambda found: found[0].lower() if found[0][1] in "DSW" else found[0], atom.text)
    positive = re.sub(r"^\[\^(\^?)", lambda found: "[" + "\\^" * len(found[1]), positive)
    named = re.findall(positive, _all_characters(), atom.flags & re.IGNORECASE | re.ASCII)
    if len(named) > MAX_NAMED:
        raise LimitError(f"{atom.text} names over {MAX_NAMED:,} symbols, which is the limit; give `alphabet=`")
    return set(named)


class _Thompson:
    def __init__(self) -> None:
        self.graph, self.states = Graph(), 1
        self.reads: dict[Atom, list[tuple[int, int]]] = defaultdict(list)  # the source and target of each use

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

    def sequence(self, items: Sequence[Item], state: int, first: bool, last: bool) -> int:
        for place, item in enumerate(items):
            state = self.item(item, state, first and place == 0, last and place == len(items) - 1)
        return state

    def item(self, item: Item, state: int, first: bool = False, last: bool = False) -> int:
        """The state after it. `first` and `last` say whether it stands at the word's ends, where anchors do nothing."""
        if isinstance(item, Anchor):
            if not (first if item.is_start else last):
                raise Error("the pattern has an anchor inside it, which is not read")
            return state
        if isinstance(item, Choice):
            return self.after(*(self.sequence(branch, state, first, last) for branch in item.branches))
        if isinstance(item, Repeat):
            return self.repeat(item, state)
        self.reads[item].append((state, target := self.after()))
        return target

    def repeat(self, repeat: Repeat, state: int) -> int:
        for _ in range(repeat.least):
            state = self.item(repeat.body, self.after(state))
        if repeat.most is None:
            loop = self.after(state)
            self.graph.add(self.item(repeat.body, loop), None, loop)
            return self.after(loop)
        exits = [state]
        for _ in range(repeat.most - repeat.least):
            exits.append(self.item(repeat.body, self.after(exits[-1])))
        return self.after(*exits)
