"""Backwards from the outputs: the heads and neurons that can reach them, and what is read after each.

What later parts read of the residual stream is a subspace. We keep it as a *probe*: a few random mixtures
of the reading directions, so that two vectors agree on the probe just when they agree on the subspace. No
coordinate is ever singled out, and rotating the stream changes nothing.

A probe's scale is the unit in which tolerances are given: 1 is a hundredth of a unit step along a reading
direction, or less where a steep neuron or a cold head reads it.
"""

from dataclasses import dataclass

import numpy as np

from cachestate.automata.levelled.rows import FloatArray
from cachestate.extractor.cores import product
from cachestate.transformer.block import Affine, Block
from cachestate.transformer.network import Network

COLUMNS = 8  # two vectors a hundred tolerances apart pass for one with a chance below 1e-16
UNIT = 100.0
ALIGNMENT = 1e-5  # at tolerance 1, a part is dead if no more than this share of what it writes is read


@dataclass(frozen=True)
class Linear:
    weight: FloatArray  # [in, out]
    bias: FloatArray  # [out]

    @staticmethod
    def of(affine: Affine, columns: slice = slice(None)) -> "Linear":
        return Linear(affine.weight.cpu().numpy()[:, columns], affine.bias.cpu().numpy()[columns])

    def __call__(self, x: FloatArray) -> FloatArray:
        result = product(x, self.weight)
        result += self.bias
        return result

    def only(self, columns: np.ndarray) -> "Linear":
        return self if columns.all() else Linear(self.weight.compress(columns, axis=1), self.bias[columns])


@dataclass(frozen=True)
class LiveHead:
    number: int
    query: Linear  # divided by the square root of d_head
    key: Linear
    value: Linear
    out: FloatArray  # [value, d_model]
    query_probe: FloatArray  # [d_model, column], in units of scores
    key_probe: FloatArray
    read_probe: FloatArray  # [value, column] what later parts see of what the head reads


@dataclass(frozen=True)
class LiveBlock:
    number: int
    before: FloatArray  # [d_model, column] probe of what this block and later ones read
    heads: list[LiveHead]
    constant: FloatArray  # [d_model] what attention adds whatever it reads
    mlp_probe: FloatArray  # [d_model, column] of what the live neurons read
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Circuit:
    blocks: list[LiveBlock]
    output_probe: FloatArray
    neglected: float  # the largest share read of a part that was taken for dead, in units of tolerance


def live_circuit(network: Network, tolerance: float, by_coordinate: bool = False) -> Circuit:
    """With `by_coordinate`, a coordinate that is read at all counts as read whole: bounds are kept by coordinate."""
    reader = _Reader(network.tokens.shape[1], tolerance, by_coordinate)
    weight = Linear.of(network.output).weight
    output_probe = reader.add(weight, _norms(weight))
    blocks = [reader.block(number, block) for number, block in reversed(list(enumerate(network.blocks)))]
    return Circuit(blocks[::-1], output_probe, reader.neglected)


def _norms(columns: FloatArray) -> FloatArray:
    return np.sqrt(np.einsum("ij,ij->j", columns, columns))


