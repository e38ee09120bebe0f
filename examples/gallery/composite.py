"""Periodic boundaries and a level-set prior: the conductivity of a mixture of two materials."""

from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import as_vector, dx, grad, inner

from dinokit.data import LevelSetPrior
from dinokit.pde import BiLaplacianPrior, Functionals, Problem, periodic, zero_mean


def problem(cells=64):
    V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, cells, cells), ("P", 1))
    levels = BiLaplacianPrior(V, variance=1.0, correlation_length=0.25)

    def flux(u, m):
        return m * (grad(u) + as_vector([1, 0]))

    return Problem(
        lambda u, m, v: inner(flux(u, m), grad(v)) * dx,
        state_space=V,
        parameter_space=V,
        prior=LevelSetPrior(levels, values=[1, 10]),
        dirichlet=[periodic(V, (1, 0)), periodic(V, (0, 1)), zero_mean(V)],
        observation=Functionals(lambda u, m: {"conductivity": flux(u, m)[0] * dx}),
    )
