import numpy as np
import pytest
import scipy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dinokit.data import InputError
from dinokit.data.gaussian import DensePrior, SparsePrior
from dinokit.operators import ConvergenceError, Inversion, TorchModel, infer, load_operator, refine
from dinokit.operators.devices import device_for
from dinokit.operators.inference import misfit
from dinokit.pde import SolveError, load_problem
from reference import relative
from toy import Toy

LINEAR = Toy(bend=0.0)
NOISE = np.linspace(0.1, 0.3, 6)
quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)


def wrong(s):
    """No offset or linear term mends this, and it is several times the noise."""
    return 0.5 + 0.3 * s.roll(1, dims=-1) + 0.25 * torch.sin(5 * s)


def assert_matches(posterior, exact, toy):
    """Compare the fields, and the sensors' averages, where the data acts most."""
    error = 1 / np.sqrt(posterior.summary["smallest_effective_samples"])
    assert error < 0.06
    assert np.abs((posterior.mean - exact.mean) / np.sqrt(exact.variance)).max() < 4 * error
    assert np.abs(posterior.variance / exact.variance - 1).max() < 6 * error
    seen = posterior.samples @ toy.weights.T
    spread = np.sqrt((toy.weights @ exact.covariance @ toy.weights.T).diagonal())
    error = max(error, len(seen) ** -0.5)
    assert np.abs((seen.mean(axis=0) - toy.weights @ exact.mean) / spread).max() < 4 * error
    assert np.abs(seen.std(axis=0) / spread - 1).max() < 3 * error


@quick
@given(st.integers(2, 9), st.integers(1, 12), st.floats(-3, 1), st.booleans(), st.integers(0, 99))
def test_laplace_is_exact_for_a_linear_model(
    operator_of, closed_form, side, sensors, exponent, surrogate, seed
):
    toy = Toy(side, sensors, bend=0.0)
    exact = closed_form(toy, 10**exponent * np.linspace(1, 2, sensors), seed)
    found = infer(operator_of(toy) if surrogate else toy, exact.data, exact.noise)
    assert np.abs((found.map - exact.mean) / np.sqrt(exact.variance)).max() < 5e-3
    assert found.variance == pytest.approx(exact.variance, rel=1e-4)
    assert found.outputs_at_map == pytest.approx(toy.linearize(found.map).value, abs=1e-5)


@pytest.mark.parametrize("surrogate", [False, True])
def test_laplace_samples_have_the_whole_covariance(operator_of, closed_form, surrogate):
    exact, model = closed_form(LINEAR, NOISE), operator_of(LINEAR) if surrogate else LINEAR
    samples = infer(model, exact.data, NOISE, samples=40_000).samples
    white = np.linalg.solve(np.linalg.cholesky(exact.covariance), (samples - exact.mean).T)
    assert np.abs(white @ white.T / len(samples) - np.eye(49)).max() < 0.03


def test_what_a_basis_or_a_rank_leaves_out_keeps_the_priors_variance(operator_of, closed_form):
    exact = closed_form(LINEAR, 1e-4)
    rows = np.linalg.svd(LINEAR.weights @ LINEAR.root / exact.noise[:, None])[2]
    outside = np.square(LINEAR.root @ rows[2:].T).sum(axis=1)
    narrow = infer(operator_of(LINEAR, rank=2), exact.data, exact.noise)
    assert narrow.variance == pytest.approx(outside, rel=1e-4)
    cut = infer(LINEAR, exact.data, exact.noise, hessian_rank=2)
    assert cut.variance == pytest.approx(outside, rel=1e-4)


