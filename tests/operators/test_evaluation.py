import copy
from functools import partialmethod

import numpy as np
import pytest
import torch

import toy
from dinokit.data import Dataset, DatasetError, import_dataset
from dinokit.operators import evaluate, train


def root_mean_ratio(errors, values):
    squares = (np.square(a).reshape(len(a), -1).sum(axis=1) for a in (errors, values))
    return np.sqrt(np.mean(np.divide(*squares)))


def test_every_error_matches_dense_matrices(toy_data):
    tiny = {"width": 8, "depth": 1, "epochs": 3, "input_rank": 3, "output_rank": 4}
    result = train(toy_data, device="cpu", **tiny)
    operator, root = copy.deepcopy(result.operator).double(), toy.Toy().root
    m, q, jacobians = toy_data.subset(slice(9, None, 10))[:].values()
    with torch.no_grad():
        own_q, own = (part.numpy() for part in operator.value_and_jacobian(m))
        target = operator.decode(operator.reduced.offset).numpy()
    inputs, outputs = operator.input_basis, operator.output_basis
    kept = outputs.decoder @ outputs.encoder.T @ jacobians @ inputs.decoder @ inputs.encoder.T
    true, own, kept = jacobians @ root, own @ root, kept @ root
    gradient, own_gradient = (q - target)[:, None] @ true, (own_q - target)[:, None] @ own
    expected = {
        "output_error": root_mean_ratio(q - own_q, q),
        "jacobian_error": root_mean_ratio(true - own, true),
        "jacobian_error_of_bases": root_mean_ratio(true - kept, true),
        "gradient_error": root_mean_ratio(gradient - own_gradient, gradient),
        "hessian_error": root_mean_ratio(true.mT @ true - own.mT @ own, true.mT @ true),
        "samples": 20,
    }
    summary = result.test.summary()
    assert {key: summary[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert (
        0.1 * summary["output_error"] < summary["output_error_of_bases"] < summary["output_error"]
    )
    worst = np.argmax(np.linalg.norm(q - own_q, axis=1) / np.linalg.norm(q, axis=1))
    assert summary["worst_samples"][0]["index"] == 10 * worst + 9


def test_errors_do_not_depend_on_the_batch_size(trained, toy_data, monkeypatch):
    monkeypatch.setattr(Dataset, "batches", partialmethod(Dataset.batches, 12000))
    assert [len(batch) for batch in toy_data.subset(slice(20)).batches()] == [7, 7, 6]
    for name, errors in evaluate(trained[0].operator, toy_data).errors.items():
        assert errors == pytest.approx(trained[0].test.errors[name], rel=1e-6, abs=1e-7)


def test_training_samples_are_left_out_even_from_a_shuffled_rounded_copy(
    trained, toy_data, tmp_path
):
    order = np.random.default_rng(0).permutation(200)
    arrays = {name: array[order].astype(np.float32) for name, array in toy_data[:].items()}
    found = evaluate(trained[0].operator, import_dataset(arrays, tmp_path))
    assert sorted(order[found.indices]) == list(range(9, 200, 10))
    assert found.training_samples_left_out == 180
    assert "no prior" in found.jacobian_norm


def test_data_with_another_seed_is_all_held_out(trained, tmp_path):
    found = evaluate(trained[0].operator, toy.write_dataset(tmp_path, 30, seed=1, jacobians=False))
    assert (len(found.indices), found.jacobian_error) == (30, None)


def test_only_training_samples_are_refused(trained, toy_data):
    with pytest.raises(DatasetError, match="trained on all 9 samples"):
        evaluate(trained[0].operator, toy_data.subset(slice(9)))


@pytest.mark.parametrize("change", [{"shift": 0.5}, {"sensors": 5}])
def test_data_from_another_domain_or_with_other_sensors_is_refused(trained, tmp_path, change):
    other = toy.write_dataset(tmp_path, 3, model=toy.Toy(**change), seed=1)
    with pytest.raises(DatasetError, match="comes from another"):
        evaluate(trained[0].operator, other)
