"""Evaluate terms on given words or on all words at once, or export them for evaluation in the browser.

Terms make up the formulas that describe attention heads. A term, such as a count or an earlier symbol, has an integer
value at each position of a word. It has a `start` value for the empty word, and `step(before, now)` computes its value
from the values of itself and its subterms (`parts`) at the previous position, and of its subterms at this one. The
term `Symbol` is the current input symbol. A *move* is a transition.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.rows import number_rows  # each row's class of equal rows; each class's first row
from cachestate.interpret.head_formulas.terms import Symbol, Term, Values
from cachestate.util.arrays import BoolArray, IntArray, ints

# The most terms, and the most integers in all, that a `TermEvaluator` caches. The least recently used term is evicted.
CACHED_TERMS, CACHED_VALUES = 200, 30_000_000


def topological_order(terms: Iterable[Term]) -> list[Term]:
    """Return the terms and all their subterms, each once, and each after its own subterms."""
    ordered: dict[Term, None] = {}
    for term in terms:
        ordered |= dict.fromkeys([*topological_order(term.parts), term])
    return list(ordered)


@dataclass(frozen=True)
class Moves:
    """The transitions at one position of the product of some terms and an automaton.

    A node of the product is a distinct combination of the automaton's state and the terms' values.
    """

    source: IntArray  # [move] the node at the previous position
    target: IntArray  # [move] the node at this position
    state: IntArray  # [move] the automaton's state after the move
    values: Values  # [move] each term's value after the move


def unroll(terms: Iterable[Term], delta: IntArray, live: BoolArray, length: int, max_nodes: int) -> Iterator[Moves]:
    """Yield the transitions of the product of the terms and an automaton, for each position up to `length`.

    The automaton has the transition table `delta`, starts in state 0, and only enters the states in the mask `live`.
    Unrolling stops early if no transition is left, or at a position with more than `max_nodes` nodes.
    """
    ordered = topological_order(terms)
    # Each term's value, and the automaton's state, at every node of the latest position.
    at_nodes, state = {term: ints([term.start]) for term in ordered}, ints([0])
    for _ in range(length):
        source, symbol = map(ints, live[delta[state]].nonzero())
        if not len(source) or len(state) > max_nodes:
            return
        before = {term: values[source] for term, values in at_nodes.items()}
        now: dict[Term, IntArray] = {term: symbol for term in ordered if isinstance(term, Symbol)}
        for term in ordered:
            now[term] = ints(term.step(before, now))
        state = delta[state[source], symbol]
        target, first = number_rows(np.column_stack([state, *now.values()]))
        yield Moves(source, target, state, now)
        at_nodes, state = {term: values[first] for term, values in now.items()}, state[first]


def pack_terms(terms: Iterable[Term]) -> tuple[list[dict[str, Any]], dict[Term, int]]:
    """Return the terms as the JSON rows that `web/terms.js` reads, and each term's index among the rows.

    A row refers to its subterms by their indices. Its "names" are those of the term's values, or None for numbers.
    """
    index = {term: number for number, term in enumerate(topological_order(terms))}

    def to_json(value: object) -> object:
        if isinstance(value, LayeredDag):  # a transducer: for each node and symbol, the next node and output letter
            return {"target": value.target.tolist(), "letter": value.letter.tolist()}
        return index[value] if isinstance(value, Term) else value

    rows = [
        {field.name: to_json(getattr(term, field.name)) for field in fields(term)}  # type: ignore[arg-type]
        | {"kind": type(term).__name__, "start": term.start, "names": term.names}
        for term in index
    ]
    return rows, index


class TermEvaluator:
    """Evaluates terms on a fixed batch of words [word, position].

    Calling it with a term returns the term's values [position, word]. Results are cached, since many terms share
    subterms.
    """

    def __init__(self, words: IntArray) -> None:
        self.symbols = ints(words.T)
        self._cache: dict[Term, IntArray] = {}

    def __call__(self, term: Term) -> IntArray:
        values = self._cache.pop(term) if term in self._cache else self.compute(term)
        self._cache[term] = values
        if len(self._cache) > min(CACHED_TERMS, CACHED_VALUES / (values.size + 1)):
            del self._cache[next(iter(self._cache))]
        return values

    def compute(self, term: Term) -> IntArray:
        """Return a term's values [position, word] without caching them. Those of its subterms are still cached."""
        if isinstance(term, Symbol):
            return self.symbols
        # `step` may read the subterms' own subterms too.
        parts = {part: self(part) for part in [*term.parts, *(other for part in term.parts for other in part.parts)]}
        before = {other: np.full(self.symbols.shape[1], other.start, np.int32) for other in [*parts, term]}
        values = np.empty_like(self.symbols)
        for position in range(len(values)):
            now = {part: part_values[position] for part, part_values in parts.items()}
            values[position] = term.step(before, now)
            before = now | {term: values[position]}
        return values
