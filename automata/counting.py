"""Counting an automaton's live words, and spelling the n-th of them, so that no list of them is ever kept."""

import numpy as np

from cachestate.automata.viterbi import Moves
from cachestate.util.arrays import FloatArray

MOST_WORDS = 2.0**53  # up to here a float64 counts exactly


def count_by_end_state(moves: Moves, length: int, most: float = MOST_WORDS) -> FloatArray:
    """[length + 1, state] how many live words end there. The table ends early where all of them pass `most`."""
    states, symbols = moves.delta.shape
    rows = [1.0 * (np.arange(states) == moves.start) * moves.live]
    total = 0.0
    while len(rows) <= length:
        row = np.bincount(moves.delta.ravel(), rows[-1].repeat(symbols), states) * moves.live
        total += row.sum()
        if total > most:
            break
        rows.append(row)
    return np.array(rows)


def count_by_start_state(moves: Moves, length: int, most: float) -> FloatArray:
    """[length + 1, state] how many live continuations begin there, or `most` if that is less."""
    rows = [1.0 * moves.live]
    for _ in range(length):
        rows.append(rows[-1][moves.delta].sum(1).clip(max=most) * moves.live)
    return np.array(rows)
