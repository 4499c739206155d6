"""State equivalence in a Moore machine, by Hopcroft's partition refinement in O(symbols * states * log states)."""

from collections import defaultdict
from collections.abc import Hashable, Sequence


def equivalent_states(delta: Sequence[Sequence[int]], labels: Sequence[Hashable]) -> list[int]:
    """Return for each state the lowest-numbered state that gives the same label after every word.

    Args:
        delta: The transition table [state][symbol].
        labels: Each state's output, or label.
    """
    # [symbol][target] the states that go to `target` on that symbol
    predecessors: list[dict[int, list[int]]] = [defaultdict(list) for _ in delta[0]]
    for state, row in enumerate(delta):
        for by_target, target in zip(predecessors, row):
            by_target[target].append(state)

    numbers: dict[Hashable, int] = {}
    block_of = [numbers.setdefault(label, len(numbers)) for label in labels]
    blocks: list[set[int]] = [set() for _ in numbers]
    for state, block in enumerate(block_of):
        blocks[block].add(state)

    worklist = list(range(len(blocks)))
    while worklist:
        splitter = list(blocks[worklist.pop()])
        for by_target in predecessors:
            entering = defaultdict(list)
            for target in splitter:
                for state in by_target.get(target, ()):
                    entering[block_of[state]].append(state)
            for block, inside in entering.items():
                if len(inside) == len(blocks[block]):
                    continue
                smaller = set(inside) if 2 * len(inside) <= len(blocks[block]) else blocks[block].difference(inside)
                blocks[block] -= smaller
                for state in smaller:
                    block_of[state] = len(blocks)
                worklist.append(len(blocks))
                blocks.append(smaller)

    first = [min(block) for block in blocks]
    return [first[block] for block in block_of]
