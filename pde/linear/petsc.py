"""Any of PETSc's solvers, chosen by its usual options, on one rank or on several."""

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
from dinokit.pde.linear.sharing import Sharing

PETSc: Any = _PETSc  # Its stubs leave out most of the module.
PIVOTED_LU = (
    "-ksp_type preonly -pc_type lu -pc_factor_mat_solver_type mumps -mat_mumps_icntl_14 200 "
    "-mat_mumps_icntl_7 5"  # With the order of METIS.
)
_NEED_SYMMETRY = {"cg", "minres", "cholesky", "icc"}
_FACTORIZATIONS = ("lu", "cholesky")
_prefixes = (f"dinokit{number}_" for number in itertools.count())


class PetscSolver:
    """Sets up a new KSP with the user's `options` for each matrix. `sharing` is that of `order`."""

    def __init__(
        self, pattern: sparse.csr_array, order: np.ndarray, options: str, sharing: Sharing
    ) -> None:
        self.order, self._sharing, self._method = order, sharing, Method(options)
        self._cut = Submatrix(pattern, order, order)

    def factor(self, values: np.ndarray) -> Factor:
        """Prepare the matrix with these values as its `data`."""
        return PetscFactor(self._method, as_petsc(self._cut(values), self._sharing), self._sharing)


def as_petsc(matrix: sparse.csr_array, sharing: Sharing) -> Any:
    """Return the sum of the ranks' matrices as a PETSc matrix. Collective."""
    if not sharing.is_finite(matrix.data):
        raise SolveError("The tangent matrix is not finite. Check the parameter's range.")
    comm = sharing.comm or PETSc.COMM_SELF
    PETSc.garbage_cleanup(comm)  # Objects of several ranks are freed only here.
    own, size = sharing.summed_matrix(matrix), (sharing.owned, sharing.starts[-1])
    places = (np.asarray(one, PETSc.IntType) for one in (own.indptr, own.indices))
    return PETSc.Mat().createAIJ((size, size), csr=(*places, own.data), comm=comm)


def is_symmetric(matrix: Any) -> bool:
    """Judge a PETSc matrix by its product with one random vector. Collective."""
    x, product, mirrored = (matrix.createVecRight() for _ in range(3))
    x.array[:] = np.random.default_rng(matrix.comm.rank).standard_normal(x.local_size)
    matrix.mult(x, product)
    matrix.multTranspose(x, mirrored)
    return bool((product - mirrored).norm() <= 1e-12 * product.norm())


class Method:
    """A solver as PETSc's options describe it. Ours have a `remedy` for a solve that fails."""

    def __init__(self, options: str, remedy: str | None = None) -> None:
        self._options, self._remedy, self._prefix = options, remedy, next(_prefixes)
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

    def set_up(self, matrix: Any) -> Any:
        """Return a KSP for one PETSc matrix."""
        ksp = PETSc.KSP().create(matrix.comm)
        ksp.setOptionsPrefix(self._prefix)
        ksp.setOperators(matrix)
        ksp.setTolerances(rtol=1e-11, atol=1e-300)
        try:
            ksp.setFromOptions()
            chosen = _NEED_SYMMETRY & {ksp.getType(), ksp.getPC().getType()}
            if chosen and not is_symmetric(matrix):
                raise InputError(
                    f"The PETSc options choose {min(chosen)}, and this problem's matrix is not "
                    "symmetric. Use gmres or lu."
                )
            ksp.setUp()
        except PETSc.Error as error:
            raise InputError(
                f"PETSc cannot use the options {self._options!r}: {str(error).splitlines()[-1]}"
            ) from error
        return ksp

    def require_convergence(self, ksp: Any) -> None:
        """Raise unless the last solve converged and read every option that the user gave."""
        reason = ksp.getConvergedReason()
        if reason > 0 and self._remedy and ksp.getType() != "preonly" and _is_deceived(ksp):
            reason = PETSc.KSP.ConvergedReason.DIVERGED_BREAKDOWN
        if reason < 0:
            names = {value: name for name, value in vars(PETSc.KSP.ConvergedReason).items()}
            raise SolveError(
                f"The linear solver ({ksp.getType()} with {ksp.getPC().getType()}) failed with "
                f"{names[reason]}. The matrix may be singular for lack of a boundary condition; if "
                f"not, {self._remedy or 'change the `petsc` options'}."
            )
        used = PETSc.Options().used
        for word in self._options.split() if self._remedy is None else ():
            if word[0] == "-" and word[1:2].isalpha() and not used(self._prefix + word[1:]):
                raise InputError(f"PETSc did not use the option {word}. Correct or remove it.")


def _is_deceived(ksp: Any) -> bool:
    """Whether the true residual is large. A preconditioner that blows up can hide that from CG."""
    load, residual = ksp.getRhs(), ksp.getRhs().duplicate()
    ksp.getOperators()[0].mult(ksp.getSolution(), residual)
    residual.axpy(-1.0, load)
    is_small = residual.norm() <= 1e-6 * load.norm()
    residual.destroy()
    return not is_small


def _forget_options(prefix: str) -> None:
    """Keep PETSc's global table from growing, and from listing its unused entries at exit."""
    database = PETSc.Options(prefix)
    for name in database.getAll():
        database.delValue(name)


class PetscFactor(Factor):
    """One factorization or preconditioner, which serves all solves with its matrix."""

    def __init__(self, method: Method, matrix: Any, sharing: Sharing) -> None:
        self._method, self._matrix, self._sharing = method, matrix, sharing
        self._ksp, self._vectors = method.set_up(matrix), matrix.createVecs()

    def solve(self, b: np.ndarray, *, transpose: bool = False) -> np.ndarray:
        """Return A^-1 b, or A^-T b, for a vector."""
        load, x = self._vectors
        load.array[:] = self._sharing.summed(b)
        ksp, by_transposing = self._choose(transpose)
        (ksp.solveTranspose if by_transposing else ksp.solve)(load, x)
        self._method.require_convergence(ksp)
        return self._sharing.spread(x.array_r.copy())

    def _solve_and_apply(self, left: sparse.sparray, b: Block, transpose: bool) -> np.ndarray:
        ksp, by_transposing = self._choose(transpose)
        if ksp.getType() != "preonly":  # A block solve reports on its last column only.
            columns = b.T if isinstance(b, np.ndarray) else (c.toarray() for c in b.T.tocsr())
            return np.column_stack([left @ self.solve(c, transpose=transpose) for c in columns])
        load = np.asfortranarray(
            self._sharing.summed(b if isinstance(b, np.ndarray) else b.toarray())
        )
        x, size = np.zeros_like(load), (self._matrix.sizes[0], (None, load.shape[1]))
        blocks = [PETSc.Mat().createDense(size, array=a, comm=ksp.comm) for a in (load, x)]
        (ksp.matSolveTranspose if by_transposing else ksp.matSolve)(*blocks)
        self._method.require_convergence(ksp)
        for block in blocks:
            block.destroy()
        return left @ self._sharing.spread(x)

    def _choose(self, transpose: bool) -> tuple[Any, bool]:
        """Return a KSP and whether to apply it transposed, which few preconditioners can."""
        if not transpose or self._ksp.getPC().getType() in _FACTORIZATIONS:
            return self._ksp, transpose
        return self._transposed_ksp, False

    @cached_property
    def _transposed_ksp(self) -> Any:
        if self._ksp.getType() in _NEED_SYMMETRY or is_symmetric(self._matrix):
            return self._ksp
        return self._method.set_up(self._matrix.transpose(PETSc.Mat()))
