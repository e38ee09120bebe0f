"""The steady presets.

All lie on the unit square or a strip, with `cells` cells along a unit of length. `sensors` is a
list of points or a CSV file, and `observe="state"` takes the whole solution as the output.
"""

from typing import Annotated, Any, Literal

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from pydantic import Field, PositiveFloat
from ufl import dot, exp, grad, inner

from dinokit.pde import BiLaplacianPrior, FullState, Problem, Sensors, boundary_values
from dinokit.pde.presets import constants

Cells = Annotated[int, Field(ge=1, le=4096)]
Points = list[list[float]] | str | None
Observe = Literal["sensors", "state"]
dx = ufl.dx(degree=constants.QUADRATURE_DEGREE)


def wells(
    cells: Cells = 64,
    gamma: PositiveFloat = 0.1,
    delta: PositiveFloat = 1.0,
    mean: float = -1.0,
    sensors: Points = None,
    observe: Observe = "sensors",
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> Problem:
    """-div(exp(m) grad u) + u^3 = s, with 25 wells in s and an anisotropic prior."""
    prior = {"gamma": gamma, "delta": delta, "mean": mean}
    return _reaction_diffusion(
        comm,
        cells,
        constants.well_source,
        {**prior, "anisotropy": constants.WELLS_ANISOTROPY},
        choose_observation(observe, sensors, constants.grid_sensors()),
    )


def line(
    cells: Cells = 40,
    gamma: PositiveFloat = 0.04,
    delta: PositiveFloat = 1 / 0.36,
    mean: float = 0.0,
    sensors: Points = None,
    observe: Observe = "sensors",
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> Problem:
    """-div(exp(m) grad u) + u^3 = 0, with a rough prior and sensors along a line."""
    prior = {"gamma": gamma, "delta": delta, "mean": mean}
    observed = choose_observation(observe, sensors, constants.line_sensors())
    return _reaction_diffusion(comm, cells, None, prior, observed)


def _reaction_diffusion(
    comm: MPI.Intracomm, cells: int, source: Any, prior: dict[str, Any], observation: Any
) -> Problem:
    square = mesh.create_unit_square(comm, cells, cells)
    states, parameters = fem.functionspace(square, ("P", 2)), fem.functionspace(square, ("P", 1))
    s: Any = 0.0
    if source is not None:
        s = fem.Function(states)
        s.interpolate(source)

    def residual(u: Any, m: Any, v: Any) -> ufl.Form:
        return (exp(m) * inner(grad(u), grad(v)) + (u**3 - s) * v) * dx

    return Problem(
        residual,
        state_space=states,
        parameter_space=parameters,
        dirichlet=[
            boundary_values(states, 1.0, lambda x: np.isclose(x[1], 1.0)),
            boundary_values(states, 0.0, lambda x: np.isclose(x[1], 0.0)),
        ],
        prior=BiLaplacianPrior(parameters, **prior),
        observation=observation,
    )


def convection(
    cells: Cells = 48,
    diffusivity: PositiveFloat = 0.02,
    speed: float = 1.0,
    variance: PositiveFloat = 1.0,
    correlation_length: PositiveFloat = 0.3,
    sensors: Points = None,
    observe: Observe = "sensors",
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> Problem:
    """-k lap u + b . grad u + exp(m) u^3 = s in a vortex b, with u = 0 on the boundary."""
    square = mesh.create_unit_square(comm, cells, cells)
    states, parameters = fem.functionspace(square, ("P", 2)), fem.functionspace(square, ("P", 1))
    b, s = fem.Function(fem.functionspace(square, ("P", 1, (2,)))), fem.Function(states)
    k = fem.Constant(square, diffusivity)
    b.interpolate(lambda x: speed * constants.vortex(x))
    s.interpolate(lambda x: 0.5 + 5 * np.exp(-25 * ((x[0] - 0.7) ** 2 + (x[1] - 0.7) ** 2)))

    def residual(u: Any, m: Any, v: Any) -> ufl.Form:
        return (k * inner(grad(u), grad(v)) + (dot(b, grad(u)) + exp(m) * u**3 - s) * v) * dx

    return Problem(
        residual,
        state_space=states,
        parameter_space=parameters,
        dirichlet=[boundary_values(states, 0.0, lambda x: np.full(x.shape[1], True))],
        prior=BiLaplacianPrior(
            parameters, variance=variance, correlation_length=correlation_length
        ),
        observation=choose_observation(observe, sensors, constants.grid_sensors()),
    )


def hyperelasticity(
    cells: Cells = 24,
    poisson_ratio: Annotated[float, Field(gt=-1, lt=0.5)] = 0.3,
    traction: tuple[float, float] = (0.15, -0.02),
    variance: PositiveFloat = 0.25,
    correlation_length: PositiveFloat = 0.4,
    sensors: Points = None,
    observe: Observe = "sensors",
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> Problem:
    """A 2 x 1 neo-Hookean strip of Young's modulus exp(m), clamped left and pulled right."""
    strip = mesh.create_rectangle(comm, [np.zeros(2), np.array([2, 1])], [2 * cells, cells])
    states = fem.functionspace(strip, ("P", 2, (2,)))
    parameters = fem.functionspace(strip, ("P", 1))
    right = mesh.locate_entities_boundary(strip, 1, lambda x: np.isclose(x[0], 2.0))
    ds = ufl.Measure("ds", strip, subdomain_data=mesh.meshtags(strip, 1, np.sort(right), 1))
    load, nu = fem.Constant(strip, np.array(traction)), fem.Constant(strip, poisson_ratio)

    def residual(u: Any, m: Any, v: Any) -> ufl.Form:
        mu, lam = exp(m) / (2 * (1 + nu)), exp(m) * nu / ((1 + nu) * (1 - 2 * nu))
        f = ufl.Identity(2) + grad(u)
        stress = mu * f + (lam * ufl.ln(ufl.det(f)) - mu) * ufl.inv(f).T
        return inner(stress, grad(v)) * ufl.dx(degree=4) - dot(load, v) * ds(1)

    grid = np.array([(x, y) for x in np.linspace(0.4, 2, 5) for y in np.linspace(0.1, 0.9, 5)])
    return Problem(
        residual,
        state_space=states,
        parameter_space=parameters,
        dirichlet=[boundary_values(states, 0.0, lambda x: np.isclose(x[0], 0.0))],
        prior=BiLaplacianPrior(
            parameters, variance=variance, correlation_length=correlation_length
        ),
        observation=choose_observation(observe, sensors, grid),
    )


def choose_observation(
    observe: Observe, sensors: Points, default: np.ndarray
) -> Sensors | FullState:
    """Return what the settings `observe` and `sensors` of a preset ask for."""
    return FullState() if observe == "state" else Sensors(default if sensors is None else sensors)
