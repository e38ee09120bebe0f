"""The discrete equations F(u, m) = 0 of a problem, on its free degrees of freedom."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse

from dinokit.data import InputError
from dinokit.pde.fem.assembly import MatrixAssembler, VectorAssembler
from dinokit.pde.linear.choice import choose_solver
from dinokit.pde.linear.interface import Factor, Submatrix

Residual = Callable[[fem.Function, fem.Function, Any], ufl.Form]
"""The weak form F(u, m, v) for a state u, a parameter m and a test function v."""


class Equations:
    """Forms, patterns and the symbolic factorization, made once and used for every sample.

    The unknowns x are the state's degrees of freedom `free`, in the linear solver's order.
    """

    def __init__(
        self,
        residual: Residual,
        state_space: fem.FunctionSpace,
        parameter_space: fem.FunctionSpace,
        dirichlet: Sequence[fem.DirichletBC],
        petsc: str,
    ) -> None:
        self._u, self._m = fem.Function(state_space), fem.Function(parameter_space)
        form = residual(self._u, self._m, ufl.TestFunction(state_space))
        if not isinstance(form, ufl.Form) or len(form.arguments()) != 1:
            raise InputError("The residual must return a UFL form that is linear in v: (...) * dx.")
        for name, function in (("state u", self._u), ("parameter m", self._m)):
            if function not in form.coefficients():
                raise InputError(f"The residual does not depend on the {name} that it is given.")
        tangent = ufl.algorithms.expand_derivatives(ufl.derivative(form, self._u))
        self.is_linear = self._u not in tangent.coefficients()
        try:
            self._residual = VectorAssembler(form)
        except ufl.algorithms.check_arities.ArityMismatch:
            raise InputError("Every term of the residual must be linear in v.") from None
        self._tangent = MatrixAssembler(tangent)
        self._coupling = MatrixAssembler(ufl.derivative(form, self._m))

        self._boundary = np.zeros_like(self._u.x.array)
        fixed = np.zeros(len(self._boundary), dtype=bool)
        for condition in dirichlet:
            if not state_space._cpp_object.contains(condition.function_space):
                raise InputError("A Dirichlet condition belongs to another space than the state's.")
            condition.set(self._boundary)
            fixed[condition.dof_indices()[0]] = True
        if fixed.all():
            raise InputError("The Dirichlet conditions fix the whole state. Use a finer mesh.")
        if idle := np.count_nonzero(~fixed & (np.diff(self._tangent.matrix.indptr) == 0)):
            raise InputError(
                f"{idle} degrees of freedom of the state are in no equation. Integrate the "
                "residual over the whole mesh, or fix them with a Dirichlet condition."
            )
        self._solver = choose_solver(self._tangent.matrix, np.flatnonzero(~fixed), petsc)
        self.free = self._solver.order

    def state(self, x: np.ndarray) -> np.ndarray:
        """Return the whole state, with its boundary values."""
        u = self._boundary.copy()
        u[self.free] = x
        return u

    def residual(self, x: np.ndarray, m: np.ndarray) -> np.ndarray:
        """Return F."""
        self._load(self.state(x), m)
        return self._residual.assemble()[self.free]

    def factor(self, x: np.ndarray, m: np.ndarray) -> Factor:
        """Return the factored tangent dF/dx."""
        self._load(self.state(x), m)
        return self._solver.factor(self._tangent.assemble())

    def coupling(self, x: np.ndarray, m: np.ndarray, *, transpose: bool) -> sparse.csr_array:
        """Return dF/dm, or its transpose."""
        self._load(self.state(x), m)
        cut = self._cut_transposed if transpose else self._cut
        return cut(self._coupling.assemble())

    def lift(self, m: np.ndarray) -> np.ndarray:
        """Solve the problem linearized about u = 0, which spreads the boundary values inward."""
        self._load(np.zeros_like(self._boundary), m)
        factor = self._solver.factor(self._tangent.assemble())
        r = self._residual.assemble() + self._tangent.matrix @ self._boundary
        return -factor.solve(r[self.free])

    def _load(self, u: np.ndarray, m: np.ndarray) -> None:
        self._u.x.array[:], self._m.x.array[:] = u, m

    @cached_property
    def _cut(self) -> Submatrix:
        return self._cutter(transpose=False)

    @cached_property
    def _cut_transposed(self) -> Submatrix:
        return self._cutter(transpose=True)

    def _cutter(self, *, transpose: bool) -> Submatrix:
        pattern = self._coupling.matrix
        return Submatrix(pattern, self.free, np.arange(pattern.shape[1]), transpose=transpose)
