"""Backward liveness analysis: the heads and neurons that can affect the logits, and the coordinates they use.

A head, neuron or residual coordinate is *live* if it has a path of non-zero weights to the output. The *cascade*, which
finds the model's output on every word up to a length by merging equal key-value caches, runs only the live parts.

The analysis also gives each coordinate that is read a *gain*, an estimate of how sensitive its readers are to it. A
*sketch* multiplies coordinates by their gains and projects them onto a few random directions, and the cascade merges
vectors whose sketches lie within its tolerance. Sketches only suggest merges. The true error of each is measured
afterwards and propagated to the logits in `radii.py`, so no constant here can make a result wrong.

*Noise* means weights that would be 0 but for rounding, as in a sparse model that was rotated and stored in float32.
Parts that reach the output only through noise are *skipped*: they are not run, and their effect is bounded instead.
"""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from cachestate.automata.layered.query_states import LOG_WEIGHT
from cachestate.extractor.cascade.residual import SKETCH_SIZE, Sketch
from cachestate.models.block import Affine, Block
from cachestate.models.error_bounds import Relu
from cachestate.models.network import Network
from cachestate.util.arrays import BoolArray, Columns, FloatArray
from cachestate.util.matrix_maxima import Largest, largest
from cachestate.util.thread_pools import product

MIN_GAIN = 100.0  # of a live coordinate; so a merge tolerance of 1 allows a difference of about 0.01 in it, or less
# A coordinate that neurons or logits read gets this times their steepest slope along it as its gain. Then no merge
# joins the two sides of a step function that is built from steep ReLUs.
RAMP_GAIN = 8.0


@dataclass(frozen=True)
class Linear:
    """An affine map that reads only some coordinates of the residual stream."""

    reads: Columns  # [in] those coordinates
    weight: FloatArray  # [in, out]
    bias: FloatArray  # [out]
    largest: Largest  # the largest absolute weight in each row (`in_row`) and in each column (`in_column`)

    @staticmethod
    def of(weight: FloatArray, bias: FloatArray, columns: Columns | None = None) -> "Linear":
        """Build the map without the zero rows of `weight`, whose rows are the coordinates `columns` (default: all)."""
        in_row, in_column = largest(weight)
        rows = in_row.nonzero()[0]
        reads = rows if columns is None else columns[rows]
        return Linear(reads, weight.take(rows, axis=0), bias, Largest(in_row[rows], in_column))

    def only(self, outputs: Columns) -> "Linear":
        """Return the map restricted to these outputs."""
        if len(outputs) == len(self.bias):
            return self
        return Linear.of(self.weight.take(outputs, axis=1), self.bias[outputs], self.reads)

    def divided_by(self, divisor: float) -> "Linear":
        """Return the map with its outputs divided by `divisor`."""
        weight = self.weight / divisor
        return Linear(self.reads, weight, self.bias / divisor, largest(weight))

    @property
    def is_used(self) -> BoolArray:
        """Whether each output [out] can be non-zero."""
        return np.logical_or(self.largest.in_column, self.bias)

    def __call__(self, x: FloatArray) -> FloatArray:
        """Apply the map to x [row, in]."""
        result = product(x, self.weight)
        result += self.bias
        return result


@dataclass(frozen=True)
class LiveHead:
    """A live attention head, restricted to the dimensions that it uses."""

    block: int
    number: int  # its index within the block
    query: Linear  # divided by the square root of d_head
    key: Linear  # without its bias, which shifts all of a query's scores equally
    key_bias: FloatArray  # still needed to bound the rounding of the scores
    value: Linear
    writes: Columns  # [out] the residual coordinates that it writes to
    out: FloatArray  # [value, out] the output projection, from the dimensions of its values to those coordinates
    # The next three are sketches of the head's input. The gains for queries and keys are each coordinate's effect on a
    # score, times LOG_WEIGHT, a fixed factor by which scores must agree more closely than other values to be merged.
    query_sketch: Sketch
    key_sketch: Sketch
    value_sketch: Sketch
    # [value, direction] the matrix that sketches the head's weighted mean of values, using the gains of `writes`
    read_sketch: FloatArray


@dataclass(frozen=True)
class LiveMlp:
    """The live neurons of an MLP."""

    sketch: Sketch  # its columns are the coordinates that the neurons read
    neurons: Relu  # the map x -> relu(x @ up + bias) @ down
    writes: Columns  # [out] the residual coordinates that they write to


@dataclass(frozen=True)
class SkipBound:
    """A bound on heads or neurons that are skipped because they write only noise to the live coordinates.

    For a residual vector x, they add at most |x| @ gain + offset. This `gain` is unrelated to those of sketches.
    """

    gain: FloatArray  # [d_model, d_model]
    offset: FloatArray  # [d_model]


