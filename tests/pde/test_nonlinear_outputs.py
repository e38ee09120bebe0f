"""Outputs that are nonlinear in the state or depend on the parameter."""

import numpy as np
import pytest
import ufl
from basix.ufl import element, mixed_element
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dot, ds, dx, exp, grad, inner, ln

from dinokit.data import IndependentPrior, InputError
from dinokit.pde import (
    Field,
    FullState,
    Functionals,
    Problem,
    Sensors,
    SolveError,
    TransientProblem,
    boundary_values,
    integral,
)
from reference import relative

POINTS = np.array([(0.3, 0.4), (0.8, 0.15)])


def plate(observation=None, *, length=1.0, heat=1.0, kind=Problem, **others):
    """Without a source and with a constant k, the solution is u = 1 + 2 x, in the given units."""
    square = mesh.create_unit_square(MPI.COMM_SELF, 3, 3)
    right = mesh.locate_entities_boundary(square, 1, lambda x: np.isclose(x[0], 1))
    left = mesh.locate_entities_boundary(square, 1, lambda x: np.isclose(x[0], 0))
    square.geometry.x[:] *= length
    states, normal = fem.functionspace(square, ("P", 2)), ufl.FacetNormal(square)
    outlet = ds(1, domain=square, subdomain_data=mesh.meshtags(square, 1, np.sort(right), 1))
    unit = fem.Constant(square, heat)

    def totals(u, m):
        flux, energy = exp(m.k) * dot(grad(u), normal) * outlet, exp(m.k) * grad(u) ** 2 * dx
        ratio = m.gain * integral(flux) / integral(energy)
        return {"flux": flux, "log": ln(integral(energy) / unit**2), "ratio": ratio, "sum": u * dx}

    def conduction(u, m, v):
        return exp(m.k) * inner(grad(u), grad(v)) * dx

    def in_time(u, u_t, m, v, t):
        return u_t * v * dx + conduction(u, m, v)

    return kind(
        conduction if kind is Problem else in_time,
        state_space=states,
        parameters={
            "k": Field(fem.functionspace(square, ("P", 1)), IndependentPrior(0.0, 0.3)),
            "gain": IndependentPrior(2.0, 0.2),
        },
        dirichlet=[
            boundary_values(states, heat, left),
            boundary_values(states, "gain", right, profile=1.5 * heat),
        ],
        observation=observation
        or {
            "totals": Functionals(totals),
            "at": Sensors(
                length * POINTS,
                of=lambda u, m: {"current": -exp(m.k) * grad(u), "level": ln(u / unit)},
            ),
            "field": FullState(of=lambda u, m: m.gain * u**2),
        },
        **others,
    )


@pytest.fixture(scope="module")
def steady():
    return plate()


def test_values_and_derivatives(steady, check_derivatives):
    m = steady.parameters.join({"k": np.log(5), "gain": 2})
    found = steady.outputs.split(steady.linearize(m).value)
    wanted = {
        "flux": [10],
        "log": [np.log(20)],
        "ratio": [1],
        "sum": [2],
        "current": [-10, 0, -10, 0],
        "level": np.log(1 + 2 * POINTS[:, 0]),
        "field": 2 * (1 + 2 * steady.outputs["field"].points[:, 0]) ** 2,
    }
    assert found == {name: pytest.approx(values, abs=1e-10) for name, values in wanted.items()}
    check_derivatives(steady)


def test_any_units(steady):
    wanted = steady.linearize(m := steady.prior.sample(np.random.default_rng(0)))
    for length, heat in 10.0 ** np.random.default_rng(0).uniform(-12, 12, (3, 2)):
        units = {"flux": heat, "ratio": 1 / heat, "sum": heat * length**2, "field": heat**2}
        back = steady.outputs.join(units | {"current": heat / length, "log": 1, "level": 1})
        found = plate(length=length, heat=heat).linearize(m)
        assert relative(found.value / back, wanted.value) < 1e-9
        assert relative(found.jacobian() / back[:, None], wanted.jacobian()) < 1e-9


def test_in_time(steady, check_derivatives):
    problem = plate(kind=TransientProblem, initial=1.0, end=40.0, step=2.0, observe_at=[3.0, 40.0])
    m = problem.prior.sample(np.random.default_rng(0))
    late = {
        n: q[len(q) // 2 :] for n, q in problem.outputs.split(problem.linearize(m).value).items()
    }
    assert relative(steady.outputs.join(late), steady.linearize(m).value) < 1e-9
    check_derivatives(problem)


@pytest.mark.parametrize("cell", ["triangle", "quadrilateral"])
def test_derivatives_at_points_of_a_bent_mesh_equal_those_of_fenicsx(cell):
    square = mesh.create_unit_square(MPI.COMM_SELF, 3, 3, getattr(mesh.CellType, cell))
    x = square.geometry.x
    x[:, 0] += 0.3 * x[:, 0] * x[:, 1] ** 2
    parts = [element("N1E" if cell == "triangle" else "RTCF", cell, 2), element("P", cell, 3)]
    f = fem.Function(fem.functionspace(square, mixed_element(parts)))
    f.x.array[:] = np.random.default_rng(0).standard_normal(len(f.x.array))

    def expression(u):
        a, b = ufl.split(u)
        return grad(a) * a + ufl.div(grad(b)) * ufl.SpatialCoordinate(square)

    place, cells = np.array([[0.2, 0.3]]), np.arange(9, dtype=np.int32)
    push = square.geometry.cmaps[0].push_forward
    points = np.vstack([push(place, x[square.geometry.dofmaps[0][c], :2].copy()) for c in cells])
    found = Sensors(points, of=expression).discretize(f.function_space).value(f.x.array, np.ones(1))
    assert relative(found, fem.Expression(expression(f), place).eval(square, cells).ravel()) < 1e-9


def test_an_output_outside_its_range_fails_the_sample(steady):
    with pytest.raises(SolveError, match="output level is NaN"):
        steady.linearize(steady.parameters.join({"k": 0, "gain": -2}))


def test_the_fingerprint_follows_the_outputs(steady):
    def of(points, power):
        return plate(Sensors(points, of=lambda u: u**power)).fingerprint()["observation"]

    assert steady.fingerprint() == plate().fingerprint()
    assert len({of(POINTS, 2), of(POINTS, 2), of(POINTS, 3), of(POINTS / 2, 2)}) == 3


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (lambda: Functionals(lambda u: [u**2]), "field outside any integral"),
        (lambda: Functionals(lambda u: [3.0]), "must be an integral"),
        (lambda: Functionals(lambda u: [u**2 * ds(4)]), "integrates over nothing"),
        (lambda: Functionals(lambda u: [u * integral(u * dx) * dx]), "inside another"),
        (lambda: Functionals(lambda u: [1 * dx(u.function_space.mesh)]), "neither u nor m"),
        (lambda: Functionals(lambda u, m, v: [u * dx]), r"function of \(u\) or \(u, m\)"),
        (lambda: Sensors(POINTS, of=lambda u: u * dx), "without dx"),
        (
            lambda: Sensors(POINTS, of=lambda u: u * ufl.FacetNormal(u.function_space.mesh)),
            "normal",
        ),
        (lambda: Sensors(POINTS, of=grad, subspace=0), "not both"),
    ],
)
def test_bad_outputs_are_refused(observation, message):
    with pytest.raises(InputError, match=message):
        plate(observation())
