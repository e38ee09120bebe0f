"""Time-dependent problems."""

import functools
import tracemalloc
from xml.etree import ElementTree

import meshio
import numpy as np
import pytest
import ufl
from basix.ufl import element, mixed_element
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dx, exp

from dinokit.data import DatasetError, IndependentPrior, InputError
from dinokit.pde import (
    Control,
    Field,
    FullState,
    Functionals,
    Numbers,
    Sensors,
    SolveError,
    SolverSettings,
    TransientProblem,
    boundary_values,
    check_model,
    generate,
    load_problem,
)
from dinokit.pde.fem.tangent import Unknowns
from dinokit.pde.fem.transient.checkpoints import Checkpoints
from reference import check_tumor, relative

SCHEMES = {"backward_euler": 1, "crank_nicolson": 2, "bdf2": 2}
ROD = mesh.create_unit_interval(MPI.COMM_SELF, 4)
V, W = (fem.functionspace(ROD, ("P", degree)) for degree in (2, 1))
UNEVEN = [0.5, 0.6, 0.65, 0.8, 0.9, 1.1, 1.15, 1.3]


def at(place):
    return lambda x: np.isclose(x[0], place)


def around(mean):
    return IndependentPrior(mean, 0.2)


@functools.cache
def everything(scheme, megabytes=256.0):
    """A parameter in the mass, the flux, the source, the boundary and the initial state."""
    wind = fem.Function(W)

    def residual(u, u_t, m, v, t):
        storage = m.capacity * (1 + u**2) * u_t + wind * u.dx(0) - m.rate * ufl.sin(t)
        return (storage * v + exp(m.conductivity * t) * u.dx(0) * v.dx(0)) * dx

    return TransientProblem(
        residual,
        state_space=V,
        parameters={
            "conductivity": Field(W, around(-1)),
            "capacity": around(2),
            "rate": Control(1, bounds=(0, 2)),
            "inlet": around(1),
            "start": Field(W, around(0.5)),
        },
        dirichlet=[boundary_values(V, "inlet", at(0), profile=lambda x, t: np.cos(t))],
        varying={wind: lambda x, t: t * x[0]},
        initial="start",
        times=UNEVEN,
        scheme=scheme,
        observation={"probes": Sensors([[0.1], [0.7]]), "heat": Functionals(lambda u: [u * dx])},
        observe_at={"probes": [0.5, 0.55, 0.8, 0.83, 0.87], "heat": [0.62, 1.15]},
        solver=SolverSettings(history_megabytes=megabytes),
    )


def growth(residual=None, **options):
    usual = {
        "parameters": {"rate": Numbers(1, around(1))},
        "initial": 1.0,
        "observation": Sensors([[0.5]]),
    }
    residual = residual or (lambda u, u_t, m, v, t: (u_t - m.rate * u) * v * dx)
    steps = {} if "times" in options else {"end": 1.0, "step": 0.25}
    return TransientProblem(residual, **{"state_space": W} | usual | steps | options)


def test_tumor_matches_hippylib():
    check_tumor(load_problem("tumor", cells=12))


@pytest.mark.parametrize("warp", [0.0, 0.5], ids=["even", "given"])
@pytest.mark.parametrize(("scheme", "order"), SCHEMES.items())
def test_each_scheme_has_its_order(scheme, order, warp):
    def exact(x, t, cos=np.cos):
        return (1 + x[0] ** 2) * cos(2 * t)

    def residual(u, u_t, m, v, t):
        x = ufl.SpatialCoordinate(ROD)
        source = -2 * (1 + x[0] ** 2) * ufl.sin(2 * t) - 2 * ufl.cos(2 * t)
        source += exact(x, t, ufl.cos) ** 2
        return ((u_t + u**2 - source) * v + m.rate * u.dx(0) * v.dx(0)) * dx

    errors = []
    for steps in (20, 80):
        even = np.linspace(0, 1, steps + 1)
        problem = growth(
            residual,
            state_space=V,
            dirichlet=[boundary_values(V, exact, lambda x: at(0)(x) | at(1)(x))],
            initial=lambda x: exact(x, 0),
            times=even + warp * even * (1 - even),
            scheme=scheme,
            observe_at=[1.0],
        )
        errors.append(abs(problem.linearize([1.0]).value[0] - exact([0.5], 1.0)))
    assert np.log2(errors[0] / errors[1]) / 2 == pytest.approx(order, abs=0.12)


