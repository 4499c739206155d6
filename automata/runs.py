"""Run-length encoding of long words. A *run* is a pair of a block of symbols and the number of times it repeats."""

from collections.abc import Callable, Sequence
from itertools import chain, groupby

import numpy as np

from cachestate.automata.moore import Word, format_word

Runs = tuple[tuple[Word, int], ...]

MAX_WRITTEN = 1_000_000  # a word of more symbols than this is kept only as its runs, and is never written out
MAX_BLOCK = 8  # the most symbols in a repeated block that `runs_of` looks for
MIN_COVERED = 8  # a repetition that spans fewer symbols is left written out, since a run would be no easier to read
MAX_PLAIN = 64  # a word of up to this many symbols is printed in full


def length_of(runs: Runs) -> int:
    """Return the number of symbols in the word."""
    return sum(len(block) * times for block, times in runs)


def word_of(runs: Runs) -> Word:
    """Return the word, written out."""
    return tuple(chain.from_iterable(block * times for block, times in runs))


def runs_of(word: Sequence[str]) -> Runs:
    """Encode the word greedily from the left, by taking at each position the repetition that spans the most symbols."""
    symbols, runs, start = np.array(word, object), [], 0
    # For each block size, the positions i with word[i] != word[i + size], at which a repetition breaks off. The end of
    # the word counts as a last such position, len(word) - size.
    breaks = [
        np.append(np.flatnonzero(symbols[:-size] != symbols[size:]), len(word) - size)
        for size in range(1, MAX_BLOCK + 1)
    ]
    while start < len(word):
        # For each block size, how many whole copies of the block at `start` stand in a row.
        repeats = [
            (int(ends[np.searchsorted(ends, start)]) - start) // size + 1 if start + size <= len(word) else 0
            for size, ends in enumerate(breaks, 1)
        ]
        size, times = max(enumerate(repeats, 1), key=lambda run: run[0] * run[1] * (run[1] > 1))
        size, times = (size, times) if size * times >= MIN_COVERED and times > 1 else (1, 1)
        runs.append((tuple(word[start : start + size]), times))
        start += size * times
    return tidied(tuple(runs))


def tidied(runs: Runs) -> Runs:
    """Return the same word without empty runs, and with neighbouring blocks joined if neither is repeated."""
    groups = groupby((run for run in runs if run[0] and run[1]), lambda run: run[1] == 1)
    return tuple(run for is_single, group in groups for run in ([(word_of(tuple(group)), 1)] if is_single else group))


def format_runs(runs: Runs, as_typed: Callable[[str], str] = str) -> str:
    """Return the word as text, such as "1 (0)^26475", or in full if it is short. `as_typed` gives a symbol's text."""
    if length_of(runs) <= MAX_PLAIN:
        runs = ((word_of(runs), 1),)
    blocks = ((format_word([*map(as_typed, block)]), times) for block, times in runs)
    return " ".join(text if times == 1 else f"({text})^{times}" for text, times in blocks)
