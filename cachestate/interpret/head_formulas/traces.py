"""From the records of a pass of the cascade: what each live head reads, and what comes of that."""

from dataclasses import dataclass

import numpy as np

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.product import multiply
from cachestate.automata.layered.rows import number_rows
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.passes import Prepared, run_pass
from cachestate.extractor.cascade.records import Multiplied
from cachestate.util.arrays import BoolArray, IntArray
from cachestate.util.budget import Budget

ATTENDED = 3.0  # a key is attended to if its score is this close to the query's best, and to the prompt's


@dataclass(frozen=True)
class HeadTrace:
    block: int
    head: int
    levels: LayeredDag  # its letters are the rows of the arrays below
    before: IntArray  # the class of the residual vector that the head is given
    after: IntArray  # the class of what later blocks see once the head and its MLPs have run
    read: IntArray  # the class of what the head reads
    query: IntArray
    key: IntArray
    value: IntArray
    attends: BoolArray  # [query, key]

    @property
    def attended(self) -> BoolArray:
        """[letter] whether any query attends to it."""
        return np.asarray(self.attends.any(0))[self.key]


def trace_heads(backend: ReferenceBackend, length: int, tolerance: float, budget: Budget) -> list[HeadTrace]:
    records = run_pass(Prepared.of(backend), length, tolerance, budget)
    return [_trace(record, budget.memory / 3) for record in records if isinstance(record, Multiplied)]


def _trace(record: Multiplied, memory: float) -> HeadTrace:
    """A letter is a pair: what the head was given, and what came of that."""
    run, tables = record.run, record.run.tables
    given = run.threads.reads[:, 0]  # [read]
    letter, first = number_rows(np.column_stack([given, record.letter]))
    before = given[first]
    return HeadTrace(
        block=run.head.block,
        head=run.head.number,
        levels=multiply(run.levels, run.threads, letter, memory).minimal(),
        before=before,
        after=record.letter[first],
        read=run.read_class[first],
        query=tables.query[before],
        key=tables.key[before],
        value=tables.value[before],
        attends=tables.score >= np.maximum(tables.score.max(1, keepdims=True), 0) - ATTENDED,
    )
