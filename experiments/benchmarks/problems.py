"""Problems that only the benchmarks use."""

from typing import Any

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.spatial import Delaunay
from ufl import div, exp, grad, inner

from dinokit.data import LevelSetPrior
from dinokit.pde import BiLaplacianPrior, FullState, Problem, Sensors, boundary_values


def stokes(cells: int = 40, comm: Any = MPI.COMM_SELF) -> Problem:
    """Taylor-Hood flow through a channel with the viscosity exp(m), and 25 velocity sensors."""
    square = mesh.create_unit_square(comm, cells, cells)
    velocity = basix.ufl.element("P", "triangle", 2, shape=(2,))
    pressure = basix.ufl.element("P", "triangle", 1)
    states = fem.functionspace(square, basix.ufl.mixed_element([velocity, pressure]))
    parameters = fem.functionspace(square, ("P", 1))

    def residual(state: Any, m: Any, test: Any) -> ufl.Form:
        (u, p), (v, q) = ufl.split(state), ufl.split(test)
        return (exp(m) * inner(grad(u), grad(v)) - p * div(v) - q * div(u)) * ufl.dx(degree=4)

    def profile(x: np.ndarray) -> tuple[np.ndarray, float]:
        return x[1] * (1 - x[1]), 0.0

    places = np.linspace(0.1, 0.9, 5)
    return Problem(
        residual,
        state_space=states,
        parameter_space=parameters,
        dirichlet=[
            boundary_values(states.sub(0), profile, lambda x: (x[0] < 1e-9) | (x[1] % 1 < 1e-9))
        ],
        prior=BiLaplacianPrior(parameters, variance=0.5, correlation_length=0.4),
        observation=Sensors([(x, y) for x in places for y in places], subspace=0),
    )


def cube(cells: int = 46, degree: int = 1, sensors: int = 50, comm: Any = MPI.COMM_SELF) -> Problem:
    """-div(exp(m) grad u) = 1 in the unit cube, with (cells degree + 1)^3 nodes."""
    domain = mesh.create_unit_cube(comm, cells, cells, cells)
    states, parameters = (fem.functionspace(domain, ("P", own)) for own in (degree, 1))
    return Problem(
        lambda u, m, v: (exp(m) * inner(grad(u), grad(v)) - v) * ufl.dx(degree=2 * degree),
        state_space=states,
        parameter_space=parameters,
        dirichlet=[boundary_values(states, 0.0, lambda x: x[2] < 1e-9)],
        prior=BiLaplacianPrior(parameters, variance=0.5, correlation_length=0.4),
        observation=Sensors(np.random.default_rng(0).uniform(0.1, 0.9, (sensors, 3))),
    )


def ring(cells: int = 40) -> Problem:
    """`darcy` on an unstructured mesh of a disc, with cells half as wide at its hole."""
    circles, radius = list[np.ndarray](), 0.25
    while not circles or radius < 1:
        step = (1 + 2 * radius) / (2 * cells)
        count = round(2 * np.pi * radius / step)
        circles.append(radius * np.exp(2j * np.pi * np.arange(count) / count + 1j * len(circles)))
        radius += 0.87 * step
    points = np.concatenate(circles).view(np.float64).reshape(-1, 2)
    triangles = Delaunay(points).simplices.astype(np.int64)
    triangles = triangles[triangles.max(axis=1) >= len(circles[0])]
    shape = ufl.Mesh(basix.ufl.element("P", "triangle", 1, shape=(2,)))
    space = fem.functionspace(mesh.create_mesh(MPI.COMM_SELF, triangles, shape, points), ("P", 1))
    field = BiLaplacianPrior(space, variance=1.0, correlation_length=1.0)
    return Problem(
        lambda u, m, v: (exp(m) * inner(grad(u), grad(v)) - v) * ufl.dx(degree=2),
        state_space=space,
        parameter_space=space,
        dirichlet=[boundary_values(space, 0.0, lambda x: np.full(x.shape[1], True))],
        prior=LevelSetPrior(field, np.log([3, 12]), width=0),
        observation=FullState(),
    )
