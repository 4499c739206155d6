"""Building heads and neurons with Tracr's `craft` library, as plain matrices over the variables that they use.

RASP (Weiss et al. 2021) is a language for transformer computations, and Tracr (Lindner et al. 2023) is its compiler.
A *variable* is an intermediate result of a RASP program, held in the residual stream as a one-hot vector or a number.

We call Tracr on one head or a few neurons at a time, because its cost grows much faster than their number. We also
choose the softmax temperature and the steepness of thresholds for each call, where Tracr's compiler uses one constant.

Matrices are keyed by the *role* of a variable. `FIRST` and `SECOND` are an MLP's arguments, or a head's keys and
queries. `VALUE` is a head's values, and `OUT` is the result. `START` is 1 only at the start token. `ONE` is 1 at every
symbol and 0 at the start token, so that each variable stays 0 there.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tracr.craft import bases, transformers
from tracr.craft.chamber import categorical_attn, categorical_mlp, numerical_mlp

Matrix = NDArray[np.float64]
FIRST, SECOND, VALUE, ONE, START, OUT = "first", "second", "value", "one", "start", "out"

# "Coldness" is Tracr's term for inverse temperature: the attention score of a selected position. For a head that copies
# a one-hot value (PICK), it is so high that all other weights are exactly 0 in float64. For one that counts the
# selected positions (WIDTH) or averages a number over them (MEAN), it is lower, because a key's rounding error times
# the coldness distorts the average.
PICK_COLDNESS, WIDTH_COLDNESS, MEAN_COLDNESS = 1600.0, 64.0, 100.0


@dataclass(frozen=True)
class Neurons:
    """The input and output weights of a group of ReLU neurons. Biases are weights on `ONE`."""

    reads: dict[str, Matrix]  # role to [dimension of that variable, neuron]
    writes: Matrix  # [neuron, dimension of the result]


@dataclass(frozen=True)
class Attention:
    """The query, key and value weights of one head."""

    queries: dict[str, Matrix]  # role to [dimension of that variable, d_head]
    keys: dict[str, Matrix]  # role to [dimension of that variable, d_head]
    values: dict[str, Matrix]  # role to [dimension of that variable, dimension of the result]; W_V times W_O


def _space(role: str, indices: Iterable[int] = (0,)) -> bases.VectorSpaceWithBasis:
    return bases.VectorSpaceWithBasis.from_values(role, indices)


def _by_role(space: bases.VectorSpaceWithBasis, matrix: Matrix, sizes: Mapping[str, int]) -> dict[str, Matrix]:
    """Split the rows of a matrix over `space` into one matrix per role. A role missing from `sizes` has one row."""
    parts: dict[str, Matrix] = {}
    for direction, row in zip(space.basis, matrix):
        if direction.name not in parts:
            parts[direction.name] = np.zeros((sizes.get(direction.name, 1), matrix.shape[1]))
        parts[direction.name][direction.value] = row
    return parts


def _joined(mlps: Sequence[transformers.MLP], sizes: Mapping[str, int]) -> Neurons:
    """Concatenate the neurons of several MLPs. `sizes` gives the number of dimensions of each role."""
    bounds = np.cumsum([0] + [len(mlp.snd.matrix) for mlp in mlps])  # `fst` and `snd` are an MLP's two linear layers
    reads = {role: np.zeros((size, bounds[-1])) for role, size in {ONE: 1, START: 1, **sizes}.items()}
    for mlp, start, end in zip(mlps, bounds, bounds[1:]):
        for space, matrix in (mlp.fst.input_space, mlp.fst.matrix), (mlp.snd.output_space, mlp.snd.matrix.T):
            for direction, row in zip(space.basis, matrix):
                reads[direction.name][direction.value, start:end] = row
    writes = reads.pop(OUT).T
    return Neurons(reads, writes)


def lookup(entries: Mapping[tuple[int, ...], int], sizes: Sequence[int], out: int) -> Neurons:
    """Build a lookup table from one or two one-hot variables of `sizes` to a one-hot variable of size `out`.

    `entries` maps the arguments' hot indices to the result's.
    """
    if len(sizes) == 1:
        groups: dict[int, list[int]] = defaultdict(list)
        for (index,), result in entries.items():
            groups[result].append(index)
        mlps = [
            categorical_mlp.map_categorical_mlp(
                _space(FIRST, indices), _space(OUT, [result]), lambda _, r=result: bases.BasisDirection(OUT, r)
            )
            for result, indices in groups.items()
        ]
    else:
        rows: dict[int, list[int]] = defaultdict(list)
        for first, second in entries:
            rows[first].append(second)
        mlps = [
            categorical_mlp.sequence_map_categorical_mlp(
                _space(FIRST, [first]),
                _space(SECOND, part),
                _space(OUT, {entries[first, second] for second in part}),
                lambda x, y: bases.BasisDirection(OUT, entries[x.value, y.value]),
                one_space=_space(ONE),
            )
            for first, seconds in rows.items()  # 32 entries at a time, to keep each call of Tracr small
            for part in (seconds[start : start + 32] for start in range(0, len(seconds), 32))
        ]
    neurons = _joined(mlps, {**dict(zip((FIRST, SECOND), sizes)), OUT: out})
    neurons.reads[START] -= 2  # stay off at the start token, where a head may have written its default value
    return neurons


def to_number(numbers: Sequence[float]) -> Neurons:
    """Build a map from a one-hot variable to the number that each value stands for, with one ReLU for each sign."""
    mlps = [
        categorical_mlp.map_categorical_to_numerical_mlp(
            _space(FIRST, range(len(numbers))), _space(OUT), lambda index, s=sign: max(s * numbers[index], 0)
        )
        for sign in (1, -1)
    ]
    neurons = _joined(mlps, {FIRST: len(numbers), OUT: 1})
    neurons.writes[1] *= -1
    neurons.reads[START] -= 2 * max(map(abs, numbers), default=0)  # stay off at the start token
    return neurons


def weighted_sum(factors: tuple[float, float]) -> Neurons:
    """Build the linear combination of two numbers with these coefficients."""
    first, second, out = (bases.BasisDirection(role, 0) for role in (FIRST, SECOND, OUT))
    mlp = numerical_mlp.linear_sequence_map_numerical_mlp(first, second, out, *factors)
    return _joined([mlp], {FIRST: 1, SECOND: 1, OUT: 1})


def discretise(lowest: int, steps: Sequence[tuple[float, float, int, int]], out: int, sign: int) -> Neurons:
    """Build a step function from `sign` times a number to a one-hot variable of size `out`.

    A step (low, high, below, above) says that the hot index changes from `below` to `above` between the inputs `low`
    and `high`. `lowest` is the hot index before the first step. Each step becomes a *ramp*, the difference of two
    ReLUs, that spans at most a quarter of that gap. The slope is a power of two, so that it is exact in float32 too.
    """

    def ramp(results: dict[float, int], slope: float) -> transformers.MLP:
        return numerical_mlp.map_numerical_to_categorical_mlp(
            results.get, _space(FIRST), _space(OUT, set(results.values())), results, _space(ONE), large_number=slope
        )

    mlps = [ramp({0.0: lowest}, 1)]
    mlps += [
        ramp({low: below, high: above}, 2 ** math.ceil(2 - math.log2(high - low))) for low, high, below, above in steps
    ]
    neurons = _joined(mlps, {FIRST: 1, OUT: out})
    kept = neurons.reads[FIRST][0] != 0  # Tracr adds a constant neuron for each ramp, and one is enough
    kept[0] = True
    neurons.reads[FIRST] *= sign
    neurons.reads[ONE] = neurons.reads[ONE].round()  # moves a ramp by less than half its width
    # The biases of a ramp's two ReLUs must still differ by exactly 1.
    neurons.reads[ONE][0, kept.nonzero()[0][1::2]] = neurons.reads[ONE][0, kept.nonzero()[0][2::2]] + 1
    return Neurons({role: matrix[:, kept] for role, matrix in neurons.reads.items()}, neurons.writes[kept])


def head(selects: NDArray[np.bool_], coldness: float, values: int | None, default: int | None = None) -> Attention:
    """Build a head that averages a variable of `values` dimensions over the positions that it selects.

    `selects` [query value, key value] is the predicate. If nothing is selected, the head writes the one-hot vector of
    `default`, or zeros if that is None. If `values` is None, it writes 1 / (number of selected positions + 1) instead.
    """
    rows, out = selects.tolist(), _space(OUT, range(values or 1))
    built = categorical_attn.categorical_attn(
        query_space=_space(SECOND, range(selects.shape[0])),
        key_space=_space(FIRST, range(selects.shape[1])),
        value_space=_space(START) if values is None else _space(VALUE, range(values)),
        output_space=out,
        bos_space=_space(START),
        one_space=_space(ONE),
        attn_fn=lambda query, key: rows[query.value][key.value],
        default_output=None if default is None else out.vector_from_basis_direction(bases.BasisDirection(OUT, default)),
        causal=True,
        always_attend_to_bos=values is None,
        use_bos_for_default_output=values is not None,
        softmax_coldness=coldness,
    )
    sizes = {SECOND: selects.shape[0], FIRST: selects.shape[1], VALUE: values or 1}
    return Attention(
        _by_role(built.w_qk.left_space, built.w_qk.matrix, sizes),
        _by_role(built.w_qk.right_space, np.eye(built.w_qk.right_space.num_dims), sizes),
        _by_role(built.w_ov.input_space, built.w_ov.matrix, sizes),
    )
