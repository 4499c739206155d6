"""New words from old ones. A word is a row of symbols, which counts only up to its own length."""

import numpy as np

from cachestate.base.arrays import BoolArray, IntArray
from cachestate.base.loops import compiled

RUN_END = 0.3  # the chance that a run ends at each symbol, so that most are short and a few are long
CHANGES = 1.5  # symbols that a point mutation changes beyond the first, on average
LOOP_ODDS = 30  # a piece that leaves the automaton where it was is cut or repeated so many times as often as another
ALSO_CHANGED = 0.5  # of the children of another length than their parent's; one of the same length always is
MOST_LEANING = 3  # how far a fresh word may favour some symbols over others, since flaws sit at extremes


@compiled
def children(
    parents: IntArray,
    chosen: IntArray,
    lengths: IntArray,
    wanted: IntArray,
    width: int,
    delta: IntArray,
    live: BoolArray,
    start: int,
    seed: int,
) -> IntArray:
    """[child, width] live words. Child n comes from the first `lengths[n]` symbols of `parents[chosen[n]]`, whose end
    is moved to `wanted[n]`; what followed them still follows. A child with no parent (-1) is a fresh word.
    """
    np.random.seed(seed)
    words = np.empty((len(chosen), width), np.int32)
    states = np.empty(parents.shape[1] + 1, np.int32)
    for child in range(len(chosen)):
        word = words[child]
        if chosen[child] < 0:
            _draw(word, delta.shape[1])
        else:
            _resize(word, parents[chosen[child]], lengths[child], wanted[child], delta, start, states)
            if wanted[child] == lengths[child] or np.random.random() < ALSO_CHANGED:
                _change(word[: wanted[child]], words[np.random.randint(child + 1)], delta.shape[1])
        _keep_live(word, delta, live, start)
    return words


@compiled
def _draw(word: IntArray, symbols: int) -> None:
    leaning = np.random.randint(MOST_LEANING + 1)
    running = np.empty(symbols)
    for symbol in range(symbols):
        running[symbol] = np.exp(leaning * np.random.standard_normal()) + (running[symbol - 1] if symbol else 0)
    for place in range(len(word)):
        mark, symbol = np.random.random() * running[-1], 0
        while running[symbol] < mark:
            symbol += 1
        word[place] = symbol


@compiled
def _resize(
    word: IntArray, parent: IntArray, length: int, wanted: int, delta: IntArray, start: int, states: IntArray
) -> None:
    """One piece is cut out, or repeated as often as it takes. `states` is room to work in."""
    surplus = length - wanted
    size = min(abs(surplus), length)
    first = 0
    if surplus:
        states[0] = start
        for place in range(length):
            states[place + 1] = delta[states[place], parent[place]]
        total = 0
        for place in range(length - size + 1):  # each place replaces the one before in proportion to its odds
            odds = LOOP_ODDS if states[place] == states[place + size] else 1
            total += odds
            first = place if np.random.random() * total < odds else first
    for place in range(len(word)):
        if place < first:
            word[place] = parent[place]
        elif place < first - surplus:
            word[place] = parent[first + (place - first) % size]
        else:
            word[place] = parent[min(place + surplus, len(parent) - 1)]


@compiled
def _change(word: IntArray, other: IntArray, symbols: int) -> None:
    """One of five changes, none of which alters the length."""
    length, kind = len(word), np.random.randint(5)
    first, elsewhere = np.random.randint(length), np.random.randint(length)
    end = min(first + np.random.geometric(RUN_END), length)
    if kind == 0:  # single symbols
        for _ in range(np.random.geometric(1 / (1 + CHANGES))):
            word[np.random.randint(length)] = _other_symbol(word, symbols)
    elif kind == 1:  # a run of one symbol
        symbol = _other_symbol(word, symbols)
        for place in range(first, end):
            word[place] = symbol
    elif kind == 2:  # a few symbols are carried elsewhere, which keeps the count of each
        step = 1 if elsewhere > first else -1
        for _ in range(np.random.geometric(2 * RUN_END)):
            for place in range(first, elsewhere, step):
                word[place], word[place + step] = word[place + step], word[place]
    elif kind == 3:  # a piece is copied from elsewhere
        for place in range(first, end):
            word[place] = word[(elsewhere + place - first) % length]
    else:  # the beginning is another word's
        for place in range(first):
            word[place] = other[place]


@compiled
def _other_symbol(word: IntArray, symbols: int) -> int:
    """Any, or as often one of the word's own: of many symbols, few are of use."""
    return np.random.randint(symbols) if np.random.random() < 0.5 else word[np.random.randint(len(word))]


@compiled
def _keep_live(word: IntArray, delta: IntArray, live: BoolArray, state: int) -> None:
    """Left to right, a symbol that would lead into the sink gives way to one that does not, if there is one."""
    for place in range(len(word)):
        if not live[delta[state, word[place]]]:
            allowed = 0
            for symbol in range(delta.shape[1]):
                if live[delta[state, symbol]]:
                    allowed += 1
                    word[place] = symbol if np.random.randint(allowed) == 0 else word[place]
        state = delta[state, word[place]]
