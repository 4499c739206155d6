"""Finding an orthonormal basis of the residual stream in which the weights are sparse.

The cascade (exact extraction by merging equal key-value caches) merges vectors and bounds errors coordinate by
coordinate. That suits a model in which each variable has its own coordinates. Rotating the residual stream does not
change what a model computes, so for a rotated model we recover those axes.

The *vectors* here are the rows or columns of weights that read or write the residual stream. A rotation preserves their
angles, and two sparse vectors are orthogonal unless they share a coordinate. Say that two vectors *overlap* if they are
not orthogonal. If v lies along one axis and w overlaps v, then w uses that axis too, and so as a rule overlaps
everything that v does. A vector is therefore taken as an axis if none that it overlaps has fewer overlaps.

*Noise* means weights that would be 0 but for rounding, as in a sparse model that was rotated and stored in float32.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cachestate.models.block import Affine, Block
from cachestate.models.network import Network

NOISE_LEVEL = 2.0**-17  # as a share of a vector's largest entry; about 100 times the noise from float32 rounding
SPARSE = 0.5  # a sparse vector has less than this share of non-zero entries; a dense one has nearly all
SPARSE_VECTORS = 0.1  # a model is sparse if at least this share of its vectors are; unused parts may be dense
SAMPLED_BLOCKS, SAMPLED_VECTORS = 3, 8  # a rotation makes every vector dense, so a small sample is enough
ANGLE_SAMPLE = 64  # vectors that are compared pairwise to tell whether any rotation could help
MIN_ORTHOGONAL = 0.1  # the share of those pairs that must be orthogonal; in a trained model under 1% are
MIN_COSINE = 1e-4  # vectors with a smaller cosine count as orthogonal, to allow for rounding
CANDIDATES = 2048  # vectors that are compared pairwise in each round of finding axes
MIN_REMAINDER = 1e-2  # a unit vector with less than this outside the known axes would give an imprecise axis
MAX_WORK = 2e11  # multiplications for finding the axes, about ten seconds


@dataclass(frozen=True)
class Basis:
    """A model expressed in the chosen basis."""

    network: Network
    noise_level: float  # weights below this share of their vector's largest are noise; 0 if the model has no noise
    is_original: bool  # whether this is the basis that the weights were stored in


def sparse_basis(network: Network) -> Basis:
    """Return the model in a basis in which its weights are sparse, or unchanged if no such basis is found."""
    if (noise_level := _noise_level(network)) is not None:
        return Basis(network, noise_level, True)
    vectors = _unit_vectors(network)
    if _often_orthogonal(vectors) and (axes := _axes(vectors)) is not None:
        rotated = _rotated(network, axes)
        if (noise_level := _noise_level(rotated)) is not None:
            return Basis(rotated, noise_level, False)
    return Basis(network, 0.0, True)


def _directions(network: Network) -> list[Tensor]:
    """Return the vectors [matrix][vector, d_model] that read or write the residual stream, except token embeddings."""
    assert network.positions is not None
    matrices = [network.positions, network.output.weight.T]  # the position embedding and the unembedding
    for block in network.blocks:  # `out` is attention's output projection, and `up` and `down` are the MLP's layers
        matrices += [part.weight.T for part in (block.query, block.key, block.value, block.up)]
        matrices += [block.out.weight, block.down.weight]
    return matrices


def _noise_level(network: Network) -> float | None:
    """Return 0 if the weights are sparse, `NOISE_LEVEL` if they are sparse apart from noise, and None if dense.

    This samples a few vectors from each matrix of a few blocks, and ignores zero vectors.
    """
    few = replace(network, blocks=network.blocks[:: len(network.blocks) // SAMPLED_BLOCKS + 1])
    parts = [part.cpu().numpy() for part in _directions(few)]
    sample = np.abs(np.vstack([part[:: len(part) // SAMPLED_VECTORS + 1] for part in parts]))
    sample = sample[sample.max(1) > 0]
    sparse = (sample > 0).mean(1) < SPARSE
    nearly_sparse = (sample > NOISE_LEVEL * sample.max(1, keepdims=True)).mean(1) < SPARSE
    if nearly_sparse.sum() < SPARSE_VECTORS * len(sample):
        return None
    # In a model with noise, nearly all of the `nearly_sparse` vectors are not `sparse`. A few still are, namely those
    # that `_axes` took as axes, so the test is on their share.
    return NOISE_LEVEL if (nearly_sparse & ~sparse).sum() > SPARSE_VECTORS * nearly_sparse.sum() else 0.0


def _unit_vectors(network: Network) -> Tensor:
    """Return the non-zero weight vectors [vector, d_model], normalised."""
    vectors = torch.cat(_directions(network)).cpu()
    largest = vectors.abs().amax(1, keepdim=True)
    vectors = (vectors / largest)[largest[:, 0] > 0]  # scaled first, so that no square overflows
    return vectors / vectors.norm(dim=1, keepdim=True)


def _often_orthogonal(vectors: Tensor) -> bool:
    """Return whether over `MIN_ORTHOGONAL` of sampled pairs are orthogonal, as they are for rotated sparse vectors."""
    sample = vectors[:: len(vectors) // ANGLE_SAMPLE + 1]
    return bool(((sample @ sample.T).abs() < MIN_COSINE).double().mean() > MIN_ORTHOGONAL)


def _axes(vectors: Tensor) -> Tensor | None:
    """Return orthonormal axes [d_model, axis] for unit vectors [vector, d_model], or None if that takes too long.

    Each round takes the vectors with the fewest overlaps as axes, and projects those directions out of all the others.
    A vector with two coordinates, one of them already found, then lies along a single axis.
    """
    width = vectors.shape[1]
    axes = vectors[:0]
    work = 0.0
    while len(vectors) and len(axes) < width:
        candidates = torch.nn.functional.normalize(vectors[:: len(vectors) // CANDIDATES + 1], dim=1)
        work += width * (len(candidates) ** 2 + len(vectors) * width)
        if work > MAX_WORK:
            return None
        new = candidates[_sparsest(((candidates @ candidates.T).abs() > MIN_COSINE).numpy())]
        axes = torch.linalg.qr(torch.cat([axes, new]).T)[0].T  # they are already orthogonal, up to rounding
        vectors = vectors - vectors @ axes.T @ axes
        vectors = vectors[vectors.norm(dim=1) > MIN_REMAINDER]
    return torch.linalg.qr(axes.T, mode="complete")[0]


def _sparsest(overlaps: np.ndarray) -> list[int]:
    """Return the indices of orthogonal vectors that each have no more `overlaps` than any vector that they overlap."""
    counts = overlaps.sum(1)
    neighbour_minimum = np.where(overlaps, counts, len(counts)).min(1)
    chosen = []
    blocked = np.zeros(len(counts), bool)
    for vector in np.flatnonzero(counts == neighbour_minimum).tolist():
        if not blocked[vector]:
            chosen.append(vector)
            blocked |= overlaps[vector]
    return chosen


def _rotated(network: Network, axes: Tensor) -> Network:
    """Return the network with its residual stream expressed in the basis `axes` [d_model, axis]."""
    axes = axes.to(network.device)

    def rotate(vectors: Tensor) -> Tensor:
        """Rotate vectors [..., d_model], and drop the digits that are rounding error, so 0 and 1 are exact again.

        The model's own float64 products with these vectors have as much rounding error.
        """
        vectors = vectors.to(axes.dtype)
        rounding = len(axes) * torch.finfo(axes.dtype).eps * (vectors.abs() @ axes.abs())
        step = torch.exp2(rounding.clamp(min=torch.finfo(axes.dtype).tiny).log2().ceil())
        return (vectors @ axes / step).round() * step

    def reading(affine: Affine) -> Affine:
        return Affine(rotate(affine.weight.T).T.contiguous(), affine.bias)

    def writing(affine: Affine) -> Affine:
        return Affine(rotate(affine.weight), rotate(affine.bias))

    def block(old: Block) -> Block:
        query, key, value, up = map(reading, (old.query, old.key, old.value, old.up))
        return replace(old, query=query, key=key, value=value, up=up, out=writing(old.out), down=writing(old.down))

    assert network.positions is not None
    return replace(
        network,
        tokens=rotate(network.tokens),  # the token embedding
        positions=rotate(network.positions),
        blocks=tuple(map(block, network.blocks)),
        output=reading(network.output),
    )
