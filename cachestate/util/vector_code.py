"""A small embedded language for SIMD loops over float32, which LLVM compiles at run time.

LLVM comes with numba, so no compiler has to be installed. A `Code` is one function under construction. Arithmetic on a
`Vector` or an `Index` computes nothing, but appends an instruction to that function. So a Python `for` is unrolled,
while `Code.loop` emits a real loop. `Code.compiled` returns the finished function.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir

from cachestate.util import clock

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FUSABLE = ("contract",)  # allows fused multiply-adds, which round once instead of twice, but no reordering
MANTISSA_BITS = 23  # of a float32
_COMPILING = threading.Lock()


@dataclass(frozen=True)
class Registers:
    """The size and number of a processor's SIMD registers."""

    floats: int  # the float32 lanes in one register
    count: int


def _host_features() -> binding.FeatureMap:
    """Return the processor's features. If LLVM cannot list them, the map is empty and LLVM uses the CPU's name."""
    try:
        return binding.get_host_cpu_features()
    except RuntimeError:
        return binding.FeatureMap()


@cache
def registers() -> Registers:
    """Return this processor's SIMD registers. Code that is generated for other sizes is correct, but slower."""
    features = _host_features()
    if features.get("avx512f"):
        return Registers(16, 32)
    if features.get("avx"):
        return Registers(8, 16)
    return Registers(4, 16 if features.get("sse2") else 32)


@dataclass(frozen=True)
class Index:
    """An int64 value in the generated code."""

    code: Code  # the function that it belongs to
    value: ir.Value

    def _with(self, operation: Callable, other: Index | int) -> Index:
        return Index(self.code, operation(self.value, self.code.index(other).value))

    def __add__(self, other: Index | int) -> Index:
        return self._with(self.code.builder.add, other)

    def __sub__(self, other: Index | int) -> Index:
        return self._with(self.code.builder.sub, other)

    def __mul__(self, other: Index | int) -> Index:
        return self._with(self.code.builder.mul, other)

    def __floordiv__(self, other: Index | int) -> Index:
        return self._with(self.code.builder.sdiv, other)

    def if_negative(self, then: Index | int, otherwise: Index | int) -> Index:
        """Return `then` if this value is negative at run time, and `otherwise` if it is not."""
        builder, index = self.code.builder, self.code.index
        is_negative = builder.icmp_signed("<", self.value, INT64(0))
        return Index(self.code, builder.select(is_negative, index(then).value, index(otherwise).value))

    def as_vector(self) -> Vector:
        """Return this value as a float32 in every SIMD lane."""
        return self.code.spread(self.code.builder.sitofp(self.value, FLOAT))


