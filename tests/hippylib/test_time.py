"""hIPPYlib's time-dependent models through the adapter."""

import doctest

import dolfin
import hippylib
import numpy as np
import pytest
import ufl
from hippylib import PARAMETER, STATE

from dinokit.data import InputError, open_dataset
from dinokit.experiments.benchmarks import hippylib_presets
from dinokit.pde import HippylibModel, check_model
from dinokit.pde.adapters import hippylib_model
from launch import dinokit
from reference import check_tumor, relative

V = dolfin.FunctionSpace(dolfin.UnitSquareMesh(dolfin.MPI.comm_self, 3, 3), "P", 1)
SENSORS = hippylib.assemblePointwiseObservation(V, np.array([(0.1, 0.2), (0.6, 0.5)]))


def test_tumor_matches_the_reference():
    check_tumor(HippylibModel(hippylib_presets.tumor(12)))


def test_tumor_on_two_ranks(tmp_path):
    words = f"{hippylib_presets.__file__}:tumor", "--samples", 2, "--set", "cells=4"
    dinokit("generate", *words, "--out", tmp_path, ranks=2).succeeded()
    data = open_dataset(tmp_path)
    assert data.description.outputs["q"].times == pytest.approx([0.25, 0.5, 0.75, 1])
    assert data.description.output_coordinates[26] == pytest.approx([0.1, 0.3])
    assert data.jacobians.shape == (2, 100, 25)


def midpoint_model(misfit, times):
    """Its steps are nonlinear in the old state, and its sensors reach fixed nodes."""

    def step(u, old, m, v, t):
        middle = (u + old) / 2
        flux = ufl.exp(m + middle) * ufl.inner(ufl.grad(middle), ufl.grad(v))
        return ((u - old) / 0.1 * v + flux) * ufl.dx(degree=2)

    step.dt = 0.1
    held, zero = (dolfin.DirichletBC(V, value, lambda x: x[0] < 1e-9) for value in (1.0, 0.0))
    start = dolfin.Function(V)
    problem = hippylib.TimeDependentPDEVariationalProblem([V] * 3, step, held, zero, start, 0, 0.4)
    prior = hippylib.BiLaplacianPrior(V, 1.0, 3.0)
    return HippylibModel(hippylib.Model(problem, prior, hippylib.MisfitTD([misfit] * 2, times)))


@pytest.mark.parametrize("is_field", [False, True])
def test_derivatives_with_boundary_values(is_field):
    whole = hippylib.ContinuousStateObservation(V, dolfin.dx, [])
    model = midpoint_model(
        whole if is_field else hippylib.DiscreteStateObservation(SENSORS), [0.1, 0.3]
    )
    found = check_model(model)
    assert (found.faults, found.outputs) == ([], 32 if is_field else 4)
    assert found.taylor_order == pytest.approx(2, abs=0.1)
    assert model.describe().outputs.has_fields == is_field


def test_a_time_between_steps_is_refused():
    with pytest.raises(InputError, match=r"t = 0.25, where no time step ends"):
        midpoint_model(hippylib.DiscreteStateObservation(SENSORS), [0.1, 0.25])


class Halving:
    """A model that is no `hippylib.Model`: from u = m, each step halves the state."""

    Vh, times = [V] * 3, (0.0, 1.0, 2.0)
    prior = hippylib.BiLaplacianPrior(V, 1.0, 3.0)
    misfit = type("Misfit", (), {"B": SENSORS, "observation_times": (1.0, 2.0)})

    def generate_vector(self, component="ALL"):
        if component == "ALL":
            return [self.generate_vector(one) for one in range(3)]
        if component == PARAMETER:
            return dolfin.Function(V).vector()
        (vector := hippylib.TimeDependentVector(self.times)).initialize(V)
        return vector

    def solveFwd(self, out, x):
        self.applyC(-1 * x[PARAMETER], load := self.generate_vector(STATE))
        self.solveFwdIncremental(out, load)

    def setPointForHessianEvaluations(self, x, gauss_newton_approx):
        pass

    def solveFwdIncremental(self, out, load, order=(1.0, 2.0)):
        out.store(first := load.view(order[0]) * 0.5, order[0])
        out.store((first + load.view(order[1])) * 0.5, order[1])

    def solveAdjIncremental(self, out, load):
        self.solveFwdIncremental(out, load, (2.0, 1.0))

    def applyC(self, dm, out):
        out.zero()
        out.store(-1 * dm, 1.0)

    def applyCt(self, dp, out):
        out[:] = -dp.view(1.0).get_local()


def test_a_class_with_the_methods_of_a_model():
    model, expected = HippylibModel(Halving()), np.kron([[0.5], [0.25]], SENSORS.array())
    at_m = model.linearize(m := np.arange(16.0))
    assert relative(at_m.jacobian(), expected) < 1e-14
    assert at_m.value == pytest.approx(expected @ m)
    assert at_m.jvp(m) == pytest.approx(expected @ m)


def test_the_example_in_the_docstring():
    assert doctest.testmod(hippylib_model).failed == 0
