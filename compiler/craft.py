"""Tracr's `craft` blocks, as plain matrices over the variables that they read and write.

Tracr builds every head and neuron. We call it on small pieces, since its cost grows much faster than a
piece's size, and we choose the sharpness piece by piece, where its own compiler takes one constant for all.

`ONE` is 1 at every symbol and 0 at the start token, so each variable stays 0 at the start token.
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

# Scores of selected positions. A pick is so cold that all other weights are exactly 0 in float64. An average
# is warmer, since there the rounding noise of a key, times the coldness, skews the weights.
PICK_COLDNESS, WIDTH_COLDNESS, MEAN_COLDNESS = 1600.0, 64.0, 100.0


@dataclass(frozen=True)
class Neurons:
    reads: dict[str, Matrix]  # role to [dimension, neuron]
    writes: Matrix  # [neuron, dimension]


@dataclass(frozen=True)
class Attention:
    queries: dict[str, Matrix]  # role to [dimension, key]
    keys: dict[str, Matrix]  # role to [dimension, key]
    values: dict[str, Matrix]  # role to [dimension, dimension written]


def _space(role: str, places: Iterable[int] = (0,)) -> bases.VectorSpaceWithBasis:
    return bases.VectorSpaceWithBasis.from_values(role, places)


def _by_role(space: bases.VectorSpaceWithBasis, matrix: Matrix, sizes: Mapping[str, int]) -> dict[str, Matrix]:
    parts: dict[str, Matrix] = {}
    for direction, row in zip(space.basis, matrix):
        if direction.name not in parts:
            parts[direction.name] = np.zeros((sizes.get(direction.name, 1), matrix.shape[1]))
        parts[direction.name][direction.value] = row
    return parts


def _joined(mlps: Sequence[transformers.MLP], sizes: Mapping[str, int]) -> Neurons:
    """The MLPs side by side."""
    bounds = np.cumsum([0] + [len(mlp.snd.matrix) for mlp in mlps])
    reads = {role: np.zeros((size, bounds[-1])) for role, size in {ONE: 1, START: 1, **sizes}.items()}
    for mlp, start, end in zip(mlps, bounds, bounds[1:]):
        for space, matrix in (mlp.fst.input_space, mlp.fst.matrix), (mlp.snd.output_space, mlp.snd.matrix.T):
            for direction, row in zip(space.basis, matrix):
                reads[direction.name][direction.value, start:end] = row
    writes = reads.pop(OUT).T
    return Neurons(reads, writes)


def lookup(entries: Mapping[tuple[int, ...], int], sizes: Sequence[int], out: int) -> Neurons:
    """From one or two categorical variables to another."""
    if len(sizes) == 1:
        groups: dict[int, list[int]] = defaultdict(list)
        for (place,), result in entries.items():
            groups[result].append(place)
        mlps = [
            categorical_mlp.map_categorical_mlp(
                _space(FIRST, places), _space(OUT, [result]), lambda _, r=result: bases.BasisDirection(OUT, r)
            )
            for result, places in groups.items()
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
            for first, seconds in rows.items()
            for part in (seconds[start : start + 32] for start in range(0, len(seconds), 32))
        ]
    neurons = _joined(mlps, {**dict(zip((FIRST, SECOND), sizes)), OUT: out})
    neurons.reads[START] -= 2  # a head's default may still stand at the start token
    return neurons


def to_number(numbers: Sequence[float]) -> Neurons:
    """From a categorical variable to the number that each value stands for. A ReLU passes one sign, so there
    are two.
    """
    mlps = [
        categorical_mlp.map_categorical_to_numerical_mlp(
            _space(FIRST, range(len(numbers))), _space(OUT), lambda place, s=sign: max(s * numbers[place], 0)
        )
        for sign in (1, -1)
    ]
    neurons = _joined(mlps, {FIRST: len(numbers), OUT: 1})
    neurons.writes[1] *= -1
    neurons.reads[START] -= 2 * max(map(abs, numbers), default=0)
    return neurons


def weighted_sum(factors: tuple[float, float]) -> Neurons:
    first, second, out = (bases.BasisDirection(role, 0) for role in (FIRST, SECOND, OUT))
    mlp = numerical_mlp.linear_sequence_map_numerical_mlp(first, second, out, *factors)
    return _joined([mlp], {FIRST: 1, SECOND: 1, OUT: 1})


def discretise(lowest: int, steps: Sequence[tuple[float, float, int, int]], out: int, sign: int) -> Neurons:
    """From `sign` times a number to a categorical variable.

    A step is two neighbouring numbers and their results. Its ramp takes at most a quarter of the gap between
    them, and its slope is a power of two, so that it is exact in float32 too.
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
    kept = neurons.reads[FIRST][0] != 0  # each ramp brings a constant neuron, and one is enough
    kept[0] = True
    neurons.reads[FIRST] *= sign
    neurons.reads[ONE] = neurons.reads[ONE].round()  # moves a ramp by less than half its width
    neurons.reads[ONE][0, kept.nonzero()[0][1::2]] = neurons.reads[ONE][0, kept.nonzero()[0][2::2]] + 1
    return Neurons({role: matrix[:, kept] for role, matrix in neurons.reads.items()}, neurons.writes[kept])


def head(selects: NDArray[np.bool_], coldness: float, values: int | None, default: int | None = None) -> Attention:
    """Averages a variable of `values` dimensions over the selected positions. With None it gives 1 / (width + 1)."""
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
