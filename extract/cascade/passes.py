"""One pass through the live blocks, at one tolerance and for one length.

Between steps there are *rows*, which are residual vectors, and a levelled transducer that writes one row on each
move. The last head's threads are multiplied into that transducer as late as can be: by then the MLPs have run, and
most rows have merged.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.product import multiply
from cachestate.automata.layered.rows import number_rows
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.attention import Inputs, run_head
from cachestate.extractor.cascade.circuit import Circuit, LiveBlock, LiveMlp, Spill, array, live_circuit
from cachestate.extractor.cascade.frame import Frame, sparse_frame
from cachestate.extractor.cascade.merging import BYTES_PER_COORDINATE, Exhausted, Merger, NoGaps
from cachestate.extractor.cascade.records import Entered, HeadRun, MlpRun, Multiplied, Outcome, Record, Skipped
from cachestate.extractor.cascade.residual import Residual
from cachestate.extractor.cascade.stream import live_stream, token_vectors
from cachestate.tasks.task import Task
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget

BYTES_PER_LOGIT = 32  # a float, and the copies that are made of it


@dataclass(frozen=True)
class Prepared:
    """All that passes over one model have in common."""

    task: Task
    frame: Frame
    circuit: Circuit
    prompt: list[FloatArray]  # [2 * block + 1][position, d_model] before each block's attention and MLP, and at the end

    @staticmethod
    def of(backend: ReferenceBackend) -> "Prepared":
        frame = sparse_frame(backend.network)
        circuit = live_circuit(frame.network, frame.faint)
        return Prepared(backend.task, frame, circuit, live_stream(frame.network, circuit, backend.task.tokens.prompt))


def run_pass(prepared: Prepared, length: int, tolerance: float, budget: Budget) -> Iterator[Record]:
    """The records in order, ending with an `Outcome`. They come one by one, since together they can be large."""
    return _Pass(prepared, Merger(tolerance, length, budget)).records()


class _Pass:
    def __init__(self, prepared: Prepared, merger: Merger) -> None:
        self.prepared, self.merger = prepared, merger
        self.length = merger.length
        self.rows = self.embedded()
        self.pending: HeadRun | None = None  # the head whose reads the rows stand for; before any, they are moves

    def records(self) -> Iterator[Record]:
        blocks = self.prepared.circuit.blocks
        with self.merger.budget.bar("cascade", len(blocks), "block") as bar:
            for block in blocks:
                entering, middle = self.prepared.prompt[2 * block.number : 2 * block.number + 2]
                skipped = self.skipped(block.attention_spill, entering)
                if block.heads and self.length:
                    yield from self.attention(block, entering)
                yield from skipped
                self.rows = self.rows.shifted(block.attention_bias)

                skipped = self.skipped(block.mlp_spill, middle)
                if block.mlp is not None:
                    yield self.mlp(block.mlp, middle)
                yield from skipped
                self.rows = self.rows.shifted(block.mlp_bias)
                bar.update()
        yield from self.read_out()

    def embedded(self) -> Residual:
        """A row for each position and symbol, in the order of `LayeredDag.chain`."""
        network, task = self.prepared.frame.network, self.prepared.task
        assert network.positions is not None
        tokens = token_vectors(network, task.tokens.symbols)
        positions = array(network.positions)[len(task.tokens.prompt) :][: self.length]
        position, symbol = np.divmod(np.arange(self.length * len(tokens)), len(tokens))
        columns = np.arange(tokens.shape[1])
        rows = Residual.zeros(len(symbol), len(columns))
        return rows.plus(columns, tokens, symbol).plus(columns, positions, position)

    def skipped(self, spill: Spill | None, prompt: FloatArray) -> list[Skipped]:
        """It is measured before the live parts run and recorded after, since those do not read what it writes."""
        if spill is None:
            return []
        return [Skipped(spill, np.maximum(self.rows.size(), np.abs(prompt).max(0, initial=0)))]

    def attention(self, block: LiveBlock, prompt: FloatArray) -> Iterator[Record]:
        """Heads are applied one at a time. All read the block's input, which stays the first term of the rows."""
        letter, merge = self.merger.merge(self.rows, block.gauge, prompt)
        yield Entered(merge)
        each_once = np.arange(len(merge.kept.values), dtype=np.int32)
        zeros = Residual.zeros(len(each_once), prompt.shape[1])
        self.rows = zeros.plus(merge.kept.columns, merge.kept.values, each_once)
        inputs = Inputs(self.rows, prompt, self.prepared.frame.network.config.attention_dir == "causal")
        for head in block.heads:
            if head is not block.heads[0]:
                letter, first = number_rows(self.rows.entry.T)
                self.rows = self.rows.select(first)
            levels, multiplied = self.transducer(letter)
            yield from multiplied
            self.pending, added = run_head(head, inputs, levels, self.rows.entry[0], self.merger)
            yield self.pending
            reading_rows = self.rows.select(self.pending.threads.reads[:, 0])
            self.rows = reading_rows.plus(head.writes, added, self.pending.read_class)

    def mlp(self, mlp: LiveMlp, prompt: FloatArray) -> MlpRun:
        """It runs once for each distinct input."""
        number, merge = self.merger.merge(self.rows, mlp.gauge, prompt)
        inputs = merge.kept.values
        self.merger.need(len(inputs) * len(mlp.writes) * BYTES_PER_COORDINATE)
        added = np.empty((len(inputs), len(mlp.writes)))
        for first in range(0, len(inputs), mlp.neurons.chunk):
            chunk = slice(first, first + mlp.neurons.chunk)
            added[chunk] = mlp.neurons.carefully(inputs[chunk])
            self.merger.need(0)
        self.rows = self.rows.plus(mlp.writes, added, number)
        return MlpRun(mlp, merge)

    def read_out(self) -> Iterator[Record]:
        task, circuit = self.prepared.task, self.prepared.circuit
        number, merge = self.merger.merge(self.rows, circuit.output_gauge, self.prepared.prompt[-1])
        self.merger.need(len(merge.kept.values) * len(task.outputs) * BYTES_PER_LOGIT)
        empty_word = merge.prompt[-1:] if task.has_empty else merge.prompt[:0]
        logits = circuit.output(np.concatenate([merge.kept.values, empty_word]))
        if not np.isfinite(logits).all():  # a forward pass will tell whether that is the model's doing
            raise NoGaps
        reading = task.readout.read(torch.from_numpy(logits))
        levels, multiplied = self.transducer(reading.label.take(number))
        yield from multiplied
        yield Outcome(
            output=circuit.output,
            merge=merge,
            names=reading.names,
            levels=levels,
            empty=int(reading.label[-1]) if task.has_empty else None,
            min_margin=float(reading.margin.min(initial=np.inf)),
            widest=self.merger.widest,
            size=self.merger.size,
        )

    def transducer(self, letter: IntArray) -> tuple[LayeredDag, list[Multiplied]]:
        """The minimal transducer that writes `letter[row]` in place of each row, and the record of it, if any."""
        if self.pending is None:
            levels = LayeredDag.chain(self.length, len(self.prepared.task.tokens.symbols)).rewritten(letter)
            return levels.minimal(), []
        levels = multiply(self.pending.levels, self.pending.threads, letter, self.merger.budget.memory / 3)
        if levels.length < self.length:
            raise Exhausted("memory", levels.length)
        self.merger.note(0, len(levels.target))
        self.merger.need(0)
        return levels.minimal(), [Multiplied(self.pending, letter, levels.sizes)]
