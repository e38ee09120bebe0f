"""Linear maps from a problem's state to its outputs."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import ufl
from dolfinx import fem, geometry
from numpy.typing import ArrayLike
from scipy import sparse

from dinokit.data import InputError
from dinokit.data.tables import read_table
from dinokit.pde.assembly import assemble_matrix, assemble_vector
from dinokit.pde.spaces import collapse, dof_coordinates, size_of


class Discretized(NamedTuple):
    """An observation on one space: q = `matrix` @ u."""

    matrix: sparse.csr_array
    coordinates: np.ndarray | None = None
    mass: sparse.csr_array | None = None


class Observation(Protocol):
    """What a `Problem` needs to turn a state into outputs."""

    def discretize(self, space: fem.FunctionSpace) -> Discretized:
        """Return the observation's matrix on this space."""


class Sensors:
    """The state at some points: an array (n, dimension), or a CSV file with columns x, y, z.

    Each sensor gives all components of the state in turn, or those of `subspace` alone.
    """

    def __init__(
        self, points: ArrayLike | os.PathLike[str], *, subspace: int | None = None
    ) -> None:
        self._points, self._subspace = points, subspace

    def discretize(self, space: fem.FunctionSpace) -> Discretized:
        """Return the matrix of point values, or raise for a sensor outside the mesh."""
        points = self._read(space.mesh.geometry.dim)
        padded = np.zeros((len(points), 3))
        padded[:, : points.shape[1]] = points
        function = fem.Function(space)
        parts = _leaves(function if self._subspace is None else function.sub(self._subspace))
        values, block = function.x.array, space.dofmap.bs
        rows = []
        for point, cell in zip(padded, _locate(space.mesh, padded), strict=True):
            dofs = (space.dofmap.cell_dofs(cell)[:, None] * block + np.arange(block)).ravel()
            columns = []
            for dof in dofs:
                values[dof] = 1.0
                columns.append(np.hstack([part.eval(point, np.array([cell])) for part in parts]))
                values[dof] = 0.0
            rows += [(dofs, weights) for weights in np.transpose(columns)]
        indices, data = (np.concatenate(part) for part in zip(*rows, strict=True))
        indptr = np.arange(len(rows) + 1) * len(rows[0][0])
        matrix = sparse.csr_array((data, indices, indptr), (len(rows), size_of(space)))
        matrix.eliminate_zeros()
        return Discretized(matrix, np.repeat(points, len(rows) // len(points), axis=0))

    def _read(self, dimension: int) -> np.ndarray:
        given = self._points
        if isinstance(given, str | os.PathLike):
            points, source = read_table(given, "xyz"[:dimension]), f" in {given}"
        else:
            try:
                points, source = np.array(given, dtype=np.float64), ""
            except (TypeError, ValueError):
                raise InputError("The sensors must be equally long rows of numbers.") from None
        if points.ndim == 2 and dimension < points.shape[1] == 3 and not source:
            points = points if points[:, dimension:].any() else points[:, :dimension]
        if points.ndim != 2 or points.shape[1] != dimension or len(points) == 0:
            raise InputError(
                f"The sensors{source} have the shape {points.shape}. They must be one row of "
                f"{dimension} coordinates for each sensor. In a file with more columns, head the "
                f"coordinates {', '.join('xyz'[:dimension])}."
            )
        if not np.isfinite(points).all():
            raise InputError("A sensor's coordinates are NaN or infinite.")
        return points


class Functionals:
    """Integrals that are linear in the state, such as `lambda u: [u * dx(1), u.dx(0) * ds(2)]`."""

    def __init__(self, forms: Callable[[Any], Sequence[ufl.Form]]) -> None:
        self._forms = forms

    def discretize(self, space: fem.FunctionSpace) -> Discretized:
        """Assemble each functional as one row."""
        rows = []
        for number, form in enumerate(self._forms(ufl.TestFunction(space))):
            try:
                rows.append(sparse.csr_array(assemble_vector(form)[None]))
            except ufl.algorithms.check_arities.ArityMismatch:
                raise InputError(f"Functional {number} is not linear in the state.") from None
            if rows[-1].nnz == 0:
                raise InputError(f"Functional {number} is zero for every state. Check its tag.")
        return Discretized(sparse.vstack(rows, format="csr"))


class FullState:
    """Every degree of freedom of the state, or of its `subspace`, measured in the L2 norm."""

    def __init__(self, *, subspace: int | None = None) -> None:
        self._subspace = subspace

    def discretize(self, space: fem.FunctionSpace) -> Discretized:
        """Return rows of the identity, with their nodes and mass matrix."""
        matrix = sparse.eye_array(size_of(space), format="csr")
        if self._subspace is not None:
            space, dofs = collapse(space.sub(self._subspace))
            matrix = matrix[dofs]
        return Discretized(matrix, dof_coordinates(space), mass_matrix(space))


def mass_matrix(space: fem.FunctionSpace) -> sparse.csr_array:
    """Return the matrix of the L2 inner product."""
    return assemble_matrix(ufl.inner(ufl.TrialFunction(space), ufl.TestFunction(space)) * ufl.dx)


def _leaves(function: fem.Function) -> list[fem.Function]:
    """Split a mixed function into parts that can be evaluated."""
    space = function.function_space
    if not space.ufl_element().is_mixed:
        return [function]
    return [leaf for i in range(space.num_sub_spaces) for leaf in _leaves(function.sub(i))]


def _locate(mesh: Any, points: np.ndarray) -> list[int]:
    """Return a cell for each point. FEniCSx's own search accepts points outside a small mesh."""
    dimension = mesh.topology.dim
    tolerance = 1e-9 * np.ptp(mesh.geometry.x, axis=0).max()
    tree = geometry.bb_tree(mesh, dimension, padding=tolerance)
    candidates = geometry.compute_collisions_points(tree, points)
    cells = []
    for number, point in enumerate(points):
        near = np.sort(candidates.links(number))
        repeated = np.tile(point, (len(near), 1))
        distances = np.empty(0)
        if len(near):
            distances = geometry.squared_distance(mesh, dimension, near, repeated)
        if distances.min(initial=np.inf) > tolerance**2:
            place = ", ".join(f"{x:.10g}" for x in point[: mesh.geometry.dim])
            raise InputError(
                f"Sensor {number} (counting from 0) at ({place}) lies outside the mesh. "
                "Move it inside or remove it."
            )
        cells.append(int(near[np.argmin(distances)]))
    return cells
