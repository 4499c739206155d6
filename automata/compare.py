"""Comparing two machines: Hopcroft and Karp's near-linear search for a difference, and isomorphism."""

from collections.abc import Sequence
from dataclasses import replace

from cachestate.automata.errors import Error
from cachestate.automata.machine import Automaton, Word


def reordered(automaton: Automaton, alphabet: Sequence[str]) -> Automaton:
    """The same machine with its symbols in the order of `alphabet`."""
    if tuple(alphabet) == automaton.alphabet:
        return automaton
    if set(alphabet) != set(automaton.alphabet):
        odd = sorted(set(alphabet) ^ set(automaton.alphabet))
        raise Error(f"the two alphabets differ: only one of them holds {', '.join(map(repr, odd[:10]))}")
    numbers = {symbol: number for number, symbol in enumerate(automaton.alphabet)}
    delta = [[row[numbers[symbol]] for symbol in alphabet] for row in automaton.delta]
    return Automaton(alphabet, delta, automaton.labels, automaton.start)


def _comparable(left: Automaton, right: Automaton) -> tuple[Automaton, Automaton]:
    """If either side leaves the empty word open, both do."""
    right = reordered(right, left.alphabet)
    if None not in left.labels and None not in right.labels:
        return left, right
    return opened(left), opened(right)


def opened(machine: Automaton) -> Automaton:
    """The same machine with no label for the empty word."""
    if None in machine.labels:
        return machine
    delta = [*machine.delta, machine.delta[machine.start]]
    return Automaton(machine.alphabet, delta, [*machine.labels, None], machine.states)


def counterexample(left: Automaton, right: Automaton) -> Word | None:
    left, right = _comparable(left, right)
    leader = list(range(left.states + right.states))

    def find(state: int) -> int:
        while leader[state] != state:
            leader[state] = leader[leader[state]]
            state = leader[state]
        return state

    pairs = [(left.start, right.start, 0, "")]  # two states, the pair that they came from, and on which symbol
    for number, (ours, theirs, _, _) in enumerate(pairs):
        if left.labels[ours] != right.labels[theirs]:
            backwards = []
            while number:
                _, _, number, symbol = pairs[number]
                backwards.append(symbol)
            return tuple(reversed(backwards))
        one, other = find(ours), find(left.states + theirs)
        if one != other:
            leader[one] = other
            pairs += [(a, b, number, s) for a, b, s in zip(left.delta[ours], right.delta[theirs], left.alphabet)]
    return None


def distinguish(automaton: Automaton, state: int, other: int) -> Word | None:
    """A shortest continuation that two states label differently."""
    if automaton.labels[state] != automaton.labels[other]:
        return ()
    return counterexample(replace(automaton, start=state), replace(automaton, start=other))


def isomorphic(left: Automaton, right: Automaton) -> bool:
    import networkx as nx

    from cachestate.automata.interop import to_networkx

    if set(left.alphabet) != set(right.alphabet):
        return False
    # An isomorphism must keep breadth-first numbers, so only the identity has to be tried.
    return nx.utils.graphs_equal(*(to_networkx(machine.minimal()) for machine in _comparable(left, right)))
