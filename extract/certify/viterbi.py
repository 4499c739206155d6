"""The best path through an automaton unrolled in time, in length * states * symbols steps."""

import numpy as np

from cachestate.automata.levelled.rows import BoolArray, FloatArray, IntArray, compiled, ints
from cachestate.transformer.claims import Claims

PAD = 1e-9  # added to every ratio, so that rounding cannot leave a word just outside


def best_words(claims: Claims, scores: FloatArray, ends: IntArray) -> tuple[IntArray, FloatArray]:
    """For each row, the live word to `ends[row]` with the highest sum of `scores` [row, position, symbol], and
    that sum.
    """
    return _best_words(claims.delta, claims.live, claims.start, np.ascontiguousarray(scores, np.float64), ints(ends))


def highest_ratios(
    claims: Claims, weights: FloatArray, values: FloatArray, fixed: FloatArray, end: int
) -> tuple[IntArray, FloatArray]:
    """The highest weighted mean along any live word to `end`, for each row, by Dinkelbach's iteration.

    `weights` and `values` are [row, position, symbol], and a negative weight bars a symbol. `fixed` [row, 2] holds
    the weighted sum and the weight that every word has besides. Gives the words too; minus infinity if there are none.
    """
    rows, length, _ = weights.shape
    words, bounds = np.zeros((rows, length), np.int32), np.full(rows, -np.inf)
    waiting, level, place = np.arange(rows), np.zeros(rows), np.arange(length)
    while len(waiting):
        w, v = weights[waiting], values[waiting]
        found, sums = best_words(claims, np.where(w < 0, -np.inf, w * (v - level[:, None, None])), np.full(len(w), end))
        chosen = np.arange(len(w))[:, None], place, found
        ratio = ((w[chosen] * v[chosen]).sum(1) + fixed[waiting, 0]) / (w[chosen].sum(1) + fixed[waiting, 1])
        better = np.isfinite(sums) & (ratio > bounds[waiting])
        waiting, level = waiting[better], ratio[better] + PAD * (1 + np.abs(ratio[better]))
        words[waiting], bounds[waiting] = found[better], level
    return words, bounds


@compiled
def _best_words(
    delta: IntArray, live: BoolArray, start: int, scores: FloatArray, ends: IntArray
) -> tuple[IntArray, FloatArray]:
    rows, length, symbols = scores.shape
    words, sums = np.zeros((rows, length), np.int32), np.empty(rows)
    best, entry = np.empty((length + 1, len(delta))), np.zeros((length + 1, len(delta)), np.int32)
    for row in range(rows):
        best.fill(-np.inf)
        best[0, start] = 0
        for position in range(length):
            for state in range(len(delta)):
                for symbol in range(symbols if live[state] and best[position, state] > -np.inf else 0):
                    target, total = delta[state, symbol], best[position, state] + scores[row, position, symbol]
                    if total > best[position + 1, target]:
                        best[position + 1, target], entry[position + 1, target] = total, state * symbols + symbol
        state = ends[row]
        sums[row] = best[length, state]
        for position in range(length, 0, -1):
            state, words[row, position - 1] = divmod(entry[position, state], symbols)
    return words, sums
