"""Given values of the state, which may vary in time or be a part of the parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dolfinx
import numpy as np
from dolfinx import fem
from numpy.typing import ArrayLike
from scipy import sparse

from dinokit.data import InputError
from dinokit.pde.arguments import required_arguments
from dinokit.pde.fem.complex_numbers import real_affine
from dinokit.pde.fem.constraints import Constraints, Periodic, Ties, ZeroMean
from dinokit.pde.fem.known_values import arrays_of
from dinokit.pde.fem.locating import as_point, locate, point_values
from dinokit.pde.fem.parameters import Parameters
from dinokit.pde.fem.spaces import ComplexValueError, OfPoints, assign, own_space, size_of

type Condition = fem.DirichletBC | PinnedValue | Periodic | ZeroMean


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
    return BoundaryValues(space, np.asarray(facets, dtype=np.int32), value, profile)


def pinned_value(space: fem.FunctionSpace, value: Any, point: ArrayLike) -> PinnedValue:
    """Fix a space, or a part `space.sub(i)` of one, at one `point`, which need not be a node.

    `value` is any that `boundary_values` takes.

        >>> from dolfinx import fem, mesh
        >>> from mpi4py import MPI
        >>> V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 4, 4), ("P", 1))
        >>> ground = pinned_value(V, 0.0, (0.5, 0.1))
    """
    return PinnedValue(space, as_point(point, space.mesh, "A pinned point")[None], value)


class _Values:
    """Keeps a `value`, so as to follow its changes, and a `function` that has it in `cells`."""

    def __init__(
        self, space: fem.FunctionSpace, cells: np.ndarray, value: Any, profile: Any = None
    ) -> None:
        self.part = value if isinstance(value, str) else None
        if self.part is None and profile is not None:
            raise InputError(
                "A `profile` multiplies a part of the parameter. Name one as the value."
            )
        self.value: Any = (1.0 if profile is None else profile) if self.part else value
        self.space = space
        self.varies = (
            callable(self.value)
            and not isinstance(self.value, fem.Function | fem.Constant)
            and required_arguments(self.value) == 2
        )
        inner, self.numbers = own_space(space)
        self._cells, self.function = cells, fem.Function(inner)
        try:
            self.update(0.0)
        except ComplexValueError:
            self.function = fem.Function(inner, dtype=np.complex128)
            self.update(0.0)

    def update(self, time: float) -> None:
        """Evaluate the value again."""
        value = (lambda x: self.value(x, time)) if self.varies else self.value
        assign(self.function, value, self._cells)


class BoundaryValues(_Values, fem.DirichletBC):
    """The state's `dofs` equal the `own_dofs` of the function."""

    def __init__(
        self, space: fem.FunctionSpace, facets: np.ndarray, value: Any, profile: Any
    ) -> None:
        topology, dimension = space.mesh.topology, space.mesh.topology.dim - 1
        cells = dolfinx.mesh.compute_incident_entities(topology, facets, dimension, dimension + 1)
        if space.mesh.comm.size > 1:  # A node may lie on a facet that only another rank has.
            cells = np.arange(len(space.dofmap.list), dtype=np.int32)
        _Values.__init__(self, space, cells, value, profile)
        if space.component():
            spaces = space, self.function.function_space
            pairs = fem.locate_dofs_topological(spaces, dimension, facets)
            condition = fem.dirichletbc(self.function, pairs, space)
            self.dofs, self.own_dofs = pairs
        else:
            nodes = fem.locate_dofs_topological(space, dimension, facets)
            condition = fem.dirichletbc(self.function, nodes)
            self.dofs = self.own_dofs = condition.dof_indices()[0]
        fem.DirichletBC.__init__(self, condition._cpp_object)


class PinnedValue(_Values):
    """The `rows` give each component at the point, from the `own_dofs` of the function."""

    def __init__(self, space: fem.FunctionSpace, points: np.ndarray, value: Any) -> None:
        if space.ufl_element().is_mixed:
            raise InputError("Name the subspace to pin, as in pinned_value(V.sub(1), 0.0, point).")
        if (cells := locate(space.mesh, points))[0] < 0:
            place = ", ".join(f"{x:.10g}" for x in points[0, : space.mesh.geometry.dim])
            raise InputError(f"The pinned point ({place}) lies outside the mesh. Move it inside.")
        super().__init__(space, cells, value)
        rows = point_values(self.function.function_space, points, cells)
        self.own_dofs = np.unique(rows.indices)
        self.rows, self.dofs = rows[:, self.own_dofs], self.numbers[self.own_dofs]


@dataclass(frozen=True, eq=False)
class _Source:
    """A condition, the matrix from its values to the state's, and that from m to its part's."""

    condition: Any
    spread: sparse.csr_array
    of_m: sparse.csr_array | None

    def values(self, time: float) -> np.ndarray:
        one = self.condition
        if isinstance(one, _Values):
            one.update(time)
            return one.function.x.array[self.condition.own_dofs]
        one.set(whole := np.zeros(self.spread.shape[0], dtype=one.g.dtype))
        return whole[one.dof_indices()[0]]


