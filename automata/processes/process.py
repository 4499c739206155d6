"""What the two kinds of machine have in common, so that they are drawn from, trained on and compared alike."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cachestate.automata.moore import DEAD, Moore
from cachestate.automata.spec import Spec
from cachestate.util.arrays import BoolArray, FloatArray, IntArray
from cachestate.util.errors import Error

NEVER = 1e-12  # a probability up to this is a rounded 0
END = "<eos>"  # the symbol with which a process that stops says so; it is then repeated for ever


class Process(Spec):
    """A specification that gives the probabilities of the next symbol instead of a label."""

    @abstractmethod
    def probabilities(self, states: np.ndarray) -> FloatArray:
        """Return the probability [row, symbol] that each symbol comes next."""

    def label(self, states: np.ndarray) -> Sequence[str | None]:
        return [None] * len(states)

    def allowed(self, states: np.ndarray) -> BoolArray:
        return self.probabilities(states) > 0


@dataclass(frozen=True, eq=False)
class Pdfa(Process):
    """An automaton with emissions, as arrays. The sink, and a start with no label, give each symbol an even chance."""

    alphabet: Sequence[str]
    delta: np.ndarray  # [state, symbol]
    start: int
    emissions: FloatArray  # [state, symbol]

    @staticmethod
    def of(automaton: Moore) -> Pdfa:
        even = [1.0] * len(automaton.alphabet)
        given = {None: even, DEAD: even} | dict(automaton.emissions or {})
        for label in automaton.labels:
            if label not in given or not automaton.emissions:
                raise Error(f"the automaton has no emissions for the label {label!r}")
        table = np.array([given[label] for label in automaton.labels], float)
        return Pdfa(automaton.alphabet, np.array(automaton.delta), automaton.start, normalised(table))

    def start_states(self, count: int) -> np.ndarray:
        return np.full(count, self.start)

    def probabilities(self, states: np.ndarray) -> FloatArray:
        return self.emissions[states]

    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        return self.delta[states, symbols]


def normalised(weights: FloatArray) -> FloatArray:
    """Along the last axis. Weights that are all 0 count as equal."""
    total = weights.sum(-1, keepdims=True)
    return np.divide(weights, total, out=np.full(weights.shape, 1 / weights.shape[-1]), where=total > 0)


def pruned(probabilities: FloatArray, threshold: float) -> FloatArray:
    """Symbols below the threshold are impossible, but never the likeliest."""
    least = np.minimum(threshold, probabilities.max(-1, keepdims=True))
    return normalised(np.where(probabilities >= least, probabilities, 0))


def total_variation(one: FloatArray, other: FloatArray) -> FloatArray:
    """Along the last axis."""
    apart = one - other
    return np.abs(apart, out=apart).sum(-1) / 2


def process_states(process: Process, words: IntArray) -> np.ndarray:
    """[word, length + 1, ...] after every prefix."""
    states = [process.start_states(len(words))]
    for symbols in words.T:
        states.append(process.step(states[-1], symbols))
    return np.stack(states, 1)


def probabilities_along(process: Process, words: IntArray) -> FloatArray:
    """[word, length + 1, symbol] after every prefix."""
    states = process_states(process, words)
    return process.probabilities(states.reshape(-1, *states.shape[2:])).reshape(*states.shape[:2], -1)
