"""The path with the highest sum of weight * (value - level), by Viterbi's method, for many directions at once.

Each step of a path has an interval for its weight and a bound on its value. Its term is highest with the most weight
if the value is above the level, and with the least if not.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place, inner


def worst_weight(gap: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """The one that makes weight * gap highest."""
    return torch.where(gap > 0, most, least)


@dataclass(frozen=True)
class Terms:
    trellis: Trellis
    entry: np.ndarray  # [edge] its place in the tables below
    usable: BoolArray  # [row, edge]
    position: np.ndarray  # [row] before which its paths end
    least: Tensor  # [head, row, entry] weight
    most: Tensor
    values: Tensor  # [head, row, entry, direction]

    def best(self, heads: np.ndarray, rows: np.ndarray, levels: Tensor) -> tuple[Tensor, Tensor]:
        """[job, direction] the highest sum, and the weight of a path that has it.

        A job adds the terms of its `heads` [job, member] along one path of its row [job], each with its own `levels`
        [job, member, direction].
        """
        return (self.by_loop if levels.device.type == "cpu" else self.by_tensors)(heads, rows, levels)

    def by_tensors(self, heads: np.ndarray, rows: np.ndarray, levels: Tensor) -> tuple[Tensor, Tensor]:
        def there(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(levels.device)

        edges, first, chosen = self.trellis.edges, self.trellis.first, (there(heads), there(rows)[:, None])
        gap = self.values[chosen] - levels[:, :, None]
        weight = worst_weight(gap, self.least[chosen][..., None], self.most[chosen][..., None])
        gain, weight = (weight * gap).sum(1), weight.sum(1)  # [job, entry, direction]
        usable, ends = there(self.usable[rows]), there(self.position[rows])[:, None]
        best = total = levels.new_zeros(len(rows), 1, levels.shape[2])  # [job, junction, direction]
        found, found_total = best[:, 0], total[:, 0]
        for position in range(self.position[rows].max()):
            level = slice(edges.before(position), edges.before(position + 1))
            source, entry = there(edges.source[level] - first[position]), there(self.entry[level])
            sums = (best[:, source] + gain[:, entry]).masked_fill(~usable[:, level, None], -torch.inf)
            target = there(edges.target[level] - first[position + 1])[:, None].expand_as(sums)
            none = sums.new_full((len(rows), first[position + 2] - first[position + 1], sums.shape[2]), -torch.inf)
            best = none.scatter_reduce(1, target, sums, "amax")
            totals = (total[:, source] + weight[:, entry]).where(sums == best.gather(1, target), 0)
            total = none.scatter_reduce(1, target, totals, "amax")
            top, junction = best.max(1, keepdim=True)
            found = torch.where(ends == position + 1, top[:, 0], found)
            found_total = torch.where(ends == position + 1, total.gather(1, junction)[:, 0], found_total)
        return found, found_total

    def by_loop(self, heads: np.ndarray, rows: np.ndarray, levels: Tensor) -> tuple[Tensor, Tensor]:
        """On the CPU, where the calls of `by_tensors` would take most of a proof's time."""
        edges, first, directions = self.trellis.edges, self.trellis.first, levels.shape[2]
        tables = (table.contiguous().numpy() for table in (self.least, self.most, self.values, levels))
        paths = edges.source, edges.target, self.entry, self.usable, first, self.position
        found, step = np.empty((2, len(rows), directions)), np.empty((2, 2, directions))
        scratch = np.empty((2, first[self.position[rows].max() + 1], directions))
        _best(*paths, np.ascontiguousarray(heads), np.ascontiguousarray(rows), *tables, *step, *scratch, *found)
        return torch.from_numpy(found[0]), torch.from_numpy(found[1])


@in_place
def _best(
    source: np.ndarray,
    target: np.ndarray,
    entry: np.ndarray,
    usable: BoolArray,
    first: np.ndarray,
    position: np.ndarray,
    heads: np.ndarray,
    rows: np.ndarray,
    least: FloatArray,
    most: FloatArray,
    values: FloatArray,
    levels: FloatArray,
    gain: FloatArray,
    weight: FloatArray,
    best: FloatArray,
    total: FloatArray,
    found: FloatArray,
    found_total: FloatArray,
) -> None:
    """`best` and `total` [junction, direction] are of paths to there; `gain` and `weight` [2, direction] are spare."""
    directions = range(levels.shape[2])
    for job in range(len(rows)):
        row = rows[job]
        for junction in range(first[position[row] + 1]):
            for way in directions:
                best[junction, way], total[junction, way] = -np.inf if junction else 0.0, 0.0
        for edge in range(usable.shape[1]):
            if usable[row, edge]:
                sums, weights, own = best[source[edge]], total[source[edge]], entry[edge]
                for member in range(heads.shape[1] - 1):
                    head, spare = heads[job, member], member % 2
                    low, high, value = least[head, row, own], most[head, row, own], values[head, row, own]
                    _add(low, high, value, levels[job, member], sums, weights, gain[spare], weight[spare])
                    sums, weights = gain[spare], weight[spare]
                head, after = heads[job, -1], target[edge]
                low, high, value = least[head, row, own], most[head, row, own], values[head, row, own]
                _add_if_better(low, high, value, levels[job, -1], sums, weights, best[after], total[after])
        for way in directions:
            found[job, way], found_total[job, way] = -np.inf, 0.0
            for junction in range(first[position[row]], first[position[row] + 1]):
                if best[junction, way] > found[job, way]:
                    found[job, way], found_total[job, way] = best[junction, way], total[junction, way]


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
    for way in range(len(value)):
        gap = value[way] - level[way]
        weight = high if gap > 0 else low
        new_sums[way] = sums[way] + weight * gap
        new_weights[way] = weights[way] + weight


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
    for way in range(len(value)):
        gap = value[way] - level[way]
        weight = high if gap > 0 else low
        new, new_total, old, old_total = sums[way] + weight * gap, weights[way] + weight, best[way], total[way]
        best[way] = max(new, old)
        total[way] = new_total * (new > old) + old_total * (new <= old)
