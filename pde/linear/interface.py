"""What every linear solver offers."""

from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np
from scipy import sparse

type Block = np.ndarray | sparse.sparray
COLUMNS_AT_ONCE = 64


class Factor(ABC):
    """One matrix A, ready to be solved with. Rows follow its solver's `order`."""

    is_regular = False
    """Whether the factorization has shown that A is far from singular."""
    _takes_any_width = False

    @abstractmethod
    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        """Return A^-1 b, or A^-T b, for a vector."""

    def solve_and_apply(
        self, left: sparse.sparray, b: Block, *, transpose: bool = False
    ) -> np.ndarray:
        """Return left @ A^-1 b, or left @ A^-T b, for a vector or a block of any width.

        Only a few columns of the solution exist at any time. `left` is quickest in CSC format.
        """
        if b.ndim == 1:
            return left @ self.solve(b, transpose=transpose)
        if b.shape[1] <= COLUMNS_AT_ONCE or self._takes_any_width:
            return self._solve_and_apply(left, b, transpose)
        left, starts = left.tocsc(), range(0, b.shape[1], COLUMNS_AT_ONCE)
        parts = [
            self._solve_and_apply(left, b[:, at : at + COLUMNS_AT_ONCE], transpose) for at in starts
        ]
        return np.hstack(parts)

    @abstractmethod
    def _solve_and_apply(self, left: sparse.sparray, b: Block, transpose: bool) -> np.ndarray:
        """The same for a block of at most `COLUMNS_AT_ONCE` columns, unless it takes any width."""


class Solver(Protocol):
    """Factors the part `matrix[order][:, order]` of matrices that share one pattern."""

    order: np.ndarray

    def factor(self, values: np.ndarray) -> Factor:
        """Factor the matrix with these values as its `data`, or raise `SolveError`."""


class Submatrix:
    """Cuts the same rows and columns out of many matrices with one pattern."""

    def __init__(self, pattern: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> None:
        part = numbered(pattern)[rows][:, columns]
        part.sort_indices()
        part.data -= 1
        self._positions = part

    def __call__(self, values: np.ndarray) -> sparse.sparray:
        """Return that part of the matrix with these values as its `data`."""
        return with_data(self._positions, values.take(self._positions.data))


class Product:
    """Multiplies some `rows` of many matrices with one pattern by one `right` with short rows."""

    def __init__(
        self, pattern: sparse.csr_array, rows: np.ndarray, right: sparse.csr_array
    ) -> None:
        left = numbered(pattern)[rows].tocoo()
        terms, width = right[left.col].tocoo(), right.shape[1]
        keys = left.row[terms.row].astype(np.int64) * width + terms.col
        keys, places = np.unique(keys, return_inverse=True)
        entries = terms.data, (places, left.data[terms.row] - 1)
        self._from_values = sparse.csr_array(entries, (len(keys), pattern.nnz))
        where = tuple(one.astype(np.int32) for one in np.divmod(keys, width))
        self._pattern = sparse.csr_array((np.ones(len(keys)), where), (len(rows), width))

    def __call__(self, values: np.ndarray) -> sparse.sparray:
        """Return the product for the matrix with these values as its `data`."""
        return with_data(self._pattern, self._from_values @ values)


def with_data(pattern: sparse.sparray, data: np.ndarray) -> sparse.sparray:
    """Return a matrix that shares the pattern. SciPy's constructor would check it all again."""
    matrix = object.__new__(type(pattern))
    vars(matrix).update(vars(pattern), data=data)
    return matrix


def transposed(matrix: sparse.sparray) -> sparse.sparray:
    """Return a view of a CSR or CSC matrix as its transpose, without SciPy's checks."""
    view = object.__new__(sparse.csc_array if matrix.format == "csr" else sparse.csr_array)
    vars(view).update(vars(matrix), _shape=matrix.shape[::-1])
    return view


def numbered(pattern: sparse.csr_array) -> sparse.csr_array:
    """Return the matrix whose entries are their own positions in `data`, counted from 1."""
    positions = np.arange(1, pattern.nnz + 1)
    return sparse.csr_array((positions, pattern.indices, pattern.indptr), pattern.shape)
