"""Decomposition of an automaton into a cascade product of cyclic counters with resets.

In such a chain, each counter's update depends on the symbol and on the counters before it: it either adds a constant
modulo its size, or resets to a constant. This is a special case of the Krohn-Rhodes decomposition.

The search works from the last counter back, through congruences: partitions of the states into blocks such that each
symbol maps a block into a single block. A congruence yields a counter if every symbol acts on each block as a constant
or as a rotation. The quotient automaton, whose states are the blocks, stands for the counters before that one, and is
decomposed in turn.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from cachestate.util.errors import LimitError

MAX_WORK = 1_000_000  # about the most transitions that the search may examine, since it can backtrack
Delta = Sequence[Sequence[int]]  # a transition table [state][symbol]


@dataclass(frozen=True)
class Counter:
    """One counter of a chain.

    It splits a state into a *block*, which is the joint state of the earlier counters, and a value below `modulus`.
    """

    modulus: int
    members: list[list[int]]  # [block][value] state; a block of one state ignores the value
    actions: list[list[tuple[bool, int]]]  # [block][symbol] (True, new value) for a reset, or (False, increment)
    start_block: int  # the start state is members[start_block][start_value]
    start_value: int


def counter_chain(delta: Delta, start: int) -> list[Counter] | None:
    """Decompose an automaton with the transition table `delta` [state][symbol] into counters.

    Returns:
        The counters, each after those on which it depends, or None if no such chain is found.

    Raises:
        LimitError: If the search exceeds `MAX_WORK`.
    """
    return _Search().chain(tuple(map(tuple, delta)), start)


class _Search:
    """A backtracking search that remembers the automata that it failed to decompose."""

    def __init__(self) -> None:
        self.work = 0
        self.failed: set[Delta] = set()

    def chain(self, delta: Delta, start: int) -> list[Counter] | None:
        """Split off a last counter and decompose the quotient, trying the congruence that each pair of states gives."""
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
            if quotient not in self.failed and (earlier := self.chain(quotient, block_of[start])) is not None:
                return [*earlier, counter]
        self.failed.add(delta)
        return None

    def congruence(self, delta: Delta, pair: tuple[int, int]) -> tuple[int, ...]:
        """Return each state's block in the finest congruence that puts the pair in one block."""
        representative, members, queue = list(range(len(delta))), dict[int, list[int]](), [pair]
        for one, other in queue:
            if representative[one] != representative[other]:
                small, large = sorted(
                    (representative[one], representative[other]), key=lambda state: len(members.get(state, ()))
                )
                for state in (moved := members.pop(small, [small])):
                    representative[state] = large
                members.setdefault(large, [large]).extend(moved)
                queue += zip(delta[one], delta[other])
        self.work += len(queue) + len(delta) // 4
        if self.work > MAX_WORK:
            raise LimitError("the search for a chain of counters passed its limit")
        numbers: dict[int, int] = {}
        return tuple(numbers.setdefault(state, len(numbers)) for state in representative)


def _as_counter(delta: Delta, block_of: Sequence[int], start: int) -> Counter | None:
    """Return the counter that a congruence defines, or None if some symbol neither resets nor rotates a block."""
    blocks = defaultdict(list)
    for state, block in enumerate(block_of):
        blocks[block].append(state)
    members = list(blocks.values())
    modulus = max(map(len, members))
    ordered_blocks: set[int] = set()
    for block in range(len(members)):
        if block not in ordered_blocks and len(members[block]) > 1:
            if len(members[block]) < modulus or (ordered := _in_cyclic_order(delta, block_of, members[block])) is None:
                return None
            for other, states in ordered.items():
                members[other] = members[other] if other in ordered_blocks else states
            ordered_blocks |= set(ordered)
    value = {state: index for states in members for index, state in enumerate(states)}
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
    """Order the states of a block, and of the blocks that it maps onto, by counter value; or return None.

    The list `states` is mapped forward along the symbols that are one-to-one on it. If a block is reached again with
    its states permuted by a single cycle, that cycle gives the order of the values. The result maps blocks to their
    ordered states. It is None if two lists that reach one block do not hold the same states.
    """
    order, queue, cycle = {block_of[states[0]]: states}, [block_of[states[0]]], list(range(len(states)))
    for block in queue:
        for targets in zip(*(delta[state] for state in order[block])):
            if len(set(targets)) == len(states):
                if (reached := block_of[targets[0]]) not in order:
                    order[reached] = list(targets)
                    queue.append(reached)
                elif not set(targets) <= set(order[reached]):
                    return None
                elif list(targets) != order[reached]:
                    permutation, orbit = [order[reached].index(target) for target in targets], [0]
                    while permutation[orbit[-1]]:
                        orbit.append(permutation[orbit[-1]])
                    cycle = orbit if len(orbit) == len(states) else cycle
    return {block: [listed[index] for index in cycle] for block, listed in order.items()}
