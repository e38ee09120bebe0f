"""Two ways to the products with the Jacobian of a hIPPYlib model, at a point [u, m, p]."""

from collections.abc import Callable
from typing import Any

import dolfin
import numpy as np
import scipy
from hippylib import ADJOINT, PARAMETER, STATE
from scipy import sparse

from dinokit.pde.adapters.hippylib_arrays import csr, fill, values_of


class IncrementalSolves:
    """The model's own tangent and adjoint solves, one direction at a time."""

    def __init__(
        self, model: Any, observe: sparse.csr_array, move_to: Callable[[Any, bool], None]
    ) -> None:
        self._model, self._observe, self._move_to = model, observe, move_to
        self._current: Any = None

    def __call__(self, point: list[Any], block: np.ndarray, *, adjoint: bool) -> np.ndarray:
        """Return J @ block or J.T @ block, moving hIPPYlib's one linearization point if need be."""
        model = self._model
        if self._current is not point:
            self._current = None
            self._move_to(point, True)
            self._current = point
        solution, load, change = map(model.generate_vector, (STATE, STATE, PARAMETER))

        def apply(column: np.ndarray) -> np.ndarray:
            if adjoint:
                model.solveAdjIncremental(solution, fill(load, self._observe.T @ column))
                model.applyCt(solution, change)
                return -values_of(change)
            model.applyC(fill(change, column), load)
            model.solveFwdIncremental(solution, load)
            return -(self._observe @ values_of(solution))

        return np.apply_along_axis(apply, 0, block)


class BlockSweeps:
    """All directions at once through the steps `problem.varf(u, u_old, m, v, t) = 0`.

    hIPPYlib's own solves would assemble and factor each step again for every direction.
    """

    def __init__(self, problem: Any, observe: sparse.csr_array) -> None:
        self._problem, spaces = problem, problem.Vh
        self._u, self._old, self._m = (
            dolfin.Function(spaces[k]) for k in (STATE, STATE, PARAMETER)
        )
        size = spaces[STATE].dim()
        fixed = [dof for one in problem.adj_bc or () for dof in one.get_boundary_values()]
        self._free = np.setdiff1d(np.arange(size), fixed)
        columns = observe.tocsc()
        self._observe = [columns[:, n * size + self._free] for n in range(len(problem.times))]

    def __call__(self, point: list[Any], block: np.ndarray, *, adjoint: bool) -> np.ndarray:
        """Return J @ block or J.T @ block."""
        fill(self._m.vector(), values_of(point[PARAMETER]))
        steps, sizes = (
            range(1, len(self._observe)),
            (self._observe[0].shape[0], self._m.vector().size()),
        )
        carried = np.zeros((len(self._free), *block.shape[1:]))
        total = np.zeros((sizes[adjoint], *block.shape[1:]))
        for n in reversed(steps) if adjoint else steps:
            factor, by_old, by_m = self._step(point[STATE], n)
            if adjoint:
                solved = -factor.solve(carried + self._observe[n].T @ block, "T")
                total, carried = total + by_m.T @ solved, by_old.T @ solved
            else:
                carried = -factor.solve(by_old @ carried + by_m @ block)
                total += self._observe[n] @ carried
        return total

    def _step(self, states: Any, n: int) -> tuple[Any, sparse.csr_array, sparse.csr_array]:
        problem, free = self._problem, self._free
        fill(self._u.vector(), states.data[n].get_local())
        fill(self._old.vector(), states.data[n - 1].get_local())
        test = dolfin.TestFunction(problem.Vh[ADJOINT])
        form = problem.varf(self._u, self._old, self._m, test, problem.times[n])
        by_new, by_old, by_m = (
            csr(dolfin.assemble(dolfin.derivative(form, one)))[free]
            for one in (self._u, self._old, self._m)
        )
        return scipy.sparse.linalg.splu(by_new[:, free].tocsc()), by_old[:, free], by_m
