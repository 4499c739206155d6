"""Dinkelbach's method for the largest output of an attention head, over a set of words and along some directions.

The words are the `Paths` of a layered DAG, with one token on each edge. Each edge has an *entry*: an interval for its
unnormalised attention weight w, and a box for its value. The last token, which attends to itself, has one more, called
the *own* entry. Along a direction, with v as the box's highest point, a head outputs at most the ratio
sum(w v) / sum(w), summed over a path and the own entry.

Call a candidate upper bound on that ratio a *level*. No path's ratio exceeds it exactly if no path has
sum(w (v - level)) > 0, and a Viterbi pass finds the largest such sum. The method raises the level to the best path's
ratio until no sum is positive. An entry's *term*, w (v - level), is largest with the highest weight if v is above the
level, and else with the lowest. A small *pad* is added to a level to allow for rounding.

A *row* is a set of paths with their weights. A *job* is a row with `LANES` directions, one in each SIMD *lane*.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.viterbi import PathArrays, Paths, list_marked
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place, inner
from cachestate.util.lanes import LANES, broadcast, empty, if_greater, load, store

# To save passes, a level is set above the best ratio, by this share of the ratio's distance from the initial level.
OVERSHOOT = 1e-3


@dataclass(frozen=True)
class Reads:
    """Bounds on the attention weights and the values for a batch of jobs. In the weights, the own entry is last."""

    paths: Paths  # the DAG, each edge's entry, the edges that each row may use, and each job's row (`rows`)
    is_used: BoolArray  # [row, entry] whether one of its paths has the entry
    min_weight: Tensor  # [head, row, entry + 1]
    max_weight: Tensor
    boxes: Tensor  # [head, entry, 2 d_head] each value's centre, and then its radius
    own: Tensor  # [head, row, 2 d_head] the same for the own entry
    along: Tensor  # [job, lane, head, d_head] the directions; a box's v is centre @ along + radius @ |along|

    def terms(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the largest terms [head, job, entry + 1, lane] for the levels [head, job, lane], and their weights."""
        rows, along = self.paths.rows, torch.cat([self.along, self.along.abs()], 3).permute(2, 0, 3, 1)
        gap = torch.cat([self.boxes[:, None] @ along, self.own[:, rows, None] @ along], 2) - levels[:, :, None]
        weight = torch.where(gap > 0, self.max_weight[:, rows, :, None], self.min_weight[:, rows, :, None])
        return weight * gap, weight

    def levels(self, guess: Tensor, pad: Tensor, is_bounded: Tensor) -> tuple[Tensor, Tensor]:
        """Return upper bounds on the heads' ratios, by Dinkelbach's method.

        Args:
            guess: [head, row, d_head] A typical output of each head. It gives the initial levels, which may be too high
                or too low.
            pad: [head, job, lane] The allowance for rounding.
            is_bounded: [job] Whether its weights and values are bounded. If not, the job is skipped, and its results
                are no bounds.

        Returns:
            The levels [head, job, lane], with the pad added. Then the terms [job, entry + 1, lane] for those levels,
            summed over the heads, and minus infinity for an unused entry.
        """
        return (self.by_loop if guess.device.type == "cpu" else self.by_tensors)(guess, pad, is_bounded)

    def by_tensors(self, guess: Tensor, pad: Tensor, is_bounded: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `levels` with tensor operations. This is used on a GPU."""
        start = torch.einsum("hjd,jlhd->hjl", guess[:, self.paths.rows], self.along)
        paths, levels, is_open = self.paths, start, is_bounded[:, None].expand_as(start)
        head_paths = replace(paths, rows=np.tile(paths.rows, len(start)))  # a copy of every job for each head
        is_first = True
        while is_open.any():  # the first pass also lowers a level that is too high
            terms, weights = (part.flatten(0, 1) for part in self.terms(levels))
            found = zip(head_paths.by_tensors(terms, weights), (terms, weights))
            # [head, job, lane] the best path's sum of terms and its sum of weights, both with the own entry
            sums, total = ((on_path + part[:, -1]).view_as(start) for on_path, part in found)
            ratio, is_open = levels + (sums / total).nan_to_num(0, 0, 0), is_open & ((sums > 0) | is_first)
            levels = torch.where(is_open, ratio + OVERSHOOT * (ratio - start).abs() + pad, levels)
            is_first = False
        is_used = torch.from_numpy(np.pad(self.is_used[paths.rows], [(0, 0), (0, 1)], constant_values=True))
        return levels + pad, self.terms(levels + pad)[0].sum(0).where(is_used.to(start.device)[..., None], -torch.inf)

    def by_loop(self, guess: Tensor, pad: Tensor, is_bounded: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `levels` with a compiled loop, which keeps one job's values in the processor's cache."""
        paths, entries = self.paths, self.min_weight.shape[2]
        given = self.min_weight, self.max_weight, self.boxes, self.own, self.along, guess, pad, is_bounded
        levels, terms = np.empty(pad.shape), empty(len(paths.rows), entries)
        lists = np.empty(paths.usable.shape[1] + 1, np.uint32), np.empty(entries, np.uint32)
        scratch = (
            *lists,
            empty(self.boxes.shape[2] + 1),
            empty(len(pad), 2, entries),
            *empty(2, len(paths.trellis.stage) + 1),
        )
        arrays: list[np.ndarray] = [*(part.contiguous().numpy() for part in given), *scratch, levels, terms]
        _levels(paths.arrays, self.is_used, *arrays)
        return torch.from_numpy(levels), torch.from_numpy(terms)


@in_place  # compiled with numba, like the `inner` helpers below
def _levels(
    paths: PathArrays,
    is_used: BoolArray,
    min_weight: FloatArray,
    max_weight: FloatArray,
    boxes: FloatArray,
    own: FloatArray,
    along: FloatArray,
    guess: FloatArray,
    pad: FloatArray,
    is_bounded: BoolArray,
    edges: np.ndarray,
    entries: np.ndarray,
    directions: FloatArray,
    both_values: FloatArray,
    best: FloatArray,
    total: FloatArray,
    levels: FloatArray,
    terms: FloatArray,
) -> None:
    """Fill in `levels` and `terms`, the results of `Reads.levels`. `Reads` describes the inputs.

    The six arrays before those two are scratch space. `edges` and `entries` list the ones that the current row uses.
    `directions` [2 d_head + 1, lane] holds one head's directions, their absolute values and its initial levels.
    `both_values` [head, 2, entry + 1, lane] holds v for a job's directions and for their opposites, which the next job
    often has. `best` and `total` are for `_best_path`. `load` and `store` read and write all lanes at one index of an
    array [index, lane], and `broadcast` puts one number in every lane.
    """
    # Each edge's vertices and entry, a mask [row, edge], each job's row, and its range [job, 2] of end vertices.
    source, target, entry, usable, rows, last = paths
    own_entry, edge_count, entry_count, zero = terms.shape[1] - 1, 0, 0, broadcast(0.0)
    d_head, is_opposite = boxes.shape[2] // 2, False
    for job in range(len(rows)):
        row, job_terms = rows[job], terms[job]
        has_same_row = job > 0 and row == rows[job - 1]
        is_opposite = has_same_row and not is_opposite and _are_opposite(along[job], along[job - 1])
        if not has_same_row:
            # `list_marked` writes the indices at which a mask is set, and returns their number.
            edge_count, entry_count = list_marked(usable[row], edges), list_marked(is_used[row], entries)
            entries[entry_count] = own_entry
        for index in range(own_entry + 1):
            store(job_terms, index, broadcast(0.0 if index == own_entry or is_used[row, index] else -np.inf))
        for head in range(len(levels)):
            low, high, level, start = min_weight[head, row], max_weight[head, row], levels[head], zero
            for axis in range(d_head):
                for lane in range(LANES):
                    directions[axis, lane] = along[job, lane, head, axis]
                    directions[d_head + axis, lane] = abs(along[job, lane, head, axis])
            for axis in range(d_head):
                start = start + broadcast(guess[head, row, axis]) * load(directions, axis)
            values, opposite_values = both_values[head, int(is_opposite)], both_values[head, 1]
            for index in range(0 if is_opposite else entry_count + 1):
                centre, radius = zero, zero
                box = boxes[head, entries[index]] if index < entry_count else own[head, row]
                for axis in range(d_head):
                    centre = centre + broadcast(box[axis]) * load(directions, axis)
                    radius = radius + broadcast(box[np.uint64(d_head + axis)]) * load(directions, d_head + axis)
                store(values, entries[index], centre + radius)
                store(opposite_values, entries[index], radius - centre)
            store(directions, 2 * d_head, start)
            store(level, job, start)

            is_first = is_open = is_bounded[job]
            while is_open:  # the first pass also lowers a level that is too high
                graph = source, target, entry, edges[:edge_count], last[job]
                _best_path(graph, low, high, values, load(level, job), best, total)
                is_open = False
                for lane in range(LANES):
                    if is_first or best[-1, lane] > 0:
                        step = best[-1, lane] / total[-1, lane]
                        ratio = level[job, lane] + (step if abs(step) < np.inf else 0.0)
                        level[job, lane] = ratio + OVERSHOOT * abs(ratio - directions[-1, lane]) + pad[head, job, lane]
                        is_open = True
                is_first = False

            store(level, job, load(level, job) + load(pad[head], job))
            for index in range(entry_count + 1):
                at = entries[index]
                gap = load(values, at) - load(level, job)
                weight = if_greater(gap, zero, broadcast(high[at]), broadcast(low[at]))
                store(job_terms, at, load(job_terms, at) + weight * gap)


@inner
def _are_opposite(left: FloatArray, right: FloatArray) -> bool:
    """Return whether one array is exactly the negative of the other."""
    distance = 0.0
    for index in range(left.size):
        distance += abs(left.flat[index] + right.flat[index])
    return distance == 0


@inner
def _best_path(
    graph: tuple[np.ndarray, ...],
    low: FloatArray,
    high: FloatArray,
    values: FloatArray,
    level: FloatArray,
    best: FloatArray,
    total: FloatArray,
) -> None:
    """Find the path with the largest sum of terms in each lane, by one Viterbi pass.

    The weights lie between `low` and `high` [entry + 1]. `graph` holds every edge's source, target and entry, the edges
    that may be used, and the range of vertices at which a path may end.

    `best` and `total` [vertex + 1, lane] get the sum of terms and the sum of weights of the best path to each vertex,
    both including the own entry. Their last rows get those of the best complete path. `if_greater(a, b, x, y)` is x in
    the lanes where a > b, and y in the others.
    """
    (source, target, entry, edges, last), zero, own, end = graph, broadcast(0.0), len(values) - 1, len(best) - 1
    for vertex in range(1, last[1]):
        store(best, vertex, broadcast(-np.inf))
    gap = load(values, own) - level
    weight = if_greater(gap, zero, broadcast(high[own]), broadcast(low[own]))
    store(best, 0, weight * gap)
    store(total, 0, weight)
    for edge in edges:
        before, after, at = source[edge], target[edge], entry[edge]
        gap = load(values, at) - level
        weight = if_greater(gap, zero, broadcast(high[at]), broadcast(low[at]))
        new, old = load(best, before) + weight * gap, load(best, after)
        store(best, after, if_greater(new, old, new, old))
        store(total, after, if_greater(new, old, load(total, before) + weight, load(total, after)))
    top, top_total = broadcast(-np.inf), zero
    for vertex in range(last[0], last[1]):
        new = load(best, vertex)
        top, top_total = if_greater(new, top, new, top), if_greater(new, top, load(total, vertex), top_total)
    store(best, end, top)
    store(total, end, top_total)
