"""What a block's heads can write at one position, over all the paths that lead there.

Along any direction, a head writes a ratio of two sums over a path, sum(w v) / sum(w). No path's ratio passes a level
just if no path has a positive sum(w (v - level)), and `paths.py` finds the highest such sum. Raising the level to that
path's ratio, again and again, is Dinkelbach's iteration.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.levels import Levels
from cachestate.proof.domains.paths import Terms, worst_weight
from cachestate.proof.domains.zonotope import LARGEST, ROUNDING, Zonotope
from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray

PAD = 1e-11  # of the sum of the values' sizes: more than the rounding of a sum over any path, the model's or ours
LEAST_PAD = 1e-30  # and this much, below which a weight times a value may underflow
LOWEST_SCORE = -600.0  # under the highest. The weight of a lower one is only known to be less than this one's.
OVERSHOOT = 1e-3  # of the way from the usual read: a level is set that far past the best ratio, which saves passes
QUERY_NOISES = 3  # that meet each key singly; the others meet it as a box
VALUE_FLOATS = 3_000_000  # that are held at once for the directions of some rows
APART = 0.1  # for the axes, heads count as moving apart by this share, since bounds only partly tie them together
TIE_BREAK = 1e-9  # of a covariance's trace, so that every machine finds the same axes


@dataclass(frozen=True)
class Boxes:
    """Keys and values [head, entry, d_head], each within a radius of a centre. NaN is unbounded."""

    key: Tensor
    key_radius: Tensor
    value: Tensor
    value_radius: Tensor

    def __getitem__(self, entries: np.ndarray | slice) -> Boxes:
        return Boxes(*(part[:, entries] for part in vars(self).values()))

    @staticmethod
    def joined(groups: Sequence[Boxes]) -> Boxes:
        return Boxes(*(torch.cat(parts, 1) for parts in zip(*(vars(group).values() for group in groups))))


@dataclass(frozen=True)
class Table:
    """A block's cache, for all words at once: whatever a word puts on an edge is in the entry of one of its copies."""

    trellis: Trellis
    entry: np.ndarray  # [edge]
    position: np.ndarray  # [entry], rising
    letter: np.ndarray  # [entry]
    boxes: Boxes


