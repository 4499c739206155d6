"""Axes for the residual stream in which the weights are sparse.

The cascade merges and bounds coordinate by coordinate, which suits a model whose variables have coordinates of their
own. Rotating the stream changes nothing that the model computes, so for a rotated model those axes are found again.
Angles survive a rotation, and two sparse vectors are at right angles unless they share a coordinate. So a vector along
one axis gives itself away by overlapping fewer others than any that it overlaps.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cachestate.models.block import Affine, Block
from cachestate.models.network import Network

FAINT = 2.0**-17  # of a vector's largest entry: a hundred times what float32 rounding leaves in a zero's place
SPARSE = 0.5  # a sparse vector has less than this share of entries that count; a dense one has nearly all
SPARSE_VECTORS = 0.1  # of all vectors make a model sparse; parts that nothing reads may be as dense as they like
SAMPLED_BLOCKS, SAMPLED_VECTORS = 3, 8  # a rotation makes every vector dense, so a few tell
SAMPLE = 64  # vectors, of which all pairs are looked at to tell whether any rotation could help
RIGHT_ANGLES = 0.1  # of those pairs; a trained model has under a hundredth
OVERLAP = 1e-4  # a smaller cosine is taken for a right angle that rounding has bent
CANDIDATES = 2048  # vectors, of which all pairs are looked at in each round of finding axes
SPANNED = 1e-2  # of a unit vector: less than this outside the axes so far would make an imprecise axis
MAX_WORK = 2e11  # multiplications, or some ten seconds, for finding the axes


@dataclass(frozen=True)
class Frame:
    network: Network  # the model in those axes
    faint: float  # weights below this share of their vector's largest are noise; 0 if all of them count
    is_own: bool  # whether the axes are those that the weights were stored in


def sparse_frame(network: Network) -> Frame:
    if (faint := _noise_level(network)) is not None:
        return Frame(network, faint, True)
    vectors = _unit_vectors(network)
    if _mostly_orthogonal(vectors) and (axes := _axes(vectors)) is not None:
        rotated = _rotated(network, axes)
        if (faint := _noise_level(rotated)) is not None:
            return Frame(rotated, faint, False)
    return Frame(network, 0.0, True)


def _directions(network: Network) -> list[Tensor]:
    """[part][vector, d_model] all that is written to the stream or read from it, but the tokens."""
    assert network.positions is not None
    found = [network.positions, network.output.weight.T]
    for block in network.blocks:
        found += [part.weight.T for part in (block.query, block.key, block.value, block.up)]
        found += [block.out.weight, block.down.weight]
    return found


def _noise_level(network: Network) -> float | None:
    """0 if the weights are sparse, FAINT if they are but for noise, and else None.

    It is judged by a few vectors of each part of a few blocks, leaving out those that are 0.
    """
    few = replace(network, blocks=network.blocks[:: len(network.blocks) // SAMPLED_BLOCKS + 1])
    parts = [part.cpu().numpy() for part in _directions(few)]
    sample = np.abs(np.vstack([part[:: len(part) // SAMPLED_VECTORS + 1] for part in parts]))
    sample = sample[sample.max(1) > 0]
    sparse = (sample > 0).mean(1) < SPARSE
    nearly_sparse = (sample > FAINT * sample.max(1, keepdims=True)).mean(1) < SPARSE
    if nearly_sparse.sum() < SPARSE_VECTORS * len(sample):
        return None
    # Noise touches all vectors but the few that the axes were made from.
    return FAINT if (nearly_sparse & ~sparse).sum() > SPARSE_VECTORS * nearly_sparse.sum() else 0.0


def _unit_vectors(network: Network) -> Tensor:
    vectors = torch.cat(_directions(network)).cpu()
    largest = vectors.abs().amax(1, keepdim=True)
    vectors = (vectors / largest)[largest[:, 0] > 0]  # first, so that no square overflows
    return vectors / vectors.norm(dim=1, keepdim=True)


def _mostly_orthogonal(vectors: Tensor) -> bool:
    """Sparse vectors mostly share no coordinate, and stay at right angles when rotated. Trained ones never are."""
    sample = vectors[:: len(vectors) // SAMPLE + 1]
    return bool(((sample @ sample.T).abs() < OVERLAP).double().mean() > RIGHT_ANGLES)


def _axes(vectors: Tensor) -> Tensor | None:
    """[d_model, axis] orthonormal, for unit vectors [vector, d_model]; None if that takes too long.

    Each round takes the vectors that overlap fewest as axes, and removes those directions from all the others.
    Then a vector with two coordinates, one of them found, has only one left.
    """
    width = vectors.shape[1]
    axes = vectors[:0]
    work = 0.0
    while len(vectors) and len(axes) < width:
        candidates = torch.nn.functional.normalize(vectors[:: len(vectors) // CANDIDATES + 1], dim=1)
        work += width * (len(candidates) ** 2 + len(vectors) * width)
        if work > MAX_WORK:
            return None
        new = candidates[_sparsest(((candidates @ candidates.T).abs() > OVERLAP).numpy())]
        axes = torch.linalg.qr(torch.cat([axes, new]).T)[0].T  # they are at right angles already, but for rounding
        vectors = vectors - vectors @ axes.T @ axes
        vectors = vectors[vectors.norm(dim=1) > SPANNED]
    return torch.linalg.qr(axes.T, mode="complete")[0]


def _sparsest(overlaps: np.ndarray) -> list[int]:
    """By `overlaps` [vector, vector]: those that overlap no more than their neighbours do, and not one another."""
    counts = overlaps.sum(1)
    fewest_nearby = np.where(overlaps, counts, len(counts)).min(1)
    chosen = []
    blocked = np.zeros(len(counts), bool)
    for vector in np.flatnonzero(counts == fewest_nearby).tolist():
        if not blocked[vector]:
            chosen.append(vector)
            blocked |= overlaps[vector]
    return chosen


def _rotated(network: Network, axes: Tensor) -> Network:
    axes = axes.to(network.device)

    def turned(vectors: Tensor) -> Tensor:
        """[..., d_model]. Digits that are only the rounding of this product are dropped, so a 0 or a 1 is exact again.

        The model's own float64 products with these vectors are rounded as much.
        """
        vectors = vectors.to(axes.dtype)
        rounding = len(axes) * torch.finfo(axes.dtype).eps * (vectors.abs() @ axes.abs())
        step = torch.exp2(rounding.clamp(min=torch.finfo(axes.dtype).tiny).log2().ceil())
        return (vectors @ axes / step).round() * step

    def reading(affine: Affine) -> Affine:
        return Affine(turned(affine.weight.T).T.contiguous(), affine.bias)

    def writing(affine: Affine) -> Affine:
        return Affine(turned(affine.weight), turned(affine.bias))

    def block(old: Block) -> Block:
        query, key, value, up = map(reading, (old.query, old.key, old.value, old.up))
        return replace(old, query=query, key=key, value=value, up=up, out=writing(old.out), down=writing(old.down))

    assert network.positions is not None
    return replace(
        network,
        tokens=turned(network.tokens),
        positions=turned(network.positions),
        blocks=tuple(map(block, network.blocks)),
        output=reading(network.output),
    )
