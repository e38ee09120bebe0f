"""The preset with controls, after Luo, O'Leary-Roseberry, Chen and Ghattas (arXiv 2305.20053)."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from pydantic import PositiveFloat
from ufl import exp, grad, inner

from dinokit.data import IndependentPrior
from dinokit.pde import (
    Amplitudes,
    BiLaplacianPrior,
    Control,
    Field,
    FullState,
    Problem,
    boundary_values,
)
from dinokit.pde.presets import constants
from dinokit.pde.presets.steady import Cells

_WELL_RADIUS = 0.08


def control(
    cells: Cells = 64,
    gamma: PositiveFloat = 0.1,
    delta: PositiveFloat = 5.0,
    mean: float = -1.0,
    spread: PositiveFloat = 0.4,
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> Problem:
    """-div(exp(m) grad u) + u^3 = sum z_i f_i, with the rates z of 7 x 7 wells as controls.

    Samples have rates between -4 and 4, uniformly if `spread` is 1. The default keeps most below 2.
    """
    square = mesh.create_unit_square(comm, cells, cells)
    space = fem.functionspace(square, ("P", 1))
    centres = itertools.product(np.linspace(0.1, 0.9, 7), repeat=2)
    wells = Amplitudes(space, [_well(*centre) for centre in centres], IndependentPrior(std=spread))
    rates = Control(wells, bounds=(-4, 4))

    def residual(u: Any, m: Any, v: Any) -> ufl.Form:
        flow = exp(m.conductivity) * inner(grad(u), grad(v))
        return (flow + (u**3 - m.rates) * v) * ufl.dx(degree=4)

    prior = BiLaplacianPrior(
        space, gamma=gamma, delta=delta, mean=mean, anisotropy=constants.WELLS_ANISOTROPY
    )
    return Problem(
        residual,
        state_space=space,
        parameters={"conductivity": Field(space, prior), "rates": rates},
        dirichlet=[boundary_values(space, 0.0, lambda x: np.full(x.shape[1], True))],
        observation=FullState(),
    )


def _well(x0: float, y0: float) -> Callable[[np.ndarray], np.ndarray]:
    area = 2 * np.pi * _WELL_RADIUS**2
    return lambda x: np.exp(-((x[0] - x0) ** 2 + (x[1] - y0) ** 2) / _WELL_RADIUS**2) / area
