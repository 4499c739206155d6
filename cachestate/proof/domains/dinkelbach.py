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
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.viterbi import PathArrays, Paths, list_marked
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place, inner
from cachestate.util.lanes import LANES, broadcast, empty, if_greater, load, store

# To save passes, a level is set above the best ratio, by this share of the ratio's distance from the initial level.
OVERSHOOT = 1e-3


class Levels(NamedTuple):
    """Upper bounds on the heads' ratios, and the terms at those levels, which are summed over the heads."""

    levels: Tensor  # [head, job, lane] with the pad added
    largest_sum: Tensor  # [job, lane] of the terms on a path, with the own entry's; for a single head it is left at 0
    terms: Tensor  # [job, entry + 1, lane] minus infinity for an unused entry; it has no jobs unless they are kept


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

    def levels(self, guess: Tensor, pad: Tensor, is_bounded: Tensor, keeps_terms: bool) -> Levels:
        """Return upper bounds on the heads' ratios, by Dinkelbach's method.

        Args:
            guess: [head, row, d_head] A typical output of each head. It gives the initial levels, which may be too high
                or too low.
            pad: [head, job, lane] The allowance for rounding.
            is_bounded: [job] Whether its weights and values are bounded. If not, the job is skipped, and its results
                are no bounds.
            keeps_terms: Whether to return the terms too. For a large table, writing them out takes much of the time.
        """
        return (self.by_loop if guess.device.type == "cpu" else self.by_tensors)(guess, pad, is_bounded, keeps_terms)

    def by_tensors(self, guess: Tensor, pad: Tensor, is_bounded: Tensor, keeps_terms: bool) -> Levels:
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
        terms = self.terms(levels + pad)[0].sum(0).where(is_used.to(start.device)[..., None], -torch.inf)
        largest_sum = paths.highest(terms) + terms[:, -1] if len(levels) > 1 else torch.zeros_like(levels[0])
        return Levels(levels + pad, largest_sum, terms if keeps_terms else terms[:0])

    def by_loop(self, guess: Tensor, pad: Tensor, is_bounded: Tensor, keeps_terms: bool) -> Levels:
        """Compute `levels` with a compiled loop, which keeps one job's values in the processor's cache."""
        paths, (heads, _, entries), edges = self.paths, self.min_weight.shape, self.paths.usable.shape[1] + 1
        given = self.min_weight, self.max_weight, self.boxes, self.own, self.along, guess, pad, is_bounded
        row = _Row(
            entries=np.empty(entries, np.uint32),
            slot=np.empty(entries, np.uint32),
            edges=np.empty(edges, np.uint32),
            bundles=np.empty((edges, 3), np.uint32),
            weights=np.ones((heads + 1, entries, 2)),
        )
        vertices = len(paths.trellis.stage) + 1
        scratch = empty(self.boxes.shape[2] + 1), empty(heads, 2, entries), empty(entries), *empty(2, vertices)
        results = np.empty(pad.shape), np.zeros(pad.shape[1:]), empty(len(paths.rows) * keeps_terms, entries)
        arrays: list[Any] = [*(part.contiguous().numpy() for part in given), row, *scratch, *results]
        _levels(paths.arrays, self.is_used, *arrays)
        return Levels(*map(torch.from_numpy, results))


