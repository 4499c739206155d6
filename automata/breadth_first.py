"""Breadth-first search that builds a transition table for a `Spec`.

A `Spec` (specification) is a deterministic machine that is given by a step function, and may have infinitely many
states. A batch of its states is an array with one row for each state.
"""

import numpy as np

from cachestate.automata.spec import Spec

CHUNK = 256  # states that are expanded at once, so that a search stops soon after it passes its limit
ILLEGAL = -1  # the table entry for a symbol that the specification does not allow in that state


class BreadthFirstSearch:
    """Numbers a specification's states in the order of their distance from the start, and lists their transitions.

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
        """Expand the last level, add its new successors as the next level, and return True.

        If that would give more than `max_states` states, return False instead. The search cannot be continued then.
        """
        spec, numbers, frontier = self.spec, self._numbers, self.levels[-1]
        found, delta = [], [self.delta]
        for states in np.split(frontier, range(CHUNK, len(frontier), CHUNK)):
            rows, symbols = spec.allowed(states).nonzero()  # each pair of a state and a symbol that may follow it
            targets = spec.step(states[rows], symbols) if len(rows) else states[:0]
            known = len(numbers)  # a state with this number or a higher one is new
            delta.append(np.full((len(states), len(spec.alphabet)), ILLEGAL, np.int32))
            delta[-1][rows, symbols] = [numbers.setdefault(key, len(numbers)) for key in spec.keys(targets)]
            if len(numbers) > max_states:
                return False
            distinct, first = np.unique(delta[-1][rows, symbols], return_index=True)
            found.append(targets[first[distinct >= known]])  # each new state once, in the order of their numbers
        self.levels.append(np.concatenate(found))
        self.delta = np.vstack(delta)
        return True
