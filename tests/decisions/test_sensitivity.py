"""Sobol indices and maps, against closed forms and in other units."""

import csv

import numpy as np
import pytest
from numpy.linalg import norm
from scipy import sparse

from dinokit.data import DensePrior, Description, IndependentPrior, Part, Space, UniformPrior
from dinokit.operators import save_operator, sensitivity
from linear import Linear, exact_operator, linearization
from parted import PARTS, Parted


class Ishigami:
    prior = UniformPrior(-np.pi, np.pi, size=3)

    def linearize(self, m):
        value = np.sin(m[0]) * (1 + 0.1 * m[2] ** 4) + 7 * np.sin(m[1]) ** 2
        return linearization(np.array([1e6 + value]), None)


def test_the_indices_of_ishigamis_function():
    first, second, both = (1 + 0.02 * np.pi**4) ** 2 / 2, 49 / 8, 0.08 * np.pi**8 / 225
    found, variance = sensitivity(Ishigami()), first + second + both
    assert found.inputs == ["m", "m[0]", "m[1]", "m[2]"]
    wanted = {"first_order": [first, second, 0], "total": [first + both, second, both]}
    for name, effects in wanted.items():
        errors = getattr(found, name)[1:, 0] - np.divide(effects, variance)
        margins = getattr(found, f"{name}_margin")[1:, 0]
        assert (np.abs(errors) < 1.5 * margins).all()
        assert margins.max() < 0.08


def test_the_intervals_cover_as_often_as_they_say():
    model, hits = Linear(), []
    operator = exact_operator(model)
    shares = np.square(model.by_noise).sum(axis=1)
    shares /= shares + 3 * np.square(model.by_control).sum(axis=1)
    operator.description = operator.description.replace(outputs=Space([Part("q", 7)]))
    for seed in range(12):
        found = sensitivity(operator, samples=256, seed=seed, confidence=0.8)
        hits += [np.abs(found.total[0, 1:] - shares) < found.total_margin[0, 1:]]
    assert np.mean(hits) == pytest.approx(0.8, abs=0.15)


@pytest.mark.parametrize("make", [lambda model: model, exact_operator])
def test_the_indices_of_a_linear_field(make):
    linear = Linear()
    root = np.linalg.cholesky(linear.mass).T
    rates = 3 * np.square(root @ linear.by_control).sum(axis=0)
    effects = np.r_[np.square(root @ linear.by_noise).sum(), rates.sum(), rates]
    found = sensitivity(make(linear), samples=1024)
    assert found.inputs == ["loads", "rates", "rates[0]", "rates[1]", "rates[2]"]
    assert found.first_order[:, 0] == pytest.approx(effects / effects[:2].sum(), abs=0.02)
    assert found.total[:, 0] == pytest.approx(effects / effects[:2].sum(), abs=0.02)


def test_correlated_parts_share_their_indices(caplog):
    root = np.eye(8)
    root[5, 0] = 1.0
    found = sensitivity(Linear(), prior=DensePrior(np.zeros(8), root), samples=16)
    assert found.inputs[:2] == ["loads+rates", "loads[1]"]
    assert "rates[0]" not in found.inputs
    assert "share their indices" in caplog.text


@pytest.mark.parametrize("nodes", [9, 40])
def test_the_map_of_an_integral_is_its_weight_on_any_mesh(nodes):
    x = np.linspace(0, 1, nodes) ** 2
    lengths = np.diff(x)
    bands = [lengths / 6, (np.r_[lengths, 0] + np.r_[0, lengths]) / 3, lengths / 6]
    mass = sparse.diags_array(bands, offsets=[-1, 0, 1], format="csr")

    class Integral:
        prior, row = DensePrior(np.zeros(nodes), np.full((nodes, 1), 5.0)), (mass @ x)[None]

        def linearize(self, m):
            return linearization(self.row @ m, self.row)

        def describe(self):
            return Description(parameters=Space([Part.grid("m", [x], mass=mass)]), prior=self.prior)

    for model in (Integral(), exact_operator(Integral())):
        found = sensitivity(model, map_samples=200).maps["q"]
        assert found / found[-1] == pytest.approx(x, abs=1e-5)
        assert found[-1] == pytest.approx(2, rel=0.15)


def test_no_sensitivity_depends_on_the_units(parted_operator):
    units = dict(zip(PARTS, [1e-12, 1e12, 1e-7, 1e9, 1e-12], strict=True))
    plain, other, learnt = (
        sensitivity(model, samples=128, map_samples=8)
        for model in (Parted(), Parted(**units), parted_operator)
    )
    assert plain.outputs == ["pressure", "flux", "flux[0]", "flux[1]", "flux[2]"]
    for found, tolerance in ((other, 1e-6), (learnt, 0.15)):
        assert found.total == pytest.approx(plain.total, abs=tolerance / 3)
        assert norm(found.maps["flux"] - plain.maps["flux"]) < tolerance * norm(plain.maps["flux"])


def test_a_constant_output_has_no_indices():
    class Half:
        prior = IndependentPrior(size=2)

        def linearize(self, m):
            return linearization(np.array([m[0], 0.1]), None)

    found = sensitivity(Half(), samples=64)
    assert found.outputs == ["q", "q[0]", "q[1]"]
    assert not found.total[1:, 2].any()
    assert not found.total[2].any()


def test_the_command_writes_its_files(parted_operator, command, tmp_path):
    save_operator(parted_operator, tmp_path / "model")
    shown = command("sensitivity", tmp_path / "model", "--samples", 64, "--out", tmp_path / "out")
    assert "rates[1]" in shown.succeeded().out
    rows = list(csv.DictReader((tmp_path / "out" / "indices.csv").read_text().splitlines()))
    assert [row["input"] for row in rows[:2]] == ["conductivity", "rates"]
    assert float(rows[0]["total"]) + float(rows[1]["total"]) == pytest.approx(1, abs=0.3)
    for name in ("maps-conductivity.vtu", "plots/maps.png", "plots/indices.png"):
        assert (tmp_path / "out" / name).exists()
