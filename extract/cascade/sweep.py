"""One pass through the live blocks, at one tolerance and for one length.

The state between steps is a set of residual vectors, the *rows*, and a recipe for the transducer that writes
them. The recipe is used as late as it can be: by then the MLPs have run and most rows have merged.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from cachestate.automata.levelled.levels import Levels
from cachestate.automata.levelled.product import multiply
from cachestate.automata.levelled.rows import FloatArray, IntArray, Numbering, cluster_rows, ints, number_rows
from cachestate.automata.levelled.threads import EMPTY, LOG_WEIGHT, Fold, Head, Overflow, Threads, follow
from cachestate.extractor.budget import Budget
from cachestate.extractor.cascade.liveness import COLUMNS, Linear, LiveBlock, LiveHead, live_circuit
from cachestate.extractor.cascade.residual import Residual
from cachestate.extractor.labels import softmax
from cachestate.extractor.survey import Bounds
from cachestate.extractor.task import Task

# Exact level sets give a head some N * N summaries at most. Well past that, caches plainly do not cluster.
SUMMARIES, SUMMARIES_PER_SQUARE, MAX_SCORES = 100_000, 4, 8_000_000
SUMMARY_SHARE = 0.25  # of the tolerance: log Z can be noisy without harm, so gaps are sought in the reads
MAX_LEAK = 2.0  # in units of tolerance; stock Tracr's masks let about this much through
FINER = 0.05  # queries and keys are first merged this much more finely; their scores then show what matters
UNSEEN = 1e-4  # entries are passed over if all of them together move a summary by this share of the tolerance


class Exhausted(Exception):
    def __init__(self, budget: str, shorter: int) -> None:
        self.budget, self.shorter = budget, shorter


class NoGaps(Exception):
    """The model's caches do not fall into clean classes."""


class LooksAhead(Exception):
    """A head of a bidirectional model reads later positions, so the model has no cache."""


@dataclass(frozen=True)
class Swept:
    levels: Levels  # its letters are labels
    empty: int | None
    min_margin: float
    widest: float  # merge, in units of tolerance
    cache_classes: dict[int, list[int]]
    size: int  # threads and classes met
    bounds: Bounds | None = None