class _Reader:
    """Gathers reading directions: all alike in `span`, which decides liveness, and by their gain in `probe`."""

    def __init__(self, width: int, tolerance: float, by_coordinate: bool) -> None:
        self.span, self.probe = np.zeros((2, width, COLUMNS))
        self.rng, self.tolerance, self.by_coordinate = np.random.default_rng(0), tolerance, by_coordinate
        self.neglected = 0.0

    def mixture(self, rows: int) -> FloatArray:
        return self.rng.standard_normal((rows, COLUMNS))

    def mixed(self, columns: FloatArray, mixture: FloatArray) -> FloatArray:
        if not self.by_coordinate:
            return columns @ mixture
        return self.mixture(len(columns)) * (np.abs(columns) @ np.abs(mixture)).max(1, keepdims=True, initial=0)

    def add(self, columns: FloatArray, gains: FloatArray) -> FloatArray:
        """Returns the probe of these directions alone. One whose gain is 0 is not read."""
        lengths = _norms(columns)
        mixture = self.mixture(len(gains)) * ((gains > 0) / np.maximum(lengths, 1e-300) * (lengths > 0))[:, None]
        own = self.mixed(columns, mixture * np.maximum(UNIT, 20 * gains / np.sqrt(max(len(gains), 1)))[:, None])
        self.span, self.probe = self.span + self.mixed(columns, mixture), self.probe + own
        return own

    def live(self, read: FloatArray, written: FloatArray, gain: FloatArray | float = 1) -> np.ndarray:
        """Whether parts that write vectors of length `written`, of which `span` sees `read`, matter."""
        if self.by_coordinate:
            return read > 0
        share = read / np.maximum(written * np.linalg.norm(self.span) / np.sqrt(len(self.span)), 1e-300) / ALIGNMENT
        share = np.maximum(share, read * gain / UNIT / ALIGNMENT)  # a small share of a huge vector still counts
        live = share > self.tolerance
        self.neglected = max(self.neglected, share[~live].max(initial=0))
        return live

    def seen(self, rows: FloatArray) -> FloatArray:
        return _norms((np.abs(rows) @ np.abs(self.span) if self.by_coordinate else rows @ self.span).T)

    def block(self, number: int, block: Block) -> LiveBlock:
        up, down = Linear.of(block.up), Linear.of(block.down)
        written = _norms(down.weight.T)
        neurons = self.live(self.seen(down.weight), written, _norms(up.weight) + np.abs(up.bias))
        up, down = up.only(neurons), down if neurons.all() else Linear(down.weight[neurons], down.bias)
        mlp_probe = self.add(up.weight, _norms(up.weight) * written[neurons])

        out, heads = Linear.of(block.out), []
        constant, size = out.bias.copy(), len(out.weight) // max(block.heads, 1)
        for head in range(block.heads):
            shared = head // (block.heads // block.kv_heads)
            value = Linear.of(block.value, slice(shared * size, (shared + 1) * size))
            writes = out.weight[head * size : (head + 1) * size]
            lengths = _norms(value.weight) * _norms(writes.T)
            read = (
                lengths @ self.seen(writes)
                if self.by_coordinate
                else np.linalg.norm(value.weight @ (writes @ self.span))
            )
            if self.live(np.array([read]), np.array([np.linalg.norm(lengths)]))[0]:
                used = writes.any(1) & ((lengths > 0) | (value.bias != 0))
                heads.append(self.head(head, block, shared, value.only(used), writes[used]))
            else:
                constant += value.bias @ writes
        for live in heads:  # heads of one block do not read one another
            self.add_head(live)
        return LiveBlock(number, self.probe, heads, constant, mlp_probe, up, down)

    def head(self, number: int, block: Block, shared: int, value: Linear, out: FloatArray) -> LiveHead:
        size = block.d_head
        query = Linear.of(block.query, slice(number * size, (number + 1) * size))
        key = Linear.of(block.key, slice(shared * size, (shared + 1) * size))
        used = (query.weight.any(0) | (query.bias != 0)) & key.weight.any(0)  # a key's bias shifts all scores alike
        query, key = query.only(used), key.only(used)
        query, key = Linear(query.weight / np.sqrt(size), query.bias / np.sqrt(size)), Linear(key.weight, 0 * key.bias)
        width = len(query.weight)
        query_probe = self.mixed(query.weight, key.weight.T @ self.mixture(width))
        key_probe = self.mixed(key.weight, query.weight.T @ self.mixture(width) + query.bias[:, None] * self.mixture(1))
        return LiveHead(number, query, key, value, out, query_probe, key_probe, self.mixed(out, self.probe))

    def add_head(self, head: LiveHead) -> None:
        for probe in head.query_probe, head.key_probe, self.mixed(head.value.weight, head.read_probe):
            if size := np.linalg.norm(probe):
                direction = np.roll(probe, 1, axis=1) / size * np.sqrt(COLUMNS * max(head.key.weight.shape[1], 1))
                self.span, self.probe = self.span + direction, self.probe + UNIT * direction
