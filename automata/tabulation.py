"""Conversions between transition tables and `Spec`, the protocol of state machines that need not list their states.

A specification (`Spec`) steps a batch of states, gives each one's *label* (its output, as in a Moore machine), and says
which symbols are *allowed* next. Its `trace` is the states and labels after every prefix of some words. A *move* is a
transition. `AutomatonSpec` presents an automaton as a specification, and `unroll` tabulates any specification to a
finite depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cachestate.automata.breadth_first import ILLEGAL, BreadthFirstSearch
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import MAX_MOVES, MAX_STATES
from cachestate.automata.paths import live_moves
from cachestate.automata.spec import Spec, Trace
from cachestate.automata.viterbi import Moves
from cachestate.util.arrays import BoolArray, IntArray


@dataclass(frozen=True)
class AutomatonSpec(Spec):
    """An automaton as a specification. A move into an absorbing state whose label is `sink` or None is not allowed."""

    automaton: Automaton
    sink: str | None = None

    @cached_property
    def alphabet(self) -> Sequence[str]:  # type: ignore[override]
        return self.automaton.alphabet

    @cached_property
    def moves(self) -> Moves:
        """The transition table `delta` [state, symbol], and `live` [state]: whether moves into a state are allowed."""
        return live_moves(self.automaton, self.sink)

    @property
    def table(self) -> Automaton:
        """The specification as an explicit automaton."""
        return self.automaton

    def start_states(self, count: int) -> np.ndarray:
        return np.full(count, self.automaton.start)

    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        return self.moves.step(states, symbols)

    def label(self, states: np.ndarray) -> Sequence[str | None]:
        return [self.automaton.labels[state] for state in states]

    def allowed(self, states: np.ndarray) -> BoolArray:
        return self.moves.live[self.moves.delta[states]]

    def trace(self, words: IntArray) -> Trace:
        states = self.moves.states_along(words)
        return Trace(states, states, self.automaton.labels)  # each prefix's state is also the index of its label


def unroll(
    spec: Spec, depth: int, sink: str | None, max_words: float, max_moves: float = MAX_MOVES
) -> tuple[Automaton, int]:
    """Tabulate the states that short words reach, by breadth-first search.

    The search stops at `depth`, or earlier if there would be more than `max_words` words that use only allowed moves,
    or if the table would have more than `max_moves` entries or pass the limits on an automaton's size.

    Returns:
        An automaton, and the length up to which it labels every word as the specification does. Symbols that are not
        allowed, and all moves past that length, lead to a state labelled `sink`.
    """
    max_states = min(MAX_STATES, min(max_moves, MAX_MOVES) // len(spec.alphabet)) - 1  # one more is the sink
    search, words = BreadthFirstSearch(spec), 0.0
    counts: np.ndarray = np.ones(1)  # [state] how many words of the latest length end there
    reached = 0  # the length that the table covers so far
    while len(frontier := search.levels[-1]) and reached < depth:
        # Stop before expanding if the extensions of the words that end in the frontier are already too many.
        if words + counts[len(search.delta) :] @ spec.allowed(frontier).sum(1) > max_words:
            break
        if not search.expand(max_states):
            break
        sources, symbols = (search.delta != ILLEGAL).nonzero()
        counts = np.bincount(
            search.delta[sources, symbols], counts[sources], len(search.delta) + len(search.levels[-1])
        )
        if (words := words + counts.sum()) > max_words:
            break
        reached += 1
    states = search.states
    table = np.pad(search.delta, [(0, len(states) + 1 - len(search.delta)), (0, 0)], constant_values=ILLEGAL)
    table[table == ILLEGAL] = len(states)
    return Automaton(spec.alphabet, table.tolist(), [*spec.label(states), sink]), reached if len(frontier) else depth
