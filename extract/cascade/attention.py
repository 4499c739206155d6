"""One head over every word at once: its queries, keys and values as small tables, and the threads that they give."""

import math
from dataclasses import dataclass

import numpy as np

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.query_states import EMPTY, LOG_WEIGHT, Fold, Head, Overflow, QueryStates, follow
from cachestate.automata.layered.rows import number_rows
from cachestate.extractor.cascade.circuit import Linear, LiveHead
from cachestate.extractor.cascade.merging import Exhausted, LooksAhead, Merger, NoGaps
from cachestate.extractor.cascade.records import FIRST_MEAN, HeadRun, Projection
from cachestate.extractor.cascade.residual import Gauge, Residual, furthest
from cachestate.util.arrays import FloatArray, IntArray

# Exact level sets give a head some N * N summaries at most. Well past that, caches plainly do not cluster.
SUMMARIES, SUMMARIES_PER_SQUARE = 100_000, 4
MAX_SCORES = 8_000_000  # pairs of a query and a key, for the same reason
SUMMARY_SHARE = 0.25  # of the tolerance: a thread merges again at every step, so each merge must be smaller
FINER = 0.05  # of the tolerance: queries and keys are merged finely, and their scores then show what matters
UNSEEN = 1e-8  # entries are passed over if all of them together move a summary by less than this, under its gauge
FAR_BELOW = -1e3  # stands for the score of such an entry when rows of scores are compared
MAX_LEAK = 2.0  # under the gauge: later positions that can move a read by more are plainly looked at
BYTES_PER_SCORE, BYTES_PER_READ = 64, 300  # with the copies and the hash tables that are made of them


@dataclass(frozen=True)
class Inputs:
    """What the heads of one block read."""

    rows: Residual  # one for each class
    prompt: FloatArray  # [position, d_model]
    causal: bool


def run_head(
    head: LiveHead, inputs: Inputs, levels: LayeredDag, source: IntArray, merger: Merger
) -> tuple[HeadRun, FloatArray]:
    """The letters of `levels` stand for the input classes `source` [letter].

    Gives the record, and [read class, out] what each class of reads adds to the stream.
    """
    query_class, query = _project(head.query, head.query_gauge, 1 / FINER, inputs, merger)
    key_class, key = _project(head.key, head.key_gauge, 1 / FINER, inputs, merger)
    queries, keys = len(query.merge.kept.values), len(key.merge.kept.values)
    if queries * keys > MAX_SCORES:
        raise NoGaps
    merger.need(queries * keys * BYTES_PER_SCORE)
    value_class, value = _project(head.value, head.value_gauge, 1.0, inputs, merger)

    scores, summaries = _scores_and_summaries(head, query, key, value)
    start, offered = summaries[:queries], summaries[queries:]
    gauged = summaries[:, 1:FIRST_MEAN]
    spread = float((gauged.max(0) - gauged.min(0)).max())
    floor = np.log(UNSEEN / levels.length / max(spread, LOG_WEIGHT)) if len(inputs.prompt) else -np.inf
    seen = scores > floor
    alike = merger.cluster(np.concatenate([np.where(seen, scores, FAR_BELOW) * LOG_WEIGHT, gauged[:queries]], axis=1))
    tables = Head(
        query=alike.number.take(query_class.take(source)),
        key=key_class.take(source),
        value=value_class.take(source),
        score=np.where(seen, scores, -np.inf).take(alike.first, axis=0),
        values=offered,
        start=start.take(alike.first, axis=0),
        fold=Fold.SOFTMAX,
        compared=FIRST_MEAN,
        tolerance=merger.tolerance * SUMMARY_SHARE,
    )
    threads = _threads(levels, tables, merger)

    top_later = -np.inf if inputs.causal else _top_later(query, key, tables, threads, levels)
    if math.exp(min(top_later, 0)) * levels.length * spread > MAX_LEAK:
        raise LooksAhead

    summary_of_read, first_read = number_rows(threads.reads[:, 1:])
    means = threads.summaries.take(threads.reads[:, 1][first_read], axis=0)
    reads = merger.cluster(means[:, 1:FIRST_MEAN])
    merger.need(len(reads.first) * len(head.writes) * 16 + len(threads.reads) * BYTES_PER_READ)
    claimed = tables.score.take(alike.number, axis=0)  # [query class, key class]
    kept = np.isfinite(claimed)
    run = HeadRun(
        head=head,
        query=query,
        key=key,
        value=value,
        score_moved=float(np.abs(scores - claimed)[kept].max(initial=0)),
        start_moved=furthest(start[:, FIRST_MEAN:], alike),
        top_unseen=float(scores[~kept].max(initial=-np.inf)),
        top_later=top_later,
        read_moved=furthest(means[:, FIRST_MEAN:], reads),
        levels=levels,
        tables=tables,
        threads=threads,
        read_class=reads.number.take(summary_of_read),
    )
    return run, means.take(reads.first, axis=0)[:, FIRST_MEAN:] @ head.out


