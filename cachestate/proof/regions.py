"""Regions, the subproblems of branch and bound, and the binary trees that split them.

The search proves bounds on a transformer's logits. The model reads a word between a fixed prompt and a fixed suffix,
and these token sequences are the paths of the *trellis*, a layered DAG. Its edges have *letters* (symbol indices, or a
mark for a fixed token), and its vertices have *stages* (an automaton state, with the number of suffix tokens read).

A *region* is a set of such paths. It fixes the last token and its position, the stages in which a path may be before
that token, and the letters allowed at earlier positions. For each transformer block it also has a box, and keeps only
the paths whose attention output at the last position lies in that box. *Fitting* a box shrinks it around those outputs.
A *split* divides a region in two: by bisecting a box, by the letter at one position, or by the edges that a path takes.
Each block has a *table* of bounds on the keys and values at the edges, and one such bound is an *entry*.

The two children of any split cover their parent, so the choice of splits cannot affect soundness.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray


@dataclass(frozen=True)
class AxisSplit:
    """A split that bisects one block's box along one axis."""

    block: int
    axis: int


@dataclass(frozen=True)
class LetterSplit:
    """A split whose first child has the paths with one of these letters at a position, and the second the rest."""

    position: int
    letters: tuple[int, ...]


@dataclass(frozen=True)
class ArrivalSplit:
    """A split by the edge on which a path enters the strongly connected component of a stage, such as an error state.

    The first child has the paths that do so by one of these transitions, at this position or an earlier one. The
    second has those that enter in another way, and a path that never enters is in both.
    """

    stage: int
    position: int
    transitions: tuple[int, ...]  # numbered as by `Trellis.transitions`

    def excluded(self, trellis: Trellis, is_first_child: bool) -> BoolArray:
        """Return which edges [edge] no path of one child takes."""
        is_first = (trellis.edges.position <= self.position) & np.isin(trellis.transitions(), self.transitions)
        return trellis.arrivals(self.stage) & (is_first != is_first_child)


@dataclass(frozen=True)
class EntrySplit:
    """A split by the entry of the last block's table that holds a path's key and value at a position.

    After the first block, each entry has its own edge. The first child has the paths that take one of these.
    """

    position: int
    entries: tuple[int, ...]  # numbered from 0 at that position

    def excluded(self, trellis: Trellis, is_first_child: bool) -> BoolArray:
        """Return which edges [edge] of that table no path of one child takes."""
        is_first = np.isin(np.arange(len(trellis.edges)) - trellis.edges.before(self.position), self.entries)
        return (trellis.edges.position == self.position) & (is_first != is_first_child)


Split = AxisSplit | LetterSplit | ArrivalSplit | EntrySplit
Tree = Sequence[Split | None]  # in preorder, with None for a leaf


@dataclass
class Forest:
    """A set of binary trees of splits. The two children of a node have consecutive indices."""

    splits: list[Split | None] = field(default_factory=list)  # [node] None for a leaf
    first_child: list[int] = field(default_factory=list)  # [node] 0 for a leaf

    def add_roots(self, count: int) -> np.ndarray:
        """Add `count` trees of one leaf each, and return their indices."""
        self.splits += [None] * count
        self.first_child += [0] * count
        return np.arange(len(self.splits) - count, len(self.splits))

    def split(self, node: int, split: Split) -> None:
        """Give a leaf two children. A node that is already split is left unchanged."""
        if self.splits[node] is None:
            self.splits[node], self.first_child[node] = split, len(self.splits)
            self.splits += None, None
            self.first_child += 0, 0

    def add_tree(self, root: int, tree: Tree) -> None:
        """Apply a tree's splits below `root`. If the list ends early, the remaining nodes are leaves."""
        stack = [root]
        for split in tree:
            node = stack.pop()
            if split is not None:
                self.split(node, split)
                stack += self.first_child[node] + 1, self.first_child[node]
            if not stack:
                break

    def tree(self, root: int) -> Tree:
        """Return the tree below `root`, in preorder."""
        splits, stack = [], [root]
        while stack:
            splits.append(self.splits[node := stack.pop()])
            if splits[-1] is not None:
                stack += self.first_child[node] + 1, self.first_child[node]
        return splits

    def is_split(self, nodes: np.ndarray) -> BoolArray:
        """Return whether each of the nodes has children."""
        return np.array([self.splits[node] is not None for node in nodes.tolist()], bool)


