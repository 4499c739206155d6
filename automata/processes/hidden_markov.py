"""Hidden Markov models from lists of moves, as files and other libraries give them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cachestate.automata.moore import ROUNDED
from cachestate.automata.processes.weighted import WeightedAutomaton, check_size
from cachestate.util.errors import Error


class Move(NamedTuple):
    source: Hashable
    symbol: str
    target: Hashable
    probability: float  # of this symbol and this target together


def check_distribution(probabilities: Iterable[float], whose: str) -> None:
    given = list(probabilities)
    for probability in given:
        if probability < 0:
            raise Error(f"{whose} has a negative probability, {probability:g}")
    if not abs(sum(given) - 1) <= ROUNDED:
        raise Error(f"the probabilities of {whose} sum to {sum(given):.4g}, not to 1")


def from_moves(alphabet: Sequence[str], starts: Mapping[Hashable, float], moves: Sequence[Move]) -> WeightedAutomaton:
    """Probabilities that miss 1 by their rounding are scaled to it."""
    check_distribution(starts.values(), "the start")
    leaving: dict[Hashable, list[float]] = {state: [] for state in (*starts, *(move.target for move in moves))}
    for move in moves:
        leaving.setdefault(move.source, []).append(move.probability)
    for state, probabilities in leaving.items():
        check_distribution(probabilities, f"state {state}")
    check_size(len(alphabet), len(leaving))

    number = {state: place for place, state in enumerate(leaving)}
    column = {symbol: place for place, symbol in enumerate(alphabet)}
    matrices = np.zeros((len(alphabet), len(number), len(number)))
    for move in moves:
        matrices[column[move.symbol], number[move.source], number[move.target]] += move.probability
    initial = np.array([starts.get(state, 0.0) for state in number])
    matrices /= matrices.sum((0, 2), keepdims=True)
    return WeightedAutomaton(alphabet, initial / initial.sum(), matrices, np.ones(len(number)))


def from_markov_chain(
    start: Hashable, outputs: Mapping[Hashable, str], moves: Sequence[tuple[Hashable, Hashable, float]]
) -> WeightedAutomaton:
    """As AALpy runs one: a step gives the output of the state that it enters, and a state without moves stays."""
    sources = {source for source, _, _ in moves}
    staying = [(state, state, 1.0) for state in outputs if state not in sources]
    steps = [Move(source, outputs[target], target, chance) for source, target, chance in (*moves, *staying)]
    return from_moves(sorted({step.symbol for step in steps}), {start: 1.0}, steps)
