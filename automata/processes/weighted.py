"""The immutable weighted automaton: a matrix for each symbol, and what can be worked out from those alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cachestate.automata.moore import MAX_MOVES, ROUNDED, Word, check_alphabet, spell, symbol_numbers
from cachestate.automata.processes.process import NEVER, Process, normalised
from cachestate.util.arrays import FloatArray
from cachestate.util.errors import Error, LimitError

NEGATIVE = -0.01  # a fitted machine may give an impossible word a probability between this and 0
CHECKED_FLOATS = 100_000  # in the vectors of one length's words, whose signs are looked at
CHECKED_LENGTH = 12


def check_size(symbols: int, states: int) -> None:
    if symbols * states**2 > MAX_MOVES:
        raise LimitError(f"the matrices of {states:,} states would have more than {MAX_MOVES:,} entries, the limit")


@dataclass(frozen=True, eq=False, repr=False)
class WeightedAutomaton:
    """The fields are described at `Weighted`."""

    alphabet: Sequence[str]
    initial: FloatArray  # [state]
    matrices: FloatArray  # [symbol, state, state]
    final: FloatArray  # [state]

    def __post_init__(self) -> None:
        object.__setattr__(self, "alphabet", tuple(map(str, self.alphabet)))
        check_alphabet(self.alphabet)
        for name in ("initial", "matrices", "final"):
            object.__setattr__(self, name, _numbers(name, getattr(self, name)))
        states, symbols = self.initial.size, len(self.alphabet)
        for name, shape in ("initial", (states,)), ("matrices", (symbols, states, states)), ("final", (states,)):
            if (given := getattr(self, name).shape) != shape or not states:
                raise Error(f'"{name}" has the shape {list(given)}, and must have {list(shape)}')
        self._check_signs()
        self._check_sums()

    def _check_sums(self) -> None:
        if not abs((total := self.initial @ self.final) - 1) <= ROUNDED:
            raise Error(f"the probabilities of the start (initial @ final) sum to {total:.4g}, not to 1")
        sums = self._next.sum(1)
        for state in np.flatnonzero(~(np.abs(sums - self.final) <= ROUNDED * np.abs(self.final).max())):
            raise Error(
                f"the probabilities out of state {state} sum to {sums[state]:.4g}, not to {self.final[state]:.4g}"
            )

    def _check_signs(self) -> None:
        """Whether any word has a negative probability cannot be decided, so only short ones are looked at."""
        words: list[Word] = [()]
        vectors = self.initial[None]
        for _ in range(0 if self.is_markov else CHECKED_LENGTH):
            words = [(*word, symbol) for word in words for symbol in self.alphabet]
            vectors = np.einsum("wi,aij->waj", vectors, self.matrices).reshape(len(words), -1)
            if (least := (probabilities := vectors @ self.final).min()) < NEGATIVE:
                raise Error(f"the word {spell(words[probabilities.argmin()])} has a negative probability, {least:.4g}")
            if vectors.size * len(self.alphabet) > CHECKED_FLOATS:
                break

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.states} states, {len(self.alphabet)} symbols)"

    @property
    def states(self) -> int:
        """The number of states."""
        return len(self.initial)

    @property
    def is_markov(self) -> bool:
        """Whether it is a hidden Markov model, which has no negative entry."""
        return all(part.min() >= 0 for part in (self.initial, self.matrices, self.final))

    def probability(self, word: Iterable[object]) -> float:
        """That the process begins with this word."""
        vector = self.initial
        for symbol in symbol_numbers(self.alphabet, word):
            vector = vector @ self.matrices[symbol]
        return float(vector @ self.final)

    @cached_property
    def _next(self) -> FloatArray:
        """[state, symbol]"""
        return (self.matrices @ self.final).T


@dataclass(frozen=True)
class BeliefFilter(Process):
    """A weighted automaton as a `Process`. Its state is a *belief*: its vector, scaled to a probability of 1."""

    machine: WeightedAutomaton

    @cached_property
    def alphabet(self) -> Sequence[str]:  # type: ignore[override]
        return self.machine.alphabet

    def start_states(self, count: int) -> FloatArray:
        return np.tile(self.machine.initial / (self.machine.initial @ self.machine.final), (count, 1))

    def probabilities(self, states: FloatArray) -> FloatArray:
        """A negative one counts as 0."""
        probabilities = states @ self.machine._next
        return normalised(np.where(probabilities > NEVER, probabilities, 0))

    def step(self, states: FloatArray, symbols: np.ndarray) -> FloatArray:
        moved = np.empty_like(states)
        for symbol in np.unique(symbols):
            moved[symbols == symbol] = states[symbols == symbol] @ self.machine.matrices[symbol]
        total = (moved @ self.machine.final)[:, None]
        return np.divide(moved, total, out=states.copy(), where=total > NEVER)


def _numbers(name: str, given: object) -> FloatArray:
    try:
        array = np.array(given)
    except ValueError as error:
        raise Error(f'the rows of "{name}" are not all of one length') from error
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise Error(f'"{name}" must hold only finite numbers')
    array = array.astype(float)
    array.flags.writeable = False
    return array
