"""Problems that users write: other spaces, matrices, meshes and solvers."""

import sys

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, dx, exp, grad, inner

from dinokit.data import InputError
from dinokit.pde import (
    BiLaplacianPrior,
    FullState,
    Problem,
    Sensors,
    SolveError,
    boundary_values,
    check_model,
    load_problem,
)
from dinokit.pde.fem.assembly import VectorAssembler
from dinokit.pde.fem.quadrature import with_quadrature
from launch import ROOT, run
from reference import relative
from toy import Toy

POINTS = [(0.3, 0.4), (0.7, 0.2), (0.55, 0.8)]


def everywhere(x):
    return np.full(x.shape[1], True)


def scalar_problem(residual, cells=6, *, cell=mesh.CellType.triangle, **options):
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells, cell)
    states, parameters = fem.functionspace(square, ("P", 2)), fem.functionspace(square, ("P", 1))
    usual = {
        "dirichlet": [boundary_values(states, 0.0, everywhere)],
        "observation": Sensors(POINTS),
        "prior": BiLaplacianPrior(parameters, variance=0.3, correlation_length=0.5),
    }
    return Problem(residual, state_space=states, parameter_space=parameters, **usual | options)


def poisson(u, m, v):
    return (exp(m) * inner(grad(u), grad(v)) - v) * dx


def residual_by_fenicsx(problem, m, state):
    """Assemble the residual without dinokit's assembly or solver."""
    u, field = fem.Function(problem.state_space), fem.Function(problem.parameter_space)
    u.x.array[:], field.x.array[:] = state, m
    form = fem.form(problem.residual(u, field, ufl.TestFunction(problem.state_space)))
    values = fem.assemble_vector(form).array
    for condition in problem.dirichlet:
        values[condition.dof_indices()[0]] = 0.0
    return values


def test_a_manufactured_solution_converges_with_third_order():
    def residual(u, m, v):
        x = ufl.SpatialCoordinate(u.function_space.mesh)
        exact = ufl.sin(ufl.pi * x[0]) * ufl.sin(ufl.pi * x[1])
        source = -div(exp(x[0]) * grad(exact)) + exact**3
        return (exp(m) * inner(grad(u), grad(v)) + (u**3 - source) * v) * dx(degree=6)

    points, errors = np.random.default_rng(0).random((300, 2)), []
    for cells in (8, 16, 32):
        problem = scalar_problem(residual, cells, observation=Sensors(points))
        found = problem.linearize(problem.parameter_coordinates[:, 0]).value
        errors.append(relative(found, np.sin(np.pi * points).prod(axis=1)))
    assert -np.diff(np.log2(errors)) == pytest.approx(3.0, abs=0.25)


def test_a_high_contrast_field_converges():
    problem = load_problem("wells", cells=16)
    m = 8 * (problem.prior.sample(np.random.default_rng(3)) + 1) - 1
    assert np.ptp(m) > 20
    state = problem.linearize(m).state
    nudged = residual_by_fenicsx(problem, m, state * (1 + 1e-3 * np.cos(np.arange(len(state)))))
    assert np.abs(residual_by_fenicsx(problem, m, state)).max() < 1e-6 * np.abs(nudged).max()


def test_a_symmetric_indefinite_matrix(check_derivatives):
    problem = scalar_problem(lambda u, m, v: (inner(grad(u), grad(v)) - (60 + m) * u * v - v) * dx)
    m = problem.prior.sample(np.random.default_rng(0))
    assert np.abs(residual_by_fenicsx(problem, m, problem.linearize(m).state)).max() < 1e-12
    check_derivatives(problem)


def test_stokes_flow_in_a_mixed_space(check_derivatives):
    square = mesh.create_unit_square(MPI.COMM_SELF, 5, 5)
    parts = [
        basix.ufl.element("P", "triangle", 2, shape=(2,)),
        basix.ufl.element("P", "triangle", 1),
    ]
    states = fem.functionspace(square, basix.ufl.mixed_element(parts))
    parameters = fem.functionspace(square, ("P", 1))

    def residual(state, m, test):
        (u, p), (v, q) = ufl.split(state), ufl.split(test)
        return (exp(m) * inner(grad(u), grad(v)) - p * div(v) - q * div(u)) * dx(degree=4)

    def walls_and_inlet(x):
        return np.isclose(x[0], 0) | np.isclose(x[1] * (1 - x[1]), 0)

    def parabola(x):
        return np.stack([x[1] * (1 - x[1]), 0 * x[0]])

    def build(observation):
        return Problem(
            residual,
            state_space=states,
            parameter_space=parameters,
            dirichlet=[boundary_values(states.sub(0), parabola, walls_and_inlet)],
            prior=BiLaplacianPrior(parameters, variance=0.3, correlation_length=0.5),
            observation=observation,
        )

    x, y = np.transpose(POINTS)
    poiseuille = np.column_stack([y * (1 - y), 0 * x, 2 * (1 - x)])
    assert build(Sensors(POINTS)).linearize(np.zeros(36)).value == pytest.approx(poiseuille.ravel())
    pressure = build(FullState(subspace=1))
    nodes = pressure.describe().output_coordinates
    assert pressure.linearize(np.zeros(36)).value == pytest.approx(2 * (1 - nodes[:, 0]), abs=1e-10)
    check_derivatives(build(Sensors(POINTS, subspace=0)))