@pytest.mark.parametrize(("sampler", "draws"), [("hmc", 100), ("pcn", 2000)])
@pytest.mark.parametrize("surrogate", [False, True])
def test_samplers_match_the_closed_form(operator_of, closed_form, sampler, draws, surrogate):
    exact, model = closed_form(LINEAR, NOISE), operator_of(LINEAR) if surrogate else LINEAR
    lengths = {"chains": 64 if surrogate else 32, "draws": draws, "warmup": draws // 5}
    found = infer(model, exact.data, NOISE, method="mcmc", sampler=sampler, samples=2000, **lengths)
    assert_matches(found, exact, LINEAR)


@pytest.mark.parametrize(("sampler", "subchain"), [("hmc", 1), ("pcn", 8)])
def test_delayed_acceptance_is_exact_with_a_wrong_surrogate(
    operator_of, closed_form, sampler, subchain
):
    exact, operator = closed_form(LINEAR, NOISE), operator_of(LINEAR, wrong, rank=4)
    alone = infer(operator, exact.data, NOISE)
    assert np.abs((alone.map - exact.mean) / np.sqrt(exact.variance)).max() > 0.5
    options = {"sampler": sampler, "subchain": subchain, "chains": 48, "draws": 500, "solves": 0}
    found = infer(
        operator, exact.data, NOISE, method="mcmc", correct=LINEAR, samples=2000, **options
    )
    assert found.summary["acceptance"] < 0.7
    assert found.map == pytest.approx(exact.mean, abs=1e-6)
    assert_matches(found, exact, LINEAR)


def test_hmc_matches_importance_sampling_on_a_bent_posterior(operator_of):
    toy, data, rng = Toy(side=3, sensors=2, bend=0.9), [2.1, 1.7], np.random.default_rng(0)
    m = toy.mean + rng.standard_normal((400_000, 9)) @ toy.root.T
    s = m @ toy.weights.T
    weights = np.exp(-np.square((2 + s + 0.9 * np.sin(s) ** 2 - data) / 0.2).sum(axis=1) / 2)
    mean = np.average(m, axis=0, weights=weights)
    variance = np.average((m - mean) ** 2, axis=0, weights=weights)
    found = infer(operator_of(toy), data, 0.2, method="mcmc", chains=128, draws=150, warmup=40)
    assert np.abs(found.map - mean).max() > 0.1
    assert found.mean == pytest.approx(mean, abs=0.04)
    assert found.variance == pytest.approx(variance, rel=0.08)


def test_map_and_laplace_of_a_pde_match_scipy():
    problem, rng = load_problem("wells", cells=4), np.random.default_rng(0)
    data = problem.linearize(problem.prior.sample(rng)).value + 0.01 * rng.standard_normal(50)
    prior = problem.prior
    whiten = np.linalg.solve(np.linalg.cholesky(prior.mass.toarray()), prior.stiffness.toarray())

    def residual(m):
        return np.hstack([(problem.linearize(m).value - data) / 0.01, whiten @ (m - prior.mean)])

    fit = scipy.optimize.least_squares(residual, prior.mean, xtol=1e-10, ftol=1e-12)
    found = infer(TorchModel(problem), data, 0.01)
    assert relative(found.map - prior.mean, fit.x - prior.mean) < 1e-4
    assert found.variance == pytest.approx(np.linalg.inv(fit.jac.T @ fit.jac).diagonal(), rel=1e-3)


def test_many_outputs_need_no_dense_jacobian(operator_of, closed_form, monkeypatch):
    monkeypatch.setattr(misfit, "_LARGEST_DENSE", 8)
    toy = Toy(side=12, sensors=150, bend=0.0)
    exact, operator = closed_form(toy, 0.01), operator_of(toy, rank=30)
    found = infer(operator, exact.data, 0.01, correct=toy)
    assert found.map == pytest.approx(exact.mean, abs=1e-4)
    assert found.variance == pytest.approx(exact.variance, rel=1e-3)
    chains = infer(operator, exact.data, 0.01, correct=toy, method="mcmc", draws=60, subchain=1)
    assert np.abs((chains.mean - exact.mean) / np.sqrt(exact.variance)).max() < 0.4


def test_chains_stay_where_the_model_has_a_solution(operator_of, closed_form):
    exact = closed_form(LINEAR, NOISE)
    limit = max(exact.mean[0], 0) + 0.5 * np.sqrt(exact.variance[0])

    class Limited(Toy):
        def linearize(self, m):
            if m[0] > limit:
                raise SolveError("There is no solution.")
            return super().linearize(m)

    options = {"method": "mcmc", "draws": 50, "subchain": 1, "samples": 400}
    found = infer(operator_of(LINEAR), exact.data, NOISE, correct=Limited(bend=0.0), **options)
    assert found.samples[:, 0].max() <= limit
    assert any("solves failed" in warning for warning in found.warnings)


def test_a_seed_repeats_and_modes_of_torch_change_nothing(operator_of):
    operator, options = operator_of(Toy()), {"method": "mcmc", "draws": 5, "warmup": 4}
    first = infer(operator, np.full(6, 2.2), 0.1, **options)
    with torch.inference_mode(), torch.autocast("cpu"):
        second = infer(operator, torch.full((6, 1), 2.2, dtype=torch.float64), 0.1, **options)
    assert np.array_equal(first.samples, second.samples)
    other = infer(operator, np.full(6, 2.2), 0.1, seed=1, **options)
    assert not np.allclose(first.samples, other.samples)
    assert "not mixed" in first.warnings[0]


def test_observations_that_the_model_cannot_explain_are_flagged(operator_of, closed_form):
    inversion, data = Inversion(operator_of(LINEAR, held_out=20)), closed_form(LINEAR, 0.01).data
    assert inversion.solve(data, 0.01).warnings == ()
    first, second = inversion.solve(100 * data, 0.01).warnings
    assert "do not fit" in first
    assert "far outside" in second


@pytest.mark.parametrize(
    ("data", "noise", "message"),
    [
        ([2.0] * 5, 0.1, "5 observations, and the model has 6"),
        ([2.0] * 5 + [np.inf], 0.1, "must be finite"),
        ([np.nan] * 6, 0.1, "must be finite"),
        ([2.0] * 6, None, "need a noise"),
        ([2.0] * 6, np.ones((6, 6)), "positive definite"),
        (np.ones((2, 3)), 0.1, "one row or one column"),
        ([2.0] * 6, 0.0, "must be positive"),
        ([2.0] * 6, np.inf, "must be positive and finite"),
        ([2.0] * 6, [0.1] * 5 + [-1], "sensor 6 of 6 is -1"),
        ([2.0] * 6, [0.1] * 2, "2 noise values for 6"),
        ([2.0] * 6, "low", "neither a number"),
    ],
)
def test_bad_observations_and_noise_are_refused(data, noise, message):
    with pytest.raises(InputError, match=message):
        infer(LINEAR, data, noise)


def test_other_mistakes_are_refused(operator_of):
    data = np.full(6, 2.5)
    with pytest.raises(InputError, match="another mesh"):
        infer(operator_of(LINEAR), data, 0.1, correct=Toy(shift=3.0))
    with pytest.raises(InputError, match="another set of sensors"):
        infer(operator_of(LINEAR), data, 0.1, correct=Toy(sensors=5))
    with pytest.raises(InputError, match="for the method mcmc"):
        infer(LINEAR, data, 0.1, draws=10)
    with pytest.raises(ConvergenceError, match="raise `map_steps`"):
        infer(Toy(), data, 1e-4, map_steps=1)


def test_a_prior_of_the_users(operator_of, closed_form):
    operator, other = operator_of(LINEAR), Toy(bend=0.0)
    operator.description = operator.description.replace(prior=None)
    with pytest.raises(InputError, match="holds no prior"):
        Inversion(operator)
    other.mean, other.root = other.mean + 0.5, np.tril(np.ones((49, 49))) / 7
    exact = closed_form(other, NOISE)
    found = infer(operator, exact.data, NOISE, prior=DensePrior(other.mean, other.root))
    assert found.map == pytest.approx(exact.mean, abs=1e-4)
    assert found.variance == pytest.approx(exact.variance, rel=1e-4)


@quick
@given(st.integers(1, 150), st.integers(0, 99))
def test_a_sparse_prior_has_the_dense_covariance(size, seed):
    rng = np.random.default_rng(seed)
    parts = (scipy.sparse.random_array((size, size), density=1 / size, rng=rng) for _ in "kw")
    k, w = (scipy.sparse.csr_array(a @ a.T + scipy.sparse.eye_array(size)) for a in parts)
    covariance = np.linalg.solve(k.toarray(), np.linalg.solve(k.toarray(), w.toarray()).T)
    prior = SparsePrior(np.zeros(size), k, w)
    root = prior.apply_root(np.eye(size)).T
    assert root @ root.T == pytest.approx(covariance, abs=1e-12)
    assert prior.apply_root_transposed(np.eye(size)) == pytest.approx(root, abs=1e-12)
    assert prior.variance() == pytest.approx(covariance.diagonal(), rel=1e-10)


def test_a_prior_from_many_samples_has_their_covariance():
    rows = np.random.default_rng(0).standard_normal((30, 5))
    prior = DensePrior.from_samples(rows)
    root = prior.apply_root(np.eye(prior.size))
    assert root.T @ root == pytest.approx(np.cov(rows.T))


@pytest.mark.cuda
@pytest.mark.parametrize("correct", [None, LINEAR])
def test_chains_on_a_gpu(operator_of, closed_form, correct):
    exact, options = closed_form(LINEAR, NOISE), {"chains": 32, "draws": 100, "samples": 2000}
    operator, options["device"] = operator_of(LINEAR).cuda(), "cuda"
    found = infer(operator, exact.data, NOISE, method="mcmc", correct=correct, **options)
    assert_matches(found, exact, LINEAR)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_rounded_products_and_the_device_change_no_result(model, toy_data, device):
    operator, data = load_operator(model, device=device), toy_data.outputs[9]
    expected = infer(load_operator(model), data, 0.01)
    torch.set_float32_matmul_precision("medium")
    try:
        found = infer(operator, data, 0.01)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert abs((found.map - expected.map) / expected.variance**0.5).max() < 0.02
    assert found.total_noise == pytest.approx(expected.total_noise, rel=1e-3)
    assert [device_for(operator, rows).type for rows in (16, 10**5)] == ["cpu", device]


@pytest.mark.cuda
def test_an_operator_is_trained_on_where_it_lies(model, toy_data):
    better = refine(load_operator(model, device="cuda"), Toy(), toy_data.parameters[:8], steps=3)
    assert better(toy_data.parameters[0]).is_cuda
