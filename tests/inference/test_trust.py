"""Posteriors and error bars that hold what they claim."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dinokit.data import DensePrior, IndependentPrior
from dinokit.operators import Inversion, infer, load_operator, predict, save_operator, train
from dinokit.operators.inference.curvature import Spectrum, spectrum
from dinokit.operators.inference.likelihood import likelihood_of
from dinokit.operators.inference.mcmc.averaging import MeanHessian
from dinokit.operators.inference.mcmc.gaussians import Gaussians
from dinokit.operators.inference.mcmc.hmc import HMC
from dinokit.operators.inference.mcmc.state import Randomness
from dinokit.operators.inference.misfit import Local, SurrogateMisfit
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.training.refining import Refinement
from toy import Toy

TOY = Toy()


def draws(count, seed, toy=TOY):
    rng = np.random.default_rng(seed)
    m = np.array([toy.prior.sample(rng) for _ in range(count)])
    return m, np.array([toy.linearize(row).value for row in m]), rng


class Squares:
    """q = m^2 + 0.1 m, which gives each entry two modes. The prior favours one of them."""

    def __init__(self, size):
        self.prior = IndependentPrior(0.4, 1.0, size=size)

    def linearize(self, m):
        slope = 2 * m + 0.1
        return SimpleNamespace(
            value=m**2 + 0.1 * m, jacobian=lambda: np.diag(slope), vjp=lambda w: (slope * w.T).T
        )


def test_intervals_cover_with_noise_far_below_the_operators_error(operator_of):
    inversion = Inversion(operator_of(TOY, lambda s: 0.05 + 0 * s, rank=5, held_out=200))
    (m, q, rng), inside = draws(60, 0), {True: [], False: []}
    for truth, exact in zip(m, q, strict=True):
        for counted, hits in inside.items():
            data = exact + 1e-3 * rng.standard_normal(6)
            found = inversion.solve(data, 1e-3, operator_error=counted, starts=1, samples=0)
            hits += list(abs(TOY.linearize(found.map).value - exact) < 1.96 * found.total_noise)
            assert np.mean(abs(found.mean - truth) < 3 * found.variance**0.5) > 0.7
    assert np.mean(inside[False]) < 0.3 < 0.9 < np.mean(inside[True])


def test_an_operator_without_errors_says_how_to_measure_them(operator_of, caplog):
    found = infer(operator_of(TOY), np.full(6, 2.2), 0.1)
    assert "evaluate MODEL DATA --keep" in found.warnings[0]
    assert np.array_equal(found.total_noise, found.noise)
    caplog.clear()
    assert predict(operator_of(TOY), TOY.mean).error_bars is None
    assert "--keep" in caplog.text


def test_error_bars_cover_and_grow_with_the_error(operator_of):
    operator = operator_of(TOY, lambda s: 0.02 * s * s.roll(1, dims=-1), held_out=400)
    m, q, _ = draws(2000, 1)
    found = predict(operator, m)
    errors = abs(found.outputs - q)
    assert 0.93 < np.mean(errors < found.error_bars) < 0.97
    order = np.argsort(errors.mean(axis=1))
    assert found.error_bars[order[-200:]].mean() > 3 * found.error_bars[order[:200]].mean()
    far = predict(operator, 4 * m[:200])
    exact = [TOY.linearize(row).value for row in 4 * m[:200]]
    assert np.mean(abs(far.outputs - exact) < far.error_bars) > 0.85


@pytest.mark.parametrize("method", ["laplace", "mcmc"])
def test_separate_modes_get_their_weights(method):
    x = np.linspace(-4, 4, 80_001)
    density = np.exp(-((x - 0.4) ** 2) / 2 - (x**2 + 0.1 * x - 1) ** 2 / 2 / 0.05**2)
    share = density[x > 0].sum() / density.sum()
    found = infer(Squares(2), [1.0, 1.0], 0.05, method=method, samples=1200)
    expected = np.outer([share, 1 - share], [share, 1 - share]).ravel()
    assert np.sort(found.mode_weights) == pytest.approx(np.sort(expected), abs=0.04)
    assert np.mean(found.samples > 0) == pytest.approx(share, abs=0.03)
    assert found.mean == pytest.approx(np.average(x, weights=density), abs=0.07)
    assert any("4 modes" in warning for warning in found.warnings) == (method == "laplace")


def test_the_fit_of_the_gaussian_is_reported():
    linear, bent = (infer(Toy(bend=b), np.full(6, 2.6), 1e-3) for b in (0.0, 0.9))
    assert linear.summary["laplace_error"] < 1e-5
    ring = SimpleNamespace(prior=IndependentPrior(0.1, size=6))
    ring.linearize = lambda m: SimpleNamespace(
        value=np.array([m @ m]), jacobian=lambda: 2 * m[None]
    )
    found = infer(ring, [6.0], 0.01, starts=1, map_steps=2000)
    assert found.summary["laplace_error"] > 100 * bent.summary["laplace_error"]
    assert "far from Gaussian" in found.warnings[-1]


class Bowl:
    """Two outputs, bent along the two entries that they leave open."""

    prior = IndependentPrior(size=4)

    @staticmethod
    def outputs(m):
        return m[..., :2] + 0.15 * m[..., 2:3] * m[..., 2:]

    def linearize(self, m):
        rows = np.array([[1, 0, 0.3 * m[2], 0], [0, 1, 0.15 * m[3], 0.15 * m[2]]])
        return SimpleNamespace(value=self.outputs(m), jacobian=lambda: rows, vjp=rows.T.dot)


def test_the_operator_follows_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr("dinokit.operators.inference.mcmc.adaptation._STEPS", 200)
    m, data = np.random.default_rng(0).standard_normal((400_000, 4)), np.array([0.5, -0.5])
    arrays = {"parameters": m[:60], "outputs": Bowl.outputs(m[:60])}
    operator = train(arrays, epochs=1, width=16, depth=1, test_samples=10).operator
    options = {"method": "mcmc", "draws": 50, "subchain": 2, "starts": 1, "solves": 80}
    found = infer(operator, data, 0.05, correct=Bowl(), chains=96, **options)
    first, *_, last = found.summary["operator_gaps"]
    assert last < first / 2
    assert 0 < found.summary["refinement_solves"] <= 80
    assert found.summary["acceptance"] > 0.7
    weights = np.exp(-np.square((Bowl.outputs(m) - data) / 0.05).sum(axis=1) / 2)
    mean = np.average(m, axis=0, weights=weights)
    std = np.average((m - mean) ** 2, axis=0, weights=weights) ** 0.5
    assert abs((found.mean - mean) / std).max() < 0.25
    assert found.variance**0.5 == pytest.approx(std, rel=0.2)
    save_operator(found.operator, tmp_path / "improved")
    models = operator, load_operator(tmp_path / "improved")
    before, after = (infer(one, data, 0.05, prior=Bowl.prior).total_noise for one in models)
    assert after.max() < 0.07 < 0.1 < before.min()


def test_paths_that_blow_up_are_taken_again_and_keep_the_posterior(operator_of, closed_form):
    toy, rng = Toy(bend=0.0), np.random.default_rng(0)
    exact, cpu = closed_form(toy, 0.01), torch.device("cpu")
    data = likelihood_of(exact.data, 0.01, None, None)
    operator = operator_of(toy)
    misfit = SurrogateMisfit(Surrogate(operator, operator.description.prior), data)
    local = misfit.at(np.zeros(misfit.space.size))
    a, r = local.sensitivity(), local.residual
    hessian = np.eye(a.shape[1]) + a.T @ a
    centre, root = np.linalg.solve(hessian, -a.T @ r), np.linalg.cholesky(hessian)
    values, directions = spectrum(a, None, rng)
    too_light = Gaussians.of([centre], [Spectrum(values / 30, directions)], cpu)
    (sampler := HMC(misfit, too_light, Randomness(rng, cpu))).tune(torch.tensor([0.5]))
    white = rng.standard_normal((4000, len(centre)))
    state = first = sampler.state(torch.tensor(centre + white @ np.linalg.inv(root)))
    for _ in range(4):
        proposal, gain = sampler.propose(state, torch.full_like(state.misfit, 0.4))
        moved, chances = sampler.random.accept(gain)
        state = state.unless(moved, proposal)
    assert chances.mean() > 3 * sampler.merit(chances).mean()
    assert (state.x != first.x).any(dim=1).double().mean() > 0.8
    assert ((state.x.numpy() - centre) @ root).std(axis=0) == pytest.approx(1, abs=0.04)


def test_the_mean_hessian_is_that_of_all_points():
    rng, size = np.random.default_rng(0), 12
    mean, points = MeanHessian(rng), rng.standard_normal((70, size))
    slopes, residuals = 5 * rng.standard_normal((70, 5, size)), rng.standard_normal((70, 5))
    for x, a, r in zip(points, slopes, residuals, strict=True):
        mean.add(x, Local(r, a.copy, r.copy))
    centre, (values, directions) = mean.gaussian()
    hessian = (slopes.mT @ slopes).mean(axis=0)
    gradient = (points + np.vecmat(residuals, slopes)).mean(axis=0)
    assert directions.T * values @ directions == pytest.approx(hessian)
    assert (np.eye(size) + hessian) @ (points.mean(axis=0) - centre) == pytest.approx(gradient)


def test_a_bent_posterior_is_learnt_where_true_chains_go(monkeypatch):
    monkeypatch.setattr("dinokit.operators.inference.mcmc.adaptation._STEPS", 40)
    m, data, solved = np.random.default_rng(0).standard_normal((30, 4)), np.array([0.5, -0.5]), []
    operator = train({"parameters": m, "outputs": Bowl.outputs(m)}, epochs=1, depth=1).operator
    solve = Refinement.solve
    monkeypatch.setattr(Refinement, "solve", lambda *a: solved.extend(a[1]) or solve(*a))
    options = {"method": "mcmc", "warmup": 24, "draws": 4, "starts": 1, "solves": 80}
    found = infer(operator, data, 1e-3, correct=Bowl(), **options)
    assert np.median(abs(Bowl.outputs(np.array(solved)) - data)) < 2e-3
    assert found.summary["operator_helped"] is False


def test_chains_run_on_the_problem_if_the_operator_is_useless(operator_of, closed_form):
    toy = Toy(bend=0.0)
    exact, operator = closed_form(toy, 0.01), operator_of(toy, lambda s: torch.sin(300 * s))
    found = infer(operator, exact.data, 0.01, correct=toy, method="mcmc", draws=100, solves=0)
    assert "on the true problem alone" in found.warnings[0]
    assert abs((found.mean - exact.mean) / exact.variance**0.5).max() < 0.3


@pytest.mark.parametrize("count", [3, 10, 60])
def test_a_prior_from_few_rows_keeps_the_unexplained_variance(count):
    rows, new = draws(count, 0)[0], draws(200, 1)[0]
    prior = DensePrior.from_samples(rows)
    assert prior.variance() == pytest.approx(rows.var(axis=0, ddof=1))
    root = prior.apply_root(np.eye(prior.size))
    scores = np.linalg.solve(np.linalg.cholesky(root.T @ root), (new - prior.mean).T)
    assert 0.5 < np.median(abs(scores)) / 0.675 < 2.5
