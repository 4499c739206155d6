"""Interval bounds on attention scores, for a set of queries and a box around each key.

A *row* is the set of queries at the last token of some input words. The keys of their earlier tokens lie in the
*entries* of a table of boxes that all rows share, and one more entry, the row's *own*, holds the last token's key. A
shift that all of a row's scores share cancels in the softmax. So the scores are bounded up to such a shift, which is
chosen to make the intervals of the most attended entries narrow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.proof.domains.zonotope import ROUNDING, Zonotope

MIN_SCORE = -600.0  # relative to the highest score; a lower one gets the weight interval [0, exp(MIN_SCORE)]
QUERY_NOISES = 3  # generators of a query's zonotope that are multiplied by each key exactly; the rest become a box


@dataclass(frozen=True)
class Boxes:
    """Boxes around keys and values, as centres and radii [head, entry, d_head]. NaN means unbounded."""

    key: Tensor
    key_radius: Tensor
    value: Tensor
    value_radius: Tensor

    def __getitem__(self, entries: np.ndarray | slice) -> Boxes:
        return Boxes(*(part[:, entries] for part in vars(self).values()))

    @staticmethod
    def joined(groups: Sequence[Boxes]) -> Boxes:
        """Concatenate the entries of several groups."""
        return Boxes(*(torch.cat(parts, 1) for parts in zip(*(vars(group).values() for group in groups))))


Scores = tuple[Tensor, Tensor, Tensor, Tensor]  # see `scores`


def scores(query: Zonotope, boxes: Boxes, own: Boxes, bias: Tensor, prob: Tensor) -> Scores:
    """Bound each score by an interval.

    Args:
        query: A zonotope for each head and row.
        boxes: The table's entries.
        own: An entry for each row.
        bias: [head, row, entry + 1] It is added to the scores.
        prob: [row, entry + 1] How likely one of the row's words is to have a key in each entry. It weights the shares.

    Returns:
        Four tensors [head, row, entry + 1]: the centres, the part of the radii that is due to the queries' widths, the
        part that is due to the keys' widths, and each entry's share of the attention if the scores are at the centres.
    """
    score, by_query, by_key, share = (_by_box if query.constraint else _by_generators)(query, boxes, own, bias, prob)
    return score, by_query + ROUNDING * bias.abs().nan_to_num(posinf=0), by_key, share


def _by_generators(query: Zonotope, boxes: Boxes, own: Boxes, bias: Tensor, prob: Tensor) -> Scores:
    """Compute `scores` from the query's longest generators, which suits a set of queries with few dimensions.

    A query is c + sum(e g) + r, with a centre c, those generators g, noise symbols e and a remainder r. A key is k + s,
    with s within its box's radius. Then the score is c k + sum(e g k) + r k + query s. Each g k is measured from its
    mean under the shares.
    """
    # A zonotope's `radius` is its half-width in each coordinate, `slack` a further width for past rounding, and
    # `magnitude` a bound on its absolute value. `ROUNDING` is the relative error that is allowed for in one step.
    longest = query.generators.square().sum(2).topk(min(QUERY_NOISES, query.generators.shape[1]))[1]
    leading = query.generators.take_along_dim(longest[..., None], 1)
    rest = (query.radius - leading.abs().sum(1)).clamp(min=0) + query.slack + ROUNDING * query.magnitude
    products = _against(torch.cat([query.centre[:, None], leading], 1), boxes.key, own.key)
    score, moved = products[:, :, 0] + bias, products[:, :, 1:]
    share = _shares(score, prob)
    by_rest = _against(rest[:, None], boxes.key.abs(), own.key.abs())[:, :, 0]
    by_key = _against(query.magnitude[:, None], boxes.key_radius, own.key_radius)[:, :, 0]
    return score, by_rest + (moved - moved @ share[..., None]).abs_().sum(2), by_key, share


def _by_box(query: Zonotope, boxes: Boxes, own: Boxes, bias: Tensor, prob: Tensor) -> Scores:
    """Compute `scores` from a box around the query, which suits a zonotope that has a `constraint`.

    A constraint rules out most joint values of the noise symbols, so the box can be far smaller than the zonotope.

    A query is c + r, and a key is k + s, with r and s within their boxes' radii. Let m be the mean of the k under the
    shares. Then the score is c k + r (k - m) + query s, up to the shift r m.
    """
    centre, radius = query.box_around()
    size, (heads, rows) = centre.abs() + radius, own.key.shape[:2]
    score = _against(centre[:, None], boxes.key, own.key)[:, :, 0] + bias
    share = _shares(score, prob)
    keys = torch.cat([boxes.key[:, None].expand(-1, rows, -1, -1), own.key[:, :, None]], 2)
    moved = keys.sub_(share[:, :, None] @ keys).abs_() @ (radius + ROUNDING * size).view(heads, rows, -1, 1)
    radii = (part.key_radius + ROUNDING * (part.key.abs() + part.key_radius) for part in (boxes, own))
    return score, moved[..., 0], _against(size[:, None], *radii)[:, :, 0], share


def _against(vectors: Tensor, keys: Tensor, own_keys: Tensor) -> Tensor:
    """Return the dot products [head, row, vector, entry + 1] of vectors [head * row, vector, d_head] with keys."""
    vectors = vectors.unflatten(0, own_keys.shape[:2])
    products = (vectors.flatten(1, 2) @ keys.mT).unflatten(1, vectors.shape[1:3])
    return torch.cat([products, vectors @ own_keys[..., None]], 3)


def _shares(score: Tensor, prob: Tensor) -> Tensor:
    """Return the softmax of the scores [head, row, entry + 1], with each entry weighted by `prob`."""
    share = (score - score.amax(2, keepdim=True)).clamp_(min=MIN_SCORE).exp_().mul_(prob)
    return share.div_(share.sum(2, keepdim=True))
