"""Nonlinear outputs: the stress at two points of a steel beam, and its elastic energy."""

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import Identity, dev, dx, grad, inner, sqrt, sym, tr

from dinokit.data import LogNormalPrior
from dinokit.pde import BiLaplacianPrior, Functionals, Problem, Sensors, boundary_values


def stress(u, modulus):
    return modulus * (sym(grad(u)) + 0.75 * tr(grad(u)) * Identity(2)) / 1.3


def problem(cells=12):
    beam = mesh.create_rectangle(MPI.COMM_SELF, [(0, 0), (3, 1)], (3 * cells, cells))
    V, W = fem.functionspace(beam, ("P", 2, (2,))), fem.functionspace(beam, ("P", 1))
    logarithm = BiLaplacianPrior(W, mean=np.log(2e11), variance=0.05, correlation_length=1.0)
    return Problem(
        lambda u, m, v: (inner(stress(u, m), grad(v)) + 7850 * 9.81 * v[1]) * dx,
        state_space=V,
        parameter_space=W,
        prior=LogNormalPrior(logarithm),
        dirichlet=[boundary_values(V, (0, 0), lambda x: np.isclose(x[0], 0))],
        observation={
            "shear": Sensors(
                [(0.3, 0.07), (0.3, 0.93)], of=lambda u, m: sqrt(dev(stress(u, m)) ** 2 / 2)
            ),
            "energy": Functionals(lambda u, m: [inner(stress(u, m), grad(u)) / 2 * dx]),
        },
    )
