"""A sample and its derivatives as a careful FEniCSx user would compute them."""

import contextlib
import itertools
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.fem import petsc
from petsc4py import PETSc as _PETSc

from dinokit.pde import Experiments

PETSc: Any = _PETSc
_MUMPS = {"ksp_type": "preonly", "pc_factor_mat_solver_type": "mumps", "mat_mumps_icntl_14": 100}
_CG = {"ksp_type": "cg", "ksp_rtol": 1e-8}
SOLVERS = {
    "MUMPS Cholesky": _MUMPS | {"pc_type": "cholesky"},
    "MUMPS LU": _MUMPS | {"pc_type": "lu"},
    "CG, GAMG": _CG | {"pc_type": "gamg"},
    "CG, hypre": _CG
    | {
        "pc_type": "hypre",
        "pc_hypre_boomeramg_coarsen_type": "HMIS",
        "pc_hypre_boomeramg_interp_type": "ext+i",
        "pc_hypre_boomeramg_P_max": 4,
        "pc_hypre_boomeramg_strong_threshold": 0.25,
        "pc_hypre_boomeramg_no_CF": True,
    },
}
_prefixes = (f"plain{number}_" for number in itertools.count())


def plain_newton(form: Any, u: fem.Function, conditions: list[Any], solver: str) -> Any:
    """Return FEniCSx's own Newton solver, with one of the `SOLVERS`."""
    options = SOLVERS[solver] | {"snes_rtol": 1e-8, "snes_error_if_not_converged": True}
    return petsc.NonlinearProblem(
        form, u, bcs=conditions, petsc_options_prefix=next(_prefixes), petsc_options=options
    )


class PlainFenicsx:
    """A steady problem's form in `NonlinearProblem`, then one block solve for all derivatives.

    Forms, matrices and the symbolic factorization are kept between samples. Newton's method starts
    from the solution at the prior's centre, as dinokit's does. A linear problem is factored once,
    for all its experiments. The model is its own latest linearization.
    """

    def __init__(self, model: Any, solver: str) -> None:
        is_several = isinstance(model, Experiments)
        problem = model.problem if is_several else model
        self._experiments = model._experiments if is_several else [contextlib.nullcontext]
        self._parameters, self._u, self.prior = problem._parameters, problem._u, model.prior
        self._is_linear, self._observe = problem._equations.is_linear, problem.observation.matrix
        self._start = model.linearize(model.prior.centre).state[: len(self._u.x.array)]
        conditions, self._mean = list(problem.dirichlet), None
        if (means := problem._boundary.constraints.means) is not None:  # Pin a node, and shift.
            conditions = [fem.dirichletbc(0.0, np.zeros(1, np.int32), problem.state_space)]
            self._mean, self._start = means[0] / means.sum(), 0 * self._start
        self._fixed = np.concatenate([[], *(one.dof_indices()[0] for one in conditions)]).astype(
            int
        )
        self._newton = plain_newton(problem._form, self._u, conditions, solver)
        self._load = fem.form(problem._form)
        self._slots = list(self._parameters.slots.values())
        self._forms = [fem.form(ufl.derivative(problem._form, s.function)) for s in self._slots]
        self._couplings = [[petsc.create_matrix(f) for f in self._forms] for _ in self._experiments]

    def linearize(self, m: np.ndarray) -> PlainFenicsx:
        """Solve at `m`."""
        self._parameters.load(m)
        newton, u = self._newton, self._u.x.array
        u[:] = self._start
        if not self._is_linear:
            newton.solve()
        petsc.assign(self._u, newton.x)
        newton.solver.computeJacobian(newton.x, newton.A)
        states = self._linear_states() if self._is_linear else [u.copy()]
        for state, matrices in zip(states, self._couplings, strict=True):
            u[:] = state
            for matrix, form in zip(matrices, self._forms, strict=True):
                matrix.zeroEntries()
                petsc.assemble_matrix(matrix, form).assemble()  # type: ignore[arg-type]
        self.value = np.concatenate([self._observed(state) for state in states])
        return self

    def jacobian(self) -> np.ndarray:
        """Return J, by tangent or adjoint solves, whichever are fewer."""
        if self._parameters.size < self._observe.shape[0]:
            return self.jvp(np.eye(self._parameters.size))
        adjoints = self._solve(self._sensor_loads, transpose=True)
        return np.vstack([self._gradient(own, adjoints).T for own in self._couplings])

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        """Return J @ dm, for a block and a single experiment."""
        loads: Any = 0.0
        for matrix, slot in zip(self._couplings[0], self._slots, strict=True):
            own, expansion = dm[slot.entries], slot.placed.expansion
            loads += _product(matrix.matMult, own if expansion is None else expansion @ own)
        return -self._observed(self._solve(loads, transpose=False))

    def vjp(self, w: np.ndarray) -> np.ndarray:
        """Return J.T @ w, for a block and a single experiment."""
        return self._gradient(self._couplings[0], self._solve(self._observe.T @ w, transpose=True))

    def _linear_states(self) -> np.ndarray:
        residuals = []
        for experiment in self._experiments:
            with experiment():
                r = fem.assemble_vector(self._load).array
            residuals.append(r if self._mean is None else r - r.sum() * self._mean)
        return self._start - self._solve(np.transpose(residuals), transpose=False).T

    def _observed(self, u: np.ndarray) -> np.ndarray:
        return self._observe @ (u if self._mean is None else u - self._mean @ u)

    @cached_property
    def _sensor_loads(self) -> np.ndarray:
        loads = self._observe.T.toarray(order="F")
        return loads if self._mean is None else loads - np.outer(self._mean, loads.sum(axis=0))

    def _gradient(self, matrices: list[Any], adjoints: np.ndarray) -> np.ndarray:
        blocks = []
        for matrix, slot in zip(matrices, self._slots, strict=True):
            own, expansion = _product(matrix.transposeMatMult, adjoints), slot.placed.expansion
            blocks.append(own if expansion is None else expansion.T @ own)
        return -np.vstack(blocks)

    def _solve(self, loads: np.ndarray, *, transpose: bool) -> np.ndarray:
        loads, ksp = np.asfortranarray(loads), self._newton.solver.getKSP()
        loads[self._fixed] = 0.0
        is_lu, x = ksp.getPC().getType() == "lu", np.zeros_like(loads)
        (ksp.matSolveTranspose if transpose and is_lu else ksp.matSolve)(_dense(loads), _dense(x))
        return x


def _dense(block: np.ndarray) -> Any:
    return PETSc.Mat().createDense(block.shape, array=block, comm=PETSc.COMM_SELF)


def _product(multiply: Any, block: np.ndarray) -> np.ndarray:
    product = multiply(_dense(np.asfortranarray(block)))
    return np.array(product.getDenseArray())
