"""Several experiments on one parameter."""

import numpy as np
import pytest
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import conditional, dx, exp, grad, gt, inner

from dinokit.data import DatasetError, IndependentPrior, InputError
from dinokit.pde import (
    Experiments,
    Field,
    Problem,
    Sensors,
    TransientProblem,
    boundary_values,
    generate,
    load_problem,
)
from dinokit.pde.fem.tangent import Unknowns
from reference import relative

LINE = mesh.create_unit_interval(MPI.COMM_SELF, 40)
STATES, FIELDS = fem.functionspace(LINE, ("P", 2)), fem.functionspace(LINE, ("P", 1))
SOURCE = fem.Function(STATES)
DECAY, WALL, UNUSED = (fem.Constant(LINE, 1.0) for _ in range(3))
EXPERIMENTS = [
    {SOURCE: lambda x: x[0], DECAY: 1.0, WALL: 0.0},
    {SOURCE: 2.0, DECAY: 3.0, WALL: 1.0},
    {SOURCE: lambda x: np.sin(5 * x[0]), DECAY: 1.0, WALL: -2.0},
]
REACTIONS = {
    "linear": lambda u, m: DECAY * u - SOURCE,
    "load of m": lambda u, m: DECAY * u - exp(m.k) * SOURCE,
    "cubic": lambda u, m: DECAY * u**3 - SOURCE,
    "jump": lambda u, m: DECAY * u - SOURCE - conditional(gt(u, 1e-30), 1e-3, 0),
}


def rod(reaction="linear", kind=Problem, **others):
    def steady(u, m, v):
        return (exp(m.k) * inner(grad(u), grad(v)) + REACTIONS[reaction](u, m) * v) * dx

    return kind(
        steady if kind is Problem else lambda u, u_t, m, v, t: u_t * v * dx + steady(u, m, v),
        state_space=STATES,
        parameters={"k": Field(FIELDS, IndependentPrior(0, 0.3)), "end": IndependentPrior(1, 0.3)},
        dirichlet=[
            boundary_values(STATES, WALL, lambda x: x[0] == 0),
            boundary_values(STATES, "end", lambda x: x[0] == 1),
        ],
        observation=Sensors([[0.3], [0.99]]),
        **others,
    )


@pytest.fixture
def factorizations(monkeypatch):
    calls, factor = [], Unknowns.factor
    monkeypatch.setattr(Unknowns, "factor", lambda *given: calls.append(1) or factor(*given))
    return calls


@pytest.mark.parametrize("name", [*REACTIONS, "in time"])
def test_experiments_equal_separate_problems(name, factorizations, check_derivatives):
    in_time = {"kind": TransientProblem, "initial": SOURCE, "end": 0.3, "step": 0.1}
    problem = rod(**in_time, observe_at=[0.1, 0.25]) if name == "in time" else rod(name)
    model, m = Experiments(problem, EXPERIMENTS), problem.prior.sample(np.random.default_rng(0))
    model.linearize(m)
    factorizations.clear()
    together = model.linearize(m)
    jacobian = together.jacobian()
    if name not in ("cubic", "jump"):
        assert len(factorizations) == 2
    assert (DECAY.value, WALL.value) == (1, 1)
    each = []
    for one in EXPERIMENTS:
        SOURCE.interpolate(f if callable(f := one[SOURCE]) else lambda x, f=f: f + 0 * x[0])
        DECAY.value, WALL.value = one[DECAY], one[WALL]
        each.append(problem.linearize(m))
    WALL.value = 1.0
    assert relative(together.value, np.hstack([one.value for one in each])) < 1e-9
    assert relative(together.state, np.hstack([one.state for one in each])) < 1e-9
    assert relative(jacobian, np.vstack([one.jacobian() for one in each])) < 1e-9
    assert model.outputs["q"].experiments == 3
    check_derivatives(model)


def test_experiments_follow_changes_and_a_dataset_notices(tmp_path):
    level = fem.Constant(LINE, 2.0)
    model = Experiments(rod(), [{WALL: 0.0}, {WALL: level}])
    data = generate(model, tmp_path, samples=2)
    assert data.description.outputs["q"].experiments == 2
    assert len(generate(Experiments(rod(), [{WALL: 0}, {WALL: 2}]), tmp_path, samples=3)) == 3
    level.value = 0.0
    first, second = model.linearize(data.parameters[0]).value.reshape(2, -1)
    assert first == pytest.approx(second)
    with pytest.raises(DatasetError, match=r"differs in its .*experiments"):
        generate(model, tmp_path, samples=4)


def test_tomography_is_reciprocal_and_factors_once(factorizations):
    """The power that pattern j delivers against the voltage of k is symmetric in j and k."""
    way = (np.arange(240) + 0.5) / 60
    points = np.stack([np.interp(way, range(5), c) for c in ([0, 1, 1, 0, 0], [0, 0, 1, 1, 0])], 1)
    model = load_problem("tomography", cells=6, patterns=4, sensors=points.tolist())
    at_m = model.linearize(model.prior.sample(np.random.default_rng(0)))
    at_m.jacobian()
    assert len(factorizations) == 1
    voltages = at_m.value.reshape(4, -1)
    power = (
        voltages @ np.array([f(k * np.pi * way / 2) for k in (1, 2) for f in (np.cos, np.sin)]).T
    )
    assert relative(power, power.T) < 1e-3
    assert np.linalg.eigvalsh(power).min() > 0
    assert np.abs(voltages.mean(axis=1)).max() < 1e-3 * np.abs(voltages).max()


@pytest.mark.parametrize(
    ("experiments", "message"),
    [
        ([], "a list with a dictionary for each"),
        ({WALL: [1, 2]}, "a list with a dictionary for each"),
        ([{WALL: 1}, {DECAY: 1}], "Experiment 1 sets other"),
        ([{"wall": 1}], "not 'wall'"),
        ([{UNUSED: 1}], "does not hold"),
        ([{WALL: 1}, {WALL: [1, 2]}], r"Experiment 1 gives \[1, 2\]"),
        ([{WALL: np.nan}], "NaN"),
        ([{WALL: 1j}], "Experiment 0: A complex value"),
        ([{SOURCE: lambda x: 1j * x[0]}], "Experiment 0: A complex value"),
        ([{SOURCE: [1, 2]}], "Experiment 0: 2 numbers"),
    ],
)
def test_bad_experiments_are_refused(experiments, message):
    with pytest.raises(InputError, match=message):
        Experiments(rod(), experiments)
