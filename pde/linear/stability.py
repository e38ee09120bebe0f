"""Judging a matrix and its factors, by tests in which the units of all rows and columns cancel.

Multiplying equation i by r and unknown i by c multiplies a_ii, the pivot d_i and every
a_ij a_ji / a_jj by r c. So the tests compare such numbers with each other, and with nothing else.
"""

import numpy as np
from scipy import sparse

from dinokit.data.model import SolveError
from dinokit.pde.linear import simd
from dinokit.pde.linear.fronts import Entries, Fronts
from dinokit.pde.linear.interface import Factor
from dinokit.pde.linear.simd import LANES, at, entry_point, kernel, load

_ROUNDING = 1e-14
_AGREEMENT = 1e-9
_STRONG = 1e-4
_LOST, _PIVOT_ACCURACY = 2e-15, 1e2


@entry_point
def split(
    entries: Entries,
    values: np.ndarray,
    groups: np.ndarray,
    triangles: np.ndarray,
    rows: np.ndarray,
    links: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Fill the upper `triangles` of A and A^T, and return whether they agree up to rounding.

    `rows[0]` gets |a_ii| or, where that is zero, what eliminating the neighbours would put there.
    Tiny, unequal entries between two `groups` may be a one-way coupling that only the units make
    tiny. They are rounding only if strong, equal ones link these groups too. `links`, which is zero
    before, marks the pairs of groups that are yet to show those. Two more `rows` are scratch, and
    `scratch` has room for a number for each entry.
    """
    above, below, given = at(triangles[0], 0), at(triangles[1], 0), at(values, 0)
    above_at, below_at = at(entries.above, 0), at(entries.below, 0)
    sizes, unequal, count = rows[0], at(scratch, 0), 0
    for e in range(len(entries.above)):
        above[e] = a = given[above_at[e]] if above_at[e] >= 0 else 0.0
        below[e] = b = given[below_at[e]] if below_at[e] >= 0 else 0.0
        unequal[count] = e
        count += abs(a - b) > _ROUNDING * abs(a)
    _fill_sizes(entries, triangles, rows)
    indptr, columns, i, doubts = at(entries.indptr, 0), at(entries.columns, 0), 0, 0
    for k in range(count):
        e = unequal[k]
        while indptr[i + 1] <= e:
            i += 1
        j, gap = columns[e], abs(above[e] - below[e])
        if gap * gap > _ROUNDING**2 * sizes[i] * sizes[j]:
            return False
        if groups[i] != groups[j] and gap > _AGREEMENT * abs(above[e]):
            doubts += 1 - links[groups[i], groups[j]]
            links[groups[i], groups[j]] = links[groups[j], groups[i]] = 1
    for i in range(len(sizes)):
        for e in range(indptr[i] + 1, indptr[i + 1] if doubts else 0):
            j, a, gap = columns[e], abs(above[e]), abs(above[e] - below[e])
            if gap <= _AGREEMENT * a and a * a > _STRONG**2 * sizes[i] * sizes[j]:
                doubts -= links[groups[i], groups[j]]
                links[groups[i], groups[j]] = links[groups[j], groups[i]] = 0
    return doubts == 0


@kernel
def _fill_sizes(entries: Entries, triangles: np.ndarray, rows: np.ndarray) -> None:
    above, below, columns = at(triangles[0], 0), at(triangles[1], 0), at(entries.columns, 0)
    sizes, inverses, added, count = at(rows[0], 0), at(rows[1], 0), at(rows[2], 0), rows.shape[1]
    for i in range(count):
        sizes[i] = abs(above[entries.indptr[i]])
    for _ in range(2):  # A pressure, and then a constraint on its mean.
        missing = False
        for i in range(count):
            missing |= not sizes[i] > 0
        if not missing:
            return
        for i in range(count):
            inverses[i], added[i] = 1.0 / sizes[i] if sizes[i] > 0 else 0.0, 0.0
        for i in range(count):
            own, inverse = added[i], inverses[i]
            for e in range(entries.indptr[i] + 1, entries.indptr[i + 1]):
                own += abs(above[e] * inverses[columns[e]] * below[e])
                added[columns[e]] += abs(above[e] * inverse * below[e])
            if not sizes[i] > 0:
                sizes[i] = own


@entry_point
def sum_magnitudes(
    fronts: Fronts, panels: np.ndarray, inverses: np.ndarray, sums: np.ndarray, work: np.ndarray
) -> None:
    """Add the diagonal of |L| |D| |U|, which bounds the rounding errors, to `sums`."""
    for s in range(len(fronts.parent)):
        first, stride = fronts.first[s], fronts.stride[s]
        pivots = fronts.first[s + 1] - first
        simd.clear(at(work, 0), stride)
        for p in range(pivots):
            pivot, start = abs(1.0 / inverses[first + p]), fronts.panel_at[s] + p * stride
            sums[first + p] += work[p] + pivot
            upper, lower = at(panels[0], start), at(panels[-1], start)
            for j in range(p - p % LANES, stride, LANES):
                product = simd.magnitude(simd.times(load(upper, j), load(lower, j)))
                simd.store(work, j, simd.minus_product(load(work, j), simd.splat(-pivot), product))
        for i in range(fronts.border_at[s + 1] - fronts.border_at[s]):
            sums[fronts.border[fronts.border_at[s] + i]] += work[pivots + i]


def require_regular(matrix: sparse.csr_array, factor: Factor, unknown: int) -> None:
    """Raise `SolveError` if rounding the matrix's entries could cancel the pivot of `unknown`.

    For x = A^-1 e and y = A^-T e, that is so if y^T A x is lost in the rounding of its terms, or
    is not the e^T x that it should be.
    """
    load = np.zeros(matrix.shape[0])
    load[unknown] = 1.0
    x, y = factor.solve(load), factor.solve(load, transpose=True)
    with np.errstate(all="ignore"):
        terms = (abs(y) * (abs(matrix) @ abs(x))).sum()
        form = (y * (matrix @ x)).sum()
        if not abs(form) >= max(_LOST * terms, _PIVOT_ACCURACY * abs(form - x[unknown])):
            raise SolveError(
                "The problem's matrix is singular. It may lack a boundary condition, or a "
                "`zero_mean` that fixes a constant, such as the pressure's."
            )
