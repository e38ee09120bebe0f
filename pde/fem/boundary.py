"""Dirichlet conditions, whose values may vary in time or be a part of the parameter."""

import inspect
from collections.abc import Sequence
from typing import Any

import dolfinx
import numpy as np
from dolfinx import fem
from scipy import sparse

from dinokit.data import InputError
from dinokit.pde.fem.known_values import arrays_of
from dinokit.pde.fem.parameters import Parameters
from dinokit.pde.fem.spaces import OfPoints, assign, collapse, size_of


def boundary_values(
    space: fem.FunctionSpace, value: Any, where: OfPoints | np.ndarray, *, profile: Any = None
) -> fem.DirichletBC:
    """Fix a space, or a part `space.sub(i)` of one, on a piece of the boundary.

    `value` is a number, one for each component, a `fem.Constant` or `fem.Function`, a function of
    points `x` (3, n), or in a transient problem a function `(x, t)`. It may also be the name of a
    part of the parameter, which is then multiplied by `profile`, any of the former. `where` is a
    function that marks points, or facets such as `facet_tags.find(3)`.

        >>> from dolfinx import fem, mesh
        >>> from mpi4py import MPI
        >>> V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 4, 4), ("P", 1))
        >>> cold = boundary_values(V, 0.0, lambda x: np.isclose(x[0], 0))
        >>> warm = boundary_values(V, "heat", lambda x: np.isclose(x[0], 1), profile=lambda x: x[1])
    """
    mesh = space.mesh
    dimension = mesh.topology.dim - 1
    mesh.topology.create_connectivity(dimension, dimension + 1)
    facets = (
        dolfinx.mesh.locate_entities_boundary(mesh, dimension, where) if callable(where) else where
    )
    if not mesh.comm.allreduce(len(facets)):
        raise InputError("A boundary condition marks no facet. Check its `where` or its tag.")
    if isinstance(value, str):
        return BoundaryValues(space, facets, 1.0 if profile is None else profile, part=value)
    if profile is not None:
        raise InputError("A `profile` multiplies a part of the parameter. Name one as the value.")
    return BoundaryValues(space, facets, value)


class BoundaryValues(fem.DirichletBC):
    """A condition that keeps its `value`, so as to follow its changes."""

    def __init__(
        self, space: fem.FunctionSpace, facets: np.ndarray, value: Any, part: str | None = None
    ) -> None:
        self.value, self.part, self.varies = value, part, _takes_time(value)
        topology, dimension = space.mesh.topology, space.mesh.topology.dim - 1
        facets = np.asarray(facets, dtype=np.int32)
        self._cells = dolfinx.mesh.compute_incident_entities(
            topology, facets, dimension, dimension + 1
        )
        if space.mesh.comm.size > 1:  # A node may lie on a facet that only another rank has.
            self._cells = np.arange(len(space.dofmap.list), dtype=np.int32)
        self.function = fem.Function(collapse(space)[0] if space.component() else space)
        if space.component():
            spaces = space, self.function.function_space
            pairs = fem.locate_dofs_topological(spaces, dimension, facets)
            condition = fem.dirichletbc(self.function, pairs, space)
            self.dofs, self.own_dofs = pairs
        else:
            nodes = fem.locate_dofs_topological(space, dimension, facets)
            condition = fem.dirichletbc(self.function, nodes)
            self.dofs = self.own_dofs = condition.dof_indices()[0]
        super().__init__(condition._cpp_object)
        self.update(0.0)

    def update(self, time: float) -> None:
        """Evaluate the value again."""
        value = (lambda x: self.value(x, time)) if self.varies else self.value
        assign(self.function, value, self._cells)


class Boundary:
    """All conditions of a problem: the `fixed` degrees of freedom have the values g(t) + G(t) m.

    Where conditions meet, the last one holds.
    """

    def __init__(
        self,
        conditions: Sequence[fem.DirichletBC],
        space: fem.FunctionSpace,
        parameters: Parameters,
    ) -> None:
        self._conditions, self._size = list(conditions), size_of(space)
        owners = np.full(self._size, -1)
        for number, condition in enumerate(self._conditions):
            if not isinstance(condition, fem.DirichletBC):
                raise InputError("`dirichlet` must be a list of results of `boundary_values`.")
            if not space._cpp_object.contains(condition.function_space):
                raise InputError("A Dirichlet condition belongs to another space than the state's.")
            owners[condition.dof_indices()[0]] = number
        self.fixed = owners >= 0
        if not space.mesh.comm.allreduce(np.count_nonzero(~self.fixed)):
            raise InputError("The Dirichlet conditions fix the whole state. Use a finer mesh.")
        self._own = [one for one in self._conditions if isinstance(one, BoundaryValues)]
        self.varies = any(one.varies for one in self._own)
        self.parts = {one.part for one in self._own if one.part}
        self.arrays = arrays_of(
            *(one.value if one in self._own else one.g for one in self._conditions)
        )
        self._is_part, self._of_m = np.zeros(self._size, dtype=bool), None
        for one in self._own:
            if one.part:
                kept = owners[one.dofs] == self._conditions.index(one)
                dofs, inner = one.dofs[kept], one.function.function_space
                rows = sparse.eye_array(self._size, format="csc")[:, dofs]
                matrix = rows @ parameters.interpolation(one.part, inner, one.own_dofs[kept])
                self._of_m = matrix if self._of_m is None else self._of_m + matrix
                self._is_part[dofs] = True

    def at(self, time: float = 0.0) -> tuple[np.ndarray, sparse.csr_array | None]:
        """Return g, and G if there is one. Both have a row for each degree of freedom."""
        values = np.zeros(self._size)
        for one in self._own:
            one.update(time)
        for condition in self._conditions:
            condition.set(values)
        if not np.isfinite(values).all():
            when = f" at t = {time:g}" * self.varies
            raise InputError(f"A boundary value is NaN or infinite{when}.")
        if self._of_m is None:
            return values, None
        return values * ~self._is_part, sparse.csr_array(sparse.diags_array(values) @ self._of_m)


def _takes_time(value: Any) -> bool:
    if not callable(value) or isinstance(value, fem.Function | fem.Constant | np.ufunc):
        return False
    arguments = inspect.signature(value).parameters.values()
    return sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments) == 2
