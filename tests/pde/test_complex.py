"""Complex forms in the real build of FEniCSx."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import ds, dx, exp, grad, inner

from dinokit.data import IndependentPrior, InputError
from dinokit.pde import (
    Experiments,
    FullState,
    Functionals,
    Problem,
    Sensors,
    TransientProblem,
    boundary_values,
    integral,
    periodic,
    zero_mean,
)
from dinokit.pde.fem.assembly import assemble_matrix, assemble_vector
from dinokit.pde.fem.complex_forms import Splitter
from reference import relative


def on_a_line(residual, conditions, observation=None, *, length=1.0, kind=Problem, **others):
    line = mesh.create_interval(MPI.COMM_SELF, 24, [0.0, length])
    states = fem.functionspace(line, ("P", 3))
    return kind(
        residual(line),
        state_space=states,
        parameter_space=fem.functionspace(line, ("P", 1)),
        prior=IndependentPrior(0.0, 0.1),
        dirichlet=conditions(states),
        observation=observation or FullState(),
        **others,
    )


def duct(amplitude=1.0, *, length=1.0, kerr=0.0, observation=None):
    """A wave enters on the left, and leaves through an absorbing boundary."""
    constants = {}

    def residual(line):
        k = constants["k"] = fem.Constant(line, 6 / length)
        constants["a"] = fem.Constant(line, complex(amplitude))
        return lambda u, m, v: (
            (inner(grad(u), grad(v)) - k**2 * (exp(m) + kerr * abs(u) ** 2) * inner(u, v)) * dx
            - 1j * k * inner(u, v) * ds
        )

    def inlet(states):
        return [boundary_values(states, constants["a"], lambda x: x[0] == 0)]

    return on_a_line(residual, inlet, observation, length=length), constants


def at_zero(problem):
    return problem.linearize(np.zeros(problem.parameters.size)).value


def test_a_wave_leaves_without_an_echo(check_derivatives):
    problem, constants = duct(2 - 1j)
    (part,) = problem.outputs
    assert part.components == 2
    wave = np.exp(6j * part.points[:, 0])
    assert relative(at_zero(problem).view(complex), (2 - 1j) * wave) < 1e-5
    assert part.norms(at_zero(problem)[None]) == pytest.approx(abs(2 - 1j), rel=1e-5)
    check_derivatives(problem)
    before, constants["a"].value = problem.fingerprint(), 2 + 1j
    assert relative(at_zero(problem).view(complex), (2 + 1j) * wave) < 1e-5
    assert problem.fingerprint() != before


def test_any_units():
    usual = duct()[0]
    wanted = usual.linearize(m := usual.prior.sample(np.random.default_rng(0)))
    for amplitude, length in 10.0 ** np.random.default_rng(0).uniform(-12, 12, (4, 2)):
        found = duct(amplitude, length=length)[0].linearize(m)
        assert relative(found.value / amplitude, wanted.value) < 1e-9
        assert relative(found.jacobian() / amplitude, wanted.jacobian()) < 1e-9


def test_frequencies_and_sources_with_real_and_complex_outputs(check_derivatives):
    def totals(u):
        return {"sum": u * dx, "power": inner(u, u) * dx, "size": abs(integral(u * dx))}

    observation = {"at": Sensors([[0.3]]), "slope": Sensors([[0.3]], of=lambda u: u.dx(0))}
    problem, c = duct(observation=observation | {"totals": Functionals(totals)})
    k, a = np.array([2.0, 3.0, 2.0]), np.array([1, 1, 2j])
    model = Experiments(problem, [{c["k"]: k[e], c["a"]: a[e]} for e in range(3)])
    found, total = model.outputs.split(at_zero(model)), a * (np.exp(1j * k) - 1) / (1j * k)
    assert relative(found["at"].view(complex), a * np.exp(0.3j * k)) < 1e-5
    assert relative(found["slope"].view(complex), 1j * k * a * np.exp(0.3j * k)) < 1e-4
    assert relative(found["sum"].view(complex), total) < 1e-5
    assert found["power"] == pytest.approx(abs(a) ** 2, rel=1e-5)
    assert found["size"] == pytest.approx(abs(total), rel=1e-5)
    check_derivatives(model)


def test_a_term_without_a_complex_derivative(check_derivatives):
    problem = duct(1j, kerr=0.2)[0]
    wave = 1j * np.exp(6j * problem.outputs["q"].points[:, 0])
    assert relative(problem.linearize(np.full(25, np.log(0.8))).value.view(complex), wave) < 1e-5
    check_derivatives(problem)


def test_a_driven_bloch_wave_in_time(check_derivatives):
    """i u_t = -u_xx + m u + f has the solution (1 + t) exp(2 i x) for the f below."""
    varying = {}

    def residual(line):
        f = fem.Function(fem.functionspace(line, ("P", 3)), dtype=complex)
        varying[f] = lambda x, t: (1j - 4 * (1 + t)) * np.exp(2j * x[0])
        return lambda u, u_t, m, v, t: ((1j * u_t - m * u - f) * v - u.dx(0) * v.dx(0)) * dx

    problem = on_a_line(
        residual,
        lambda states: [periodic(states, 1.0, factor=np.exp(2j))],
        kind=TransientProblem,
        initial=lambda x: np.exp(2j * x[0]),
        varying=varying,
        end=1.0,
        step=0.25,
    )
    wave = np.exp(2j * problem.outputs["q"].points[:, 0])
    assert relative(at_zero(problem).view(complex), 2 * wave) < 1e-6
    check_derivatives(problem)


def test_a_discontinuous_vector_with_a_zero_mean_equals_a_dense_complex_system():
    line = mesh.create_unit_interval(MPI.COMM_SELF, 5)
    states, x = fem.functionspace(line, ("DG", 1, (2,))), ufl.SpatialCoordinate(line)[0]
    c = np.array([[2 + 1j, 0.5j], [0.3, 1 - 1j]])
    matrix = fem.Constant(line, c)

    def residual(u, m, v):
        flux = exp(m) * inner(matrix * u.dx(0), v.dx(0)) * dx
        return flux + 9j * inner(ufl.jump(u), ufl.jump(v)) * ufl.dS - x * v[0] * dx

    problem = Problem(
        residual,
        state_space=states,
        parameter_space=fem.functionspace(line, ("P", 1)),
        dirichlet=[zero_mean(states)],
        observation=FullState(),
    )
    scalars = fem.functionspace(line, ("DG", 1))
    u, v = ufl.TrialFunction(scalars), ufl.TestFunction(scalars)
    forms = u.dx(0) * v.dx(0) * dx, ufl.jump(u) * ufl.jump(v) * ufl.dS
    stiffness, jumps = (assemble_matrix(form).toarray() for form in forms)
    a = np.kron(stiffness, c) + np.kron(jumps, 9j * np.eye(2))
    w, load = (
        np.kron(assemble_vector(v * dx), np.eye(2)),
        np.kron(assemble_vector(x * v * dx), [1, 0]),
    )
    wanted = np.linalg.solve(np.block([[a, w.T], [w, np.zeros((2, 2))]]), [*load, 0, 0])[:-2]
    assert relative(problem.linearize(np.zeros(6)).value.view(complex), wanted) < 1e-11


def test_functions_agree_with_numpy():
    line = mesh.create_unit_interval(MPI.COMM_SELF, 1)
    x = ufl.SpatialCoordinate(line)[0]
    names = ["exp", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "conj", "real", "imag"]
    functions = [(getattr(ufl, name), getattr(np, name)) for name in names] + [(ufl.ln, np.log)]
    plain = [abs, lambda z: z**3, lambda z: z**-2, lambda z: z**z, lambda z: (2 + z) / (z - 1j)]
    for ours, theirs in functions + list(zip(plain, plain, strict=True)):
        for at in (-0.7, 0.4):
            parts = Splitter({})(ours((1 + 2j) * x - 0.3j))
            found = complex(*(part((at,)).real for part in parts))
            assert found == pytest.approx(theirs((1 + 2j) * at - 0.3j))
    with pytest.raises(InputError, match="applies GT to a complex value"):
        Splitter({})(ufl.conditional(ufl.gt(1j * x, 0), 1, x))
