"""Several parts in SI units: a field, a number for each zone, and a control."""

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import SpatialCoordinate, as_vector, dx, exp, grad, inner, pi

from dinokit.data import LogNormalPrior, UniformPrior
from dinokit.pde import BiLaplacianPrior, Control, Field, Problem, Sensors, Zones, boundary_values


def problem(cells=40):
    land = mesh.create_rectangle(MPI.COMM_SELF, [(0, 0), (1000, 1000)], (cells, cells))
    V = fem.functionspace(land, ("P", 1))
    well = exp(-((SpatialCoordinate(land) - as_vector([700, 400])) ** 2) / 50**2) / (pi * 50**2)
    logarithm = BiLaplacianPrior(V, mean=np.log(1e-3), variance=0.5, correlation_length=400)

    def residual(u, m, v):
        return (m.transmissivity * inner(grad(u), grad(v)) + (m.pumping * well - m.rain) * v) * dx

    return Problem(
        residual,
        state_space=V,
        parameters={
            "transmissivity": Field(V, LogNormalPrior(logarithm)),  # m^2/s
            "rain": Zones(lambda x: x[1] // 250, UniformPrior(2e-9, 1e-8)),  # m/s
            "pumping": Control(1, bounds=(2e-3, 8e-3)),  # m^3/s
        },
        dirichlet=[boundary_values(V, 20.0, lambda x: np.isclose(x[0], 0))],  # m
        observation=Sensors([(x, y) for x in (200, 500, 800) for y in (200, 500, 800)]),
    )
