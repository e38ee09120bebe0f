"""A sample and its Jacobian as a careful FEniCSx user would compute them."""

from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.fem import petsc
from petsc4py import PETSc as _PETSc

from dinokit.pde import Problem

PETSc: Any = _PETSc


def newton_with_mumps(
    form: ufl.Form, u: fem.Function, conditions: list[Any], *, symmetric: bool
) -> petsc.NonlinearProblem:
    """Return FEniCSx's Newton solver with a direct linear solver."""
    options = {
        "snes_rtol": 1e-8,
        "snes_error_if_not_converged": True,
        "ksp_type": "preonly",
        "pc_type": "cholesky" if symmetric else "lu",
        "pc_factor_mat_solver_type": "mumps",
    }
    return petsc.NonlinearProblem(
        form, u, bcs=conditions, petsc_options_prefix="plain_", petsc_options=options
    )


class PlainFenicsx:
    """`NonlinearProblem` with MUMPS, then one block solve for all adjoints.

    Forms, matrices and the symbolic factorization are kept between samples, and Newton's method
    starts from the solution at the prior's mean, as dinokit's does.
    """

    def __init__(self, problem: Problem, *, symmetric: bool) -> None:
        self._u, self._m = fem.Function(problem.state_space), fem.Function(problem.parameter_space)
        form = problem.residual(self._u, self._m, ufl.TestFunction(problem.state_space))
        self._conditions, self._observe = list(problem.dirichlet), problem.observation.matrix
        self._newton = newton_with_mumps(form, self._u, self._conditions, symmetric=symmetric)
        self._coupling_form = fem.form(ufl.derivative(form, self._m))
        self._coupling = petsc.create_matrix(self._coupling_form)
        loads = self._observe.T.toarray(order="F")
        for condition in self._conditions:
            loads[condition.dof_indices()[0]] = 0.0
        self._loads = PETSc.Mat().createDense(loads.shape, array=loads, comm=PETSc.COMM_SELF)
        self._adjoints = self._loads.duplicate()
        self._start = problem.linearize(problem.prior.mean).state

    def __call__(self, m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return q and J."""
        self._m.x.array[:], self._u.x.array[:] = m, self._start
        self._newton.solve()
        snes = self._newton.solver
        snes.computeJacobian(self._newton.x, self._newton.A)
        snes.getKSP().matSolveTranspose(self._loads, self._adjoints)
        self._coupling.zeroEntries()
        petsc.assemble_matrix(self._coupling, self._coupling_form)  # type: ignore[arg-type]
        self._coupling.assemble()
        product = self._coupling.transposeMatMult(self._adjoints)
        jacobian = -product.getDenseArray().T
        product.destroy()
        return self._observe @ self._u.x.array, jacobian
