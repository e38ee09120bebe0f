"""Any of PETSc's solvers, chosen by its usual options."""

import itertools
import weakref
from functools import cached_property
from typing import Any

import numpy as np
from petsc4py import PETSc as _PETSc
from scipy import sparse

from dinokit.data import InputError
from dinokit.data.model import SolveError
from dinokit.pde.linear.interface import Block, Factor, Submatrix

PETSc: Any = _PETSc  # Its stubs leave out most of the module.
_NEED_SYMMETRY = {"cg", "minres", "cholesky", "icc"}
_FACTORIZATIONS = ("lu", "cholesky")
_prefixes = (f"dinokit{number}_" for number in itertools.count())


class PetscSolver:
    """Sets up a new KSP for each matrix."""

    def __init__(self, pattern: sparse.csr_array, order: np.ndarray, options: str) -> None:
        self.order, self.options = order, options
        self._cut = Submatrix(pattern, order, order, transpose=False)
        self._prefix = next(_prefixes)
        database = PETSc.Options(self._prefix)
        database.prefixPush(self._prefix)
        database.insertString(options)
        database.prefixPop()
        method, preconditioner = (database.getString(key, "") for key in ("ksp_type", "pc_type"))
        if method in ("preonly", "none") and preconditioner not in _FACTORIZATIONS:
            # PETSc reports one application of any preconditioner as converged. Newton's method
            # would make up for its error, and the Jacobians would keep it.
            database["ksp_type"] = "gmres"
        weakref.finalize(self, _forget_options, self._prefix)

    def factor(self, values: np.ndarray) -> Factor:
        """Prepare the matrix with these values as its `data`."""
        if not np.isfinite(values).all():
            raise SolveError("The tangent matrix is not finite. Check the parameter's range.")
        return _PetscFactor(self, self._cut(values))

    def set_up(self, matrix: sparse.csr_array) -> Any:
        """Return a KSP for one matrix."""
        csr = (matrix.indptr.astype(PETSc.IntType), matrix.indices.astype(PETSc.IntType))
        operator = PETSc.Mat().createAIJ(
            matrix.shape, csr=(*csr, matrix.data), comm=PETSc.COMM_SELF
        )
        ksp = PETSc.KSP().create(PETSc.COMM_SELF)
        ksp.setOptionsPrefix(self._prefix)
        ksp.setOperators(operator)
        ksp.setTolerances(rtol=1e-11, atol=1e-300)
        try:
            ksp.setFromOptions()
            chosen = _NEED_SYMMETRY & {ksp.getType(), ksp.getPC().getType()}
            if chosen and abs(matrix - matrix.T).max() > 1e-12 * abs(matrix).max():
                raise InputError(
                    f"The PETSc options choose {chosen.pop()}, and this problem's matrix is not "
                    "symmetric. Use gmres or lu."
                )
            ksp.setUp()
        except PETSc.Error as error:
            raise InputError(
                f"PETSc cannot use the options {self.options!r}: {str(error).splitlines()[-1]}"
            ) from error
        return ksp

    def require_convergence(self, ksp: Any) -> None:
        """Raise unless the last solve converged and read every option that the user gave."""
        reason = ksp.getConvergedReason()
        if reason < 0:
            names = {value: name for name, value in vars(PETSc.KSP.ConvergedReason).items()}
            raise SolveError(
                f"The linear solver ({self.options}) failed with {names[reason]}. The matrix may "
                "be singular for lack of a boundary condition; if not, change the `petsc` options."
            )
        used = PETSc.Options().used
        for word in self.options.split():
            if word[0] == "-" and word[1:2].isalpha() and not used(self._prefix + word[1:]):
                raise InputError(f"PETSc did not use the option {word}. Correct or remove it.")


def _forget_options(prefix: str) -> None:
    """Keep PETSc's global table from growing, and from listing its unused entries at exit."""
    database = PETSc.Options(prefix)
    for name in database.getAll():
        database.delValue(name)


class _PetscFactor(Factor):
    def __init__(self, solver: PetscSolver, matrix: sparse.csr_array) -> None:
        self._solver, self._matrix = solver, matrix
        self._ksp = solver.set_up(matrix)

    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        x = np.zeros(len(b))
        arrays = (np.array(b, dtype=np.float64), x)
        vectors = [PETSc.Vec().createWithArray(array, comm=PETSc.COMM_SELF) for array in arrays]
        ksp, by_transposing = self._choose(transpose)
        (ksp.solveTranspose if by_transposing else ksp.solve)(*vectors)
        self._solver.require_convergence(ksp)
        return x

    def _solve_and_apply(self, left: sparse.csr_array, b: Block, transpose: bool) -> np.ndarray:
        dense = np.asfortranarray(b if isinstance(b, np.ndarray) else b.toarray())
        ksp, by_transposing = self._choose(transpose)
        if ksp.getType() != "preonly":  # A block solve reports on its last column only.
            return left @ np.column_stack([self.solve(c, transpose=transpose) for c in dense.T])
        x = np.zeros_like(dense)
        blocks = [
            PETSc.Mat().createDense(a.shape, array=a, comm=PETSc.COMM_SELF) for a in (dense, x)
        ]
        (ksp.matSolveTranspose if by_transposing else ksp.matSolve)(*blocks)
        self._solver.require_convergence(ksp)
        return left @ blocks[1].getDenseArray()

    def _choose(self, transpose: bool) -> tuple[Any, bool]:
        """Return a KSP and whether to apply it transposed, which few preconditioners can."""
        if not transpose or self._ksp.getPC().getType() in _FACTORIZATIONS:
            return self._ksp, transpose
        return self._transposed_ksp, False

    @cached_property
    def _transposed_ksp(self) -> Any:
        if self._ksp.getType() in _NEED_SYMMETRY:
            return self._ksp
        return self._solver.set_up(sparse.csr_array(self._matrix.T))
