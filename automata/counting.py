"""Counting an automaton's live words, those that never enter its rejecting sink, by dynamic programming.

With the counts, a caller can tell what testing every word would cost, and find the n-th word without listing them all.
`Moves` is the automaton as arrays: its transitions `delta` [state, symbol], `start`, and `live` [state], which is False
for the sink.
"""

import numpy as np

from cachestate.automata.viterbi import Moves
from cachestate.util.arrays import FloatArray

MAX_EXACT_COUNT = 2.0**53  # up to here a float64 counts exactly


def count_by_end_state(moves: Moves, length: int, limit: float = MAX_EXACT_COUNT) -> FloatArray:
    """Count the live words [length + 1, state] of each length that end in each state.

    The rows stop before the length at which the total count of non-empty words would exceed `limit`.
    """
    states, symbols = moves.delta.shape
    rows = [1.0 * (np.arange(states) == moves.start) * moves.live]
    total = 0.0
    while len(rows) <= length:
        row = np.bincount(moves.delta.ravel(), rows[-1].repeat(symbols), states) * moves.live
        total += row.sum()
        if total > limit:
            break
        rows.append(row)
    return np.array(rows)


def count_by_start_state(moves: Moves, length: int, limit: float) -> FloatArray:
    """Count the live continuations [length + 1, state] of each length from each state, capped at `limit`."""
    rows = [1.0 * moves.live]
    for _ in range(length):
        rows.append(rows[-1][moves.delta].sum(1).clip(max=limit) * moves.live)
    return np.array(rows)
