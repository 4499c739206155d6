"""Record each head's exact behaviour on all words, as a transducer, from one pass of the cascade.

The *cascade* is the exact extraction that merges equal key-value caches, head by head. It groups equal vectors into
numbered *classes*. A head's behaviour is then a layered DAG with one layer for each position, in which each transition
takes a symbol and outputs a *letter*. Here a letter is a number that stands for a pair of classes: the head's input at
that position, and the result that later blocks see. A head's *read* is its attention-weighted mean of values.
"""

from dataclasses import dataclass

import numpy as np

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.product import cache_class_product
from cachestate.automata.layered.rows import number_rows
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.passes import PreparedModel, run_pass
from cachestate.extractor.cascade.records import HeadProduct
from cachestate.util.arrays import BoolArray, IntArray
from cachestate.util.budget import Budget

# A key counts as attended to if its score is at most this far below the query's best score. The prompt (the fixed
# tokens before every word) competes too. Scores are stored relative to the prompt's, which is therefore 0.
MAX_SCORE_GAP = 3.0


@dataclass(frozen=True)
class HeadTrace:
    """One head's transducer, and the classes that each of its letters stands for."""

    block: int
    head: int
    dag: LayeredDag  # its letters index the arrays below
    input_class: IntArray  # [letter] the class of the residual vector that enters the head
    output_class: IntArray  # [letter] the class of what later blocks see, after the head and the MLPs that read it
    read_class: IntArray  # [letter] the class of the head's read, before any MLP has run
    query: IntArray  # [letter] the class of the query
    key: IntArray  # [letter] the class of the key
    value: IntArray  # [letter] the class of the value
    attends: BoolArray  # [query, key] whether that query attends to that key

    @property
    def attended(self) -> BoolArray:
        """For each letter, whether any query attends to its key."""
        return np.asarray(self.attends.any(0))[self.key]


def trace_heads(backend: ReferenceBackend, length: int, tolerance: float, budget: Budget) -> list[HeadTrace]:
    """Run the cascade on all words of up to `length` symbols, and return a trace of each head that affects the output.

    `backend` holds the model. Vectors that lie within `tolerance` of each other are merged into one class.
    """
    # The cascade yields a record of each of its steps. The record for a head is a `HeadProduct`.
    records = run_pass(PreparedModel.of(backend), length, tolerance, budget)
    memory = budget.memory / 3  # the bytes allowed for building one transducer
    return [_trace(record, memory) for record in records if isinstance(record, HeadProduct)]


def _trace(record: HeadProduct, memory: float) -> HeadTrace:
    """Build a head's trace from the cascade's record of it, with a letter for each pair of input and output class."""
    # `run` is the head's evaluation on all words. `tables` has the scores, and each input's query, key and value.
    run, tables = record.run, record.run.tables
    # `query_states` has one automaton for each query, which tracks that query's read. Its `reads` [pair, 2] lists the
    # distinct pairs of an input class and a read. `record.letter` has each pair's output class, and `run.read_class`
    # the class of its read.
    inputs = run.query_states.reads[:, 0]
    # `number_rows` gives equal rows the same number, and also returns the first row with each number.
    letter, first = number_rows(np.column_stack([inputs, record.letter]))
    input_class = inputs[first]
    return HeadTrace(
        block=run.head.block,
        head=run.head.number,
        # The product of those automata over all queries, within `memory` bytes. Its nodes are classes of caches.
        dag=cache_class_product(run.dag, run.query_states, letter, memory).minimal(),
        input_class=input_class,
        output_class=record.letter[first],
        read_class=run.read_class[first],
        query=tables.query[input_class],
        key=tables.key[input_class],
        value=tables.value[input_class],
        attends=tables.score >= np.maximum(tables.score.max(1, keepdims=True), 0) - MAX_SCORE_GAP,
    )
