"""A factored tangent matrix, and what it tells about rounding in any units."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from dinokit.data.model import SolveError
from dinokit.pde.linear.choice import choose_solver
from dinokit.pde.linear.interface import Factor
from dinokit.pde.linear.sharing import Sharing

_LEAST_ACCURACY = 1e-4  # A matrix whose solutions keep fewer digits than this counts as singular.
_REFINEMENTS = 3


class Unknowns:
    """The free degrees of freedom, in groups of one unit each. Other ranks may share some."""

    def __init__(
        self,
        pattern: sparse.csr_array,
        free: np.ndarray,
        groups: np.ndarray,
        petsc: str,
        sharing: Sharing,
    ) -> None:
        self._pattern, self.order, self.sharing = pattern, free, sharing
        labels = np.unique(np.concatenate(sharing.gathered(np.unique(groups[free]))))
        self.groups, self.group_count = np.searchsorted(labels, groups[free]), len(labels)
        self._solver = choose_solver(pattern, free, petsc, groups=self.groups, sharing=sharing)
        self.noise = sharing.spread(np.random.default_rng(0).uniform(-1.0, 1.0, sharing.owned))

    def factor(self, values: np.ndarray) -> Tangent:
        """Factor the matrix with these values as its `data`, or raise `SolveError`."""
        pattern = self._pattern
        matrix = sparse.csr_array((values.copy(), pattern.indices, pattern.indptr), pattern.shape)
        return Tangent(self, matrix, self._solver.factor(matrix.data))

    def norms(self, x: np.ndarray) -> np.ndarray:
        """Return the length of each group's entries."""
        if self.group_count == 1:
            return np.sqrt([self.dot(x, x)])
        own = slice(self.sharing.owned)
        squares = np.bincount(self.groups[own], np.square(x[own]), self.group_count)
        return np.sqrt(self.sharing.total(squares))

    def dot(self, a: np.ndarray, b: np.ndarray) -> float:
        """Take an inner product without BLAS, whose rounding can depend on where an array lies."""
        own = slice(self.sharing.owned)
        return float(self.sharing.total(np.einsum("i,i", a[own], b[own])))

    def product(self, matrix: sparse.csr_array, x: np.ndarray) -> np.ndarray:
        """Multiply by the unknowns' rows and columns of a matrix on all degrees of freedom."""
        whole = np.zeros(matrix.shape[1])
        whole[self.order] = x
        return (matrix @ whole)[self.order]


@dataclass(frozen=True, eq=False)
class Tangent:
    """The `matrix` A = dF/du on all degrees of freedom, and the `factor` of the unknowns' part."""

    unknowns: Unknowns
    matrix: sparse.csr_array
    factor: Factor

    def rounding(self, x: np.ndarray) -> np.ndarray:
        """Return how far rounding in the terms of A x moves each group of the solution."""
        unknowns = self.unknowns
        terms = unknowns.product(abs(self.matrix), np.abs(x))
        return np.finfo(np.float64).eps * unknowns.norms(self.factor.solve(unknowns.noise * terms))

    def require_regular(self) -> None:
        """Raise `SolveError` if the matrix is singular to working precision."""
        if not self._is_regular:
            raise SolveError(
                "The problem's matrix is singular, so it has no solution or many. Look for a "
                "missing boundary condition, a pressure or a rigid motion that nothing fixes, or "
                "a coefficient that vanishes. A nonlinear problem may need another `initial_guess`."
            )

    @cached_property
    def _is_regular(self) -> bool:
        """Whether a known x can be found again from A x. Its part in a null space never is.

        Rounding in one group may swamp another of a much larger unit at the first try. The error
        is then in proportion, and becomes the next x.
        """
        unknowns, x = self.unknowns, 1.5 + self.unknowns.noise
        found = np.zeros(unknowns.group_count, dtype=bool)
        for _ in range(_REFINEMENTS):
            error = x - self.factor.solve(unknowns.product(self.matrix, x))
            found |= unknowns.norms(error) <= _LEAST_ACCURACY * unknowns.norms(x)
            if found.all() or not unknowns.sharing.is_finite(x := error):
                break
        return bool(found.all())
