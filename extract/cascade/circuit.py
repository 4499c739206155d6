"""Backwards from the outputs: the heads and neurons that can reach them, cut down to the coordinates that they use.

Each coordinate that is read gets a *gain*, and a *gauge* is a few random mixtures of coordinates, each times its gain.
Vectors that lie within the tolerance under a gauge are merged. Gauges only propose: what a merge really moves is
measured afterwards, and `radii.py` holds that against the margin. So no constant here can make an answer wrong.
"""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from cachestate.automata.layered.query_states import LOG_WEIGHT
from cachestate.extractor.cascade.residual import MIXTURES, Gauge
from cachestate.models.block import Affine, Block
from cachestate.models.error_bounds import Relu
from cachestate.models.network import Network
from cachestate.util.arrays import BoolArray, Columns, FloatArray
from cachestate.util.matrix_maxima import Largest, largest
from cachestate.util.thread_pools import product

UNIT = 100.0  # the least gain: a tolerance of 1 is a hundredth of the step from 0 to 1
RAMP_GAIN = 8.0  # times a steep neuron's weight: merges then stay well inside the flat part of a ramp


@dataclass(frozen=True)
class Linear:
    """An affine map of a few coordinates of the residual stream."""

    reads: Columns  # [in]
    weight: FloatArray  # [in, out]
    bias: FloatArray  # [out]
    largest: Largest  # of the weights

    @staticmethod
    def of(weight: FloatArray, bias: FloatArray, columns: Columns | None = None) -> "Linear":
        """From a map of these columns, or of all coordinates."""
        in_row, in_column = largest(weight)
        rows = in_row.nonzero()[0]
        reads = rows if columns is None else columns[rows]
        return Linear(reads, weight.take(rows, axis=0), bias, Largest(in_row[rows], in_column))

    def only(self, outputs: Columns) -> "Linear":
        if len(outputs) == len(self.bias):
            return self
        return Linear.of(self.weight.take(outputs, axis=1), self.bias[outputs], self.reads)

    def over(self, divisor: float) -> "Linear":
        weight = self.weight / divisor
        return Linear(self.reads, weight, self.bias / divisor, largest(weight))

    @property
    def is_used(self) -> BoolArray:
        """[out] whether it is ever anything but 0."""
        return np.logical_or(self.largest.in_column, self.bias)

    def __call__(self, x: FloatArray) -> FloatArray:
        """For x [row, in]."""
        result = product(x, self.weight)
        result += self.bias
        return result


@dataclass(frozen=True)
class LiveHead:
    block: int
    number: int
    query: Linear  # divided by the square root of d_head
    key: Linear  # its bias is left out, since it shifts all scores alike...
    key_bias: FloatArray  # ...though it still counts when they are rounded
    value: Linear
    writes: Columns  # [out] coordinates
    out: FloatArray  # [value, out]
    query_gauge: Gauge  # in units of scores times LOG_WEIGHT
    key_gauge: Gauge  # likewise
    value_gauge: Gauge
    read_gauge: FloatArray  # [value, mixture] what later parts see of what the head reads


@dataclass(frozen=True)
class LiveMlp:
    gauge: Gauge  # its columns are what the neurons read
    neurons: Relu
    writes: Columns  # [out] coordinates


@dataclass(frozen=True)
class Spill:
    """Parts that write only faintly where anything reads, and are not run. They add at most |x| @ gain + offset."""

    gain: FloatArray  # [d_model, d_model]
    offset: FloatArray  # [d_model]


@dataclass(frozen=True)
class LiveBlock:
    number: int
    gauge: Gauge  # of all that this block and later ones read
    heads: list[LiveHead]
    attention_bias: FloatArray  # [d_model] what attention adds whatever it reads
    mlp: LiveMlp | None
    mlp_bias: FloatArray  # [d_model]
    attention_spill: Spill | None
    mlp_spill: Spill | None


@dataclass(frozen=True)
class Circuit:
    blocks: list[LiveBlock]
    output: Linear
    output_gauge: Gauge


def live_circuit(network: Network, faint: float) -> Circuit:
    """A weight below `faint` times the largest of its neuron or head direction does not make anything live."""
    walk = _Backwards(network.tokens.shape[1], faint)
    weight, bias = _arrays(network.output)
    output = Linear.of(weight, bias)
    output_gauge = walk.gauge(output.reads, walk.read(output, RAMP_GAIN * output.largest.in_row))
    blocks = [walk.block(number, network.blocks[number]) for number in reversed(range(len(network.blocks)))]
    return Circuit(blocks[::-1], output, output_gauge)


def array(tensor: Tensor) -> FloatArray:
    return (tensor if tensor.is_cpu else tensor.cpu()).numpy()


def _arrays(affine: Affine) -> tuple[FloatArray, FloatArray]:
    return array(affine.weight), array(affine.bias)


