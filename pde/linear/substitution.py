"""Forward and back substitution with the panels of `elimination`, in place."""

import numpy as np
from numba import uintp

from dinokit.pde.linear.fronts import Fronts
from dinokit.pde.linear.simd import (
    LANES,
    copy,
    entry_point,
    kernel,
    load,
    minus_product,
    splat,
    store,
    subtract_product,
    times,
    zeros,
)


@entry_point
def solve_vector(
    fronts: Fronts, lower: np.ndarray, inverses: np.ndarray, upper: np.ndarray, x: np.ndarray
) -> None:
    """Overwrite `x` with the solution of L D U y = x, for the panels of L^T and U."""
    first, border = fronts.first, fronts.border
    for s in range(len(fronts.parent)):
        begin, end = uintp(fronts.border_at[s]), uintp(fronts.border_at[s + 1])
        for p in range(first[s], first[s + 1]):
            row = fronts.panel_at[s] + (p - first[s]) * fronts.stride[s] - first[s]
            value, outside = x[p], row + first[s + 1] - fronts.border_at[s]
            for j in range(uintp(p + 1), uintp(first[s + 1])):
                x[j] -= lower[uintp(row) + j] * value
            for j in range(begin, end):
                x[border[j]] -= lower[uintp(outside) + j] * value
    for s in range(len(fronts.parent) - 1, -1, -1):
        begin, end = uintp(fronts.border_at[s]), uintp(fronts.border_at[s + 1])
        for p in range(first[s + 1] - 1, first[s] - 1, -1):
            row = fronts.panel_at[s] + (p - first[s]) * fronts.stride[s] - first[s]
            value, outside = x[p] * inverses[p], row + first[s + 1] - fronts.border_at[s]
            for j in range(begin, end):
                value -= upper[uintp(outside) + j] * x[border[j]]
            for j in range(uintp(p + 1), uintp(first[s + 1])):
                value -= upper[uintp(row) + j] * x[j]
            x[p] = value


@entry_point
def solve_block(
    fronts: Fronts,
    lower: np.ndarray,
    inverses: np.ndarray,
    upper: np.ndarray,
    x: np.ndarray,
    width: int,
    touched: np.ndarray,
    work: np.ndarray,
) -> None:
    """The same for a flat row-major block `x`, whose `width` is a multiple of the vector size.

    `touched` marks the rows of `x` that may be nonzero. The forward pass skips each front that
    they do not reach: for sensors, nearly all. `work` holds the rows of `x` for one front.
    """
    for s in range(len(fronts.parent)):
        first, pivots = fronts.first[s], fronts.first[s + 1] - fronts.first[s]
        reached = False
        for p in range(first, first + pivots):
            reached |= touched[p]
        if not reached:
            continue
        border = fronts.border[fronts.border_at[s] : fronts.border_at[s + 1]]
        panel, stride = fronts.panel_at[s], fronts.stride[s]
        for top in range(0, pivots, 4):
            bottom = min(top + 4, pivots)
            at, shape = (first + top) * width, (bottom - top, width, top)
            subtract_product(x, at, lower, panel + top, (1, stride), x, first * width, width, shape)
            for p in range(top + 1, bottom):
                entry, shape = panel + top * stride + p, (1, width, p - top)
                subtract_product(
                    x, (first + p) * width, lower, entry, (1, stride), x, at, width, shape
                )
        _gather(work, x, border, width)
        shape = (len(border), width, pivots)
        subtract_product(
            work, 0, lower, panel + pivots, (1, stride), x, first * width, width, shape
        )
        for i in range(len(border)):
            copy(x, border[i] * width, work, i * width, width, 1.0)
            touched[border[i]] = True
        for p in range(first, first + pivots):
            copy(x, p * width, x, p * width, width, inverses[p])

    for s in range(len(fronts.parent) - 1, -1, -1):
        first, pivots = fronts.first[s], fronts.first[s + 1] - fronts.first[s]
        border = fronts.border[fronts.border_at[s] : fronts.border_at[s + 1]]
        panel, stride = fronts.panel_at[s], fronts.stride[s]
        _gather(work, x, border, width)
        shape = (pivots, width, len(border))
        subtract_product(
            x, first * width, upper, panel + pivots, (stride, 1), work, 0, width, shape
        )
        for bottom in range(pivots, 0, -4):
            top = max(bottom - 4, 0)
            entry, shape = panel + top * stride + bottom, (bottom - top, width, pivots - bottom)
            at, below = (first + top) * width, (first + bottom) * width
            subtract_product(x, at, upper, entry, (stride, 1), x, below, width, shape)
            for p in range(bottom - 2, top - 1, -1):
                at, shape = (first + p) * width, (1, width, bottom - p - 1)
                entry = panel + p * stride + p + 1
                subtract_product(x, at, upper, entry, (stride, 1), x, at + width, width, shape)


@kernel
def _gather(work: np.ndarray, x: np.ndarray, rows: np.ndarray, width: int) -> None:
    for i in range(len(rows)):
        copy(work, i * width, x, rows[i] * width, width, 1.0)


@entry_point
def sparse_product(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    x: np.ndarray,
    width: int,
    out: np.ndarray,
) -> None:
    """Set the flat block `out` to a CSR matrix times the flat block `x`."""
    for i in range(len(indptr) - 1):
        for j in range(0, width, LANES):
            total = zeros()
            for e in range(uintp(indptr[i]), uintp(indptr[i + 1])):
                total = minus_product(total, splat(data, e), load(x, indices[e] * width + j))
            store(out, i * width + j, times(total, -1.0))
