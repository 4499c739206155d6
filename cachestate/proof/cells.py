"""Merge boxes around keys and values into a few larger ones, by a k-d tree.

A proof about a transformer bounds a block's keys and values at each edge of the *trellis*, the layered DAG of all
words. It first divides the words that take an edge into many *pieces*, each with its own box. One box around them all
would lose which keys go with which values, and one for each piece would make attention slow to bound. So similar pieces
are grouped into *cells*, and each cell gets one box. Any grouping is sound.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.scores import Boxes

# A relative offset, far above rounding error, that breaks ties. So equal widths, and pieces in the very middle of a
# cell, are treated alike on every computer, and a saved proof gets the same cells when it is checked.
TIE_BREAK = 1e-7


def cells_of(edge: np.ndarray, pieces: Boxes, depth: int) -> np.ndarray:
    """Return the cell of each piece, given its `edge` [piece]. Cells are numbered from 0, in the order of their edges.

    An edge's pieces are divided up to `depth` times, each time in the middle of their widest coordinate.
    """
    centres = torch.cat([pieces.key, pieces.value], 2).transpose(0, 1).flatten(1).nan_to_num(0, 0, 0)
    cell = torch.from_numpy(edge).to(centres.device).unique(return_inverse=True)[1]
    preference = 1 + TIE_BREAK * torch.arange(centres.shape[1]).to(centres)
    for _ in range(depth):
        low, high = _extremes(centres, centres, cell)
        widest = ((high - low) * preference).argmax(1)[cell]
        cut = (low + high) / 2 + TIE_BREAK * (low.abs() + high.abs())
        is_upper = centres.gather(1, widest[:, None])[:, 0] > cut[cell, widest]
        cell = (2 * cell + is_upper).unique(return_inverse=True)[1]
    return cell.cpu().numpy()


def merged(pieces: Boxes, cell: np.ndarray) -> Boxes:
    """Return the bounding box of each cell's pieces. NaN, which means unbounded, propagates."""
    index, parts = torch.from_numpy(cell).to(pieces.key.device), list[Tensor]()
    for centre, radius in (pieces.key, pieces.key_radius), (pieces.value, pieces.value_radius):
        low, high = _extremes(centre - radius, centre + radius, index)
        parts += (low + high) / 2, (high - low) / 2
    return Boxes(*parts)


def _extremes(low: Tensor, high: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least of `low` and the greatest of `high` [..., piece, coordinate] in each cell."""
    index, cells = cell[:, None].expand_as(low), low.new_zeros(*low.shape[:-2], int(cell.max()) + 1, low.shape[-1])
    return (
        cells.scatter_reduce(-2, index, low, "amin", include_self=False),
        cells.scatter_reduce(-2, index, high, "amax", include_self=False),
    )
