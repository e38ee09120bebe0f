"""A dense matrix product for numba, written with explicit vectors of eight doubles.

The fronts of a finite-element matrix are mostly a few dozen rows wide. At that size a BLAS call
costs more than its arithmetic, and the compiler's own vectorizer spends its time in loop tails.
LLVM maps these vectors to whatever the processor has: AVX-512, AVX2 or NEON.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from dinokit.pde.caching import cache_entry, sources_digest

LANES = 8
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the address of `array[offset]`, the first two arguments of an intrinsic."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Return `array[offset : offset + LANES]` as a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=8)

    return _vector(array, types.intp), generate


@intrinsic
def splat(_: Any, array: Any, offset: Any) -> Any:
    """Return a vector with `array[offset]` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _spread(builder, builder.load(_address(context, builder, signature, arguments)))

    return _vector(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Set `array[offset : offset + LANES]` to a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, _VECTOR.as_pointer()), align=8)
        return context.get_dummy_value()

    return types.void(array, types.intp, vector), generate


@intrinsic
def times(_: Any, a: Any, factor: Any) -> Any:
    """Return a vector times a number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fmul(arguments[0], _spread(builder, arguments[1]))

    return _vector(a, types.float64), generate


@intrinsic
def zeros(_: Any) -> Any:
    """Return a vector of zeros."""
    return _vector(), lambda *_: _VECTOR(None)


@intrinsic
def minus_product(_: Any, c: Any, a: Any, b: Any) -> Any:
    """Return c - a b, lane by lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fmuladd.v{LANES}f64"
        )
        return builder.call(fused, [builder.fneg(arguments[1]), arguments[2], arguments[0]])

    return _vector(c, a, b), generate


# Without reference counting (`_nrt`), passing an array to a kernel is free. They allocate nothing.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
kernel = njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
"""Compile a function that only other compiled functions call."""


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and keep its code beside that of the forms.

    numba would keep it in the installed package, for all processor types in one file, and would
    not notice a change to a kernel in another module. Call it with one set of argument types:
    processes that compile different sets at once can swap their files.
    """
    sources = sources_digest(*sorted(Path(__file__).parent.glob("*.py")))
    usual, config.CACHE_DIR = config.CACHE_DIR, str(cache_entry("numba", sources))
    try:
        return njit(cache=True, nogil=True, **_OPTIONS)(function)
    finally:
        config.CACHE_DIR = usual


@kernel
def subtract_product(
    c: np.ndarray,
    c_at: int,
    a: np.ndarray,
    a_at: int,
    a_strides: tuple[int, int],
    b: np.ndarray,
    b_at: int,
    stride: int,
    shape: tuple[int, int, int],
) -> None:
    """Compute C -= A B on blocks that start at the given offsets of flat arrays.

    `shape` is (rows of C, columns of C, rows of B), with the columns a multiple of `LANES`. Rows
    of C and of B are `stride` apart.
    """
    rows, columns, depth = shape
    down, across = a_strides
    for i in range(0, rows - 3, 4):
        for j in range(0, columns, LANES):
            at = c_at + i * stride + j
            c0, c1 = load(c, at), load(c, at + stride)
            c2, c3 = load(c, at + 2 * stride), load(c, at + 3 * stride)
            for p in range(depth):
                row = load(b, b_at + p * stride + j)
                entry = a_at + i * down + p * across
                c0 = minus_product(c0, splat(a, entry), row)
                c1 = minus_product(c1, splat(a, entry + down), row)
                c2 = minus_product(c2, splat(a, entry + 2 * down), row)
                c3 = minus_product(c3, splat(a, entry + 3 * down), row)
            store(c, at, c0)
            store(c, at + stride, c1)
            store(c, at + 2 * stride, c2)
            store(c, at + 3 * stride, c3)
    for i in range(rows - rows % 4, rows):
        for j in range(0, columns, LANES):
            at = c_at + i * stride + j
            c0 = load(c, at)
            for p in range(depth):
                factor = splat(a, a_at + i * down + p * across)
                c0 = minus_product(c0, factor, load(b, b_at + p * stride + j))
            store(c, at, c0)


@kernel
def copy(
    target: np.ndarray, to: int, source: np.ndarray, at: int, count: int, scale: float
) -> None:
    """Copy and scale `count` numbers, a multiple of `LANES`, between flat arrays."""
    for j in range(0, count, LANES):
        store(target, to + j, times(load(source, at + j), scale))


def padded(count: Any) -> Any:
    """Round up to a multiple of `LANES`."""
    return -(-count // LANES) * LANES


def aligned_empty(size: int) -> np.ndarray:
    """Return a flat array that starts on a cache line, so that no vector straddles two."""
    buffer = np.empty(size + LANES)
    start = -buffer.ctypes.data // buffer.itemsize % LANES
    return buffer[start : start + size]
