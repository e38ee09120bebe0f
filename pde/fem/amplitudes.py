"""A part of a parameter whose few numbers multiply fixed functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from dolfinx import fem
from scipy import sparse

from dinokit.data import InputError
from dinokit.pde.fem.parameter_parts import Numbers, Placed
from dinokit.pde.fem.spaces import OfPoints

_ROUNDING = np.finfo(np.float64).eps


class Amplitudes(Numbers):
    """One number for each of some `shapes`, with their `prior`. A form sees the sum of products.

    Each shape is a function of points `x` (3, n), or a `fem.Function`, and is interpolated into
    `space`. With many shapes, this assembles far more quickly than the same sum written out.

        >>> from dolfinx import mesh
        >>> from mpi4py import MPI
        >>> from dinokit.pde import Control
        >>> V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 4, 4), ("P", 1))
        >>> heating = Control(Amplitudes(V, [lambda x: x[0], lambda x: x[1]]), bounds=(0, 100))
    """

    def __init__(
        self, space: fem.FunctionSpace, shapes: Sequence[OfPoints | fem.Function], prior: Any = None
    ) -> None:
        super().__init__(len(shapes), prior)
        function, columns = fem.Function(space), []
        for number, shape in enumerate(shapes):
            function.interpolate(shape)
            if not np.isfinite(values := function.x.array).all():
                raise InputError(f"Shape {number} (counting from 0) holds NaN or infinity.")
            is_felt = np.abs(values) > _ROUNDING * np.abs(values).max()
            columns.append(sparse.csc_array((values * is_felt)[:, None]))
        self._placed = Placed(space, sparse.hstack(columns, format="csr"))

    def space_on(self, mesh: Any) -> fem.FunctionSpace:
        return self._placed.space

    def place(self, mesh: Any) -> Placed:
        return self._placed
