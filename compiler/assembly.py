"""Scheduling parts into transformer blocks, allocating residual dimensions, and writing the weight matrices.

The parts compute a RASP program. A *part* is a head or a group of neurons, and a *slot* is the group of residual
dimensions that holds one variable. `Parts` lists the parts, and the slots of the one-hot `tokens` and `indices`
(positions) and of the `output`. A slot's `size` counts its dimensions, and a part's is its neurons or its d_head.

A head may have a *default*: a dimension of its slot that it sets to 1 where it selects no position. That includes the
start token, where every variable must be 0, so the block's MLP clears the default there.

Tracr's own assembly pads every block to the widest and never reuses a dimension. Here each block has its own size, and
in a wide model a dimension is erased and reused once its last reader has run. A block has at most one head, so the MLP
can map a head's output to fewer values before the next head runs. That keeps the number of distinguishable key-value
caches small, which makes it easy to extract an automaton from the weights.

RASP (Weiss et al. 2021) is a language for transformer computations, and Tracr (Lindner et al. 2023) is its compiler.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cachestate.compiler.craft import ONE, START, Attention, Matrix, Neurons
from cachestate.compiler.parts import Part, Parts, Slot

REUSE_ABOVE = 300  # residual dimensions; narrower models never reuse one, which makes them easier to study
SPARSE_ABOVE = 20_000_000  # weights; larger models are stored as sparse tensors
# Two reserved residual dimensions. ONE is 1 at every token except the start token, and START is 1 only there.
FIXED = {ONE: [0], START: [1]}


@dataclass
class Stage:
    """The contents of one block."""

    head: Part | None = None
    mlps: list[Part] = field(default_factory=list)
    # Each is a dimension and a sign, for one neuron that sets the dimension to 0 if its value has that sign.
    erasures: list[tuple[int, int]] = field(default_factory=list)

    @property
    def d_head(self) -> int:
        """The head's size, or 1 for the all-zero head of a block that needs none."""
        return self.head.size if self.head else 1

    @property
    def neurons(self) -> int:
        """The MLP's width, including one neuron that clears the head's default at the start token."""
        return sum(part.size for part in self.mlps) + len(self.erasures) + 1


@dataclass(frozen=True)
class Layout:
    """The assignment of parts to blocks, and of slots to residual dimensions."""

    parts: Parts
    stages: list[Stage]
    dimensions: dict[Slot, list[int]]
    width: int  # d_model
    length: int  # the maximum word length

    @property
    def size(self) -> int:
        """The number of weights."""
        blocks = sum((4 * s.d_head + 2 * s.neurons + 2) * self.width + 3 * s.d_head + s.neurons for s in self.stages)
        outputs = self.parts.output.size
        return blocks + (self.parts.tokens.size + self.length + outputs + 2) * self.width + outputs


def lay_out(parts: Parts, length: int) -> Layout:
    """Schedule the parts and allocate dimensions to their slots, as in linear-scan register allocation."""
    stages, written, last_read = _schedule(parts)
    inputs = [parts.tokens, parts.indices]
    slots = [(slot, -1) for slot in inputs] + sorted(written.items(), key=lambda item: item[1])
    reuse = sum(slot.size for slot, _ in slots) > REUSE_ABOVE
    dimensions: dict[Slot, list[int]] = {}
    width, free = len(FIXED), []  # a free dimension, the block of its last reader, and whether it can be negative
    for slot, block in slots:
        for old in [old for old in dimensions if reuse and last_read.get(old, block) < block]:
            free += [(dimension, last_read[old], old.signed) for dimension in dimensions[old]]
            del last_read[old]
        taken, free = free[: slot.size], free[slot.size :]
        for dimension, when, signed in taken:
            stages[when].erasures += [(dimension, 1), (dimension, -1)] if signed else [(dimension, 1)]
        dimensions[slot] = [dimension for dimension, _, _ in taken] + list(range(width, width + slot.size - len(taken)))
        width += slot.size - len(taken)
    return Layout(parts, stages, dimensions, width, length)


