"""The records that a pass of the cascade yields: each step that it took, and the error of each merge.

The *cascade* extracts a transformer's automaton by evaluating it on all words at once, head by head, and merging equal
key-value caches. A *pass* is one run of it through the model. `radii.py` turns the records into a bound on the error
of the logits, and `cachestate.interpret.head_formulas` into a description of each head.

- A *row* is a residual vector that occurs on some word. The *prompt* is the fixed tokens before every word.
- Vectors that are merged form a *class*, and one *representative* replaces them. Fields named `moved` measure the
  error that this causes. A *column* is one of the residual coordinates that are stored for each row.
- The words are the paths of a layered DAG. An edge's *letter* is the integer that it outputs, such as a row's class.
- A *summary* is all that one query gets from a cache: log Z (the log of the softmax denominator) and the mean value.
  *Folding* updates it with one more cache entry.
- A *per-query state* is a node of the DAG, a query, and a summary that this query gets on some word to that node.
- A *read* is a pair of an edge's letter and a summary that the edge's own query gets. It determines the head's output.
- A *sketch* is a weighted random projection of a vector. Vectors are merged if their sketches lie within a tolerance.
- A head or neuron is *live* if it can affect the output. `LiveHead` and `LiveMlp` hold the weights of such parts.

The shape [value] means one entry for each dimension of the head's values.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.query_states import LOG_WEIGHT, Head, QueryStates, softmax_update
from cachestate.extractor.cascade.circuit import Linear, LiveHead, LiveMlp, SkipBound
from cachestate.extractor.cascade.residual import SKETCH_SIZE, Vectors, greater
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.jit import in_place  # compiles a function with numba
from cachestate.util.matrix_maxima import largest

# A summary is stored as log Z times LOG_WEIGHT, then the mean's sketch, and from this index on the mean. The factor
# lets one tolerance serve for comparing both log Z and the sketch.
MEAN_OFFSET = 1 + SKETCH_SIZE


@dataclass(frozen=True)
class Merge:
    """A clustering of rows, in which one representative replaces all the rows of its class."""

    kept: Vectors  # the representatives, with their entries in `values` [class, column]
    prompt: FloatArray  # [position, column] the prompt's residual vectors at this point, which are never merged
    moved: FloatArray  # [column] the largest distance from a row to its representative

    @cached_property
    def size(self) -> FloatArray:
        """An upper bound [column] on the absolute value of every row and every vector of the prompt."""
        kept = largest(self.kept.values).in_column + self.moved
        return np.maximum(kept, largest(self.prompt).in_column)


@dataclass(frozen=True)
class BlockInput:
    """The merge of the rows before a block's attention. Its representatives are the input of the block's heads."""

    merge: Merge


@dataclass(frozen=True)
class Projection:
    """A head's distinct queries, keys or values."""

    linear: Linear  # the map from the residual stream
    merge: Merge  # of the rows, compared only on the coordinates that `linear` uses
    rows: FloatArray  # [class + prompt position, d_head] the map's outputs on the representatives, then on the prompt


@dataclass(frozen=True)
class FoldErrors:
    """Maxima over all steps that fold one cache entry into a summary.

    In a step, `share` is the new entry's fraction of the total attention weight, and `rest` is 1 - share.
    """

    moved: FloatArray  # [value] the distance from the updated mean to the mean of its representative summary
    log_moved: float  # the same for log Z
    deviation: FloatArray  # [value] share * rest * |value - old mean|
    mixing: float  # share * rest


