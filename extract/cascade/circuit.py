"""Backwards from the outputs: the heads and neurons that can reach them, cut down to the coordinates that they use.

Each coordinate that is read gets a *gain*, and a *gauge* is a few random mixtures of coordinates, each times its gain.
Vectors that lie within the tolerance under a gauge are merged. Gauges only propose: what a merge really moves is
measured afterwards, and `radii.py` holds that against the margin. So no constant here can make an answer wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cachestate.automata.levelled.threads import LOG_WEIGHT
from cachestate.base.arrays import BoolArray, FloatArray, IntArray, ints
from cachestate.base.pools import product
from cachestate.transformer.block import Affine, Block
from cachestate.transformer.drift import Relu
from cachestate.transformer.network import Network

MIXTURES = 6  # two vectors a hundred tolerances apart pass for one with a chance of 1e-12
UNDERFLOW = -746.0  # exp gives 0 below this, and slowly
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
        reads = ints(np.flatnonzero((weight != 0).any(1)))
        return Linear(reads, weight[reads], bias)

    def only(self, kept: BoolArray) -> "Linear":
        """With just these outputs [out]."""
        if kept.all():
            return self
        narrower = Linear.of(self.weight.compress(kept, axis=1), self.bias[kept])
        return Linear(self.reads[narrower.reads], narrower.weight, narrower.bias)

    @property
    def is_used(self) -> BoolArray:
        """[out] whether it is ever anything but 0."""
        return (self.weight != 0).any(0) | (self.bias != 0)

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
    value_gauge: FloatArray  # [value's in, mixture]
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
    output_gauge = walk.read(output, RAMP_GAIN * np.abs(output.weight).max(1, initial=0))
    blocks = [walk.block(number, network.blocks[number]) for number in reversed(range(len(network.blocks)))]
    return Circuit(blocks[::-1], output, output_gauge)


def live_stream(network: Network, circuit: Circuit, tokens: Sequence[int]) -> list[FloatArray]:
    """A plain forward pass through the live parts alone.

    Gives [2 * block + 1][position, d_model]: before each block's attention, before its MLP, and at the end.
    """
    ids = torch.tensor(tokens, dtype=torch.long, device=network.device)
    x = network.embed(ids, torch.arange(len(ids), device=network.device)).cpu().numpy()
    mask = np.triu(np.full((len(x), len(x)), -np.inf), 1) if network.config.attention_dir == "causal" else 0
    stream = [x]
    for block in circuit.blocks:
        middle = x + block.attention_bias
        for head in block.heads if len(x) else ():
            queries, keys, values = (part(x[:, part.reads]) for part in (head.query, head.key, head.value))
            scores = queries @ keys.T + mask
            scores -= scores.max(1, keepdims=True)
            weights = np.exp(scores, out=np.zeros_like(scores), where=~(scores < UNDERFLOW))
            middle[:, head.writes] += weights @ values / weights.sum(1, keepdims=True) @ head.out
        x = middle + block.mlp_bias
        if block.mlp is not None:
            x[:, block.mlp.writes] += block.mlp.neurons(middle[:, block.mlp.gauge.columns])
        stream += [middle, x]
    return stream


def _arrays(affine: Affine) -> tuple[FloatArray, FloatArray]:
    return affine.weight.cpu().numpy(), affine.bias.cpu().numpy()


class _Backwards:
    def __init__(self, width: int, faint: float) -> None:
        self.faint = faint
        self.gain = np.zeros(width)  # 0 where later parts read nothing, or only faintly
        self.held = np.full(width, faint > 0)  # where they read anything at all
        self.rng = np.random.default_rng(0)
        self.mixtures = self.rng.standard_normal((width, MIXTURES))

    def loud(self, weight: FloatArray, axis: int) -> BoolArray:
        """The entries that are not faint beside the largest along `axis`."""
        if not self.faint:
            return weight != 0
        size = np.abs(weight)
        return size > self.faint * size.max(axis, keepdims=True, initial=0)

    def loudness(self, weight: FloatArray, axis: int) -> FloatArray:
        """Absolute values, with 0 for the faint ones."""
        return np.abs(weight) * self.loud(weight, axis) if self.faint else np.abs(weight)

    def gauge(self, columns: IntArray, gain: FloatArray) -> Gauge:
        return Gauge(columns, self.mixtures[columns] * gain[:, None])

    def read(self, linear: Linear, gain: FloatArray | float) -> Gauge:
        """Notes that `linear` reads its coordinates, and gives the gauge of those alone."""
        is_loud = self.loud(linear.weight, 0).any(1) if self.faint else np.ones(len(linear.reads), bool)
        gain = np.maximum(UNIT, gain) * is_loud
        self.gain[linear.reads] = np.maximum(self.gain[linear.reads], gain)
        self.held[linear.reads] = True
        return self.gauge(linear.reads, gain)

    def narrowed(self, writes: FloatArray) -> tuple[IntArray, FloatArray]:
        """The held coordinates that the rows `writes` [part, d_model] reach, and the rows there."""
        columns = ints(np.flatnonzero((writes != 0).any(0) & self.held))
        return columns, writes.take(columns, axis=1)

    def heard(self, columns: IntArray, writes: FloatArray) -> BoolArray:
        """[part] which of the narrowed rows are loud where something is read."""
        return np.asarray((self.loud(writes, 1) & (self.gain[columns] > 0)).any(1))

    def block(self, number: int, block: Block) -> LiveBlock:
        mlp, mlp_spill = self.mlp(block)
        heads, attention_bias, attention_spill = self.attention(number, block)
        for head in heads:  # only now, since the heads of one block do not read one another
            self.read(head.query, 0.0)
            self.read(head.key, 0.0)
            self.read(head.value, np.abs(head.value_gauge).mean(1))
        columns = ints(self.held.nonzero()[0])
        gauge = self.gauge(columns, self.gain[columns])
        return LiveBlock(number, gauge, heads, attention_bias, mlp, _arrays(block.down)[1], attention_spill, mlp_spill)

    def mlp(self, block: Block) -> tuple[LiveMlp | None, Spill | None]:
        up, bias = _arrays(block.up)
        all_down = _arrays(block.down)[0]
        writes, down = self.narrowed(all_down)
        live = self.heard(writes, down)
        spill = None
        if self.faint and not live.all():
            size = np.abs(all_down[~live])
            spill = Spill(np.abs(up[:, ~live]) @ size, np.maximum(bias[~live], 0) @ size)  # relu(a + b) <= |a| + b+
        if not live.any():
            return None, spill
        linear = Linear.of(up, bias).only(live)
        down = down if live.all() else down[live]
        neurons = Relu(linear.weight, linear.bias, down)
        gauge = self.read(linear, RAMP_GAIN * neurons.steepness * _largest(down, None))
        return LiveMlp(gauge, neurons, writes), spill

    def attention(self, number: int, block: Block) -> tuple[list[LiveHead], FloatArray, Spill | None]:
        all_out, constant = _arrays(block.out)
        heads, spilt = [], []
        for head, own_out in enumerate(all_out.reshape(block.heads, -1, len(constant)) if block.heads else ()):
            weight, bias = _share(block.value, head, block.heads, block.kv_heads)
            value = Linear.of(weight, bias)
            writes, out = self.narrowed(own_out)
            if ((value.weight != 0).any(0) & self.heard(writes, out)).any():
                used = value.is_used & (out != 0).any(1)
                heads.append(self.head(number, head, block, value.only(used), writes, out[used]))
                continue
            constant = constant + bias @ own_out  # the weights of a softmax sum to 1
            if self.faint:
                spilt.append(np.abs(weight @ own_out))
        return heads, constant, Spill(np.sum(spilt, axis=0), 0 * constant) if spilt else None

    def head(
        self, block_number: int, number: int, block: Block, value: Linear, writes: IntArray, out: FloatArray
    ) -> LiveHead:
        query = Linear.of(*_share(block.query, number, block.heads, block.heads))
        key = Linear.of(*_share(block.key, number, block.heads, block.kv_heads))
        used = query.is_used & key.is_used
        query, key = query.only(used), key.only(used)
        root = np.sqrt(block.d_head)
        query = Linear(query.reads, query.weight / root, query.bias / root)

        # A coordinate's gain is how far it can move a score, when the other side's coordinates are about 1.
        query_gain = self.loudness(query.weight, 0) @ _largest(key.weight, 0)
        key_gain = self.loudness(key.weight, 0) @ (_largest(query.weight, 0) + np.abs(query.bias))
        read_gain = (self.loudness(out, 1) * self.gain[writes]).max(1)
        value_gain = (self.loudness(value.weight, 0) * read_gain).max(1)
        return LiveHead(
            block=block_number,
            number=number,
            query=query,
            key=Linear(key.reads, key.weight, 0 * key.bias),
            key_bias=key.bias,
            value=value,
            writes=writes,
            out=out,
            query_gauge=self.gauge(query.reads, query_gain * LOG_WEIGHT).mixtures,
            key_gauge=self.gauge(key.reads, key_gain * LOG_WEIGHT).mixtures,
            value_gauge=self.gauge(value.reads, value_gain).mixtures,
            read_gauge=self.rng.standard_normal((len(out), MIXTURES)) * read_gain[:, None],
        )


def _largest(weight: FloatArray, axis: int | None) -> FloatArray:
    """The largest absolute value, without a copy."""
    return np.maximum(weight.max(axis, initial=0), -weight.min(axis, initial=0))


def _share(affine: Affine, head: int, heads: int, groups: int) -> tuple[FloatArray, FloatArray]:
    """The part of a map of `groups` heads side by side that serves query head `head` of `heads`."""
    weight, bias = _arrays(affine)
    size = len(bias) // groups
    first = head * groups // heads * size
    return weight[:, first : first + size], bias[first : first + size]
