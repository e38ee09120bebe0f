"""The reaction-diffusion presets as hIPPYlib models. As a script, it times hIPPYlib on one."""

import argparse
import json
import time
from typing import Any

import dolfin
import hippylib
import numpy as np
import ufl

from dinokit.experiments.benchmarks.timing import median_seconds
from dinokit.pde import HippylibModel
from dinokit.pde.presets import constants


def wells(cells: int = 64) -> Any:
    """The preset `wells`."""
    theta = constants.WELLS_ANISOTROPY
    return _model(cells, constants.well_source, 0.1, 1.0, -1.0, theta, constants.grid_sensors())


def line(cells: int = 40) -> Any:
    """The preset `line`."""
    return _model(cells, None, 0.04, 1 / 0.36, 0.0, None, constants.line_sensors())


class TumorStep:
    """A backward Euler step of the preset `tumor`."""

    dt = 1 / 32

    def __call__(self, u: Any, old: Any, m: Any, v: Any, t: float) -> Any:
        change = (u - old) / dolfin.Constant(self.dt) - 5 * u * (1 - u)
        flux = ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v))
        return (change * v + flux) * ufl.dx(degree=constants.QUADRATURE_DEGREE)


def tumor(cells: int = 32) -> Any:
    """The preset `tumor`."""
    states, parameters = _spaces(cells)
    seed = dolfin.Function(states)
    seed.vector()[:] = constants.tumor_seed(states.tabulate_dof_coordinates().T)
    spaces = [states, parameters, states]
    problem = hippylib.TimeDependentPDEVariationalProblem(spaces, TumorStep(), [], [], seed, 0, 1)
    observe = hippylib.assemblePointwiseObservation(states, constants.square_sensors())
    misfits = [hippylib.DiscreteStateObservation(observe, noise_variance=1.0) for _ in range(4)]
    misfit = hippylib.MisfitTD(misfits, [0.25, 0.5, 0.75, 1.0])
    return hippylib.Model(problem, _prior(parameters, 0.1, 0.5, -3.0, None), misfit)


def _spaces(cells: int) -> list[Any]:
    mesh = dolfin.UnitSquareMesh(dolfin.MPI.comm_self, cells, cells)
    return [dolfin.FunctionSpace(mesh, "P", degree) for degree in (2, 1)]


def _prior(space: Any, gamma: float, delta: float, mean: float, theta: Any) -> Any:
    values = dolfin.interpolate(dolfin.Constant(mean), space).vector()
    tensor = None if theta is None else dolfin.Constant(theta)
    return hippylib.BiLaplacianPrior(space, gamma, delta, tensor, values, robin_bc=True)


def _model(
    cells: int, source: Any, gamma: float, delta: float, mean: float, theta: Any, sensors: Any
) -> Any:
    states, parameters = _spaces(cells)
    s, dx = dolfin.Function(states), ufl.dx(degree=constants.QUADRATURE_DEGREE)
    if source is not None:
        s.vector()[:] = source(states.tabulate_dof_coordinates().T)

    def residual(u: Any, m: Any, v: Any) -> Any:
        return (ufl.exp(m) * ufl.inner(ufl.grad(u), ufl.grad(v)) + (u**3 - s) * v) * dx

    def conditions(top: float) -> list[Any]:
        return [
            dolfin.DirichletBC(states, top, lambda x: dolfin.near(x[1], 1.0)),
            dolfin.DirichletBC(states, 0.0, lambda x: dolfin.near(x[1], 0.0)),
        ]

    spaces = [states, parameters, states]
    problem = hippylib.PDEVariationalProblem(spaces, residual, conditions(1.0), conditions(0.0))
    prior = _prior(parameters, gamma, delta, mean, theta)
    observe = hippylib.assemblePointwiseObservation(states, sensors)
    return hippylib.Model(problem, prior, hippylib.DiscreteStateObservation(observe))


def _gradient(model: Any, m: np.ndarray) -> None:
    """Solve, and take one gradient of the misfit, by hIPPYlib alone."""
    point, gradient = model.generate_vector(), model.generate_vector(hippylib.PARAMETER)
    point[hippylib.PARAMETER][:] = m
    model.solveFwd(point[hippylib.STATE], point)
    model.solveAdj(point[hippylib.ADJOINT], point)
    model.evalGradientParameter(point, gradient, misfit_only=True)


def _time_samples() -> None:
    presets = {one.__name__: one for one in (wells, line, tumor)}
    parser = argparse.ArgumentParser()
    parser.add_argument("preset", choices=presets)
    parser.add_argument("cells", type=int)
    parser.add_argument("samples", type=int)
    given, rng = parser.parse_args(), np.random.default_rng(0)
    model = HippylibModel(theirs := presets[given.preset](given.cells))

    def sample() -> None:
        if given.preset == "tumor":
            _gradient(theirs, model.prior.sample(rng))
        else:
            model.linearize(model.prior.sample(rng)).jacobian()

    seconds = median_seconds({"all": sample}, rounds=given.samples, clock=time.process_time)
    print(json.dumps(seconds["all"]))  # noqa: T201


if __name__ == "__main__":
    _time_samples()
