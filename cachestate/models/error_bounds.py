"""Bound how far the outputs of a ReLU MLP and of attention can move when their inputs are perturbed.

An input is a set of points, each of which may be off by up to a `radius` in each coordinate. *Drift* is the name here
for the resulting bound on the change of an output. These bounds are used by the cascade, an extraction method that
merges nearly equal vectors in a model's key-value caches, and by the code that checks its proofs. Both carry the error
of the merges through to the logits. docs/derivations.md derives the bounds.

A *compiled model* is one whose weights were built from a program in the RASP language. It makes step functions from
*ramps*: relu(k x) - relu(k x - 1) with a large k. A ramp is *saturated* where it is 0 or 1, and an input coordinate is
*steep* if some neuron reads it with a weight above `STEEP_WEIGHT`. A neuron's *slope* along an input coordinate is its
weight from that coordinate times its output weights.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cachestate.util.arrays import Columns, FloatArray, IntArray  # `Columns` is an array of indices
from cachestate.util.jit import in_place  # compiles, with numba, a loop that fills the arrays it is given
from cachestate.util.matrix_maxima import largest
from cachestate.util.thread_pools import SAMPLED_ROWS, product  # `product` multiplies matrices

STEEP_WEIGHT = 4.0  # a compiled model's other neurons have weights of 1 or 2; a ramp's are far larger
# An input coordinate is *signed* if the active neurons' slopes along it are summed first, so that opposite ones cancel.
SIGNED_COORDINATES = 8  # up to this many steep coordinates are signed, whatever it costs
SIGNED_WORK = 3e8  # the multiplications that may be spent on further signed coordinates
SPARSE_INPUTS = 8  # with at most this many nonzeros per row, a loop that skips zeros beats matrix products
CHUNK_FLOATS = 2**16  # the number of activations (rows times neurons) that fit in the CPU cache

# An attention score, a sum of products, is rounded by about this fraction of the products' magnitudes. That is usually
# negligible, but it decides which of two keys wins once scores approach 1e15.
SCORE_ROUNDING = 2.0**-50
SMALLEST_FLOAT = float(np.finfo(float).tiny)  # an upper bound on an attention weight that underflowed to 0
# The *skew* is the most that any attention score moves. exp(2 * skew) must not overflow, nor make a weight that
# underflowed significant again.
MAX_SKEW = 300.0


@dataclass(frozen=True)
class Relu:
    """The MLP x -> relu(x @ up + bias) @ down, on rows [row, in]."""

    up: FloatArray  # [in, neuron]
    bias: FloatArray  # [neuron]
    down: FloatArray  # [neuron, out]

    @property
    def chunk(self) -> int:
        """The number of rows to process at once."""
        return max(CHUNK_FLOATS // max(len(self.bias), 1), 64)

    def __call__(self, x: FloatArray) -> FloatArray:
        if self._is_sparse(x):
            return self._row_by_row(x, 0)
        hidden = product(x, self.up)
        hidden += self.bias
        return product(np.maximum(hidden, 0, out=hidden), self.down)

    def evaluate_stably(self, x: FloatArray) -> FloatArray:
        """Evaluate the MLP with its sums ordered so that a saturated ramp gives exactly 0 or 1.

        Otherwise the ramp's two large terms leave a rounding error. The cascade would have to merge vectors that
        differ only by that error, and the drift from such a merge grows with every block. So along a steep coordinate
        the slopes of the active neurons are summed first, and only then multiplied by the input. That is skipped for
        dense rows in which no steep coordinate, or more than `SIGNED_COORDINATES` of them, has a non-integer value.
        """
        if not self._is_sparse(x):
            steep_inputs = x[:, self.steepness > STEEP_WEIGHT]
            if not 0 < (steep_inputs % 1).any(0).sum() <= SIGNED_COORDINATES:
                return self(x)
        return self._row_by_row(x, SIGNED_COORDINATES)

    def _is_sparse(self, x: FloatArray) -> bool:
        """Return whether the first `SAMPLED_ROWS` rows are so sparse that `_relu_rows` beats matrix products."""
        return int(np.count_nonzero(x[:SAMPLED_ROWS])) <= SPARSE_INPUTS * min(len(x), SAMPLED_ROWS)

    def _row_by_row(self, x: FloatArray, max_steep: int) -> FloatArray:
        """Evaluate the MLP with `_relu_rows`, summing up to `max_steep` steep inputs of a row separately."""
        total = np.zeros((len(x), self.down.shape[1]))
        x, up, bias, down = map(np.ascontiguousarray, (x, self.up, self.bias, self.down))
        steep, on = np.empty(max_steep, int), np.empty(len(self.bias), int)
        sums, slope = np.zeros((2, len(self.bias))), np.zeros(total.shape[1])
        _relu_rows(x, up, bias, down, self.steepness, steep, on, sums, slope, total)
        return total

    @cached_property
    def steepness(self) -> FloatArray:
        """The largest absolute weight [in] with which a neuron reads each input coordinate."""
        return largest(self.up).in_row

    def crude_drift(self, radius: FloatArray, extra_error: FloatArray | float = 0.0) -> FloatArray:
        """Return a bound [out] like `drift` that holds at every input, since |relu(a) - relu(b)| <= |a - b|."""
        return (radius @ np.abs(self.up) + extra_error) @ np.abs(self.down)

    def drift(self, x: FloatArray, radius: FloatArray, extra_error: FloatArray | float = 0.0) -> FloatArray:
        """Bound the change [out] of the output when any row of `x` [row, in] moves by up to `radius` [in].

        Each neuron's pre-activation may also move by `extra_error`. A neuron whose pre-activation is z +- s (its
        `spread`) moves by at most min(max(z + s, 0), s). One with z > s stays active, and so is linear. Along signed
        coordinates, the slopes of such neurons are summed before the absolute value is taken, so that the two terms of
        a saturated ramp cancel.
        """
        up_size, down_size = np.abs(self.up), np.abs(self.down)
        spread = radius @ up_size + extra_error  # [neuron]
        worst = np.zeros(self.down.shape[1])
        if not spread.any():
            return worst
        signed = self._signed_coordinates(len(x), radius)
        unsigned_radius = radius.copy()
        unsigned_radius[signed] = 0
        unsigned_spread = unsigned_radius @ up_size + extra_error
        for first in range(0, len(x), self.chunk):
            preactivation = product(x[first : first + self.chunk], self.up) + self.bias  # [row, neuron]
            on = preactivation > spread
            preactivation += spread
            neuron_drift = np.where(on, unsigned_spread, np.minimum(np.maximum(preactivation, 0), spread))
            error = product(neuron_drift, down_size)
            for coordinate in signed:
                error += radius[coordinate] * np.abs(product(on * self.up[coordinate], self.down))
            worst = np.maximum(worst, error.max(0))
        return worst

    def drift_in_place(self, x: FloatArray, radius: FloatArray, inputs: IntArray, outputs: IntArray) -> FloatArray:
        """Bound the change [pair] of x[input] + mlp(x)[output], for each pair in `zip(inputs, outputs)`.

        This is for residual coordinates that the MLP both reads and writes. A compiled model reuses a coordinate by
        having the MLP subtract its value, and the value's error must cancel with it. In each pair, `input` and `output`
        are one residual coordinate, as an index into the MLP's inputs and into its outputs.

        A neuron moves by t times what its pre-activation does, with t = 1 if it stays active, and 0 <= t <= 1 if it may
        switch. So the coordinate's own error is multiplied by 1 + sum_n t_n up[input, n] down[n, output].
        """
        down = self.down[:, outputs]
        writing = (down != 0).any(1)
        up, bias, down = self.up[:, writing], self.bias[writing], down[writing]
        spread = radius @ np.abs(up)  # [neuron]
        own_weight, own_radius = up[inputs].T, radius[inputs]  # [neuron, pair] and [pair]
        feedback = own_weight * down
        # [neuron, pair] the error that reaches the output from the other input coordinates
        by_others = np.maximum(spread[:, None] - own_radius * np.abs(own_weight), 0) * np.abs(down)
        worst = np.zeros(len(inputs))
        for first in range(0, len(x), self.chunk):
            preactivation = product(x[first : first + self.chunk], up) + bias  # [row, neuron]
            on, off = preactivation > spread, preactivation < -spread
            unstable = 1.0 * ~(on | off)
            factor = 1 + (1.0 * on) @ feedback
            lowest, highest = factor + unstable @ np.minimum(feedback, 0), factor + unstable @ np.maximum(feedback, 0)
            error = own_radius * np.maximum(-lowest, highest) + (1.0 * ~off) @ by_others
            worst = np.maximum(worst, error.max(0))
        return worst

    def _signed_coordinates(self, rows: int, radius: FloatArray) -> np.ndarray:
        """Choose the input coordinates along which `drift` sums with signs. Any choice is sound.

        Steep coordinates come first, and then those with the largest product of radius and steepness.
        """
        steepness = self.steepness
        steep = (steepness > STEEP_WEIGHT) & (radius > 0)
        if steepness.max(initial=0) <= STEEP_WEIGHT:
            return steep.nonzero()[0]
        influence = radius * steepness
        order = np.lexsort((-influence, ~steep))
        affordable = int(SIGNED_WORK / max(rows * self.down.size, 1))
        return order[influence[order] > 0][: max(affordable, min(steep.sum(), SIGNED_COORDINATES))]


@in_place
def _relu_rows(
    x: FloatArray, up: FloatArray, bias: FloatArray, down: FloatArray, steepness: FloatArray,
    steep: Columns, on: Columns, sums: FloatArray, slope: FloatArray, total: FloatArray,
) -> None:  # fmt: skip
    """Add the MLP's output to `total` [row, out], skipping zero inputs and inactive neurons.

    As many steep inputs as fit in `steep` are summed separately. Integer inputs need not be, since their sums are
    exact. `steep`, `on`, `sums` and `slope` are scratch arrays.
    """
    for row in range(len(x)):
        for neuron in range(len(bias)):
            sums[0, neuron] = 0  # the contribution of the ordinary inputs
            sums[1, neuron] = 0  # the contribution of the steep inputs
        n_steep = 0
        for column in range(x.shape[1]):
            value = x[row, column]
            if value != 0:
                is_separate = n_steep < len(steep) and steepness[column] > STEEP_WEIGHT and value != np.floor(value)
                if is_separate:
                    steep[n_steep] = column
                    n_steep += 1
                part = 1 if is_separate else 0
                for neuron in range(len(bias)):
                    sums[part, neuron] += value * up[column, neuron]
        n_on = 0
        for neuron in range(len(bias)):
            sums[0, neuron] += bias[neuron]
            if not sums[0, neuron] + sums[1, neuron] <= 0:  # a NaN counts as active, so it reaches the output
                on[n_on] = neuron
                n_on += 1
        for part in range(n_steep + 1):  # the ordinary inputs, and then each steep one
            for number in range(n_on):
                neuron = on[number]
                weight = up[steep[part - 1], neuron] if part else sums[0, neuron]
                for out in range(len(slope)):
                    slope[out] += weight * down[neuron, out]
            for out in range(len(slope)):
                total[row, out] += x[row, steep[part - 1]] * slope[out] if part else slope[out]
                slope[out] = 0


def score_drift(query_size: FloatArray, query_error: FloatArray, key_size: FloatArray, key_error: FloatArray) -> float:
    """Bound the change of any attention score q . k when the query and the key are perturbed.

    The sizes [vector, d_head] are the absolute values of the queries and keys, and the errors [d_head] bound their
    perturbations |a| and |b| in:

        |(q + a) . (k + b) - q . k| <= |q| . |b| + |a| . |k| + |a| . |b|
    """
    by_keys = (query_size @ key_error).max(initial=0)
    by_queries = (key_size @ query_error).max(initial=0)
    return float(by_keys + by_queries + query_error @ key_error)


def mean_drift(skew: float, deviation: FloatArray) -> FloatArray:
    """Bound the change [column] of a softmax-weighted mean of values when each score moves by up to `skew`.

    A shift that is common to all scores leaves the softmax unchanged, so `skew` need not include it. For weights p_j
    and values v_j, `deviation` [column] bounds sum_j p_j |v_j - mean|. The weights are multiplied by factors r_j within
    exp(+-skew). With c = cosh(skew), the mean moves by:

        |sum_j p_j (r_j - c) (v_j - mean)| / sum_j p_j r_j <= sinh(skew) exp(skew) deviation
                                                            = (exp(2 skew) - 1) / 2 * deviation
    """
    if not skew <= MAX_SKEW:
        return np.full(len(deviation), np.inf)
    return np.expm1(2 * skew) / 2 * deviation
