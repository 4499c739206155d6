"""Packs a network's weights into flat float32 arrays, in the order in which the SIMD kernel reads them.

The kernel is compiled code that runs one word in each SIMD lane. A matrix product computes a *tile* of its outputs at a
time, as many as fit in the registers, so each matrix is stored tile by tile.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from cachestate.backends.cost import is_wide
from cachestate.backends.simd.kernel import Shape
from cachestate.backends.simd.operations import as_floats, packed
from cachestate.models.block import Affine, Block, Norm
from cachestate.models.network import Network
from cachestate.util.arrays import ints
from cachestate.util.vector_code import registers

# The vector registers that hold one coordinate of all the words that run together. With 2, each loaded weight is used
# twice.
REGISTERS = 2
WIDE_REGISTERS = 4  # the same for a model with large blocks, on a processor with 32 vector registers instead of 16
SUMS_SHARE = 0.75  # of the registers hold the accumulators of a matrix product, and the rest its factors
MAX_SUMS = 8  # enough accumulators to keep two multipliers busy, at a latency of four cycles


@dataclass(frozen=True)
class Weights:
    """A network's packed weights, and the shape of the kernel that reads them."""

    shape: Shape  # all the sizes and options on which the kernel's code depends
    tables: dict[str, np.ndarray]  # the arrays that are passed to the kernel, by the names of its parameters

    @staticmethod
    def of(network: Network, tokens: list[int], positions: int) -> Weights:
        """Pack a network whose blocks all have the same size.

        Only the embeddings of `tokens`, renumbered from 0, and of the first `positions` positions are kept.
        """
        # `network.tokens` and `network.positions` are the embedding matrices, and `width` is d_model.
        config, block, width = network.config, network.blocks[0], network.tokens.shape[1]
        lanes, tile = _lanes_and_tile(network)
        inner = [_block_weights(each, width, tile) for each in network.blocks]
        # `inner` is the weights of the blocks, and `outer` the rest. "head" is a classifier's hidden layer.
        outer = {"embedding_norm": _norm(network.embedding_norm, width), "norm": _norm(network.norm, width)}
        outer |= {"head": packed(network.head, tile)} if network.head else {}
        outer["output"] = packed(network.output, tile)
        rotations = _rotations(block, positions)
        norms = {"embedding_norm": network.embedding_norm, "norm": network.norm}
        norms |= {"norm1": block.norm1, "norm2": block.norm2}
        shape = Shape(
            lanes=lanes,
            tile=tile,
            width=width,
            heads=block.heads,
            kv_heads=block.kv_heads,
            d_head=block.d_head,
            d_value=len(block.value.bias) // block.kv_heads,
            d_mlp=len(block.up.bias),
            d_hidden=len(network.head.bias) if network.head else 0,
            outputs=len(network.output.bias),
            inner=tuple((name, len(part)) for name, part in inner[0].items()),
            outer=tuple((name, len(part)) for name, part in outer.items()),
            norms=tuple((name, norm.kind) for name, norm in norms.items()),
            activation=config.act_fn,
            head_activation=config.head_act_fn,
            is_gated=block.gate is not None,
            is_parallel=config.parallel_attn_mlp,
            is_post_norm=config.post_norm,
            is_causal=config.attention_dir == "causal",
            has_slopes=config.positional_embedding_type == "alibi",
            rotated_pairs=rotations.shape[1],
            rotates_adjacent=config.rotary_adjacent_pairs,
        )
        position_embeddings = (
            torch.zeros(positions, width) if network.positions is None else network.positions[:positions]
        )
        tables = {
            "embeddings": as_floats(network.tokens[tokens]),
            "positions": as_floats(position_embeddings),
            "turns": rotations,  # for rotary embeddings
            "inner": np.concatenate([part for parts in inner for part in parts.values()]),
            "outer": np.concatenate(list(outer.values())),
            # The size of each block's sliding attention window.
            "windows": ints([min(each.window or positions, positions) for each in network.blocks]),
        }
        return Weights(shape, tables)


def has_uniform_blocks(network: Network) -> bool:
    """Return whether all blocks have the same number of heads and weights of the same shapes."""
    sizes = {(block.heads, *(affine.weight.shape for affine in _maps(block).values())) for block in network.blocks}
    return len(sizes) == 1


def _lanes_and_tile(network: Network) -> tuple[int, int]:
    """Return how many words the kernel runs side by side, and how many outputs of a product it sums at once."""
    floats, count = registers().floats, registers().count  # the floats in one vector register, and how many there are
    each = WIDE_REGISTERS if is_wide(network) and count > 16 else REGISTERS
    return each * floats, min(int(SUMS_SHARE * count) // each, MAX_SUMS)


def _maps(block: Block) -> dict[str, Affine]:
    """Return a block's affine maps by name: those of attention, then those of the MLP."""
    maps = {"key": block.key, "value": block.value, "query": block.query, "out": block.out}
    return maps | {"up": block.up, "down": block.down} | ({"gate": block.gate} if block.gate else {})


def _block_weights(block: Block, width: int, tile: int) -> dict[str, np.ndarray]:
    """Return one block's packed weights by name, with ALiBi's slopes. The query map includes 1 / sqrt(d_head)."""
    maps = _maps(block)
    query, key, value = maps.pop("query"), maps.pop("key"), maps.pop("value")
    scale = block.d_head**-0.5
    maps["queries"] = Affine(scale * query.weight, scale * query.bias)
    maps["keys_and_values"] = Affine(torch.cat([key.weight, value.weight], 1), torch.cat([key.bias, value.bias]))
    parts = {"norm1": _norm(block.norm1, width), "norm2": _norm(block.norm2, width), "slopes": as_floats(block.slopes)}
    return parts | {name: packed(affine, tile) for name, affine in maps.items()}


def _norm(norm: Norm, width: int) -> np.ndarray:
    """Return a norm's gains, biases and epsilon in one array."""
    gains = torch.ones(width) if norm.weight is None else norm.weight
    shifts = torch.zeros(width) if norm.bias is None else norm.bias
    return np.concatenate([as_floats(gains), as_floats(shifts), [norm.eps]], dtype=np.float32)


def _rotations(block: Block, positions: int) -> np.ndarray:
    """Return the cosine and sine [position, pair, 2] of the rotary angle for each pair of a head's coordinates."""
    config = block.config
    rotated = block.d_head if config.rotary_dim is None else config.rotary_dim
    pairs = rotated // 2 if config.positional_embedding_type == "rotary" else 0
    angles = np.arange(positions)[:, None] * config.rotary_base ** -(np.arange(pairs) / max(pairs, 1))
    return np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)
