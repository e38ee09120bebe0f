"""The reaction-diffusion presets as hIPPYlib models. As a script, it times hIPPYlib on one."""

import argparse
import json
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


def _model(
    cells: int, source: Any, gamma: float, delta: float, mean: float, theta: Any, sensors: Any
) -> Any:
    mesh = dolfin.UnitSquareMesh(dolfin.MPI.comm_self, cells, cells)
    states, parameters = (dolfin.FunctionSpace(mesh, "P", degree) for degree in (2, 1))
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
    prior_mean = dolfin.interpolate(dolfin.Constant(mean), parameters).vector()
    tensor = None if theta is None else dolfin.Constant(theta)
    prior = hippylib.BiLaplacianPrior(parameters, gamma, delta, tensor, prior_mean, robin_bc=True)
    observe = hippylib.assemblePointwiseObservation(states, sensors)
    return hippylib.Model(problem, prior, hippylib.DiscreteStateObservation(observe))


def _time_samples() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("preset", choices=["wells", "line"])
    parser.add_argument("cells", type=int)
    parser.add_argument("samples", type=int)
    given = parser.parse_args()
    model = HippylibModel({"wells": wells, "line": line}[given.preset](given.cells))
    rng = np.random.default_rng(0)
    sample = {"all": lambda: model.linearize(model.prior.sample(rng)).jacobian()}
    print(json.dumps(median_seconds(sample, rounds=given.samples)["all"]))  # noqa: T201


if __name__ == "__main__":
    _time_samples()
