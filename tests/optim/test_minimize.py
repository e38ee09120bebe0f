"""`minimize` and `AveragedNewton` against numpy, scikit-learn and the convergence claims."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from torch import nn

from dinokit.optim import (
    Armijo,
    AveragedNewton,
    FiniteSum,
    GeneralizedLinearModel,
    GeometricGrowth,
    GrowthSchedule,
    HessianBatches,
    NormTest,
    Stream,
    minimize,
)
from dinokit.optim.newton import glm, objectives
from dinokit.optim.newton.averaging import safeguarded_solve

from . import zoo
from .zoo import assert_close


def logistic_data(samples=1000, unknowns=20, kappa=100, *, coherent=False, seed=0):
    """The test data of arXiv 2204.09266."""
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((samples, unknowns))
    if coherent:
        z /= np.sqrt(rng.gamma(0.5, 2, (samples, 1)))
    features = np.linalg.svd(z, full_matrices=False)[0] * np.linspace(1, kappa, unknowns)
    truth = rng.standard_normal(unknowns) / math.sqrt(unknowns)
    return features, (rng.random(samples) < expit(features @ truth)).astype(float)


FEATURES, LABELS = DATA = logistic_data()
L2 = 1e-3
MODEL = GeneralizedLinearModel(*DATA, l2=L2)
START = np.zeros(20)


def loss(x, a, y):
    return nn.functional.binary_cross_entropy_with_logits(a @ x, y) + L2 * x @ x / 2


def numpy_loss(x, a, y):
    x, a, y = map(np.asarray, (x, a, y))
    return np.mean(np.logaddexp(0, a @ x) - y * (a @ x)) + L2 * x @ x / 2


def numpy_gradient(x, a, y):
    x, a, y = map(np.asarray, (x, a, y))
    return (expit(a @ x) - y) @ a / len(y) + L2 * x


def numpy_hessian(x, a, y):
    x, a = map(np.asarray, (x, a))
    return a.T * (expit(a @ x) * expit(-a @ x)) @ a / len(a) + L2 * np.eye(len(x))


def iterates(*arguments, **options):
    path = []
    minimize(*arguments, callback=lambda x, _: path.append(x), **options)
    return torch.stack(path)


WEIGHTS = {
    "uniform": lambda k: k + 1,
    "power": lambda k: (k + 1) ** 3,
    "weighted": lambda k: (k + 1) ** math.log(k + 3),
}


@pytest.mark.parametrize("order", ["cyclic", "random"])
@pytest.mark.parametrize("weighting", [*WEIGHTS, "none"])
def test_iterates_follow_the_formulas(order, weighting):
    x, average, expected = START + 1, 0.0, []
    batches = HessianBatches(1000, 30, order=order, seed=3)
    for k in range(7):
        expected.append(x)
        keep = WEIGHTS[weighting](k - 1) / WEIGHTS[weighting](k) if k and weighting != "none" else 0
        average = keep * average + (1 - keep) * numpy_hessian(x, FEATURES[batches[k]], None)
        g = numpy_gradient(x, *DATA)
        p, t = -np.linalg.solve(average, g), 1.0
        while numpy_loss(x + t * p, *DATA) > numpy_loss(x, *DATA) + 0.3 * t * g @ p:
            t *= 0.8
        x = x + t * p
    options = {"method": "subsampled"} if weighting == "none" else {"weighting": weighting}
    options |= {"order": order, "seed": 3, "hessian_samples": 30, "power": 3, "max_steps": 6}
    found = iterates(MODEL, START + 1, line_search=Armijo(slope=0.3, factor=0.8), **options)
    assert found.numpy() == pytest.approx(np.array(expected), abs=1e-9)


@pytest.mark.parametrize("method", ["averaged", "subsampled", "newton"])
def test_automatic_own_and_fast_derivatives_give_one_path(method, monkeypatch):
    monkeypatch.setattr(glm, "_GRAM_BLOCK", 8)
    monkeypatch.setattr(glm, "_CACHED_BYTES_PER_THREAD", 20_000)
    monkeypatch.setattr(objectives, "_HESSIAN_CHUNK", 300)
    run = partial(iterates, x0=START, method=method, hessian_samples=100, max_steps=4)
    own = FiniteSum(numpy_loss, DATA, gradient=numpy_gradient, hessian=numpy_hessian)
    family = partial(nn.functional.binary_cross_entropy_with_logits, reduction="none")
    expected = run(own)
    assert_close(run(MODEL), expected)
    assert_close(run(loss, data=DATA), expected)
    assert_close(run(GeneralizedLinearModel(*DATA, family=family, l2=L2)), expected)


@pytest.mark.parametrize("family", ["logistic", "gaussian", "poisson"])
def test_solutions_equal_scikit_learns(family):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((3000, 6))
    counts = rng.poisson(np.exp(features @ rng.uniform(-0.5, 0.5, 6) + 0.3))
    peer, targets = {
        "logistic": (LogisticRegression(C=1 / 30, solver="newton-cholesky", tol=1e-12), counts > 1),
        "gaussian": (Ridge(alpha=30), counts),
        "poisson": (PoissonRegressor(alpha=0.01, solver="newton-cholesky", tol=1e-12), counts),
    }[family]
    peer.fit(features, targets)
    model = GeneralizedLinearModel(features, targets, family=family, l2=0.01, intercept=True)
    result = minimize(model)
    assert result.converged
    assert result.x.numpy() == pytest.approx(np.append(peer.coef_, peer.intercept_), abs=1e-7)


def errors(model, features, l2, **options):
    """Return each iterate's error in the norm of the Hessian at the solution."""
    solution = minimize(model, method="newton", tolerance=1e-15).x.numpy()
    z = features @ solution
    hessian = features.T * (expit(z) * expit(-z)) @ features / len(z) + l2 * np.eye(len(solution))
    error = iterates(model, **options).numpy() - solution
    return np.sqrt(((error @ hessian) * error).sum(1))


