"""Two public benchmarks of operator learning. The output of each is its whole state."""

import itertools
from typing import Annotated, Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from pydantic import Field, PositiveFloat
from ufl import exp, grad, inner

from dinokit.data import CosinePrior, ExpansionPrior, LevelSetPrior
from dinokit.pde import FullState, Problem, boundary_values

Cells = Annotated[int, Field(ge=4, le=4096)]
_MODES = 100


def helmholtz(
    cells: Cells = 100, frequency: PositiveFloat = 1000.0, comm: MPI.Intracomm = MPI.COMM_SELF
) -> Problem:
    """-lap u - (frequency / c)^2 u = 0 for the speed c = 20 + tanh(m), driven from the top edge.

    It follows de Hoop, Huang, Qian and Stuart (arXiv 2203.13181). m is a sum of 100 cosines.
    """
    square = mesh.create_unit_square(comm, cells, cells, mesh.CellType.quadrilateral)
    space = fem.functionspace(square, ("Q", 1))
    top = mesh.locate_entities_boundary(square, 1, lambda x: np.isclose(x[1], 1.0))
    ds = ufl.Measure("ds", square, subdomain_data=mesh.meshtags(square, 1, np.sort(top), 1))
    # The flux is 1 where |x - 0.5| <= 0.15, and in a cell at either end its share of that.
    flux = fem.Function(fem.functionspace(square, ("DG", 0)))
    flux.interpolate(lambda x: ((0.15 - np.abs(x[0] - 0.5)) * cells + 0.5).clip(0, 1))
    omega = fem.Constant(square, frequency)

    def residual(u: Any, m: Any, v: Any) -> ufl.Form:
        wavenumber = omega / (20 + ufl.tanh(m))
        return (inner(grad(u), grad(v)) - wavenumber**2 * u * v) * ufl.dx(degree=5) - flux * v * ds(
            1
        )

    pairs = sorted(itertools.product(range(12), repeat=2), key=lambda ij: ij[0] ** 2 + ij[1] ** 2)
    numbers = np.array(pairs[1 : 1 + _MODES])
    cosines = np.cos(np.pi * numbers[:, None] * space.tabulate_dof_coordinates()[:, :2])
    modes = (cosines * np.where(numbers, np.sqrt(2), 1)[:, None]).prod(axis=2)
    prior = ExpansionPrior(modes, _deviations(*numbers.T))
    return Problem(
        residual, state_space=space, parameter_space=space, prior=prior, observation=FullState()
    )


def darcy(cells: Cells = 84, comm: MPI.Intracomm = MPI.COMM_SELF) -> Problem:
    """-div(exp(m) grad u) = 1 with u = 0 on the boundary, where exp(m) is 3 or 12 in regions.

    It follows the paper on the Fourier neural operator (arXiv 2010.08895).
    """
    space = fem.functionspace(mesh.create_unit_square(comm, cells, cells), ("P", 1))

    def residual(u: Any, m: Any, v: Any) -> ufl.Form:
        return (exp(m) * inner(grad(u), grad(v)) - v) * ufl.dx(degree=2)

    std = _deviations(*np.indices((cells + 1, cells + 1)))
    std[0, 0] = 0.0
    i, j = np.rint(space.tabulate_dof_coordinates()[:, :2].T * cells).astype(np.int64)
    prior = None
    if comm.size == 1:  # A rank's piece of the mesh needs none.
        prior = LevelSetPrior(CosinePrior(std, i * (cells + 1) + j), np.log([3, 12]), width=0)
    return Problem(
        residual,
        state_space=space,
        parameter_space=space,
        dirichlet=[boundary_values(space, 0.0, lambda x: np.full(x.shape[1], True))],
        prior=prior,
        observation=FullState(),
    )


def _deviations(i: np.ndarray, j: np.ndarray) -> np.ndarray:
    return 1 / (np.pi**2 * (i**2 + j**2) + 9)
