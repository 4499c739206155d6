"""A Viterbi pass that maximises sum(weight * (value - level)) over a trellis's paths, for many directions at once.

The *trellis* is a layered DAG whose paths are words, with one token on each edge. Position p leads from layer p to
layer p + 1. Its `first` holds each layer's first vertex, and its `edges` are sorted by position, with `edges.before(p)`
of them at positions before p. An attention head's value vectors are projected on each *direction*, which gives one
scalar problem for each.

This is the inner problem of Dinkelbach's method for the largest attention output, sum(weight * value) / sum(weight);
the *level* is the current guess at that ratio. Each edge has an interval for its unnormalised attention weight and an
upper bound on its value. Its *term*, weight * (value - level), is largest with the highest weight if the value is above
the level, and else with the lowest.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place, inner


def worst_weight(gap: Tensor, min_weight: Tensor, max_weight: Tensor) -> Tensor:
    """Return the end of the weight's interval that maximises weight * gap."""
    return torch.where(gap > 0, max_weight, min_weight)


@dataclass(frozen=True)
class Terms:
    """The weights and values on a trellis's edges. A *row* is one set of paths, with its own weights and values."""

    trellis: Trellis
    entry: np.ndarray  # [edge] where its weight and value are in the tensors below; edges may share an entry
    usable: BoolArray  # [row, edge] whether the edge is on one of the row's paths
    position: np.ndarray  # [row] its paths cover the positions before this one
    min_weight: Tensor  # [head, row, entry]
    max_weight: Tensor
    values: Tensor  # [head, row, entry, direction]

    def best(self, heads: np.ndarray, rows: np.ndarray, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the largest sum over a path, and the total weight of a path that attains it, each as [job, direction].

        A *job* is one maximisation over the paths of its row in `rows` [job]. It adds up the terms of one or more
        heads, its *members* in `heads` [job, member], along the same path. Each head has its own `levels` [job, member,
        direction].
        """
        return (self.by_loop if levels.device.type == "cpu" else self.by_tensors)(heads, rows, levels)

    def by_tensors(self, heads: np.ndarray, rows: np.ndarray, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `best` with tensor operations, one position at a time. This is used on a GPU."""

        def to_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(levels.device)

        edges, first, chosen = self.trellis.edges, self.trellis.first, (to_device(heads), to_device(rows)[:, None])
        gap = self.values[chosen] - levels[:, :, None]
        weight = worst_weight(gap, self.min_weight[chosen][..., None], self.max_weight[chosen][..., None])
        gain, weight = (weight * gap).sum(1), weight.sum(1)  # [job, entry, direction] summed over the job's heads
        usable, ends = to_device(self.usable[rows]), to_device(self.position[rows])[:, None]
        # `best` is the largest sum on a path to each vertex of the current layer, and `total` is that path's weight.
        best = total = levels.new_zeros(len(rows), 1, levels.shape[2])  # [job, vertex, direction]
        result, result_total = best[:, 0], total[:, 0]
        for position in range(self.position[rows].max()):
            layer = slice(edges.before(position), edges.before(position + 1))
            source, entry = to_device(edges.source[layer] - first[position]), to_device(self.entry[layer])
            sums = (best[:, source] + gain[:, entry]).masked_fill(~usable[:, layer, None], -torch.inf)
            target = to_device(edges.target[layer] - first[position + 1])[:, None].expand_as(sums)
            unreached = sums.new_full((len(rows), first[position + 2] - first[position + 1], sums.shape[2]), -torch.inf)
            best = unreached.scatter_reduce(1, target, sums, "amax")
            totals = (total[:, source] + weight[:, entry]).where(sums == best.gather(1, target), 0)
            total = unreached.scatter_reduce(1, target, totals, "amax")
            top, vertex = best.max(1, keepdim=True)
            result = torch.where(ends == position + 1, top[:, 0], result)
            result_total = torch.where(ends == position + 1, total.gather(1, vertex)[:, 0], result_total)
        return result, result_total

    def by_loop(self, heads: np.ndarray, rows: np.ndarray, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `best` with a compiled loop. On a CPU, the call overhead of `by_tensors` would dominate a proof."""
        edges, first, directions = self.trellis.edges, self.trellis.first, levels.shape[2]
        tables = (table.contiguous().numpy() for table in (self.min_weight, self.max_weight, self.values, levels))
        paths = edges.source, edges.target, self.entry, self.usable, first, self.position
        result, buffers = np.empty((2, len(rows), directions)), np.empty((2, 2, directions))
        scratch = np.empty((2, first[self.position[rows].max() + 1], directions))
        _best(*paths, np.ascontiguousarray(heads), np.ascontiguousarray(rows), *tables, *buffers, *scratch, *result)
        return torch.from_numpy(result[0]), torch.from_numpy(result[1])


@in_place  # compiled with numba, like the `inner` helpers below
def _best(
    source: np.ndarray,
    target: np.ndarray,
    entry: np.ndarray,
    usable: BoolArray,
    first: np.ndarray,
    position: np.ndarray,
    heads: np.ndarray,
    rows: np.ndarray,
    min_weight: FloatArray,
    max_weight: FloatArray,
    values: FloatArray,
    levels: FloatArray,
    gain: FloatArray,
    weight: FloatArray,
    best: FloatArray,
    total: FloatArray,
    result: FloatArray,
    result_total: FloatArray,
) -> None:
    """Run one Viterbi pass for each job, and fill in `result` and `result_total` [job, direction].

    The scratch arrays `best` and `total` [vertex, direction] hold the sum and the weight of the best path to each
    vertex. `gain` and `weight` [2, direction] are a double buffer for the partial sums over a job's heads.
    """
    directions = range(levels.shape[2])
    for job in range(len(rows)):
        row = rows[job]
        for vertex in range(first[position[row] + 1]):
            for direction in directions:
                best[vertex, direction], total[vertex, direction] = -np.inf if vertex else 0.0, 0.0
        for edge in range(usable.shape[1]):
            if usable[row, edge]:
                sums, weights, edge_entry = best[source[edge]], total[source[edge]], entry[edge]
                for member in range(heads.shape[1] - 1):
                    head, buffer = heads[job, member], member % 2
                    low, high, value = (
                        min_weight[head, row, edge_entry],
                        max_weight[head, row, edge_entry],
                        values[head, row, edge_entry],
                    )
                    _add(low, high, value, levels[job, member], sums, weights, gain[buffer], weight[buffer])
                    sums, weights = gain[buffer], weight[buffer]
                head, after = heads[job, -1], target[edge]
                low, high, value = (
                    min_weight[head, row, edge_entry],
                    max_weight[head, row, edge_entry],
                    values[head, row, edge_entry],
                )
                _add_if_better(low, high, value, levels[job, -1], sums, weights, best[after], total[after])
        for direction in directions:
            result[job, direction], result_total[job, direction] = -np.inf, 0.0
            for vertex in range(first[position[row]], first[position[row] + 1]):
                if best[vertex, direction] > result[job, direction]:
                    result[job, direction], result_total[job, direction] = (
                        best[vertex, direction],
                        total[vertex, direction],
                    )


@inner
def _add(
    low: float,
    high: float,
    value: FloatArray,
    level: FloatArray,
    sums: FloatArray,
    weights: FloatArray,
    new_sums: FloatArray,
    new_weights: FloatArray,
) -> None:
    """Add one head's term, with a weight in [low, high], to the running sums and weights."""
    for direction in range(len(value)):
        gap = value[direction] - level[direction]
        weight = high if gap > 0 else low
        new_sums[direction] = sums[direction] + weight * gap
        new_weights[direction] = weights[direction] + weight


@inner
def _add_if_better(
    low: float,
    high: float,
    value: FloatArray,
    level: FloatArray,
    sums: FloatArray,
    weights: FloatArray,
    best: FloatArray,
    total: FloatArray,
) -> None:
    """Add one head's term as `_add` does, and store the result in `best` and `total` where it beats `best`."""
    for direction in range(len(value)):
        gap = value[direction] - level[direction]
        weight = high if gap > 0 else low
        new, new_total, old, old_total = (
            sums[direction] + weight * gap,
            weights[direction] + weight,
            best[direction],
            total[direction],
        )
        best[direction] = max(new, old)
        total[direction] = new_total * (new > old) + old_total * (new <= old)  # a choice without a branch
