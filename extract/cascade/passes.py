"""One pass of the cascade: the model's label for every word up to a length, at one merging tolerance.

The cascade runs a model on all words at once, head by head, and merges key-value caches that are equal within the
tolerance. It keeps a set of *rows* (the residual vectors that can occur) and a transducer that says which row occurs at
each position of each word. The transducer is a layered DAG with one layer per position, and the integer that an edge
outputs is its *letter*. At first there is one row for each position and symbol.

A head is evaluated as one small automaton for each distinct query, whose state is a node of the DAG together with what
that query gets from the cache so far. Each distinct *read*, a pair of an input row and an attention result, becomes a
new row. The product of these automata is the next transducer, whose nodes are classes of caches. That product is
delayed until the next head or the output needs it, because by then the MLPs have run and most rows have merged. Only
*live* heads and neurons, those that can affect the output, are run.

The *task* has the alphabet, the *prompt* (the fixed tokens before every word) and the *readout* from logits to labels.
In the methods below, `prompt` is the prompt's residual vectors. Each step yields a *record* of what it did, from which
its error is bounded later.

Rows are compared by their *sketch*, a random projection of the coordinates that later parts use. `Merger.merge` returns
each row's class, and a record whose `kept` holds a representative of each class: its `values` on those `columns`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.product import cache_class_product
from cachestate.automata.layered.rows import number_rows
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.attention import Inputs, run_head
from cachestate.extractor.cascade.circuit import Circuit, LiveBlock, LiveMlp, SkipBound, array, live_circuit
from cachestate.extractor.cascade.forward_pass import live_stream, token_vectors
from cachestate.extractor.cascade.merging import BYTES_PER_COORDINATE, BudgetExhausted, Merger, NoClusters
from cachestate.extractor.cascade.records import BlockInput, HeadProduct, HeadRun, MlpRun, Outcome, Record, Skipped
from cachestate.extractor.cascade.residual import Residual
from cachestate.extractor.cascade.sparse_basis import Basis, sparse_basis
from cachestate.tasks.task import Task
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget

BYTES_PER_LOGIT = 32  # a float64 and its copies


@dataclass(frozen=True)
class PreparedModel:
    """What all passes over one model share."""

    task: Task
    basis: Basis  # the model, rotated so that its weights are sparse if there is such a basis of the residual stream
    circuit: Circuit  # the live heads and neurons
    # [2 * blocks + 1][position, d_model] the prompt's residual vectors before each sublayer, and at the end
    prompt: list[FloatArray]

    @staticmethod
    def of(backend: ReferenceBackend) -> "PreparedModel":
        """Analyse the backend's model, and run it on the prompt."""
        basis = sparse_basis(backend.network)
        circuit = live_circuit(basis.network, basis.noise_level)
        return PreparedModel(
            backend.task, basis, circuit, live_stream(basis.network, circuit, backend.task.tokens.prompt)
        )


def run_pass(prepared: PreparedModel, length: int, tolerance: float, budget: Budget) -> Iterator[Record]:
    """Yield the record of each step of a pass, ending with an `Outcome`.

    Records are yielded one at a time because together they can be large.
    """
    return _Pass(prepared, Merger(tolerance, length, budget)).records()


