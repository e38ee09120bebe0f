"""A time-dependent problem is a model like any other."""

import numpy as np
import pytest
import torch

from dinokit.data import open_dataset
from dinokit.operators import Inversion, TorchModel, train
from dinokit.pde import generate, load_problem
from launch import dinokit
from reference import relative


def test_the_posterior_of_plume_has_its_closed_form():
    problem, rng, noise = load_problem("plume", cells=4), np.random.default_rng(0), 0.01
    prior = problem.prior
    forward = np.column_stack([problem.linearize(m).value for m in np.eye(25)])
    observations = forward @ prior.sample(rng) + noise * rng.standard_normal(len(forward))
    precision = np.linalg.inv(prior.apply_covariance(np.eye(25)))
    covariance = np.linalg.inv(precision + forward.T @ forward / noise**2)
    mean = covariance @ (precision @ prior.mean + forward.T @ observations / noise**2)
    posterior = Inversion(problem).solve(observations, noise)
    assert relative(posterior.map, mean) < 1e-6
    assert posterior.variance == pytest.approx(covariance.diagonal(), rel=1e-3)


def test_torch_differentiates_through_the_steps():
    problem = load_problem("tumor", cells=4, step=0.125)
    m = torch.tensor(problem.prior.sample(np.random.default_rng(0)), requires_grad=True)
    model = TorchModel(problem)
    assert torch.autograd.gradcheck(model, m, eps=1e-4, fast_mode=True, check_forward_ad=True)


def test_two_ranks_make_the_samples_of_one(tmp_path):
    words = "generate", "tumor", "--samples", 4, "--set", "cells=4", "--set", "step=0.125"
    dinokit(*words, "--out", tmp_path / "two", ranks=2).succeeded()
    one = generate(load_problem("tumor", cells=4, step=0.125), tmp_path / "one", samples=4)
    assert np.array_equal(open_dataset(tmp_path / "two").jacobians[:], one.jacobians[:])


def test_an_operator_of_the_whole_state_predicts_a_series(tmp_path, command):
    problem = load_problem("plume", cells=4, observe="state", observe_at=[0.5, 1.0], end=1.0)
    data = generate(problem, tmp_path / "data", samples=60, pilot_samples=40)
    assert train(data, tmp_path / "model", recipe="fast", epochs=3).test.output_error < 0.05
    np.save(tmp_path / "m.npy", data.parameters[:1])
    command("predict", tmp_path / "model", tmp_path / "m.npy", "--out", tmp_path / "q").succeeded()
    assert any('timestep="0.5"' in file.read_text() for file in (tmp_path / "q").rglob("*.pvd"))
