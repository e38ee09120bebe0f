"""Continuation from an easy problem, where Newton's method fails."""

import numpy as np
import pytest
from basix.ufl import element, mixed_element
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, dx, exp, grad, inner, split

from dinokit.data import IndependentPrior, InputError
from dinokit.pde import (
    Experiments,
    Numbers,
    Problem,
    Sensors,
    SolveError,
    boundary_values,
    zero_mean,
)
from reference import relative

LINE = mesh.create_unit_interval(MPI.COMM_SELF, 40)
STATES = fem.functionspace(LINE, ("P", 2))
LOAD, UNUSED = fem.Constant(LINE, 1.0), fem.Constant(LINE, 1.0)


def cavity(easy=None, *, speed=1.0, guess=None):
    """The lid-driven cavity. `easy` says what continuation varies: the lid or the parameter."""
    pair = [element("P", "triangle", 2, shape=(2,)), element("P", "triangle", 1)]
    flow = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 24, 24), mixed_element(pair))
    lid = fem.Constant(flow.mesh, (speed, 0.0))

    def residual(u, m, v):
        (w, p), (z, r) = split(u), split(v)
        momentum = inner(grad(w), grad(z)) / m.reynolds + inner(grad(w) * w, z)
        return (momentum - p * div(z) - r * div(w)) * dx

    return Problem(
        residual,
        state_space=flow,
        parameters={"reynolds": Numbers(1)},
        dirichlet=[
            boundary_values(flow.sub(0), lid, lambda x: np.isclose(x[1], 1)),
            boundary_values(flow.sub(0), 0.0, lambda x: np.isclose(x[0] * (1 - x[0]) * x[1], 0)),
            zero_mean(flow.sub(1)),
        ],
        observation=Sensors([(0.5, 0.1), (0.5, 0.8)], subspace=0),
        initial_guess=guess,
        continuation={"lid": {lid: 0.0}, "m": {"reynolds": 10 / speed}, None: None}[easy],
    )


def test_any_path_in_any_units_reaches_a_flow_that_newton_alone_misses():
    with pytest.raises(SolveError, match="Newton"):
        cavity().linearize([2000.0])
    found = cavity("m").linearize([2000.0])
    assert relative(cavity("lid", speed=1e-9).linearize([2e12]).value * 1e9, found.value) < 1e-8
    nearby = cavity(guess=found.state)
    above, below = (nearby.linearize([2000.0 + h]).value for h in (0.5, -0.5))
    assert relative((above + below) / 2, found.value) < 1e-7
    assert relative(above - below, found.jacobian()[:, 0]) < 1e-5


def bratu(**others):
    """-u'' = load exp(m + u), with zero ends, has solutions up to the load 3.5138."""
    return Problem(
        lambda u, m, v: (inner(grad(u), grad(v)) - LOAD * exp(m.shift + u) * v) * dx,
        state_space=STATES,
        parameters={"shift": IndependentPrior(0, 0.01)},
        dirichlet=[boundary_values(STATES, 0.0, lambda x: np.isclose(x[0] * (1 - x[0]), 0))],
        observation=Sensors([[0.5]]),
        **others,
    )


def test_continuation_names_the_fold_and_the_experiment():
    model = Experiments(bratu(continuation={LOAD: 0.0}), [{LOAD: 1.0}, {LOAD: 5.0}])
    with pytest.raises(SolveError, match=r"Experiment 1 .* the value 3.51\d, 70% of the way"):
        model.linearize([0.0])
    assert LOAD.value == 1


@pytest.mark.parametrize(
    ("continuation", "message"),
    [
        (LOAD, "must give an easy value"),
        ({UNUSED: 0.0}, "that the residual or a boundary value holds"),
        ({"load": 0.0}, "no part 'load'"),
        ({LOAD: [0, 1]}, "one finite number"),
        ({"shift": np.nan}, "one finite number"),
    ],
)
def test_a_bad_continuation_is_refused(continuation, message):
    with pytest.raises(InputError, match=message):
        bratu(continuation=continuation)