class _Backwards:
    def __init__(self, width: int, faint: float) -> None:
        self.faint = faint
        self.gain = np.zeros(width)  # 0 where later parts read nothing, or only faintly
        self.rng = np.random.default_rng(0)
        self.mixtures = self.rng.standard_normal((width, MIXTURES))

    def held(self, size: FloatArray) -> Columns:
        """The coordinates of `size` [d_model] that are not 0, and that later parts read, however faintly."""
        return (size if self.faint else np.logical_and(size, self.gain)).nonzero()[0]

    def loudness(self, weight: FloatArray, axis: int) -> FloatArray:
        """Absolute values, with 0 for those that are faint beside the largest along `axis`."""
        size = np.abs(weight)
        return size * (size > self.faint * size.max(axis, keepdims=True, initial=0)) if self.faint else size

    def read(self, linear: Linear, gain: FloatArray | float) -> FloatArray:
        """Notes that `linear` reads its coordinates, and gives their gains for it alone."""
        own = np.maximum(UNIT, gain)
        if self.faint:
            own = own * self.loudness(linear.weight, 0).any(1)
        self.gain[linear.reads] = np.maximum(self.gain[linear.reads], own)
        return own

    def gauge(self, columns: Columns, gain: FloatArray) -> Gauge:
        return Gauge(columns, gain, self.mixtures)

    def narrowed(self, writes: FloatArray) -> tuple[Columns, FloatArray]:
        """The held coordinates that the rows `writes` [part, d_model] reach, and the rows there."""
        columns = self.held(largest(writes).in_column)
        return columns, writes.take(columns, axis=1)

    def heard(self, columns: Columns, writes: FloatArray, size: FloatArray) -> FloatArray:
        """[part] above 0 for the narrowed rows that are loud where something is read. `size` is their largest."""
        return largest(self.loudness(writes, 1) * (self.gain[columns] > 0)).in_row if self.faint else size

    def block(self, number: int, block: Block) -> LiveBlock:
        mlp, mlp_spill = self.mlp(block)
        heads, attention_bias, attention_spill = self.attention(number, block)
        for head in heads:  # only now, since the heads of one block do not read one another
            self.read(head.query, 0.0)
            self.read(head.key, 0.0)
            self.read(head.value, head.value_gauge.gain)
        columns = np.arange(len(self.gain)) if self.faint else self.gain.nonzero()[0]
        gauge = self.gauge(columns, self.gain[columns])
        mlp_bias = array(block.down.bias)
        return LiveBlock(number, gauge, heads, attention_bias, mlp, mlp_bias, attention_spill, mlp_spill)

    def mlp(self, block: Block) -> tuple[LiveMlp | None, Spill | None]:
        up, bias = _arrays(block.up)
        all_down = array(block.down.weight)
        writes, down = self.narrowed(all_down)
        down_size = largest(down).in_row
        live = self.heard(writes, down, down_size).nonzero()[0]
        spill = None
        if self.faint and len(live) < len(bias):
            rest = np.delete(np.arange(len(bias)), live)
            size = np.abs(all_down[rest])
            spill = Spill(np.abs(up[:, rest]) @ size, np.maximum(bias[rest], 0) @ size)  # relu(a + b) <= |a| + b+
        if not len(live):
            return None, spill
        linear = Linear.of(up, bias).only(live)
        if len(live) < len(bias):
            down, down_size = down.take(live, axis=0), down_size[live]
        gain = self.read(linear, linear.largest.in_row * (RAMP_GAIN * down_size.max()))
        return LiveMlp(self.gauge(linear.reads, gain), Relu(linear.weight, linear.bias, down), writes), spill

    def attention(self, number: int, block: Block) -> tuple[list[LiveHead], FloatArray, Spill | None]:
        constant = array(block.out.bias)
        heads, spilt = [], []
        all_out = array(block.out.weight).reshape(block.heads, -1, len(constant)) if block.heads else ()
        for head, own_out in enumerate(all_out):
            weight, bias = _share(block.value, head, block.heads, block.kv_heads)
            value = Linear.of(weight, bias)
            writes, out = self.narrowed(own_out)
            out_size = largest(out).in_row
            if np.count_nonzero(np.logical_and(value.largest.in_column, self.heard(writes, out, out_size))):
                used = np.logical_and(value.is_used, out_size).nonzero()[0]
                heads.append(self.head(number, head, block, value.only(used), writes, out.take(used, axis=0)))
                continue
            constant = constant + bias @ own_out  # the weights of a softmax sum to 1
            if self.faint:
                spilt.append(np.abs(weight @ own_out))
        return heads, constant, Spill(np.sum(spilt, axis=0), 0 * constant) if spilt else None

    def head(
        self, block_number: int, number: int, block: Block, value: Linear, writes: Columns, out: FloatArray
    ) -> LiveHead:
        query = Linear.of(*_share(block.query, number, block.heads, block.heads))
        key = Linear.of(*_share(block.key, number, block.heads, block.kv_heads))
        used = (query.is_used & key.is_used).nonzero()[0]
        query = query.only(used).over(math.sqrt(block.d_head))
        key = key.only(used)

        # A coordinate's gain is how far it can move a score, when the other side's coordinates are about 1.
        query_gain = self.loudness(query.weight, 0) @ key.largest.in_column
        key_gain = self.loudness(key.weight, 0) @ (query.largest.in_column + np.abs(query.bias))
        read_gain = largest(self.loudness(out, 1) * self.gain[writes]).in_row
        value_gain = largest(self.loudness(value.weight, 0) * read_gain).in_row
        return LiveHead(
            block=block_number,
            number=number,
            query=query,
            key=Linear(key.reads, key.weight, np.zeros(len(used)), key.largest),
            key_bias=key.bias,
            value=value,
            writes=writes,
            out=out,
            query_gauge=self.gauge(query.reads, query_gain * LOG_WEIGHT),
            key_gauge=self.gauge(key.reads, key_gain * LOG_WEIGHT),
            value_gauge=self.gauge(value.reads, value_gain),
            read_gauge=self.rng.standard_normal((len(out), MIXTURES)) * read_gain[:, None],
        )


def _share(affine: Affine, head: int, heads: int, groups: int) -> tuple[FloatArray, FloatArray]:
    """The part of a map of `groups` heads side by side that serves query head `head` of `heads`."""
    weight, bias = _arrays(affine)
    if groups == 1:
        return weight, bias
    size = len(bias) // groups
    first = head * groups // heads * size
    return weight[:, first : first + size], bias[first : first + size]
