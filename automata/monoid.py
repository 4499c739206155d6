"""The transition monoid: what words do to the states."""

from cachestate.automata.machine import Automaton

Transformation = tuple[int, ...]  # [state] its image


def generators(automaton: Automaton) -> list[Transformation]:
    return list(zip(*automaton.delta))


def compose(first: Transformation, then: Transformation) -> Transformation:
    return tuple(map(then.__getitem__, first))


def transition_monoid(automaton: Automaton, limit: int) -> list[Transformation] | None:
    """The elements, the identity first; None if there are more than `limit`."""
    moves, elements = list(dict.fromkeys(generators(automaton))), [tuple(range(automaton.states))]
    seen = set(elements)
    for element in elements:
        for move in moves:
            if (product := compose(element, move)) not in seen:
                if len(elements) == limit:
                    return None
                seen.add(product)
                elements.append(product)
    return elements
