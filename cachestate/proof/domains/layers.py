"""The model's own steps, taken by sets of vectors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cachestate.models.block import Affine, Block
from cachestate.models.network import Network
from cachestate.proof.domains.attention import Boxes
from cachestate.proof.domains.zonotope import TINY, Zonotope, scale_and_shift

TURNING = 1e-12  # of a vector's size: more than is lost to axes that are orthonormal only within rounding


@dataclass(frozen=True)
class Frame:
    """Where a block's keys and values are boxed. Any frame is sound, and one along their spread is tight."""

    origin: Tensor  # [head, d_head] of the keys. To move all keys alike changes no attention.
    keys: Tensor  # [head, d_head, axis] orthonormal
    values: Tensor


@dataclass(frozen=True)
class Heads:
    """A block's attention, in a frame or in its own coordinates."""

    block: Block
    frame: Frame | None

    @property
    def out(self) -> Tensor:
        """[head, d_head, d_model]"""
        out = self.block.out.weight.unflatten(0, (self.block.heads, -1))
        return out if self.frame is None else self.frame.values.mT @ out

    @property
    def groups(self) -> int:
        """Of the dimensions that `out` writes to, each with a box of its own."""
        return 1

    def placed(self, box: Zonotope, cache: Boxes) -> Zonotope:
        """In the residual stream, for a set of what `out` gives of reads from that cache."""
        return box + Zonotope.point(self.block.out.bias.expand_as(box.centre))

    def project(self, x: Zonotope, position: Tensor) -> tuple[Zonotope, Zonotope, Zonotope]:
        """Queries, keys and values, with a set for each head and row. The queries are scaled as the scores need."""
        block, frame, rows = self.block, self.frame, len(position)
        x = x if block.config.post_norm else x.normalised(block.norm1)
        scaled = Affine(block.query.weight / block.d_head**0.5, block.query.bias / block.d_head**0.5)
        query = self._by_head(x.mapped(scaled), block.heads)
        key, value = (self._by_head(x.mapped(part), block.kv_heads) for part in (block.key, block.value))
        if block.config.positional_embedding_type == "rotary":
            units = torch.eye(block.d_head).to(x.centre)[:, None].expand(-1, rows, -1)
            turn = block.rotate(units, position).transpose(0, 1).repeat(block.heads, 1, 1)
            query, key = (part.mapped(Affine(turn, turn.new_zeros(1))) for part in (query, key))
        if frame is not None:
            keys, values = (axes.repeat_interleave(rows, 0) for axes in (frame.keys, frame.values))
            origin = (frame.origin[:, None] @ frame.keys)[:, 0].repeat_interleave(rows, 0)
            none = torch.zeros_like(origin[:1, :1])
            query, key, value = (
                part.mapped(affine).widened(TURNING * part.size.sum(1, keepdim=True))
                for part, affine in (
                    (query, Affine(keys, none)),
                    (key, Affine(keys, -origin)),
                    (value, Affine(values, none)),
                )
            )
        return query, key, value

    def boxes(self, key: Zonotope, value: Zonotope) -> Boxes:
        parts = key.centre, key.reach, value.centre, value.reach
        return Boxes(*(part.unflatten(0, (self.block.heads, -1)) for part in parts))

    def bias(self, queries: Tensor, positions: int) -> Tensor:
        """[head or 1, row, position] what is added to the scores of queries at those positions [row]."""
        sees = torch.ones(len(queries), positions, dtype=torch.bool, device=queries.device)
        mask = self.block.mask(sees, queries, torch.arange(positions, device=queries.device))
        if mask is not None and mask.is_floating_point():
            return mask
        return self.block.out.weight.new_zeros(1, *sees.shape).masked_fill(
            ~(sees if mask is None else mask), -torch.inf
        )

    def _by_head(self, x: Zonotope, heads: int) -> Zonotope:
        """Heads that share keys and values each get a copy."""

        def split(part: Tensor) -> Tensor:
            part = part.unflatten(-1, (heads, -1)).movedim(-2, 0)
            return part[:, None].expand(-1, self.block.heads // heads, *part.shape[1:]).flatten(0, 2)

        return x.changed(split, split(x.centre), split(x.band), split(x.slack))


@dataclass(frozen=True)
class HeadsApart(Heads):
    """Each head writes to dimensions of its own, which stand for orthonormal directions of the residual stream."""

    @staticmethod
    def of(block: Block) -> "HeadsApart":
        out = Heads(block, None).out.nan_to_num(0, 0, 0)
        keys = torch.eye(block.d_head).to(out).expand(block.heads, -1, -1)
        turn = torch.linalg.svd(out)[0]
        return HeadsApart(block, Frame(torch.zeros_like(keys[:, 0]), keys, turn * turn[:, :1].sign().add(0.5).sign()))

    @cached_property
    def directions(self) -> tuple[Tensor, Tensor]:
        """[head * d_head, 1] the length that each value's coordinate writes, and [head * d_head, d_model] where."""
        out = super().out.flatten(0, 1)
        lengths = out.norm(dim=1, keepdim=True) + TINY
        return lengths, out / lengths

    @property
    def out(self) -> Tensor:
        """[head, d_head, head * d_head]"""
        return self.directions[0][:, 0].diag().unflatten(0, (self.block.heads, -1))

    @property
    def groups(self) -> int:
        return self.block.heads

    def placed(self, box: Zonotope, cache: Boxes) -> Zonotope:
        """The model's own rounding may leave the head's directions. It grows with the read, which no value passes."""
        lengths, directions = self.directions
        largest = (cache.value.abs() + cache.value_radius).sum(2).amax(1)  # [head]
        rounding = TURNING * largest @ lengths.view(len(largest), -1).sum(1)
        return box.mapped(Affine(directions, self.block.out.bias)).widened(rounding)


def block_output(block: Block, x: Zonotope, written: Zonotope) -> Zonotope:
    """`Block.finish`, given what the heads write. That has all of the noise of `x`, in front of its own."""
    middle = x + written
    if block.config.post_norm:
        middle = middle.normalised(block.norm1)
        return (middle + _mlp(block, middle)).normalised(block.norm2)
    # A parallel MLP reads x alone, but its own noise must come after that of the heads.
    inner = x.with_noise_of(written) if block.config.parallel_attn_mlp else middle
    return middle + _mlp(block, inner.normalised(block.norm2))


def _mlp(block: Block, x: Zonotope) -> Zonotope:
    hidden = x.mapped(block.gate or block.up).activated(block.config.act_fn)
    if block.gate is not None:
        hidden = hidden * x.mapped(block.up)
    return hidden.mapped(block.down)


def logits_of(network: Network, x: Zonotope) -> Zonotope:
    x = x.normalised(network.norm)
    if network.head is not None:
        x = x.mapped(network.head).activated(str(network.config.head_act_fn))
    return x.mapped(network.output)


def logits_times_length(network: Network, x: Zonotope) -> tuple[Zonotope, Zonotope]:
    """[set, output], and the length n [set, 1] that the last norm divides by, or 1.

    The logits are (x / n * scale + shift) @ W + b. Times n, every inequality on them keeps its sign, and is linear.
    """
    norm, output = network.norm, network.output
    if norm.kind is None or network.head is not None:
        return logits_of(network, x), Zonotope.point(x.centre.new_ones(len(x.centre), 1))
    x, length = x.fraction(norm)
    scale, shift = scale_and_shift(norm, x.centre)
    no_bias = torch.zeros_like(output.bias)
    by_x = x.mapped(Affine(scale[:, None] * output.weight, no_bias))
    return by_x + length.mapped(Affine(output(shift)[None], no_bias)), length


def orthonormal(leading: np.ndarray) -> np.ndarray:
    """[head, d_head, axis] that begin along the directions `leading` [head, direction, d_head], whatever those are."""
    return np.linalg.qr(leading.swapaxes(1, 2), mode="complete")[0]
