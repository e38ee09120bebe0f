"""Forward and back substitution with the panels of `elimination`.

Each front works on a dense copy of its rows. Only those of a front and its ancestors exist at any
time, so they stay in cache.
"""

import numpy as np

from dinokit.pde.linear import simd
from dinokit.pde.linear.fronts import Fronts
from dinokit.pde.linear.products import subtract_product
from dinokit.pde.linear.simd import LANES, Pointer, at, entry_point, kernel, load

_AHEAD = 512  # A solve with one vector waits for the panels, unless it asks for them this early.


@entry_point
def solve_vector(
    fronts: Fronts,
    lower: np.ndarray,
    inverses: np.ndarray,
    upper: np.ndarray,
    b: np.ndarray,
    x: np.ndarray,
    work: np.ndarray,
) -> None:
    """Set `x` to the solution of L D U x = b, for the panels of L^T and U.

    `work` is zero before, and has room for a vector and all fronts' rows.
    """
    order, given, found = at(fronts.order, 0), at(b, 0), at(x, 0)
    y = at(work, len(work) - len(b))
    for s in range(len(fronts.parent)):
        first, pivots, border, stride = _shape(fronts, s)
        rows, panel = at(work, fronts.rows_at[s]), at(lower, fronts.panel_at[s])
        for p in range(pivots):
            y[first + p] = value = rows[p] + given[order[first + p]]
            row, times = at(panel, p * stride), simd.splat(value)
            for j in range(p - p % LANES, stride, LANES):
                simd.prefetch(row, j + _AHEAD)
                simd.store(rows, j, simd.minus_product(load(rows, j), times, load(row, j)))
        above, places = _in_parent(fronts, s, work, 1)
        for i in range(border):
            above[places[i]] += rows[pivots + i]
        simd.clear(rows, stride)
    for s in range(len(fronts.parent) - 1, -1, -1):
        first, pivots, border, stride = _shape(fronts, s)
        rows, panel = at(work, fronts.rows_at[s]), at(upper, fronts.panel_at[s])
        above, places = _in_parent(fronts, s, work, 1)
        simd.store(rows, stride - LANES, simd.splat(0.0))
        for i in range(border):
            rows[pivots + i] = above[places[i]]
        for p in range(pivots - 1, -1, -1):
            row, sums = at(panel, p * stride), simd.splat(0.0)
            for j in range(stride - LANES, p - LANES, -LANES):
                simd.prefetch(row, j - _AHEAD)
                sums = simd.minus_product(sums, load(row, j), load(rows, j))
            rows[p] = found[order[first + p]] = y[first + p] * inverses[first + p] + simd.total(
                sums
            )


@entry_point
def load_block(
    b: tuple[np.ndarray, np.ndarray, np.ndarray], x: np.ndarray, touched: np.ndarray
) -> None:
    """Copy those rows of a CSR matrix that have entries to `x`, and mark them as `touched`."""
    indptr, indices, data = at(b[0], 0), at(b[1], 0), at(b[2], 0)
    for i in range(len(x)):
        if indptr[i + 1] > indptr[i]:
            touched[i], row = True, at(x, i * x.shape[1])
            simd.clear(row, x.shape[1])
            for e in range(indptr[i], indptr[i + 1]):
                row[indices[e]] += data[e]


@entry_point
def forward_block(
    fronts: Fronts,
    lower: np.ndarray,
    inverses: np.ndarray,
    x: np.ndarray,
    touched: np.ndarray,
    reached: np.ndarray,
    work: np.ndarray,
) -> None:
    """Overwrite the block `x`, whose width is a multiple of the vector size, with (L D)^-1 x.

    Only the `touched` rows are read: the others count as zero. `reached`, which is false before,
    marks the fronts whose rows have been written. For sensors, those are few.
    """
    width, order = x.shape[1], at(fronts.order, 0)
    for s in range(len(fronts.parent)):
        first, pivots, border, stride = _shape(fronts, s)
        rows, panel = at(work, fronts.rows_at[s] * width), at(lower, fronts.panel_at[s])
        for p in range(pivots):
            if touched[order[first + p]]:
                _reach(fronts, s, reached, work, width)
                simd.subtract(at(rows, p * width), at(x, order[first + p] * width), width, -1.0)
        if not reached[s]:
            continue
        for top in range(0, pivots, 4):
            bottom, block = min(top + 4, pivots), at(rows, top * width)
            shape = bottom - top, width, top
            subtract_product(block, at(panel, top), (1, stride), rows, width, shape)
            for p in range(top, bottom):
                row = at(rows, p * width)
                for q in range(top, p):
                    simd.subtract(row, at(rows, q * width), width, panel[q * stride + p])
                simd.copy(at(x, order[first + p] * width), row, width, inverses[first + p])
        if border:
            rest, shape = at(rows, pivots * width), (border, width, pivots)
            subtract_product(rest, at(panel, pivots), (1, stride), rows, width, shape)
            _reach(fronts, fronts.parent[s], reached, work, width)
            above, places = _in_parent(fronts, s, work, width)
            for i in range(border):
                simd.subtract(at(above, places[i] * width), at(rest, i * width), width, -1.0)


