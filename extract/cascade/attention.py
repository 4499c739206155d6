"""One attention head, evaluated on all words up to a length at once.

The words are the paths of a layered DAG with one layer per position. Each edge has a *letter*, an integer that
identifies the head's input vector there. The head's queries, keys and values are each merged into a few *classes* of
nearly equal vectors, so its scores form a small table. A `LiveHead` has the head's weights, restricted to the
dimensions that can affect the model's output. A `Head` is the same head as lookup tables over the letters.

For one query, all that matters about a key-value cache is its *summary*: log Z (the log of the softmax denominator) and
the weighted mean of the values. A *per-query state* is a node of the DAG, a query, and a summary that some word has
there. A *read* is a pair of a letter and a summary that an edge's own query gets, and it determines the head's output.
The *prompt* is the fixed tokens before every word.

The `merger` puts vectors in one class if their *sketches* (weighted random projections) lie within its tolerance. Its
`cluster` returns each row's class (`number`) and each class's `first` row, which represents it. Log Z and scores are
multiplied by `LOG_WEIGHT` before they are compared, so that the same tolerance suits them too.
"""

import math
from dataclasses import dataclass

import numpy as np

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.query_states import EMPTY, LOG_WEIGHT, Fold, Head, Overflow, QueryStates, track_queries
from cachestate.automata.layered.rows import number_rows  # each row's class of equal rows; each class's first row
from cachestate.extractor.cascade.circuit import Linear, LiveHead
from cachestate.extractor.cascade.merging import BudgetExhausted, LooksAhead, Merger, NoClusters
from cachestate.extractor.cascade.records import MEAN_OFFSET, HeadRun, Projection
from cachestate.extractor.cascade.residual import Residual, Sketch, max_distance
from cachestate.util.arrays import FloatArray, IntArray

# If its inputs take only a few exact values, a head has at most about N * N summaries for words of length N. More than
# SUMMARIES + SUMMARIES_PER_SQUARE * N * N means that the caches do not cluster.
SUMMARIES, SUMMARIES_PER_SQUARE = 100_000, 4
MAX_SCORES = 8_000_000  # pairs of a query class and a key class; more also means that the caches do not cluster
SUMMARY_SHARE = 0.25  # of the tolerance; summaries are merged at every position, so each merge must be smaller
QUERY_KEY_SHARE = 0.05  # of the tolerance; queries and keys are merged finely, and queries again by their scores
NEGLIGIBLE = 1e-8  # cache entries are skipped if together they move a summary's sketch by less than this
SKIPPED_SCORE = -1e3  # the score given to a skipped entry when queries are compared by their scores
MAX_LEAK = 2.0  # if later positions can move a read's sketch by more than this, the head looks ahead
BYTES_PER_SCORE, BYTES_PER_READ = 64, 300  # including copies and hash tables


@dataclass(frozen=True)
class Inputs:
    """The residual vectors that enter the heads of one block."""

    rows: Residual  # one for each class of merged inputs
    prompt: FloatArray  # [position, d_model]
    causal: bool  # whether the model has a causal mask


def run_head(
    head: LiveHead, inputs: Inputs, dag: LayeredDag, source: IntArray, merger: Merger
) -> tuple[HeadRun, FloatArray]:
    """Evaluate a head on every path of `dag`, whose letters stand for the input classes `source` [letter].

    Returns:
        The record of the run, whose `*_moved` fields say how far each kind of merge moved a score or a mean, and
        what each class of reads adds to the residual stream [read class, coordinate in `head.writes`].

    Raises:
        NoClusters: There are too many distinct scores or summaries.
        LooksAhead: The model has no causal mask, and the head attends to later positions.
        BudgetExhausted: Time or memory ran out.
    """
    query_class, query = _project(head.query, head.query_sketch, 1 / QUERY_KEY_SHARE, inputs, merger)
    key_class, key = _project(head.key, head.key_sketch, 1 / QUERY_KEY_SHARE, inputs, merger)
    queries, keys = len(query.merge.kept.values), len(key.merge.kept.values)
    if queries * keys > MAX_SCORES:
        raise NoClusters
    merger.check_budget(queries * keys * BYTES_PER_SCORE)
    value_class, value = _project(head.value, head.value_sketch, 1.0, inputs, merger)

    scores, summaries = _scores_and_summaries(head, query, key, value)
    start, value_summaries = summaries[:queries], summaries[queries:]
    sketches = summaries[:, 1:MEAN_OFFSET]
    spread = float((sketches.max(0) - sketches.min(0)).max())  # the furthest that a mean's sketch can move
    # Entries that score below `floor` are skipped, since the prompt outweighs them.
    floor = np.log(NEGLIGIBLE / dag.length / max(spread, LOG_WEIGHT)) if len(inputs.prompt) else -np.inf
    visible = scores > floor
    # Classes of queries are merged further, into groups with nearly the same scores and summary of the prompt.
    query_groups = merger.cluster(
        np.concatenate([np.where(visible, scores, SKIPPED_SCORE) * LOG_WEIGHT, sketches[:queries]], axis=1)
    )
    tables = Head(
        query=query_groups.number.take(query_class.take(source)),
        key=key_class.take(source),
        value=value_class.take(source),
        score=np.where(visible, scores, -np.inf).take(query_groups.first, axis=0),
        values=value_summaries,
        start=start.take(query_groups.first, axis=0),  # each query's summary before the first symbol
        fold=Fold.SOFTMAX,  # the rule that adds one cache entry to a summary
        compared=MEAN_OFFSET,  # summaries are merged by their log Z and their sketch
        tolerance=merger.tolerance * SUMMARY_SHARE,
    )
    states = _query_states(dag, tables, merger)

    max_later_score = -np.inf if inputs.causal else _max_later_score(query, key, tables, states, dag)
    if math.exp(min(max_later_score, 0)) * dag.length * spread > MAX_LEAK:
        raise LooksAhead

    summary_of_read, first_read = number_rows(states.reads[:, 1:])  # a row of `reads` is a letter and a summary
    means = states.summaries.take(states.reads[:, 1][first_read], axis=0)
    reads = merger.cluster(means[:, 1:MEAN_OFFSET])  # reads with nearly the same mean form a class
    merger.check_budget(len(reads.first) * len(head.writes) * 16 + len(states.reads) * BYTES_PER_READ)
    merged_scores = tables.score.take(query_groups.number, axis=0)  # [query class, key class]
    kept = np.isfinite(merged_scores)
    run = HeadRun(
        head=head,
        query=query,
        key=key,
        value=value,
        score_moved=float(np.abs(scores - merged_scores)[kept].max(initial=0)),
        start_moved=max_distance(start[:, MEAN_OFFSET:], query_groups),
        max_skipped_score=float(scores[~kept].max(initial=-np.inf)),
        max_later_score=max_later_score,
        read_moved=max_distance(means[:, MEAN_OFFSET:], reads),
        dag=dag,
        tables=tables,
        query_states=states,
        read_class=reads.number.take(summary_of_read),
    )
    return run, means.take(reads.first, axis=0)[:, MEAN_OFFSET:] @ head.out


