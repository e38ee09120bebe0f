"""Dense products: that of the multifrontal method, in tiles that fill the registers, and a dot."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dinokit.pde.linear import simd
from dinokit.pde.linear.simd import LANES, Pointer, at, entry_point, load, subroutine

# For each height of a tile, how many vectors wide it can be.
_WIDEST = {8: 3, 4: 4, 1: 8} if simd.HAS_AVX512 else {8: 0, 4: 1, 1: 4}
_HAS_TALL_TILES = _WIDEST[8] > 0


def _strip(height: int) -> Any:
    """Return the product for `height` rows of C, which goes along them tile by tile."""

    def emit_tile(builder: Any, width: int, column: Any, *arguments: Any) -> None:
        c, a, down, across, b, stride, _, depth = arguments

        def place(base: Any, *offsets: Any) -> Any:
            for offset in offsets:
                base = builder.gep(base, [column.type(offset) if type(offset) is int else offset])
            return base

        def of(row: int, step: Any) -> Any:
            return builder.mul(step.type(row), step)

        lanes = range(0, width * LANES, LANES)
        places = [[place(c, column, of(i, stride), j) for j in lanes] for i in range(height)]
        sums = [
            [cgutils.alloca_once_value(builder, simd.emit_load(builder, one)) for one in row]
            for row in places
        ]
        with cgutils.for_range(builder, depth) as loop:
            a_at, b_at = (builder.mul(loop.index, step) for step in (across, stride))
            right = [simd.emit_load(builder, place(b, column, b_at, j)) for j in lanes]
            for i, row in enumerate(sums):
                left = simd.emit_splat(builder, builder.load(place(a, a_at, of(i, down))))
                for one, vector in zip(row, right, strict=True):
                    updated = simd.emit_minus_product(builder, builder.load(one), left, vector)
                    builder.store(updated, one)
        for row, addresses in zip(sums, places, strict=True):
            for one, address in zip(row, addresses, strict=True):
                simd.emit_store(builder, address, builder.load(one))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        columns, number, widest = arguments[6], arguments[6].type, _WIDEST[height] or 1
        step = number(widest * LANES)
        with cgutils.for_range_slice(builder, number(0), columns, step) as (column, _):
            rest = builder.sub(columns, column)
            for width in range(1, widest + 1):
                test = ">=" if width == widest else "=="
                with builder.if_then(builder.icmp_signed(test, rest, number(width * LANES))):
                    emit_tile(builder, width, column, *arguments)
        return context.get_dummy_value()

    @intrinsic
    def strip(  # type: ignore[no-untyped-def]
        _, c, a, down, across, b, stride, columns, depth
    ):
        size = types.intp
        return types.void(c, a, size, size, b, size, size, size), generate

    return strip


_eight_rows, _four_rows, _one_row = map(_strip, (8, 4, 1))


def dot(a: np.ndarray, b: np.ndarray, count: int) -> float:
    """Return the inner product of the first entries. BLAS's rounding depends on where they lie."""
    if min(a.size, b.size) < count:
        raise ValueError(f"Vectors of {a.size} and {b.size} entries lack {count}.")
    return float(_dot(np.ascontiguousarray(a, float), np.ascontiguousarray(b, float), count))


@entry_point
def _dot(a: np.ndarray, b: np.ndarray, count: int) -> float:
    sums, rest, whole = simd.splat(0.0), 0.0, count - count % LANES
    for j in range(0, whole, LANES):
        sums = simd.minus_product(sums, load(a, j), load(b, j))
    for j in range(whole, count):
        rest += a[j] * b[j]
    return rest - simd.total(sums)


@subroutine
def subtract_product(
    c: Pointer,
    a: Pointer,
    a_strides: tuple[int, int],
    b: Pointer,
    stride: int,
    shape: tuple[int, int, int],
) -> None:
    """Compute C -= A B.

    `shape` is (rows of C, columns of C, rows of B), with the columns a multiple of `LANES`. Rows
    of C and of B are `stride` apart.
    """
    rows, columns, depth = shape
    down, across = a_strides
    i = 0
    while i < rows and depth > 0:
        c_row, a_row = at(c, i * stride), at(a, i * down)
        if _HAS_TALL_TILES and rows - i >= 8:
            _eight_rows(c_row, a_row, down, across, b, stride, columns, depth)
            i += 8
        elif rows - i >= 4:
            _four_rows(c_row, a_row, down, across, b, stride, columns, depth)
            i += 4
        else:
            _one_row(c_row, a_row, down, across, b, stride, columns, depth)
            i += 1
