"""Turns a `World`, such as a game or a street map, into *rules*: a `Spec` that allows just the legal moves.

A world is given by a step function, and its symbols are its *moves*. A `Spec` (specification) is a machine that is
stepped on arrays of states, and gives each state a *label*: the answer that a model should give there, or None for any.
Rules have the world's own labels, if it has any. Those of a small world are tabulated by breadth-first search, so that
it can become an automaton.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from cachestate.automata.breadth_first import ILLEGAL, BreadthFirstSearch
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import ACCEPT, DEAD, MAX_MOVES, REJECT, SINK_NAME
from cachestate.automata.set_labels import format_set
from cachestate.automata.spec import Spec
from cachestate.automata.worlds.games import GameRules, GameWorld
from cachestate.automata.worlds.world import SteppedRules, World
from cachestate.util.arrays import BoolArray, IntArray
from cachestate.util.errors import LimitError

MAX_TABLE_STATES = 20_000  # enough for a city's street map, and few enough to explore in about a second
MAX_TABLE_DEPTH = 1000  # moves to the furthest state; this limits memory if states keep growing, as a stack does


@dataclass(frozen=True, eq=False)
class TableRules(Spec):
    """Rules with few enough states to list. A state is its index."""

    alphabet: Sequence[str]
    delta: IntArray  # [state, symbol] the next state, or `ILLEGAL`
    start: int
    labels: Sequence[str | None]  # [state]
    state_names: Sequence[str]  # [state]

    def start_states(self, count: int) -> np.ndarray:
        return np.full(count, self.start)

    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        return np.where((targets := self.delta[states, symbols]) == ILLEGAL, states, targets)

    def allowed(self, states: np.ndarray) -> BoolArray:
        return self.delta[states] != ILLEGAL

    def label(self, states: np.ndarray) -> Sequence[str | None]:
        return [self.labels[state] for state in states]

    def names(self, states: np.ndarray) -> Sequence[str]:
        return [self.state_names[state] for state in states]

    def automaton(self, labelling: Spec, sink: str | None) -> Automaton:
        """Return the automaton in which illegal moves lead to an added state with the label `sink`.

        `labelling` gives the other labels. It must have the states of these rules. The automaton's field `missing`
        holds the index of the added state.
        """
        states = len(self.delta)
        delta, labels = np.where(self.delta == ILLEGAL, states, self.delta).tolist(), labelling.label(np.arange(states))
        if ILLEGAL not in self.delta:
            return Automaton(self.alphabet, delta, labels, self.start, names=self.state_names)
        delta, names = [*delta, [states] * len(self.alphabet)], [*self.state_names, SINK_NAME]
        return Automaton(self.alphabet, delta, [*labels, sink], self.start, names=names, missing=states)


def rules_of(world: World, alphabet: Sequence[str] | None = None) -> Spec:
    """Return a world's rules, as a table if it is small. `alphabet` gives another order for its symbols."""
    alphabet = alphabet or [*map(str, world.alphabet)]
    rules = GameRules(world.game, alphabet) if isinstance(world, GameWorld) else SteppedRules(world, alphabet)
    return _tabulated(rules) or rules


def _tabulated(rules: Spec) -> TableRules | None:
    """List all states by breadth-first search. Return None if there are too many, or if some are too far away."""
    limit = min(MAX_TABLE_STATES, MAX_MOVES // len(rules.alphabet) - 1)  # `MAX_MOVES` limits a table's transitions
    search = BreadthFirstSearch(rules)
    while len(search.levels[-1]):
        if len(search.levels) - 1 > MAX_TABLE_DEPTH or not search.expand(limit):
            return None
    states = search.states
    return TableRules(tuple(rules.alphabet), search.delta, 0, rules.label(states), rules.names(states))


def too_large(purpose: str) -> LimitError:
    """Return the error for a world that is too large to tabulate. `purpose` says what needs the table."""
    return LimitError(
        f"{purpose} needs a world of at most {MAX_TABLE_STATES:,} states (and {MAX_MOVES:,} states times symbols), "
        f"all within {MAX_TABLE_DEPTH:,} moves of the start, and this one is larger"
    )


def world_automaton(world: World, purpose: str = "an automaton") -> Automaton:
    """Return a small world as an automaton. A world without labels gets each state's legal moves as its label.

    Illegal moves lead to a sink with the label `DEAD`.

    Raises:
        LimitError: If the world is too large. The message says that `purpose` needs a smaller one.
    """
    if not isinstance(rules := rules_of(world), TableRules):
        raise too_large(purpose)
    return rules.automaton(MoveSets(rules, rules.alphabet) if world.label is None else rules, DEAD)


@dataclass(frozen=True, eq=False)
class Relabelled(Spec):
    """The base of specifications that have the states and moves of some rules, and other labels."""

    rules: Spec

    @property
    def alphabet(self) -> Sequence[str]:  # type: ignore[override]
        return self.rules.alphabet

    def start_states(self, count: int) -> np.ndarray:
        return self.rules.start_states(count)

    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        return self.rules.step(states, symbols)

    def allowed(self, states: np.ndarray) -> BoolArray:
        return self.rules.allowed(states)

    def keys(self, states: np.ndarray) -> Sequence[Hashable]:
        return self.rules.keys(states)

    def names(self, states: np.ndarray) -> Sequence[str]:
        return self.rules.names(states)

    def work(self, count: int, length: int) -> float:
        """Estimate the cost, in multiplications, of running the rules along `count` words of that length."""
        return self.rules.work(count, length)


@dataclass(frozen=True, eq=False)
class MoveSets(Relabelled):
    """Labels each state with the set of its legal moves."""

    order: Sequence[str]  # the order in which a label lists its members; it holds all symbols, and `end`
    end: str | None = None  # an end-of-game token, which is a member in the states in which no move is legal
    ends_if_accepting: bool = False  # whether `end` is also a member where the rules' own label is `ACCEPT`
    scores_empty: bool = True  # whether the empty set is a label; if not, such a state has none
    skips_unlabelled: bool = False  # whether a state has no label if the rules give it none

    def label(self, states: np.ndarray) -> Sequence[str | None]:
        allowed, own = self.allowed(states), np.array(self.rules.label(states), object)
        columns = dict(zip(self.alphabet, allowed.T))
        if self.end is not None:
            ends = ~allowed.any(1) | (self.ends_if_accepting & (own == ACCEPT))
            columns[self.end] = ends | columns.get(self.end, False)
        names = [name for name in dict.fromkeys(self.order) if name in columns]
        members = np.column_stack([columns[name] for name in names])  # [state, name]
        is_labelled = (self.scores_empty | members.any(1)) & ~(self.skips_unlabelled & (own == None))  # noqa: E711
        return [
            format_set([*compress(names, row)]) if has_label else None
            for row, has_label in zip(members.tolist(), is_labelled)
        ]


@dataclass(frozen=True, eq=False)
class CompleteWords(Relabelled):
    """Accepts just the words after which no move is legal, such as finished games."""

    def label(self, states: np.ndarray) -> Sequence[str | None]:
        return [REJECT if moves.any() else ACCEPT for moves in self.allowed(states)]