@dataclass(frozen=True)
class Vector:
    """A value in the generated code with one float32 in each SIMD lane. Operations apply lane by lane."""

    code: Code
    value: ir.Value

    def _with(self, operation: Callable, other: Vector | float) -> Vector:
        return Vector(self.code, operation(self.value, self.code.vector(other).value, flags=FUSABLE))

    def __add__(self, other: Vector | float) -> Vector:
        return self._with(self.code.builder.fadd, other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._with(self.code.builder.fsub, other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._with(self.code.builder.fmul, other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._with(self.code.builder.fdiv, other)

    def __rtruediv__(self, other: float) -> Vector:
        return self.code.vector(other) / self

    def at_least(self, bound: Vector | float) -> Vector:
        """Return the maximum of this vector and the bound."""
        return self._bounded("<", bound)

    def at_most(self, bound: Vector | float) -> Vector:
        """Return the minimum of this vector and the bound."""
        return self._bounded(">", bound)

    def _bounded(self, comparison: str, bound: Vector | float) -> Vector:
        """Replace the lanes for which `lane <comparison> bound` holds by the bound. NaN stays NaN."""
        builder, limit = self.code.builder, self.code.vector(bound).value
        return Vector(self.code, builder.select(builder.fcmp_ordered(comparison, self.value, limit), limit, self.value))

    def __abs__(self) -> Vector:
        return self._intrinsic("fabs")

    def sqrt(self) -> Vector:
        """Return the square root."""
        return self._intrinsic("sqrt")

    def _intrinsic(self, name: str) -> Vector:
        """Apply the LLVM intrinsic with that name."""
        builder, kind = self.code.builder, self.code.kind  # `kind` is the LLVM type of a vector
        name = f"llvm.{name}.v{self.code.lanes}f32"
        function = builder.module.globals.get(name) or ir.Function(builder.module, ir.FunctionType(kind, [kind]), name)
        return Vector(self.code, builder.call(function, [self.value]))

    def low_bits_as_exponent(self) -> Vector:
        """Shift each lane's lowest bits into the exponent field. If they hold k + 127, the result is 2^k."""
        builder, int_vector = self.code.builder, ir.VectorType(INT32, self.code.lanes)
        shifted = builder.shl(builder.bitcast(self.value, int_vector), int_vector([MANTISSA_BITS] * self.code.lanes))
        return Vector(self.code, builder.bitcast(shifted, self.code.kind))


class Variable:
    """A mutable vector, such as an accumulator in a loop."""

    def __init__(self, first: Vector) -> None:
        self._code = first.code
        self._slot = first.code.reserve(first.code.kind)
        self.value = first

    @property
    def value(self) -> Vector:
        """The current value. Reading it emits a load, and assigning to it emits a store."""
        return Vector(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Vector) -> None:
        self._code.builder.store(new.value, self._slot)


@dataclass(frozen=True)
class _Array:
    """A pointer in the generated code."""

    code: Code
    start: ir.Value

    def _address(self, index: Index | int) -> ir.Value:
        return self.code.builder.gep(self.start, [self.code.index(index).value], inbounds=True)


class Ints(_Array):
    """An int32 array in the generated code."""

    def __getitem__(self, index: Index | int) -> Index:
        return Index(self.code, self.code.builder.sext(self.code.builder.load(self._address(index)), INT64))

    def __setitem__(self, index: Index | int, number: Index) -> None:
        self.code.builder.store(self.code.builder.trunc(number.value, INT32), self._address(index))


class Floats(_Array):
    """An array of float32. Indexing it broadcasts one entry to every SIMD lane."""

    def __getitem__(self, index: Index | int) -> Vector:
        return self.code.spread(self.code.builder.load(self._address(index)))

    def at(self, index: Index | int) -> Floats:
        """Return the array that starts at that index."""
        return Floats(self.code, self._address(index))

    def copy(self, index: Index | int, source: Floats, source_index: Index | int) -> None:
        """Copy the single float `source[source_index]` to that index of this array."""
        self.code.builder.store(self.code.builder.load(source._address(source_index)), self._address(index))

    def vectors(self, stride: Index | None = None) -> Vectors:
        """View the array as vectors that start `stride` floats apart; by default they are contiguous."""
        return Vectors(self, stride or self.code.index(self.code.lanes))


@dataclass(frozen=True)
class Vectors:
    """An array of vectors that start `stride` floats apart."""

    floats: Floats
    stride: Index

    def at(self, index: Index | int) -> Vectors:
        """Return the array that starts at the vector with that index."""
        return replace(self, floats=self.floats.at(self.stride * index))

    def _address(self, index: Index | int) -> ir.Value:
        code = self.floats.code
        return code.builder.bitcast(self.at(index).floats.start, code.kind.as_pointer())

    def __getitem__(self, index: Index | int) -> Vector:
        return Vector(self.floats.code, self.floats.code.builder.load(self._address(index), align=4))

    def __setitem__(self, index: Index | int, vector: Vector) -> None:
        self.floats.code.builder.store(vector.value, self._address(index), align=4)


class Code:
    """A function under construction, for vectors of `lanes` floats.

    It returns nothing, and has named parameters of three kinds. No two of its arrays may overlap.

    Attributes:
        floats: The parameters that are float32 arrays, by name.
        ints: The parameters that are int32 arrays, by name.
        numbers: The parameters that are integers, by name.
        kind: The LLVM type of a vector.
        builder: Appends LLVM instructions to the function.
    """

    def __init__(self, lanes: int, floats: Sequence[str], ints: Sequence[str], numbers: Sequence[str]) -> None:
        self.lanes, self.kind = lanes, ir.VectorType(FLOAT, lanes)
        self._arrays = dict.fromkeys(floats, "float32") | dict.fromkeys(ints, "int32")
        self._numbers = tuple(numbers)
        types = [FLOAT.as_pointer()] * len(floats) + [INT32.as_pointer()] * len(ints) + [INT64] * len(numbers)
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), types), "entry")
        given = dict(zip([*floats, *ints, *numbers], function.args))
        for name in self._arrays:
            given[name].add_attribute("noalias")
        self.floats = {name: Floats(self, given[name]) for name in floats}
        self.ints = {name: Ints(self, given[name]) for name in ints}
        self.numbers = {name: Index(self, given[name]) for name in numbers}
        self._entry_builder = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())

    def index(self, number: Index | int) -> Index:
        """Return the number as an `Index`, making a constant of a Python integer."""
        return number if isinstance(number, Index) else Index(self, INT64(number))

    def vector(self, number: Vector | float) -> Vector:
        """Return the number as a `Vector`, making a constant of a Python float."""
        return number if isinstance(number, Vector) else self.spread(FLOAT(float(number)))

    def spread(self, scalar: ir.Value) -> Vector:
        """Broadcast an LLVM float to every SIMD lane."""
        first = self.builder.insert_element(self.kind(ir.Undefined), scalar, INT32(0))
        from_lane_0 = ir.VectorType(INT32, self.lanes)(None)
        return Vector(self, self.builder.shuffle_vector(first, first, from_lane_0))

    def variable(self, first: Vector | float) -> Variable:
        """Return a new mutable vector with that initial value."""
        return Variable(self.vector(first))

    def reserve(self, kind: ir.Type) -> ir.Value:
        """Allocate a stack slot in the function's entry block, from where LLVM promotes it to a register."""
        return self._entry_builder.alloca(kind)

    @contextmanager
    def loop(self, first: Index | int, end: Index | int) -> Iterator[Index]:
        """Emit a loop over `range(first, end)` around the code of the `with` block, and yield its counter."""
        builder, counter = self.builder, self.reserve(INT64)
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.store(self.index(first).value, counter)
        builder.branch(test)
        builder.position_at_end(test)
        current = Index(self, builder.load(counter))
        builder.cbranch(builder.icmp_signed("<", current.value, self.index(end).value), body, after)
        builder.position_at_end(body)
        yield current
        builder.store((current + 1).value, counter)
        builder.branch(test)
        builder.position_at_end(after)

    def when_negative(self, number: Index) -> AbstractContextManager:
        """Return a context whose code runs only if the number is negative at run time."""
        return self.builder.if_then(self.builder.icmp_signed("<", number.value, INT64(0)))

    def compiled(self) -> Compiled:
        """Finish the function and compile it. Compilation does not count against a user's time limit."""
        self._entry_builder.branch(self.builder.function.blocks[1])
        self.builder.ret_void()
        with _COMPILING:
            clock.pause()
            try:
                engine = _engine(str(self.builder.module))
            finally:
                clock.resume()
        types = [ctypes.c_void_p] * len(self._arrays) + [ctypes.c_int64] * len(self._numbers)
        function = ctypes.CFUNCTYPE(None, *types)(engine.get_function_address("entry"))
        return Compiled(engine, function, self._arrays, self._numbers)


@dataclass(frozen=True)
class Compiled:
    """A compiled function, which is called with a mapping from its parameters' names to their values.

    It does no bounds checking, and releases the GIL while it runs.
    """

    engine: Any  # kept alive because it owns the machine code
    function: Callable[..., None]
    arrays: Mapping[str, str]  # the dtype of each array parameter, by name
    numbers: Sequence[str]

    def __call__(self, given: Mapping[str, Any]) -> None:
        arrays: list[np.ndarray] = [given[name] for name in self.arrays]
        assert all(
            array.dtype == kind and array.flags.c_contiguous for array, kind in zip(arrays, self.arrays.values())
        )
        self.function(*(array.ctypes.data for array in arrays), *(given[name] for name in self.numbers))


def _engine(source: str) -> Any:
    """Optimise and compile LLVM assembly for this processor, and return the execution engine."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=_host_features().flatten(), jit=True
    )
    module = binding.parse_assembly(source, binding.create_context())  # numba may be using the global context
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    # The source is already vectorised and unrolled.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
