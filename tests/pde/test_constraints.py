"""Zero means, pinned values and periodic boundaries."""

import numpy as np
import pytest
import ufl
from basix.ufl import element, mixed_element
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, ds, dx, exp, grad, inner

from dinokit.data import IndependentPrior, InputError
from dinokit.pde import (
    Field,
    FullState,
    Problem,
    Sensors,
    SolveError,
    TransientProblem,
    boundary_values,
    periodic,
    pinned_value,
    zero_mean,
)
from dinokit.pde.fem.assembly import assemble_matrix, assemble_vector
from dinokit.pde.fem.spaces import as_function
from reference import relative

TORUS = [(1, 0), (0, 1)]


def square(cells=4, degree=2):
    return fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, cells, cells), ("P", degree))


def diffusion(states, source, conditions, observation=None, **parts):
    """-div(exp(k) grad u) = source, whose constants only the conditions can fix."""
    f = as_function(states, source)
    field = Field(fem.functionspace(states.mesh, ("P", 1)), IndependentPrior(0.0, 0.3))
    return Problem(
        lambda u, m, v: (exp(m.k) * inner(grad(u), grad(v)) - f * v) * dx(degree=4),
        state_space=states,
        parameters={"k": field, **parts},
        dirichlet=conditions,
        observation=observation or FullState(),
    )


def at_zero(problem):
    return problem.linearize(np.zeros(problem.parameters.size)).value


def wave(x):
    return np.sin(2 * np.pi * x[0] + 1) * np.cos(2 * np.pi * x[1] + 2)


@pytest.mark.parametrize("measure", [dx, ds])
@pytest.mark.parametrize("petsc", ["", "-ksp_type cg -pc_type jacobi -ksp_rtol 1e-13"])
def test_a_zero_mean_equals_a_dense_system_with_a_multiplier(measure, petsc, check_derivatives):
    states, source = square(), lambda x: x[0] ** 2 + x[1]  # It does not balance.
    problem = diffusion(states, source, [zero_mean(states, measure=measure)])
    problem.solver = problem.solver.replace(petsc=petsc)
    u, v = ufl.TrialFunction(states), ufl.TestFunction(states)
    a, w = assemble_matrix(inner(grad(u), grad(v)) * dx).toarray(), assemble_vector(v * measure)
    load = assemble_matrix(u * v * dx) @ as_function(states, source).x.array
    wanted = np.linalg.solve(np.block([[a, w[:, None]], [w, 0]]), [*load, 0])[:-1]
    assert relative(at_zero(problem), wanted) < 1e-10
    check_derivatives(problem)


def test_a_load_that_is_all_mean_gives_zero():
    states = square(16)
    assert at_zero(diffusion(states, 3.0, [zero_mean(states)])) == pytest.approx(0, abs=1e-13)


def test_a_constant_that_nothing_fixes_names_the_remedy():
    with pytest.raises(SolveError, match="zero_mean"):
        at_zero(diffusion(square(), wave, []))


@pytest.mark.parametrize("point", [(0.25, 0.5), (0.31, 0.47), (1.0, 0.9)])
def test_a_part_may_be_the_value_at_any_point(point, check_derivatives):
    states, near = square(), np.subtract(point, 0.02)
    pins = [pinned_value(states, "level", point), pinned_value(states, lambda x: 3 + x[0], near)]
    points = Sensors([point, near, (0.6, 0.1)])
    problem = diffusion(states, wave, pins, points, level=IndependentPrior(2.0, 1.0))
    m = problem.prior.sample(np.random.default_rng(0))
    assert problem.linearize(m).value[:2] == pytest.approx([m[-1], 3 + near[0]], rel=1e-11)
    check_derivatives(problem)


@pytest.mark.parametrize("do_sides_match", [True, False])
def test_a_torus_converges_to_a_known_solution(do_sides_match, check_derivatives):
    errors = []
    for cells in (8, 16):
        states = square(cells)
        if not do_sides_match:
            x = states.mesh.geometry.x
            x[:, 1] += 0.3 * x[:, 0] * x[:, 1] * (1 - x[:, 1])
        conditions = [zero_mean(states), *(periodic(states, shift) for shift in TORUS)]
        problem = diffusion(states, lambda x: 8 * np.pi**2 * wave(x), conditions)
        errors.append(relative(at_zero(problem), wave(problem.outputs.coordinates.T)))
    assert errors[1] < 2e-3
    assert errors[0] / errors[1] > (7 if do_sides_match else 2)
    check_derivatives(problem)


@pytest.mark.parametrize("side", [0, 1])
def test_given_values_reach_their_periodic_copies(side):
    states = square()
    torus = [periodic(states, shift) for shift in TORUS]
    corners = Sensors([(0, 0), (0, 1), (1, 0), (1, 1), (0, 0.3), (1, 0.3)])
    wall = boundary_values(states, lambda x: 2 + x[1] * (1 - x[1]), lambda x: x[0] == side)
    found = at_zero(diffusion(states, wave, [wall, *torus], corners))
    assert found == pytest.approx([2, 2, 2, 2, 2.21, 2.21])
    found = at_zero(diffusion(states, wave, [pinned_value(states, 5, (side, 1)), *torus], corners))
    assert found == pytest.approx([5, 5, 5, 5, found[5], found[4]])


