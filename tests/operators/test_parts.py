"""Parameters and outputs of several parts, in any units and in each way to store Jacobians."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch

from dinokit.data import InputError, import_dataset
from dinokit.operators import evaluate, export_operator, load_operator, save_operator, train
from dinokit.pde import generate
from parted import PARTS, Parted

QUICK = {"recipe": "fast", "width": 16, "depth": 1, "epochs": 12, "precision": "float32"}
QUICK |= {"device": "cpu", "cutoff": 1e-4, "lr": 0.03}
STORAGE = {
    "whole": {"output_rank": 15},
    "bases": {"jacobians": "basis", "input_rank": 9, "output_rank": 6, "pilot_samples": 40},
    "random": {"random_rows": 3},
}


def dense_errors(operator, model, m):
    """Each part's relative output and Jacobian errors, from their definitions."""
    with torch.no_grad():
        q_w, j_w = (a.numpy() for a in copy.deepcopy(operator).double().value_and_jacobian(m))
    q = np.array([model.linearize(row).value for row in m])
    j = np.array([model.linearize(row).jacobian() for row in m])
    gaussian = model.prior.gaussian
    root = np.where(model.prior.logarithmic, m, 1)[:, :, None] * gaussian.apply_root(np.eye(14)).T
    pairs = {
        "output_error": (q[..., None], q_w[..., None]),
        "jacobian_error": (j @ root, j_w @ root),
    }

    def squares(part, a):
        own = a[:, part.entries]
        return np.einsum("sik,ij,sjk->s", own, part.inner_product.toarray(), own)

    return {
        (part.name, name): np.sqrt(np.mean(squares(part, a - b) / squares(part, a)))
        for part in model.outputs
        for name, (a, b) in pairs.items()
    }


