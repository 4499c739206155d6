"""Terms at work: along given words, over all words at once, and packed for a page."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.rows import number_rows
from cachestate.interpret.head_formulas.terms import Symbol, Term, Values
from cachestate.util.arrays import BoolArray, IntArray, ints

KEPT_TERMS, KEPT_VALUES = 200, 30_000_000  # past either, the terms that were used longest ago are dropped


def in_order(terms: Iterable[Term]) -> list[Term]:
    """With all their parts, each once, and after its own parts."""
    ordered: dict[Term, None] = {}
    for term in terms:
        ordered |= dict.fromkeys([*in_order(term.parts), term])
    return list(ordered)


@dataclass(frozen=True)
class Moves:
    """At one position, those of the machine that some terms and an automaton make together."""

    source: IntArray  # [move] node of the position before
    target: IntArray
    state: IntArray  # [move] the automaton's, after it
    values: Values  # [move]


def unrolled(terms: Iterable[Term], delta: IntArray, live: BoolArray, length: int, most: int) -> Iterator[Moves]:
    """Over all live words, from state 0. It ends early at a position with more nodes than `most`."""
    ordered = in_order(terms)
    memory, state = {term: ints([term.start]) for term in ordered}, ints([0])
    for _ in range(length):
        source, symbol = map(ints, live[delta[state]].nonzero())
        if not len(source) or len(state) > most:
            return
        before = {term: values[source] for term, values in memory.items()}
        now: dict[Term, IntArray] = {term: symbol for term in ordered if isinstance(term, Symbol)}
        for term in ordered:
            now[term] = ints(term.step(before, now))
        state = delta[state[source], symbol]
        target, first = number_rows(np.column_stack([state, *now.values()]))
        yield Moves(source, target, state, now)
        memory, state = {term: values[first] for term, values in now.items()}, state[first]


def packed(terms: Iterable[Term]) -> tuple[list[dict[str, Any]], dict[Term, int]]:
    """As `web/terms.js` takes them, and the place of each. A part is given by its place."""
    place = {term: number for number, term in enumerate(in_order(terms))}

    def plain(value: object) -> object:
        if isinstance(value, LayeredDag):
            return {"target": value.target.tolist(), "letter": value.letter.tolist()}
        return place[value] if isinstance(value, Term) else value

    rows = [
        {field.name: plain(getattr(term, field.name)) for field in fields(term)}  # type: ignore[arg-type]
        | {"kind": type(term).__name__, "start": term.start, "names": term.names}
        for term in place
    ]
    return rows, place


class Along:
    """The values [position, word] of terms along some words. Those of parts are kept, since many terms share them."""

    def __init__(self, words: IntArray) -> None:
        self.symbols = ints(words.T)
        self._kept: dict[Term, IntArray] = {}

    def __call__(self, term: Term) -> IntArray:
        values = self._kept.pop(term) if term in self._kept else self.once(term)
        self._kept[term] = values
        if len(self._kept) > min(KEPT_TERMS, KEPT_VALUES / (values.size + 1)):
            del self._kept[next(iter(self._kept))]
        return values

    def once(self, term: Term) -> IntArray:
        if isinstance(term, Symbol):
            return self.symbols
        parts = {part: self(part) for part in [*term.parts, *(own for part in term.parts for own in part.parts)]}
        before = {own: np.full(self.symbols.shape[1], own.start, np.int32) for own in [*parts, term]}
        values = np.empty_like(self.symbols)
        for position in range(len(values)):
            now = {part: along[position] for part, along in parts.items()}
            values[position] = term.step(before, now)
            before = now | {term: values[position]}
        return values
