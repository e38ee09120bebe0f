"""A factored tangent matrix, and what it tells about rounding in any units."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from dinokit.data.model import SolveError
from dinokit.pde.fem.constraints import Constraints
from dinokit.pde.fem.means import SolverWithMeans, left_out
from dinokit.pde.linear.choice import choose_solver
from dinokit.pde.linear.interface import Factor, Solver, with_data
from dinokit.pde.linear.multipliers import SolverWithMultipliers
from dinokit.pde.linear.products import dot
from dinokit.pde.linear.sharing import Sharing

_LEAST_ACCURACY = 1e-4  # A matrix whose solutions keep fewer digits than this counts as singular.
_REFINEMENTS = 3


class Unknowns:
    """The degrees of freedom that are solved for, of which other ranks may share some.

    They lie in groups of one unit each. With P the `prolongation`, a state is P x plus its boundary
    values, and the equations are P^T F = 0, up to the multipliers of any zero means.
    """

    def __init__(
        self,
        pattern: sparse.csr_array,
        constraints: Constraints,
        groups: np.ndarray,
        petsc: str,
        sharing: Sharing,
        solves: float,
    ) -> None:
        """`groups` and `sharing` are those of all degrees of freedom. A matrix serves `solves`."""
        self._pattern, self._ties, self._tying = pattern, constraints.ties, None
        free, means, modes = np.flatnonzero(constraints.free), constraints.means, constraints.modes
        if self._ties is not None:
            pattern, self._tying = _tied_pattern(pattern, self._ties)
        is_shared = sharing.comm is not None
        last = free[:0] if modes is None or is_shared else free[left_out(modes[:, free])]
        inner = free[np.isin(free, last, invert=True)]
        self.order = order = np.concatenate([inner, last])
        self.sharing = sharing.part(free)
        labels = np.unique(np.concatenate(sharing.gathered(np.unique(groups[free]))))
        self.groups, self.group_count = np.searchsorted(labels, groups[order]), len(labels)
        self.noise = self.sharing.spread(
            np.random.default_rng(0).uniform(-1, 1, self.sharing.owned)
        )
        self._solver: Solver
        self._means, self.has_means = None, means is not None
        self._observed: tuple[Any, Any] = None, None
        if means is not None and is_shared:
            self._solver = SolverWithMultipliers(
                pattern, order, means, petsc, self.groups, self.sharing
            )
        else:
            own = self.groups[: len(inner)]
            self._solver = choose_solver(
                pattern, inner, petsc, groups=own, sharing=sharing.part(inner), solves=solves
            )
        if means is not None and modes is not None:
            means = means if self._ties is None else means @ self._ties
            if not is_shared:
                self._solver = SolverWithMeans(self._solver, pattern, last, means)
            means, self._modes = means[:, order], modes[:, order]
            self._means = np.linalg.solve(sharing.total(means @ self._modes.T), means)

    @property
    def are_tied(self) -> bool:
        """Whether P does more than to pick the unknowns' places."""
        return self._ties is not None

    @cached_property
    def prolongation(self) -> sparse.csr_array:
        """The matrix P."""
        return self.prolongation_by_columns.tocsr()

    @cached_property
    def prolongation_by_columns(self) -> sparse.csc_array:
        """The same in the format that is quickest after a solve."""
        whole = sparse.eye_array(self._pattern.shape[0]) if self._ties is None else self._ties
        return sparse.csc_array(whole.tocsc()[:, self.order])

    @cached_property
    def identity(self) -> sparse.csc_array:
        """The identity matrix on the unknowns."""
        return sparse.eye_array(len(self.order), format="csc")

    def observed(self, by_state: sparse.csr_array) -> sparse.csc_array:
        """Return -B P, which is kept for as long as the same B is passed."""
        if self._observed[0] is not by_state:
            self._observed = by_state, -(by_state @ self.prolongation).tocsc()
        return self._observed[1]

    def prolong(self, x: np.ndarray) -> np.ndarray:
        """Return P x, for a vector or a block."""
        whole = np.zeros((self._pattern.shape[0], *x.shape[1:]))
        whole[self.order] = x
        return whole if self._ties is None else self._ties @ whole

    def restrict[T: (np.ndarray, sparse.csr_array)](self, rows: T) -> T:
        """Return P^T times a vector or a matrix."""
        return rows[self.order] if self._ties is None else self.prolongation.T @ rows

    def without_means(self, x: np.ndarray) -> np.ndarray:
        """Return x with the zero means that are required of it."""
        if self._means is None:
            return x
        amounts = self.sharing.total(np.einsum("ki,i->k", self._means, x))
        return x - np.einsum("k,ki->i", amounts, self._modes)

    def factor(self, values: np.ndarray) -> Tangent:
        """Factor the matrix with these values as its `data`, or raise `SolveError`."""
        matrix = with_data(self._pattern, values.copy())
        tied = matrix.data if self._tying is None else self._tying @ values
        return Tangent(self, matrix, self._solver.factor(tied))

    def norms(self, x: np.ndarray) -> np.ndarray:
        """Return the length of each group's entries."""
        if self.group_count == 1:
            return np.sqrt([self.dot(x, x)])
        own = slice(self.sharing.owned)
        squares = np.bincount(self.groups[own], np.square(x[own]), self.group_count)
        return np.sqrt(self.sharing.total(squares))

    def dot(self, a: np.ndarray, b: np.ndarray) -> float:
        """Return the inner product over all ranks."""
        return float(self.sharing.total(dot(a, b, self.sharing.owned)))

    def product(self, matrix: sparse.csr_array, x: np.ndarray) -> np.ndarray:
        """Return P^T A P x, for a matrix A on all degrees of freedom."""
        return self.restrict(matrix @ self.prolong(x))


