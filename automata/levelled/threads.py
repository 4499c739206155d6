"""One attention head, run over every word of a levelled transducer at once.

All that a head can read of a cache under one query is a *summary*, which each new entry updates. A *thread*
is a node, a query and a summary that some word gives there. Queries are followed apart, so the cost is the
sum over queries of their summaries and not the product. A thread exists only from the first entry that its
query can see to the last move that asks it. `product.py` puts the threads back together.

The same loop serves a softmax head and RASP's exact selectors; only the rule that folds an entry differs.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from cachestate.automata.levelled.levels import Levels
from cachestate.automata.levelled.rows import empty_slots, intern, intern_near
from cachestate.base.arrays import FloatArray, IntArray, ints
from cachestate.base.loops import compiled, inner

Bits = NDArray[np.uint8]  # [row, query / 8] sets of queries

LOG_WEIGHT = 30.0  # a softmax summary holds log Z times this, which puts it on the scale of its other columns
EMPTY = -1e6  # log Z of an empty cache


class Fold(IntEnum):
    SOFTMAX = 0  # column 0 is log Z, the rest is the mean value
    SUM = 1
    MAX = 2


@dataclass(frozen=True)
class Head:
    """A head as tables over the letters of a transducer."""

    query: IntArray  # [letter]
    key: IntArray  # [letter]
    value: IntArray  # [letter]
    score: FloatArray  # [query, key] minus infinity where the query does not see the key
    values: FloatArray  # [value, column]
    start: FloatArray  # [query, column] the summary before the first symbol
    fold: Fold
    compared: int  # summaries are one if their first `compared` columns agree; the rest is carried along
    tolerance: float


@dataclass(frozen=True)
class Threads:
    """Threads are numbered level by level. Those that start at a node come together, in the order of queries."""

    first: IntArray  # [level + 1]
    rows: IntArray  # [thread, 3] node, query, summary
    target: IntArray  # [thread, symbol] negative once the query cannot come again
    read: IntArray  # [thread, symbol] row of `reads`, negative unless that move asks the thread's query
    starts: IntArray  # [node, 2] the range of threads that start there
    reads: IntArray  # [read, 2] letter, summary
    summaries: FloatArray  # [summary, column]
    start: IntArray  # [query] its first summary
    steps: IntArray  # [step, 4] summary, score, value, and the summary that they fold to
    scores: FloatArray  # [score]
    widest: float  # the widest merge of two summaries

    @property
    def length(self) -> int:
        return len(self.first) - 2


@dataclass(frozen=True)
class Overflow:
    reached: int  # a shorter length to try
    by_summaries: bool = False


def follow(levels: Levels, head: Head, memory: float, max_summaries: int) -> Threads | Overflow:
    """The threads of `head`, if they fit in `memory` bytes."""
    queries, symbols = len(head.score), levels.target.shape[1]
    if len(levels.target) * (queries + 7) / 2 > memory:
        return Overflow(max(int(np.searchsorted(levels.first, 2 * memory / (queries + 7))) - 2, 0))
    visible = np.isfinite(head.score)
    scores, numbers = np.unique(head.score[visible], return_inverse=True)
    score_of = np.full(head.score.shape, -1, np.int32)
    score_of[visible] = numbers
    sees = np.ascontiguousarray(np.packbits(visible.T, axis=1, bitorder="little"))
    carried, begun = _lifetimes(levels.target, levels.letter, head.query, head.key, sees)

    columns = head.start.shape[1]
    most = np.array([memory / 2 / (48 + 16 * symbols), memory / 4 / (8 * columns + 64), memory / 4 / 32])
    most = np.minimum(most, [2**30 / symbols, max_summaries + queries, 2**30]).astype(np.int64)
    # For threads, summaries and steps. Running out means starting again, and room for threads is free until it is used.
    room = np.array([64 * len(levels.target) + 2**16, 2 * queries + 512, 16 * len(head.query) + 4096])
    room = np.maximum(np.minimum(room, most), queries + 2)
    tables = (head.query, head.key, head.value, score_of, scores, head.values, head.start)
    while True:
        widest = np.zeros(1)
        level, full, parts = _follow(
            levels.first, levels.target, levels.letter, carried, begun, *tables,
            int(head.fold), head.compared, float(head.tolerance), widest, room,
        )  # fmt: skip
        if full < 0:
            return Threads(*parts, scores, float(widest[0]))  # type: ignore[call-arg, arg-type]
        if room[full] >= most[full]:
            return Overflow(level, full == 1 and room[1] >= max_summaries)
        room[full] = min(4 * room[full], most[full])


def ahead(levels: Levels, mark: IntArray) -> Bits:
    """For each node, the set of marks on the letters that moves from it onwards can write."""
    return _ahead(levels.target, levels.letter, ints(mark), int(mark.max(initial=0)) // 8 + 1)


@compiled
def _ahead(target: IntArray, letter: IntArray, mark: IntArray, width: int) -> Bits:
    future = np.zeros((len(target) + 1, width), np.uint8)
    for node in range(len(target) - 1, -1, -1):
        for symbol in range(target.shape[1]):
            own, after = mark[letter[node, symbol]], target[node, symbol]
            future[node, own >> 3] |= 1 << (own & 7)
            for byte in range(width):
                future[node, byte] |= future[after, byte]
    return future


@compiled
def _lifetimes(target: IntArray, letter: IntArray, query: IntArray, key: IntArray, sees: Bits) -> tuple[Bits, Bits]:
    """For each node: the queries whose threads arrive there, and those whose threads start there."""
    nodes, width = len(target), sees.shape[1]
    future = _ahead(target, letter, query, width)
    carried, begun = np.zeros((nodes + 1, width), np.uint8), np.zeros((nodes + 1, width), np.uint8)
    for node in range(nodes):
        for symbol in range(target.shape[1]):
            entry, after = key[letter[node, symbol]], target[node, symbol]
            for byte in range(width):
                carried[after, byte] |= (carried[node, byte] | sees[entry, byte]) & future[after, byte]
    for node in range(nodes):
        for symbol in range(target.shape[1]):
            asked, after = query[letter[node, symbol]], target[node, symbol]
            begun[node, asked >> 3] |= 1 << (asked & 7)
            for byte in range(width):
                begun[node, byte] = (begun[node, byte] | carried[after, byte]) & ~carried[node, byte]
    return carried, begun


@inner
def _fold(summaries: FloatArray, old: int, new: int, score: float, values: FloatArray, value: int, fold: int) -> None:
    columns = summaries.shape[1]
    if fold == 0:
        before = summaries[old, 0] / LOG_WEIGHT
        lesser = np.exp(-abs(before - score))
        share, rest = 1 / (1 + lesser), lesser / (1 + lesser)
        if score < before:
            share, rest = rest, share
        summaries[new, 0] = (max(before, score) + np.log1p(lesser)) * LOG_WEIGHT
        for column in range(1, columns):
            summaries[new, column] = rest * summaries[old, column] + share * values[value, column]
    else:
        for column in range(columns):
            one, other = summaries[old, column], values[value, column]
            summaries[new, column] = one + other if fold == 1 else max(one, other)


@compiled
def _follow(
    first: IntArray, target: IntArray, letter: IntArray, carried: Bits, begun: Bits,
    query: IntArray, key: IntArray, value: IntArray, score_of: IntArray, scores: FloatArray,
    values: FloatArray, start_rows: FloatArray, fold: int, compared: int, tolerance: float,
    widest: FloatArray, room: NDArray[np.int64],
) -> tuple[int, int, tuple]:  # fmt: skip
    """The level reached, which entry of `room` ran out (or -1), and the fields of `Threads`."""
    symbols, length = target.shape[1], len(first) - 2
    rows, thread_slots = np.empty((room[0], 3), np.int32), empty_slots(0)
    after, read = np.empty((room[0], symbols), np.int32), np.empty((room[0], symbols), np.int32)
    summaries, summary_slots = np.empty((room[1], start_rows.shape[1])), empty_slots(room[1])
    steps, step_slots, folded = np.empty((room[2], 3), np.int32), empty_slots(room[2]), np.empty(room[2], np.int32)
    reads, read_slots = np.empty((room[2], 2), np.int32), empty_slots(room[2])
    bounds, starts = np.zeros(length + 2, np.int32), np.zeros((len(target) + 1, 2), np.int32)
    n_threads = n_summaries = n_steps = n_reads = np.int64(0)

    start = np.empty(len(start_rows), np.int32)
    for q in range(len(start_rows)):
        for column in range(start_rows.shape[1]):
            summaries[n_summaries, column] = start_rows[q, column]
        start[q] = intern_near(summary_slots, summaries, n_summaries, compared, tolerance, widest)
        n_summaries += start[q] == n_summaries

    level, full = 0, -1
    while level < length and full < 0:
        for node in range(first[level], first[level + 1]):
            starts[node, 0] = n_threads
            for byte in range(begun.shape[1]):
                for bit in range(8 if begun[node, byte] else 0):
                    if begun[node, byte] >> bit & 1 and n_threads < room[0] - 1:
                        q = 8 * byte + bit
                        rows[n_threads, 0], rows[n_threads, 1], rows[n_threads, 2] = node, q, start[q]
                        n_threads += 1
            starts[node, 1] = n_threads
        bounds[level + 1] = n_threads
        thread_slots = empty_slots(min((n_threads - bounds[level]) * symbols, room[0] - n_threads))

        for thread in range(bounds[level], bounds[level + 1]):
            if n_threads + symbols >= room[0]:
                full = 0
            elif n_summaries + symbols >= room[1]:
                full = 1
            elif max(n_steps, n_reads) + symbols >= room[2]:
                full = 2
            if full >= 0:
                break
            node, q = rows[thread, 0], rows[thread, 1]
            for symbol in range(symbols):
                written, there, summary = letter[node, symbol], target[node, symbol], rows[thread, 2]
                asked, lives = query[written] == q, carried[there, q >> 3] >> (q & 7) & 1
                score = score_of[q, key[written]]
                if score >= 0 and (asked or lives):
                    steps[n_steps, 0], steps[n_steps, 1], steps[n_steps, 2] = summary, score, value[written]
                    step = intern(step_slots, steps, n_steps)
                    if step == n_steps:
                        n_steps += 1
                        _fold(summaries, summary, n_summaries, scores[score], values, value[written], fold)
                        folded[step] = intern_near(summary_slots, summaries, n_summaries, compared, tolerance, widest)
                        n_summaries += folded[step] == n_summaries
                    summary = folded[step]
                read[thread, symbol] = after[thread, symbol] = -1
                if asked:
                    reads[n_reads, 0], reads[n_reads, 1] = written, summary
                    read[thread, symbol] = intern(read_slots, reads, n_reads)
                    n_reads += read[thread, symbol] == n_reads
                if lives:
                    rows[n_threads, 0], rows[n_threads, 1], rows[n_threads, 2] = there, q, summary
                    after[thread, symbol] = intern(thread_slots, rows, n_threads)
                    n_threads += after[thread, symbol] == n_threads
        level += full < 0
    bounds[length + 1] = n_threads

    table = np.empty((n_steps, 4), np.int32)
    for step in range(n_steps):
        table[step, 0], table[step, 1], table[step, 2] = steps[step, 0], steps[step, 1], steps[step, 2]
        table[step, 3] = folded[step]
    moves = (bounds, rows[:n_threads], after[:n_threads], read[:n_threads], starts)
    return level, full, moves + (reads[:n_reads], summaries[:n_summaries], start, table)
