"""The `Spec` protocol: what a model is verified against.

A specification is a deterministic machine that is stepped in batches. It need not have finitely many states, and it
need not be able to list them. Testing a model on sampled or searched words only steps it. Testing on all words up to a
length lists the states that those words reach. Only a proof from the model's weights needs the whole transition table.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from cachestate.automata.moore import Moore
from cachestate.util.arrays import BoolArray, IntArray


@dataclass(frozen=True)
class Trace:
    """A specification's states and labels after every prefix of a batch of words."""

    states: np.ndarray  # [word, length + 1] a non-negative integer for each state: its index, or else a hash of it
    label_indices: np.ndarray  # [word, length + 1] into `labels`
    labels: Sequence[str | None]  # None means that any label is right

    def compact(self) -> "Trace":
        """Return the trace with only the labels that occur in it, each listed once."""
        present, numbers = np.flatnonzero(np.bincount(self.label_indices.ravel())), np.zeros(len(self.labels), np.int64)
        labels: dict[str | None, int] = {}
        numbers[present] = [labels.setdefault(self.labels[index], len(labels)) for index in present.tolist()]
        return Trace(self.states, numbers[self.label_indices], list(labels))


class Spec(ABC):
    """A machine that says which label, or output, the model should give each word.

    States are the rows of an array. Unless `keys` is overridden, it must be numeric, and equal states must have equal
    rows. Symbols are indices into `alphabet`, which must list them in the order that the model under test uses.
    """

    alphabet: Sequence[str]

    @abstractmethod
    def start_states(self, count: int) -> np.ndarray:
        """Return `count` copies of the start state."""

    @abstractmethod
    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        """Return the state after one symbol for each row. After a symbol that is not allowed, any state will do."""

    @abstractmethod
    def label(self, states: np.ndarray) -> Sequence[str | None]:
        """Return each state's label, or None if the model may give words that end there any label."""

    def allowed(self, states: np.ndarray) -> BoolArray:
        """Return which symbols [row, symbol] may come next.

        The model is not tested on a word that takes any other symbol. The exception is a model whose label is the set
        of next symbols that it allows: it must then forbid the same symbols as the specification.
        """
        return np.ones((len(states), len(self.alphabet)), bool)

    def keys(self, states: np.ndarray) -> Sequence[Hashable]:
        """Return a hashable key for each state. Two keys are equal if and only if the states are."""
        return [state.tobytes() for state in states]

    def names(self, states: np.ndarray) -> Sequence[str]:
        """Return what the user calls each state."""
        return [str(state) for state in states]

    def work(self, count: int, length: int) -> float:
        """Estimate the work, in multiplications, of running the machine along `count` words of that length."""
        return 0.0

    def name_after(self, word: Sequence[int]) -> str | None:
        """Return the name of the state in which a word ends, or None if it takes a symbol that is not allowed."""
        states = self.start_states(1)
        for symbol in word:
            if not self.allowed(states)[0, symbol]:
                return None
            states = self.step(states, np.array([symbol]))
        return self.names(states)[0]

    @property
    def table(self) -> Moore | None:
        """The whole machine as an explicit finite automaton, or None if it is not given as one."""
        return None

    def trace(self, words: IntArray) -> Trace:
        """Run the machine along words [word, position]. Once a word takes a forbidden symbol, its labels are None."""
        count, length = words.shape
        hashes, indices = np.zeros((2, count, length + 1), np.int64)
        labels: dict[str | None, int] = {None: 0}
        rows, states = np.arange(count), self.start_states(count)
        for position in range(length + 1):
            hashes[rows, position] = [crc32(repr(key).encode()) for key in self.keys(states)]
            indices[rows, position] = [labels.setdefault(label, len(labels)) for label in self.label(states)]
            if position < length:
                goes_on = self.allowed(states)[np.arange(len(rows)), words[rows, position]]
                if not len(rows := rows[goes_on]):
                    break
                states = self.step(states[goes_on], words[rows, position])
        return Trace(hashes, indices, list(labels))
