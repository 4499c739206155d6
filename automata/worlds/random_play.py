"""Random play in a world, as a stochastic process to train a language model on."""

from collections.abc import Sequence

import numpy as np

from cachestate.automata.processes.process import END, Process, normalised
from cachestate.automata.spec import Spec
from cachestate.util.arrays import FloatArray


class RandomPlay(Process):
    """Chooses uniformly among the moves that the `rules` allow. Where there is none, it repeats the symbol `END`."""

    def __init__(self, rules: Spec) -> None:
        self.rules = rules
        self.alphabet: Sequence[str] = tuple(dict.fromkeys([*rules.alphabet, END]))

    def start_states(self, count: int) -> np.ndarray:
        return self.rules.start_states(count)

    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        # The rules of a world keep their state on an illegal move, and at the end every move is illegal.
        return self.rules.step(states, np.minimum(symbols, len(self.rules.alphabet) - 1))

    def probabilities(self, states: np.ndarray) -> FloatArray:
        weights = np.zeros((len(states), len(self.alphabet)))
        weights[:, : len(self.rules.alphabet)] = self.rules.allowed(states)
        weights[~weights.any(1), self.alphabet.index(END)] = 1
        return normalised(weights)
