"""The transition monoid of an automaton: the maps from states to states that words induce, under composition."""

from cachestate.automata.machine import Automaton

Transformation = tuple[int, ...]  # the image of each state
MAX_DESCRIBED_ELEMENTS = 6000  # `describe_monoid` does not enumerate a larger monoid


def generators(automaton: Automaton) -> list[Transformation]:
    """Return the transformation that each symbol induces."""
    return list(zip(*automaton.delta))  # `delta` [state][symbol] is the transition table


def compose(first: Transformation, then: Transformation) -> Transformation:
    """Return the transformation that applies `first` and then `then`."""
    return tuple(map(then.__getitem__, first))


def transition_monoid(automaton: Automaton, limit: int) -> list[Transformation] | None:
    """Enumerate the monoid breadth first from the identity. Return None if it has more than `limit` elements."""
    distinct_generators, elements = list(dict.fromkeys(generators(automaton))), [tuple(range(automaton.states))]
    seen = set(elements)
    for element in elements:
        for generator in distinct_generators:
            if (product := compose(element, generator)) not in seen:
                if len(elements) == limit:
                    return None
                seen.add(product)
                elements.append(product)
    return elements


def describe_monoid(automaton: Automaton) -> str:
    """Describe the monoid's size and its maximal subgroups in a sentence.

    If all those groups are solvable, a transformer of constant depth can compute the automaton (Liu et al. 2023).
    """
    from sympy.combinatorics import Permutation, PermutationGroup

    # Each element costs one composition for each symbol, so a large automaton gets a lower limit.
    limit = min(MAX_DESCRIBED_ELEMENTS, 2_000_000 // automaton.states // len(automaton.alphabet) + 1)
    elements = transition_monoid(automaton, limit)
    if elements is None:
        return f"the transition monoid has more than {limit:,} elements"
    # The elements that permute one and the same image act on it as a maximal subgroup, so they are collected by image.
    by_image: dict[frozenset[int], set[Transformation]] = {}
    for element in elements:
        image = sorted(set(element))
        if len({element[state] for state in image}) == len(image):
            index = {state: number for number, state in enumerate(image)}
            by_image.setdefault(frozenset(image), set()).add(tuple(index[element[state]] for state in image))
    groups = set()
    for permutations in {frozenset(members) for members in by_image.values() if len(members) > 1}:
        # Start from the identity, and add only the generators that enlarge the group.
        group = PermutationGroup(Permutation(sorted(min(permutations))))
        for permutation in map(Permutation, sorted(permutations)):
            if group.order() < len(permutations) and not group.contains(permutation):
                group = PermutationGroup([*group.generators, permutation])
        solvable = "solvable" if group.derived_series()[-1].is_trivial else "not solvable"
        groups.add((group.order(), "abelian" if group.is_abelian else solvable))
    listed = ", ".join(f"{order} ({kind})" for order, kind in sorted(groups, reverse=True))
    size = f"the transition monoid has {len(elements):,} element{'s' * (len(elements) > 1)}"
    return f"{size}, with groups of order {listed}" if groups else f"{size}, and is aperiodic"
