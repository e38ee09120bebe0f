"""Forward and back substitution with the panels of `elimination`.

Only the rows of a front and its ancestors are in the workspace at any time, so they stay in cache.
"""

from typing import NamedTuple

import numpy as np

from dinokit.pde.linear import simd, tiles
from dinokit.pde.linear.fronts import Fronts
from dinokit.pde.linear.simd import LANES, Pointer, at, entry_point, kernel, load

_AHEAD = 512  # A solve with one vector waits for the panels, unless it asks for them this early.
_CLEARED = 2**30


class Loads(NamedTuple):
    """The columns `start:stop` of a CSR matrix or, if `indptr` is empty, of a dense one."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    down: int
    """How far apart the rows of a dense matrix lie in `data`."""
    across: int
    start: int
    stop: int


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
        above, places = _in_parent(fronts, s, work)
        for i in range(border):
            above[places[i]] += rows[pivots + i]
        simd.clear(rows, stride)
    for s in range(len(fronts.parent) - 1, -1, -1):
        first, pivots, border, stride = _shape(fronts, s)
        rows, panel = at(work, fronts.rows_at[s]), at(upper, fronts.panel_at[s])
        above, places = _in_parent(fronts, s, work)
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
def forward_block(
    fronts: Fronts,
    lower: np.ndarray,
    b: Loads,
    y: np.ndarray,
    reached: np.ndarray,
    work: np.ndarray,
) -> None:
    """Set `y`, whose width is a multiple of the vector size, to L^-1 b in elimination order.

    `reached` is zero before, and stays so for the fronts whose rows are zero and are not written.
    For sensors, that is most. The others get a bit for each vector of their rows that is not zero.
    """
    width, order, indptr = y.shape[1], at(fronts.order, 0), at(b.indptr, 0)
    is_dense = len(b.indptr) == 0
    for s in range(len(fronts.parent)):
        first, pivots = fronts.first[s], fronts.first[s + 1] - fronts.first[s]
        for p in range(pivots):
            if is_dense or indptr[order[first + p] + 1] > indptr[order[first + p]]:
                _reach(fronts, s, reached, work, width)
                reached[s] |= _add_load(b, order[first + p], at(work, _slots(fronts, s)[p] * width))
        start = 0
        while reached[s] and start < width:
            stop, bit = start + LANES, reached[s] >> start // LANES & 1
            while stop < width and reached[s] >> stop // LANES & 1 == bit:
                stop += LANES
            solved = at(y, first * width + start)
            if bit:
                _forward(fronts, s, lower, solved, at(work, start), stop - start, width)
            for p in range(0 if bit else pivots):
                simd.clear(at(solved, p * width), stop - start)
            start = stop
        if fronts.parent[s] >= 0:
            reached[fronts.parent[s]] |= reached[s]


@kernel
def _forward(
    fronts: Fronts, s: int, lower: np.ndarray, y: Pointer, work: Pointer, columns: int, width: int
) -> None:
    _, pivots, border, stride = _shape(fronts, s)
    for top in range(0, pivots, 4):
        corner = at(lower, fronts.panel_at[s] + top * stride + top)
        pointers = at(y, top * width), work, corner, at(_slots(fronts, s), top)
        sizes = stride, pivots + border - top, width
        if pivots - top >= 4:
            tiles.forward_4(columns, pointers, sizes)
        elif pivots - top == 3:
            tiles.forward_3(columns, pointers, sizes)
        elif pivots - top == 2:
            tiles.forward_2(columns, pointers, sizes)
        else:
            tiles.forward_1(columns, pointers, sizes)


@entry_point
def backward_block(
    fronts: Fronts,
    upper: np.ndarray,
    inverses: np.ndarray,
    y: np.ndarray,
    reached: np.ndarray,
    left: tuple[np.ndarray, np.ndarray, np.ndarray],
    out: np.ndarray,
    column: int,
    needed: np.ndarray,
    work: np.ndarray,
) -> None:
    """Add `left` (D U)^-1 y to `out` from a `column` on, for the arrays of a CSC matrix.

    `y` and `reached` come from `forward_block`. The solution itself is never stored. `needed`,
    false before, marks the fronts that `left` depends on.
    """
    width, order = y.shape[1], at(fronts.order, 0)
    indptr, indices, data = at(left[0], 0), at(left[1], 0), at(left[2], 0)
    zeros = at(work, len(work) - width)
    simd.clear(zeros, width)
    for s in range(len(fronts.parent)):
        for p in range(fronts.first[s], fronts.first[s + 1]):
            if needed[s]:
                break
            needed[s] = indptr[order[p] + 1] > indptr[order[p]]
        if fronts.parent[s] >= 0:
            needed[fronts.parent[s]] |= needed[s]
    for s in range(len(fronts.parent) - 1, -1, -1):
        if not needed[s]:
            continue
        first, pivots, border, stride = _shape(fronts, s)
        slots, panel = _slots(fronts, s), at(upper, fronts.panel_at[s])
        for p in range(first, first + pivots):
            simd.prefetch(data, indptr[order[p]])
            simd.prefetch(indices, indptr[order[p]])
        for top in range((pivots - 1) // 4 * 4, -1, -4):
            given = at(y, (first + top) * width) if reached[s] else zeros
            corner = at(panel, top * stride + top)
            pointers = given, at(inverses, first + top), at(work, 0), corner, at(slots, top)
            sizes = stride, pivots + border - top, width, width if reached[s] else 0
            for j in range(0, min(4, pivots - top) * stride, 8):
                simd.prefetch(corner, j - _AHEAD)
            if pivots - top >= 4:
                tiles.backward_4(width, pointers, sizes)
            elif pivots - top == 3:
                tiles.backward_3(width, pointers, sizes)
            elif pivots - top == 2:
                tiles.backward_2(width, pointers, sizes)
            else:
                tiles.backward_1(width, pointers, sizes)
        for p in range(pivots):
            row, unknown = at(work, slots[p] * width), order[first + p]
            start, count = indptr[unknown], np.intp(indptr[unknown + 1] - indptr[unknown])
            places = row, at(out, column), at(indices, start), at(data, start)
            tiles.scatter(width, places, (count, out.shape[1]))


@kernel
def _shape(fronts: Fronts, s: int) -> tuple[int, int, int, int]:
    """Return a front's first unknown, its numbers of pivots and of other rows, and its stride."""
    first, border = fronts.first[s], fronts.border_at[s + 1] - fronts.border_at[s]
    return first, fronts.first[s + 1] - first, border, fronts.stride[s]


