"""Long words in short form, as *runs*: blocks of symbols, each with the number of times that it is repeated."""

from collections.abc import Callable, Sequence
from itertools import chain, groupby

import numpy as np

from cachestate.automata.moore import Word, format_word

Runs = tuple[tuple[Word, int], ...]

MAX_WRITTEN = 1_000_000  # symbols; a longer word is kept only as its runs
MAX_BLOCK = 8  # the longest block that is looked for in a word
MIN_COVERED = 8  # a repetition of fewer symbols is no easier to read as a run
MAX_PLAIN = 64  # a word of up to this many symbols is printed in full


def length_of(runs: Runs) -> int:
    """Return the number of symbols in the word."""
    return sum(len(block) * times for block, times in runs)


def word_of(runs: Runs) -> Word:
    """Return the word, written out."""
    return tuple(chain.from_iterable(block * times for block, times in runs))


def runs_of(word: Sequence[str]) -> Runs:
    """Return runs of the word, by taking at each position the repetition that covers the most symbols."""
    symbols, runs, start = np.array(word, object), [], 0
    # [block size - 1] the positions whose symbol differs from the one a block later, and then the last possible one
    breaks = [
        np.append(np.flatnonzero(symbols[:-size] != symbols[size:]), len(word) - size)
        for size in range(1, MAX_BLOCK + 1)
    ]
    while start < len(word):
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
    """Return the word as text, such as "1 (0)^26475". A short word is written out. `as_typed` spells a symbol."""
    if length_of(runs) <= MAX_PLAIN:
        runs = ((word_of(runs), 1),)
    blocks = ((format_word([*map(as_typed, block)]), times) for block, times in runs)
    return " ".join(text if times == 1 else f"({text})^{times}" for text, times in blocks)
