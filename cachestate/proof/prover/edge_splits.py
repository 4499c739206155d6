"""Heuristics of branch and bound that divide a set of words by the edges of their paths, and not by one symbol.

A *region* is a set of words of one length, given as paths through the *trellis*, a layered DAG of the automaton's
states. After the first block, a *table* bounds the keys and values at each edge by a few boxes, its *entries*. A region
has a *box* around each block's attention output at the last token.

A model often detects an event, such as an error, in its first block, and attends to that position in a later one. The
later box is then wide, because the words differ in where and how the event occurs. Splitting by symbols would separate
those cases only after a split at every position. Nothing here affects soundness.
"""

import numpy as np
from torch import Tensor

from cachestate.proof.frontier import PropagatedBatch
from cachestate.proof.prover.influence import entry_shifts
from cachestate.proof.regions import ArrivalSplit, EntrySplit
from cachestate.util.arrays import FloatArray


def by_arrival(batch: PropagatedBatch) -> list[ArrivalSplit | None]:
    """Halve the ways in which each region's words enter the strongly connected component of their last state but one.

    The transitions are divided first, since each may be detected by another head, and then the positions. A region gets
    None if its words all enter in one way, or if those states are in several components.
    """
    attention = batch.activations.attention[0]
    trellis, splits = attention.table.trellis, list[ArrivalSplit | None]()
    transition, first_stage = trellis.transitions(), batch.regions.stages.argmax(1).tolist()
    arrivals = {stage: np.flatnonzero(trellis.arrivals(stage)[: attention.usable.shape[1]]) for stage in {*first_stage}}
    for row, stages, stage in zip(batch.row, batch.regions.stages, first_stage):
        edges = arrivals[stage][attention.usable[row, arrivals[stage]]]
        if len(edges) < 2 or (trellis.component[stages] != trellis.component[stage]).any():
            splits.append(None)
            continue
        transitions, positions = np.unique(transition[edges]).tolist(), trellis.edges.position[edges].tolist()
        if len(transitions) > 1:
            splits.append(ArrivalSplit(stage, positions[-1], tuple(transitions[: len(transitions) // 2])))
        else:
            splits.append(ArrivalSplit(stage, positions[len(positions) // 2 - 1], tuple(transitions)))
    return splits


def by_entry(batch: PropagatedBatch, direction: Tensor, min_range: FloatArray) -> dict[int, EntrySplit]:
    """Divide the last table's entries at the position where they move the attention output most along a direction.

    `direction` is [region, d_model]. A region gets a split, under its row, only if the estimated shifts at that
    position have a range of over `min_range` [region].
    """
    attention = batch.attention(-1)
    shifts = entry_shifts(attention, direction).cpu().numpy()  # [region, entry]
    positions, starts = np.unique(attention.table.position[: shifts.shape[1]], return_index=True)
    low, high = np.minimum.reduceat(shifts, starts, 1), np.maximum.reduceat(shifts, starts, 1)  # [region, position]
    splits, ends = {}, np.append(starts[1:], shifts.shape[1])
    for row in np.flatnonzero((high - low).max(1) > min_range).tolist():
        best = (high[row] - low[row]).argmax()
        is_low = attention.usable[row] & (shifts[row] < (low[row, best] + high[row, best]) / 2)
        entries = np.flatnonzero(is_low[starts[best] : ends[best]])
        splits[row] = EntrySplit(int(positions[best]), tuple(entries.tolist()))
    return splits
