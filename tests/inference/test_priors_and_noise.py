"""Inference and propagation for any prior, noise and units."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from blurred import Blurred
from dinokit.data import (
    BoundedPrior,
    DensePrior,
    Description,
    IndependentPrior,
    InputError,
    JointPrior,
    LevelSetPrior,
    LogNormalPrior,
    Part,
    SolveError,
    Space,
    UniformPrior,
)
from dinokit.operators import infer, load_operator, predict, propagate, refine, save_operator, train
from dinokit.operators.inference.nodal import NodalModel
from dinokit.pde import generate
from parted import PARTS, Parted
from toy import TRAINING, Toy

SMALL = Toy(side=2, sensors=2)
BASE = DensePrior(SMALL.mean, SMALL.root / 2)
PRIORS = {
    "uniform": UniformPrior(-1, 2, size=4),
    "bounded": BoundedPrior(BASE, -1, 1),
    "log-normal": LogNormalPrior(BASE),
    "level-set": LevelSetPrior(BASE, [-0.5, 1.0], width=0.4),
    "sharp": LevelSetPrior(BASE, [-0.5, 1.0], width=0),
    "joint": JointPrior([UniformPrior(0, 1, size=2), IndependentPrior(size=2)]),
}


@pytest.mark.parametrize("name", PRIORS)
def test_chains_match_importance_sampling_under_any_prior(operator_of, name):
    prior, data = PRIORS[name], [2.8, 2.5]
    m = prior.from_white(np.random.default_rng(0).standard_normal((200_000, prior.size)))
    s = m @ SMALL.weights.T
    weights = np.exp(-np.square((2 + s + 0.5 * np.sin(s) ** 2 - data) / 0.3).sum(axis=1) / 2)
    mean = np.average(m, axis=0, weights=weights)
    std = np.average((m - mean) ** 2, axis=0, weights=weights) ** 0.5
    lengths = {"chains": 128, "draws": 40, "warmup": 16}
    lengths |= {} if prior.is_smooth else {"draws": 200, "warmup": 100}
    found = infer(operator_of(SMALL), data, 0.3, prior=prior, method="mcmc", **lengths)
    assert abs((found.mean - mean) / std).max() < 0.12
    assert found.variance**0.5 == pytest.approx(std, rel=0.15)
    lower, upper = prior.bounds()
    rough = infer(operator_of(SMALL), data, 0.3, prior=prior)
    assert ((lower <= rough.samples) & (rough.samples <= upper)).all()
    assert abs((rough.mean - mean) / std).max() < 1


@pytest.mark.parametrize("surrogate", [False, True])
def test_correlated_noise_with_a_missing_sensor(operator_of, surrogate):
    toy, data = Toy(bend=0.0), np.array([2.1, np.nan, 2.4, 1.9, 2.0, 2.6])
    noise, seen = 0.01 * 0.8 ** abs(np.arange(6) - np.arange(6)[:, None]), ~np.isnan(data)
    prior, a = toy.root @ toy.root.T, toy.weights[seen]
    gain = np.linalg.solve(a @ prior @ a.T + noise[seen][:, seen], a @ prior).T
    model = operator_of(toy) if surrogate else toy
    found = infer(model, data, noise)
    assert found.map == pytest.approx(toy.mean + gain @ (data[seen] - 2 - a @ toy.mean), abs=1e-4)
    assert found.variance == pytest.approx((prior - gain @ a @ prior).diagonal(), rel=1e-4)
    assert np.array_equal(infer(model, data, "5%").map, infer(model, data, 5 / 100 * data).map)


def test_a_known_part_conditions_the_rest():
    covariance = 0.7 ** abs(np.arange(4) - np.arange(4)[:, None])
    a = np.random.default_rng(0).standard_normal((2, 4))
    model = SimpleNamespace(
        prior=DensePrior.from_covariance(0.0, covariance),
        describe=lambda: Description(parameters=Space([Part("a", 3), Part("b", 1, control=True)])),
        linearize=lambda m: SimpleNamespace(value=a @ m, jacobian=lambda: a),
    )
    rows, noise = np.vstack([a, [0, 0, 0, 1]]), np.diag([0.01, 0.01, 0])
    gain = np.linalg.solve(rows @ covariance @ rows.T + noise, rows @ covariance).T
    found = infer(model, data := a @ [0.5, 1.0, 1.0, 1.5], 0.1, known={"b": 1.5})
    assert found.map == pytest.approx(gain @ [*data, 1.5])
    assert found.variance == pytest.approx(
        (covariance - gain @ rows @ covariance).diagonal(), abs=1e-9
    )
    assert (found.samples[:, 3] == 1.5).all()
    assert found.warnings == ()
    assert "--known b=" in infer(model, data, 0.1).warnings[0]


@pytest.fixture(scope="module")
def parted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parted")
    train(
        generate(Parted(), folder / "data", samples=120),
        folder / "model",
        **TRAINING | {"epochs": 25},
    )
    return folder / "model"


def test_an_operator_of_a_field_is_observed_at_any_points(parted):
    model, points = Parted(), np.array([[0.13], [0.48], [0.77]])
    m = model.prior.sample(np.random.default_rng(4))
    data = model.outputs["pressure"].interpolate(model.linearize(m).value[:12], points)
    options = {"points": points, "known": {"rates": m[12:]}}
    true, ours = (infer(one, data, 0.02, **options) for one in (model, load_operator(parted)))
    assert abs((ours.mean - true.mean)[:12] / true.variance[:12] ** 0.5).max() < 0.5
    assert ours.fitted == pytest.approx(data, abs=0.04)
    assert ours.total_noise.shape == (3,)
    assert np.array_equal(ours.map[12:], m[12:])
    with pytest.raises(InputError, match="no values at other points"):
        infer(model, data, 0.02, points={"flux": points})


def test_the_commands_take_known_parts(command, parted, tmp_path):
    np.savetxt(tmp_path / "q.csv", Parted().linearize(Parted().prior.centre).value)
    np.savetxt(tmp_path / "rates.csv", [0.5, -0.5])
    words = "--observations", tmp_path / "q.csv", "--noise", 0.05, "--out", tmp_path / "posterior"
    command("infer", parted, *words, "--known", "rates=1,2,3").refused("2 values")
    command("infer", parted, *words, "--known", "rates=0").succeeded()
    words = "--known", f"rates={tmp_path / 'rates.csv'}", "--out", tmp_path / "spread"
    command("propagate", parted, *words).succeeded()
    table = np.genfromtxt(tmp_path / "spread" / "statistics.csv", delimiter=",", names=True)
    exact = propagate(Parted(), known={"rates": [0.5, -0.5]}, solves=1000)
    assert table["mean"] == pytest.approx(exact.mean, abs=0.03)


def in_units(operator, model):
    """The same operator for a `Parted` in other units, with no new noise of training."""
    about = operator.description
    m, q = (torch.tensor(unit) for unit in (model.m_unit, model.q_unit))
    operator, mask = operator.double(), operator.input_logarithmic
    operator.input_mean = torch.where(mask, operator.input_mean + m.log(), operator.input_mean * m)
    m = torch.where(mask, 1.0, m)[:, None]
    operator.input_encoder, operator.input_decoder = (
        operator.input_encoder / m,
        operator.input_decoder * m,
    )
    operator.output_mean = operator.output_mean * q
    operator.output_encoder = operator.output_encoder / q[:, None]
    operator.output_decoder = operator.output_decoder * q[:, None]
    operator.held_out = operator.held_out._replace(outputs=operator.held_out.outputs * model.q_unit)
    scales = [part.scale * m[part.entries[0], 0].item() for part in about.parameters]
    inputs = model.inputs.with_scales(scales)
    operator.description = about.replace(
        parameters=inputs, outputs=model.outputs, prior=model.prior
    )
    return operator


def results(parted, units):
    model, plain = Parted(**units), Parted()
    operator, m = (
        in_units(load_operator(parted), model),
        plain.prior.sample(np.random.default_rng(1)),
    )
    data, noise = plain.linearize(m).value * model.q_unit, 0.03 * model.q_unit
    chains = {"method": "mcmc", "starts": 1, "chains": 4, "warmup": 2, "draws": 4}
    posteriors = [
        infer(operator, data, noise, **chains),
        infer(operator, data, noise, correct=model),
    ]
    spread = propagate(operator, correct=model, solves=20, samples=500)
    found = [np.array([p.map, p.mean, p.variance**0.5]) / model.m_unit for p in posteriors]
    bars = predict(operator, m * model.m_unit).error_bars[0]
    found += [
        np.array([posteriors[0].total_noise, spread.mean, spread.standard_error, bars])
        / model.q_unit
    ]
    return np.concatenate([*map(np.ravel, found), [spread.summary["equivalent_true_solves"]]])


def test_no_result_depends_on_the_units(parted):
    expected = results(parted, {})
    for exponents in np.random.default_rng(0).uniform(-12, 12, (3, len(PARTS))):
        found = results(parted, dict(zip(PARTS, 10**exponents, strict=True)))
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


class Limited(Toy):
    def linearize(self, m):
        if (self.weights @ m).mean() > 0.5:
            raise SolveError("There is no solution.")
        return super().linearize(m)


def test_statistics_and_posteriors_are_conditional_on_success(tmp_path):
    toy = Limited()
    data = generate(toy, tmp_path / "data", samples=400, max_failures=0.5)
    save_operator(train(data, **TRAINING | {"epochs": 15}).operator, tmp_path / "model")
    operator, exact = load_operator(tmp_path / "model"), propagate(toy, solves=8000)

    def error(found):
        return abs((found.mean - exact.mean) / exact.variance**0.5).max()

    assert error(propagate(operator)) < 0.08
    found = infer(operator, np.full(6, 2.7), 0.3, method="mcmc", chains=64, draws=20, warmup=20)
    assert np.mean((found.samples @ toy.weights.T).mean(axis=1) > 0.55) < 0.1
    operator.failures = None
    assert error(propagate(operator)) > 0.2
    helped = propagate(operator, correct=toy, solves=400)
    assert error(helped) < 0.08
    assert helped.variance == pytest.approx(exact.variance, rel=0.15)


def test_a_full_resolution_operator(tmp_path):
    model, sizes = Blurred(5), {"width": 8, "depth": 1, "modes": 3, "epochs": 8, "batch_size": 4}
    data = generate(model, tmp_path, samples=40, random_rows=4)
    operator = train(data, architecture="spectral", precision="float32", **sizes).operator
    m, q = data.parameters[9], data.outputs[9]
    at_m, jacobian = NodalModel(operator).linearize(m), operator.jacobian(m).numpy(force=True)
    assert at_m.jacobian() == pytest.approx(jacobian, abs=1e-5)
    assert at_m.jvp(m) == pytest.approx(jacobian @ m, abs=1e-5)
    found = infer(operator, q, 0.01, known={"rate": m[-1]}, starts=1)
    assert np.mean(abs(found.mean - m)[:-1] < 3 * found.variance[:-1] ** 0.5) > 0.8
    assert predict(operator, m).error_bars.shape == (1, 26)
    finer, known = Blurred(7), {"rate": 0.5}
    helped = propagate(operator, correct=finer, known=known, solves=50)
    exact = propagate(finer, known=known, solves=2000)
    assert abs((helped.mean - exact.mean) / exact.variance**0.5).max() < 0.3
    assert refine(operator, model, data.parameters[:4], steps=2)(m).isfinite().all()
