"""What a pass of the cascade did, step by step, with the distance that each merge moved anything.

`radii.py` turns these records into a bound on the margin, and `analysis/heads.py` into what each head reads.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cachestate.automata.levelled.levels import Levels
from cachestate.automata.levelled.threads import LOG_WEIGHT, Head, Threads
from cachestate.base.arrays import FloatArray, IntArray
from cachestate.base.loops import compiled
from cachestate.extractor.cascade.circuit import MIXTURES, Linear, LiveHead, LiveMlp, Spill
from cachestate.extractor.cascade.residual import Vectors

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
        kept = np.abs(self.kept.values).max(0, initial=0) + self.moved
        return np.maximum(kept, np.abs(self.prompt).max(0, initial=0))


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
    levels: Levels  # what the head ran over
    tables: Head
    threads: Threads
    read_class: IntArray  # [read]

    @cached_property
    def folds(self) -> Folds:
        threads = self.threads
        log_z = threads.summaries[:, 0] / LOG_WEIGHT
        values, means = (np.ascontiguousarray(rows[:, FIRST_MEAN:]) for rows in (self.tables.values, threads.summaries))
        moved, pull, worst = _measure_folds(threads.steps, threads.scores, values, log_z, means)
        at_start = np.abs(self.tables.start - threads.summaries[threads.start]).max(0)
        log_moved = float(np.maximum(worst[0], at_start[0] / LOG_WEIGHT))
        return Folds(np.maximum(moved, at_start[FIRST_MEAN:]), log_moved, pull, float(worst[1]))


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
    levels: Levels  # its letters are places in `names`
    empty: int | None  # the label of the empty word
    min_margin: float  # of the rows that were kept
    widest: float  # the widest merge, under its gauge
    size: int  # threads and cache classes met


Record = Entered | HeadRun | Multiplied | MlpRun | Skipped | Outcome


@compiled
def _measure_folds(
    steps: IntArray, scores: FloatArray, values: FloatArray, log_z: FloatArray, means: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The fields of `Folds`: `moved`, `pull`, and then `log_moved` and `mixing` together. np.maximum keeps a NaN."""
    moved = np.zeros(values.shape[1])
    pull = np.zeros(len(moved))
    worst = np.zeros(2)
    for step in range(len(steps)):
        old, score, value, new = steps[step, 0], scores[steps[step, 1]], steps[step, 2], steps[step, 3]
        before = log_z[old]
        lesser = np.exp(-abs(before - score))  # the smaller weight, as a share of the larger
        share, rest = 1 / (1 + lesser), lesser / (1 + lesser)
        if score < before:
            share, rest = rest, share
        after = max(before, score) + np.log1p(lesser)
        worst[0] = np.maximum(worst[0], abs(after - log_z[new]))
        worst[1] = np.maximum(worst[1], share * rest)
        for place in range(len(moved)):
            mean, offered = means[old, place], values[value, place]
            folded = rest * mean + share * offered
            moved[place] = np.maximum(moved[place], abs(folded - means[new, place]))
            pull[place] = np.maximum(pull[place], share * rest * abs(offered - mean))
    return moved, pull, worst