def _schedule(parts: Parts) -> tuple[list[Stage], dict[Slot, int], dict[Slot, int]]:
    """Put each part in the earliest possible block after its inputs, and not before the previous head.

    Return the blocks, the block that writes each slot, and the last block that reads each slot.
    """
    stages = [Stage()]
    # The first sublayer that can read each slot: 2 b is the attention of block b, and 2 b + 1 is its MLP.
    ready = {parts.tokens: 0, parts.indices: 0}
    written: dict[Slot, int] = {}
    last_read: dict[Slot, int] = {}
    last_head = -1
    for part in parts.parts:
        half = max(ready[slot] for slot in part.reads.values())
        block = max((half + 1) // 2, last_head + 1) if part.is_head else max(half // 2, last_head)
        stages += [Stage() for _ in range(block + 1 - len(stages))]
        if part.is_head:
            stages[block].head, last_head = part, block
        else:
            stages[block].mlps.append(part)
        ready[part.writes], written[part.writes] = 2 * block + (1 if part.is_head else 2), block
        for slot in part.reads.values():
            last_read[slot] = max(block, last_read.get(slot, 0))
    return stages, written, last_read


def assemble(layout: Layout, start_output: int | None) -> dict[str, Tensor]:
    """Build the weights, with TransformerLens names.

    Token 0 is the start token. `start_output` is the index of the logit that is 1 there, or None if none is.
    """
    parts, dimensions, width = layout.parts, layout.dimensions, layout.width
    tokens, positions = np.zeros((parts.tokens.size + 1, width)), np.zeros((layout.length + 1, width))
    tokens[0, FIXED[START]] = tokens[1:, FIXED[ONE]] = 1
    tokens[1 + np.arange(parts.tokens.size), dimensions[parts.tokens]] = 1
    if layout.length:
        positions[1 + np.arange(parts.indices.size), dimensions[parts.indices]] = 1
    unembed = np.zeros((width, parts.output.size))
    unembed[dimensions[parts.output], np.arange(parts.output.size)] = 1
    if start_output is not None:
        unembed[FIXED[START], start_output] = 1

    def stored(matrix: Matrix) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(matrix))
        return tensor.to_sparse() if layout.size > SPARSE_ABOVE and matrix.ndim > 1 else tensor

    outer = {"embed.W_E": tokens, "pos_embed.W_pos": positions, "unembed.W_U": unembed}
    weights = {name: stored(matrix) for name, matrix in (outer | {"unembed.b_U": np.zeros(parts.output.size)}).items()}
    for number, stage in enumerate(layout.stages):
        for name, matrix in (_attention(stage, layout) | _mlp(stage, layout)).items():
            weights[f"blocks.{number}.{name}"] = stored(matrix)
    return weights


def _placed(matrices: Mapping[str, Matrix], part: Part, layout: Layout, columns: int) -> Matrix:
    """Return a matrix [d_model, columns] with each of the matrices in the rows of the slot that it reads.

    The matrices are keyed by *role*: a key of `part.reads`, which maps it to an input slot, or a key of `FIXED`.
    """
    whole = np.zeros((layout.width, columns))
    for role, matrix in matrices.items():
        whole[FIXED.get(role) or layout.dimensions[part.reads[role]], : matrix.shape[1]] += matrix
    return whole


def _attention(stage: Stage, layout: Layout) -> dict[str, Matrix]:
    size = stage.d_head
    q, k, v, o = np.zeros((4, layout.width, size))
    if part := stage.head:
        built = part.build()
        assert isinstance(built, Attention)
        q, k, v = (_placed(matrices, part, layout, size) for matrices in (built.queries, built.keys, built.values))
        q *= math.sqrt(size)  # cancels the forward pass's scaling of scores, which Tracr's compiler does not
        o[layout.dimensions[part.writes], np.arange(part.writes.size)] = 1
    weights = {"attn.W_Q": q[None], "attn.W_K": k[None], "attn.W_V": v[None], "attn.W_O": o.T[None].copy()}
    return weights | {f"attn.b_{name}": np.zeros((1, size)) for name in "QKV"} | {"attn.b_O": np.zeros(layout.width)}


def _mlp(stage: Stage, layout: Layout) -> dict[str, Matrix]:
    up, down = np.zeros((layout.width, stage.neurons)), np.zeros((stage.neurons, layout.width))
    neuron = 0
    for part in stage.mlps:
        built = part.build()
        assert isinstance(built, Neurons)
        up[:, neuron : neuron + part.size] = _placed(built.reads, part, layout, part.size)
        down[neuron : neuron + part.size, layout.dimensions[part.writes]] = built.writes
        neuron += part.size
    for offset, (dimension, sign) in enumerate(stage.erasures):
        up[dimension, neuron + offset], down[neuron + offset, dimension] = sign, -sign
    if stage.head and stage.head.default is not None:  # the last neuron clears the default at the start token
        dimension = layout.dimensions[stage.head.writes][stage.head.default]
        if (dimension, 1) not in stage.erasures:
            up[FIXED[START], -1], down[-1, dimension] = 1, -1
    return {"mlp.W_in": up, "mlp.b_in": np.zeros(stage.neurons), "mlp.W_out": down, "mlp.b_out": np.zeros(layout.width)}
