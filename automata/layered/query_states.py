"""One attention head, run over every word of a levelled transducer at once.

All that a head can read of a cache under one query is a *summary*, which each new entry updates. A *thread*
is a node, a query and a summary that some word gives there. Queries are followed apart, so the cost is the
sum over queries of their summaries and not the product. A thread exists only from the first entry that its
query can see to the last move that asks it. `product.py` puts the threads back together.

The same loop serves a softmax head and RASP's exact selectors; only the rule that folds an entry differs.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.rows import cleared, intern_near, intern_three, lesser, number_rows, slots_for
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.jit import in_place, inner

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
class QueryStates:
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
    by_summaries: bool = False  # and not by memory


class _Room(NamedTuple):
    threads: int
    summaries: int
    steps: int  # and as many reads


def follow(levels: LayeredDag, head: Head, memory: float, max_summaries: int) -> QueryStates | Overflow:
    """The threads of `head`, if they fit in `memory` bytes."""
    queries, (nodes, symbols) = len(head.score), levels.target.shape
    if nodes * (queries + 7) / 2 > memory:
        return Overflow(max(int(np.searchsorted(levels.first, 2 * memory / (queries + 7))) - 2, 0))
    tables = _Tables.of(levels, head)
    most = _Room(
        threads=int(min(memory / 2 / (48 + 16 * symbols), 2**30 / symbols)),
        summaries=int(min(memory / 4 / (8 * head.start.shape[1] + 64), max_summaries + queries)),
        steps=int(min(memory / 4 / 32, 2**30)),
    )
    # Running out means starting again, and room for threads is free until it is used.
    wanted = _Room(64 * nodes + 2**16, 2 * queries + 512, 16 * len(head.query) + 2 * nodes * symbols + 4096)
    while True:
        room = _Room(*[max(min(size, limit), queries + 2) for size, limit in zip(wanted, most)])
        threads, used = _attempt(levels, head, tables, room)
        if threads.length == levels.length:
            return threads
        if any(count + symbols >= size >= limit for size, count, limit in zip(room, used, most)):
            return Overflow(threads.length, used.summaries + symbols >= room.summaries >= max_summaries)
        wanted = _Room(*[4 * size if 4 * (count + symbols) >= size else size for size, count in zip(room, used)])


class _Tables(NamedTuple):
    """What every attempt at a head looks up."""

    scores: FloatArray  # [score] the distinct ones
    score_of: IntArray  # [query, key] negative where the query does not see the key
    carried: Bits  # [node] the queries whose threads arrive there
    begun: Bits  # [node] those whose threads start there

    @staticmethod
    def of(levels: LayeredDag, head: Head) -> "_Tables":
        visible = np.isfinite(head.score)
        scores = head.score[visible]
        number, first = number_rows(scores.view(np.int32).reshape(-1, 2))
        score_of = np.full(head.score.shape, -1, np.int32)
        score_of[visible] = number
        sees = np.ascontiguousarray(np.packbits(visible.T, axis=1, bitorder="little"))
        future, carried, begun = np.zeros((3, len(levels.target) + 1, sees.shape[1]), np.uint8)
        _ahead(levels.target, levels.letter, head.query, future)
        _lifetimes(levels.target, levels.letter, head.query, head.key, sees, future, carried, begun)
        return _Tables(scores.take(first), score_of, carried, begun)


def _attempt(levels: LayeredDag, head: Head, tables: _Tables, room: _Room) -> tuple[QueryStates, _Room]:
    """The threads as far as the room lasts, and how much of it they take."""
    nodes, symbols = levels.target.shape
    first, starts = np.zeros(levels.length + 2, np.int32), np.zeros((nodes + 1, 2), np.int32)
    rows = np.empty((room.threads, 3), np.int32)
    target, read = np.empty((room.threads, symbols), np.int32), np.empty((room.threads, symbols), np.int32)
    reads, steps = np.empty((room.steps, 3), np.int32), np.empty((room.steps, 4), np.int32)
    summaries, start = np.empty((room.summaries, head.start.shape[1])), np.empty(len(head.start), np.int32)
    level, n_threads, n_summaries, n_steps, n_reads, widest = _follow(
        levels.first, levels.target, levels.letter, *tables, head.query, head.key, head.value, head.values, head.start,
        int(head.fold), head.compared, float(head.tolerance),
        slots_for(room.threads), slots_for(room.summaries), slots_for(room.steps), slots_for(room.steps),
        first, rows, target, read, starts, reads, summaries, start, steps,
    )  # fmt: skip
    threads = QueryStates(
        first=first[: level + 2],
        rows=rows[:n_threads],
        target=target[:n_threads],
        read=read[:n_threads],
        starts=starts,
        reads=reads[:n_reads, :2],
        summaries=summaries[:n_summaries],
        start=start,
        steps=steps[:n_steps],
        scores=tables.scores,
        widest=widest,
    )
    return threads, _Room(n_threads, n_summaries, max(n_steps, n_reads))


def smallest_threads(levels: LayeredDag) -> QueryStates:
    """For `Levels.chain(1, 1)`. Its tables are written out, so that the longest loop is the first to be compiled."""
    first, zero = ints([0]), np.zeros((1, 1))
    head = Head(first, first, first, zero, zero, zero, Fold.SUM, compared=1, tolerance=1.0)
    carried = np.zeros((2, 1), np.uint8)  # no thread arrives at either node
    begun = np.array([[1], [0]], np.uint8)  # the only query starts at the first
    room = _Room(8, 8, 8)  # it takes one or two of each, and `_follow` stops while some are spare
    return _attempt(levels, head, _Tables(zero[0], ints([[0]]), carried, begun), room)[0]


def ahead(levels: LayeredDag, mark: IntArray) -> Bits:
    """For each node, the set of marks on the letters that moves from it onwards can write."""
    future = np.zeros((len(levels.target) + 1, int(mark.max(initial=0)) // 8 + 1), np.uint8)
    _ahead(levels.target, levels.letter, ints(mark), future)
    return future


@in_place
def _ahead(target: IntArray, letter: IntArray, mark: IntArray, future: Bits) -> None:
    for back in range(len(target)):
        node = len(target) - 1 - back
        for symbol in range(target.shape[1]):
            own = mark[letter[node, symbol]]
            after = target[node, symbol]
            future[node, own >> 3] |= 1 << (own & 7)
            for byte in range(future.shape[1]):
                future[node, byte] |= future[after, byte]


@in_place
def _lifetimes(
    target: IntArray, letter: IntArray, query: IntArray, key: IntArray, sees: Bits, future: Bits,
    carried: Bits, begun: Bits,
) -> None:  # fmt: skip
    """Fills the last two, as in `_Tables`."""
    for node in range(len(target)):
        for symbol in range(target.shape[1]):
            entry = key[letter[node, symbol]]
            after = target[node, symbol]
            for byte in range(sees.shape[1]):
                carried[after, byte] |= (carried[node, byte] | sees[entry, byte]) & future[after, byte]
    for node in range(len(target)):
        for symbol in range(target.shape[1]):
            asked = query[letter[node, symbol]]
            after = target[node, symbol]
            begun[node, asked >> 3] |= 1 << (asked & 7)
            for byte in range(sees.shape[1]):
                begun[node, byte] = (begun[node, byte] | carried[after, byte]) & ~carried[node, byte]


@inner
def shares(before: float, score: float) -> tuple[float, float, float]:
    """For a cache with this log Z and one more entry: the cache's share of the weight, the entry's, and their log Z."""
    ratio = math.exp(-abs(before - score))  # the smaller weight, as a share of the larger
    if score < before:
        return 1 / (1 + ratio), ratio / (1 + ratio), before + math.log1p(ratio)
    return ratio / (1 + ratio), 1 / (1 + ratio), score + math.log1p(ratio)


@inner
def _fold(summaries: FloatArray, old: int, new: int, score: float, values: FloatArray, value: int, fold: int) -> None:
    rest, share, log_z = shares(summaries[old, 0] / LOG_WEIGHT, score) if fold == 0 else (1.0, 1.0, 0.0)
    for column in range(summaries.shape[1]):
        one = summaries[old, column]
        other = values[value, column]
        summaries[new, column] = rest * one + share * other if fold != 2 else one if one > other else other
    if fold == 0:
        summaries[new, 0] = log_z * LOG_WEIGHT


@in_place
def _follow(
    first: IntArray, target: IntArray, letter: IntArray, scores: FloatArray, score_of: IntArray,
    carried: Bits, begun: Bits, query: IntArray, key: IntArray, value: IntArray,
    values: FloatArray, start_rows: FloatArray, fold: int, compared: int, tolerance: float,
    thread_slots: IntArray, summary_slots: IntArray, step_slots: IntArray, read_slots: IntArray,
    bounds: IntArray, rows: IntArray, after: IntArray, read: IntArray, starts: IntArray,
    reads: IntArray, summaries: FloatArray, start: IntArray, steps: IntArray,
) -> tuple:  # fmt: skip
    """Fills the last nine with the fields of `QueryStates`, until one of them is full.

    Gives the level reached, the numbers of threads, summaries, steps and reads, and the widest merge.
    """
    symbols, length = target.shape[1], len(first) - 2
    summary_mask = cleared(summary_slots, len(summaries))
    step_mask = cleared(step_slots, len(steps))
    read_mask = cleared(read_slots, len(reads))
    n_threads = n_summaries = n_steps = n_reads = np.int64(0)
    unused = np.int64(0)  # the third column of a read
    widest = 0.0

    for q in range(len(start_rows)):
        for column in range(start_rows.shape[1]):
            summaries[n_summaries, column] = start_rows[q, column]
        found, distance = intern_near(summary_slots, summary_mask, summaries, n_summaries, compared, tolerance)
        start[q] = found
        n_summaries += found == n_summaries
        widest = distance if distance > widest else widest

    for level in range(length):
        for node in range(first[level], first[level + 1]):
            starts[node, 0] = n_threads
            for byte in range(begun.shape[1]):
                bits = np.int64(begun[node, byte])
                q = 8 * byte
                while bits and n_threads < len(rows) - 1:
                    if bits & 1:
                        rows[n_threads, 0] = node
                        rows[n_threads, 1] = q
                        rows[n_threads, 2] = start[q]
                        n_threads += 1
                    bits >>= 1
                    q += 1
            starts[node, 1] = n_threads
        bounds[level + 1] = n_threads
        thread_mask = cleared(thread_slots, lesser((n_threads - bounds[level]) * symbols, len(rows) - n_threads))

        for thread in range(bounds[level], bounds[level + 1]):
            spare = lesser(len(rows) - n_threads, len(summaries) - n_summaries)
            if lesser(spare, lesser(len(steps) - n_steps, len(reads) - n_reads)) <= symbols:
                return level, n_threads, n_summaries, n_steps, n_reads, widest
            node = rows[thread, 0]
            own = np.int64(rows[thread, 1])
            for symbol in range(symbols):
                written = np.int64(letter[node, symbol])
                there = np.int64(target[node, symbol])
                summary = np.int64(rows[thread, 2])
                is_asked = query[written] == own
                lives = carried[there, own >> 3] >> (own & 7) & 1
                score = np.int64(score_of[own, key[written]])
                if score >= 0 and (is_asked or lives):
                    offered = np.int64(value[written])
                    step = intern_three(step_slots, step_mask, steps, n_steps, summary, score, offered)
                    if step == n_steps:
                        n_steps += 1
                        _fold(summaries, summary, n_summaries, scores[score], values, offered, fold)
                        found, distance = intern_near(
                            summary_slots, summary_mask, summaries, n_summaries, compared, tolerance
                        )
                        steps[step, 3] = found
                        n_summaries += found == n_summaries
                        widest = distance if distance > widest else widest
                    summary = np.int64(steps[step, 3])
                found = -1
                if is_asked:
                    found = intern_three(read_slots, read_mask, reads, n_reads, written, summary, unused)
                    n_reads += found == n_reads
                read[thread, symbol] = found
                found = -1
                if lives:
                    found = intern_three(thread_slots, thread_mask, rows, n_threads, there, own, summary)
                    n_threads += found == n_threads
                after[thread, symbol] = found
    bounds[length + 1] = n_threads
    return length, n_threads, n_summaries, n_steps, n_reads, widest
