"""Axes for the residual stream in which the weights are sparse.

The cascade merges and bounds coordinate by coordinate, which suits a model whose variables have coordinates of their
own. Rotating the stream changes nothing that the model computes, so for a rotated model those axes are found again,
by varimax: the rotation that makes the fourth powers of the weights largest.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cachestate.transformer.block import Affine, Block
from cachestate.transformer.network import Network

FAINT = 2.0**-17  # of a vector's largest entry: a hundred times what float32 rounding leaves in a zero's place
SPARSE = 0.5  # sparse weights have less than this share of entries that count; dense ones have nearly all
SAMPLE = 64  # vectors, of which all pairs are looked at to tell whether any rotation could help
MAX_WIDTH = 1024  # each round of varimax takes the cube of the width
ROUNDS = 400  # at most; either stage ends sooner once the axes stand still
CLEAR = 1e-2  # of a unit vector: after varimax, smaller entries are taken to be zeros that it has not quite reached


@dataclass(frozen=True)
class Frame:
    network: Network  # the model in those axes
    faint: float  # weights below this share of their vector's largest are noise; 0 if all of them count
    is_own: bool  # whether the axes are those that the weights were stored in


def sparse_frame(network: Network) -> Frame:
    if _is_sparse(network, 0.0):
        return Frame(network, 0.0, True)
    if _is_sparse(network, FAINT):
        return Frame(network, FAINT, True)
    vectors = _unit_vectors(network)
    if vectors.shape[1] <= MAX_WIDTH and _mostly_orthogonal(vectors):
        rotated = _rotated(network, _varimax(vectors))
        for faint in 0.0, FAINT:
            if _is_sparse(rotated, faint):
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


def _is_sparse(network: Network, faint: float) -> bool:
    """Judged by a few vectors of each part, leaving out those that are 0."""
    sample = torch.cat([part[:: len(part) // SAMPLE + 1] for part in _directions(network)]).abs().cpu().numpy()
    loud = (sample > faint * sample.max(1, keepdims=True)).mean(1)
    return not loud.any() or np.median(loud[loud > 0]) < SPARSE


def _unit_vectors(network: Network) -> Tensor:
    vectors = torch.cat(_directions(network)).cpu()
    largest = vectors.abs().amax(1, keepdim=True)
    vectors = (vectors / largest)[largest[:, 0] > 0]  # first, so that no square overflows
    return vectors / vectors.norm(dim=1, keepdim=True)


def _mostly_orthogonal(vectors: Tensor) -> bool:
    """Sparse vectors mostly share no coordinate, and stay at right angles when rotated. Trained ones never are."""
    sample = vectors[:: len(vectors) // SAMPLE + 1]
    return bool(((sample @ sample.T).abs() < FAINT).double().mean() > 0.1)


def _varimax(vectors: Tensor) -> Tensor:
    """[d_model, axis] orthonormal."""
    axes = torch.eye(vectors.shape[1], dtype=vectors.dtype)
    # Cubes favour the large entries, and find the axes roughly. Dropping the small entries then finds them exactly.
    stages = (lambda entries: entries**3, 1e-6), (lambda entries: entries * (entries.abs() > CLEAR), 1e-15)
    for sharpened, still in stages:
        entries = vectors @ axes
        for _ in range(ROUNDS):
            left, _, right = torch.linalg.svd(vectors.T @ sharpened(entries))
            axes = left @ right  # the rotation that takes the vectors nearest to their sharpened selves
            before, entries = entries, vectors @ axes
            if (entries - before).abs().median() < still / 10 and (entries - before).abs().mean() < still:
                break
    return axes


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
