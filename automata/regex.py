"""Compilation of a regular expression in Python's syntax to a minimal DFA.

The pattern must match the whole word. Thompson's construction gives an NFA, held in a `Graph`, which is then
determinised and minimised. An *atom* is a part of the pattern that matches one character, such as `a`, `.` or `[a-z]`.
"""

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

MAX_NFA_STATES = 20_000  # after counted repeats are expanded
MAX_NAMED = 1024  # the most characters in one character class, when the alphabet is inferred from the pattern
PLACEHOLDER = "\U0010fffd"  # a private-use character that is matched in place of any multi-character symbol


def regex_automaton(pattern: str, alphabet: Iterable[object] | None = None) -> Automaton:
    """Return the minimal DFA of the words that the pattern matches in full.

    Args:
        pattern: A regular expression in the syntax of Python's `re`.
        alphabet: The symbols, over which `.` and `[^a]` range. By default, the characters that the pattern names.
    """
    builder = _Thompson()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # `re` warns that `[[` may change meaning
        try:
            # An item is a node of the syntax tree: an atom, an anchor, a choice or a repeat.
            end = builder.item(parse(pattern, re.compile(pattern).flags), state=0, first=True, last=True)
        except (re.error, RecursionError, OverflowError, ValueError) as error:
            raise Error(f"not a valid regular expression: {error}") from error
        symbols = (
            sorted(set().union(*map(_named, builder.atom_edges))) if alphabet is None else list(map(str, alphabet))
        )
        matched = {atom: _matched(atom, symbols) for atom in builder.atom_edges}
    if not symbols:
        raise Error("the pattern names no symbol, so there is no alphabet")
    if missing := [atom.text for atom, matches in matched.items() if not matches and atom.text != "."]:
        warn(f"the pattern names {missing[0]!r}, which is not in the alphabet, so no word holds it")
    if alphabet is None:
        warn_of_empty_moves(symbols, "for that, write ()")  # warns if a symbol, such as ε, looks meant as epsilon
    if sum(len(matched[atom]) * len(ends) for atom, ends in builder.atom_edges.items()) > MAX_MOVES:  # transitions
        raise LimitError(f"the pattern has over {MAX_MOVES:,} moves, which is the limit")

    graph = builder.graph
    graph.starts, graph.accepting, graph.alphabet = [0], {end}, symbols
    for atom, ends in builder.atom_edges.items():
        for source, target in ends:
            for symbol in matched[atom]:
                graph.add(source, symbol, target)
    return as_automaton(graph.automaton()).minimal()


def _matched(atom: Atom, symbols: Sequence[str]) -> list[str]:
    """Return the symbols that an atom matches."""
    matches = re.compile(atom.text, atom.flags).fullmatch
    return [symbol for symbol in symbols if matches(symbol if len(symbol) == 1 else PLACEHOLDER)]


@cache
def _all_characters() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


def _named(atom: Atom) -> set[str]:
    r"""Return the characters that an atom adds to an inferred alphabet.

    A negated class names the same characters as the plain class, and `\w`, `\d` and `\s` name only ASCII.
    """
    if len(atom.text) == 1 and not atom.flags & re.IGNORECASE:
        return set(atom.text) - {"."}
    if atom.text == ".":
        return set()
    # Remove the negations: `\D` becomes `\d`, and `[^...]` becomes `[...]`.
    positive = re.sub(r"\\.", lambda match: match[0].lower() if match[0][1] in "DSW" else match[0], atom.text)
    positive = re.sub(r"^\[\^(\^?)", lambda match: "[" + "\\^" * len(match[1]), positive)
    named = re.findall(positive, _all_characters(), atom.flags & re.IGNORECASE | re.ASCII)
    if len(named) > MAX_NAMED:
        raise LimitError(f"{atom.text} names over {MAX_NAMED:,} symbols, which is the limit; give `alphabet=`")
    return set(named)


class _Thompson:
    """Builds an NFA from state 0. Epsilon transitions go into `graph`; those on atoms go into `atom_edges`."""

    def __init__(self) -> None:
        self.graph, self.states = Graph(), 1
        # The source and target of each use of an atom. They become transitions once the alphabet is known.
        self.atom_edges: dict[Atom, list[tuple[int, int]]] = defaultdict(list)

    def new_state(self, *sources: int) -> int:
        """Add a state, with an epsilon transition from each of `sources`."""
        if self.states > MAX_NFA_STATES:
            raise LimitError(
                f"with its repeats written out the pattern has over {MAX_NFA_STATES:,} pieces, which is the limit"
            )
        for source in sources:
            self.graph.add(source, None, self.states)
        self.states += 1
        return self.states - 1

    def sequence(self, items: Sequence[Item], state: int, first: bool, last: bool) -> int:
        """Add the concatenation of `items` from `state`, and return the state after it."""
        for index, item in enumerate(items):
            state = self.item(item, state, first and index == 0, last and index == len(items) - 1)
        return state

    def item(self, item: Item, state: int, first: bool = False, last: bool = False) -> int:
        """Add one item from `state`, and return the state after it.

        `first` and `last` say whether it is at the start or end of the pattern, where an anchor has no effect.
        """
        if isinstance(item, Anchor):
            if not (first if item.is_start else last):
                raise Error("the pattern has an anchor inside it, which is not supported")
            return state
        if isinstance(item, Choice):
            return self.new_state(*(self.sequence(branch, state, first, last) for branch in item.branches))
        if isinstance(item, Repeat):
            return self.repeat(item, state)
        self.atom_edges[item].append((state, target := self.new_state()))
        return target

    def repeat(self, repeat: Repeat, state: int) -> int:
        """Add the required copies of the body, then a loop or the optional copies, and return the state after them."""
        for _ in range(repeat.min_count):
            state = self.item(repeat.body, self.new_state(state))
        if repeat.max_count is None:
            loop = self.new_state(state)
            self.graph.add(self.item(repeat.body, loop), None, loop)
            return self.new_state(loop)
        exits = [state]
        for _ in range(repeat.max_count - repeat.min_count):
            exits.append(self.item(repeat.body, self.new_state(exits[-1])))
        return self.new_state(*exits)
