"""The numeric half of the multifrontal method: A = L D U without pivoting.

`panels[0]` holds the rows of U and `panels[-1]` those of L^T, both with unit diagonals. For a
symmetric matrix the two are one array, and the work is halved. Entries left of a panel's diagonal
are scratch. Indices are unsigned in the innermost loops, which spares numba's wraparound test.
"""

import numpy as np
from numba import uintp

from dinokit.pde.linear.fronts import Fronts
from dinokit.pde.linear.simd import LANES, copy, entry_point, kernel, store, subtract_product, zeros

_PIVOTS_PER_PASS = 64  # Their rows stay in cache while the rest of a large front goes by.
_ROUNDING = 1e-14


@entry_point
def split_triangles(
    values: np.ndarray, upper: np.ndarray, mirror: np.ndarray, entries: np.ndarray
) -> bool:
    """Fill `entries` for `factor`, and return whether the matrix is symmetric up to rounding."""
    symmetric = True
    for e in range(len(upper)):
        above, below = values[upper[e]], values[mirror[e, 0]]
        entries[0, e], entries[1, e] = above, below
        scale = abs(values[mirror[e, 1]] * values[mirror[e, 2]]) + above * above
        symmetric &= (above - below) ** 2 <= _ROUNDING**2 * scale
    return symmetric


@entry_point
def factor(
    fronts: Fronts, entries: np.ndarray, work: np.ndarray, panels: np.ndarray, inverses: np.ndarray
) -> None:
    """Fill `panels` and `inverses` (of D) from the upper triangles of A and A^T in `entries`.

    `entries`, `work` and `panels` have one row for a symmetric matrix and otherwise two. `work`
    is zero before and after.
    """
    for s in range(len(fronts.parent)):
        pivots = fronts.first[s + 1] - fronts.first[s]
        size = pivots + fronts.border_at[s + 1] - fronts.border_at[s]
        for side in range(len(work)):
            front, values = work[side, fronts.work_at[s] :], entries[side]
            for e in range(uintp(fronts.entry_at[s]), uintp(fronts.entry_at[s + 1])):
                front[uintp(fronts.entry_place[e])] += values[e]
        for start in range(0, pivots, _PIVOTS_PER_PASS):
            stop = min(start + _PIVOTS_PER_PASS, pivots)
            _eliminate(fronts, s, start, stop, size, work, panels, inverses)
        for side in range(len(work)):
            _pass_to_parent(fronts, s, pivots, size, work[side])


@kernel
def _eliminate(
    fronts: Fronts,
    s: int,
    start: int,
    stop: int,
    size: int,
    work: np.ndarray,
    panels: np.ndarray,
    inverses: np.ndarray,
) -> None:
    """Eliminate the pivots `start:stop` of front `s`, going down its rows four at a time."""
    at, panel, stride = fronts.work_at[s], fronts.panel_at[s], fronts.stride[s]
    for top in range(start, size, 4):
        bottom, left = min(top + 4, size), top - top % LANES
        done = min(top, stop)
        _update(work, panels, at, panel, stride, left, top, bottom, start, done)
        for p in range(done, min(bottom, stop)):
            inverse = 1.0 / work[0, at + p * stride + p]
            inverses[fronts.first[s] + p] = inverse
            row = p * stride + left
            for side in range(len(work)):
                copy(panels[side], panel + row, work[side], at + row, stride - left, inverse)
            _update(work, panels, at, panel, stride, left, p + 1, bottom, p, p + 1)


@kernel
def _update(
    work: np.ndarray,
    panels: np.ndarray,
    at: int,
    panel: int,
    stride: int,
    left: int,
    top: int,
    bottom: int,
    start: int,
    stop: int,
) -> None:
    """Apply the pivots `start:stop` to the rows `top:bottom` of a front, from column `left` on."""
    for side in range(len(work)):
        subtract_product(
            work[side],
            at + top * stride + left,
            panels[len(work) - 1 - side],
            panel + start * stride + top,
            (1, stride),
            work[side],
            at + start * stride + left,
            stride,
            (bottom - top, stride - left, stop - start),
        )


@kernel
def _pass_to_parent(fronts: Fronts, s: int, pivots: int, size: int, work: np.ndarray) -> None:
    """Add the Schur complement of front `s` to its parent, and clear the front."""
    at, stride, parent = fronts.work_at[s], fronts.stride[s], fronts.parent[s]
    places = fronts.in_parent[fronts.border_at[s] :]
    for i in range(size - pivots):
        source = uintp(at + (pivots + i) * stride + pivots)
        target = uintp(fronts.work_at[parent] + places[i] * fronts.stride[parent])
        for j in range(uintp(i), uintp(size - pivots)):
            work[target + places[j]] += work[source + j]
    for i in range(size):
        for j in range(i - i % LANES, stride, LANES):
            store(work, at + i * stride + j, zeros())


@entry_point
def largest_multiplier(fronts: Fronts, panels: np.ndarray) -> float:
    """Return the largest size of an entry of L or U, which pivoting would have kept small."""
    largest = 0.0
    for side in range(len(panels)):
        for s in range(len(fronts.parent)):
            stride = fronts.stride[s]
            for p in range(fronts.first[s + 1] - fronts.first[s]):
                row = panels[side, fronts.panel_at[s] + p * stride :]
                for j in range(uintp(p + 1), uintp(stride)):
                    if abs(row[j]) > largest:
                        largest = abs(row[j])
    return largest
