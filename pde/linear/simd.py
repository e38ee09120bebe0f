"""Pointers and explicit vectors of doubles for numba.

The fronts of a finite-element matrix are mostly a few dozen rows wide. At that size a BLAS call
costs more than its arithmetic, and the compiler's own vectorizer spends its time in loop tails.
A vector has eight numbers with AVX-512 and otherwise four, which LLVM maps to AVX2 or NEON.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from dinokit.pde.caching import cache_entry, sources_digest

type Pointer = Any
"""What `at` returns. It is indexed like a flat array, without any checks."""

HAS_AVX512 = "+avx512f" in (
    binding.get_host_cpu_features().flatten()
    if config.CPU_FEATURES is None
    else config.CPU_FEATURES
)
LANES = 8 if HAS_AVX512 else 4
_LINE = 8
VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INDICES = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def emit_splat(builder: Any, value: Any) -> Any:
    """Emit a vector with one number in every lane."""
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    first = builder.insert_element(empty, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INDICES(None))


def emit_load(builder: Any, address: Any) -> Any:
    """Emit the load of a vector."""
    return builder.load(builder.bitcast(address, VECTOR.as_pointer()), align=8)


def emit_store(builder: Any, address: Any, vector: Any) -> None:
    """Emit the store of a vector."""
    builder.store(vector, builder.bitcast(address, VECTOR.as_pointer()), align=8)


def emit_minus_product(builder: Any, c: Any, a: Any, b: Any) -> Any:
    """Emit c - a b."""
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f64", VECTOR, builder.fneg(a), b, c)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, builder, __, arguments: emit(builder, *arguments)


def _addressed(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Pass `emit` the address of `array[offset]` in place of an intrinsic's first two arguments."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base, offset, *rest = arguments
        if isinstance(signature.args[0], types.Array):
            base = context.make_array(signature.args[0])(context, builder, base).data
        result = emit(builder, builder.gep(base, [offset]), *rest)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return generate


@intrinsic
def at(_: Any, array: Any, offset: Any) -> Any:
    """Return a pointer to `array[offset]`, for a pointer or a contiguous array, taken as flat."""
    return types.CPointer(array.dtype)(array, types.intp), _addressed(lambda _, address: address)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Return `array[offset : offset + LANES]` as a vector."""
    return _vector(array, types.intp), _addressed(emit_load)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Set `array[offset : offset + LANES]` to a vector."""
    return types.void(array, types.intp, vector), _addressed(emit_store)


@intrinsic
def add_spread(_: Any, array: Any, offset: Any, source: Any, lanes: Any) -> Any:
    """Add the numbers from the pointer `source` on to the lanes whose bits are set in `lanes`."""

    def emit(builder: Any, address: Any, source: Any, lanes: Any) -> None:
        bits = builder.trunc(lanes, ir.IntType(LANES))
        mask = builder.bitcast(bits, ir.VectorType(ir.IntType(1), LANES))
        name = f"llvm.masked.expandload.v{LANES}f64"
        spread = emit_call(builder, name, VECTOR, source, mask, VECTOR(None))
        emit_store(builder, address, builder.fadd(emit_load(builder, address), spread))

    return types.void(array, types.intp, source, types.intp), _addressed(emit)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring `array[offset]` into the cache. It may lie outside the array."""

    def emit(builder: Any, address: Any) -> None:
        read, keep, data = (ir.IntType(32)(flag) for flag in (0, 2, 1))
        start = builder.bitcast(address, cgutils.voidptr_t)
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), start, read, keep, data)

    return types.void(array, types.intp), _addressed(emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Return a vector with one number in every lane."""
    return _vector(types.float64), _lanewise(emit_splat)


@intrinsic
def times(_: Any, a: Any, b: Any) -> Any:
    """Return a b, lane by lane."""
    return _vector(a, b), _lanewise(lambda builder, a, b: builder.fmul(a, b))


@intrinsic
def minus_product(_: Any, c: Any, a: Any, b: Any) -> Any:
    """Return c - a b, lane by lane."""
    return _vector(c, a, b), _lanewise(emit_minus_product)


@intrinsic
def magnitude(_: Any, a: Any) -> Any:
    """Return |a|, lane by lane."""
    name = f"llvm.fabs.v{LANES}f64"
    return _vector(a), _lanewise(lambda builder, a: emit_call(builder, name, VECTOR, a))


@intrinsic
def after_lane(_: Any, a: Any, last: Any) -> Any:
    """Return a vector with its lanes up to `last` set to zero."""

    def emit(builder: Any, a: Any, last: Any) -> Any:
        kept = builder.icmp_signed(">", _INDICES(list(range(LANES))), emit_splat(builder, last))
        return builder.select(kept, a, VECTOR(None))

    return _vector(a, types.int32), _lanewise(emit)


@intrinsic
def total(_: Any, a: Any) -> Any:
    """Return the sum of a vector's lanes."""

    def emit(builder: Any, a: Any) -> Any:
        for distance in (4, 2, 1)[LANES < 8 :]:
            partners = _INDICES([lane ^ distance for lane in range(LANES)])
            a = builder.fadd(a, builder.shuffle_vector(a, a, partners))
        return builder.extract_element(a, ir.IntType(32)(0))

    return types.float64(a), _lanewise(emit)


# Without reference counting (`_nrt`), passing an array to a kernel is free. They allocate nothing.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
kernel = njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
"""Compile a function that only other compiled functions call, into each of them."""
subroutine = njit(no_cpython_wrapper=True, **_OPTIONS)
"""The same for a long function, whose code they share."""


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and keep its code beside that of the forms.

    numba would keep it in the installed package, for all processor types in one file, and would
    not notice a change to a kernel in another module. Call it with one set of argument types:
    processes that compile different sets at once can swap their files.
    """
    sources = sources_digest(*sorted(Path(__file__).parent.glob("*.py")))
    usual, config.CACHE_DIR = config.CACHE_DIR, str(cache_entry("numba", sources, HAS_AVX512))
    try:
        compiled = njit(cache=True, nogil=True, **_OPTIONS)(function)
    finally:
        config.CACHE_DIR = usual
    # Before it reads a cached function, numba spends half a second on importing all that it can
    # compile. Code that allocates nothing needs none of that.
    with contextlib.suppress(AttributeError):
        compiled._cache.load_overload = compiled._cache._load_overload
    return compiled


@kernel
def copy(target: Pointer, source: Pointer, count: int, scale: float) -> None:
    """Copy and scale `count` numbers, a multiple of `LANES`."""
    for j in range(0, count, LANES):
        store(target, j, times(load(source, j), splat(scale)))


@kernel
def subtract(target: Pointer, source: Pointer, count: int, scale: float) -> None:
    """Subtract `scale` times `count` numbers, a multiple of `LANES`."""
    for j in range(0, count, LANES):
        store(target, j, minus_product(load(target, j), splat(scale), load(source, j)))


@kernel
def clear(target: Pointer, count: int) -> None:
    """Set `count` numbers, a multiple of `LANES`, to zero."""
    for j in range(0, count, LANES):
        store(target, j, splat(0.0))


def padded(count: Any) -> Any:
    """Round up to a multiple of `LANES`."""
    return -(-count // LANES) * LANES


def aligned_empty(size: int) -> np.ndarray:
    """Return a flat array that starts on a cache line, so that no vector straddles two."""
    buffer = np.empty(size + _LINE)
    start = -buffer.ctypes.data // buffer.itemsize % _LINE
    return buffer[start : start + size]


def aligned_rows(rows: int, size: int) -> np.ndarray:
    """The same for a matrix."""
    return aligned_empty(rows * size).reshape(rows, size)


def plain(array: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """Return an array of the one kind that the code is compiled for: contiguous and writable."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.writeable else array.copy()


def arrays(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the three arrays of a CSR or CSC matrix as plain ones."""
    return plain(matrix.indptr, np.int32), plain(matrix.indices, np.int32), plain(matrix.data)
