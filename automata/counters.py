"""Finding a chain of cyclic counters with resets inside an automaton, from its congruences.

Work from the last counter back. A congruence is a counter's worth of state if every move acts on each of its
blocks as a constant or as a rotation. The quotient by it is what drives that counter, and is taken apart in turn.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from cachestate.util.errors import LimitError

MAX_WORK = 1_000_000  # moves looked at; the search is over pairs of states, and can backtrack
Delta = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Counter:
    """A state is a block, which is a state of the machine before this counter, and a value below `modulus`."""

    modulus: int
    members: list[list[int]]  # [block][value] state; a block of one state ignores the value
    actions: list[list[tuple[bool, int]]]  # [block][symbol] whether it resets; and the new value, or what it adds
    start_block: int
    start_value: int


def counter_chain(delta: Delta, start: int) -> list[Counter] | None:
    """The counters, the outermost first; None if the automaton is no such chain."""
    return _Search().chain(tuple(map(tuple, delta)), start)


class _Search:
    def __init__(self) -> None:
        self.work = 0
        self.failed: set[Delta] = set()

    def chain(self, delta: Delta, start: int) -> list[Counter] | None:
        if len(delta) == 1:
            return []
        tried = set()
        for pair in combinations(range(len(delta)), 2):
            if (block_of := self.congruence(delta, pair)) in tried:
                continue
            tried.add(block_of)
            if (counter := _as_counter(delta, block_of, start)) is None:
                continue
            quotient = tuple(tuple(block_of[target] for target in delta[block[0]]) for block in counter.members)
            if quotient not in self.failed and (outer := self.chain(quotient, block_of[start])) is not None:
                return [*outer, counter]
        self.failed.add(delta)
        return None

    def congruence(self, delta: Delta, pair: tuple[int, int]) -> tuple[int, ...]:
        """[state] its block in the least congruence that joins the pair."""
        leader, members, waiting = list(range(len(delta))), dict[int, list[int]](), [pair]
        for one, other in waiting:
            if leader[one] != leader[other]:
                small, large = sorted((leader[one], leader[other]), key=lambda state: len(members.get(state, ())))
                for state in (moved := members.pop(small, [small])):
                    leader[state] = large
                members.setdefault(large, [large]).extend(moved)
                waiting += zip(delta[one], delta[other])
        self.work += len(waiting) + len(delta) // 4
        if self.work > MAX_WORK:
            raise LimitError("the search for a chain of counters passed its limit")
        numbers: dict[int, int] = {}
        return tuple(numbers.setdefault(state, len(numbers)) for state in leader)


def _as_counter(delta: Delta, block_of: Sequence[int], start: int) -> Counter | None:
    blocks = defaultdict(list)
    for state, block in enumerate(block_of):
        blocks[block].append(state)
    members = list(blocks.values())
    modulus = max(map(len, members))
    placed: set[int] = set()
    for block in range(len(members)):
        if block not in placed and len(members[block]) > 1:
            if len(members[block]) < modulus or (ordered := _in_cyclic_order(delta, block_of, members[block])) is None:
                return None
            for other, states in ordered.items():
                members[other] = members[other] if other in placed else states
            placed |= set(ordered)
    value = {state: place for states in members for place, state in enumerate(states)}
    actions = []
    for states in members:
        row = []
        for targets in zip(*(delta[state] for state in states)):
            reset = len(set(targets)) == 1
            if not reset and any((value[t] - value[targets[0]]) % modulus != n for n, t in enumerate(targets)):
                return None
            row.append((reset and len(members[block_of[targets[0]]]) > 1, value[targets[0]]))
        actions.append(row)
    return Counter(modulus, members, actions, block_of[start], value[start])


def _in_cyclic_order(delta: Delta, block_of: Sequence[int], states: list[int]) -> dict[int, list[int]] | None:
    """Carry one block's order along the moves. If it comes back permuted, that permutation is the cycle."""
    order, found, cycle = {block_of[states[0]]: states}, [block_of[states[0]]], list(range(len(states)))
    for block in found:
        for targets in zip(*(delta[state] for state in order[block])):
            if len(set(targets)) == len(states):
                if (reached := block_of[targets[0]]) not in order:
                    order[reached] = list(targets)
                    found.append(reached)
                elif not set(targets) <= set(order[reached]):
                    return None
                elif list(targets) != order[reached]:
                    turn, orbit = [order[reached].index(target) for target in targets], [0]
                    while turn[orbit[-1]]:
                        orbit.append(turn[orbit[-1]])
                    cycle = orbit if len(orbit) == len(states) else cycle
    return {block: [listed[place] for place in cycle] for block, listed in order.items()}
