"""Conditions that relate degrees of freedom to each other: periodic boundaries and zero means."""

from dataclasses import dataclass
from typing import Any

import dolfinx
import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike
from scipy import sparse

from dinokit.data import InputError
from dinokit.pde.fem.assembly import assemble_matrix
from dinokit.pde.fem.complex_numbers import real_matrix
from dinokit.pde.fem.distributed import sharing_of
from dinokit.pde.fem.locating import as_point, locate, point_values
from dinokit.pde.fem.pieces import pieces_of
from dinokit.pde.fem.spaces import OfPoints, as_function, own_space

NEGLIGIBLE = 1e-9
"""A basis function counts as zero at a point where it is this small."""


@dataclass(frozen=True, eq=False)
class Constraints:
    """What is left to solve for: a state is `ties @ u`, where u is zero outside `free`, plus g."""

    free: np.ndarray
    """Marks the degrees of freedom that are unknowns."""
    ties: sparse.csr_array | None = None
    """None if no degree of freedom follows another."""
    means: np.ndarray | None = None
    """Rows w, for each of which w @ state = 0."""
    modes: np.ndarray | None = None
    """For each mean, as a row, the state whose multiples it rules out."""

    def of_complex_state(self) -> Constraints:
        """Return the same for a `real_vector`."""
        ties = None if self.ties is None else real_matrix(self.ties)
        rows = (
            None if own is None else np.kron(own, np.eye(2)) for own in (self.means, self.modes)
        )
        return Constraints(np.repeat(self.free, 2), ties, *rows)


@dataclass(frozen=True, eq=False)
class Periodic:
    """The `dofs` equal `weights` times the degrees of freedom `sources`, summed for each."""

    space: fem.FunctionSpace
    dofs: np.ndarray
    sources: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class ZeroMean:
    """The `means` and `modes` of `Constraints`, on the `dofs` of one subspace."""

    space: fem.FunctionSpace
    dofs: np.ndarray
    means: np.ndarray
    modes: np.ndarray