def channel(length=1.0, speed=1.0, pressure=1.0, momentum=1.0):
    """Poiseuille flow with gravity, in the given units. Its pressure has only a zero mean."""
    domain = mesh.create_unit_square(MPI.COMM_SELF, 3, 3)
    domain.geometry.x[:] *= length
    pair = [element("P", "triangle", 2, shape=(2,)), element("P", "triangle", 1)]
    both = fem.functionspace(domain, mixed_element(pair))
    c = fem.Constant(domain, np.array([length, speed, pressure, momentum]))

    def residual(state, m, test):
        (u, p), (v, q) = ufl.split(state), ufl.split(test)
        u, p, force = u / c[1], p / c[2], ufl.as_vector([2.0, -1.0])
        flow = c[0] * inner(exp(m) * c[0] * grad(u) - p * ufl.Identity(2), grad(v))
        flow += inner(c[0] * grad(u) * u - force, v)
        return (c[3] * flow - c[0] * div(u) * q) * dx(degree=4)

    walls = boundary_values(both.sub(0), 0.0, lambda x: np.isclose(abs(2 * x[1] / length - 1), 1))
    return Problem(
        residual,
        state_space=both,
        parameter_space=fem.functionspace(domain, ("P", 1)),
        prior=IndependentPrior(0.0, 0.3),
        dirichlet=[walls, periodic(both, (length, 0)), zero_mean(both.sub(1))],
        observation=Sensors(length * np.array([(0.2, 0.3), (1.0, 0.9)])),
    )


def test_a_periodic_channel_in_any_units(check_derivatives):
    usual = channel()
    assert at_zero(usual) == pytest.approx([0.21, 0, 0.2, 0.09, 0, -0.4], abs=1e-10)
    check_derivatives(usual)
    wanted = usual.linearize(m := usual.prior.sample(np.random.default_rng(0)))
    for units in 10.0 ** np.random.default_rng(0).uniform(-12, 12, (6, 4)):
        found, back = channel(*units).linearize(m), np.tile(units[[1, 1, 2]], 2)
        assert relative(found.value / back, wanted.value) < 1e-8
        assert relative(found.jacobian() / back[:, None], wanted.jacobian()) < 1e-8


def test_a_floating_body_neither_moves_nor_turns(check_derivatives):
    states = fem.functionspace(plate := square().mesh, ("P", 1, (2,)))
    normal, turn = ufl.FacetNormal(plate), lambda x: (0.5 - x[1], x[0] - 0.5)
    problem = Problem(
        lambda u, m, v: exp(m) * inner(ufl.sym(grad(u)), grad(v)) * dx - inner(normal, v) * ds,
        state_space=states,
        parameter_space=fem.functionspace(plate, ("P", 1)),
        prior=IndependentPrior(0.0, 0.3),
        dirichlet=[zero_mean(states), zero_mean(states, weight=turn)],
        observation=Sensors([(0.9, 0.2), (0.0, 0.6)]),
    )
    assert at_zero(problem) == pytest.approx([0.4, -0.3, -0.5, 0.1])
    check_derivatives(problem)


def test_in_time(check_derivatives):
    states = square(8)
    problem = TransientProblem(
        lambda u, u_t, m, v, t: (u_t * v + exp(m) * inner(grad(u), grad(v)) - v) * dx(degree=4),
        state_space=states,
        parameter_space=fem.functionspace(states.mesh, ("P", 1)),
        prior=IndependentPrior(0.0, 0.3),
        dirichlet=[zero_mean(states), *(periodic(states, shift) for shift in TORUS)],
        initial=wave,
        end=0.01,
        step=0.002,
        scheme="crank_nicolson",
        observation=FullState(),
    )
    wanted = np.exp(-0.08 * np.pi**2) * wave(problem.outputs.coordinates.T)
    assert relative(at_zero(problem), wanted) < 0.01
    check_derivatives(problem)


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        (lambda v: [periodic(v, (0.5, 0))], r"\(0.5, 0\) does not carry .* measures \(1, 1\)"),
        (lambda v: [periodic(v, (2, 0))], "does not carry"),
        (lambda v: [periodic(v, (0, 0))], "does not carry"),
        (lambda v: [periodic(v, 1)], "needs 2 finite coordinates"),
        (lambda v: [periodic(v, (1, 0), factor=2)], "modulus 1"),
        (lambda v: [periodic(v, (1, 0)), periodic(v, (-1, 0))], "circle"),
        (lambda v: [periodic(fem.functionspace(v.mesh, ("DG", 1)), (1, 0))], "nodes on the"),
        (lambda v: [periodic(square(), (1, 0))], "another space"),
        (lambda v: [pinned_value(v, 0, (2, 0))], r"\(2, 0\) lies outside"),
        (lambda v: [pinned_value(v, 0, (0.1, 0.3))] * 2, "fix it already"),
        (lambda v: [pinned_value(v, "nothing", (0, 0))], "no part 'nothing'"),
        (lambda v: [zero_mean(v), pinned_value(v, 0, (0, 0))], "Drop one of the two"),
        (lambda v: [zero_mean(v), zero_mean(v)], "follows from the others"),
        (lambda v: [zero_mean(v, measure=ds(7))], "integrates nothing"),
        (lambda v: [zero_mean(v, measure="dx")], "must be dx or ds"),
        (lambda v: [zero_mean], "must be a list of results"),
    ],
)
def test_bad_conditions_are_refused(conditions, message):
    with pytest.raises(InputError, match=message):
        diffusion(states := square(), wave, conditions(states))
