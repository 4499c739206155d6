"""The transition monoid: what words do to the states."""

from cachestate.automata.machine import Automaton

Transformation = tuple[int, ...]  # [state] its image
MAX_DESCRIBED = 6000  # elements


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


def describe_monoid(automaton: Automaton) -> str:
    """Its size and its groups, which decide how shallow a transformer for it can be."""
    from sympy.combinatorics import Permutation, PermutationGroup

    limit = min(MAX_DESCRIBED, 2_000_000 // automaton.states // len(automaton.alphabet) + 1)
    elements = transition_monoid(automaton, limit)
    if elements is None:
        return f"the transition monoid has more than {limit:,} elements"
    moves: dict[frozenset[int], set[Transformation]] = {}  # an image, and how the elements with it permute it
    for element in elements:
        image = sorted(set(element))
        if len({element[state] for state in image}) == len(image):
            place = {state: number for number, state in enumerate(image)}
            moves.setdefault(frozenset(image), set()).add(tuple(place[element[state]] for state in image))
    groups = set()
    for permutations in {frozenset(found) for found in moves.values() if len(found) > 1}:
        group = PermutationGroup(Permutation(sorted(min(permutations))))
        for permutation in map(Permutation, sorted(permutations)):
            if group.order() < len(permutations) and not group.contains(permutation):
                group = PermutationGroup([*group.generators, permutation])
        solvable = "solvable" if group.derived_series()[-1].is_trivial else "not solvable"
        groups.add((group.order(), "abelian" if group.is_abelian else solvable))
    listed = ", ".join(f"{order} ({kind})" for order, kind in sorted(groups, reverse=True))
    size = f"the transition monoid has {len(elements):,} element{'s' * (len(elements) > 1)}"
    return f"{size}, with groups of order {listed}" if groups else f"{size}, and is aperiodic"
