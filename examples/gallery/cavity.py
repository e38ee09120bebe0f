"""A coupled state: flow under a moving lid, with a pressure of zero mean."""

import numpy as np
from basix.ufl import element, mixed_element
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, dx, exp, grad, inner, split

from dinokit.pde import BiLaplacianPrior, Problem, Sensors, boundary_values, zero_mean


def problem(cells=24):
    box = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    pair = [element("P", "triangle", 2, shape=(2,)), element("P", "triangle", 1)]
    V, W = fem.functionspace(box, mixed_element(pair)), fem.functionspace(box, ("P", 1))
    density = fem.Constant(box, 1.0)

    def residual(u, m, v):
        (w, p), (z, r) = split(u), split(v)
        forces = exp(m) * inner(grad(w), grad(z)) + density * inner(grad(w) * w, z)
        return (forces - p * div(z) - r * div(w)) * dx

    def lid(x):
        return np.isclose(x[1], 1) * 4 * x[0] * (1 - x[0]), 0 * x[0]

    walls = boundary_values(V.sub(0), lid, lambda x: np.full(x.shape[1], True))
    return Problem(
        residual,
        state_space=V,
        state_names=["velocity", "pressure"],
        parameter_space=W,
        prior=BiLaplacianPrior(W, mean=np.log(1 / 400), variance=0.1, correlation_length=0.5),
        dirichlet=[walls, zero_mean(V.sub(1))],
        continuation={density: 0.0},  # If Newton's method fails, it starts from Stokes flow.
        observation=Sensors([(0.5, y) for y in (0.2, 0.4, 0.6, 0.8)]),
    )