def test_quadrilaterals(check_derivatives):
    check_derivatives(scalar_problem(poisson, cell=mesh.CellType.quadrilateral))


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("wells", "-ksp_type cg -pc_type gamg"),
        ("convection", "-ksp_type gmres -pc_type ilu"),
        ("convection", "-ksp_type preonly -pc_type lu"),
        ("wells", "-ksp_type preonly -pc_type ilu -pc_factor_levels 4"),
    ],
)
def test_petsc_solvers_agree_with_the_default(preset, options):
    ours, petsc = (load_problem(preset, cells=8, petsc=chosen) for chosen in ("", options))
    m = ours.prior.sample(np.random.default_rng(0))
    assert relative(petsc.linearize(m).value, ours.linearize(m).value) < 1e-8
    assert relative(petsc.linearize(m).jacobian(), ours.linearize(m).jacobian()) < 1e-8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ("-ksp_type preonly -pc_type cholesky", InputError, "not symmetric"),
        ("-pc_type nonsense", InputError, "cannot use"),
        ("-ksp_typo gmres", InputError, "did not use the option -ksp_typo"),
        ("-pc_type none -ksp_max_it 2", SolveError, "DIVERGED"),
    ],
)
def test_unfit_petsc_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        load_problem("convection", cells=8, petsc=options).linearize(np.zeros(81))


def test_a_problem_without_a_solution_raises():
    with pytest.raises(SolveError):
        scalar_problem(poisson, dirichlet=[]).linearize(np.zeros(49))


def test_a_residual_that_ignores_the_parameter_is_refused():
    with pytest.raises(InputError, match="does not depend on the parameter"):
        scalar_problem(lambda u, m, v: poisson(u, 0.0, v)).linearize(np.zeros(49))


def test_a_part_of_the_mesh_without_an_equation_is_refused():
    def residual(u, m, v):
        square = u.function_space.mesh
        left = mesh.meshtags(square, 2, mesh.locate_entities(square, 2, lambda x: x[0] < 0.51), 1)
        return (u - m) * v * dx(1, subdomain_data=left)

    with pytest.raises(InputError, match="in no equation"):
        scalar_problem(residual).linearize(np.zeros(49))


@pytest.mark.parametrize("element", [("RT", 1), ("N1curl", 1), ("P", 1, (2,))])
def test_constant_boundary_values_are_values_and_not_moments(element):
    square = mesh.create_unit_square(MPI.COMM_SELF, 2, 2)
    space = fem.functionspace(square, element)

    def fixed(value):
        boundary_values(space, value, everywhere).set(values := fem.Function(space).x.array.copy())
        return values

    wanted = fixed(lambda x: np.full((2, x.shape[1]), 3.0))
    for value in (3.0, (3.0, 3.0), fem.Constant(square, 3.0)):
        assert fixed(value) == pytest.approx(wanted)


def test_the_example_of_an_own_pde(check_derivatives):
    check_derivatives(load_problem(f"{ROOT}/examples/own_pde.py:problem", cells=4))


def test_the_3d_example_on_a_gmsh_mesh(tmp_path, check_derivatives):
    example, file = ROOT / "examples" / "heat_sink.py", tmp_path / "sink.msh"
    run(sys.executable, example, file, 0.2).succeeded()
    problem = load_problem(f"{example}:problem", mesh=file)
    assert problem.parameter_coordinates.shape[1] == 3
    _, through_channel, _ = problem.linearize(problem.prior.mean).value
    assert 0.5 < through_channel < 1  # Of the unit of heat that enters.
    check_derivatives(problem)


@pytest.mark.parametrize("wrong", ["jvp", "vjp", "jacobian"])
def test_the_check_finds_a_derivative_that_is_slightly_wrong(wrong):
    class Faulty(Toy):
        def linearize(self, m):
            at_m = super().linearize(m)
            right = getattr(at_m, wrong)
            setattr(at_m, wrong, lambda *block: 1.001 * right(*block))
            return at_m

    assert not check_model(Toy()).faults
    assert check_model(Faulty()).faults


def elastic_energy(u, m, v):
    strain = ufl.variable(ufl.sym(ufl.grad(u)))
    stress = ufl.diff(ufl.exp(m) * ufl.inner(strain, strain) + ufl.tr(strain) ** 2, strain)
    return (ufl.inner(stress, ufl.grad(v)) + ufl.inner(u, v) - v[0]) * ufl.dx


def eddy_currents(u, m, v):
    return (ufl.exp(m) * ufl.curl(u) * ufl.curl(v) + ufl.inner(u, v) - m * v[1]) * ufl.dx


def with_jumps(u, m, v):
    return (ufl.exp(m) * u - 1) * v * ufl.dx + (ufl.jump(u) - ufl.avg(m)) * ufl.jump(v) * ufl.dS


@pytest.mark.parametrize(
    ("residual", "element"),
    [
        (elastic_energy, ("P", 1, (2,))),
        (eddy_currents, ("N1curl", 1)),
        (with_jumps, ("DG", 0)),
    ],
)
def test_a_linear_problem_solved_by_its_matrix_alone_has_no_residual(residual, element):
    square = mesh.create_unit_square(MPI.COMM_SELF, 2, 2)
    states, fields = fem.functionspace(square, element), fem.functionspace(square, ("P", 1))
    problem = Problem(residual, state_space=states, parameter_space=fields, observation=FullState())
    u, m = fem.Function(states), fem.Function(fields)
    left = VectorAssembler(with_quadrature(residual(u, m, ufl.TestFunction(states))))
    for m.x.array[:] in np.random.default_rng(0).standard_normal((2, 9)):
        u.x.array[:] = problem.linearize(m.x.array.copy()).state
        assert np.abs(left.assemble()).max() < 1e-12 * np.abs(u.x.array).max()
