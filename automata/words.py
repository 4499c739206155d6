"""Words as arrays of symbol indices: all words of one length, random words, and random walks."""

from collections.abc import Callable

import numpy as np

from cachestate.util.arrays import FloatArray, IntArray, ints

PERIODS = 1, 1, 1, 2, 3, 4  # the sizes of the blocks that `words_with_runs` repeats; half are single symbols


def all_words(symbols: int, length: int) -> IntArray:
    """Return every word [word, position] of that length over `symbols` symbols, in lexicographic order."""
    place_values = symbols ** np.arange(length - 1, -1, -1)
    return ints(np.arange(symbols**length)[:, None] // place_values % symbols)


def random_words(symbols: int, count: int, length: int, rng: np.random.Generator, skewed: bool = True) -> IntArray:
    """Draw words [word, position] that range from uniform ones to a single repeated symbol.

    A model's rounding errors and quirks are largest on unbalanced words, which uniform sampling hardly ever gives.
    So at each position, word i copies an earlier symbol with probability i / (count - 1). It copies the previous
    symbol, which makes runs. If `skewed`, words with odd i copy their first symbol instead, which skews the
    frequencies.
    """
    repeats = rng.random((count, length)) < np.linspace(0, 1, count)[:, None]
    source = np.where(repeats, 0, np.arange(length))  # [word, position] the position whose symbol is taken
    with_runs = slice(None, None, 2 if skewed else 1)
    source[with_runs] = np.maximum.accumulate(source[with_runs], axis=1)
    return ints(np.take_along_axis(rng.integers(symbols, size=(count, length)), source, 1))


def words_with_runs(symbols: int, count: int, length: int, rng: np.random.Generator) -> IntArray:
    """Draw words [word, position] that repeat a short block, then have a few random symbols, and then repeat another.

    Attention that must single out one symbol among many fails on such words first.
    """
    positions, cut = np.arange(length), rng.integers(length, size=(count, 1)) * rng.integers(2, size=(count, 1))
    periods = rng.choice(PERIODS, size=(2, count, 1))
    first, second = np.take_along_axis(rng.integers(symbols, size=(2, count, max(PERIODS))), positions % periods, 2)
    is_between = (cut <= positions) & (positions < cut + 1 + rng.integers(max(PERIODS), size=(count, 1)))
    runs = np.where(positions < cut, first, second)
    return ints(np.where(is_between, rng.integers(symbols, size=(count, length)), runs))


def choose(weights: FloatArray, rng: np.random.Generator) -> IntArray:
    """Draw one column for each row of `weights` [row, column], in proportion to the weights."""
    cumulative = weights.cumsum(1)
    return (cumulative > rng.random((len(weights), 1)) * cumulative[:, -1:]).argmax(1).astype(np.int32)


def random_walks(
    states: np.ndarray,
    step: Callable[[np.ndarray, np.ndarray], np.ndarray],
    weights: Callable[[np.ndarray, int], FloatArray],
    length: int,
    rng: np.random.Generator,
) -> IntArray:
    """Draw one word from each of a batch of states.

    Args:
        states: The start of each walk, one to a row.
        step: Maps states and one symbol for each to the next states.
        weights: Maps states and a position to the weight of each next symbol [row, symbol].
        length: The number of symbols to draw.
        rng: The source of randomness.
    """
    words = np.empty((len(states), length), np.int32)
    for position in range(length):
        words[:, position] = choose(weights(states, position), rng)
        states = step(states, words[:, position])
    return words