@dataclass(frozen=True)
class LiveBlock:
    """The live parts of one block, and bounds on the skipped ones."""

    number: int
    sketch: Sketch  # of all coordinates that this block and later ones read
    heads: list[LiveHead]
    attention_bias: FloatArray  # [d_model] the constant part of the attention output
    mlp: LiveMlp | None
    mlp_bias: FloatArray  # [d_model]
    skipped_heads: SkipBound | None
    skipped_neurons: SkipBound | None


@dataclass(frozen=True)
class Circuit:
    """The live parts of a whole model."""

    blocks: list[LiveBlock]
    output: Linear  # the unembedding
    output_sketch: Sketch


def live_circuit(network: Network, noise_level: float) -> Circuit:
    """Find the live parts of a network.

    A weight below `noise_level` times the largest weight of its neuron or head dimension does not make anything live.
    """
    width = network.tokens.shape[1]  # `tokens` is the token embedding
    analysis = _LivenessAnalysis(width, noise_level)
    weight, bias = _arrays(network.output)
    output = Linear.of(weight, bias)
    output_sketch = analysis.sketch(output.reads, analysis.read(output, RAMP_GAIN * output.largest.in_row))
    blocks = [analysis.block(number, network.blocks[number]) for number in reversed(range(len(network.blocks)))]
    return Circuit(blocks[::-1], output, output_sketch)


def array(tensor: Tensor) -> FloatArray:
    """Return a tensor on any device as a numpy array."""
    return (tensor if tensor.is_cpu else tensor.cpu()).numpy()


def _arrays(affine: Affine) -> tuple[FloatArray, FloatArray]:
    return array(affine.weight), array(affine.bias)