class _Pass:
    """The state of a pass in progress."""

    def __init__(self, prepared: PreparedModel, merger: Merger) -> None:
        self.prepared, self.merger = prepared, merger
        self.length = merger.length
        self.rows = self.embedded()
        # The latest head, whose product is not built yet. There is one row for each of its reads. Before the first head
        # this is None, and the rows are the embeddings.
        self.pending: HeadRun | None = None

    def records(self) -> Iterator[Record]:
        """Run every block and then the readout, yielding the records."""
        blocks = self.prepared.circuit.blocks
        with self.merger.budget.bar("cascade", len(blocks), "block") as bar:
            for block in blocks:
                # The prompt's residual vectors before the block's attention, and before its MLP.
                entering, middle = self.prepared.prompt[2 * block.number : 2 * block.number + 2]
                skipped = self.skipped(block.skipped_heads, entering)
                if block.heads and self.length:
                    yield from self.attention(block, entering)
                yield from skipped
                self.rows = self.rows.shifted(block.attention_bias)  # adds it to every row

                skipped = self.skipped(block.skipped_neurons, middle)
                if block.mlp is not None:
                    yield self.mlp(block.mlp, middle)
                yield from skipped
                self.rows = self.rows.shifted(block.mlp_bias)
                bar.update()
        yield from self.read_out()

    def embedded(self) -> Residual:
        """Return the embedding of each position and symbol, as row number position * alphabet size + symbol."""
        network, task = self.prepared.basis.network, self.prepared.task
        assert network.positions is not None
        tokens = token_vectors(network, task.tokens.symbols)
        positions = array(network.positions)[len(task.tokens.prompt) :][: self.length]
        position, symbol = np.divmod(np.arange(self.length * len(tokens)), len(tokens))
        columns = np.arange(tokens.shape[1])
        rows = Residual.zeros(len(symbol), len(columns))
        # `plus(columns, vectors, index)` adds `vectors[index[row]]` to those coordinates of each row.
        return rows.plus(columns, tokens, symbol).plus(columns, positions, position)

    def skipped(self, skip_bound: SkipBound | None, prompt: FloatArray) -> list[Skipped]:
        """Return the record for any heads or neurons that are skipped, as only near-zero weights read their output.

        `skip_bound` bounds their output, given the largest magnitude of each input coordinate, which is measured here.
        The caller yields the record after the live parts of the same sublayer, since those do not see that output.
        """
        if skip_bound is None:
            return []
        return [Skipped(skip_bound, np.maximum(self.rows.size(), np.abs(prompt).max(0, initial=0)))]

    def attention(self, block: LiveBlock, prompt: FloatArray) -> Iterator[Record]:
        """Apply a block's heads one at a time.

        A row is stored as a sum of terms, and `rows.entry` [term, row] says which vector each term is. The first term
        stays the block's input, which all heads read, and each head adds another.
        """
        letter, merge = self.merger.merge(self.rows, block.sketch, prompt)
        yield BlockInput(merge)
        identity = np.arange(len(merge.kept.values), dtype=np.int32)
        zeros = Residual.zeros(len(identity), prompt.shape[1])
        self.rows = zeros.plus(merge.kept.columns, merge.kept.values, identity)
        inputs = Inputs(self.rows, prompt, self.prepared.basis.network.config.attention_dir == "causal")
        for head in block.heads:
            if head is not block.heads[0]:  # rows with the same terms get one letter
                letter, first = number_rows(self.rows.entry.T)  # `first` [letter] is the first row with that letter
                self.rows = self.rows.select(first)
            dag, product_records = self.transducer(letter)
            yield from product_records
            # `added` is what the head adds to the coordinates `head.writes`, for each class of nearly equal reads.
            # `read_class` [read] says which class a read is in.
            self.pending, added = run_head(head, inputs, dag, self.rows.entry[0], self.merger)
            yield self.pending
            reading_rows = self.rows.select(self.pending.query_states.reads[:, 0])  # each read's input row
            self.rows = reading_rows.plus(head.writes, added, self.pending.read_class)

    def mlp(self, mlp: LiveMlp, prompt: FloatArray) -> MlpRun:
        """Apply an MLP, evaluating it once for each class of inputs."""
        number, merge = self.merger.merge(self.rows, mlp.sketch, prompt)
        inputs = merge.kept.values
        # `check_budget` raises if time has run out, or if that many bytes exceed the memory limit.
        self.merger.check_budget(len(inputs) * len(mlp.writes) * BYTES_PER_COORDINATE)
        added = np.empty((len(inputs), len(mlp.writes)))
        for first in range(0, len(inputs), mlp.neurons.chunk):
            chunk = slice(first, first + mlp.neurons.chunk)
            added[chunk] = mlp.neurons.evaluate_stably(inputs[chunk])  # orders its sums to avoid rounding errors
            self.merger.check_budget(size=0)  # no memory is asked for, so this checks only the time
        self.rows = self.rows.plus(mlp.writes, added, number)
        return MlpRun(mlp, merge)

    def read_out(self) -> Iterator[Record]:
        """Compute the label of each row, and yield the last records."""
        task, circuit = self.prepared.task, self.prepared.circuit
        number, merge = self.merger.merge(self.rows, circuit.output_sketch, self.prepared.prompt[-1])
        self.merger.check_budget(len(merge.kept.values) * len(task.outputs) * BYTES_PER_LOGIT)
        # The empty word's label comes from the residual vector at the prompt's last position.
        empty_word = merge.prompt[-1:] if task.has_empty_word else merge.prompt[:0]
        logits = circuit.output(np.concatenate([merge.kept.values, empty_word]))
        if not np.isfinite(logits).all():  # plain forward passes will show whether the model itself overflows
            raise NoClusters  # makes the cascade give up, as it does when too few caches can be merged
        # For each row of logits, `reading` has a `label` (an index into `names`) and its `margin` over the next best.
        reading = task.readout.read(torch.from_numpy(logits))
        dag, product_records = self.transducer(reading.label.take(number))
        yield from product_records
        yield Outcome(
            output=circuit.output,
            merge=merge,
            names=reading.names,
            dag=dag,
            empty=int(reading.label[-1]) if task.has_empty_word else None,
            min_margin=float(reading.margin.min(initial=np.inf)),
            widest=self.merger.widest,  # the largest distance between merged sketches
            size=self.merger.size,  # the number of automaton states that the pass has built
        )

    def transducer(self, letter: IntArray) -> tuple[LayeredDag, list[HeadProduct]]:
        """Return the minimal transducer that outputs `letter[row]` for each row, and the record of any product."""
        if self.pending is None:
            dag = LayeredDag.chain(self.length, len(self.prepared.task.tokens.symbols)).rewritten(letter)
            return dag.minimal(), []
        # The product may use a third of the memory, and stops at a shorter length if that runs out.
        dag = cache_class_product(self.pending.dag, self.pending.query_states, letter, self.merger.budget.memory / 3)
        if dag.length < self.length:
            raise BudgetExhausted("memory", dag.length)
        self.merger.note(widest=0, size=len(dag.target))  # counts the product's nodes; no vectors were merged
        self.merger.check_budget(size=0)  # no memory is asked for, so this checks only the time
        return dag.minimal(), [HeadProduct(self.pending, letter, dag.sizes)]
