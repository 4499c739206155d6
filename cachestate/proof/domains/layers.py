"""A transformer's layers applied to zonotopes: the attention projections, the MLP and the unembedding.

A `Zonotope` is a batch of sets of vectors, and a *row* is one set of residual vectors in the batch. A set is a `centre`
plus generators, each scaled by a *noise symbol* in [-1, 1]. It has two further radii in each coordinate: `band` for the
error of approximating non-linear functions, and `slack` for rounding. `magnitude` bounds each coordinate's absolute
value, and an optional `constraint` rules out some joint values of the noise symbols. `widened` adds to the slack, and
`mapped` applies an affine map.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cachestate.models.block import Affine, Block
from cachestate.models.network import Network
from cachestate.proof.domains.scores import Boxes
from cachestate.proof.domains.zonotope import TINY, Zonotope, scale_and_shift

# Relative to the magnitudes that enter a change of axes. It is 17 times a zonotope's `ROUNDING`, and so exceeds the
# rounding of a few long sums, together with the error from axes that are orthonormal only up to rounding.
ROTATION_ERROR = 1e-12


@dataclass(frozen=True)
class Frame:
    """The coordinate system in which a block's keys and values are bounded by axis-aligned boxes.

    Any frame is sound, and one along their principal axes gives tight boxes.
    """

    origin: Tensor  # [head, d_head] subtracted from all keys, which does not change the attention
    keys: Tensor  # [head, d_head, axis] orthonormal axes for the keys and queries
    values: Tensor  # the same for the values


@dataclass(frozen=True)
class Heads:
    """A block's attention projections, in a frame or, if that is None, in the model's own coordinates."""

    block: Block
    frame: Frame | None

    @property
    def out(self) -> Tensor:
        """The output projection [head, d_head, d_model] from the frame's value coordinates."""
        out = self.block.out.weight.unflatten(0, (self.block.heads, -1))
        return out if self.frame is None else self.frame.values.mT @ out

    @property
    def groups(self) -> int:
        """The number of separate boxes that bound the attention output, each on an equal share of its dimensions."""
        return 1

    def to_residual(self, box: Zonotope, cache: Boxes) -> Zonotope:
        """Return what the heads add to the residual stream, given the set `box` of their outputs mapped by `out`.

        `cache` bounds the keys and values that the heads attended to. Only `SeparateHeads` needs it.
        """
        return box + Zonotope.point(self.block.out.bias.expand_as(box.centre))

    def project(self, x: Zonotope, position: Tensor) -> tuple[Zonotope, Zonotope, Zonotope]:
        """Return queries, keys and values, with a set for each head and row. Queries are divided by sqrt(d_head).

        `position` [row] gives each row's position, for rotary embeddings.
        """
        block, frame, rows = self.block, self.frame, len(position)
        x = x if block.config.post_norm else x.normalised(block.norm1)
        projection, error = self._projection
        projected = x.mapped(projection).widened(error(x.magnitude))
        width = block.heads * block.d_head
        query, key, value = (self._by_head(projected.columns(slice(i * width, (i + 1) * width))) for i in range(3))
        if block.config.positional_embedding_type == "rotary":
            units = torch.eye(block.d_head).to(x.centre)[:, None].expand(-1, rows, -1)
            rotation = block.rotate(units, position).transpose(0, 1).expand(block.heads, -1, -1, -1)
            if frame is not None:
                rotation = frame.keys.mT[:, None] @ rotation @ frame.keys[:, None]
            query, key = (part.mapped(Affine(rotation.flatten(0, 1), rotation.new_zeros(1))) for part in (query, key))
        if frame is not None:
            key = key + Zonotope.point(-(frame.origin[:, None] @ frame.keys)[:, 0].repeat_interleave(rows, 0))
        return query, key, value

    @cached_property
    def _projection(self) -> tuple[Affine, Affine]:
        """Two affine maps: from x to its queries, keys and values in the frame, and from |x| to their rounding error.

        Both have outputs [3 * head * d_head]. In a head with weights W and bias b, a projection x W + b is at most
        S = sum(|x| |W| + |b|) along any unit axis. Three errors together are at most `ROTATION_ERROR` * S: the model's
        own rounding, the rounding of W times the axes, and the axes' departure from orthonormality. Without a frame,
        `Zonotope.mapped` already allows for the only one of these, the first, and the second map is 0.
        """
        block, frame = self.block, self.frame

        def augmented(affine: Affine) -> Tensor:
            """Return W above b [head, d_model + 1, d_head]. Heads that share keys and values each get a copy."""
            matrix = torch.cat([affine.weight, affine.bias[None]]).unflatten(1, (-1, block.d_head)).transpose(0, 1)
            return matrix.repeat_interleave(block.heads // len(matrix), 0)

        def joined(matrices: Tensor) -> Affine:
            """Return the one map whose outputs are those of all the augmented matrices, side by side."""
            matrix = matrices.transpose(0, 1).flatten(1)
            return Affine(matrix[:-1], matrix[-1])

        maps = torch.cat([augmented(block.query) / block.d_head**0.5, augmented(block.key), augmented(block.value)])
        if frame is None:
            return joined(maps), joined(torch.zeros_like(maps))
        error = ROTATION_ERROR * maps.abs().sum(2, keepdim=True).expand_as(maps)
        return joined(maps @ torch.cat([frame.keys, frame.keys, frame.values])), joined(error)

    def boxes(self, key: Zonotope, value: Zonotope) -> Boxes:
        """Return the bounding boxes [head, row, d_head] of keys and values from `project`."""
        parts = *key.box_around(), *value.box_around()
        return Boxes(*(part.unflatten(0, (self.block.heads, -1)) for part in parts))

    def bias(self, queries: Tensor, positions: int) -> Tensor:
        """Return the additive attention mask [head or 1, row, position] for the query positions `queries` [row]."""
        sees = torch.ones(len(queries), positions, dtype=torch.bool, device=queries.device)
        mask = self.block.mask(sees, queries, torch.arange(positions, device=queries.device))
        if mask is not None and mask.is_floating_point():
            return mask
        return self.block.out.weight.new_zeros(1, *sees.shape).masked_fill(
            ~(sees if mask is None else mask), -torch.inf
        )

    def _by_head(self, x: Zonotope) -> Zonotope:
        """Split a projection into one set for each head and row."""

        def split(part: Tensor) -> Tensor:
            return part.unflatten(-1, (self.block.heads, -1)).movedim(-2, 0).flatten(0, 1)

        by_head = x.map_generators(split, split(x.centre), split(x.band), split(x.slack))
        rows = np.tile(np.arange(len(x.centre)), self.block.heads)
        return replace(by_head, constraint=x.constraint and x.constraint[rows])


@dataclass(frozen=True)
class SeparateHeads(Heads):
    """Attention projections that keep the heads' outputs separate, so that each head can have its own box.

    Each head writes to its own dimensions, which stand for orthonormal directions of the residual stream.
    """

    @staticmethod
    def of(block: Block) -> "SeparateHeads":
        """Use the singular vectors of each head's output projection as the axes of its values."""
        out = Heads(block, None).out.nan_to_num(0, 0, 0)
        keys = torch.eye(block.d_head).to(out).expand(block.heads, -1, -1)
        singular = torch.linalg.svd(out)[0]  # each vector's sign is arbitrary, so its first entry is made non-negative
        return SeparateHeads(
            block, Frame(torch.zeros_like(keys[:, 0]), keys, singular * singular[:, :1].sign().add(0.5).sign())
        )

    @cached_property
    def directions(self) -> tuple[Tensor, Tensor]:
        """The length [head * d_head, 1] and unit direction [head * d_head, d_model] that each value axis writes."""
        out = super().out.flatten(0, 1)
        lengths = out.norm(dim=1, keepdim=True) + TINY
        return lengths, out / lengths

    @property
    def out(self) -> Tensor:
        """The map [head, d_head, head * d_head] that scales each head's values into that head's own dimensions."""
        return self.directions[0][:, 0].diag().unflatten(0, (self.block.heads, -1))

    @property
    def groups(self) -> int:
        """The number of heads, since each has its own box."""
        return self.block.heads

    def to_residual(self, box: Zonotope, cache: Boxes) -> Zonotope:
        """Map a set from the heads' own dimensions to the residual stream.

        The model's rounding error may point outside a head's directions. It grows with the head's weighted mean of
        values, so it is bounded through the largest value in `cache`.
        """
        lengths, directions = self.directions
        largest = (cache.value.abs() + cache.value_radius).sum(2).amax(1)  # [head]
        rounding = ROTATION_ERROR * largest @ lengths.view(len(largest), -1).sum(1)
        return box.mapped(Affine(directions, self.block.out.bias)).widened(rounding)


def block_output(block: Block, x: Zonotope, written: Zonotope) -> Zonotope:
    """Return a block's output, given its input `x` and the attention output `written`.

    The noise symbols of `written` must begin with all those of `x`.
    """
    middle = x + written
    if block.config.post_norm:
        middle = middle.normalised(block.norm1)
        return (middle + _mlp(block, middle)).normalised(block.norm2)
    # A parallel MLP reads only x, but its new noise symbols must come after those of the attention output.
    inner = x.with_noise_of(written) if block.config.parallel_attn_mlp else middle
    return middle + _mlp(block, inner.normalised(block.norm2))


def _mlp(block: Block, x: Zonotope) -> Zonotope:
    hidden = x.mapped(block.gate or block.up).activated(block.config.act_fn)
    if block.gate is not None:
        hidden = hidden * x.mapped(block.up)
    return hidden.mapped(block.down)


def logits_of(network: Network, x: Zonotope) -> Zonotope:
    """Return the logits for the last block's output `x`."""
    x = x.normalised(network.norm)
    if network.head is not None:  # the hidden layer of a classifier on top of the blocks; not an attention head
        x = x.mapped(network.head).activated(str(network.config.head_act_fn))
    return x.mapped(network.output)


def logits_times_length(network: Network, x: Zonotope) -> tuple[Zonotope, Zonotope]:
    """Return the logits times n [set, output], and n [set, 1], the length by which the final norm divides.

    The logits are (x / n * scale + shift) @ W + b. Multiplied by n, they are linear in x and n, and every inequality on
    them keeps its sign. With no final norm, or with a hidden layer after it, n is 1.
    """
    norm, output = network.norm, network.output
    if norm.kind is None or network.head is not None:
        return logits_of(network, x), Zonotope.point(x.centre.new_ones(len(x.centre), 1))
    x, length = x.fraction(norm)  # the norm's numerator (x, centred for a LayerNorm) and its divisor n
    scale, shift = scale_and_shift(norm, x.centre)
    no_bias = torch.zeros_like(output.bias)
    by_x = x.mapped(Affine(scale[:, None] * output.weight, no_bias))
    return by_x + length.mapped(Affine(output(shift)[None], no_bias)), length


def orthonormal(leading: np.ndarray) -> np.ndarray:
    """Return orthonormal bases [head, d_head, axis] whose first axes follow `leading` [head, direction, d_head].

    The result is orthonormal whatever the input is.
    """
    return np.linalg.qr(leading.swapaxes(1, 2), mode="complete")[0]
