"""Comparing two machines: Hopcroft and Karp's near-linear search for a difference, and isomorphism."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from cachestate.automata.moore import Moore, Word, reachable, symbol_numbers
from cachestate.automata.partition import equivalent_states
from cachestate.util.errors import Error

Machine = TypeVar("Machine", bound=Moore)

MOVES_PER_PIECE = 6  # networkx's matcher takes quadratic time, so a large machine is shown to it in pieces


def symbol_order(own: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """[wanted symbol] its place among the `own`."""
    if set(wanted) != set(own):
        odd = sorted(set(wanted) ^ set(own))
        raise Error(f"the two alphabets differ: only one of them holds {', '.join(map(repr, odd[:10]))}")
    return symbol_numbers(own, wanted)


def reordered(automaton: Machine, alphabet: Sequence[str]) -> Machine:
    """The same machine with its symbols in the order of `alphabet`."""
    if tuple(alphabet) == automaton.alphabet:
        return automaton
    order, given = symbol_order(automaton.alphabet, alphabet), automaton.emissions
    delta = [[row[place] for place in order] for row in automaton.delta]
    emissions = given and {label: [row[place] for place in order] for label, row in given.items()}
    return replace(automaton, alphabet=alphabet, delta=delta, emissions=emissions)


def _comparable(left: Moore, right: Moore) -> tuple[Moore, Moore]:
    """If either side leaves the empty word open, both do."""
    right = reordered(right, left.alphabet)
    if None not in (left.labels[left.start], right.labels[right.start]):
        return left, right
    return without_empty_word(left), without_empty_word(right)


def without_empty_word(machine: Machine) -> Machine:
    """The same machine with no label for the empty word."""
    if machine.labels[machine.start] is None:
        return machine
    delta = [*machine.delta, machine.delta[machine.start]]
    names = machine.names and [*machine.names, machine.names[machine.start]]
    return replace(machine, delta=delta, labels=[*machine.labels, None], start=machine.states, names=names)


def counterexample(left: Moore, right: Moore) -> Word | None:
    """A shortest word to which both machines give a label, and not the same one.

    Union-find needs agreement to be transitive. With unlabelled states it is not, so every pair of states is visited.
    """
    left, right = _comparable(left, right)
    leader, is_partial = list(range(left.states + right.states)), left.is_partial or right.is_partial
    visited: set[tuple[int, int]] = set()

    def find(state: int) -> int:
        while leader[state] != state:
            leader[state] = leader[leader[state]]
            state = leader[state]
        return state

    def is_new(ours: int, theirs: int) -> bool:
        if is_partial:
            was_visited = (ours, theirs) in visited
            visited.add((ours, theirs))
            return not was_visited
        one, other = find(ours), find(left.states + theirs)
        leader[one] = other
        return one != other

    pairs = [(left.start, right.start, 0, "")]  # two states, the pair that they came from, and on which symbol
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
    """A shortest continuation that two states label differently."""
    if automaton.labels[state] != automaton.labels[other]:
        return ()
    return counterexample(replace(automaton, start=state), replace(automaton, start=other))


def isomorphism(left: Moore, right: Moore) -> dict[int, int] | None:
    """For each reachable state of `left`, its counterpart in `right`; None unless the minimal machines are alike.

    networkx's VF2 matcher decides, from the start, the labels and the symbols on the moves. It never sees how
    either machine is numbered. A colour for each class of equivalent states only narrows its search.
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

    palette = list(one.state_of)
    step = max(MOVES_PER_PIECE // len(ours.alphabet), 1)
    matched: dict[int, int] = {}
    for first in range(0, len(palette), step):
        piece = palette[first : first + step]
        matcher = DiGraphMatcher(one.graph(piece), other.graph(piece), node_match=dict.__eq__, edge_match=dict.__eq__)
        if not matcher.is_isomorphic():
            return None
        matched |= matcher.mapping

    mapping = {state: matched[one.representative(state)] for state in one.reached}
    mapping.setdefault(left.start, mapping[ours.start])  # a start that `opened` added stands for the old one
    kept = sorted(state for state in mapping if state < left.states)
    return {state: mapping[state] if mapping[state] < right.states else right.start for state in kept}


class _Quotient:
    """A machine with one state for each colour: the first that a word reaches."""

    def __init__(self, machine: Moore, colours: Sequence[int]) -> None:
        self.machine, self.colours = machine, colours
        self.reached = reachable(machine)
        self.state_of: dict[int, int] = {}  # by colour
        for state in self.reached:
            self.state_of.setdefault(colours[state], state)

    def representative(self, state: int) -> int:
        return self.state_of[self.colours[state]]

    def graph(self, colours: Sequence[int]) -> Any:
        """The moves out of the states with these colours."""
        from networkx import DiGraph

        machine = self.machine
        graph: Any = DiGraph()
        for state in (self.state_of[colour] for colour in colours):
            for symbol, target in zip(machine.alphabet, machine.delta[state]):
                end = self.representative(target)
                graph.add_edge(state, end)
                graph.edges[state, end].setdefault("symbols", set()).add(symbol)
        for state, marks in graph.nodes(data=True):
            marks.update(start=state == machine.start, label=machine.labels[state], colour=self.colours[state])
        return graph