class _Row(NamedTuple):
    """The part of the DAG that one row uses, packed so that it stays in the processor's cache.

    The row's entries are renumbered from 0, as *slots*, with the own entry last. A *bundle* is a run of parallel edges.
    """

    entries: np.ndarray  # [slot] its entry
    slot: np.ndarray  # [entry] its slot
    edges: np.ndarray  # the slot of each edge that the row uses
    bundles: np.ndarray  # [bundle, 3] its source, its target, and the index in `edges` at which it ends
    weights: FloatArray  # [head + 1, slot, least or most] those after the last head's are all 1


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
    packed: _Row,
    directions: FloatArray,
    both_values: FloatArray,
    job_terms: FloatArray,
    best: FloatArray,
    total: FloatArray,
    levels: FloatArray,
    largest_sum: FloatArray,
    terms: FloatArray,
) -> None:
    """Fill in the last three arrays, which are those of `Levels`. `Reads` describes the inputs.

    The six arguments before those are scratch space. `directions` [2 d_head + 1, lane] holds one head's directions,
    their absolute values and its initial levels. `both_values` [head, 2, slot, lane] holds v for a job's directions and
    for their opposites, which the next job often has. `job_terms` [slot, lane] sums the terms over the heads. `best`
    and `total` are for `_best_path`. `load` and `store` read and write all lanes at one index of an array
    [index, lane], and `broadcast` puts one number in every lane.
    """
    # Each edge's vertices and entry, a mask [row, edge], each job's row, and its range [job, 2] of end vertices.
    source, target, entry, usable, rows, last = paths
    dag, own_slot, bundle_count, is_opposite, zero = (source, target, entry, usable), 0, 0, False, broadcast(0.0)
    for job in range(len(rows)):
        row = rows[job]
        has_same_row = job > 0 and row == rows[job - 1]
        is_opposite = has_same_row and not is_opposite and _are_opposite(along[job], along[job - 1])
        if not has_same_row:
            own_slot, bundle_count = _pack(dag, row, is_used, min_weight, max_weight, packed)
        graph = packed.bundles[:bundle_count], packed.edges, own_slot, last[job]
        for slot in range(own_slot + 1):
            store(job_terms, slot, zero)
        for head in range(len(levels)):
            weights, values, level = packed.weights[head], both_values[head, int(is_opposite)], levels[head]
            _set_directions(along[job], head, guess[head, row], directions)
            if not is_opposite:
                _set_values(boxes[head], packed.entries[:own_slot], own[head, row], directions, both_values[head])
            store(level, job, load(directions, len(directions) - 1))
            if is_bounded[job]:
                _raise_level(graph, weights, values, pad[head, job], directions[-1], level[job : job + 1], best, total)
            store(level, job, load(level, job) + load(pad[head], job))
            for slot in range(own_slot + 1):
                term, _ = _term(weights, values, slot, load(level, job))
                store(job_terms, slot, load(job_terms, slot) + term)

        if len(levels) > 1:  # with weights of 1 and a level of 0, each value is its own term
            _best_path(graph, packed.weights[-1], job_terms, zero, best, total)
            store(largest_sum, job, load(best, len(best) - 1))
        if len(terms):
            for index in range(terms.shape[1]):
                store(terms[job], index, broadcast(-np.inf))
            for slot in range(own_slot + 1):
                store(terms[job], packed.entries[slot], load(job_terms, slot))


@inner
def _set_directions(along: FloatArray, head: int, guess: FloatArray, directions: FloatArray) -> None:
    """Fill `directions` for one head, from a job's `along` [lane, head, d_head] and the head's `guess` [d_head]."""
    d_head, start = len(guess), broadcast(0.0)
    for axis in range(d_head):
        for lane in range(LANES):
            directions[axis, lane] = along[lane, head, axis]
            directions[d_head + axis, lane] = abs(along[lane, head, axis])
    for axis in range(d_head):
        start = start + broadcast(guess[axis]) * load(directions, axis)
    store(directions, 2 * d_head, start)


@inner
def _set_values(
    boxes: FloatArray, entries: np.ndarray, own: FloatArray, directions: FloatArray, both_values: FloatArray
) -> None:
    """Fill one head's `both_values` [2, slot, lane], from the `boxes` of those `entries` and then the `own` box."""
    d_head, values, opposite_values = len(own) // 2, both_values[0], both_values[1]
    for slot in range(len(entries) + 1):
        box, centre, radius = boxes[entries[slot]] if slot < len(entries) else own, broadcast(0.0), broadcast(0.0)
        for axis in range(d_head):
            centre = centre + broadcast(box[axis]) * load(directions, axis)
            radius = radius + broadcast(box[np.uint64(d_head + axis)]) * load(directions, d_head + axis)
        store(values, slot, centre + radius)
        store(opposite_values, slot, radius - centre)


@inner
def _raise_level(
    graph: tuple[Any, ...],
    weights: FloatArray,
    values: FloatArray,
    pad: FloatArray,
    start: FloatArray,
    level: FloatArray,
    best: FloatArray,
    total: FloatArray,
) -> None:
    """Raise one head's `level` [1, lane] from `start` [lane], until no path has a positive sum of terms."""
    is_first = is_open = True
    while is_open:  # the first pass also lowers a level that is too high
        _best_path(graph, weights, values, load(level, 0), best, total)
        is_open = False
        for lane in range(LANES):
            if is_first or best[-1, lane] > 0:
                step = best[-1, lane] / total[-1, lane]
                ratio = level[0, lane] + (step if abs(step) < np.inf else 0.0)
                level[0, lane] = ratio + OVERSHOOT * abs(ratio - start[lane]) + pad[lane]
                is_open = True
        is_first = False


