"""The reference backend: the plain forward pass in torch, on the CPU or a GPU.

A *backend* computes a model's logits on words. This one's float64 logits are taken as the model's true ones, unless the
code that the model came with can be run. Many continuations of one prefix share a single pass through tree attention:
their tokens lie side by side, and a mask lets each see only its ancestors.

The *task* says which *outputs* (entries of the logit vector) matter. Its `encoding`, also available as `tokens`, writes
a word as a fixed `prompt`, one token for each symbol, and fixed *closing tokens* (`suffix`). It also says at which
token the logits are read. The `suffixes` of a `SuffixTrie` are another thing: the continuations of a prefix.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cachestate.backends.backend import State, WholeWordBackend, Words
from cachestate.backends.cost import BatchCost, Cost
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.models.block import Cache, run_blocks
from cachestate.models.network import Network
from cachestate.tasks.task import Task
from cachestate.util.arrays import IntArray


@dataclass(frozen=True)
class TreeAttention:
    """New tokens that form a tree, laid side by side so that one pass through the blocks serves them all.

    The first tokens are the tree's *nodes*. After them come the `suffix_length` closing tokens, with a copy of each for
    every node.
    """

    depth: Tensor  # [token] its position, counted from the end of the cache
    sees: Tensor  # [token, token] the attention mask: each token sees itself and its ancestors
    answers: Tensor  # [node] the token at which that node's logits are read

    @staticmethod
    def of(parents: Sequence[int], suffix_length: int, device: torch.device) -> TreeAttention:
        """Make the layout of a tree. `parents` gives each node's parent, which is an earlier node or -1."""
        nodes = len(parents)
        parents = [*parents, *range(nodes * suffix_length)]  # a closing token's parent is `nodes` tokens back
        sees = np.eye(len(parents), dtype=bool)
        for token, parent in enumerate(parents):
            if parent >= 0:
                sees[token] |= sees[parent]
        depth = sees.sum(1) - 1
        answers = np.arange(nodes) + nodes * suffix_length
        return TreeAttention(*(torch.from_numpy(array).to(device) for array in (depth, sees, answers)))

    @staticmethod
    def chain(nodes: int, suffix_length: int, device: torch.device) -> TreeAttention:
        """Make the layout in which each node follows the one before."""
        if suffix_length:
            return TreeAttention.of(range(-1, nodes - 1), suffix_length, device)
        depth = torch.arange(nodes, device=device)
        return TreeAttention(depth, depth <= depth[:, None], depth)


@lru_cache(maxsize=64)
def _trie_attention(suffixes: SuffixTrie, closing_tokens: int, device: torch.device) -> TreeAttention:
    return TreeAttention.of(suffixes.parent.tolist(), closing_tokens, device)


@dataclass(frozen=True)
class _Cached:
    """A backend's `State` (what it keeps about a batch of words) in the form of their key-value cache."""

    cache: Cache | None  # None if there are no tokens yet
    logits: Tensor  # [word, output]