@dataclass(frozen=True)
class Regions:
    """A batch of regions. Fields are arrays [region] unless another shape is given."""

    root: np.ndarray  # the caller's number for the unsplit region that it descends from
    node: np.ndarray  # its node in the `Forest`
    depth: np.ndarray  # the number of splits since the root
    parent: np.ndarray  # the node that it comes from by a letter split, or -1 if it does not
    position: np.ndarray  # of the last token
    token: np.ndarray  # the last token's id
    letter: np.ndarray  # the last token's letter
    stages: BoolArray  # [region, stage] whether a path may be in that stage before the last token
    allowed: BoolArray  # [region, position, letter] whether a path may have that letter there
    # For each region, a tuple of the arrival and entry splits above it, each with whether it is in the first child.
    edge_splits: np.ndarray
    fitted_blocks: np.ndarray  # the number of leading blocks whose boxes need no new fitting after the last split
    cuts: BoolArray  # [region, block, axis, low or high] whether that face of the box comes from a bisection
    axes: Tensor  # [region, block, axis, d_model] the box's orthonormal axes
    low: Tensor  # [region, block, axis] the box's lower ends along those axes; NaN means unbounded
    high: Tensor  # its upper ends
    span: Tensor  # [region, block, axis, low or high] the ends that fitting found, before bisections narrow them

    @staticmethod
    def roots(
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
        """Create root regions with unbounded boxes. The tensor `like` [d_model] gives the width, dtype and device."""
        shape = len(root), blocks, len(like)
        return Regions(
            root=root,
            node=node,
            depth=np.zeros_like(root),
            parent=np.full_like(root, -1),
            position=position,
            token=token,
            letter=letter,
            stages=stages,
            allowed=allowed,
            edge_splits=np.fromiter(repeat(()), object, len(root)),
            fitted_blocks=np.zeros_like(root),
            cuts=np.zeros((*shape, 2), bool),
            axes=like.new_zeros(*shape, len(like)),
            low=like.new_full(shape, torch.nan),
            high=like.new_full(shape, torch.nan),
            span=like.new_full((*shape, 2), torch.nan),
        )

    @property
    def is_cut(self) -> BoolArray:
        """Whether each box has been bisected along each axis, as [region, block, axis]."""
        return self.cuts[..., 0] | self.cuts[..., 1]

    def __len__(self) -> int:
        return len(self.root)

    def __getitem__(self, chosen: np.ndarray | slice) -> Regions:
        return Regions(*(column[chosen] for column in vars(self).values()))

    @staticmethod
    def joined(groups: Sequence[Regions]) -> Regions:
        """Concatenate batches of regions."""
        columns: Any = zip(*(vars(group).values() for group in groups))
        joined: Any = ((torch.cat if isinstance(column[0], Tensor) else np.concatenate)(column) for column in columns)
        return Regions(*joined)

    def allowed_edges(self, trellis: Trellis, is_last_block: bool) -> BoolArray | None:
        """Return which edges [region, edge] of a block's table the `edge_splits` leave, or None without such splits."""
        if not len(rows := np.flatnonzero(self.edge_splits)):
            return None
        allowed, excluded = np.ones((len(self), len(trellis.edges)), bool), dict[Any, BoolArray]()
        for row in rows:
            for split, is_first_child in self.edge_splits[row]:
                if is_last_block or isinstance(split, ArrivalSplit):
                    if (split, is_first_child) not in excluded:  # the regions of a batch share most of their splits
                        excluded[split, is_first_child] = split.excluded(trellis, is_first_child)
                    allowed[row] &= ~excluded[split, is_first_child]
        return allowed

    def children(self, forest: Forest) -> Regions:
        """Return the two children of each region. Each region must have fitted boxes, and a split in the forest."""
        children = self[np.repeat(np.arange(len(self)), 2)]
        axis_splits, parent = [], np.full(len(children), -1)
        for index, node in enumerate(self.node.tolist()):
            split, lower, upper = forest.splits[node], 2 * index, 2 * index + 1
            children.node[lower], children.node[upper] = forest.first_child[node], forest.first_child[node] + 1
            if isinstance(split, LetterSplit):
                children.allowed[upper, split.position, list(split.letters)] = False
                children.allowed[lower, split.position] &= ~children.allowed[upper, split.position]
                children.fitted_blocks[lower : upper + 1], parent[lower : upper + 1] = 0, node
            elif isinstance(split, ArrivalSplit | EntrySplit):
                for child in lower, upper:
                    children.edge_splits[child] += ((split, child == lower),)
                children.fitted_blocks[lower : upper + 1] = 0
            elif isinstance(split, AxisSplit):
                axis_splits.append((lower, split.block, split.axis))
        lowers, block, axis = np.array(axis_splits, np.int64).reshape(-1, 3).T
        middle = (children.low[lowers, block, axis] + children.high[lowers, block, axis]) / 2
        children.high[lowers, block, axis] = children.low[lowers + 1, block, axis] = middle
        children.cuts[lowers, block, axis, 1] = children.cuts[lowers + 1, block, axis, 0] = True
        children.fitted_blocks[lowers] = children.fitted_blocks[lowers + 1] = block + 1
        return replace(children, depth=children.depth + 1, parent=parent)
