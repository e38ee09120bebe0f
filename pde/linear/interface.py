"""What every linear solver offers."""

from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np
from scipy import sparse

type Block = np.ndarray | sparse.sparray
COLUMNS_AT_ONCE = 64


class Factor(ABC):
    """One matrix A, ready to be solved with. Rows follow its solver's `order`."""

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
        if b.shape[1] <= COLUMNS_AT_ONCE:
            return self._solve_and_apply(left, b, transpose)
        left, starts = left.tocsc(), range(0, b.shape[1], COLUMNS_AT_ONCE)
        parts = [
            self._solve_and_apply(left, b[:, at : at + COLUMNS_AT_ONCE], transpose) for at in starts
        ]
        return np.hstack(parts)

    @abstractmethod
    def _solve_and_apply(self, left: sparse.sparray, b: Block, transpose: bool) -> np.ndarray:
        """The same for a block of at most `COLUMNS_AT_ONCE` columns."""


class Solver(Protocol):
    """Factors the part `matrix[order][:, order]` of matrices that share one pattern."""

    order: np.ndarray

    def factor(self, values: np.ndarray) -> Factor:
        """Factor the matrix with these values as its `data`, or raise `SolveError`."""


class Submatrix:
    """Cuts the same rows and columns out of many matrices with one pattern."""

    def __init__(
        self, pattern: sparse.csr_array, rows: np.ndarray, columns: np.ndarray, *, transpose: bool
    ) -> None:
        part = numbered(pattern)[rows][:, columns]
        part.sort_indices()
        self._part = part.T if transpose else part
        self._positions = self._part.data - 1

    def __call__(self, values: np.ndarray) -> sparse.sparray:
        """Return that part of the matrix with these values as its `data`: CSC if transposed."""
        part = self._part
        return type(part)((values[self._positions], part.indices, part.indptr), part.shape)


def numbered(pattern: sparse.csr_array) -> sparse.csr_array:
    """Return the matrix whose entries are their own positions in `data`, counted from 1."""
    positions = np.arange(1, pattern.nnz + 1)
    return sparse.csr_array((positions, pattern.indices, pattern.indptr), pattern.shape)
