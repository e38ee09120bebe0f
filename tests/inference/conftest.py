from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from dinokit.data import Basis
from dinokit.operators import Operator, train
from dinokit.operators.held_out import hold_out
from dinokit.operators.networks.geometry import Spaces


class Formula(nn.Module):
    """The toy's outputs from its sensors' averages s, plus `error(s)`."""

    def __init__(self, toy, decoder, error):
        super().__init__()
        self.register_buffer("matrix", torch.tensor(toy.weights @ decoder).float())
        self.register_buffer("shift", torch.tensor(toy.weights @ toy.mean).float())
        self.bend, self.error = toy.bend, error

    def forward(self, z):
        s = self.shift + z @ self.matrix.T
        return 2 + s + self.bend * s.sin() ** 2 + self.error(s)


@pytest.fixture(scope="session")
def operator_of():
    """Build an operator that equals a `Toy`, but for a chosen error and directions left out."""

    def build(toy, error=torch.zeros_like, rank=None, held_out=0):
        _, values, rows = np.linalg.svd(toy.weights @ toy.root, full_matrices=False)
        rows, size = rows[:rank], len(toy.weights)
        decoder = toy.root @ rows.T
        inputs = Basis(np.linalg.solve(toy.root.T, rows.T), decoder, toy.mean, values[:rank] ** 2)
        outputs = Basis(np.eye(size), np.eye(size), np.zeros(size), np.ones(size))
        spaces = Spaces(toy.describe().sized(0, 0), inputs, outputs)
        operator = Operator(Formula(toy, decoder, error), spaces)
        rng = np.random.default_rng(3)
        m = np.array([toy.prior.sample(rng) for _ in range(held_out)])
        if held_out:
            operator.held_out = hold_out(operator, m, [toy.linearize(row).value for row in m])
        return operator

    return build


@pytest.fixture(scope="session")
def closed_form():
    """Observe a linear `Toy`, and return the posterior by dense linear algebra."""

    def solve(toy, noise, seed=0):
        rng = np.random.default_rng(seed)
        noise = np.broadcast_to(noise, len(toy.weights))
        data = toy.linearize(toy.prior.sample(rng)).value + noise * rng.standard_normal(len(noise))
        prior, a = toy.root @ toy.root.T, toy.weights
        gain = np.linalg.solve(a @ prior @ a.T + np.diag(noise**2), a @ prior).T
        mean, covariance = toy.mean + gain @ (data - 2 - a @ toy.mean), prior - gain @ a @ prior
        return SimpleNamespace(
            data=data, noise=noise, mean=mean, covariance=covariance, variance=covariance.diagonal()
        )

    return solve


@pytest.fixture(scope="session")
def model(toy_data, tmp_path_factory):
    """The folder of a short run on the toy data."""
    out = tmp_path_factory.mktemp("inference") / "model"
    train(toy_data, out, recipe="fast", width=32, depth=2, epochs=30, lr=8e-3, device="cpu")
    return out
