"""Linear maps from a problem's state to its outputs."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike
from scipy import sparse

from dinokit.data import InputError
from dinokit.data.readers.tables import read_table
from dinokit.pde.fem.assembly import assemble_vector, mass_matrix
from dinokit.pde.fem.locating import locate
from dinokit.pde.fem.spaces import collapse, dof_coordinates, size_of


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
        size, function = size_of(space), fem.Function(space)
        if self._subspace is None:
            parts = _leaves(function)
        else:
            parts = _leaves(function.sub(_checked_subspace(space, self._subspace)))
        values, block = function.x.array, space.dofmap.bs
        rows = []
        for number, (point, cell) in enumerate(
            zip(padded, locate(space.mesh, padded), strict=True)
        ):
            if cell is None:
                place = ", ".join(f"{x:.10g}" for x in points[number])
                raise InputError(
                    f"Sensor {number} (counting from 0) at ({place}) lies outside the mesh. "
                    "Move it inside or remove it."
                )
            dofs = (space.dofmap.cell_dofs(cell)[:, None] * block + np.arange(block)).ravel()
            columns = []
            for dof in dofs:
                values[dof] = 1.0
                columns.append(np.hstack([part.eval(point, np.array([cell])) for part in parts]))
                values[dof] = 0.0
            rows += [(dofs, weights) for weights in np.transpose(columns)]
        indices, data = (np.concatenate(part) for part in zip(*rows, strict=True))
        indptr = np.arange(len(rows) + 1) * len(rows[0][0])
        matrix = sparse.csr_array((data, indices, indptr), (len(rows), size))
        matrix.eliminate_zeros()
        return Discretized(matrix, np.repeat(points, len(rows) // len(points), axis=0))

    def _read(self, dimension: int) -> np.ndarray:
        given = self._points
        if isinstance(given, str | os.PathLike):
            points, source = read_table(given, "xyz"[:dimension]), f" in {given}"
        else:
            try:
                points, source = np.array(given, dtype=np.float64), ""
            except TypeError, ValueError:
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
            space, dofs = collapse(space.sub(_checked_subspace(space, self._subspace)))
            matrix = matrix[dofs]
        return Discretized(matrix, dof_coordinates(space), mass_matrix(space))


def _checked_subspace(space: fem.FunctionSpace, number: int) -> int:
    if not 0 <= number < space.num_sub_spaces:
        raise InputError(
            f"There is no subspace {number}: the state has {space.num_sub_spaces} parts. Count "
            "from 0, or leave `subspace` out."
        )
    return number


def _leaves(function: fem.Function) -> list[fem.Function]:
    """Split a mixed function into parts that can be evaluated."""
    space = function.function_space
    if not space.ufl_element().is_mixed:
        return [function]
    return [leaf for i in range(space.num_sub_spaces) for leaf in _leaves(function.sub(i))]
