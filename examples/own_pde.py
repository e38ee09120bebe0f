"""A problem of your own: dinokit run examples/own_pde.py:problem --out runs/own"""

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import ds, dx, exp, grad, inner

from dinokit.pde import BiLaplacianPrior, Problem, Sensors, boundary_values


def problem(cells=32, cooling=2.0):
    """-div(exp(m) grad u) + u^3 = 1, with u = 0 on the left and a Robin condition elsewhere."""
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    states, parameters = fem.functionspace(square, ("P", 2)), fem.functionspace(square, ("P", 1))

    def residual(u, m, v):
        return (exp(m) * inner(grad(u), grad(v)) + (u**3 - 1) * v) * dx + cooling * u * v * ds

    return Problem(
        residual,
        state_space=states,
        parameter_space=parameters,
        dirichlet=[boundary_values(states, 0.0, lambda x: np.isclose(x[0], 0.0))],
        prior=BiLaplacianPrior(parameters, variance=0.5, correlation_length=0.4),
        observation=Sensors([(x, y) for x in (0.3, 0.6, 0.9) for y in (0.2, 0.5, 0.8)]),
    )
