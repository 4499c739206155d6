"""Conversions between transition tables and `Spec`, the protocol of machines that can only be stepped.

A specification (`Spec`) steps a batch of states, gives each one's *label* (its output, as in a Moore machine), and says
which symbols are *allowed* next. Its `trace` is the states and labels after every prefix of some words. A *move* is a
transition. `AutomatonSpec` presents an automaton as a specification, and `unroll` tabulates any specification to a
finite depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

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
    symbols, frontier = len(spec.alphabet), spec.start_states(1)
    max_states = min(MAX_STATES, min(max_moves, MAX_MOVES) // symbols)
    # `numbers` maps each state of the specification to its row in the table. Row 0 is the sink.
    numbers, labels = dict.fromkeys(spec.keys(frontier), 1), [sink, *spec.label(frontier)]
    delta, counts, words = np.zeros((1, symbols), np.int64), np.array([0.0, 1.0]), 0.0
    reached = 0  # the length that the table covers so far
    while reached < depth and len(frontier):
        rows, taken = spec.allowed(frontier).nonzero()
        # The frontier's states are the last to have been numbered, and these are some of the next length's words.
        if words + counts[len(delta) + rows].sum() > max_words:
            break
        targets = spec.step(frontier[rows], taken) if len(rows) else frontier[:0]
        added = np.zeros((len(frontier), symbols), np.int64)
        added[rows, taken] = [numbers.setdefault(key, len(numbers) + 1) for key in spec.keys(targets)]
        longer = np.vstack([delta, added])
        counts = np.bincount(longer.ravel(), counts.repeat(symbols), len(numbers) + 1)  # [state] words that end there
        counts[0] = 0
        if len(numbers) >= max_states or (words := words + counts.sum()) > max_words:
            break
        distinct, first = np.unique(added[rows, taken], return_index=True)
        frontier, delta, reached = targets[first[distinct >= len(labels)]], longer, reached + 1
        labels += spec.label(frontier) if len(frontier) else []
    table = np.pad(delta, [(0, len(labels) - len(delta)), (0, 0)])
    return Automaton(spec.alphabet, table.tolist(), labels, start=1), reached if len(frontier) else depth
