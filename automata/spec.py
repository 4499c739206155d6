"""The `Spec` protocol: what a model is verified against.

A specification is a deterministic machine that is stepped in batches. It need not have finitely many states, and it
need not be able to list them. Testing a model on sampled or searched words only steps it. Testing on all words up to a
length lists the states that those words reach. Only a proof from the model's weights needs the whole transition table.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from cachestate.automata.moore import Moore
from cachestate.util.arrays import BoolArray, IntArray


@dataclass(frozen=True)
class Trace:
    """A specification's states and labels after every prefix of a batch of words."""

    states: np.ndarray  # [word, length + 1] a non-negative integer for each state; equal states get equal integers
    label_indices: np.ndarray  # [word, length + 1] into `labels`
    labels: Sequence[str | None]  # the distinct labels; None means that any label is right


class Spec(ABC):
    """A machine that says which label each word should get.

    States are the rows of a numeric array, in any representation that gives equal states equal rows. Symbols are
    indices into `alphabet`, which must list them in the order that the model under test uses.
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
            hashes[rows, position] = [crc32(state.tobytes()) for state in states]
            indices[rows, position] = [labels.setdefault(label, len(labels)) for label in self.label(states)]
            if position < length:
                goes_on = self.allowed(states)[np.arange(len(rows)), words[rows, position]]
                if not len(rows := rows[goes_on]):
                    break
                states = self.step(states[goes_on], words[rows, position])
        return Trace(hashes, indices, list(labels))
