"""Problems for groups of ranks, and a program that compares two ranks with one on each."""

import sys

import basix.ufl
import meshio
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import avg, div, dS, ds, dx, exp, grad, inner, jump

from dinokit.data import IndependentPrior, LogNormalPrior
from dinokit.pde import (
    BiLaplacianPrior,
    Control,
    Experiments,
    Field,
    FullState,
    Functionals,
    Problem,
    Sensors,
    SolveError,
    TransientProblem,
    Zones,
    boundary_values,
    load_problem,
    read_mesh,
)
from dinokit.pde.linear import choice


def left(x):
    return np.isclose(x[0], 0)


def flow(comm, is_closed=False):
    """A saddle point with all kinds of part: a coarse field, a boundary field, zones, numbers."""
    square = mesh.create_unit_square(comm, 5, 4)
    elements = [basix.ufl.element("P", "triangle", d, shape=s) for d, s in ((2, (2,)), (1, None))]
    space = fem.functionspace(square, basix.ufl.mixed_element(elements))
    coarse = fem.functionspace(mesh.create_unit_square(comm, 3, 3), ("P", 1))
    facets = mesh.locate_entities_boundary(square, 1, lambda x: np.isclose(x[0], 1))
    edge = fem.functionspace(mesh.create_submesh(square, 1, facets)[0], ("DG", 0))
    outlet = ds(1, domain=square, subdomain_data=mesh.meshtags(square, 1, facets, 1))

    def residual(state, m, test):
        (u, p), (v, q) = ufl.split(state), ufl.split(test)
        stokes = m.viscosity * inner(grad(u), grad(v)) - p * div(v) - q * div(u)
        return (stokes - m.force * v[1]) * dx(domain=square) + m.traction * v[0] * outlet

    smooth = BiLaplacianPrior(coarse, variance=0.2, correlation_length=0.5)
    return Problem(
        residual,
        state_space=space,
        parameters={
            "viscosity": Field(coarse, LogNormalPrior(smooth)),
            "traction": Field(edge, IndependentPrior()),
            "force": Zones(lambda x: np.floor(3 * x[0]), IndependentPrior()),
            "inflow": Control(1, bounds=(1, 2)),
        },
        dirichlet=[
            boundary_values(space.sub(0), 0.0, lambda x: (x[1] % 1 < 1e-9) | is_closed),
            boundary_values(space.sub(0), "inflow", left, profile=lambda x: (x[1] - x[1] ** 2, 0)),
        ],
        observation={
            "pressure": FullState(subspace=1),
            "velocity": Sensors([(0.4, 0.5), (0.9, 0.1)], subspace=0),
            "flux": Functionals(lambda state: state[0] * outlet),
        },
    )


def heat(comm, file):
    """Discontinuous elements on a tagged 3D mesh from a file, whose start is the parameter."""
    cube, rocks, _, tags = read_mesh(file, comm=comm)
    rock = dx(tags["rock"], domain=cube, subdomain_data=rocks)
    space, fields = fem.functionspace(cube, ("DG", 0)), fem.functionspace(cube, ("P", 1))
    prior = BiLaplacianPrior(fields, variance=0.2, correlation_length=0.5)
    return TransientProblem(
        lambda u, u_t, m, v, t: (
            u_t * v * dx + u**3 * v * rock + avg(exp(m.k)) * jump(u) * jump(v) * dS
        ),
        state_space=space,
        parameters={"k": prior, "start": Field(space, IndependentPrior())},
        initial="start",
        end=0.03,
        step=0.01,
        scheme="crank_nicolson",
        observation=FullState(),
        observe_at=[0.015, 0.03],
    )


def waves(comm):
    """Complex experiments, with an output that is not linear."""
    space = fem.functionspace(square := mesh.create_unit_square(comm, 3, 3), ("P", 1))
    k = fem.Constant(square, 1.0)
    problem = Problem(
        lambda u, m, v: (inner(grad(u), grad(v)) - k * exp(m) * u * v) * dx + (1j * u - 1) * v * ds,
        state_space=space,
        parameter_space=space,
        prior=IndependentPrior(0.0, 0.1),
        observation={
            "u": Sensors([(0.2, 0.7)]),
            "power": Functionals(lambda u: [abs(u) ** 2 * dx]),
        },
    )
    return Experiments(problem, [{k: 4.0}, {k: 9.0}])


def write_cube(file):
    cube = mesh.create_unit_cube(MPI.COMM_SELF, 2, 2, 2)
    cells = cube.geometry.dofmaps[0]
    sets = {"rock": [np.arange(0, len(cells), 3)]}
    meshio.Mesh(cube.geometry.x, [("tetra", cells)], cell_sets=sets).write(file)


def results(problem):
    m = problem.prior.sample(np.random.default_rng(0))
    at_m = problem.linearize(m)
    back = at_m.vjp(np.cos(np.arange(len(at_m.value))))
    return m, at_m.value, at_m.state, at_m.jacobian(), at_m.jvp(m), back


def compare(name, **settings):
    shared = load_problem(name, ranks_per_sample=2, **settings)
    found = shared.rank_group.lead(lambda: results(shared))
    if MPI.COMM_WORLD.rank == 0:
        for ours, wanted in zip(found, results(load_problem(name, **settings)), strict=True):
            assert np.abs(ours - wanted).max() <= 1e-8 * np.abs(wanted).max(), (name, settings)
        print("same")


if __name__ == "__main__":
    file = f"{sys.argv[1]}/cube.inp"
    if MPI.COMM_WORLD.rank == 0:
        write_cube(file)
    compare(f"{__file__}:flow")
    compare(f"{__file__}:heat", file=file, history_megabytes=1e-3)
    compare(f"{__file__}:waves")
    compare("tomography", cells=3, patterns=2)
    compare("line", cells=2, petsc="-ksp_type cg -pc_type jacobi", sensors=[[0.3, 0.4]])
    closed = load_problem(f"{__file__}:flow", is_closed=True, ranks_per_sample=2)
    try:
        closed.rank_group.lead(lambda: results(closed))
    except SolveError as error:
        print(error)
    choice.memory_limit = lambda _: 1e3
    compare("convection", cells=4, sensors=[[0.3, 0.4]])
