"""Backwards from the outputs: the heads and neurons that can reach them, cut down to the coordinates that they use.

Each coordinate that is read gets a *gain*, and a *gauge* is a few random mixtures of coordinates, each times its gain.
Vectors that lie within the tolerance under a gauge are merged. Gauges only propose: what a merge really moves is
measured afterwards, and `radii.py` holds that against the margin. So no constant here can make an answer wrong.
"""

from dataclasses import dataclass

import numpy as np

from cachestate.automata.levelled.threads import LOG_WEIGHT
from cachestate.base.arrays import BoolArray, FloatArray, IntArray, ints
from cachestate.base.pools import product
from cachestate.transformer.block import Affine, Block
from cachestate.transformer.drift import Relu
from cachestate.transformer.network import Network

MIXTURES = 8  # two vectors a hundred tolerances apart pass for one with a chance below 1e-16
UNIT = 100.0  # the least gain: a tolerance of 1 is a hundredth of the step from 0 to 1
RAMP_GAIN = 8.0  # times a steep neuron's weight: merges then stay well inside the flat part of a ramp


@dataclass(frozen=True)
class Gauge:
    columns: IntArray  # the coordinates that are held
    mixtures: FloatArray  # [column, mixture]


@dataclass(frozen=True)
class Linear:
    """An affine map of a few coordinates of the residual stream."""

    reads: IntArray  # [in]
    weight: FloatArray  # [in, out]
    bias: FloatArray  # [out]

    @staticmethod
    def of(weight: FloatArray, bias: FloatArray) -> "Linear":
        """From a map of all coordinates."""
        reads = ints(np.flatnonzero(weight.any(1)))
        return Linear(reads, weight[reads], bias)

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
    writes: IntArray  # [out] coordinates
    out: FloatArray  # [value, out]
    query_gauge: FloatArray  # [query's in, mixture], in units of scores times LOG_WEIGHT
    key_gauge: FloatArray  # [key's in, mixture], likewise
    read_gauge: FloatArray  # [value, mixture] what later parts see of what the head reads


@dataclass(frozen=True)
class LiveMlp:
    gauge: Gauge  # its columns are what the neurons read
    neurons: Relu
    writes: IntArray  # [out] coordinates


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
    output_gauge = walk.read(output, np.abs(output.weight).max(1, initial=0))
    blocks = [walk.block(number, network.blocks[number]) for number in reversed(range(len(network.blocks)))]
    return Circuit(blocks[::-1], output, output_gauge)


def _arrays(affine: Affine) -> tuple[FloatArray, FloatArray]:
    return affine.weight.cpu().numpy(), affine.bias.cpu().numpy()


