"""A hIPPYlib model as a source of data. In the environment of environment-hippylib.yml:

dinokit generate examples/hippylib_poisson.py:model --samples 100 --out runs/poisson
"""

import dolfin
import hippylib
import numpy as np
from ufl import dx, exp, grad, inner


def model(cells=32):
    """An ordinary hIPPYlib model. Nothing in it is particular to dinokit."""
    mesh = dolfin.UnitSquareMesh(cells, cells)
    states, parameters = dolfin.FunctionSpace(mesh, "P", 2), dolfin.FunctionSpace(mesh, "P", 1)
    zero = dolfin.DirichletBC(states, 0.0, lambda x, on_boundary: on_boundary)

    def residual(u, m, p):
        return exp(m) * inner(grad(u), grad(p)) * dx - p * dx

    spaces = [states, parameters, states]
    pde = hippylib.PDEVariationalProblem(spaces, residual, zero, zero, is_fwd_linear=True)
    prior = hippylib.BiLaplacianPrior(parameters, 0.1, 1.0, robin_bc=True)
    sensors = np.random.default_rng(0).uniform(0.1, 0.9, (20, 2))
    observe = hippylib.assemblePointwiseObservation(states, sensors)
    return hippylib.Model(pde, prior, hippylib.DiscreteStateObservation(observe))