@pytest.mark.parametrize("coherent", [False, True])
def test_averaging_needs_far_fewer_steps_than_subsampling(coherent):
    data = logistic_data(unknowns=100, coherent=coherent)
    model = GeneralizedLinearModel(*data, l2=1e-3)
    options = {
        "hessian_samples": 100,
        "line_search": Armijo(slope=0.3, factor=0.8),
        "max_steps": 90,
    }

    def steps(**choice):
        return int((errors(model, data[0], 1e-3, **options, **choice) > 1e-6).sum())

    assert steps(method="newton") < steps() <= (45 if coherent else 25)
    assert steps(method="subsampled") > 90


@pytest.mark.parametrize(("order", "low", "high"), [("cyclic", -1.15, -0.85), ("random", -0.65, 0)])
def test_error_ratio_falls_like_one_over_k_on_cyclic_samples(order, low, high):
    """A log-cosh regression whose solution is 0, so that rounding never hides the error."""

    def problem(features):
        return FiniteSum(
            lambda x, a: torch.log1p(2 * torch.sinh(a @ x / 2) ** 2),
            features,
            gradient=lambda x, a: (a @ x).tanh() @ a / len(a),
            hessian=lambda x, a: a.T / (a @ x).cosh() ** 2 @ a / len(a),
        )

    options = {"weighting": "uniform", "hessian_samples": 5, "tolerance": 0, "max_steps": 80}
    logarithms = []
    for seed in range(20):
        features = np.random.default_rng(seed).standard_normal((43, 8))
        path = iterates(
            problem(features), np.full(8, 0.2), order=order, seed=seed, **options
        ).numpy()
        logarithms.append(np.diff(np.log(np.linalg.norm(path @ features.T, axis=1))))
    starts = np.array([10, 20, 40])
    means = [np.array(logarithms)[:, k : 2 * k].mean() for k in starts]
    slope = np.polyfit(np.log(starts), means, 1)[0]
    print(f"{order}: mean ratios {np.exp(means).round(3)}, slope {slope:.2f}")
    assert low < slope < high


@pytest.mark.parametrize(
    ("eigenvalues", "floor", "used"),
    [
        ([1, 2, 3], 0.5, [1, 2, 3]),
        ([-2, 1, 3], 0.5, [2, 1, 3]),
        ([-2, 0.1, 3], 0.5, [2.4, 0.5, 3.4]),
    ],
)
def test_safeguard_flips_and_lifts_the_eigenvalues(eigenvalues, floor, used):
    torch.manual_seed(0)
    basis, g = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q, torch.randn(3).double()
    matrix = basis * torch.tensor(eigenvalues, dtype=torch.float64) @ basis.T
    before = matrix.clone()
    expected = basis @ (g @ basis / torch.tensor(used, dtype=torch.float64))
    assert_close(safeguarded_solve(matrix, g, floor), expected)
    zoo.assert_same(matrix, before)


