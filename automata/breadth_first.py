"""Breadth-first search over the states of a `Spec`: a machine that steps a batch of states, and has no table of them.

`allowed` says which symbols may follow each state, and `keys` gives a hashable value that identifies each.
"""

import numpy as np

from cachestate.automata.spec import Spec

CHUNK = 256  # states that are expanded at once, so that a search stops soon after it passes its limit
ILLEGAL = -1  # the target of a move that is not allowed


class BreadthFirstSearch:
    """Numbers a specification's states in the order of their distance from the start, and tabulates their moves.

    Attributes:
        levels: The states at each distance. Those of the last level have not been expanded yet.
        delta: [expanded state, symbol] The number of the next state, or `ILLEGAL` if the symbol is not allowed.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec, self.levels = spec, [spec.start_states(1)]
        self.delta = np.zeros((0, len(spec.alphabet)), np.int32)
        self._numbers = dict.fromkeys(spec.keys(self.levels[0]), 0)  # `keys` gives a hashable value for each state

    @property
    def states(self) -> np.ndarray:
        """All states that have been found, in the order of their numbers."""
        return np.concatenate(self.levels)

    def expand(self, max_states: float) -> bool:
        """Add a level. If that would give more than `max_states` states, return False; the search is then over."""
        spec, numbers, frontier = self.spec, self._numbers, self.levels[-1]
        found, delta = [], [self.delta]
        for states in np.split(frontier, range(CHUNK, len(frontier), CHUNK)):
            rows, symbols = spec.allowed(states).nonzero()
            targets = spec.step(states[rows], symbols) if len(rows) else states[:0]
            known = len(numbers)  # a state with this number or a higher one is new
            delta.append(np.full((len(states), len(spec.alphabet)), ILLEGAL, np.int32))
            delta[-1][rows, symbols] = [numbers.setdefault(key, len(numbers)) for key in spec.keys(targets)]
            if len(numbers) > max_states:
                return False
            distinct, first = np.unique(delta[-1][rows, symbols], return_index=True)
            found.append(targets[first[distinct >= known]])
        self.levels.append(np.concatenate(found))
        self.delta = np.vstack(delta)
        return True