class Boundary:
    """All conditions of a problem: a state is one that its `constraints` allow, plus g(t) + G(t) m.

    Where Dirichlet conditions meet, the last one holds.
    """

    def __init__(
        self, conditions: Sequence[Condition], space: fem.FunctionSpace, parameters: Parameters
    ) -> None:
        self._size, self._conditions = size_of(space), _checked(conditions, space)
        given, owners = self._of_kind(fem.DirichletBC), np.full(self._size, -1)
        for number, one in enumerate(given):
            owners[_dofs(one)] = number
        self._ties = Ties(self._of_kind(Periodic), owners >= 0)
        places = sparse.eye_array(self._size, format="csc")
        spreads = [
            places[:, _dofs(one)] * (owners[_dofs(one)] == number)
            for number, one in enumerate(given)
        ]
        for one in self._of_kind(PinnedValue):
            rows = sparse.csr_array(one.rows @ places[:, one.dofs].T)
            dofs, factors = zip(
                *(self._ties.pin(rows[[k]]) for k in range(rows.shape[0])), strict=True
            )
            given.append(one)
            spreads.append(places[:, list(dofs)] @ sparse.diags_array(np.array(factors)) @ one.rows)
        if not space.mesh.comm.allreduce(np.count_nonzero(self._ties.free)):
            raise InputError("The Dirichlet conditions fix the whole state. Use a finer mesh.")
        self._resolved = self._ties.matrix
        self._sources = [
            _Source(one, sparse.csr_array(self._resolved @ spread), _of_m(one, parameters))
            for one, spread in zip(given, spreads, strict=True)
        ]
        self._means = self._zero_means()
        own = self._of_kind(_Values)
        self.varies, self.parts = any(one.varies for one in own), {one.part for one in own} - {None}
        self.arrays = arrays_of(*(one.value if one in own else one.g for one in given))
        numbers = [self._resolved, *(source.values(0.0) for source in self._sources)]
        self.is_complex = any(one.dtype.kind == "c" for one in numbers)
        """Whether the state is complex. The problem sets this if its form is."""

    @cached_property
    def constraints(self) -> Constraints:
        """Which degrees of freedom are unknowns, and what follows from them."""
        free = self._ties.free
        ties = sparse.csr_array(self._resolved @ sparse.diags_array(1.0 * free))
        found = Constraints(free, ties if ties.nnz > free.sum() else None, *self._means)
        return found.of_complex_state() if self.is_complex else found

    def at(self, time: float = 0.0) -> tuple[np.ndarray, sparse.csr_array | None]:
        """Return g, and G if there is one. Both have a row for each degree of freedom."""
        values, by_m = np.zeros(self._size), None
        for source in self._sources:
            if not np.isfinite(own := source.values(time)).all():
                when = f" at t = {time:g}" * self.varies
                raise InputError(f"A boundary value is NaN or infinite{when}.")
            if source.of_m is None:
                values = values + source.spread @ own
            else:
                more = sparse.csr_array(source.spread @ sparse.diags_array(own) @ source.of_m)
                by_m = more if by_m is None else by_m + more
        return real_affine(values, by_m) if self.is_complex else (values, by_m)

    def _of_kind(self, kind: type) -> list[Any]:
        return [one for one in self._conditions if isinstance(one, kind)]

    def _zero_means(self) -> Sequence[np.ndarray]:
        if not (conditions := self._of_kind(ZeroMean)):
            return ()
        blocks = []
        for one in conditions:
            blocks.append(rows := np.zeros((2, len(one.means), self._size)))
            rows[..., one.dofs] = one.means, one.modes
        means, modes = np.concatenate(blocks, axis=1)
        if modes[:, self._ties.fixed].any():
            raise InputError(
                "A zero mean is for a part of the state that no Dirichlet condition or pinned "
                "value fixes. Drop one of the two, or name another subspace."
            )
        if np.linalg.matrix_rank(modes) < len(modes):
            raise InputError("One zero mean follows from the others. Give each once.")
        return means, modes


def _checked(conditions: Any, space: fem.FunctionSpace) -> list[Any]:
    conditions = list(conditions)
    for one in conditions:
        if not isinstance(one, Condition.__value__):
            raise InputError(
                "`dirichlet` must be a list of results of `boundary_values`, `pinned_value`, "
                "`periodic` or `zero_mean`."
            )
        own = one.function_space if isinstance(one, fem.DirichletBC) else one.space._cpp_object
        if not space._cpp_object.contains(own):
            raise InputError("A Dirichlet condition belongs to another space than the state's.")
    return conditions


def _dofs(condition: Any) -> np.ndarray:
    return condition.dofs if isinstance(condition, BoundaryValues) else condition.dof_indices()[0]


def _of_m(condition: Any, parameters: Parameters) -> sparse.csr_array | None:
    if not getattr(condition, "part", None):
        return None
    inner = condition.function.function_space
    return parameters.interpolation(condition.part, inner, condition.own_dofs)