@inner
def _pack(
    dag: PathArrays, row: int, is_used: BoolArray, min_weight: FloatArray, max_weight: FloatArray, packed: _Row
) -> tuple[int, int]:
    """Fill `packed` for one row, and return the slot of its own entry and the number of its bundles.

    `dag` holds every edge's source, target and entry, and the mask [row, edge] of those that each row uses.
    """
    source, target, entry, usable = dag
    # `list_marked` writes the indices at which a mask is set, and returns their number.
    own_slot, bundles, count = list_marked(is_used[row], packed.entries), packed.bundles, 0
    packed.entries[own_slot] = is_used.shape[1]
    for slot in range(own_slot + 1):
        packed.slot[packed.entries[slot]] = slot
        for head in range(len(min_weight)):
            packed.weights[head, slot, 0] = min_weight[head, row, packed.entries[slot]]
            packed.weights[head, slot, 1] = max_weight[head, row, packed.entries[slot]]
    for index in range(list_marked(usable[row], packed.edges)):
        edge = packed.edges[index]
        if not count or bundles[count - 1, 0] != source[edge] or bundles[count - 1, 1] != target[edge]:
            bundles[count, 0], bundles[count, 1] = source[edge], target[edge]
            count += 1
        packed.edges[index], bundles[count - 1, 2] = packed.slot[entry[edge]], index + 1
    return own_slot, count


@inner
def _are_opposite(left: FloatArray, right: FloatArray) -> bool:
    """Return whether one array is exactly the negative of the other."""
    distance = 0.0
    for index in range(left.size):
        distance += abs(left.flat[index] + right.flat[index])
    return distance == 0


@inner
def _term(weights: FloatArray, values: FloatArray, slot: int, level: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return a slot's largest term, and the weight that gives it.

    `if_greater(a, b, x, y)` is x in the lanes where a > b, and y in the others.
    """
    gap = load(values, slot) - level
    weight = if_greater(gap, broadcast(0.0), broadcast(weights[slot, 1]), broadcast(weights[slot, 0]))
    return weight * gap, weight


@inner
def _best_path(
    graph: tuple[Any, ...],
    weights: FloatArray,
    values: FloatArray,
    level: FloatArray,
    best: FloatArray,
    total: FloatArray,
) -> None:
    """Find the path with the largest sum of terms in each lane, by one Viterbi pass.

    `graph` holds a `_Row`'s bundles and edges, the slot of its own entry, and the range of vertices at which a path may
    end. `best` and `total` [vertex + 1, lane] get the sum of terms and the sum of weights of the best path to each
    vertex, both including the own entry. Their last rows get those of the best complete path.
    """
    (bundles, edges, own_slot, last), edge, end = graph, np.uint64(0), len(best) - 1
    for vertex in range(1, last[1]):
        store(best, vertex, broadcast(-np.inf))
    term, weight = _term(weights, values, own_slot, level)
    store(best, 0, term)
    store(total, 0, weight)
    for bundle in range(len(bundles)):
        before, after = bundles[bundle, 0], bundles[bundle, 1]
        term, weight = _term(weights, values, edges[edge], level)
        while (edge := edge + np.uint64(1)) < bundles[bundle, 2]:  # a bundle's best edge is found in registers
            other, its_weight = _term(weights, values, edges[edge], level)
            term, weight = if_greater(other, term, other, term), if_greater(other, term, its_weight, weight)
        new, old = load(best, before) + term, load(best, after)
        store(best, after, if_greater(new, old, new, old))
        store(total, after, if_greater(new, old, load(total, before) + weight, load(total, after)))
    top, top_total = broadcast(-np.inf), broadcast(0.0)
    for vertex in range(last[0], last[1]):
        new = load(best, vertex)
        top, top_total = if_greater(new, top, new, top), if_greater(new, top, load(total, vertex), top_total)
    store(best, end, top)
    store(total, end, top_total)
