"""Bounds on a block's attention output at the last token, over a set of words.

The words are the paths of the *trellis*, a layered DAG with one token on each edge, and a `Table` bounds the key and
the value at each edge.

Along any direction, a head outputs sum(w v) / sum(w), with weights w and values v summed over a path. This module
bounds the weights by intervals. Dinkelbach's method then finds a *level* that no path's ratio exceeds, for a *job* of
`LANES` directions at once, one in each SIMD *lane*. A *term* is the w (v - level) of one token. A *pad* is added to a
level to allow for rounding.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.proof.cubes import Cubes
from cachestate.proof.domains.dinkelbach import Reads
from cachestate.proof.domains.joint_bounds import HeadBounds
from cachestate.proof.domains.scores import MIN_SCORE, Boxes, scores
from cachestate.proof.domains.viterbi import Paths
from cachestate.proof.domains.zonotope import MAX_MAGNITUDE, Zonotope
from cachestate.proof.requirements import Requirements
from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray
from cachestate.util.caching import cached_property
from cachestate.util.lanes import LANES

PAD = 1e-11  # times the summed magnitudes of the values: exceeds the rounding of any path's sum, the model's or ours
MIN_PAD = 1e-30  # added to that, since a smaller product of a weight and a value may underflow
TERM_FLOATS = 1_000_000  # the most terms that are held at once
# When `axes` are chosen, covariances between heads are reduced by this share, since the bounds make only partial use of
# the correlation between heads.
SHRINKAGE = 0.1
TIE_BREAK = 1e-9  # of a covariance's trace; it separates equal eigenvalues, so that every computer finds the same axes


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
    # The letters that a word needs, at each position, in order to use each entry. It is None for the first block, the
    # only one in which several edges may share an entry.
    requirements: Requirements | None = None
    cubes: Cubes | None = None  # those letters, separately for each set of words that was merged into an entry
    # The entries that have no bound. Their `boxes` are 0, since NaN would spread to the sets that do not use them.
    unbounded: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))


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
    # [row] The ratio of the lower weight bounds to the upper ones if the table's keys were known exactly. It is 1 if
    # the last token's query and key are known too, and falls to 0 as their bounds widen.
    certainty: Tensor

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
        if len(unbounded := table.unbounded[table.unbounded < entries]):
            added[..., unbounded] = added[..., unbounded].masked_fill(used[:, unbounded], torch.nan)

        score, by_query, by_key, share = scores(query, table.boxes[:entries], own, added, prob)
        spread = by_query + by_key
        high = score + spread
        top = high.amax(2, keepdim=True)
        low, most = score - spread - top, (high - top).clamp_(min=MIN_SCORE).exp_()
        least = low.clamp(min=MIN_SCORE).exp_().masked_fill_(low < MIN_SCORE, 0)
        # No path's weights sum to more than the total of the heaviest entry at each position.
        heaviest = most.new_zeros(len(most), *per_position.shape).scatter_reduce_(
            2, entry_position.expand_as(most), most, "amax"
        )
        total = heaviest.sum(2, keepdim=True)
        by_query[..., -1] = spread[..., -1]  # the own key comes from the last token too
        with_exact_keys = by_query.mul_(-2).clamp_(min=MIN_SCORE).exp_().mul_(most)
        certainty = (with_exact_keys.sum((0, 2)) / most.sum((0, 2))).nan_to_num(0, 0, 0)
        return Attention(table, out, position, usable, own, prob, share, least.div_(total), most.div_(total), certainty)

    def __getitem__(self, rows: np.ndarray) -> Attention:
        if np.array_equal(rows, np.arange(len(self.position))):
            return self
        weights = {name: getattr(self, name)[:, rows] for name in ("share", "min_weight", "max_weight")}
        by_row = {name: getattr(self, name)[rows] for name in ("position", "usable", "own", "prob", "certainty")}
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

    def extent(self, directions: Tensor, rows: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Bound the attention output along `directions` [row, direction, d_model], from below and from above.

        If `rows` is given, it has the row for each set of directions. The bounds [row, direction] leave out the output
        projection's bias. NaN means that there is no bound.
        """
        count, missing = directions.shape[1], -directions.shape[1] % LANES
        grouped = (F.pad(directions, (0, 0, 0, missing)) if missing else directions).unflatten(1, (-1, LANES))
        # Each job is followed by its opposite, with which it shares half of the work.
        jobs = torch.stack([grouped, -grouped], 2).flatten(0, 2)
        rows = (np.arange(len(grouped)) if rows is None else rows).repeat(2 * grouped.shape[1])
        bounds = torch.cat([self.along(rows[part], jobs[part]).highest() for part in self.chunks(len(jobs))])
        upper, opposite = bounds.view(len(directions), -1, 2, LANES).unbind(2)
        return -opposite.flatten(1)[:, :count], upper.flatten(1)[:, :count]

    def chunks(self, jobs: int, keeps_terms: bool = False) -> list[slice]:
        """Split that many jobs into chunks whose terms fit in `TERM_FLOATS`."""
        if self.prob.is_cpu and not keeps_terms:  # the compiled loop holds only one job's terms at a time
            return [slice(None)]
        step = max(TERM_FLOATS // (LANES * self.prob.shape[1]), 1)
        return [slice(start, start + step) for start in range(0, jobs, step)]

    def along(self, rows: np.ndarray, directions: Tensor, keeps_terms: bool = False) -> HeadBounds:
        """Bound each head, for jobs with those rows [job] and `directions` [job, lane, d_model]."""
        reads, pad, is_bounded = self._reads(rows, directions)
        levels = reads.levels(self.typical_read, pad, is_bounded, keeps_terms)
        return HeadBounds(reads.paths, *levels, pad.sum(0).where(is_bounded[:, None], torch.nan))

    def stays_below(self, direction: Tensor, levels: Tensor) -> BoolArray:
        """Return for each row whether it is shown that, on every path, some head's output is below its level.

        `levels` is [head, row], and outputs are measured along `direction` [row, d_model]. If no head were below its
        level on a path, each would have sum(w (v - level)) >= 0 there, and so would their total.
        """
        reads, pad, is_bounded = self._reads(np.arange(len(direction)), direction[:, None])
        terms = reads.terms(levels[..., None] - pad)[0].sum(0).expand(-1, -1, LANES)
        return (((reads.paths.highest(terms) + terms[:, -1])[:, 0] < -MIN_PAD) & is_bounded).cpu().numpy()

    def _reads(self, rows: np.ndarray, directions: Tensor) -> tuple[Reads, Tensor, Tensor]:
        """Return what the heads read in those jobs, a pad [head, job, lane], and whether each job is bounded."""
        along = (directions @ self.out.flatten(0, 1).T).unflatten(2, self.out.shape[:2])
        boxes, own, is_used, sizes = self._values
        size = sizes[:, rows, None] * directions.abs().amax(2)
        paths = Paths(self.table.trellis, self.table.entry, self.usable, self.position, rows)
        reads = Reads(paths, is_used, self.min_weight, self.max_weight, boxes, own, along)
        return reads, PAD * size + MIN_PAD, size.sum((0, 2)) < MAX_MAGNITUDE

    @cached_property
    def _values(self) -> tuple[Tensor, Tensor, BoolArray, Tensor]:
        """The `boxes`, own boxes and `is_used` of `Reads`, and the values' summed magnitudes [head, row].

        Those magnitudes are taken after the output projection, and are NaN for a row with an unbounded weight.
        """
        boxes, own = (torch.cat([part.value, part.value_radius], 2) for part in (self.boxes, self.own))
        is_used = self.prob[:, :-1] > 0
        sizes = ((is_used.to(own) @ boxes.abs() + own.abs()) @ self.out.abs().repeat(1, 2, 1)).sum(2)
        is_bounded = (self.max_weight.sum(2) + self.min_weight.sum(2)).isfinite()
        return boxes, own, is_used.cpu().numpy(), sizes.where(is_bounded, torch.nan)
