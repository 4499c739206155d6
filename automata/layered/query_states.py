"""One attention head, evaluated on every word of a layered DAG at once.

The DAG has one layer for each position. Each of its transitions, or *moves*, writes a *letter*: an integer that
determines the query, key and value at that position, and so adds one entry to the key-value cache. The move *asks*
that query. A query *sees* an entry if its score for the entry's key is finite. `dag.target` and `dag.letter`
[node, symbol] give each move's next node and letter, and `dag.first` [layer] each layer's first node.

All that a head can read of a cache under one query is a *summary*, which can be updated one entry at a time. For a
softmax head it is the log of the total attention weight, log Z, and the weighted mean value. A *per-query state* is a
node, a query, and a summary that some word gives for that query at that node. Queries are tracked separately, so the
cost is the sum of their numbers of summaries, not the product. A query is tracked only from the first entry that it can
see to the last move that asks it. `product.py` later combines the per-query states into states of the cache.

The same loop serves a softmax head and the hard attention of the RASP language, which selects entries and takes their
sum or maximum. Only the rule that folds in an entry differs.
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
from cachestate.util.jit import in_place, inner  # compile with numba; only compiled code calls an `inner` function

Bits = NDArray[np.uint8]  # [row, query / 8] a bit set of queries in each row

# A softmax summary holds log Z times this. Merging uses one tolerance for all columns, and log Z must agree more
# closely than the mean: an error in it reweights the values, and so reaches later means multiplied by their spread.
LOG_WEIGHT = 30.0
EMPTY = -1e6  # stands for minus infinity, the log Z of an empty cache


class Fold(IntEnum):
    """The rule by which a summary takes in one more cache entry."""

    SOFTMAX = 0  # column 0 is log Z times `LOG_WEIGHT`, and the rest is the mean value
    SUM = 1  # each column is the sum over the entries that the query sees
    MAX = 2  # each column is their maximum


@dataclass(frozen=True)
class Head:
    """An attention head as lookup tables over the letters of a DAG."""

    query: IntArray  # [letter] a row of `score` and `start`
    key: IntArray  # [letter] a column of `score`
    value: IntArray  # [letter] a row of `values`
    score: FloatArray  # [query, key] minus infinity where the query does not see the key
    values: FloatArray  # [value, column]
    start: FloatArray  # [query, column] the summary before the first symbol
    fold: Fold
    compared: int  # summaries are merged if this many leading columns agree; the others are updated but never compared
    tolerance: float  # the largest difference in a column that counts as agreement


@dataclass(frozen=True)
class QueryStates:
    """The per-query states of one head, and the transitions between them.

    States are numbered layer by layer. Those whose query's tracking begins at one node are consecutive, in the order of
    their queries. A *read* is the letter of a move, with the summary that the move's query gets. A *step* is one
    distinct update of a summary by a cache entry.
    """

    first: IntArray  # [layer + 1] the index of each layer's first state
    rows: IntArray  # [state, 3] node, query, summary
    target: IntArray  # [state, symbol] the next state, or negative if the query cannot be asked again
    read: IntArray  # [state, symbol] a row of `reads`, or negative unless that move asks the state's query
    starts: IntArray  # [node, 2] the range of the states whose query's tracking begins there
    reads: IntArray  # [read, 2] letter, summary
    summaries: FloatArray  # [summary, column]
    start: IntArray  # [query] the index of its summary before the first symbol
    steps: IntArray  # [step, 4] the indices of a summary, a score and a value, and of the resulting summary
    scores: FloatArray  # [score] the distinct attention scores
    max_merge_distance: float  # the largest distance between two summaries that were merged

    @property
    def length(self) -> int:
        """The length of the longest words that the states cover."""
        return len(self.first) - 2


@dataclass(frozen=True)
class Overflow:
    """The result of `track_queries` when the per-query states do not fit."""

    reached: int  # a word length, shorter than the DAG's, with which to try again
    by_summaries: bool = False  # whether the limit on summaries was reached, rather than that on memory


class _Capacity(NamedTuple):
    """The numbers of rows in the output arrays."""

    states: int
    summaries: int
    steps: int  # also the number of reads


def track_queries(dag: LayeredDag, head: Head, memory: float, max_summaries: int) -> QueryStates | Overflow:
    """Compute a head's per-query states on every word of a DAG.

    The output arrays are allocated in advance. If one fills up, the computation restarts with larger ones.

    Args:
        dag: The head's input.
        head: The head's tables over the letters of `dag`.
        memory: The bytes that the arrays may take.
        max_summaries: The most distinct summaries, besides each query's initial one.

    Returns:
        The states, or an `Overflow` if they exceed either limit.
    """
    queries, (nodes, symbols) = len(head.score), dag.target.shape
    if nodes * (queries + 7) / 2 > memory:  # about four bit sets of queries for each node
        return Overflow(max(int(np.searchsorted(dag.first, 2 * memory / (queries + 7))) - 2, 0))
    tables = _Tables.of(dag, head)
    limits = _Capacity(  # each is a fraction of the memory, divided by the bytes of one row with its hash slots
        states=int(min(memory / 2 / (48 + 16 * symbols), 2**30 / symbols)),
        summaries=int(min(memory / 4 / (8 * head.start.shape[1] + 64), max_summaries + queries)),
        steps=int(min(memory / 4 / 32, 2**30)),
    )
    # The first guess is generous: running out means starting again, and unused rows for states cost no memory.
    wanted = _Capacity(64 * nodes + 2**16, 2 * queries + 512, 16 * len(head.query) + 2 * nodes * symbols + 4096)
    while True:
        capacity = _Capacity(*[max(min(size, limit), queries + 2) for size, limit in zip(wanted, limits)])
        states, used = _attempt(dag, head, tables, capacity)
        if states.length == dag.length:
            return states
        if any(count + symbols >= size >= limit for size, count, limit in zip(capacity, used, limits)):
            return Overflow(states.length, used.summaries + symbols >= capacity.summaries >= max_summaries)
        wanted = _Capacity(
            *[4 * size if 4 * (count + symbols) >= size else size for size, count in zip(capacity, used)]
        )


class _Tables(NamedTuple):
    """The lookup tables that all attempts at one head share."""

    scores: FloatArray  # [score] the distinct attention scores
    score_of: IntArray  # [query, key] an index into `scores`, or negative where the query does not see the key
    carried: Bits  # [node] the queries that are already tracked on arrival there
    started: Bits  # [node] the queries whose tracking starts there

    @staticmethod
    def of(dag: LayeredDag, head: Head) -> "_Tables":
        """Number the distinct scores, and find the nodes at which each query must be tracked."""
        visible = np.isfinite(head.score)
        scores = head.score[visible]
        # Group the scores with equal bits: `number` has each score's group, and `first` each group's first score.
        number, first = number_rows(scores.view(np.int32).reshape(-1, 2))
        score_of = np.full(head.score.shape, -1, np.int32)
        score_of[visible] = number
        sees = np.ascontiguousarray(np.packbits(visible.T, axis=1, bitorder="little"))
        future, carried, started = np.zeros((3, len(dag.target) + 1, sees.shape[1]), np.uint8)
        _fill_future(dag.target, dag.letter, head.query, future)
        _fill_lifetimes(dag.target, dag.letter, head.query, head.key, sees, future, carried, started)
        return _Tables(scores.take(first), score_of, carried, started)


def _attempt(dag: LayeredDag, head: Head, tables: _Tables, capacity: _Capacity) -> tuple[QueryStates, _Capacity]:
    """Compute the states for as many layers as `capacity` allows. Return them and the capacity that they used."""
    nodes, symbols = dag.target.shape
    first, starts = np.zeros(dag.length + 2, np.int32), np.zeros((nodes + 1, 2), np.int32)
    rows = np.empty((capacity.states, 3), np.int32)
    target, read = np.empty((capacity.states, symbols), np.int32), np.empty((capacity.states, symbols), np.int32)
    reads, steps = np.empty((capacity.steps, 3), np.int32), np.empty((capacity.steps, 4), np.int32)
    summaries, start = np.empty((capacity.summaries, head.start.shape[1])), np.empty(len(head.start), np.int32)
    layer, n_states, n_summaries, n_steps, n_reads, max_distance = _follow(
        dag.first, dag.target, dag.letter, *tables, head.query, head.key, head.value, head.values, head.start,
        int(head.fold), head.compared, float(head.tolerance),
        slots_for(capacity.states), slots_for(capacity.summaries), slots_for(capacity.steps), slots_for(capacity.steps),
        first, rows, target, read, starts, reads, summaries, start, steps,
    )  # fmt: skip
    states = QueryStates(
        first=first[: layer + 2],
        rows=rows[:n_states],
        target=target[:n_states],
        read=read[:n_states],
        starts=starts,
        reads=reads[:n_reads, :2],
        summaries=summaries[:n_summaries],
        start=start,
        steps=steps[:n_steps],
        scores=tables.scores,
        max_merge_distance=max_distance,
    )
    return states, _Capacity(n_states, n_summaries, max(n_steps, n_reads))


def smallest_query_states(dag: LayeredDag) -> QueryStates:
    """Return the states of a trivial head, in order to have numba compile `_follow`. `dag` must have just one move.

    The tables are written out instead of computed, so that `_follow`, which takes longest, is compiled first.
    """
    index, zero = ints([0]), np.zeros((1, 1))
    head = Head(index, index, index, zero, zero, zero, Fold.SUM, compared=1, tolerance=1.0)
    carried = np.zeros((2, 1), np.uint8)  # no query is tracked on arrival at either node
    started = np.array([[1], [0]], np.uint8)  # the only query starts at the first node
    capacity = _Capacity(8, 8, 8)  # it takes one or two of each, and `_follow` stops while some are spare
    return _attempt(dag, head, _Tables(zero[0], ints([[0]]), carried, started), capacity)[0]


def future_marks(dag: LayeredDag, mark: IntArray) -> Bits:
    """Return for each node the bit set of the marks that can still be written from it.

    `mark` [letter] gives each letter a small non-negative integer, such as its query or key.
    """
    future = np.zeros((len(dag.target) + 1, int(mark.max(initial=0)) // 8 + 1), np.uint8)
    _fill_future(dag.target, dag.letter, ints(mark), future)
    return future


@in_place
def _fill_future(target: IntArray, letter: IntArray, mark: IntArray, future: Bits) -> None:
    """Fill `future` with the result of `future_marks`, from the last node back."""
    for back in range(len(target)):
        node = len(target) - 1 - back
        for symbol in range(target.shape[1]):
            bit = mark[letter[node, symbol]]
            next_node = target[node, symbol]
            future[node, bit >> 3] |= 1 << (bit & 7)
            for byte in range(future.shape[1]):
                future[node, byte] |= future[next_node, byte]


@in_place
def _fill_lifetimes(
    target: IntArray, letter: IntArray, query: IntArray, key: IntArray, sees: Bits, future: Bits,
    carried: Bits, started: Bits,
) -> None:  # fmt: skip
    """Fill `carried` and `started`, as `_Tables` describes them.

    A query is carried to a node if it has seen an entry on the way and can still be asked. `sees` [key] holds the
    queries that see each key, and `future` [node] those that can still be asked.
    """
    for node in range(len(target)):
        for symbol in range(target.shape[1]):
            entry = key[letter[node, symbol]]
            next_node = target[node, symbol]
            for byte in range(sees.shape[1]):
                carried[next_node, byte] |= (carried[node, byte] | sees[entry, byte]) & future[next_node, byte]
    for node in range(len(target)):
        for symbol in range(target.shape[1]):
            asked = query[letter[node, symbol]]
            next_node = target[node, symbol]
            started[node, asked >> 3] |= 1 << (asked & 7)
            for byte in range(sees.shape[1]):
                started[node, byte] = (started[node, byte] | carried[next_node, byte]) & ~carried[node, byte]


@inner
def softmax_update(old_log_z: float, score: float) -> tuple[float, float, float]:
    """Add an entry with the logit `score` to a softmax whose log Z is `old_log_z`, as in online softmax.

    Returns:
        The old entries' fraction of the total weight, the new entry's fraction, and the new log Z.
    """
    ratio = math.exp(-abs(old_log_z - score))  # the smaller weight, as a share of the larger
    if score < old_log_z:
        return 1 / (1 + ratio), ratio / (1 + ratio), old_log_z + math.log1p(ratio)
    return ratio / (1 + ratio), 1 / (1 + ratio), score + math.log1p(ratio)


@inner
def _fold(summaries: FloatArray, old: int, new: int, score: float, values: FloatArray, value: int, fold: int) -> None:
    """Write to row `new` the summary `old` updated with one entry. `fold` is 0 for softmax, 1 for sum, 2 for max."""
    rest, share, log_z = softmax_update(summaries[old, 0] / LOG_WEIGHT, score) if fold == 0 else (1.0, 1.0, 0.0)
    for column in range(summaries.shape[1]):
        one = summaries[old, column]
        other = values[value, column]
        summaries[new, column] = rest * one + share * other if fold != 2 else one if one > other else other
    if fold == 0:
        summaries[new, 0] = log_z * LOG_WEIGHT


@in_place
def _follow(
    first: IntArray, target: IntArray, letter: IntArray, scores: FloatArray, score_of: IntArray,
    carried: Bits, started: Bits, query: IntArray, key: IntArray, value: IntArray,
    values: FloatArray, start_rows: FloatArray, fold: int, compared: int, tolerance: float,
    state_slots: IntArray, summary_slots: IntArray, step_slots: IntArray, read_slots: IntArray,
    bounds: IntArray, rows: IntArray, next_state: IntArray, read: IntArray, starts: IntArray,
    reads: IntArray, summaries: FloatArray, start: IntArray, steps: IntArray,
) -> tuple:  # fmt: skip
    """Fill the last nine arguments with the fields of `QueryStates`, layer by layer, until one of them is full.

    The inputs are the DAG's arrays, the fields of `_Tables`, and those of `Head` (`start_rows` is its `start`).
    `bounds` is the output `first`, and `next_state` the output `target`. The `*_slots` are memory for hash tables.
    `cleared` empties one, and returns the bit mask for its indices. `intern_three` returns the index of a row of three
    integers, and adds the row if it is new. `intern_near` does so for a summary, up to the tolerance.
    `lesser` is the minimum of two integers.

    Returns:
        The layer reached; the numbers of states, summaries, steps and reads; and the largest distance of a merge.
    """
    symbols, length = target.shape[1], len(first) - 2
    summary_mask = cleared(summary_slots, len(summaries))
    step_mask = cleared(step_slots, len(steps))
    read_mask = cleared(read_slots, len(reads))
    n_states = n_summaries = n_steps = n_reads = np.int64(0)
    unused = np.int64(0)  # the third column of a read, since `intern_three` takes three
    max_distance = 0.0

    for q in range(len(start_rows)):
        for column in range(start_rows.shape[1]):
            summaries[n_summaries, column] = start_rows[q, column]
        index, distance = intern_near(summary_slots, summary_mask, summaries, n_summaries, compared, tolerance)
        start[q] = index
        n_summaries += index == n_summaries
        max_distance = distance if distance > max_distance else max_distance

    for layer in range(length):
        for node in range(first[layer], first[layer + 1]):
            starts[node, 0] = n_states
            for byte in range(started.shape[1]):
                bits = np.int64(started[node, byte])
                q = 8 * byte
                while bits and n_states < len(rows) - 1:
                    if bits & 1:
                        rows[n_states, 0] = node
                        rows[n_states, 1] = q
                        rows[n_states, 2] = start[q]
                        n_states += 1
                    bits >>= 1
                    q += 1
            starts[node, 1] = n_states
        bounds[layer + 1] = n_states
        state_mask = cleared(state_slots, lesser((n_states - bounds[layer]) * symbols, len(rows) - n_states))

        for state in range(bounds[layer], bounds[layer + 1]):
            spare = lesser(len(rows) - n_states, len(summaries) - n_summaries)
            if lesser(spare, lesser(len(steps) - n_steps, len(reads) - n_reads)) <= symbols:
                return layer, n_states, n_summaries, n_steps, n_reads, max_distance
            node = rows[state, 0]
            tracked = np.int64(rows[state, 1])
            for symbol in range(symbols):
                written = np.int64(letter[node, symbol])
                next_node = np.int64(target[node, symbol])
                summary = np.int64(rows[state, 2])
                is_asked = query[written] == tracked
                is_carried = carried[next_node, tracked >> 3] >> (tracked & 7) & 1
                score = np.int64(score_of[tracked, key[written]])
                if score >= 0 and (is_asked or is_carried):
                    new_value = np.int64(value[written])
                    step = intern_three(step_slots, step_mask, steps, n_steps, summary, score, new_value)
                    if step == n_steps:
                        n_steps += 1
                        _fold(summaries, summary, n_summaries, scores[score], values, new_value, fold)
                        index, distance = intern_near(
                            summary_slots, summary_mask, summaries, n_summaries, compared, tolerance
                        )
                        steps[step, 3] = index
                        n_summaries += index == n_summaries
                        max_distance = distance if distance > max_distance else max_distance
                    summary = np.int64(steps[step, 3])
                index = -1
                if is_asked:
                    index = intern_three(read_slots, read_mask, reads, n_reads, written, summary, unused)
                    n_reads += index == n_reads
                read[state, symbol] = index
                index = -1
                if is_carried:
                    index = intern_three(state_slots, state_mask, rows, n_states, next_node, tracked, summary)
                    n_states += index == n_states
                next_state[state, symbol] = index
    bounds[length + 1] = n_states
    return length, n_states, n_summaries, n_steps, n_reads, max_distance