def _project(
    linear: Linear, sketch: Sketch, scale: float, inputs: Inputs, merger: Merger
) -> tuple[IntArray, Projection]:
    """Merge the inputs by their sketch times `scale`, and apply `linear`. Return their classes [input] and the result.

    The result's `rows` are the outputs of `linear` on each class's representative (`merge.kept`), and then on each
    prompt position.
    """
    number, merge = merger.merge(inputs.rows, sketch, inputs.prompt, scale)
    return number, Projection(linear, merge, linear(np.concatenate([merge.kept.values, merge.prompt])))


def _scores_and_summaries(
    head: LiveHead, query: Projection, key: Projection, value: Projection
) -> tuple[FloatArray, FloatArray]:
    """Return the scores [query, key] and the summaries [query + value, column].

    The summaries are those of the prompt alone under each query, followed by those of one entry with each value. A
    summary's columns are log Z times `LOG_WEIGHT`, the sketch of the mean, and from `MEAN_OFFSET` on the mean itself.
    """
    queries, keys, values = len(query.merge.kept.values), len(key.merge.kept.values), len(value.merge.kept.values)
    all_scores = query.rows[:queries] @ key.rows.T
    scores, on_prompt = all_scores[:, :keys], all_scores[:, keys:]
    summaries = np.zeros((queries + values, MEAN_OFFSET + value.rows.shape[1]))
    means = summaries[:, MEAN_OFFSET:]
    means[queries:] = value.rows[:values]
    if len(key.merge.prompt):
        # Scores are relative to the prompt's log Z, so entries that score far below 0 can be skipped.
        log_z = np.logaddexp.reduce(on_prompt, axis=1, keepdims=True)
        scores = scores - log_z
        means[:queries] = np.exp(on_prompt - log_z) @ value.rows[values:]
    else:
        summaries[:queries, 0] = EMPTY * LOG_WEIGHT  # EMPTY is the very low log Z of an empty cache
    summaries[:, 1:MEAN_OFFSET] = means @ head.read_sketch
    return scores, summaries


def _query_states(dag: LayeredDag, tables: Head, merger: Merger) -> QueryStates:
    """Enumerate the head's per-query states, within the limits on summaries and memory."""
    max_summaries = SUMMARIES + SUMMARIES_PER_SQUARE * dag.length**2
    states = track_queries(dag, tables, merger.budget.memory / 2, max_summaries)
    if isinstance(states, Overflow):
        raise NoClusters if states.by_summaries else BudgetExhausted("memory", states.reached)
    merger.note(states.max_merge_distance, len(states.rows))  # tracks the widest merge and the number of states
    return states


def _max_later_score(query: Projection, key: Projection, tables: Head, states: QueryStates, dag: LayeredDag) -> float:
    """Bound from above a query's score for any later position, minus its log Z over the positions up to its own.

    Without a causal mask, this says how much attention can go to positions that the summaries leave out.
    """
    position = np.repeat(np.arange(dag.length), dag.sizes[:-1])[:, None] + 0 * dag.letter  # [node, symbol]
    last_key_position = np.zeros(tables.score.shape[1], int)  # [key]
    np.maximum.at(last_key_position, tables.key[dag.letter], position)
    first_query_position = np.full(len(tables.score), dag.length)  # [query]
    np.minimum.at(first_query_position, tables.query[dag.letter], position)
    min_log_z = np.full(len(tables.score), np.inf)  # [query]
    read_log_z = states.summaries[states.reads[:, 1], 0] / LOG_WEIGHT
    np.minimum.at(min_log_z, tables.query[states.reads[:, 0]], read_log_z)
    from_word = (tables.score - min_log_z[:, None]).max(
        where=last_key_position > first_query_position[:, None], initial=-np.inf
    )

    # The prompt's positions can attend to the word too, and their vectors would then depend on it.
    queries, keys = len(query.merge.kept.values), len(key.merge.kept.values)
    scores = query.rows[queries:] @ key.rows.T
    within_prompt = scores[:, keys:].max(1, keepdims=True, initial=-np.inf)
    return float(max(from_word, (scores[:, :keys] - within_prompt).max(initial=-np.inf)))
