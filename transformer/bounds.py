"""Sound bounds on the parts of a block. The certifier searches with them, and the checker relies on them.

A set of vectors is a zonotope: `centre + noise @ generators` for all noise in [-1, 1]. Linear maps are exact,
and each nonlinear step is replaced by a line plus new generators for its error. Arithmetic is float64, and its
rounding is not bounded.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from cachestate.transformer.block import ACTIVATIONS, Affine, Norm
from cachestate.transformer.network import Network

Floats = NDArray[np.float64]
GRID = np.linspace(0, 1, 17)[:, None]


class TooWide(Exception):
    """The set may come so close to 0 that a normalisation cannot be bounded."""


@dataclass(frozen=True)
class Zonotope:
    centre: Floats  # [dimension]
    generators: Floats  # [noise, dimension]; later sets keep the noise of earlier ones, in front

    @property
    def radius(self) -> Floats:
        return np.abs(self.generators).sum(0)

    def mapped(self, affine: Affine) -> "Zonotope":
        weight = affine.weight.numpy()
        return Zonotope(self.centre @ weight + affine.bias.numpy(), self.generators @ weight)

    def __add__(self, other: "Zonotope") -> "Zonotope":
        fewer, more = sorted((self.generators, other.generators), key=len)
        return Zonotope(self.centre + other.centre, np.vstack([more[: len(fewer)] + fewer, more[len(fewer) :]]))


def _length(x: Zonotope, norm: Norm) -> tuple[Zonotope, Zonotope]:
    """What a normalisation divides, and what it divides by. That is linear along the centre, and convex across it."""
    if norm.kind and norm.kind.startswith("LN"):
        x = Zonotope(x.centre - x.centre.mean(), x.generators - x.generators.mean(1, keepdims=True))
    root = len(x.centre) ** 0.5
    centre, generators = np.append(x.centre / root, norm.eps**0.5), np.pad(x.generators / root, [(0, 0), (0, 1)])
    size = np.linalg.norm(centre)
    along = generators @ centre / max(size, 1e-300)
    if not (least := size - np.abs(along).sum()) > 0.01 * size:
        raise TooWide
    across = generators - np.outer(along, centre / size)
    if len(across) <= 256:
        square = np.abs(across @ across.T).sum()
    else:  # by Cauchy and Schwarz
        lengths = np.linalg.norm(across, axis=1) + 1e-300
        square = lengths.sum() * np.linalg.eigvalsh(across.T @ (across / lengths[:, None]))[-1]
    excess = ((least**2 + square) ** 0.5 - least) / 2
    return x, Zonotope(np.array([size + excess]), np.append(along, excess)[:, None])


def _scale_and_shift(norm: Norm) -> tuple[Floats | float, Floats | float]:
    return 1.0 if norm.weight is None else norm.weight.numpy(), 0.0 if norm.bias is None else norm.bias.numpy()


def normalised(x: Zonotope, norm: Norm) -> Zonotope:
    if norm.kind is None:
        return x
    x, length = _length(x, norm)
    low, high = length.centre[0] - length.radius[0], length.centre[0] + length.radius[0]
    least, most = 2 / (low * high) ** 0.5, 1 / low + 1 / high  # the range of 1 / n + n / (low * high)
    middle = (least + most) / 2 - length.centre[0] / (low * high)
    slopes = np.append(-length.generators[:, 0] / (low * high), (most - least) / 2)
    linear = np.outer(slopes, x.centre)
    linear[: len(x.generators)] += middle * x.generators
    scale, shift = _scale_and_shift(norm)
    return Zonotope(x.centre * middle * scale + shift, np.vstack([linear, np.abs(slopes).sum() * x.generators]) * scale)


def curvature(distance: Floats) -> Floats:
    """A bound on the second derivative of GELU and SiLU at that distance from 0 and beyond."""
    return 0.85 * np.exp(-0.8 * np.maximum(distance - 1.5, 0))


def activated(x: Zonotope, name: str) -> tuple[Zonotope, Floats]:
    """The secant of each neuron, and a bound on its distance from the neuron."""
    radius = x.radius
    points = np.vstack([x.centre - radius + 2 * radius * GRID, np.clip(0, x.centre - radius, x.centre + radius)])
    values = ACTIVATIONS[name](torch.from_numpy(points)).numpy()
    slope = np.clip((values[-2] - values[0]) / np.maximum(2 * radius, 1e-300), -2, 2)
    gaps, step = values - slope * points, 2 * radius / (len(GRID) - 1)
    sag = 0 if name == "relu" else curvature(np.abs(points) - step) * step**2 / 8  # between the points
    low, high = (gaps - sag).min(0), (gaps + sag).max(0)
    return Zonotope(slope * x.centre + (low + high) / 2, slope * x.generators), (high - low) / 2


def lower_forms(network: Network, own: Floats, reads: Zonotope, conditions: Floats) -> tuple[Floats, Floats, float]:
    """For a one-block model whose last position holds `own` and whose heads read a vector in `reads`.

    Gives `floor` [condition], `slopes` [noise of reads, condition] and `divisor`, such that wherever
    `floor + noise @ slopes` is positive, the condition is at least that over the divisor.
    """
    block, config, kept = network.blocks[0], network.config, len(reads.generators)
    before = Zonotope(own, np.zeros((kept, len(own))))
    middle = before + reads.mapped(block.out)
    inner = normalised(before if config.parallel_attn_mlp else middle, block.norm2)
    hidden, error = activated(inner.mapped(block.gate or block.up), config.act_fn)
    if block.gate:
        up = inner.mapped(block.up)
        error = error * np.abs(up.centre) + (hidden.radius + error) * up.radius
        hidden = Zonotope(hidden.centre * up.centre, hidden.generators * up.centre + up.generators * hidden.centre)
    x = middle + hidden.mapped(block.down)
    x = Zonotope(x.centre, np.vstack([x.generators, error[:, None] * block.down.weight.numpy()]))

    weight, bias = network.output.weight.numpy() @ conditions.T, network.output.bias.numpy() @ conditions.T
    length = Zonotope(np.ones(1), np.zeros((0, 1)))
    if network.norm.kind is not None:  # multiplying a condition by the length keeps its sign, and makes it linear
        (x, length), (scale, shift) = _length(x, network.norm), _scale_and_shift(network.norm)
        weight, bias = (weight.T * scale).T, bias + (weight.T * shift).sum(1)
    forms = Zonotope(x.centre @ weight, x.generators @ weight) + Zonotope(
        length.centre * bias, length.generators * bias
    )
    floor = forms.centre - np.abs(forms.generators[kept:]).sum(0)
    return floor, forms.generators[:kept], float(length.centre[0] + length.radius[0])


@dataclass(frozen=True)
class Box:
    """What the heads read, in coordinates along orthonormal axes of each head's own values."""

    axes: Floats  # [head, axis, d_head]
    low: Floats  # [head * axis]
    high: Floats
    cut: NDArray[np.bool_]  # [head * axis] where it is narrower than the reads themselves

    @staticmethod
    def frame(leading: Floats) -> Floats:
        """Orthonormal axes that begin along the given directions [head, direction, d_head]."""
        return np.linalg.qr(leading.swapaxes(1, 2), mode="complete")[0].swapaxes(1, 2)

    def halves(self, axis: int) -> list["Box"]:
        chosen, middle = np.arange(len(self.low)) == axis, (self.low + self.high) / 2
        ends = (self.low, np.where(chosen, middle, self.high)), (np.where(chosen, middle, self.low), self.high)
        return [Box(self.axes, low, high, self.cut | chosen) for low, high in ends]

    def within(self, highest: "Highest") -> "Box | None":
        """Shrunk to the reads that `highest` ranges over; None if there are none."""
        heads, size, _ = self.axes.shape
        ends = highest(np.broadcast_to(np.vstack([np.eye(size), -np.eye(size)]), (heads, 2 * size, size)))
        low, high = np.maximum(self.low, -ends[:, size:].ravel()), np.minimum(self.high, ends[:, :size].ravel())
        return Box(self.axes, low, high, self.cut) if (low <= high).all() else None


