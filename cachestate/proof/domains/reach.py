"""Whether any one word puts each head's read in that head's own box.

A head reads sum(w v) / sum(w) over a path. That it keeps to one side of a face is sum(w (v - face)) <= 0, which is
linear in the path's terms. So the faces of all heads can be added with any multipliers, and if the sum is positive on
every path, no word is in the boxes. Frank and Wolfe's method looks for such multipliers. Nothing in this file has to
be trusted: `Attention.stays_below` tests what it finds.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.attention import Attention
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place, inner

STEP_HALVINGS = 10  # in the search along one step
LEAST_WEIGHT = 1e-150  # of a head, that is divided by


def multipliers(attention: Attention, axes: Tensor, row: np.ndarray, low: Tensor, high: Tensor, steps: int) -> Tensor:
    """[region, axis] positive for a high face and negative for a low one; all 0 where none are found in so many steps.

    Each head has as many `axes` [row, axis, axis] as the next, in its turn. The regions have boxes along them.
    """
    heads, rows, entries = attention.most.shape
    own = (attention.out[:, None] @ axes.mT).unflatten(3, (heads, -1)).diagonal(0, 0, 3).permute(0, 3, 2, 1)
    values = [own @ attention.boxes.value.mT, own @ attention.own.value.transpose(0, 1)[..., None]]
    weight = attention.most.transpose(0, 1)[:, :, None]
    terms = torch.cat([torch.cat(values, 3) * weight, weight], 2).cpu().numpy()  # [row, head, axis or weight, entry]

    table, shape = attention.table, terms.shape[1:3]
    edges, first = table.trellis.edges, table.trellis.first
    paths = edges.source, edges.target, table.entry, attention.usable, first, attention.position
    lows, highs = (np.ascontiguousarray(part.cpu().numpy()).reshape(len(row), heads, -1) for part in (low, high))
    found = np.zeros((len(row), *shape))
    spare = np.empty(shape), np.empty(shape), np.empty(entries), np.empty(first[-1]), np.empty(first[-1], np.int64)
    _search(*paths, np.ascontiguousarray(terms), np.ascontiguousarray(row), lows, highs, steps, *spare, found)
    return torch.from_numpy(found[:, :, :-1]).flatten(1).to(low.device)


@in_place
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
    found: FloatArray,
) -> None:
    """`mixed` and `sums` [head, axis or weight] are the sums of the terms of a mixture of paths, and of one path.

    The mixture is moved towards the boxes, and how far it lies outside each face is that face's multiplier.
    """
    for region in range(len(rows)):
        row, factors, is_missed = rows[region], found[region], False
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
    """Fills in the factors [head, axis or weight] of a path's sums, and says if any is not 0."""
    is_outside, last = False, low.shape[1]
    for head in range(len(low)):
        weight = max(mixed[head, last], LEAST_WEIGHT)
        factors[head, last] = 0.0
        for axis in range(last):
            read = mixed[head, axis] / weight
            nearest = min(max(read, low[head, axis]), high[head, axis])
            factors[head, axis] = (read - nearest) / weight
            factors[head, last] -= factors[head, axis] * nearest
            is_outside |= read != nearest
    return is_outside


@inner
def _costs(terms: FloatArray, factors: FloatArray, cost: FloatArray) -> None:
    for entry in range(len(cost)):
        cost[entry] = 0.0
    for head in range(len(factors)):
        for axis in range(factors.shape[1]):
            factor, own = factors[head, axis], terms[head, axis]
            for entry in range(len(cost) if factor else 0):
                cost[entry] += factor * own[entry]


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
    """The least cost of a path to any of the junctions between `ends`, with the row's own entry. Fills in its sums."""
    for junction in range(ends[1]):
        best[junction], came_by[junction] = np.inf if junction else 0.0, -1
    for edge in range(len(usable)):
        if usable[edge]:
            own = best[source[edge]] + cost[entry[edge]]
            if own < best[target[edge]]:
                best[target[edge]], came_by[target[edge]] = own, edge
    end = ends[0]
    for junction in range(ends[0], ends[1]):
        end = junction if best[junction] < best[end] else end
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
    """The share of a new path with which the mixture's squared distance from the boxes is least, at today's weights."""
    short, far, last = 0.0, 1.0, low.shape[1]
    for _ in range(STEP_HALVINGS):
        share, slope = (short + far) / 2, 0.0
        for head in range(len(low)):
            more_weight = sums[head, last] - mixed[head, last]
            weight, scale = mixed[head, last] + share * more_weight, max(mixed[head, last], LEAST_WEIGHT) ** -2
            for axis in range(last):
                more = sums[head, axis] - mixed[head, axis]
                total = mixed[head, axis] + share * more
                face = high[head, axis] if total > high[head, axis] * weight else low[head, axis]
                if not low[head, axis] * weight <= total <= high[head, axis] * weight:
                    slope += scale * (total - face * weight) * (more - face * more_weight)
        short, far = (share, far) if slope < 0 else (short, share)
    return far
