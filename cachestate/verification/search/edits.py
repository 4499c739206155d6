"""Applies the edits that were drawn for a batch of words, in compiled loops.

A word is a row of symbols, which counts only up to its own length. Most edits only say from which position of the old
row each position of the new one is taken.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cachestate.util.jit import in_place, inner

LOOP_ODDS = 30  # a piece that leaves the automaton where it was is cut or repeated so many times as often as another
POINTS, RUN, CARRY, COPY, SPLICE, UNCHANGED = range(6)


class Resizing(NamedTuple):
    """[word, 1] each. One piece is cut out, or repeated as often as it takes. What followed the word still follows."""

    lengths: Tensor
    wanted: Tensor
    mark: Tensor  # from 0 to 1; it chooses the piece


class Change(NamedTuple):
    """[word, 1] each, or [word, point]. It alters no length. A symbol below 0 is the word's own at place -1 - it."""

    kind: Tensor
    lengths: Tensor
    first: Tensor
    end: Tensor  # of the piece that begins at `first`
    elsewhere: Tensor
    carried: Tensor  # how many symbols, with the sign of their way
    partner: Tensor  # the word that gives a splice its beginning
    run_symbol: Tensor
    points: Tensor  # how many of the following are used
    point_places: Tensor
    point_symbols: Tensor


def drawn(odds: Tensor, marks: Tensor) -> Tensor:
    """[row, mark] columns, in proportion to their odds [row, column] if the marks are uniform from 0 to 1."""
    running = odds.cumsum(1)
    marks = (marks * running[:, -1:]).to(running.dtype)
    return torch.searchsorted(running, marks, right=True).clamp_(max=odds.shape[1] - 1)


def edited(parents: Tensor, states: Tensor, resizing: Resizing, change: Change, width: int) -> Tensor:
    """Return the edited words [word, width] on the parents' device. `states` are the states along the parents."""
    resized, turned, words = np.empty((3, len(parents), width), np.int64)
    lengths, wanted, marks = (column.cpu().numpy().ravel() for column in resizing)
    _resize(parents.cpu().numpy(), states.cpu().numpy(), lengths, wanted, marks, resized)
    table, places, symbols = (part.cpu().numpy() for part in (torch.cat(change[:-2], 1), *change[-2:]))
    _change(resized, table, places, symbols, turned, words)
    return torch.from_numpy(words).to(parents.device)


@in_place
def _resize(
    parents: np.ndarray, states: np.ndarray, lengths: np.ndarray, wanted: np.ndarray, marks: np.ndarray, out: np.ndarray
) -> None:
    last = parents.shape[1] - 1
    for row in range(len(parents)):
        surplus = lengths[row] - wanted[row]
        size = max(min(abs(surplus), lengths[row]), 1)
        total = 0
        for place in range(lengths[row] - size + 1):
            total += LOOP_ODDS if states[row, place] == states[row, place + size] else 1
        first, running, mark = last, 0, marks[row] * np.float32(total)
        for place in range(lengths[row] - size + 1):
            running += LOOP_ODDS if states[row, place] == states[row, place + size] else 1
            if running > mark:
                first = place
                break
        for place in range(out.shape[1]):
            past = place - first
            offset = past if past < 0 else past % size if past < -surplus else past + surplus
            out[row, place] = parents[row, max(min(first + offset, last), 0)]


@in_place
def _change(
    words: np.ndarray, table: np.ndarray, places: np.ndarray, symbols: np.ndarray, turned: np.ndarray, out: np.ndarray
) -> None:
    """`table` [word, field] has the fields of `Change` that hold one number."""
    for row in range(len(words)):
        kind, length, first, end, elsewhere, carried, _, _, _ = table[row]
        for place in range(words.shape[1]):
            turned[row, place] = words[row, place]
        low, high = min(first, elsewhere), max(first, elsewhere) + 1
        for place in range(low, high if kind == CARRY else low):
            turned[row, place] = words[row, low + (place - low + carried) % (high - low)]
        for place in range(first, end if kind == COPY else first):
            turned[row, place] = words[row, (place + elsewhere - first) % length]
    for row in range(len(words)):
        kind, _, first, end, _, _, partner, run_symbol, points = table[row]
        for place in range(words.shape[1]):
            out[row, place] = turned[partner if kind == SPLICE and place < first else row, place]
        for place in range(first, end if kind == RUN else first):
            out[row, place] = _symbol(turned, row, run_symbol)
        used = min(points, places.shape[1]) if kind == POINTS else 0
        for point in range(used):
            out[row, places[row, point]] = 0
        for point in range(used):  # where two points fall on one place, the higher symbol wins
            place = places[row, point]
            out[row, place] = max(out[row, place], _symbol(turned, row, symbols[row, point]))


@inner
def _symbol(words: np.ndarray, row: int, symbol: int) -> int:
    return symbol if symbol >= 0 else words[row, -1 - symbol]
