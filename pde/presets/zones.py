"""The benchmark of Aristoff and Bangerth, SIAM Review 65(4), 2023."""

from typing import Annotated

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from pydantic import Field
from ufl import dx, exp, grad, inner

from dinokit.data import IndependentPrior
from dinokit.pde import Problem, Sensors, Zones, boundary_values


def zones(
    cells: Annotated[int, Field(ge=8, le=4096, multiple_of=8)] = 32,
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> Problem:
    """-div(exp(m) grad u) = 10, with one value of m in each of 8 x 8 zones, and 169 sensors."""
    square = mesh.create_unit_square(comm, cells, cells, mesh.CellType.quadrilateral)
    states = fem.functionspace(square, ("Q", 1))
    blocks = Zones(lambda x: 8 * (8 * x[1] // 1) + 8 * x[0] // 1, IndependentPrior(4.0, 2.0))
    return Problem(
        lambda u, m, v: (exp(m.m) * inner(grad(u), grad(v)) - 10 * v) * dx,
        state_space=states,
        parameters={"m": blocks},
        dirichlet=[boundary_values(states, 0.0, lambda x: np.full(x.shape[1], True))],
        observation=Sensors([(i / 14, j / 14) for i in range(1, 14) for j in range(1, 14)]),
    )
