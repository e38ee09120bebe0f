"""A linear model with Gaussian noise and bounded controls, and an operator that equals it."""

from types import SimpleNamespace

import numpy as np
import torch
from scipy import sparse

from dinokit.data import Basis, DensePrior, Description, JointPrior, Part, Space, UniformPrior
from dinokit.operators import Operator
from dinokit.operators.networks.geometry import Spaces


class Linear:
    """q = `mean` + `by_noise` w + `by_control` c, for white noise w, on 7 nodes of a line."""

    def __init__(self):
        rng = np.random.default_rng(1)
        self.mass = (np.eye(7, k=-1) + 4 * np.eye(7) + np.eye(7, k=1)) / 36
        self.inputs = Space([Part("loads", 5), Part("rates", 3, control=True)])
        line = Part.grid("q", [np.linspace(0, 1, 7)], mass=sparse.csr_array(self.mass))
        self.outputs, self.matrix = Space([line]), rng.standard_normal((7, 8))
        self.loads = DensePrior(rng.standard_normal(5) / 4, rng.standard_normal((5, 5)) / 8)
        self.prior = JointPrior([self.loads, UniformPrior(-3, 3, size=3)])
        self.mean, self.by_control = self.matrix @ self.prior.centre, self.matrix[:, 5:]
        self.by_noise = self.matrix[:, :5] @ self.loads.root

    def linearize(self, m):
        return linearization(self.matrix @ m, self.matrix)

    def describe(self):
        return Description(parameters=self.inputs, outputs=self.outputs, prior=self.prior)


def linearization(value, jacobian):
    products = {"jvp": lambda dm: jacobian @ dm, "vjp": lambda w: jacobian.T @ w}
    return SimpleNamespace(value=value, jacobian=lambda: jacobian, **products)


def exact_operator(model, shift=0.0):
    """Return the operator of any linear model, with `shift` added to each output."""
    outputs, inputs = (matrix := model.linearize(model.prior.centre).jacobian()).shape
    bases = [Basis(np.eye(n), np.eye(n), np.zeros(n), np.ones(n)) for n in (inputs, outputs)]
    network = torch.nn.Linear(inputs, outputs)
    network.load_state_dict({"weight": torch.tensor(matrix), "bias": torch.full([outputs], shift)})
    return Operator(network, Spaces(model.describe().sized(inputs, outputs), *bases))
