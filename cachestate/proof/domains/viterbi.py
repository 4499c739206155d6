"""A Viterbi pass that maximises a sum of terms over a trellis's paths, for several objectives at once.

The *trellis* is a layered DAG whose paths are words, with one token on each edge. Position p leads from layer p to
layer p + 1. Its `first` holds each layer's first vertex, and its `edges` are sorted by position, with `edges.before(p)`
of them at positions before p. A *row* is a set of paths. A *job* is a row with `LANES` objectives, one in each SIMD
*lane*. An objective gives each edge a number, its *term*, and so has its own best path.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.trellis import Trellis
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place, inner
from cachestate.util.lanes import LANES, broadcast, empty, if_greater, load, store

PathArrays = tuple[np.ndarray, ...]  # see `Paths.arrays`


@dataclass(frozen=True)
class Paths:
    """The paths of some jobs."""

    trellis: Trellis
    entry: np.ndarray  # [edge] its index on axis 1 of the terms [job, entry, lane]; edges may share an entry
    usable: BoolArray  # [row, edge] whether the edge is on one of the row's paths
    position: np.ndarray  # [row] its paths cover the positions before this one
    rows: np.ndarray  # [job] the index of its row

    @property
    def arrays(self) -> PathArrays:
        """What a compiled loop needs: the edges' ends and entries, `usable`, `rows` and each job's last layer.

        That layer is given as its range of vertices [job, 2].
        """
        edges, last = self.trellis.edges, self.position[self.rows, None] + np.arange(2)
        # numba tests a signed index for being negative at every use, and an unsigned one never.
        links = (part.view(np.uint64) for part in (edges.source, edges.target, self.entry))
        return *links, self.usable, self.rows, self.trellis.first[last]

    def highest(self, terms: Tensor) -> Tensor:
        """Return the largest sum [job, lane] of the terms [job, entry, lane] on a path."""
        if terms.device.type != "cpu":
            return self.by_tensors(terms, terms)[0]
        result = np.empty((len(self.rows), LANES))
        # `trellis.stage` has one element for each vertex, and `empty` adds an axis for the lanes.
        edges, best = np.empty(self.usable.shape[1] + 1, np.uint32), empty(len(self.trellis.stage))
        _highest(self.arrays, terms.contiguous().numpy(), edges, best, result)
        return torch.from_numpy(result)

    def by_tensors(self, terms: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return `highest`, and the sum of `weights` [job, entry, lane] on a path that attains it.

        It takes tensor operations, one position at a time, which suits a GPU.
        """

        def to_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(terms.device)

        edges, first, jobs = self.trellis.edges, self.trellis.first, len(self.rows)
        usable, ends = to_device(self.usable[self.rows]), to_device(self.position[self.rows])[:, None]
        # `best` is the largest sum on a path to each vertex of the current layer, and `total` is that path's weight.
        best = total = terms.new_zeros(jobs, 1, LANES)  # [job, vertex, lane]
        result, result_total = best[:, 0], total[:, 0]
        for position in range(self.position[self.rows].max()):
            layer = slice(edges.before(position), edges.before(position + 1))
            source, entry = to_device(edges.source[layer] - first[position]), to_device(self.entry[layer])
            sums = (best[:, source] + terms[:, entry]).masked_fill(~usable[:, layer, None], -torch.inf)
            target = to_device(edges.target[layer] - first[position + 1])[:, None].expand_as(sums)
            unreached = sums.new_full((jobs, first[position + 2] - first[position + 1], LANES), -torch.inf)
            best = unreached.scatter_reduce(1, target, sums, "amax")
            totals = (total[:, source] + weights[:, entry]).where(sums == best.gather(1, target), 0)
            total = unreached.scatter_reduce(1, target, totals, "amax")
            top, vertex = best.max(1, keepdim=True)
            result = torch.where(ends == position + 1, top[:, 0], result)
            result_total = torch.where(ends == position + 1, total.gather(1, vertex)[:, 0], result_total)
        return result, result_total


@inner
def list_marked(mask: BoolArray, indices: np.ndarray) -> int:
    """Write the indices at which the mask is set, and return their number. `indices` needs one spare place."""
    count = 0
    for index in range(len(mask)):
        indices[count] = index
        count += mask[index]
    return count


@in_place  # compiled with numba
def _highest(
    paths: PathArrays,
    terms: FloatArray,
    edges: np.ndarray,
    best: FloatArray,
    result: FloatArray,
) -> None:
    """Fill in `result` [job, lane]. `edges` and `best` [vertex, lane] are scratch space."""
    source, target, entry, usable, rows, last = paths
    count = 0
    for job in range(len(rows)):
        if not job or rows[job] != rows[job - 1]:
            count = list_marked(usable[rows[job]], edges)
        for vertex in range(last[job, 1]):
            store(best, vertex, broadcast(-np.inf if vertex else 0.0))
        job_terms = terms[job]
        for index in range(count):
            edge = edges[index]
            new, old = load(best, source[edge]) + load(job_terms, entry[edge]), load(best, target[edge])
            store(best, target[edge], if_greater(new, old, new, old))
        top = broadcast(-np.inf)
        for vertex in range(last[job, 0], last[job, 1]):
            top = if_greater(load(best, vertex), top, load(best, vertex), top)
        store(result, job, top)
