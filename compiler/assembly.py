"""Parts into blocks, and slots into the residual stream.

Tracr's own assembly pads every block to the widest and never reuses a dimension. Here each block has its own
size, and in a wide model a dimension is wiped and used again once its last reader has run. A block has at most
one head, so what a head reads is reduced before the next one multiplies the cache classes.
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

REUSE_ABOVE = 300  # narrower models keep one set of dimensions for each variable, which is easier to study
SPARSE_ABOVE = 20_000_000  # weights
FIXED = {ONE: [0], START: [1]}


@dataclass
class Stage:
    """What one block holds."""

    head: Part | None = None
    mlps: list[Part] = field(default_factory=list)
    wipes: list[tuple[int, int]] = field(default_factory=list)  # a dimension, and the sign of what is wiped

    @property
    def d_head(self) -> int:
        return self.head.size if self.head else 1

    @property
    def neurons(self) -> int:
        return sum(part.size for part in self.mlps) + len(self.wipes) + 1


@dataclass(frozen=True)
class Layout:
    parts: Parts
    stages: list[Stage]
    places: dict[Slot, list[int]]
    width: int
    length: int

    @property
    def size(self) -> int:
        """The number of weights."""
        blocks = sum((4 * s.d_head + 2 * s.neurons + 2) * self.width + 3 * s.d_head + s.neurons for s in self.stages)
        outputs = self.parts.output.size
        return blocks + (self.parts.tokens.size + self.length + outputs + 2) * self.width + outputs


def lay_out(parts: Parts, length: int) -> Layout:
    stages, written, last_read = _schedule(parts)
    inputs = [parts.tokens, parts.indices]
    slots = [(slot, -1) for slot in inputs] + sorted(written.items(), key=lambda item: item[1])
    reuse = sum(slot.size for slot, _ in slots) > REUSE_ABOVE
    places: dict[Slot, list[int]] = {}
    width, free = len(FIXED), []
    for slot, block in slots:
        for old in [old for old in places if reuse and last_read.get(old, block) < block]:
            free += [(place, last_read[old], old.signed) for place in places[old]]
            del last_read[old]
        taken, free = free[: slot.size], free[slot.size :]
        for place, when, signed in taken:
            stages[when].wipes += [(place, 1), (place, -1)] if signed else [(place, 1)]
        places[slot] = [place for place, _, _ in taken] + list(range(width, width + slot.size - len(taken)))
        width += slot.size - len(taken)
    return Layout(parts, stages, places, width, length)


def _schedule(parts: Parts) -> tuple[list[Stage], dict[Slot, int], dict[Slot, int]]:
    """The blocks, and for each slot the block that writes it and the last that reads it."""
    stages = [Stage()]
    ready = {parts.tokens: 0, parts.indices: 0}  # in half blocks: attention is even, the MLP odd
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
    """The weights. Token 0 is the start token, at which the output is `start_output`."""
    parts, places, width = layout.parts, layout.places, layout.width
    tokens, positions = np.zeros((parts.tokens.size + 1, width)), np.zeros((layout.length + 1, width))
    tokens[0, FIXED[START]] = tokens[1:, FIXED[ONE]] = 1
    tokens[1 + np.arange(parts.tokens.size), places[parts.tokens]] = 1
    if layout.length:
        positions[1 + np.arange(parts.indices.size), places[parts.indices]] = 1
    unembed = np.zeros((width, parts.output.size))
    unembed[places[parts.output], np.arange(parts.output.size)] = 1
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
    """[d_model, columns] from matrices over the slots that `part` reads."""
    whole = np.zeros((layout.width, columns))
    for role, matrix in matrices.items():
        whole[FIXED.get(role) or layout.places[part.reads[role]], : matrix.shape[1]] += matrix
    return whole


def _attention(stage: Stage, layout: Layout) -> dict[str, Matrix]:
    size = stage.d_head
    q, k, v, o = np.zeros((4, layout.width, size))
    if part := stage.head:
        built = part.build()
        assert isinstance(built, Attention)
        q, k, v = (_placed(matrices, part, layout, size) for matrices in (built.queries, built.keys, built.values))
        q *= math.sqrt(size)  # the forward pass divides by it, and stock Tracr does not make up for that
        o[layout.places[part.writes], np.arange(part.writes.size)] = 1
    weights = {"attn.W_Q": q[None], "attn.W_K": k[None], "attn.W_V": v[None], "attn.W_O": o.T[None].copy()}
    return weights | {f"attn.b_{name}": np.zeros((1, size)) for name in "QKV"} | {"attn.b_O": np.zeros(layout.width)}


def _mlp(stage: Stage, layout: Layout) -> dict[str, Matrix]:
    up, down = np.zeros((layout.width, stage.neurons)), np.zeros((stage.neurons, layout.width))
    neuron = 0
    for part in stage.mlps:
        built = part.build()
        assert isinstance(built, Neurons)
        up[:, neuron : neuron + part.size] = _placed(built.reads, part, layout, part.size)
        down[neuron : neuron + part.size, layout.places[part.writes]] = built.writes
        neuron += part.size
    for offset, (place, sign) in enumerate(stage.wipes):
        up[place, neuron + offset], down[neuron + offset, place] = sign, -sign
    if stage.head and stage.head.default is not None:  # the last neuron takes the default off the start token
        place = layout.places[stage.head.writes][stage.head.default]
        if (place, 1) not in stage.wipes:
            up[FIXED[START], -1], down[-1, place] = 1, -1
    return {"mlp.W_in": up, "mlp.b_in": np.zeros(stage.neurons), "mlp.W_out": down, "mlp.b_out": np.zeros(layout.width)}
