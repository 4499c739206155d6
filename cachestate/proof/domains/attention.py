"""Bounds on a block's attention output at one position, over a set of words that lead there.

The words are the paths of the *trellis*, a layered DAG with one token on each edge, and a `Table` bounds the key and
the value at each edge.

Along any direction, a head outputs sum(w v) / sum(w), with weights w and values v summed over a path. Maximising this
ratio is a fractional program. No path's ratio exceeds a *level* exactly if no path has sum(w (v - level)) > 0, and a
Viterbi pass (`Terms.best`) finds the largest such sum. Repeatedly raising the level to the best path's ratio is
Dinkelbach's method. Weights are known only as intervals, and `worst_weight` takes the end that makes a term largest. A
*pad* is added to allow for rounding. In a path's sum, a *term* is the w (v - level) of one token.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.joint_bounds import HeadBounds
from cachestate.proof.domains.viterbi import Terms, worst_weight
from cachestate.proof.domains.zonotope import MAX_MAGNITUDE, ROUNDING, Zonotope
from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray

PAD = 1e-11  # times the summed magnitudes of the values: exceeds the rounding of any path's sum, the model's or ours
MIN_PAD = 1e-30  # added to that, since a smaller product of a weight and a value may underflow
MIN_SCORE = -600.0  # relative to the highest score; a lower one gets the weight interval [0, exp(MIN_SCORE)]
# To save passes, a level is set above the best ratio, by this share of the ratio's distance from the first level.
OVERSHOOT = 1e-3
QUERY_NOISES = 3  # generators of a query's zonotope that are multiplied by each key exactly; the rest become a box
VALUE_FLOATS = 3_000_000  # the most projected values that are held at once
SHRINKAGE = 0.1  # shrinks covariances between heads when axes are chosen, since bounds couple heads only partly
TIE_BREAK = 1e-9  # of a covariance's trace; it separates equal eigenvalues, so that every computer finds the same axes


@dataclass(frozen=True)
class Boxes:
    """Boxes around keys and values, as centres and radii [head, entry, d_head]. NaN means unbounded."""

    key: Tensor
    key_radius: Tensor
    value: Tensor
    value_radius: Tensor

    def __getitem__(self, entries: np.ndarray | slice) -> Boxes:
        return Boxes(*(part[:, entries] for part in vars(self).values()))

    @staticmethod
    def joined(groups: Sequence[Boxes]) -> Boxes:
        """Concatenate the entries of several groups."""
        return Boxes(*(torch.cat(parts, 1) for parts in zip(*(vars(group).values() for group in groups))))


@dataclass(frozen=True)
class Table:
    """A block's key-value cache for all words at once.

    An *entry* is a box for a key and one for a value, and each edge has one. Several edges may join the same vertices
    on the same token. The key and the value of any word that takes that step lie in the entry of one of those edges.
    """

    trellis: Trellis
    entry: np.ndarray  # [edge] the index of its entry
    position: np.ndarray  # [entry] in ascending order
    letter: np.ndarray  # [entry] its symbol's index, or the alphabet's size for a token of a fixed prompt or suffix
    boxes: Boxes


@dataclass(frozen=True)
class Attention:
    """Bounds on the attention weights of a batch of rows. A *row* is a set of queries with a set of paths.

    The key and value of a row's last token are called its *own*, and form one more entry after the table's. A head's
    *read* is its weighted mean of values, before the output projection `out`.
    """

    table: Table
    out: Tensor  # [head, d_head, d_model]
    position: np.ndarray  # [row] of its last token
    usable: BoolArray  # [row, edge] whether the edge is on one of its paths
    own: Boxes  # with an entry for each row
    prob: Tensor  # [row, entry + 1] uniform over the entries of usable edges at each position, and 0 elsewhere
    share: Tensor  # [head, row, entry + 1] each entry's share of the attention if entries are drawn with `prob`
    min_weight: Tensor  # [head, row, entry + 1] scaled so that the weights on any path sum to at most 1
    max_weight: Tensor

    @staticmethod
    def of(
        table: Table, out: Tensor, position: np.ndarray, usable: BoolArray, query: Zonotope, own: Boxes, bias: Tensor
    ) -> Attention:
        """Bound the attention weights of queries on a table.

        `query` has a zonotope for each head and row. `bias` [head or 1, row, position] is added to the scores.
        """
        entries, device = int(np.searchsorted(table.position, position.max())), out.device
        is_used = np.zeros((len(usable), entries + 1), bool)
        if np.array_equal(table.entry, np.arange(len(table.entry))):
            is_used[:, :-1] = usable
        else:
            rows, edges = usable.nonzero()
            is_used[rows, table.entry[edges]] = True
        is_used[:, -1] = True
        used = torch.from_numpy(is_used).to(device)
        entry_position = torch.from_numpy(np.append(table.position[:entries], position.max())).to(device)
        per_position = out.new_zeros(len(used), position.max() + 1).index_add_(1, entry_position, used.to(out))
        prob = used / per_position[:, entry_position].clamp(min=1)
        own_bias = bias[:, torch.arange(len(used)), torch.from_numpy(position)]
        added = torch.cat([bias[:, :, entry_position[:-1]], own_bias[..., None]], 2).masked_fill(~used, -torch.inf)

        score, spread, share = _scores(query, table.boxes[:entries], own, added, prob)
        high = score + spread
        top = high.amax(2, keepdim=True)
        low, most = score - spread - top, (high - top).clamp_(min=MIN_SCORE).exp_()
        least = low.clamp(min=MIN_SCORE).exp_().masked_fill_(low < MIN_SCORE, 0)
        # No path's weights sum to more than the total of the heaviest entry at each position.
        heaviest = most.new_zeros(len(most), *per_position.shape).scatter_reduce_(
            2, entry_position.expand_as(most), most, "amax"
        )
        total = heaviest.sum(2, keepdim=True)
        return Attention(table, out, position, usable, own, prob, share, least.div_(total), most.div_(total))

    def __getitem__(self, rows: np.ndarray) -> Attention:
        if np.array_equal(rows, np.arange(len(self.position))):
            return self
        weights = {name: getattr(self, name)[:, rows] for name in ("share", "min_weight", "max_weight")}
        by_row = {name: getattr(self, name)[rows] for name in ("position", "usable", "own", "prob")}
        return replace(self, **weights, **by_row)

    @cached_property
    def boxes(self) -> Boxes:
        """The table's entries that lie before the batch's last position."""
        return self.table.boxes[: self.prob.shape[1] - 1]

    @property
    def positions(self) -> int:
        """The number of positions that those entries span."""
        return int(self.table.position[: self.prob.shape[1] - 1].max(initial=0)) + 1

    @cached_property
    def certainty(self) -> Tensor:
        """The ratio [row] of the lower weight bounds to the upper ones, which is 1 for exactly known weights."""
        return (self.min_weight.sum((0, 2)) / self.max_weight.sum((0, 2))).nan_to_num(0, 0, 0)

    @cached_property
    def typical_read(self) -> Tensor:
        """The read [head, row, d_head] with `share` as the attention weights: a guess at an average path's read."""
        return self.share[..., :-1] @ self.boxes.value + self.share[..., -1:] * self.own.value

    @cached_property
    def shifts(self) -> Tensor:
        """An estimate [row, entry, head * d_head] of how far each entry moves the reads of a word that takes it."""
        weight = (self.share / self.prob.clamp(min=1e-300))[..., :-1].permute(1, 2, 0)
        deviation = (
            self.boxes.value.transpose(0, 1).contiguous() - self.typical_read.transpose(0, 1).contiguous()[:, None]
        )
        return deviation.mul_(weight[..., None]).flatten(2)

    def axes(self, groups: int) -> Tensor:
        """Return orthonormal axes [row, axis, d_model] for a box around the attention output.

        Any axes are sound. These are the principal axes of the output's estimated covariance. The dimensions are
        divided into `groups` equal groups, and each group gets its own axes.
        """
        (heads, size, width), prob = self.out.shape, self.prob[:, :-1]
        weighted = self.shifts * prob[..., None]
        entry_position = torch.from_numpy(self.table.position[: prob.shape[1]]).to(prob.device)
        means = prob.new_zeros(len(prob), self.positions, heads * size).index_add_(1, entry_position, weighted)
        moments = weighted.mT @ self.shifts
        # The variance from the widths of the values' boxes.
        within = (self.share[..., :-1] ** 2 / prob.clamp(min=1e-300)) @ self.boxes.value_radius**2
        within += (self.share[..., -1:] * self.own.value_radius) ** 2
        is_one_head = torch.block_diag(*prob.new_ones(heads, size, size))
        reads = (moments - means.mT @ means) * (1 - SHRINKAGE + SHRINKAGE * is_one_head)
        reads += within.transpose(0, 1).flatten(1).diag_embed()
        out = self.out.flatten(0, 1)
        floor = TIE_BREAK * (moments.diagonal(0, 1, 2) @ out.square().sum(1))[:, None]
        generic = torch.arange(1, width + 1).to(out).sqrt()  # distinct numbers, to break ties and to fix the signs
        covariance = (out.T @ reads @ out + (floor * generic).diag_embed()).nan_to_num(0, 0, 0)
        within_groups = covariance.unflatten(1, (groups, -1)).unflatten(3, (groups, -1)).diagonal(0, 1, 3).movedim(3, 1)
        eigenvectors = torch.linalg.eigh(within_groups)[1].mT.flip(2)  # [row, group, axis, dimension]
        axes = eigenvectors.movedim(1, 3).diag_embed(0, 1, 3).reshape(covariance.shape)
        return axes * torch.where(axes @ generic < 0, -1, 1)[..., None]

    def highest(self, directions: Tensor) -> Tensor:
        """Return an upper bound [row, direction] on the attention output along `directions` [row, direction, d_model].

        The output projection's bias is left out. NaN means that there is no bound.
        """
        parts = self.row_chunks(*directions.shape[:2])
        return torch.cat([self[rows].along(directions[rows]).highest() for rows in parts])

    def row_chunks(self, rows: int, directions: int) -> list[np.ndarray]:
        """Split `range(rows)` into chunks whose values, projected on that many directions, fit in `VALUE_FLOATS`."""
        step = max(VALUE_FLOATS // (len(self.out) * self.prob.shape[1] * directions), 1)
        return np.array_split(np.arange(rows), -(-rows // step))

    def along(self, directions: Tensor) -> HeadBounds:
        """Bound each head along `directions` [row, direction, d_model]. `HeadBounds.highest` then bounds their sum."""
        terms, own, pad, is_bounded = self._terms(directions)
        typical_read = (self.typical_read[:, :, None] @ (self.out[:, None] @ directions.mT))[:, :, 0]
        levels = self._levels(terms, own, typical_read, pad, np.flatnonzero(is_bounded.cpu().numpy()))
        own_term = self._own_term(own - levels - pad)
        return HeadBounds(terms, own_term, levels + pad, pad.sum(0).where(is_bounded[:, None], torch.nan))

    def stays_below(self, direction: Tensor, levels: Tensor) -> BoolArray:
        """Return for each row whether it is shown that, on every path, some head's output is below its level.

        `levels` is [head, row], and outputs are measured along `direction` [row, d_model]. If no head were below its
        level on a path, each would have sum(w (v - level)) >= 0 there, and so would their total.
        """
        terms, own, pad, is_bounded = self._terms(direction[:, None])
        lowered, (heads, rows) = levels[..., None] - pad, levels.shape
        all_heads = np.tile(np.arange(heads), (rows, 1))  # for each row, their terms are summed along one common path
        sums, _ = terms.best(all_heads, np.arange(rows), lowered.transpose(0, 1))
        return ((sums + self._own_term(own - lowered) < -MIN_PAD)[:, 0] & is_bounded).cpu().numpy()

    def _own_term(self, gap: Tensor) -> Tensor:
        """Return the largest term [row, direction] of the own entry, summed over heads, for gap = value - level."""
        return (worst_weight(gap, self.min_weight[..., -1:], self.max_weight[..., -1:]) * gap).sum(0)

    def _terms(self, directions: Tensor) -> tuple[Terms, Tensor, Tensor, Tensor]:
        """Project the values on the directions.

        Returns the table's weights and highest values as `Terms`, the own values and a pad for rounding (both
        [head, row, direction]), and whether everything in each row is bounded.
        """
        along = self.out[:, None] @ directions.mT  # [head, row, d_head, direction]
        # A box's highest value along a direction is centre @ along + radius @ |along|.
        both, table = torch.cat([along, along.abs()], 2), torch.cat([self.boxes.value, self.boxes.value_radius], 2)
        values = along.new_empty(*along.shape[:2], table.shape[1], along.shape[3])
        for head in range(len(along)):
            torch.bmm(table[head].expand(len(directions), -1, -1), both[head], out=values[head])
        own = (torch.cat([self.own.value, self.own.value_radius], 2)[:, :, None] @ both)[:, :, 0]

        sizes = (self.prob[:, :-1] > 0).to(own) @ (self.boxes.value.abs() + self.boxes.value_radius)
        sizes += self.own.value.abs() + self.own.value_radius  # [head, row, d_head]
        size = (sizes @ self.out.abs()).sum(2, keepdim=True) * directions.abs().amax(2)  # [head, row, direction]
        is_bounded = (
            (size.sum((0, 2)) < MAX_MAGNITUDE)
            & self.max_weight.sum((0, 2)).isfinite()
            & self.min_weight.sum((0, 2)).isfinite()
        )
        terms = Terms(
            self.table.trellis, self.table.entry, self.usable, self.position, self.min_weight, self.max_weight, values
        )
        return terms, own, PAD * size + MIN_PAD, is_bounded

    def _levels(self, terms: Terms, own: Tensor, typical_read: Tensor, pad: Tensor, rows: np.ndarray) -> Tensor:
        """Run Dinkelbach's method from the starting levels `typical_read`, for the given rows.

        Returns levels [head, row, direction] that no path's ratio exceeds by more than the pad.
        """
        levels = typical_read.clone()
        heads, rows = np.repeat(np.arange(len(own)), len(rows)), np.tile(rows, len(own))
        is_first = True
        while len(rows):
            level = levels[heads, rows]
            sums, total = terms.best(heads[:, None], rows, level[:, None])  # the best path's sum and total weight
            gap = own[heads, rows] - level
            weight = worst_weight(gap, self.min_weight[heads, rows, -1:], self.max_weight[heads, rows, -1:])
            sums, total = sums + weight * gap, total + weight
            ratio = level + (sums / total).nan_to_num(0, 0, 0)
            lifts = (sums > 0) | is_first  # whether the level moves; the first pass also lowers one that is too high
            levels[heads, rows] = torch.where(
                lifts, ratio + OVERSHOOT * (ratio - typical_read[heads, rows]).abs() + pad[heads, rows], level
            )
            is_open = lifts.any(1).cpu().numpy()
            heads, rows, is_first = heads[is_open], rows[is_open], False
        return levels


def _scores(query: Zonotope, boxes: Boxes, own: Boxes, bias: Tensor, prob: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each score's centre and radius, up to a common shift, and `Attention.share` for the centres.

    All three are [head, row, entry + 1]. A query is c + sum(e g) + r, with a centre c, its longest generators g, noise
    symbols e and a remainder r. A key is k + s, with s within its box's radius. Then the score is
    c k + sum(e g k) + r k + query s. A shift that all keys share cancels in the softmax, so each g k is measured from
    its mean under those shares.
    """
    heads, rows = own.key.shape[:2]

    def against(vectors: Tensor, keys: Tensor, own_keys: Tensor) -> Tensor:
        """Return the dot products [head, row, vector, entry + 1] of vectors [head * row, vector, d_head] with keys."""
        vectors = vectors.unflatten(0, (heads, rows))
        products = (vectors.flatten(1, 2) @ keys.mT).unflatten(1, vectors.shape[1:3])
        return torch.cat([products, vectors @ own_keys[..., None]], 3)

    longest = query.generators.square().sum(2).topk(min(QUERY_NOISES, query.generators.shape[1]))[1]
    leading = query.generators.take_along_dim(longest[..., None], 1)
    # A zonotope's `radius` is its half-width in each coordinate, `slack` a further width for past rounding, and
    # `magnitude` a bound on its absolute value. `ROUNDING` is the relative error that is allowed for in one step.
    rest = (query.radius - leading.abs().sum(1)).clamp(min=0) + query.slack + ROUNDING * query.magnitude
    products = against(torch.cat([query.centre[:, None], leading], 1), boxes.key, own.key)
    score, moved = products[:, :, 0] + bias, products[:, :, 1:]
    share = (score - score.amax(2, keepdim=True)).clamp_(min=MIN_SCORE).exp_().mul_(prob)
    share /= share.sum(2, keepdim=True)
    sizes = (torch.cat([part.key.abs(), part.key_radius], 2) for part in (boxes, own))
    spread = against(torch.cat([rest, query.magnitude], 1)[:, None], *sizes)[:, :, 0]
    spread += (moved - moved @ share[..., None]).abs_().sum(2) + ROUNDING * bias.abs().nan_to_num(posinf=0)
    return score, spread, share
