"""Solving A x + W^T y = b with W x = 0, where A may be singular and the few rows W are dense.

One unknown for each row is left out of the sparse factorization, which makes that regular and keeps
it definite. These and the multipliers y are then found from their small Schur complement.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from scipy import sparse

from dinokit.data.model import SolveError
from dinokit.pde.linear.interface import Block, Factor, Solver, Submatrix, transposed


def left_out(modes: np.ndarray) -> np.ndarray:
    """Return one unknown for each mode, such that no mix of the modes is zero on all of them."""
    return scipy.linalg.qr(modes, mode="r", pivoting=True)[1][: len(modes)]


class SolverWithMeans:
    """Has the unknowns of an `inner` solver, followed by those `last` ones that it leaves out."""

    def __init__(
        self, inner: Solver, pattern: sparse.csr_array, last: np.ndarray, means: np.ndarray
    ) -> None:
        self.order = np.concatenate([inner.order, last])
        self._inner, self._means = inner, means[:, self.order].T
        self._columns = Submatrix(pattern, self.order, last)
        self._rows = Submatrix(pattern, last, self.order)

    def factor(self, values: np.ndarray) -> Factor:
        """Factor the matrix with these values as its `data`, or raise `SolveError`."""
        cuts = self._columns(values), transposed(self._rows(values))
        borders = tuple(np.hstack([cut.toarray(), self._means]) for cut in cuts)
        return _FactorWithMeans(self._inner.factor(values), borders, self._means.shape[1])


@dataclass(frozen=True, eq=False)
class _FactorWithMeans(Factor):
    inner: Factor
    borders: tuple[np.ndarray, ...]
    """The last columns of the whole matrix and of its transpose, without the multipliers' rows."""
    count: int

    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        x = np.zeros(len(b))
        x[: -self.count] = self.inner.solve(b[: -self.count], transpose=transpose)
        rest = -np.einsum("ik,i->k", self.borders[not transpose], x)
        rest[: self.count] += b[-self.count :]
        return x + np.einsum("ik,k->i", self._responses(transpose), self._last(rest, transpose))

    def _solve_and_apply(self, left: Any, b: Block, transpose: bool) -> np.ndarray:
        first = slice(-self.count)
        left, height = left.tocsc(), left.shape[0]
        arrays = left.data, left.indices, left.indptr[first]  # A view, where a slice would copy.
        inner = sparse.csc_array(arrays, (height, left.shape[1] - self.count))
        product = self.inner.solve_and_apply(inner, b[first], transpose=transpose)
        last = self._last((b.T @ self._responses(not transpose)).T, transpose)
        return product + (left @ self._responses(transpose)) @ last

    def _last(self, rest: np.ndarray, transpose: bool) -> np.ndarray:
        return (self._inverse.T if transpose else self._inverse) @ rest

    def _responses(self, transpose: bool) -> np.ndarray:
        """Return x for a unit value of each left-out unknown and each multiplier."""
        return self._backward if transpose else self._forward

    @cached_property
    def _forward(self) -> np.ndarray:
        return self._respond(transpose=False)

    @cached_property
    def _backward(self) -> np.ndarray:
        return self._respond(transpose=True)

    def _respond(self, *, transpose: bool) -> np.ndarray:
        loads = self.borders[transpose][: -self.count].T
        solved = np.column_stack([self.inner.solve(load, transpose=transpose) for load in loads])
        return np.vstack([-solved, np.eye(self.count, 2 * self.count)])

    @cached_property
    def _inverse(self) -> np.ndarray:
        """Invert the Schur complement, scaled so that no unit decides the pivots."""
        count, (columns, rows) = self.count, self.borders
        schur = rows.T @ self._forward
        schur[:count, count:] += columns[-count:, count:]
        sizes = np.sqrt(np.einsum("ik,ik->k", np.abs(rows), np.abs(self._forward)))
        scales = 1 / np.outer(*[np.where(sizes > 0, sizes, 1.0)] * 2)
        try:
            return np.linalg.inv(schur * scales) * scales
        except np.linalg.LinAlgError:
            raise SolveError(
                "The problem's matrix is singular in spite of its zero mean."
            ) from None