def rosenbrock(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


@pytest.mark.parametrize(
    ("function", "start", "solution"),
    [
        (rosenbrock, [-1.2, 1.0], [1, 1]),
        (lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, [1.0, 1e-3], [0, 1]),
        (lambda x: (x.sum() - 2) ** 2, [0, 0], [1, 1]),
        (lambda x: (x - x.log()).sum(), [30.0], [1]),
        (lambda x: (x - torch.eye(2)).cosh().sum(), [[0.0, 1.0], [2.0, 3.0]], [[1, 0], [0, 1]]),
    ],
    ids=["curved valley", "near a saddle", "singular", "full step leaves the domain", "matrix"],
)
def test_plain_functions_are_minimised_by_default(function, start, solution):
    result = minimize(function, start)
    assert result.converged
    assert_close(result.x, torch.tensor(solution, dtype=torch.float64), 1e-6)


@pytest.mark.parametrize(
    "case", ["float32", "separable", "repeated column", "units", "rare column"]
)
def test_awkward_regressions_converge_by_default(case):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((5000, 30))
    labels = features[:, 0] + (case != "separable") * rng.logistic(size=5000) > 0
    if case == "repeated column":
        features[:, 1] = features[:, 2]
    elif case == "units":
        features *= np.geomspace(1e-4, 1e3, 30)
    elif case == "rare column":
        features[6:, 1] = 0
    features = features.astype(np.float32 if case == "float32" else float)
    result = minimize(GeneralizedLinearModel(features, labels))
    assert result.converged
    gradient = (expit(features @ result.x.double().numpy()) - labels) @ features / 5000
    assert np.linalg.norm(gradient) < (1.1e-5 if case == "float32" else 1.1e-8)


def test_history_describes_every_iterate():
    path = iterates(MODEL, hessian_samples=50)
    result = minimize(MODEL, hessian_samples=50)
    assert len(result.history) == len(path) == result.steps + 1
    for k, (x, record) in enumerate(zip(path, result.history, strict=True)):
        assert record.loss == pytest.approx(numpy_loss(x, *DATA))
        norm = np.linalg.norm(numpy_gradient(x, *DATA))
        assert record.gradient_norm == pytest.approx(norm, abs=1e-14)
        assert (record.hessian_samples, record.gradient_samples) == (50 * k, 1000 * (k + 1))


@pytest.mark.parametrize(
    ("reason", "problem", "options", "advice"),
    [
        ("converged", MODEL, {}, "within the tolerance"),
        ("max_steps", MODEL, {"max_steps": 1}, "raise `max_steps`"),
        ("callback", MODEL, {"callback": lambda x, record: record.step == 2}, "after 2 steps"),
        ("not_finite", GeneralizedLinearModel(FEATURES * np.nan, LABELS), {}, "check the data"),
        (
            "line_search",
            FiniteSum(loss, DATA, gradient=lambda *point: -numpy_gradient(*point)),
            {},
            "not the loss's",
        ),
        ("batch_limit", MODEL, {"gradient_batch": NormTest(8, largest=16)}, "`largest`"),
    ],
)
def test_it_says_why_it_stopped(reason, problem, options, advice, caplog):
    result = minimize(problem, START, **options)
    assert (result.reason, result.converged) == (reason, reason == "converged")
    assert advice in result.message
    assert (advice in caplog.text) == (reason not in ("converged", "callback"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: minimize(lambda x: x @ x, torch.zeros(10**6)), "Use dinokit.optim.DAN"),
        (lambda: minimize(loss, data=DATA), "Give `x0`"),
        (lambda: minimize(MODEL, np.zeros(3)), r"shape \(20,\)"),
        (lambda: minimize(MODEL, data=DATA), "leave `data` out"),
        (lambda: minimize(MODEL, method="bfgs"), "`method` must be one of"),
        (lambda: minimize(MODEL, hessian_samples=0), "`hessian_samples` must be"),
        (lambda: minimize(MODEL, gradient_batch=64), "`gradient_batch` must be"),
        (lambda: minimize(MODEL, line_search="armijo"), "`line_search` must be"),
        (lambda: minimize(loss, START, (FEATURES, LABELS[:5])), "one row for each sample"),
        (lambda: minimize(lambda x, a, y: a * x, START, DATA), "one loss for each"),
        (lambda: minimize(lambda x: x.detach().sum(), START), "cannot differentiate"),
        (lambda: GeneralizedLinearModel(FEATURES, LABELS + 1), "0 and 1, or -1 and 1"),
        (lambda: GeneralizedLinearModel(FEATURES, -LABELS, family="poisson"), "negative"),
        (lambda: GeneralizedLinearModel(torch.eye(3).to_sparse(), LABELS[:3]), "dense"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("problem", [MODEL, FiniteSum(loss, DATA)], ids=["fast", "automatic"])
@pytest.mark.parametrize(
    "growth", [NormTest(16), GeometricGrowth(16, 1.5), GrowthSchedule({0: 50, 3: 400, 6: 5000})]
)
def test_growing_gradient_batches_reach_the_true_minimum(problem, growth):
    result = minimize(problem, START + 1, gradient_batch=growth)
    sizes = [record.batch_size for record in result.history]
    assert result.converged
    assert np.linalg.norm(numpy_gradient(result.x, *DATA)) <= 1e-8
    assert sizes == sorted(sizes)
    assert sizes[0] <= 50 < sizes[-1] == 1000


def test_variance_of_a_linear_model_is_that_of_its_samples():
    x = torch.ones(20, dtype=torch.float64)
    each = np.array([numpy_gradient(x, a[None], y[None]) for a, y in zip(*DATA, strict=True)])
    assert MODEL.at(x).variance() == pytest.approx(each.var(0, ddof=1).sum())


@pytest.mark.parametrize("growth", [None, GeometricGrowth(32, 1.5)])
def test_a_stream_is_minimised_to_its_tolerance(growth):
    truth = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)

    def draw(count, generator):
        a, noise = torch.randn(count, 4, dtype=torch.float64, generator=generator).split(3, 1)
        return GeneralizedLinearModel(a, a @ truth + noise[:, 0], family="gaussian")

    result = minimize(Stream(draw), gradient_batch=growth, tolerance=0.03)
    assert result.converged
    assert result.history[-1].batch_size > 3 / 0.03**2
    assert (result.x - truth).norm() < 0.06


def test_the_optimizer_takes_the_steps_of_minimize():
    rule = Armijo(slope=0.3, factor=0.8)
    expected = iterates(MODEL, START + 1, hessian_samples=40, line_search=rule, max_steps=6)
    x, data = torch.tensor(START + 1, requires_grad=True), [torch.tensor(a) for a in DATA]
    optimizer, batches = AveragedNewton([x], line_search=rule), HessianBatches(1000, 40)

    def closure():
        optimizer.zero_grad()
        return optimizer.backward(loss(x, *data))

    sizes = []
    for point in expected[1:]:
        optimizer.probe(lambda: loss(x, *(a[batches[optimizer.hessian_updates]] for a in data)))
        optimizer.step(closure)
        sizes.append(optimizer.step_size)
        assert_close(x.detach(), point, 1e-9)
    assert min(sizes) < 1


def test_the_optimizers_weight_decay_is_a_ridge():
    x, (a, y) = torch.zeros(20, dtype=torch.float64, requires_grad=True), map(torch.tensor, DATA)
    optimizer = AveragedNewton([x], weight_decay=0.1)
    optimizer.backward((a @ x - y).square().mean() / 2)
    optimizer.step()
    expected = Ridge(alpha=100, fit_intercept=False).fit(*DATA).coef_
    assert x.detach().numpy() == pytest.approx(expected)


def test_the_line_search_replays_dropout_and_leaves_buffers_alone():
    model = zoo.network(middle=lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.5)))
    optimizer, (batch,), masks = AveragedNewton(model.parameters()), zoo.batches(1), []
    model[1].register_forward_hook(lambda *call: masks.append(call[2] == 0))
    zoo.closure_step(model, optimizer, batch)
    assert len(masks) > 1
    assert all(torch.equal(mask, masks[0]) for mask in masks)
    assert model[1][0].num_batches_tracked == 1
