"""Decisions under a posterior."""

import json

import numpy as np
import pytest

from dinokit.data import InputError
from dinokit.operators import design, infer, optimize, save_operator
from linear import Linear
from parted import Parted

RATES = {"rates": [1.0, -2.0, 0.5]}


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-5),
        ({"method": "mcmc", "chains": 2, "draws": 150, "warmup": 50, "samples": 300}, 0.35),
    ],
)
def test_a_linear_posterior_becomes_the_prior_with_free_controls(settings, tolerance):
    linear, noise = Linear(), np.r_[0.1, 0.1, 0.1, np.full(4, 1e9)]
    at_rates = linear.mean + linear.by_control @ RATES["rates"]
    prior = infer(linear, at_rates + 0.3, noise, known=RATES, **settings).as_prior()
    rows = linear.by_noise / noise[:, None]
    covariance = np.linalg.inv(np.eye(5) + rows.T @ rows)
    mean = linear.loads.apply_root(covariance @ rows.T @ (0.3 / noise)) + linear.loads.mean
    wanted = np.eye(8)
    wanted[:5, :5] = linear.loads.root @ covariance @ linear.loads.root.T
    sizes = np.sqrt(wanted.diagonal())
    assert np.abs((prior.centre - np.r_[mean, 0, 0, 0]) / sizes).max() < tolerance
    errors = (prior.latent.apply_covariance(np.eye(8)) - wanted) / np.outer(sizes, sizes)
    assert np.abs(errors).max() < tolerance
    assert prior.latent.variance() == pytest.approx(sizes**2, rel=tolerance)
    target = linear.matrix @ np.r_[mean, 0.5, 1, -1]
    found = optimize(linear, target=target, prior=prior, samples=4, solves=8)
    assert found.control == pytest.approx([0.5, 1, -1], abs=10 * tolerance)


def test_sensors_after_data_gain_what_they_would_beside_the_old_ones():
    linear, few = Linear(), {"sensors": 2, "noise": 0.1, "samples": 2, "solves": 2}
    seen = np.where(np.arange(7) == 3, linear.mean, np.nan)
    after = design(linear, prior=infer(linear, seen, 0.1, known=RATES).as_prior(), **few)
    beside = design(linear, existing=[0.5], **few).information
    assert after.information == pytest.approx(beside - beside[0], rel=1e-5)
    with pytest.raises(InputError, match="no samples"):
        infer(linear, seen, 0.1, known=RATES, method="map").as_prior()


def test_the_commands_take_the_folder_of_infer(parted_operator, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_operator(parted_operator, "model")
    m = Parted().prior.sample(np.random.default_rng(3))
    q = Parted().linearize(np.r_[m[:12], 0, 0]).value
    infer(parted_operator, q, 0.01, known={"rates": 0}).save("seen/posterior.h5")
    np.save("target.npy", Parted().linearize(np.r_[m[:12], 0.5, -0.5]).value)
    words = (
        "optimize",
        "model",
        "--target",
        "target.npy",
        "--samples",
        64,
        "--json",
        "--out",
        "best",
    )
    before, after = (
        json.loads(command(*words, *more).succeeded().out)["risk"]
        for more in ((), ("--prior", "seen"))
    )
    assert after < before / 20
    more = "--set", "cells=4", "--prior", "seen/posterior.h5", "--out", "other"
    command("sensitivity", "wells", *more).refused("not one of this model's")
