"""A network's weights in float32, in the order in which the kernel reads them."""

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

REGISTERS = 2  # hold one coordinate of all the words: each weight is then loaded once for two multiplications
WIDE_REGISTERS = 4  # in a wide model, where a processor has twice the usual 16
SUMS_SHARE = 0.75  # of the registers hold the sums of a product, and the rest its factors
MOST_SUMS = 8  # enough to keep two multipliers busy, at four cycles each


@dataclass(frozen=True)
class Weights:
    shape: Shape
    tables: dict[str, np.ndarray]  # under the names of the kernel's parameters

    @staticmethod
    def of(network: Network, tokens: list[int], positions: int) -> Weights:
        """For those tokens, which get the numbers from 0 on. All blocks must be of one size."""
        config, block, width = network.config, network.blocks[0], network.tokens.shape[1]
        lanes, tile = _lanes_and_tile(network)
        inner = [_inner(own, width, tile) for own in network.blocks]
        outer = {"embedding_norm": _norm(network.embedding_norm, width), "norm": _norm(network.norm, width)}
        outer |= {"head": packed(network.head, tile)} if network.head else {}
        outer["output"] = packed(network.output, tile)
        turns = _turns(block, positions)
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
            rotated_pairs=turns.shape[1],
            rotates_adjacent=config.rotary_adjacent_pairs,
        )
        added = torch.zeros(positions, width) if network.positions is None else network.positions[:positions]
        tables = {
            "embeddings": as_floats(network.tokens[tokens]),
            "positions": as_floats(added),
            "turns": turns,
            "inner": np.concatenate([part for parts in inner for part in parts.values()]),
            "outer": np.concatenate(list(outer.values())),
            "windows": ints([min(own.window or positions, positions) for own in network.blocks]),
        }
        return Weights(shape, tables)


def has_like_blocks(network: Network) -> bool:
    sizes = {(block.heads, *(affine.weight.shape for affine in _maps(block).values())) for block in network.blocks}
    return len(sizes) == 1


def _lanes_and_tile(network: Network) -> tuple[int, int]:
    floats, count = registers().floats, registers().count
    each = WIDE_REGISTERS if is_wide(network) and count > 16 else REGISTERS
    return each * floats, min(int(SUMS_SHARE * count) // each, MOST_SUMS)


def _maps(block: Block) -> dict[str, Affine]:
    maps = {"key": block.key, "value": block.value, "query": block.query, "out": block.out}
    return maps | {"up": block.up, "down": block.down} | ({"gate": block.gate} if block.gate else {})


def _inner(block: Block, width: int, tile: int) -> dict[str, np.ndarray]:
    maps = _maps(block)
    query, key, value = maps.pop("query"), maps.pop("key"), maps.pop("value")
    scale = block.d_head**-0.5
    maps["queries"] = Affine(scale * query.weight, scale * query.bias)
    maps["keys_and_values"] = Affine(torch.cat([key.weight, value.weight], 1), torch.cat([key.bias, value.bias]))
    parts = {"norm1": _norm(block.norm1, width), "norm2": _norm(block.norm2, width), "slopes": as_floats(block.slopes)}
    return parts | {name: packed(affine, tile) for name, affine in maps.items()}


def _norm(norm: Norm, width: int) -> np.ndarray:
    gains = torch.ones(width) if norm.weight is None else norm.weight
    shifts = torch.zeros(width) if norm.bias is None else norm.bias
    return np.concatenate([as_floats(gains), as_floats(shifts), [norm.eps]], dtype=np.float32)


def _turns(block: Block, positions: int) -> np.ndarray:
    """[position, pair, 2] the cosine and the sine of each rotary angle."""
    config = block.config
    rotated = block.d_head if config.rotary_dim is None else config.rotary_dim
    pairs = rotated // 2 if config.positional_embedding_type == "rotary" else 0
    angles = np.arange(positions)[:, None] * config.rotary_base ** -(np.arange(pairs) / max(pairs, 1))
    return np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)
