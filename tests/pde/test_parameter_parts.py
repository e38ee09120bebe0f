"""Parameters of several named parts, of every kind."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dot, exp, grad, inner

from dinokit.data import DatasetError, IndependentPrior, InputError, JointPrior, LogNormalPrior
from dinokit.pde import (
    BiLaplacianPrior,
    Control,
    Field,
    FullState,
    Functionals,
    Numbers,
    Problem,
    Sensors,
    SolveError,
    Zones,
    boundary_values,
    check_model,
    generate,
)

SQUARE = mesh.create_unit_square(MPI.COMM_SELF, 4, 4)
V = fem.functionspace(SQUARE, ("P", 1))
BED = mesh.locate_entities_boundary(SQUARE, 1, lambda x: np.isclose(x[1], 0))
dx, ds = ufl.dx(SQUARE), ufl.ds(SQUARE, subdomain_data=mesh.meshtags(SQUARE, 1, BED, 1))


def top(x):
    return np.isclose(x[1], 1)


def field(space):
    return Field(space, BiLaplacianPrior(space, variance=0.2, correlation_length=0.5))


@pytest.fixture(scope="module")
def everything():
    x = ufl.SpatialCoordinate(SQUARE)

    def residual(u, m, v):
        flux = exp(m.coarse) * m.layers * grad(u)
        return (inner(flux, grad(v)) + m.reaction * u**3 * v - dot(m.rates, x) * v) * dx + exp(
            m.bed
        ) * u * v * ds(1)

    return Problem(
        residual,
        state_space=V,
        parameters={
            "coarse": field(
                fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 2, 2), ("P", 1))
            ),
            "layers": Zones(lambda x: x[1] > 0.5, LogNormalPrior(IndependentPrior(std=0.3))),
            "bed": field(fem.functionspace(mesh.create_submesh(SQUARE, 1, BED)[0], ("P", 1))),
            "reaction": LogNormalPrior(IndependentPrior(std=0.1)),
            "rates": Control(2, bounds=(-4, 4)),
            "lid": Control(1, bounds=(1, 2)),
        },
        dirichlet=[boundary_values(V, "lid", top)],
        observation={
            "wells": Sensors([(0.3, 0.25), (0.6, 1.0)]),
            "total": Functionals(lambda u: [u * dx]),
            "head": FullState(),
        },
    )


def test_each_kind_of_part_has_its_meaning(everything):
    values = {"coarse": np.log(2), "layers": [1, 3], "bed": np.log(4), "reaction": 0, "rates": 0}
    q = everything.linearize(everything.parameters.join(values | {"lid": 7})).value
    flux = 7 / (1 / 4 + 0.5 / 2 + 0.5 / 6)  # Three resistances in a row.
    assert everything.outputs.split(q)["wells"] == pytest.approx([flux * (1 / 4 + 0.25 / 2), 7])


def test_the_jacobian_is_the_derivative_by_every_entry(everything, check_derivatives):
    check_derivatives(everything)
    m = everything.prior.sample(np.random.default_rng(1))
    steps = 1e-4 * np.eye(len(m))
    changes = [everything.linearize(m + h).value - everything.linearize(m - h).value for h in steps]
    assert everything.linearize(m).jacobian() == pytest.approx(
        np.transpose(changes) / 2e-4, abs=1e-6
    )


def test_the_parts_and_their_priors_reach_the_dataset(everything, tmp_path):
    about = generate(everything, tmp_path, samples=3, random_rows=1).description
    found = [(part.name, part.size, part.control) for part in about.parameters]
    assert found[:3] == [("coarse", 9, False), ("layers", 2, False), ("bed", 5, False)]
    assert found[3:] == [("reaction", 1, False), ("rates", 2, True), ("lid", 1, True)]
    assert about.outputs.names == ["wells", "total", "head"]
    assert isinstance(about.prior, JointPrior)
    assert about.prior.centre[-3:] == pytest.approx([0, 0, 1.5])
    assert about.parameters["layers"].interpolate(
        [5, 6], [(0.1, 0.4), (0.9, 0.6)]
    ) == pytest.approx([5, 6])


def test_a_field_as_dirichlet_data():
    edge = fem.functionspace(mesh.create_submesh(SQUARE, 1, BED)[0], ("P", 1))
    problem = Problem(
        lambda u, m, v: inner(grad(u), grad(v)) * dx,
        state_space=V,
        parameters={"bed": field(edge)},
        dirichlet=[boundary_values(V, "bed", BED, profile=2.0)],
        observation=Sensors([(0.25, 0), (0.5, 0.5)]),
    )
    assert problem.linearize(np.full(5, 3.0)).value == pytest.approx([6, 6])
    assert problem.linearize(problem.parameter_coordinates[:, 0]).value == pytest.approx([0.5, 1])
    assert not check_model(problem).faults


def conduction(k, lid=0.0, **options):
    usual = {
        "parameters": {"a": field(V)},
        "dirichlet": [boundary_values(V, lid, top)],
        "observation": Sensors([(0.5, 0.5)]),
    }
    return Problem(
        lambda u, m, v: (k * exp(m.a) * inner(grad(u), grad(v)) + (u**3 - 1) * v) * dx,
        state_space=V,
        **usual | options,
    )


def test_a_changed_constant_takes_effect_and_an_earlier_linearization_stays():
    k, lid, weight = (fem.Constant(SQUARE, 1.0) for _ in range(3))
    options = {"observation": Functionals(lambda u: [weight * u * dx])}
    problem, m = conduction(k, lid, **options), np.linspace(0, 1, 25)
    for constant in (k, lid, weight):
        earlier, jacobian = problem.linearize(m), problem.linearize(m).jacobian()
        constant.value = 3.0
        now, fresh = problem.linearize(m), conduction(k, lid, **options).linearize(m)
        assert np.array_equal(earlier.jacobian(), jacobian)
        assert np.array_equal(now.value, fresh.value)
        assert np.array_equal(now.jacobian(), fresh.jacobian())
        assert abs(now.value - earlier.value) > 1e-3 or constant is k


def test_resuming_names_an_edit_that_the_first_sample_does_not_show(tmp_path):
    def build(k=1.0, lid=0.0):
        return conduction(fem.Constant(SQUARE, k), lid)

    generate(build(), tmp_path, samples=2)
    with pytest.raises(DatasetError, match="differs in its weak form"):
        generate(build(k=1 + 1e-7), tmp_path, samples=3)
    with pytest.raises(DatasetError, match="differs in its boundary values"):
        generate(build(lid=1e-12), tmp_path, samples=3)
    assert len(generate(build(), tmp_path, samples=3)) == 3


def test_every_sample_starts_from_the_initial_guess():
    def build(guess):
        return Problem(
            lambda u, m, v: (inner(grad(u), grad(v)) + ((u - m.shift) ** 2 - 1) * v) * dx,
            state_space=V,
            parameters={"shift": Numbers(1, IndependentPrior())},
            observation=Sensors([(0.5, 0.5)]),
            initial_guess=guess,
        )

    # From the solution at the prior's mean, which is 1, Newton's method would find 3 - 1.
    assert build(10.0).linearize([3.0]).value == pytest.approx([4.0])
    assert build(-10.0).linearize([-3.0]).value == pytest.approx([-4.0])


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_a_singular_problem_is_not_solved_even_if_it_has_solutions(unit):
    k, x = fem.Constant(SQUARE, unit), ufl.SpatialCoordinate(SQUARE)
    problem = Problem(
        lambda u, m, v: k * (exp(m) * inner(grad(u), grad(v)) - (x[0] - 0.5) * v) * dx,
        state_space=V,
        parameter_space=V,
        observation=FullState(),
    )
    for m in np.random.default_rng(0).standard_normal((10, 25)):
        with pytest.raises(SolveError, match="singular"):
            problem.linearize(m)


def test_a_state_of_eleven_components():
    problem = Problem(
        lambda u, m, v: (inner(u, v) - m * v[10]) * dx,
        state_space=fem.functionspace(SQUARE, ("P", 1, (11,))),
        parameter_space=V,
        observation=Sensors([(0.5, 0.5)]),
    )
    at_m = problem.linearize(np.full(25, 2.0))
    assert at_m.value == pytest.approx(2 * np.eye(11)[10])
    assert at_m.jacobian().sum(axis=1) == pytest.approx(np.eye(11)[10])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"b": Numbers()}, "no part 'a'. Its parts are: b"),
        ({"a": Numbers(), "b": Numbers()}, "does not depend on the parameter m.b"),
        ({"a": 3.0}, "no part of a parameter"),
        ({"a b": Numbers()}, "cannot be named"),
        ({"a": Numbers(1, IndependentPrior(size=3))}, "The part a has 1 values"),
        ({"a": IndependentPrior(), "b": Control(2)}, "b has no prior"),
        ({"a": Zones([1, 2])}, "one for each of the 32 cells"),
    ],
)
def test_unfit_parts_are_refused(parameters, message):
    with pytest.raises(InputError, match=message):
        conduction(1.0, parameters=parameters)