Highest = Callable[[Floats], Floats]  # directions [head, direction, axis] to a bound on each head's read along each


def least_margin(network: Network, own: Floats, box: Box, conditions: Floats, highest: Highest) -> float:
    """If positive, a lower bound on all conditions over the reads that lie in the box."""
    heads, size, _ = box.axes.shape
    middle, half = (box.low + box.high) / 2, (box.high - box.low) / 2
    axes = np.einsum("hg,had->hagd", np.eye(heads), box.axes).reshape(heads * size, -1)
    try:
        floor, slopes, divisor = lower_forms(network, own, Zonotope(middle @ axes, half[:, None] * axes), conditions)
    except TooWide:
        return -np.inf
    least = floor - np.abs(slopes).sum(0)
    if (weak := (least <= 0) & (floor > 0)).any():  # no word is at a corner of the box: ask the words themselves
        pull = (slopes[:, weak] / np.maximum(half, 1e-300)[:, None] * ~box.cut[:, None]).T
        lowest = -highest(-pull.reshape(-1, heads, size).swapaxes(0, 1)).sum(0) - pull @ middle
        least[weak] = floor[weak] - np.abs(slopes[box.cut][:, weak]).sum(0) + lowest
    return float(least.min(initial=np.inf)) / divisor


def relu_error(
    x: Floats,
    radius: Floats,
    up: Floats,
    bias: Floats,
    down: Floats,
    slack: Floats | float = 0,
    times: Callable = np.matmul,
) -> Floats:
    """[d_model] how far a ReLU MLP's output can move if any row of `x` moves by `radius`, and its neurons by `slack`.

    Along the few coordinates that steep neurons read, the neurons that stay on are summed with their signs.
    That is how the two halves of a saturated ramp cancel.
    """
    spread = radius @ np.abs(up) + slack
    if not spread.any():
        return np.zeros(down.shape[1])
    steep = (radius > 0) & (np.abs(up).max(1) > 4)
    steep &= steep.sum() <= 8
    before = times(x, up) + bias
    on = before > spread
    loose = np.where(on, (radius * ~steep) @ np.abs(up) + slack, (before + spread > 0) * spread)
    error = times(loose, np.abs(down))
    for coordinate in steep.nonzero()[0]:
        error += radius[coordinate] * np.abs(times(on * up[coordinate], down))
    return error.max(0, initial=0)


def position_table(network: Network, prompt: list[int], symbols: list[int], length: int) -> tuple[Floats, ...]:
    """In the first block, all depends on token and position alone. A prompt token fills every column of its row.

    Gives residuals [position, symbol, d_model], then queries, keys and values [head, position, symbol, d_head].
    """
    block, tokens = network.blocks[0], torch.tensor([[token] * len(symbols) for token in prompt] + [symbols] * length)
    positions = torch.arange(len(tokens))
    x = network.embed(tokens.T, positions)
    q, k, v = block.project(x, positions)
    parts = q / block.d_head**0.5, *(part.repeat_interleave(block.heads // block.kv_heads, 1) for part in (k, v))
    return x.transpose(0, 1).numpy(), *(part.permute(1, 2, 0, 3).numpy() for part in parts)
