"""The `Process` protocol for stochastic processes over symbols, and helpers for next-symbol distributions.

Probabilistic deterministic automata (`Pdfa`) and weighted automata (`weighted.BeliefFilter`) both implement it, so that
they are sampled, trained on and compared by the same code. *Emissions* are the probabilities of the next symbol.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cachestate.automata.moore import DEAD, Moore
from cachestate.automata.spec import Spec
from cachestate.util.arrays import BoolArray, FloatArray, IntArray
from cachestate.util.errors import Error

ZERO_PROBABILITY = 1e-12  # a probability up to this is treated as a 0 with rounding error
END = "<eos>"  # a process that stops emits this symbol, and then repeats it for ever


class Process(Spec):
    """A machine that gives the probabilities of the next symbol instead of a label.

    A `Spec` is a deterministic machine that a model is verified against. Its `start_states` and `step` work on a batch
    of states, which are the rows of an array, and `allowed` says which symbols [row, symbol] may come next.
    """

    @abstractmethod
    def probabilities(self, states: np.ndarray) -> FloatArray:
        """Return the probability [row, symbol] that each symbol comes next."""

    def label(self, states: np.ndarray) -> Sequence[str | None]:
        return [None] * len(states)

    def allowed(self, states: np.ndarray) -> BoolArray:
        return self.probabilities(states) > 0


@dataclass(frozen=True, eq=False)
class Pdfa(Process):
    """A probabilistic deterministic finite automaton, as arrays."""

    alphabet: Sequence[str]
    delta: np.ndarray  # [state, symbol]
    start: int
    emissions: FloatArray  # [state, symbol] the probability that the symbol comes next

    @staticmethod
    def of(automaton: Moore) -> Pdfa:
        """Convert a Moore machine whose `emissions` map each state's label to the probabilities of the next symbol.

        The rejecting sink (labelled `DEAD`) and states without a label need no entry, and by default emit uniformly.
        """
        uniform = [1.0] * len(automaton.alphabet)
        by_label = {None: uniform, DEAD: uniform} | dict(automaton.emissions or {})
        for label in automaton.labels:
            if label not in by_label or not automaton.emissions:
                raise Error(f"the automaton has no emissions for the label {label!r}")
        table = np.array([by_label[label] for label in automaton.labels], float)
        return Pdfa(automaton.alphabet, np.array(automaton.delta), automaton.start, normalised(table))

    def start_states(self, count: int) -> np.ndarray:
        return np.full(count, self.start)

    def probabilities(self, states: np.ndarray) -> FloatArray:
        return self.emissions[states]

    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        return self.delta[states, symbols]


def normalised(weights: FloatArray) -> FloatArray:
    """Scale the weights to sum to 1 along the last axis. Weights that are all 0 become uniform."""
    total = weights.sum(-1, keepdims=True)
    return np.divide(weights, total, out=np.full(weights.shape, 1 / weights.shape[-1]), where=total > 0)


def pruned(probabilities: FloatArray, threshold: float) -> FloatArray:
    """Set probabilities below `threshold` to 0 and renormalise along the last axis. The largest is always kept."""
    cutoff = np.minimum(threshold, probabilities.max(-1, keepdims=True))
    return normalised(np.where(probabilities >= cutoff, probabilities, 0))


def total_variation(one: FloatArray, other: FloatArray) -> FloatArray:
    """Return the total variation distance between distributions along the last axis."""
    difference = one - other
    return np.abs(difference, out=difference).sum(-1) / 2


def process_states(process: Process, words: IntArray) -> np.ndarray:
    """Return the state [word, length + 1, ...] after every prefix of the words."""
    states = [process.start_states(len(words))]
    for symbols in words.T:
        states.append(process.step(states[-1], symbols))
    return np.stack(states, 1)


def probabilities_along(process: Process, words: IntArray) -> FloatArray:
    """Return the next-symbol probabilities [word, length + 1, symbol] after every prefix of the words."""
    states = process_states(process, words)
    return process.probabilities(states.reshape(-1, *states.shape[2:])).reshape(*states.shape[:2], -1)
