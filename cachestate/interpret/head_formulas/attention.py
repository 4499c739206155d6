"""Where a head looks. That points the search to far offsets, and picks among formulas that say the same."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.backends.reference import ReferenceBackend
from cachestate.models.block import Block
from cachestate.util.arrays import IntArray

MOST_ATTENDED = 3  # offsets, and positions, are tried
WORDS = 64  # at most, for a later block


def added_to_scores(block: Block, head: int, positions: Tensor) -> Tensor:
    """[query, key] -inf where the head cannot look."""
    mask = block.mask(positions <= positions[:, None], positions, positions)
    assert mask is not None
    return mask[head] if mask.is_floating_point() else mask.to(block.query.weight).log()


@dataclass(frozen=True)
class Attention:
    offsets: list[int]
    places: list[int]
    attended: list[int]  # the symbols with over half of an even share
    by_weight: list[int]  # all symbols, the most attended first

    @staticmethod
    def of(shares: Tensor) -> Attention:
        """From the `shares` [position, key position, key symbol] of its attention, without the prompt."""
        by_key, by_symbol = shares.sum(2).cpu().numpy(), shares.sum((0, 1)).cpu().numpy()
        by_offset = [np.trace(by_key, -offset) for offset in range(1, len(by_key))]
        return Attention(
            offsets=(1 + np.argsort(by_offset)[::-1][:MOST_ATTENDED]).tolist(),
            places=(1 + np.argsort(by_key.sum(0))[::-1][:MOST_ATTENDED]).tolist(),
            attended=(by_symbol > by_symbol.mean() / 2).nonzero()[0].tolist(),
            by_weight=np.argsort(-by_symbol, kind="stable").tolist(),
        )

    @staticmethod
    def along(backend: ReferenceBackend, number: int, head: int, words: IntArray) -> Attention:
        """Of a head in the block of that number, on some words."""
        block, prompt = backend.network.blocks[number], len(backend.task.tokens.prompt)
        positions = torch.arange(prompt + words.shape[1], device=backend.device)
        words = words[: min(WORDS, backend.cost.batch_rows(len(positions), len(positions)))]
        layers: list[Tensor] = []
        backend.network.run(backend.prompted(words), residuals=layers)
        queries, keys, _ = block.project(layers[number], positions)
        scores = queries[:, head] @ keys[:, head * block.kv_heads // block.heads].mT / block.d_head**0.5
        shares = (scores + added_to_scores(block, head, positions)).softmax(2)[:, prompt:, prompt:]
        symbols = torch.nn.functional.one_hot(torch.from_numpy(words).long(), len(backend.task.alphabet))
        return Attention.of(torch.einsum("wij,wja->ija", shares, symbols.to(shares)))