@dataclass(frozen=True)
class HeadRun:
    """One head evaluated on all words, with the error of each approximation that was made."""

    head: LiveHead
    query: Projection
    key: Projection
    value: Projection
    score_moved: float  # the largest change in a score from merging queries with similar scores
    start_moved: FloatArray  # [value] the largest change from merging queries in the mean value over the prompt
    max_skipped_score: float  # the highest score of a cache entry left out as negligible, minus the prompt's log Z
    max_later_score: float  # the highest log weight that a later position could get; -inf in a causal model
    read_moved: FloatArray  # [value] the largest change in a mean from merging reads
    dag: LayeredDag  # the DAG that the head took as input
    # The same head as lookup tables: each letter's query, key and value, the scores, and each query's summary of the
    # prompt (`start`).
    tables: Head
    query_states: QueryStates  # with the distinct summaries, and the folding steps between them
    read_class: IntArray  # [read] the class of its mean value, after similar means are merged

    @cached_property
    def folds(self) -> FoldErrors:
        """The errors of folding, including the merge of each query's initial summary."""
        states = self.query_states
        # `states.start` is the index of the summary that replaced each query's initial one.
        moved = largest(self.tables.start - states.summaries.take(states.start, axis=0)).in_column
        deviation = np.zeros(len(moved))
        log_moved, mixing = _measure_folds(
            states.steps, states.scores, self.tables.values, states.summaries, LOG_WEIGHT, MEAN_OFFSET, moved, deviation
        )
        return FoldErrors(moved[MEAN_OFFSET:], log_moved, deviation[MEAN_OFFSET:], mixing)


@dataclass(frozen=True)
class HeadProduct:
    """The DAG after a head, which is the product of the head's per-query states over all queries.

    Each of its nodes is a *cache class*: a set of key-value caches that behave alike. It is built only after the layers
    up to the next head have run, which shows which of this head's reads they tell apart.
    """

    run: HeadRun
    letter: IntArray  # [read] the letter that the new DAG outputs for it
    sizes: list[int]  # [position] the number of cache classes


@dataclass(frozen=True)
class MlpRun:
    """An MLP evaluated once for each class of its inputs."""

    mlp: LiveMlp
    merge: Merge  # applies only to the MLP's inputs; the residual stream keeps the unmerged rows


@dataclass(frozen=True)
class Skipped:
    """Heads or neurons that were not run because their output weights are only rounding noise."""

    skip_bound: SkipBound  # bounds what they would have added, given the `size` of their input
    size: FloatArray  # [d_model] an upper bound on the absolute value of every row and vector of the prompt


@dataclass(frozen=True)
class Outcome:
    """The last record of a pass, with the label of every word."""

    output: Linear  # the unembedding
    merge: Merge  # of the rows that enter the unembedding
    names: tuple[str, ...]  # the labels
    dag: LayeredDag  # its letters are indices into `names`
    empty: int | None  # the index of the empty word's label, if it has one
    min_margin: float  # the smallest gap in logits between the best label and the next, over the representatives
    widest: float  # the largest distance between merged sketches
    size: int  # the total number of per-query states and cache classes (see `HeadProduct`) that were built


Record = BlockInput | HeadRun | HeadProduct | MlpRun | Skipped | Outcome


@in_place
def _measure_folds(
    steps: IntArray, scores: FloatArray, values: FloatArray, summaries: FloatArray, log_weight: float, first_mean: int,
    moved: FloatArray, deviation: FloatArray,
) -> tuple[float, float]:  # fmt: skip
    """Compute the fields of `FoldErrors`.

    `moved` and `deviation` [summary column] are raised in place, and `log_moved` and `mixing` are returned. A row of
    `steps` holds the indices of the old summary, the entry's score, the entry's value, and the new summary.
    """
    log_moved = moved[0] / log_weight
    mixing = 0.0
    for step in range(len(steps)):
        old = steps[step, 0]
        new = steps[step, 3]
        rest, share, log_z = softmax_update(summaries[old, 0] / log_weight, scores[steps[step, 1]])
        log_moved = greater(log_moved, abs(log_z - summaries[new, 0] / log_weight))
        mixing = greater(mixing, share * rest)
        for column in range(first_mean, len(moved)):
            mean = summaries[old, column]
            value = values[steps[step, 2], column]
            folded = rest * mean + share * value
            moved[column] = greater(moved[column], abs(folded - summaries[new, column]))
            deviation[column] = greater(deviation[column], share * rest * abs(value - mean))
    return log_moved, mixing
