"""In time: a population that grows and spreads."""

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dx, exp, grad, inner

from dinokit.pde import BiLaplacianPrior, Sensors, TransientProblem


def problem(cells=40):
    V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, cells, cells), ("P", 1))

    def residual(u, u_t, m, v, t):
        return ((u_t - 8 * u * (1 - u)) * v + exp(m) * inner(grad(u), grad(v))) * dx

    return TransientProblem(
        residual,
        state_space=V,
        parameter_space=V,
        prior=BiLaplacianPrior(V, mean=-4.0, variance=1.0, correlation_length=0.4),
        initial=lambda x: np.exp(-50 * (x[0] ** 2 + x[1] ** 2)),
        end=1.5,
        step=0.05,
        scheme="bdf2",
        observation=Sensors([(x, x) for x in (0.1, 0.25, 0.4, 0.55)]),
        observe_at=np.linspace(0.1, 1.5, 15),
    )