@dataclass(frozen=True, eq=False)
class Tangent:
    """The `matrix` A = dF/du on all degrees of freedom, and the `factor` of the unknowns' part."""

    unknowns: Unknowns
    matrix: sparse.csr_array
    factor: Factor

    def rounding(self, x: np.ndarray, residual: np.ndarray) -> np.ndarray:
        """Return how far rounding in the terms of A x moves each group of the solution."""
        unknowns = self.unknowns
        terms = unknowns.product(with_data(self.matrix, np.abs(self.matrix.data)), np.abs(x))
        terms = terms + np.abs(residual) if unknowns.has_means else terms
        return np.finfo(np.float64).eps * unknowns.norms(self.factor.solve(unknowns.noise * terms))

    def require_regular(self) -> None:
        """Raise `SolveError` if the matrix is singular to working precision."""
        if not (self.factor.is_regular or self._is_regular):
            raise SolveError(
                "The problem's matrix is singular, so it has no solution or many. Look for a "
                "missing boundary condition, a pressure or a rigid motion without a `zero_mean`, "
                "or a coefficient that vanishes. A nonlinear problem may need another "
                "`initial_guess`."
            )

    @cached_property
    def _is_regular(self) -> bool:
        """Whether a known x can be found again from A x. Its part in a null space never is.

        Rounding in one group may swamp another of a much larger unit at the first try. The error
        is then in proportion, and becomes the next x.
        """
        unknowns, x = self.unknowns, self.unknowns.without_means(1.5 + self.unknowns.noise)
        found = np.zeros(unknowns.group_count, dtype=bool)
        for _ in range(_REFINEMENTS):
            error = x - self.factor.solve(unknowns.product(self.matrix, x))
            found |= unknowns.norms(error) <= _LEAST_ACCURACY * unknowns.norms(x)
            if found.all() or not unknowns.sharing.is_finite(error):
                break
            x = unknowns.without_means(error)
        return bool(found.all())


def _tied_pattern(
    pattern: sparse.csr_array, ties: sparse.csr_array
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the pattern of T^T A T, and the matrix from the `data` of A to its own."""
    entries, size = pattern.tocoo(), pattern.shape[0]
    left = ties[entries.row].tocoo()
    right = ties[entries.col[left.row]].tocoo()
    keys = left.col[right.row].astype(np.int64) * size + right.col
    keys, places = np.unique(keys, return_inverse=True)
    weights = left.data[right.row] * right.data
    tying = sparse.csr_array((weights, (places, left.row[right.row])), (len(keys), pattern.nnz))
    rows, columns = (one.astype(np.int32) for one in np.divmod(keys, size))
    return sparse.csr_array((np.ones(len(keys)), (rows, columns)), pattern.shape), tying
