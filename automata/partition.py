"""Hopcroft's partition refinement, in O(symbols * states * log states)."""

from collections import defaultdict
from collections.abc import Hashable, Sequence


def equivalent_states(delta: Sequence[Sequence[int]], labels: Sequence[Hashable]) -> list[int]:
    """For each state, the first state that no word tells apart from it."""
    sources: list[dict[int, list[int]]] = [defaultdict(list) for _ in delta[0]]
    for state, row in enumerate(delta):
        for into, target in zip(sources, row):
            into[target].append(state)

    numbers: dict[Hashable, int] = {}
    block_of = [numbers.setdefault(label, len(numbers)) for label in labels]
    blocks: list[set[int]] = [set() for _ in numbers]
    for state, block in enumerate(block_of):
        blocks[block].add(state)

    waiting = list(range(len(blocks)))
    while waiting:
        splitter = list(blocks[waiting.pop()])
        for into in sources:
            hit = defaultdict(list)
            for target in splitter:
                for state in into.get(target, ()):
                    hit[block_of[state]].append(state)
            for block, inside in hit.items():
                if len(inside) == len(blocks[block]):
                    continue
                smaller = set(inside) if 2 * len(inside) <= len(blocks[block]) else blocks[block].difference(inside)
                blocks[block] -= smaller
                for state in smaller:
                    block_of[state] = len(blocks)
                waiting.append(len(blocks))
                blocks.append(smaller)

    first = [min(block) for block in blocks]
    return [first[block] for block in block_of]
