"""The built-in stochastic processes, as hidden Markov models that start in their stationary distribution.

The command `cachestate zoo` lists them by their docstrings, so each is one phrase. A `Move` is a transition:
its source, the symbol that it emits, its target, and its probability.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from cachestate.automata.processes.hidden_markov import Move, from_moves
from cachestate.automata.processes.weighted import WeightedAutomaton


def rrxor() -> WeightedAutomaton:
    """two random bits and then their XOR, again and again (Shai et al. 2024)"""
    moves = [Move("first", str(bit), ("second", bit), 0.5) for bit in (0, 1)]
    moves += [Move(("second", one), str(bit), ("sum", one ^ bit), 0.5) for one, bit in product((0, 1), repeat=2)]
    moves += [Move(("sum", bit), str(bit), "first", 1.0) for bit in (0, 1)]
    return _stationary("01", moves)


def mess3() -> WeightedAutomaton:
    """3 hidden states that stay with probability 0.9, and emit their number with 0.85 (Marzen and Crutchfield 2017)"""
    switch, faithful = 0.05, 0.85  # the chances of moving to each other state, and of emitting the new state's number

    def transition(state: int, target: int) -> float:
        return 1 - 2 * switch if target == state else switch

    def emission(target: int, symbol: int) -> float:
        return faithful if symbol == target else (1 - faithful) / 2

    moves = [
        Move(state, str(symbol), target, transition(state, target) * emission(target, symbol))
        for state, target, symbol in product(range(3), repeat=3)
    ]
    return _stationary("012", moves)


def even() -> WeightedAutomaton:
    """ones come in runs of even length, and all else is a fair coin"""
    return _stationary("01", [Move("A", "0", "A", 0.5), Move("A", "1", "B", 0.5), Move("B", "1", "A", 1.0)])


def golden_mean() -> WeightedAutomaton:
    """a 1 is never followed by a 1, and all else is a fair coin"""
    return _stationary("01", [Move("A", "0", "A", 0.5), Move("A", "1", "B", 0.5), Move("B", "0", "A", 1.0)])


def _stationary(alphabet: Sequence[str], moves: Sequence[Move]) -> WeightedAutomaton:
    """Build a hidden Markov model that starts in its stationary distribution.

    With the transition matrix T, a distribution p with p T = p and a sum of 1 solves p (I - T + J) = j, where J and j
    are a matrix and a vector of ones. T is the sum of the symbols' `matrices`, and the `final` weights, all 1, are j.
    """
    machine = from_moves(alphabet, {moves[0].source: 1.0}, moves)
    system = np.eye(machine.states) - machine.matrices.sum(0) + 1
    return replace(machine, initial=np.linalg.solve(system.T, machine.final))


PROCESSES: dict[str, Callable[[], WeightedAutomaton]] = {
    build.__name__: build for build in (rrxor, mess3, even, golden_mean)
}
