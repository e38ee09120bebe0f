from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from dinokit.data import Description
from dinokit.operators import propagate
from dinokit.operators.failures import Failures
from toy import Toy

TOY, LEVELS = Toy(), (0.05, 0.5, 0.95)


@pytest.fixture(scope="module")
def exact():
    """Each output is a rising function of one Gaussian variable."""
    normal = stats.norm(TOY.weights @ TOY.mean, np.linalg.norm(TOY.weights @ TOY.root, axis=1))
    s = normal.ppf((np.arange(100_000)[:, None] + 0.5) / 100_000)
    q = 2 + s + TOY.bend * np.sin(s) ** 2
    quantiles = np.quantile(q, LEVELS, axis=0)
    return SimpleNamespace(mean=q.mean(axis=0), std=q.std(axis=0), quantiles=quantiles)


def errors(found, exact):
    differences = (
        found.mean - exact.mean,
        np.sqrt(found.variance) - exact.std,
        found.quantiles - exact.quantiles,
    )
    return np.array([np.sqrt(np.square(part / exact.std).mean()) for part in differences])


def test_an_operator_or_a_true_model_alone(operator_of, exact):
    assert errors(propagate(operator_of(TOY), samples=100_000), exact).max() < 0.015
    assert errors(propagate(TOY, solves=4000), exact).max() < 0.06


def test_a_biased_operator_is_a_good_control_variate(operator_of, exact):
    operator = operator_of(TOY, lambda s: 0.4 + 0.2 * s + 0.05 * torch.sin(3 * s))
    assert errors(propagate(operator), exact).min() > 0.1
    runs = [propagate(operator, correct=TOY, solves=50, seed=seed) for seed in range(12)]
    helped = np.mean([errors(found, exact) for found in runs], axis=0)
    plain = np.mean([errors(propagate(TOY, solves=50, seed=n), exact) for n in range(12)], axis=0)
    assert (helped < plain / 4).all()
    scores = np.array([(found.mean - exact.mean) / found.standard_error for found in runs])
    assert np.sqrt(np.square(scores).mean()) == pytest.approx(1, abs=0.35)


def test_a_constant_operator_leaves_plain_monte_carlo(operator_of):
    operator = operator_of(TOY)
    operator.reduced.output_scale.zero_()
    helped, plain = propagate(operator, correct=TOY, solves=400), propagate(TOY, solves=400)
    assert helped.mean == pytest.approx(plain.mean)
    assert helped.variance == pytest.approx(plain.variance, rel=0.01)
    assert helped.quantiles == pytest.approx(plain.quantiles, abs=0.1)


def test_a_prior_that_is_not_gaussian(operator_of):
    toy = Toy(bend=0.0)
    operator = operator_of(toy)
    operator.description, toy.describe = Description(), Description
    toy.prior = SimpleNamespace(sample=lambda rng: np.full(49, rng.uniform()))
    found = propagate(operator, correct=toy, solves=10, samples=5000, quantiles=[0.1])
    assert found.variance == pytest.approx(1 / 12, rel=0.05)
    assert found.quantiles == pytest.approx(2.1, abs=0.02)


@pytest.mark.cuda
def test_on_a_gpu(operator_of, exact):
    assert errors(propagate(operator_of(TOY).cuda(), correct=TOY), exact).max() < 0.04


def test_doubtful_draws_fail_where_the_operator_runs_away(operator_of):
    toy = Toy(bend=0.0)
    sound = operator_of(toy, held_out=100)
    wild = operator_of(toy, lambda s: 1e3 * (s[:, :1] > s[:, 0].quantile(0.99)) + 0 * s)
    wild.held_out = sound.held_out
    expected, variances = propagate(sound, samples=2048).variance, []
    for odds in (-3.0, -20.0):
        wild.failures = Failures(np.array([odds]), np.zeros(1), np.zeros((1, 1)))
        variances.append(propagate(wild, samples=2048).variance)
    assert variances[0] == pytest.approx(expected, rel=0.15)
    assert variances[1].min() > 100 * expected.max()
