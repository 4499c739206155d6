"""A Frank-Wolfe search for a proof that no word puts all attention heads' outputs in given boxes at once.

Branch and bound splits each head's output into boxes, and can discard a combination of boxes that no word reaches.

A word is a path through the *trellis*, a layered DAG in which `first[p]` is the first vertex of layer p. Each edge has
an *entry*, which holds its token's key and value. A *row* is a query at some `position` with a set of paths up to
there, given by its `usable` edges. A *region* is a row with a box for each head, and the boxes' sides are its *faces*.

A head outputs sum(w v) / sum(w), with attention weights w and values v summed over a path. It stays on the inner side
of an upper face exactly if sum(w (v - face)) <= 0, which is additive over the path. So the faces of all heads can be
combined with non-negative Lagrange multipliers, and if the combination is positive on every path, no word lies in all
the boxes. This module only proposes multipliers and need not be trusted: `Attention.stays_below` tests them.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.attention import Attention
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place, inner

STEP_HALVINGS = 10  # bisection steps in the line search
MIN_WEIGHT = 1e-150  # the floor for a head's total weight, which is a divisor


def multipliers(attention: Attention, axes: Tensor, row: np.ndarray, low: Tensor, high: Tensor, steps: int) -> Tensor:
    """Return the multipliers [region, axis]. A positive one is for the upper face, and a negative one for the lower.

    They are all 0 for a region in which no proof is found within `steps` steps.

    Args:
        attention: Bounds on the rows' attention. Its `table` has the trellis and each edge's entry. The search takes
            the upper bound `max_weight` as an entry's weight. The values are `boxes.value` (these are not a region's
            boxes), and `own.value` for the query's own token. `out` is the output projection.
        axes: [row, axis, coordinate] The boxes' axes, head by head, with equally many for each head.
        row: [region] The row that each region uses.
        low: [region, axis] The boxes' lower faces.
        high: [region, axis] Their upper faces.
        steps: The most Frank-Wolfe steps.
    """
    heads, rows, entries = attention.max_weight.shape
    # [row, head, axis, d_head] maps each head's value to its coordinates along that head's own axes
    projection = (attention.out[:, None] @ axes.mT).unflatten(3, (heads, -1)).diagonal(0, 0, 3).permute(0, 3, 2, 1)
    values = [projection @ attention.boxes.value.mT, projection @ attention.own.value.transpose(0, 1)[..., None]]
    weight = attention.max_weight.transpose(0, 1)[:, :, None]
    terms = torch.cat([torch.cat(values, 3) * weight, weight], 2).cpu().numpy()  # [row, head, axis or weight, entry]

    table, shape = attention.table, terms.shape[1:3]
    edges, first = table.trellis.edges, table.trellis.first
    paths = edges.source, edges.target, table.entry, attention.usable, first, attention.position
    lows, highs = (np.ascontiguousarray(part.cpu().numpy()).reshape(len(row), heads, -1) for part in (low, high))
    factors = np.zeros((len(row), *shape))
    scratch = np.empty(shape), np.empty(shape), np.empty(entries), np.empty(first[-1]), np.empty(first[-1], np.int64)
    _search(*paths, np.ascontiguousarray(terms), np.ascontiguousarray(row), lows, highs, steps, *scratch, factors)
    return torch.from_numpy(factors[:, :, :-1]).flatten(1).to(low.device)


@in_place  # compiled with numba, like the `inner` helpers below
def _search(
    source: np.ndarray,
    target: np.ndarray,
    entry: np.ndarray,
    usable: BoolArray,
    first: np.ndarray,
    position: np.ndarray,
    terms: FloatArray,
    rows: np.ndarray,
    low: FloatArray,
    high: FloatArray,
    steps: int,
    mixed: FloatArray,
    sums: FloatArray,
    cost: FloatArray,
    best: FloatArray,
    came_by: np.ndarray,
    result: FloatArray,
) -> None:
    """Run Frank-Wolfe for each region, and fill in its final `factors` in `result` [region, head, axis or weight].

    An entry's `terms` are w v along each axis, followed by w. The iterate `mixed` [head, axis or weight] holds the
    summed terms of a convex combination of paths, and `sums` holds those of the latest path. Each step moves the
    iterate towards the boxes. The `factors` are the gradient of its squared distance from them, and those for the axes
    are the multipliers. A region `is_missed` if every path has a positive cost, the factors times its summed terms.
    Otherwise its factors are set to 0.
    """
    for region in range(len(rows)):
        row, factors, is_missed = rows[region], result[region], False
        for step in range(steps):
            if step and not _outside(mixed, low[region], high[region], factors):
                break
            _costs(terms[row], factors, cost)
            ends = first[position[row]], first[position[row] + 1]
            least = _cheapest(source, target, entry, usable[row], ends, terms[row], cost, best, came_by, sums)
            is_missed = least > 0
            if is_missed:
                break
            share = _step(mixed, sums, low[region], high[region]) if step else 1.0
            for head in range(len(mixed)):
                for axis in range(mixed.shape[1]):
                    mixed[head, axis] = share * sums[head, axis] + ((1 - share) * mixed[head, axis] if step else 0.0)
        for head in range(0 if is_missed else len(mixed)):
            for axis in range(mixed.shape[1]):
                factors[head, axis] = 0.0


@inner
def _outside(mixed: FloatArray, low: FloatArray, high: FloatArray, factors: FloatArray) -> bool:
    """Fill in the gradient `factors` [head, axis or weight], and return whether the iterate is outside some box."""
    is_outside, last = False, low.shape[1]
    for head in range(len(low)):
        weight = max(mixed[head, last], MIN_WEIGHT)
        factors[head, last] = 0.0
        for axis in range(last):
            output = mixed[head, axis] / weight
            nearest = min(max(output, low[head, axis]), high[head, axis])
            factors[head, axis] = (output - nearest) / weight
            factors[head, last] -= factors[head, axis] * nearest
            is_outside |= output != nearest
    return is_outside


@inner
def _costs(terms: FloatArray, factors: FloatArray, cost: FloatArray) -> None:
    """Fill in each entry's cost, the dot product of its terms with the factors."""
    for entry in range(len(cost)):
        cost[entry] = 0.0
    for head in range(len(factors)):
        for axis in range(factors.shape[1]):
            factor, axis_terms = factors[head, axis], terms[head, axis]
            for entry in range(len(cost) if factor else 0):
                cost[entry] += factor * axis_terms[entry]


