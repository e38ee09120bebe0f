"""The default solvers for a matrix that lies on several ranks, or is too costly to factor."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from dinokit.data.model import SolveError
from dinokit.pde.linear.interface import Block, Factor, Solver, Submatrix
from dinokit.pde.linear.petsc import PIVOTED_LU, Method, PetscFactor, as_petsc, is_symmetric
from dinokit.pde.linear.sharing import Sharing


def _multigrid(prefix: str = "", *more: str) -> str:
    """Return the options of hypre's algebraic multigrid, with the coarsening that suits 3D."""
    settings = "coarsen_type HMIS", "interp_type ext+i", "P_max 4", "strong_threshold 0.25"
    # Smoothing in the order of memory, not coarse points first, halves the time.
    tuning = " ".join(f"-{prefix}pc_hypre_boomeramg_{one}" for one in (*settings, "no_CF", *more))
    return f"-{prefix}pc_type hypre {tuning}"


# One sweep on the way down and its mirror image on the way up keep the cycle symmetric.
_CG = "-ksp_type cg " + _multigrid(
    "", "relax_type_down l1-Gauss-Seidel", "relax_type_up backward-l1-Gauss-Seidel"
)
_GMRES = (
    "-ksp_type gmres -ksp_pc_side right -ksp_rtol 1e-12 -ksp_gmres_restart 100 -ksp_max_it 3000"
)
_OPTIONS = {
    "factored": PIVOTED_LU,
    "symmetric": f"{_CG} -ksp_max_it 3000",
    "briefly": f"{_CG} -ksp_max_it 50",
    "unsymmetric": f"{_GMRES} {_multigrid()}",
    "saddle": f"{_GMRES} -pc_type fieldsplit -pc_fieldsplit_detect_saddle_point "
    "-pc_fieldsplit_type schur -pc_fieldsplit_schur_fact_type upper "
    "-pc_fieldsplit_schur_precondition selfp -fieldsplit_0_ksp_type preonly "
    f"-fieldsplit_1_ksp_type preonly {_multigrid('fieldsplit_0_')} {_multigrid('fieldsplit_1_')}",
    "any": f"{_GMRES} -pc_type asm -sub_pc_factor_levels 2 -sub_pc_factor_shift_type nonzero",
}
_REMEDY = (
    "give it the memory for a factorization, with fewer ranks on a node or a larger "
    "`ranks_per_sample`, or choose a solver with `petsc`"
)


class LargeSolver:
    """Factors with MUMPS, or else iterates with a multigrid method that suits the matrix.

    `groups` gives each unknown the number of its unit. The matrix is first freed of these units.
    """

    def __init__(
        self,
        pattern: sparse.csr_array,
        order: np.ndarray,
        groups: np.ndarray,
        sharing: Sharing,
        *,
        factors: bool,
    ) -> None:
        self.order, self._groups, self._sharing, self._factors = order, groups, sharing, factors
        self._cut = Submatrix(pattern, order, order)
        self._group_count = 1 + max(sharing.gathered(groups.max(initial=0)))
        self._methods = {kind: Method(options, _REMEDY) for kind, options in _OPTIONS.items()}

    def factor(self, values: np.ndarray) -> Factor:
        """Prepare the matrix with these values as its `data`, or raise `SolveError`."""
        kind, prepare = self.examine(values)
        if self._factors:
            return prepare(kind)
        return _WithLastResort(prepare(kind), lambda: prepare("any"))  # Multigrid fails on waves.

    def examine(self, values: np.ndarray) -> tuple[str, Callable[[str], Factor]]:
        """Return the kind of method that suits a matrix, and what prepares it for any kind."""
        own = self._cut(values)
        rows, columns = self._scales(own)
        own.data *= np.repeat(rows, np.diff(own.indptr))
        own.data *= columns[own.indices]
        matrix = as_petsc(own, self._sharing)

        def prepare(kind: str) -> Factor:
            inner = PetscFactor(self._methods[kind], matrix, self._sharing)
            return _ScaledFactor(inner, rows, columns)

        return self._kind(matrix), prepare

    def _kind(self, matrix: Any) -> str:
        if self._factors:
            return "factored"
        if self._sharing.total(not matrix.getDiagonal().array_r.all()):
            return "saddle"
        return "symmetric" if is_symmetric(matrix) else "unsymmetric"

    def _scales(self, matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
        """Return factors for the rows and columns that bring each block between groups near 1.

        They fit the logarithms of the blocks' sizes by least squares, so any units cancel. Blocks
        on the diagonal count most, and become positive.
        """
        groups, count = self._groups, self._group_count
        members = sparse.eye_array(count, format="csr")[groups]
        blocks = self._sharing.total((members.T @ (abs(matrix) @ members)).toarray())
        sizes = self._sharing.total(np.bincount(groups[: self._sharing.owned], minlength=count))
        signs = np.copysign(1, self._sharing.total(members.T @ matrix.diagonal()))
        i, j = np.nonzero(np.isfinite(blocks) & (blocks > 0))
        weights, picks = np.where(i == j, 1e3, 1.0), np.eye(2 * count)
        logarithms = np.log(blocks[i, j] / np.sqrt(sizes[i] * sizes[j]))
        fit = np.linalg.lstsq(
            weights[:, None] * (picks[i] + picks[count + j]), weights * logarithms
        )
        scales = np.exp(-fit[0])
        return (signs * scales[:count])[groups], scales[count:][groups]


class HastySolver:
    """Iterates on a symmetric matrix for as long as that converges quickly, and else factors it."""

    def __init__(self, iterative: LargeSolver, make_direct: Callable[[], Solver]) -> None:
        self.order, self._iterative = iterative.order, iterative
        self._direct = functools.cache(make_direct)

    def factor(self, values: np.ndarray) -> Factor:
        """Prepare the matrix with these values as its `data`, or raise `SolveError`."""
        (kind, prepare), values = self._iterative.examine(values), values.copy()
        if kind == "symmetric":
            return _WithLastResort(prepare("briefly"), lambda: self._direct().factor(values))
        del prepare
        return self._direct().factor(values)


@dataclass(frozen=True, eq=False)
class _ScaledFactor(Factor):
    """A factor of A, from the `inner` one of diag(`rows`) A diag(`columns`)."""

    inner: Factor
    rows: np.ndarray
    columns: np.ndarray

    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        before, after = (self.columns, self.rows) if transpose else (self.rows, self.columns)
        return after * self.inner.solve(before * b, transpose=transpose)

    def _solve_and_apply(self, left: sparse.sparray, b: Block, transpose: bool) -> np.ndarray:
        before, after = (self.columns, self.rows) if transpose else (self.rows, self.columns)
        scaled = left @ sparse.diags_array(after), sparse.diags_array(before) @ b
        return self.inner.solve_and_apply(*scaled, transpose=transpose)


@dataclass(eq=False)
class _WithLastResort(Factor):
    """The first solve that fails hands over from the `inner` factor to the `last_resort`."""

    inner: Factor
    last_resort: Callable[[], Factor] | None

    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        return self._try(lambda: self.inner.solve(b, transpose=transpose))

    def _solve_and_apply(self, left: sparse.sparray, b: Block, transpose: bool) -> np.ndarray:
        return self._try(lambda: self.inner.solve_and_apply(left, b, transpose=transpose))

    def _try(self, solve: Callable[[], np.ndarray]) -> np.ndarray:
        if self.last_resort is not None:
            with contextlib.suppress(SolveError):
                return solve()
            self.inner, self.last_resort = self.last_resort(), None
        return solve()
