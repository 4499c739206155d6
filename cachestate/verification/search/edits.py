"""Applies mutations to a batch of words, in the search for one on which a model and an automaton differ.

A word is stored in a row of fixed width, of which only the symbols up to its length count. It is first resized, by
cutting or repeating a segment, and then gets at most one edit that keeps its length. `mutation.py` draws the random
parameters of both.

The decorators `in_place` and `inner` compile a function with numba.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cachestate.util.jit import in_place, inner

LOOP_ODDS = 30  # a segment that is a loop of the automaton is this many times as likely to be cut or repeated
# The kinds of edit: replace single symbols; fill a segment with one symbol; rotate a segment, which moves symbols from
# one end of it to the other; overwrite a segment with another; take the beginning of another word; do nothing.
POINTS, RUN, ROTATE, COPY, SPLICE, UNCHANGED = range(6)


class Resizing(NamedTuple):
    """Parameters [word, 1] for cutting one segment, or repeating it until the word has the wanted length.

    The unused symbols that follow the word in its row move together with the word's end.
    """

    lengths: Tensor  # before resizing
    wanted: Tensor  # the lengths after it
    uniform: Tensor  # random, from 0 to 1; it chooses the segment


class Change(NamedTuple):
    """Parameters [word, 1] of the edits that keep a word's length. The last two are [word, replaced symbol].

    In `run_symbol` and `point_symbols`, a negative s stands for the word's own symbol at position -1 - s.
    """

    kind: Tensor  # `POINTS`, `RUN` and so on
    lengths: Tensor  # of the resized words
    first: Tensor  # where the segment begins, or where the beginning that a splice takes ends
    end: Tensor  # where a filled or overwritten segment ends, exclusive
    elsewhere: Tensor  # where the source of a copy begins; a rotated segment lies between here and `first`, inclusive
    rotation: Tensor  # by how many symbols that segment is rotated; the sign is the direction
    partner: Tensor  # the row of the word whose beginning a splice takes
    run_symbol: Tensor  # the symbol that fills the segment
    points: Tensor  # how many single symbols are replaced, from the two fields below
    point_positions: Tensor
    point_symbols: Tensor


def drawn(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Sample column indices [row, sample] in proportion to `weights` [row, column], by inverting their CDF.

    `uniforms` [row, sample] are uniform random numbers from 0 to 1.
    """
    cumulative = weights.cumsum(1)
    uniforms = (uniforms * cumulative[:, -1:]).to(cumulative.dtype)
    return torch.searchsorted(cumulative, uniforms, right=True).clamp_(max=weights.shape[1] - 1)


def edited(parents: Tensor, states: Tensor, resizing: Resizing, change: Change, width: int) -> Tensor:
    """Return the edited words [word, width] on the parents' device.

    `parents` [word, position] are the words to edit, and `states` [word, position + 1] the automaton's state after each
    of their prefixes. A segment is a loop if it begins and ends in the same state.
    """
    resized, moved, words = np.empty((3, len(parents), width), np.int64)
    lengths, wanted, uniforms = (column.cpu().numpy().ravel() for column in resizing)
    _resize(parents.cpu().numpy(), states.cpu().numpy(), lengths, wanted, uniforms, resized)
    table, positions, symbols = (part.cpu().numpy() for part in (torch.cat(change[:-2], 1), *change[-2:]))
    _change(resized, table, positions, symbols, moved, words)
    return torch.from_numpy(words).to(parents.device)


@in_place
def _resize(
    parents: np.ndarray,
    states: np.ndarray,
    lengths: np.ndarray,
    wanted: np.ndarray,
    uniforms: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the resized words to `out`. The other arguments are those of `edited`, and the fields of `Resizing`."""
    last = parents.shape[1] - 1
    for row in range(len(parents)):
        surplus = lengths[row] - wanted[row]
        size = max(min(abs(surplus), lengths[row]), 1)
        # Draw where the segment of that size begins (`first`), with higher odds for loops.
        total = 0
        for position in range(lengths[row] - size + 1):
            total += LOOP_ODDS if states[row, position] == states[row, position + size] else 1
        first, running, uniform = last, 0, uniforms[row] * np.float32(total)
        for position in range(lengths[row] - size + 1):
            running += LOOP_ODDS if states[row, position] == states[row, position + size] else 1
            if running > uniform:
                first = position
                break
        for position in range(out.shape[1]):
            past = position - first
            # Before the segment, nothing moves. Then come its repeats, if the word grows, and then the shifted rest.
            offset = past if past < 0 else past % size if past < -surplus else past + surplus
            out[row, position] = parents[row, max(min(first + offset, last), 0)]


@in_place
def _change(
    words: np.ndarray, table: np.ndarray, positions: np.ndarray, symbols: np.ndarray, moved: np.ndarray, out: np.ndarray
) -> None:
    """Write the edited words to `out`, using `moved` for the words after rotations and copies.

    `table` [word, field] has the fields of `Change` except the last two, which are `positions` and `symbols`.
    """
    for row in range(len(words)):
        kind, length, first, end, elsewhere, rotation, _, _, _ = table[row]
        for position in range(words.shape[1]):
            moved[row, position] = words[row, position]
        low, high = min(first, elsewhere), max(first, elsewhere) + 1
        for position in range(low, high if kind == ROTATE else low):
            moved[row, position] = words[row, low + (position - low + rotation) % (high - low)]
        for position in range(first, end if kind == COPY else first):
            moved[row, position] = words[row, (position + elsewhere - first) % length]
    for row in range(len(words)):
        kind, _, first, end, _, _, partner, run_symbol, points = table[row]
        for position in range(words.shape[1]):
            out[row, position] = moved[partner if kind == SPLICE and position < first else row, position]
        for position in range(first, end if kind == RUN else first):
            out[row, position] = _symbol(moved, row, run_symbol)
        used = min(points, positions.shape[1]) if kind == POINTS else 0
        for point in range(used):
            out[row, positions[row, point]] = 0
        for point in range(used):  # where two points fall on one position, the higher symbol wins
            position = positions[row, point]
            out[row, position] = max(out[row, position], _symbol(moved, row, symbols[row, point]))


@inner
def _symbol(words: np.ndarray, row: int, symbol: int) -> int:
    """Return the symbol itself or, if it is negative, the word's symbol at position -1 - `symbol`."""
    return symbol if symbol >= 0 else words[row, -1 - symbol]
