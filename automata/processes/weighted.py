"""The immutable weighted automaton, with one matrix for each symbol, and its belief filter.

The automaton defines a stochastic process. The probability that its output begins with the word a1 ... an is
`initial @ M[a1] @ ... @ M[an] @ final`, where M[a] is the matrix of the symbol a. The library's public class
`Weighted`, in `machine.py`, builds on `WeightedAutomaton`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cachestate.automata.moore import MAX_MOVES, SUM_TOLERANCE, Word, check_alphabet, format_word, symbol_numbers
from cachestate.automata.processes.process import ZERO_PROBABILITY, Process, normalised
from cachestate.util.arrays import FloatArray
from cachestate.util.errors import Error, LimitError

MIN_PROBABILITY = -0.01  # a learned machine may give an impossible word a probability between this and 0
# The check for negative probabilities tries all words of each length in turn, within these two limits.
MAX_CHECKED_FLOATS = 100_000  # in the state vectors of all words of one length
MAX_CHECKED_LENGTH = 12


def check_size(symbols: int, states: int) -> None:
    """Raise `LimitError` if the matrices of such an automaton would have more than `MAX_MOVES` entries in all."""
    if symbols * states**2 > MAX_MOVES:
        raise LimitError(f"the matrices of {states:,} states would have more than {MAX_MOVES:,} entries, the limit")


@dataclass(frozen=True, eq=False, repr=False)
class WeightedAutomaton:
    """A weighted automaton, validated when it is made. `matrices[i]` is the matrix of `alphabet[i]`."""

    alphabet: Sequence[str]
    initial: FloatArray  # [state]
    matrices: FloatArray  # [symbol, state, state]
    final: FloatArray  # [state]

    def __post_init__(self) -> None:
        object.__setattr__(self, "alphabet", tuple(map(str, self.alphabet)))
        check_alphabet(self.alphabet)
        for name in ("initial", "matrices", "final"):
            object.__setattr__(self, name, _frozen_array(name, getattr(self, name)))
        states, symbols = self.initial.size, len(self.alphabet)
        for name, shape in ("initial", (states,)), ("matrices", (symbols, states, states)), ("final", (states,)):
            if (given := getattr(self, name).shape) != shape or not states:
                raise Error(f'"{name}" has the shape {list(given)}, and must have {list(shape)}')
        self._check_signs()
        self._check_sums()

    def _check_sums(self) -> None:
        """Raise unless, up to rounding, the empty word has probability 1 and next-symbol probabilities sum to 1."""
        if not abs((total := self.initial @ self.final) - 1) <= SUM_TOLERANCE:
            raise Error(f"the probabilities of the start (initial @ final) sum to {total:.4g}, not to 1")
        sums = self._symbol_weights.sum(1)
        # The condition is that the sum of M[a] @ final over all symbols a is `final`. A NaN fails it too.
        for state in np.flatnonzero(~(np.abs(sums - self.final) <= SUM_TOLERANCE * np.abs(self.final).max())):
            raise Error(
                f"the probabilities out of state {state} sum to {sums[state]:.4g}, not to {self.final[state]:.4g}"
            )

    def _check_signs(self) -> None:
        """Raise if a short word's probability is below `MIN_PROBABILITY`. Checking all words is undecidable."""
        words: list[Word] = [()]
        vectors = self.initial[None]
        for _ in range(0 if self.is_markov else MAX_CHECKED_LENGTH):
            words = [(*word, symbol) for word in words for symbol in self.alphabet]
            vectors = np.einsum("wi,aij->waj", vectors, self.matrices).reshape(len(words), -1)
            if (lowest := (probabilities := vectors @ self.final).min()) < MIN_PROBABILITY:
                raise Error(
                    f"the word {format_word(words[probabilities.argmin()])} has a negative probability, {lowest:.4g}"
                )
            if vectors.size * len(self.alphabet) > MAX_CHECKED_FLOATS:
                break

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.states} states, {len(self.alphabet)} symbols)"

    @property
    def states(self) -> int:
        """The number of states."""
        return len(self.initial)

    @property
    def is_markov(self) -> bool:
        """Whether no entry is negative, which makes it a hidden Markov model."""
        return all(part.min() >= 0 for part in (self.initial, self.matrices, self.final))

    def probability(self, word: Iterable[object]) -> float:
        """Compute the probability that the process begins with a word.

        Args:
            word: A sequence of symbols, which are compared as strings. A string is read one character at a time.

        Returns:
            The product `initial @ M[a1] @ ... @ M[an] @ final`.

        Raises:
            Error: If a symbol is not in the alphabet.
        """
        vector = self.initial
        for symbol in symbol_numbers(self.alphabet, word):
            vector = vector @ self.matrices[symbol]
        return float(vector @ self.final)

    @cached_property
    def _symbol_weights(self) -> FloatArray:
        """The matrix [state, symbol] that maps a state vector to the next symbol's unnormalised probabilities."""
        return (self.matrices @ self.final).T


@dataclass(frozen=True)
class BeliefFilter(Process):
    """A weighted automaton as a `Process`, which steps a batch of states and predicts the next symbol from each.

    This is forward filtering. The filter's state is a *belief*: the vector `initial @ M[a1] @ ... @ M[an]` after a
    prefix, scaled so that `belief @ final` is 1. For a hidden Markov model, that is the posterior over hidden states. A
    symbol of probability 0 leaves the belief unchanged.
    """

    machine: WeightedAutomaton

    @cached_property
    def alphabet(self) -> Sequence[str]:  # type: ignore[override]
        return self.machine.alphabet

    def start_states(self, count: int) -> FloatArray:
        return np.tile(self.machine.initial / (self.machine.initial @ self.machine.final), (count, 1))

    def probabilities(self, states: FloatArray) -> FloatArray:
        """Return the probability [row, symbol] that each symbol comes next. A negative one counts as 0."""
        probabilities = states @ self.machine._symbol_weights
        return normalised(np.where(probabilities > ZERO_PROBABILITY, probabilities, 0))

    def step(self, states: FloatArray, symbols: np.ndarray) -> FloatArray:
        moved = np.empty_like(states)
        for symbol in np.unique(symbols):
            moved[symbols == symbol] = states[symbols == symbol] @ self.machine.matrices[symbol]
        total = (moved @ self.machine.final)[:, None]
        return np.divide(moved, total, out=states.copy(), where=total > ZERO_PROBABILITY)


def _frozen_array(name: str, values: object) -> FloatArray:
    """Convert the field `name` to a read-only array of finite floats, or raise."""
    try:
        array = np.array(values)
    except ValueError as error:
        raise Error(f'the rows of "{name}" are not all of one length') from error
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise Error(f'"{name}" must hold only finite numbers')
    array = array.astype(float)
    array.flags.writeable = False
    return array