@kernel
def _in_parent(fronts: Fronts, s: int, work: np.ndarray) -> tuple[Pointer, Pointer]:
    """Return the rows of a front's parent, and the places of the front's border among them."""
    rows = at(work, fronts.rows_at[fronts.parent[s]])
    return rows, at(fronts.in_parent, fronts.border_at[s])


@kernel
def _slots(fronts: Fronts, s: int) -> Pointer:
    return at(fronts.slots, fronts.first[s] + fronts.border_at[s])


@kernel
def _reach(fronts: Fronts, s: int, reached: np.ndarray, work: np.ndarray, width: int) -> None:
    """Clear the rows of a front and its ancestors, unless that has been done."""
    while s >= 0 and not reached[s]:
        reached[s], pivots = _CLEARED, fronts.first[s + 1] - fronts.first[s]
        simd.clear(at(work, _slots(fronts, s)[0] * width), pivots * width)
        s = fronts.parent[s]


@kernel
def _add_load(b: Loads, number: int, row: Pointer) -> int:
    """Add one of the rows of `b`, and return a bit for each vector that may have changed."""
    count, data, bits = b.stop - b.start, at(b.data, 0), 0
    if len(b.indptr):
        for e in range(b.indptr[number], b.indptr[number + 1]):
            column = b.indices[e] - b.start
            if 0 <= column < count:
                row[column] += data[e]
                bits |= 1 << column // LANES
        return bits
    source = at(data, number * b.down + b.start * b.across)
    whole = count - count % LANES if b.across == 1 else 0
    simd.subtract(row, source, whole, -1.0)
    for j in range(whole, count):
        row[j] += source[j * b.across]
    return _CLEARED - 1