@dataclass(frozen=True)
class ReferenceBackend(WholeWordBackend):
    """Runs a `Network`. It uses key-value caches if the model is causal and is read at its last token.

    Where a cache cannot be continued, a batch's state is the words themselves, as in `WholeWordBackend`.
    """

    task: Task
    cost: Cost  # estimates the time and the memory of a batch
    network: Network = field(kw_only=True)  # with only the task's outputs
    memory: float = field(kw_only=True)  # bytes
    kind = "native"  # the model is run by cachestate's own forward pass

    @staticmethod
    def of(task: Task, network: Network, memory: float) -> ReferenceBackend:
        """Make the backend for a task. `memory` is in bytes, and limits the size of a batch."""
        network = network.with_outputs(task.output_ids)
        return ReferenceBackend(task, Cost.of(network, memory), network=network, memory=memory)

    @property
    def device(self) -> torch.device:
        return self.network.device

    @cached_property
    def is_causal(self) -> bool:  # type: ignore[override]
        return self.network.config.attention_dir == "causal"

    @property
    def has_cache(self) -> bool:
        return self.is_causal and self.task.tokens.reads_last

    @property
    def _state_is_cache(self) -> bool:
        """Whether states are caches. A cache that holds a word's closing tokens cannot be continued."""
        return self.has_cache and not self.task.tokens.suffix

    def in_float32(self) -> ReferenceBackend:
        """Return the same backend in float32, which is faster. Nearly tied logits then need a check in float64."""
        cost = self.cost.in_float32(self.device.type, self.memory)
        return replace(self, network=self.network.to(torch.float32), cost=cost)

    def start(self) -> State:
        """Return the state of a batch that holds only the empty word."""
        empty = super().start()
        return _Cached(self.prompt_cache(), self.run_words(empty)) if self._state_is_cache else empty

    def extend(self, state: State, symbols: IntArray) -> State:
        if not self._state_is_cache:
            return super().extend(state, symbols)
        logits, cache = self.extend_cache(state.cache, symbols, TreeAttention.chain(symbols.shape[1], 0, self.device))
        return _Cached(cache, logits[:, -1])

    def select(self, state: State, rows: np.ndarray) -> State:
        if not self._state_is_cache:
            return super().select(state, rows)
        indices = self.tensor(rows)
        return _Cached(state.cache and state.cache.of_rows(indices), state.logits[indices])

    def logits(self, state: State) -> Tensor:
        return state.logits if self._state_is_cache else super().logits(state)

    def run_words(self, words: Words) -> Tensor:
        """Return the logits [word, output] of whole words."""
        encoding = self.task.tokens
        tokens = torch.cat([self.prompted(words), self.tensor(encoding.suffix).expand(len(words), -1)], 1)
        if not tokens.shape[1]:  # with no tokens there is nothing to run, so the logits are placeholders
            return torch.zeros(len(words), len(self.task.outputs), dtype=self.network.dtype, device=self.device)
        return self.network.pooled_logits(tokens, encoding.read_at, encoding.pad_token)

    def run_prefixes(self, words: Words) -> Tensor:
        """Return the logits [word, length + 1, output] of every prefix."""
        encoding, length = self.task.tokens, words.shape[1]
        if not length:
            return self.run_words(words)[:, None]
        if not self.has_cache:
            return super().run_prefixes(words)
        if encoding.suffix:
            chain = TreeAttention.chain(encoding.prefix_token_count(length), len(encoding.suffix), self.device)
            logits, _ = self._run_tree(None, self.prompted(words), chain)
        else:
            logits = self.network(self.prompted(words))
        if encoding.prompt:
            return logits[:, -length - 1 :]
        return torch.cat([self.run_words(words[:, :0])[:, None], logits], 1)

    def run_trie(self, prefixes: Tensor, suffixes: SuffixTrie) -> Tensor:
        """Return the logits [prefix, suffix, output] of each prefix followed by each suffix."""
        if not self.has_cache:
            return super().run_trie(prefixes, suffixes)
        past = self.prompt_cache()
        past = past and past.map(lambda part: part.expand(len(prefixes), -1, -1, -1))
        if prefixes.shape[1]:
            _, past = self.network.run(self._tokens(prefixes), past)
        nodes = self._tokens(suffixes.symbols).expand(len(prefixes), -1)
        return self._run_tree(past, nodes, _trie_attention(suffixes, len(self.task.tokens.suffix), self.device))[0]

    def trie_cost(self, length: int, levels: Sequence[float]) -> BatchCost:
        """Estimate the cost of `run_trie` for prefixes of that length."""
        if not self.has_cache:
            return super().trie_cost(length, levels)
        cost, before = self.cost, self.task.encoding.prefix_token_count(length)  # the prompt's and the prefix's tokens
        # `levels` has the number of trie nodes at each depth. A row is one prefix with its trie, `work` is in units of
        # about one multiplication, and `floats` is the memory that a row needs.
        new = int(sum(levels)) * (1 + len(self.task.tokens.suffix))
        work = cost.row_work(length, before) + cost.row_work(new, before + new)
        floats = max(cost.row_floats(length, before), cost.row_floats(new, before + new))
        return cost.batch_cost(work, floats, passes=3)  # the prompt, the prefixes and the suffixes

    def prompt_cache(self) -> Cache | None:
        """Return the key-value cache of the prompt, or None if there is no prompt."""
        prompt = self.task.tokens.prompt
        return self.network.run(self.tensor([prompt]))[1] if prompt else None

    def extend_cache(self, past: Cache | None, symbols: IntArray, tree: TreeAttention) -> tuple[Tensor, Cache]:
        """Run a tree of symbols [row, node] after a cache. Return its logits [row, node, output] and the new cache."""
        return self._run_tree(past, self._tokens(symbols), tree)

    def prompted(self, words: Words) -> Tensor:
        """Return the token ids [word, token] of the prompt followed by each word."""
        return torch.cat([self.tensor(self.task.tokens.prompt).expand(len(words), -1), self._tokens(words)], 1)

    def tensor(self, ids: ArrayLike) -> Tensor:
        """Return integers as a tensor on the backend's device."""
        return torch.as_tensor(np.asarray(ids, np.int64), device=self.device)

    def _tokens(self, words: Words) -> Tensor:
        return self.tensor(self.task.tokens.symbols)[words if isinstance(words, Tensor) else self.tensor(words)]

    def _run_tree(self, past: Cache | None, nodes: Tensor, tree: TreeAttention) -> tuple[Tensor, Cache]:
        """Like `extend_cache`, but `nodes` are token ids and not symbols."""
        suffix = self.task.tokens.suffix
        positions = tree.depth + (0 if past is None else past.length)
        closing = self.tensor(np.repeat(suffix, nodes.shape[1])).expand(len(nodes), -1)
        x = self.network.embed(torch.cat([nodes, closing], 1), positions)
        x, cache = run_blocks(self.network.blocks, x, past, positions=positions, sees=tree.sees)
        return self.network.unembed(x[:, tree.answers] if suffix else x), cache