class Sweep:
    by_coordinate = False

    def __init__(self, task: Task, length: int, tolerance: float, budget: Budget) -> None:
        self.task, self.length, self.tolerance, self.budget = task, length, tolerance, budget
        self.circuit = live_circuit(task.network, tolerance, self.by_coordinate)
        self.widest, self.size = self.circuit.neglected, 0
        self.cache_classes: dict[int, list[int]] = {}
        self.realise: Callable[[IntArray], Levels] = Levels.chain(length, len(task.symbols)).rewritten
        self.pending: int | None = None  # the block whose cache classes `realise` will make

    def run(self) -> Swept:
        prompt, rows = self.prompt_vectors(), self.embedded()
        with self.budget.bar("cascade", len(self.circuit.blocks), "block") as bar:
            for block in self.circuit.blocks:
                if block.heads and self.length:
                    rows = self.attention(block, rows, prompt[block.number])
                rows = self.mlp(block, rows.shifted(block.constant))
                bar.update()
        number, vectors = self.distinct(rows, self.circuit.output_probe)
        self.need(len(vectors) * len(self.task.outputs) * 32)
        if self.task.has_empty:
            vectors = np.vstack([vectors, prompt[-1][-1]])
        labels, margins = self.read_out(vectors)
        levels, empty = self.settle(labels[number]), int(labels[-1]) if self.task.has_empty else None
        return Swept(levels, empty, float(margins.min(initial=np.inf)), self.widest, self.cache_classes, self.size)

    def prompt_vectors(self) -> list[FloatArray]:
        """[block + 1][position, d_model] what enters each block at the prompt, and what leaves the last."""
        network, residuals = self.task.network, []  # type: ignore[var-annotated]
        if not self.task.prompt:
            return [np.zeros((0, network.tokens.shape[1]))] * (len(network.blocks) + 1)
        network.run(self.task.tokens([self.task.prompt]), residuals=residuals)
        return [x[0].cpu().numpy() for x in residuals]

    def embedded(self) -> Residual:
        network, start, symbols = self.task.network, len(self.task.prompt), len(self.task.symbols)
        assert network.positions is not None
        tokens = network.tokens[list(self.task.symbols)].double().cpu().numpy()
        positions = network.positions[start : start + self.length].cpu().numpy()
        letter = ints(np.arange(self.length * symbols))
        return Residual((tokens, positions), (letter % symbols, letter // symbols), np.zeros(tokens.shape[1]))

    def attention(self, block: LiveBlock, rows: Residual, prompt: FloatArray) -> Residual:
        """Heads are applied one at a time. All read the block's input, which stays the first term of the rows."""
        letter, inputs = self.inputs_of(block, rows)
        rows = Residual.of(inputs)
        for head in block.heads:
            if head is not block.heads[0]:
                letter, first = number_rows(np.column_stack(rows.entries))
                rows = rows.select(first)
            levels = self.settle(letter)
            tables = self.head_tables(head, inputs, rows.entries[0], prompt, levels)
            threads = follow(levels, tables, self.budget.memory / 2, SUMMARIES + SUMMARIES_PER_SQUARE * self.length**2)
            if isinstance(threads, Overflow):
                raise NoGaps if threads.by_summaries else Exhausted("memory", threads.reached)
            if not self.task.causal:
                scores = head.query(prompt) @ head.key(np.vstack([prompt, inputs])).T
                self.check_looks_back(tables, threads, levels, (scores[:, 1:] - scores[:, :1]).max(initial=-np.inf))
            self.widest, self.size = max(self.widest, threads.widest), self.size + len(threads.rows)
            self.realise, self.pending = partial(multiply, levels, threads, memory=self.budget.memory / 3), block.number
            rows = rows.select(threads.reads[:, 0]).plus(*self.reads(head, threads))
        return rows

    def inputs_of(self, block: LiveBlock, rows: Residual) -> tuple[IntArray, FloatArray]:
        return self.distinct(rows, block.before)

    def head_tables(self, head: LiveHead, x: FloatArray, source: IntArray, prompt: FloatArray, levels: Levels) -> Head:
        query, key = (self.cluster(x @ probe * LOG_WEIGHT, FINER) for probe in (head.query_probe, head.key_probe))
        if len(query.first) * len(key.first) > MAX_SCORES:
            raise NoGaps
        value = self.cluster(x @ (head.value.weight @ head.read_probe))
        self.need(len(query.first) * len(key.first) * 64)
        queries, offered = head.query(x[query.first]), head.value(x[value.first])
        score = queries @ head.key(x[key.first]).T

        def summaries(log_z: float, means: FloatArray) -> FloatArray:
            return np.hstack([np.full((len(means), 1), log_z), means @ head.read_probe, means])

        values = summaries(0, offered)
        if len(prompt):  # scores count from the prompt's log Z, so what is far below that is never seen
            before = queries @ head.key(prompt).T
            score -= np.logaddexp.reduce(before, axis=1, keepdims=True)
            start = summaries(0, softmax(before) @ head.value(prompt))
            spread = np.ptp(np.vstack([start, values])[:, 1 : 1 + COLUMNS], axis=0).max()
            floor = (
                np.log(UNSEEN * min(self.tolerance, 1e-4) / self.length / max(spread, LOG_WEIGHT)) if spread else np.inf
            )
        else:
            start, floor = summaries(EMPTY * LOG_WEIGHT, np.zeros((len(queries), offered.shape[1]))), -np.inf
        seen = score > floor
        alike = self.cluster(np.hstack([np.where(seen, score, -1e3) * LOG_WEIGHT, start[:, 1 : 1 + COLUMNS]]))
        tables = alike.number[query.number[source]], key.number[source], value.number[source]
        score = np.where(seen, score, -np.inf)[alike.first]
        return Head(
            *tables, score, values, start[alike.first], Fold.SOFTMAX, 1 + COLUMNS, self.tolerance * SUMMARY_SHARE
        )

    def reads(self, head: LiveHead, threads: Threads) -> tuple[FloatArray, IntArray]:
        """What the head can add to the residual stream, and which of those each read adds."""
        summary, first = number_rows(threads.reads[:, 1:])
        means = threads.summaries[threads.reads[first, 1]]
        alike = self.cluster(means[:, 1 : 1 + COLUMNS])
        self.need(len(alike.first) * head.out.shape[1] * 16 + len(threads.reads) * 300)
        return means[alike.first, 1 + COLUMNS :] @ head.out, alike.number[summary]

    def check_looks_back(self, tables: Head, threads: Threads, levels: Levels, from_prompt: float) -> None:
        """What later positions could add to a read counts as a merge. `from_prompt` is the prompt's own top score."""
        level = np.repeat(np.arange(self.length), levels.sizes[:-1])[:, None] + 0 * levels.letter
        last, first = np.zeros(tables.score.shape[1], int), np.full(len(tables.score), self.length)
        np.maximum.at(last, tables.key[levels.letter], level)
        np.minimum.at(first, tables.query[levels.letter], level)
        log_z = np.full(len(tables.score), np.inf)
        np.minimum.at(log_z, tables.query[threads.reads[:, 0]], threads.summaries[threads.reads[:, 1], 0] / LOG_WEIGHT)
        later = max(np.where(last > first[:, None], tables.score - log_z[:, None], -np.inf).max(), from_prompt)
        spread = np.ptp(np.vstack([tables.values, tables.start])[:, 1 : 1 + COLUMNS], axis=0).max()
        if (leak := np.exp(min(later, 0)) * self.length * spread) > MAX_LEAK:
            raise LooksAhead
        self.widest = max(self.widest, leak)

    def mlp(self, block: LiveBlock, rows: Residual) -> Residual:
        if not len(block.up.bias):
            return rows.shifted(block.down.bias)
        number, x = self.distinct(rows, block.mlp_probe)
        step = max(2**19 // len(block.up.bias), 64)  # rows whose neurons stay in the processor's cache
        for start in range(0, len(x), step):
            x[start : start + step] = self.neurons(block, x[start : start + step])
            self.need(0)
        return rows.plus(x, number)

    def neurons(self, block: LiveBlock, x: FloatArray) -> FloatArray:
        hidden = block.up(x)
        return block.down(np.maximum(hidden, 0, out=hidden))

    def read_out(self, vectors: FloatArray) -> tuple[IntArray, FloatArray]:
        return self.task.labeller(Linear.of(self.task.network.output)(vectors))

    def distinct(self, rows: Residual, probe: FloatArray) -> tuple[IntArray, FloatArray]:
        """Each row's class under the probe, and a vector for each class."""
        number, first = self.cluster(rows.probed(probe))
        self.need(len(first) * len(probe) * 16 + sum(table.nbytes for table in rows.tables))
        return number, rows.select(first).vectors()

    def cluster(self, rows: FloatArray, share: float = 1.0) -> Numbering:
        numbering, widest = cluster_rows(rows, self.tolerance * share)
        self.widest = max(self.widest, widest)
        return numbering

    def settle(self, letter: IntArray) -> Levels:
        levels = self.realise(letter)
        if levels.length < self.length:
            raise Exhausted("memory", levels.length)
        if self.pending is not None:
            self.cache_classes[self.pending] = levels.sizes
        self.size += len(levels.target)
        self.need(0)
        return levels.minimal()

    def need(self, size: float) -> None:
        if self.budget.left < 0 and self.length:
            raise Exhausted("seconds", 0)
        if size > self.budget.memory / 2:
            raise Exhausted("memory", self.length * 3 // 4)