@dataclass(frozen=True)
class Attention:
    """For a batch of rows, each with a set of queries. A row's own key and value come after the table's entries."""

    table: Table
    out: Tensor  # [head, d_head, d_model]
    position: np.ndarray  # [row]
    usable: BoolArray  # [row, edge]
    own: Boxes  # with an entry for each row
    odds: Tensor  # [row, entry + 1] one over the number of usable entries at its position, or 0 if it is not usable
    share: Tensor  # [head, row, entry + 1] of the attention, if a word takes those at random
    least: Tensor  # [head, row, entry + 1] weight. The weights of a path add up to at most 1.
    most: Tensor

    @staticmethod
    def of(
        table: Table, out: Tensor, position: np.ndarray, usable: BoolArray, query: Zonotope, own: Boxes, bias: Tensor
    ) -> Attention:
        """The query has a set for each head and row. `bias` [head or 1, row, position] is added to the scores."""
        entries, device = int(np.searchsorted(table.position, position.max())), out.device
        is_used = np.zeros((len(usable), entries + 1), bool)
        if np.array_equal(table.entry, np.arange(len(table.entry))):
            is_used[:, :-1] = usable
        else:
            rows, edges = usable.nonzero()
            is_used[rows, table.entry[edges]] = True
        is_used[:, -1] = True
        used = torch.from_numpy(is_used).to(device)
        places = torch.from_numpy(np.append(table.position[:entries], position.max())).to(device)
        crowd = out.new_zeros(len(used), position.max() + 1).index_add_(1, places, used.to(out))
        odds = used / crowd[:, places].clamp(min=1)
        own_bias = bias[:, torch.arange(len(used)), torch.from_numpy(position)]
        added = torch.cat([bias[:, :, places[:-1]], own_bias[..., None]], 2).masked_fill(~used, -torch.inf)

        score, spread, share = _scores(query, table.boxes[:entries], own, added, odds)
        high = score + spread
        top = high.amax(2, keepdim=True)
        low, most = score - spread - top, (high - top).clamp_(min=LOWEST_SCORE).exp_()
        least = low.clamp(min=LOWEST_SCORE).exp_().masked_fill_(low < LOWEST_SCORE, 0)
        heaviest = most.new_zeros(len(most), *crowd.shape).scatter_reduce_(2, places.expand_as(most), most, "amax")
        total = heaviest.sum(2, keepdim=True)
        return Attention(table, out, position, usable, own, odds, share, least.div_(total), most.div_(total))

    def __getitem__(self, rows: np.ndarray) -> Attention:
        if np.array_equal(rows, np.arange(len(self.position))):
            return self
        weights = {name: getattr(self, name)[:, rows] for name in ("share", "least", "most")}
        by_row = {name: getattr(self, name)[rows] for name in ("position", "usable", "own", "odds")}
        return replace(self, **weights, **by_row)

    @cached_property
    def boxes(self) -> Boxes:
        return self.table.boxes[: self.odds.shape[1] - 1]

    @property
    def positions(self) -> int:
        """That its entries lie at."""
        return int(self.table.position[: self.odds.shape[1] - 1].max(initial=0)) + 1

    @cached_property
    def certainty(self) -> Tensor:
        """[row] from 0 to 1: how near the least weights are to the most."""
        return (self.least.sum((0, 2)) / self.most.sum((0, 2))).nan_to_num(0, 0, 0)

    @cached_property
    def usual(self) -> Tensor:
        """[head, row, d_head] a read in the midst of the others."""
        return self.share[..., :-1] @ self.boxes.value + self.share[..., -1:] * self.own.value

    @cached_property
    def pulls(self) -> Tensor:
        """[row, entry, head * d_head] about how far an entry moves the reads, if the word takes it."""
        weight = (self.share / self.odds.clamp(min=1e-300))[..., :-1].permute(1, 2, 0)
        apart = self.boxes.value.transpose(0, 1).contiguous() - self.usual.transpose(0, 1).contiguous()[:, None]
        return apart.mul_(weight[..., None]).flatten(2)

    def axes(self, groups: int) -> Tensor:
        """[row, axis, d_model] orthonormal. Any are sound; these are the principal axes of what is written.

        The dimensions are cut into so many equal groups, and each has axes of its own.
        """
        (heads, size, width), odds = self.out.shape, self.odds[:, :-1]
        weighted = self.pulls * odds[..., None]
        places = torch.from_numpy(self.table.position[: odds.shape[1]]).to(odds.device)
        means = odds.new_zeros(len(odds), self.positions, heads * size).index_add_(1, places, weighted)
        moments = weighted.mT @ self.pulls
        within = (self.share[..., :-1] ** 2 / odds.clamp(min=1e-300)) @ self.boxes.value_radius**2
        within += (self.share[..., -1:] * self.own.value_radius) ** 2
        is_one_head = torch.block_diag(*odds.new_ones(heads, size, size))
        reads = (moments - means.mT @ means) * (1 - APART + APART * is_one_head)
        reads += within.transpose(0, 1).flatten(1).diag_embed()
        out = self.out.flatten(0, 1)
        floor = TIE_BREAK * (moments.diagonal(0, 1, 2) @ out.square().sum(1))[:, None]
        generic = torch.arange(1, width + 1).to(out).sqrt()
        written = (out.T @ reads @ out + (floor * generic).diag_embed()).nan_to_num(0, 0, 0)
        within_groups = written.unflatten(1, (groups, -1)).unflatten(3, (groups, -1)).diagonal(0, 1, 3).movedim(3, 1)
        own = torch.linalg.eigh(within_groups)[1].mT.flip(2)  # [row, group, axis, dimension]
        axes = own.movedim(1, 3).diag_embed(0, 1, 3).reshape(written.shape)
        return axes * torch.where(axes @ generic < 0, -1, 1)[..., None]

    def highest(self, directions: Tensor) -> Tensor:
        """[row, direction] a bound on what the heads write, without bias, along directions [row, direction, d_model].

        It is NaN where nothing is known.
        """
        parts = self.in_parts(*directions.shape[:2])
        return torch.cat([self[rows].along(directions[rows]).highest() for rows in parts])

    def in_parts(self, rows: int, directions: int) -> list[np.ndarray]:
        """The numbers below `rows`, in groups whose values along so many directions can be held at once."""
        step = max(VALUE_FLOATS // (len(self.out) * self.odds.shape[1] * directions), 1)
        return np.array_split(np.arange(rows), -(-rows // step))

    def along(self, directions: Tensor) -> Levels:
        """Each head's own bound along directions [row, direction, d_model], before the heads are put together."""
        terms, own, pad, is_bounded = self._terms(directions)
        usual = (self.usual[:, :, None] @ (self.out[:, None] @ directions.mT))[:, :, 0]
        levels = self._levels(terms, own, usual, pad, np.flatnonzero(is_bounded.cpu().numpy()))
        own_term = self._own_term(own - levels - pad)
        return Levels(terms, own_term, levels + pad, pad.sum(0).where(is_bounded[:, None], torch.nan))

    def stays_below(self, direction: Tensor, levels: Tensor) -> BoolArray:
        """[row] whether each path leaves some head below its level [head, row], along a direction [row, d_model].

        If no head were, each would have sum(w (v - level)) >= 0, and so would all of them together.
        """
        terms, own, pad, is_bounded = self._terms(direction[:, None])
        lowered, (heads, rows) = levels[..., None] - pad, levels.shape
        sums = terms.best(np.tile(np.arange(heads), (rows, 1)), np.arange(rows), lowered.transpose(0, 1))[0]
        return ((sums + self._own_term(own - lowered) < -LEAST_PAD)[:, 0] & is_bounded).cpu().numpy()

    def _own_term(self, gap: Tensor) -> Tensor:
        return (worst_weight(gap, self.least[..., -1:], self.most[..., -1:]) * gap).sum(0)

    def _terms(self, directions: Tensor) -> tuple[Terms, Tensor, Tensor, Tensor]:
        """Also [head, row, direction] a row's own value, and a pad for rounding; and [row] whether all is bounded."""
        along = self.out[:, None] @ directions.mT  # [head, row, d_head, direction]
        both, table = torch.cat([along, along.abs()], 2), torch.cat([self.boxes.value, self.boxes.value_radius], 2)
        values = along.new_empty(*along.shape[:2], table.shape[1], along.shape[3])
        for head in range(len(along)):
            torch.bmm(table[head].expand(len(directions), -1, -1), both[head], out=values[head])
        own = (torch.cat([self.own.value, self.own.value_radius], 2)[:, :, None] @ both)[:, :, 0]

        sizes = (self.odds[:, :-1] > 0).to(own) @ (self.boxes.value.abs() + self.boxes.value_radius)
        sizes += self.own.value.abs() + self.own.value_radius  # [head, row, d_head]
        size = (sizes @ self.out.abs()).sum(2, keepdim=True) * directions.abs().amax(2)  # [head, row, direction]
        is_bounded = (size.sum((0, 2)) < LARGEST) & self.most.sum((0, 2)).isfinite() & self.least.sum((0, 2)).isfinite()
        terms = Terms(self.table.trellis, self.table.entry, self.usable, self.position, self.least, self.most, values)
        return terms, own, PAD * size + LEAST_PAD, is_bounded

    def _levels(self, terms: Terms, own: Tensor, usual: Tensor, pad: Tensor, rows: np.ndarray) -> Tensor:
        """[head, row, direction] levels that no path's ratio passes by more than the pad."""
        levels = usual.clone()
        heads, rows = np.repeat(np.arange(len(own)), len(rows)), np.tile(rows, len(own))
        is_first = True
        while len(rows):
            level = levels[heads, rows]
            sums, total = terms.best(heads[:, None], rows, level[:, None])
            gap = own[heads, rows] - level
            weight = worst_weight(gap, self.least[heads, rows, -1:], self.most[heads, rows, -1:])
            sums, total = sums + weight * gap, total + weight
            ratio = level + (sums / total).nan_to_num(0, 0, 0)
            lifts = (sums > 0) | is_first
            levels[heads, rows] = torch.where(
                lifts, ratio + OVERSHOOT * (ratio - usual[heads, rows]).abs() + pad[heads, rows], level
            )
            is_open = lifts.any(1).cpu().numpy()
            heads, rows, is_first = heads[is_open], rows[is_open], False
        return levels


def _scores(query: Zonotope, boxes: Boxes, own: Boxes, added: Tensor, odds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[head, row, entry + 1] a centre and a radius for each score, up to a shift; and the attention at those centres.

    With the query c + sum(e g) + r and the key k + s, the score is c k + sum(e g k) + r k + query s. A shift that all
    keys share cancels in the softmax, so each g k is measured from its usual value.
    """
    heads, rows = own.key.shape[:2]

    def against(vectors: Tensor, keys: Tensor, own_keys: Tensor) -> Tensor:
        """[head, row, vector, entry + 1] for vectors [head * row, vector, d_head]."""
        vectors = vectors.unflatten(0, (heads, rows))
        products = (vectors.flatten(1, 2) @ keys.mT).unflatten(1, vectors.shape[1:3])
        return torch.cat([products, vectors @ own_keys[..., None]], 3)

    longest = query.generators.square().sum(2).topk(min(QUERY_NOISES, query.generators.shape[1]))[1]
    leading = query.generators.take_along_dim(longest[..., None], 1)
    rest = (query.radius - leading.abs().sum(1)).clamp(min=0) + query.slack + ROUNDING * query.size
    products = against(torch.cat([query.centre[:, None], leading], 1), boxes.key, own.key)
    score, moved = products[:, :, 0] + added, products[:, :, 1:]
    share = (score - score.amax(2, keepdim=True)).clamp_(min=LOWEST_SCORE).exp_().mul_(odds)
    share /= share.sum(2, keepdim=True)
    sizes = (torch.cat([part.key.abs(), part.key_radius], 2) for part in (boxes, own))
    spread = against(torch.cat([rest, query.size], 1)[:, None], *sizes)[:, :, 0]
    spread += (moved - moved @ share[..., None]).abs_().sum(2) + ROUNDING * added.abs().nan_to_num(posinf=0)
    return score, spread, share
