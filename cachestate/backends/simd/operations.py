"""Code generators for the operations of a forward pass: activations, norms, matrix products and rotary embeddings.

These functions compute nothing themselves. They emit SIMD instructions into a `Code`, which is compiled later. A
`Vector` holds one number for each of several input sequences, one sequence per lane, so no operation mixes lanes.
`Vectors` is an array of those, `Floats` an array of scalars that all lanes share, and `Index` an integer that is known
only at run time. An array's `at(i)` is the array that starts at its element i. A *tile* is a run of consecutive indices
that is unrolled.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from torch import Tensor

from cachestate.models.block import Affine
from cachestate.util.vector_code import Code, Floats, Index, Vector, Vectors

# The argument of exp is clamped to plus or minus this. exp(-60) is negligible beside 1, yet large enough that products
# with it are not subnormal numbers, which would be slow.
EXP_RANGE = 60.0
# Adding this to a float32 rounds it to an integer k, and leaves k + 127 in the sum's low bits. `low_bits_as_exponent`
# shifts those into the exponent field, which gives 2^k.
ROUNDER = 1.5 * 2**23 + 127
LN2_HIGH = 355 / 512  # the leading bits of ln 2; so few that its multiples are exact
EXP_SERIES = [1 / math.factorial(power) for power in range(7)]  # of exp(r); within 1.7e-7 for |r| <= ln(2) / 2
# Abramowitz and Stegun, 7.1.26: erfc(x) = t (a1 + a2 t + ...) exp(-x^2) within 1.5e-7, where t = 1 / (1 + p x).
ERFC_P, ERFC_SERIES = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
GELU_CUBIC = 0.044715  # the cubic coefficient in the tanh approximation of GELU
UNROLLED = 8  # terms of a sum in each iteration of its loop
PARTIAL_SUMS = 2  # independent accumulators, since an addition waits for the previous one into the same sum


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    total = x.code.vector(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x: Vector) -> Vector:
    """Compute exp(x) for x up to `EXP_RANGE`, as 2^k exp(r), where k is the integer nearest to x / ln 2."""
    x = x.at_least(-EXP_RANGE)
    rounded = x * math.log2(math.e) + ROUNDER
    k = rounded - ROUNDER
    r = x - k * LN2_HIGH - k * (math.log(2) - LN2_HIGH)
    return _polynomial(r, EXP_SERIES) * rounded.low_bits_as_exponent()


def _one_plus_exp(x: Vector) -> Vector:
    return exp(x.at_most(EXP_RANGE)) + 1


def _gelu(x: Vector) -> Vector:
    """Compute x Phi(x) = max(x, 0) - |x| erfc(|x| / sqrt 2) / 2."""
    t = 1 / (abs(x) * (ERFC_P / math.sqrt(2)) + 1)
    half_erfc = t * _polynomial(t, [term / 2 for term in ERFC_SERIES]) * exp(x * x * -0.5)
    return x.at_least(0) - abs(x) * half_erfc


def _gelu_tanh(x: Vector) -> Vector:
    """Compute the tanh approximation of GELU, using (1 + tanh u) / 2 = 1 / (1 + exp(-2 u))."""
    slope = -2 * math.sqrt(2 / math.pi)
    return x / _one_plus_exp(x * (x * x * (slope * GELU_CUBIC) + slope))


ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "relu": lambda x: x.at_least(0),
    "gelu": _gelu,
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "silu": lambda x: x / _one_plus_exp(x * -1),
    "tanh": lambda x: 2 / _one_plus_exp(x * -2) - 1,
}


def tiled(code: Code, count: int, tile: int, body: Callable[[Index, int], None]) -> None:
    """Emit `body(first, size)` for the indices below `count`: a loop over whole tiles, and then the remainder."""
    whole, rest = divmod(count, tile)
    if whole:
        with code.loop(0, whole) as number:
            body(number * tile, tile)
    if rest:
        body(code.index(whole * tile), rest)


def total(code: Code, count: int, term: Callable[[Index], Vector]) -> Vector:
    """Emit the sum of `term(i)` for i below `count`, and return it."""
    sums = [code.variable(0) for _ in range(PARTIAL_SUMS)]

    def add(first: Index, size: int) -> None:
        for offset in range(size):
            sums[offset % PARTIAL_SUMS].value += term(first + offset)

    tiled(code, count, UNROLLED, add)
    return reduce(operator.add, (running.value for running in sums))


def normalise(code: Code, kind: str | None, x: Vectors, y: Vectors, width: int, weights: Floats) -> None:
    """Emit y = LayerNorm(x) or RMSNorm(x), or a plain copy if `kind` is None.

    `weights` holds the gains, then the biases, and then epsilon. `y` may be `x`.
    """
    if kind is None:
        with code.loop(0, width) as i:
            y[i] = x[i]
        return
    mean = code.vector(0) if kind.startswith("RMS") else total(code, width, x.__getitem__) * (1 / width)
    variance = total(code, width, lambda i: (x[i] - mean) * (x[i] - mean)) * (1 / width)
    scale = 1 / (variance + weights[2 * width]).sqrt()
    with code.loop(0, width) as i:
        y[i] = (x[i] - mean) * scale * weights[i] + weights[i + width]


def packed(affine: Affine, tile: int) -> np.ndarray:
    """Flatten an affine map for `multiply`: for each tile of outputs, their biases and then their weights."""
    table = np.vstack([as_floats(affine.bias), as_floats(affine.weight)])
    tiles = [table[:, first : first + tile].ravel() for first in range(0, table.shape[1], tile)]
    return np.concatenate([table[:0, :0].ravel(), *tiles])


def as_floats(values: Tensor) -> np.ndarray:
    """Return a tensor as a contiguous float32 array."""
    return values.float().contiguous().numpy()


def multiply(
    code: Code, x: Vectors, y: Vectors, shape: tuple[int, int], weights: Floats, tile: int, adds: bool = False
) -> None:
    """Emit y = x W + b, or y += x W + b if `adds`. `shape` is that of W, and `weights` comes from `packed`.

    The sums for one tile of outputs stay in registers during one pass over x.
    """
    inputs, outputs = shape

    def one_tile(first: Index, size: int) -> None:
        tile_weights = weights.at(first * (inputs + 1))
        sums = [code.variable(tile_weights[column]) for column in range(size)]
        with code.loop(0, inputs) as i:
            entry, row = x[i], tile_weights.at((i + 1) * size)
            for column, running in enumerate(sums):
                running.value += entry * row[column]
        for column, running in enumerate(sums):
            y[first + column] = running.value + y[first + column] if adds else running.value

    tiled(code, outputs, tile, one_tile)


def activate(code: Code, name: str, x: Vectors, width: int, factors: Vectors | None = None) -> None:
    """Emit the named activation on x, in place. For a gated MLP, the result is multiplied by `factors`."""
    with code.loop(0, width) as i:
        value = ACTIVATIONS[name](x[i])
        x[i] = value if factors is None else value * factors[i]


def rotate(code: Code, x: Vectors, heads: int, d_head: int, pairs: int, adjacent: bool, rotations: Floats) -> None:
    """Emit the rotary position embedding of each head's query or key in x, in place.

    `rotations` holds a cosine and a sine for each pair of coordinates. Pair i is coordinates 2i and 2i + 1 if
    `adjacent`, and otherwise i and i + `pairs`.
    """
    with code.loop(0, heads) as head, code.loop(0, pairs) as pair:
        vector = x.at(head * d_head)
        first, second = (pair * 2, pair * 2 + 1) if adjacent else (pair, pair + pairs)
        a, b, cosine, sine = vector[first], vector[second], rotations[pair * 2], rotations[pair * 2 + 1]
        vector[first] = a * cosine - b * sine
        vector[second] = a * sine + b * cosine