def reported(evaluation, keys):
    return {(part, name): evaluation.summary()["parts"][part][name] for part, name in keys}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The result of training in units of 1, for each storage."""
    folder = tmp_path_factory.mktemp("parts")
    sets = {k: generate(Parted(), folder / k, samples=200, **v) for k, v in STORAGE.items()}
    return {name: (data, train(data, **QUICK)) for name, data in sets.items()}


@pytest.mark.parametrize(
    ("storage", "tolerance"), [("whole", 1e-3), ("bases", 0.5), ("random", 0.2)]
)
def test_each_part_has_the_errors_of_the_definition(plain, storage, tolerance):
    data, result = plain[storage]
    expected = dense_errors(result.operator, Parted(), data.parameters[9::10])
    found = reported(result.test, expected)
    assert found == pytest.approx(expected, rel=tolerance)
    for part in ("pressure", "flux"):
        assert found[part, "output_error"] == pytest.approx(
            expected[part, "output_error"], rel=1e-3
        )
        assert found[part, "output_error"] < 0.02
    assert result.test.output_error == max(found[p, "output_error"] for p in ("pressure", "flux"))


@pytest.mark.parametrize(("storage", "seed"), [(name, n) for name in STORAGE for n in range(2)])
def test_no_result_depends_on_the_units(plain, tmp_path, storage, seed):
    powers = np.random.default_rng([seed, len(storage)]).choice([-12, -7, 5, 12], len(PARTS))
    model = Parted(**dict(zip(PARTS, 10.0**powers, strict=True)))
    data = generate(model, tmp_path, samples=200, **STORAGE[storage])
    result, (plain_data, expected) = train(data, **QUICK), plain[storage]
    assert data.parameters[:] / model.m_unit == pytest.approx(plain_data.parameters[:], rel=1e-6)
    ranks = [
        (r.operator.input_basis.rank, r.operator.output_basis.rank) for r in (result, expected)
    ]
    assert ranks[0] == ranks[1]
    wanted = dense_errors(expected.operator, Parted(), plain_data.parameters[9::10])
    assert dense_errors(result.operator, model, data.parameters[9::10]) == pytest.approx(
        wanted, rel=0.25
    )
    assert reported(result.test, wanted) == pytest.approx(reported(expected.test, wanted), rel=0.25)


def test_random_rows_estimate_the_error_without_bias(plain, tmp_path):
    operator, model = plain["whole"][1].operator, Parted()
    data = generate(model, tmp_path, samples=600, seed=1, random_rows=2)
    assert data.jacobian_rows.shape == (600, 4, 14)
    expected = dense_errors(operator, model, data.parameters[:])
    assert reported(evaluate(operator, data), expected) == pytest.approx(expected, rel=0.08)
    with pytest.raises(InputError, match="Give only one"):
        generate(model, tmp_path / "both", samples=2, random_rows=2, output_rank=3)


def test_parts_and_prior_reach_the_model_file(plain, tmp_path):
    data, result = plain["whole"]
    save_operator(result.operator, tmp_path / "model")
    operator, model = load_operator(tmp_path / "model"), Parted()
    about, white = operator.describe(), np.random.default_rng(0).standard_normal(14)
    assert about.parameters.names == ["conductivity", "rates"]
    assert about.parameters["rates"].control
    assert np.array_equal(about.prior.from_white(white), model.prior.from_white(white))
    m = torch.tensor(data.parameters[:2])
    assert torch.equal(operator(m), result.operator(m))
    by_autograd = torch.autograd.functional.jacobian(operator, m[0])
    assert operator.jacobian(m[0]).detach() == pytest.approx(by_autograd, rel=1e-4, abs=1e-6)
    assert operator(m, torch.eye(15)[None])[1][0].detach() == pytest.approx(
        by_autograd, rel=1e-4, abs=1e-6
    )
    export_operator(operator, tmp_path / "model.pt2")


def test_anonymous_outputs_in_two_units_are_both_learnt(tmp_path):
    rng = np.random.default_rng(0)
    m, weights = rng.standard_normal((200, 4)), rng.standard_normal((4, 6)) / 4
    unit = np.array([1e6, 1e6, 1e6, 1e-7, 1e-7, 1e-7])
    arrays = {"parameters": m, "outputs": unit * (2 + np.sin(m @ weights))}
    arrays["jacobians"] = (unit * np.cos(m @ weights))[:, :, None] * weights.T
    result = train(import_dataset(arrays, tmp_path), **QUICK | {"epochs": 40})
    errors = result.operator(m[9::10]).detach().numpy() / arrays["outputs"][9::10] - 1
    worst = np.sqrt(np.square(errors).mean(axis=0)).max()
    assert worst < 0.03
    assert result.test.output_error > worst / 3


def test_the_output_rank_grows_to_meet_the_cutoff():
    m = np.random.default_rng(0).standard_normal((400, 150))
    result = train({"parameters": m, "outputs": np.hstack([m, m])}, **QUICK | {"epochs": 1})
    assert result.operator.output_basis.rank == 150


def test_without_jacobians_none_are_read(plain, monkeypatch):
    data = plain["whole"][0]
    monkeypatch.setattr(type(data), "stored_jacobians", property(lambda _: pytest.fail("read")))
    monkeypatch.setattr(type(data), "batches", lambda self: [self])
    result = train(
        data, test_samples=0, validation_samples=0, jacobian_loss="none", input_basis="kle", **QUICK
    )
    assert not result.operator.reduced.linear.any()


def test_evaluation_takes_memory_linear_in_the_outputs(tmp_path):
    rng = np.random.default_rng(0)
    m, weights = rng.standard_normal((30, 3)), rng.standard_normal((outputs := 5000, 3))
    arrays = {"parameters": m, "outputs": m @ weights.T, "jacobians": np.stack([weights] * 30)}
    data = import_dataset(arrays, tmp_path)
    operator = train(data, **QUICK | {"epochs": 1}).operator
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        evaluate(operator, data)
        of_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    of_torch = max(event.self_cpu_memory_usage for event in profile.events())
    assert of_numpy + of_torch < outputs**2 * 4 / 2, "half of one square float32 matrix"
