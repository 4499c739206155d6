"""How far the output of a part can move when its input moves a little, coordinate by coordinate.

The cascade and its checker both hold sets of vectors as a few points and one radius, and both rest on these bounds.
"""

from dataclasses import dataclass

import numpy as np

from cachestate.base.arrays import FloatArray
from cachestate.base.pools import product

STEEP = 4.0  # a table's neurons have weights of 1 or 2; those of a ramp are far larger
SIGNED_COORDINATES = 8  # this many are always summed with their signs...
SIGNED_WORK = 3e8  # ...and as many more as take this many multiplications
CHUNK_FLOATS = 2**19  # neurons times rows that stay in the processor's cache

# A score that is a sum of products is rounded by about this share of the products' sizes. That is usually nothing,
# but it decides which of two keys wins once scores near 1e15.
SCORE_ROUNDING = 2.0**-50
LEAST_FLOAT = float(np.finfo(float).tiny)  # stands in for a weight that underflowed to 0
MAX_SKEW = 300.0  # exp(2 * skew) must not overflow, nor lift a weight that underflowed back into view


@dataclass(frozen=True)
class Relu:
    """x -> relu(x @ up + bias) @ down"""

    up: FloatArray  # [in, neuron]
    bias: FloatArray  # [neuron]
    down: FloatArray  # [neuron, out]

    @property
    def chunk(self) -> int:
        """How many rows to take at once."""
        return max(CHUNK_FLOATS // max(len(self.bias), 1), 64)

    def __call__(self, x: FloatArray) -> FloatArray:
        hidden = product(x, self.up)
        hidden += self.bias
        return product(np.maximum(hidden, 0, out=hidden), self.down)

    def crude_drift(self, radius: FloatArray, slack: FloatArray | float = 0.0) -> FloatArray:
        """[out] as `drift`, for any input at all, since |relu(a) - relu(b)| <= |a - b|."""
        return (radius @ np.abs(self.up) + slack) @ np.abs(self.down)

    def drift(self, x: FloatArray, radius: FloatArray, slack: FloatArray | float = 0.0) -> FloatArray:
        """[out] how far the output moves if any row of `x` [row, in] moves by `radius`, and each neuron by `slack`.

        A neuron whose input is z, give or take s, moves by at most min(max(z + s, 0), s). One with z > s stays on,
        and so is linear. Along the coordinates that steep neurons read, those are summed with their signs before
        the absolute value is taken: that is how the two halves of a saturated ramp cancel.
        """
        up_size, down_size = np.abs(self.up), np.abs(self.down)
        spread = radius @ up_size + slack  # [neuron]
        worst = np.zeros(self.down.shape[1])
        if not spread.any():
            return worst
        signed = self._signed_coordinates(len(x), radius, up_size.max(1, initial=0))
        unsigned_radius = radius.copy()
        unsigned_radius[signed] = 0
        unsigned_spread = unsigned_radius @ up_size + slack
        for first in range(0, len(x), self.chunk):
            inputs = product(x[first : first + self.chunk], self.up) + self.bias  # [row, neuron]
            on = inputs > spread
            moves = np.where(on, unsigned_spread, np.clip(inputs + spread, 0, spread))
            error = product(moves, down_size)
            for coordinate in signed:
                error += radius[coordinate] * np.abs(product(on * self.up[coordinate], self.down))
            worst = np.maximum(worst, error.max(0))
        return worst

    def _signed_coordinates(self, rows: int, radius: FloatArray, steepness: FloatArray) -> np.ndarray:
        """The steep coordinates first, then those that pull most. Any choice is sound."""
        steep = (steepness > STEEP) & (radius > 0)
        if steepness.max(initial=0) <= STEEP:
            return steep.nonzero()[0]
        pull = radius * steepness
        order = np.lexsort((-pull, ~steep))
        affordable = int(SIGNED_WORK / max(rows * self.down.size, 1))
        return order[pull[order] > 0][: max(affordable, min(steep.sum(), SIGNED_COORDINATES))]


def score_drift(query_size: FloatArray, query_error: FloatArray, key_size: FloatArray, key_error: FloatArray) -> float:
    """How far q . k moves, for sizes [vector, d_head] that are absolute values and errors [d_head].

    |(q + a) . (k + b) - q . k| <= |q| . |b| + |a| . |k| + |a| . |b|
    """
    by_keys = (query_size @ key_error).max(initial=0)
    by_queries = (key_size @ query_error).max(initial=0)
    return float(by_keys + by_queries + query_error @ key_error)


def mean_drift(skew: float, deviation: FloatArray) -> FloatArray:
    """[value] how far a softmax's mean moves if each score moves by `skew`, beyond a shift common to all.

    `deviation` bounds sum_j p_j |v_j - mean|. The weights p_j are multiplied by factors r_j within exp(+-skew), and
    for any constant c the mean moves by sum_j p_j (r_j - c) (v_j - mean) / sum_j p_j r_j. With c = cosh(skew), that
    is at most sinh(skew) * exp(skew) * deviation = (exp(2 * skew) - 1) / 2 * deviation.
    """
    if not skew <= MAX_SKEW:
        return np.full(len(deviation), np.inf)
    return np.expm1(2 * skew) / 2 * deviation
