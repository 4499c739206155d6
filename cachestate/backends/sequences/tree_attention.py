"""Runs the prefix tree of many token sequences by tree attention, so that each distinct prefix costs one token.

The tree's nodes are laid side by side in one row, and an attention mask lets each see only its ancestors (as in
SpecInfer, Miao et al. 2024). Their keys and values stay in a pool of fixed size, from which later passes take the
ancestors that they need (as in RadixAttention, Zheng et al. 2024). A full pool is emptied, so memory stays flat. Sorted
sequences visit the tree depth first, and then little is computed twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from cachestate.backends.reference import TreeAttention
from cachestate.backends.sequences.library_forward import ReadingForward
from cachestate.backends.sequences.plain import Method
from cachestate.tasks.encoding import Tokens

ROOT = -1  # the parent of a sequence's first token
# New tokens in a pass, on a CPU and on a GPU. More would waste time on pairs of tokens that the mask keeps apart.
PASS_TOKENS = 384, 2048
CONTEXT_FACTOR = 3  # a pass also ends when its tokens have so many times that number of ancestors in the pool


@dataclass
class _Pass:
    """The nodes of the next forward pass. A node is known by its slot in the pool."""

    first: int  # the first new node; all earlier ones have been computed
    tokens: list[int] = field(default_factory=list)  # [new node]
    context: set[int] = field(default_factory=set)  # their ancestors that have been computed
    reads: list[int] = field(default_factory=list)  # the last node of each sequence


@dataclass(eq=False)
class TreePasses(Method):
    """The method for models whose layers all take an attention mask and position ids."""

    forward: ReadingForward
    capacity: int  # nodes in the pool; at least `max_tokens`
    children: dict[tuple[int, int], int] = field(default_factory=dict)  # from a parent and a token to the node
    parents: list[int] = field(default_factory=list)  # [node]
    pool: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # [layer] keys and values [1, head, node, width]

    def run(self, sequences: Sequence[Tokens]) -> Tensor:
        size = PASS_TOKENS[self.forward.model.device.type != "cpu"]
        logits, pending = [], _Pass(len(self.parents))
        try:
            for done, tokens in enumerate(sequences):
                is_pool_full = len(self.parents) + len(tokens) > self.capacity
                is_pass_full = len(pending.tokens) >= size or len(pending.context) >= CONTEXT_FACTOR * size
                # A few last sequences join a full pass, since a pass of their own would mostly load weights.
                if is_pool_full or (is_pass_full and 2 * (len(sequences) - done) > len(pending.reads)):
                    logits += [self._compute(pending)] if pending.reads else []
                    if is_pool_full:
                        self._clear()
                    pending = _Pass(len(self.parents))
                self._add(tokens, pending)
            return torch.cat([*logits, self._compute(pending)])
        except BaseException:
            self._clear()  # the tree may have nodes whose keys and values were never stored
            raise

    def _clear(self) -> None:
        self.children, self.parents = {}, []

    def _add(self, tokens: Tokens, pending: _Pass) -> None:
        """Add a sequence's path to the tree. Its last token is always run, since the pool keeps no logits."""
        node, children = ROOT, self.children
        for left, token in zip(range(len(tokens) - 1, -1, -1), tokens):
            child = children.get((node, token))
            if child is None or (not left and child < pending.first):
                child = len(self.parents)
                children.setdefault((node, token), child)
                self.parents.append(node)
                pending.tokens.append(token)
            elif child < pending.first:
                pending.context.add(child)
            node = child
        pending.reads.append(node)

    def _compute(self, pending: _Pass) -> Tensor:
        """Run the new nodes, store their keys and values, and return the logits [read, column]."""
        from transformers import DynamicCache

        context, new = sorted(pending.context), range(pending.first, len(self.parents))
        device, dtype = self.forward.model.device, self.forward.dtype
        index_of = {ROOT: ROOT} | {node: index for index, node in enumerate([*context, *new])}
        tree = TreeAttention.of([index_of[self.parents[node]] for node in [*context, *new]], 0, device)
        hidden = ~tree.sees[None, None, len(context) :]
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, torch.finfo(dtype).min)

        cache, slots = DynamicCache(), torch.tensor(context, dtype=torch.int64)
        for layer, (keys, values) in enumerate(self.pool if context else ()):
            cache.update(keys[:, :, slots], values[:, :, slots], layer)
        reads = torch.tensor(pending.reads) - pending.first
        logits, _ = self.forward.after(
            cache,
            torch.tensor([pending.tokens]),
            torch.zeros_like(reads),
            reads,
            attention_mask=mask,
            position_ids=tree.depth[None, len(context) :],
        )

        self.pool = self.pool or [(self._slots(layer.keys), self._slots(layer.values)) for layer in cache.layers]
        for (keys, values), layer in zip(self.pool, cache.layers):
            keys[:, :, new.start : new.stop] = layer.keys[:, :, len(context) :]
            values[:, :, new.start : new.stop] = layer.values[:, :, len(context) :]
        self.work += self.cost.pass_work(1, len(new), len(context) + len(new))
        return logits.cpu()

    def _slots(self, like: Tensor) -> Tensor:
        return like.new_empty(1, like.shape[1], self.capacity, like.shape[3])

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, children={}, parents=[], pool=[]))  # another process starts with an empty pool
