"""The default solver: a fast factorization where it is safe, and pivoted LU where it is not."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from dinokit.pde.linear import elimination, substitution
from dinokit.pde.linear.fronts import analyse
from dinokit.pde.linear.interface import COLUMNS_AT_ONCE, Block, Factor, Solver
from dinokit.pde.linear.simd import aligned_empty, padded

_PIVOTED_LU = (
    "-ksp_type preonly -pc_type lu -pc_factor_mat_solver_type mumps -mat_mumps_icntl_14 200"
)
_LARGEST_MULTIPLIER = 100.0  # What threshold pivoting allows by default in MUMPS.


class DirectSolver:
    """Judges each matrix by its values, so that no choice depends on an earlier sample.

    A symmetric matrix gets L D L^T, kept only if the pivots prove it definite. Any other gets
    L D U, kept only if no multiplier is large. What fails its test goes to MUMPS.
    """

    def __init__(self, pattern: sparse.csr_array, unknowns: np.ndarray) -> None:
        self._pattern = pattern
        self.analysis = analyse(pattern, unknowns)
        self.order = self.analysis.order
        self._work = _aligned_rows(2, self.analysis.workspace_size)
        self._work[:] = 0.0

    def factor(self, values: np.ndarray) -> Factor:
        """Factor the matrix with these values as its `data`, or raise `SolveError`."""
        plan = self.analysis
        entries = np.empty((2, len(plan.upper)))
        symmetric = elimination.split_triangles(values, plan.upper, plan.mirror, entries)
        sides = 1 if symmetric else 2
        panels = _aligned_rows(sides, plan.fronts.panel_at[-1])
        inverses = np.empty(len(self.order))
        elimination.factor(plan.fronts, entries[:sides], self._work[:sides], panels, inverses)
        if np.isfinite(inverses).all() and (
            (inverses > 0).all() or (inverses < 0).all()
            if symmetric
            else elimination.largest_multiplier(plan.fronts, panels) <= _LARGEST_MULTIPLIER
        ):
            return FrontalFactor(self, panels, inverses)
        return self._pivoting.factor(values)

    @cached_property
    def block_workspace(self) -> tuple[np.ndarray, np.ndarray]:
        """Room for a block of solutions and for its rows in one front."""
        rows = len(self.order), int(self.analysis.fronts.stride.max())
        return aligned_empty(rows[0] * COLUMNS_AT_ONCE), aligned_empty(rows[1] * COLUMNS_AT_ONCE)

    @cached_property
    def _pivoting(self) -> Solver:
        from dinokit.pde.linear.petsc import PetscSolver

        return PetscSolver(self._pattern, self.order, _PIVOTED_LU)


@dataclass(frozen=True)
class FrontalFactor(Factor):
    """The panels and inverse pivots of `elimination.factor`."""

    solver: DirectSolver
    panels: np.ndarray
    inverses: np.ndarray

    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        """Return A^-1 b, or A^-T b, for a vector."""
        x = np.array(b, dtype=np.float64)
        substitution.solve_vector(self.solver.analysis.fronts, *self._triangles(transpose), x)
        return x

    def _solve_and_apply(self, left: sparse.csr_array, b: Block, transpose: bool) -> np.ndarray:
        size, count = b.shape
        width = padded(count)
        flat, work = self.solver.block_workspace
        x = flat[: size * width].reshape(size, width)
        if isinstance(b, np.ndarray):
            x[:, :count], x[:, count:] = b, 0.0
            touched = np.ones(size, dtype=bool)
        else:
            entries = b.tocoo()
            x[:] = 0.0
            x[entries.row, entries.col] = entries.data
            touched = np.diff(b.indptr) > 0
        fronts = self.solver.analysis.fronts
        substitution.solve_block(fronts, *self._triangles(transpose), flat, width, touched, work)
        product = np.empty(left.shape[0] * width)
        substitution.sparse_product(left.indptr, left.indices, left.data, flat, width, product)
        return product.reshape(left.shape[0], width)[:, :count]

    def _triangles(self, transpose: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        lower, upper = (0, -1) if transpose else (-1, 0)
        return self.panels[lower], self.inverses, self.panels[upper]


def _aligned_rows(rows: int, size: int) -> np.ndarray:
    return aligned_empty(rows * size).reshape(rows, size)
