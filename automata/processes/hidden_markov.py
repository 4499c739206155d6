"""Building hidden Markov models from lists of transitions, which is how files and other libraries give them.

A model is held as a `WeightedAutomaton`: a start vector, one transition matrix for each symbol, and a final vector of
ones.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cachestate.automata.moore import SUM_TOLERANCE
from cachestate.automata.processes.weighted import WeightedAutomaton, check_size
from cachestate.util.errors import Error


class Move(NamedTuple):
    """A transition of a hidden Markov model, which emits a symbol."""

    source: Hashable
    symbol: str
    target: Hashable
    probability: float  # the joint probability of this symbol and target, given the source


def check_distribution(probabilities: Iterable[float], owner: str) -> None:
    """Raise unless the probabilities are non-negative and sum to about 1. `owner` says whose they are."""
    values = list(probabilities)
    for probability in values:
        if probability < 0:
            raise Error(f"{owner} has a negative probability, {probability:g}")
    if not abs(sum(values) - 1) <= SUM_TOLERANCE:
        raise Error(f"the probabilities of {owner} sum to {sum(values):.4g}, not to 1")


def from_moves(alphabet: Sequence[str], starts: Mapping[Hashable, float], moves: Sequence[Move]) -> WeightedAutomaton:
    """Build a hidden Markov model from its start probabilities and its transitions.

    Probabilities whose sum is within `SUM_TOLERANCE` of 1 are normalised, and any others raise an `Error`.
    """
    check_distribution(starts.values(), "the start")
    outgoing: dict[Hashable, list[float]] = {state: [] for state in (*starts, *(move.target for move in moves))}
    for move in moves:
        outgoing.setdefault(move.source, []).append(move.probability)
    for state, probabilities in outgoing.items():
        check_distribution(probabilities, f"state {state}")
    check_size(len(alphabet), len(outgoing))  # raises if the matrices would be too large

    number = {state: index for index, state in enumerate(outgoing)}
    column = {symbol: index for index, symbol in enumerate(alphabet)}
    matrices = np.zeros((len(alphabet), len(number), len(number)))
    for move in moves:
        matrices[column[move.symbol], number[move.source], number[move.target]] += move.probability
    initial = np.array([starts.get(state, 0.0) for state in number])
    matrices /= matrices.sum((0, 2), keepdims=True)
    return WeightedAutomaton(alphabet, initial / initial.sum(), matrices, np.ones(len(number)))


def from_markov_chain(
    start: Hashable, outputs: Mapping[Hashable, str], moves: Sequence[tuple[Hashable, Hashable, float]]
) -> WeightedAutomaton:
    """Build the hidden Markov model of a Markov chain with an output on each state.

    As in the automata learning library AALpy, a step emits the output of the state that it enters, and a state without
    transitions loops on itself. Each of `moves` is (source, target, probability).
    """
    sources = {source for source, _, _ in moves}
    self_loops = [(state, state, 1.0) for state in outputs if state not in sources]
    steps = [
        Move(source, outputs[target], target, probability) for source, target, probability in (*moves, *self_loops)
    ]
    return from_moves(sorted({step.symbol for step in steps}), {start: 1.0}, steps)
