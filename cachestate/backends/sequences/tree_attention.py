"""Runs the prefix tree of many token sequences by tree attention, so that each distinct prefix costs one token.

The tree's nodes are laid side by side in one row, and an attention mask lets each see only its ancestors (as in
SpecInfer, Miao et al. 2024). Their keys and values stay in the *pool*, a cache of fixed size, from which later passes
take the ancestors that they need (as in RadixAttention, Zheng et al. 2024). A full pool is emptied. That wastes little,
because sorted sequences visit the tree depth first, so only the current path has to be computed again.

A *read* is a node whose logits are wanted, and a *column* is a wanted entry of the logit vector.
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
# A pass is full at this many new tokens, on a CPU and on a GPU. More would waste time on masked pairs of tokens.
PASS_TOKENS = 384, 2048
CONTEXT_FACTOR = 3  # a pass is also full once it needs CONTEXT_FACTOR * PASS_TOKENS ancestors from the pool


@dataclass
class _Pass:
    """The nodes of the next forward pass. A node is known by its slot in the pool."""

    first: int  # the first new node; all earlier ones have been computed
    tokens: list[int] = field(default_factory=list)  # [new node]
    context: set[int] = field(default_factory=set)  # their ancestors that have been computed
    reads: list[int] = field(default_factory=list)  # the last node of each sequence


@dataclass(eq=False)
class TreePasses(Method):
    """Computes the logits at each sequence's last token, if all layers take an attention mask and position ids."""

    forward: ReadingForward  # a forward pass that continues a cache, and gives logits only at chosen positions
    capacity: int  # the most nodes in the pool; at least `max_tokens`, the length of the longest sequence allowed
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
                # If at most half as many sequences are left as a full pass has, they join it, since a small pass of
                # their own would spend most of its time loading weights.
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
        for remaining, token in zip(range(len(tokens) - 1, -1, -1), tokens):
            child = children.get((node, token))
            if child is None or (not remaining and child < pending.first):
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
        # `tree.sees[i, j]` says whether node j is node i or its ancestor, and `tree.depth[i]` is node i's position.
        tree = TreeAttention.of([index_of[self.parents[node]] for node in [*context, *new]], 0, device)
        is_masked = ~tree.sees[None, None, len(context) :]  # [1, 1, new node, context node or new node]
        mask = torch.zeros(is_masked.shape, dtype=dtype, device=device).masked_fill_(is_masked, torch.finfo(dtype).min)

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
        self.work += self.cost.pass_work(1, len(new), len(context) + len(new))  # the estimated multiplications
        return logits.cpu()

    def _slots(self, like: Tensor) -> Tensor:
        """Allocate the pool [1, head, node, width] for one layer's keys or values, given an example of them."""
        return like.new_empty(1, like.shape[1], self.capacity, like.shape[3])

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, children={}, parents=[], pool=[]))  # another process starts with an empty pool
