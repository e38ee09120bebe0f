"""The solution of a `Problem` at one parameter, with its derivatives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from dinokit.pde.arguments import directions
from dinokit.pde.fem.equations import Equations
from dinokit.pde.linear.interface import Factor


@dataclass(frozen=True, eq=False, repr=False)
class ProblemLinearization:
    """J = -B A^-1 C, for the observation B, the tangent A = dF/du and C = dF/dm.

    A is factored at the solution when the first derivative is asked for, and only then.
    """

    value: np.ndarray
    """The output q, (dQ,)."""
    _equations: Equations
    _x: np.ndarray
    _m: np.ndarray
    _observe: sparse.csr_array
    """-B on the free degrees of freedom."""
    _known_factor: Factor | None

    @property
    def state(self) -> np.ndarray:
        """The degrees of freedom of the solution u."""
        return self._equations.state(self._x)

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        """Return J @ dm, for a vector (dM,) or a block (dM, k), by tangent solves."""
        return self._factor.solve_and_apply(
            self._observe, self._coupling @ directions(dm, len(self._m))
        )

    def vjp(self, w: np.ndarray) -> np.ndarray:
        """Return J.T @ w, for a vector (dQ,) or a block (dQ, k), by adjoint solves."""
        loads = self._observe.T @ directions(w, len(self.value))
        return self._factor.solve_and_apply(self._coupling_transposed, loads, transpose=True)

    def jacobian(self) -> np.ndarray:
        """Return J, (dQ, dM), by tangent or adjoint solves, whichever are fewer."""
        if len(self._m) < len(self.value):
            return np.ascontiguousarray(self._factor.solve_and_apply(self._observe, self._coupling))
        loads = sparse.csr_array(self._observe.T)
        return self._factor.solve_and_apply(self._coupling_transposed, loads, transpose=True).T

    @cached_property
    def _factor(self) -> Factor:
        return self._known_factor or self._equations.factor(self._x, self._m)

    @cached_property
    def _coupling(self) -> sparse.csr_array:
        return self._equations.coupling(self._x, self._m, transpose=False)

    @cached_property
    def _coupling_transposed(self) -> sparse.csr_array:
        return self._equations.coupling(self._x, self._m, transpose=True)