def test_outputs_go_time_by_time_and_are_interpolated_between_steps():
    problem = growth(
        observe_at=[0, 0.1, 0.5], observation=Sensors([[0], [1]]), initial=lambda x: x[0]
    )
    expected = np.outer([1, 0.6 + 0.4 * 2, 4], [0, 1])
    assert problem.linearize([2.0]).value == pytest.approx(expected.ravel())
    assert problem.outputs["q"].times == pytest.approx([0, 0.1, 0.5])
    assert growth(step=0.4).times == pytest.approx([0, 0.4, 0.8, 1])
    assert len(growth(end=0.3, step=0.1).times) == 4


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_jacobian_is_the_derivative_of_the_steps(scheme, check_derivatives):
    check_derivatives(problem := everything(scheme))
    m = problem.prior.sample(np.random.default_rng(1))
    steps = 1e-4 * np.eye(len(m))
    changes = [problem.linearize(m + h).value - problem.linearize(m - h).value for h in steps]
    at_m = problem.linearize(m)
    for found in (at_m.jvp(np.eye(len(m))), at_m.vjp(np.eye(12)).T):
        assert found == pytest.approx(np.transpose(changes) / 2e-4, abs=2e-6)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_checkpoints_change_no_derivative(scheme):
    m = everything(scheme).prior.sample(np.random.default_rng(0))
    whole, sparing = (everything(scheme, room).linearize(m) for room in (256.0, 4e-4))
    assert relative(sparing.jacobian(), whole.jacobian()) < 1e-8
    assert relative(sparing.jvp(m), whole.jvp(m)) < 1e-8


@pytest.mark.parametrize(("room", "repeats"), [(10**5, 0), (1000, 1), (100, 2), (20, 9)])
def test_ten_thousand_steps_go_backwards_in_little_room(room, repeats):
    class State:
        alive = most = made = 0

        def __init__(self, number):
            self.number = number
            State.alive, State.made = State.alive + 1, State.made + 1
            State.most = max(State.most, State.alive)

        def __del__(self):
            State.alive -= 1

    kept = Checkpoints(lambda n, window: (State(window[0].number + 1),), 10**4, 1, room)
    assert sum(1 for _ in kept.record((State(0),))) == 10**4
    assert [window[0].number for _, window in kept.backwards(9998)] == list(range(9998, 0, -1))
    assert State.most <= room + 3
    assert State.made <= (1 + repeats) * 10**4 + 1


