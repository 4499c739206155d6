"""What a pass of the cascade did, step by step, with the distance that each merge moved anything.

`radii.py` turns these records into a bound on the margin, and `analysis/summaries/traces.py` into what each head reads.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.query_states import LOG_WEIGHT, Head, QueryStates, shares
from cachestate.extractor.cascade.circuit import Linear, LiveHead, LiveMlp, Spill
from cachestate.extractor.cascade.residual import MIXTURES, Vectors, greater
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.jit import in_place
from cachestate.util.matrix_maxima import largest

FIRST_MEAN = 1 + MIXTURES  # a summary's columns: log Z times LOG_WEIGHT, the mean under the gauge, and the mean itself


@dataclass(frozen=True)
class Merge:
    """Rows were put in classes, and one of each class stands for the others."""

    kept: Vectors  # [class]
    prompt: FloatArray  # [position, column] the prompt's own vectors at this point, which are never merged
    moved: FloatArray  # [column] the furthest that a row is from the one that stands for it

    @cached_property
    def size(self) -> FloatArray:
        """[column] no row is larger, and no vector of the prompt."""
        kept = largest(self.kept.values).in_column + self.moved
        return np.maximum(kept, largest(self.prompt).in_column)


@dataclass(frozen=True)
class Entered:
    """The rows were replaced by one for each class, and these are what a block's heads read."""

    merge: Merge


@dataclass(frozen=True)
class Projection:
    """A head's queries, keys or values."""

    linear: Linear
    merge: Merge  # of the coordinates that it reads
    rows: FloatArray  # [class + prompt position, d_head]


@dataclass(frozen=True)
class Folds:
    """The worst that any step of a thread did, when it folded one entry into a summary."""

    moved: FloatArray  # [value] from the folded mean to the summary that was kept for it
    log_moved: float  # the same for log Z
    pull: FloatArray  # [value] share * rest * |value - old mean|, where the entry has `share` of the new weight
    mixing: float  # share * rest


@dataclass(frozen=True)
class HeadRun:
    head: LiveHead
    query: Projection
    key: Projection
    value: Projection
    score_moved: float  # the furthest that a score was moved when queries with like scores became one
    start_moved: FloatArray  # [value] the same for the mean over the prompt
    top_unseen: float  # the highest score of an entry that was passed over; scores count from the prompt's log Z
    top_later: float  # the highest log weight that a head could give a later position; -inf in a causal model
    read_moved: FloatArray  # [value] from what a move reads to what it is taken to read
    levels: LayeredDag  # what the head ran over
    tables: Head
    threads: QueryStates
    read_class: IntArray  # [read]

    @cached_property
    def folds(self) -> Folds:
        threads = self.threads
        moved = largest(self.tables.start - threads.summaries.take(threads.start, axis=0)).in_column
        pull = np.zeros(len(moved))
        log_moved, mixing = _measure_folds(
            threads.steps, threads.scores, self.tables.values, threads.summaries, LOG_WEIGHT, FIRST_MEAN, moved, pull
        )
        return Folds(moved[FIRST_MEAN:], log_moved, pull[FIRST_MEAN:], mixing)


@dataclass(frozen=True)
class Multiplied:
    """A head's threads became cache classes, once it was known what later parts see of each read."""

    run: HeadRun
    letter: IntArray  # [read] that class
    sizes: list[int]  # [position] the number of cache classes


@dataclass(frozen=True)
class MlpRun:
    mlp: LiveMlp
    merge: Merge  # of its inputs only; the stream keeps its rows


@dataclass(frozen=True)
class Skipped:
    spill: Spill
    size: FloatArray  # [d_model] no row is larger, and no vector of the prompt


@dataclass(frozen=True)
class Outcome:
    """The last record of a pass."""

    output: Linear
    merge: Merge
    names: tuple[str, ...]
    levels: LayeredDag  # its letters are places in `names`
    empty: int | None  # the label of the empty word
    min_margin: float  # of the rows that were kept
    widest: float  # the widest merge, under its gauge
    size: int  # threads and cache classes met


Record = Entered | HeadRun | Multiplied | MlpRun | Skipped | Outcome


@in_place
def _measure_folds(
    steps: IntArray, scores: FloatArray, values: FloatArray, summaries: FloatArray, log_weight: float, first_mean: int,
    moved: FloatArray, pull: FloatArray,
) -> tuple[float, float]:  # fmt: skip
    """The fields of `Folds`. It raises the last two [column of a summary], and gives `log_moved` and `mixing`."""
    log_moved = moved[0] / log_weight
    mixing = 0.0
    for step in range(len(steps)):
        old = steps[step, 0]
        new = steps[step, 3]
        rest, share, log_z = shares(summaries[old, 0] / log_weight, scores[steps[step, 1]])
        log_moved = greater(log_moved, abs(log_z - summaries[new, 0] / log_weight))
        mixing = greater(mixing, share * rest)
        for column in range(first_mean, len(moved)):
            mean = summaries[old, column]
            offered = values[steps[step, 2], column]
            folded = rest * mean + share * offered
            moved[column] = greater(moved[column], abs(folded - summaries[new, column]))
            pull[column] = greater(pull[column], share * rest * abs(offered - mean))
    return log_moved, mixing
