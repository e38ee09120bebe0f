"""The solution of a `Problem` at one parameter, with its derivatives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from dinokit.pde.arguments import directions
from dinokit.pde.fem.discretized import Discretized
from dinokit.pde.fem.equations import Equations, Given
from dinokit.pde.fem.known_values import Snapshot
from dinokit.pde.fem.stacking import Stacked
from dinokit.pde.fem.tangent import Tangent
from dinokit.pde.linear.interface import transposed
from dinokit.pde.linear.products import times

_ROWS_AT_ONCE = 128


@dataclass(frozen=True, eq=False, repr=False)
class ProblemLinearization:
    """J = D - B A^-1 C, for B = dq/du, the tangent A = dF/du, C = dF/dm and D = dq/dm.

    A is factored at the solution when the first derivative is asked for, and only then.
    """

    value: np.ndarray
    """The output q, (dQ,)."""
    _equations: Equations
    _x: np.ndarray
    _given: Given
    _snapshot: Snapshot
    _observation: Discretized
    _boundary_by_m: sparse.csr_array | None
    _known_tangent: Tangent | None

    @property
    def state(self) -> np.ndarray:
        """The degrees of freedom of the solution u."""
        return self._equations.state(self._x, self._given)

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        """Return J @ dm, for a vector (dM,) or a block (dM, k), by tangent solves."""
        dm, (observe, direct) = directions(dm, len(self._given.m)), self._outputs
        change = self._tangent.factor.solve_and_apply(observe, times(self._coupling, dm))
        return change if direct is None else change + direct @ dm

    def vjp(self, w: np.ndarray) -> np.ndarray:
        """Return J.T @ w, for a vector (dQ,) or a block (dQ, k), by adjoint solves."""
        w, (observe, direct) = directions(w, len(self.value)), self._outputs
        factor, left = self._tangent.factor, transposed(self._coupling)
        change = factor.solve_and_apply(left, times(transposed(observe), w), transpose=True)
        return change if direct is None else change + direct.T @ w

    def jacobian(self) -> np.ndarray:
        """Return J, (dQ, dM), by tangent or adjoint solves, whichever are fewer."""
        factor, (observe, direct) = self._tangent.factor, self._outputs
        if len(self._given.m) < len(self.value):
            whole = np.ascontiguousarray(factor.solve_and_apply(observe, self._coupling))
        else:
            left, loads = transposed(self._coupling), transposed(observe)
            whole = factor.solve_and_apply(left, loads, transpose=True).T
        return whole if direct is None else whole + direct

    def _rows(self, adjoints: np.ndarray, some: slice) -> np.ndarray:
        """Return `some` rows of J for outputs without m, given their adjoint states."""
        with self._snapshot.restored():
            rows = self._equations.weighted_coupling(self._x, self._given, adjoints)
        if (moved := self._boundary_by_m) is None or (direct := self._outputs[1]) is None:
            return rows
        return rows + adjoints.T @ (self._tangent.matrix @ moved) + direct[some]

    @cached_property
    def _outputs(self) -> tuple[sparse.csr_array, sparse.csr_array | None]:
        """-B on the unknowns, and D with what the boundary values add to it."""
        with self._snapshot.restored():
            by_state, direct = self._observation.derivatives(self.state, self._given.m)
        if self._boundary_by_m is not None:
            fixed = by_state @ self._boundary_by_m
            direct = fixed if direct is None else direct + fixed
        return self._equations.unknowns.observed(by_state), direct

    @cached_property
    def _tangent(self) -> Tangent:
        with self._snapshot.restored():
            return self._known_tangent or self._equations.tangent(self._x, self._given)

    @cached_property
    def _coupling(self) -> sparse.csr_array:
        with self._snapshot.restored():
            coupling = self._equations.coupling(self._x, self._given)
        if self._boundary_by_m is None:
            return coupling
        fixed = self._equations.unknowns.restrict(self._tangent.matrix @ self._boundary_by_m)
        return sparse.csr_array(coupling + fixed)


class SharedLinearization(Stacked):
    """Experiments with one factorization. If they are also observed alike, they share adjoints.

    Then J_e = D_e - (B A^-1) C_e for each experiment e, and B A^-1 is found once.
    """

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        """Return J @ dm, for a vector (dM,) or a block (dM, k)."""
        dm = directions(dm, self._columns)
        return self.jacobian() @ dm if self._jacobian_is_quicker(dm) else super().jvp(dm)

    def vjp(self, w: np.ndarray) -> np.ndarray:
        """Return J.T @ w, for a vector (dQ,) or a block (dQ, k)."""
        w = directions(w, len(self.value))
        return self.jacobian().T @ w if self._jacobian_is_quicker(w) else super().vjp(w)

    def jacobian(self) -> np.ndarray:
        """Return J, (dQ, dM)."""
        members, first = self.experiments, self.experiments[0]
        if not self._shares_adjoints or self._columns * len(members) < len(first.value):
            return super().jacobian()
        (observe, _), factor = first._outputs, first._tangent.factor
        unknowns, rows = first._equations.unknowns, len(first.value)
        whole = np.empty((len(members), rows, self._columns))
        for start in range(0, rows, _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            loads = transposed(observe if rows <= _ROWS_AT_ONCE else observe[some])
            adjoints = factor.solve_and_apply(
                unknowns.prolongation_by_columns, loads, transpose=True
            )
            adjoints = np.ascontiguousarray(adjoints)
            for one, own in zip(members, whole, strict=True):
                own[some] = one._rows(adjoints, some)
        return whole.reshape(-1, self._columns)

    @property
    def _shares_adjoints(self) -> bool:
        first, *others = (one._observation for one in self.experiments)
        return bool(others) and first.matrix is not None and all(one is first for one in others)

    def _jacobian_is_quicker(self, block: np.ndarray) -> bool:
        rows = len(self.experiments[0].value)
        return block.ndim == 2 and self._shares_adjoints and rows <= block.shape[1]