def test_a_run_keeps_to_its_memory():
    fine = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, 999), ("P", 1))
    problem = growth(state_space=fine, step=1 / 500, solver=SolverSettings(history_megabytes=0.4))
    problem.linearize([1.0]).vjp([1.0])
    tracemalloc.start()
    slope = problem.linearize([1.0]).vjp([1.0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert slope == pytest.approx((1 - 1 / 500) ** -501)
    assert peak < 1.2e6  # All states would take 4e6.


@pytest.mark.parametrize(("scheme", "count"), [("crank_nicolson", 1), ("bdf2", 2)])
def test_a_linear_problem_factors_once_for_each_kind_of_step(scheme, count, monkeypatch):
    calls, factor = [], Unknowns.factor
    monkeypatch.setattr(Unknowns, "factor", lambda *given: calls.append(1) or factor(*given))
    growth(start=1000.0, end=1001.0, step=0.1, scheme=scheme).linearize([1.0]).jacobian()
    assert len(calls) == count
    plume = load_problem("plume", cells=3, scheme=scheme)
    for m in np.eye(16)[:3]:
        plume.linearize(m).jacobian()
    assert len(calls) == 2 * count


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("seed", range(3))
def test_a_state_without_a_time_derivative_in_any_units(scheme, seed):
    time, first, second, equation = 10 ** np.random.default_rng(seed).uniform(-12, 12, 4)
    c = fem.Constant(ROD, np.array([time, first, second, equation]))

    def residual(u, u_t, m, v, t):
        a, b = u[0] / c[1], u[1] / c[2]
        return ((c[0] * u_t[0] / c[1] + b) * v[0] + c[3] * (b - m.rate * a**2) * v[1]) * dx

    problem = growth(
        residual,
        state_space=fem.functionspace(ROD, mixed_element([element("P", "interval", 1)] * 2)),
        state_names=["a", "b"],
        initial={"a": first},  # b starts at 0, which does not fit a.
        end=time,
        step=time / 40,
        scheme=scheme,
    )
    at_m, close = problem.linearize([1.0]), 2 / 40 ** SCHEMES[scheme]
    assert at_m.value / [first, second] == pytest.approx([0.5, 0.25], rel=2 * close)
    assert at_m.jacobian()[0, 0] / first == pytest.approx(-0.25, rel=close)


def test_a_source_that_switches_with_the_state_has_no_fixed_jacobian():
    problem = growth(
        lambda u, u_t, m, v, t: (u_t - ufl.conditional(u < 0, 2, 1) * m.rate) * v * dx,
        initial="rate",
    )
    assert problem.linearize([1.0]).jacobian()[0] == pytest.approx([2.0])
    assert problem.linearize([-1.0]).jacobian()[0] == pytest.approx([3.0])


def test_varying_constants_serve_as_sources_and_boundary_values():
    source, edge = fem.Constant(ROD, 0.0), fem.Constant(ROD, 0.0)
    problem = growth(
        lambda u, u_t, m, v, t: (u_t - m.rate * source) * v * dx,
        varying={source: lambda t: np.interp(t, [0, 1], [0, 2]), edge: lambda t: 1 + 3 * t**2},
        dirichlet=[boundary_values(W, edge, at(0))],
        scheme="crank_nicolson",
        observation=FullState(),
    )
    assert problem.linearize([3.0]).value == pytest.approx(np.full(5, 4.0))


def test_a_changed_constant_leaves_an_earlier_run_valid():
    k = fem.Constant(ROD, 1.0)
    problem = growth(lambda u, u_t, m, v, t: (k * u_t - m.rate * u) * v * dx, initial=k)
    earlier, k.value = problem.linearize([2.0]), 2.0
    assert problem.linearize([4.0]).value == pytest.approx([32])
    assert earlier.jacobian()[0] == pytest.approx([32])


def test_a_failed_step_names_its_time():
    problem = growth(lambda u, u_t, m, v, t: (u_t - m.rate * u**2) * v * dx, end=2.0, step=0.125)
    with pytest.raises(SolveError, match=r"Time step 5, to t = 0.625, failed.*Shorter") as caught:
        problem.linearize([1.0])
    assert "initial_guess" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observe_at": [0.5, 1.01]}, "time 1.01 of `observe_at` lies outside the run"),
        ({"observe_at": -0.1}, "outside the run"),
        ({"observe_at": [0.5, 0.25]}, "must rise"),
        ({"observe_at": {"a": 1}}, "times for each observation"),
        ({"observe_at": []}, "finite numbers"),
        ({"step": 0}, "must be positive"),
        ({"step": np.nan}, "finite numbers"),
        ({"step": 1e-300}, "too many"),
        ({"end": -1}, "after its start"),
        ({"times": [0, 1, 1]}, "from 1 to 1 is not positive"),
        ({"times": [0, 1], "step": 1}, "either"),
        ({"scheme": "bdf"}, "nearest is 'bdf2'"),
        ({"initial": np.inf}, "NaN or infinity"),
        ({"initial": "start"}, "no part 'start'"),
        ({"varying": {"f": np.sin}}, "`varying` must map"),
        ({"residual": lambda u, u_t, m, v, t: (u - m.rate) * v * dx}, "does not depend on u_t"),
        ({"residual": lambda u, m, v: (u - m.rate) * v * dx}, r"takes \(u, u_t, m, v, t\)"),
    ],
)
def test_bad_input_is_refused_at_once(options, message):
    with pytest.raises(InputError, match=message):
        growth(**options)


def test_resuming_refuses_other_times_and_data(tmp_path):
    def build(late=0.0, **options):
        edge = boundary_values(W, lambda x, t: late * (t > 0.8), at(0))
        return growth(dirichlet=[edge], observe_at=[0.5], **options)

    generate(build(), tmp_path, samples=2)
    edits = {"time steps": {"scheme": "bdf2"}, "initial state": {"initial": 1 + 1e-7}}
    for aspect, edit in (edits | {"boundary values": {"late": 1.0}}).items():
        with pytest.raises(DatasetError, match=f"differs in its {aspect}"):
            generate(build(**edit), tmp_path, samples=3)
    assert len(generate(build(), tmp_path, samples=3)) == 3


def test_the_check_passes():
    assert check_model(everything("bdf2")).faults == []


def test_a_run_as_a_paraview_series(tmp_path):
    (series,) = growth().linearize([2.0]).write(tmp_path / "u.pvd", every=3)
    steps = list(ElementTree.parse(series).iter("DataSet"))
    assert [float(step.get("timestep")) for step in steps] == [0, 0.75, 1]
    values = [meshio.read(tmp_path / step.get("file")).point_data["u"][0] for step in steps]
    assert values == pytest.approx([1, 8, 16])
