"""Products that NumPy and SciPy take too slowly, or with rounding that depends on addresses."""

import numpy as np
from scipy import sparse

from dinokit.pde.linear import simd, tiles
from dinokit.pde.linear.simd import LANES, aligned_rows, arrays, at, entry_point, load, plain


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


def times(matrix: sparse.sparray, block: np.ndarray) -> np.ndarray:
    """Return `matrix @ block`, for a vector or a dense block."""
    if block.ndim != 2 or matrix.format not in ("csr", "csc") or matrix.shape[1] != len(block):
        return np.asarray(matrix @ block)
    out = aligned_rows(matrix.shape[0], block.shape[1])
    out.fill(0.0)
    _add_product(arrays(matrix), matrix.format == "csr", plain(block), out)
    return out


@entry_point
def _add_product(
    matrix: tuple[np.ndarray, np.ndarray, np.ndarray],
    by_rows: bool,
    block: np.ndarray,
    out: np.ndarray,
) -> None:
    indptr, indices, data = at(matrix[0], 0), at(matrix[1], 0), at(matrix[2], 0)
    width = block.shape[1]
    whole = width - width % LANES
    for line in range(len(matrix[0]) - 1):
        start, count = indptr[line], np.intp(indptr[line + 1] - indptr[line])
        row, others = at(out if by_rows else block, line * width), at(block if by_rows else out, 0)
        pointers = row, others, at(indices, start), at(data, start)
        if by_rows:
            tiles.gather(whole, pointers, (count, width))
        else:
            tiles.scatter(whole, pointers, (count, width))
        for k in range(whole, width):
            for e in range(start, start + count):
                if by_rows:
                    row[k] += data[e] * others[indices[e] * width + k]
                else:
                    others[indices[e] * width + k] += data[e] * row[k]
