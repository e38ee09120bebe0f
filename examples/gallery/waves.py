"""A complex form in several experiments: sound at two frequencies, with absorbing walls."""

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import SpatialCoordinate, as_vector, ds, dx, exp, grad, inner

from dinokit.pde import BiLaplacianPrior, Experiments, Problem, Sensors


def problem(cells=48):
    room = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    V, W = fem.functionspace(room, ("P", 2)), fem.functionspace(room, ("P", 1))
    speaker = 100 * exp(-((SpatialCoordinate(room) - as_vector([0.2, 0.5])) ** 2) / 0.05**2)
    k = fem.Constant(room, 1.0)

    def residual(u, m, v):
        inside = inner(grad(u), grad(v)) - inner(k**2 * exp(m) * u + speaker, v)
        return inside * dx - 1j * k * inner(u, v) * ds

    one = Problem(
        residual,
        state_space=V,
        parameter_space=W,
        prior=BiLaplacianPrior(W, variance=0.05, correlation_length=0.3),
        observation=Sensors([(0.95, y) for y in np.linspace(0.1, 0.9, 9)]),
    )
    return Experiments(one, [{k: 30.0}, {k: 15.0}])
