"""A transient sample and its Jacobian as a careful FEniCSx user would compute them."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.fem import petsc
from petsc4py import PETSc as _PETSc

from dinokit.experiments.benchmarks.plain_fenicsx import plain_newton
from dinokit.pde import Sensors, TransientProblem
from dinokit.pde.presets import constants

PETSc: Any = _PETSc


class PlainSteps:
    """The preset `tumor` as a loop over `NonlinearProblem`, and a loop back with a block adjoint.

    Forms, matrices and MUMPS's symbolic Cholesky factorization are kept. The block holds only the
    adjoints of the readings that come after a step.
    """

    def __init__(self, problem: TransientProblem, solver: str) -> None:
        self.prior = problem.prior
        space, times = problem.state_space, problem.times
        self._u, self._old, self._seed = (fem.Function(space) for _ in range(3))
        self._m = fem.Function(problem.parameter_space)
        self._seed.interpolate(constants.tumor_seed)
        rate = (self._u - self._old) / float(times[1] - times[0])
        form = problem.residual(self._u, rate, self._m, ufl.TestFunction(space), None)
        self._newton = plain_newton(form, self._u, [], solver)
        self._by_old = petsc.assemble_matrix(fem.form(ufl.derivative(form, self._old)))
        self._by_old.assemble()
        self._coupling_form = fem.form(ufl.derivative(form, self._m))
        self._coupling = petsc.create_matrix(self._coupling_form)
        sensors: Any = Sensors(constants.square_sensors()).discretize(space).matrix
        self._observe = sensors.toarray()
        self._observed = np.searchsorted(times, np.asarray(problem.outputs["q"].times)).tolist()

    def linearize(self, m: np.ndarray) -> SimpleNamespace:
        """Find q and J."""
        u, old, states = self._u.x.array, self._old.x.array, [self._seed.x.array]
        self._m.x.array[:], u[:] = m, states[0]
        for _ in range(self._observed[-1]):
            old[:] = u
            self._newton.solve()
            states.append(u.copy())
        q = np.concatenate([self._observe @ states[n] for n in self._observed])
        jacobian, loads = np.zeros((len(q), len(m))), np.empty((len(u), 0))
        for n in range(self._observed[-1], 0, -1):
            if n in self._observed:
                loads = np.hstack([self._observe.T, loads])
            old[:], self._newton.x.array[:] = states[n - 1], states[n]
            loads, by_m = self._step_back(np.asfortranarray(loads))
            jacobian[-loads.shape[1] :] += by_m.T
        return SimpleNamespace(value=q, jacobian=lambda: jacobian)

    def _step_back(self, loads: np.ndarray) -> list[np.ndarray]:
        snes = self._newton.solver
        snes.computeJacobian(self._newton.x, self._newton.A)
        block = PETSc.Mat().createDense(loads.shape, array=loads, comm=PETSc.COMM_SELF)
        snes.getKSP().matSolveTranspose(block, adjoints := block.duplicate())
        self._coupling.zeroEntries()
        petsc.assemble_matrix(self._coupling, self._coupling_form)  # type: ignore[arg-type]
        self._coupling.assemble()
        products = [one.transposeMatMult(adjoints) for one in (self._by_old, self._coupling)]
        results = [-product.getDenseArray() for product in products]
        for matrix in (block, adjoints, *products):
            matrix.destroy()
        return results
