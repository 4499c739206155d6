"""Statistics of a head's attention pattern, which guide the search for a formula for what the head reads.

What a head *reads* is its attention-weighted mean of values. A formula for that may refer to the symbol at some offset
back or at a fixed position, or count a set of symbols. The statistics suggest which to try, and break ties between
equivalent formulas. The *backend* runs the model. Its *task* has the alphabet and the *prompt*, the fixed tokens before
every word.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.backends.reference import ReferenceBackend
from cachestate.models.block import Block
from cachestate.util.arrays import IntArray

TOP_COUNT = 3  # how many of the most attended offsets, and of the most attended positions, are tried
MAX_WORDS = 64  # the most words on which `on_words` measures a head's attention


def attention_bias(block: Block, head: int, positions: Tensor) -> Tensor:
    """Return what is added to a head's scores [query, key]: its position bias, or -inf where it is masked."""
    mask = block.mask(positions <= positions[:, None], positions, positions)
    assert mask is not None
    return mask[head] if mask.is_floating_point() else mask.to(block.query.weight).log()


@dataclass(frozen=True)
class Attention:
    """The offsets, positions and symbols that a head attends to most."""

    offsets: list[int]  # the top few distances back from the query, from 1 up, the most attended first
    positions: list[int]  # the top few positions in the word, counted from 1, the most attended first
    attended: list[int]  # the symbols that get more than half as much attention as the average symbol
    by_weight: list[int]  # all symbols, the most attended first

    @staticmethod
    def of(shares: Tensor) -> Attention:
        """Summarise the attention weights `shares` [query position, key position, key symbol], without the prompt."""
        by_key, by_symbol = shares.sum(2).cpu().numpy(), shares.sum((0, 1)).cpu().numpy()
        by_offset = [np.trace(by_key, -offset) for offset in range(1, len(by_key))]
        return Attention(
            offsets=(1 + np.argsort(by_offset)[::-1][:TOP_COUNT]).tolist(),
            positions=(1 + np.argsort(by_key.sum(0))[::-1][:TOP_COUNT]).tolist(),
            attended=(by_symbol > by_symbol.mean() / 2).nonzero()[0].tolist(),
            by_weight=np.argsort(-by_symbol, kind="stable").tolist(),
        )

    @staticmethod
    def on_words(backend: ReferenceBackend, block_index: int, head: int, words: IntArray) -> Attention:
        """Measure a head's attention by running the model on the first few of `words`."""
        block, prompt = backend.network.blocks[block_index], len(backend.task.tokens.prompt)
        positions = torch.arange(prompt + words.shape[1], device=backend.device)
        batch_size = backend.cost.batch_rows(new=len(positions), total=len(positions))  # with no token cached
        words = words[: min(MAX_WORDS, batch_size)]
        layers: list[Tensor] = []  # `run` appends the residual stream that enters each block
        backend.network.run(backend.prompted(words), residuals=layers)
        queries, keys, _ = block.project(layers[block_index], positions)
        scores = queries[:, head] @ keys[:, head * block.kv_heads // block.heads].mT / block.d_head**0.5
        shares = (scores + attention_bias(block, head, positions)).softmax(2)[:, prompt:, prompt:]
        symbols = torch.nn.functional.one_hot(torch.from_numpy(words).long(), len(backend.task.alphabet))
        return Attention.of(torch.einsum("wij,wja->ija", shares, symbols.to(shares)))