@inner
def _cheapest(
    source: np.ndarray,
    target: np.ndarray,
    entry: np.ndarray,
    usable: BoolArray,
    ends: tuple[int, int],
    terms: FloatArray,
    cost: FloatArray,
    best: FloatArray,
    came_by: np.ndarray,
    sums: FloatArray,
) -> float:
    """Return the least cost of a path to a vertex in the range `ends`, by a Viterbi pass, and fill in its `sums`.

    The cost and the sums include the last entry, which belongs to the query's own token. `best` and `came_by` are
    scratch space for each vertex's least cost and last edge.
    """
    for vertex in range(ends[1]):
        best[vertex], came_by[vertex] = np.inf if vertex else 0.0, -1
    for edge in range(len(usable)):
        if usable[edge]:
            path_cost = best[source[edge]] + cost[entry[edge]]
            if path_cost < best[target[edge]]:
                best[target[edge]], came_by[target[edge]] = path_cost, edge
    end = ends[0]
    for vertex in range(ends[0], ends[1]):
        end = vertex if best[vertex] < best[end] else end
    for head in range(len(sums)):
        for axis in range(sums.shape[1]):
            total, edge = terms[head, axis, -1], came_by[end]
            while edge >= 0:
                total += terms[head, axis, entry[edge]]
                edge = came_by[source[edge]]
            sums[head, axis] = total
    return best[end] + cost[-1]


@inner
def _step(mixed: FloatArray, sums: FloatArray, low: FloatArray, high: FloatArray) -> float:
    """Return the step size towards a new path that minimises the iterate's squared distance from the boxes.

    Each head's distance is scaled by its total weight before the step.
    """
    lower, upper, last = 0.0, 1.0, low.shape[1]
    for _ in range(STEP_HALVINGS):
        share, slope = (lower + upper) / 2, 0.0
        for head in range(len(low)):
            more_weight = sums[head, last] - mixed[head, last]
            weight, scale = mixed[head, last] + share * more_weight, max(mixed[head, last], MIN_WEIGHT) ** -2
            for axis in range(last):
                more_total = sums[head, axis] - mixed[head, axis]
                total = mixed[head, axis] + share * more_total
                face = high[head, axis] if total > high[head, axis] * weight else low[head, axis]
                if not low[head, axis] * weight <= total <= high[head, axis] * weight:
                    slope += scale * (total - face * weight) * (more_total - face * more_weight)
        lower, upper = (share, upper) if slope < 0 else (lower, share)
    return upper
