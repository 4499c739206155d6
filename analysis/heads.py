"""A sweep of the cascade that keeps, for each live head, the transducer of what it reads and what comes of that."""

from dataclasses import dataclass

import numpy as np

from cachestate.automata.levelled.levels import Levels
from cachestate.automata.levelled.product import multiply
from cachestate.automata.levelled.rows import BoolArray, FloatArray, IntArray, number_rows
from cachestate.automata.levelled.threads import Head, Threads
from cachestate.extractor.budget import Budget
from cachestate.extractor.cascade.liveness import LiveHead
from cachestate.extractor.cascade.sweep import Sweep
from cachestate.extractor.task import Task

ATTENDED = 3.0  # a key is attended to if its score is this close to the query's best, and to the prompt's


@dataclass(frozen=True)
class HeadTrace:
    block: int
    head: int
    levels: Levels  # its letters are the rows of the arrays below
    before: IntArray  # the class of the residual vector that the head is given
    after: IntArray  # the class of what later blocks see once the head and its MLPs have run
    read: IntArray  # the class of what the head reads
    query: IntArray
    key: IntArray
    value: IntArray
    attends: BoolArray  # [query, key]


class _Tracing(Sweep):
    def __init__(self, task: Task, length: int, tolerance: float, budget: Budget) -> None:
        super().__init__(task, length, tolerance, budget)
        self.traces: list[HeadTrace] = []
        self.open: tuple[int, Threads, IntArray] | None = None

    def head_tables(self, head: LiveHead, x: FloatArray, source: IntArray, prompt: FloatArray, levels: Levels) -> Head:
        self.levels, self.tables = levels, super().head_tables(head, x, source, prompt, levels)
        return self.tables

    def reads(self, head: LiveHead, threads: Threads) -> tuple[FloatArray, IntArray]:
        added, entry = super().reads(head, threads)
        self.open = head.number, threads, entry
        return added, entry

    def settle(self, letter: IntArray) -> Levels:
        if self.open is not None and self.pending is not None:
            (head, threads, read), tables = self.open, self.tables
            number, first = number_rows(np.column_stack([threads.reads[:, 0], letter]))
            before, levels = threads.reads[first, 0], multiply(self.levels, threads, number, self.budget.memory / 3)
            attends = tables.score >= np.maximum(tables.score.max(1, keepdims=True), 0) - ATTENDED
            classes = read[first], tables.query[before], tables.key[before], tables.value[before]
            self.traces.append(
                HeadTrace(self.pending, head, levels.minimal(), before, letter[first], *classes, attends)
            )
        return super().settle(letter)


def trace_heads(task: Task, length: int, tolerance: float, budget: Budget) -> list[HeadTrace]:
    (sweep := _Tracing(task, length, tolerance, budget)).run()
    return sweep.traces
