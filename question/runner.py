"""How a model is run on words. Sampling, the tree and the core need no more than a `Runner` offers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol, TypeGuard

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cachestate.base.arrays import IntArray
from cachestate.question.cost import Cost, Price
from cachestate.question.question import Question
from cachestate.question.tails import Tails
from cachestate.transformer.block import Cache, run_blocks
from cachestate.transformer.network import Network

Words = IntArray | Tensor  # [word, position] symbol numbers; a tensor lies on the runner's device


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
    """Each call is one batch."""

    @property
    def question(self) -> Question: ...

    @property
    def cost(self) -> Cost: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def is_causal(self) -> bool: ...

    @property
    def has_own_threads(self) -> bool:
        """Whether its passes run on threads that are not torch's."""

    @property
    def has_cache(self) -> bool:
        """Whether it is a `Caching` one, for this question."""

    @property
    def shares_prefixes(self) -> bool:
        """Whether one pass over a word labels all its prefixes."""

    def last_logits(self, words: Words) -> Tensor:
        """[word, output]"""

    def prefix_logits(self, words: Words) -> Tensor:
        """[word, length + 1, output] for every prefix. Those of an empty word without a label mean nothing."""

    def tail_logits(self, heads: Tensor, tails: Tails) -> Tensor:
        """[head, node, output] of each head followed by each tail."""

    def tail_price(self, length: int, levels: Sequence[float]) -> Price:
        """For heads of that length, and tails with `levels` [depth] nodes of each length."""


class Caching(Runner, Protocol):
    def start(self) -> Cache | None:
        """The cache of the prompt, if there is one."""

    def extend(self, past: Cache | None, symbols: IntArray, branches: Branches) -> tuple[Tensor, Cache]:
        """Logits [row, node, output] of the nodes `symbols` [row, node], and the cache with all new tokens."""


def is_caching(runner: Runner) -> TypeGuard[Caching]:
    return runner.has_cache


def separate_logits(runner: Runner, heads: Tensor, tails: Tails) -> Tensor:
    """`tail_logits`, where each word takes a pass of its own."""
    question, levels = runner.question, []
    for length in range(1, int(tails.lengths[-1]) + 1):
        words = tails.joined(heads, tails.level(length), length)
        tokens = question.tokens_in(words.shape[1])
        logits = [runner.last_logits(batch) for batch in words.split(runner.cost.batch_rows(tokens, tokens))]
        levels.append(torch.cat(logits).view(len(heads), -1, len(question.outputs)))
    return torch.cat(levels, 1)


def separate_price(runner: Runner, length: int, levels: Sequence[float]) -> Price:
    cost = runner.cost
    sizes = [runner.question.tokens_in(length + depth) for depth in range(1, len(levels) + 1)]
    work = sum(nodes * cost.row_work(size, size) for nodes, size in zip(levels, sizes))
    return cost.price(work, max(levels) * cost.row_floats(sizes[-1], sizes[-1]), passes=len(levels))


@lru_cache(maxsize=64)
def _branches(tails: Tails, suffix_length: int, device: torch.device) -> Branches:
    return Branches.of(tails.parent.tolist(), suffix_length, device)


@dataclass(frozen=True)
class Reference:
    """The plain forward pass. In float64 it stands for the model, unless the model's own code is at hand."""

    question: Question
    network: Network  # with only the question's outputs
    cost: Cost
    memory: float  # bytes

    @staticmethod
    def of(question: Question, network: Network, memory: float) -> Reference:
        network = network.reading(question.output_ids)
        return Reference(question, network, Cost.of(network, memory), memory)

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def is_causal(self) -> bool:
        return self.network.config.attention_dir == "causal"

    @property
    def has_own_threads(self) -> bool:
        return False

    @property
    def has_cache(self) -> bool:
        return self.is_causal and self.question.reads_last

    @property
    def shares_prefixes(self) -> bool:
        return self.has_cache

    def rounded(self) -> Reference:
        """The same in float32, which is faster. Its labels are only a guide."""
        cost = self.cost.in_float32(self.device.type, self.memory)
        return replace(self, network=self.network.to(torch.float32), cost=cost)

    def tensor(self, ids: ArrayLike) -> Tensor:
        return torch.as_tensor(np.asarray(ids, np.int64), device=self.device)

    def prompted(self, words: Words) -> Tensor:
        """[word, position] the tokens of the prompt and the word."""
        return torch.cat([self.tensor(self.question.prompt).expand(len(words), -1), self._tokens(words)], 1)

    def _tokens(self, words: Words) -> Tensor:
        return self.tensor(self.question.symbols)[words if isinstance(words, Tensor) else self.tensor(words)]

    def last_logits(self, words: Words) -> Tensor:
        suffixes = self.tensor(self.question.suffix).expand(len(words), -1)
        tokens = torch.cat([self.prompted(words), suffixes], 1)
        if not tokens.shape[1]:
            return torch.zeros(len(words), len(self.question.outputs), dtype=self.network.dtype, device=self.device)
        return self.network.answer(tokens, self.question.read_at, self.question.pad_token)

    def prefix_logits(self, words: Words) -> Tensor:
        length, before = words.shape[1], len(self.question.prompt)
        if not self.has_cache or not length:  # then every prefix needs a pass of its own
            return torch.stack([self.last_logits(words[:, :end]) for end in range(length + 1)], 1)
        chain = Branches.chain(before + length, len(self.question.suffix), self.device)
        logits = self._grow(None, self.prompted(words), chain)[0]
        if before:
            return logits[:, before - 1 :]
        return torch.cat([self.last_logits(words[:, :0])[:, None], logits], 1)

    def tail_logits(self, heads: Tensor, tails: Tails) -> Tensor:
        """The tails of a head lie side by side in one row, and a mask shows each its own ancestors."""
        if not self.has_cache:
            return separate_logits(self, heads, tails)
        past = self.start()
        past = past and past.map(lambda held: held.expand(len(heads), -1, -1, -1))
        if heads.shape[1]:
            past = self.network.run(self._tokens(heads), past)[1]
        nodes = self._tokens(tails.symbols).expand(len(heads), -1)
        return self._grow(past, nodes, _branches(tails, len(self.question.suffix), self.device))[0]

    def tail_price(self, length: int, levels: Sequence[float]) -> Price:
        if not self.has_cache:
            return separate_price(self, length, levels)
        cost, before = self.cost, len(self.question.prompt) + length
        new = int(sum(levels)) * (1 + len(self.question.suffix))
        work = cost.row_work(length, before) + cost.row_work(new, before + new)
        floats = max(cost.row_floats(length, before), cost.row_floats(new, before + new))
        return cost.price(work, floats, passes=3)

    def start(self) -> Cache | None:
        return self.network.run(self.tensor([self.question.prompt]))[1] if self.question.prompt else None

    def extend(self, past: Cache | None, symbols: IntArray, branches: Branches) -> tuple[Tensor, Cache]:
        return self._grow(past, self._tokens(symbols), branches)

    def _grow(self, past: Cache | None, nodes: Tensor, branches: Branches) -> tuple[Tensor, Cache]:
        positions = branches.depth + (0 if past is None else past.length)
        suffixes = self.tensor(np.repeat(self.question.suffix, nodes.shape[1])).expand(len(nodes), -1)
        x = self.network.embed(torch.cat([nodes, suffixes], 1), positions)
        x, cache = run_blocks(self.network.blocks, x, past, positions=positions, sees=branches.sees)
        return self.network.unembed(x[:, branches.answers] if self.question.suffix else x), cache
