"""Random play in a game, or any state machine with legal moves, as a stochastic process to train a model on."""

from collections.abc import Sequence

import numpy as np

from cachestate.automata.processes.process import END, Process, normalised
from cachestate.automata.spec import Spec
from cachestate.util.arrays import FloatArray


class RandomPlay(Process):
    """Chooses uniformly among the moves that the `rules` allow. Where there is none, it repeats the end symbol."""

    def __init__(self, rules: Spec) -> None:
        self.rules = rules
        self.alphabet: Sequence[str] = tuple(dict.fromkeys([*rules.alphabet, END]))

    def start_states(self, count: int) -> np.ndarray:
        return self.rules.start_states(count)

    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        # If the rules lack `END`, their last move stands in for it. That leaves the state unchanged, because `END`
        # comes only when every move is illegal, and the rules ignore an illegal move.
        return self.rules.step(states, np.minimum(symbols, len(self.rules.alphabet) - 1))

    def probabilities(self, states: np.ndarray) -> FloatArray:
        weights = np.zeros((len(states), len(self.alphabet)))
        weights[:, : len(self.rules.alphabet)] = self.rules.allowed(states)
        weights[~weights.any(1), self.alphabet.index(END)] = 1
        return normalised(weights)
