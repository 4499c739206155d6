"""A SIMD vector of four float64 *lanes*, for functions that numba compiles.

numba's own vectoriser does poorly on a loop over four numbers inside a loop over a graph's edges. A value of this type
is an LLVM vector, on which `+`, `-` and `*` act lane by lane. All functions but `empty` are for compiled code.

numba calls an `@intrinsic` function at compile time, with a typing context that callers leave out, and the types of the
arguments. It returns its signature and a function `code` that emits the LLVM instructions, or None to reject the types.
"""

import operator
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from cachestate.util.arrays import FloatArray

LANES = 4  # one AVX register; LLVM uses two registers on a processor with narrower ones
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)  # the LLVM type; `_VECTOR(None)` is a vector of zeros


class _LanesType(types.Type):
    """The type as numba sees it."""


_LANES = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, array_type: Any, array: Any, row: Any) -> Any:
    """Return a pointer to one row of a contiguous float64 array [row, lane]."""
    start = cgutils.create_struct_proxy(array_type)(context, builder, value=array).data
    return builder.gep(builder.bitcast(start, _VECTOR.as_pointer()), [row])


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """Return one row of a contiguous float64 array [row, lane]. The index is not checked, and must be >= 0."""

    def code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values), align=8)

    return (_LANES(array, types.intp), code) if array.layout == "C" else None


@intrinsic
def store(_: Any, array: Any, row: Any, lanes: Any) -> Any:
    """Write `lanes` to one row of a contiguous float64 array [row, lane]. The index is as for `load`."""

    def code(context: Any, builder: Any, _: Any, values: Any) -> None:
        # Adding 0 keeps LLVM from merging `if_greater` and a store into a masked store, which is slow on AMD chips.
        builder.store(builder.fadd(values[2], _VECTOR(None)), _address(context, builder, array, *values[:2]), align=8)

    return (types.none(array, types.intp, _LANES), code) if array.layout == "C" else None


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    """Return the number in every lane."""

    def code(_: Any, builder: Any, __: Any, values: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), values[0], ir.IntType(32)(0))
        # A shuffle mask of zeros copies lane 0 to every lane.
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _LANES(types.float64), code


@intrinsic
def if_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where `left > right`, and `otherwise` in the others."""

    def code(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *values[:2]), *values[2:])

    return _LANES(*[_LANES] * 4), code


def _define(operation: Any, instruction: str) -> None:
    """Let a Python operator apply an LLVM instruction. A product and a sum may be fused, and then round only once."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def code(_: Any, builder: Any, __: Any, values: Any) -> Any:
            return getattr(builder, instruction)(*values, flags=["contract"])

        return _LANES(_LANES, _LANES), code

    overload(operation, inline="always")(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _LANES else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


def empty(*shape: int) -> FloatArray:
    """Return an uninitialised array [*shape, lane] in which no vector straddles two cache lines.

    torch allocates it, since torch aligns its memory to cache lines and numpy may not.
    """
    return torch.empty(*shape, LANES, dtype=torch.float64).numpy()
