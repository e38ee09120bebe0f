"""The law of units: a constant times any part, equation or the lengths changes no result."""

import numpy as np
import pytest
import ufl
from basix.ufl import element, mixed_element
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dx, exp, grad, inner

from dinokit.data import IndependentPrior, InputError
from dinokit.pde import Field, Problem, Sensors, boundary_values, check_model
from dinokit.pde.fem.quadrature import with_quadrature
from parted import PARTS, Parted
from reference import relative

NAMES = ("length", "voltage", "heat", "charge", "energy", "conductivity", "drive")
POINTS = np.array([(0.3, 0.4), (0.75, 0.5), (1.0, 0.2)])


def draw_units(seed, names):
    exponents = np.random.default_rng(seed).uniform(-12, 12, len(names))
    return dict(zip(names, 10.0**exponents, strict=True))


def joule_heating(unit):
    """A current heats a plate, whose conductivity falls as it warms."""
    plate = mesh.create_unit_square(MPI.COMM_SELF, 4, 4)
    plate.geometry.x[:] *= unit["length"]
    both = fem.functionspace(plate, mixed_element([element("P", "triangle", 1)] * 2))
    c = {name: fem.Constant(plate, unit[name]) for name in NAMES}

    def residual(u, m, v):
        voltage, heat = u[0] / c["voltage"], u[1] / c["heat"]
        current = m.conductivity / c["conductivity"] * exp(-heat) * grad(voltage)
        energy = inner(grad(heat), grad(v[1])) - inner(current, grad(voltage)) * v[1]
        return (c["charge"] * inner(current, grad(v[0])) + c["energy"] * energy) * dx

    def side(at):
        return lambda x: np.isclose(x[0] / unit["length"], at)

    def around(name):
        return IndependentPrior(2 * unit[name], 0.2 * unit[name])

    return Problem(
        residual,
        state_space=both,
        state_names=["voltage", "heat"],
        parameters={
            "conductivity": Field(fem.functionspace(plate, ("P", 1)), around("conductivity")),
            "drive": around("drive"),
        },
        dirichlet=[
            boundary_values(both.sub(0), 0.0, side(0)),
            boundary_values(both.sub(0), "drive", side(1), profile=unit["voltage"] / unit["drive"]),
            boundary_values(both.sub(1), 0.0, side(0)),
        ],
        observation=Sensors(POINTS * unit["length"]),
    )


def converted_back(unit):
    problem = joule_heating(unit)
    m_unit, q_unit = (
        space.join({name: unit[name] for name in space.names})
        for space in (problem.parameters, problem.outputs)
    )
    at_m = problem.linearize(problem.prior.sample(np.random.default_rng(0)))
    return at_m.value / q_unit, at_m.jacobian() * m_unit / q_unit[:, None]


@pytest.fixture(scope="module")
def in_unit_units():
    return converted_back(dict.fromkeys(NAMES, 1.0))


@pytest.mark.parametrize("seed", range(12))
def test_values_and_jacobians(seed, in_unit_units):
    for found, wanted in zip(converted_back(draw_units(seed, NAMES)), in_unit_units, strict=True):
        assert relative(found, wanted) < 1e-8


def test_the_figures_of_the_check():
    usual = check_model(joule_heating(dict.fromkeys(NAMES, 1.0)))
    other = check_model(joule_heating(draw_units(0, NAMES)))
    assert usual.faults == other.faults == []
    assert other.taylor_order == pytest.approx(usual.taylor_order, abs=0.01)
    assert other.quadrature_error == pytest.approx(usual.quadrature_error, rel=0.01)
    assert 1e-9 < usual.quadrature_error < 1e-3


@pytest.mark.parametrize("is_described", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_the_check_finds_a_wrong_derivative_of_any_part(seed, is_described):
    class Wrong(Parted):
        error = 0.0

        def linearize(self, m):
            at_m = super().linearize(m)
            at_m.jacobian()[-3:] *= 1 + self.error
            return at_m

        def describe(self):
            return super().describe().replace(**{} if is_described else {"outputs": None})

    model = Wrong(**draw_units(seed, PARTS))
    assert not check_model(model).faults
    model.error = 1e-3
    assert check_model(model).faults


@pytest.mark.parametrize("cell", ["triangle", "quadrilateral", "tetrahedron", "hexahedron"])
@pytest.mark.parametrize("length", [1e-12, 1e-5, 1e12])
def test_sensors_are_found_and_refused_at_any_length(cell, length):
    dimension, kind = 2 + cell.endswith("hedron"), getattr(mesh.CellType, cell)
    create = mesh.create_unit_square if dimension == 2 else mesh.create_unit_cube
    domain = create(MPI.COMM_SELF, *[3] * dimension, kind)
    u = fem.Function(fem.functionspace(domain, ("P", 1)))
    u.x.array[:] = np.abs(u.function_space.tabulate_dof_coordinates() - 1 / 3)[:, :2] @ [1, 2]
    domain.geometry.x[:] *= length
    points = np.random.default_rng(0).uniform(-0.2, 1.2, (30, dimension)).clip(0, 1)
    matrix = Sensors(points * length).discretize(u.function_space).matrix
    assert matrix @ u.x.array == pytest.approx(np.abs(points - 1 / 3)[:, :2] @ [1, 2], abs=1e-9)
    with pytest.raises(InputError, match="outside the mesh"):
        Sensors(np.full((1, dimension), 1.01 * length)).discretize(u.function_space)


def test_a_plain_measure_gets_one_modest_rule():
    space = fem.functionspace(mesh.create_unit_cube(MPI.COMM_SELF, 1, 1, 1), ("P", 2, (3,)))
    u, v = fem.Function(space), ufl.TestFunction(space)
    f = ufl.Identity(3) + grad(u)

    def degree(form):
        (integral,) = ufl.derivative(with_quadrature(form), u).integrals()
        return integral.metadata()["quadrature_degree"]

    assert degree(ufl.ln(ufl.det(f)) * inner(ufl.inv(f).T, grad(v)) * dx) == 6
    assert degree(inner(u, u) * inner(u, v) * dx) == 8  # Exact.
    assert degree(inner(u, v) * dx(degree=11)) == 11