def periodic(space: fem.FunctionSpace, shift: ArrayLike, *, factor: complex = 1.0) -> Periodic:
    """Require u(x + shift) = factor u(x) on the boundary, for a space or a part `space.sub(i)`.

    Give one for each periodic direction. The two sides need not have the same nodes. A `factor` of
    -1 is antiperiodic, and exp(i k . shift) gives Bloch waves.

        >>> from dolfinx import fem, mesh
        >>> from mpi4py import MPI
        >>> V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 4, 4), ("P", 1))
        >>> torus = [periodic(V, (1, 0)), periodic(V, (0, 1))]
    """
    mesh, (inner, numbers) = space.mesh, own_space(space)
    step = as_point(shift, mesh, "The shift of a periodic boundary")
    if not (isinstance(factor, int | float | complex | np.number) and np.isclose(abs(factor), 1)):
        raise InputError(f"The periodic `factor` must be a number of modulus 1, not {factor!r}.")
    facets, entries = _far_side(mesh, step), []
    for piece in pieces_of(inner, "u"):
        own, block = piece.space, piece.space.dofmap.bs
        nodes = fem.locate_dofs_topological(own, mesh.topology.dim - 1, facets)
        if len(nodes) == 0 or not own.element.interpolation_ident:
            raise InputError(
                "Periodic boundaries need an element with nodes on the boundary, such as "
                "continuous Lagrange. Of a mixed space, give each such subspace V.sub(i)."
            )
        images = own.tabulate_dof_coordinates()[nodes] - step
        matrix = point_values(own, images, locate(mesh, images)).tocoo()
        dofs, kept = numbers[piece.dofs], np.abs(matrix.data) > NEGLIGIBLE
        rows = nodes[matrix.row // block] * block + matrix.row % block
        weights = np.where(np.abs(matrix.data - 1) < NEGLIGIBLE, 1.0, matrix.data)
        entries.append((dofs[rows[kept]], dofs[matrix.col[kept]], factor * weights[kept]))
    return Periodic(space, *map(np.concatenate, zip(*entries, strict=True)))


def zero_mean(
    space: fem.FunctionSpace, *, measure: ufl.Measure = ufl.dx, weight: OfPoints | None = None
) -> ZeroMean:
    """Require a zero integral of each component of a space, or of a part `space.sub(i)` of one.

    This fixes a constant that the equations leave open, such as that of a pressure. `measure` is
    where the integral is taken, such as `ds`. With a `weight`, a function of points, the one
    integral of `inner(weight, u)` is zero instead, which can rule out a rigid rotation.

    As with a Lagrange multiplier, loads that do not balance lose their mean over the `measure`.

        >>> from dolfinx import fem, mesh
        >>> from mpi4py import MPI
        >>> V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 4, 4), ("P", 1, (2,)))
        >>> floating = [zero_mean(V), zero_mean(V, weight=lambda x: (-x[1], x[0]))]
    """
    inner, dofs = own_space(space)
    if inner.ufl_element().is_mixed:
        raise InputError("Name the subspace whose mean is zero, as in zero_mean(V.sub(1)).")
    if not isinstance(measure, ufl.Measure) or measure.integral_type() == "interior_facet":
        raise InputError("The `measure` of a zero mean must be dx or ds, perhaps with a tag.")
    weights = np.eye(inner.value_size) if weight is None else [weight]
    modes = np.array([as_function(inner, one).x.array for one in weights])
    mass = assemble_matrix(ufl.inner(ufl.TrialFunction(inner), ufl.TestFunction(inner)) * measure)
    means = modes @ mass
    ranks = sharing_of(inner)
    if not (ranks.is_finite(means) and np.all(ranks.total(np.count_nonzero(means, axis=1)))):
        raise InputError("A zero mean integrates nothing. Check its `measure` and its `weight`.")
    return ZeroMean(space, dofs, means, modes / max(ranks.gathered(np.abs(modes).max())))


def _far_side(mesh: Any, step: np.ndarray) -> np.ndarray:
    """Return the facets of the boundary that lie one `step` beyond others."""
    topology, top = mesh.topology, mesh.topology.dim
    topology.create_connectivity(top - 1, top)
    topology.create_connectivity(top, top - 1)
    facets = dolfinx.mesh.exterior_facet_indices(topology)
    corners = mesh.geometry.x[dolfinx.mesh.entities_to_geometry(mesh, top - 1, facets)]
    inside = locate(mesh, corners.reshape(-1, 3) - step).reshape(len(facets), -1) >= 0
    facets = facets[inside.all(axis=1)]
    cells = dolfinx.mesh.compute_incident_entities(topology, facets, top - 1, top)
    centres = dolfinx.mesh.compute_midpoints(mesh, top, cells)
    if len(facets) == 0 or (locate(mesh, centres - step) >= 0).any():
        shift, extent = (
            ", ".join(f"{x:.10g}" for x in one[: mesh.geometry.dim])
            for one in (step, np.ptp(mesh.geometry.x, axis=0))
        )
        raise InputError(
            f"The shift ({shift}) does not carry one side of the mesh onto another. The mesh "
            f"measures ({extent})."
        )
    return facets


class Ties:
    """The state as `matrix` @ z, where z has unknowns, and given values where it is `fixed`."""

    def __init__(self, conditions: list[Periodic], fixed: np.ndarray) -> None:
        """Periodic copies of a fixed degree of freedom follow it, on whichever side it lies."""
        rows, self.fixed = sparse.csr_array((len(fixed),) * 2), fixed.copy()
        for one in conditions:
            rows = _with_rows(rows, one.dofs, one.sources, one.weights)
        copies = _followed(rows)
        tied = np.flatnonzero(fixed & (np.diff(rows.indptr) > 0) & (np.diff(copies.indptr) == 1))
        sources, first = np.unique(copies.indices[copies.indptr[tied]], return_index=True)
        rows = _with_rows(rows, sources, tied[first], 1 / copies.data[copies.indptr[tied[first]]])
        rows = sparse.diags_array(1.0 * ~fixed, format="csr") @ rows
        self.matrix, self.free = _followed(rows), ~fixed & (np.diff(rows.indptr) == 0)

    def pin(self, row: sparse.csr_array) -> tuple[int, complex]:
        """Spend an unknown on `row @ state = value`. Return its place, and z / value there."""
        weights = (row @ self.matrix).toarray().ravel()
        weights[np.abs(weights) <= NEGLIGIBLE * np.abs(weights).max()] = 0.0
        dof = int(np.argmax(np.abs(weights) * self.free))
        if not (self.free[dof] and weights[dof]):
            raise InputError("A value is pinned at a point where other conditions fix it already.")
        others = np.setdiff1d(np.flatnonzero(weights), dof)
        self.matrix = self.matrix + self.matrix[:, [dof]] @ sparse.csr_array(
            (-weights[others] / weights[dof], others, [0, len(others)]), (1, len(weights))
        )
        self.free[dof], self.fixed[dof] = False, True
        return dof, 1 / weights[dof]


def _with_rows(
    rows: sparse.csr_array, dofs: np.ndarray, sources: np.ndarray, weights: np.ndarray
) -> sparse.csr_array:
    kept = np.isin(np.arange(rows.shape[0]), dofs, invert=True)
    new = sparse.csr_array((weights, (dofs, sources)), rows.shape)
    return sparse.diags_array(1.0 * kept, format="csr") @ rows + new


def _followed(rows: sparse.csr_array) -> sparse.csr_array:
    """Follow u = `rows` @ u to the degrees of freedom whose rows are empty, as corners need."""
    ends = sparse.diags_array(1.0 * (np.diff(rows.indptr) == 0), format="csr")
    total = rows + ends
    for _ in range(6):
        total = total @ total
    if (total - total @ ends).nnz:
        raise InputError("The periodic conditions form a circle. Give each direction once.")
    return total
