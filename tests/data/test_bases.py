import numpy as np
import pytest
import scipy

import toy
from dinokit.data import InputError, active_subspace, import_dataset, kle, open_dataset, pod
from dinokit.data.store.header import Header, write_header
from dinokit.data.store.shards import ShardWriter

MODEL = toy.Toy()
COVARIANCE = MODEL.root @ MODEL.root.T


def assert_solves(basis, matrix, inner_product, tolerance):
    """The decoder holds the leading solutions of matrix v = eigenvalue inner_product v."""
    values, vectors = scipy.linalg.eigh(matrix, inner_product)
    values, vectors = values[::-1][: basis.rank], vectors[:, ::-1][:, : basis.rank]
    assert basis.eigenvalues == pytest.approx(values, rel=tolerance)
    assert abs(basis.encoder.T @ vectors) == pytest.approx(np.eye(basis.rank), abs=tolerance**0.5)
    assert basis.encoder == pytest.approx(inner_product @ basis.decoder, abs=1e-8)
    assert basis.encoder.T @ basis.decoder == pytest.approx(np.eye(basis.rank), abs=1e-10)


@pytest.mark.parametrize("largest", [0, 2048], ids=["applied", "formed"])
def test_the_active_subspace_matches_a_dense_solver(toy_data, monkeypatch, largest):
    monkeypatch.setattr("dinokit.data.reduction._LARGEST_GRAM", largest)
    rows = toy_data.jacobians[:].astype(float).reshape(-1, 49)
    basis = active_subspace(toy_data, 5)
    assert_solves(basis, rows.T @ rows / 200, np.linalg.inv(COVARIANCE), 1e-4)
    assert np.array_equal(basis.mean, MODEL.mean)


def test_the_active_subspace_of_jacobians_that_are_stored_in_a_basis(toy_data, tmp_path):
    stored = kle(toy_data, 8)
    write_header(tmp_path, header := Header({}, toy_data.description, stored))
    with ShardWriter(tmp_path, header.fingerprint) as writer:
        for row in range(20):
            sample = toy_data[row]
            writer.add(row, sample | {"jacobians": sample["jacobians"] @ stored.decoder})
    rows = (data := open_dataset(tmp_path)).jacobians[:].reshape(-1, 49)
    assert_solves(active_subspace(data, 5), rows.T @ rows / 20, np.linalg.inv(COVARIANCE), 1e-8)
    assert active_subspace(data, 500).rank == 8


def test_the_kle_matches_a_dense_solver(toy_data):
    basis = kle(toy_data, 4, passes=12)
    assert_solves(basis, MODEL.mass.toarray(), np.linalg.inv(COVARIANCE), 1e-6)


def test_the_pod_matches_a_dense_solver(toy_data):
    basis = pod(toy_data, 4)
    assert_solves(basis, np.cov(toy_data.outputs[:].T), np.eye(6), 1e-9)
    assert basis.mean == pytest.approx(toy_data.outputs[:].mean(axis=0))


def test_the_pod_of_few_samples_matches_a_dense_solver(toy_data):
    few = toy_data.subset(slice(12))
    assert_solves(pod(few, 4), np.cov(few.outputs[:].T), np.eye(6), 1e-9)


def test_the_pod_of_samples_in_a_plane_is_orthonormal(tmp_path):
    m = np.random.default_rng(0).standard_normal((8, 2))
    basis = pod(import_dataset({"parameters": m, "outputs": np.tile(m, 3)}, tmp_path), 4)
    assert basis.encoder.T @ basis.decoder == pytest.approx(np.eye(4), abs=1e-10)


def test_without_a_prior_the_kle_comes_from_the_samples(toy_data, tmp_path):
    m = toy_data.parameters[:]
    data = import_dataset({"parameters": m, "outputs": toy_data.outputs[:]}, tmp_path)
    assert_solves(kle(data, 3, passes=12), np.cov(m.T), np.eye(49), 1e-6)


def test_a_basis_has_no_more_directions_than_the_data(toy_data):
    assert pod(toy_data.subset(slice(4)), 6).rank == 3
    assert active_subspace(toy_data, 500).rank == 49


def test_too_few_samples_are_refused(toy_data):
    with pytest.raises(InputError, match="at least 2"):
        pod(toy_data.subset(slice(1)), 2)