class _Backwards:
    def __init__(self, width: int, faint: float) -> None:
        self.faint = faint
        self.gain = np.zeros(width)  # 0 where later parts read nothing, or only faintly
        self.held = np.full(width, faint > 0)  # where they read anything at all
        self.mixtures = np.random.default_rng(0).standard_normal((width, MIXTURES))

    def loud(self, weight: FloatArray, axis: int) -> BoolArray:
        """The entries that are not faint beside the largest along `axis`."""
        if not self.faint:
            return weight != 0
        size = np.abs(weight)
        return size > self.faint * size.max(axis, keepdims=True, initial=0)

    def gauge(self, columns: IntArray, gain: FloatArray) -> Gauge:
        return Gauge(columns, self.mixtures[columns] * gain[:, None])

    def read(self, linear: Linear, steepness: FloatArray | float) -> Gauge:
        """Notes that `linear` reads its coordinates, and gives the gauge of those alone."""
        gain = np.maximum(UNIT, RAMP_GAIN * steepness) * self.loud(linear.weight, 0).any(1)
        self.gain[linear.reads] = np.maximum(self.gain[linear.reads], gain)
        self.held[linear.reads] = True
        return self.gauge(linear.reads, gain)

    def heard(self, writes: FloatArray) -> BoolArray:
        """[part] which of the rows `writes` [part, d_model] are loud where something is read."""
        return np.asarray((self.loud(writes, 1) & (self.gain > 0)).any(1))

    def narrowed(self, writes: FloatArray) -> tuple[IntArray, FloatArray]:
        """The held coordinates that the rows `writes` reach, and the rows there."""
        columns = ints((writes.any(0) & self.held).nonzero()[0])
        return columns, writes.take(columns, axis=1)

    def block(self, number: int, block: Block) -> LiveBlock:
        mlp, mlp_spill = self.mlp(block)
        heads, attention_bias, attention_spill = self.attention(number, block)
        for head in heads:  # only now, since the heads of one block do not read one another
            self.read(head.query, 0.0)
            self.read(head.key, 0.0)
            self.read(head.value, np.abs(head.value.weight @ head.read_gauge).max(1, initial=0) / RAMP_GAIN)
        columns = ints(self.held.nonzero()[0])
        gauge = self.gauge(columns, self.gain[columns])
        return LiveBlock(number, gauge, heads, attention_bias, mlp, _arrays(block.down)[1], attention_spill, mlp_spill)

    def mlp(self, block: Block) -> tuple[LiveMlp | None, Spill | None]:
        up, bias = _arrays(block.up)
        down = _arrays(block.down)[0]
        live = self.heard(down)
        spill = None
        if self.faint and not live.all():
            size = np.abs(down[~live])
            spill = Spill(np.abs(up[:, ~live]) @ size, np.maximum(bias[~live], 0) @ size)  # relu(a + b) <= |a| + b+
        if not live.any():
            return None, spill
        if not live.all():
            up, bias, down = up.compress(live, axis=1), bias[live], down[live]
        writes, down = self.narrowed(down)
        linear = Linear.of(up, bias)
        steepness = np.abs(linear.weight).max(1) * np.abs(down).max()
        return LiveMlp(self.read(linear, steepness), Relu(linear.weight, bias, down), writes), spill

    def attention(self, number: int, block: Block) -> tuple[list[LiveHead], FloatArray, Spill | None]:
        out, constant = _arrays(block.out)
        constant = constant.copy()
        heads, spilt = [], []
        for head, writes in enumerate(np.split(out, block.heads) if block.heads else ()):
            weight, bias = _share(block.value, head, block.heads, block.kv_heads)
            carries = weight.any(0)
            if (carries & self.heard(writes)).any():
                used = (carries | (bias != 0)) & ((writes != 0) & self.held).any(1)
                heads.append(self.head(number, head, block, Linear.of(weight[:, used], bias[used]), writes[used]))
                continue
            constant += bias @ writes  # the weights of a softmax sum to 1
            if self.faint:
                spilt.append(np.abs(weight @ writes))
        return heads, constant, Spill(np.sum(spilt, axis=0), 0 * constant) if spilt else None

    def head(self, block_number: int, number: int, block: Block, value: Linear, out: FloatArray) -> LiveHead:
        query_weight, query_bias = _share(block.query, number, block.heads, block.heads)
        key_weight, key_bias = _share(block.key, number, block.heads, block.kv_heads)
        used = (query_weight.any(0) | (query_bias != 0)) & (key_weight.any(0) | (key_bias != 0))
        root = np.sqrt(block.d_head)
        query = Linear.of(query_weight[:, used] / root, query_bias[used] / root)
        key = Linear.of(key_weight[:, used], np.zeros(used.sum()))

        # A coordinate's gain is how far it can move a score, when the other side's coordinates are about 1.
        query_size, key_size = np.abs(query.weight), np.abs(key.weight)
        query_gain = query_size @ key_size.max(0, initial=0) * self.loud(query.weight, 0).any(1)
        key_gain = key_size @ (query_size.max(0, initial=0) + np.abs(query.bias)) * self.loud(key.weight, 0).any(1)
        writes, out = self.narrowed(out)
        read_gain = (np.abs(out) * self.loud(out, 1) * self.gain[writes]).max(1)
        return LiveHead(
            block=block_number,
            number=number,
            query=query,
            key=key,
            key_bias=key_bias[used],
            value=value,
            writes=writes,
            out=out,
            query_gauge=self.gauge(query.reads, query_gain * LOG_WEIGHT).mixtures,
            key_gauge=self.gauge(key.reads, key_gain * LOG_WEIGHT).mixtures,
            read_gauge=np.random.default_rng(1).standard_normal((len(out), MIXTURES)) * read_gain[:, None],
        )


def _share(affine: Affine, head: int, heads: int, groups: int) -> tuple[FloatArray, FloatArray]:
    """The part of a map of `groups` heads side by side that serves query head `head` of `heads`."""
    weight, bias = _arrays(affine)
    size = len(bias) // groups
    first = head * groups // heads * size
    return weight[:, first : first + size], bias[first : first + size]
