"""Comparison of two Moore machines: the shortest counterexample to their equivalence, and isomorphism.

Equivalence is tested by Hopcroft and Karp's union-find algorithm, in near-linear time. Isomorphism is tested with
networkx's VF2 graph matcher. A state's output is its *label*, which is None if the machine leaves it unspecified, and a
word has the label of the state that it reaches.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from cachestate.automata.moore import Moore, Word, reachable, symbol_numbers
from cachestate.automata.partition import equivalent_states
from cachestate.util.errors import Error

Machine = TypeVar("Machine", bound=Moore)

TRANSITIONS_PER_PIECE = 6  # networkx's matcher takes quadratic time, so it gets about this many at a time


def symbol_order(current: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Return the index in `current` of each symbol of `wanted`. Raise unless they hold the same symbols."""
    if set(wanted) != set(current):
        unshared = sorted(set(wanted) ^ set(current))
        raise Error(f"the two alphabets differ: only one of them holds {', '.join(map(repr, unshared[:10]))}")
    return symbol_numbers(current, wanted)


def reordered(automaton: Machine, alphabet: Sequence[str]) -> Machine:
    """Return the same machine with its symbols in the order of `alphabet`.

    Its `emissions`, the next-symbol probabilities that each label may stand for, are reordered to match.
    """
    if tuple(alphabet) == automaton.alphabet:
        return automaton
    order, old_emissions = symbol_order(automaton.alphabet, alphabet), automaton.emissions
    delta = [[row[index] for index in order] for row in automaton.delta]
    emissions = old_emissions and {label: [row[index] for index in order] for label, row in old_emissions.items()}
    return replace(automaton, alphabet=alphabet, delta=delta, emissions=emissions)


def _comparable(left: Moore, right: Moore) -> tuple[Moore, Moore]:
    """Put both machines in one symbol order. If either gives the empty word no label, unlabel that word in both."""
    right = reordered(right, left.alphabet)
    if None not in (left.labels[left.start], right.labels[right.start]):
        return left, right
    return without_empty_word(left), without_empty_word(right)


def without_empty_word(machine: Machine) -> Machine:
    """Return the same machine with no label for the empty word, by adding an unlabelled copy of the start state."""
    if machine.labels[machine.start] is None:
        return machine
    delta = [*machine.delta, machine.delta[machine.start]]
    names = machine.names and [*machine.names, machine.names[machine.start]]
    return replace(machine, delta=delta, labels=[*machine.labels, None], start=machine.states, names=names)


def counterexample(left: Moore, right: Moore) -> Word | None:
    """Return a shortest word to which the machines give different labels, or None. Unlabelled words are ignored.

    Pairs of states are searched breadth first, and union-find skips a pair whose agreement follows from earlier pairs.
    Skipping needs agreement to be transitive. It is not if a transition enters an unlabelled state (`is_partial`), so
    then every reachable pair is visited.
    """
    left, right = _comparable(left, right)
    parent, is_partial = list(range(left.states + right.states)), left.is_partial or right.is_partial
    visited: set[tuple[int, int]] = set()

    def find(state: int) -> int:
        while parent[state] != state:
            parent[state] = parent[parent[state]]
            state = parent[state]
        return state

    def is_new(ours: int, theirs: int) -> bool:
        if is_partial:
            was_visited = (ours, theirs) in visited
            visited.add((ours, theirs))
            return not was_visited
        one, other = find(ours), find(left.states + theirs)
        parent[one] = other
        return one != other

    pairs = [(left.start, right.start, 0, "")]  # two states, the index of the preceding pair, and the symbol read
    for number, (ours, theirs, _, _) in enumerate(pairs):
        if len({left.labels[ours], right.labels[theirs]} - {None}) > 1:
            backwards = []
            while number:
                _, _, number, symbol = pairs[number]
                backwards.append(symbol)
            return tuple(reversed(backwards))
        if is_new(ours, theirs):
            pairs += [(a, b, number, s) for a, b, s in zip(left.delta[ours], right.delta[theirs], left.alphabet)]
    return None


def distinguish(automaton: Moore, state: int, other: int) -> Word | None:
    """Return a shortest suffix that leads two states to different labels, or None if there is none."""
    if automaton.labels[state] != automaton.labels[other]:
        return ()
    return counterexample(replace(automaton, start=state), replace(automaton, start=other))


def isomorphism(left: Moore, right: Moore) -> dict[int, int] | None:
    """Map each reachable state of `left` to its counterpart in `right`, or return None if the minimal machines differ.

    The states of both machines are coloured by their class of equivalent states, and each machine is reduced to one
    state per colour. networkx's VF2 matcher then compares the two as graphs, by start state, labels, colours and
    symbols, so the numbering of the states plays no part. It gets one piece at a time: the transitions out of a few
    colours.
    """
    from networkx.algorithms.isomorphism import DiGraphMatcher

    if set(left.alphabet) != set(right.alphabet):
        return None
    ours, theirs = _comparable(left, right)
    shifted = [[ours.states + target for target in row] for row in theirs.delta]
    colours = equivalent_states([*ours.delta, *shifted], [*ours.labels, *theirs.labels])
    one, other = _Quotient(ours, colours[: ours.states]), _Quotient(theirs, colours[ours.states :])
    if one.state_of.keys() != other.state_of.keys():
        return None

    all_colours = list(one.state_of)
    step = max(TRANSITIONS_PER_PIECE // len(ours.alphabet), 1)
    matched: dict[int, int] = {}
    for first in range(0, len(all_colours), step):
        piece = all_colours[first : first + step]
        matcher = DiGraphMatcher(one.graph(piece), other.graph(piece), node_match=dict.__eq__, edge_match=dict.__eq__)
        if not matcher.is_isomorphic():
            return None
        matched |= matcher.mapping

    mapping = {state: matched[one.representative(state)] for state in one.reached}
    # `_comparable` may have added a copy of each start state. The result names the originals in place of the copies.
    mapping.setdefault(left.start, mapping[ours.start])
    kept = sorted(state for state in mapping if state < left.states)
    return {state: mapping[state] if mapping[state] < right.states else right.start for state in kept}


class _Quotient:
    """A machine's quotient by a colouring. Each colour is represented by its first state in breadth-first order."""

    def __init__(self, machine: Moore, colours: Sequence[int]) -> None:
        self.machine, self.colours = machine, colours
        self.reached = reachable(machine)
        self.state_of: dict[int, int] = {}  # maps a colour to its representative
        for state in self.reached:
            self.state_of.setdefault(colours[state], state)

    def representative(self, state: int) -> int:
        return self.state_of[self.colours[state]]

    def graph(self, colours: Sequence[int]) -> Any:
        """Return a networkx graph of the transitions out of the states with these colours."""
        from networkx import DiGraph

        machine = self.machine
        graph: Any = DiGraph()
        for state in (self.state_of[colour] for colour in colours):
            for symbol, target in zip(machine.alphabet, machine.delta[state]):
                end = self.representative(target)
                graph.add_edge(state, end)
                graph.edges[state, end].setdefault("symbols", set()).add(symbol)
        for state, attributes in graph.nodes(data=True):
            attributes.update(start=state == machine.start, label=machine.labels[state], colour=self.colours[state])
        return graph
