"""The time-dependent presets, on the unit square with `cells` cells along each side.

`sensors` is a list of points or a CSV file, `observe="state"` takes the whole solution as the
output, and `observe_at` lists the times at which it is taken.
"""

from typing import Any, Literal

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from pydantic import PositiveFloat
from ufl import dot, exp, grad, inner

from dinokit.pde import BiLaplacianPrior, TransientProblem
from dinokit.pde.presets import constants
from dinokit.pde.presets.steady import Cells, Observe, Points, choose_observation

Scheme = Literal["backward_euler", "crank_nicolson", "bdf2"]


def tumor(
    cells: Cells = 32,
    growth: float = 5.0,
    gamma: PositiveFloat = 0.1,
    delta: PositiveFloat = 0.5,
    mean: float = -3.0,
    end: PositiveFloat = 1.0,
    step: PositiveFloat = 1 / 32,
    scheme: Scheme = "backward_euler",
    sensors: Points = None,
    observe: Observe = "sensors",
    observe_at: list[float] | None = None,
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> TransientProblem:
    """u_t = div(exp(m) grad u) + growth u (1 - u) from a small seed, seen after each quarter."""
    square = mesh.create_unit_square(comm, cells, cells)
    states, parameters = fem.functionspace(square, ("P", 2)), fem.functionspace(square, ("P", 1))
    rate, dx = fem.Constant(square, growth), ufl.dx(degree=constants.QUADRATURE_DEGREE)

    def residual(u: Any, u_t: Any, m: Any, v: Any, t: Any) -> ufl.Form:
        return ((u_t - rate * u * (1 - u)) * v + exp(m) * inner(grad(u), grad(v))) * dx

    return TransientProblem(
        residual,
        state_space=states,
        parameter_space=parameters,
        prior=BiLaplacianPrior(parameters, gamma=gamma, delta=delta, mean=mean),
        initial=constants.tumor_seed,
        end=end,
        step=step,
        scheme=scheme,
        observation=choose_observation(observe, sensors, constants.square_sensors()),
        observe_at=end * np.arange(1, 5) / 4 if observe_at is None else observe_at,
    )


def plume(
    cells: Cells = 32,
    diffusivity: PositiveFloat = 0.003,
    speed: float = 0.25,
    variance: PositiveFloat = 0.04,
    correlation_length: PositiveFloat = 0.4,
    mean: float = 0.25,
    end: PositiveFloat = 4.0,
    step: PositiveFloat = 0.1,
    scheme: Scheme = "bdf2",
    sensors: Points = None,
    observe: Observe = "sensors",
    observe_at: list[float] | None = None,
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> TransientProblem:
    """u_t + b . grad u = k lap u in a vortex b, from u = m, seen at 16 later times."""
    square = mesh.create_unit_square(comm, cells, cells)
    states, parameters = fem.functionspace(square, ("P", 2)), fem.functionspace(square, ("P", 1))
    k, b = (
        fem.Constant(square, diffusivity),
        fem.Function(fem.functionspace(square, ("P", 2, (2,)))),
    )
    b.interpolate(lambda x: speed * constants.vortex(x))

    def residual(u: Any, u_t: Any, m: Any, v: Any, t: Any) -> ufl.Form:
        return ((u_t + dot(b, grad(u))) * v + k * inner(grad(u), grad(v))) * ufl.dx

    return TransientProblem(
        residual,
        state_space=states,
        parameter_space=parameters,
        prior=BiLaplacianPrior(
            parameters, variance=variance, correlation_length=correlation_length, mean=mean
        ),
        initial="m",
        end=end,
        step=step,
        scheme=scheme,
        observation=choose_observation(observe, sensors, constants.square_sensors(3, 0.2)),
        observe_at=end * np.arange(5, 21) / 20 if observe_at is None else observe_at,
    )
