"""Sets of rows of tokens, and how they are split. However a region is split, its two parts cover it.

A *region* is the rows that end with one token at one position, from any of some stages of the trellis; that keep to
certain letters on the way; and for which what each block's heads write at that position lies in a box.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cachestate.util.arrays import BoolArray


class Halving(NamedTuple):
    """One block's box is cut across an axis."""

    block: int
    axis: int


class Parting(NamedTuple):
    """The rows with one of these letters at a position are parted from the others."""

    position: int
    letters: tuple[int, ...]


Split = Halving | Parting
Tree = Sequence[Split | None]  # in preorder, with None for a leaf


@dataclass
class Forest:
    """Trees of splits. A node's two parts have neighbouring numbers."""

    splits: list[Split | None] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)  # the first of them

    def plant(self, count: int) -> np.ndarray:
        self.splits += [None] * count
        self.parts += [0] * count
        return np.arange(len(self.splits) - count, len(self.splits))

    def split(self, node: int, split: Split) -> None:
        """A node that is split already stays as it is."""
        if self.splits[node] is None:
            self.splits[node], self.parts[node] = split, len(self.splits)
            self.splits += None, None
            self.parts += 0, 0

    def graft(self, root: int, tree: Tree) -> None:
        """Where the splits run out, the nodes that wait are leaves."""
        waiting = [root]
        for split in tree:
            node = waiting.pop()
            if split is not None:
                self.split(node, split)
                waiting += self.parts[node] + 1, self.parts[node]
            if not waiting:
                break

    def tree(self, root: int) -> Tree:
        found, waiting = [], [root]
        while waiting:
            found.append(self.splits[node := waiting.pop()])
            if found[-1] is not None:
                waiting += self.parts[node] + 1, self.parts[node]
        return found

    def is_split(self, nodes: np.ndarray) -> BoolArray:
        return np.array([self.splits[node] is not None for node in nodes.tolist()], bool)


@dataclass(frozen=True)
class Regions:
    """[region] each, unless it says otherwise."""

    root: np.ndarray  # the case or the edge that it is a part of
    node: np.ndarray  # in the forest
    depth: np.ndarray
    branch: np.ndarray  # the sides taken at its first splits, as the bits of a number
    position: np.ndarray
    token: np.ndarray
    letter: np.ndarray
    stages: BoolArray  # [region, stage]
    allowed: BoolArray  # [region, position, letter]
    settled: np.ndarray  # so many blocks' boxes have been fitted since the split that they depend on
    cuts: BoolArray  # [region, block, axis, low or high] the faces that halving made; rows may write past those
    axes: Tensor  # [region, block, axis, d_model] orthonormal
    low: Tensor  # [region, block, axis] NaN is unbounded
    high: Tensor
    span: Tensor  # [region, block, axis, low or high] the box that the paths would give without cuts

    @staticmethod
    def whole(
        root: np.ndarray,
        node: np.ndarray,
        position: np.ndarray,
        token: np.ndarray,
        letter: np.ndarray,
        stages: BoolArray,
        allowed: BoolArray,
        blocks: int,
        like: Tensor,
    ) -> Regions:
        """With no bounds on their boxes. `like` [d_model] gives width, type and device."""
        shape = len(root), blocks, len(like)
        return Regions(
            root=root,
            node=node,
            depth=np.zeros_like(root),
            branch=np.zeros_like(root),
            position=position,
            token=token,
            letter=letter,
            stages=stages,
            allowed=allowed,
            settled=np.zeros_like(root),
            cuts=np.zeros((*shape, 2), bool),
            axes=like.new_zeros(*shape, len(like)),
            low=like.new_full(shape, torch.nan),
            high=like.new_full(shape, torch.nan),
            span=like.new_full((*shape, 2), torch.nan),
        )

    @property
    def is_cut(self) -> BoolArray:
        """[region, block, axis]"""
        return self.cuts[..., 0] | self.cuts[..., 1]

    def __len__(self) -> int:
        return len(self.root)

    def __getitem__(self, chosen: np.ndarray | slice) -> Regions:
        return Regions(*(column[chosen] for column in vars(self).values()))

    @staticmethod
    def joined(groups: Sequence[Regions]) -> Regions:
        columns: Any = zip(*(vars(group).values() for group in groups))
        joined: Any = ((torch.cat if isinstance(own[0], Tensor) else np.concatenate)(own) for own in columns)
        return Regions(*joined)

    def parts(self, forest: Forest) -> Regions:
        """Of regions that the forest splits, and whose boxes are all fitted."""
        side = np.tile([0, 1], len(self))
        parts = self[np.repeat(np.arange(len(self)), 2)]
        halvings = []
        for place, node in enumerate(self.node.tolist()):
            split, lower, upper = forest.splits[node], 2 * place, 2 * place + 1
            parts.node[lower], parts.node[upper] = forest.parts[node], forest.parts[node] + 1
            if isinstance(split, Parting):
                parts.allowed[upper, split.position, list(split.letters)] = False
                parts.allowed[lower, split.position] &= ~parts.allowed[upper, split.position]
                parts.settled[lower : upper + 1] = 0
            elif isinstance(split, Halving):
                halvings.append((lower, *split))
        lowers, block, axis = np.array(halvings, np.int64).reshape(-1, 3).T
        middle = (parts.low[lowers, block, axis] + parts.high[lowers, block, axis]) / 2
        parts.high[lowers, block, axis] = parts.low[lowers + 1, block, axis] = middle
        parts.cuts[lowers, block, axis, 1] = parts.cuts[lowers + 1, block, axis, 0] = True
        parts.settled[lowers] = parts.settled[lowers + 1] = block + 1
        return replace(parts, depth=parts.depth + 1, branch=parts.branch | side << parts.depth.clip(max=62))
