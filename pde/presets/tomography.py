"""Electrical impedance tomography of the unit square."""

from typing import Annotated, Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from pydantic import Field, PositiveFloat
from ufl import ds, dx, exp, grad, inner

from dinokit.pde import BiLaplacianPrior, Experiments, Problem, Sensors, zero_mean
from dinokit.pde.presets.steady import Cells, Points

_ALONG = (np.arange(4) + 0.5) / 4
_AROUND = [(x, y) for y in (0, 1) for x in _ALONG] + [(x, y) for x in (0, 1) for y in _ALONG]


def tomography(
    cells: Cells = 32,
    patterns: Annotated[int, Field(ge=1, le=256)] = 16,
    variance: PositiveFloat = 0.5,
    correlation_length: PositiveFloat = 0.5,
    sensors: Points = None,
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> Experiments:
    """-div(exp(m) grad u) = 0, with sines and cosines along the boundary as its current."""
    square = mesh.create_unit_square(comm, cells, cells)
    states, parameters = fem.functionspace(square, ("P", 2)), fem.functionspace(square, ("P", 1))
    current = fem.Function(states)

    def residual(u: Any, m: Any, v: Any) -> ufl.Form:
        return exp(m) * inner(grad(u), grad(v)) * dx(degree=4) - current * v * ds

    def pattern(number: int) -> Any:
        def of_points(x: np.ndarray) -> np.ndarray:
            way_round = np.where(x[0] > x[1], x[0] + x[1], 4 - x[0] - x[1]) / 4
            return (np.sin if number % 2 else np.cos)(2 * np.pi * (number // 2 + 1) * way_round)

        return of_points

    problem = Problem(
        residual,
        state_space=states,
        parameter_space=parameters,
        dirichlet=[zero_mean(states, measure=ds)],
        prior=BiLaplacianPrior(
            parameters, variance=variance, correlation_length=correlation_length
        ),
        observation=Sensors(_AROUND if sensors is None else sensors),
    )
    return Experiments(problem, [{current: pattern(number)} for number in range(patterns)])