@entry_point
def backward_block(
    fronts: Fronts,
    upper: np.ndarray,
    x: np.ndarray,
    reached: np.ndarray,
    left: tuple[np.ndarray, np.ndarray, np.ndarray],
    out: np.ndarray,
    needed: np.ndarray,
    work: np.ndarray,
) -> None:
    """Add `left` U^-1 x to `out`, for the result of `forward_block` and the arrays of a CSC matrix.

    U^-1 x itself is never stored. `needed`, false before, marks the fronts that `left` depends on.
    """
    width, order = x.shape[1], at(fronts.order, 0)
    indptr, indices, data = at(left[0], 0), at(left[1], 0), at(left[2], 0)
    for s in range(len(fronts.parent)):
        for p in range(fronts.first[s], fronts.first[s + 1]):
            needed[s] |= indptr[order[p] + 1] > indptr[order[p]]
        if fronts.parent[s] >= 0:
            needed[fronts.parent[s]] |= needed[s]
    for s in range(len(fronts.parent) - 1, -1, -1):
        if not needed[s]:
            continue
        first, pivots, border, stride = _shape(fronts, s)
        rows, panel = at(work, fronts.rows_at[s] * width), at(upper, fronts.panel_at[s])
        above, places = _in_parent(fronts, s, work, width)
        for i in range(border):
            simd.copy(at(rows, (pivots + i) * width), at(above, places[i] * width), width, 1.0)
        for p in range(pivots):
            if reached[s]:
                simd.copy(at(rows, p * width), at(x, order[first + p] * width), width, 1.0)
            else:
                simd.clear(at(rows, p * width), width)
            simd.prefetch(data, indptr[order[first + p]])
            simd.prefetch(indices, indptr[order[first + p]])
        for bottom in range(pivots, 0, -4):
            top = max(bottom - 4, 0)
            for j in range(top * stride, bottom * stride, LANES):
                simd.prefetch(panel, j - _AHEAD)
            block, known = at(rows, top * width), at(rows, bottom * width)
            shape = bottom - top, width, pivots + border - bottom
            subtract_product(
                block, at(panel, top * stride + bottom), (stride, 1), known, width, shape
            )
            for p in range(bottom - 1, top - 1, -1):
                row, unknown = at(rows, p * width), order[first + p]
                for q in range(p + 1, bottom):
                    simd.subtract(row, at(rows, q * width), width, panel[p * stride + q])
                for e in range(indptr[unknown], indptr[unknown + 1]):
                    simd.subtract(at(out, indices[e] * width), row, width, -data[e])


@kernel
def _shape(fronts: Fronts, s: int) -> tuple[int, int, int, int]:
    """Return a front's first unknown, its numbers of pivots and of other rows, and its stride."""
    first, border = fronts.first[s], fronts.border_at[s + 1] - fronts.border_at[s]
    return first, fronts.first[s + 1] - first, border, fronts.stride[s]


@kernel
def _in_parent(fronts: Fronts, s: int, work: np.ndarray, width: int) -> tuple[Pointer, Pointer]:
    """Return the rows of a front's parent, and the places of the front's border among them."""
    rows = at(work, fronts.rows_at[fronts.parent[s]] * width)
    return rows, at(fronts.in_parent, fronts.border_at[s])


@kernel
def _reach(fronts: Fronts, s: int, reached: np.ndarray, work: np.ndarray, width: int) -> None:
    if not reached[s]:
        reached[s] = True
        simd.clear(at(work, fronts.rows_at[s] * width), fronts.stride[s] * width)
