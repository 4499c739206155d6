"""How far the output of a part can move when its input moves a little, coordinate by coordinate.

The cascade and its checker both hold sets of vectors as a few points and one radius, and both rest on these bounds.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cachestate.util.arrays import Columns, FloatArray, IntArray
from cachestate.util.jit import in_place
from cachestate.util.matrix_maxima import largest
from cachestate.util.thread_pools import SAMPLED_ROWS, product

STEEP = 4.0  # a table's neurons have weights of 1 or 2; those of a ramp are far larger
SIGNED_COORDINATES = 8  # this many are always summed with their signs...
SIGNED_WORK = 3e8  # ...and as many more as take this many multiplications
FEW_INPUTS = 8  # of a row are not 0: then a loop that passes over the others is quicker than matrix products
CHUNK_FLOATS = 2**16  # neurons times rows that stay in the processor's cache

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
        if self._is_for_loop(x):
            return self._row_by_row(x, 0)
        hidden = product(x, self.up)
        hidden += self.bias
        return product(np.maximum(hidden, 0, out=hidden), self.down)

    def carefully(self, x: FloatArray) -> FloatArray:
        """The same function, summed so that a saturated ramp gives exactly 0 or 1.

        Otherwise its two large halves leave rounding behind, which must be merged, and the bound on that grows with
        every block. So along a steep coordinate the slopes of the neurons that are on are summed first.
        """
        if not self._is_for_loop(x):
            along = x[:, self.steepness > STEEP]
            if not 0 < (along % 1).any(0).sum() <= SIGNED_COORDINATES:
                return self(x)
        return self._row_by_row(x, SIGNED_COORDINATES)

    def _is_for_loop(self, x: FloatArray) -> bool:
        return int(np.count_nonzero(x[:SAMPLED_ROWS])) <= FEW_INPUTS * min(len(x), SAMPLED_ROWS)

    def _row_by_row(self, x: FloatArray, most_steep: int) -> FloatArray:
        total = np.zeros((len(x), self.down.shape[1]))
        x, up, bias, down = map(np.ascontiguousarray, (x, self.up, self.bias, self.down))
        steep, on = np.empty(most_steep, int), np.empty(len(self.bias), int)
        sums, slope = np.zeros((2, len(self.bias))), np.zeros(total.shape[1])
        _relu_rows(x, up, bias, down, self.steepness, steep, on, sums, slope, total)
        return total

    @cached_property
    def steepness(self) -> FloatArray:
        """[in] the largest weight on each coordinate."""
        return largest(self.up).in_row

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
        signed = self._signed_coordinates(len(x), radius)
        unsigned_radius = radius.copy()
        unsigned_radius[signed] = 0
        unsigned_spread = unsigned_radius @ up_size + slack
        for first in range(0, len(x), self.chunk):
            inputs = product(x[first : first + self.chunk], self.up) + self.bias  # [row, neuron]
            on = inputs > spread
            inputs += spread
            moves = np.where(on, unsigned_spread, np.minimum(np.maximum(inputs, 0), spread))
            error = product(moves, down_size)
            for coordinate in signed:
                error += radius[coordinate] * np.abs(product(on * self.up[coordinate], self.down))
            worst = np.maximum(worst, error.max(0))
        return worst

    def drift_in_place(self, x: FloatArray, radius: FloatArray, inputs: IntArray, outputs: IntArray) -> FloatArray:
        """[pair] how far x[input] + output moves, for coordinates that are both read and written.

        That is how a variable is erased, so that its coordinate can be used again, and its error must go with it.
        A neuron moves by t times what its input does, with t = 1 if it stays on, and from 0 to 1 if it may turn on
        or off. So the coordinate's own error is multiplied by 1 + sum_n t_n up[input, n] down[n, output].
        """
        down = self.down[:, outputs]
        writing = (down != 0).any(1)
        up, bias, down = self.up[:, writing], self.bias[writing], down[writing]
        spread = radius @ np.abs(up)  # [neuron]
        own_weight, own_radius = up[inputs].T, radius[inputs]  # [neuron, pair] and [pair]
        loop = own_weight * down
        by_others = np.maximum(spread[:, None] - own_radius * np.abs(own_weight), 0) * np.abs(down)
        worst = np.zeros(len(inputs))
        for first in range(0, len(x), self.chunk):
            before = product(x[first : first + self.chunk], up) + bias  # [row, neuron]
            on, off = before > spread, before < -spread
            unsure = 1.0 * ~(on | off)
            factor = 1 + (1.0 * on) @ loop
            lowest, highest = factor + unsure @ np.minimum(loop, 0), factor + unsure @ np.maximum(loop, 0)
            error = own_radius * np.maximum(-lowest, highest) + (1.0 * ~off) @ by_others
            worst = np.maximum(worst, error.max(0))
        return worst

    def _signed_coordinates(self, rows: int, radius: FloatArray) -> np.ndarray:
        """The steep coordinates first, then those that pull most. Any choice is sound."""
        steepness = self.steepness
        steep = (steepness > STEEP) & (radius > 0)
        if steepness.max(initial=0) <= STEEP:
            return steep.nonzero()[0]
        pull = radius * steepness
        order = np.lexsort((-pull, ~steep))
        affordable = int(SIGNED_WORK / max(rows * self.down.size, 1))
        return order[pull[order] > 0][: max(affordable, min(steep.sum(), SIGNED_COORDINATES))]


@in_place
def _relu_rows(
    x: FloatArray, up: FloatArray, bias: FloatArray, down: FloatArray, steepness: FloatArray,
    steep: Columns, on: Columns, sums: FloatArray, slope: FloatArray, total: FloatArray,
) -> None:  # fmt: skip
    """Fills `total`, passing over inputs that are 0 and neurons that are off.

    As many steep inputs as `steep` has room for are summed apart. Whole numbers need not be: they are summed exactly.
    """
    for row in range(len(x)):
        for neuron in range(len(bias)):
            sums[0, neuron] = 0  # from the other inputs...
            sums[1, neuron] = 0  # ...and from the steep ones
        n_steep = 0
        for place in range(x.shape[1]):
            given = x[row, place]
            if given != 0:
                is_apart = n_steep < len(steep) and steepness[place] > STEEP and given != np.floor(given)
                if is_apart:
                    steep[n_steep] = place
                    n_steep += 1
                part = 1 if is_apart else 0
                for neuron in range(len(bias)):
                    sums[part, neuron] += given * up[place, neuron]
        n_on = 0
        for neuron in range(len(bias)):
            sums[0, neuron] += bias[neuron]
            if not sums[0, neuron] + sums[1, neuron] <= 0:  # a NaN stays on, and shows
                on[n_on] = neuron
                n_on += 1
        for part in range(n_steep + 1):  # the other inputs, and then each steep one
            for number in range(n_on):
                neuron = on[number]
                weight = up[steep[part - 1], neuron] if part else sums[0, neuron]
                for out in range(len(slope)):
                    slope[out] += weight * down[neuron, out]
            for out in range(len(slope)):
                total[row, out] += x[row, steep[part - 1]] * slope[out] if part else slope[out]
                slope[out] = 0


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