class _LivenessAnalysis:
    """The state of the analysis, which must be given the blocks from last to first."""

    def __init__(self, width: int, noise_level: float) -> None:
        self.noise_level = noise_level
        self.gain = np.zeros(width)  # [d_model] 0 where later parts read nothing, or only through noise
        self.rng = np.random.default_rng(0)
        self.directions = self.rng.standard_normal((width, SKETCH_SIZE))

    def tracked(self, size: FloatArray) -> Columns:
        """Return the written coordinates that must be computed, given the largest weight `size` [d_model] into each.

        In a model without noise, they are the live ones with a non-zero weight. With noise, they are all that have a
        non-zero weight, since later layers may read any of them through noise.
        """
        return (size if self.noise_level else np.logical_and(size, self.gain)).nonzero()[0]

    def denoised(self, weight: FloatArray, axis: int) -> FloatArray:
        """Return the absolute weights, with 0 for those that are noise relative to the largest along `axis`."""
        size = np.abs(weight)
        return size * (size > self.noise_level * size.max(axis, keepdims=True, initial=0)) if self.noise_level else size

    def read(self, linear: Linear, gain: FloatArray | float) -> FloatArray:
        """Mark the coordinates that `linear` reads as live, and return their gains [in] for this reader alone.

        Those are `gain`, raised to at least `MIN_GAIN`, or 0 for a coordinate that is read only through noise.
        """
        gains = np.maximum(MIN_GAIN, gain)
        if self.noise_level:
            gains = gains * self.denoised(linear.weight, 0).any(1)
        self.gain[linear.reads] = np.maximum(self.gain[linear.reads], gains)
        return gains

    def sketch(self, columns: Columns, gain: FloatArray) -> Sketch:
        """Return the sketch of those residual coordinates, with those gains."""
        return Sketch(columns, gain, self.directions)

    def restrict(self, writes: FloatArray) -> tuple[Columns, FloatArray]:
        """Return the `tracked` coordinates for the output weights `writes` [unit, d_model], and those columns of it.

        A *unit* is a neuron, or one dimension of a head's values.
        """
        columns = self.tracked(largest(writes).in_column)
        return columns, writes.take(columns, axis=1)

    def live_writes(self, columns: Columns, writes: FloatArray, size: FloatArray) -> FloatArray:
        """Return an array [unit] that is positive where a row of `writes` writes more than noise to a live coordinate.

        `columns` and `writes` come from `restrict`, and `size` [unit] is each row's largest absolute entry.
        """
        return largest(self.denoised(writes, 1) * (self.gain[columns] > 0)).in_row if self.noise_level else size

    def block(self, number: int, block: Block) -> LiveBlock:
        """Analyse one block: first its MLP, then its heads."""
        mlp, skipped_neurons = self.mlp(block)
        heads, attention_bias, skipped_heads = self.attention(number, block)
        for head in heads:  # only after all heads are analysed, since heads of one block do not read each other
            self.read(head.query, 0.0)
            self.read(head.key, 0.0)
            self.read(head.value, head.value_sketch.gain)
        columns = np.arange(len(self.gain)) if self.noise_level else self.gain.nonzero()[0]
        sketch = self.sketch(columns, self.gain[columns])
        mlp_bias = array(block.down.bias)
        return LiveBlock(number, sketch, heads, attention_bias, mlp, mlp_bias, skipped_heads, skipped_neurons)

    def mlp(self, block: Block) -> tuple[LiveMlp | None, SkipBound | None]:
        """Return the block's live neurons and a bound on the skipped ones. Either may be None."""
        up, bias = _arrays(block.up)  # `up` and `down` are the MLP's two layers
        all_down = array(block.down.weight)
        writes, down = self.restrict(all_down)
        down_size = largest(down).in_row
        live = self.live_writes(writes, down, down_size).nonzero()[0]
        skip_bound = None
        if self.noise_level and len(live) < len(bias):
            rest = np.delete(np.arange(len(bias)), live)
            size = np.abs(all_down[rest])
            # The bound uses relu(a + b) <= |a| + max(b, 0).
            skip_bound = SkipBound(np.abs(up[:, rest]) @ size, np.maximum(bias[rest], 0) @ size)
        if not len(live):
            return None, skip_bound
        linear = Linear.of(up, bias).only(live)
        if len(live) < len(bias):
            down, down_size = down.take(live, axis=0), down_size[live]
        gain = self.read(linear, linear.largest.in_row * (RAMP_GAIN * down_size.max()))
        return LiveMlp(self.sketch(linear.reads, gain), Relu(linear.weight, linear.bias, down), writes), skip_bound

    def attention(self, number: int, block: Block) -> tuple[list[LiveHead], FloatArray, SkipBound | None]:
        """Return the block's live heads, the constant that its attention adds, and a bound on the skipped heads."""
        constant = array(block.out.bias)
        heads, skipped_gains = [], []
        all_out = array(block.out.weight).reshape(block.heads, -1, len(constant)) if block.heads else ()
        for head, head_out in enumerate(all_out):
            weight, bias = _head_slice(block.value, head, block.heads, block.kv_heads)
            value = Linear.of(weight, bias)
            writes, out = self.restrict(head_out)
            out_size = largest(out).in_row
            if np.count_nonzero(np.logical_and(value.largest.in_column, self.live_writes(writes, out, out_size))):
                used = np.logical_and(value.is_used, out_size).nonzero()[0]
                heads.append(self.head(number, head, block, value.only(used), writes, out.take(used, axis=0)))
                continue
            constant = constant + bias @ head_out  # attention weights sum to 1, so the value bias passes through
            if self.noise_level:
                skipped_gains.append(np.abs(weight @ head_out))
        return heads, constant, SkipBound(np.sum(skipped_gains, axis=0), 0 * constant) if skipped_gains else None

    def head(
        self, block_number: int, number: int, block: Block, value: Linear, writes: Columns, out: FloatArray
    ) -> LiveHead:
        """Restrict a live head's queries and keys to the dimensions that both use, and build its sketches."""
        query = Linear.of(*_head_slice(block.query, number, block.heads, block.heads))
        key = Linear.of(*_head_slice(block.key, number, block.heads, block.kv_heads))
        used = (query.is_used & key.is_used).nonzero()[0]
        query = query.only(used).divided_by(math.sqrt(block.d_head))
        key = key.only(used)

        # A query or key coordinate's gain is its effect on a score when all residual coordinates are about 1.
        query_gain = self.denoised(query.weight, 0) @ key.largest.in_column
        key_gain = self.denoised(key.weight, 0) @ (query.largest.in_column + np.abs(query.bias))
        # `read_gain` [value] is the gain of each dimension of the head's weighted mean of values.
        read_gain = largest(self.denoised(out, 1) * self.gain[writes]).in_row
        value_gain = largest(self.denoised(value.weight, 0) * read_gain).in_row
        return LiveHead(
            block=block_number,
            number=number,
            query=query,
            key=Linear(key.reads, key.weight, np.zeros(len(used)), key.largest),
            key_bias=key.bias,
            value=value,
            writes=writes,
            out=out,
            query_sketch=self.sketch(query.reads, query_gain * LOG_WEIGHT),
            key_sketch=self.sketch(key.reads, key_gain * LOG_WEIGHT),
            value_sketch=self.sketch(value.reads, value_gain),
            read_sketch=self.rng.standard_normal((len(out), SKETCH_SIZE)) * read_gain[:, None],
        )


def _head_slice(affine: Affine, head: int, heads: int, groups: int) -> tuple[FloatArray, FloatArray]:
    """Return the weight and bias for query head `head` of `heads`, from a map of `groups` concatenated heads.

    With fewer groups than heads, as in grouped-query attention, consecutive query heads share one group.
    """
    weight, bias = _arrays(affine)
    if groups == 1:
        return weight, bias
    size = len(bias) // groups
    first = head * groups // heads * size
    return weight[:, first : first + size], bias[first : first + size]