def _project(linear: Linear, gauge: Gauge, scale: float, inputs: Inputs, merger: Merger) -> tuple[IntArray, Projection]:
    """The class [input class] of each input as this map sees it, and the map's output for each class."""
    number, merge = merger.merge(inputs.rows, gauge, inputs.prompt, scale)
    return number, Projection(linear, merge, linear(np.concatenate([merge.kept.values, merge.prompt])))


def _scores_and_summaries(
    head: LiveHead, query: Projection, key: Projection, value: Projection
) -> tuple[FloatArray, FloatArray]:
    """Scores [query, key], and summaries [query + value, column]: of the prompt alone, and then of one entry."""
    queries, keys, values = len(query.merge.kept.values), len(key.merge.kept.values), len(value.merge.kept.values)
    all_scores = query.rows[:queries] @ key.rows.T
    scores, on_prompt = all_scores[:, :keys], all_scores[:, keys:]
    summaries = np.zeros((queries + values, FIRST_MEAN + value.rows.shape[1]))
    means = summaries[:, FIRST_MEAN:]
    means[queries:] = value.rows[:values]
    if len(key.merge.prompt):
        # Scores count from the prompt's log Z, so that what lies far below it need never be looked at.
        log_z = np.logaddexp.reduce(on_prompt, axis=1, keepdims=True)
        scores = scores - log_z
        means[:queries] = np.exp(on_prompt - log_z) @ value.rows[values:]
    else:
        summaries[:queries, 0] = EMPTY * LOG_WEIGHT
    summaries[:, 1:FIRST_MEAN] = means @ head.read_gauge
    return scores, summaries


def _threads(levels: LayeredDag, tables: Head, merger: Merger) -> QueryStates:
    most = SUMMARIES + SUMMARIES_PER_SQUARE * levels.length**2
    threads = follow(levels, tables, merger.budget.memory / 2, most)
    if isinstance(threads, Overflow):
        raise NoGaps if threads.by_summaries else Exhausted("memory", threads.reached)
    merger.note(threads.widest, len(threads.rows))
    return threads


def _top_later(query: Projection, key: Projection, tables: Head, threads: QueryStates, levels: LayeredDag) -> float:
    """For a model with no causal mask: the highest log weight of a later position, beside all earlier ones."""
    position = np.repeat(np.arange(levels.length), levels.sizes[:-1])[:, None] + 0 * levels.letter  # [node, symbol]
    last_offered = np.zeros(tables.score.shape[1], int)  # [key]
    np.maximum.at(last_offered, tables.key[levels.letter], position)
    first_asked = np.full(len(tables.score), levels.length)  # [query]
    np.minimum.at(first_asked, tables.query[levels.letter], position)
    least_log_z = np.full(len(tables.score), np.inf)  # [query]
    read_log_z = threads.summaries[threads.reads[:, 1], 0] / LOG_WEIGHT
    np.minimum.at(least_log_z, tables.query[threads.reads[:, 0]], read_log_z)
    from_word = (tables.score - least_log_z[:, None]).max(where=last_offered > first_asked[:, None], initial=-np.inf)

    # The prompt looks ahead too, and what it then holds would depend on the word.
    queries, keys = len(query.merge.kept.values), len(key.merge.kept.values)
    scores = query.rows[queries:] @ key.rows.T
    own = scores[:, keys:].max(1, keepdims=True, initial=-np.inf)
    return float(max(from_word, (scores[:, :keys] - own).max(initial=-np.inf)))
