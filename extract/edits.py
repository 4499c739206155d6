"""Applying to words the edits that were drawn for them: by tensors on a GPU, and by a loop on the CPU.

The two give the same words. A word is a row of symbols, which counts only up to its own length. Most edits only say
from which place of the old row each place of the new one is taken.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cachestate.base.loops import in_place, inner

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


def edited_by_tensors(parents: Tensor, states: Tensor, resizing: Resizing, change: Change, width: int) -> Tensor:
    """[word, width] `states` are those along the parents."""
    words = _turned(_resized(parents, states, resizing, width), change)
    place, kind = torch.arange(width, device=words.device), change.kind
    words = torch.where(place < change.first * (kind == SPLICE), words[change.partner[:, 0]], words)
    is_run = (place >= change.first) & (place < change.end) & (kind == RUN)
    words = torch.where(is_run, _spelt(words, change.run_symbol), words)

    is_used = torch.arange(change.point_places.shape[1], device=words.device) < change.points * (kind == POINTS)
    padded = torch.cat([words, words[:, :1]], 1)  # the points that are not used go to one more column
    places, symbols = change.point_places.where(is_used, width), _spelt(words, change.point_symbols)
    return padded.scatter_reduce_(1, places, symbols, "amax", include_self=False)[:, :-1]


def _resized(parents: Tensor, states: Tensor, resizing: Resizing, width: int) -> Tensor:
    surplus, last = resizing.lengths - resizing.wanted, parents.shape[1] - 1
    size = surplus.abs().minimum(resizing.lengths).clamp_(min=1)
    ends = torch.arange(last + 1, device=parents.device) + size
    is_loop = states[:, :-1] == states.gather(1, ends.clamp(max=last + 1))
    first = drawn((ends <= resizing.lengths) * (1.0 + (LOOP_ODDS - 1) * is_loop), resizing.mark)
    past = torch.arange(width, device=parents.device) - first
    offset = torch.where(past < 0, past, torch.where(past < -surplus, past % size, past + surplus))
    return parents.gather(1, (first + offset).clamp_(0, last))


def _turned(words: Tensor, change: Change) -> Tensor:
    """To carry a few symbols elsewhere, which keeps the count of each, is to turn the stretch between the places.

    To copy a piece is to turn the whole word, and take only that piece.
    """
    place, first, elsewhere = torch.arange(words.shape[1], device=words.device), change.first, change.elsewhere
    carries, low, high = change.kind == CARRY, first.minimum(elsewhere), first.maximum(elsewhere) + 1
    origin, size = low * carries, torch.where(carries, high - low, change.lengths)
    turned = origin + (place - origin + torch.where(carries, change.carried, elsewhere - first)) % size
    is_inside = (place >= torch.where(carries, low, first)) & (place < torch.where(carries, high, change.end))
    return words.gather(1, torch.where(is_inside & (carries | (change.kind == COPY)), turned, place))


def _spelt(words: Tensor, symbols: Tensor) -> Tensor:
    return symbols.where(symbols >= 0, words.gather(1, (-1 - symbols).clamp_(min=0)))


def edited_by_loop(parents: Tensor, states: Tensor, resizing: Resizing, change: Change, width: int) -> Tensor:
    """On the CPU the calls of `edited_by_tensors` would cost as much as a small model's passes."""
    resized, turned, words = np.empty((3, len(parents), width), np.int64)
    lengths, wanted, marks = (column.numpy().ravel() for column in resizing)
    _resize(parents.numpy(), states.numpy(), lengths, wanted, marks, resized)
    table = torch.cat(change[:-2], 1).numpy()
    _change(resized, table, change.point_places.numpy(), change.point_symbols.numpy(), turned, words)
    return torch.from_numpy(words)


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
