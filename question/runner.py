"""How a model is run on words. Sampling, the tree and the core need no more than a `Runner` offers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeGuard

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cachestate.base.arrays import IntArray
from cachestate.question.cost import Cost
from cachestate.question.question import Question
from cachestate.transformer.block import Cache, run_blocks
from cachestate.transformer.network import Network


@dataclass(frozen=True)
class Branches:
    """New tokens that form a tree, laid side by side so that one pass through the blocks serves them all.

    The first tokens are the *nodes*. After them comes a copy of the suffix for each node.
    """

    depth: Tensor  # [token] positions after the past
    sees: Tensor  # [token, token] itself and its ancestors
    answers: Tensor  # [node] the token at which that node's label is read

    @staticmethod
    def of(parents: Sequence[int], suffix_length: int, device: torch.device) -> Branches:
        """Each node names an earlier one as its parent, or -1."""
        nodes = len(parents)
        parents = [*parents, *range(nodes * suffix_length)]  # a token of a suffix hangs on the one `nodes` before it
        sees = np.eye(len(parents), dtype=bool)
        for token, parent in enumerate(parents):
            if parent >= 0:
                sees[token] |= sees[parent]
        depth = sees.sum(1) - 1
        answers = np.arange(nodes) + nodes * suffix_length
        return Branches(*(torch.from_numpy(array).to(device) for array in (depth, sees, answers)))

    @staticmethod
    def chain(nodes: int, suffix_length: int, device: torch.device) -> Branches:
        """Each node follows the one before."""
        if suffix_length:
            return Branches.of(range(-1, nodes - 1), suffix_length, device)
        depth = torch.arange(nodes, device=device)
        return Branches(depth, depth <= depth[:, None], depth)


class Runner(Protocol):
    """Words are arrays [word, position] of symbol numbers, and each call is one batch."""

    @property
    def question(self) -> Question: ...

    @property
    def cost(self) -> Cost: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def is_causal(self) -> bool: ...

    @property
    def has_cache(self) -> bool:
        """Whether it is a `Caching` one, for this question."""

    @property
    def shares_prefixes(self) -> bool:
        """Whether one pass over a word labels all its prefixes."""

    def last_logits(self, words: IntArray) -> Tensor:
        """[word, output]"""

    def prefix_logits(self, words: IntArray) -> Tensor:
        """[word, length + 1, output] for every prefix. Those of an empty word without a label mean nothing."""


class Caching(Runner, Protocol):
    def start(self) -> Cache | None:
        """The cache of the prompt, if there is one."""

    def extend(self, past: Cache | None, symbols: IntArray, branches: Branches) -> tuple[Tensor, Cache]:
        """Logits [row, node, output] of the nodes `symbols` [row, node], and the cache with all new tokens."""


def is_caching(runner: Runner) -> TypeGuard[Caching]:
    return runner.has_cache


@dataclass(frozen=True)
class Reference:
    """The plain forward pass. In float64 it is what "the model" means, and every other runner is held to it."""

    question: Question
    network: Network  # with only the question's outputs
    cost: Cost

    @staticmethod
    def of(question: Question, network: Network, memory: float) -> Reference:
        network = network.reading(question.output_ids)
        return Reference(question, network, Cost.of(network, memory))

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def is_causal(self) -> bool:
        return self.network.config.attention_dir == "causal"

    @property
    def has_cache(self) -> bool:
        return self.is_causal and self.question.reads_last

    @property
    def shares_prefixes(self) -> bool:
        return self.has_cache

    def rounded(self) -> Reference:
        """The same in float32, which is faster. Its labels are only a guide."""
        return replace(self, network=self.network.to(torch.float32))

    def tensor(self, ids: ArrayLike) -> Tensor:
        return torch.as_tensor(np.asarray(ids, np.int64), device=self.device)

    def prompted(self, words: IntArray) -> Tensor:
        """[word, position] the tokens of the prompt and the word."""
        prompts = np.tile(self.question.prompt, (len(words), 1))
        return self.tensor(np.hstack([prompts, np.array(self.question.symbols)[words]]))

    def last_logits(self, words: IntArray) -> Tensor:
        suffixes = self.tensor(self.question.suffix).expand(len(words), -1)
        tokens = torch.cat([self.prompted(words), suffixes], 1)
        if not tokens.shape[1]:
            return torch.zeros(len(words), len(self.question.outputs), dtype=self.network.dtype, device=self.device)
        return self.network.answer(tokens, self.question.read_at, self.question.pad_token)

    def prefix_logits(self, words: IntArray) -> Tensor:
        length, before = words.shape[1], len(self.question.prompt)
        if not self.has_cache or not length:  # then every prefix needs a pass of its own
            return torch.stack([self.last_logits(words[:, :end]) for end in range(length + 1)], 1)
        chain = Branches.chain(before + length, len(self.question.suffix), self.device)
        logits = self._grow(None, self.prompted(words), chain)[0]
        if before:
            return logits[:, before - 1 :]
        return torch.cat([self.last_logits(words[:, :0])[:, None], logits], 1)

    def start(self) -> Cache | None:
        return self.network.run(self.tensor([self.question.prompt]))[1] if self.question.prompt else None

    def extend(self, past: Cache | None, symbols: IntArray, branches: Branches) -> tuple[Tensor, Cache]:
        return self._grow(past, self.tensor(np.array(self.question.symbols)[symbols]), branches)

    def _grow(self, past: Cache | None, nodes: Tensor, branches: Branches) -> tuple[Tensor, Cache]:
        positions = branches.depth + (0 if past is None else past.length)
        suffixes = self.tensor(np.repeat(self.question.suffix, nodes.shape[1])).expand(len(nodes), -1)
        x = self.network.embed(torch.cat([nodes, suffixes], 1), positions)
        x, cache = run_blocks(self.network.blocks, x, past, positions=positions, sees=branches.sees)
        return self.network.unembed(x[:, branches.answers] if self.question.suffix else x), cache
