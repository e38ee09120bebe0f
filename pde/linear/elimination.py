"""The numeric half of the multifrontal method: A = L D U without pivoting.

`panels[0]` holds the rows of U and `panels[-1]` those of L^T. For a symmetric matrix the two are
one array, and the work is halved. A row starts at the vector that holds its diagonal, and is zero
up to and on it. In a front, the entries left of the diagonal are scratch.
"""

import numpy as np

from dinokit.pde.linear import simd, tiles
from dinokit.pde.linear.fronts import Entries, Fronts
from dinokit.pde.linear.simd import HAS_AVX512, LANES, Pointer, at, entry_point, kernel, subroutine

# So many rows and columns of the pivots stay in cache while the rest of a large front goes by.
_PIVOTS_PER_PASS, _COLUMNS_PER_PASS = 128, 480
_ROWS_PASSED_AT_ONCE = 32


@entry_point
def factor(
    fronts: Fronts,
    entries: Entries,
    triangles: np.ndarray,
    work: np.ndarray,
    panels: np.ndarray,
    inverses: np.ndarray,
) -> None:
    """Fill `panels` and `inverses` (of D) from the upper `triangles` of A and A^T.

    `work` and `panels` have one row for a symmetric matrix and otherwise two. `work` is zero
    before and after.
    """
    sides, indptr, in_front = len(work), at(entries.indptr, 0), at(entries.in_front, 0)
    for s in range(len(fronts.parent)):
        first, stride, parent = fronts.first[s], fronts.stride[s], fronts.parent[s]
        pivots = fronts.first[s + 1] - first
        size = pivots + fronts.border_at[s + 1] - fronts.border_at[s]
        front = at(work[0], fronts.work_at[s]), at(work[-1], fronts.work_at[s])
        panel = at(panels[0], fronts.panel_at[s]), at(panels[-1], fronts.panel_at[s])
        for side in range(sides):
            values = at(triangles[side], 0)
            for p in range(pivots):
                row = at(front[side], p * stride)
                for e in range(indptr[first + p], indptr[first + p + 1]):
                    row[in_front[e]] += values[e]
        for start in range(0, pivots, _PIVOTS_PER_PASS):
            stop = min(start + _PIVOTS_PER_PASS, pivots)
            _eliminate(front, panel, sides, stride, start, stop, at(inverses, first))
            for side in range(sides):
                _update(front[side], panel[1 - side], stride, size, start, stop)
        for side in range(sides):
            places = at(fronts.in_parent, fronts.border_at[s])
            target = at(work[side], fronts.work_at[parent])
            schur = at(front[side], pivots * stride + pivots)
            _add_to_parent(target, fronts.stride[parent], schur, stride, places, size - pivots)
            for top in range(0, size, LANES):
                for j in range(top, stride, LANES):
                    for i in range(LANES):
                        simd.store(front[side], (top + i) * stride + j, simd.splat(0.0))


@kernel
def _eliminate(
    front: tuple[Pointer, Pointer],
    panel: tuple[Pointer, Pointer],
    sides: int,
    stride: int,
    start: int,
    stop: int,
    inverses: Pointer,
) -> None:
    """Turn the rows `start:stop` of a front into rows of its panels, four at a time."""
    for top in range(start, stop, 4):
        left = top - top % LANES
        width = stride - left
        for side in range(sides if top > start else 0):
            rows, done = (
                at(front[side], top * stride + left),
                at(front[side], start * stride + left),
            )
            multipliers = at(panel[1 - side], start * stride + top)
            _subtract_product(rows, multipliers, done, stride, 4, width, top - start)
        for p in range(top, min(top + 4, stop)):
            inverses[p] = inverse = 1.0 / front[0][p * stride + p]
            for side in range(sides):
                row = at(panel[side], p * stride + left)
                simd.copy(row, at(front[side], p * stride + left), width, inverse)
                simd.store(row, 0, simd.after_lane(simd.load(row, 0), p - left))
            for side in range(sides):
                pivot_row = at(front[side], p * stride + left)
                for i in range(p + 1, top + 4):
                    row = at(front[side], i * stride + left)
                    simd.subtract(row, pivot_row, width, panel[1 - side][p * stride + i])


@kernel
def _update(front: Pointer, panel: Pointer, stride: int, size: int, start: int, stop: int) -> None:
    """Apply the pivots `start:stop` to the rows that `_eliminate` has not reached."""
    below, size = (stop + 3) // 4 * 4, (size + 3) // 4 * 4
    for begin in range(below - below % LANES, stride, _COLUMNS_PER_PASS):
        end, top = min(begin + _COLUMNS_PER_PASS, stride), below
        while top < min(size, end):
            diagonal = top - top % LANES
            left, bottom = max(begin, diagonal), min(diagonal + LANES, size)
            rows, done = at(front, top * stride + left), at(front, start * stride + left)
            multipliers = at(panel, start * stride + top)
            _subtract_product(
                rows, multipliers, done, stride, bottom - top, end - left, stop - start
            )
            top = bottom


@subroutine
def _subtract_product(
    c: Pointer, a: Pointer, b: Pointer, stride: int, rows: int, columns: int, depth: int
) -> None:
    """Compute C -= A^T B for 4 or `LANES` rows of C."""
    if LANES == 8 and rows == 8:
        tiles.product_8(columns, (c, a, b), (stride, depth))
    else:
        tiles.product_4(columns, (c, a, b), (stride, depth))


@kernel
def _add_to_parent(
    parent: Pointer, parent_stride: int, schur: Pointer, stride: int, places: Pointer, size: int
) -> None:
    """Add the upper triangle of a Schur complement to the rows and columns `places`."""
    if not HAS_AVX512:
        for top in range(0, size - 3, 4):
            p, q, r, s = places[top], places[top + 1], places[top + 2], places[top + 3]
            a, b = at(parent, p * parent_stride), at(parent, q * parent_stride)
            c, d = at(parent, r * parent_stride), at(parent, s * parent_stride)
            e, f = at(schur, top * stride), at(schur, (top + 1) * stride)
            g, h = at(schur, (top + 2) * stride), at(schur, (top + 3) * stride)
            a[p] += e[top]
            a[q] += e[top + 1]
            a[r] += e[top + 2]
            b[q] += f[top + 1]
            b[r] += f[top + 2]
            c[r] += g[top + 2]
            for j in range(top + 3, size):
                place = places[j]
                a[place] += e[j]
                b[place] += f[j]
                c[place] += g[j]
                d[place] += h[j]
        for i in range(size - size % 4, size):
            row = at(parent, places[i] * parent_stride)
            for j in range(i, size):
                row[places[j]] += schur[i * stride + j]
        return
    for top in range(0, size, _ROWS_PASSED_AT_ONCE):
        j = top
        while j < size:
            source, vector, lanes = at(schur, j), places[j] // LANES, 0
            while j < size and places[j] // LANES == vector:
                lanes |= 1 << places[j] % LANES
                j += 1
            target = at(parent, vector * LANES)
            for i in range(top, min(top + _ROWS_PASSED_AT_ONCE, j)):
                simd.add_spread(target, places[i] * parent_stride, at(source, i * stride), lanes)
